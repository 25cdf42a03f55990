"""An optimizer's state as a list of arrays, in the order of Keras's `optimizer.variables` and of its files."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ggnet.base import checks
from ggnet.base.configurable import overridden
from ggnet.errors import ShapeError
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.optimizers import updates

if TYPE_CHECKING:
    from ggnet.optimizers.optimizer import Optimizer


class _Entry(NamedTuple):
    value: Array
    #: A slot, by its weight and name; a variable of a user's class; or None for what follows from the others.
    place: tuple[Variable, str] | Variable | None = None


def _entries(optimizer: "Optimizer", weights: Sequence[Variable]) -> list[_Entry]:
    state, is_own = optimizer._state, overridden(type(optimizer), "update_step")

    def entry(weight: Variable, name: str) -> _Entry:
        slot = state.slots.get(weight, {}).get(name)
        value = optimizer._slot_start(weight, name) if slot is None else slot.numpy()
        return _Entry(value, (weight, name) if name in [*common, *optimizer._slot_names(weight)] else None)

    common = updates.common_slots(optimizer)
    runs = [[*([name] for name in common), *optimizer._stored_slots(weight)] for weight in weights]
    entries = [
        entry(weight, name)
        for run in itertools.zip_longest(*runs, fillvalue=())
        for weight, names in zip(weights, run, strict=True)
        for name in names
    ]
    entries += [_Entry(np.array(total, np.float32)) for total in optimizer._stored_totals() if weights]
    if is_own and weights:
        updates.require_built(optimizer, weights)
    return entries + [_Entry(x.numpy(), x) for x in state.made]


def listed(optimizer: "Optimizer", weights: Sequence[Variable]) -> list[Array]:
    """The count of steps, the rate unless a schedule gives it, and the state of `weights`."""
    rate = vars(optimizer)["learning_rate"]
    head = [np.array(optimizer._state.steps), *[np.array(rate, np.float32) for _ in range(type(rate) is float)]]
    return head + [np.array(entry.value) for entry in _entries(optimizer, weights)]


def _require_shapes(owner: str, expected: Sequence[Any], arrays: Sequence[Any]) -> None:
    if len(expected) != len(arrays):
        raise ShapeError(f"The state of {owner} has {len(expected)} arrays, got {len(arrays)}. Is it built?")
    for number, (wanted, got) in enumerate(zip(map(np.shape, expected), map(np.shape, arrays), strict=True)):
        if wanted != got:
            raise ShapeError(f"Array {number} of the state of {owner} has the shape {wanted}, got {got}.")


def take(optimizer: "Optimizer", weights: Sequence[Variable], arrays: Sequence[Any], has_rate: bool) -> None:
    """The inverse of `listed`, but the rate stays as it is. On an error, nothing is changed."""
    owner, entries, start = type(optimizer).__name__, _entries(optimizer, weights), 1 + has_rate
    _require_shapes(owner, [*[0] * start, *(entry.value for entry in entries)], arrays)
    steps = checks.checked(owner, "iterations", np.asarray(arrays[0]).item(), checks.integer(0, 1 << 62))
    values = [
        (place, (place if isinstance(place, Variable) else Variable.of(start_value, place[1])).convert(array))
        for (start_value, place), array in zip(entries, arrays[start:], strict=True)
        if place is not None
    ]
    for place, value in values:
        (place if isinstance(place, Variable) else updates.slot_of(optimizer, *place)).write(value)
    optimizer._state.steps = steps


def trained_by(optimizer: "Optimizer") -> list[Variable]:
    state = optimizer._state
    return [x for x in {**state.known, **state.slots} if x.trainable or state.slots.get(x)]


def set_weights(optimizer: "Optimizer", arrays: Sequence[Any]) -> None:
    owner, own = type(optimizer).__name__, optimizer.variables
    # Keras's list starts with a count, and `variables` with floats.
    if not (len(arrays) and np.ndim(arrays[0]) == 0 and np.asarray(arrays[0]).dtype.kind in "iu"):
        _require_shapes(owner, own, arrays)
        for variable, value in [(x, x.convert(array)) for x, array in zip(own, arrays, strict=True)]:
            variable.write(value)
        return
    has_rate = type(vars(optimizer)["learning_rate"]) is float
    rates = [
        checks.checked(owner, "learning_rate", np.asarray(x), checks.non_negative) for x in arrays[1 : 1 + has_rate]
    ]
    take(optimizer, trained_by(optimizer), arrays, has_rate)
    for rate in rates:
        if np.float32(rate) != np.float32(optimizer.learning_rate):
            optimizer.learning_rate = rate
