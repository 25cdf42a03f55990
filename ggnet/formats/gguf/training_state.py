"""The part of a file that only training needs: the settings of `compile`, and the states beside the weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet.base import checks, seeds
from ggnet.base.codec import Decoder, UnknownObjectError
from ggnet.base.watching import runs_users_code
from ggnet.formats.gguf import archive, schemas
from ggnet.graph.noise import EDITION
from ggnet.layers.structure import weights_by_name
from ggnet.networks import parts
from ggnet.networks.network import Network
from ggnet.networks.objective import MissingObjective, Objective
from ggnet.networks.packing import Held
from ggnet.networks.runtime import RandomState, runtime_of
from ggnet.optimizers import Optimizer
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.updates import slot_of


def _is_among_parts(model: Network) -> bool:
    """Whether the state of `model.optimizer` is saved as that of any other optimizer is."""
    return runs_users_code(model.optimizer) or bool(runtime_of(model).objective.arguments)


def saved_parts(model: Network) -> tuple[dict[str, Any], dict[str, Held]]:
    """Their states, as plain values and as tensors."""
    keeps_main = isinstance(runtime_of(model).objective, Objective) and _is_among_parts(model)
    states = runtime_of(model).unclaimed | parts.states_of(model, without="" if keeps_main else parts.MAIN_OPTIMIZER)
    plain, tensors = {path: dict[str, Any]() for path in states}, dict[str, Held]()
    for path, state in states.items():
        for name, value in state.items():
            if isinstance(value, np.ndarray):
                tensors[f"{path}:{name}"] = value
            else:
                plain[path][name] = value
    return plain, tensors


def parts_in(file: archive.Archive) -> dict[str, Any]:
    states = schemas.checked("parts", Decoder()(file.document.get("parts", {"dict": []})), schemas.PARTS)
    for key, value in file.tensors("part").items():
        path, _, name = key.partition(":")
        states[path][name] = value
    # `gg.mix` on files leaves out the tensors, and then the rest means nothing.
    return states if "random" in file.entries("state") else {}


def counts_and_slots(model: Network) -> dict[str, dict[str, Held]]:
    optimizer, objective = model.optimizer, runtime_of(model).objective
    *counts, edition = dataclasses.astuple(runtime_of(model).random)
    state: dict[str, Held] = {"random": np.array(counts, np.int64), "noise": np.array(edition, np.int64)}
    if isinstance(objective, Objective) and _is_among_parts(model):
        return {"state": state}
    if optimizer is not None:
        steps = optimizer_state(optimizer).steps
        slots = {
            f"{name}/{kind}": slot.storage.view()
            for name, weight in weights_by_name(model).items()
            for kind, slot in optimizer_state(optimizer).slots.get(weight, {}).items()
        }
    elif isinstance(objective, MissingObjective):
        steps, slots = objective.steps, dict(objective.slots)
    else:
        return {"state": state}
    return {"state": state | {"steps": np.array(steps, np.int64)}, "optimizer": {**slots}}


def random_state_in(file: archive.Archive, state: Mapping[str, Any]) -> RandomState:
    if "random" not in state:
        return RandomState(seeds.draw())
    seed, steps, epochs, draws = map(int, state["random"])
    if not 1 <= (edition := int(state.get("noise", 1))) <= EDITION:
        raise file.reader.damaged(f"its noise is of the unknown edition {edition}")
    return RandomState(seed, steps, epochs, draws, edition)


def compile_again(model: Any, settings: Mapping[str, Any], decode: Decoder) -> None:
    """For a model with a `compile` of its own."""
    try:
        args, kwargs = decode(settings["arguments"])
    except UnknownObjectError as error:
        runtime_of(model).objective = MissingObjective(str(error), settings)
    else:
        model.compile(*args, **kwargs)


def restore_training(model: Network, file: archive.Archive, decode: Decoder, steps: int) -> None:
    settings, weights = file.document["compile"], weights_by_name(model)
    try:
        optimizer = checks.checked(
            "load_model", "optimizer", decode(settings["optimizer"]), checks.instance_of(Optimizer, "an optimizer")
        )
        if type(model.optimizer) is type(optimizer):
            # Its `__init__` has compiled it, and may hold that optimizer under another name.
            vars(model.optimizer).update(vars(optimizer))
            optimizer = model.optimizer
        optimizer_state(optimizer).steps = checks.checked("load_model", "steps", steps, checks.natural)
        spared = settings["undecayed"]
        optimizer.exclude_from_weight_decay([weights[name] for name in spared["weights"]], spared["patterns"])
        for path, entry in file.entries("optimizer").items():
            name, _, kind = path.rpartition("/")
            slot_of(optimizer, weights[name], kind).assign(file.read(entry))
        model.optimizer = optimizer
        runtime_of(model).objective = Objective(
            schemas.checked("settings", decode(settings["settings"]), schemas.SETTINGS)
        )
    except UnknownObjectError as error:
        runtime_of(model).objective = MissingObjective(
            str(error), settings, steps, {} if model.optimizer else file.tensors("optimizer")
        )
