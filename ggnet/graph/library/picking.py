"""Reading and writing at indices that may be computed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import BOOL, EXACT, INT
from ggnet.graph.indexing import places_in
from ggnet.graph.library.arranging import along, part_of
from ggnet.graph.shaping import integers_of
from ggnet.graph.tensor import Shape, Tensor, as_tensor

__all__ = ["slice", "slice_update", "take_along_axis", "unravel_index"]

#: Up to so many values or places, comparing all is quicker than looking up, and leaves the other axes alone.
_FEW = 8


def along_rows(x: Tensor, places: Tensor) -> Tensor:
    """For each row on the last axis of `x`, the values at its `places`, which must be in range."""
    *rows, size = x.shape
    if min(size, places.shape[-1]) <= _FEW:
        chosen = f.where(f.equal(places[..., None], np.arange(size)), x[..., None, :], 0)
        return f.cast(f.sum(chosen, -1), x.dtype)
    firsts = f.reshape(f.arange(0, x.size, size, INT if x.size > EXACT else None), (*rows, 1))
    flat = firsts + f.cast(places, firsts.dtype)
    return p.reshape(p.gather(f.reshape(x, (-1, 1)), f.reshape(flat, -1)), flat.shape)


def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """For each slice of `x` along `axis`, the values at its own `indices`.

    They have as many axes as `x`, and the others broadcast. With no axis, all values count as one row.

    Example:
        >>> ops.take_along_axis([[1.0, 2.0], [3.0, 4.0]], [[1], [0]], axis=1).tolist()
        [[2.0], [3.0]]
    """
    x, axis = along(x, axis)
    places = places_in(indices, x.shape[axis], "indices for take_along_axis")
    if places.ndim != x.ndim:
        raise ShapeError(f"take_along_axis needs as many axes in `indices` as in `x`: {places.shape} and {x.shape}.")
    p.broadcast_shape(p.resized(x.shape, axis, 1), p.resized(places.shape, axis, 1))
    return f.moveaxis(along_rows(f.moveaxis(x, axis, -1), f.moveaxis(places, axis, -1)), -1, axis)


def _starts(owner: str, start_indices: Any, whole: Shape, part: Shape) -> list[Any]:
    """Integers or scalar tensors. As in Keras on JAX, a part that would stick out is moved inside."""
    starts = f.unstack(start_indices) if isinstance(start_indices, Tensor) else start_indices
    starts = checks.checked(owner, "start_indices", starts, checks.sequence(lambda start: start))
    if not len(starts) == len(whole) == len(part) or any(n > size for n, size in zip(part, whole, strict=True)):
        raise ShapeError(f"{owner}: a part of shape {part} with {len(starts)} starts does not fit the shape {whole}.")

    def inside(start: Any, size: int, length: int) -> Any:
        if isinstance(start, Tensor):
            return f.clip(f.reshape(f.cast(start, INT), ()) + size * f.cast(start < 0, INT), 0, size - length)
        start = checks.checked(owner, "start_indices", start, checks.integer())
        return min(max(start + size * (start < 0), 0), size - length)

    return list(map(inside, starts, whole, part))


def slice(inputs: Any, start_indices: Any, shape: Sequence[int]) -> Tensor:
    """The part of `inputs` that has this `shape` and begins at `start_indices`, which may be computed.

    A part that would stick out is moved inside. A size of -1 goes to the end, if its start is not computed.

    Example:
        >>> ops.slice([0.0, 1.0, 2.0, 3.0], [1], [2]).tolist()
        [1.0, 2.0]
    """
    x, sizes = as_tensor(inputs), integers_of(shape, "shape")
    for axis, start in enumerate(_starts("slice", start_indices, x.shape, tuple(max(size, 1) for size in sizes))):
        if isinstance(start, Tensor):
            x = f.take(x, start + np.arange(checks.checked("slice", "shape", sizes[axis], checks.count)), axis)
        else:
            x = part_of(x, axis, start, None if sizes[axis] == -1 else start + max(sizes[axis], 0))
    return x


def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    """A copy of `inputs` with `updates` as the part that begins at `start_indices`, which may be computed.

    `updates` has as many axes as `inputs`. A part that would stick out is moved inside.
    """
    x = as_tensor(inputs)
    new = f.cast(updates, x.dtype) if x.dtype in (INT, BOOL) else as_tensor(updates)
    is_new = as_tensor(True)
    for axis, start in enumerate(_starts("slice_update", start_indices, x.shape, new.shape)):
        if (length := new.shape[axis]) < (size := x.shape[axis]):
            places = f.arange(size) - start
            new = f.take(new, f.clip(places, 0, length - 1), axis) if length > 1 else new
            is_new &= f.reshape((places > -1) & (places < length), (size,) + (1,) * (x.ndim - axis - 1))
    return f.where(is_new, new, x)


def unravel_index(indices: Any, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """`indices` among all values of a `shape` in a row, as a tuple with the int32 indices on each axis."""
    sizes = checks.checked("unravel_index", "shape", shape, checks.sequence(checks.count))
    flat = f.cast(places_in(indices, math.prod(sizes), "indices for unravel_index"), INT)
    return tuple(flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))
