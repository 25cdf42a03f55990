"""Objects with a state that is no weight: optimizers, metrics, seed generators and stateful layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggnet.base import tree
from ggnet.errors import ShapeError
from ggnet.graph.variable import Variable

#: Float32 arrays and plain values, by name.
State = Mapping[str, Any]


def variables_in(owner: object) -> dict[str, Variable]:
    """Those in its attributes, and in their lists and dicts."""
    return {
        f"{name}.{number}": leaf
        for name, value in vars(owner).items()
        if name != "_own_arguments"
        for number, leaf in enumerate(tree.leaves(value))
        if isinstance(leaf, Variable)
    }


class Stateful:
    """Files, snapshots and MPI carry its state. `weights` are those of the model that it is a part of."""

    def _own_variables(self, weights: Sequence[Variable]) -> dict[str, Variable]:
        others = set(weights)
        return {name: x for name, x in variables_in(self).items() if x not in others}

    def _get_state(self, weights: Sequence[Variable]) -> State:
        return {name: x.storage.read() for name, x in self._own_variables(weights).items()}

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        for name, variable in self._own_variables(weights).items():
            if name in state:
                restore(variable, state[name])


def restore(variable: Variable, value: Any) -> None:
    if value.shape != variable.shape:
        raise ShapeError(f"The state {variable.name!r} has the shape {variable.shape}, got {value.shape}.")
    variable.write(value)


def get_state(part: Stateful, weights: Sequence[Variable]) -> State:
    return part._get_state(weights)


def set_state(part: Stateful, state: State, weights: Sequence[Variable]) -> None:
    part._set_state(state, weights)
