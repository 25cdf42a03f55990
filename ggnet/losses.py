"""Keras's losses. Your own is a function `(y_true, y_pred)` in `gg.ops`, or a `Loss` with such a `call`."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks, names
from ggnet.base.checks import Flag, Float32, Fraction, Function, OptionalText, Positive
from ggnet.base.codec import FUNCTIONS
from ggnet.base.configurable import Configurable, look_up, overridden
from ggnet.base.warning import warn
from ggnet.errors import ArgumentTypeError, ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import nn, targets, trace
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.tracing.function import run_or_trace

__all__ = [
    "BinaryCrossentropy", "CategoricalCrossentropy", "Huber", "Loss", "MeanAbsoluteError", "MeanSquaredError",
    "SparseCategoricalCrossentropy", "binary_crossentropy", "categorical_crossentropy", "get", "huber",
    "mae", "mean_absolute_error", "mean_squared_error", "mse",
    "sparse_categorical_crossentropy",
]  # fmt: skip

_EPSILON = 1e-7
_REDUCTIONS = "sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None


class Loss(Configurable):
    """The base class. A subclass defines `call(y_true, y_pred)`, giving one value per row or step."""

    _: KW_ONLY
    reduction: Annotated[str | None, checks.one_of(*_REDUCTIONS)] = "sum_over_batch_size"
    name: OptionalText = None
    dtype: Float32 = None

    _family = "loss"

    def __post_init__(self) -> None:
        self.__dict__["name"] = self.name or self._kind

    @property
    def _kind(self) -> str:
        return names.snake_case(type(self).__name__)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        """The loss of each row, or of each step of a sequence."""
        raise StateError(f"{type(self).__name__} does not define `call`.")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """The reduced loss. On arrays it returns an array."""

        def build() -> Tensor:
            trace.current().met[id(self)] = self
            weight = None if sample_weight is None else as_tensor(sample_weight)
            total, divisor = terms_of(self, as_tensor(y_true), as_tensor(y_pred), weight)
            return f.divide_no_nan(total, divisor) if isinstance(divisor, Tensor) else f.multiply(total, 1 / divisor)

        return run_or_trace(build)

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The weighted values, and the weight of each."""
        values = self.call(targets.loosely_aligned(y_true, y_pred), y_pred)
        if not isinstance(values, Tensor):
            raise ArgumentTypeError(
                f"The loss {self.name!r} must return a tensor made with gg.ops, got {values!r:.100}."
            )
        weight = None if weight is None else targets.spread(weight, values, self._kind)
        return values if weight is None else values * weight, weight

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        return targets.mask_for(values, y_pred)


def terms_of(loss: Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """The loss as a sum and a divisor."""
    y_true, y_pred = targets.floats(y_true, y_pred)
    values, weight = loss._values(y_true, y_pred, weight)
    if (mask := loss._counted(y_true, y_pred, values)) is not None:
        values = values * mask
    if loss.reduction in ("none", None, "sum"):
        return f.sum(values) if loss.reduction == "sum" else values, 1
    counts = targets.combined(mask, weight if loss.reduction == "mean_with_sample_weight" else None)
    return f.sum(values), values.size if counts is None else f.sum(counts)


def counted_by(loss: Loss, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
    """1 for each of the loss's values that counts; None if all do."""
    return loss._counted(y_true, y_pred, values)


class _Function(Loss):
    function: Function

    @property
    def _kind(self) -> str:
        return getattr(self.function, "__name__", "loss")

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self.function(y_true, y_pred)


class _Elementwise(Loss):
    """A loss with a term per output element, so that weights may be per element too."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise NotImplementedError

    def _over_last_axis(self, elements: Tensor) -> Tensor:
        return f.mean(elements, -1) if elements.ndim > 1 else elements

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return run_or_trace(lambda: self._over_last_axis(self._elements(*targets.floats(y_true, y_pred))))

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if weight is None or not targets.is_per_element(weight, y_pred) or overridden(type(self), "call"):
            return super()._values(y_true, y_pred, weight)
        weight = targets.spread(weight, y_pred, self._kind)
        return self._over_last_axis(self._elements(y_true, y_pred) * weight), f.mean(weight, -1)

    def _error(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.subtract(y_pred, targets.aligned(y_true, y_pred, self._kind))


class MeanSquaredError(_Elementwise):
    """The mean of the squared errors."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.square(self._error(y_true, y_pred))


class MeanAbsoluteError(_Elementwise):
    """The mean of the absolute errors."""

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.abs(self._error(y_true, y_pred))


class Huber(_Elementwise):
    """Half the squared error up to `delta`, and linear beyond."""

    delta: Positive = 1.0

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        size = f.abs(self._error(y_true, y_pred))
        is_far = size > self.delta
        inner = size * (1 - is_far) + self.delta * is_far
        return f.multiply(inner, size - 0.5 * inner)


class Crossentropy(Loss):
    from_logits: Flag = False
    _: KW_ONLY
    axis: Annotated[int, checks.one_of(-1)] = -1

    def _logits(self, y_pred: Tensor, activation: str) -> Tensor | None:
        """Behind a softmax or sigmoid the logits are used, which stay exact where probabilities saturate."""
        if activation == "softmax" and y_pred.shape[-1:] in ((), (1,)):
            raise ShapeError(
                f"{self._kind} needs an output with two or more classes, got the shape {y_pred.shape}. "
                "For one unit, use a sigmoid and binary_crossentropy."
            )
        logits = logits_behind(y_pred, activation)
        if self.from_logits and logits is not None:
            warn(f"{self._kind} has from_logits=True, but the output comes from a {activation}.")
        elif self.from_logits:
            trace.current().logits[y_pred] = activation
        return y_pred if self.from_logits else logits


def _clipped(probabilities: Tensor) -> Tensor:
    return f.clip(probabilities, _EPSILON, 1 - _EPSILON)


def _log_normalized(scores: Tensor) -> Tensor:
    return f.log(_clipped(scores / f.sum(scores, -1, True)))


class BinaryCrossentropy(Crossentropy, _Elementwise):
    """Cross-entropy for targets from 0 to 1, with each output unit on its own."""

    label_smoothing: Fraction = 0.0

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y = targets.probabilities(y_true, y_pred, self._kind) * (1 - self.label_smoothing) + self.label_smoothing / 2
        if (logits := self._logits(y_pred, "sigmoid")) is not None:
            return f.add(y * f.softplus(-logits), (1 - y) * f.softplus(logits))
        return f.negative(y * f.log(_clipped(y_pred)) + (1 - y) * f.log(1 - _clipped(y_pred)))


class CategoricalCrossentropy(Crossentropy, _Elementwise):
    """Cross-entropy for one-hot targets, or for probabilities of classes."""

    label_smoothing: Fraction = 0.0

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        logits, smoothing = self._logits(y_pred, "softmax"), self.label_smoothing
        y = targets.probabilities(y_true, y_pred, self._kind) * (1 - smoothing) + smoothing / y_pred.shape[-1]
        return f.multiply(-y, _log_normalized(y_pred) if logits is None else f.log_softmax(logits))

    def _over_last_axis(self, elements: Tensor) -> Tensor:
        return f.sum(elements, -1)


class SparseCategoricalCrossentropy(Crossentropy):
    """Cross-entropy for integer labels. Labels equal to `ignore_class` do not count."""

    ignore_class: Annotated[int | None, checks.optional(checks.integer())] = None

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return run_or_trace(lambda: self._per_label(*targets.floats(y_true, y_pred)))

    def _per_label(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        logits = self._logits(y_pred, "softmax")
        labels = targets.labels(y_true, y_pred, self._kind, self.ignore_class)
        values = nn.sparse_crossentropy(_log_normalized(y_pred) if logits is None else logits, labels)
        return values if self.ignore_class is None else f.multiply(values, f.not_equal(labels, self.ignore_class))

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        kept = None if self.ignore_class is None else f.not_equal(f.reshape(y_true, values.shape), self.ignore_class)
        return targets.combined(super()._counted(y_true, y_pred, values), kept)


_BY_NAME: dict[str, type[Loss]] = {"mse": MeanSquaredError, "mae": MeanAbsoluteError}


def _as_function(cls: type[Loss]) -> Callable[..., Any]:
    def function(y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        return cls(*args, **kwargs).call(y_true, y_pred)

    name = function.__name__ = function.__qualname__ = names.snake_case(cls.__name__)
    function.__doc__ = f"`{cls.__name__}` for each row, not yet reduced."
    _BY_NAME[name], FUNCTIONS[f"losses.{name}"] = cls, function
    return function


mean_squared_error, mean_absolute_error, huber = map(_as_function, (MeanSquaredError, MeanAbsoluteError, Huber))
binary_crossentropy, categorical_crossentropy = map(_as_function, (BinaryCrossentropy, CategoricalCrossentropy))
sparse_categorical_crossentropy = _as_function(SparseCategoricalCrossentropy)
mse, mae = mean_squared_error, mean_absolute_error


def is_named(function: Any) -> bool:
    """Whether it is one of the functions above."""
    return FUNCTIONS.get(f"losses.{getattr(function, '__name__', '')}", get) is function


def get(identifier: Any) -> Loss:
    """The `Loss` for a name or a function. A `Loss` is returned as it is."""
    if is_named(identifier):
        identifier = identifier.__name__
    if isinstance(identifier, str):
        identifier = look_up(identifier, _BY_NAME, "loss")()
    if isinstance(identifier, Loss):
        if overridden(type(identifier), "__call__"):
            raise ArgumentTypeError(f"{type(identifier).__name__} must define `call`, not `__call__`.")
        return identifier
    if isinstance(identifier, type) or not callable(identifier):
        raise ArgumentTypeError(f"A loss is a name, a function or a Loss such as Huber(), got {identifier!r:.100}.")
    return _Function(checks.checked("compile", "loss", identifier, checks.function_of_targets))
