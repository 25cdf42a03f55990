"""Saving and loading models and weights. docs/files.md describes the format."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from ggnet import optimizers
from ggnet.backend import devices
from ggnet.backend.process import LOCK
from ggnet.base import checks, files, machine, names, seeds, tree
from ggnet.base.codec import Decoder, Encoder
from ggnet.base.warning import warn
from ggnet.base.watching import Edits, Watched, attributes_of, edits_of, runs_users_code
from ggnet.errors import FileAccessError, FileFormatError, ShapeError
from ggnet.formats.gguf import archive, container, rehearsal, schemas, shelf
from ggnet.formats.gguf.training_state import (
    compile_again,
    counts_and_slots,
    parts_in,
    random_state_in,
    restore_training,
    saved_parts,
)
from ggnet.graph.variable import set_trainable
from ggnet.layers.adapters import adapters_of, require_same_scales, set_adapters
from ggnet.layers.structure import quantizable, walk, weights_by_name
from ggnet.networks import packing, parts
from ggnet.networks.history import History
from ggnet.networks.network import Network, a_model
from ggnet.networks.objective import MissingObjective, Objective
from ggnet.networks.packing import Held
from ggnet.networks.prediction import build_for, undoing_build
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import is_drawn, require_ready, runtime_of, signature_of
from ggnet.networks.topology import require_distinct_names
from ggnet.optimizers.optimizer import optimizer_state


def _refuse_keras_file(path: str) -> None:
    if container.is_keras_file(path):
        raise FileAccessError(
            f"{path} is a Keras file or another archive, and saving would replace it with GGUF. "
            "Choose another name, ending in .gguf."
        )


def checked_target(filepath: Any, overwrite: bool) -> str:
    path: str = checks.checked("save", "filepath", filepath, checks.file_path)
    _refuse_keras_file(path)
    if path.endswith((".keras", ".h5")):
        warn(f"{path} will be a GGUF file, which Keras cannot open. Name it .gguf, or use model.export for Keras.")
    if not overwrite and os.path.exists(path):
        raise FileAccessError(f"{path} exists, and `overwrite` is False.")
    return path


def _common(model: Network, scores: Mapping[str, float]) -> dict[str, Any]:
    """What both kinds of file hold. Weights mean nothing without the encoding that they were trained under."""
    encode = Encoder()
    return {
        "scores": encode(dict(scores)),
        "encoding": preprocessor_of(model) and encode(preprocessor_of(model).to_plain()),
    } | ({"adapters": adapters} if (adapters := adapters_of(model)) else {})


def _history_in(file: archive.Archive) -> History | None:
    if file.document.get("history") is None:
        return None
    fields = schemas.checked("history", Decoder()(file.document["history"]), schemas.HISTORY)
    lengths = [
        {name: len(values) for name, values in part.items()} for part in (fields["history"], fields["_logged_at"])
    ]
    if lengths[0] != lengths[1] or 0 in lengths[0].values():
        raise file.reader.damaged("the logs of its history do not fit their epochs")
    return History(**fields)


def _encoding_in(file: archive.Archive) -> Any:
    if file.document["encoding"] is None:
        return None
    if hasattr(plain := Decoder()(file.document["encoding"]), "claim"):
        return plain
    from ggnet.tabular.design import Design
    from ggnet.tabular.encoding import Encoding

    if "outcome" in plain:
        return Design.from_plain(schemas.checked("encoding", plain, schemas.DESIGN))
    return Encoding.from_plain(schemas.checked("encoding", plain, schemas.ENCODING))


_Tensors = dict[str, dict[str, Held]]


def _held(model: Network) -> dict[str, Held]:
    return {name: weight.packed or weight.storage.view() for name, weight in weights_by_name(model).items()}


def _write(path: str, collect: Callable[[], tuple[dict[str, Any], _Tensors]]) -> None:
    """Other threads wait while the values are copied or, if there is no room for a copy, while they are written."""
    with LOCK:
        document, tensors = collect()
        views = [x for x in tree.leaves(tensors) if isinstance(x, np.ndarray) and x.base is not None]
        if not machine.has_room_for(2 * sum(x.nbytes for x in views)):
            return archive.write(path, document, tensors)
        copies = {id(x): x.copy() for x in views}
    archive.write(path, document, tree.transform(lambda x: copies.get(id(x), x), tensors))


def save_weights(model: Network, filepath: Any, overwrite: bool = True, scores: Mapping[str, float] = {}) -> None:
    path = checked_target(filepath, overwrite)
    require_ready(model)
    _write(path, lambda: (_common(model, scores), {"weight": _held(model)}))


def _description(model: Network) -> dict[str, Any]:
    """The model and its compile settings. Raises if they would not load."""
    encode, weights, runtime = Encoder(), weights_by_name(model), runtime_of(model)
    document = {
        "model": encode(model),
        # Layers that other layers make are in no config, so their names and marks go here.
        "layers": [{"name": layer.name, "trainable": layer.trainable} for layer in walk(model)],
        "frozen": [name for name, weight in weights.items() if weight.learned and not weight.trainable],
    }
    optimizer, objective = model.optimizer, runtime_of(model).objective
    if isinstance(objective, Objective) and objective.arguments:
        document["compile"] = {"arguments": encode(objective.arguments)}
    elif isinstance(objective, Objective):
        spared = {
            "weights": [name for name, weight in weights.items() if weight in optimizer_state(optimizer).undecayed],
            "patterns": optimizer_state(optimizer).undecayed_names,
        }
        document["compile"] = {
            "optimizer": encode(optimizer),
            "undecayed": spared,
            "settings": encode(objective.settings),
        }
    if isinstance(objective, Objective) and (inner := parts.inner_optimizers(model)):
        document["compile"]["inner_optimizers"] = encode(inner)
    edits = [(part, edits_of(part)) for part in parts.parts_of(model).values() if isinstance(part, Watched)]
    key = runtime.variant(model), objective, edits, runs_users_code(model) and repr(attributes_of(model))
    if runtime.rehearsed[0] != key:
        runtime.rehearsed = key, rehearsal.changes_in(model, document, encode)
    layers, others = runtime.rehearsed[1]
    entries = [*document["layers"], *(encode.entries[number] for number in others)]
    for entry, changed in zip(entries, [*layers, *others.values()], strict=True):
        entry |= {"attributes": changed} if changed else {}
    return document | ({"compile": objective.encoded} if isinstance(objective, MissingObjective) else {})


def save_model(
    model: Network,
    filepath: Any,
    overwrite: bool = True,
    include_optimizer: bool = True,
    scores: Mapping[str, float] = {},
    around: Mapping[str, Any] = {},
) -> None:
    """`around` has the state of what holds the model, by its kind."""

    def collect() -> tuple[dict[str, Any], _Tensors]:
        history = None if model.history is None else Encoder()(_plain_history(model.history))
        tensors = {"weight": _held(model), **(counts_and_slots(model) if include_optimizer else {})}
        plain, tensors["part"] = saved_parts(model) if include_optimizer else ({}, {})
        document = {**_description(model), "history": history, **_common(model, scores)}
        if around:
            document["around"], tensors["array"] = shelf.shelved(dict(around))
        return document | ({"parts": Encoder()(plain)} if plain else {}), tensors

    path = checked_target(filepath, overwrite)
    require_ready(model)
    _write(path, collect)


def require_saveable(model: Network, path: str, weights_only: bool) -> None:
    """Raise now what a save would raise later, short of a full disk."""
    _refuse_keras_file(path)
    files.require_writable(path)
    if not weights_only:
        with LOCK:
            archive.sealed(_description(model), path)


def _plain_history(history: History) -> dict[str, Any] | None:
    """Callbacks may log anything, and users edit histories. Neither may stop a save, or the load after it."""

    def plain(value: Any) -> Any:
        is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        return value if is_numeric or isinstance(value, int | float | str | None) else repr(value)

    try:
        state = history.__getstate__()
        fields = {field.name: state[field.name] for field in dataclasses.fields(History)}
        logs = {str(name): list(map(plain, values)) for name, values in history.history.items() if len(values)}
        epochs = {
            name: known if len(known := state["_logged_at"].get(name, [])) == len(values) else list(range(len(values)))
            for name, values in logs.items()
        }
        fields |= {"history": logs, "_logged_at": epochs, "params": {k: plain(x) for k, x in history.params.items()}}
        return dict(schemas.checked("history", fields, schemas.HISTORY))
    except (AttributeError, TypeError, ValueError):
        warn("`model.history` is no longer what `fit` made, and is left out of the file.")
        return None


def scores_in(filepath: Any, model: Network) -> dict[str, Any]:
    """The logs of the moment at which a file was saved; none if it holds a model of another structure."""
    with archive.opened(filepath) as file:
        shapes = [tuple(entry["shape"]) for entry in file.entries("weight").values()]
        if shapes != [weight.shape for weight in model.weights]:
            return {}
        scores = schemas.checked("scores", Decoder()(file.document["scores"]), schemas.SCORES)
        return scores or {name: values[-1] for name, values in (_history_in(file) or History()).history.items()}


def _require_same_structure(model: Network, stored: Mapping[str, Held], path: str) -> None:
    own = weights_by_name(model)
    for (name, weight), (theirs, array) in zip(own.items(), stored.items(), strict=False):
        if weight.shape != array.shape or name.rpartition("/")[2] != theirs.rpartition("/")[2]:
            raise ShapeError(
                f"The model's {name!r} has the shape {weight.shape}, "
                f"but in its place {path} has {theirs!r} of shape {array.shape}."
            )
    if len(own) != len(stored):
        extra = [*own][len(stored) :] or [*stored][len(own) :]
        raise ShapeError(
            f"The model has {len(own)} weights and {path} has {len(stored)}: {extra[0]!r} has no counterpart."
        )


def load_weights(model: Network, filepath: Any) -> None:
    with archive.opened(filepath) as file:
        stored, encoding = file.tensors("weight"), _encoding_in(file)
        scales = {name: [rank, float(alpha)] for name, (rank, alpha, _) in file.document.get("adapters", {}).items()}
    with undoing_build(model):
        if encoding and not model.built:
            build_for(model, (None, encoding.width))
        require_ready(model)
        if not model.built and len(model.weights) < len(stored):
            signature_of(model)  # which says that some layers are not built
        _require_same_structure(model, stored, file.path)
        require_same_scales(model, scales, file.path)
        packing.assign(weights_by_name(model), stored.values())
    set_preprocessor(model, encoding)
    Edits.total += 1
    runtime_of(model).was_loaded = True


def load_model(filepath: Any, custom_objects: Any, compile: bool, backend: str, around: Mapping[str, Any]) -> Any:
    """`around` has a function of the model and a state, for each kind of holder that is wanted instead of the model."""
    devices.check_name(backend)
    decode = Decoder(custom_objects)
    with archive.opened(filepath) as file:
        document = file.document
        if "model" not in document:
            raise FileFormatError(f"{file.path} holds only weights. Build the model, then use model.load_weights.")
        stored, state = file.tensors("weight"), file.tensors("state")
        with seeds.restoring():
            model: Network = decode(document["model"])
        settings = document.get("compile") if compile else None
        checks.checked("load_model", "model", model, a_model)
        if settings and "arguments" in settings:
            # First, because it may set attributes that were changed later.
            compile_again(model, settings, decode)
        layers = walk(model)
        for layer, saved in zip(layers, document["layers"], strict=True):
            layer.name = saved["name"]
            layer.__dict__["trainable"] = bool(saved["trainable"])
            names.reserve(layer.name)
            decode.restore_attributes(layer, saved)
        for inner in layers:
            require_distinct_names(inner.layers if isinstance(inner, Network) and is_drawn(inner) else [])
        with seeds.restoring():
            set_adapters(model, document.get("adapters", {}))
        _require_same_structure(model, stored, file.path)
        frozen, matrices = set(document["frozen"]), quantizable(model)
        for weight, (name, held) in zip(model.weights, stored.items(), strict=True):
            packing.hold(weight, held)
            if weight.packed and weight.packed.matrix != matrices.get(weight):
                raise file.reader.damaged(f"{name!r} is quantized in a layout that its layer does not have")
            set_trainable(weight, name not in frozen)
        packing.freeze_quantized(model)
        runtime_of(model).set_random(random_state_in(file, state))
        model.history = _history_in(file)
        runtime_of(model).was_loaded = True
        set_preprocessor(model, _encoding_in(file))
        if preprocessor_of(model):
            preprocessor_of(model).require_fit(signature_of(model).output_specs[0].shape[1:])
        if settings and "arguments" not in settings:
            restore_training(model, file, decode, int(state.get("steps", 0)))
        if settings and isinstance(runtime_of(model).objective, Objective):
            for number, optimizer in decode(settings.get("inner_optimizers", {"dict": []})).items():
                cast(Network, [*layers][number]).optimizer = optimizers.get(optimizer)
        unclaimed = parts.set_states(model, parts_in(file))
        runtime_of(model).unclaimed = unclaimed if compile else {}
        if around and "around" in document:
            ((kind, held),) = shelf.unshelved(document["around"], file.tensors("array")).items()
            return around[kind](model.to(backend), schemas.checked(kind, held, schemas.AROUND[kind]))
    return model.to(backend)
