"""Follows one axis through a graph by the ops' axis rules, to prove that each place on it is computed by itself."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ggnet.graph.composites import expanded
from ggnet.graph.primitives import BROADCAST, GATHER
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import OUTPUT, Shape, Tensor, ancestors

MIXES = "it mixes steps, or needs the whole sequence"
_COUNTS = "it reverses the steps or counts them"


class Mixed(Exception):
    """The layer of `scope` does not treat the places on an axis alike and apart."""

    def __init__(self, scope: str, why: str = MIXES) -> None:
        super().__init__(why)
        self.scope, self.why = scope, why


class Place(NamedTuple):
    """Where a followed axis lies in a tensor. Reshapes fold it into others, so a step may `span` several positions."""

    axis: int
    span: int = 1


def stand_ins(shapes: Iterable[Iterable[int | None]], least: int) -> Iterator[int]:
    """Sizes to trace a free axis at. Code may tell axes apart by their sizes, so none of the `shapes` has them."""
    taken = {size for shape in shapes for size in shape}
    return (size for size in itertools.count(least) if size not in taken)


def _reshaped(place: Place, old: Shape, new: Shape, size: int) -> Place | None:
    stride = place.span * math.prod(old[place.axis + 1 :])
    for axis, length in enumerate(new):
        span, rest = divmod(stride, math.prod(new[axis + 1 :]))
        if span and not rest and length % (span * size) == 0:
            return Place(axis, span)
    return None


def _maker(y: Tensor) -> Tensor:
    return y.inputs[0] if y.op is OUTPUT else y


class Follower:
    """Of an axis with `size` places, at least 2. Enter the placeholders that have it in `places`."""

    def __init__(self, size: int, rule: Callable[[Tensor], Any] = expanded) -> None:
        self.size = size
        #: By tensors of the graph in primitives. None for one that does not have the axis.
        self.places: dict[Tensor, Place | None] = {}
        self._in_primitives = Rewriter(rule)

    def reach(self, tensor: Tensor) -> Tensor:
        """The tensor's equal in primitives, which is in `places` by then."""
        (equal,) = self._in_primitives([tensor])
        for y in ancestors([equal], self.places):
            self.places[y] = self.follow(y)
        return equal

    def leads(self, tensor: Tensor, axis: int) -> int:
        """The span, if the followed axis is all of this axis of the tensor; otherwise 0."""
        place = self.places[self.reach(tensor)]
        return place.span if place and place.axis == axis and tensor.shape[axis] == self.size * place.span else 0

    def carried(self, y: Tensor, number: int, place: Place) -> Place | None:
        """Where a place in an input of `y` ends up, if anywhere."""
        node = _maker(y)
        x = node.inputs[number]
        if node.op.axes is None:
            return _reshaped(place, x.shape, y.shape, self.size)
        axis = node.op.axes(node, number, place.axis)
        return None if axis is None else Place(axis, place.span * y.shape[axis] // x.shape[place.axis])

    def follow(self, y: Tensor) -> Place | None:
        inputs = () if "shapes" in y.attrs else _maker(y).inputs
        found = {self.carried(y, number, place) for number, x in enumerate(inputs) if (place := self.places[x])}
        if not found:
            return None
        if (place := found.pop()) is None or found:
            raise Mixed(y.scope, _COUNTS if _maker(y).op is GATHER else MIXES)
        if not self._are_uniform([pair for pair in self._sources(y, place) if not self.places[pair[0]]]):
            raise Mixed(y.scope, _COUNTS)
        return place

    def _sources(self, y: Tensor, place: Place) -> list[tuple[Tensor, Place]]:
        """The places in the inputs of `y` that become this one."""
        node = _maker(y)
        if node.op.axes is None:
            return [(x, old) for x in node.inputs if (old := _reshaped(place, y.shape, x.shape, self.size))]
        return [
            (x, Place(axis, place.span))
            for number, x in enumerate(node.inputs)
            for axis, size in enumerate(x.shape)
            if node.op.axes(node, number, axis) == place.axis and size == y.shape[place.axis]
        ]

    def _are_uniform(self, pending: list[tuple[Tensor, Place]]) -> bool:
        """Whether these tensors only repeat one value along their places, as a broadcast does."""
        seen = set()
        while pending:
            y, place = pending.pop()
            if (id(y), place) not in seen:
                seen.add((id(y), place))
                if not (sources := self._sources(y, place)) and y.op is not BROADCAST:
                    return False
                pending += sources
        return True
