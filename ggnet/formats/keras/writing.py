"""Writing a model as a `.keras` file, for Keras 3 to open."""

import datetime
import io
import json
import zipfile
from typing import Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import files, seeds, tree
from ggnet.base.machine import require_memory
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, MissingExtraError
from ggnet.formats.keras import differences
from ggnet.formats.keras.describing import Describer
from ggnet.formats.keras.entries import Entries
from ggnet.formats.keras.stand_ins import Originals
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.layers.recurrent import RNN, Looping
from ggnet.layers.structure import own_weights, title_of, walk
from ggnet.layers.vocabularies import WithVocabulary
from ggnet.networks.network import Network
from ggnet.networks.objective import Objective
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.networks.runtime import has_own_steps, runtime_of, signature_of
from ggnet.optimizers import listing
from ggnet.optimizers.optimizer import optimizer_state

#: The version whose format this is.
_KERAS_VERSION = "3.15.1"


def _compile_config(model: Network, warnings: list[str]) -> dict[str, Any] | None:
    if (objective := runtime_of(model).objective) is None:
        return None
    if not isinstance(objective, Objective) or has_own_steps(model) or objective.arguments:
        warnings.append("It is written without `compile`, since its training needs code that the file cannot hold.")
        return None
    encode, settings = Entries(), objective.settings
    with encode.reporting("It is written without `compile`"):
        return {
            "optimizer": encode(model.optimizer),
            "loss": tree.transform(encode.loss, settings["loss"]),
            "loss_weights": tree.transform(lambda x: x if x is None else float(x), settings["loss_weights"]),
            **{key: tree.transform(encode.metric, settings[key]) for key in ("metrics", "weighted_metrics")},
        }
    warnings += encode.problems
    return None


def _trained(model: Network, describer: Describer, warnings: list[str]) -> list[Variable]:
    """What Keras will train. Its files mark only whole layers."""
    marks = {x: layer.trainable and x.learned for layer in walk(model) for x in own_weights(layer)}
    if frozen := [x.path for x, mark in marks.items() if mark != x.trainable]:
        warnings.append(f"The weights {frozen[:5]} take their layers' `trainable` marks.")
    in_order = (describer.originals.get(x, x) for x in describer.layout.weights(model))
    return [x for x in in_order if marks[x]]


def _stored(layer: Layer, originals: Originals) -> dict[str, Array]:
    """By their paths in the layer's group. A vocabulary itself is in the config."""
    if isinstance(layer, WithVocabulary) and layer.idf_weights is not None:
        idf = np.zeros((layer.pad_to_max_tokens and layer.max_tokens) or len(layer.idf_weights), np.float32)
        idf[: len(layer.idf_weights)] = layer.idf_weights
        return dict.fromkeys(("vars/idf_weights", "_lookup_layer/vars/idf_weights"), idf)
    cell = "cell/" * (isinstance(layer, Looping) and not isinstance(layer, RNN))
    return {f"{cell}vars/{index}": originals.get(x, x).numpy() for index, x in enumerate(own_weights(layer))}


def _hdf5(model: Network, describer: Describer, state: list[Array]) -> memoryview:
    try:
        import h5py
    except ImportError as error:
        raise MissingExtraError("Writing Keras's files needs h5py: pip install h5py") from error
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for layer, path in describer.layout.groups(model).items():
            file.create_group(f"{path}vars").attrs["name"] = layer.name
            for place, value in _stored(layer, describer.originals).items():
                file[path + place] = value
        for index, array in enumerate(state):
            file[f"optimizer/vars/{index}"] = array
    return buffer.getbuffer()


def _members(model: Network, warnings: list[str]) -> dict[str, Any]:
    if any(weight.adapter for weight in model.weights):
        raise ArgumentError(
            f"{title_of(model)} has LoRA adapters, which Keras's files do not hold. Call gg.merge_lora."
        )
    describer = Describer()
    with seeds.restoring(rehearsal=True):
        config = describer(model)
    if (preprocessor := preprocessor_of(model)) and (preprocessor.changes_values or preprocessor.response_scaling):
        describer.problems["Keras's files cannot hold the encoding that it has learnt for a data frame."] = None
    if describer.problems:
        raise ArgumentError("\n- ".join([f"{title_of(model)} cannot be written for Keras:", *describer.problems]))
    require_memory(3 * sum(x.nbytes for x in [*model.weights, *getattr(model.optimizer, "variables", ())]), "The file")
    warnings += differences.found_in(model, is_keras_2=False)
    trained, state = _trained(model, describer, warnings), []
    if settings := _compile_config(model, warnings):
        config["compile_config"], state = settings, listing.listed(model.optimizer, trained)
        state[0] = np.minimum(state[0], 2**31 - 1).astype(np.int32)
        if (own := optimizer_state(model.optimizer)).undecayed or own.undecayed_names:
            warnings.append("Keras's files do not hold `exclude_from_weight_decay`. Call it again there.")
    now = datetime.datetime.now().strftime("%Y-%m-%d@%H:%M:%S")
    return {
        "metadata.json": json.dumps({"keras_version": _KERAS_VERSION, "date_saved": now}),
        "config.json": json.dumps(config, default=lambda listed: listed.whole()),
        "model.weights.h5": _hdf5(model, describer, state),
    }


def export(model: Network, path: str, kind: Any) -> None:
    if kind != "keras" and not (kind is None and path.endswith(".keras")):
        raise ArgumentError(
            f'export: `format` must be "keras" or "onnx", got {kind!r:.100}. For C source, use gg.export_c. Keras '
            "can export the .keras file to SavedModel and its other formats."
        )
    if not path.endswith(".keras"):
        raise ArgumentError(f"export: Keras opens only a `filepath` that ends in .keras, got {path!r:.200}.")
    signature_of(model)
    warnings: list[str] = []
    with LOCK:
        members = _members(model, warnings)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    files.write({path: [buffer.getbuffer()]})
    if warnings:
        warn("\n- ".join([f"{path} is written, and Keras will differ from ggnet:", *warnings]))
