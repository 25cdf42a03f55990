"""Long attention in blocks of scores. The gradient computes each block again, so memory is linear in the length."""

import math
from collections.abc import Iterator
from typing import Any

from ggnet.backend.gpu.dropout import part_of
from ggnet.backend.gpu.routines import Gpu, form, routine
from ggnet.backend.views import View
from ggnet.graph import autodiff, nn
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor, copy

MOST_SCORES = 1 << 23
_QUERIES = 2


def _again(gpu: Gpu, x: View, _: object) -> View:
    """A copy, so that what follows from it is not taken from the forward pass."""
    return gpu.copied(x)


def _cut(q: Tensor, k: Tensor) -> tuple[int, int] | None:
    """The axis to cut the scores along, and a block's length on it."""
    scores = math.prod(q.shape[:3]) * k.shape[2]
    axis = next((axis for axis in range(3) if q.shape[axis] > 1), None)
    return None if axis is None or scores <= MOST_SCORES else (axis, max(MOST_SCORES * q.shape[axis] // scores, 1))


def _blocks(
    axis: int, length: int, q: Tensor, k: Tensor, v: Tensor, scale: float, masks: Any, places: Any, dropout: Any
) -> Iterator[list[Any]]:
    """The arguments of `attend` for each."""
    for first in range(0, q.shape[axis], length):

        def part(x: Tensor, along: int = axis, first: int = first) -> Tensor:
            is_repeated = along < 0 or x.shape[along] == 1
            return x if is_repeated else x[(*[slice(None)] * along, slice(first, first + length))]

        shift = first * math.prod(dropout.shape[axis + 1 :]) if dropout is not None else 0
        kept = None if dropout is None else part_of(dropout, shift, part(dropout).shape)
        yield [
            part(q),
            *((k, v) if axis == _QUERIES else (part(k), part(v))),
            scale,
            [part(mask, axis + mask.ndim - 4) for mask in masks],
            part(places, 0) if places is not None and axis == _QUERIES else places,
            part(dropout) if dropout is not None and kept is None else kept,
        ]


def _afresh(arguments: list[Any]) -> list[Any]:
    q, k, v, scale, masks, places, dropout = arguments
    q, *masks, places = (None if x is None else routine(_again, [x], x.shape, object()) for x in (q, *masks, places))
    return [q, k, v, scale, masks, places, dropout]


@form
def attend(*arguments: Any) -> Tensor | None:
    if not (cut := _cut(*arguments[:2])):
        return None
    return p.concat([nn.attend(*_afresh(block)) for block in _blocks(*cut, *arguments)], cut[0])


@form
def attend_gradient(g: Tensor, *arguments: Any) -> list[Tensor] | None:
    if not (cut := _cut(*arguments[:2])):
        return None
    (axis, _), found, first = cut, list[list[Tensor]](), 0
    for block in map(_afresh, _blocks(*cut, *arguments)):
        sources: list[Any] = list(map(copy, block[:3]))
        y = nn.attend(*sources, *block[3:])
        own = p.slice_(g, y.shape, p.resized((0,) * 4, axis, first), (1,) * 4)
        parts, first = autodiff.filled(autodiff.pull([y], [own], sources, set(sources)), sources), first + y.shape[axis]
        if axis == _QUERIES and found:
            # All queries share the keys and the values, whose sums are kept up block by block.
            parts[1:] = map(f.add, found[-1][1:], parts[1:])
        found.append(parts)
    sides = [
        p.concat(side, axis) if axis < _QUERIES or not n else side[-1]
        for n, side in enumerate(zip(*found, strict=True))
    ]
    masks, *others = arguments[4:]
    return [*sides, *(f.zeros(x.shape) for x in (*masks, *others) if x is not None)]
