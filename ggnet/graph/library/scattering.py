"""Rows that are combined by their ids."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import BOOL, EXACT, FLOAT, INT
from ggnet.graph.indexing import flat_places
from ggnet.graph.library.ordering import argsort
from ggnet.graph.tensor import Tensor, as_tensor, value_of

__all__ = ["scatter", "scatter_update", "segment_max", "segment_min", "segment_prod", "segment_sum"]

#: How two rows combine, and what an id with no row gets. Without a reduction, the last row counts.
_REDUCTIONS: dict[str | None, tuple[Callable[[Any, Any], Tensor], float]] = {
    "add": (f.add, 0),
    "mul": (f.multiply, 1),
    "max": (f.maximum, -math.inf),
    "min": (f.minimum, math.inf),
    None: (lambda old, new: as_tensor(new), 0),
}


def _combined(reduction: str | None, rows: Tensor, ids: Tensor, count: int) -> Tensor:
    """A matrix with a row for each id below `count`. Rows with other ids are dropped."""
    if max(count, ids.size) >= EXACT:
        raise ShapeError(f"Rows can be scattered among fewer than {EXACT:,} places, got {max(count, ids.size):,}.")
    ids = f.where((ids > -1) & (ids < count), f.cast(ids, FLOAT), count)
    if reduction == "add" and rows.dtype != INT:
        return f.get_item(p.scatter_add(rows, ids, count + 1), slice(count))
    function, neutral = _REDUCTIONS[reduction]
    order, places = argsort(ids), np.arange(ids.size)
    rows, ids = p.gather(rows, order), f.take(ids, order)
    # Equal ids are now neighbours. Each pass doubles the run of rows that a row has taken in.
    for bit in range((ids.size - 1).bit_length() if reduction else 0):
        earlier = np.maximum(places - 2**bit, 0)
        is_run = f.equal(ids, f.take(ids, earlier)) & (places >= 2**bit)
        rows = f.where(is_run[:, None], function(f.take(rows, earlier, 0), rows), rows)
    is_last = f.not_equal(ids, f.pad(ids, [(0, 1)], constant_values=-1)[1:])
    ends = p.scatter_add((is_last * (places + 1))[:, None], ids, count + 1)[:count, 0]
    return p.gather(f.concatenate([f.full((1, rows.shape[1]), neutral, rows.dtype), rows]), ends)


def _segments(reduction: str, data: Any, segment_ids: Any, num_segments: int | None) -> Tensor:
    x, ids = as_tensor(data), as_tensor(segment_ids)
    if ids.ndim != 1 or ids.shape != x.shape[:1]:
        raise ShapeError(f"`segment_ids` needs one id for each row of `data`, got shapes {ids.shape} and {x.shape}.")
    if num_segments is None:
        num_segments = int(value_of(ids, "Give `num_segments`").max()) + 1
    count = checks.checked("ops", "num_segments", num_segments, checks.count)
    return p.reshape(_combined(reduction, f.reshape(x, (ids.size, -1)), ids, count), (count, *x.shape[1:]))


def segment_sum(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """For each id, the sum of the rows that have it.

    Args:
        data: The rows, along the first axis.
        segment_ids: An integer for each row. Rows with an id out of range are dropped.
        num_segments: The number of rows of the result. None means the highest id plus 1, which works only for ids that
            are not computed from inputs or weights.
        sorted: Changes nothing.

    Example:
        >>> ops.segment_sum([1.0, 2.0, 4.0], [0, 2, 0], 3).tolist()
        [5.0, 0.0, 2.0]
    """
    return _segments("add", data, segment_ids, num_segments)


def segment_prod(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """As `segment_sum(data, segment_ids, num_segments, sorted)`, with the product. An id with no row gets 1."""
    return _segments("mul", data, segment_ids, num_segments)


def segment_max(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """As `segment_sum(data, segment_ids, num_segments, sorted)`, with the maximum.

    An id with no row gets minus infinity. Unlike in Keras, three or more equal values share the gradient unevenly.
    """
    return _segments("max", data, segment_ids, num_segments)


def segment_min(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """As `segment_sum(data, segment_ids, num_segments, sorted)`, with the minimum. An id with no row gets infinity."""
    return _segments("min", data, segment_ids, num_segments)


def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    """A copy of a tensor with new values at some places.

    Args:
        inputs: The tensor.
        indices: Its last axis has a place's index on the first axes of `inputs`. One out of range raises.
        updates: A value for each place, or a slice if `inputs` has more axes.
        reduction: "add", "mul", "max" or "min" combines them with what is there. With None, the last one counts.

    Example:
        >>> ops.scatter_update(np.zeros((2, 2)), [[0, 1], [1, 0]], [5.0, 7.0]).tolist()
        [[0.0, 5.0], [7.0, 0.0]]
    """
    reduction = checks.checked("scatter_update", "reduction", reduction, checks.one_of(*_REDUCTIONS))
    x, indices = as_tensor(inputs), as_tensor(indices)
    if not indices.ndim or (depth := indices.shape[-1]) > x.ndim:
        raise ShapeError(f"Indices of shape {indices.shape} are no places in the shape {x.shape}.")
    ids, count = flat_places(f.unstack(indices, -1), x.shape[:depth], "indices for scatter"), math.prod(x.shape[:depth])
    new = f.cast(updates, x.dtype) if x.dtype in (INT, BOOL) else p.as_float(as_tensor(updates))
    new, ids = f.reshape(p.broadcast(new, ids.shape + x.shape[depth:]), (ids.size, -1)), f.reshape(ids, -1)
    old = f.reshape(x, (count, -1))
    result = _REDUCTIONS[reduction][0](old, _combined(reduction, new, ids, count))
    if reduction is None:
        result = f.where(_combined("add", f.ones((ids.size, 1)), ids, count), result, old)
    return f.cast(p.reshape(result, x.shape), x.dtype)


def scatter(indices: Any, values: Any, shape: Sequence[int]) -> Tensor:
    """Zeros of this `shape`, with `values` added at the places that `indices` gives, as in `scatter_update`."""
    return scatter_update(f.zeros(shape, as_tensor(values).dtype), indices, values, "add")
