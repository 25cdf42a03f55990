"""Inputs, targets and weights as one dataset for a compiled model."""

import contextlib
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet import losses
from ggnet.backend.process import LOCK
from ggnet.base import checks
from ggnet.base.warning import warn
from ggnet.base.watching import Edits
from ggnet.data.arrays import as_array, chunks, is_frame, is_pandas, match, nested_arrays, unwrap
from ggnet.data.dataset import Dataset, UnevenBatch, training_count
from ggnet.data.feeds import ArrayFeed, Feed, Limit, SourceFeed
from ggnet.data.mapped import dataset_of
from ggnet.data.sources import Source, is_source, refuse_beside_source
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph.tensor import Array, placeholder
from ggnet.graph.trace import Trace
from ggnet.layers.structure import title_of
from ggnet.networks.heads import Head
from ggnet.networks.network import Network
from ggnet.networks.objective import objective_of
from ggnet.networks.prediction import input_arrays
from ggnet.networks.preprocessor import preprocessor_for, preprocessor_of
from ggnet.networks.runtime import has_own_steps, known_signature, signature_of
from ggnet.tabular.routing import Given, knows_encoding, name_columns, routed
from ggnet.training.own_step import logs_of, specs_for


def label_of(kind: str, head: Head, heads: list[Head]) -> str:
    """What a head's targets ("y") or weights ("sample_weight") are called in a dataset and in messages."""
    return kind if len(heads) == 1 else f"{kind}[{head.name!r}]"


def gather(model: Network, given: Given, may_learn: bool = False) -> Dataset:
    """With `may_learn`, a model's first data frame sets its encoding."""
    return gather_split(model, given, 0, None, may_learn)[0]


def source_feed(
    model: Network, owner: str, given: Given, limit: Limit, class_weight: Any = None, what: str = "x"
) -> Feed:
    """`given.x` is a source. Its frames need an encoding already: one batch is too little to learn it from."""
    refuse_beside_source(owner, y=given.y, sample_weight=given.sample_weight, data=given.data)

    def convert(*parts: Any) -> Dataset:
        if is_pandas(parts[0]) and preprocessor_for(model, parts[0]) is None:
            raise ArgumentTypeError(
                f"It is a data frame, but {title_of(model)} has no encoding yet. Yield arrays, or first let the model "
                "learn one from a frame that has every category: fit(formula, data=sample, epochs=0)."
            )
        if is_frame(parts[0]) and preprocessor_for(model, parts[0]) is None and owner == "fit":
            name_columns(model, parts[0])
        return gather_split(model, Given(*parts)._replace(na_action=given.na_action), 0, class_weight, False)[0]

    return SourceFeed(Source(given.x, what), convert, limit)


def feed_of(model: Network, given: Given, batch_size: int | None, limit: Limit) -> Feed:
    if is_source(given.x):
        return source_feed(model, "evaluate", given, limit)
    return ArrayFeed(gather(model, given), batch_size, limit)


def gather_split(
    model: Network, given: Given, fraction: float, class_weight: Any, may_learn: bool = True
) -> tuple[Dataset, Dataset | None]:
    """The training rows, and the `fraction` that is held out. Class weights apply to training only."""
    objective_of(model)
    if isinstance(class_weight, Mapping) and (labels := getattr(preprocessor_of(model), "labels", ())):
        class_weight = {labels.index(key) if key in labels else key: x for key, x in class_weight.items()}
    if not isinstance(table := routed(model, given, may_learn), Given):
        rows, held = table.split(fraction) if fraction else (table.rows, None)
        if not knows_encoding(model):
            table.learn(rows)
            Edits.total += 1
        training = _from_arrays(model, *table.arrays(rows, class_weight))
        return training, None if held is None else _from_arrays(model, *table.arrays(held))
    given = table
    training = _from_arrays(model, *given[:3], class_weight)
    if not fraction:
        return training, None
    count = training_count(len(training), fraction)
    whole = training if class_weight is None else _from_arrays(model, given.x, given.y)
    return training.split(count)[0], whole.split(count)[1]


def _for_own_step(model: Network, x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Dataset:
    """The step alone knows what the arrays mean, so they keep their nesting and are matched with nothing."""
    arrays = dict[str, Array]()
    signature = known_signature(model)
    parts = [nested_arrays(signature.in_order(x) if signature else x, "x", arrays)]
    if y is not None or sample_weight is not None:
        parts.append(None if y is None else nested_arrays(y, "y", arrays))
    if class_weight is not None:
        if sample_weight is not None or "y" not in arrays:
            raise ArgumentError("`class_weight` needs one array `y`, and cannot go with `sample_weight`.")
        sample_weight = _weights_by_class(class_weight, arrays["y"], _output_shape(model, x, arrays["y"]))
    if sample_weight is not None:
        parts.append(nested_arrays(sample_weight, "sample_weight", arrays))
    nesting = tuple(parts) if len(parts) > 1 or isinstance(parts[0], tuple) else parts[0]
    data = _nested(arrays, nesting)
    if hasattr(host := preprocessor_of(model), "completed"):
        # Either step may look something up, and the same rows may go to both.
        steps = [functools.partial(logs_of, model, data, training=training) for training in (True, False)]
        dtypes = [spec[1] for spec in specs_for(data, len(data))]
        return _nested(host.completed(model, arrays, dtypes, steps, repr(nesting)), nesting)
    return data


def _output_shape(model: Network, x: Any, y: Array) -> tuple[int | None, ...]:
    """That which tells what the labels of an own step mean. Only the step can build the model, so it is traced."""
    if known_signature(model) is None:
        data = _for_own_step(model, x, y, np.ones(len(y), np.float32), None)
        with LOCK, contextlib.suppress(ShapeError), Trace(is_dry=True).active():
            logs_of(model, data, [placeholder(*spec) for spec in specs_for(data, len(data))], True)
    if signature := known_signature(model):
        return signature.output_specs[0].shape
    # The step never calls the model itself.
    if y.ndim == 1 or y.shape[-1] == 1 or y.max() > 1:
        return *y.shape, int(y.max()) + 1
    if not np.allclose(y.sum(-1), 1, atol=1e-3):
        raise ArgumentError(
            f"`class_weight` cannot tell the classes in `y` of shape {y.shape}: its rows are not one-hot, and "
            f"{title_of(model)} has no outputs to compare them with. Use `sample_weight`."
        )
    return tuple(y.shape)


def _nested(arrays: dict[str, Array], nesting: Any) -> Dataset:
    data = (dataset_of if len(set(map(len, arrays.values()))) == 1 else UnevenBatch)(arrays)
    data.nesting = nesting
    return data


def _from_arrays(model: Network, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Dataset:
    objective = objective_of(model)
    if has_own_steps(model):
        return _for_own_step(model, x, y, sample_weight, class_weight)
    arrays = input_arrays(model, x, lazy=True)
    heads = objective.heads(model)
    keys, spare = signature_of(model).output_names, [head.name for head in heads if not head.needs_targets]
    if y is None and len(spare) < len(keys):
        raise ArgumentTypeError("`y`, the targets, is missing.")
    if y is not None and len(spare) == len(keys):
        # It may train on what its layers give to `add_loss`.
        warn(f"{title_of(model)} was compiled without a loss, so it has no use for `y`.")
        y = None
    if spare and len(spare) == len(keys) - 1 and hasattr(y, "shape"):
        # Only one output has a use for targets, so a lone array is its.
        y = {key: y for key in keys if key not in spare}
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

    for head, spec, target, weight in zip(heads, signature_of(model).output_specs, ys, weights, strict=True):
        if head.needs_targets:
            label = label_of("y", head, heads)
            given: Any = unwrap(target, len(spec.shape))
            arrays[label] = given if hasattr(given, "row_shape") else as_array(given, label, lazy=True)
            if class_weight is not None:
                weight = _weights_by_class(class_weight, arrays[label], spec.shape)
            if weight is not None:
                label = label_of("sample_weight", head, heads)
                arrays[label] = as_array(weight, label, lazy=True)
    return dataset_of(arrays)


def classes_in(y: Array, output_shape: tuple[int | None, ...]) -> tuple[Array, int]:
    """Each row's class, from one-hot, integer or binary targets; and the number of classes."""
    width = (output_shape[-1] if len(output_shape) > 1 else 1) or 1
    if width > 1 and y.ndim == len(output_shape) and y.shape[-1] == width:
        return y.argmax(-1), width
    return np.rint(y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y), max(width, 2)


def _weights_by_class(class_weight: Any, y: Array, output_shape: tuple[int | None, ...]) -> Array:
    if not isinstance(class_weight, Mapping):
        raise ArgumentTypeError(f"`class_weight` must be a dict such as {{0: 1.0, 1: 5.0}}, got {class_weight!r:.100}.")
    sample, count = classes_in(y[:1], output_shape)
    for key, weight in class_weight.items():
        if not isinstance(key, numbers.Real | np.bool_) or key not in range(count):
            raise ArgumentError(f"`class_weight` has the key {key!r}, but the classes are 0 to {count - 1}.")
        checks.checked("fit", f"class_weight[{key!r}]", weight, checks.non_negative)
    weights = np.ones((len(y), *sample.shape[1:]), np.float32)
    for first, rows in chunks(y):
        classes = classes_in(rows, output_shape)[0]
        for key, weight in class_weight.items():
            weights[first : first + len(rows)][classes == key] = weight
    return weights


def _classes_present(y: Array, output_shape: tuple[int | None, ...]) -> Array:
    found = np.unique(np.concatenate([np.unique(classes_in(rows, output_shape)[0]) for _, rows in chunks(y)]))
    return np.asarray(found[np.isfinite(found)])


def warn_of_missing_classes(model: Network, training: Dataset, validation: Dataset) -> None:
    """Data sorted by class leaves one side of `validation_split` without some classes."""
    objective, signature = objective_of(model), known_signature(model)
    if signature is None or (preprocessor_of(model) is not None and preprocessor_of(model).formula):
        return
    # A step of the user's own may score something else than the outputs, or nothing.
    heads = objective.trackers[1].heads if has_own_steps(model) else objective.heads(model)
    specs = dict(zip(signature.output_names, signature.output_specs, strict=True))
    for head in heads:
        if (spec := specs.get(head.name)) is None or (label := label_of("y", head, heads)) not in training.names:
            continue
        is_multilabel = isinstance(head.loss, losses.BinaryCrossentropy) and spec.shape[1:] not in ((), (1,))
        if not isinstance(head.loss, losses.Crossentropy) or is_multilabel or len(spec.shape) > 2:
            continue
        first, last = (
            _classes_present(x.arrays[x.names.index(label)][x.start : x.stop], spec.shape)
            for x in (training, validation)
        )
        for side, own, other in (("training", first, last), ("validation", last, first)):
            if missing := np.setdiff1d(other, own).astype(int).tolist():
                warn(
                    f"validation_split holds out the last rows, which leaves no {side} rows of the classes "
                    f"{missing[:10]}. Shuffle the data first."
                )
