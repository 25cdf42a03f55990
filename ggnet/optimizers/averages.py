"""The moving average of the weights, for `use_ema`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ggnet.backend.process import LOCK
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.variable import Variable
from ggnet.optimizers import rates

if TYPE_CHECKING:
    from ggnet.optimizers.optimizer import Optimizer

AVERAGE = "moving_average"


def follow(optimizer: "Optimizer", pairs: Sequence[tuple[Variable, Variable]]) -> None:
    """In a trace, after an update of these weights, each with its average."""
    momentum, every = optimizer.ema_momentum, optimizer.ema_overwrite_frequency

    def averaging(update: int) -> list[float]:
        return [momentum * (update > 1), 1 - momentum * (update > 1), bool(every and update % every == 0)]

    old, new, overwrites = rates.by_update(optimizer, averaging)
    for weight, average in pairs:
        average.assign(average * old + weight * new)
        if every:
            weight.assign(p.select(overwrites, average.value, weight.value))


def _pairs(optimizer: "Optimizer", weights: Iterable[Variable]) -> list[tuple[Variable, Variable]]:
    slots = optimizer._state.slots
    return [(x, slots[x][AVERAGE]) for x in weights if optimizer.use_ema and AVERAGE in slots.get(x, ())]


def finalize(optimizer: "Optimizer", weights: Iterable[Variable]) -> None:
    """Afterwards the weights and their averages both hold the averages."""
    with LOCK:
        if not trace.is_active():
            show(optimizer, False)
        for weight, average in _pairs(optimizer, weights):
            weight.assign(average.value)


def show(optimizer: "Optimizer", averaged: bool) -> None:
    """Let the weights that train trade places with their averages, or trade back."""
    state = optimizer._state
    with LOCK:
        if averaged == bool(state.swapped):
            return
        weights = [x for x in state.slots if x.trainable] if averaged else state.swapped
        for weight, average in _pairs(optimizer, weights):
            own, other = weight.numpy(), average.numpy()
            weight.write(other)
            average.write(own)
        state.swapped = weights if averaged else []
