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

    Give a schedule to an optimizer as its `learning_rate`. The first update uses step 0. Under gradient accumulation,
    steps count batches.
    """

    _family = "schedule"

    def __call__(self, step: int) -> float:
        raise NotImplementedError


class ExponentialDecay(LearningRateSchedule):
    """The rate `initial_learning_rate * decay_rate ** (step / decay_steps)`.

    Example:
        >>> gg.optimizers.schedules.ExponentialDecay(1.0, 10, 0.5)(20)
        0.25
    """

    initial_learning_rate: NonNegative
    """The rate at step 0."""
    decay_steps: _Steps
    """The steps in one period."""
    decay_rate: NonNegative
    """What each period multiplies the rate by."""
    staircase: Flag = False
    """Whether the rate falls only at the end of each period."""
    name: OptionalText = None
    """A label, which changes nothing."""

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * math.pow(self.decay_rate, periods)


class CosineDecay(LearningRateSchedule):
    """A rate that falls along half a cosine and then stays level, after an optional linear warm-up.

    Example:
        >>> schedule = gg.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=1.0, warmup_steps=10)
        >>> [round(schedule(step), 3) for step in (0, 10, 60, 110)]
        [0.0, 1.0, 0.5, 0.0]
    """

    initial_learning_rate: NonNegative
    """The rate at step 0. Without a warm-up, it is the peak."""
    decay_steps: _Steps
    """The steps from the peak to the end."""
    alpha: NonNegative = 0.0
    """The last rate, as a share of the peak."""
    name: OptionalText = None
    """A label, which changes nothing."""
    warmup_target: Annotated[float | None, checks.optional(checks.non_negative)] = None
    """The peak that the warm-up rises to. None has no warm-up."""
    warmup_steps: Annotated[float, _steps(checks.non_negative)] = 0
    """The steps that it takes, before `decay_steps` begin."""

    def __call__(self, step: float) -> float:
        peak = self.initial_learning_rate
        if self.warmup_target is not None:
            if step < self.warmup_steps:
                return peak + (self.warmup_target - peak) * step / self.warmup_steps
            peak, step = self.warmup_target, step - self.warmup_steps
        cosine = (1 + math.cos(math.pi * min(step / self.decay_steps, 1))) / 2
        return peak * ((1 - self.alpha) * cosine + self.alpha)


class CosineDecayRestarts(LearningRateSchedule):
    """A rate that falls along half a cosine, again and again."""

    initial_learning_rate: NonNegative
    """The rate at step 0."""
    first_decay_steps: _Steps
    """The steps of the first cosine."""
    t_mul: Positive = 2.0
    """Each cosine is so many times as long as the last."""
    m_mul: NonNegative = 1.0
    """Each is so many times as high."""
    alpha: NonNegative = 0.0
    """The rate at which each ends, as a share of `initial_learning_rate`."""
    name: OptionalText = None
    """A label, which changes nothing."""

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
    """The rate `initial_learning_rate / (1 + decay_rate * step / decay_steps)`."""

    initial_learning_rate: NonNegative
    """The rate at step 0."""
    decay_steps: _Steps
    """The steps in one period."""
    decay_rate: NonNegative
    """What each period adds to the divisor."""
    staircase: Flag = False
    """Whether the rate falls only at the end of each period."""
    name: OptionalText = None
    """A label, which changes nothing."""

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate / (1 + self.decay_rate * periods)


class PolynomialDecay(LearningRateSchedule):
    """A rate that falls to its end along a power of the share of the steps that is left."""

    initial_learning_rate: NonNegative
    """The rate at step 0."""
    decay_steps: _Steps
    """The steps until the end."""
    end_learning_rate: NonNegative = 0.0001
    """The rate from then on."""
    power: NonNegative = 1.0
    """1 gives a straight line."""
    cycle: Flag = False
    """Whether the end moves on by `decay_steps` whenever it is passed."""
    name: OptionalText = None
    """A label, which changes nothing."""

    def __call__(self, step: int) -> float:
        length = self.decay_steps * (max(math.ceil(step / self.decay_steps), 1) if self.cycle else 1)
        left = math.pow(1 - min(step / length, 1), self.power)
        return (self.initial_learning_rate - self.end_learning_rate) * left + self.end_learning_rate


class PiecewiseConstantDecay(LearningRateSchedule):
    """`values[i]` up to and including step `boundaries[i]`, and the last value after that."""

    boundaries: Annotated[tuple[float, ...], checks.sequence(checks.non_negative)]
    """The last step of each rate but the last, rising."""
    values: Annotated[tuple[float, ...], checks.sequence(checks.non_negative)]
    """The rates, one more than `boundaries`."""
    name: OptionalText = None
    """A label, which changes nothing."""

    def __post_init__(self) -> None:
        if len(self.values) != len(self.boundaries) + 1 or list(self.boundaries) != sorted(self.boundaries):
            raise ArgumentError("PiecewiseConstantDecay needs rising `boundaries`, and one more of `values`.")

    def __call__(self, step: int) -> float:
        return self.values[bisect.bisect_left(self.boundaries, step)]


serialize, deserialize = serializing.for_module("schedule")
later.serve(globals())
