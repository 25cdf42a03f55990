"""Running a sequence model on data as it arrives."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import checks, tree
from ggnet.base.watching import Edits, Opaque, edits_of
from ggnet.data.arrays import as_array, fit_to_shape, match, unwrap
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.graph.dtypes import handed_out
from ggnet.graph.noise import Position
from ggnet.graph.primitives import resized
from ggnet.graph.tensor import Array, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, reach
from ggnet.layers.structure import title_of, walk
from ggnet.networks.network import Network
from ggnet.networks.preprocessor import refuse_host_layers
from ggnet.networks.runtime import runtime_of, signature_of
from ggnet.streaming.chunks import Chunks, Progress
from ggnet.streaming.plan import Plan
from ggnet.streaming.staging import Memory
from ggnet.tracing.function import Cache, Function, require_in_range

__all__ = ["Stream", "StreamSnapshot"]

#: In the place of a layer call's number, it marks an input that holds for all steps.
_INPUT = -1


@dataclass(frozen=True, eq=False)
class StreamSnapshot(Opaque):
    """A copy of a stream's state after `position` steps. It never changes, and it pickles."""

    position: int
    _layout: Any = field(repr=False)
    _values: Mapping[tuple[int, str], Array] = field(repr=False)


def _essence(layout: Any) -> Any:
    """Release 0.1.0 also listed the calls that keep nothing, and had more axes in a convolution's history."""
    inputs, weights, calls, counts = layout
    sizes = {(number, name): math.prod(shape) for number, _, shapes in calls for name, shape in shapes.items()}
    return inputs, weights, sizes, counts


class Stream(Opaque):
    """Runs a model on `batch_size` sequences, a chunk at a time. `Model.stream` makes one.

    The outputs of the chunks and of `flush`, joined along time, are those of `predict` on the whole sequences.

    With a `window`, causal attention in the `model` sees only so many of the latest steps. The stream uses the model's
    current weights and device. Each new chunk length builds a program once.
    """

    _forgets = True

    def __init__(self, model: Network, batch_size: int = 1, window: int | None = None) -> None:
        refuse_host_layers(model, "A stream")
        batch_size = checks.checked("stream", "batch_size", batch_size, checks.count)
        self._model, self._window = model, checks.checked("stream", "window", window, checks.optional(checks.count))
        self._plan = plan = Plan(model, batch_size, Memory(self._window, forgets=self._forgets), self._predicted)
        self._chunks, self._functions = Chunks(plan), Cache()
        self._sources = list(map(plan.sources, plan.outputs))
        self._position = 0
        #: The latest of the inputs that hold for all steps, if `flush` will need them.
        self._steady: dict[tuple[int, str], Array] = {}
        runtime_of(model).notice_changes(model)
        self._checked_at, self._structure = Edits.total, self._edits()
        # What a snapshot must agree on. Names may differ, as they do between two models from one function.
        self._layout = (
            plan.shapes,
            [weight.shape for weight in model.weights],
            [(number, "", {name: x.shape}) for (number, name), x in self._variables().items()],
            # Strides and padding show in the number of steps that come out.
            [
                [
                    min(time.ready(fed) for time in times) * (plan.timeline.positions(y, 1) or 1)
                    for fed in (1, 1000, 1001)
                ]
                for y, times in zip(plan.outputs, self._sources, strict=True)
            ],
        )

    @property
    def position(self) -> int:
        """The number of steps that have been fed."""
        return self._position

    @property
    def delay(self) -> int:
        """How many steps later an output may come, because it needs later ones. With 0, `flush` has nothing to give."""
        return self._plan.delay

    def feed(self, chunk: Any) -> Any:
        """The outputs for `chunk`, the next steps as (batch, time, ...), nested as the model's inputs are.

        With strides or "valid" padding, it gives as many steps as it completes, which may be none. An output that
        summarises the sequence is that of all steps so far, or None if no new step has reached it. Pass an input that
        is no sequence with every chunk. On an error, the state stays as it was.
        """
        plan, (arrays, length) = self._plan, self._arrays(chunk)
        with LOCK:
            outputs = self._outputs(arrays, self._progress(length))
            self._position += length
            if plan.delay and length:
                steady = (n for n, is_timed in enumerate(plan.is_sequence) if not is_timed)
                self._steady = {(_INPUT, str(n)): np.array(arrays[n]) for n in steady}
        return outputs

    def flush(self) -> Any:
        """End the sequences, and give the outputs that were held back. The stream is then reset."""
        plan = self._plan
        with LOCK:
            if (odd := next((x for x in plan.alignments if not x.holds(self._position)), None)) and self._position:
                ends = range(self._position, self._position + math.prod(x.reach.stride for x in plan.alignments))
                end = next((end for end in ends if all(x.holds(end) for x in plan.alignments)), None)
                raise ShapeError(
                    f'The layer {odd.scope.rpartition("/")[2]!r} has strides and "same" padding, so `predict` would '
                    f"pad {self._position} steps otherwise than the stream has. "
                    + (f"Feed {end - self._position} more, or give" if end else "Give")
                    + " the Input that length."
                )
            progress = {time: (time.ready(self._position), time.total(self._position)) for time in plan.times}
            outputs = self._outputs([self._steady.get((_INPUT, str(n))) for n in range(len(plan.inputs))], progress)
            self.reset()
        return outputs

    def snapshot(self) -> StreamSnapshot:
        """A copy of the state, for `restore` on this stream or on another of the same model."""
        with LOCK:
            values = {key: variable.numpy() for key, variable in self._variables().items()}
            for number, call in self._chunks.calls:
                for name in call.carried.caches:
                    values[number, name] = values[number, name][: call.time.ready(self._position)].copy()
            return StreamSnapshot(self._position, self._layout, values | self._steady)

    def restore(self, snapshot: StreamSnapshot) -> None:
        """Goes on from the state in `snapshot`, which may be of any stream of this model, batch size and window."""
        checks.checked("restore", "snapshot", snapshot, checks.instance_of(StreamSnapshot, "from stream.snapshot()"))
        if _essence(snapshot._layout) != _essence(self._layout):
            theirs, ours = (layout[0][0][0] for layout in (snapshot._layout, self._layout))
            what = f"a stream with batch_size={theirs}, not {ours}" if theirs != ours else "another model or window"
            raise ArgumentError(f"restore: the snapshot is from {what}.")
        self._set(snapshot.position, snapshot._values)

    def reset(self) -> None:
        """Start new sequences."""
        self._set(0, {})

    def __repr__(self) -> str:
        return f"<Stream of {self._model.name!r} at step {self._position}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._model, self._plan.shapes[0][0], self._window), self.snapshot()

    __setstate__ = restore

    def _predicted(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        model: Any = self._model
        result = model.predict_step(tree.refill(signature_of(model).inputs, inputs))
        self._nesting = tree.transform(lambda _: None, result)
        return list(map(as_tensor, tree.leaves(result)))

    def _edits(self) -> list[tuple[Layer, int]]:
        return [(layer, edits_of(layer)) for layer in walk(self._model)]

    def _variables(self) -> dict[tuple[int, str], Variable]:
        own = {(number, name): x for number, call in self._chunks.calls for name, x in call.carried.variables.items()}
        return self._chunks.variables | own

    def _arrays(self, chunk: Any) -> tuple[list[Array], int]:
        """The checked inputs, and their number of steps."""
        keys, arrays = signature_of(self._model).input_names, []
        for key, value, shape in zip(keys, match(chunk, keys, "chunk", "input"), self._plan.shapes, strict=True):
            label, value = "chunk" if len(keys) == 1 else f"chunk[{key!r}]", unwrap(value, len(shape))
            is_empty = isinstance(value, np.ndarray) and not value.size
            arrays.append(fit_to_shape(value if is_empty else as_array(value, label, keeps_type=True), shape, label))
        lengths = {array.shape[1] for array in itertools.compress(arrays, self._plan.is_sequence)}
        if len(lengths) > 1:
            raise ShapeError(f"All sequences in a chunk need the same number of steps, got {sorted(lengths)}.")
        return arrays, lengths.pop()

    def _make_room(self, carried: Carried, steps: int) -> None:
        for name in carried.caches:
            if carried.variables[name].shape[0] < steps:
                # The functions hold the smaller cache.
                self._functions.clear()
                carried.make_room(name, reach(steps))

    def _set(self, position: int, values: Mapping[tuple[int, str], Array]) -> None:
        with LOCK:
            for _, call in self._chunks.calls:
                self._make_room(call.carried, call.time.ready(position))
            for key, variable in self._variables().items():
                whole = np.zeros(variable.shape, np.float32)
                if (value := values.get(key)) is not None:
                    whole.flat[: value.size] = value.ravel()
                variable.storage.write(whole)
            self._position, self._steady = position, {key: x for key, x in values.items() if key[0] == _INPUT}

    def _progress(self, length: int) -> Progress:
        return {time: (time.ready(self._position), time.ready(self._position + length)) for time in self._plan.times}

    def _outputs(self, arrays: Sequence[Any], progress: Progress) -> Any:
        plan = self._plan
        moves = {time for time, (first, end) in progress.items() if end > first}
        wanted = [bool(times & moves) and all(progress[time][1] for time in times) for times in self._sources]
        computed = iter(self._run(arrays, progress, wanted) if moves else ())

        def nothing(y: Tensor) -> Array | None:
            return np.zeros(resized(y.shape, 1, 0), handed_out(y.dtype)) if plan.is_sequence_of(y) else None

        results = [next(computed) if is_new else nothing(y) for is_new, y in zip(wanted, plan.outputs, strict=True)]
        return tree.refill(self._nesting, results)

    def _run(self, arrays: Sequence[Any], progress: Progress, wanted: list[bool]) -> list[Array]:
        """An array is None where the chunk has none."""
        model, plan = self._model, self._plan
        runtime_of(model).notice_changes(model)
        if self._checked_at != Edits.total:
            if self._edits() != self._structure:
                raise StateError(f"The layers of {title_of(model)} have changed. Make a new stream: model.stream().")
            self._checked_at = Edits.total
        for _, call in self._chunks.calls:
            self._make_room(call.carried, reach(progress[call.time][1]))
        given = {x: array for x, array in zip(plan.inputs, arrays, strict=True) if array is not None}

        def body(*inputs: Tensor) -> list[Tensor]:
            outputs = list(itertools.compress(plan.outputs, wanted))
            return self._chunks.graph(progress, outputs, dict(zip(given, inputs, strict=True)))

        specs, key = [(array.shape, x.dtype) for x, array in given.items()], self._chunks.key(progress)
        function = runtime_of(model).on_device(
            model, lambda device: self._functions.get((device, key, *wanted), lambda: Function(device, specs, body))
        )
        for target, array in zip(function.inputs, given.values(), strict=True):
            target[...] = array
        function.draw(Position(0, self._position))
        for number, check in function.input_checks:
            require_in_range(function.inputs[number], check)
        function.run()
        return function.results()
