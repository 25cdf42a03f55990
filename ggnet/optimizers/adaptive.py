"""The rules that, as Adam does, treat each value of a weight by itself."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Fraction, Natural, NonNegative, Positive, Rate
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers.optimizer import CurrentRate, LearningRate, Optimizer, Slots
from ggnet.optimizers.rates import by_update

__all__ = ["Adadelta", "Adagrad", "Adamax", "Ftrl", "Lion", "Nadam", "ScheduleFreeAdamW"]

_AboveZero = Annotated[float, checks.number("a number above 0 and at most 1", lambda value: 0 < value <= 1)]


class _Summing(Optimizer):
    """Its sum of squared gradients starts at `initial_accumulator_value`."""

    def _slot_start(self, weight: Variable, name: str) -> Array:
        if name == "squares":
            return np.broadcast_to(np.float32(vars(self)["initial_accumulator_value"]), weight.shape)
        return super()._slot_start(weight, name)


class Adagrad(_Summing):
    """Divides the gradient by the root of the sum of all its squares so far."""

    initial_accumulator_value: NonNegative = 0.1
    """Where that sum starts."""
    epsilon: Positive = 1e-7
    """Added under the root, to keep the divisor from 0."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["squares"]

    def _largest_gain(self) -> float:
        return 1 / math.sqrt(self.epsilon)

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        squares = slots["squares"] + g * g
        return weight - g * rate / f.sqrt(squares + self.epsilon), {"squares": squares}


class Adadelta(Optimizer):
    """Scales the gradient by the ratio of the running sizes of the steps and of the gradients."""

    rho: Fraction = 0.95
    """The share of both running mean squares that each update keeps."""
    epsilon: Positive = 1e-7
    """Added under both roots. It sets the size of the first steps."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["squares", "squared_steps"]

    def _largest_gain(self) -> float:
        return 1 / math.sqrt(self.epsilon)

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        squares = slots["squares"] * self.rho + g * g * (1 - self.rho)
        step = g / f.sqrt(squares + self.epsilon) * f.sqrt(slots["squared_steps"] + self.epsilon)
        steps = slots["squared_steps"] * self.rho + step * step * (1 - self.rho)
        return weight - step * rate, {"squares": squares, "squared_steps": steps}


class Adamax(Optimizer):
    """Adam, with a fading maximum of the gradient's size in place of the second moment."""

    beta_1: Rate = 0.9
    """The share of the gradient's running mean that each update keeps."""
    beta_2: Fraction = 0.999
    """What each update multiplies the maximum by."""
    epsilon: Positive = 1e-7
    """Added to the maximum, to keep the divisor from 0."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum", "norm"]

    def _largest_gain(self) -> float:
        return 1 / self.epsilon

    def _step_size(self, learning_rate: float, update: int) -> float:
        return learning_rate / (1 - self.beta_1**update)

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        m = slots["momentum"] + (g - slots["momentum"]) * (1 - self.beta_1)
        norm = f.maximum(slots["norm"] * self.beta_2, f.abs(g))
        return weight - m * rate / (norm + self.epsilon), {"momentum": m, "norm": norm}


class Lion(Optimizer):
    """Steps by the sign of a blend of the gradient and its momentum."""

    beta_1: _AboveZero = 0.9
    """The momentum's share in that blend."""
    beta_2: Fraction = 0.99
    """The share of the momentum that each update keeps."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum"]

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        direction, m = (slots["momentum"] * beta + g * (1 - beta) for beta in (self.beta_1, self.beta_2))
        return weight - f.sign(direction) * rate, {"momentum": m}


def _warming(update: int) -> float:
    return 1 - 0.5 * 0.96**update


@functools.cache
def _warmings(updates: int) -> float:
    return math.prod(map(_warming, range(1, updates + 1)))


class Nadam(Optimizer):
    """Adam with Nesterov's momentum, which warms up to `beta_1`."""

    beta_1: Rate = 0.9
    """The share of the gradient's running mean that each update keeps."""
    beta_2: Rate = 0.999
    """The same for the running mean of its square."""
    epsilon: Positive = 1e-7
    """Added to the root of that, to keep the divisor from 0."""
    _is_bounded = False

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum", "velocity"]

    def _product(self, updates: int) -> float:
        """Of the momenta so far. After 1,000 updates, the warm-up's factor is 1 in float64."""
        return self.beta_1**updates * _warmings(min(updates, 1000))

    def _stored_totals(self) -> Sequence[float]:
        return [self._product(self.iterations)]

    def _factors(self, update: int) -> list[float]:
        return [
            self.beta_1 * _warming(update + 1) / (1 - self._product(update + 1)),
            (1 - self.beta_1 * _warming(update)) / (1 - self._product(update)),
            1 / (1 - self.beta_2**update),
        ]

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        of_m, of_g, of_v = by_update(self, self._factors)
        m, v = nn.adam_moments(g, slots["momentum"], slots["velocity"], self.beta_1, self.beta_2)
        step = (m * of_m + g * of_g) * rate / (f.sqrt(v * of_v) + self.epsilon)
        return weight - step, {"momentum": m, "velocity": v}


class Ftrl(_Summing):
    """Follow the regularized leader. Its L1 penalty makes weights exactly 0."""

    learning_rate_power: Annotated[float, checks.number("a number of at most 0", lambda value: value <= 0)] = -0.5
    """Each value's rate follows the sum of its squared gradients to this power. 0 keeps it fixed."""
    initial_accumulator_value: NonNegative = 0.1
    """Where that sum starts."""
    l1_regularization_strength: NonNegative = 0.0
    """The L1 penalty. A value whose summed gradient stays within it is 0."""
    l2_regularization_strength: NonNegative = 0.0
    """An L2 penalty that enters the step's divisor."""
    l2_shrinkage_regularization_strength: NonNegative = 0.0
    """An L2 penalty that enters the gradient."""
    beta: NonNegative = 0.0
    """Added to the step's divisor, which damps the first steps."""
    _is_bounded = False

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["squares", "linear"]

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        squares, power, l1 = slots["squares"] + g * g, -self.learning_rate_power, self.l1_regularization_strength
        old, new = (f.sqrt(x) if power == 0.5 else f.power(x, power) for x in (slots["squares"], squares))
        shrunk = g + weight * (2 * self.l2_shrinkage_regularization_strength)
        linear = slots["linear"] + (shrunk - f.divide_no_nan(new - old, rate) * weight)
        # A warm-up may start at a rate of 0, and the sum may start at 0.
        curvature = new + self.beta + rate * (2 * self.l2_regularization_strength)
        value = f.divide_no_nan((f.clip(linear, -l1, l1) - linear) * rate, curvature)
        return f.where(rate > 0, value, weight), {"squares": squares, "linear": linear}


class ScheduleFreeAdamW(Optimizer):
    """Averages its own path in place of a decaying rate. The weights are the point at which it takes gradients."""

    learning_rate: LearningRate = CurrentRate(0.0025)
    beta_1: _AboveZero = 0.9
    """The weights lie this share of the way from the path to its average."""
    beta_2: Rate = 0.999
    """The share of the gradient's running mean square that each update keeps."""
    epsilon: Positive = 1e-8
    """Added to the root of that, to keep the divisor from 0."""
    warmup_steps: Natural = 0
    """The rate rises linearly over so many updates."""
    _is_bounded = False

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["path", "velocity"]

    def _slot_start(self, weight: Variable, name: str) -> Array:
        return weight.numpy() if name == "path" else super()._slot_start(weight, name)

    def _step_size(self, learning_rate: float, update: int) -> float:
        return learning_rate * min(update / (self.warmup_steps or 1), 1)

    def _factors(self, update: int) -> list[float]:
        return [1 / update, 1 / (1 - self.beta_2**update)]

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        share, of_v = by_update(self, self._factors)
        v = slots["velocity"] + (g * g - slots["velocity"]) * (1 - self.beta_2)
        path = slots["path"] - g * rate / (f.sqrt(v * of_v) + self.epsilon)
        mean = (weight - slots["path"] * (1 - self.beta_1)) / self.beta_1 * (1 - share) + path * share
        return path * (1 - self.beta_1) + mean * self.beta_1, {"path": path, "velocity": v}
