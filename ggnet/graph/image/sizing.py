"""Resizing, cropping and padding images, and cutting them into patches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn, resampling, sliding
from ggnet.graph.image.pictures import Pictures
from ggnet.graph.primitives import Window, as_float, resized
from ggnet.graph.shaping import axes_of, require_room
from ggnet.graph.sliding import Sizes
from ggnet.graph.tensor import Shape, Tensor, as_tensor
from ggnet.graph.trace import is_compared

__all__ = ["crop_images", "extract_patches", "extract_patches_3d", "pad_images", "resize", "scale_and_translate"]

resizing_method = checks.one_of("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")
#: What `scale_and_translate` calls the kernels.
_METHODS = {
    **{prefix + name: f"bi{name}" for name in ("linear", "cubic") for prefix in ("", "bi", "tri")},
    **{name: name for name in ("lanczos3", "lanczos5")},
}


def _height_and_width(value: Any) -> Shape:
    if len(sizes := checks.sequence(checks.count)(value)) != 2:
        raise checks.Expected("(height, width)")
    return tuple(sizes)


def resize(
    images: Any,
    size: Sequence[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    """Images in another size: stretched, or first cropped or padded to its aspect ratio.

    Args:
        images: One image of (height, width, channels), or a batch of them. Integers are rounded, and stay integers.
        size: The new (height, width).
        interpolation: "bilinear", "nearest", "bicubic", "lanczos3" or "lanczos5".
        antialias: Whether to smooth when shrinking.
        crop_to_aspect_ratio: Whether to cut out the middle, so that nothing is stretched.
        pad_to_aspect_ratio: Whether to add margins instead.
        fill_mode: Must be "constant".
        fill_value: The value of those margins.
        data_format: "channels_last", which None also means, or "channels_first".

    Example:
        >>> ops.image.resize(np.ones((2, 8, 8, 3)), (4, 6)).shape
        (2, 4, 6, 3)
    """
    call = Pictures("resize", images, data_format)
    x, size = call.x, call.checked("size", size, _height_and_width)
    method = call.checked("interpolation", interpolation, resizing_method)
    call.checked("fill_mode", fill_mode, checks.one_of("constant"))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ArgumentError("resize takes `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")
    if crop_to_aspect_ratio:
        x = x[:, *resampling.aspect_crop(x.shape[1:3], size)]
    if pad_to_aspect_ratio:
        x = f.pad(x, [(0, 0), *resampling.aspect_padding(x.shape[1:3], size), (0, 0)], constant_values=fill_value)
    require_room(size, f"An image of size {size}")
    for axis, count in enumerate(size, 1):
        if count != x.shape[axis] or is_compared():
            x = resampling.resized(x, axis, count, method, bool(antialias))
    if (whole := call.given.attrs.get("whole")) is not None:
        x = f.clip(x, float(np.iinfo(whole.dtype).min), float(np.iinfo(whole.dtype).max))
    return call.restored_with_type(x)


def scale_and_translate(
    images: Any,
    output_shape: Sequence[int],
    scale: Any,
    translation: Any,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> Tensor:
    """Resamples a tensor, so that what lay at `x` on an axis comes to lie at `x * scale + translation`.

    Args:
        images: A tensor of any rank.
        output_shape: The result's shape, with a size for every axis.
        scale: A factor for each of the `spatial_dims`.
        translation: A shift for each of them, in pixels of the result.
        spatial_dims: The axes to resample.
        method: "linear" or "cubic", also with "bi" or "tri" in front; "lanczos3" or "lanczos5".
        antialias: Whether to smooth when shrinking.
    """
    x, scale, translation = (as_float(as_tensor(one)) for one in (images, scale, translation))
    kernel = _METHODS[checks.checked("scale_and_translate", "method", method, checks.one_of(*_METHODS))]
    shape = checks.checked("scale_and_translate", "output_shape", output_shape, checks.sequence(checks.count))
    axes = axes_of(spatial_dims, x.ndim)
    if len(shape) != x.ndim or not scale.shape == translation.shape == (len(axes),):
        raise ShapeError(
            f"scale_and_translate needs an `output_shape` of {x.ndim} sizes, and a `scale` and a `translation` of "
            f"shape ({len(axes)},), got {shape}, {scale.shape} and {translation.shape}."
        )
    for axis, factor, shift in zip(axes, f.unstack(scale), f.unstack(translation), strict=True):
        x = resampling.resampled(x, axis, shape[axis], 1 / factor, shift / factor, kernel, antialias)
    return x


def _margins(call: Pictures, kind: str, given: Sequence[Any]) -> list[tuple[int, int]]:
    """What to add or cut at each side, from the arguments (top, left, bottom, right, height, width)."""
    names = [*(f"{side}_{kind}" for side in ("top", "left", "bottom", "right")), "target_height", "target_width"]
    values = [call.checked(name, x, checks.optional(checks.natural)) for name, x in zip(names, given, strict=True)]
    margins = []
    for axis, size in enumerate(call.x.shape[1:3]):
        before, after, target = three = values[axis::2]
        told = ", ".join(f"{name}={x}" for name, x in zip(names[axis::2], three, strict=True))
        if three.count(None) != 1:
            raise ArgumentError(f"{call.owner} needs exactly two of three numbers for each axis, got {told}.")
        if target is not None:
            total = target - size if kind == "padding" else size - target
            before, after = (total - after, after) if before is None else (before, total - before)
        if min(before, after) < 0 or (kind == "cropping" and before + after >= size):
            raise ShapeError(f"{call.owner}: {told} do not fit an axis of size {size}.")
        margins.append((before, after))
    return margins


def pad_images(
    images: Any,
    top_padding: int | None = None,
    left_padding: int | None = None,
    bottom_padding: int | None = None,
    right_padding: int | None = None,
    target_height: int | None = None,
    target_width: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """`images` with zeros around them. `data_format` is as in `resize`.

    Give exactly two of `top_padding`, `bottom_padding` and `target_height`, and two of `left_padding`, `right_padding`
    and `target_width`. All count pixels.
    """
    call = Pictures("pad_images", images, data_format)
    given = top_padding, left_padding, bottom_padding, right_padding, target_height, target_width
    return call.restored_with_type(f.pad(call.x, [(0, 0), *_margins(call, "padding", given), (0, 0)]))


def crop_images(
    images: Any,
    top_cropping: int | None = None,
    left_cropping: int | None = None,
    bottom_cropping: int | None = None,
    right_cropping: int | None = None,
    target_height: int | None = None,
    target_width: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """`images` without their margins. `data_format` is as in `resize`.

    Give exactly two of `top_cropping`, `bottom_cropping` and `target_height`, and two of `left_cropping`,
    `right_cropping` and `target_width`. All count pixels.
    """
    call = Pictures("crop_images", images, data_format)
    given = top_cropping, left_cropping, bottom_cropping, right_cropping, target_height, target_width
    return call.restored_with_type(nn.cropped(call.x, _margins(call, "cropping", given)))


def _patches(call: Pictures, size: Sizes, strides: Sizes | None, dilation: Sizes, padding: str) -> Tensor:
    x, mode = call.x, call.checked("padding", padding, sliding.padding_mode)
    rank, given = x.ndim - 2, {"size": size, "strides": strides or size, "dilation_rate": dilation}
    window = Window(*(call.checked(name, value, checks.per_axis(rank, checks.count)) for name, value in given.items()))
    margins, counts = nn.window_padding(mode, x.shape[1:-1], window), x.shape[:-1]
    # One axis at a time, from the last. Its taps join the channels, in front.
    for axis in range(rank, 0, -1):
        rows = f.reshape(x, (math.prod(counts[:axis]), counts[axis], math.prod(counts[axis + 1 :]), -1))
        x = nn.patches(as_float(rows), Window(*((sizes[axis - 1], 1) for sizes in window)), [margins[axis - 1], (0, 0)])
        counts = resized(counts, axis, x.shape[1])
    return call.restored_with_type(f.reshape(x, (*counts, -1)))


def extract_patches(
    images: Any,
    size: Sizes,
    strides: Sizes | None = None,
    dilation_rate: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Each window's values as the channels of one pixel, in the order (row, column, channel).

    Args:
        images: One image of (height, width, channels), or a batch of them.
        size: The window: one number, or (height, width). Three sizes are for volumes.
        strides: The step between windows. None means `size`.
        dilation_rate: The distance between the pixels of a window.
        padding: "valid" for none, or "same" for zeros that keep the size at a stride of 1.
        data_format: "channels_last", which None also means, or "channels_first".

    Example:
        >>> ops.image.extract_patches(np.ones((2, 8, 8, 3)), 4).shape
        (2, 2, 2, 48)
    """
    rank = 3 if isinstance(size, list | tuple) and len(size) == 3 else 2
    return _patches(Pictures("extract_patches", images, data_format, rank), size, strides, dilation_rate, padding)


def extract_patches_3d(
    volumes: Any,
    size: Sizes,
    strides: Sizes | None = None,
    dilation_rate: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """As `extract_patches`, for `volumes` of (depth, height, width, channels), or a batch of them.

    `size`, `strides` and `dilation_rate` are one number or three. `padding` and `data_format` are the same.
    """
    return _patches(Pictures("extract_patches_3d", volumes, data_format, 3), size, strides, dilation_rate, padding)
