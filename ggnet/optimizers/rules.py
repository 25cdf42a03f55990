"""The update rules, as Keras 3 has them."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated

from ggnet.base import checks
from ggnet.base.checks import Flag, Fraction, Positive, Rate
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers.optimizer import CurrentRate, LearningRate, Optimizer, Slots


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    learning_rate: LearningRate = CurrentRate(0.01)
    momentum: Fraction = 0.0
    """The share of the last step that is added to the next."""
    nesterov: Flag = False
    """Whether to look ahead by the momentum, as Nesterov's method does."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum"] if self.momentum else []

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        step = g * rate
        if not self.momentum:
            return weight - step, {}
        velocity = slots["momentum"] * self.momentum - step
        return weight + (velocity * self.momentum - step if self.nesterov else velocity), {"momentum": velocity}


class _Adam(Optimizer):
    _: KW_ONLY
    beta_1: Rate = 0.9
    """The share of the gradient's running mean that each update keeps."""
    beta_2: Rate = 0.999
    """The same for the running mean of its square."""
    epsilon: Positive = 1e-7
    """Keeps the divisor from 0. As in Keras, it is added to the root of the uncorrected mean square."""
    amsgrad: Flag = False
    """Whether to divide by the largest mean square so far, and not by the latest."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum", "velocity", "peak_velocity"][: 2 + self.amsgrad]

    def _stored_slots(self, weight: Variable) -> Sequence[Sequence[str]]:
        return [["momentum", "velocity"], ["peak_velocity"] * self.amsgrad]

    def _largest_gain(self) -> float:
        return 1 / self.epsilon

    def _step_size(self, learning_rate: float, update: int) -> float:
        return learning_rate * math.sqrt(1 - self.beta_2**update) / (1 - self.beta_1**update)

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        m, v = slots["momentum"], slots["velocity"]
        if not self.amsgrad:
            weight, m, v = nn.adam(weight, g, m, v, rate, self.beta_1, self.beta_2, self.epsilon)
            return weight, {"momentum": m, "velocity": v}
        m, v = nn.adam_moments(g, m, v, self.beta_1, self.beta_2)
        peak = f.maximum(slots["peak_velocity"], v)
        return weight - m * rate / (f.sqrt(peak) + self.epsilon), {"momentum": m, "velocity": v, "peak_velocity": peak}


class Adam(_Adam):
    """Steps by the gradient's running mean, divided by the root of its running mean square.

    Example:
        >>> weight = gg.Variable([1.0])
        >>> gg.optimizers.Adam(0.1).apply([np.array([5.0])], [weight])
        >>> round(weight.numpy().item(), 3)
        0.9
    """

    beta_1: Rate = 0.9
    beta_2: Rate = 0.999
    epsilon: Positive = 1e-7
    amsgrad: Flag = False


class AdamW(_Adam):
    """Adam with decoupled weight decay."""

    weight_decay: Annotated[float | None, checks.non_negative] = 0.004
    beta_1: Rate = 0.9
    beta_2: Rate = 0.999
    epsilon: Positive = 1e-7
    amsgrad: Flag = False


class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square."""

    rho: Fraction = 0.9
    """The share of the running mean square that each update keeps."""
    momentum: Fraction = 0.0
    """The share of the last step that is added to the next."""
    epsilon: Positive = 1e-7
    """Added under the root, to keep the divisor from 0."""
    centered: Flag = False
    """Whether to divide by the gradient's running standard deviation instead."""

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["velocity", *["momentum"] * bool(self.momentum), *["average_gradient"] * self.centered]

    def _stored_slots(self, weight: Variable) -> Sequence[Sequence[str]]:
        return [[name] for name in self._slot_names(weight)]

    def _largest_gain(self) -> float:
        return 1 / math.sqrt(self.epsilon)

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        new = {"velocity": slots["velocity"] * self.rho + g * g * (1 - self.rho)}
        spread = new["velocity"]
        if self.centered:
            new["average_gradient"] = mean = slots["average_gradient"] * self.rho + g * (1 - self.rho)
            # Rounding can take this below zero, and the root of that would put NaN in the weights.
            spread = f.relu(spread - mean * mean)
        step = g * rate / f.sqrt(spread + self.epsilon)
        if self.momentum:
            new["momentum"] = step = slots["momentum"] * self.momentum + step
        return weight - step, new
