"""Keras's losses. Your own is a function `(y_true, y_pred)` in `gg.ops`, or a `Loss` with such a `call`."""

import importlib
from typing import TYPE_CHECKING, Any

from ggnet.base import checks, later, names, serializing
from ggnet.base.configurable import look_up, overridden
from ggnet.errors import ArgumentTypeError
from ggnet.losses.loss import CLASSES, FunctionLoss, Loss, class_behind
from ggnet.losses.loss import takes_labels as takes_labels
from ggnet.losses.loss import terms_of as terms_of
from ggnet.losses.usual import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    Huber,
    MeanAbsoluteError,
    MeanSquaredError,
    SparseCategoricalCrossentropy,
    binary_crossentropy,
    categorical_crossentropy,
    huber,
    mean_absolute_error,
    mean_squared_error,
    sparse_categorical_crossentropy,
)
from ggnet.losses.usual import Crossentropy as Crossentropy

if TYPE_CHECKING:
    from ggnet.losses.divergences import *  # noqa: F403
    from ggnet.losses.focal import *  # noqa: F403
    from ggnet.losses.hinges import *  # noqa: F403
    from ggnet.losses.older_losses import *  # noqa: F403
    from ggnet.losses.structured import *  # noqa: F403

__all__ = [
    "BinaryCrossentropy", "CategoricalCrossentropy", "Huber", "Loss", "MeanAbsoluteError", "MeanSquaredError",
    "SparseCategoricalCrossentropy", "binary_crossentropy", "categorical_crossentropy", "deserialize", "get", "huber",
    "mae", "mean_absolute_error", "mean_squared_error", "mse", "serialize", "sparse_categorical_crossentropy",
]  # fmt: skip

mse, mae = mean_squared_error, mean_absolute_error
#: Pickles know it by this name.
_Function = FunctionLoss

_LATER = [f"ggnet.losses.{name}" for name in ("divergences", "focal", "hinges", "structured")]
#: The long ones are Keras 2's.
ALIASES = {
    "bce": "binary_crossentropy",
    "huber_loss": "huber",
    "kld": "kl_divergence",
    "kullback_leibler_divergence": "kl_divergence",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "mse": "mean_squared_error",
    "msle": "mean_squared_logarithmic_error",
}


def _loaded() -> dict[str, Any]:
    table = {names.snake_case(cls.__name__): cls for cls in CLASSES.values() if issubclass(cls, Loss)}
    return table | {short: table[name] for short, name in ALIASES.items() if name in table}


def by_name() -> dict[str, Any]:
    """All the classes that a string can name."""
    from ggnet.losses.focal import CrossentropyByShape

    for module in _LATER:
        importlib.import_module(module)
    return _loaded() | {"crossentropy": CrossentropyByShape, "ce": CrossentropyByShape}


def get(identifier: Any) -> Loss:
    """The `Loss` for `identifier`: a name such as "mse", a function `(y_true, y_pred)`, or what `serialize` gave.

    A `Loss` is returned as it is.
    """
    identifier = serializing.revived(identifier, "loss")
    if isinstance(identifier, str):
        identifier = (_loaded().get(identifier) or look_up(identifier, by_name(), "loss"))()
    elif (cls := class_behind(identifier)) and issubclass(cls, Loss):
        identifier = cls()
    if isinstance(identifier, Loss):
        if overridden(type(identifier), "__call__"):
            raise ArgumentTypeError(f"{type(identifier).__name__} must define `call`, not `__call__`.")
        return identifier
    if isinstance(identifier, type) or not callable(identifier):
        raise ArgumentTypeError(f"A loss is a name, a function or a Loss such as Huber(), got {identifier!r:.100}.")
    return FunctionLoss(checks.checked("compile", "loss", identifier, checks.function_of_targets))


serialize, deserialize = serializing.for_module("loss", get)
later.serve(globals(), *_LATER, "ggnet.losses.older_losses")
