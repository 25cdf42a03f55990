"""Convolution and max pooling in ggml's own ops, which want the channels first. The transposes are only views."""

import itertools
import math
from typing import Any

import numpy as np

from ggnet.backend import ggml
from ggnet.backend.expansions import present
from ggnet.backend.gpu.routines import Gpu, form, is_from, routine
from ggnet.backend.instructions import Operand
from ggnet.backend.portable import LARGEST, LONGEST_LOOP
from ggnet.backend.process import Process
from ggnet.backend.views import View
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Shape, Tensor

_FIRST, _LAST, _KERNEL = (0, 3, 1, 2), (0, 2, 3, 1), (3, 2, 0, 1)
#: A pooling's gradient takes four nodes for each cell of the window.
_MOST_CELLS = 16


def _whole(gpu: Gpu, x: View, order: Shape) -> Operand:
    x = gpu.dense(x.transpose(order))
    return Operand.of(x, *x.shape)


def _evenly_padded(x: Tensor, padding: Padding, fill: float = 0) -> tuple[Tensor, Shape]:
    """ggml pads both ends alike. The rest is added here."""
    even = tuple(map(min, padding))
    rest = [(before - both, after - both) for (before, after), both in zip(padding, even, strict=True)]
    return f.pad(x, [(0, 0), *rest, (0, 0)], constant_values=fill), even


def _positions(x: Tensor, window: Window, padding: Padding) -> Shape:
    return window.positions(tuple(size + sum(pair) for size, pair in zip(x.shape[1:3], padding, strict=True)))


def _sliding(window: Window, padding: Shape) -> Shape:
    return *window.strides[::-1], *padding[::-1], *window.dilation[::-1]


def _is_direct(x: Tensor, kernel: Tensor) -> bool:
    # In 16 bits, ggml's convolution also sums in 16 bits.
    fits = max(kernel.size // size for size in kernel.shape[2:]) <= 4 * LONGEST_LOOP
    return Process.matmul_precision == "f32" and fits and x.shape[3] in kernel.shape[2:]


def _convolution(gpu: Gpu, x: View, kernel: View, name: str, shape: Shape, numbers: Shape) -> View:
    out = gpu.new(*(shape[axis] for axis in _FIRST))
    gpu.call(name, Operand.of(out, *out.shape), _whole(gpu, kernel, _KERNEL), _whole(gpu, x, _FIRST), *numbers)
    return out.transpose(_LAST)


@form
def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor | None:
    if not (_is_direct(x, kernel) and x.shape[3] == kernel.shape[2]):
        return None
    shape, (x, even) = (x.shape[0], *_positions(x, window, padding), kernel.shape[3]), _evenly_padded(x, padding)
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
    out, sources = gpu.new(*shape), (_whole(gpu, kernel, _KERNEL), _whole(gpu, x, _FIRST))
    gpu.call("im2col", Operand.of(out, *shape), *sources, *numbers, True, ggml.F32)
    return out


@form
def convolve_gradient(
    g: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding
) -> list[Tensor] | None:
    *_, channels, filters = kernel.shape
    if x.shape[3] != channels:
        return None
    sizes = zip(x.shape[1:3], g.shape[1:3], window.strides, window.extent, padding, strict=True)
    crop = [(before, (n - 1) * stride + extent - before - size) for size, n, stride, extent, (before, _) in sizes]
    shape, (padded, even) = (*g.shape[:3], kernel.size // filters), _evenly_padded(x, padding)
    patches = f.reshape(routine(_patches, [padded, kernel], shape, shape, _sliding(window, even)), (-1, shape[3]))
    d_kernel = f.reshape(p.matmul(p.swap_last(patches), f.reshape(g, (-1, filters))), (channels, *window.size, filters))
    gradients = nn.convolve_transposed(g, kernel, None, window, crop), f.moveaxis(d_kernel, 0, 2), f.sum(g, (0, 1, 2))
    return present(gradients, [x, kernel, bias])


def _peaks(gpu: Gpu, x: View, window: Window, kind: int = ggml.POOL_MAX) -> View:
    return gpu.pooled(x.transpose(_FIRST), kind, window.size, window.strides).transpose(_LAST)


def _max_pool(gpu: Gpu, x: View, peaks: View, window: Window) -> View:
    # This mean is NaN for a window that holds a NaN, 0 for one of only minus infinity, and otherwise positive.
    x = gpu.dense(x.transpose(_FIRST)).transpose(_LAST)
    marks = _peaks(gpu, gpu._map("sigmoid", gpu._map("scale_bias", x, 2.0**-125, 0.0)), window, ggml.POOL_MEAN)
    tiny = gpu.constant(np.array(2.0**-100, np.float32))
    return gpu._combine("subtract", peaks, gpu._map("trunc", gpu._combine("divide", tiny, marks)))


def _unpool(gpu: Gpu, x: View, peaks: View, g: View, window: Window) -> View:
    """Each cell takes the gradient if it is the maximum, and otherwise passes it on to the next."""
    x, out = gpu.plain(x), gpu.new(*x.transpose(_FIRST).shape).transpose(_LAST)
    overlaps = any(size > stride for size, stride in zip(window.size, window.strides, strict=True))
    if overlaps or g.size * math.prod(window.size) < out.size:
        gpu.fill(out, 0)
    *cells, last = (
        [view.slice(g.shape, (0, *cell, 0), (1, *window.strides, 1)) for view in (x, out)]
        for cell in itertools.product(*map(range, window.size))
    )
    g = gpu.plain(g)
    for values, target in cells:
        passed = gpu._combine("gate", gpu._map("sgn", gpu._combine("subtract", peaks, values)), g)
        if overlaps:
            gpu.elementwise("add", target, target, gpu._combine("subtract", g, passed))
        else:
            gpu.elementwise("subtract", target, g, passed)
        g = passed
    gpu.elementwise("add", last[1], last[1], g) if overlaps else gpu.copy(last[1], g)
    return out


def _padded(x: Tensor, window: Window, padding: Padding) -> tuple[Tensor, Tensor]:
    """With its maxima as ggml finds them."""
    shape = (x.shape[0], *_positions(x, window, padding), x.shape[3])
    x = f.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-math.inf)
    return x, routine(_peaks, [x], shape, window)


def _before_relu(y: Tensor) -> Tensor | None:
    source = p.unreshaped(y)
    return p.reshape(source.inputs[0], y.shape) if source.op is p.UNARY and source.kind == "relu" else None


@form
def max_pool(x: Tensor, window: Window, padding: Padding) -> Any:
    if (inner := _before_relu(x)) is not None:
        return f.relu(max_pool(inner, window, padding))
    x, peaks = _padded(x, window, padding)
    return routine(_max_pool, [x, peaks], peaks.shape, window)


@form
def max_pool_gradient(g: Tensor, x: Tensor, window: Window, padding: Padding) -> list[Tensor] | None:
    if math.prod(window.size) > _MOST_CELLS:
        return None
    padded, peaks = _padded(x, window, padding)
    return [nn.cropped(routine(_unpool, [padded, peaks, g], padded.shape, window), padding)]


def _relu_gradient(gpu: Gpu, y: View, g: View) -> View:
    return gpu._combine("gate", gpu._map("sgn", y), gpu._clamped(g, -LARGEST, LARGEST))


@form
def activation_gradient(name: str, y: Tensor, g: Tensor) -> Any:
    if name != "relu":
        return None
    unpool = p.unreshaped(g)
    if is_from(unpool, _unpool) and p.unreshaped(unpool.inputs[0]) is p.unreshaped(y):
        # Only the maxima get a gradient, so the slope is taken on the small side of the pooling.
        (pooled, _, pooled_g), (window,), padding = unpool.inputs, unpool.attrs["parameters"], [(0, 0)] * 2
        if (x := _before_relu(pooled)) is not None:
            peaks = _padded(x, window, padding)[1]
            slope = routine(_relu_gradient, [peaks, pooled_g], peaks.shape)
            return p.reshape(unpool.on([x, peaks, slope]), g.shape)
    return routine(_relu_gradient, [y, g], g.shape)
