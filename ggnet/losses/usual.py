"""The losses that most models use: errors and cross-entropies."""

from dataclasses import KW_ONLY
from typing import Annotated

from ggnet.base import checks
from ggnet.base.checks import Flag, Fraction, Integer, Positive
from ggnet.base.warning import warn
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn, targets, trace
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import EPSILON, Elementwise, Formula, as_function


class MeanSquaredError(Elementwise):
    """The mean of `(y_pred - y_true) ** 2` over the last axis. Its short name is "mse".

    Example:
        >>> float(gg.losses.MeanSquaredError()([[0.0, 0.0]], [[1.0, 3.0]]))
        5.0
    """

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.square(self._error(y_true, y_pred))


class MeanAbsoluteError(Elementwise):
    """The mean of `abs(y_pred - y_true)` over the last axis. Its short name is "mae"."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.abs(self._error(y_true, y_pred))


class Huber(Elementwise):
    """Half the squared error up to `delta`, and linear beyond, as a mean over the last axis.

    Example:
        >>> gg.losses.Huber(reduction=None)([[0.0], [0.0]], [[0.5], [3.0]]).tolist()
        [0.125, 2.5]
    """

    delta: Positive = 1.0
    """The size of the error from which the loss grows linearly, so that outliers matter less."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        size = f.abs(self._error(y_true, y_pred))
        is_far = size > self.delta
        inner = size * (1 - is_far) + self.delta * is_far
        return f.multiply(inner, size - 0.5 * inner)


class Crossentropy(Formula):
    from_logits: Flag = False
    """Whether the outputs are logits, from a last layer with no activation, and not probabilities. Behind a softmax on
    the last axis or a sigmoid, the logits are used anyway, which stay exact where probabilities saturate."""
    _: KW_ONLY
    axis: Integer = -1
    """The axis of the classes or, in a binary loss, of the units that are averaged."""

    _positions = "axis reduction name dtype"

    @property
    def _axis(self) -> int:
        return self.axis

    def _is_last(self, y_pred: Tensor) -> bool:
        return not y_pred.ndim or tuple(axes_of(self.axis, y_pred.ndim)) == (y_pred.ndim - 1,)

    def _logits(self, y_pred: Tensor, activation: str) -> Tensor | None:
        """Behind a softmax or sigmoid the logits are used, which stay exact where probabilities saturate."""
        is_last = self._is_last(y_pred)
        if activation == "softmax" and (not y_pred.ndim or y_pred.shape[self.axis] == 1):
            raise ShapeError(
                f"{self._kind} needs an output with two or more classes, got the shape {y_pred.shape}. "
                "For one unit, use a sigmoid and binary_crossentropy."
            )
        if activation == "softmax" and not is_last:
            # The search for logits, and the metrics that follow a loss, know only of the last axis.
            return y_pred if self.from_logits else None
        logits = logits_behind(y_pred, activation)
        if self.from_logits and logits is not None:
            warn(f"{self._kind} has from_logits=True, but the output comes from a {activation}.")
        elif self.from_logits:
            trace.current().logits[y_pred] = activation
        return y_pred if self.from_logits else logits


def _clipped(probabilities: Tensor) -> Tensor:
    return f.clip(probabilities, EPSILON, 1 - EPSILON)


def _log_normalized(scores: Tensor, axis: int) -> Tensor:
    return f.log(_clipped(f.divide_no_nan(scores, f.sum(scores, axis, True))))


class BinaryCrossentropy(Crossentropy, Elementwise):
    """Cross-entropy for targets from 0 to 1, with each output unit on its own. Its short name is "bce".

    Shapes:
        y_true: (batch, ..., units); for one unit, also without that axis
        y_pred: (batch, ..., units)

    Example:
        >>> round(float(gg.losses.BinaryCrossentropy(from_logits=True)([1.0], [[0.0]])), 3)
        0.693
    """

    label_smoothing: Fraction = 0.0
    """The share, from 0 to 1, by which each target is moved towards 0.5."""

    def _smoothed(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y = targets.probabilities(y_true, y_pred, self._kind)
        return f.add(y * (1 - self.label_smoothing), self.label_smoothing / 2)

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y = self._smoothed(y_true, y_pred)
        if (logits := self._logits(y_pred, "sigmoid")) is not None:
            return f.add(y * f.softplus(-logits), (1 - y) * f.softplus(logits))
        return f.negative(y * f.log(_clipped(y_pred)) + (1 - y) * f.log(1 - _clipped(y_pred)))


class CategoricalCrossentropy(Crossentropy, Elementwise):
    """Cross-entropy for one-hot targets, or for probabilities of classes.

    Shapes:
        y_true: (batch, ..., classes)
        y_pred: (batch, ..., classes), with two classes or more
    """

    label_smoothing: Fraction = 0.0
    """The share of each target, from 0 to 1, that is spread evenly over the classes."""

    def _targets_and_logs(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        logits, smoothing = self._logits(y_pred, "softmax"), self.label_smoothing
        # As in Keras, the smoothing is shared out by the size of the last axis, whatever `axis` is.
        y = targets.probabilities(y_true, y_pred, self._kind) * (1 - smoothing) + smoothing / y_pred.shape[-1]
        return y, _log_normalized(y_pred, self.axis) if logits is None else f.log_softmax(logits, self.axis)

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y, logs = self._targets_and_logs(y_true, y_pred)
        return f.multiply(-y, logs)

    def _joined(self, elements: Tensor) -> Tensor:
        return f.sum(elements, self.axis)


class SparseCategoricalCrossentropy(Crossentropy):
    """Cross-entropy for integer labels, which count the classes from 0. One out of range raises.

    Shapes:
        y_true: (batch, ...), or with a last axis of size 1
        y_pred: (batch, ..., classes), with two classes or more

    Example:
        >>> round(float(gg.losses.SparseCategoricalCrossentropy()([2], [[0.25, 0.25, 0.5]])), 3)
        0.693
    """

    ignore_class: Annotated[int | None, checks.optional(checks.integer())] = None
    """A label that does not count, such as -1 for padding. Compiled metrics leave it out too, except your own
    functions."""

    _positions = "reduction axis name dtype"
    _takes_labels = True

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        logits = self._logits(y_pred, "softmax")
        logits = _log_normalized(y_pred, self.axis) if logits is None else logits
        if not self._is_last(y_pred):
            is_column = y_true.ndim == y_pred.ndim and y_true.shape[self.axis] == 1
            y_true, logits = f.squeeze(y_true, self.axis) if is_column else y_true, f.moveaxis(logits, self.axis, -1)
        labels = targets.labels(y_true, logits, self._kind, self.ignore_class)
        values = nn.sparse_crossentropy(logits, labels)
        return values if self.ignore_class is None else f.multiply(values, f.not_equal(labels, self.ignore_class))

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        kept = None if self.ignore_class is None else f.not_equal(f.reshape(y_true, values.shape), self.ignore_class)
        return targets.combined(super()._counted(y_true, y_pred, values), kept)


# Programs rely on these giving a value for each number of a vector.
mean_squared_error = as_function(MeanSquaredError, keeps_vectors=True)
mean_absolute_error = as_function(MeanAbsoluteError, keeps_vectors=True)
huber = as_function(Huber, keeps_vectors=True)
binary_crossentropy = as_function(BinaryCrossentropy, keeps_vectors=True)
categorical_crossentropy = as_function(CategoricalCrossentropy)
sparse_categorical_crossentropy = as_function(SparseCategoricalCrossentropy)
