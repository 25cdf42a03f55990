"""The optimizers, metrics, seed generators and stateful layers of a model: all its state beside the weights."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ggnet.base import tree
from ggnet.base.watching import BOOKKEEPING, runs_users_code
from ggnet.graph.state import State, Stateful, get_state, set_state
from ggnet.layers.layer import Layer
from ggnet.layers.structure import walk
from ggnet.metrics.metric import Metric, has_own_state
from ggnet.networks.runtime import has_own_steps

if TYPE_CHECKING:
    from ggnet.networks.network import Network

#: The path of `model.optimizer`.
MAIN_OPTIMIZER = "optimizer.0"


def _attributes(owner: object) -> list[tuple[str, Any]]:
    return sorted((name, x) for name, x in vars(owner).items() if name not in BOOKKEEPING and name != "optimizer")


def inner_optimizers(model: "Network") -> dict[int, Any]:
    """Those of the compiled models inside it, which its own step may use, by their place in a walk."""
    layers = enumerate(walk(model)) if has_own_steps(model) else ()
    return {n: x.optimizer for n, x in layers if n and hasattr(x, "_runtime") and x.optimizer}  # type: ignore[attr-defined]


def attribute_metrics(model: "Network") -> list[Metric]:
    """Those that users' layers hold."""
    values = [list(vars(layer).values()) for layer in walk(model) if runs_users_code(layer)]
    return list(dict.fromkeys(x for x in tree.leaves(values) if isinstance(x, Metric)))


def own_metrics(model: "Network") -> list[Metric]:
    """Those whose state is in themselves, which each epoch and each evaluation start by resetting."""
    if has_own_steps(model):
        return [x for x in model.metrics if isinstance(x, Metric)]  # type: ignore[attr-defined]
    compiled = tree.leaves(getattr(model._runtime.objective, "settings", ()))
    return [*filter(has_own_state, compiled), *attribute_metrics(model)]


def _visit(paths: dict[Stateful, str], path: str, value: Any) -> None:
    for number, leaf in enumerate(tree.leaves(value)):
        if isinstance(leaf, Stateful) and not isinstance(leaf, Layer) and leaf not in paths:
            paths[leaf] = f"{path}.{number}"
            for name, inner in sorted(vars(leaf).items()):
                _visit(paths, f"{paths[leaf]}.{name}", inner)


def parts_of(model: "Network") -> dict[str, Stateful]:
    """By paths that are the same in a copy, and in a model that is loaded."""
    paths: dict[Stateful, str] = {}

    visit = functools.partial(_visit, paths)
    visit("optimizer", model.optimizer)
    for number, layer in enumerate(walk(model)):
        if isinstance(layer, Stateful):
            paths[layer] = f"layer.{number}"
        for name, value in _attributes(layer) if runs_users_code(layer) else ():
            visit(f"layer.{number}.{name}", value)
    for number, optimizer in inner_optimizers(model).items():
        visit(f"layer.{number}.optimizer", optimizer)
    if hasattr(model._runtime.objective, "settings"):
        visit("metrics", own_metrics(model))
    return {path: part for part, path in paths.items()}


def states_of(model: "Network", kind: Any = Stateful, without: str = "") -> dict[str, State]:
    """Copies."""
    weights, parts = model.weights, parts_of(model).items()
    states = {path: get_state(part, weights) for path, part in parts if isinstance(part, kind) and path != without}
    return {path: state for path, state in states.items() if state}


def set_states(model: "Network", states: Mapping[str, State]) -> dict[str, State]:
    """Returns those that it has no part for."""
    remaining, weights = dict(states), model.weights
    # A part may make others as it takes its state.
    while found := {path: part for path, part in parts_of(model).items() if path in remaining} if remaining else {}:
        for path, part in found.items():
            set_state(part, remaining.pop(path), weights)
    return remaining


@contextmanager
def keeping(model: "Network", kind: Any = Stateful, always: bool = True) -> Iterator[None]:
    """Afterwards, or else only after an error, its parts of this kind are as they were."""
    states, is_done = states_of(model, kind), False
    try:
        yield
        is_done = True
    finally:
        if always or not is_done:
            set_states(model, states)
