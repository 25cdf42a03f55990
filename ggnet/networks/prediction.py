"""Running a model on arrays."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.backend.program import new_trace
from ggnet.base import checks, tree
from ggnet.base.machine import require_memory
from ggnet.base.progress import Progress, verbosity
from ggnet.base.warning import warn
from ggnet.data.arrays import as_array, as_pandas, fit_to_shape, is_pandas, match, unwrap
from ggnet.data.dataset import Dataset
from ggnet.data.feeds import DEFAULT_BATCH_SIZE, ArrayFeed, Limit, SourceFeed, Turn
from ggnet.data.mapped import dataset_of
from ggnet.data.sources import Source, is_source, refuse_beside_source
from ggnet.errors import ArgumentError, GgnetError, ShapeError
from ggnet.function import Computation
from ggnet.graph.tensor import Array, Tensor, placeholder
from ggnet.graph.trace import current
from ggnet.networks.preprocessor import frame_to_encode, inputs_from

if TYPE_CHECKING:
    from ggnet.models.model import Model


def batch_size_of(owner: str, value: Any) -> int:
    return DEFAULT_BATCH_SIZE if value is None else int(checks.checked(owner, "batch_size", value, checks.count))


def optional_count(owner: str, argument: str, value: Any) -> int | None:
    return None if value is None else int(checks.checked(owner, argument, value, checks.count))


def limit_of(owner: str, steps: Any, argument: str = "steps") -> Limit:
    return Limit(optional_count(owner, argument, steps), argument)


def input_arrays(model: "Model", x: Any, what: str = "x", lazy: bool = False) -> dict[str, Array]:
    """The checked arrays for a model's inputs. A model that is not built yet is built for them."""
    if model._topology is None:
        x = as_array(x, what, lazy)
        with undoing_build(model):
            model.build((None, *(x.shape[1:] or (1,))))
    keys, shapes = model._wiring.input_names, model._accepted_shapes
    labels = [what] if len(keys) == 1 else [f"{what}[{key!r}]" for key in keys]
    return {
        label: fit_to_shape(as_array(unwrap(value, len(shape)), label, lazy), shape, label)
        for label, value, shape in zip(labels, match(x, keys, what, "input"), shapes, strict=True)
    }


@contextmanager
def undoing_build(model: "Model") -> Iterator[None]:
    """Data that is refused must not fix the shapes or the encoding of a model that was waiting for its first data."""
    unbuilt = [] if model.built else [layer for layer in model._walk() if not layer.built]
    encoding = model._encoding
    try:
        yield
    except GgnetError:
        model._encoding = encoding
        for layer in unbuilt:
            layer._unbuild()
        raise


def forward(model: "Model", inputs: list[Tensor]) -> list[Tensor]:
    current().is_sealed = True
    return tree.leaves(model(tree.refill(model._wiring.inputs, inputs)))


def computation_for(model: "Model", shapes: tuple[tuple[int, ...], ...], count: int) -> Computation:
    runtime = model._runtime
    device = runtime.device(model)

    def build() -> Computation:
        with new_trace(device).active() as trace:
            inputs = [placeholder((count, *shape)) for shape in shapes]
            outputs = forward(model, inputs)
            for name, output in zip(model._wiring.output_names, outputs, strict=True):
                if output.shape[:1] != (count,):
                    raise ShapeError(f"The output {name!r} has the shape {output.shape} for a batch of {count} rows.")
            return Computation(device, trace, inputs, outputs)

    return runtime.programs.get(("predict", device, runtime.variant(model), shapes, count), build)


def _predict_batch(model: "Model", x: Array) -> Any:
    """The short way for one clean batch that has been seen before, where Python's own time matters."""
    runtime = model._runtime
    with LOCK:
        key = "predict", runtime.device(model), runtime.variant(model), (x.shape[1:],), len(x)
        computation = runtime.programs.find(key)
        if computation is None or computation.input_checks or computation.is_random or len(computation.outputs) > 1:
            return None
        computation.inputs[0][...] = as_array(x, "x")
        computation.run()
        return computation.outputs[0].copy()


def takes_rows(model: "Model") -> bool:
    """Whether the model maps one row of numbers to another, as a table needs. One that is not built yet may."""
    return not model.built or all(getattr(end, "ndim", 3) <= 2 for end in (model.input, model.output))


def _answers_with_frames(model: "Model", x: Any) -> bool:
    """Otherwise the frame's columns are only put in order or encoded, and the outputs are arrays."""
    encoding = model._encoding
    return (encoding.describes_output or not encoding.takes_arrays) and (encoding.scaling is not None or is_pandas(x))


def predict(model: "Model", x: Any, batch_size: Any, verbose: Any, steps: Any = None) -> Any:
    if type(x) is not np.ndarray and is_source(x):
        refuse_beside_source("predict", batch_size=batch_size)
        return _predict_source(model, Source(x, "x"), verbose, limit_of("predict", steps))
    if (frame := frame_to_encode(model, x)) is None:
        return predict_arrays(model, x, batch_size, verbose, steps)
    if not _answers_with_frames(model, x):
        return predict_arrays(model, inputs_from(model._encoding, frame), batch_size, verbose, steps)
    from ggnet.tabular import answers

    return answers.predict(
        model,
        answers.head(as_pandas(frame), batch_size, steps),
        lambda rows: predict_arrays(model, rows, batch_size, verbose),
    )


def call(model: "Model", x: Any, run: Callable[[Any], Any]) -> Any:
    """`model(x)`: the numbers that `predict` gives, as an array."""
    if (frame := frame_to_encode(model, x, only_warns=True)) is None:
        return run(x)
    if not _answers_with_frames(model, None):
        return run(inputs_from(model._encoding, frame))
    from ggnet.tabular import answers

    return answers.predict(model, as_pandas(frame), run).to_numpy()


def predict_classes(model: "Model", x: Any, batch_size: Any, verbose: Any) -> Any:
    if model._encoding is not None and model._encoding.response_scaling is not None:
        raise ArgumentError(f"The model predicts {str(model._encoding.responses[0])!r} as a number. Use `predict`.")
    outputs = predict(model, x, batch_size, verbose)
    scores = tree.leaves(outputs)
    cutoffs = model._objective.cutoffs(model) if model._has_heads else [None] * len(scores)
    if not is_pandas(outputs):
        return tree.refill(outputs, map(classes_of, scores, cutoffs))
    from ggnet.tabular import answers

    return answers.labels(model, outputs, lambda rows: classes_of(rows, cutoffs[0]))


def predict_arrays(model: "Model", x: Any, batch_size: Any, verbose: Any, steps: Any = None) -> Any:
    size = batch_size_of("predict", batch_size)
    level = 0 if verbose in (0, "auto") else verbosity("predict", verbose)
    is_small = type(x) is np.ndarray and x.ndim > 0 and len(x) <= size and not level and steps is None
    if is_small and model._topology and (result := _predict_batch(model, x)) is not None:
        return {model._topology.output_names[0]: result} if type(model._topology.outputs) is dict else result

    limit = limit_of("predict", steps)
    feed = ArrayFeed(dataset_of(input_arrays(model, x, lazy=True)), batch_size and size, limit)
    with feed, Progress(level, feed.steps, "predict", appears_late=verbose == "auto") as progress:
        results = _outputs(model, feed, progress)
        progress.finish({})
    return tree.refill(model._wiring.outputs, results)


def _outputs(model: "Model", feed: ArrayFeed, progress: Progress | None = None) -> list[Array]:
    data, batches = next(feed.parts(Turn()))
    total = min(len(data), feed.steps * feed.size)
    results: list[Array] = []
    computation, built_for = None, 0
    for done, (rows, count) in enumerate(batches, 1):
        with LOCK:
            if computation is None or count != built_for or not computation.program.is_current():
                computation, built_for = computation_for(model, data.layout[1], count), count
                data.check(computation)
                fill = data.filler(computation.inputs)
            fill(rows)
            if computation.is_random:
                computation.draw_noise(model._random.draw())
            computation.run(rows)
            if not results:
                require_memory(sum(y[0].nbytes for y in computation.outputs) * total, "The predictions")
                results = [np.empty((total, *y.shape[1:]), np.float32) for y in computation.outputs]
            for result, output in zip(results, computation.outputs, strict=True):
                result[rows] = output
        if progress and time.monotonic() >= progress.due:
            progress.show(done)
    return results


def _predict_source(model: "Model", source: Source, verbose: Any, limit: Limit) -> Any:
    def convert(x: Any, *targets: Any) -> Any:
        return x if frame_to_encode(model, x) is not None else Dataset(input_arrays(model, x))

    level = 0 if verbose == "auto" else verbosity("predict", verbose)
    results: list[Any] = []
    with (
        SourceFeed(source, convert, limit) as feed,
        Progress(level, feed.steps, "predict", appears_late=verbose == "auto") as progress,
    ):
        for batch in feed.converted(Turn()):
            if isinstance(batch, Dataset):
                results.append(_outputs(model, ArrayFeed(batch, len(batch), Limit())))
            else:
                results.append(tree.leaves(predict(model, batch, None, 0)))
            if time.monotonic() >= progress.due:
                progress.show(len(results))
        progress.finish({}, len(results))
    return tree.refill(model._wiring.outputs, map(_joined, zip(*results, strict=True)))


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
