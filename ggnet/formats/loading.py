"""Opens a file with the reader for its kind, which its first bytes tell."""

from collections.abc import Mapping
from typing import Any

from ggnet.base import checks
from ggnet.formats.gguf import model_file
from ggnet.formats.gguf.container import is_keras_file
from ggnet.formats.keras import reading
from ggnet.networks.network import Network


def load_model(filepath: Any, custom_objects: Any, compile: bool, backend: str, around: Mapping[str, Any]) -> Any:
    """`around` is as for `model_file.load_model`."""
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    if is_keras_file(path):
        return reading.load_model(path, custom_objects, compile, backend)
    return model_file.load_model(path, custom_objects, compile, backend, around)


def load_weights(model: Network, filepath: Any) -> None:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    load = reading.load_weights if is_keras_file(path) else model_file.load_weights
    load(model, path)
