"""Objects with a state that is no weight: optimizers, metrics, seed generators and stateful layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.base import tree
from ggnet.base.warning import warn
from ggnet.base.watching import BOOKKEEPING
from ggnet.errors import ShapeError
from ggnet.graph.variable import Variable

#: Float32 arrays and plain values, by name.
State = Mapping[str, Any]


def _leaves_in(owner: object) -> dict[str, Any]:
    """Of its attributes, and of their lists and dicts."""
    # From a copy, since a trace in another thread may add one.
    attributes = ((name, value) for name, value in vars(owner).copy().items() if name not in BOOKKEEPING)
    return {f"{name}.{number}": leaf for name, value in attributes for number, leaf in enumerate(tree.leaves(value))}


def variables_in(owner: object) -> dict[str, Variable]:
    return {path: leaf for path, leaf in _leaves_in(owner).items() if isinstance(leaf, Variable)}


class Stateful:
    """Files, snapshots and MPI carry its state. `weights` are those of the model that it is a part of."""

    def _own_variables(self, weights: Sequence[Variable]) -> dict[str, Variable]:
        """With the weights of any network that it holds."""
        found, others = variables_in(self), set(weights)
        for path, leaf in _leaves_in(self).items():
            if hasattr(leaf, "named_weights"):
                found |= {f"{path}.{number}": x for number, x in enumerate(leaf.weights)}
        return {name: x for name, x in found.items() if not (x in others or x.packed)}

    def _get_state(self, weights: Sequence[Variable]) -> State:
        return {name: x.storage.read() for name, x in self._own_variables(weights).items()}

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        own = self._own_variables(weights)
        for name, value in state.items():
            if name in own:
                restore(own[name], value)
            elif isinstance(value, np.ndarray) and "/" not in name:
                warn(f"{type(self).__name__} has not made its variable `{name}` yet, so that loses its saved value.")


def restore(variable: Variable, value: Any) -> None:
    if value.shape != variable.shape:
        raise ShapeError(f"The state {variable.name!r} has the shape {variable.shape}, got {value.shape}.")
    variable.write(value)


def get_state(part: Stateful, weights: Sequence[Variable]) -> State:
    return part._get_state(weights)


def set_state(part: Stateful, state: State, weights: Sequence[Variable]) -> None:
    part._set_state(state, weights)
