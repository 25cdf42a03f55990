"""Convolution and pooling over 1 to 3 axes, in the composites for images.

A sequence is an image of height 1, and a volume is a batch of images with a second pass along its depth.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import low_rank, nn
from ggnet.graph.composites import composite
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window, as_float, resized
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Shape, Tensor, as_tensor

__all__ = [
    "adaptive_average_pool", "adaptive_max_pool", "average_pool", "conv", "conv_transpose", "depthwise_conv",
    "max_pool", "separable_conv",
]  # fmt: skip

Sizes = int | Sequence[int]
FIRST = "channels_first"
data_format = checks.one_of(None, "channels_last", FIRST)
padding_mode = checks.one_of("valid", "same")


def channels_last(x: Tensor, data_format: str | None) -> Tensor:
    return f.moveaxis(x, 1, -1) if data_format == FIRST else x


def restored(y: Tensor, data_format: str | None) -> Tensor:
    """The inverse of `channels_last`."""
    return f.moveaxis(y, -1, 1) if data_format == FIRST else y


def _at_least_2d(sizes: Shape) -> Shape:
    return (1, *sizes) if len(sizes) == 1 else sizes


def window_of(size: Shape, strides: Shape, dilation: Shape | None = None) -> Window:
    return Window(*map(_at_least_2d, (size, strides, dilation or (1,) * len(size))))


def image_size(x: Tensor) -> Shape:
    return _at_least_2d(x.shape[1:-1])


def on_image(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    return compute(x) if x.ndim == 4 else f.squeeze(compute(f.expand_dims(x, 1)), 1)


def _split(window: Window) -> tuple[Window, Window]:
    """Of a volume: the window along its depth, and that in each image."""
    return Window(*((sizes[0], 1) for sizes in window)), Window(*(sizes[1:] for sizes in window))


def _images(volume: Tensor) -> Tensor:
    return f.reshape(volume, (-1, *volume.shape[2:]))


# These take the channels last, and the windows of `window_of`.


def patches(x: Tensor, window: Window, padding: Padding) -> Tensor:
    """As `nn.patches_of`. In a volume, the height and the width count as one axis."""
    if x.ndim < 5:
        return nn.patches_of(x if x.ndim == 4 else f.expand_dims(x, 1), window, padding)
    along, within = _split(window)
    y = nn.patches_of(_images(x), within, padding[1:])
    y = nn.patches_of(f.reshape(y, (*x.shape[:2], -1, math.prod(y.shape[3:]))), along, [padding[0], (0, 0)])
    return f.reshape(y, (*y.shape[:4], -1, x.shape[4]))


def convolved(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor:
    kernel = f.reshape(kernel, window.size + kernel.shape[-2:])
    if x.ndim < 5:
        return on_image(x, lambda x: low_rank.convolve(x, kernel, bias, window, padding))
    # The images that one output reads become its channels, within each group.
    (along, within), (batch, depth, *image, channels) = _split(window), x.shape
    taps = nn.patches(f.reshape(x, (batch, depth, -1, channels)), along, [padding[0], (0, 0)])
    taps = f.swapaxes(f.reshape(taps, (*taps.shape[:4], -1, kernel.shape[3])), 3, 4)
    kernel = f.reshape(f.moveaxis(kernel, 0, 2), (*within.size, -1, kernel.shape[4]))
    y = nn.convolve(f.reshape(taps, (-1, *image, along.size[0] * channels)), kernel, bias, within, padding[1:])
    return f.reshape(y, (batch, -1, *y.shape[1:]))


def convolved_depthwise(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor:
    if x.ndim == 5:
        return convolved(x, f.reshape(kernel, (*window.size, 1, -1)), bias, window, padding)
    kernel = f.reshape(kernel, window.size + kernel.shape[-2:])
    return on_image(x, lambda x: nn.convolve_depthwise(x, kernel, bias, window, padding))


def convolved_pointwise(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    window = window_of(*[(1,) * (x.ndim - 2)] * 2)
    return convolved(x, kernel, bias, window, [(0, 0)] * len(window.size))


def convolved_transposed(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, crop: Padding) -> Tensor:
    kernel = f.reshape(kernel, window.size + kernel.shape[-2:])
    if x.ndim < 5:
        return on_image(x, lambda x: nn.convolve_transposed(x, kernel, bias, window, crop))
    (along, within), (filters, channels) = _split(window), kernel.shape[3:]
    kernel = f.reshape(f.moveaxis(kernel, 0, 2), (*within.size, -1, channels))
    taps = nn.convolve_transposed(_images(x), kernel, None, within, crop[1:])
    y = nn.folded(f.reshape(taps, (*x.shape[:2], -1, *along.size, filters)), along, [crop[0], (0, 0)])
    return nn.biased(f.reshape(y, (*y.shape[:2], *taps.shape[1:3], filters)), bias)


def transposed_margins(mode: str, window: Window, output_padding: Shape | None) -> Padding:
    """What a transposed convolution cuts from each end of its full result."""
    margins = []
    extras = (*[None] * 3, *(output_padding or ()))[-len(window.size) :]
    for extent, stride, extra in zip(window.extent, window.strides, extras, strict=True):
        if mode == "valid":
            margins.append((0, -max(stride - extent, 0) if extra is None else -extra))
        else:
            total = extent - (stride if extra is None else extent % 2 + extra)
            before = max(total, 0) // 2
            margins.append((before, total - before))
    return margins


def pooled(pool: Callable[..., Tensor], x: Tensor, window: Window, padding: Padding) -> Tensor:
    if x.ndim < 5:
        return on_image(x, lambda x: pool(x, window, padding))
    # The depth comes second, so that a maximum's gradient goes to the first of equals.
    along, within = _split(window)
    images = pool(_images(x), within, padding[1:])
    y = pool(f.reshape(images, (*x.shape[:2], -1, x.shape[4])), along, [padding[0], (0, 0)])
    return f.reshape(y, y.shape[:2] + images.shape[1:])


def pooled_to(pool: Callable[..., Tensor], x: Tensor, sizes: Shape) -> Tensor:
    """Window i of n, on an axis of length m, runs from floor(i m / n) to ceil((i + 1) m / n)."""
    for axis, count in reversed(list(enumerate(sizes, 1))):
        require_room([count], f"Pooling to the size {count}")
        rows = f.reshape(x, (math.prod(x.shape[:axis]), 1, x.shape[axis], -1))
        x = f.reshape(adaptive_pool(rows, count, pool is nn.average_pool), resized(x.shape, axis, count))
    return x


@composite
def adaptive_pool(x: Tensor, count: int, averages: bool) -> Tensor:
    """Along axis 2 of an image of height 1."""
    edges = np.arange(count + 1) * x.shape[2]
    starts, ends = edges[:-1, None] // count, -(-edges[1:, None] // count)
    places = starts + np.arange(width := int((ends - starts).max()))
    if x.shape[2] % count:
        # A short window repeats its last cell, which a mean must leave out.
        x = f.take(x, np.minimum(places, ends - 1).ravel(), 2)
        if averages:
            x = x * ((places < ends) * width / (ends - starts)).reshape(-1, 1)
    return (nn.average_pool if averages else nn.max_pool)(x, window_of((width,), (width,)), [(0, 0)] * 2)


def require_steps_or_gaps(owner: str, strides: Shape, dilation: Shape) -> None:
    if max(strides) > 1 and max(dilation) > 1:
        raise ArgumentError(f"{owner}: `strides` and `dilation_rate` cannot both exceed 1.")


def require_less_than_strides(owner: str, output_padding: Shape | None, strides: Shape) -> None:
    if any(extra >= stride for extra, stride in zip(output_padding or (), strides, strict=False)):
        raise ArgumentError(f"{owner}: `output_padding` must be less than `strides`.")


class _Call:
    """The checked arguments of one of the ops below."""

    def __init__(self, op: str, inputs: Any, format: str | None, padding: str = "valid") -> None:
        x = as_float(as_tensor(inputs))
        if x.ndim not in (3, 4, 5):
            raise ShapeError(
                f"{op}: `inputs` needs a batch, 1 to 3 spatial axes and channels, got the shape {x.shape}."
            )
        self.op, self.format = op, checks.checked(op, "data_format", format, data_format)
        self.x, self.padding = channels_last(x, self.format), checks.checked(op, "padding", padding, padding_mode)

    def sizes(self, argument: str, value: Any, check: checks.Check = checks.count) -> Shape:
        return tuple(checks.checked(self.op, argument, value, checks.per_axis(self.x.ndim - 2, check)))

    def kernel(self, value: Any, fits: Callable[[int, int], bool]) -> Tensor:
        """`fits` gets its last two sizes."""
        kernel = as_float(as_tensor(value))
        if kernel.ndim != self.x.ndim or not fits(*kernel.shape[-2:]):
            raise ShapeError(
                f"{self.op}: a kernel of shape {kernel.shape} does not fit inputs with {self.x.ndim - 2} spatial axes "
                f"and {self.x.shape[-1]} channels."
            )
        return kernel

    def window(self, size: Shape, strides: Sizes, dilation: Sizes = 1) -> tuple[Window, Padding]:
        window = window_of(size, self.sizes("strides", strides), self.sizes("dilation_rate", dilation))
        return window, nn.window_padding(self.padding, image_size(self.x), window)

    def depthwise(self, kernel: Any, strides: Sizes, dilation: Sizes) -> Tensor:
        kernel = self.kernel(kernel, lambda channels, _: channels == self.x.shape[-1])
        return convolved_depthwise(self.x, kernel, None, *self.window(kernel.shape[:-2], strides, dilation))

    def pool(self, pool: Callable[..., Tensor], size: Sizes, strides: Sizes | None) -> Tensor:
        window = self.window(self.sizes("pool_size", size), size if strides is None else strides)
        return restored(pooled(pool, self.x, *window), self.format)

    def pool_to(self, pool: Callable[..., Tensor], size: Sizes) -> Tensor:
        return restored(pooled_to(pool, self.x, self.sizes("output_size", size)), self.format)


def conv(
    inputs: Any,
    kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """Convolution over 1 to 3 axes. As in the layers, the kernel is not flipped.

    Args:
        inputs: (batch, ..., channels), with 1 to 3 spatial axes.
        kernel: The window's sizes, and then (channels, filters). If it has only a part of the channels, each such group
            of them gets its own share of the filters.
        strides: The step between windows: one number, or one for each spatial axis.
        padding: "valid" for none, or "same" for zeros that keep the size at a stride of 1.
        data_format: "channels_last", which None also means, or "channels_first".
        dilation_rate: The distance between the kernel's taps: one number, or one for each spatial axis.

    Returns:
        (batch, ..., filters)

    Example:
        >>> ops.conv(np.ones((1, 8, 8, 3)), np.ones((3, 3, 3, 4)), strides=2, padding="same").shape
        (1, 4, 4, 4)
    """
    call = _Call("conv", inputs, data_format, padding)
    channels = call.x.shape[-1]
    kernel = call.kernel(kernel, lambda depth, filters: not (channels % depth or filters % (channels // depth)))
    y = convolved(call.x, kernel, None, *call.window(kernel.shape[:-2], strides, dilation_rate))
    return restored(y, call.format)


def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """A convolution of each channel by itself, which gives `channels * multiplier` channels.

    `kernel` has the window's sizes, and then (channels, multiplier). `inputs`, `strides`, `padding`, `data_format` and
    `dilation_rate` are as in `conv`.
    """
    call = _Call("depthwise_conv", inputs, data_format, padding)
    return restored(call.depthwise(kernel, strides, dilation_rate), call.format)


def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """`depthwise_conv` with `depthwise_kernel`, and then `conv` with `pointwise_kernel`, which mixes the channels.

    That one has a 1 for each spatial axis, and then `(channels * multiplier, filters)`. `inputs`, `strides`, `padding`,
    `data_format` and `dilation_rate` are as in `conv`.
    """
    call = _Call("separable_conv", inputs, data_format, padding)
    y = conv(call.depthwise(depthwise_kernel, strides, dilation_rate), pointwise_kernel, 1, "valid", "channels_last")
    return restored(y, call.format)


def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    output_padding: Sizes | None = None,
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """The transpose of `conv`, which spreads each input over a window, and so makes images larger.

    Args:
        inputs: (batch, ..., channels), with 1 to 3 spatial axes.
        kernel: The window's sizes, and then (filters, channels).
        strides: The step between windows: one number, or one for each spatial axis.
        padding: "valid" keeps all that the windows cover. "same" gives the input's size times the stride.
        output_padding: Cells to add at the end of each axis, fewer than `strides`. If it is given, "same" adds them to
            `(size - 1) * strides`, and one more for a window of odd extent.
        data_format: "channels_last", which None also means, or "channels_first".
        dilation_rate: The distance between the kernel's taps: one number, or one for each spatial axis.
    """
    call = _Call("conv_transpose", inputs, data_format, padding)
    kernel = call.kernel(kernel, lambda _, channels: channels == call.x.shape[-1])
    window, _ = call.window(kernel.shape[:-2], strides, dilation_rate)
    extras = None if output_padding is None else call.sizes("output_padding", output_padding, checks.natural)
    require_less_than_strides(call.op, extras, call.sizes("strides", strides))
    y = convolved_transposed(call.x, kernel, None, window, transposed_margins(call.padding, window, extras))
    return restored(y, call.format)


def max_pool(
    inputs: Any, pool_size: Sizes, strides: Sizes | None = None, padding: str = "valid", data_format: str | None = None
) -> Tensor:
    """The maximum of each window, for each channel. Its gradient goes to the first of equal values.

    Args:
        inputs: (batch, ..., channels), with 1 to 3 spatial axes.
        pool_size: The window's size: one number, or one for each spatial axis.
        strides: The step between windows. None means `pool_size`.
        padding: "valid" for none, or "same" to keep the size at a stride of 1. The padding never counts.
        data_format: "channels_last", which None also means, or "channels_first".
    """
    return _Call("max_pool", inputs, data_format, padding).pool(nn.max_pool, pool_size, strides)


def average_pool(
    inputs: Any, pool_size: Sizes, strides: Sizes | None = None, padding: str = "valid", data_format: str | None = None
) -> Tensor:
    """The mean of each window, for each channel, not counting padding.

    `inputs`, `pool_size`, `strides`, `padding` and `data_format` are as in `max_pool`.
    """
    return _Call("average_pool", inputs, data_format, padding).pool(nn.average_pool, pool_size, strides)


def adaptive_max_pool(inputs: Any, output_size: Sizes, data_format: str | None = None) -> Tensor:
    """The maxima of windows that cover `inputs` evenly, so that the result has the size `output_size`.

    That is one number, or one for each spatial axis. `inputs` and `data_format` are as in `max_pool`.
    """
    return _Call("adaptive_max_pool", inputs, data_format).pool_to(nn.max_pool, output_size)


def adaptive_average_pool(inputs: Any, output_size: Sizes, data_format: str | None = None) -> Tensor:
    """As `adaptive_max_pool(inputs, output_size, data_format)`, with the mean of each window."""
    return _Call("adaptive_average_pool", inputs, data_format).pool_to(nn.average_pool, output_size)
