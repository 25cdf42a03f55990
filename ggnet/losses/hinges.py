"""Losses that ask for a margin of 1 between the right score and the wrong."""

from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import Elementwise, Formula, as_function

__all__ = ["CategoricalHinge", "Hinge", "SquaredHinge", "categorical_hinge", "hinge", "squared_hinge"]


class Hinge(Elementwise):
    """The mean of `max(1 - y_true * y_pred, 0)` over the last axis, for targets of -1 and 1.

    Each target of 0 means -1. In Keras it does so only if the whole batch is 0 or 1.
    """

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y = self._aligned(y_true, y_pred)
        return f.maximum(1 - (y - f.equal(y, 0)) * y_pred, 0)


class SquaredHinge(Hinge):
    """The mean of `max(1 - y_true * y_pred, 0) ** 2`, for targets of -1 and 1. As in `Hinge`, 0 means -1."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.square(super()._elements(y_true, y_pred))


class CategoricalHinge(Formula):
    """For one-hot targets: by how much the right score misses being 1 above the others and above 0."""

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y = self._aligned(y_true, y_pred)
        return f.maximum(f.max((1 - y) * y_pred, -1) - f.sum(y * y_pred, -1) + 1, 0)


hinge, squared_hinge, categorical_hinge = map(as_function, (Hinge, SquaredHinge, CategoricalHinge))
