"""The base of a source of batches that are read by number."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from ggnet.base import checks
from ggnet.errors import ArgumentTypeError

__all__ = ["PyDataset", "Sequence"]


class PyDataset:
    """Subclass it with `__getitem__`, which gives a whole batch, and `__len__`, the number of batches.

    `workers` threads read up to `max_queue_size` batches ahead. `use_multiprocessing` says that the code may not bear
    threads, so one reads them all.
    """

    # A subclass may not call `__init__`.
    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10

    def __init__(self, workers: int = 1, use_multiprocessing: bool = False, max_queue_size: int = 10) -> None:
        self.workers = checks.checked("PyDataset", "workers", workers, checks.natural)
        self.use_multiprocessing = checks.checked("PyDataset", "use_multiprocessing", use_multiprocessing, checks.flag)
        self.max_queue_size = checks.checked("PyDataset", "max_queue_size", max_queue_size, checks.natural)

    def __getitem__(self, index: int) -> Any:
        raise ArgumentTypeError(f"{type(self).__name__} must define `__getitem__`, which gives one batch.")

    def __iter__(self) -> Iterator[Any]:
        count = self.num_batches
        return (self[index] for index in (itertools.count() if count is None else range(count)))

    @property
    def num_batches(self) -> int | None:
        """The length, or None for batches without end."""
        return len(self) if isinstance(self, Sized) else None

    def on_epoch_begin(self) -> None:
        """Called before an epoch's first batch is read."""

    def on_epoch_end(self) -> None:
        """Called after an epoch's last step. This is the place to shuffle rows."""


Sequence = PyDataset


def numbered_batches(source: Any, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
    def read(number: int) -> tuple[int, Any]:
        return number, source[number]

    if not isinstance(source, PyDataset) or source.workers < 2 or source.use_multiprocessing:
        return (read(number) for number in numbers)
    from ggnet.data.stages import in_threads

    return in_threads(read, numbers, source.workers, source.max_queue_size)
