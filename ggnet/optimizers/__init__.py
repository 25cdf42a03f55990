"""Optimizers, with Keras 3's arguments, defaults and numbers."""

import sys
from typing import TYPE_CHECKING, Any

from ggnet.base import later, serializing
from ggnet.base.configurable import look_up
from ggnet.errors import ArgumentTypeError
from ggnet.optimizers import schedules
from ggnet.optimizers.optimizer import Optimizer
from ggnet.optimizers.rules import SGD, Adam, AdamW, RMSprop
from ggnet.optimizers.scaling import LossScaleOptimizer

if TYPE_CHECKING:
    from ggnet.optimizers.adaptive import *  # noqa: F403
    from ggnet.optimizers.layerwise import *  # noqa: F403

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LossScaleOptimizer",
    "Optimizer",
    "RMSprop",
    "deserialize",
    "get",
    "schedules",
    "serialize",
]  # fmt: skip


def _by_name() -> dict[str, type[Optimizer]]:
    module = sys.modules[__name__]
    found = {name.lower(): getattr(module, name) for name in module.__all__}
    return {name: x for name, x in found.items() if isinstance(x, type) and Optimizer in x.__mro__[1:]}


def get(identifier: Any) -> Optimizer:
    """A new optimizer for `identifier`: a name such as "adam", or a dict from `serialize`.

    An optimizer is returned as it is, and a `LossScaleOptimizer` gives its inner one.
    """
    identifier = serializing.revived(identifier, "optimizer")
    if isinstance(identifier, str):
        identifier = look_up(identifier, _by_name(), "optimizer")()
    if isinstance(identifier, LossScaleOptimizer):
        identifier = identifier.inner_optimizer
    if not isinstance(identifier, Optimizer):
        raise ArgumentTypeError(f"`optimizer` must be a name or an optimizer such as Adam(), got {identifier!r:.100}.")
    return identifier


serialize, deserialize = serializing.for_module("optimizer", get)
later.serve(globals(), "ggnet.optimizers.adaptive", "ggnet.optimizers.layerwise")
