"""Datasets of the images, texts and sounds in a directory that has a folder for each class."""

import codecs
import io
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggnet.base import checks, docstrings, files
from ggnet.base.machine import require_memory, usable_cores
from ggnet.data import image_files
from ggnet.data.directories import Directory
from ggnet.data.pipeline import Dataset
from ggnet.errors import ArgumentError, DataError, FileFormatError
from ggnet.graph.resampling import INTERPOLATIONS, aspect_crop, resize_array
from ggnet.graph.tensor import Array, Shape

__all__ = ["audio_dataset_from_directory", "image_dataset_from_directory", "text_dataset_from_directory"]

_MODES = {"rgb": "RGB", "rgba": "RGBA", "grayscale": "L"}
_MOST_THREADS = 8
_FORMAT = checks.one_of("tf", "grain")


def _batching(found: Directory, size: int | None, method: Callable[..., Dataset] = Dataset.batch) -> Any:
    size = found.checked("batch_size", size, checks.optional(checks.count))
    return lambda dataset: (dataset if size is None else method(dataset, size)).prefetch(Dataset.AUTOTUNE)


def _bytes_of(path: str) -> bytes:
    with files.explained(path, "read"):
        return Path(path).read_bytes()


def _pixels(path: str, mode: str) -> Array:
    image = image_files.decoded(path)
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits, where TensorFlow keeps the upper 8.
        image = image_files.pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    return np.atleast_3d(image if image.mode == mode else image.convert(mode))


def _resized_with_margins(image: Array, size: Shape, interpolation: str) -> Array:
    """In float32, to round as `tf.image.resize_with_pad` does."""
    old, new = np.array(image.shape[:2], np.float32), np.array(size, np.float32)
    fitted = old / (old / new).max()
    inner, before = fitted.astype(int).clip(1, size), ((new - fitted) / 2).astype(int)
    margins = [*zip(before, size - inner - before, strict=True), (0, 0)]
    return np.pad(resize_array(image, tuple(inner.tolist()), interpolation), margins)


def image_dataset_from_directory(
    directory: Any,
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: int | Sequence[int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    format: str = "tf",
    verbose: bool = True,
) -> Any:
    """Batches of (images, labels) from BMP, GIF, JPEG and PNG files. It needs Pillow.

    Args:
        directory: A folder with a folder for each class.
        labels: "inferred" takes them from those folders. Or a list with one for each file, in the order of their paths;
            or None for no labels.
        label_mode: "int" gives (batch,), "categorical" one-hot rows, and "binary" (batch, 1). None gives no labels.
        class_names: The folders to use, in the order of their labels. None takes all, sorted.
        color_mode: "rgb", "rgba" or "grayscale".
        batch_size: None gives single examples.
        image_size: The (height, width) that each is resized to.
        shuffle: Whether each pass takes the files in a new order.
        seed: Fixes the order and the split. A shuffled split needs one.
        validation_split: The share of the files to hold out. It goes with `subset`.
        subset: "training", "validation", or "both" for a list of the two.
        interpolation: How to resize, such as "bilinear", "nearest", "bicubic" or "area".
        follow_links: Whether to enter links to folders inside a class's folder.
        crop_to_aspect_ratio: Whether to cut out the middle, so that nothing is stretched.
        pad_to_aspect_ratio: Whether to add black margins instead.
        data_format: "channels_first" puts the channels before the height.
        format: "tf" or "grain". Both give the same.
        verbose: Whether to print how many files were found.

    Returns:
        A `Dataset` with `class_names` and `file_paths`. Images are (batch, height, width, channels), from 0 to 255.
    """
    found = Directory(
        "image_dataset_from_directory", (".bmp", ".gif", ".jpeg", ".jpg", ".png"), directory, labels, label_mode,
        class_names, shuffle, seed, validation_split, subset, follow_links, verbose,
    )  # fmt: skip
    found.checked("format", format, _FORMAT)
    mode = _MODES[found.checked("color_mode", color_mode, checks.one_of(*_MODES))]
    size = found.checked("image_size", image_size, checks.per_axis(2, checks.count))
    method = found.checked("interpolation", interpolation, checks.one_of(*INTERPOLATIONS))
    order = found.checked("data_format", data_format, checks.one_of(None, "channels_last", "channels_first"))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ArgumentError(f"{found.owner}: choose one of `crop_to_aspect_ratio` and `pad_to_aspect_ratio`.")
    batch = _batching(found, batch_size)
    require_memory(4 * size[0] * size[1] * len(mode), f"An image of size {size}")
    image_files.pillow()

    def load(path: str) -> Array:
        image = _pixels(path, mode)
        if crop_to_aspect_ratio:
            image = image[aspect_crop(image.shape[:2], size)]
        image = (_resized_with_margins if pad_to_aspect_ratio else resize_array)(image, size, method)
        # As in Keras, the nearest pixel keeps its type.
        image = image.astype(np.uint8) if method == "nearest" else image
        return image.transpose(2, 0, 1) if order == "channels_first" else image

    return found.datasets(load, min(usable_cores(), _MOST_THREADS), batch)


@docstrings.borrowing(image_dataset_from_directory)
def text_dataset_from_directory(
    directory: Any,
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    format: str = "tf",
    verbose: bool = True,
) -> Any:
    """Batches of (texts, labels) from .txt files.

    Args:
        max_length: Only so many bytes of each file are kept, after any byte order mark of UTF-8.

    Returns:
        A `Dataset` with `class_names` and `file_paths`. Texts are (batch,) of bytes.
    """
    found = Directory(
        "text_dataset_from_directory", (".txt",), directory, labels, label_mode,
        class_names, shuffle, seed, validation_split, subset, follow_links, verbose,
    )  # fmt: skip
    found.checked("format", format, _FORMAT)
    length = found.checked("max_length", max_length, checks.optional(checks.natural))

    def load(path: str) -> Array:
        if (text := _bytes_of(path)).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FileFormatError(f"{path} starts with the mark of UTF-16. Save it as UTF-8.")
        return np.array(text.removeprefix(codecs.BOM_UTF8)[:length], object)

    return found.datasets(load, 1, _batching(found, batch_size))


def _sound(path: str) -> tuple[int, Array]:
    """The rate, and (samples, channels) from -1 to 1."""
    from scipy.io import wavfile

    content = _bytes_of(path)
    try:
        rate, samples = wavfile.read(io.BytesIO(content))
    except (ValueError, ArithmeticError, UnboundLocalError, struct.error) as error:
        raise FileFormatError(f"{path} cannot be decoded as a WAV file: {error}") from error
    if samples.dtype.kind != "f":
        samples = samples / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return rate, (samples if samples.ndim > 1 else samples[:, None]).astype(np.float32)


@docstrings.borrowing(image_dataset_from_directory)
def audio_dataset_from_directory(
    directory: Any,
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    sampling_rate: int | None = None,
    output_sequence_length: int | None = None,
    ragged: bool = False,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    verbose: bool = True,
) -> Any:
    """Batches of (sounds, labels) from .wav files.

    Args:
        sampling_rate: If given, each file must have so many samples a second. Nothing is resampled.
        output_sequence_length: The samples that each is cut or padded to. None pads to the batch's longest.
        ragged: Must be False.

    Returns:
        A `Dataset` with `class_names` and `file_paths`. Sounds are (batch, samples, channels), from -1 to 1.
    """
    found = Directory(
        "audio_dataset_from_directory", (".wav",), directory, labels, label_mode,
        class_names, shuffle, seed, validation_split, subset, follow_links, verbose,
    )  # fmt: skip
    found.checked("ragged", ragged, checks.one_of(False))
    wanted = found.checked("sampling_rate", sampling_rate, checks.optional(checks.count))
    length = found.checked("output_sequence_length", output_sequence_length, checks.optional(checks.count))

    def load(path: str) -> Array:
        rate, samples = _sound(path)
        if wanted not in (None, rate):
            raise DataError(f"{path} has {rate} samples a second, and `sampling_rate` is {wanted}. Resample it first.")
        return samples if length is None else np.pad(samples[:length], [(0, max(length - len(samples), 0)), (0, 0)])

    return found.datasets(load, 1, _batching(found, batch_size, Dataset.padded_batch))
