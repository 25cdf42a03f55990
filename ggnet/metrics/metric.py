"""The base of metrics: each batch gives a few sums on the device, and the host finishes them."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from ggnet.base import names
from ggnet.base.checks import Float32, OptionalText
from ggnet.base.configurable import Configurable, overridden
from ggnet.errors import ArgumentTypeError
from ggnet.function import evaluate
from ggnet.graph import functions as f
from ggnet.graph import targets
from ggnet.graph.tensor import Array, Tensor, as_tensor


def ratio(numerator: Any, denominator: Any) -> Array:
    """0 where the denominator is 0."""
    result = np.zeros(np.shape(denominator))
    np.divide(numerator, denominator, out=result, where=np.not_equal(denominator, 0))
    return result


class Metric(Configurable):
    """The base class. For a metric of your own, give `compile` a function `(y_true, y_pred)` in `gg.ops`."""

    _: KW_ONLY
    name: OptionalText = None
    dtype: Float32 = None

    _family = "metric"
    #: "min" or "max": which way is better.
    _direction: ClassVar[str | None] = None
    #: Whether the statistics of batches simply add up. If not, `_merge` joins them.
    _is_additive: ClassVar[bool] = True
    #: The counts behind what `fit` or `evaluate` reported last, until `update_state` goes on with its own.
    _reported: Array | None = None

    def __post_init__(self) -> None:
        if overridden(type(self), "update_state", "result") or type(self)._statistics is Metric._statistics:
            raise ArgumentTypeError(
                f"{type(self).__name__}: subclasses of Metric with their own state are not supported. "
                "Give `compile` a function (y_true, y_pred) in gg.ops; its mean is reported."
            )
        self.__dict__["name"] = self.name or self._kind
        self._total: Array | None = None

    @property
    def _kind(self) -> str:
        return names.snake_case(type(self).__name__)

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        raise NotImplementedError

    def _expects(self, y_pred: Tensor) -> str | None:
        """Of a classifier: "probabilities" or "logits", or None if either will do."""
        return "probabilities"

    def _merge(self, total: Array, batch: Array) -> Array:
        return np.asarray(total + batch)

    def _result(self, total: Array) -> Any:
        raise NotImplementedError

    def _weights(self, values: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor | None:
        """Each value's weight, with padding at 0."""
        if weight is not None and values.ndim < y_pred.ndim and targets.is_per_element(weight, y_pred):
            weight = f.mean(weight, -1)
        spread = None if weight is None else targets.spread(weight, values, self._kind)
        return targets.combined(spread, targets.mask_for(values, y_pred))

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count these arrays too. `fit` and `evaluate` keep their own counts."""
        weight = None if sample_weight is None else as_tensor(sample_weight)
        true, predicted = targets.floats(y_true, y_pred)
        parts = evaluate(lambda: self._statistics(true, predicted, weight))
        batch = np.concatenate([np.ravel(part) for part in parts], dtype=float)
        self._total, self._reported = batch if self._total is None else self._merge(self._total, batch), None

    def result(self) -> Any:
        """What `fit` or `evaluate` reported last or, if it came later, the value over all that `update_state` saw."""
        total = self._total if self._reported is None else self._reported
        return 0.0 if total is None else self._result(total)

    def reset_state(self) -> None:
        """Forget what was counted."""
        self._total = self._reported = None

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        self.update_state(y_true, y_pred, sample_weight)
        return self.result()
