"""Opens a file with the reader for its kind, which its first bytes tell."""

from collections.abc import Mapping
from typing import Any

from ggnet.base import checks
from ggnet.formats.gguf import archive, model_file
from ggnet.formats.gguf.container import is_keras_file
from ggnet.formats.keras import reading, zipped
from ggnet.layers.structure import weights_by_name
from ggnet.networks import packing
from ggnet.networks.network import Network


def _is_from_keras(path: str) -> bool:
    return is_keras_file(path) or zipped.is_in_pieces(path)


def load_model(filepath: Any, custom_objects: Any, compile: bool, backend: str, around: Mapping[str, Any]) -> Any:
    """`around` is as for `model_file.load_model`."""
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    if _is_from_keras(path):
        return reading.load_model(path, custom_objects, compile, backend)
    return model_file.load_model(path, custom_objects, compile, backend, around)


def _by_layer(weights: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    layers: dict[str, dict[str, Any]] = {}
    for name, weight in weights.items():
        layer, _, own_name = name.rpartition("/")
        layers.setdefault(layer, {})[own_name] = weight
    return layers


def _load_some(model: Network, path: str, skip_mismatch: bool, by_name: bool) -> None:
    """From a GGUF file, whose layers are paired with the model's by name or by order."""
    with archive.opened(path) as file:
        stored = _by_layer(file.tensors("weight"))
    with reading.taking_weights(model, path, skip_mismatch) as matches:
        own = _by_layer(weights_by_name(model))
        pairs = [(name, name) for name in own if name in stored] if by_name else zip(own, stored, strict=False)
        if not by_name and len(own) != len(stored):
            matches.misfit(f"{path} has {len(stored)} layers with weights, and the model has {len(own)}.")
        for ours, theirs in pairs:
            if own[ours].keys() != stored[theirs].keys():
                matches.misfit(f"{ours!r} has the weights {[*own[ours]]}, and {theirs!r} had {[*stored[theirs]]}.")
                continue
            for name, weight in own[ours].items():
                matches.add(weight, f"{theirs}/{name}", packing.values_of(stored[theirs][name]))


def load_weights(model: Network, filepath: Any, skip_mismatch: bool = False, by_name: bool = False) -> None:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    for name, value in {"skip_mismatch": skip_mismatch, "by_name": by_name}.items():
        checks.checked("load_weights", name, value, checks.flag)
    if _is_from_keras(path):
        reading.load_weights(model, path, skip_mismatch, by_name)
    elif skip_mismatch or by_name:
        _load_some(model, path, skip_mismatch, by_name)
    else:
        model_file.load_weights(model, path)
