"""The rules that look at a weight as a whole."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag, Fraction, NonNegative, Number, OptionalPositive, Positive, Rate
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers.optimizer import Decay, Optimizer, Slots, regular_expression
from ggnet.optimizers.rates import by_update

__all__ = ["Adafactor", "Lamb", "Muon"]


def _norm(x: Tensor) -> Tensor:
    return f.sqrt(nn.sum_of_squares(x))


class Lamb(Optimizer):
    """Adam, with each weight's step scaled to that weight's norm."""

    beta_1: Rate = 0.9
    """The share of the gradient's running mean that each update keeps."""
    beta_2: Rate = 0.999
    """The same for the running mean of its square."""
    epsilon: Positive = 1e-7
    """Added to the root of that, to keep the divisor from 0."""
    _is_bounded = False

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum", "velocity"]

    def _factors(self, update: int) -> list[float]:
        return [1 / (1 - beta**update) for beta in (self.beta_1, self.beta_2)]

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        of_m, of_v = by_update(self, self._factors)
        m, v = nn.adam_moments(g, slots["momentum"], slots["velocity"], self.beta_1, self.beta_2)
        step = m * of_m / (f.sqrt(v * of_v) + self.epsilon)
        ratio = f.divide_no_nan(_norm(weight), _norm(step))
        return weight - step * (f.where(ratio > 0, ratio, 1.0) * rate), {"momentum": m, "velocity": v}


class Adafactor(Optimizer):
    """Keeps only the means of a matrix's squared gradient by row and by column, so it needs little memory."""

    beta_2_decay: Annotated[float, checks.number("a number of at most 0", lambda value: value <= 0)] = -0.8
    """The latest squares get the share `step ** beta_2_decay` in those means."""
    epsilon_1: Positive = 1e-30
    """Added to each square, to keep the divisor from 0."""
    epsilon_2: NonNegative = 1e-3
    """A step scales with the weight's root mean square, or with this if it is larger."""
    clip_threshold: Positive = 1.0
    """The largest root mean square of a step, before it is scaled."""
    relative_step: Flag = True
    """Ignored: as in Keras, the rate is always at most `1 / sqrt(step)`."""
    _is_bounded = False

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["rows", "columns"] if weight.ndim > 1 else ["velocity"]

    def _stored_slots(self, weight: Variable) -> Sequence[Sequence[str]]:
        return [["rows", "columns", "velocity"]]

    def _slot_start(self, weight: Variable, name: str) -> Array:
        if name not in ("rows", "columns"):
            return super()._slot_start(weight, name)
        shape = np.delete(weight.shape, -1 if name == "rows" else -2) if weight.ndim > 1 else ()
        return np.zeros(shape, np.float32)

    def _factors(self, update: int) -> list[float]:
        return [update**self.beta_2_decay, update**-0.5]

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        (share, limit), squares, root = by_update(self, self._factors), g * g + self.epsilon_1, math.sqrt(g.size)
        latest = {"rows": f.mean(squares, -1), "columns": f.mean(squares, -2)} if g.ndim > 1 else {"velocity": squares}
        new = {name: slots[name] * (1 - share) + value * share for name, value in latest.items()}
        if g.ndim > 1:
            # Each root by itself, since the product of two tiny means is 0 in float32.
            rows = f.sqrt(new["rows"]) / f.sqrt(f.mean(new["rows"], -1, keepdims=True))
            step = g / f.expand_dims(rows, -1) / f.expand_dims(f.sqrt(new["columns"]), -2)
        else:
            step = g / f.sqrt(new["velocity"])
        size = f.maximum(_norm(weight) / root, self.epsilon_2) * f.minimum(rate, limit)
        return weight - step * (size / f.maximum(_norm(step) / (root * self.clip_threshold), 1.0)), new


class Muon(Optimizer):
    """Steps matrices along their orthogonalized momentum, and all other weights by AdamW."""

    adam_beta_1: Rate = 0.9
    """The `beta_1` of AdamW."""
    adam_beta_2: Rate = 0.999
    """Its `beta_2`."""
    adam_weight_decay: Decay = 0.004
    """Its `weight_decay`."""
    epsilon: Positive = 1e-7
    """Its `epsilon`."""
    weight_decay: Decay = 0.004
    """The decoupled decay of the matrices that AdamW does not get."""
    _: KW_ONLY
    exclude_layers: Annotated[Any, checks.optional(checks.sequence(regular_expression))] = None
    """Regular expressions. AdamW also gets the weights whose `path` one of them finds."""
    exclude_embeddings: Flag = True
    """Whether AdamW also gets those with "embedding" in their path."""
    muon_a: Number = 3.4445
    """The linear coefficient of the Newton-Schulz polynomial that orthogonalizes."""
    muon_b: Number = -4.775
    """Its cubic coefficient."""
    muon_c: Number = 2.0315
    """Its quintic coefficient."""
    adam_lr_ratio: NonNegative = 1
    """AdamW's rate, as a multiple of `learning_rate`."""
    momentum: Fraction = 0.95
    """The share of a matrix's momentum that each update keeps."""
    ns_steps: Annotated[int, checks.integer(0, 100)] = 5
    """How often the polynomial is applied."""
    nesterov: Flag = True
    """Whether to look ahead by the momentum."""
    rms_rate: OptionalPositive = 0.2
    """A matrix's step is multiplied by this and by the root of its longer side. None does neither."""
    _is_bounded = False

    def _uses_adam(self, weight: Variable) -> bool:
        patterns = [*(self.exclude_layers or ()), *["(?i)embedding"] * self.exclude_embeddings]
        return weight.ndim != 2 or any(re.search(pattern, weight.path) for pattern in patterns)

    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ["momentum", "velocity"][: 1 + self._uses_adam(weight)]

    def _decay_of(self, weight: Variable) -> float | None:
        return self.adam_weight_decay if self._uses_adam(weight) else self.weight_decay

    def _factors(self, update: int) -> list[float]:
        return [self.adam_lr_ratio * math.sqrt(1 - self.adam_beta_2**update) / (1 - self.adam_beta_1**update)]

    def _orthogonalized(self, x: Tensor) -> Tensor:
        if x.shape[0] > x.shape[1]:
            return f.transpose(self._orthogonalized(f.transpose(x)))
        x = f.divide(x, _norm(x) + 1e-7)
        for _ in range(self.ns_steps):
            gram = x @ f.transpose(x)
            x = f.add(x * self.muon_a, (gram * self.muon_b + (gram * self.muon_c) @ gram) @ x)
        return x

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        if "velocity" in slots:
            size, betas = rate * by_update(self, self._factors)[0], (self.adam_beta_1, self.adam_beta_2)
            weight, m, v = nn.adam(weight, g, slots["momentum"], slots["velocity"], size, *betas, self.epsilon)
            return weight, {"momentum": m, "velocity": v}
        m = slots["momentum"] * self.momentum + g
        gain = math.sqrt(max(g.shape)) * self.rms_rate if self.rms_rate else 1.0
        step = self._orthogonalized(g + m * self.momentum if self.nesterov else m)
        return weight - step * (rate * gain), {"momentum": m}
