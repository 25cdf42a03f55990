"""How many steps of a sequence exist, for each number of steps that a stream was fed."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ggnet.graph.tensor import Array


class Clock:
    """`(least + shift) // stride * times` for the least count among its `sources`, and 0 while that is 0.

    With no source, it is the steps fed. From `settled` of those on, every `period` more add the same number.
    """

    def __init__(self, sources: Sequence["Clock"] = (), shift: int = 0, stride: int = 1, times: int = 1) -> None:
        self.sources, self.shift, self.stride, self.times = sources, shift, stride, times
        self.settled: int = 0
        self.period: int = 1
        counts = np.arange(2)
        if sources:
            settled, period = _cycle(sources)
            gain = int(sources[0].rate * period)
            self.settled = settled + period * math.ceil((1 + max(-shift, 0)) / gain)
            self.period = period * stride // math.gcd(gain, stride)
            least = np.min([one(np.arange(self.settled + self.period + 1)) for one in sources], 0)
            counts = np.maximum(least + shift, 0) // stride * times * (least > 0)
        self._counts, self._gain = counts, int(counts[-1] - counts[self.settled])
        self.rate: Fraction = Fraction(self._gain, self.period)

    def __call__(self, fed: Any) -> Any:
        if not self.sources:
            return fed
        periods = (fed - self.settled) // self.period * (fed > self.settled)
        counts = self._counts[fed - periods * self.period] + periods * self._gain
        return int(counts) if type(fed) is int else counts

    def changed(self, shift: int = 0, stride: int = 1, times: int = 1) -> "Clock":
        return self if (shift, stride, times) == (0, 1, 1) else Clock([self], shift, stride, times)


def _cycle(clocks: Sequence[Clock]) -> tuple[int, int]:
    return max(x.settled for x in clocks), math.lcm(*(x.period for x in clocks))


def ticks(*clocks: Clock) -> Array:
    """The numbers of steps fed that show all that these clocks ever do."""
    return np.arange(sum(_cycle(clocks)) + 1)


def slowest(clocks: Sequence[Clock]) -> Clock:
    """Of clocks with one rate. It is the first of them that is never ahead, if there is one."""
    counts = np.array([one(ticks(*clocks)) for one in clocks])
    return next((one for one, own in zip(clocks, counts, strict=True) if (own <= counts).all()), None) or Clock(clocks)


@dataclass(frozen=True, eq=False)
class Time:
    """The steps of some sequences that are computed together."""

    #: Those that can be computed, and those that there would be if the sequence ended here.
    ready: Clock
    total: Clock
    #: In the trace.
    steps: int

    @property
    def most(self) -> int:
        """That one step fed makes ready."""
        return int(np.diff(self.ready(ticks(self.ready))).max())

    @property
    def delay(self) -> int:
        """The most steps that must be fed before all that is held back now is ready."""
        fed = ticks(self.ready, self.total)
        return bisect.bisect_left(
            range(2**40), True, key=lambda more: (self.ready(fed + more) >= self.total(fed)).all()
        )

    @property
    def held_back(self) -> int:
        """The most steps that only the end of the sequence makes ready."""
        fed = ticks(self.ready, self.total)
        return int((self.total(fed) - self.ready(fed)).max())
