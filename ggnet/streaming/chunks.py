"""The graph of one chunk, with the positions that each read keeps between chunks."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.stream_state import StreamState
from ggnet.streaming.carriers import Call
from ggnet.streaming.clocks import Time
from ggnet.streaming.plan import Plan
from ggnet.streaming.reads import Read

#: For each time: its steps before a chunk, and those after it.
Progress = Mapping[Time, tuple[int, int]]


class Cut(NamedTuple):
    """A chunk's windows: so many positions of fill, some of the history and the new ones, and fill again."""

    before: int
    start: int
    end: int
    after: int

    @classmethod
    def of(cls, read: Read, kept: int, progress: Progress) -> "Cut | None":
        (first, end), (seen, known) = progress[read.time], (read.times * n for n in progress[read.origin])
        if first == end:
            return None
        extent, stride, lead, _, fill = read.reach
        start, stop, oldest = first * stride - lead, (end - 1) * stride - lead + extent, seen - kept
        # A history starts as zeros, so the first chunks need no graph of their own.
        low, high = max(start, oldest, 0 if fill else oldest), min(stop, known)
        return cls(low - start, low - oldest, high - oldest, stop - high) if low < high else cls(stop - start, 0, 0, 0)


class Chunks:
    """It holds the variables that are no layer's own."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.calls = [(number, event) for number, event in plan.events if isinstance(event, Call)]
        self._reads = [(event, event.kept()) for _, event in plan.events if isinstance(event, Read)]
        #: By the number of the layer call, and a name.
        self.variables: dict[tuple[int, str], Variable] = {}
        self._kept: dict[Tensor, Variable] = {}
        # A summary waits for another only where they are of different times.
        waiting = set().union(*(plan.sources(y) for y in plan.outputs if len(plan.sources(y)) > 1))
        for number, event in plan.events:
            if isinstance(event, Read) and (kept := event.kept()):
                self._keep(event.window, number, "history", p.resized(event.unit, 1, kept))
            for y in event.outputs if isinstance(event, Call) and event.time in waiting else ():
                if not plan.is_sequence_of(y):
                    self._keep(y, number, "(summary)", y.shape)

    def _keep(self, tensor: Tensor, number: int, name: str, shape: Sequence[int]) -> None:
        while (number, name) in self.variables:
            name += "'"
        self.variables[number, name] = self._kept[tensor] = Variable.zeros(tuple(shape), name)

    def key(self, progress: Progress) -> Hashable:
        """The graph is the same whenever this is."""
        phases = [phase(*progress[call.time]) for _, call in self.calls for phase in call.carried.phases]
        cuts = [Cut.of(read, kept, progress) for read, kept in self._reads]
        return *(end - first for first, end in progress.values()), *phases, *cuts

    def graph(self, progress: Progress, wanted: Sequence[Tensor], given: Mapping[Tensor, Tensor]) -> list[Tensor]:
        plan, current, feeds = self.plan, trace.current(), dict[Any, Tensor]()
        known: dict[Time, dict[Tensor, Tensor]] = defaultdict(lambda: dict(given))
        summaries = dict(given) | {y: x for y, x in self._kept.items() if not plan.is_sequence_of(y)}
        counts = {time: end - first for time, (first, end) in progress.items()}
        current.is_sealed = True

        def built(x: Tensor, time: Any = None) -> Tensor:
            if not isinstance(time := time or plan.timeline.of(x), Time):
                return plan.build([x], plan.times[0], plan.steps, summaries)[0]
            return plan.build([x], time, counts[time], known[time])[0]

        for _, event in plan.events:
            time = event.time
            if isinstance(event, Read):
                window = self._window(event, built(event.source) if counts[event.origin] else None, progress)
                if window is not None:
                    known[time][event.window] = p.reshape(window, plan.shape(event.window, time, counts[time]))
            elif counts[time]:
                state = StreamState(event.carried, counts[time], progress[time][0], time.ready, feeds)
                results = event.on([built(x, time) for x in event.inputs], state)
                for y, result in zip(event.outputs, results, strict=True):
                    (known[time] if plan.is_sequence_of(y) else summaries)[y] = result
                    if y in self._kept:
                        self._kept[y].assign(result)
        for check in plan.checks:
            if all(counts.get(time) for time in plan.sources(check.values)):
                current.checks.append(check._replace(values=built(check.values)))
        own = {*self._kept.values(), *(x for _, call in self.calls for x in call.carried.variables.values())}
        current.updates = {variable: value for variable, value in current.updates.items() if variable in own}
        return list(map(built, wanted))

    def _window(self, read: Read, new: Tensor | None, progress: Progress) -> Tensor | None:
        history = self._kept.get(read.window)
        kept = 0 if history is None else history.shape[1]
        parts = [x for x in (history, None if new is None else read.by_position(new)) if x is not None]
        positions = f.concatenate(parts, 1) if parts else None
        if history is not None and new is not None:
            history.assign(f.get_item(positions, (slice(None), slice(-kept, None))))
        if (cut := Cut.of(read, kept, progress)) is None:
            return None
        if positions is None or cut.start == cut.end:
            window = f.full(p.resized(read.unit, 1, cut.before), read.reach.fill)
        else:
            margins = (0, 0), (cut.before, cut.after), (0, 0)
            window = f.pad(positions[:, cut.start : cut.end], margins, constant_values=float(read.reach.fill))
        return f.cast(window, read.window.dtype)
