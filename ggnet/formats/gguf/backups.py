"""All that a `fit` changes, in a file that goes back into the same model. It needs no description of that model."""

import dataclasses
from typing import Any, NamedTuple

from ggnet.backend.process import LOCK
from ggnet.base import tree
from ggnet.base.codec import Encoder
from ggnet.base.watching import Edits
from ggnet.errors import FileFormatError
from ggnet.formats.blame import making_sense_of
from ggnet.formats.gguf import archive, model_file, shelf
from ggnet.layers.structure import weights_by_name
from ggnet.networks import packing, parts
from ggnet.networks.history import History
from ggnet.networks.network import Network
from ggnet.networks.runtime import RandomState, runtime_of


class Backup(NamedTuple):
    path: str
    weights: dict[str, Any]
    states: dict[str, Any]
    optimizer: str
    random: RandomState
    history: History
    #: The arrays that callbacks keep.
    arrays: dict[str, Any]


def write(model: Network, path: str, arrays: dict[str, Any]) -> None:
    """The file also serves `load_weights`."""

    def collect() -> tuple[dict[str, Any], dict[str, Any]]:
        # A schedule has no state, and the model that takes the backup has its own.
        states = tree.transform(lambda x: None if callable(x) else x, parts.states_of(model))
        random, optimizer = dataclasses.astuple(runtime_of(model).random), type(model.optimizer).__name__
        plain, tensors = shelf.shelved({"states": states, "optimizer": optimizer, "random": random, "arrays": arrays})
        history = Encoder()(model_file._plain_history(model.history))
        document = {**model_file._common(model, {}), "history": history, "backup": plain}
        return document, {"weight": model_file._held(model), "array": tensors}

    model_file._write(path, collect)


def read(path: str) -> Backup:
    with archive.opened(path) as file:
        if "backup" not in file.document or (history := model_file._history_in(file)) is None:
            raise FileFormatError(f"{path} is not a backup that BackupAndRestore wrote.")
        held = shelf.unshelved(file.document["backup"], file.tensors("array"))
        random = RandomState(*map(int, held["random"]))
        return Backup(path, file.tensors("weight"), held["states"], held["optimizer"], random, history, held["arrays"])


def restore(model: Network, backup: Backup) -> None:
    """Nothing changes if it is the backup of another model."""
    model_file._require_same_structure(model, backup.weights, backup.path)
    if backup.optimizer != (own := type(model.optimizer).__name__):
        raise FileFormatError(f"{backup.path} has the state of {backup.optimizer!s:.100}, but the model has {own}.")
    with LOCK, making_sense_of(backup.path, "backup"):
        packing.assign(weights_by_name(model), backup.weights.values())
        parts.set_states(model, backup.states)
        runtime_of(model).set_random(backup.random)
        model.history, runtime_of(model).was_loaded = backup.history, True
        Edits.total += 1
