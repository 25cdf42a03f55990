"""Datasets with memory-mapped arrays, whose rows are read and checked only when a batch needs them."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ggnet.data.arrays import is_mapped, require_finite
from ggnet.data.dataset import Batch, Dataset, Rows
from ggnet.data.reader import Reader
from ggnet.graph.tensor import Array
from ggnet.tracing.function import Function, require_in_range

#: Small batches are read many at a time: a hand-over between threads costs more than a tiny model's step.
_BLOCK_VALUES = 1 << 19
_BLOCK_BATCHES = 256


def dataset_of(arrays: Mapping[str, Array]) -> Dataset:
    """For the results of `as_array(..., lazy=True)`."""
    data = Dataset(arrays)
    return MappedDataset(arrays) if any(map(is_mapped, arrays.values())) and not data.is_ragged else data


class _Block:
    """Some rows, in memory."""

    def __init__(self, data: Dataset, batches: Sequence[Rows]) -> None:
        parts = [np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows for rows in batches]
        ends = itertools.accumulate(map(len, parts), initial=0)
        self.places = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.numbers = np.concatenate(parts)
        self.arrays = []
        for name, array in zip(data.names, data.arrays, strict=True):
            values = array[self.numbers]
            require_finite(values, name, self.numbers.item)
            self.arrays.append(np.asarray(values))
        self.is_checked = False


class MappedDataset(Dataset):
    #: The batch that `read_ahead` gave last, and where its values are.
    _ready: tuple[Rows, _Block, slice] | None = None

    def read_ahead(self, batches: Iterator[Batch], size: int, reader: Reader) -> Iterator[Batch]:
        values = size * sum(map(math.prod, self.layout[1]))
        count = min(max(1, _BLOCK_VALUES // values), _BLOCK_BATCHES)

        def blocks() -> Iterator[tuple[list[Batch], _Block]]:
            while some := list(itertools.islice(batches, count)):
                yield some, _Block(self, [rows for rows, _ in some])

        for some, block in reader.ahead(blocks()):
            for batch, place in zip(some, block.places, strict=True):
                self._ready = batch[0], block, place
                yield batch

    def filler(self, targets: Sequence[Array]) -> Callable[[Rows], None]:
        def fill(rows: Rows) -> None:
            if self._ready and self._ready[0] is rows:
                _, block, place = self._ready
            else:
                block, place = _Block(self, [rows]), slice(None)
            if not block.is_checked:
                for number, check in self._checks:
                    require_in_range(block.arrays[number], check, block.numbers.item)
                block.is_checked = True
            for array, target in zip(block.arrays, targets, strict=False):
                target[...] = array[place]

        return fill

    def check(self, function: Function) -> None:
        """Only the arrays in memory are checked now."""
        if not self._is_checked:
            self._checks = [pair for pair in function.input_checks if is_mapped(self.arrays[pair[0]])]
            self._check_whole([pair for pair in function.input_checks if not is_mapped(self.arrays[pair[0]])])
