"""Penalties on weights or activations, added to the loss."""

from typing import Annotated, Any

from ggnet.base.checks import NonNegative
from ggnet.base.configurable import Configurable, look_up, name_or_callable
from ggnet.errors import StateError
from ggnet.graph import functions as f

__all__ = ["L1", "L1L2", "L2", "Regularizer", "get", "l1", "l1_l2", "l2"]


class Regularizer(Configurable):
    """The base class. A subclass defines `__call__(x)` in `gg.ops` and returns a scalar."""

    _family = "regularizer"

    def __call__(self, x: Any) -> Any:
        raise StateError(f"{type(self).__name__} does not define `__call__`.")


class L1(Regularizer):
    """`l1 * sum(abs(x))`."""

    l1: NonNegative = 0.01

    def __call__(self, x: Any) -> Any:
        return self.l1 * f.sum(f.abs(x))


class L2(Regularizer):
    """`l2 * sum(x * x)`."""

    l2: NonNegative = 0.01

    def __call__(self, x: Any) -> Any:
        return self.l2 * f.sum(f.square(x))


class L1L2(Regularizer):
    """The sum of both penalties."""

    l1: NonNegative = 0.0
    l2: NonNegative = 0.0

    def __call__(self, x: Any) -> Any:
        return L1(self.l1)(x) + L2(self.l2)(x)


l1, l2, l1_l2 = L1, L2, L1L2


def get(identifier: Any) -> Any:
    """The regularizer with this name. None or a callable is returned as it is."""
    if isinstance(identifier, str):
        return look_up(identifier, {"l1": L1, "l2": L2, "l1_l2": L1L2}, "regularizer")()
    return identifier


RegularizerLike = Annotated[Any, name_or_callable(get, "regularizer")]
