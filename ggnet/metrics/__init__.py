"""Keras's metrics. Each covers a whole epoch, and leaves out padding."""

from typing import Any

from ggnet import losses
from ggnet.base import checks, names
from ggnet.base.configurable import look_up
from ggnet.errors import ArgumentTypeError
from ggnet.metrics.confusion import AUC, F1Score, Precision, Recall
from ggnet.metrics.means import (
    AccuracyByShape,
    BinaryAccuracy,
    CategoricalAccuracy,
    Mean,
    MeanAbsoluteError,
    MeanMetricWrapper,
    MeanSquaredError,
    R2Score,
    RootMeanSquaredError,
    SparseCategoricalAccuracy,
    SparseTopKCategoricalAccuracy,
    Sum,
    TopKCategoricalAccuracy,
)
from ggnet.metrics.metric import Metric

__all__ = [
    "AUC", "BinaryAccuracy", "CategoricalAccuracy", "F1Score", "Mean", "MeanAbsoluteError", "MeanMetricWrapper",
    "MeanSquaredError", "Metric", "Precision", "R2Score", "Recall", "RootMeanSquaredError",
    "SparseCategoricalAccuracy", "SparseTopKCategoricalAccuracy", "Sum", "TopKCategoricalAccuracy", "get",
]  # fmt: skip

_BY_NAME: dict[str, Any] = {
    **{
        names.snake_case(name): globals()[name]
        for name in __all__
        if name not in ("Metric", "Mean", "MeanMetricWrapper", "Sum", "get")
    },
    **{name: getattr(losses, name) for name in losses.__all__ if name.endswith("_crossentropy")},
    "accuracy": AccuracyByShape,
    "acc": AccuracyByShape,
    "mae": MeanAbsoluteError,
    "mse": MeanSquaredError,
    "rmse": RootMeanSquaredError,
}


def get(identifier: Any) -> Metric:
    """The `Metric` for a name or a function. A `Metric` is returned as it is."""
    if isinstance(identifier, str):
        found = look_up(identifier, _BY_NAME, "metric")
        identifier = found(name=identifier) if isinstance(found, type) else found
    if isinstance(identifier, Metric):
        return identifier
    if isinstance(identifier, type) or not callable(identifier):
        raise ArgumentTypeError(f"A metric is a name, a function or a Metric such as AUC(), got {identifier!r:.100}.")
    return MeanMetricWrapper(checks.checked("compile", "metrics", identifier, checks.function_of_targets))
