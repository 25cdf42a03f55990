"""Opens a file with the reader for its kind, which its first bytes tell."""

import os
from typing import Any

from ggnet.base import checks
from ggnet.formats import model_file
from ggnet.formats.keras import reading
from ggnet.models.model import Model


def is_keras_file(path: str) -> bool:
    """Whether the file starts as Keras's do: as a zip archive or as HDF5. False if it cannot be read."""
    try:
        if not os.path.isfile(path := os.path.expanduser(path)):
            return False
        with open(path, "rb") as file:
            return file.read(4) in (b"PK\x03\x04", b"\x89HDF")
    except OSError:
        return False


def load_model(filepath: Any, custom_objects: Any, compile: bool, backend: str) -> Model:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    load = reading.load_model if is_keras_file(path) else model_file.load_model
    return load(path, custom_objects, compile, backend)


def load_weights(model: Model, filepath: Any) -> None:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    load = reading.load_weights if is_keras_file(path) else model_file.load_weights
    load(model, path)
