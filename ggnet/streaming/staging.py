"""One dry run of a model, cut into graphs that each treat the steps of one `Time` alike and apart.

Between those graphs lie reads, and calls of layers that carry a state of their own.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggnet.base import tree
from ggnet.errors import ShapeError
from ggnet.graph import composites, nn, trace
from ggnet.graph import primitives as p
from ggnet.graph.axes import MIXES, Mixed, Place
from ggnet.graph.bodies import Body
from ggnet.graph.noise import FEED
from ggnet.graph.tensor import OUTPUT, Shape, Tensor, ancestors, copy, outputs_of, placeholder
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, LeftToPlan, StreamState
from ggnet.layers.structure import takes_stream, title_of
from ggnet.networks.network import Network
from ggnet.streaming.carriers import Call, Given, with_masks
from ggnet.streaming.clocks import Clock, Time, slowest
from ggnet.streaming.reads import Reach, Read
from ggnet.streaming.timeline import Timeline

_SLIDING = "convolve", "convolve_depthwise", "max_pool", "average_pool", "patches", "windows"
#: With fewer, an axis of time cannot be told from others.
_LEAST_STEPS = 4


class Alignment(NamedTuple):
    """Strided "same" padding depends on the length, so a stream must take one for granted."""

    scope: str
    length: Clock
    reach: Reach

    def holds(self, fed: int) -> bool:
        return nn.same_padding(self.length(fed), self.reach.stride, self.reach.extent)[0] == self.reach.lead


class Memory(NamedTuple):
    """What attention keeps."""

    #: The most steps that it sees. If it `is_bounded`, by default those of a sequence of the inputs' fixed length.
    window: int | None = None
    is_bounded: bool = False
    #: Whether a layer with a window of its own keeps only that.
    forgets: bool = True


class Staging:
    """`length` is that of the whole sequence, if it is known."""

    def __init__(self, steps: int, length: int | None, memory: Memory) -> None:
        self.timeline, self._length, self._memory = Timeline(), length, memory
        self.times = [Time(fed := Clock(), fed, steps)]
        #: In an order to run in, each with the number of the layer call that it lies in, counting all in order.
        self.events: list[tuple[int, Read | Call]] = []
        self.alignments: list[Alignment] = []
        #: What each traced tensor has become, or why it cannot stream.
        self.new: dict[Tensor, Any] = {}
        #: The outermost layer of each scope that is not a model: the one that the user put there.
        self.owners: dict[str, Layer] = {}
        self._numbers, self._number, self._is_inside = itertools.count(), 0, False
        self._waiting: dict[tuple[Tensor, Time], Tensor] = {}

    def start(self, shape: Shape, dtype: str) -> Tensor:
        return self._declared(placeholder(shape, dtype), self.times[0], Place(1))

    def _declared(self, y: Tensor, time: Any, place: Place | None) -> Tensor:
        self.new[y] = y
        return self.timeline.declare(y, time, place)

    def first_refusal(self) -> Mixed | None:
        return next((x for x in self.new.values() if isinstance(x, Mixed)), None)

    def staged(self, tensors: Sequence[Tensor]) -> list[Any]:
        """A refusal counts only once it reaches an output."""
        for node in ancestors(tensors, self.new):
            inputs = [self.new[x] for x in node.inputs]
            try:
                refusal = next((x for x in inputs if isinstance(x, Mixed)), None)
                self.new[node] = refusal or trace.in_scope(node.scope, lambda y: self._node(y, inputs), node)  # noqa: B023
            except Mixed as error:
                self.new[node] = error
        return [self.new[x] for x in tensors]

    def _written(self, equal: Any) -> Any:
        results = self.staged(equal if isinstance(equal, list) else [equal])
        return results if isinstance(equal, list) else results[0]

    def _node(self, node: Tensor, inputs: list[Any]) -> Any:
        if node.op is FEED:
            raise Mixed(node.scope, "it draws random numbers")
        if node.op is OUTPUT:
            return inputs[0][node.attrs["index"]]
        y = node.on(inputs) if inputs else node
        if any(isinstance(self.timeline.of(x), Time) for x in inputs):
            if (result := self._across_steps(y)) is not None:
                return result
            y = node.on(self._joined(inputs))
            if any(isinstance(x, Body) for x in composites.arguments(y)):
                # A body has the shapes of one length.
                for output in _outputs(y):
                    self.timeline.of(output)
                return self._written(composites.expanded(y))
        for output in (results := _outputs(y)):
            self.timeline.of(output)
            self.new[output] = output
        return results if "shapes" in y.attrs else y

    # Steps that pass from one time to another

    def _time(self, ready: Clock, total: Clock, steps: int) -> Time:
        if steps < _LEAST_STEPS:
            raise ShapeError("The sequence is too short.")
        self.times.append(time := Time(ready, total, steps))
        return time

    def _read(self, x: Tensor, time: Time, times: int, reach: Reach) -> Tensor:
        origin, (axis, span) = self.timeline.of(x), self.timeline.place(x)
        size = x.shape[axis] // (times * origin.steps) * ((time.steps - 1) * reach.stride + reach.extent)
        window = placeholder(p.resized(x.shape, axis, size), x.dtype)
        self.events.append((self._number, Read(window, time, x, origin, Place(axis, span), times, reach)))
        return self._declared(window, time, Place(axis, span // times))

    def _slid(self, x: Tensor, axis: int, reach: Reach, tail: int) -> Tensor:
        """The windows of `x` with `reach.lead` positions before it and `tail` after. Either may cut some off."""
        origin, times = self.timeline.of(x), self.timeline.positions(x, axis)
        shift = reach.lead - reach.extent + reach.stride
        ready = origin.ready.changed(times=times).changed(shift, reach.stride)
        is_prompt = not tail and origin.ready is origin.total
        total = ready if is_prompt else origin.total.changed(times=times).changed(shift + tail, reach.stride)
        steps = (x.shape[axis] + shift + tail) // reach.stride
        return self._read(x, self._time(slowest([total, ready]) if tail < 0 else ready, total, steps), times, reach)

    def _joined(self, inputs: Sequence[Tensor], by_position: int = 1) -> list[Tensor]:
        """On one time, where those that come early wait for the others."""
        found = {x: time for x in inputs if (time := self.timeline.of(x))}
        times = sorted({time for time in found.values() if isinstance(time, Time)}, key=self.times.index, reverse=True)
        if any(isinstance(time, frozenset) for time in found.values()):
            raise Mixed(trace.scope(), "it gives each step a summary of the whole sequence")
        steps = math.lcm(*(time.steps for time in times), by_position)
        if len(times) == 1 and steps == times[0].steps:
            return list(inputs)
        fits = all(self.timeline.place(x).span % (steps // time.steps) == 0 for x, time in found.items())
        if not fits or len({time.ready.rate * (steps // time.steps) for time in times}) > 1:
            raise Mixed(trace.scope(), "it joins sequences of different lengths")
        ready = slowest([time.ready.changed(times=steps // time.steps) for time in times])
        total = slowest([time.total.changed(times=steps // time.steps) for time in times])
        joint = times[0] if (ready, total) == (times[0].ready, times[0].total) else self._time(ready, total, steps)
        for x, time in found.items():
            if time is not joint and (x, joint) not in self._waiting:
                self._waiting[x, joint] = self._read(x, joint, steps // time.steps, Reach())
        return [self._waiting.get((x, joint), x) for x in inputs]

    def _across_steps(self, y: Tensor) -> Tensor | None:
        """For an op that reads several steps, or adds or drops some."""
        name, x = y.op.name, y.inputs[0]
        axis = (place := self.timeline.place(x)) and place.axis
        if not (place and self.timeline.positions(x, axis)) or any(map(self.timeline.of, y.inputs[1:])):
            return None
        if name in ("slice", "embed") and y.shape[axis] != x.shape[axis]:
            return self._resized(y, axis)
        if axis not in (1, 2) or name not in (*_SLIDING, "convolve_transposed", "fold"):
            return None
        arguments: list[Any] = [x, y.attrs["window"], [(0, 0)] * 2] if "window" in y.attrs else composites.arguments(y)
        *given, window, padding = arguments
        if name in _SLIDING:
            return self._sliding(y, axis, given, window, list(padding))
        return self._overlapping(y, axis, given, window, list(padding))

    def _resized(self, y: Tensor, axis: int) -> Tensor | None:
        (x,), starts, is_cut = y.inputs, y.attrs["starts"], y.op is p.SLICE
        if y.attrs["steps"][axis] > 1 or y.shape[axis] < _LEAST_STEPS:
            return None
        lead = -starts[axis] if is_cut else starts[axis]
        x = self._slid(x, axis, Reach(lead=lead, fill=y.attrs.get("fill", 0.0)), y.shape[axis] - x.shape[axis] - lead)
        return self._written(y.on([x], starts=p.resized(starts, axis, 0)))  # type: ignore[no-any-return]

    def _sliding(self, y: Tensor, axis: int, given: list[Any], window: p.Window, padding: list[Any]) -> Tensor | None:
        (x, *weights), side, name = given, axis - 1, y.op.name
        extent, stride, (lead, tail) = window.extent[side], window.strides[side], padding[side]
        if (extent, stride, lead, tail) == (1, 1, 0, 0):
            return None
        length = self.timeline.of(x).total.changed(times=self.timeline.positions(x, axis))
        if is_same := isinstance(padding[side], nn.Same):
            lead = nn.same_padding(length(self._length) if self._length else stride, stride, extent)[0]
            tail = extent - 1 - lead
        reach = Reach(extent, stride, lead, window.dilation[side], -math.inf if name == "max_pool" else 0.0)
        self.alignments += [Alignment(y.scope, length, reach)] * is_same
        padding[side] = 0, 0

        def applied(x: Tensor) -> Tensor:
            return y.on([x]) if name == "windows" else composites.node_of(y.op, [x, *weights, window, padding], y.shape)

        time = self.timeline.of(read := self._slid(x, axis, reach, tail))
        result = applied(read)
        if name == "average_pool" and (lead or tail):
            # Padding does not count.
            ones = self._written(1 + 0 * p.unary("finite", x))
            result = result / applied(self._read(ones, time, self.timeline.positions(x, axis), reach))
        return self._declared(result, time, Place(axis))

    def _overlapping(self, y: Tensor, axis: int, given: list[Any], window: p.Window, crop: list[Any]) -> Tensor | None:
        """A transposed convolution. Each step gives `stride` positions, to which the last few steps add."""
        (x, *weights), side = given, axis - 1
        extent, stride, (before, after) = window.extent[side], window.strides[side], crop[side]
        if (extent, before, after) == (stride, 0, 0):
            return None
        count = math.ceil(extent / stride)
        # Past the last step's own, the result has so many positions, and takes so many steps of zeros to make them.
        rest = extent - stride - after
        tail = max(math.ceil(rest / stride), 0)
        read = self._slid(x, axis, Reach(count, 1, count - 1), tail)
        crop[side] = (count - 1) * stride, extent - stride
        overlap: Any = nn.convolve_transposed if weights else nn.folded
        wide: Tensor = overlap(read, *weights, window, crop)
        if p.resized(wide.shape, axis, 1) != p.resized(y.shape, axis, 1):
            raise Mixed(y.scope, MIXES)
        self._declared(wide, self.timeline.of(read), Place(axis, stride))
        if not before and rest == tail * stride:
            return wide
        return self._slid(wide, axis, Reach(lead=-before), rest - tail * stride)

    # Layers

    def call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for `layer.call`."""
        number, scope = next(self._numbers), trace.scope()
        if not isinstance(layer, Network):
            self.owners[scope] = self.owners.get(scope.rpartition("/")[0], layer)
        if self._is_inside:
            if takes_stream(layer):
                raise Mixed(scope, f"it has a `stream` parameter, and so has {title_of(layer)} inside it")
            return layer.call(*args, **kwargs)
        outputs, refusal = None, None
        try:
            outputs = self._carrying(number, layer, args, kwargs) if takes_stream(layer) else None
        except Mixed as error:
            refusal = error
        try:
            outputs = layer.call(*args, **kwargs) if outputs is None else outputs
        except ShapeError as error:
            vars(error).setdefault("scope", scope)
            if refusal:
                self.new[placeholder(())] = refusal
            raise
        self._number, tensors = number, [y for y in tree.leaves(outputs) if isinstance(y, Tensor)]
        if refusal:
            self.new |= dict.fromkeys(copies := [copy(y) for y in tensors], refusal)
            return tree.refill(outputs, copies)
        for y, new in zip(tensors, self.staged(tensors), strict=True):
            if isinstance(new, Tensor) and y.ndim == 2 and (place := self.timeline.place(new)) and place.span > 1:
                self.new[y] = Mixed(scope, "it turns the steps into features")
        return outputs

    def _carrying(self, number: int, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the layer's own ops decide."""
        given, current = with_masks((args, kwargs)), trace.current()
        inputs = self.staged(given)
        is_refused = any(isinstance(x, Mixed) for x in inputs)
        if is_refused or not (isinstance(args[0], Tensor) and self.timeline.positions(inputs[0], 1)):
            return None
        carried, length, checks = Carried(), args[0].shape[1], len(current.checks)
        carried.window, carried.forgets = self._memory.window, self._memory.forgets
        if self._memory.is_bounded and self._length and not carried.window:
            carried.window = self.timeline.of(inputs[0]).total(self._length) * self.timeline.positions(inputs[0], 1)
        noise = len(current.noise)
        self._is_inside = True
        try:
            results = layer.call(*args, **kwargs | {"stream": StreamState(carried, length)})
        except LeftToPlan:
            return None
        finally:
            self._is_inside = False
            del current.checks[checks:]
        if len(current.noise) > noise:
            raise Mixed(trace.scope(), "it draws random numbers")
        inputs = self._joined(inputs, length)
        time, places = self.timeline.of(inputs[0]), iter(range(len(given)))

        def numbered(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return Given(min(next(places) for _ in with_masks(leaf)), leaf.mask is not None)

        def stand_in(y: Tensor) -> Tensor:
            is_sequence = y.shape[1:2] == (length,)
            where = (time, Place(1)) if is_sequence else (frozenset([time]), None)
            outputs.append(new := self._declared(placeholder(y.shape, y.dtype), *where))
            new.mask = None if y.mask is None else stand_in(y.mask)
            return new

        outputs: list[Tensor] = []
        arguments = tree.transform(numbered, (args, kwargs))
        self.events.append(
            (number, Call(layer, time, carried, arguments, inputs, outputs, trace.scope(), current.training))
        )
        return tree.transform(stand_in, results)


def _outputs(node: Tensor) -> list[Tensor]:
    return outputs_of(node) if "shapes" in node.attrs else [node]
