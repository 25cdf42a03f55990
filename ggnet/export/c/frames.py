"""A model that takes one frame at a time.

A tensor is then a sequence, of which each call gives some new frames; or a summary of the sequence so far; or
fixed, if it comes only from inputs that have no time axis.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ggnet import layers as L
from ggnet.base import tree
from ggnet.base.tree import Slot
from ggnet.errors import ShapeError
from ggnet.export.c.calls import Calls, Traced, Value, trace
from ggnet.export.c.code import View
from ggnet.export.c.constants import Weights
from ggnet.export.c.flattening import GLOBAL_POOLING, WINDOW_POOLING, End, Flat, Refusal, Step
from ggnet.export.c.interface import Interface, Port, claim_names
from ggnet.export.c.timing import Timing, can_join, slowest
from ggnet.export.c.whole import checked_input
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.axes import keeps_apart
from ggnet.graph.sliding import FIRST, convolved, image_size, window_of
from ggnet.graph.tensor import Tensor
from ggnet.layers.activation import activation_function
from ggnet.layers.convolution import margins_of
from ggnet.layers.recurrent import Recurrent, state_count

#: Past any limit that a step might cut its input to.
_LONG = 1_000_003
_WINDOWED = L.Conv1D, L.Conv2D, *WINDOW_POOLING
_PADDED = L.ZeroPadding1D, L.ZeroPadding2D


class Frames(NamedTuple):
    """A sequence's new frames: `new` of them, in views whose first axis has room for `timing.most`."""

    value: Value
    timing: Timing
    new: str

    def at(self, index: str) -> Value:
        """One frame, as a batch of one sequence."""
        return self.value.each(lambda view: view.row(index).packed_as((1, 1, *view.shape[1:])))


def compile_frames(flat: Flat, name: str, weights: Weights) -> Interface:
    """Raises a `Refusal` for a model that cannot run frame by frame."""
    timed = _timed_inputs(flat)
    input_names, output_names = claim_names(flat, name, weights)
    stream = _Stream(weights, timed[0].shape[0])
    for number, end in enumerate(flat.inputs):
        value = checked_input(stream.code, number, (1, *end.shape[end in timed :]))
        if end in timed:
            stream.sequences[end.slot] = Frames(value, Timing(), "1")
        else:
            stream.values[end.slot] = value
    stream.run(flat)

    inputs = [stream.port(end, label) for end, label in zip(flat.inputs, input_names, strict=True)]
    outputs = [stream.port(end, label) for end, label in zip(flat.outputs, output_names, strict=True)]
    code = stream.code
    return Interface(name, inputs, outputs, *code.finish(), code.memory, code.counters, code.fails_late)


def _timed_inputs(flat: Flat) -> list[End]:
    """Those with a time axis. An input of one axis has it if it holds token ids or a mask."""
    if any(end.columns for end in flat.inputs):
        raise Refusal("the model takes the rows of a data frame.")
    per_step: set[Slot] = set()
    for step in reversed(flat.steps):
        is_plain = not getattr(step.layer, "weights", None) and not isinstance(step.layer, GLOBAL_POOLING)
        if isinstance(step.layer, L.Embedding) or (is_plain and per_step.intersection(step.outputs)):
            per_step.update(step.inputs)
        per_step.update(slot for slot in tree.leaves(step.argument("mask")) if isinstance(slot, Slot))
    certain = [end for end in flat.inputs if len(end.shape) > 1 or None in end.shape]
    likely = [end for end in flat.inputs if len(end.shape) == 1 and end.slot in per_step]
    lengths = {end.shape[0] for end in certain} or {max((end.shape[0] or 0 for end in likely), default=0)}
    timed = [end for end in flat.inputs if end in certain + likely and end.shape[0] in lengths]
    if not timed:
        raise Refusal("no input has a time axis.")
    if len(lengths) > 1:
        raise Refusal(f"the inputs {', '.join(repr(end.name) for end in timed)} differ in length.")
    return timed


def _on_taps(layer: Any, inputs: Tensor, training: Any = None) -> Tensor:
    """A convolution, where axis 1 holds just the frames that one output frame reads."""
    window = window_of(layer.kernel_size, layer.strides, (1, *layer.dilation_rate[1:]))
    padding = nn.window_padding("valid" if layer.padding == "causal" else layer.padding, image_size(inputs), window)
    return activation_function(layer.activation)(convolved(inputs, layer.kernel, layer.bias, window, padding))


def _in_order(steps: Sequence[Step]) -> list[Step]:
    """First those that no state comes before, so that a bad token id is found while the state is still whole."""
    early: list[Step] = []
    late: list[Step] = []
    behind_state: set[Slot] = set()
    for step in steps:
        if isinstance(step.layer, (Recurrent, *_WINDOWED, *_PADDED)) or behind_state.intersection(step.inputs):
            behind_state.update(step.outputs)
            late.append(step)
        else:
            early.append(step)
    return early + late


class _Stream(Calls):
    def __init__(self, weights: Weights, length: int | None) -> None:
        super().__init__(weights)
        self.length = length
        self.sequences: dict[Slot, Frames] = {}
        #: The fixed tensors and the summaries.
        self.values: dict[Slot, Value] = {}
        #: Per summary, the counters that tell whether its recurrent layers have had a frame.
        self.summaries: dict[Slot, list[str]] = {}

    def run(self, flat: Flat) -> None:
        code, last = self.code, []
        for step in _in_order(flat.steps):
            needs = [flag for slot in step.inputs for flag in self.summaries.get(slot, ())]
            if any(slot in self.sequences for slot in step.inputs):
                if needs:
                    raise Refusal(f"{step.title} joins a sequence with a summary of all of one.")
                self._advance(step)
            elif needs:
                self.summaries |= {slot: sorted(set(needs)) for slot in step.outputs}
                last.append(step)
            else:
                self.values.update(zip(step.outputs, self.whole(step, self.values), strict=True))

        outputs = {View.of(f"out{number}", ()): end.slot for number, end in enumerate(flat.outputs)}
        with code.inside("if (is_last)"):
            for step in last:
                self.values.update(zip(step.outputs, self.whole(step, self.values), strict=True))
            for number, (target, slot) in enumerate(outputs.items()):
                if slot not in self.sequences:
                    with code.inside(f"if ({' && '.join(self.summaries[slot])})" if slot in self.summaries else ""):
                        code.copy(target, self.values[slot].data)
                        code.add(f"state->written[{number}] = 1;")
        for number, (target, slot) in enumerate(outputs.items()):
            if frames := self.sequences.get(slot):
                frame, written = frames.value.data.row(0), f"state->written[{number}]"
                code.copy(target.shifted(written, frame.size), frame, frames.new)
                code.add(f"{written} += {frames.new};")

    def port(self, end: End, name: str) -> Port:
        if not (frames := self.sequences.get(end.slot)):
            return Port(end, name, self.values[end.slot].data.shape[1:])
        length = self.length and int(frames.timing(self.length))
        return Port(end, name, frames.value.data.shape[1:], True, length, frames.timing.most)

    def _advance(self, step: Step) -> None:
        layer = step.layer
        self.announce(step)
        given = self._aligned(step)
        if getattr(layer, "data_format", None) == FIRST:
            raise Refusal(f"{step.title} has its channels on axis 1, where the frames are.")
        if isinstance(layer, Recurrent):
            return self._recur_frames(step, given)
        if isinstance(layer, _WINDOWED):
            results = self._slide(step, given)
        elif isinstance(layer, _PADDED):
            results = self._pad(step, given)
        else:
            times = self._growth(step, given)
            results = self._each_frame(step, layer, given, times)
        self.sequences.update(zip(step.outputs, results, strict=True))

    def _trace(self, step: Step, function: Callable[..., Any], given: Mapping[Slot, Frames], length: int) -> Traced:
        shapes = {
            slot: [(1, length, *view.shape[1:]) for view in given[slot].value.views]
            if slot in given
            else [view.shape for view in self.values[slot].views]
            for slot in step.inputs
        }
        return trace(step, function, shapes)

    def _frames_from_one(self, step: Step, function: Callable[..., Any], given: Mapping[Slot, Frames]) -> int:
        """Refuses a function that does not treat each frame alike and by itself."""
        try:
            long, short = (self._trace(step, function, given, length) for length in (_LONG, 1))
            # A flattened sequence is one vector, not a longer sequence of single numbers.
            times = short.parts[0].shape[1] if short.parts[0].ndim > 2 else 1
            is_alike = [(1, times, *y.shape[2:]) for y in long.parts] == [y.shape for y in short.parts]
            timed = [x for x, one in zip(long.inputs, short.inputs, strict=True) if x.shape != one.shape]
            if is_alike and keeps_apart(timed, long.parts, 1, times):
                return times
        except ShapeError:
            pass
        raise Refusal(f"{step.title} works across time, or on a fixed length.")

    def _require_plain_activation(self, step: Step, output: View) -> None:
        """A user's function might work across time."""
        if callable(activation := getattr(step.layer, "activation", None)):
            alone = step._replace(args=step.args[:1], kwargs={})
            frames = Frames(Value(output), Timing(), "1")
            if self._frames_from_one(alone, activation_function(activation), {step.args[0]: frames}) > 1:
                raise Refusal(f"{step.title} has an activation that changes the length.")

    def _growth(self, step: Step, given: Mapping[Slot, Frames]) -> int:
        """The frames that a layer without state makes of each one."""
        layer = step.layer
        if isinstance(layer, L.Conv1DTranspose):
            window = window_of(layer.kernel_size, layer.strides, layer.dilation_rate)
            extent, stride = window.extent[1], window.strides[1]
            if extent > stride:
                raise Refusal(f"{step.title} has a kernel wider than its stride, so its frames overlap.")
            if margins_of(layer, window)[1] != (0, extent - stride):
                raise Refusal(f"{step.title} has an `output_padding` that treats the last frame differently.")
            self._require_plain_activation(step, View.of("", (1, layer.filters)))
            return stride
        if isinstance(layer, GLOBAL_POOLING):
            raise Refusal(f"{step.title} pools over all of time.")
        return self._frames_from_one(step, layer, given)

    def _each_frame(
        self, step: Step, function: Callable[..., Any], given: Mapping[Slot, Frames], times: int = 1
    ) -> list[Frames]:
        code, (_, timing, count) = self.code, next(iter(given.values()))
        traced = self._trace(step, function, given, 1)
        results = [code.scratch((timing.most, times, *y.shape[2:])) for y in traced.parts]
        with code.loop(count) as turn:
            values = self.values | {slot: frames.at(turn) for slot, frames in given.items()}
            self.lower(step, traced, values, [view.row(turn) for view in results])
        if times > 1:
            timing, count = timing.repeated(times), f"{times} * {count}"
        views = [view.packed_as((timing.most, *view.shape[2:])) for view in results]
        return [Frames(value, timing, count) for value in traced.values(views)]

    def _slide(self, step: Step, given: Mapping[Slot, Frames]) -> list[Frames]:
        """Convolution and pooling keep the last frames in a ring, so that a long dilation costs no copying."""
        code, layer, ((slot, frames),) = self.code, step.layer, given.items()
        if isinstance(layer, WINDOW_POOLING):
            taps, stride, gap = layer.pool_size[0], (layer.strides or layer.pool_size)[0], 1
            function: Callable[..., Any] = layer
        else:
            taps, stride, gap = layer.kernel_size[0], layer.strides[0], layer.dilation_rate[0]
            function = functools.partial(_on_taps, layer)

        extent, x = (taps - 1) * gap + 1, frames.value.data
        if layer.padding == "same" and extent > 1:
            raise Refusal(f'{step.title} has "same" padding, which needs later frames.')
        first = 1 if layer.padding == "causal" else extent
        timing = frames.timing.windowed(first, stride)
        traced = trace(step, function, {slot: [(1, taps, *x.shape[1:])]})
        result = code.scratch((timing.most, *traced.outputs[0].shape[2:]))
        self._require_plain_activation(step, result)

        ring, oldest, waited = code.lasting((extent, *x.shape[1:])), code.counter(), code.counter()
        count = code.variable("0")
        with code.loop(frames.new) as turn:
            code.copy(ring.row(oldest), x.row(turn))
            code.add(f"{oldest} = ({oldest} + 1) % {extent};")
            with code.inside(f"if (++{waited} == {first})"):
                window = code.scratch((1, taps, *x.shape[1:]))
                with code.loop(taps) as tap:
                    code.copy(window.row(0).row(tap), ring.row(f"(({oldest} + {gap} * {tap}) % {extent})"))
                self.lower(step, traced, {slot: Value(window)}, [result.row(count)])
                code.add(f"{waited} -= {stride};")
                code.add(f"{count}++;")
        return [Frames(Value(result), timing, count)]

    def _pad(self, step: Step, given: Mapping[Slot, Frames]) -> list[Frames]:
        code, layer = self.code, step.layer
        (before, after), *others = layer.padding if isinstance(layer, L.ZeroPadding2D) else [layer.padding]
        if after:
            raise Refusal(f"{step.title} pads the end of the sequence.")
        (frames,) = self._each_frame(step, lambda x, training=None: f.pad(x, [(0, 0), (0, 0), *others, (0, 0)]), given)
        if not before:
            return [frames]
        x, timing, has_started = frames.value.data, frames.timing.padded(before), code.counter()
        result, count = code.scratch((timing.most, *x.shape[1:])), code.variable("0")
        with code.inside(f"if (!{has_started})"):
            code.clear(result.packed_as((before, *x.shape[1:])))
            code.add(f"{count} = {before};")
            code.add(f"{has_started} = 1;")
        code.copy(result.row(count), x.row(0), frames.new)
        code.add(f"{count} += {frames.new};")
        return [Frames(Value(result), timing, count)]

    def _recur_frames(self, step: Step, given: Mapping[Slot, Frames]) -> None:
        code, layer, explicit = self.code, step.layer, step.argument("mask")
        if layer.go_backwards:
            raise Refusal(f"{step.title} goes backwards, so it starts with the last frame.")
        if set(given) != {step.args[0]} | ({explicit} if isinstance(explicit, Slot) else set()):
            raise Refusal(f"{step.title} has a mask or an initial state that does not come frame by frame.")
        frames = given[step.args[0]]
        if explicit is not None and not (isinstance(explicit, Slot) and len(given[explicit].value.data.shape) == 1):
            raise Refusal(f"{step.title} has a mask that does not come frame by frame.")
        x, mask = frames.value.data, frames.value.mask if explicit is None else given[explicit].value.data

        states, has_started = [code.lasting((1, layer.units)) for _ in range(state_count(layer))], code.counter()
        output = code.scratch((x.shape[0], layer.units)) if layer.return_sequences else code.lasting((1, layer.units))
        with code.loop(frames.new) as turn:
            with code.inside(f"if (!{has_started})"):
                self.start_states(step, self.values, states)
                code.add(f"{has_started} = 1;")
            target = output.row(turn) if layer.return_sequences else output
            self.advance_states(step, x.row(turn), mask and mask.row(turn), states, target)

        for slot, view in zip(step.outputs, [output, *states], strict=False):
            if view is output and layer.return_sequences:
                self.sequences[slot] = frames._replace(value=Value(output, mask))
            else:
                self.values[slot], self.summaries[slot] = Value(view), [has_started]

    def _aligned(self, step: Step) -> dict[Slot, Frames]:
        """A call's sequences, cut to the frames that all have. Those that come early wait in a queue."""
        code, given = self.code, {slot: self.sequences[slot] for slot in step.inputs if slot in self.sequences}
        timings = [frames.timing for frames in given.values()]
        if all(timing.equals(timings[0]) for timing in timings):
            return given
        if not can_join(timings, self.length):
            raise Refusal(f"{step.title} joins sequences of different lengths.")
        timing, queues = slowest(timings), []
        for frames in given.values():
            room = frames.timing.room_before(timing)
            queue, held = frames.value.each(lambda x, room=room: code.lasting((room, *x.shape[1:]))), code.counter()  # type: ignore[misc]
            for waiting, new in zip(queue.views, frames.value.views, strict=True):
                code.copy(waiting.row(held), new.row(0), frames.new)
            code.add(f"{held} += {frames.new};")
            queues.append((queue, held))
        count = code.variable(queues[0][1])
        for _, held in queues[1:]:
            code.add(f"if ({held} < {count}) {count} = {held};")
        aligned = {}
        for slot, (queue, held) in zip(given, queues, strict=True):
            ready = queue.each(lambda x: code.scratch((timing.most, *x.shape[1:])))
            code.add(f"{held} -= {count};")
            for target, waiting in zip(ready.views, queue.views, strict=True):
                code.copy(target, waiting.row(0), count)
                code.copy(waiting, waiting.row(count), held, "memmove")
            aligned[slot] = Frames(ready, timing, count)
        return aligned
