"""More measures of how far an output lies from its target: for ratios, counts, distributions and directions."""

import math

from ggnet.base.checks import Axes
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import EPSILON, Elementwise, Formula, as_function

__all__ = [
    "CosineSimilarity", "KLDivergence", "LogCosh", "MeanAbsolutePercentageError", "MeanSquaredLogarithmicError",
    "Poisson", "cosine_similarity", "kl_divergence", "log_cosh", "mean_absolute_percentage_error",
    "mean_squared_logarithmic_error", "poisson",
]  # fmt: skip


class MeanAbsolutePercentageError(Elementwise):
    """The mean of the absolute errors over the last axis, in percent of the targets. Its short name is "mape"."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        size = f.maximum(f.abs(self._aligned(y_true, y_pred)), EPSILON)
        return f.multiply(100, f.abs(self._error(y_true, y_pred) / size))


class MeanSquaredLogarithmicError(Elementwise):
    """The mean of the squared errors of `log(1 + y)`. Negative values count as 0. Its short name is "msle"."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.square(self._error(*(f.log(f.maximum(y, EPSILON) + 1) for y in (y_true, y_pred))))


class LogCosh(Elementwise):
    """The mean of `log(cosh(error))`: half the square of a small error, and about the size of a large one."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        error = self._error(y_true, y_pred)
        return f.subtract(error + f.softplus(-2 * error), math.log(2))


class Poisson(Elementwise):
    """The mean of `y_pred - y_true * log(y_pred)`, for counts and their predicted rates."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.subtract(y_pred, self._aligned(y_true, y_pred) * f.log(y_pred + EPSILON))


class KLDivergence(Elementwise):
    """The sum of `y_true * log(y_true / y_pred)`, for two distributions on the last axis. Its short name is "kld"."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        wanted, given = (f.clip(y, EPSILON, 1) for y in (self._aligned(y_true, y_pred), y_pred))
        return f.multiply(wanted, f.log(wanted / given))

    def _joined(self, elements: Tensor) -> Tensor:
        return f.sum(elements, -1)


class CosineSimilarity(Formula):
    """Minus the cosine between target and output: -1 at best, and 0 if either is all zeros."""

    axis: Axes = -1
    """The axis or axes along which the vectors lie."""

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        wanted, given = (f.normalize(y, self.axis) for y in (self._aligned(y_true, y_pred), y_pred))
        return f.negative(f.sum(wanted * given, self.axis))


mean_absolute_percentage_error = as_function(MeanAbsolutePercentageError)
mean_squared_logarithmic_error = as_function(MeanSquaredLogarithmicError)
log_cosh, poisson, kl_divergence, cosine_similarity = map(
    as_function, (LogCosh, Poisson, KLDivergence, CosineSimilarity)
)
