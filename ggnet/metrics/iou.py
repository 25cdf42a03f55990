"""Intersection over union, for segmentation."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, Integer, Number
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import targets
from ggnet.graph.nonlinear import ending_of
from ggnet.graph.tensor import Array, Tensor
from ggnet.metrics.metric import Metric, ratio

__all__ = ["BinaryIoU", "IoU", "MeanIoU", "OneHotIoU", "OneHotMeanIoU"]

_ClassIds = Annotated[tuple[int, ...], checks.sequence(checks.natural)]


class _Intersections(Metric):
    # Keras's own default is an integer type.
    dtype: Annotated[str | None, checks.optional(checks.numeric_type)] = None
    """Any numeric type. It changes nothing: weights count as they are, where Keras by default cuts them to integers."""

    _direction = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._chosen or max(self._chosen) >= self._count_of_classes:
            raise ArgumentError(
                f"{type(self).__name__}: `target_class_ids` must name classes from 0 to {self._count_of_classes - 1}, "
                f"got {list(self._chosen)!r:.100}."
            )

    @property
    def _count_of_classes(self) -> int:
        return int(vars(self).get("num_classes", 2))

    @property
    def _chosen(self) -> Sequence[int]:
        chosen: Sequence[int] = vars(self).get("target_class_ids", range(self._count_of_classes))
        return chosen

    def _classes(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        """The true and the predicted class of each place."""
        raise NotImplementedError

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        true, predicted = self._classes(y_true, y_pred)
        if true.size != predicted.size:
            raise ShapeError(
                f"{self._kind}: targets of shape {y_true.shape} give {true.size} classes, but an output of shape "
                f"{y_pred.shape} gives {predicted.size}. For a score per class, pass sparse_y_pred=False, and for "
                "one-hot targets sparse_y_true=False."
            )
        count = self._count_of_classes
        wanted, given = (f.one_hot(f.reshape(f.cast(y, "int32"), -1), count) for y in (true, predicted))
        weight = self._weights(predicted, y_pred, weight)
        # A place counts only if both are classes.
        kept: Any = targets.combined(
            f.sum(wanted, 1), f.sum(given, 1), weight if weight is None else f.reshape(weight, -1)
        )
        return [f.matmul(kept, wanted * given), f.matmul(kept, f.maximum(wanted, given))]

    def _result(self, total: Array) -> Any:
        shared, union = total.reshape(2, -1)[:, list(self._chosen)]
        return float(ratio(ratio(shared, union).sum(), np.count_nonzero(union)))


class BinaryIoU(_Intersections):
    """The mean intersection over union of the chosen classes of two, for targets of 0 and 1 and a score for each."""

    target_class_ids: _ClassIds = (0, 1)
    """The classes to average: 0, 1 or both."""
    threshold: Number = 0.5
    """An output of this or more means class 1."""

    _positions = "name dtype"

    def _expects(self, y_pred: Tensor) -> str | None:
        return "probabilities" if 0 < self.threshold < 1 else None

    def _classes(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        return targets.aligned(y_true, y_pred, self._kind), f.cast(y_pred >= self.threshold, "float32")


class _OfClasses(_Intersections):
    num_classes: Count
    """The number of classes, which count from 0."""
    ignore_class: Annotated[int | None, checks.optional(checks.integer())] = None
    """A target that does not count, such as 255 for unlabelled pixels."""
    sparse_y_pred: Flag = False
    """Whether the outputs are class numbers. If not, they have a score for each class, and the highest counts."""
    axis: Integer = -1
    """The axis of the classes, in scores and in one-hot targets."""

    _positions = "name dtype ignore_class sparse_y_pred axis"

    def _expects(self, y_pred: Tensor) -> str | None:
        return None

    def _mistake(self, y_pred: Tensor) -> str | None:
        if self.sparse_y_pred and (ending := ending_of(y_pred)) in ("sigmoid", "softmax"):
            mend = "Use BinaryIoU" if ending == "sigmoid" else "Give it sparse_y_pred=False"
            return f"takes class numbers, so it rounds the probabilities of the {ending} down to 0. {mend}."
        return None

    def _labels(self, y_true: Tensor) -> Tensor:
        return f.argmax(y_true, self.axis)

    def _classes(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        true = self._labels(y_true)
        true = true if self.ignore_class is None else f.where(f.equal(true, self.ignore_class), -1, true)
        return true, y_pred if self.sparse_y_pred else f.argmax(y_pred, self.axis)


class OneHotMeanIoU(_OfClasses):
    """`MeanIoU` for one-hot targets and, by default, a score per class."""


class OneHotIoU(_OfClasses):
    """`IoU` for one-hot targets and, by default, a score per class."""

    target_class_ids: _ClassIds
    """The classes to average."""


class MeanIoU(_OfClasses):
    """The mean of each class's intersection over its union, for the classes that occur.

    A place whose target is `ignore_class`, or no class at all, does not count. For a model that ends in a softmax, pass
    `sparse_y_pred=False`.

    Example:
        >>> round(gg.metrics.MeanIoU(2)([0, 0, 1, 1], [0, 1, 1, 1]), 3)
        0.583
    """

    sparse_y_true: Flag = True
    """Whether the targets are class numbers, and not one-hot."""
    sparse_y_pred: Flag = True

    _positions = "name dtype ignore_class sparse_y_true sparse_y_pred axis"

    def _labels(self, y_true: Tensor) -> Tensor:
        return y_true if self.sparse_y_true else super()._labels(y_true)


class IoU(MeanIoU):
    """`MeanIoU` over the classes in `target_class_ids`."""

    target_class_ids: _ClassIds
    """The classes to average."""
