"""A stream's plan as a C function that takes one frame.

Each `Time` is a loop over its new steps. A read is a ring, in which a position's place is its number's remainder.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ggnet.export.c import text
from ggnet.export.c.code import View
from ggnet.export.c.constants import Weights
from ggnet.export.c.definitions import given
from ggnet.export.c.interface import Ends, Frames, Interface, Port
from ggnet.export.c.whole import Writer
from ggnet.export.subject import Subject
from ggnet.graph import primitives as p
from ggnet.graph.noise import FEED
from ggnet.graph.tensor import Tensor, ancestors
from ggnet.graph.trace import RangeCheck, Trace
from ggnet.layers.stream_state import StreamState
from ggnet.streaming.carriers import Call
from ggnet.streaming.clocks import Clock, Time
from ggnet.streaming.plan import Plan
from ggnet.streaming.reads import Read


class _Frame(Writer):
    """In its C, `from`, `to` and `last` have each clock's count before the frame, after it, and at the end."""

    def __init__(self, subject: Subject, weights: Weights, plan: Plan) -> None:
        super().__init__(subject, weights)
        self.plan = plan
        self.clocks: dict[Clock, int] = {}
        self._reads = [event for _, event in plan.events if isinstance(event, Read)]
        self._calls = [event for _, event in plan.events if isinstance(event, Call)]
        self._rings = {read.window: self.code.lasting((read.kept(1), *read.unit[::2])) for read in self._reads}
        self._summaries = {
            y: self.code.lasting(y.shape) for call in self._calls for y in call.outputs if not plan.is_sequence_of(y)
        }
        #: For the graph that is being written: the plan's placeholders in it, and the places of its own.
        self._known: dict[Tensor, Tensor] = {}
        self._views: dict[Tensor, View] = {}

    def number(self, clock: Clock) -> int:
        for source in clock.sources if clock not in self.clocks else ():
            self.number(source)
        return self.clocks.setdefault(clock, len(self.clocks))

    def _give(self, x: Tensor, view: View) -> None:
        floats, self._known[x] = given(view.shape, x.dtype)
        self._views[floats] = view

    def _start(self, time: Time | None) -> None:
        self._known, self._views = {}, {}
        for number, (x, is_timed) in enumerate(zip(self.plan.inputs, self.plan.is_sequence, strict=True)):
            if not is_timed or time is self.plan.times[0]:
                self._give(x, view := View.of(f"in{number}", (1, 1, *x.shape[2:]) if is_timed else x.shape))
                if is_timed:
                    self.require_finite(view)

    def _window(self, read: Read) -> None:
        """Only the positions that a dilated window reads are copied."""
        code, ring, (extent, stride, lead, gap, fill) = self.code, self._rings[read.window], read.reach
        window = code.scratch((read.unit[0], taps := (extent - 1) // gap + 1, read.unit[2]))
        with code.loop(taps) as tap, code.inside("") if taps == 1 else nullcontext():
            target = window.strided(ring.shape[1:], window.strides[::2]).shifted(tap, window.strides[1])
            code.add(f"const long long at = step * {stride} + {gap} * {tap} - ({lead});")
            with code.inside(f"if (at >= 0 && at < {read.times} * last[{self.number(read.origin.total)}])"):
                code.assign(target, ring.row(f"(int)(at % {ring.shape[0]})"))
            with code.inside("else"), code.over(target.shape, [target]) as (one,):
                code.add(f"{code.element(one)} = {text.number(fill)};")
        shape, axis = self.plan.shape(read.window, read.time, 1), read.place.axis
        self._give(read.window, window.packed_as(p.resized(shape, axis, shape[axis] // extent * taps)))
        steps = p.resized((1,) * len(shape), axis, gap)
        self._known[read.window] = p.embed(self._known[read.window], shape, (0,) * len(shape), steps)

    def _keep(self, read: Read, view: View) -> None:
        ring, (outer, _, inner) = self._rings[read.window], read.unit
        with self.code.loop(read.times) as turn:
            position = view.strided((outer, inner), (read.times * inner, 1)).shifted(turn, inner)
            self.code.assign(ring.row(f"(int)((step * {read.times} + {turn}) % {ring.shape[0]})"), position)

    def _feed(self, feed: Tensor) -> View:
        view = self.code.scratch(feed.shape)
        if (frequencies := feed.attrs.get("frequencies")) is None:
            self.code.add(f"{self.code.element(view)} = (float)step;")
        else:
            table = f"static const double frequencies[] = {{{', '.join(map(repr, frequencies.tolist()))}}};"
            with self.code.inside(""):
                self.code.add(f"{table}\ngg_turns({self.code.pointer(view)}, frequencies, {len(frequencies)}, step);")
        return view

    def _checks(self, belongs: Callable[[Any], bool], time: Time, count: int) -> list[RangeCheck]:
        """Those of the plan whose values' time `belongs`."""
        own = (check for check in self.plan.checks if belongs(self.plan.timeline.of(check.values)))
        return [check._replace(values=self.plan.build([check.values], time, count, self._known)[0]) for check in own]

    def _called(self, time: Time) -> tuple[list[RangeCheck], dict[View, Tensor]]:
        """Runs the layers with a state. Gives their checks, and what is to be kept in each place."""
        feeds, kept = dict[object, Tensor](), dict[View, Tensor]()
        with Trace(is_sealed=True).active() as current:
            for call in (call for call in self._calls if call.time is time):
                inputs = self.plan.build(call.inputs, time, 1, self._known)
                self._known |= zip(
                    call.outputs, call.on(inputs, StreamState(call.carried, 1, 0, int, feeds)), strict=True
                )
                self._views |= {x: self.code.lasting(x.shape) for x in call.carried.variables.values()}
                kept |= {self._summaries[y]: self._known[y] for y in call.outputs if y in self._summaries}
        return current.checks, kept | {self._views[x]: y for x, y in current.updates.items() if x in self._views}

    def _step(self, time: Time) -> None:
        """All is computed and checked before the state changes."""
        code, plan = self.code, self.plan
        self._start(time)
        for read in (read for read in self._reads if read.time is time):
            self._window(read)
        checks, kept = self._called(time)
        checks = self._checks(lambda own: own is time, time, 1) + checks
        reads = [read for read in self._reads if read.origin is time]
        outputs = {number: y for number, y in enumerate(plan.outputs) if plan.is_sequence_of(y, time)}
        tensors = [*plan.build([*(x.source for x in reads), *outputs.values()], time, 1, self._known), *kept.values()]
        needed = ancestors([*tensors, *(check.values for check in checks)])
        self._views |= {feed: self._feed(feed) for feed in needed if feed.op is FEED}
        results = iter(self.computed(tensors, checks, self._views))
        for read in reads:
            self._keep(read, next(results))
        for number, view in zip(outputs, results, strict=False):
            written = f"state->written[{number}]"
            code.copy(View.of(f"out{number}", ()).shifted(written, math.prod(view.shape[2:])), view)
            code.add(f"{written} += {view.shape[1]};")
        # A new state may be an old one.
        for target, view in zip(kept, list(map(code.apart, results)), strict=True):
            code.copy(target, view)
            code.has_changed = True

    def _once(self, outputs: Mapping[int, Tensor], belongs: Callable[[Any], bool]) -> None:
        """For what has no time axis."""
        plan = self.plan
        self._start(None)
        for y, view in self._summaries.items():
            self._give(y, view)
        tensors = plan.build(list(outputs.values()), plan.times[0], plan.steps, self._known)
        views = self.computed(tensors, self._checks(belongs, plan.times[0], plan.steps), self._views)
        for number, view in zip(outputs, views, strict=True):
            self.code.copy(View.of(f"out{number}", ()), view)
            self.code.add(f"state->written[{number}] = 1;")

    def write(self) -> None:
        code, plan = self.code, self.plan
        for number, (x, is_timed) in enumerate(zip(plan.inputs, plan.is_sequence, strict=True)):
            if not is_timed:
                self.require_finite(View.of(f"in{number}", x.shape))
        for call in self._calls:
            if (limit := call.carried.limit) is not None:
                code.require(f"({self._count(call.time)} <= {limit})", "gg_bad_length")
        self._once({}, lambda time: time is None)
        for time in plan.times:
            first, checks = f"from[{self.number(time.ready)}]", code.checks
            with code.inside(f"for (long long step = {first}; step < {self._count(time)}; step++)"):
                self._step(time)
            code.fails_late |= time.most > 1 and code.has_changed and code.checks > checks
        others = {number: y for number, y in enumerate(plan.outputs) if not plan.is_sequence_of(y)}
        for times in dict.fromkeys(map(plan.sources, others.values())):
            with code.inside(f"if (is_last && {' && '.join(self._count(x) for x in plan.times if x in times)})"):
                own = {number: y for number, y in others.items() if plan.sources(y) == times}
                self._once(own, lambda time: isinstance(time, frozenset) and time <= times)  # noqa: B023

    def _count(self, time: Time) -> str:
        """Of its steps, after this frame."""
        return f"gg_least(to[{self.number(time.ready)}], last[{self.number(time.total)}])"

    def clock_lines(self) -> list[str]:
        def count(clock: Clock) -> str:
            if not clock.sources:
                return "fed"
            least, *others = (f"counts[{self.clocks[source]}]" for source in clock.sources)
            for other in others:
                least = f"gg_least({least}, {other})"
            return f"gg_count({least}, {clock.shift}, {clock.stride}, {clock.times})"

        return [f"counts[{number}] = {count(clock)};" for clock, number in self.clocks.items()]


def _port(plan: Plan, y: Tensor, length: int | None) -> Port:
    if not plan.is_sequence_of(y):
        return Port(y.shape[1:])
    time, span = plan.timeline.of(y), plan.timeline.positions(y, 1)
    return Port(y.shape[2:], True, length and span * time.total(length), span * time.most, span * time.held_back)


def compile_frames(subject: Subject, ends: Ends, weights: Weights, plan: Plan) -> Interface:
    (length,) = plan.lengths
    (frame := _Frame(subject, weights, plan)).write()
    lengths = []
    for one in plan.alignments:
        counts, (extent, stride, lead, *_) = f"last[{frame.number(one.length)}]", one.reach
        lengths.append(f"(!{counts} || gg_lead({counts}, {stride}, {extent}) == {lead})")
    inputs = [
        Port(x.shape[2:], True, length) if is_timed else Port(x.shape[1:])
        for x, is_timed in zip(plan.inputs, plan.is_sequence, strict=True)
    ]
    outputs = [_port(plan, y, length) for y in plan.outputs]
    frames = Frames(frame.clock_lines(), plan.delay, " && ".join(lengths), frame.code.memory, frame.code.fails_late)
    return Interface(ends, inputs, outputs, *frame.code.finish(), frames)
