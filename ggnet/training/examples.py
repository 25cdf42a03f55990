"""Inputs, targets and weights as one dataset for a compiled model."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet import losses
from ggnet.data.arrays import as_array, match, unwrap
from ggnet.data.dataset import Dataset
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.graph.tensor import Array
from ggnet.models.model import Model
from ggnet.models.prediction import input_arrays
from ggnet.training.objective import Head, objective_of


def label_of(kind: str, head: Head, heads: list[Head]) -> str:
    """What a head's targets ("y") or weights ("sample_weight") are called in a dataset and in messages."""
    return kind if len(heads) == 1 else f"{kind}[{head.name!r}]"


def gather(model: Model, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Dataset:
    objective = objective_of(model)
    arrays = input_arrays(model, x)
    heads = objective.heads(model)
    keys, spare = [head.name for head in heads], [head.name for head in heads if not head.needs_targets]
    if y is None and len(spare) < len(keys):
        raise ArgumentTypeError("`y`, the targets, is missing.")
    if y is not None and len(spare) == len(keys):
        raise ArgumentError(
            f"{model._title} was compiled without a loss, so it has no use for `y`. Give `compile` one."
        )
    ys = [None] * len(keys) if y is None else match(y, keys, "y", "output", spare)
    # One array of weights serves every output.
    by_output = isinstance(sample_weight, Mapping) or (
        isinstance(sample_weight, list | tuple)
        and len(keys) > 1
        and np.ndim(sample_weight[:1] and sample_weight[0]) != 0
    )
    weights = match(sample_weight, keys, "sample_weight", "output", keys) if by_output else [sample_weight] * len(keys)
    if class_weight is not None and (sample_weight is not None or len(keys) > 1):
        raise ArgumentError("`class_weight` cannot go with `sample_weight`, or with several outputs.")

    for head, symbol, target, weight in zip(heads, model.outputs, ys, weights, strict=True):
        if head.needs_targets:
            label = label_of("y", head, heads)
            arrays[label] = as_array(unwrap(target, symbol.ndim), label)
            if class_weight is not None:
                weight = _weights_by_class(class_weight, *classes_in(arrays[label], symbol.shape))
            if weight is not None:
                label = label_of("sample_weight", head, heads)
                arrays[label] = as_array(weight, label)
    return Dataset(arrays)


def classes_in(y: Array, output_shape: tuple[int | None, ...]) -> tuple[Array, int]:
    """Each row's class, from one-hot, integer or binary targets; and the number of classes."""
    width = (output_shape[-1] if len(output_shape) > 1 else 1) or 1
    if width > 1 and y.ndim == len(output_shape) and y.shape[-1] == width:
        return y.argmax(-1), width
    return np.rint(y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y), max(width, 2)


def _weights_by_class(class_weight: Any, classes: Array, count: int) -> Array:
    if not isinstance(class_weight, Mapping):
        raise ArgumentTypeError(f"`class_weight` must be a dict such as {{0: 1.0, 1: 5.0}}, got {class_weight!r:.100}.")
    weights = np.ones(classes.shape, np.float32)
    for key, weight in class_weight.items():
        if not isinstance(key, numbers.Real | np.bool_) or key not in range(count):
            raise ArgumentError(f"`class_weight` has the key {key!r}, but the classes are 0 to {count - 1}.")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < 1e38:
            raise ArgumentError(f"`class_weight[{key!r}]` must be a number of at least 0, got {weight!r}.")
        weights[classes == key] = weight
    return weights


def warn_of_missing_classes(model: Model, data: Dataset, count: int) -> None:
    """Data sorted by class leaves one side of `validation_split` without some classes."""
    heads = objective_of(model).heads(model)
    for head, symbol in zip(heads, model.outputs, strict=True):
        is_multilabel = isinstance(head.loss, losses.BinaryCrossentropy) and symbol.shape[1:] not in ((), (1,))
        if not isinstance(head.loss, losses._Crossentropy) or is_multilabel or symbol.ndim > 2:
            continue
        classes, _ = classes_in(data.arrays[data.names.index(label_of("y", head, heads))], symbol.shape)
        for side, own, other in (
            ("training", classes[:count], classes[count:]),
            ("validation", classes[count:], classes[:count]),
        ):
            if missing := np.setdiff1d(other, own).astype(int).tolist():
                warnings.warn(
                    f"validation_split holds out the last rows, which leaves no {side} rows of the classes "
                    f"{missing[:10]}. Shuffle the data first.",
                    stacklevel=4,
                )
