"""Rows of several arrays, served in batches."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ggnet.backend.computation import Computation, require_in_range
from ggnet.data.arrays import FLOAT32, chunks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph.tensor import Array

Rows = slice | Array


def training_count(rows: int, fraction: float) -> int:
    """The rows that `validation_split` leaves for training."""
    if not 0 < (count := math.floor(rows * (1 - fraction))) < rows:
        raise ArgumentError(f"validation_split={fraction} of {rows} rows leaves one side empty.")
    return count


class Dataset:
    """`arrays` maps a name for messages to the array, in the order of a program's inputs."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.names, self.arrays = tuple(arrays), list(arrays.values())
        self.start, self.stop = 0, len(self.arrays[0])
        for name, array in arrays.items():
            if len(array) != self.stop:
                raise ShapeError(
                    f"`{self.names[0]}` has {self.stop} rows (shape {self.arrays[0].shape}), "
                    f"but `{name}` has {len(array)} (shape {array.shape})."
                )
        #: With the number of rows, all that a program depends on.
        self.layout = self.names, tuple([array.shape[1:] for array in self.arrays])
        self._is_checked = False

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, count: int) -> tuple["Dataset", "Dataset"]:
        """The first `count` rows and the rest. Both keep the rows' numbers."""
        head, tail = copy.copy(self), copy.copy(self)
        head.stop = tail.start = self.start + count
        return head, tail

    def batches(self, size: int, order: Array | None = None) -> Iterator[tuple[Rows, int]]:
        """Each batch's rows and their number. `order` is a permutation of the rows' numbers."""
        for first in range(self.start, self.stop, size):
            last = min(first + size, self.stop)
            yield slice(first, last) if order is None else order[first - self.start : last - self.start], last - first

    def filler(self, targets: Sequence[Array]) -> Callable[[Rows], None]:
        """A function that copies some rows of each array into its target."""
        pairs = [
            (x, target, x.dtype is FLOAT32 and x.flags.carray) for x, target in zip(self.arrays, targets, strict=False)
        ]

        def fill(rows: Rows) -> None:
            for array, target, is_direct in pairs:
                if is_direct and type(rows) is np.ndarray:
                    array.take(rows, 0, target, "clip")
                else:
                    target[...] = array[rows]

        return fill

    def check(self, computation: Computation) -> None:
        """Check labels and token ids in all rows, before any of them is used."""
        if self._is_checked:
            return
        for number, check in computation.input_checks:
            for first, values in chunks(self.arrays[number]):
                require_in_range(np.asarray(values, FLOAT32), check, first.__add__)
        self._is_checked = True
