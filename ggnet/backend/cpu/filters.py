"""The forms of convolution and pooling. A convolution that has none is a product with a view of its patches."""

import math
from typing import Any

import numpy as np

from ggnet.backend.cpu.kernel_calls import Table, form, kernel, lanes, rounded_up, threads_for
from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.expansions import present
from ggnet.graph import autodiff, nn
from ggnet.graph import functions as f
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window, gather
from ggnet.graph.tensor import Shape, Tensor, constant, copy

_LINE = CONSTANTS["LINE"]
_PLAIN_3X3 = Window((3, 3), (1, 1), (1, 1))
#: With fewer channels or tiles, Winograd's transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_TILES = 16, 32
#: The tiles that a thread takes at a time.
_BLOCK = 36


def _positions(x: Tensor, window: Window, padding: Padding) -> Shape:
    return window.positions(tuple(size + sum(pair) for size, pair in zip(x.shape[1:3], padding, strict=True)))


@form
def convolve(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor | None:
    if weights.shape[2] == 1 < x.shape[3]:
        return nn.convolve_depthwise(x, f.reshape(weights, (*window.size, x.shape[3], -1)), bias, window, padding)
    shape = x.shape[0], *_positions(x, window, padding), weights.shape[3]
    if _has_small_groups(x, weights):
        inputs = {"x": x, "kernel": _rearranged(weights, "forward"), "bias": bias}
        return _depthwise(inputs, shape, window, padding, group=weights.shape[2])
    # Only in tiles of 2 does each result read nothing but its own window. Then zeros stay exact, and so do the ties
    # and kinks that a gradient depends on.
    if window == _PLAIN_3X3 and x.shape[3] == weights.shape[2] and _best_tile(shape, weights, [2]):
        return _winograd(x, weights, bias, shape, [before for before, _ in padding], 2)
    return None


@form
def convolve_gradient(
    g: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, padding: Padding
) -> list[Tensor] | None:
    groups, before = x.shape[3] // weights.shape[2], [before for before, _ in padding]
    if groups == x.shape[3] > 1:
        by_channel = f.reshape(weights, (*window.size, groups, -1))
        dx, dw, *rest = convolve_depthwise_gradient(g, x, by_channel, bias, window, padding)
        return [dx, f.reshape(dw, weights.shape), *rest]
    if not (groups > 1 or (window == _PLAIN_3X3 and (tile := _best_tile(g.shape, weights, [2, 4])))):
        return None
    d_bias = f.sum(g, (0, 1, 2))
    if _has_small_groups(x, weights):
        dw = _depthwise({"x": x, "g": g}, g.shape, window, padding, group=(group := weights.shape[2]))
        dx = _depthwise({"x": g, "kernel": _rearranged(weights, "transposed")}, x.shape, window, padding, True, group)
        return present([dx, _rearranged(f.reshape(dw, weights.shape), "gradient"), d_bias], [x, weights, bias])
    if groups > 1:
        grouped = _grouped_gradients(g, x, weights, window, padding)
        return grouped and present([*grouped, d_bias], [x, weights, bias])
    dw = _winograd_kernel(x, g, before, tile)
    dx = _winograd(g, weights, None, x.shape, [2 - count for count in before], tile, is_flipped=True)
    return present([dx, dw, d_bias], [x, weights, bias])


def _grouped_gradients(g: Tensor, x: Tensor, weights: Tensor, window: Window, padding: Padding) -> list[Tensor] | None:
    """The inputs' gradient is a grouped convolution too, so no patches are stored."""
    margins = [
        (extent - 1 - before, extent - 1 - after)
        for extent, (before, after) in zip(window.extent, padding, strict=True)
    ]
    if max(window.strides) > 1 or min(map(min, margins)) < 0:
        return None
    source, depth = copy(weights), weights.shape[2]
    dw = autodiff.filled(
        autodiff.pull([nn.by_patches(x, source, None, window, padding)], [g], [source], {source, x}), [source]
    )
    turned = f.swapaxes(f.reshape(f.flip(weights, (0, 1)), (*weights.shape[:3], x.shape[3] // depth, -1)), 2, 4)
    return [nn.convolve(g, f.reshape(turned, (*window.size, -1, x.shape[3])), None, window, margins), *dw]


# Winograd


def _tiles(shape: Shape, tile: int) -> int:
    return shape[0] * -(-shape[1] // tile) * -(-shape[2] // tile)


def _best_tile(shape: Shape, weights: Tensor, sizes: list[int]) -> int:
    """The size that takes the fewest products for results of this shape; 0 if none saves a third of them."""
    products = {tile: _tiles(shape, tile) * (tile + 2) ** 2 for tile in sizes if _tiles(shape, tile) >= _LEAST_TILES}
    suits = min(weights.shape[2:]) >= _LEAST_CHANNELS and min(products.values(), default=math.inf) <= 6 * math.prod(
        shape[:3]
    )
    return min(products, key=products.__getitem__) if suits else 0


def _odd_lines(floats: int) -> int:
    return (-(-floats // _LINE) | 1) * _LINE


def _at_points(tile: int, channels: int, filters: int) -> Shape:
    return (tile + 2) ** 2, channels * rounded_up(filters, 2 * lanes()) + _LINE


def _tiling(x: Tensor, shape: Shape, before: list[int], tile: int) -> dict[str, Any]:
    rows = _odd_lines(x.shape[3]), _odd_lines(shape[3])
    return {
        "batch": shape[0], "image": x.shape[1:3], "result": shape[1:3], "before": tuple(before), "block": _BLOCK,
        "scratch_size": sum(row + (tile + 2) ** 2 * _odd_lines(_BLOCK * row) for row in rows),
        "threads": threads_for(math.prod(shape) * x.shape[3] // 2),
    }  # fmt: skip


def _winograd(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    shape: Shape,
    before: list[int],
    tile: int,
    is_flipped: bool = False,
) -> Tensor:
    sizes: Any = {"tile": tile, "channels": x.shape[3], "filters": shape[3]}
    (packed,) = kernel(
        "winograd_weights", {"kernel": weights}, {"packed": _at_points(**sizes)}, is_flipped=is_flipped, **sizes
    )
    inputs = {"x": x, "packed": packed, "bias": bias}
    return kernel("winograd", inputs, {"y": shape}, ceiling=0, **sizes, **_tiling(x, shape, before, tile))[0]


def _winograd_kernel(x: Tensor, g: Tensor, before: list[int], tile: int) -> Tensor:
    sizes: Any = {"tile": tile, "channels": x.shape[3], "filters": g.shape[3]}
    tiling, points = _tiling(x, g.shape, before, tile), _at_points(**sizes)
    # The slabs' sums take no more memory than the images. Further threads share out the channels.
    threads, most = tiling["threads"], min(2 + (x.size + g.size) // math.prod(points), _tiles(g.shape, tile))
    parts = min(-(-threads // most), x.shape[3] // _LEAST_CHANNELS)
    sizes["slabs"] = slabs = min(threads // parts, most)
    (sums,) = kernel(
        "winograd_sums", {"x": x, "g": g}, {"sums": (slabs, *points)}, channel_parts=parts, **sizes, **tiling
    )
    return kernel("winograd_kernel", {"sums": sums}, {"kernel": (3, 3, x.shape[3], g.shape[3])}, **sizes)[0]


# Depthwise, and small groups


def _sources(window: Window, padding: Padding, image: Shape, result: Shape, is_transposed: bool) -> dict[str, Any]:
    """For each place and tap, the place that it reads, or -1."""
    tables = []
    for axis in (0, 1):
        places, stride = np.arange(result[axis])[:, None], window.strides[axis]
        taps = np.arange(window.size[axis]) * window.dilation[axis] - padding[axis][0]
        source, rest = np.divmod(places - taps, stride) if is_transposed else (places * stride + taps, 0)
        tables.append(
            Table(np.where((rest == 0) & (source >= 0) & (source < image[axis]), source, -1).ravel().tolist())
        )
    return {"rows": tables[0], "columns": tables[1], "period": window.strides[1] if is_transposed else 1}


def _depthwise(
    inputs: dict[str, Any], shape: Shape, window: Window, padding: Padding, is_transposed: bool = False, group: int = 1
) -> Tensor:
    """Results of this shape; or, with a `g` of this shape, the kernel's gradient."""
    image, channels, taps = inputs["x"].shape[1:3], shape[3], math.prod(window.size)
    threads = threads_for(math.prod(shape) * (2 + taps * group // 4))
    # A slab's sums are short, for their rounding, but long beside the kernel.
    slabs = min(shape[0] * shape[1], threads * -(-math.prod(shape[:3]) // (threads * max(2048, 8 * taps * group))))
    (y,) = kernel(
        "depthwise", inputs | {"zeros": constant(np.zeros(channels))},
        {"y": (slabs, *window.size, group * channels) if "g" in inputs else shape},
        batch=shape[0], channels=channels, image=image, result=shape[1:3], size=window.size, slabs=slabs, ceiling=0,
        group=group, threads=threads, scratch_size=rounded_up(10 * taps, _LINE),
        **_sources(window, padding, image, shape[1:3], is_transposed),
    )  # fmt: skip
    return f.sum(y, 0) if "g" in inputs else y


def _has_small_groups(x: Tensor, weights: Tensor) -> bool:
    """Whether whole groups fill a vector, both before and after."""
    group, filters = weights.shape[2:]
    return lanes() % group == 0 and group < filters == x.shape[3] >= lanes()


def _rearranged(weights: Tensor, use: str) -> Tensor:
    """To the rows that kernels.h describes, or a gradient back from those."""
    group, filters = weights.shape[2:]
    r, c = np.mgrid[:group, :filters]
    across = r ^ c % group
    row, column = {"forward": (c % group, c ^ r), "transposed": (across, c), "gradient": (across, c ^ across)}[use]
    by_tap = f.transpose(f.reshape(weights, (-1, group * filters)))
    return f.reshape(f.transpose(gather(by_tap, constant((row * filters + column).ravel()))), weights.shape)


def _widened(x: Tensor) -> Tensor:
    """To at least one vector of channels."""
    return f.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, max(lanes() - x.shape[-1], 0))])


def _one_to_one(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """With a channel for each filter."""
    x = f.reshape(f.broadcast_to(f.expand_dims(x, -1), (*x.shape, weights.shape[3])), (*x.shape[:3], -1))
    return _widened(x), _widened(f.reshape(weights, (*weights.shape[:2], -1)))


@form
def convolve_depthwise(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor:
    wide, taps = _one_to_one(x, weights)
    inputs = {"x": wide, "kernel": taps, "bias": None if bias is None else _widened(bias)}
    y = _depthwise(inputs, (x.shape[0], *_positions(x, window, padding), wide.shape[3]), window, padding)
    return f.get_item(y, (..., slice(math.prod(weights.shape[2:]))))


@form
def convolve_depthwise_gradient(
    g: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, padding: Padding
) -> list[Tensor]:
    d_bias, (wide, taps), filters, g = f.sum(g, (0, 1, 2)), _one_to_one(x, weights), g.shape[3], _widened(g)
    dw = _depthwise({"x": wide, "g": g}, g.shape, window, padding)[..., :filters]
    dx = _depthwise({"x": g, "kernel": taps}, wide.shape, window, padding, True)[..., :filters]
    return present([f.sum(f.reshape(dx, (*x.shape, -1)), -1), f.reshape(dw, weights.shape), d_bias], [x, weights, bias])


# Pooling


def _pooling(x: Tensor, window: Window, padding: Padding) -> dict[str, Any]:
    return {
        "batch": x.shape[0], "channels": x.shape[3], "image": x.shape[1:3], "pooled": _positions(x, window, padding),
        "size": window.size, "strides": window.strides, "before": tuple(before for before, _ in padding),
    }  # fmt: skip


@form
def max_pool(x: Tensor, window: Window, padding: Padding) -> Tensor:
    sizes = _pooling(x, window, padding)
    return kernel("max_pool", {"x": x}, {"y": (x.shape[0], *sizes["pooled"], x.shape[3])}, **sizes)[0]


@form
def max_pool_gradient(g: Tensor, x: Tensor, window: Window, padding: Padding) -> list[Tensor]:
    inputs = {"x": x, "y": max_pool(x, window, padding), "g": g}
    return kernel("max_pool", inputs, {"dx": x.shape}, **_pooling(x, window, padding))
