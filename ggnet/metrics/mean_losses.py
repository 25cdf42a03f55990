"""Metrics that are the mean of a loss, and the losses' plain functions."""

from typing import Annotated, Any, ClassVar

from ggnet import losses
from ggnet.base import checks
from ggnet.base.checks import Axes, Flag, Fraction, Integer, OptionalText
from ggnet.base.configurable import fields_of
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import Loss, as_function, counted_by
from ggnet.metrics.means import _Mean
from ggnet.metrics.metric import Metric

__all__ = [
    "BinaryCrossentropy", "CategoricalCrossentropy", "CategoricalHinge", "CosineSimilarity", "Hinge", "KLDivergence",
    "LogCoshError", "MeanAbsolutePercentageError", "MeanSquaredLogarithmicError", "Poisson",
    "SparseCategoricalCrossentropy", "SquaredHinge", "binary_crossentropy", "binary_focal_crossentropy",
    "categorical_crossentropy", "categorical_focal_crossentropy", "categorical_hinge", "hinge", "huber",
    "kl_divergence", "log_cosh", "mean_absolute_error", "mean_absolute_percentage_error", "mean_squared_error",
    "mean_squared_logarithmic_error", "poisson", "sparse_categorical_crossentropy", "squared_hinge",
]  # fmt: skip


class _OfLoss(_Mean):
    """Its own fields are the arguments of its loss."""

    _direction = "min"
    _loss_class: ClassVar[type[Loss]]

    def _loss(self) -> Loss:
        shared = fields_of(type(self)).keys() & fields_of(self._loss_class).keys() - fields_of(Metric).keys()
        return self._loss_class(**{name: getattr(self, name) for name in shared})

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        values: Tensor = self._loss().call(y_true, y_pred)
        return values

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        return counted_by(self._loss(), y_true, y_pred, values)


class MeanAbsolutePercentageError(_OfLoss):
    """The mean of the absolute errors, in percent of the targets."""

    _loss_class = losses.MeanAbsolutePercentageError


class MeanSquaredLogarithmicError(_OfLoss):
    """The mean of the squared errors of `log(1 + y)`."""

    _loss_class = losses.MeanSquaredLogarithmicError


class LogCoshError(_OfLoss):
    """The mean of `log(cosh(error))`."""

    name: OptionalText = "logcosh"
    _loss_class = losses.LogCosh


class Poisson(_OfLoss):
    """The mean of `y_pred - y_true * log(y_pred)`."""

    _loss_class = losses.Poisson


class KLDivergence(_OfLoss):
    """The mean Kullback-Leibler divergence of the outputs from the targets."""

    _loss_class = losses.KLDivergence


class CosineSimilarity(_OfLoss):
    """The mean cosine between target and output. It has the other sign than the loss."""

    axis: Axes = -1
    """The axis or axes along which the vectors lie."""

    _positions, _direction, _loss_class = "name dtype axis", "max", losses.CosineSimilarity

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.negative(super()._values(y_true, y_pred))


class _OfScores(_OfLoss):
    def _expects(self, y_pred: Tensor) -> str | None:
        return None


class Hinge(_OfScores):
    """The mean of the `Hinge` loss."""

    _loss_class = losses.Hinge


class SquaredHinge(_OfScores):
    """The mean of the `SquaredHinge` loss."""

    _loss_class = losses.SquaredHinge


class CategoricalHinge(_OfScores):
    """The mean of the `CategoricalHinge` loss."""

    _loss_class = losses.CategoricalHinge


class _OfCrossentropy(_OfLoss):
    from_logits: Flag = False
    """Whether the outputs are logits, and not probabilities."""

    def _expects(self, y_pred: Tensor) -> str | None:
        return "logits" if self.from_logits else "probabilities"


class BinaryCrossentropy(_OfCrossentropy):
    """The mean cross-entropy for targets from 0 to 1."""

    label_smoothing: Fraction = 0.0
    """The share, from 0 to 1, by which each target is moved towards 0.5."""

    _positions, _loss_class = "name dtype from_logits label_smoothing", losses.BinaryCrossentropy


class CategoricalCrossentropy(_OfCrossentropy):
    """The mean cross-entropy for one-hot targets."""

    label_smoothing: Fraction = 0.0
    """The share of each target, from 0 to 1, that is spread evenly over the classes."""
    axis: Integer = -1
    """The axis of the classes."""

    _positions, _loss_class = "name dtype from_logits label_smoothing axis", losses.CategoricalCrossentropy


class SparseCategoricalCrossentropy(_OfCrossentropy):
    """The mean cross-entropy for integer labels."""

    ignore_class: Annotated[int | None, checks.optional(checks.integer())] = None
    """A label that does not count, such as -1 for padding."""
    axis: Integer = -1
    """The axis of the classes."""

    _positions, _loss_class = "name dtype from_logits ignore_class axis", losses.SparseCategoricalCrossentropy


def _function(cls: type[Loss]) -> Any:
    return as_function(cls, "metrics")


binary_crossentropy = _function(losses.BinaryCrossentropy)
binary_focal_crossentropy = _function(losses.BinaryFocalCrossentropy)
categorical_crossentropy = _function(losses.CategoricalCrossentropy)
categorical_focal_crossentropy = _function(losses.CategoricalFocalCrossentropy)
categorical_hinge = _function(losses.CategoricalHinge)
hinge = _function(losses.Hinge)
huber = _function(losses.Huber)
kl_divergence = _function(losses.KLDivergence)
log_cosh = _function(losses.LogCosh)
mean_absolute_error = _function(losses.MeanAbsoluteError)
mean_absolute_percentage_error = _function(losses.MeanAbsolutePercentageError)
mean_squared_error = _function(losses.MeanSquaredError)
mean_squared_logarithmic_error = _function(losses.MeanSquaredLogarithmicError)
poisson = _function(losses.Poisson)
sparse_categorical_crossentropy = _function(losses.SparseCategoricalCrossentropy)
squared_hinge = _function(losses.SquaredHinge)
