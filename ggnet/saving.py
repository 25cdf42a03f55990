"""Saving and loading as functions, and the registry of a user's own classes."""

from typing import Any

from ggnet.base import docstrings, later
from ggnet.base.custom_objects import (
    CustomObjectScope,
    custom_object_scope,
    get_custom_objects,
    get_registered_name,
    get_registered_object,
    register_keras_serializable,
)
from ggnet.base.serializing import deserialize_keras_object, serialize_keras_object
from ggnet.models import Model, load_model, save_model
from ggnet.models.model import PathLike

__all__ = [
    "CustomObjectScope", "custom_object_scope", "deserialize_keras_object", "get_custom_objects",
    "get_registered_name", "get_registered_object", "load_model", "load_weights", "register_keras_serializable",
    "save_model", "save_weights", "serialize_keras_object",
]  # fmt: skip


@docstrings.borrowing(Model.save_weights)
def save_weights(model: Model, filepath: PathLike, overwrite: bool = True) -> None:
    """Writes the weights of `model`, as `Model.save_weights` does."""
    model.save_weights(filepath, overwrite)


@docstrings.borrowing(Model.load_weights, ["by_name"])
def load_weights(model: Model, filepath: PathLike, skip_mismatch: bool = False, **options: Any) -> None:
    """Gives `model` the weights from a file. It is `Model.load_weights`, and passes any `options` on to that."""
    model.load_weights(filepath, **options, **{"skip_mismatch": True} if skip_mismatch else {})


later.serve(globals())
