"""NumPy's functions that make, reshape, join and index tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.base import checks, tree
from ggnet.base.machine import require_memory
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph import primitives as p
from ggnet.graph import tensor, trace
from ggnet.graph.casts import cast
from ggnet.graph.dtypes import EXACT
from ggnet.graph.tensor import Shape, Tensor, as_tensor, constant, exact

__all__ = [
    "arange", "broadcast_to", "concatenate", "convert_to_tensor", "copy", "expand_dims", "flip", "full",
    "moveaxis", "ones", "ones_like", "pad", "repeat", "reshape", "split", "squeeze", "stack", "stop_gradient",
    "swapaxes", "take", "tile", "transpose", "unstack", "zeros", "zeros_like",
]  # fmt: skip

Axes = int | Sequence[int] | None
MOST_PARTS = 100_000
_INTEGERS = checks.one_or_many(checks.integer(most=2**63 - 1))


def integers_of(value: Any, argument: str) -> Shape:
    if type(value) is int and abs(value) < 2**63:
        return (value,)
    result = checks.checked("ops", argument, value, _INTEGERS)
    return result if isinstance(result, tuple) else (result,)


def axes_of(axes: Axes, rank: int) -> Shape:
    """Non-negative axes in the order given; None means all."""
    given = tuple(range(rank)) if axes is None else integers_of(axes, "axis")
    if any(not -rank <= axis < rank for axis in given) or len({axis % rank for axis in given}) < len(given):
        raise ShapeError(f"axis={axes} is repeated or out of range for a tensor with {rank} axes.")
    return tuple(axis % rank for axis in given)


def axis_of(axis: int, rank: int) -> int:
    return axes_of(checks.checked("ops", "axis", axis, checks.integer()), rank)[0]


def require_room(counts: Sequence[int], what: str) -> None:
    """For a tensor at least this large. Ops make tables as long as an axis before any memory is planned."""
    require_memory(max(4 * math.prod(counts), 32 * max(counts, default=0)), what)


def require_dense(owner: str, **flags: Any) -> None:
    for name, value in flags.items():
        checks.checked(owner, name, value, checks.one_of(False, None))


def convert_to_tensor(x: Any, dtype: Any = None, sparse: bool | None = None, ragged: bool | None = None) -> Tensor:
    """`x` as a tensor, cast to `dtype` if that is given. `sparse` and `ragged` must be None or False."""
    require_dense("convert_to_tensor", sparse=sparse, ragged=ragged)
    return as_tensor(x) if dtype is None else cast(x, dtype)


def copy(x: Any) -> Tensor:
    """The values that `x` has now. Its derivatives are the identity."""
    return tensor.copy(as_tensor(x))


def full(shape: Sequence[int], fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` that is filled with `fill_value`. `dtype` is its type, and None means float32."""
    return broadcast_to(cast(fill_value, dtype), shape)


def zeros(shape: Sequence[int], dtype: Any = None) -> Tensor:
    """Zeros in this `shape`. `dtype` is their type, and None means float32."""
    return full(shape, 0, dtype)


def ones(shape: Sequence[int], dtype: Any = None) -> Tensor:
    """Ones in this `shape`. `dtype` is their type, and None means float32."""
    return full(shape, 1, dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros in the shape of `x`, and in its type unless `dtype` is given."""
    return zeros(as_tensor(x).shape, dtype or as_tensor(x).dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones in the shape of `x`, and in its type unless `dtype` is given."""
    return ones(as_tensor(x).shape, dtype or as_tensor(x).dtype)


def arange(start: float, stop: float | None = None, step: float | None = 1, dtype: Any = None) -> Tensor:
    """The values from `start` up to, but without, `stop`, each `step` after the last. There must be one at least.

    Without `stop`, they go from 0 up to `start`. Outside a trace they are floats, unless `dtype` says otherwise.

    Example:
        >>> ops.arange(2, 8, 2, dtype="int32").tolist()
        [2, 4, 6]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    length = checks.checked("arange", "stop", stop, checks.number()) - checks.checked(
        "arange", "start", start, checks.number()
    )
    checks.checked("arange", "step", step, checks.number("a number other than 0", bool))
    if not 0 < length / step < 2**63:
        raise ShapeError(f"arange from {start} to {stop} in steps of {step} gives no values, or too many.")
    require_memory(int(12 * length / step), "arange")
    return convert_to_tensor(np.arange(start, stop, step), dtype)


def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by training."""
    return p.stop_gradient(as_tensor(x))


def broadcast_to(x: Any, shape: Sequence[int]) -> Tensor:
    """`x` repeated to `shape` by NumPy's rules."""
    sizes = integers_of(shape, "shape")
    if any(size < 1 for size in sizes):
        raise ShapeError(f"Every size must be at least 1, got the shape {sizes}.")
    return p.broadcast(as_tensor(x), sizes)


def reshape(x: Any, newshape: Sequence[int] | int) -> Tensor:
    """The values of `x` in the shape `newshape`, where one size may be -1 for whatever is left."""
    x, shape = as_tensor(x), integers_of(newshape, "newshape")
    known = [size for size in shape if size != -1]
    if len(known) < len(shape) - 1 or any(size < 1 for size in known) or x.size % math.prod(known):
        raise p.cannot_reshape(x, shape)
    return p.reshape(x, [x.size // math.prod(known) if size == -1 else size for size in shape])


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    """`x` with a new axis of size 1 at `axis`, which may be several places in the result."""
    x = as_tensor(x)
    rank = x.ndim + len(integers_of(axis, "axis"))
    new, sizes = axes_of(axis, rank), iter(x.shape)
    return p.reshape(x, [1 if index in new else next(sizes) for index in range(rank)])


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    """`x` without `axis`, which is one or several axes of size 1. None drops all that have that size."""
    x = as_tensor(x)
    axes = axes_of(axis, x.ndim)
    if axis is not None and any(x.shape[index] != 1 for index in axes):
        raise ShapeError(f"Cannot squeeze axis {axis} of shape {x.shape}: its size is not 1.")
    return p.reshape(x, [size for index, size in enumerate(x.shape) if size > 1 or index not in axes])


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order of `axes`. None reverses them."""
    x = as_tensor(x)
    return p.transpose(x, range(x.ndim)[::-1] if axes is None else axes_of(axes, x.ndim))


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with `axis1` and `axis2` exchanged."""
    x = as_tensor(x)
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return p.transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with the axis or axes `source` moved to `destination`, and the others in their old order."""
    x = as_tensor(x)
    sources, destinations = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"Cannot move the axes {source} to {destination}.")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return p.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def tensors_of(xs: Any) -> list[Tensor]:
    if not isinstance(xs, list | tuple) or not xs:
        raise ArgumentTypeError(f"Expected a non-empty list of tensors, got {xs!r:.100}.")
    return [as_tensor(x) for x in xs]


def concatenate(xs: Sequence[Any], axis: int = 0) -> Tensor:
    """The tensors in the list `xs`, joined along `axis`. Their other sizes must agree."""
    parts = tensors_of(xs)
    return p.concat(parts, axis_of(axis, parts[0].ndim))


def stack(x: Sequence[Any], axis: int = 0) -> Tensor:
    """The tensors in the list `x`, which have one shape, joined along a new axis at `axis`."""
    return concatenate([expand_dims(part, axis) for part in tensors_of(x)], axis)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis` into a list of parts, none of which may be empty.

    `indices_or_sections` is a number of equal parts, or a list of the indices to cut at.

    Example:
        >>> [part.shape for part in ops.split(np.ones((2, 6)), [1, 4], axis=1)]
        [(2, 1), (2, 3), (2, 2)]
    """
    x = as_tensor(x)
    axis = axis_of(axis, x.ndim)
    size, cuts = x.shape[axis], integers_of(indices_or_sections, "indices_or_sections")
    if isinstance(indices_or_sections, list | tuple):
        return p.split(x, np.diff([0, *cuts, size]).tolist(), axis)
    if cuts[0] < 1 or size % cuts[0]:
        raise ShapeError(f"Cannot split axis {axis} of shape {x.shape} into {cuts[0]} equal sections.")
    if cuts[0] > MOST_PARTS:
        raise ShapeError(f"Cannot split a tensor into {cuts[0]:,} parts: the limit is {MOST_PARTS:,}.")
    return p.split(x, [size // cuts[0]] * cuts[0], axis)


def unstack(x: Any, axis: int = 0, *, num: int | None = None) -> list[Tensor]:
    """A list of the slices of `x` along `axis`, which they lack.

    `num`, if given, must be their number. Unlike in Keras, it goes by name only.
    """
    x = as_tensor(x)
    size = x.shape[axis_of(axis, x.ndim)]
    if checks.checked("unstack", "num", num, checks.optional(checks.count)) not in (None, size):
        raise ShapeError(f"Cannot unstack axis {axis} of shape {x.shape} into num={num} slices.")
    return [squeeze(part, axis) for part in split(x, size, axis)]


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: float | None = None) -> Tensor:
    """`x` with more values around it.

    Args:
        x: What to pad.
        pad_width: A pair (before, after) for each axis, or one pair or number for all.
        mode: "constant"; "edge" to repeat the outer value; "reflect" to mirror without that value, and "symmetric" with
            it; or "wrap" to go on from the other end.
        constant_values: The number for "constant". None means 0.

    Example:
        >>> ops.pad([1.0, 2.0, 3.0], [(2, 0)], "reflect").tolist()
        [3.0, 2.0, 1.0, 2.0, 3.0]
    """
    mode = checks.checked("pad", "mode", mode, checks.one_of("constant", "reflect", "symmetric", "edge", "wrap"))
    if mode != "constant" and constant_values is not None:
        raise ArgumentError(f"pad: `constant_values` is for the mode 'constant', and not for {mode!r}.")
    x = as_tensor(x)
    fill = 0.0 if constant_values is None else constant_values
    if not isinstance(fill, float | np.floating):  # which may be infinite
        fill = checks.checked("pad", "constant_values", fill, checks.number())
    try:
        widths = np.asarray(pad_width)
    except ValueError:
        widths = np.asarray(None)
    if widths.dtype.kind not in "iu" or widths.shape not in [(), (1,), (2,), (1, 2), (x.ndim, 2)] or widths.min() < 0:
        raise ArgumentError(f"pad: shape {x.shape} needs a (before, after) pair per axis, got {pad_width}.")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    require_room([before + after + 1 for before, after in pairs], f"A padding of {pairs}")
    if mode != "constant":
        padded: Tensor = x
        for axis, pair in enumerate(pairs):
            padded = take(padded, np.pad(np.arange(x.shape[axis]), pair, mode), axis) if any(pair) else padded
        return padded
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True))
    return p.embed(x, shape, tuple(before for before, _ in pairs), (1,) * x.ndim, float(fill))


def repeat(x: Any, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each entry of `x` along `axis` repeated in its place. For None, all values are first put in a row.

    `repeats` is one count for all, or a list with a count for each entry.
    """
    x = reshape(x, -1) if axis is None else as_tensor(x)
    axis = axis_of(0 if axis is None else axis, x.ndim)
    if isinstance(repeats, list | tuple):
        counts = checks.checked("repeat", "repeats", repeats, checks.sequence(checks.natural))
        if len(counts) not in (1, x.shape[axis]):
            raise ShapeError(f"repeat: axis {axis} of shape {x.shape} needs one count or one for each, got {repeats}.")
        require_room([sum(counts) * x.shape[axis] // len(counts)], "repeat")
        return take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)
    count = checks.checked("repeat", "repeats", repeats, checks.count)
    require_room([count], f"Repeating {count} times")
    spread = expand_dims(x, axis + 1)
    spread = broadcast_to(spread, p.resized(spread.shape, axis + 1, count))
    return p.reshape(spread, p.resized(x.shape, axis, x.shape[axis] * count))


def tile(x: Any, repeats: int | Sequence[int]) -> Tensor:
    """The whole of `x` repeated. `repeats` has a count for each of the last axes, and adds axes if it has more."""
    x, counts = as_tensor(x), integers_of(repeats, "repeats")
    require_room(counts, f"Tiling {counts} times")
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spread = p.reshape(x, [size for _, old in pairs for size in (1, old)])
    spread = broadcast_to(spread, [size for pair in pairs for size in pair])
    return p.reshape(spread, [count * size for count, size in pairs])


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `x` at `indices` along `axis` or, for None, among all its values in a row.

    The shape of `indices` takes the place of that axis. An index out of range raises, where Keras on JAX gives NaN.
    Computed indices cannot be negative.

    Example:
        >>> ops.take([[1.0, 2.0], [3.0, 4.0]], [1, 1, 0], axis=0).tolist()
        [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    if any(isinstance(leaf, Tensor) for leaf in tree.leaves(indices)):
        indices = exact(as_tensor(indices))
        trace.current().checks.append(trace.RangeCheck.of_ids(indices, size, "indices for take"))
    else:
        known = (given := constant(indices).attrs).get("whole", given["value"])
        if not ((known >= -size) & (known < size) & (known == np.floor(known))).all():
            raise ShapeError(f"The index {indices!r:.100} is out of range for axis {axis} of shape {x.shape}.")
        indices = constant(known.astype(np.int64) % size)
    front = moveaxis(x, axis, 0)
    rows = p.gather(reshape(front, (size, -1)), reshape(exact(indices) if size > EXACT else indices, -1))
    moved = range(indices.ndim)
    rows = p.reshape(rows, indices.shape + front.shape[1:])
    return moveaxis(rows, list(moved), [axis + index for index in moved])


def flip(x: Any, axis: Axes = None) -> Tensor:
    """`x` reversed along `axis`: one axis, several, or None for all."""
    result = as_tensor(x)
    for index in axes_of(axis, result.ndim):
        result = take(result, np.arange(result.shape[index])[::-1], index)
    return result
