"""Optimizers, with Keras 3's arguments, defaults and numbers."""

from typing import Any

from ggnet.base.configurable import look_up
from ggnet.errors import ArgumentTypeError
from ggnet.optimizers import schedules
from ggnet.optimizers.optimizer import Optimizer
from ggnet.optimizers.rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "get", "schedules"]


def get(identifier: Any) -> Optimizer:
    """A new optimizer with this name. An optimizer is returned as it is."""
    if isinstance(identifier, str):
        identifier = look_up(identifier, {"sgd": SGD, "adam": Adam, "adamw": AdamW, "rmsprop": RMSprop}, "optimizer")()
    if not isinstance(identifier, Optimizer):
        raise ArgumentTypeError(f"`optimizer` must be a name or an optimizer such as Adam(), got {identifier!r:.100}.")
    return identifier
