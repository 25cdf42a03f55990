"""Sorting and searching.

Values are sorted by a bitonic network. Its steps do not depend on them, and it needs no more memory than they do.
"""

import math
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.arithmetic import mirrored
from ggnet.graph.dtypes import EXACT, FLOAT, INT
from ggnet.graph.library.arranging import along, ravel
from ggnet.graph.library.picking import along_rows, take_along_axis
from ggnet.graph.library.pointwise import isnan
from ggnet.graph.tensor import Tensor, as_tensor, copy, exact

__all__ = [
    "argmin", "argpartition", "argsort", "digitize", "in_top_k", "isin", "searchsorted", "sort", "top_k",
]  # fmt: skip

_LONGEST = EXACT // 4


def _exchanged(keys: Tensor, tags: Tensor, gap: int, block: int) -> list[list[Tensor]]:
    """The first and the second of each pair `gap` apart, once it is in order. Every other block is to fall."""
    *rows, length = keys.shape
    (a, b), (s, t) = (f.unstack(f.reshape(x, (*rows, -1, 2, gap)), -2) for x in (keys, tags))
    direction = 1 - np.arange(0, length, 2 * gap)[:, None] // block % 2 * 2
    swaps = ((a > b) - (b > a) + 0.5 * (s > t) - 0.25) * direction > 0
    moved = swaps * (t - s)
    return [[p.select(swaps, b, a), p.select(swaps, a, b)], [s + moved, t - moved]]


def lowest(x: Tensor, count: int, nan_first: bool = False) -> Tensor:
    """The places of the `count` lowest values on the last axis, in order. Equal values keep theirs."""
    *rows, size = x.shape
    if size > _LONGEST:
        raise ShapeError(f"Sorting takes at most {_LONGEST:,} values on an axis, got {size:,}.")
    x = p.stop_gradient(x)
    # A tag breaks ties: the place, and behind it NaN or the numbers, and last the padding.
    is_nan, filling = isnan(x), [(0, 0)] * len(rows) + [(0, 2 ** (size - 1).bit_length() - size)]
    tags = f.pad((~is_nan if nan_first else is_nan) * size + np.arange(size), filling, constant_values=2 * size)
    if x.dtype == INT:
        keys = f.pad(x, filling, constant_values=2**31 - 1)
    else:
        keys = f.pad(f.where(is_nan, -math.inf if nan_first else math.inf, x), filling, constant_values=math.inf)
    block = 1
    while block < keys.shape[-1]:
        if block < count:
            block *= 2
        else:
            # Of two sorted blocks, only the lower half can matter.
            keys, tags = (f.reshape(pair[0], (*rows, -1)) for pair in _exchanged(keys, tags, block, keys.shape[-1]))
        for bit in reversed(range(block.bit_length() - 1)):
            keys, tags = (f.reshape(f.stack(pair, -2), (*rows, -1)) for pair in _exchanged(keys, tags, 2**bit, block))
    tags = tags[..., :count]
    return copy(p.stop_gradient(tags - size * (tags > size - 1)), INT, bound=size)


def argsort(x: Any, axis: int | None = -1) -> Tensor:
    """The int32 indices that sort `x` along `axis`, as `sort` does. Equal values keep their order."""
    x, axis = along(exact(as_tensor(x)), axis if as_tensor(x).ndim else None)
    return f.moveaxis(lowest(f.moveaxis(x, axis, -1), x.shape[axis]), -1, axis)


def sort(x: Any, axis: int | None = -1) -> Tensor:
    """The values of `x` in rising order along `axis` or, for None, all in a row. NaN comes last.

    It is a sorting network, whose memory is linear in the length, for up to `2**22` values on the axis.
    """
    x, axis = along(x, axis)
    rows = f.moveaxis(x, axis, -1)
    return f.moveaxis(along_rows(rows, argsort(rows)), -1, axis)


def argpartition(x: Any, kth: int, axis: int | None = -1) -> Tensor:
    """Indices along `axis` with that of the `kth` lowest value of `x` in its place, and those of lower ones before it.

    It sorts fully, as `argsort` does.
    """
    x, axis = along(x, axis)
    checks.checked("argpartition", "kth", kth, checks.integer(-x.shape[axis], x.shape[axis] - 1))
    return argsort(x, axis)


def top_k(x: Any, k: int, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` highest values on the last axis of `x`, and their int32 indices, as a pair.

    They are in falling order, whatever `sorted` says. Equal values keep their order. It has the limit of `sort`.

    Example:
        >>> values, indices = ops.top_k([1.0, 5.0, 3.0], 2)
        >>> values.tolist(), indices.tolist()
        ([5.0, 3.0], [1, 2])
    """
    x, axis = along(x, -1)
    if (k := checks.checked("top_k", "k", k, checks.count)) > x.shape[axis]:
        raise ShapeError(f"top_k cannot take {k} values from the last axis of shape {x.shape}.")
    places = f.argmax(x, -1, True) if k == 1 else lowest(mirrored(x), k, nan_first=True)
    return along_rows(x, places), places


def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    """True where fewer than `k` classes have a higher prediction than the target.

    `targets` holds integer labels, and `predictions` has one more axis, the last, for the classes.
    """
    own = take_along_axis(predictions, f.expand_dims(targets, -1), -1)
    higher = f.sum(f.greater(predictions, f.where(isnan(own), -math.inf, own)), -1)
    return f.less(higher, checks.checked("in_top_k", "k", k, checks.natural))


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first minimum of `x`, as int32. `axis` and `keepdims` are as in `argmax`."""
    return f.argmax(mirrored(as_tensor(x)), axis, keepdims)


def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    """Where each of the `values` would go in the rising vector `sorted_sequence`, as int32.

    With the `side` "left" that is before its equals, and with "right" behind them.
    """
    table, values = p.alike(as_tensor(sorted_sequence), as_tensor(values))
    if table.ndim != 1 or table.size >= EXACT:
        raise ShapeError(f"searchsorted needs a vector of fewer than {EXACT:,} values, got the shape {table.shape}.")
    is_left = checks.checked("searchsorted", "side", side, checks.one_of("left", "right")) == "left"
    flat, count = ravel(values), f.zeros(values.size)
    for bit in reversed(range(table.size.bit_length())):
        tried = count + 2**bit
        other = ravel(p.gather(table[:, None], f.minimum(tried, table.size) - 1))
        is_behind = ((flat > other) | isnan(flat)) & ~isnan(other) if is_left else (flat >= other) | isnan(flat)
        count += (is_behind & (tried < table.size + 1)) * 2**bit
    return copy(p.reshape(p.stop_gradient(count), values.shape), INT, bound=table.size)


def digitize(x: Any, bins: Any) -> Tensor:
    """The number of the bin of each value of `x`, as int32.

    The edges `bins` may rise or fall, and a bin includes its lower one. What lies before the first edge gets 0.
    """
    edges = as_tensor(bins)
    rising, falling = (searchsorted(one, x, "right") for one in (edges, f.flip(edges)))
    return f.where(edges[-1] < edges[0], edges.size - falling, rising)


def isin(x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """True where a value of `x1` is among those of `x2` or, with `invert`, is not. `assume_unique` changes nothing."""
    values, table = exact(as_tensor(x1)), sort(exact(as_tensor(x2)), None)
    nearest = f.take(table, f.minimum(f.cast(searchsorted(table, values), FLOAT), table.size - 1))
    return f.not_equal(nearest, values) if invert else f.equal(nearest, values)
