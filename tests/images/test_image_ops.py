"""`gg.ops.image` against Keras's, in values and gradients."""

import functools

import jax
import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import ggnet as gg
from ggnet.graph.image import warping
from tests.helpers import assert_close, assert_same, normal, value_and_gradients

pytestmark = pytest.mark.slow
IMAGE = gg.ops.image
X, OTHER = (np.random.default_rng(seed).random((2, 7, 9, 3), np.float32) for seed in (0, 1))
LAST, FIRST = ({"data_format": f"channels_{side}"} for side in ("last", "first"))
TRANSFORMS = np.float32([[0.91, -0.43, 2.17, 0.33, 1.21, -3.29, 0, 0], [2.71, 0.13, -14.06, -1.37, 3.11, 9.23, 0, 0]])
CORNERS = np.float32([[[0, 0], [8, 0], [0, 6], [8, 6]]] * 2)
MODES = "constant", "nearest", "wrap", "mirror", "reflect"


def case(name, *arrays, **options):
    return name, arrays or (X,), options


CASES = [
    *(
        case("resize", size=(4, 14), interpolation=method, antialias=smooths)
        for method in ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")
        for smooths in (False, True)
    ),
    case("resize", X[0], size=(3, 3), crop_to_aspect_ratio=True),
    case("resize", size=(8, 5), pad_to_aspect_ratio=True, fill_value=0.5),
    case("resize", size=(7, 12), pad_to_aspect_ratio=True, **FIRST),
    *(
        case("scale_and_translate", X, *np.float32([[0.63, 1.7], [1.2, -2.3]]), method=method, antialias=smooths)
        for method, smooths in (("linear", True), ("cubic", False), ("lanczos3", True))
    ),
    case("extract_patches", size=3),
    case("extract_patches", X[0], size=(2, 3), strides=1, dilation_rate=2, padding="same"),
    case("extract_patches", size=(4, 2), strides=(3, 2), padding="same", **FIRST),
    case("extract_patches", size=(2, 3, 2)),
    case("extract_patches_3d", np.stack([X, OTHER]), size=2, strides=(1, 2, 3), padding="same", **FIRST),
    case("pad_images", top_padding=1, left_padding=0, target_height=10, right_padding=2),
    case("pad_images", X[0], bottom_padding=1, right_padding=2, target_height=11, target_width=6, **FIRST),
    case("crop_images", top_cropping=1, left_cropping=2, target_height=3, right_cropping=0),
    case("crop_images", X[0], bottom_cropping=1, right_cropping=1, target_height=4, target_width=2, **FIRST),
    *(case(name) for name in ("rgb_to_grayscale", "rgb_to_hsv", "hsv_to_rgb", "sobel_edges")),
    *(case(name, X[0].T, **FIRST) for name in ("rgb_to_grayscale", "rgb_to_hsv", "hsv_to_rgb")),
    case("sobel_edges", **FIRST),
    case("gaussian_blur", kernel_size=(5, 2), sigma=(0.8, 2.0), **LAST),
    case("gaussian_blur", X[0], **FIRST),
    case("ssim", X, X + OTHER / 2, filter_size=4, max_val=1.5),
    case("ssim", X[0].T, X[0].T + OTHER[0].T, filter_size=3, **FIRST),
    *(case("affine_transform", X, TRANSFORMS, fill_mode=mode, fill_value=0.3) for mode in MODES),
    case("affine_transform", X[0], TRANSFORMS[0], interpolation="nearest", **FIRST),
    *(
        case("map_coordinates", X[0], 6 * normal(3, 5, 4), order=order, fill_mode=mode, fill_value=2)
        for order, mode in ((0, "reflect"), (0, "constant"), (1, "mirror"))
    ),
    case("perspective_transform", X, CORNERS + normal(2, 4, 2) / 2, CORNERS + normal(2, 4, 2, seed=1), fill_value=1),
]


def applied(K, name, options, x, *others):
    if name == "scale_and_translate":
        return K.ops.image.scale_and_translate(x, (2, 5, 12, 3), *others, (1, 2), **options)
    if name == "affine_transform":
        # On JAX, Keras takes the last two numbers for something else than its manual says.
        others = [others[0] * np.float32([1] * 6 + [0, 0])]
    return getattr(K.ops.image, name)(x, *others, **options)


@functools.cache
def expected(number):
    name, arrays, options = CASES[number]

    def both(*inputs):
        y, pull = jax.vjp(functools.partial(applied, keras, name, options), *inputs)
        return y, pull(normal(*y.shape, seed=100))

    return jax.jit(both)(*arrays)


@pytest.mark.parametrize("number", range(len(CASES)), ids=[name for name, *_ in CASES])
def test_values_and_gradients_are_those_of_keras(backend, number):
    name, arrays, options = CASES[number]
    (y,), _, gradients = value_and_gradients(functools.partial(applied, gg, name, options), arrays, backend)
    for ours, theirs in zip((y, *gradients), jax.tree.leaves(expected(number)), strict=True):
        assert_close(ours, theirs, 1e-5 if ours is y else 1e-4)


def test_every_function_of_keras_has_a_case():
    wanted = {name for name in dir(keras.ops.image) if name[0] != "_"}
    assert wanted == set(IMAGE.__all__) == {name for name, *_ in CASES} | {"elastic_transform"}


def test_they_are_steps_of_a_model_that_saves(tmp_path):
    def draw(x):
        x = IMAGE.affine_transform(IMAGE.resize(IMAGE.rgb_to_hsv(x), (6, 8)), TRANSFORMS[0], fill_mode="wrap")
        return IMAGE.extract_patches(IMAGE.gaussian_blur(x), 2)

    model = gg.Model(x := gg.Input((None, None, 3)), draw(x))
    model.save(tmp_path / "m.gguf")
    assert model.output.shape == (None, 3, 4, 12)
    assert_close(gg.load_model(tmp_path / "m.gguf").predict(X), draw(X))


@pytest.mark.parametrize(
    "use",
    [
        lambda ops, x: ops.resize(x, (11, 4), "lanczos3"),
        lambda ops, x: ops.rgb_to_grayscale(x),
        lambda ops, x: ops.affine_transform(x, TRANSFORMS, "nearest"),
        lambda ops, x: ops.pad_images(x, 1, 1, 1, 1),
    ],
)
def test_integers_stay_integers(use):
    x = (X * 256).astype(np.uint8)
    assert use(IMAGE, x).dtype == np.int32
    assert_same(use(IMAGE, x), use(keras.ops.image, x))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from(MODES), st.integers(0, 1))
def test_map_coordinates_is_scipys(shape, mode, order):
    x, places = normal(*shape), 5 * normal(len(shape), 20, seed=1)
    theirs = {"constant": "grid-constant", "wrap": "grid-wrap"}.get(mode, mode)
    expected = ndimage.map_coordinates(x, places, order=order, mode=theirs, cval=7)
    assert_close(IMAGE.map_coordinates(x, places, order, mode, 7), expected)


def test_the_last_two_numbers_of_a_transform_give_perspective():
    (a0, a1, a2, b0, b1, b2, c0, c1), (y, x) = (transform := [*TRANSFORMS[0, :6], 0.03, -0.02]), np.indices((7, 9))
    places = np.array([b0 * x + b1 * y + b2, a0 * x + a1 * y + a2]) / (c0 * x + c1 * y + 1)
    expected = ndimage.map_coordinates(X[0, ..., 0], places, order=1, mode="grid-constant")
    assert_close(IMAGE.affine_transform(X, transform)[0, ..., 0], expected)


def test_a_batch_with_more_pixels_than_a_float_can_count_is_read_by_integers(monkeypatch):
    expected = IMAGE.affine_transform(X, TRANSFORMS, fill_mode="reflect")
    monkeypatch.setattr(warping, "EXACT", 50)
    monkeypatch.setattr("ggnet.graph.primitives.EXACT", 50)
    assert_same(IMAGE.affine_transform(X, TRANSFORMS, fill_mode="reflect"), expected)


def test_an_elastic_transform_moves_pixels_as_far_as_in_keras():
    ramps = np.float32(np.moveaxis(np.indices((64, 64)), 0, -1))[None].repeat(4, 0)
    ours, theirs = (
        np.asarray(K.ops.image.elastic_transform(ramps, 3.0, 1.0, seed=1) - ramps)[:, 8:-8, 8:-8] for K in (gg, keras)
    )
    for measure in (np.std, lambda moves: np.diff(moves, axis=1).std()):
        assert measure(ours) == pytest.approx(measure(theirs), rel=0.06)
    generator = gg.random.SeedGenerator(1)
    assert not np.array_equal(*(IMAGE.elastic_transform(X, seed=generator) for _ in range(2)))


@pytest.mark.parametrize(
    ("words", "mistake"),
    [
        ("3 axes", lambda: IMAGE.resize(X[0, 0], (2, 2))),
        ("`size`", lambda: IMAGE.resize(X, (2, 0))),
        ("`size`", lambda: IMAGE.resize(X, (2, 2, 3))),
        ("memory", lambda: IMAGE.resize(X, (10**7, 10**7), "nearest")),
        ("`interpolation`", lambda: IMAGE.resize(X, (2, 2), "cubic")),
        ("not both", lambda: IMAGE.resize(X, (2, 2), crop_to_aspect_ratio=True, pad_to_aspect_ratio=True)),
        ("exactly two", lambda: IMAGE.pad_images(X, 1, 1)),
        ("do not fit", lambda: IMAGE.pad_images(X, 1, 1, target_height=7, target_width=12)),
        ("do not fit", lambda: IMAGE.crop_images(X, 4, 0, 3, 0)),
        ("larger than", lambda: IMAGE.extract_patches(X, 8)),
        ("3 channels", lambda: IMAGE.rgb_to_hsv(X[..., :2])),
        ("`transform`", lambda: IMAGE.affine_transform(X, np.ones((3, 8)))),
        ("`coordinates`", lambda: IMAGE.map_coordinates(X, np.ones((2, 5)), 1)),
        ("`sigma`", lambda: IMAGE.gaussian_blur(X, sigma=(0, 1))),
        ("one shape", lambda: IMAGE.ssim(X, X[0])),
    ],
)
def test_mistakes_are_named(words, mistake):
    with pytest.raises(gg.GgnetError, match=words):
        mistake()
