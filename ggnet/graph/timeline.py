"""Follows a sequence's time axis through a graph, to prove that each step is computed by itself.

The graph is traced with a prime number of steps, so an axis holds time if that prime divides its size.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.tensor import CONSTANT, OUTPUT, Shape, Tensor, placeholder

#: From the number of steps that a stream was fed to the number that have reached some tensor.
Clock = Callable[[int], int]
#: Two clocks that agree after these numbers of steps are taken to be the same.
_COMPARED = *range(4096), 10**12
_MIXES = "it mixes steps, or needs the whole sequence"


class Time(NamedTuple):
    clock: Clock
    #: The positions on its axis that one step takes up; 0 for a summary of all steps so far, with no such axis.
    span: int = 1


class NotStepwise(Exception):
    def __init__(self, scope: str, why: str) -> None:
        super().__init__(why)
        self.scope, self.why = scope, why


def require_in_step(times: Sequence[Time], scope: str) -> None:
    first, *others = times
    for other in others:
        if bool(other.span) != bool(first.span):
            raise NotStepwise(scope, "it gives each step a summary of the whole sequence")
        if other.clock is not first.clock and any(other.clock(n) != first.clock(n) for n in _COMPARED):
            raise NotStepwise(scope, "the steps of its inputs arrive at different times")
        if other.span != first.span:
            raise NotStepwise(scope, _MIXES)


class Timeline:
    def __init__(self, other_sizes: Sequence[int], least: int = 1000) -> None:
        primes = (n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        self.steps = next(prime for prime in primes if all(size % prime for size in other_sizes))
        #: None for a tensor that does not depend on the sequence.
        self.known: dict[Tensor, Time | None] = {}

    def axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size % self.steps == 0]

    def of(self, tensor: Tensor) -> Time | None:
        pending = [tensor]
        while pending:
            node = pending[-1]
            if unknown := [x for x in node.inputs if x not in self.known and node not in self.known]:
                pending += unknown
            elif pending.pop() not in self.known:
                self.known[node] = self._follow(node)
        return self.known[tensor]

    def is_sequence(self, x: Tensor) -> bool:
        """Whether `x` is (batch, time, ...)."""
        time = self.of(x)
        return time is not None and self.axes(x.shape) == [1] and x.shape[1] == self.steps * time.span

    def require_same_as(self, other: "Timeline") -> None:
        """Of one function at two lengths. A graph cannot show that Python has used the length as a number."""
        for ours, theirs in itertools.zip_longest(self._numbers(), other._numbers()):
            if ours != theirs:
                raise NotStepwise((ours or theirs)[0], "its result depends on the sequence's length")

    def _numbers(self) -> Iterator[tuple[Any, ...]]:
        """Each op, with the numbers that it computes with. Integer attributes are sizes."""
        for node in self.known:
            numbers: list[Any] = [x for x in node.attrs.values() if isinstance(x, float)]
            if node.op is CONSTANT and not self.axes(node.shape):
                numbers.append(node.attrs["value"])
            yield node.scope, node.op.name, *(np.asarray(x).tobytes() for x in numbers)

    def _follow(self, node: Tensor) -> Time | None:
        if node.op is OUTPUT:
            return self.known[node.inputs[0]]
        shapes: Sequence[Shape] = node.attrs.get("shapes", [node.shape])
        sources = [(x, time) for x in node.inputs if (time := self.known[x])]
        if any(len(self.axes(shape)) > 1 for shape in shapes):
            raise NotStepwise(node.scope, _MIXES)
        if not sources:
            # A value that is repeated along time is the same for each step. Any other tells them apart.
            is_new = self.axes(shapes[0]) and not any(self.axes(x.shape) or x.op is p.SPLIT for x in node.inputs)
            if is_new and node.op is not p.BROADCAST:
                raise NotStepwise(node.scope, "it reverses the steps or counts them")
            return None
        require_in_step([time for _, time in sources], node.scope)
        time = sources[0][1]
        if not time.span:
            return time
        spans = {self._span(node, x, time.span, shape) for x, _ in sources for shape in shapes}
        if len(spans) > 1 or 0 in spans:
            raise NotStepwise(node.scope, _MIXES)
        return time._replace(span=spans.pop())

    def _span(self, node: Tensor, x: Tensor, span: int, shape: Shape) -> int:
        """In a result of `node` that has this shape, given the span in its input `x`. 0 if steps are mixed."""
        if not self.axes(shape):
            return 0
        (old,), (new,) = self.axes(x.shape), self.axes(shape)
        if node.op.name == "reshape":
            span, rest = divmod(span * math.prod(x.shape[old + 1 :]), math.prod(shape[new + 1 :]))
            return 0 if rest or shape[new] // self.steps % span else span
        if node.op is p.FOLD and node.attrs["window"].size == node.attrs["window"].strides:
            return span * shape[new] // x.shape[old]
        is_across = (node.op is p.SOFTMAX and new == len(shape) - 1) or (
            node.op is p.GATHER and x is node.inputs[0] and old == 0
        )
        return 0 if is_across or shape[new] != x.shape[old] else span


def require_stepwise(function: Callable[[Tensor], Tensor], shape: Shape) -> None:
    """For a function of (batch, time, ...) that runs inside a layer with state, where no timeline looks."""
    timeline = Timeline(shape)
    x = placeholder(p.resized(shape, 1, timeline.steps))
    timeline.known[x] = Time(int)
    with trace.Trace().active():
        y = function(x)
    if not timeline.is_sequence(y) or y.shape[1] != x.shape[1]:
        raise NotStepwise(trace.scope(), _MIXES)
