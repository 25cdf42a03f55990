"""Rows of several arrays, served in batches."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.backend.computation import Computation, require_in_range
from ggnet.data.arrays import FLOAT32, chunks
from ggnet.errors import ShapeError
from ggnet.graph.tensor import Array

Rows = slice | Array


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

    def fill(self, targets: Sequence[Array], rows: Any) -> None:
        for array, target in zip(self.arrays, targets, strict=False):
            if type(rows) is not slice and array.dtype is FLOAT32 and array.flags.carray:
                array.take(rows, 0, target, "clip")
            else:
                target[...] = array[rows]

    def check(self, computation: Computation) -> None:
        """Check labels and token ids in all rows, before any of them is used."""
        if self._is_checked:
            return
        for number, check in computation.input_checks:
            for first, values in chunks(self.arrays[number]):
                require_in_range(np.asarray(values, FLOAT32), check, first.__add__)
        self._is_checked = True
