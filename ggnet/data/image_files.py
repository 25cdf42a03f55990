"""Images between files, Pillow and arrays."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggnet.base import checks, docstrings, files
from ggnet.base.machine import require_memory
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, ArgumentTypeError, FileFormatError, MissingExtraError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import sliding
from ggnet.graph.image.sizing import resize
from ggnet.graph.resampling import aspect_crop
from ggnet.graph.tensor import Array
from ggnet.tracing.function import run_or_trace

__all__ = ["array_to_img", "img_to_array", "load_img", "save_img"]

#: Pillow's modes that serve as they are. Any other is converted to the first.
_MODES = {"rgb": ("RGB",), "rgba": ("RGBA",), "grayscale": ("L", "I;16", "I")}
_INTERPOLATION = checks.one_of("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos")


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise MissingExtraError("Images need Pillow. Install it: pip install pillow") from None
    return Image


def decoded(path: Any, owner: str = "load_img") -> Any:
    """The Pillow image in a file or a `BytesIO`, read to its end."""
    library, name = pillow(), "The stream"
    if not isinstance(path, io.BytesIO):
        name = checks.checked(owner, "path", os.fsdecode(path) if isinstance(path, bytes) else path, checks.file_path)
        with files.explained(name, "read"):
            path = io.BytesIO(Path(name).read_bytes())
    try:
        image = library.open(path)
        image.load()
    except library.UnidentifiedImageError:
        raise FileFormatError(f"{name} is no image in a format that Pillow knows.") from None
    except (OSError, ValueError, SyntaxError, EOFError, library.DecompressionBombError) as error:
        raise FileFormatError(f"{name} cannot be decoded as an image: {error}") from error
    return image


def load_img(
    path: Any,
    color_mode: str = "rgb",
    target_size: Sequence[int] | None = None,
    interpolation: str = "nearest",
    keep_aspect_ratio: bool = False,
) -> Any:
    """Reads an image file as a Pillow image.

    Args:
        path: A path, or a `BytesIO`.
        color_mode: "rgb", "rgba" or "grayscale".
        target_size: The (height, width) to resize it to. None keeps its size.
        interpolation: "nearest", "bilinear", "bicubic", "hamming", "box" or "lanczos".
        keep_aspect_ratio: Whether to cut out the middle before resizing, so that nothing is stretched.
    """
    modes = _MODES[checks.checked("load_img", "color_mode", color_mode, checks.one_of(*_MODES))]
    method = checks.checked("load_img", "interpolation", interpolation, _INTERPOLATION)
    size = checks.checked("load_img", "target_size", target_size, checks.optional(checks.sequence(checks.count)))
    if size is not None and len(size) not in (2, 3):  # programs pass a model's input shape, with its channels
        raise ArgumentError(f"load_img: `target_size` must be (height, width), got {target_size!r}.")
    image = decoded(path)
    image = image if image.mode in modes else image.convert(modes[0])
    if size is None or image.size == (size[1], size[0]):
        return image
    require_memory(4 * size[0] * size[1], f"An image of size {size}")
    rows, columns = aspect_crop(image.size[::-1], size)
    box = (columns.start, rows.start, columns.stop, rows.stop) if keep_aspect_ratio else None
    return image.resize((size[1], size[0]), pillow().Resampling[method.upper()], box)


def _values(owner: str, image: Any, dtype: Any) -> Array:
    dtype = checks.checked(owner, "dtype", dtype or "float32", checks.numeric_type)
    try:
        return np.asarray(image, dtype)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{owner} takes an image or an array of numbers, got {image!r:.100}.") from None


def _is_channels_first(owner: str, data_format: Any) -> bool:
    return bool(checks.checked(owner, "data_format", data_format, sliding.data_format) == sliding.FIRST)


def img_to_array(img: Any, data_format: str | None = None, dtype: Any = None) -> Array:
    """The Pillow image `img` as an array of (height, width, channels), in `dtype` or else float32.

    With `data_format="channels_first"`, the channels come first.
    """
    x = _values("img_to_array", img, dtype)
    if x.ndim not in (2, 3):
        raise ShapeError(f"img_to_array takes one image, with 2 or 3 axes, got the shape {x.shape}.")
    x = np.atleast_3d(x)
    return np.moveaxis(x, -1, 0) if _is_channels_first("img_to_array", data_format) else x


def array_to_img(x: Any, data_format: str | None = None, scale: bool = True, dtype: Any = None) -> Any:
    """An array as a Pillow image.

    Args:
        x: One image as (height, width, channels), with 1, 3 or 4 channels.
        data_format: "channels_first" if the channels come first.
        scale: Whether its values are stretched to run from 0 to 255.
        dtype: The type to read them as. None is float32.
    """
    given = _values("array_to_img", x, dtype)
    x = np.moveaxis(given, 0, -1) if _is_channels_first("array_to_img", data_format) and given.ndim else given
    if x.ndim != 3 or x.shape[2] not in (1, 3, 4) or not x.size:
        raise ShapeError(f"An image must have 3 axes, and 1, 3 or 4 channels, got the shape {given.shape}.")
    if scale:
        x = x - x.min()
        x = x / (x.max() or 1) * 255
    if x.shape[2] > 1:
        return pillow().fromarray(x.astype(np.uint8))
    return pillow().fromarray(x[..., 0].astype(np.int32 if x.max() > 255 else np.uint8))


@docstrings.borrowing(array_to_img)
def save_img(
    path: Any, x: Any, data_format: str | None = None, file_format: str | None = None, scale: bool = True, **kwargs: Any
) -> None:
    """Writes an array to an image file. A failed save leaves an earlier file whole.

    Args:
        path: A path, or an open file.
        file_format: Such as "png". None goes by the ending of the name.
        **kwargs: Passed to Pillow's `save`.
    """
    image, is_open = array_to_img(x, data_format, scale), hasattr(path, "write")
    name = str(getattr(path, "name", "")) if is_open else checks.checked("save_img", "path", path, checks.file_path)
    wanted = (
        checks.checked("save_img", "file_format", file_format, checks.optional(checks.text)) or Path(name).suffix[1:]
    )
    kind = pillow().registered_extensions().get(f".{wanted.lower()}", wanted.upper())
    if kind not in pillow().SAVE:
        raise ArgumentError(f'save_img cannot write the format {wanted!r}. Give an ending or `file_format` like "png".')
    if (image.mode, kind) == ("RGBA", "JPEG"):
        warn("JPEG has no alpha channel, so the image is saved as RGB.")
        image = image.convert("RGB")
    with files.explained(name or "the image", "write"):
        image.save(buffer := io.BytesIO(), kind, **kwargs)
    if is_open:
        path.write(buffer.getvalue())
    else:
        files.write({name: [buffer.getvalue()]})


def smart_resize(
    x: Any, size: Sequence[int], interpolation: str = "bilinear", data_format: str = "channels_last"
) -> Any:
    """The largest middle part of the images `x` that has the aspect ratio of `size`, resized to it, as floats.

    `size` is (height, width). `interpolation` and `data_format` are as in `ops.image.resize`.
    """
    options: dict[str, Any] = {"crop_to_aspect_ratio": True, "data_format": data_format}
    return run_or_trace(lambda: resize(f.copy(f.cast(x, "float32")), size, interpolation, **options))
