"""The same values in other places."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.library.making import eye
from ggnet.graph.shaping import MOST_PARTS, Axes, axes_of, axis_of, integers_of, tensors_of
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = [
    "append", "array_split", "diag", "diagflat", "diagonal", "dsplit", "dstack", "fliplr", "flipud", "hsplit", "hstack",
    "ravel", "rearrange", "roll", "rot90", "vsplit", "vstack",
]  # fmt: skip


def ravel(x: Any) -> Tensor:
    """All values of `x` in a row."""
    return f.reshape(x, -1)


def along(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """`x` and a non-negative axis, where None stands for all values in a row."""
    x = as_tensor(x)
    return (ravel(x), 0) if axis is None else (x, axis_of(axis, x.ndim))


def part_of(x: Tensor, axis: int, start: int | None, stop: int | None = None) -> Tensor:
    return f.get_item(x, (*[slice(None)] * axis, slice(start, stop)))


def append(x1: Any, x2: Any, axis: int | None = None) -> Tensor:
    """`x1` and `x2` joined along `axis` or, for None, all their values in a row."""
    return f.concatenate([ravel(x1), ravel(x2)]) if axis is None else f.concatenate([x1, x2], axis)


def _of_rank(x: Tensor, rank: int) -> Tensor:
    return p.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def hstack(xs: Sequence[Any]) -> Tensor:
    """The tensors in `xs` joined along their second axis, or vectors along their only one."""
    parts = [_of_rank(x, 1) for x in tensors_of(xs)]
    return f.concatenate(parts, min(parts[0].ndim - 1, 1))


def vstack(xs: Sequence[Any]) -> Tensor:
    """The tensors in `xs` joined along their first axis. A vector is a row."""
    return f.concatenate([_of_rank(x, 2) for x in tensors_of(xs)])


def dstack(xs: Sequence[Any]) -> Tensor:
    """The tensors in `xs` joined along their third axis, which matrices and vectors are given."""
    return f.concatenate([x if x.ndim > 2 else _of_rank(x, 2)[..., None] for x in tensors_of(xs)], 2)


def array_split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """As `split(x, indices_or_sections, axis)`, but the first parts may be one longer than the others."""
    x, axis = along(x, axis)
    if not isinstance(indices_or_sections, list | tuple):
        count = checks.checked("array_split", "indices_or_sections", indices_or_sections, checks.integer(1, MOST_PARTS))
        if count > x.shape[axis]:
            raise ShapeError(f"Cannot split axis {axis} of shape {x.shape} into {count} sections: one would be empty.")
        size, longer = divmod(x.shape[axis], count)
        indices_or_sections = [n * size + min(n, longer) for n in range(1, count)]
    return f.split(x, indices_or_sections, axis)


def hsplit(x: Any, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    """`split(x, indices_or_sections)` along the second axis, or along a vector."""
    return f.split(x, indices_or_sections, int(as_tensor(x).ndim > 1))


def vsplit(x: Any, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    """`split(x, indices_or_sections)` along the first axis."""
    return f.split(x, indices_or_sections, 0)


def dsplit(x: Any, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    """`split(x, indices_or_sections)` along the third axis."""
    return f.split(x, indices_or_sections, 2)


def fliplr(x: Any) -> Tensor:
    """`x` reversed along its second axis."""
    return f.flip(x, 1)


def flipud(x: Any) -> Tensor:
    """`x` reversed along its first axis."""
    return f.flip(x, 0)


def rot90(array: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """`array` after `k` quarter turns, from the first of the two `axes` towards the second."""
    x, turns = as_tensor(array), checks.checked("rot90", "k", k, checks.integer()) % 4
    first, second = axes_of(checks.checked("rot90", "axes", axes, checks.per_axis(2, checks.integer())), x.ndim)
    x = f.flip(x, [(), (second,), (first, second), (first,)][turns])
    return f.swapaxes(x, first, second) if turns % 2 else x


def roll(x: Any, shift: Any, axis: Axes = None) -> Tensor:
    """`x` moved by `shift` places along `axis`, where what leaves at one end comes in at the other.

    Both may be lists, and a shift may be computed. With no axis, all values move as one row, and keep their shape.
    """
    x = as_tensor(x)
    if axis is None:
        return p.reshape(roll(ravel(x), shift, 0), x.shape)
    if isinstance(shift, Tensor):
        shift = f.unstack(ravel(shift))
    shifts, axes = list(shift) if isinstance(shift, list | tuple) else [shift], list(integers_of(axis, "axis"))
    if not (shifts and axes) or len({len(shifts), len(axes)} - {1}) > 1:
        raise ShapeError(f"roll needs one shift, or one for each axis. Got {len(shifts)} for axis={axis}.")
    for number in range(max(len(shifts), len(axes))):
        step, one = shifts[number % len(shifts)], axis_of(axes[number % len(axes)], x.ndim)
        size = x.shape[one]
        if isinstance(step, Tensor):
            x = f.take(x, (f.arange(size) - step) % size, one)
        elif cut := -checks.checked("roll", "shift", step, checks.integer()) % size:
            x = f.concatenate(f.split(x, [cut], one)[::-1], one)
    return as_tensor(x)


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of the matrices that `x` has on `axis1` and `axis2`, as the last axis.

    A positive `offset` is above the main diagonal, and a negative one below.
    """
    x, offset = f.moveaxis(x, (axis1, axis2), (-2, -1)), checks.checked("diagonal", "offset", offset, checks.integer())
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = x.shape
    return f.get_item(f.reshape(x, (*batch, -1)), (..., slice(0, min(rows, columns) * (columns + 1), columns + 1)))


def diagflat(x: Any, k: int = 0) -> Tensor:
    """A square matrix with all values of `x` on the diagonal `k`."""
    x, k = ravel(x), checks.checked("diagflat", "k", k, checks.integer())
    return f.pad(f.where(eye(x.size), x, f.zeros((), x.dtype)), [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


def diag(x: Any, k: int = 0) -> Tensor:
    """The diagonal `k` of a matrix `x` or, for a vector, the matrix that has it there.

    A positive `k` is above the main diagonal.
    """
    if (x := as_tensor(x)).ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, got the shape {x.shape}.")
    return diagflat(x, k) if x.ndim == 1 else diagonal(x, k)


def rearrange(tensor: Any, pattern: str, **axes_lengths: int) -> Tensor:
    """Splits, moves and joins the axes of `tensor` by their names.

    `pattern` names each axis once on both sides of "->", and has no "...". Names in brackets share an axis, and "1" is
    an axis of size 1. `axes_lengths` gives the sizes that do not follow from the shape.

    Example:
        >>> ops.rearrange(np.ones((2, 12, 5)), "b (h w) c -> b c h w", h=4).shape
        (2, 5, 4, 3)
    """
    x, sides = as_tensor(tensor), checks.checked("rearrange", "pattern", pattern, checks.text).split("->")
    groups = [[re.findall(r"\w+", group) for group in re.findall(r"\([^()]*\)|\w+", side)] for side in sides]
    groups = [[[name for name in group if name != "1"] for group in side] for side in groups]
    names = [list(itertools.chain(*side)) for side in groups]
    if len(sides) != 2 or "." in pattern or not sorted(names[0]) == sorted(names[1]) == sorted(set(names[0])):
        raise ArgumentError(f"rearrange: `pattern` must name each axis once on both sides of '->', got {pattern!r}.")
    if len(groups[0]) != x.ndim:
        raise ShapeError(f"The pattern {pattern!r} does not fit the shape {x.shape}.")
    sizes = {name: checks.checked("rearrange", name, size, checks.count) for name, size in axes_lengths.items()}
    for group, size in zip(groups[0], x.shape, strict=True):
        unknown = [name for name in group if name not in sizes]
        sizes |= dict.fromkeys(unknown, size // math.prod(sizes.get(name, 1) for name in group))
        if len(unknown) > 1 or math.prod(sizes[name] for name in group) != size:
            raise ShapeError(f"Cannot split an axis of size {size} into {group}, given the lengths {axes_lengths}.")
    x = p.transpose(p.reshape(x, [sizes[name] for name in names[0]]), list(map(names[0].index, names[1])))
    return p.reshape(x, [math.prod(sizes[name] for name in group) for group in groups[1]])
