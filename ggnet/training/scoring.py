"""How a metric follows its output's loss, and the combinations of the two that are almost surely mistakes."""

import numpy as np

from ggnet import losses, metrics
from ggnet.base.warning import warn
from ggnet.graph import functions as f
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Array, Tensor
from ggnet.metrics.means import AccuracyByShape
from ggnet.training.objective import Head, Tracked, ending_of

_SAMPLED_ROWS = 256


def as_seen_by(tracked: Tracked, head: Head, y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The output for one metric: as probabilities if it was named by a string, and without the ignored labels."""
    metric, mask = tracked.metric, y_pred.mask
    is_own_function = isinstance(metric, metrics.MeanMetricWrapper) and metric._built_in_loss is None
    if head.loss is not None and getattr(head.loss, "ignore_class", None) is not None and not is_own_function:
        mask = head.loss._counted(y_true, y_pred, y_pred[..., 0])
    if tracked.is_named and head.gives_logits(ending_of(y_pred)) and metric._expects(y_pred) == "probabilities":
        y_pred = f.sigmoid(y_pred) if isinstance(head.loss, losses.BinaryCrossentropy) else f.softmax(y_pred)
    return with_mask(y_pred, mask)


def _mistake(tracked: Tracked, head: Head, y_pred: Tensor, targets: Array) -> str | None:
    metric, units = tracked.metric, y_pred.shape[-1] if y_pred.ndim > 1 else 1
    expected, is_binary = metric._expects(y_pred), isinstance(head.loss, losses.BinaryCrossentropy)
    gives_logits = head.gives_logits(ending := ending_of(y_pred))
    is_softmax = ending == "softmax" or (gives_logits and not is_binary)
    if gives_logits and expected == "probabilities" and not tracked.is_named:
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
    if isinstance(metric, metrics.BinaryAccuracy) and is_softmax and units > 2:
        return f'scores each of {units} classes by itself, so it is high for any model. Use "accuracy".'
    if is_softmax and units == 2:
        if isinstance(metric, metrics.Precision | metrics.Recall) and metric.class_id is None:
            return "counts both classes of the softmax as positive, which gives the accuracy. Give it class_id=1."
        if isinstance(metric, metrics.AUC):
            return "counts both classes of the softmax as positive. End the model with one unit and a sigmoid."
    compares_bits = isinstance(metric, metrics.BinaryAccuracy) or (isinstance(metric, AccuracyByShape) and units == 1)
    if compares_bits and y_pred.mask is None and not np.isin(targets[:_SAMPLED_ROWS], (0, 1)).all():
        return 'counts a target as right only if it is 0 or 1, and some are neither. For numbers, use "mae".'
    return None


def warn_of_mistakes(head: Head, y_pred: Tensor, targets: Array) -> None:
    if isinstance(head.loss, losses._Crossentropy) and not head.loss.from_logits and ending_of(y_pred) == "linear":
        squash = "sigmoid" if isinstance(head.loss, losses.BinaryCrossentropy) else "softmax"
        warn(
            f"The loss takes probabilities, but the output {head.name!r} ends with no activation. "
            f'End it with "{squash}", or give the loss from_logits=True.'
        )
    for tracked in head.tracked:
        if mistake := _mistake(tracked, head, y_pred, targets):
            warn(f"The metric {tracked.name!r} {mistake}")
