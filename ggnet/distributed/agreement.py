"""What the ranks must have in common: the same model and data, and rank 0's state."""

import dataclasses
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet.base.configurable import Configurable
from ggnet.base.tree import Slot
from ggnet.base.watching import runs_users_code
from ggnet.data.dataset import Dataset
from ggnet.distributed.group import Group
from ggnet.errors import ArgumentError, DataError
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.layers.structure import walk
from ggnet.networks import parts
from ggnet.networks.network import Network
from ggnet.networks.objective import objective_of
from ggnet.networks.runtime import RandomState, has_own_steps, is_drawn, runtime_of, wiring_of
from ggnet.optimizers import Optimizer
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.updates import slot_of, start_again

_SAMPLED_ROWS = 32
#: Machines with different instruction sets round differently when they prepare the same data.
_DATA_TOLERANCE = 1e-4


def _plain(value: Any) -> str:
    """A setting in words that are the same in every process: no addresses, and no automatic names."""
    if isinstance(value, numbers.Number | str | Slot | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_plain, value))}]"
    if isinstance(value, Mapping):
        return ", ".join(sorted(f"{key}={_plain(item)}" for key, item in value.items()))
    if isinstance(value, Configurable) and not isinstance(value, Layer):
        return _settings(value)
    return getattr(value, "__name__", type(value).__name__)


def _settings(owner: Configurable) -> str:
    """Without those that only set a starting value, which is rank 0's anyway."""
    config = {
        key: value
        for key, value in owner.get_config().items()
        if key not in ("name", "input_shape") and not key.endswith("initializer")
    }
    if isinstance(config.get("learning_rate"), float):
        del config["learning_rate"]
    return f"{type(owner).__name__}({_plain(config)})"


def description(model: Network) -> dict[str, str]:
    facts = {}
    for number, layer in enumerate(walk(model)):
        if isinstance(layer, Network):
            facts[f"the number of layers in layer {number}" if number else "the number of layers"] = str(
                len(layer.layers)
            )
        else:
            facts[f"layer {number}"] = _settings(layer)
    for number, weight in enumerate(model.weights):
        facts[f"weight {number}"] = f"a {'trainable' if weight.trainable else 'frozen'} {weight!r}"
    wirings = [
        wiring_of(layer) for layer in walk(model) if isinstance(layer, Network) and is_drawn(layer) and layer.built
    ]
    facts["the wiring"] = _plain([[step[1:3] for step in wiring.steps] for wiring in wirings])
    facts["the optimizer"] = _settings(model.optimizer)
    for path, part in parts.parts_of(model).items():
        if isinstance(part, Optimizer) and part is not model.optimizer:
            facts[f"the optimizer at {path}"] = _settings(part)
    for number, head in enumerate([] if has_own_steps(model) else objective_of(model).heads(model)):
        facts[f"the loss of output {number}"] = f"{head.weight:g} * {_plain(head.loss)}"
        facts[f"the list of metrics of output {number}"] = _plain([one[1:] for one in head.tracked])
    return facts


def require_same(group: Group, what: str, facts: Mapping[str, Any]) -> None:
    doing = f"compares its {what}"
    first = group.first(doing, facts)
    key = next((key for key in {**first, **facts} if first.get(key) != facts.get(key)), None)
    for rank, found in enumerate(group.gather(doing, key and (key, facts.get(key, "missing")))):
        if found:
            raise ArgumentError(
                f"The ranks differ in their {what}: {found[0]} is {first.get(found[0], 'missing')} on rank 0, "
                f"but {found[1]} on rank {rank}. Run the same code on every rank."
            )


def require_same_data(group: Group, data: Dataset) -> None:
    """By its shapes and a few rows. Ranks that each brought their own part would silently skip most of it."""
    shapes = [(len(data), *shape) for shape in data.layout[1]]
    rows = np.linspace(data.start, data.stop - 1, min(len(data), _SAMPLED_ROWS)).astype(int)
    with np.errstate(all="ignore"):
        sums = [[(x[row].sum(dtype=float), np.abs(x[row]).sum(dtype=float)) for row in rows] for x in data.arrays]
    everyone = group.gather("compares its data", (shapes, np.array(sums)))
    first_shapes, first = everyone[0]
    for rank, (their_shapes, theirs) in enumerate(everyone):
        if their_shapes != first_shapes:
            problem = f"has the shapes {first_shapes} on rank 0, but {their_shapes} on rank {rank}"
        else:
            with np.errstate(all="ignore"):
                if not (np.abs(theirs - first) > _DATA_TOLERANCE * first[..., 1:]).any():
                    continue
            problem = f"has other values on rank {rank} than on rank 0"
        raise DataError(
            f"{data.where}The data {problem}. Give every rank all of the data, in the same order, and seed "
            "whatever draws or shuffles it. Each rank takes its own share of each batch."
        )


def share_random_state(group: Group, model: Network) -> None:
    runtime = runtime_of(model)
    runtime.set_random(RandomState(*group.first("shares its seed", dataclasses.astuple(runtime.random))))


def share_state(group: Group, model: Network) -> None:
    """Take rank 0's weights, optimizer state and random state. Only what differs is sent and written."""
    doing, optimizer, weights = "shares its weights", model.optimizer, model.weights
    share_random_state(group, model)
    others = parts.states_of(model, without="" if runs_users_code(optimizer) else parts.MAIN_OPTIMIZER)
    parts.set_states(model, group.first(doing, others))
    rate = optimizer.__dict__["learning_rate"]
    own_slots = [sorted(optimizer_state(optimizer).slots.get(weight, {})) for weight in weights]
    optimizer_state(optimizer).steps, first_rate, slots = group.first(
        doing, (optimizer_state(optimizer).steps, rate if type(rate) is float else None, own_slots)
    )
    if first_rate is not None:
        optimizer.learning_rate = first_rate

    variables: list[Variable] = list(weights)
    for weight, names, own in zip(weights, slots, own_slots, strict=True):
        variables += [slot_of(optimizer, weight, name) for name in names]
        for name in set(own) - set(names):
            start_again(optimizer, weight, name)
    checksums = group.gather(doing, [zlib.crc32(np.ascontiguousarray(x.numpy()).data) for x in variables])
    for variable, by_rank in zip(variables, zip(*checksums, strict=True), strict=True):
        if len(set(by_rank)) > 1:
            values = np.array(variable.numpy(), np.float32, order="C")
            group.broadcast(doing, values.reshape(-1))
            if by_rank[group.rank] != by_rank[0]:
                variable.storage.write(values)
