"""Kin of the cross-entropy: those that weigh easy or hard examples less, and the one that goes by shapes."""

from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag, Fraction, NonNegative
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn, targets
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import EPSILON, Formula, as_function
from ggnet.losses.usual import BinaryCrossentropy, CategoricalCrossentropy, Crossentropy, SparseCategoricalCrossentropy

__all__ = [
    "BinaryFocalCrossentropy", "CategoricalFocalCrossentropy", "CategoricalGeneralizedCrossEntropy",
    "binary_focal_crossentropy", "categorical_focal_crossentropy", "categorical_generalized_cross_entropy",
]  # fmt: skip

_POSITIONS = "from_logits label_smoothing axis reduction name dtype"


def _focus(right: Tensor, gamma: float) -> Tensor:
    """The floor keeps the slope finite where `gamma` is below 1."""
    return f.power(f.maximum(1 - right, EPSILON), gamma)


class BinaryFocalCrossentropy(BinaryCrossentropy):
    """The binary cross-entropy times `(1 - p) ** gamma`, where `p` is the probability that the right answer got."""

    apply_class_balancing: Flag = False
    """Whether positives weigh `alpha`, and negatives `1 - alpha`."""
    alpha: Fraction = 0.25
    """The weight of the positives, from 0 to 1. It counts only with `apply_class_balancing`."""
    gamma: NonNegative = 2.0
    """The larger, the less the easy examples weigh. With 0, all weigh the same."""

    _positions = _POSITIONS

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y, chance = self._smoothed(y_true, y_pred), f.sigmoid(y_pred) if self.from_logits else y_pred
        values = super()._elements(y_true, y_pred) * _focus(y * chance + (1 - y) * (1 - chance), self.gamma)
        return f.multiply(values, y * self.alpha + (1 - y) * (1 - self.alpha) if self.apply_class_balancing else 1)


class CategoricalFocalCrossentropy(CategoricalCrossentropy):
    """For one-hot targets: each class's cross-entropy times `alpha * (1 - p) ** gamma`, with `p` its probability."""

    alpha: Annotated[Any, checks.numbers_array] = 0.25
    """One weight, or a list with one for each class."""
    gamma: NonNegative = 2.0
    """The larger, the less the easy examples weigh. With 0, all weigh the same."""

    _positions = _POSITIONS

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        (y, logs), alpha = self._targets_and_logs(y_true, y_pred), np.array(self.alpha)
        sizes = zip(alpha.shape[::-1], y.shape[::-1], strict=False)
        if alpha.ndim > y.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise ShapeError(f"{self._kind}: `alpha` has the shape {alpha.shape}, but the output has {y.shape}.")
        return f.multiply(-y * logs * alpha, _focus(f.exp(logs), self.gamma))


class CategoricalGeneralizedCrossEntropy(Formula):
    """`(1 - p ** q) / q`, where `p` is the probability that the output gives the integer label.

    It suits noisy labels.
    """

    q: Annotated[float, checks.share] = 0.5
    """Between 0 and 1. Near 0 this is the cross-entropy, and the larger it is, the less a wrong label matters."""

    _takes_labels = True

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = targets.labels(y_true, y_pred, self._kind)
        if (logits := logits_behind(y_pred, "softmax")) is not None:
            # The slope of the power is infinite at a probability that has underflowed.
            power = f.exp(-self.q * nn.sparse_crossentropy(logits, labels))
        else:
            power = f.power(f.sum(y_pred * f.one_hot(labels, y_pred.shape[-1]), -1), self.q)
        return f.divide(1 - power, self.q)


class CrossentropyByShape(Crossentropy):
    """What "crossentropy" means: binary for one unit, sparse for integer labels, otherwise categorical."""

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if y_pred.ndim < 2 or y_pred.shape[-1] == 1:
            return BinaryCrossentropy()._per_row(y_true, y_pred)
        is_sparse = y_true.ndim < y_pred.ndim or y_true.shape[-1] == 1
        return (SparseCategoricalCrossentropy if is_sparse else CategoricalCrossentropy)()._per_row(y_true, y_pred)


binary_focal_crossentropy = as_function(BinaryFocalCrossentropy)
categorical_focal_crossentropy = as_function(CategoricalFocalCrossentropy)
categorical_generalized_cross_entropy = as_function(CategoricalGeneralizedCrossEntropy)
