"""Keras's metrics. Each covers a whole epoch, and leaves out padding."""

import importlib
from typing import TYPE_CHECKING, Any

from ggnet import losses
from ggnet.base import checks, later, names, serializing
from ggnet.base.configurable import look_up
from ggnet.errors import ArgumentTypeError
from ggnet.losses.loss import class_behind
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

if TYPE_CHECKING:
    from ggnet.metrics.agreements import *  # noqa: F403
    from ggnet.metrics.iou import *  # noqa: F403
    from ggnet.metrics.mean_losses import *  # noqa: F403
    from ggnet.metrics.older_metrics import *  # noqa: F403
    from ggnet.metrics.operating_points import *  # noqa: F403

__all__ = [
    "AUC", "BinaryAccuracy", "CategoricalAccuracy", "F1Score", "Mean", "MeanAbsoluteError", "MeanMetricWrapper",
    "MeanSquaredError", "Metric", "Precision", "R2Score", "Recall", "RootMeanSquaredError", "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy", "Sum", "TopKCategoricalAccuracy", "deserialize", "get", "serialize",
]  # fmt: skip

_LATER = [f"ggnet.metrics.{name}" for name in ("agreements", "iou", "mean_losses", "operating_points")]
_USUAL: dict[str, Any] = {
    **{
        names.snake_case(name): globals()[name]
        for name in __all__
        if name[0].isupper() and name not in ("Metric", "Mean", "MeanMetricWrapper", "Sum")
    },
    "accuracy": AccuracyByShape,
    "acc": AccuracyByShape,
    "mae": MeanAbsoluteError,
    "mse": MeanSquaredError,
    "rmse": RootMeanSquaredError,
}


def _by_name() -> dict[str, Any]:
    """The classes of metrics, and of the losses that have none."""
    modules = map(importlib.import_module, _LATER)
    own = {names.snake_case(name): getattr(x, name) for x in modules for name in x.__all__ if name[0].isupper()}
    own |= {short: own[name] for short, name in losses.ALIASES.items() if name in own}
    return losses.by_name() | own | _USUAL


def get(identifier: Any) -> Metric:
    """The `Metric` for `identifier`: a name such as "auc", a function `(y_true, y_pred)`, or what `serialize` gave.

    A `Metric` is returned as it is. The name "accuracy" goes by the shapes: binary for one unit, sparse for integer
    labels, and otherwise categorical.
    """
    identifier = serializing.revived(identifier, "metric")
    if isinstance(identifier, str):
        cls = _USUAL.get(identifier) or look_up(identifier, _by_name(), "metric")
        identifier = cls(name=identifier) if issubclass(cls, Metric) else MeanMetricWrapper(cls(), identifier)
    elif (cls := class_behind(identifier)) and issubclass(cls, Metric):
        identifier = cls()
    if isinstance(identifier, Metric):
        return identifier
    if isinstance(identifier, type) or not callable(identifier):
        raise ArgumentTypeError(f"A metric is a name, a function or a Metric such as AUC(), got {identifier!r:.100}.")
    return MeanMetricWrapper(checks.checked("compile", "metrics", identifier, checks.function_of_targets))


serialize, deserialize = serializing.for_module("metric", get)
later.serve(globals(), *_LATER, "ggnet.metrics.older_metrics")
