"""Metrics made from counts of true and false positives over a whole epoch."""

from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag, OptionalCount, OptionalText
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import targets
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Array, Tensor
from ggnet.metrics.metric import Metric, ratio

_EPSILON = 1e-7


def _some_fractions(value: Any) -> Any:
    if (found := checks.one_or_many(checks.fraction)(value)) == ():
        raise checks.Expected("at least one number")
    return found


Thresholds = Annotated[Any, checks.optional(_some_fractions)]
ClassId = Annotated[int | None, checks.optional(checks.natural)]


def even_cuts(count: int) -> Array:
    require_room([count], f"A curve of {count:,} thresholds")
    return np.linspace(0, 1, count)


class _Counts(Metric):
    _positions = "name dtype"
    _direction = "max"

    def _sides(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        """Each element's weight as a positive and as a negative."""
        return self._weighted(f.not_equal(targets.probabilities(y_true, y_pred, self._kind), 0), y_pred, weight)

    def _weighted(self, is_positive: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        weight = self._weights(y_pred, y_pred, weight)
        return [side if weight is None else side * weight for side in (is_positive, 1 - is_positive)]

    @staticmethod
    def _above(sides: list[Tensor], scores: Tensor, thresholds: Any) -> list[Tensor]:
        """Per side: its weight above each threshold, and then its whole weight."""
        above = f.greater(f.reshape(scores, (-1, 1)), np.append(thresholds, -np.inf))
        return [f.matmul(f.reshape(f.stack(sides), (2, -1)), above)]

    def _of_class(self, class_id: int | None, *tensors: Tensor) -> list[Tensor]:
        if class_id is not None and (len(shape := tensors[0].shape) < 2 or class_id >= shape[-1]):
            raise ShapeError(f"{self._kind}: class_id={class_id} is not in an output of shape {shape}.")
        return [x if class_id is None else x[..., class_id] for x in tensors]

    @staticmethod
    def _one_or_many(values: Array) -> Any:
        return values if values.size > 1 else float(values[0])


class _AtThresholds(_Counts):
    thresholds: Thresholds = None
    """An output above it is a predicted positive: a number from 0 to 1, or a list for a result for each. None means 0.5
    or, with `top_k`, no threshold."""
    top_k: OptionalCount = None
    """If given, only so many highest outputs of each row can be predicted positives."""
    class_id: ClassId = None
    """If given, only this unit of the last axis counts. For a softmax of two classes, use 1."""

    def _expects(self, y_pred: Tensor) -> str | None:
        only_ranks = self.top_k and self.thresholds is None
        return None if only_ranks or self.thresholds in (0, (0,)) else "probabilities"

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        sides, scores = self._sides(y_true, y_pred, weight), y_pred
        default = 0.5
        if self.top_k:
            from ggnet.graph.library.ordering import top_k

            # Of the outputs that equal the last to count, only those up to its place count too.
            last, place = (x[..., -1:] for x in top_k(y_pred, min(self.top_k, y_pred.shape[-1])))
            is_behind = (y_pred < last) + f.equal(y_pred, last) * (f.arange(y_pred.shape[-1]) > place)
            scores, default = f.where(is_behind, -2e10, y_pred), -1e10
        scores, *sides = self._of_class(self.class_id, scores, *sides)
        return self._above(sides, scores, default if self.thresholds is None else self.thresholds)


class Precision(_AtThresholds):
    """The share of predicted positives that are right. Targets are 0 or 1, in the shape of the output.

    Example:
        >>> gg.metrics.Precision()([1, 0, 1, 1], [0.9, 0.8, 0.3, 0.1])
        0.5
    """

    def _result(self, total: Array) -> Any:
        true, false = total.reshape(2, -1)[:, :-1]
        return self._one_or_many(ratio(true, true + false))


class Recall(_AtThresholds):
    """The share of positives that are found. Targets are 0 or 1, in the shape of the output."""

    def _result(self, total: Array) -> Any:
        *true, positives = total.reshape(2, -1)[0]
        return self._one_or_many(ratio(true, np.full(len(true), positives)))


class AUC(_Counts):
    """The area under the ROC, precision-recall or precision-recall-gain curve, sampled at some thresholds.

    Targets are 0 or 1, in the shape of the output. For two classes, end the model with one unit.

    Example:
        >>> round(gg.metrics.AUC()([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]), 3)
        0.75
    """

    num_thresholds: Annotated[int, checks.integer(2)] = 200
    """How many thresholds are spaced evenly from 0 to 1. More give a closer area."""
    curve: Annotated[str, checks.one_of("ROC", "PR", "PRGAIN", "roc", "pr", "prgain")] = "ROC"
    """"ROC", "PR" for precision and recall, or "PRGAIN" for their gains."""
    summation_method: Annotated[str, checks.one_of("interpolation", "minoring", "majoring")] = "interpolation"
    """The curve's height between two thresholds: "interpolation", "minoring" for the lower one, or "majoring" for the
    higher."""
    thresholds: Annotated[tuple[float, ...] | None, checks.optional(checks.sequence(checks.fraction))] = None
    """Your own thresholds from 0 to 1, in place of the evenly spaced ones."""
    multi_label: Flag = False
    """Whether it is the mean of each output unit's own area. Otherwise all units share one curve."""
    num_labels: OptionalCount = None
    """With `multi_label`, the number of units that the output must have. None takes any."""
    label_weights: Annotated[tuple[float, ...] | None, checks.optional(checks.sequence(checks.non_negative))] = None
    """A weight for each unit: of its area with `multi_label`, and otherwise of its counts."""
    from_logits: Flag = False
    """Whether the outputs are logits, which then pass through a sigmoid."""

    _positions = "name dtype thresholds multi_label num_labels label_weights from_logits"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_labels and not self.multi_label:
            raise ArgumentError("AUC: `num_labels` needs multi_label=True.")

    def _expects(self, y_pred: Tensor) -> str | None:
        return "logits" if self.from_logits else "probabilities"

    @property
    def _cuts(self) -> list[float]:
        inner = even_cuts(self.num_thresholds)[1:-1] if self.thresholds is None else sorted(self.thresholds)
        return [-_EPSILON, *inner, 1 + 2 * _EPSILON]

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        units, weights = y_pred.shape[-1] if y_pred.ndim > 1 else 1, self.label_weights
        for name, count in {"num_labels": self.num_labels, "label_weights": weights and len(weights)}.items():
            if count not in (None, units):
                raise ShapeError(f"{self._kind}: `{name}` does not fit an output of shape {y_pred.shape}.")
        scores = f.sigmoid(y_pred) if self.from_logits else f.clip(y_pred, 0, 1)
        sides = self._sides(y_true, y_pred, weight)
        if not self.multi_label:
            return self._above(sides if weights is None else [x * np.array(weights) for x in sides], scores, self._cuts)
        above = f.greater(f.transpose(f.reshape(scores, (-1, units)))[..., None], np.append(self._cuts, -np.inf))
        return [f.matmul(f.transpose(f.reshape(f.stack(sides), (2, -1, units)), (2, 0, 1)), above)]

    def _result(self, total: Array) -> Any:
        areas = np.array([self._area(counts) for counts in total.reshape(-1, 2, len(self._cuts) + 1)])
        weights = self.label_weights if self.multi_label and self.label_weights else np.ones(len(areas))
        return float(ratio(areas @ weights, np.sum(weights)))

    def _area(self, counts: Array) -> float:
        (true, false), (positives, negatives) = counts[:, :-1], counts[:, -1]
        recall, predicted = true / (positives or 1), true + false
        if self.curve.upper() == "ROC":
            x, y = false / (negatives or 1), recall
        elif self.curve.upper() == "PRGAIN":
            # Flach and Kull (2015).
            odds = ratio(positives, negatives)
            x = np.where(true > 0, np.maximum(1 - odds * ratio(positives - true, true), 0), 0)
            y = 1 - odds * ratio(false, true)
        elif self.summation_method != "interpolation":
            x, y = recall, ratio(true, predicted)
        else:
            # Precision is not linear between thresholds; the counts are (Davis and Goadrich, 2006).
            slope = ratio(np.diff(true), np.diff(predicted))
            growth = np.where(predicted[1:] > 0, ratio(predicted[:-1], predicted[1:]), 1)
            areas = slope * (-np.diff(true) + (true[1:] - slope * predicted[1:]) * np.log(growth))
            return float(areas.sum() / (positives or 1))
        height = {"interpolation": np.mean, "minoring": np.min, "majoring": np.max}[self.summation_method]
        return float(-np.diff(x) @ height([y[:-1], y[1:]], axis=0))  # type: ignore[operator]


class F1Score(_Counts):
    """The harmonic mean of precision and recall, per class or averaged.

    Targets have the shape of the output, or are integer labels.

    Example:
        >>> gg.metrics.F1Score()([0, 0, 0, 1], [[0.9, 0.1], [0.3, 0.7], [0.4, 0.6], [0.2, 0.8]]).tolist()
        [0.5, 0.5]
    """

    average: Annotated[str | None, checks.one_of(None, "micro", "macro", "weighted")] = None
    """None gives a score for each class. "micro" pools their counts, "macro" is the mean of their scores, and
    "weighted" weighs those by each class's positives."""
    threshold: Annotated[float | None, checks.optional(checks.fraction)] = None
    """An output above it is a predicted positive. With None, the highest output is the prediction; for a single unit,
    0.5 is used."""
    name: OptionalText = "f1_score"

    @property
    def _recall_share(self) -> float:
        """Recall's weight in the harmonic mean."""
        return 0.5

    def _expects(self, y_pred: Tensor) -> str | None:
        only_ranks = self.threshold is None and y_pred.shape[1:][-1:] > (1,)
        return None if only_ranks or self.threshold == 0 else "probabilities"

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        classes = y_pred.shape[-1] if y_pred.ndim > 1 else 1
        if classes > 1 and y_true.size * classes == y_pred.size:
            y_true = f.one_hot(targets.labels(y_true, y_pred, self._kind), classes)
        # Unlike in the other counts, a soft target is partly a positive and partly a negative.
        share = targets.probabilities(y_true, y_pred, self._kind)
        positive, negative = self._weighted(share, y_pred, weight)
        if self.threshold is None and classes > 1:
            chosen = (y_pred >= f.max(y_pred, -1, True)) * (f.max(f.abs(y_pred), -1, True) > 1e-9)
        else:
            chosen = y_pred > (0.5 if self.threshold is None else self.threshold)
        return [f.sum(f.reshape(x, (-1, classes)), 0) for x in (positive * chosen, negative * chosen, positive)]

    def _result(self, total: Array) -> Any:
        counts = total.reshape(3, -1)
        true, false, positives = counts.sum(1, keepdims=True) if self.average == "micro" else counts
        scores = ratio(true, (true + false) * (1 - self._recall_share) + positives * self._recall_share)
        if self.average is None:
            return scores if scores.size > 1 else float(scores[0])
        return float(ratio(scores @ positives, positives.sum()) if self.average == "weighted" else scores.mean())
