"""Dry runs of a model, which find what each layer carries between chunks, and prove the rest stepwise."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import tree
from ggnet.base.watching import runs_users_code
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import trace
from ggnet.graph.axes import Mixed, stand_ins
from ggnet.graph.dtypes import handed_out
from ggnet.graph.primitives import resized, unreshaped
from ggnet.graph.tensor import Array, Shape, Tensor, placeholder
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, Clock, StreamState
from ggnet.layers.structure import takes_stream, title_of
from ggnet.networks.network import Network
from ggnet.networks.prediction import forward, input_specs
from ggnet.networks.runtime import signature_of
from ggnet.streaming.timeline import Time, Timeline, require_in_step

#: Of the two runs. The second is past the usual limits that a model might cut its input to.
_LENGTHS = 1009, 4099


class Carrier(NamedTuple):
    """A call that is given a `StreamState`."""

    layer: Layer
    clock: Clock
    carried: Carried


def _positions(time: Time) -> Clock:
    """The clock of a sequence's own positions, of which one step of `time` may make several."""
    return time.clock if time.span == 1 else lambda steps: time.span * time.clock(steps)


def _sequence_inputs(model: Network) -> list[bool]:
    """Rows of numbers are sequences if their length is free or they are token ids. If not, they hold for all steps."""
    specs = signature_of(model).input_specs
    shapes = [spec.shape for spec in specs]
    is_sequence = [len(shape) > 2 or shape[1:] == (None,) for shape in shapes]
    if not all(is_sequence) and all(None not in shape[2:] for shape in shapes):
        length = next((shape[1] for shape in shapes if len(shape) > 2 and shape[1]), 1)
        with trace.Trace(is_dry=True).active() as dry:
            inputs = [placeholder([size or length for size in (1, *x.shape[1:])], x.dtype) for x in specs]
            with contextlib.suppress(ShapeError):
                forward(model, inputs)
        ids = {unreshaped(check.values) for check in dry.checks}
        is_sequence = [known or (x in ids and x.size > 1) for known, x in zip(is_sequence, inputs, strict=True)]
    return is_sequence


class Plan:
    def __init__(self, model: Network, batch_size: int) -> None:
        self.is_sequence, specs = _sequence_inputs(model), signature_of(model).input_specs
        #: Each input's shape, with None for time.
        self.shapes = [
            (batch_size, *([None, *spec.shape[2:]] if is_sequence else spec.shape[1:]))
            for spec, is_sequence in zip(specs, self.is_sequence, strict=True)
        ]
        if not any(self.is_sequence) or any(None in shape[2:] for shape in self.shapes):
            raise ShapeError(
                f"{title_of(model)} cannot stream: it needs an input of shape (batch, time, ...) whose other sizes "
                f"are known, but has {', '.join(str(spec.shape) for spec in specs)}."
            )
        #: By the number of the call, counting all layers' calls in order.
        self.calls: dict[int, Carrier] = {}
        shapes = [weight.shape for weight in model.weights] + [
            spec.shape for spec in getattr(signature_of(model), "specs", specs)
        ]
        short, long = (Timeline(next(stand_ins([*shapes, [batch_size]], least))) for least in _LENGTHS)
        self.dtypes = [spec[1] for spec in input_specs(model, [()] * len(specs), 1)]
        #: The outermost layer of each scope that is not a model: the one that the user put there.
        self._owners: dict[str, Layer] = {}
        try:
            #: For each output, its value with no steps (None unless it is a sequence), and its clock.
            self.outputs, first = self._run(model, short), self._fixed_shapes
            self._run(model, long)
            short.require_same_as(long)
            for (scope, why, ours), (*_, theirs) in zip(first, self._fixed_shapes, strict=False):
                if ours != theirs:
                    raise Mixed(scope, why)
        except Mixed as refusal:
            owner = self._owners.get(refusal.scope, model)
            is_own = runs_users_code(owner) and not takes_stream(owner)
            hint = " To carry state between chunks, give its `call` a `stream` parameter." * is_own
            raise ArgumentError(f"{title_of(owner)} cannot run chunk by chunk: {refusal.why}.{hint}") from None

    def _run(self, model: Network, timeline: Timeline) -> list[tuple[Array | None, Clock]]:
        self._timeline, self._numbers, self._is_inside = timeline, itertools.count(), False
        #: Shapes that must not depend on the length, each with its scope and the complaint if it does.
        self._fixed_shapes: list[tuple[str, str, Shape]] = []
        fed = Time(lambda steps: steps)
        with trace.Trace(is_dry=True, call_layer=self._call).active():
            inputs = [
                timeline.start(resized(shape, 1, timeline.size), dtype, fed) if is_timed else placeholder(shape, dtype)
                for shape, dtype, is_timed in zip(self.shapes, self.dtypes, self.is_sequence, strict=True)
            ]
            results: list[tuple[Array | None, Clock]] = []
            for y in forward(model, inputs):
                time = timeline.of(y) or fed._replace(span=0)
                rest = y.shape[2:] if timeline.leads(y, 1) else y.shape
                self._fixed_shapes.append((y.scope, "its output does not have the steps on axis 1", rest))
                empty = np.zeros(resized(y.shape, 1, 0), handed_out(y.dtype)) if time.span else None
                results.append((empty, _positions(time) if time.span else time.clock))
        return results

    def _call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        number, scope, timeline = next(self._numbers), trace.scope(), self._timeline
        if not isinstance(layer, Network):
            self._owners[scope] = self._owners.get(scope.rpartition("/")[0], layer)
        if self._is_inside:
            if takes_stream(layer):
                raise Mixed(scope, f"it has a `stream` parameter, and so has {title_of(layer)} inside it")
            return layer.call(*args, **kwargs)
        try:
            if takes_stream(layer) and isinstance(args[0], Tensor) and timeline.leads(args[0], 1):
                outputs = self._call_stateful(number, layer, args, kwargs)
            else:
                outputs = layer.call(*args, **kwargs)
        except ShapeError:
            if times := self._times((args, kwargs)):
                require_in_step(times, scope)
            raise Mixed(scope, "it needs a sequence of one fixed length") from None
        if trace.current().noise:
            raise Mixed(scope, "it draws random numbers")
        for y in tree.leaves(outputs):
            if isinstance(y, Tensor) and (time := timeline.of(y)) and time.span > 1 and y.ndim == 2:
                raise Mixed(scope, "it turns the steps into features")
        return outputs

    def _times(self, arguments: Any) -> list[Time]:
        return [time for x in tree.leaves(arguments) if isinstance(x, Tensor) and (time := self._timeline.of(x))]

    def _call_stateful(self, number: int, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        timeline, carried, length = self._timeline, Carried(), args[0].shape[1]
        require_in_step(times := self._times((args, kwargs)), trace.scope())
        clock = _positions(times[0])
        self.calls[number], self._is_inside = Carrier(layer, clock, carried), True
        outputs = layer.call(*args, **kwargs | {"stream": StreamState(carried, 0, length, is_dry=True)})
        self._is_inside = False
        for variable in carried.variables.values():
            self._fixed_shapes.append(
                (trace.scope(), "the shape of its state depends on the chunk's length", variable.shape)
            )

        def vouched_for(y: Tensor) -> Tensor:
            """A stand-in with no history: the layer itself answers for how `y` follows from its inputs."""
            if later := carried.output_clock:
                return timeline.start(
                    resized(y.shape, 1, timeline.size), y.dtype, Time(lambda steps: later(clock(steps)))
                )
            is_sequence = y.shape[1:2] == (length,)
            why = "its output does not have one step for each of its input's"
            self._fixed_shapes.append((trace.scope(), why, y.shape[2:] if is_sequence else y.shape))
            return timeline.start(y.shape, y.dtype, times[0] if is_sequence else Time(clock, 0))

        return tree.transform(vouched_for, outputs)
