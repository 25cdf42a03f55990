"""Pooling, with the channels first."""

import itertools
import math
from typing import Any

import numpy as np

from ggnet.backend import ggml
from ggnet.backend.gpu.images import FIRST, LAST, positions
from ggnet.backend.gpu.routines import Gpu, form, is_from, routine
from ggnet.backend.portable import LARGEST, LONGEST_LOOP
from ggnet.backend.views import View
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Tensor

#: A pooling's gradient takes four nodes for each cell of the window.
_MOST_CELLS = 16


def _pooled(gpu: Gpu, x: View, window: Window, kind: int = ggml.POOL_MAX) -> View:
    return gpu.pooled(x.transpose(FIRST), kind, window.size, window.strides).transpose(LAST)


@form
def average_pool(x: Tensor, window: Window, padding: Padding) -> Tensor | None:
    if (cells := math.prod(window.size)) > LONGEST_LOOP:
        return None
    shape = x.shape[0], *positions(x, window, padding), x.shape[3]
    means: Tensor = routine(_pooled, [f.pad(x, [(0, 0), *padding, (0, 0)])], shape, window, ggml.POOL_MEAN)
    return means * (nn.cell_shares(x, window, padding) * cells) if np.any(padding) else means


def _max_pool(gpu: Gpu, x: View, peaks: View, window: Window) -> View:
    # This mean is NaN for a window that holds a NaN, 0 for one of only minus infinity, and otherwise positive.
    x = gpu.dense(x.transpose(FIRST)).transpose(LAST)
    marks = _pooled(gpu, gpu._map("sigmoid", gpu._map("scale_bias", x, 2.0**-125, 0.0)), window, ggml.POOL_MEAN)
    tiny = gpu.constant(np.array(2.0**-100, np.float32))
    return gpu._combine("subtract", peaks, gpu._map("trunc", gpu._combine("divide", tiny, marks)))


def _unpool(gpu: Gpu, x: View, peaks: View, g: View, window: Window) -> View:
    """Each cell takes the gradient if it is the maximum, and otherwise passes it on to the next."""
    x, out = gpu.plain(x), gpu.new(*x.transpose(FIRST).shape).transpose(LAST)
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
    shape = (x.shape[0], *positions(x, window, padding), x.shape[3])
    x = f.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-math.inf)
    return x, routine(_pooled, [x], shape, window)


def _before_relu(y: Tensor) -> Tensor | None:
    source = p.unreshaped(y)
    return p.reshape(source.inputs[0], y.shape) if source.op is p.UNARY and source.kind == "relu" else None


@form
def max_pool(x: Tensor, window: Window, padding: Padding) -> Any:
    if math.prod(window.size) > LONGEST_LOOP:
        return None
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
