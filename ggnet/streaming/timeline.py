"""A sequence's time axis in a graph, and the number of its steps that have reached each tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.graph.axes import Follower, Mixed, Place
from ggnet.graph.tensor import CONSTANT, Shape, Tensor, placeholder
from ggnet.layers.stream_state import Clock

#: Two clocks that agree after these numbers of steps are taken to be the same.
_COMPARED = *range(4096), 10**12


class Time(NamedTuple):
    clock: Clock
    #: The positions on its axis that one step takes up; 0 for a summary of all steps so far, with no such axis.
    span: int = 1


def require_in_step(times: Sequence[Time], scope: str) -> None:
    first, *others = times
    for other in others:
        if bool(other.span) != bool(first.span):
            raise Mixed(scope, "it gives each step a summary of the whole sequence")
        if other.clock is not first.clock and any(other.clock(n) != first.clock(n) for n in _COMPARED):
            raise Mixed(scope, "the steps of its inputs arrive at different times")


class Timeline(Follower):
    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._times: dict[Tensor, Time] = {}

    def start(self, shape: Shape, dtype: str, time: Time) -> Tensor:
        """A new sequence of shape (batch, time, ...), or a summary."""
        x = placeholder(shape, dtype)
        self.places[x], self._times[x] = Place(1, time.span) if time.span else None, time
        return x

    def of(self, tensor: Tensor) -> Time | None:
        """None for a tensor that does not depend on the sequence."""
        return self._times.get(self.reach(tensor))

    def follow(self, y: Tensor) -> Place | None:
        if not (times := [self._times[x] for x in y.inputs if x in self._times]):
            return None
        require_in_step(times, y.scope)
        place = super().follow(y)
        self._times[y] = times[0]._replace(span=place.span) if place else times[0]
        return place

    def require_same_as(self, other: "Timeline") -> None:
        """Of one function at two lengths. No rule can show that Python has used the length as a number."""
        for ours, theirs in itertools.zip_longest(self._numbers(), other._numbers()):
            if ours != theirs:
                raise Mixed((ours or theirs)[0], "its result depends on the sequence's length")

    def _numbers(self) -> Iterator[tuple[Any, ...]]:
        """Each op, with the numbers that it computes with and the count of the terms that it adds up."""
        for node in self.places:
            numbers: list[Any] = [x for x in node.attrs.values() if isinstance(x, float)]
            if node.op is CONSTANT:
                numbers.append(node.attrs["value"])
            elif node.kind in ("sum", "matmul"):
                numbers.append(math.prod(node.inputs[0].shape[axis] for axis in node.attrs.get("axes", [-1])))
            yield node.scope, node.op.name, *(np.asarray(x).tobytes() for x in numbers)
