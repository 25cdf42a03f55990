"""Opens a file with the reader for its kind."""

from typing import Any

from ggnet.formats import model_file
from ggnet.models.model import Model


def load_model(filepath: Any, custom_objects: Any, compile: bool, backend: str) -> Model:
    return model_file.load_model(filepath, custom_objects, compile, backend)


def load_weights(model: Model, filepath: Any) -> None:
    model_file.load_weights(model, filepath)
