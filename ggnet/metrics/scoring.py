"""How a metric follows its output's loss, and the combinations of the two that are almost surely mistakes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet import losses
from ggnet.base.configurable import overridden
from ggnet.base.warning import warn
from ggnet.graph import functions as f
from ggnet.graph import targets, trace
from ggnet.graph.nonlinear import ending_of
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Array, Tensor
from ggnet.metrics import confusion, means
from ggnet.metrics.means import AccuracyByShape
from ggnet.metrics.metric import Metric, has_own_state

_SAMPLED_ROWS = 256


class Tracked(NamedTuple):
    name: str
    metric: Metric
    is_weighted: bool
    #: Whether a string named it, so that it has no arguments of the user's to keep.
    is_named: bool


class Finisher(NamedTuple):
    """Makes a log of the numbers that each batch reports. They add up, unless it has a `merge`."""

    result: Callable[[Array], Any]
    merge: Callable[[Array, Array], Array] | None = None


def reading_of(result: Callable[[], Any]) -> Finisher:
    return Finisher(lambda _: result())


def update(metric: Metric, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> None:
    """A user's `update_state` need not take weights."""
    metric.update_state(y_true, y_pred, **{} if weight is None else {"sample_weight": weight})


def measured(metric: Metric, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Finisher, list[Tensor]]:
    """As in Keras, the metric's `result` then gives what was logged last."""
    if has_own_state(metric):
        update(metric, y_true, y_pred, weight)
        return reading_of(metric.result), []

    def result(total: Array) -> Any:
        metric._settled()
        vars(metric)["_reported"] = total
        return metric._result(total)

    return Finisher(result, None if metric._is_additive else metric._merge), metric._statistics(y_true, y_pred, weight)


def direction_of(metric: Metric) -> str | None:
    """Which way is better: "min" or "max". A class that was written for Keras says "down" or "up"."""
    if isinstance(metric, means.MeanMetricWrapper) and not metric._direction and metric._built_in_loss:
        return "min"
    return {"down": "min", "up": "max"}.get(str(metric._direction), metric._direction)


def is_on_differences(user: Any) -> bool:
    """Whether a loss or metric stays the same when targets and predictions move together."""
    is_loss = isinstance(user, losses.MeanSquaredError | losses.MeanAbsoluteError | losses.Huber)
    is_metric = isinstance(user, means.MeanSquaredError | means.MeanAbsoluteError | means.R2Score)
    return (is_loss or is_metric) and not overridden(type(user), "call", "update_state")


class Reading(NamedTuple):
    """How an output's loss has taken it. The trace tells, so a loss inside a user's function counts too."""

    #: For logits, the activation that makes probabilities of them.
    link: str | None
    ignored: int | None

    @classmethod
    def of(cls, y_true: Tensor, y_pred: Tensor) -> "Reading":
        """After the losses are traced, and before the metrics are."""
        ignored = (check.ignore for check in trace.current().checks if check.values is y_true)
        return cls(trace.current().logits.get(y_pred), next(ignored, None))

    def for_metric(self, tracked: Tracked, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """The output without the ignored labels and, if a string named the metric, as probabilities."""
        metric, mask = tracked.metric, y_pred.mask
        is_own_function = isinstance(metric, means.MeanMetricWrapper) and metric._built_in_loss is None
        if self.ignored is not None and not is_own_function and y_true.size * y_pred.shape[-1] == y_pred.size:
            kept = f.not_equal(f.reshape(y_true, y_pred.shape[:-1]), self.ignored)
            mask = targets.combined(targets.mask_for(kept, y_pred), kept)
        if tracked.is_named and self.link and metric._expects(y_pred) == "probabilities":
            y_pred = f.sigmoid(y_pred) if self.link == "sigmoid" else f.softmax(y_pred)
        return with_mask(y_pred, mask)


def _mistake(tracked: Tracked, loss: Any, link: str | None, y_pred: Tensor, y: Array) -> str | None:
    metric, units = tracked.metric, y_pred.shape[-1] if y_pred.ndim > 1 else 1
    expected, ending = metric._expects(y_pred), ending_of(y_pred)
    is_binary = link == "sigmoid" or isinstance(loss, losses.BinaryCrossentropy)
    is_softmax = "softmax" in (ending, link)
    if has_own_state(metric):
        return None
    if mistake := metric._mistake(y_pred):
        return mistake
    if link and expected == "probabilities" and not tracked.is_named:
        return (
            "takes probabilities, but the loss has from_logits=True, so it gets logits. Name it by a string, "
            "which follows the loss, or give it from_logits=True or a threshold of 0."
        )
    if expected == "logits" and ending in ("sigmoid", "softmax"):
        return f"has from_logits=True, but the output comes from a {ending}."
    if isinstance(metric, AccuracyByShape) and is_binary and units > 1 and not is_softmax:
        return (
            f"compares only the highest of the {units} outputs, but the loss takes each by itself. "
            'Use "binary_accuracy".'
        )
    if isinstance(metric, means.BinaryAccuracy) and is_softmax and units > 2:
        return f'scores each of {units} classes by itself, so it is high for any model. Use "accuracy".'
    if is_softmax and units == 2:
        if isinstance(metric, confusion.Precision | confusion.Recall) and metric.class_id is None:
            return "counts both classes of the softmax as positive, which gives the accuracy. Give it class_id=1."
        if isinstance(metric, confusion.AUC) and not metric.multi_label:
            return "counts both classes of the softmax as positive. End the model with one unit and a sigmoid."
    compares_bits = isinstance(metric, means.BinaryAccuracy) or (isinstance(metric, AccuracyByShape) and units == 1)
    if compares_bits and y_pred.mask is None and not np.isin(y[:_SAMPLED_ROWS], (0, 1)).all():
        return 'counts a target as right only if it is 0 or 1, and some are neither. For others, use "mae".'
    return None


def warn_of_mistakes(
    name: str, loss: Any, metrics: Sequence[Tracked], link: str | None, y_pred: Tensor, y: Array
) -> None:
    if isinstance(loss, losses.Crossentropy) and not loss.from_logits and ending_of(y_pred) == "linear":
        squash = "sigmoid" if isinstance(loss, losses.BinaryCrossentropy) else "softmax"
        warn(
            f"The loss takes probabilities, but the output {name!r} ends with no activation. "
            f'End it with "{squash}", or give the loss from_logits=True.'
        )
    for tracked in metrics:
        if mistake := _mistake(tracked, loss, link, y_pred, y):
            warn(f"The metric {tracked.name!r} {mistake}")
