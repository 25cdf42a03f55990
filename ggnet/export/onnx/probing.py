"""Finding the sizes that a model leaves free, by tracing it at several.

A `call` computes with sizes as plain numbers. Only a comparison of traces shows which numbers follow from them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggnet.graph import trace
from ggnet.graph.tensor import Shape, Tensor, ancestors
from ggnet.layers.symbolic import OpenShape

#: An input's number, and one of its axes.
Axis = tuple[int, int]

_BATCHES = 3, 5, 8
#: They leave all remainders by the usual strides. A table that grows with the length is kept up to the last.
_LENGTHS = 101, 130, 171, 508, 2053
#: These show where a slice or a `min` stops short.
_SHORT = 2, 7, 19
#: To start from, where a model wants its length round, short or long.
_FIRST = 101, 192, 720, 2048, 48, 24, 12, 8, 6, 4, 20160
#: Two points lie on any line.
_ENOUGH, _WANTED = 3, 5


class Traced(NamedTuple):
    inputs: list[list[Tensor]]
    outputs: list[Tensor]
    #: The indices that must be in range.
    checked: list[Tensor]

    def ones(self) -> dict[Any, int]:
        """The most axes of size 1 that each op has in each layer."""
        nodes = sorted(ancestors(self.outputs), key=lambda y: y.shape.count(1))
        return {(y.scope, y.op.name, y.ndim): y.shape.count(1) for y in nodes}


class Probes:
    """`traces` has one at the first sizes, and then some for each group of axes that must change together."""

    def __init__(
        self, run: Callable[[list[Shape]], Traced], shapes: Sequence[OpenShape], tried: Sequence[Axis]
    ) -> None:
        """The `tried` axes have a size, and are free if the model takes others."""
        self._run, self._shapes, self._bounds = run, shapes, set[int]()
        #: For each group, the sizes that it has taken.
        self._taken: dict[Sequence[Axis], list[int]] = {}
        self.short: list[Traced] = []
        rows = tuple((number, 0) for number in range(len(shapes)))
        free = [(n, axis) for n, shape in enumerate(shapes) for axis, size in enumerate(shape) if axis and not size]
        self._start(rows, free)
        self._vary(rows, _BATCHES[1:], ())
        self._taken.clear()
        rest = [*free, *tried]
        for count in range(1, len(rest) + 1):
            for group in itertools.combinations(rest, count):
                # An axis of features stays as it is, so only lengths are tried together.
                is_likely = count == 1 or all(x in free or x[1] == 1 for x in group)
                if is_likely and set(group) <= set(rest) and len({self._sizes[x] for x in group}) == 1:
                    size = self._sizes[group[0]]
                    spares = [2 * size, 3 * size, 5 * size, size + 1, size + 32, size + 64, size - 1, size - 2]
                    rest = [x for x in rest if x not in group] if self._vary(group, _LENGTHS, spares) else rest
        self._add_extremes()

    def _trace(self, sizes: dict[Axis, int]) -> Traced:
        with trace.comparing(self._bounds):
            return self._run([tuple(sizes[n, axis] for axis in range(len(x))) for n, x in enumerate(self._shapes)])

    def _tried(self, group: Sequence[Axis], size: int) -> list[Traced]:
        """A user's code may refuse a size with any error."""
        try:
            return [self._trace(self._sizes | dict.fromkeys(group, size))]
        except Exception:
            return []

    def _start(self, rows: Sequence[Axis], free: list[Axis]) -> None:
        given: dict[Axis, Any] = {(n, axis): x for n, shape in enumerate(self._shapes) for axis, x in enumerate(shape)}
        fixed = [size for (_, axis), size in given.items() if size and axis]
        errors = []
        for batch in dict.fromkeys([_BATCHES[0], given[0, 0] or 1]):
            for length in dict.fromkeys([_FIRST[0], *fixed, *_FIRST] if free else [0]):
                self._sizes = given | dict.fromkeys(rows, batch) | dict.fromkeys(free, length)
                try:
                    self.traces = [self._trace(self._sizes)]
                    return
                except Exception as error:
                    errors.append(error)
        raise errors[0]

    def _vary(self, group: Sequence[Axis], sizes: Sequence[int], spares: Sequence[int]) -> bool:
        found = {self._sizes[group[0]]: list[Traced]()}
        for size in (*sizes, *spares):
            is_wanted = size in sizes or (len(found) < _WANTED and size > 1)
            if is_wanted and size not in found and (traced := self._tried(group, size)):
                found[size] = traced
        if is_free := len(found) >= _ENOUGH:
            self.traces += itertools.chain(*found.values())
            self._taken[group] = list(found)
        return is_free

    def _add_extremes(self) -> None:
        """Where an axis shrinks to 1, ops drop out, and the trace no longer compares."""
        usual = self.traces[0].ones()
        for group, taken in self._taken.items():
            for bound in (x for x in sorted(self._bounds) if x >= max(taken)):
                self.traces += self._tried(group, bound + _LENGTHS[0]) or self._tried(group, 2 * bound)
            for traced in (one for size in _SHORT if size not in taken for one in self._tried(group, size)):
                self.short += [traced] * all(count <= usual.get(key, count) for key, count in traced.ones().items())

    def stretch(self) -> None:
        """Adds a trace at the largest size that each group takes."""
        for group, taken in self._taken.items():
            good, bad, found = max(taken), _LENGTHS[-1], list[Traced]()
            while bad - good > 1:
                traced = self._tried(group, middle := (good + bad) // 2)
                good, bad, found = (middle, bad, traced) if traced else (good, middle, found)
            self.traces += found
