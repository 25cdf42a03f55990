"""Learning rates that follow the step count. The first update uses step 0."""

import bisect
import math
from typing import Annotated

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, Natural, NonNegative, OptionalText
from ggnet.base.configurable import Configurable
from ggnet.errors import ArgumentError
from ggnet.graph.state import Stateful

__all__ = ["CosineDecay", "ExponentialDecay", "LearningRateSchedule", "PiecewiseConstantDecay"]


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
    decay_steps: Count
    decay_rate: NonNegative
    staircase: Flag = False
    name: OptionalText = None

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * math.pow(self.decay_rate, periods)


class CosineDecay(LearningRateSchedule):
    """Half a cosine down to `alpha` times the peak, after a linear warm-up to `warmup_target` if one is given."""

    initial_learning_rate: NonNegative
    decay_steps: Count
    alpha: NonNegative = 0.0
    name: OptionalText = None
    warmup_target: Annotated[float | None, checks.optional(checks.non_negative)] = None
    warmup_steps: Natural = 0

    def __call__(self, step: int) -> float:
        peak = self.initial_learning_rate
        if self.warmup_target is not None:
            if step < self.warmup_steps:
                return peak + (self.warmup_target - peak) * step / self.warmup_steps
            peak, step = self.warmup_target, step - self.warmup_steps
        cosine = (1 + math.cos(math.pi * min(step / self.decay_steps, 1))) / 2
        return peak * ((1 - self.alpha) * cosine + self.alpha)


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
