"""Rows of several arrays, served in batches."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.backend.cpu.intake import row_copier
from ggnet.data.arrays import chunks
from ggnet.data.order import Order
from ggnet.data.prepared import Prepared
from ggnet.data.reader import Reader
from ggnet.errors import ArgumentError, DataError, ShapeError
from ggnet.graph.tensor import Array
from ggnet.graph.trace import RangeCheck
from ggnet.tracing.function import Function, require_in_range

Rows = slice | Array
#: A batch's rows and their number.
Batch = tuple[Rows, int]
#: Fewer steps would not make up for the cost of joining them.
LEAST_JOINED = 6


def training_count(rows: int, fraction: float) -> int:
    """The rows that `validation_split` leaves for training."""
    if not 0 < (count := math.floor(rows * (1 - fraction))) < rows:
        raise ArgumentError(f"validation_split={fraction} of {rows} rows leaves one side empty.")
    return count


class Dataset:
    """`arrays` maps a name for messages to the array, in the order of a program's inputs."""

    #: What a message says first, when the rows are one batch of a source.
    where = ""
    #: For a step of the user's own: its `data`, with a slot for each array.
    nesting: Any = None

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.names, self.arrays = tuple(arrays), list(arrays.values())
        self.start, self.stop = 0, len(self.arrays[0])
        for name, array in arrays.items():
            if len(array) != self.stop:
                raise ShapeError(
                    f"`{self.names[0]}` has {self.stop} rows (shape {self.arrays[0].shape}), "
                    f"but `{name}` has {len(array)} (shape {array.shape})."
                )
        integer_types = tuple([x.dtype.name if x.dtype.kind in "iu" else None for x in self.arrays])
        #: With the number of rows, all that a program depends on.
        self.layout: tuple[Any, ...] = self.names, self._row_shapes(), integer_types
        #: Whether each batch is cut to its own longest row, by `narrowed`.
        self.is_ragged = any(isinstance(x, Prepared) and x.lengths is not None for x in self.arrays)
        self._is_checked = False

    def __len__(self) -> int:
        return self.stop - self.start

    def _row_shapes(self) -> tuple[Any, ...]:
        return tuple([x.row_shape if isinstance(x, Prepared) else x.shape[1:] for x in self.arrays])

    def narrowed(self, rows: Rows) -> "Dataset":
        """For a batch of these rows alone."""
        part = copy.copy(self)
        arrays: list[Any] = self.arrays
        part.arrays = [x.narrowed(rows) if isinstance(x, Prepared) else x for x in arrays]  # type: ignore[misc]
        part.layout = self.names, part._row_shapes(), *self.layout[2:]
        vars(part)["check"] = self.check
        return part

    def rows_of_each(self, count: int) -> list[int]:
        """Those of each array, in a batch of `count`."""
        return [count] * len(self.arrays)

    def split(self, count: int) -> tuple["Dataset", "Dataset"]:
        """The first `count` rows and the rest. Both keep the rows' numbers."""
        head, tail = copy.copy(self), copy.copy(self)
        head.stop = tail.start = self.start + count
        return head, tail

    def batches(self, size: int, order: Order | None = None, window: slice = slice(None)) -> Iterator[Batch]:
        """The batches that `window` selects. `order` is a permutation of the rows' numbers."""
        for first in range(self.start, self.stop, size)[window]:
            last = min(first + size, self.stop)
            yield slice(first, last) if order is None else order[first - self.start : last - self.start], last - first

    def paced(self, size: int, order: Order | None, window: range, pace: Callable[[], int]) -> Iterator[Batch]:
        """As `batches`, but as many full ones at a time as `pace` asks for. Their rows then have two axes."""
        number, full = window.start, min(window.stop, len(self) // size)
        while number < window.stop:
            first, count = number * size, min(pace(), full - number)
            if count < LEAST_JOINED:
                count, last = 1, min(first + size, len(self))
                yield slice(self.start + first, self.start + last) if order is None else order[first:last], last - first
            else:
                last = first + count * size
                rows = np.arange(first, last) + self.start if order is None else order[first:last]
                yield rows.reshape(count, size), size
            number += count

    @property
    def is_in_memory(self) -> bool:
        """Whether reading its rows runs no code, and cannot fail."""
        return type(self) is Dataset and all(isinstance(x, np.ndarray) for x in self.arrays)

    def read_ahead(self, batches: Iterator[Batch], size: int, reader: Reader) -> Iterator[Batch]:
        """The same batches, ready for `filler`. Rows in memory always are."""
        return batches

    def filler(self, targets: Sequence[Array]) -> Callable[[Rows], None]:
        """A function that copies some rows of each array into its target."""
        plans = []
        for x, target in zip(self.arrays, targets, strict=False):
            is_direct = x.dtype is target.dtype and isinstance(x, np.ndarray) and x.flags.carray
            plans.append((x, target, is_direct, row_copier(x, target) if is_direct else None))

        def fill(rows: Rows) -> None:
            for array, target, is_direct, copy_in_parts in plans:
                if copy_in_parts:
                    copy_in_parts(rows)
                elif is_direct and type(rows) is np.ndarray:
                    array.take(rows, 0, target, "clip")
                else:
                    target[...] = array[rows]

        return fill

    def check(self, function: Function) -> None:
        """Check labels and token ids in all rows, before any of them is used."""
        if not self._is_checked:
            self._check_whole(function.input_checks)

    def _check_whole(self, checks: Sequence[tuple[int, RangeCheck]]) -> None:
        try:
            for number, check in checks:
                for first, values in chunks(self.arrays[number]):
                    require_in_range(values, check, first.__add__)
        except DataError as error:
            error.args = (f"{self.where}{error}",)
            raise
        self._is_checked = True


class UnevenBatch(Dataset):
    """One batch for a user's own step, whose arrays need not have as many rows. It is only used whole."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__({name: array[: min(map(len, arrays.values()))] for name, array in arrays.items()})
        self.arrays = list(arrays.values())
        self.layout += (tuple(map(len, self.arrays)),)

    def rows_of_each(self, count: int) -> list[int]:
        if count != len(self) or len(self) != min(map(len, self.arrays)):
            Dataset(dict(zip(self.names, self.arrays, strict=True)))  # which raises
        return list(map(len, self.arrays))

    def filler(self, targets: Sequence[Array]) -> Callable[[Rows], None]:
        fill = super().filler(targets)
        return lambda _: fill(slice(None))
