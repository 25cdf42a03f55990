"""A sequence's time axis in a graph, and the `Time` that each tensor is on."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnet.graph.axes import Follower, Mixed, Place
from ggnet.graph.control import in_brief
from ggnet.graph.tensor import CONSTANT, Tensor, placeholder
from ggnet.streaming.clocks import Time

#: A tensor with no time axis sums up the steps so far of some `Time`s.
Summary = frozenset[Time]
BY_LENGTH = "its result depends on the sequence's length"


class Timeline(Follower):
    def __init__(self) -> None:
        super().__init__(0, in_brief)
        self._times: dict[Tensor, Time | Summary] = {}

    def declare(self, tensor: Tensor, time: Time | Summary, place: Place | None) -> Tensor:
        """Whoever made the tensor answers for how it follows from its inputs."""
        self._in_primitives.new[tensor] = stand_in = placeholder(tensor.shape, tensor.dtype)
        self.places[stand_in], self._times[stand_in] = place, time
        return tensor

    def of(self, tensor: Tensor) -> Any:
        """None for a tensor that does not depend on the sequence."""
        return self._times.get(self.reach(tensor))

    def place(self, tensor: Tensor) -> Any:
        return self.places[self.reach(tensor)]

    def positions(self, tensor: Tensor, axis: int) -> int:
        """Those that a step takes up on this axis, if it is the time axis and nothing else; otherwise 0."""
        if not isinstance(time := self.of(tensor), Time):
            return 0
        self.size = time.steps
        return self.leads(tensor, axis)

    def follow(self, y: Tensor) -> Place | None:
        if not (times := [self._times[x] for x in y.inputs if x in self._times]):
            return None
        if not isinstance(time := times[0], Time):
            self._times[y] = frozenset().union(*times)  # type: ignore[arg-type]
            return None
        self.size = time.steps
        place = super().follow(y)
        self._times[y] = time
        return place

    def require_same_as(self, other: "Timeline") -> None:
        """Of one function at two lengths. No rule can show that Python has used the length as a number."""
        for ours, theirs in itertools.zip_longest(self._numbers(), other._numbers()):
            if ours != theirs:
                raise Mixed((ours or theirs)[0], BY_LENGTH)

    def _numbers(self) -> Iterator[tuple[Any, ...]]:
        """Each op, with the numbers that it computes with and the count of the terms that it adds up."""
        for node in self.places:
            numbers: list[Any] = [x for x in node.attrs.values() if isinstance(x, float)]
            if node.op is CONSTANT:
                numbers.append(node.attrs["value"])
            elif node.kind in ("sum", "matmul"):
                numbers.append(math.prod(node.inputs[0].shape[axis] for axis in node.attrs.get("axes", [-1])))
            yield node.scope, node.op.name, *(np.asarray(x).tobytes() for x in numbers)
