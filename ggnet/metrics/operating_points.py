"""The counts of true and false positives themselves, the rates at the best threshold, and the F-beta score."""

from typing import Any, ClassVar

import numpy as np

from ggnet.base.checks import Count, Fraction, OptionalText, Positive
from ggnet.graph import functions as f
from ggnet.graph.tensor import Array, Tensor
from ggnet.metrics.confusion import ClassId, F1Score, Thresholds, _Counts, even_cuts
from ggnet.metrics.metric import ratio

__all__ = [
    "FBetaScore", "FalseNegatives", "FalsePositives", "PrecisionAtRecall", "RecallAtPrecision",
    "SensitivityAtSpecificity", "SpecificityAtSensitivity", "TrueNegatives", "TruePositives",
]  # fmt: skip


def _cells(total: Array) -> dict[str, Array]:
    """The confusion matrix at each threshold."""
    counts = total.reshape(2, -1)
    above, below = counts[:, :-1], counts[:, -1:] - counts[:, :-1]
    return {"tp": above[0], "fp": above[1], "fn": below[0], "tn": below[1]}


class _Cell(_Counts):
    thresholds: Thresholds = None
    """A number from 0 to 1, or a list for a count for each. None means 0.5."""

    _cell: ClassVar[str]

    def _expects(self, y_pred: Tensor) -> str | None:
        return None if self.thresholds in (0, (0,)) else "probabilities"

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        thresholds = 0.5 if self.thresholds is None else self.thresholds
        return self._above(self._sides(y_true, y_pred, weight), y_pred, thresholds)

    def _result(self, total: Array) -> Any:
        return self._one_or_many(_cells(total)[self._cell])


class TruePositives(_Cell):
    """The number of positives whose output is above the threshold."""

    _cell = "tp"


class TrueNegatives(_Cell):
    """The number of negatives whose output is not above the threshold."""

    _cell = "tn"


class FalsePositives(_Cell):
    """The number of negatives whose output is above the threshold."""

    _cell, _direction = "fp", "min"


class FalseNegatives(_Cell):
    """The number of positives whose output is not above the threshold."""

    _cell, _direction = "fn", "min"


#: Each rate is the first cell's share of the two.
_RATES = {"precision": ("tp", "fp"), "recall": ("tp", "fn"), "sensitivity": ("tp", "fn"), "specificity": ("tn", "fp")}


class _Best(_Counts):
    num_thresholds: Count = 200
    """How many thresholds are tried, spaced evenly from 0 to 1. A single one is 0.5."""
    class_id: ClassId = None
    """If given, only this unit of the last axis counts."""

    _positions = "num_thresholds class_id name dtype"
    #: The rate to make large, and the one whose field gives its floor.
    _rates: ClassVar[tuple[str, str]]

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        scores, *sides = self._of_class(self.class_id, f.clip(y_pred, 0, 1), *self._sides(y_true, y_pred, weight))
        return self._above(sides, scores, even_cuts(self.num_thresholds) if self.num_thresholds > 1 else 0.5)

    def _result(self, total: Array) -> Any:
        cells = _cells(total)
        wanted, held = (ratio(cells[a], cells[a] + cells[b]) for a, b in (_RATES[name] for name in self._rates))
        # In float32, so that the rounding of weighted counts does not put a rate just below its floor.
        is_allowed = held.astype(np.float32) >= np.float32(getattr(self, self._rates[1]))
        return float(wanted.max(initial=0, where=is_allowed))


class PrecisionAtRecall(_Best):
    """The best precision of the thresholds whose recall is at least `recall`."""

    recall: Fraction
    """The least share of the positives that must be found, from 0 to 1."""
    _rates = "precision", "recall"


class RecallAtPrecision(_Best):
    """The best recall of the thresholds whose precision is at least `precision`."""

    precision: Fraction
    """The least share of the predicted positives that must be right, from 0 to 1."""
    _rates = "recall", "precision"


class SensitivityAtSpecificity(_Best):
    """The best sensitivity of the thresholds whose specificity is at least `specificity`."""

    specificity: Fraction
    """The least share of the negatives that must be predicted as such, from 0 to 1."""
    _rates = "sensitivity", "specificity"


class SpecificityAtSensitivity(_Best):
    """The best specificity of the thresholds whose sensitivity is at least `sensitivity`."""

    sensitivity: Fraction
    """The least share of the positives that must be found, from 0 to 1."""
    _rates = "specificity", "sensitivity"


class FBetaScore(F1Score):
    """As `F1Score`, with a weight between precision and recall."""

    beta: Positive = 1.0
    """Recall counts so many times as much as precision."""
    name: OptionalText = "fbeta_score"

    _positions = "threshold name dtype"

    @property
    def _recall_share(self) -> float:
        return self.beta**2 / (1 + self.beta**2)
