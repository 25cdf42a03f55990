"""How many frames of a sequence exist after each frame of the model's input."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ggnet.graph.tensor import Array


class Timing:
    """From `settled` input frames on, every `period` more give the same number of new frames."""

    def __init__(self, count: Callable[[Array], Array] = lambda n: n, settled: int = 0, period: int = 1) -> None:
        self.settled, self.period = settled, period
        self._counts = count(np.arange(settled + period + 1))
        self._gain = int(self._counts[-1] - self._counts[settled])
        self.rate = Fraction(self._gain, period)
        #: The most frames that one input frame gives.
        self.most = int(np.diff(self._counts).max())

    def __call__(self, n: Any) -> Any:
        periods = np.maximum(n - self.settled, 0) // self.period
        return self._counts[n - periods * self.period] + periods * self._gain

    def windowed(self, first: int, stride: int) -> "Timing":
        """A frame comes out when `first` have gone in, and after every `stride` more."""
        settled = self.settled + self.period * math.ceil((first - 1) / self._gain)
        period = self.period * stride // math.gcd(self._gain, stride)
        return Timing(lambda n: np.maximum((self(n) - first) // stride + 1, 0), settled, period)

    def repeated(self, times: int) -> "Timing":
        return Timing(lambda n: self(n) * times, self.settled, self.period)

    def padded(self, count: int) -> "Timing":
        return Timing(lambda n: self(n) + count * (n > 0), self.settled + 1, self.period)

    def room_before(self, other: "Timing") -> int:
        """The most frames that wait in a queue which this one fills and `other` empties."""
        n = np.arange(sum(_cycle([self, other])) + 1)
        return int((self(n + 1) - other(n)).max())

    def equals(self, other: "Timing") -> bool:
        n = np.arange(sum(_cycle([self, other])) + 1)
        return self.rate == other.rate and np.array_equal(self(n), other(n))


def _cycle(timings: Sequence[Timing]) -> tuple[int, int]:
    return max(x.settled for x in timings), math.lcm(*(x.period for x in timings))


def can_join(timings: Sequence[Timing], length: int | None) -> bool:
    """Whether they keep pace, and are equally long for this input length or, if it is None, for ever longer ones."""
    settled, period = _cycle(timings)
    n = np.arange(settled, settled + period) if length is None else np.array([length])
    return len({x.rate for x in timings}) == 1 and bool((np.ptp([x(n) for x in timings], 0) == 0).any())


def slowest(timings: Sequence[Timing]) -> Timing:
    """The frames that all have, for timings of one rate."""
    return Timing(lambda n: np.min([x(n) for x in timings], 0), *_cycle(timings))
