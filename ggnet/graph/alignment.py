"""Connectionist temporal classification: the probability of a label sequence, summed over its alignments in time."""

from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import targets, trace
from ggnet.graph.control import scan
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = ["ctc_loss"]

#: The logarithm of a probability of 0. It is finite, as in Keras, and so is the loss of labels that cannot fit.
_NEVER = -1e5


def ctc_loss(target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0) -> Tensor:
    """For each row, minus the log probability of the first `target_length` labels of `target`.

    `output` has logits of shape (batch, steps, classes), of which the first `output_length` steps count. The class
    `mask_index` is the blank.
    """
    labels, logits, *lengths = targets.floats(target, output, target_length, output_length)
    require_sequences(labels, logits)
    if any(x.shape not in (logits.shape[:1], (logits.shape[0], 1)) for x in lengths):
        raise ShapeError(
            f"ctc_loss: `target_length` and `output_length` need one number for each of {logits.shape[0]} rows, "
            f"got the shapes {lengths[0].shape} and {lengths[1].shape}."
        )
    for name, length, most in zip(("target", "output"), lengths, (labels.shape[1], logits.shape[1]), strict=True):
        trace.current().checks.append(trace.RangeCheck(length, most + 1, f"values of `{name}_length`"))
    blank = checks.checked("ctc_loss", "mask_index", mask_index, checks.integer(0, logits.shape[2] - 1))
    counts, steps = (f.reshape(x, (-1, 1)) for x in lengths)
    return aligned_loss(labels, logits, counts, f.arange(logits.shape[1]) < steps, blank)


def require_sequences(labels: Tensor, logits: Tensor) -> None:
    if (labels.ndim, logits.ndim) != (2, 3) or labels.shape[0] != logits.shape[0]:
        raise ShapeError(
            "CTC needs labels of shape (batch, length) and logits of shape (batch, steps, classes), "
            f"got {labels.shape} and {logits.shape}."
        )


def aligned_loss(labels: Tensor, logits: Tensor, counts: Tensor, is_real: Tensor | None, blank: int) -> Tensor:
    """The forward recursion of Graves et al. (2006). `counts` is a column; `is_real` marks the steps that count."""
    (rows, length), (steps, classes) = labels.shape, logits.shape[1:]
    labels = f.where(f.arange(length) < counts, labels, blank)
    trace.current().checks.append(trace.RangeCheck(labels, classes, f"labels for an output of {classes} classes"))
    # The states are the labels, with a blank before, between and behind them.
    blanks, size = f.full((rows, length), blank), 2 * length + 1
    states = f.concatenate([f.reshape(f.stack([blanks, labels], -1), (rows, -1)), blanks[:, :1]], 1)
    emitted = f.matmul(f.log_softmax(logits), f.swapaxes(f.one_hot(states, classes), 1, 2))

    def shifted(x: Tensor, by: int) -> Tensor:
        return f.concatenate([f.full((rows, by), _NEVER), x[:, :-by]], 1)

    # Only a blank between two different labels may be skipped.
    toll = f.where(f.equal(states, shifted(states, 2)), _NEVER, 0.0)

    def step(before: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        arriving = f.logsumexp(f.stack([before, shifted(before, 1), shifted(before, 2) + toll]), 0)
        return f.where(now[1], arriving + now[0], before), None

    start = f.broadcast_to(as_tensor(np.where(np.arange(size), _NEVER, 0.0)), (rows, size))
    is_real = f.ones((rows, steps)) if is_real is None else is_real
    last, _ = scan(step, start, (f.swapaxes(emitted, 0, 1), f.expand_dims(f.transpose(is_real), -1)))
    is_end = f.abs(f.arange(size) - (2 * counts - 0.5)) < 1
    return f.negative(f.logsumexp(f.where(is_end, last, -np.inf), -1))
