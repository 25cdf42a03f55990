"""Opens a file with the reader for its kind, which its first bytes tell."""

from typing import Any

from ggnet.base import checks
from ggnet.formats.gguf import model_file
from ggnet.formats.gguf.container import is_keras_file
from ggnet.formats.keras import reading
from ggnet.networks.network import Network


def load_model(filepath: Any, custom_objects: Any, compile: bool, backend: str) -> Network:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    load = reading.load_model if is_keras_file(path) else model_file.load_model
    return load(path, custom_objects, compile, backend)


def load_weights(model: Network, filepath: Any) -> None:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    load = reading.load_weights if is_keras_file(path) else model_file.load_weights
    load(model, path)
