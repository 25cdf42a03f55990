"""Metrics that are the mean of a value per row or element, and R²."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, Function, Natural, Number, OptionalText
from ggnet.base.configurable import fields_of, overridden
from ggnet.base.watching import runs_users_code
from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import noise, targets, trace
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Array, Tensor, as_tensor
from ggnet.losses.loss import Loss, class_behind, counted_by
from ggnet.metrics.metric import Metric, ratio


class _Mean(Metric):
    _positions = "name dtype"

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise NotImplementedError

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        values = self._values(y_true, y_pred)
        weight = targets.combined(self._weights(values, y_pred, weight), self._counted(y_true, y_pred, values))
        if weight is None:
            # One value for a whole batch counts once for each of its rows.
            count = 1 if values.ndim else math.prod(y_pred.shape[:1])
            return [f.sum(values) * count, f.full((), values.size * count)]
        return [f.sum(values * weight), f.sum(weight)]

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        return None

    def _result(self, total: Array) -> Any:
        return float(total[0] / total[1]) if total[1] else 0.0

    def _totals(self) -> list[Tensor]:
        """In a trace: the sum and its weight, over the earlier runs and this one so far."""

        def fill(out: Array, _: Any) -> None:
            out[:] = 0 if (total := self._settled()) is None else total

        return f.unstack(noise.feed((2,), fill) + self._ledger(2))

    def _traced_result(self) -> Tensor:
        return f.divide_no_nan(*self._totals())


class Mean(_Mean):
    """The weighted mean of all the values that it is given, such as the losses of a `train_step`.

    Its `update_state` takes `(values, sample_weight=None)`.

    Example:
        >>> mean = gg.metrics.Mean()
        >>> mean.update_state([1.0, 2.0])
        >>> mean.update_state(6.0)
        >>> mean.result()
        3.0
    """

    name: OptionalText = "mean"

    def update_state(self, values: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        """Count these `values` too. `sample_weight` has a weight for each of them, or for each row."""

        def statistics() -> list[Tensor]:
            (x,) = targets.floats(values)
            weight = self._weight_of_one() if sample_weight is None and not x.ndim else sample_weight
            if weight is None:
                return [f.sum(x), f.full((), x.size)]
            weight = as_tensor(weight)
            weight = targets.spread(weight, x, self._kind) if x.ndim else f.mean(weight)
            return [f.sum(x * weight), f.sum(weight)]

        self._count(statistics)

    def _weight_of_one(self) -> float | None:
        """One number for a batch that ranks share is the mean of theirs."""
        return sharing.share if (sharing := trace.current().sharing) else None


class Sum(Mean):
    """The weighted sum of all the values that it is given. Its `update_state` takes `(values, sample_weight=None)`."""

    name: OptionalText = "sum"

    def _weight_of_one(self) -> None:
        return None

    def _result(self, total: Array) -> Any:
        return float(total[0])

    def _traced_result(self) -> Tensor:
        return self._totals()[0]


class MeanMetricWrapper(_Mean):
    """The mean of what `fn(y_true, y_pred, **kwargs)` gives. `compile` wraps a plain function in one by itself.

    Args:
        name: Its key in the logs. None means the name of `fn`.
        **kwargs: Further arguments for `fn`.
    """

    fn: Function
    """A function in `gg.ops` that gives a value for each row, or a `Loss`."""
    _keywords: Mapping[str, Any] = {}

    def __init__(self, fn: Any = None, name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        fields = {key: kwargs.pop(key) for key in fields_of(type(self)) if key in kwargs}
        super().__init__(fn=fn, name=name, dtype=dtype, **fields)
        vars(self)["_keywords"] = kwargs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **({} if overridden(type(self), "__init__") else self._keywords)}

    @property
    def _kind(self) -> str:
        return getattr(self.fn, "__name__", None) or getattr(self.fn, "name", None) or "metric"

    @property
    def _built_in_loss(self) -> Loss | None:
        """None for a user's own code."""
        loss = cls(**self._keywords) if (cls := class_behind(self.fn)) else self.fn
        return loss if isinstance(loss, Loss) and not runs_users_code(loss) else None

    def _expects(self, y_pred: Tensor) -> str | None:
        if (loss := self._built_in_loss) is None:
            return None
        return "logits" if getattr(loss, "from_logits", False) else "probabilities"

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        loss = self._built_in_loss or self.fn
        return counted_by(loss, y_true, y_pred, values) if isinstance(loss, Loss) else None

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        loss, y = self._built_in_loss or self.fn, targets.loosely_aligned(y_true, y_pred)
        values = loss.call(y, y_pred) if isinstance(loss, Loss) else self.fn(y, y_pred, **self._keywords)
        if not isinstance(values, Tensor):
            raise ArgumentTypeError(
                f"The metric {self.name!r} must return a tensor made with gg.ops, got {values!r:.100}."
            )
        return values


class MeanSquaredError(_Mean):
    """The mean of the squared errors. Its short name is "mse"."""

    _direction = "min"

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.square(y_pred - targets.aligned(y_true, y_pred, self._kind))


class RootMeanSquaredError(MeanSquaredError):
    """The root of the mean squared error over all rows. Its short name is "rmse"."""

    def _result(self, total: Array) -> Any:
        return float(np.sqrt(super()._result(total)))

    def _traced_result(self) -> Tensor:
        return f.sqrt(super()._traced_result())


class MeanAbsoluteError(_Mean):
    """The mean of the absolute errors. Its short name is "mae"."""

    _direction = "min"

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.abs(y_pred - targets.aligned(y_true, y_pred, self._kind))


class _Accuracy(_Mean):
    _direction = "max"

    def _expects(self, y_pred: Tensor) -> str | None:
        return None


class BinaryAccuracy(_Accuracy):
    """How often `y_pred > threshold` equals the target, which is 0 or 1. Each output unit counts by itself."""

    threshold: Number = 0.5
    """An output above it means 1. For logits, use 0."""

    _positions = "name threshold"

    def _expects(self, y_pred: Tensor) -> str | None:
        return "probabilities" if 0 < self.threshold < 1 else None

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.equal(y_pred > self.threshold, targets.aligned(y_true, y_pred, self._kind))


class CategoricalAccuracy(_Accuracy):
    """How often the highest output is the one-hot target's class."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.equal(f.argmax(y_pred, -1), f.argmax(targets.aligned(y_true, y_pred, self._kind), -1))


class SparseCategoricalAccuracy(_Accuracy):
    """How often the highest output is the integer label.

    Example:
        >>> gg.metrics.SparseCategoricalAccuracy()([1, 1], [[0.2, 0.8], [0.6, 0.4]])
        0.5
    """

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.equal(f.argmax(y_pred, -1), targets.labels(y_true, y_pred, self._kind))


class AccuracyByShape(_Accuracy):
    """What "accuracy" means: binary for one unit, sparse for integer labels, otherwise categorical."""

    def _expects(self, y_pred: Tensor) -> str | None:
        return "probabilities" if y_pred.shape[1:][-1:] in ((), (1,)) else None

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if y_pred.ndim == 1 or y_pred.shape[-1] == 1:
            return BinaryAccuracy()._values(y_true, y_pred)
        is_sparse = y_true.ndim < y_pred.ndim or y_true.shape[-1] == 1
        return (SparseCategoricalAccuracy if is_sparse else CategoricalAccuracy)()._values(y_true, y_pred)


class TopKCategoricalAccuracy(_Accuracy):
    """How often the one-hot target's class is among the `k` highest outputs."""

    k: Count = 5
    """How many of the best classes count as a hit."""

    def _labels(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.argmax(targets.aligned(y_true, y_pred, self._kind), -1)

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y_pred = p.unary("finite", y_pred)
        own = f.sum(y_pred * f.one_hot(self._labels(y_true, y_pred), y_pred.shape[-1]), -1, True)
        return f.less(f.sum(y_pred > own, -1), self.k)


class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """How often the integer label is among the `k` highest outputs."""

    from_sorted_ids: Flag = False
    """Whether the outputs are no scores but ids, with the best first."""

    _positions = "name dtype from_sorted_ids"

    def _labels(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return targets.labels(y_true, y_pred, self._kind)

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if not self.from_sorted_ids:
            return super()._values(y_true, y_pred)
        if not y_pred.ndim or y_true.shape not in (rows := y_pred.shape[:-1], (*rows, 1)):
            raise ShapeError(f"{self._kind}: labels of shape {y_true.shape} do not fit ids of shape {y_pred.shape}.")
        return f.any(f.equal(f.reshape(y_true, (*rows, 1)), y_pred[..., : self.k]), -1)


class R2Score(Metric):
    """The coefficient of determination over all rows: 1 for a perfect fit, and 0 for one as good as the mean."""

    class_aggregation: Annotated[str | None, checks.one_of("uniform_average", "variance_weighted_average", None)] = (
        "uniform_average"
    )
    """How the scores of the output units are joined: "uniform_average", "variance_weighted_average", or None for an
    array with each one's own."""
    num_regressors: Natural = 0
    """The number of predictors, for the adjusted score. With 0, or too few rows, it is not adjusted."""
    name: OptionalText = "r2_score"
    _positions = "dtype"
    _direction = "max"
    # Squares are taken about each batch's own mean: raw sums of squares cancel in float32.
    _is_additive = False

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        y_true = targets.aligned(y_true, y_pred, self._kind)
        weight = self._weights(y_pred, y_pred, weight)
        columns = y_pred.shape[-1] if y_pred.ndim > 1 else 1
        y, error, w = (
            f.reshape(x, (-1, columns))
            for x in (y_true, y_pred - y_true, f.ones_like(y_true) if weight is None else weight)
        )
        mean = f.divide_no_nan(f.sum(y * w, 0), f.sum(w, 0))
        real = targets.mask_for(y_pred, y_pred)
        rows = f.full((columns,), y.shape[0]) if real is None else f.sum(f.reshape(real, y.shape), 0)
        return [rows, f.sum(w, 0), mean, f.sum(f.square(y - mean) * w, 0), f.sum(error * error * w, 0)]

    def _merge(self, total: Array, batch: Array) -> Array:
        old, new = total.reshape(5, -1), batch.reshape(5, -1)
        merged = old + new
        share, shift = ratio(new[1], merged[1]), new[2] - old[2]
        merged[2] = old[2] + shift * share
        merged[3] += shift**2 * old[1] * share
        return np.ravel(merged)

    def _result(self, total: Array) -> Any:
        rows, _, _, spread, errors = total.reshape(5, -1)
        scores = np.where(spread > 0, 1 - ratio(errors, spread), errors == 0)
        if 0 < self.num_regressors < rows[0] - 1:
            scores = 1 - (1 - scores) * (rows - 1) / (rows - self.num_regressors - 1)
        if self.class_aggregation is None:
            return scores
        is_weighted = self.class_aggregation == "variance_weighted_average" and spread.any()
        return float(np.average(scores, weights=spread if is_weighted else None))
