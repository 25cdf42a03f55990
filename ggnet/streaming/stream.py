"""Running a sequence model on data as it arrives."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.backend.program import ProgramCache, new_trace
from ggnet.base import checks, tree
from ggnet.base.watching import Edits
from ggnet.data.arrays import as_array, fit_to_shape, match, unwrap
from ggnet.errors import ArgumentError, DataError, ShapeError, StateError
from ggnet.function import Computation, require_in_range
from ggnet.graph.tensor import Array, Shape, placeholder
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, StreamState, reach
from ggnet.networks.prediction import forward
from ggnet.streaming.plan import Plan

if TYPE_CHECKING:
    from ggnet.models.model import Model

#: For each stateful call: the steps that it has seen, and those that this chunk brings it.
Progress = Mapping[int, tuple[int, int]]


@dataclass(frozen=True, eq=False)
class StreamSnapshot:
    """A copy of a stream's state after `position` steps. It never changes, and it pickles."""

    position: int
    _layout: Any = field(repr=False)
    _values: Mapping[tuple[int, str], Array] = field(repr=False)


class _Chunk:
    """The program for chunks of one length that find the layers in one phase."""

    def __init__(self, model: "Model", plan: Plan, shapes: list[Shape], progress: Progress, wanted: list[bool]) -> None:
        device, numbers, states = model._runtime.device(model), itertools.count(), dict[int, StreamState]()

        def call(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if (number := next(numbers)) not in plan.calls:
                return layer.call(*args, **kwargs)
            seen, count = progress[number]
            if count:
                state = states[number] = StreamState(plan.calls[number].carried, seen, count, is_dry=False)
            else:
                state = StreamState(Carried(), 0, args[0].shape[1], is_dry=True)
            return layer.call(*args, **kwargs | {"stream": state})

        with new_trace(device).active() as trace:
            trace.call_layer = call
            inputs = [placeholder(shape) for shape in shapes]
            outputs = list(itertools.compress(forward(model, inputs), wanted))
            own = [variable for number in states for variable in plan.calls[number].carried.variables.values()]
            feeds = [(number, *feed) for number, state in states.items() for feed in state._feeds]
            updates = {variable: trace.updates[variable] for variable in own if variable in trace.updates}
            self.computation = Computation(device, trace, [*inputs, *(feed[1] for feed in feeds)], outputs, updates)
        self.program = self.computation.program
        arrays = self.computation.inputs[len(inputs) :]
        self.feeds = [(number, array, fill) for (number, _, fill), array in zip(feeds, arrays, strict=True)]


class Stream:
    """Runs a model on `batch_size` sequences, a chunk at a time. `Model.stream` makes one.

    The outputs of the chunks, joined along time, are those of `predict` on the whole sequences.
    """

    def __init__(self, model: "Model", batch_size: int = 1) -> None:
        model._require_built()
        self._model = model
        self._plan = Plan(model, checks.checked("stream", "batch_size", batch_size, checks.count))
        self._programs = ProgramCache()
        self._position = 0
        model._runtime.notice_changes(model)
        self._checked_at, self._structure = Edits.total, self._edits()
        # What a snapshot must agree on. Names may differ, as they do between two models from one function.
        self._layout = (
            self._plan.shapes,
            [weight.shape for weight in model.weights],
            [
                (number, type(call.layer).__name__, {name: x.shape for name, x in call.carried.variables.items()})
                for number, call in self._plan.calls.items()
            ],
            # Strides and padding show in the number of steps that come out.
            [[clock(steps) for steps in (1, 1000, 1001)] for _, clock in self._plan.outputs],
        )

    @property
    def position(self) -> int:
        """The number of steps that have been fed."""
        return self._position

    def feed(self, chunk: Any) -> Any:
        """The outputs for the next steps, which come as (batch, time, ...). On an error, the state stays as it was.

        An output that summarises the sequence is that of all steps so far, or None if no new step has reached it.
        """
        plan, (arrays, length) = self._plan, self._arrays(chunk)
        with LOCK:
            before, after = self._position, self._position + length
            wanted = [clock(after) > clock(before) for _, clock in plan.outputs]
            computed = iter(self._run(arrays, length, wanted) if length else ())
            results = [
                next(computed).copy() if is_new else None if empty is None else np.zeros(empty, np.float32)
                for is_new, (empty, _) in zip(wanted, plan.outputs, strict=True)
            ]
        return tree.refill(self._model._wiring.outputs, results)

    def snapshot(self) -> StreamSnapshot:
        """A copy of the state, for `restore` on this stream or on another of the same model."""
        values = {}
        with LOCK:
            for number, (_, clock, carried) in self._plan.calls.items():
                for name, variable in carried.variables.items():
                    value = variable.numpy()
                    values[number, name] = value[: clock(self._position)].copy() if name in carried.caches else value
            return StreamSnapshot(self._position, self._layout, values)

    def restore(self, snapshot: StreamSnapshot) -> None:
        """Go on from a snapshot's state."""
        checks.checked("restore", "snapshot", snapshot, checks.instance_of(StreamSnapshot, "from stream.snapshot()"))
        if snapshot._layout != self._layout:
            theirs, ours = (layout[0][0][0] for layout in (snapshot._layout, self._layout))
            what = f"a stream with batch_size={theirs}, not {ours}" if theirs != ours else "another model"
            raise ArgumentError(f"restore: the snapshot is from {what}.")
        self._set(snapshot.position, snapshot._values)

    def reset(self) -> None:
        """Start new sequences."""
        self._set(0, {})

    def __repr__(self) -> str:
        return f"<Stream of {self._model.name!r} at step {self._position}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._model, self._plan.shapes[0][0]), self.snapshot()

    __setstate__ = restore

    def _edits(self) -> list[tuple[Layer, int]]:
        return [(layer, layer._edits) for layer in self._model._walk()]

    def _arrays(self, chunk: Any) -> tuple[list[Array], int]:
        """The checked inputs, and their number of steps."""
        keys, arrays = self._model._wiring.input_names, []
        for key, value, shape in zip(keys, match(chunk, keys, "chunk", "input"), self._plan.shapes, strict=True):
            label, value = "chunk" if len(keys) == 1 else f"chunk[{key!r}]", unwrap(value, len(shape))
            is_empty = isinstance(value, np.ndarray) and not value.size
            arrays.append(fit_to_shape(value if is_empty else as_array(value, label), shape, label))
        lengths = {array.shape[1] for array in itertools.compress(arrays, self._plan.is_sequence)}
        if len(lengths) > 1:
            raise ShapeError(f"All sequences in a chunk need the same number of steps, got {sorted(lengths)}.")
        return arrays, lengths.pop()

    def _make_room(self, carried: Carried, steps: int) -> None:
        for name in carried.caches:
            if carried.variables[name].shape[0] < steps:
                # The programs hold the smaller cache.
                self._programs.clear()
                carried.make_room(name, reach(steps))

    def _set(self, position: int, values: Mapping[tuple[int, str], Array]) -> None:
        with LOCK:
            for _, clock, carried in self._plan.calls.values():
                self._make_room(carried, clock(position))
            for number, (_, _, carried) in self._plan.calls.items():
                for name, variable in carried.variables.items():
                    whole = np.zeros(variable.shape, np.float32)
                    if (value := values.get((number, name))) is not None:
                        whole[slice(len(value)) if name in carried.caches else ...] = value
                    variable.storage.write(whole)
            self._position = position

    def _run(self, arrays: list[Array], length: int, wanted: list[bool]) -> list[Array]:
        model, plan, position = self._model, self._plan, self._position
        model._runtime.notice_changes(model)
        if self._checked_at != Edits.total:
            if self._edits() != self._structure:
                raise StateError(f"The layers of {model._title} have changed. Make a new stream: model.stream().")
            self._checked_at = Edits.total
        progress, phases = {}, []
        for number, (_, clock, carried) in plan.calls.items():
            seen = clock(position)
            progress[number] = _, count = seen, clock(position + length) - seen
            phases += [count, *(phase(seen, count) for phase in carried.phases)]
            self._make_room(carried, reach(seen + count))
        key = model._runtime.device(model), length, *phases
        chunk = self._programs.get(key, lambda: _Chunk(model, plan, [x.shape for x in arrays], progress, wanted))
        computation = chunk.computation
        for target, array in zip(computation.inputs, arrays, strict=False):
            target[...] = array
        for number, target, fill in chunk.feeds:
            target[...] = fill(progress[number][0])
        for number, check in computation.input_checks:
            require_in_range(computation.inputs[number], check)
        # An index that the model computes is known to be bad only after the state has taken it in.
        before = self.snapshot() if computation.checks_on_device else None
        try:
            computation.run()
        except DataError:
            self.restore(before or self.snapshot())
            raise
        self._position += length
        return computation.outputs
