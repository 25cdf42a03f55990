"""Running a sequence model on data as it arrives."""

import copy
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import checks, tree
from ggnet.base.watching import Edits, Opaque, edits_of
from ggnet.data.arrays import as_array, fit_to_shape, match, unwrap
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.graph import trace
from ggnet.graph.noise import Position
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, StreamState, reach
from ggnet.layers.structure import title_of, walk
from ggnet.networks.network import Network
from ggnet.networks.prediction import forward
from ggnet.networks.preprocessor import refuse_host_layers
from ggnet.networks.runtime import runtime_of, signature_of
from ggnet.streaming.plan import Plan
from ggnet.tracing.function import Cache, Function, require_in_range

__all__ = ["Stream", "StreamSnapshot"]

#: For each stateful call: the steps that it has seen, and those that this chunk brings it.
Progress = Mapping[int, tuple[int, int]]


@dataclass(frozen=True, eq=False)
class StreamSnapshot(Opaque):
    """A copy of a stream's state after `position` steps. It never changes, and it pickles."""

    position: int
    _layout: Any = field(repr=False)
    _values: Mapping[tuple[int, str], Array] = field(repr=False)


def _chunk(model: Network, plan: Plan, progress: Progress, wanted: list[bool], *inputs: Tensor) -> list[Tensor]:
    """The graph for chunks of one length that find the layers in one phase."""
    numbers, current, feeds = itertools.count(), trace.current(), dict[Any, Tensor]()

    def call(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (number := next(numbers)) not in plan.calls:
            return layer.call(*args, **kwargs)
        (_, clock, carried), (seen, count) = plan.calls[number], progress[number]
        state = (
            StreamState(carried, seen, count, False, clock, feeds)
            if count
            else StreamState(Carried(), 0, args[0].shape[1], True)
        )
        return layer.call(*args, **kwargs | {"stream": state})

    current.call_layer = call
    outputs = forward(model, list(inputs))
    own = {variable for one in plan.calls.values() for variable in one.carried.variables.values()}
    current.updates = {variable: value for variable, value in current.updates.items() if variable in own}
    return list(itertools.compress(outputs, wanted))


class Stream(Opaque):
    """Runs a model on `batch_size` sequences, a chunk at a time. `Model.stream` makes one.

    The outputs of the chunks, joined along time, are those of `predict` on the whole sequences.
    """

    def __init__(self, model: Network, batch_size: int = 1) -> None:
        refuse_host_layers(model, "A stream")
        self._model = model
        self._plan = Plan(model, checks.checked("stream", "batch_size", batch_size, checks.count))
        self._functions = Cache()
        self._position = 0
        runtime_of(model).notice_changes(model)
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
                next(computed) if is_new else copy.copy(empty)
                for is_new, (empty, _) in zip(wanted, plan.outputs, strict=True)
            ]
        return tree.refill(signature_of(self._model).outputs, results)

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
        return [(layer, edits_of(layer)) for layer in walk(self._model)]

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
        runtime_of(model).notice_changes(model)
        if self._checked_at != Edits.total:
            if self._edits() != self._structure:
                raise StateError(f"The layers of {title_of(model)} have changed. Make a new stream: model.stream().")
            self._checked_at = Edits.total
        progress, phases = {}, []
        for number, (_, clock, carried) in plan.calls.items():
            seen = clock(position)
            progress[number] = _, count = seen, clock(position + length) - seen
            phases += [count, *(phase(seen, count) for phase in carried.phases)]
            self._make_room(carried, reach(seen + count))
        specs = [(x.shape, dtype) for x, dtype in zip(arrays, plan.dtypes, strict=True)]
        body = functools.partial(_chunk, model, plan, progress, wanted)
        function = runtime_of(model).on_device(
            model,
            lambda device: self._functions.get(
                (device, length, *wanted, *phases), lambda: Function(device, specs, body)
            ),
        )
        for target, array in zip(function.inputs, arrays, strict=True):
            target[...] = array
        function.draw(Position(0, position))
        for number, check in function.input_checks:
            require_in_range(function.inputs[number], check)
        function.run()
        self._position += length
        return function.results()
