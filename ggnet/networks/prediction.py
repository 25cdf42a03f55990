"""Running a model on arrays."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ggnet.backend.devices import Device
from ggnet.backend.process import LOCK
from ggnet.base import checks, tree
from ggnet.base.configurable import overridden
from ggnet.base.machine import require_memory
from ggnet.base.progress import Progress, verbosity
from ggnet.base.warning import warn
from ggnet.data.arrays import as_array, fit_to_shape, is_pandas, match, needs_integers, nested_arrays, unwrap
from ggnet.data.dataset import Dataset
from ggnet.data.feeds import DEFAULT_BATCH_SIZE, ArrayFeed, Limit, SourceFeed, Turn, batch_size_for
from ggnet.data.mapped import dataset_of
from ggnet.data.prepared import Prepared, RowShape
from ggnet.data.sources import Source, is_source, refuse_beside_source
from ggnet.data.strings import as_strings
from ggnet.errors import ArgumentError, GgnetError, ShapeError
from ggnet.graph.dtypes import FLOAT, INT, STRING
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.graph.trace import current
from ggnet.layers.structure import host_types_of, undoer, walk
from ggnet.layers.symbolic import OpenShape, Spec
from ggnet.networks.preprocessor import preprocessor_for, preprocessor_of, raw_data, set_preprocessor
from ggnet.networks.runtime import signature_of
from ggnet.networks.topology import names_of
from ggnet.tracing.function import Function, InputSpec

if TYPE_CHECKING:
    from ggnet.networks.network import Network


class Watch(Protocol):
    """What is told of each batch of a prediction."""

    may_stop: bool

    def begin(self, steps: int | None, level: int) -> int:
        """Returns the verbosity to go on with."""

    def before(self) -> None: ...

    def after(self, outputs: Any) -> bool:
        """Whether to stop."""


def batch_size_of(owner: str, value: Any) -> int:
    return DEFAULT_BATCH_SIZE if value is None else int(checks.checked(owner, "batch_size", value, checks.count))


def optional_count(owner: str, argument: str, value: Any) -> int | None:
    return None if value is None else int(checks.checked(owner, argument, value, checks.count))


def limit_of(owner: str, steps: Any, argument: str = "steps") -> Limit:
    return Limit(optional_count(owner, argument, steps), argument)


@dataclass(frozen=True)
class Encoded:
    """A model's checked inputs, and after them what its layers on the host have made of them."""

    arrays: dict[str, Any]


def input_arrays(model: "Network", x: Any, what: str = "x", lazy: bool = False) -> dict[str, Array]:
    """The checked arrays for a model's inputs. A model that is not built yet is built for them."""
    if isinstance(x, Encoded):
        return dict(x.arrays)
    is_new = model._io_signature is None and preprocessor_of(model) is None
    arrays = checked_inputs(model, x, what, lazy)
    # Its `build` may just have made layers that run on the host.
    if is_new and (host := preprocessor_for(model, x)):
        return input_arrays(model, host.encode(host.claim(model, x, False)))
    return arrays


def _specs_for(model: "Network", x: Any, what: str, lazy: bool) -> Any:
    if not model._is_drawn:
        nesting = nested_arrays(x, what, found := dict[str, Any]())
        dtypes = (STRING if isinstance(x, Prepared) else INT if needs_integers(x) else FLOAT for x in found.values())
        return tree.refill(nesting, map(Spec, ((None, *x.shape[1:]) for x in found.values()), repeat(None), dtypes))
    if isinstance(x, Prepared):
        return Spec((None, *x.shape[1:]), None, STRING)
    shape = as_array(x, what, lazy, keeps_type=True).shape[1:]
    if model.layers and "int64" in host_types_of(model.layers[0]):
        return Spec((None, *shape), None, INT)
    return None, *(shape or (1,))


def checked_inputs(
    model: "Network", x: Any, what: str = "x", lazy: bool = False, keeps_types: bool = False
) -> dict[str, Any]:
    def checked(value: Any, label: str, shape: OpenShape, dtype: str) -> Any:
        value = unwrap(value, len(shape))
        if dtype != STRING:
            array = as_array(value, label, lazy, keeps_types or dtype == INT, keeps_int32=not model._is_drawn)
            return fit_to_shape(array, shape, label)
        strings = value.strings if isinstance(value, Prepared) else as_strings(value, f"`{label}`")
        return Prepared.standing_for(fit_to_shape(strings, shape, label))

    if model._io_signature is None:
        specs = _specs_for(model, x, what, lazy)
        with LOCK, undoing_build(model):
            # Another thread may just have built it.
            if model._io_signature is None:
                model._build_for(specs)
    signature = signature_of(model)
    keys, ends = signature.input_names, zip(signature.accepted, signature.input_specs, strict=True)
    labels = [what] if len(keys) == 1 else [f"{what}[{key!r}]" for key in keys]
    return {
        label: checked(value, label, shape, spec.dtype)
        for label, value, (shape, spec) in zip(labels, match(x, keys, what, "input"), ends, strict=True)
    }


def build_for(model: "Network", shape: OpenShape) -> None:
    """For one input, unless it has a signature."""
    if model._io_signature is None:
        model._build_for(shape if model._is_drawn else Spec(shape))


@contextmanager
def undoing_build(model: "Network") -> Iterator[None]:
    """Data that is refused must not fix the shapes or the encoding of a model that was waiting for its first data."""
    undoers = [] if model.built else [undoer(layer) for layer in walk(model) if not layer.built]
    encoding = preprocessor_of(model)
    try:
        yield
    except GgnetError:
        set_preprocessor(model, encoding)
        for undo in undoers:
            undo()
        raise


def input_types(model: "Network", data: Dataset) -> tuple[str, ...] | None:
    """Those that the data gives the inputs of a model that is not drawn. None for one that declares its own."""
    if model._is_drawn:
        return None
    pairs = zip(data.layout[2], signature_of(model).input_specs, strict=False)
    return tuple(INT if kind == INT or (kind and spec.dtype == INT) else FLOAT for kind, spec in pairs)


def input_specs(
    model: "Network", shapes: Sequence[Shape], count: int, types: tuple[str, ...] | None = None
) -> tuple[InputSpec, ...]:
    """For rows of these shapes. Only integers must come as what they are; `call` converts the rest."""
    types = types or tuple(spec.dtype for spec in signature_of(model).input_specs)
    return tuple(spec_for(x, count, INT if types[n : n + 1] == (INT,) else FLOAT) for n, x in enumerate(shapes))


def batch_specs(model: "Network", data: Dataset, count: int) -> tuple[InputSpec, ...]:
    return input_specs(model, data.layout[1], count, input_types(model, data))


def spec_for(row: Shape, count: int, dtype: str) -> InputSpec:
    return ((count, *row), row.dtype, row.key) if isinstance(row, RowShape) else ((count, *row), dtype)


def offered(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """A trace's placeholders, as a model must get them."""
    if not any("key" in x.attrs for x in inputs):
        return inputs
    from ggnet.layers.host_calls import offer

    return offer(inputs)


def forward(model: "Network", inputs: Sequence[Tensor]) -> list[Tensor]:
    """`inputs` are all the trace's, and start with the model's."""
    current().is_sealed = True
    return tree.leaves(model(tree.refill(signature_of(model).inputs, offered(inputs))))


class Predictor(Function):
    def __init__(self, device: Device, model: "Network", specs: Sequence[InputSpec], count: int) -> None:
        def body(*inputs: Tensor) -> list[Tensor]:
            trace, signature = current(), signature_of(model)
            trace.is_sealed = True
            result = model.predict_step(tree.refill(signature.inputs, offered(inputs)))  # type: ignore[attr-defined]
            if not overridden(type(model), "predict_step"):
                trace.updates = {x: value for x, value in trace.updates.items() if x.is_state}
            outputs = [as_tensor(y) for y in tree.leaves(result)]
            #: Nested as the predictions are.
            self.nesting = tree.transform(lambda _: None, result)
            known = signature.output_names
            for name, y in zip(
                known if len(known) == len(outputs) else names_of(result, "output"), outputs, strict=True
            ):
                if y.shape[:1] != (count,):
                    raise ShapeError(f"The output {name!r} has the shape {y.shape} for a batch of {count} rows.")
            return outputs

        super().__init__(device, specs, body)


def predictor(
    model: "Network", shapes: tuple[Shape, ...], count: int, types: tuple[str, ...] | None = None
) -> Predictor:
    def build(device: Device) -> Predictor:
        return Predictor(device, model, input_specs(model, shapes, count, types), count)

    return model._runtime.function(model, (shapes, count, types), build)


def _predict_batch(model: "Network", x: Array) -> Any:
    """The short way for one clean batch that has been seen before, where Python's own time matters."""
    runtime, types = model._runtime, None if model._is_drawn else (FLOAT,)
    if types and x.dtype.kind in "iu":
        return None  # since their type may depend on their values
    with LOCK:
        function = runtime.known_function(model, ((x.shape[1:],), len(x), types))
        if function is None or function.input_checks or function.is_random or len(function.outputs) > 1:
            return None
        function.inputs[0][...] = as_array(x, "x", False, True)
        function.run()
        result = function.outputs[0].astype(function.dtypes[0])
        return result if function.nesting is None else tree.refill(function.nesting, [result])


def takes_rows(model: "Network") -> bool:
    """Whether the model maps one row of numbers to another, as a table needs. One that is not built yet may."""
    if (ends := model._io_signature) is None:
        return model._is_drawn or bool(overridden(type(model), "call"))
    is_lone = not any(isinstance(side, list | tuple | dict) for side in (ends.inputs, ends.outputs))
    return is_lone and all(len(spec.shape) <= 2 for spec in (*ends.input_specs, *ends.output_specs))


def predict(
    model: "Network", x: Any, batch_size: Any, verbose: Any, steps: Any = None, watch: Watch | None = None
) -> Any:
    if type(x) is not np.ndarray and is_source(x):
        refuse_beside_source("predict", batch_size=batch_size)
        return _predict_source(model, Source(x, "x"), verbose, limit_of("predict", steps), watch)
    if (raw := raw_data(model, x)) is None:
        return predict_arrays(model, x, batch_size, verbose, steps, watch)
    if not (preprocessor := preprocessor_of(model)).answers(x):
        return predict_arrays(model, preprocessor.encode(raw), batch_size, verbose, steps, watch)
    steps, size = optional_count("predict", "steps", steps), optional_count("predict", "batch_size", batch_size)
    count = steps and steps * batch_size_for(len(raw), size, steps)
    if watch:
        # The answer has a row for each of the frame's.
        watch.may_stop = False
    return preprocessor.answer(
        model, raw, lambda rows: predict_arrays(model, rows, batch_size, verbose, None, watch), count
    )


def call(model: "Network", x: Any, run: Callable[[Any], Any]) -> Any:
    """`model(x)`: the numbers that `predict` gives, as an array."""
    if (raw := raw_data(model, x, only_warns=True)) is None:
        return run(x)
    if not (preprocessor := preprocessor_of(model)).answers(None):
        return run(preprocessor.encode(raw))
    return preprocessor.answer(model, raw, run).to_numpy()


def predict_classes(model: "Network", x: Any, batch_size: Any, verbose: Any) -> Any:
    if (preprocessor := preprocessor_of(model)) and preprocessor.response_scaling is not None:
        raise ArgumentError(f"The model predicts {str(preprocessor.responses[0])!r} as a number. Use `predict`.")
    outputs = predict(model, x, batch_size, verbose)
    scores = tree.leaves(outputs)
    cutoffs = model._runtime.objective.cutoffs(model) if has_heads(model) else [None] * len(scores)
    if is_pandas(outputs):
        return preprocessor.classes_in(outputs, lambda rows: classes_of(rows, cutoffs[0]))
    return tree.refill(outputs, map(classes_of, scores, cutoffs))


def has_heads(model: "Network") -> bool:
    """Whether it is built, and compiled with all that it needs."""
    return model._io_signature is not None and hasattr(model._runtime.objective, "heads")


def predict_arrays(
    model: "Network", x: Any, batch_size: Any, verbose: Any, steps: Any = None, watch: Watch | None = None
) -> Any:
    size = batch_size_of("predict", batch_size)
    level = 0 if verbose in (0, "auto") else verbosity("predict", verbose)
    is_small = type(x) is np.ndarray and x.ndim > 0 and len(x) <= size and not level and steps is None
    if is_small and not watch and (result := _predict_batch(model, x)) is not None:
        return result

    limit = limit_of("predict", steps)
    feed = ArrayFeed(dataset_of(input_arrays(model, x, lazy=True)), batch_size and size, limit)
    level = watch.begin(feed.steps, level) if watch else level
    with feed, Progress(level, feed.steps, "predict", appears_late=verbose == "auto") as progress:
        results = _outputs(model, feed, progress, watch)
        progress.finish({})
    return results


def _outputs(model: "Network", feed: ArrayFeed, progress: Progress | None = None, watch: Watch | None = None) -> Any:
    batches = ((data, *batch) for data, some in feed.parts(Turn()) for batch in some)
    total = min(len(feed.data), feed.steps * feed.size)
    results: list[Array] = []
    function, built_for = None, None
    for done, (data, rows, count) in enumerate(batches, 1):
        if watch:
            watch.before()
            # A callback may have changed the model.
            function = None
        with LOCK:
            if function is None or (data, count) != built_for or not function.program.is_current():
                function, built_for = predictor(model, data.layout[1], count, input_types(model, data)), (data, count)
                data.check(function)
                fill = data.filler(function.inputs)
            fill(rows)
            if function.is_random:
                function.draw(model._runtime.random.draw())
            function.run(rows)
            if not results:
                require_memory(sum(y[0].nbytes for y in function.outputs) * total, "The predictions")
                typed = zip(function.outputs, function.dtypes, strict=True)
                results = [np.empty((total, *y.shape[1:]), dtype) for y, dtype in typed]
            for result, output in zip(results, function.outputs, strict=True):
                if data.is_ragged and result.shape[1:] != output.shape[1:]:
                    _joined([result, output])  # which raises
                result[rows] = output
        if watch and watch.after(tree.refill(function.nesting, [y[rows].copy() for y in results])):
            return tree.refill(function.nesting, [y[: done * feed.size] for y in results])
        if progress and time.monotonic() >= progress.due:
            progress.show(done)
    return function and tree.refill(function.nesting, results)


def _predict_source(model: "Network", source: Source, verbose: Any, limit: Limit, watch: Watch | None) -> Any:
    def convert(x: Any, *targets: Any) -> Any:
        if (raw := raw_data(model, x)) is not None:
            if preprocessor_of(model).answers(x):
                return x
            x = preprocessor_of(model).encode(raw)
        return Dataset(input_arrays(model, x))

    level = 0 if verbose == "auto" else verbosity("predict", verbose)
    results: list[Any] = []
    with (
        SourceFeed(source, convert, limit) as feed,
        Progress(
            watch.begin(feed.steps, level) if watch else level, feed.steps, "predict", verbose == "auto"
        ) as progress,
    ):
        for batch in feed.converted(Turn()):
            if watch:
                watch.before()
            if isinstance(batch, Dataset):
                results.append(_outputs(model, ArrayFeed(batch, len(batch), Limit())))
            else:
                results.append(predict(model, batch, None, 0))
            if watch and watch.after(results[-1]):
                break
            if time.monotonic() >= progress.due:
                progress.show(len(results))
        progress.finish({}, len(results))
    return tree.refill(results[0], map(_joined, zip(*map(tree.leaves, results), strict=True)))


def _joined(batches: Sequence[Any]) -> Any:
    if all(map(is_pandas, batches)):
        import pandas as pd

        return pd.concat(batches)
    if len(shapes := {y.shape[1:] for y in batches}) > 1:
        raise ShapeError(
            f"The batches give rows of different shapes, {' and '.join(map(str, sorted(shapes)[:2]))}, which cannot "
            "be joined. Pad them to one length, or call `predict` on each batch."
        )
    require_memory(4 * sum(y.size for y in batches), "The predictions")
    return np.concatenate(batches)


def classes_of(scores: Array, cutoff: float | None) -> Array:
    """The likeliest class; for a single unit, whether it exceeds `cutoff`. That is None where no loss tells it."""
    if scores.ndim > 1 and scores.shape[-1] > 1:
        return np.asarray(scores.argmax(-1))
    if cutoff is None and ((scores < 0) | (scores > 1)).any():
        warn(
            "predict_classes cuts the output at 0.5, but it is no probability. "
            "If it is a logit, compile the model with a loss that has from_logits=True."
        )
    return np.greater(scores[..., 0] if scores.ndim > 1 else scores, 0.5 if cutoff is None else cutoff).astype(np.int64)
