"""NumPy's indexing of tensors."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.casts import cast
from ggnet.graph.dtypes import BOOL, EXACT, FLOAT, INT
from ggnet.graph.shaping import flip, moveaxis, reshape, take
from ggnet.graph.tensor import CONSTANT, Shape, Tensor, as_tensor, constant, exact, value_of

__all__ = ["get_item"]

#: An end past this one means "all".
_FARTHEST_BOUND = 2**20


def places_in(indices: Any, size: int, what: str) -> Tensor:
    """Indices on an axis, with the negative ones counted from its end. Computed ones are checked at each run."""
    given = exact(as_tensor(indices))
    if given.op is CONSTANT:
        known = given.attrs.get("whole", given.attrs["value"])
        if not ((known >= -size) & (known < size) & (known == np.floor(known))).all():
            raise ShapeError(f"The {what} must be whole numbers from {-size} to {size - 1}, got {indices!r:.100}.")
        return exact(constant(known.astype(np.int64) % size))
    # As floats they cost less, and stay exact.
    places = p.as_float(given) if size <= EXACT else given
    places = p.select((places < 0) & (places > -size - 1), places + size, places)
    trace.current().checks.append(trace.RangeCheck.of_ids(places, size, what))
    return places


def flat_places(indices: Sequence[Any], sizes: Shape, what: str) -> Tensor:
    """An index for each axis of a shape, as places among all its values. The indices broadcast."""
    dtype = FLOAT if math.prod(sizes) <= EXACT else INT
    flat = cast(places_in(indices[0], sizes[0], what), dtype)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + cast(places_in(index, size, what), dtype)
    return flat


def _parts_of(key: Any) -> list[Any]:
    """With each list or array as a tensor, and each mask as the indices where it holds."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else [key]:
        if isinstance(part, list | tuple | range | np.ndarray | Tensor):
            part = as_tensor(part)
            if part.dtype == BOOL and part.ndim:
                mask = value_of(part, "A mask as an index needs its values. Use gg.ops.where")
                parts += map(constant, np.nonzero(mask))
                continue
        is_plain = part is None or part is ... or isinstance(part, numbers.Integral | slice | Tensor)
        if not is_plain or isinstance(part, bool) or (isinstance(part, Tensor) and part.dtype == BOOL):
            raise ArgumentTypeError(f"Cannot index a tensor with {part!r:.100}.")
        parts.append(part)
    return parts


def _sliced(x: Tensor, parts: Sequence[Any]) -> Tensor:
    ranges: list[range] = []
    shape = []
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        try:
            chosen = range(x.shape[len(ranges)])[part]
        except ArgumentTypeError:
            raise ArgumentTypeError("A slice's ends cannot be computed from inputs. Use gg.ops.slice.") from None
        except (IndexError, TypeError, ValueError):
            chosen = range(0)
        if isinstance(chosen, range) and not chosen:
            raise ShapeError(f"The index {part} selects nothing on axis {len(ranges)} of shape {x.shape}.")
        if (bounds := trace.slice_bounds()) is not None and isinstance(part, slice):
            ends = (abs(int(end)) for end in (part.start, part.stop) if end is not None)
            bounds.update(end for end in ends if x.shape[len(ranges)] < end <= _FARTHEST_BOUND)
        shape += [len(chosen)] if isinstance(chosen, range) else []
        ranges.append(chosen if isinstance(chosen, range) else range(chosen, chosen + 1))
    starts = tuple(min(r[0], r[-1]) for r in ranges)
    x = p.slice_(x, tuple(map(len, ranges)), starts, tuple(abs(r.step) for r in ranges))
    return p.reshape(flip(x, [axis for axis, r in enumerate(ranges) if r.step < 0]), shape)


def get_item(x: Any, key: Any) -> Tensor:
    """`x[key]`, as in NumPy: for integers, slices, None, `...`, and lists, arrays and tensors of indices.

    An index out of range raises, also if it is computed. A computed one cannot be negative if it is the key's one
    scalar tensor. A mask, or the ends of a slice, cannot be computed from inputs or weights: use `where` or `slice`.
    """
    x, parts = as_tensor(x), _parts_of(key)
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    missing = x.ndim - sum(part is not None and part is not ... for part in parts)
    if missing < 0 or len(ellipses) > 1:
        raise ShapeError(f"Too many indices for shape {x.shape}.")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * missing
    if not any(isinstance(part, Tensor) for part in parts):
        return _sliced(x, parts)
    # Beside an array of indices, an integer is one too.
    axes = [axis for axis, part in enumerate(parts) if isinstance(part, Tensor | numbers.Integral)]
    x = _sliced(x, [slice(None) if axis in axes else part for axis, part in enumerate(parts)])
    sizes, what = tuple(x.shape[axis] for axis in axes), "indices of a tensor"
    if len(axes) == 1 and not parts[axes[0]].ndim:
        # As a loop's counter is.
        return take(x, parts[axes[0]], axes[0])
    places = flat_places([parts[axis] for axis in axes], sizes, what)
    front = moveaxis(x, axes, list(range(len(axes))))
    rows = p.gather(reshape(front, (math.prod(sizes), -1)), reshape(places, -1))
    rows = p.reshape(rows, places.shape + front.shape[len(axes) :])
    # The new axes take the place of the old ones, if those were neighbours.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return moveaxis(rows, list(range(places.ndim)), list(range(first, first + places.ndim)))
