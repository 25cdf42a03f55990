"""How well outputs agree with their targets: exact matches, correlations, and the plain functions of accuracy."""

from collections.abc import Callable
from typing import Any

from ggnet.base.checks import Axes
from ggnet.graph import functions as f
from ggnet.graph import targets
from ggnet.graph.nonlinear import ending_of
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import EPSILON, own_arguments, publish
from ggnet.metrics import means
from ggnet.tracing.function import run_or_trace

__all__ = [
    "Accuracy", "ConcordanceCorrelation", "PearsonCorrelation", "binary_accuracy", "categorical_accuracy",
    "concordance_correlation", "pearson_correlation", "sparse_categorical_accuracy",
    "sparse_top_k_categorical_accuracy", "top_k_categorical_accuracy",
]  # fmt: skip


class Accuracy(means._Accuracy):
    """How often an output equals its target exactly. For a classifier's scores, use the string "accuracy"."""

    def _mistake(self, y_pred: Tensor) -> str | None:
        if ending_of(y_pred) in ("sigmoid", "softmax", "linear"):
            return 'counts the outputs that equal their targets exactly, and few will. Use the string "accuracy".'
        return None

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.equal(y_pred, targets.aligned(y_true, y_pred, self._kind))


class _Correlation(means._Mean):
    axis: Axes = -1
    """The axis or axes to correlate along. The last means the units of each row; over the rows, use `R2Score`."""

    _positions, _direction = "name dtype axis", "max"

    def _mistake(self, y_pred: Tensor) -> str | None:
        if self.axis == -1 and y_pred.shape[-1:] == (1,):
            return "correlates the units of each row, and there is only one. Over the rows, use R2Score."
        return None

    def _moments(self, y_true: Tensor, y_pred: Tensor) -> list[Tensor]:
        """The covariance, the two variances, and the difference of the means."""
        y_true = targets.aligned(y_true, y_pred, self._kind)
        a, b = (y - f.mean(y, self.axis, True) for y in (y_true, y_pred))
        return [f.mean(x, self.axis) for x in (a * b, a * a, b * b, y_true - y_pred)]


class PearsonCorrelation(_Correlation):
    """The mean of the correlations between target and output along `axis`. That of a constant is 0, and not NaN."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        shared, first, second, _ = self._moments(y_true, y_pred)
        return f.divide_no_nan(shared, f.sqrt(first) * f.sqrt(second))


class ConcordanceCorrelation(_Correlation):
    """The mean of Lin's concordance along `axis`: a correlation that also asks for the same mean and scale."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        shared, first, second, shift = self._moments(y_true, y_pred)
        return f.divide(2 * shared, first + second + f.square(shift) + EPSILON)


def _function(cls: type[means._Mean]) -> Callable[..., Any]:
    def function(y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        metric = cls(**own_arguments(cls, args, kwargs))
        return run_or_trace(lambda: f.cast(metric._values(*targets.floats(y_true, y_pred)), "float32"))

    return publish(function, cls, "metrics")


binary_accuracy = _function(means.BinaryAccuracy)
categorical_accuracy = _function(means.CategoricalAccuracy)
sparse_categorical_accuracy = _function(means.SparseCategoricalAccuracy)
top_k_categorical_accuracy = _function(means.TopKCategoricalAccuracy)
sparse_top_k_categorical_accuracy = _function(means.SparseTopKCategoricalAccuracy)
pearson_correlation, concordance_correlation = map(_function, (PearsonCorrelation, ConcordanceCorrelation))
