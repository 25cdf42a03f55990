"""Windows of a series, as a source of batches that are read by number."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggnet.base import checks, seeds
from ggnet.data.arrays import to_numpy
from ggnet.data.indexed import PyDataset
from ggnet.errors import DataError
from ggnet.graph.tensor import Array


@dataclass(eq=False, repr=False)
class TimeseriesGenerator(PyDataset):
    """Batches of windows of a series, as `(data[i - length : i : sampling_rate], targets[i])`.

    Args:
        data: An array whose first axis is time.
        targets: An array of the same length.
        length: The steps that a window spans.
        sampling_rate: The distance between the steps in a window.
        stride: The distance from one `i` to the next.
        start_index: The step at which the first window starts.
        end_index: The last `i`. None is the last step.
        shuffle: Whether each batch draws its `i` at random, from all of them and with replacement.
        reverse: Whether a window has its latest step first.
        batch_size: The windows in a batch.
    """

    data: Any
    targets: Any
    length: int
    sampling_rate: int = 1
    stride: int = 1
    start_index: int = 0
    end_index: Any = None
    shuffle: bool = False
    reverse: bool = False
    batch_size: int = 128

    def __post_init__(self) -> None:
        owner = "TimeseriesGenerator"
        self.data, self.targets = to_numpy(self.data, "data"), to_numpy(self.targets, "targets")
        for name in ("length", "sampling_rate", "stride", "batch_size"):
            checks.checked(owner, name, getattr(self, name), checks.count)
        if len(self.data) != len(self.targets):
            raise DataError(f"{owner}: `data` has {len(self.data)} steps, but `targets` has {len(self.targets)}.")
        last = len(self.data) - 1
        self.start_index = checks.checked(owner, "start_index", self.start_index, checks.natural) + self.length
        self.end_index = last if self.end_index is None else self.end_index
        if self.start_index > checks.checked(owner, "end_index", self.end_index, checks.integer(most=last)):
            raise DataError(f"{owner}: the first target would be step {self.start_index}, past {self.end_index}.")
        self._seed, self._epoch = seeds.draw(), 0

    def __len__(self) -> int:
        return len(range(self.start_index, self.end_index + 1, self.stride * self.batch_size))

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        index = range(len(self))[index]
        if self.shuffle:
            draws = np.random.default_rng([self._seed, self._epoch, index])
            ends = draws.integers(self.start_index, self.end_index + 1, self.batch_size)
        else:
            every = range(self.start_index, self.end_index + 1, self.stride)
            ends = np.array(every[index * self.batch_size :][: self.batch_size])
        steps = np.arange(-self.length, 0, self.sampling_rate)[:: -1 if self.reverse else 1]
        return self.data[ends[:, None] + steps], self.targets[ends]

    def on_epoch_end(self) -> None:
        """Go on to the next epoch's draws."""
        self._epoch += 1
