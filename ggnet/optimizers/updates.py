"""The graph of an update: accumulation, clipping and weight decay around an optimizer's own rule."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers.optimizer import Optimizer


class Rule(NamedTuple):
    """What a trainer and a file need to know of an optimizer's `_update`."""

    slot_names: Sequence[str]
    step_size: Callable[[float, int], float]
    largest_gain: float


def rule_of(optimizer: Optimizer) -> Rule:
    return Rule(optimizer._slot_names(), optimizer._step_size, optimizer._largest_gain())


def _decays(optimizer: Optimizer, weight: Variable) -> bool:
    state = optimizer._state
    spared = weight in state.undecayed or any(re.search(pattern, weight.name) for pattern in state.undecayed_names)
    return bool(optimizer.weight_decay) and not spared


def _clip(optimizer: Optimizer, gs: list[Tensor]) -> list[Tensor]:
    def shrink(squares: Tensor, limit: float) -> Tensor:
        return f.divide(limit, f.maximum(f.sqrt(squares), limit))

    if optimizer.clipnorm:
        return [g * shrink(nn.sum_of_squares(g), optimizer.clipnorm) for g in gs]
    if optimizer.global_clipnorm and gs:
        factor = shrink(f.sum(f.stack([nn.sum_of_squares(g) for g in gs])), optimizer.global_clipnorm)
        return [g * factor for g in gs]
    return [f.clip(g, -optimizer.clipvalue, optimizer.clipvalue) for g in gs] if optimizer.clipvalue else gs


def assignments_of(
    optimizer: Optimizer, gradients: Mapping[Variable, Tensor], rates: Tensor, applies: bool
) -> dict[Variable, Tensor]:
    """`rates` holds the learning rate and the step size. Unless it `applies`, the step only accumulates."""
    assignments: dict[Variable, Tensor] = {}
    state, gs = optimizer._state, list(gradients.values())
    if count := optimizer.gradient_accumulation_steps:
        totals = [state.slot(weight, "accumulator") for weight in gradients]
        gs = [total + g for total, g in zip(totals, gs, strict=True)]
        if not applies:
            return dict(zip(totals, gs, strict=True))
        assignments = {total: f.zeros_like(total) for total in (*totals, *state.idle_totals(gradients))}
        gs = [g / count for g in gs]

    learning_rate, step_size = f.unstack(rates)
    for weight, g in zip(gradients, _clip(optimizer, gs), strict=True):
        slots = {name: state.slot(weight, name) for name in optimizer._slot_names()}
        decayed = weight - weight * (learning_rate * optimizer.weight_decay) if _decays(optimizer, weight) else weight
        assignments[weight], new_slots = optimizer._update(decayed, g, slots, step_size)
        assignments |= {slots[name]: value for name, value in new_slots.items()}
    return assignments
