"""Learning rates that follow the step count. The first update uses step 0."""

import bisect
import math
from typing import Annotated

from ggnet.base import checks, later, serializing
from ggnet.base.checks import Flag, NonNegative, OptionalText, Positive
from ggnet.base.configurable import Configurable
from ggnet.errors import ArgumentError
from ggnet.graph.state import Stateful

__all__ = [
    "CosineDecay", "CosineDecayRestarts", "ExponentialDecay", "InverseTimeDecay", "LearningRateSchedule",
    "PiecewiseConstantDecay", "PolynomialDecay", "deserialize", "serialize",
]  # fmt: skip


def _steps(check: checks.Check) -> checks.Check:
    """Scripts often divide to get a number of steps, so it need not be whole."""
    return lambda value: int(steps) if (steps := check(value)).is_integer() else steps


_Steps = Annotated[float, _steps(checks.positive)]


class LearningRateSchedule(Configurable, Stateful):
    """The base class. A subclass defines `__call__(step)` and returns a number.

    One that computes with `gg.ops` or holds a `gg.Variable` is traced into the step, and its `step` is an int32 tensor.
    """

    _family = "schedule"

    def __call__(self, step: int) -> float:
        raise NotImplementedError


class ExponentialDecay(LearningRateSchedule):
    """`initial_learning_rate * decay_rate ** (step / decay_steps)`; with `staircase`, whole powers only."""

    initial_learning_rate: NonNegative
    decay_steps: _Steps
    decay_rate: NonNegative
    staircase: Flag = False
    name: OptionalText = None

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * math.pow(self.decay_rate, periods)


class CosineDecay(LearningRateSchedule):
    """Half a cosine down to `alpha` times the peak, after a linear warm-up to `warmup_target` if one is given."""

    initial_learning_rate: NonNegative
    decay_steps: _Steps
    alpha: NonNegative = 0.0
    name: OptionalText = None
    warmup_target: Annotated[float | None, checks.optional(checks.non_negative)] = None
    warmup_steps: Annotated[float, _steps(checks.non_negative)] = 0

    def __call__(self, step: float) -> float:
        peak = self.initial_learning_rate
        if self.warmup_target is not None:
            if step < self.warmup_steps:
                return peak + (self.warmup_target - peak) * step / self.warmup_steps
            peak, step = self.warmup_target, step - self.warmup_steps
        cosine = (1 + math.cos(math.pi * min(step / self.decay_steps, 1))) / 2
        return peak * ((1 - self.alpha) * cosine + self.alpha)


class CosineDecayRestarts(LearningRateSchedule):
    """Half a cosine again and again. Each is `t_mul` times as long as the last, and `m_mul` times as high."""

    initial_learning_rate: NonNegative
    first_decay_steps: _Steps
    t_mul: Positive = 2.0
    m_mul: NonNegative = 1.0
    alpha: NonNegative = 0.0
    name: OptionalText = None

    def __call__(self, step: int) -> float:
        done, growth = step / self.first_decay_steps, self.t_mul
        if growth == 1:
            restarts, part = divmod(done, 1)
        elif (reach := 1 + done * (growth - 1)) > 0:
            # The margin keeps rounding from putting a restart's first step at the end of the cosine before it.
            restarts = math.floor(math.log(reach, growth) + 1e-12)
            part = (reach / growth**restarts - 1) / (growth - 1)
        else:  # ever shorter cosines have an end
            restarts, part = 0, 1
        cosine = math.pow(self.m_mul, restarts) * (1 + math.cos(math.pi * part)) / 2
        return self.initial_learning_rate * ((1 - self.alpha) * cosine + self.alpha)


class InverseTimeDecay(LearningRateSchedule):
    """`initial_learning_rate / (1 + decay_rate * step / decay_steps)`; with `staircase`, whole periods only."""

    initial_learning_rate: NonNegative
    decay_steps: _Steps
    decay_rate: NonNegative
    staircase: Flag = False
    name: OptionalText = None

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate / (1 + self.decay_rate * periods)


class PolynomialDecay(LearningRateSchedule):
    """Down to `end_learning_rate` in `decay_steps`. With `cycle`, the end moves on by as many when it is passed."""

    initial_learning_rate: NonNegative
    decay_steps: _Steps
    end_learning_rate: NonNegative = 0.0001
    power: NonNegative = 1.0
    cycle: Flag = False
    name: OptionalText = None

    def __call__(self, step: int) -> float:
        length = self.decay_steps * (max(math.ceil(step / self.decay_steps), 1) if self.cycle else 1)
        left = math.pow(1 - min(step / length, 1), self.power)
        return (self.initial_learning_rate - self.end_learning_rate) * left + self.end_learning_rate


class PiecewiseConstantDecay(LearningRateSchedule):
    """`values[i]` up to and including step `boundaries[i]`, and the last value after that."""

    boundaries: Annotated[tuple[float, ...], checks.sequence(checks.non_negative)]
    values: Annotated[tuple[float, ...], checks.sequence(checks.non_negative)]
    name: OptionalText = None

    def __post_init__(self) -> None:
        if len(self.values) != len(self.boundaries) + 1 or list(self.boundaries) != sorted(self.boundaries):
            raise ArgumentError("PiecewiseConstantDecay needs rising `boundaries`, and one more of `values`.")

    def __call__(self, step: int) -> float:
        return self.values[bisect.bisect_left(self.boundaries, step)]


serialize, deserialize = serializing.for_module("schedule")
later.serve(globals())
