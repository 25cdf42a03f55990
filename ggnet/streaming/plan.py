"""Dry runs of a model, which find what each layer carries between chunks, and prove the rest stepwise."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

from ggnet.base import tree
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import trace
from ggnet.graph.primitives import resized, unreshaped
from ggnet.graph.tensor import Shape, Tensor, placeholder
from ggnet.graph.timeline import Clock, NotStepwise, Time, Timeline, require_in_step
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, StreamState
from ggnet.layers.symbolic import recur_shapes
from ggnet.networks.prediction import forward

if TYPE_CHECKING:
    from ggnet.models.model import Model

#: The least length of the second run: past the usual limits that a model might cut its input to.
_LONG = 4097


class Stateful(NamedTuple):
    """A call that is given a `StreamState`."""

    layer: Layer
    clock: Clock
    carried: Carried


def _positions(time: Time) -> Clock:
    """The clock of a sequence's own positions, of which one step of `time` may make several."""
    return time.clock if time.span == 1 else lambda steps: time.span * time.clock(steps)


def _sequence_inputs(model: "Model") -> list[bool]:
    """Rows of numbers are sequences if their length is free or they are token ids. If not, they hold for all steps."""
    shapes = [symbol.shape for symbol in model.inputs]
    is_sequence = [len(shape) > 2 or shape[1:] == (None,) for shape in shapes]
    if not all(is_sequence) and all(None not in shape[2:] for shape in shapes):
        length = next((shape[1] for shape in shapes if len(shape) > 2 and shape[1]), 1)
        with trace.Trace({"recur": recur_shapes}).active() as dry:
            inputs = [placeholder(size or length for size in (1, *shape[1:])) for shape in shapes]
            with contextlib.suppress(ShapeError):
                forward(model, inputs)
        ids = {unreshaped(check.values) for check in dry.checks}
        is_sequence = [known or (x in ids and x.size > 1) for known, x in zip(is_sequence, inputs, strict=True)]
    return is_sequence


class Plan:
    def __init__(self, model: "Model", batch_size: int) -> None:
        self.is_sequence = _sequence_inputs(model)
        #: Each input's shape, with None for time.
        self.shapes = [
            (batch_size, *([None, *symbol.shape[2:]] if is_sequence else symbol.shape[1:]))
            for symbol, is_sequence in zip(model.inputs, self.is_sequence, strict=True)
        ]
        if not any(self.is_sequence) or any(None in shape[2:] for shape in self.shapes):
            raise ShapeError(
                f"{model._title} cannot stream: it needs an input of shape (batch, time, ...) whose other sizes "
                f"are known, but has {model.input_shape}."
            )
        #: By the number of the call, counting all layers' calls in order.
        self.calls: dict[int, Stateful] = {}
        shapes = [weight.shape for weight in model.weights] + [spec.shape for spec in model._wiring.specs]
        sizes = [batch_size, *filter(None, itertools.chain(*shapes))]
        #: The outermost layer of each scope that is not a model: the one that the user put there.
        self._owners: dict[str, Layer] = {}
        try:
            #: For each output, its shape with no steps (None unless it is a sequence), and its clock.
            self.outputs = self._run(model, short := Timeline(sizes))
            self._run(model, long := Timeline(sizes, _LONG))
            short.require_same_as(long)
        except NotStepwise as refusal:
            owner = self._owners.get(refusal.scope, model)
            is_own = owner._is_traced and not owner._takes_stream
            hint = " To carry state between chunks, give its `call` a `stream` parameter." * is_own
            raise ArgumentError(f"{owner._title} cannot run chunk by chunk: {refusal.why}.{hint}") from None

    def _run(self, model: "Model", timeline: Timeline) -> list[tuple[Shape | None, Clock]]:
        self._timeline, self._numbers, self._is_inside = timeline, itertools.count(), False
        fed = Time(lambda steps: steps)
        overrides = {"recur": lambda *arguments: recur_shapes(*arguments) if self._is_inside else None}
        with trace.Trace(overrides, call_layer=self._call).active():
            inputs = [placeholder(size or timeline.steps for size in shape) for shape in self.shapes]
            timeline.known |= {x: fed if timed else None for x, timed in zip(inputs, self.is_sequence, strict=True)}
            results: list[tuple[Shape | None, Clock]] = []
            for y in forward(model, inputs):
                time = timeline.of(y) or fed._replace(span=0)
                if timeline.axes(y.shape) and not timeline.is_sequence(y):
                    raise NotStepwise(y.scope, "its output does not have the steps on axis 1")
                results.append((resized(y.shape, 1, 0), _positions(time)) if time.span else (None, time.clock))
        return results

    def _call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        number, scope, timeline = next(self._numbers), trace.scope(), self._timeline
        if not hasattr(layer, "_topology"):
            self._owners[scope] = self._owners.get(scope.rpartition("/")[0], layer)
        if self._is_inside:
            if layer._takes_stream:
                raise NotStepwise(scope, f"it has a `stream` parameter, and so has {layer._title} inside it")
            return layer.call(*args, **kwargs)
        try:
            if layer._takes_stream and isinstance(args[0], Tensor) and timeline.is_sequence(args[0]):
                outputs = self._call_stateful(number, layer, args, kwargs)
            else:
                outputs = layer.call(*args, **kwargs)
        except ShapeError:
            if times := self._times((args, kwargs)):
                require_in_step(times, scope)
            raise NotStepwise(scope, "it needs a sequence of one fixed length") from None
        if trace.current().noise:
            raise NotStepwise(scope, "it draws random numbers")
        for y in tree.leaves(outputs):
            if isinstance(y, Tensor) and (time := timeline.of(y)) and time.span > 1 and y.ndim == 2:
                raise NotStepwise(scope, "it turns the steps into features")
        return outputs

    def _times(self, arguments: Any) -> list[Time]:
        return [time for x in tree.leaves(arguments) if isinstance(x, Tensor) and (time := self._timeline.of(x))]

    def _call_stateful(self, number: int, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        timeline, carried, length = self._timeline, Carried(), args[0].shape[1]
        require_in_step(times := self._times((args, kwargs)), trace.scope())
        clock = _positions(times[0])
        self.calls[number], self._is_inside = Stateful(layer, clock, carried), True
        outputs = layer.call(*args, **kwargs | {"stream": StreamState(carried, 0, length, is_dry=True)})
        self._is_inside = False
        if any(timeline.axes(variable.shape) for variable in carried.variables.values()):
            raise NotStepwise(trace.scope(), "the shape of its state depends on the chunk's length")

        def vouched_for(y: Tensor) -> Tensor:
            """A stand-in with no history: the layer itself answers for how `y` follows from its inputs."""
            if later := carried.output_clock:
                y, time = placeholder(resized(y.shape, 1, timeline.steps)), Time(lambda steps: later(clock(steps)))
            elif y.shape[1:2] == (length,) or not timeline.axes(y.shape):
                y, time = placeholder(y.shape), times[0] if y.shape[1:2] == (length,) else Time(clock, 0)
            else:
                raise NotStepwise(trace.scope(), "its output does not have one step for each of its input's")
            timeline.known[y] = time
            return y

        return tree.transform(vouched_for, outputs)
