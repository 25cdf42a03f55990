"""Finding the sizes that a model leaves free, by tracing it at several.

A `call` computes with sizes as plain numbers. Only a comparison of traces shows which numbers follow from them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from ggnet.errors import GgnetError
from ggnet.graph.tensor import Shape
from ggnet.layers.symbolic import OpenShape

T = TypeVar("T")
#: An input's number, and one of its axes.
Axis = tuple[int, int]

_BATCHES = 3, 5, 8
#: They leave all remainders by the usual strides. A table that grows with the length is kept up to the last.
_LENGTHS = 101, 130, 171, 508, 2053
#: To start from, where a model wants its length round, short or long.
_FIRST = 101, 192, 720, 2048, 48, 24, 12, 8, 6, 4, 20160
#: Two points lie on any line.
_ENOUGH, _WANTED = 3, 5


class Probes(Generic[T]):
    """`traces` has one at the first sizes, and then some for each group of axes that must change together."""

    def __init__(self, run: Callable[[list[Shape]], T], shapes: Sequence[OpenShape], tried: Sequence[Axis]) -> None:
        """The `tried` axes have a size, and are free if the model takes others."""
        self._run, self._shapes = run, shapes
        self.groups: list[Sequence[Axis]] = []
        rows = [(number, 0) for number in range(len(shapes))]
        free = [(n, axis) for n, shape in enumerate(shapes) for axis, size in enumerate(shape) if axis and not size]
        self._start(rows, free)
        self._vary(rows, iter(_BATCHES[1:]), len(_BATCHES))
        rest = [*free, *tried]
        for count in range(1, len(rest) + 1):
            for group in itertools.combinations(rest, count):
                if set(group) <= set(rest) and len({self._sizes[x] for x in group}) == 1:
                    # An axis of features stays as it is, so only lengths are tried together.
                    is_likely = count == 1 or all(x in free or x[1] == 1 for x in group)
                    if is_likely and self._vary(group, self._lengths(group, group[0] in free), _WANTED):
                        rest = [x for x in rest if x not in group]

    def _trace(self, sizes: dict[Axis, int]) -> T:
        filled = [[sizes[n, axis] for axis in range(len(shape))] for n, shape in enumerate(self._shapes)]
        return self._run(list(map(tuple, filled)))

    def _start(self, rows: list[Axis], free: list[Axis]) -> None:
        given: dict[Axis, Any] = {(n, axis): x for n, shape in enumerate(self._shapes) for axis, x in enumerate(shape)}
        fixed = [size for (_, axis), size in given.items() if size and axis]
        errors = []
        for batch in dict.fromkeys([_BATCHES[0], given[0, 0] or 1]):
            for length in dict.fromkeys([_FIRST[0], *fixed, *_FIRST] if free else [0]):
                self._sizes = given | dict.fromkeys(rows, batch) | dict.fromkeys(free, length)
                try:
                    self.traces = [self._trace(self._sizes)]
                    return
                except (GgnetError, ValueError) as error:
                    errors.append(error)
        raise errors[0]

    def _lengths(self, group: Sequence[Axis], is_declared: bool) -> Iterator[int]:
        size = self._sizes[group[0]]
        others = [2 * size, 3 * size, 5 * size, size + 1, size + 32, size + 64, *range(size - 1, max(size - 4, 1), -1)]
        return (x for x in dict.fromkeys([*_LENGTHS, *(others if is_declared else others[:2])]) if x != size)

    def _vary(self, group: Sequence[Axis], sizes: Iterator[int], wanted: int) -> bool:
        found: list[T] = []
        for size in sizes:
            if len(found) + 1 >= wanted and size not in _LENGTHS:
                break
            try:
                found.append(self._trace(self._sizes | dict.fromkeys(group, size)))
            except (GgnetError, ValueError):
                continue
        if is_free := len(found) + 1 >= _ENOUGH:
            self.traces += found
            self.groups.append(group)
        return is_free
