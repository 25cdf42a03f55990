"""Convolutions in ggml's own ops, which want the channels first. The transposes are only views."""

import math
from typing import Any

from ggnet.backend import ggml
from ggnet.backend.expansions import present
from ggnet.backend.gpu.routines import Gpu, form, routine
from ggnet.backend.instructions import Operand
from ggnet.backend.portable import LONGEST_LOOP
from ggnet.backend.process import Process
from ggnet.backend.views import View
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Shape, Tensor

FIRST, LAST, _KERNEL = (0, 3, 1, 2), (0, 2, 3, 1), (3, 2, 0, 1)


def _whole(gpu: Gpu, x: View, order: Shape) -> Operand:
    x = gpu.dense(x.transpose(order))
    return Operand.of(x, *x.shape)


def _evenly_padded(x: Tensor, padding: Padding, fill: float = 0) -> tuple[Tensor, Shape]:
    """ggml pads both ends alike. The rest is added here."""
    even = tuple(map(min, padding))
    rest = [(before - both, after - both) for (before, after), both in zip(padding, even, strict=True)]
    return f.pad(x, [(0, 0), *rest, (0, 0)], constant_values=fill), even


def positions(x: Tensor, window: Window, padding: Padding) -> Shape:
    return window.positions(tuple(size + sum(pair) for size, pair in zip(x.shape[1:3], padding, strict=True)))


def _sliding(window: Window, padding: Shape) -> Shape:
    return *window.strides[::-1], *padding[::-1], *window.dilation[::-1]


def _is_direct(x: Tensor, kernel: Tensor) -> bool:
    # In 16 bits, ggml's convolution also sums in 16 bits.
    fits = max(kernel.size // size for size in kernel.shape[2:]) <= 4 * LONGEST_LOOP
    return Process.matmul_precision != "f16" and fits and x.shape[3] in kernel.shape[2:]


def _convolution(gpu: Gpu, x: View, kernel: View, name: str, shape: Shape, numbers: Shape) -> View:
    out = gpu.new(*(shape[axis] for axis in FIRST))
    gpu.call(name, Operand.of(out, *out.shape), _whole(gpu, kernel, _KERNEL), _whole(gpu, x, FIRST), *numbers)
    return out.transpose(LAST)


@form
def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor | None:
    if not (_is_direct(x, kernel) and x.shape[3] == kernel.shape[2]):
        return None
    shape, (x, even) = (x.shape[0], *positions(x, window, padding), kernel.shape[3]), _evenly_padded(x, padding)
    return nn.biased(routine(_convolution, [x, kernel], shape, "conv_2d_direct", shape, _sliding(window, even)), bias)


@form
def convolve_transposed(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, crop: Padding) -> Tensor | None:
    # ggml has one stride for both axes, and multiplies the zeros between the values too.
    strides = {stride for stride, size in zip(window.strides, x.shape[1:3], strict=True) if size > 1} or {1}
    if not _is_direct(x, kernel) or window.extent != window.size or len(strides) > 1 or (stride := min(strides)) > 2:
        return None
    image = [(size - 1) * stride + extent for size, extent in zip(x.shape[1:3], window.size, strict=True)]
    shape = (x.shape[0], *image, kernel.shape[2])
    y = routine(_convolution, [x, kernel], shape, "conv_transpose_2d_p0", shape, (stride,))
    return nn.biased(nn.cropped(y, crop), bias)


def _patches(gpu: Gpu, x: View, kernel: View, shape: Shape, numbers: Shape) -> View:
    out, sources = gpu.new(*shape), (_whole(gpu, kernel, _KERNEL), _whole(gpu, x, FIRST))
    gpu.call("im2col", Operand.of(out, *shape), *sources, *numbers, True, ggml.F32)
    return out


def _kernel_gradient(g: Tensor, x: Tensor, kernel: Tensor, window: Window, padding: Padding) -> Tensor:
    *_, channels, filters = kernel.shape
    shape, (x, even) = (*g.shape[:3], kernel.size // filters), _evenly_padded(x, padding)
    patches = f.reshape(routine(_patches, [x, kernel], shape, shape, _sliding(window, even)), (-1, shape[3]))
    total = p.matmul(p.swap_last(patches), f.reshape(g, (-1, filters)))
    return f.moveaxis(f.reshape(total, (channels, *window.size, filters)), 0, 2)


def _overhang(g: Tensor, x: Tensor, window: Window, padding: Padding) -> Padding:
    """How far the windows reach beyond each end of the image. They may stop short of its last cells."""
    sizes = zip(x.shape[1:3], g.shape[1:3], window.strides, window.extent, padding, strict=True)
    return [(before, (n - 1) * stride + extent - before - size) for size, n, stride, extent, (before, _) in sizes]


@form
def convolve_gradient(
    g: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding
) -> list[Tensor] | None:
    if x.shape[3] != kernel.shape[2]:
        return None
    dx = nn.convolve_transposed(g, kernel, None, window, _overhang(g, x, window, padding))
    return present([dx, _kernel_gradient(g, x, kernel, window, padding), f.sum(g, (0, 1, 2))], [x, kernel, bias])


@form
def convolve_transposed_gradient(
    g: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, crop: Padding
) -> list[Tensor]:
    inside = nn.cropped(g, [(max(-before, 0), max(-after, 0)) for before, after in crop])
    padding = [(max(before, 0), max(after, 0)) for before, after in crop]
    dx = nn.convolve(inside, kernel, None, window, padding)
    return present([dx, _kernel_gradient(x, inside, kernel, window, padding), f.sum(g, (0, 1, 2))], [x, kernel, bias])


@form
def convolve_depthwise(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Any:
    if kernel.shape[3] > 1 or math.prod(window.size) > LONGEST_LOOP:
        return None
    shape, (x, even) = (x.shape[0], *positions(x, window, padding), x.shape[3]), _evenly_padded(x, padding)
    y = routine(_convolution, [x, p.swap_last(kernel)], shape, "conv_2d_dw_direct", shape, _sliding(window, even))
    return nn.biased(y, bias)


@form
def convolve_depthwise_gradient(
    g: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding
) -> list[Tensor] | None:
    """Both are depthwise convolutions themselves."""
    if kernel.shape[3] > 1:
        return None
    (batch, *image, channels), overhang = g.shape, _overhang(g, x, window, padding)
    spread = [(size - 1) * stride + 1 for size, stride in zip(image, window.strides, strict=True)]
    stuffed = p.embed(g, (batch, *spread, channels), (0,) * 4, (1, *window.strides, 1))
    full = [(extent - 1, extent - 1) for extent in window.extent]
    dx = nn.convolve_depthwise(stuffed, f.flip(kernel, (0, 1)), None, window._replace(strides=(1, 1)), full)

    def side_by_side(images: Tensor) -> Tensor:
        """Each sample's channels as channels of one sample."""
        return f.reshape(f.moveaxis(images, 0, 2), (1, *images.shape[1:3], batch * channels))

    swapped = Window(tuple(image), window.dilation, window.strides)
    parts = nn.convolve_depthwise(side_by_side(x), side_by_side(g)[0, ..., None], None, swapped, padding)
    d_kernel = f.sum(f.reshape(parts[0, : window.size[0], : window.size[1]], (*window.size, batch, channels, 1)), 2)
    return present([nn.cropped(dx, overhang), d_kernel, f.sum(g, (0, 1, 2))], [x, kernel, bias])
