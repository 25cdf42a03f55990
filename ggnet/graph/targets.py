"""Lining up targets, weights and masks with predictions, for losses and metrics."""

from typing import Any

from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.primitives import as_float, unreshaped
from ggnet.graph.tensor import Tensor, as_tensor


def floats(*values: Any) -> list[Tensor]:
    """As in Keras, losses and metrics compute in float32 whatever they are given."""
    return [as_float(as_tensor(x)) for x in values]


def loosely_aligned(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Targets (n,) for predictions (n, 1) mean (n, 1), and the other way round."""
    is_same = (*y_true.shape, 1) == y_pred.shape or y_true.shape == (*y_pred.shape, 1)
    return f.reshape(y_true, y_pred.shape) if is_same else y_true


def aligned(y_true: Tensor, y_pred: Tensor, owner: str) -> Tensor:
    """Targets in the shape of the predictions. Broadcasting them would hide a mistake."""
    if loosely_aligned(y_true, y_pred).shape != y_pred.shape:
        are_labels = y_pred.ndim and y_true.size * y_pred.shape[-1] == y_pred.size and "categorical" in owner
        hint = f" For integer labels, use sparse_{owner}." if are_labels else ""
        raise ShapeError(
            f"{owner}: the targets have the shape {y_true.shape}, but the output has {y_pred.shape}.{hint}"
        )
    return loosely_aligned(y_true, y_pred)


def labels(y_true: Tensor, y_pred: Tensor, owner: str, ignore: int | None = None) -> Tensor:
    """Class numbers, in the shape of the predictions without their last axis."""
    rows = y_pred.shape[:-1]
    if y_true.shape not in (rows, (*rows, 1)):
        hint = f" For one-hot labels, use {owner.removeprefix('sparse_')}." if y_true.shape == y_pred.shape else ""
        raise ShapeError(
            f"{owner}: the labels have the shape {y_true.shape}, but an output of {y_pred.shape} needs {rows}.{hint}"
        )
    if not any(check.values is y_true for check in trace.current().checks):
        what = f"labels for an output of {y_pred.shape[-1]} classes"
        trace.current().checks.append(trace.RangeCheck(y_true, y_pred.shape[-1], what, ignore=ignore))
    return f.reshape(y_true, rows)


def probabilities(y_true: Tensor, y_pred: Tensor, owner: str) -> Tensor:
    """Targets from 0 to 1, in the shape of the predictions. Computed ones, such as noisy labels, may lie outside."""
    result = aligned(y_true, y_pred, owner)
    if not unreshaped(y_true).inputs:
        trace.current().checks.append(trace.RangeCheck(y_true, 1, f"targets for {owner}", whole=False))
    return result


def spread(weight: Tensor, values: Tensor, owner: str) -> Tensor:
    """Weights or a mask, broadcast over `values` from the first axis on."""
    shape = weight.shape
    while len(shape) > values.ndim and shape[-1] == 1:
        shape = shape[:-1]
    shape += (1,) * (values.ndim - len(shape))
    if len(shape) > values.ndim or any(
        size not in (1, wanted) for size, wanted in zip(shape, values.shape, strict=True)
    ):
        raise ShapeError(
            f"{owner}: `sample_weight` has the shape {weight.shape}, but there are {values.shape} values to weigh."
        )
    return f.broadcast_to(f.reshape(weight, shape), values.shape)


def is_per_element(weight: Tensor | None, y_pred: Tensor) -> bool:
    return weight is not None and weight.ndim == y_pred.ndim > 1 and weight.shape[-1] > 1


def mask_for(values: Tensor, y_pred: Tensor) -> Tensor | None:
    """The predictions' padding mask, unless the values are no longer per step."""
    mask = y_pred.mask
    return spread(mask, values, "mask") if mask is not None and mask.shape == values.shape[: mask.ndim] else None


def combined(*factors: Tensor | None) -> Tensor | None:
    """The product of those that are given."""
    product = None
    for factor in factors:
        product = factor if product is None else product if factor is None else product * factor
    return product
