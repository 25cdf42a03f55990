"""Images between files, Pillow and arrays, and resizing on the host."""

import io
import sys

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet.data.image_files import smart_resize
from ggnet.graph.resampling import INTERPOLATIONS, resize_array
from tests.helpers import assert_close

pytestmark = pytest.mark.slow
PIXELS = np.random.default_rng(0).integers(0, 256, (23, 31, 4), np.uint8)
SIZES = (9, 12), (23, 31), (50, 40), (1, 62)


@pytest.fixture
def png(tmp_path):
    gg.utils.save_img(tmp_path / "a.png", PIXELS, scale=False)
    return tmp_path / "a.png"


def test_a_png_keeps_its_pixels(png):
    for source in (png, str(png), bytes(png), io.BytesIO(png.read_bytes())):
        array = gg.utils.img_to_array(gg.utils.load_img(source, "rgba"))
        assert array.dtype == np.float32 and np.array_equal(array, PIXELS)


@pytest.mark.parametrize("color_mode", ["rgb", "rgba", "grayscale"])
def test_loading_is_as_in_keras(png, color_mode):
    for interpolation in ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos"):
        for size, keeps in ((None, False), ((8, 20), False), ((8, 20), True), ((40, 9, 3), True)):
            for data_format in (None, "channels_first"):
                ours, theirs = (
                    x.img_to_array(x.load_img(png, color_mode, size, interpolation, keeps), data_format)
                    for x in (gg.utils, keras.utils)
                )
                assert np.array_equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*JPEG")
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_saving_is_as_in_keras(tmp_path, channels):
    x = PIXELS[..., :channels] / np.float32(7) - 3
    for values, options in ((x, {}), (x + 3, {"scale": False}), (x.T, {"data_format": "channels_first"}), (0 * x, {})):
        assert gg.utils.array_to_img(values, **options) == keras.utils.array_to_img(values, **options)
        for ending in ("png", "jpg"):
            gg.utils.save_img(ours := tmp_path / f"ours.{ending}", values, **options)
            keras.utils.save_img(theirs := tmp_path / f"theirs.{ending}", values, **options)
            assert ours.read_bytes() == theirs.read_bytes()


def test_smart_resize_is_as_in_keras():
    for x, size in ((PIXELS, (10, 10)), (PIXELS[None], (5, 40))):
        assert_close(smart_resize(x, size), keras.preprocessing.image.smart_resize(x, size))


def test_an_open_file_is_written_to():
    gg.utils.save_img(file := io.BytesIO(), PIXELS, file_format="png", scale=False)
    assert np.array_equal(gg.utils.load_img(file, "rgba"), PIXELS)


def test_mistakes_are_named_and_lose_no_file(png, tmp_path):
    (tmp_path / "cut.png").write_bytes((whole := png.read_bytes())[:200])
    (tmp_path / "text.png").write_text("no image")
    for error, words, mistake in [
        (gg.errors.MissingFileError, "none.png", lambda: gg.utils.load_img(tmp_path / "none.png")),
        (gg.errors.FileFormatError, "cut.png cannot be decoded", lambda: gg.utils.load_img(tmp_path / "cut.png")),
        (gg.errors.FileFormatError, "text.png is no image", lambda: gg.utils.load_img(tmp_path / "text.png")),
        (gg.errors.ArgumentError, "color_mode", lambda: gg.utils.load_img(png, "cmyk")),
        (gg.errors.ArgumentError, "target_size", lambda: gg.utils.load_img(png, target_size=(0, 3))),
        (gg.errors.ShapeError, "3 axes", lambda: gg.utils.save_img(png, PIXELS[None])),
        (gg.errors.ArgumentError, "'xyz'", lambda: gg.utils.save_img(png, PIXELS, file_format="xyz")),
        (gg.errors.ArgumentTypeError, "takes an image", lambda: gg.utils.img_to_array("a.png")),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert png.read_bytes() == whole


def test_without_pillow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(gg.errors.MissingExtraError, match="pip install pillow"):
        gg.utils.array_to_img(PIXELS)


def test_resizing_on_the_host_is_tensorflows(tensorflow, tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    script = f"""
import os, sys, numpy as np, tensorflow as tf
os.chdir(sys.argv[1])
x = np.load("x.npy")
np.savez("y.npz", **{{f"{{m}}{{size}}": tf.image.resize(x, size, m) for m in {INTERPOLATIONS} for size in {SIZES}}})
"""
    tensorflow("-c", script, tmp_path)
    expected = np.load(tmp_path / "y.npz")
    for method in INTERPOLATIONS:
        for size in SIZES:
            found = resize_array(PIXELS, size, method)
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, expected[f"{method}{size}"], atol=255e-5, err_msg=f"{method}{size}")
