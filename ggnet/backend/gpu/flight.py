"""Steps that a GPU works through while the host prepares the next ones."""

from collections.abc import Callable, Sequence

import numpy as np

from ggnet.backend.emit import Graph
from ggnet.backend.memory import allocate, keep_busy
from ggnet.backend.program import Program
from ggnet.graph.tensor import Array

#: For all the steps that are under way: their number, their nodes, and the floats of their batches.
_MOST_STEPS, _MOST_NODES, _MOST_FLOATS = 32, 20_000, 1 << 23


class Flight:
    """Runs `first` and then one of `seconds` as one graph. Each run has a slot of its own for inputs and outputs.

    So the next batch goes up while the device works, and the outputs of `depth` runs come down after one wait.
    The `seconds` take no inputs, and their outputs have the same shapes.
    """

    def __init__(self, first: Program, seconds: Sequence[Program]) -> None:
        self._first, self._seconds = first, seconds
        self._sizes = first.given.size, first.results.size + seconds[0].results.size
        self.depth = max(min(_MOST_STEPS, _MOST_NODES // first.length, _MOST_FLOATS // self._sizes[0]), 2)
        self._inputs, self._outputs = allocate(first.device, [self.depth * size for size in self._sizes], "One batch")
        # So that a cache of programs counts the slots.
        first.nbytes += 4 * self.depth * sum(self._sizes)

    def graph(self, second: Program) -> Graph:
        moves = {
            self._first.given.buffer: (self._inputs, 0),
            self._first.results.buffer: (self._outputs, 0),
            second.results.buffer: (self._outputs, self._first.results.size),
        }
        return self._first.followed_by(second, moves)

    def load(self, slot: int, second: Program) -> Callable[[], int]:
        """Uploads the first program's inputs as they are now. Gives the call that starts the run."""
        graph = self.graph(second)
        self._first.split_integers()
        # With no wait: the device is not reading this slot.
        self._inputs.write(slot * self._sizes[0], self._first.given.staging, False)
        for buffer, size in zip((self._inputs, self._outputs), self._sizes, strict=True):
            graph.shift(buffer, slot * size)
        keep_busy(self._first.device, (self, graph))
        return graph.submit

    def recall(self, slot: int) -> None:
        """Gives the first program the inputs of an earlier run again."""
        self._inputs.read(slot * self._sizes[0], self._first.given.staging)
        self._first.join_integers()

    def outputs(self, count: int) -> tuple[Array, Array]:
        """Waits. Gives the first output of each program, with a row for each of the first slots."""
        rows = np.empty((count, self._sizes[1]), np.float32)
        self._outputs.read(0, rows.reshape(-1))
        start = self._first.results.size
        return rows[:, : self._first.outputs[0].size], rows[:, start : start + self._seconds[0].outputs[0].size]
