"""What a stream does with each step, in Python and in C: graphs for any number of steps, and what lies between them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ggnet.base.warning import warn
from ggnet.base.watching import runs_users_code
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.axes import Mixed
from ggnet.graph.tensor import Shape, Tensor, ancestors, placeholder
from ggnet.graph.variable import Variable
from ggnet.layers.structure import takes_stream, title_of
from ggnet.networks.network import Network
from ggnet.networks.prediction import input_specs
from ggnet.networks.runtime import signature_of
from ggnet.streaming.carriers import Call
from ggnet.streaming.clocks import Time
from ggnet.streaming.fingerprints import fingerprint
from ggnet.streaming.reads import Read
from ggnet.streaming.staging import Memory, Staging
from ggnet.streaming.timeline import BY_LENGTH

Run = Callable[[Sequence[Tensor]], list[Tensor]]
#: To trace at: one that the strides divide and the windows fit, and how much longer the second trace is at least.
_LENGTHS = (960, 3840), (1024, 4096), (1680, 3360), (30720, 30720), (983040, 983040), (96, 96)
#: A sequence this short may be treated otherwise for a good reason, so that only gets a warning.
_SHORT = 5
#: Branches with "valid" windows may meet only at lengths with a certain remainder.
_REMAINDERS = range(1, 32)


class Unstreamable(ArgumentError):
    def __init__(self, message: str, title: str = "", why: str = "") -> None:
        super().__init__(message)
        self.title, self.why = title, why


class NoSequence(ShapeError):
    """No input of the model has a time axis."""


class _Trace(NamedTuple):
    staging: Staging
    inputs: list[Tensor]
    outputs: list[Tensor]
    checks: list[trace.RangeCheck]


def _sequence_inputs(model: Network, run: Run, is_bounded: bool) -> Iterator[list[bool]]:
    """The likeliest first. A row of numbers may be token ids or a mask, or else hold for all steps."""
    specs = signature_of(model).input_specs
    certain = [len(spec.shape) > 2 or spec.shape[1:] == (None,) for spec in specs]
    lengths = {spec.shape[1] for spec in itertools.compress(specs, certain)}
    ids = set[int]()
    if not all(certain) and all(None not in spec.shape[2:] for spec in specs):
        with trace.Trace(is_dry=True, is_sealed=True).active() as dry, contextlib.suppress(ShapeError):
            length = max(filter(None, lengths), default=1)
            run(inputs := [placeholder([size or length for size in (1, *x.shape[1:])], x.dtype) for x in specs])
        for check in dry.checks:
            sources = set(ancestors([check.values]))
            if not any(isinstance(x, Variable) for x in sources):
                ids.update(number for number, x in enumerate(inputs) if x in sources and x.ndim > 1)
    lengths = lengths or {max((specs[n].shape[1] for n in ids), default=0)}  # type: ignore[type-var]
    as_long = {n for n, spec in enumerate(specs) if spec.shape[1:] and spec.shape[1] in lengths}
    several = {n for n in ids if specs[n].shape[1] != 1}
    for chosen in dict.fromkeys(map(frozenset, [*[several] * (not is_bounded), ids & as_long, as_long])):
        yield [known or n in chosen for n, known in enumerate(certain)]


class Plan:
    """`run` gives the model's predictions. Raises an `Unstreamable` or a `NoSequence`."""

    def __init__(self, model: Network, batch_size: int, memory: Memory, run: Run) -> None:
        self._model, self._memory, self._run = model, memory, run
        specs, errors = signature_of(model).input_specs, []
        self.dtypes = [spec[1] for spec in input_specs(model, [()] * len(specs), 1)]
        for is_sequence in filter(any, _sequence_inputs(model, self._run, memory.is_bounded)):
            self.is_sequence = is_sequence
            #: Each input's shape, with None for time.
            self.shapes = [
                (batch_size, *([None, *spec.shape[2:]] if is_timed else spec.shape[1:]))
                for spec, is_timed in zip(specs, is_sequence, strict=True)
            ]
            #: Those that the inputs fix.
            self.lengths = {spec.shape[1] for spec in itertools.compress(specs, is_sequence)}
            try:
                if all(None not in shape[2:] for shape in self.shapes):
                    return self._lay_out()
            except Mixed as refusal:
                errors.append(self._explained(refusal))
        raise next(iter(errors), None) or NoSequence(
            f"{title_of(model)} cannot stream: it needs an input of shape (batch, time, ...) whose other sizes "
            f"are known, but has {', '.join(str(spec.shape) for spec in specs)}."
        )

    def _explained(self, refusal: Mixed) -> Unstreamable:
        owner = self._staging.owners.get(refusal.scope, self._model)
        is_own = runs_users_code(owner) and not takes_stream(owner)
        hint = " To carry state between chunks, give its `call` a `stream` parameter." * is_own
        title = title_of(owner)
        return Unstreamable(f"{title} cannot run chunk by chunk: {refusal.why}.{hint}", title, refusal.why)

    def _trace(self, steps: int) -> _Trace:
        self._staging = staging = Staging(steps, max(filter(None, self.lengths), default=None), self._memory)
        with trace.Trace(is_dry=True, is_sealed=True, call_layer=staging.call).active() as current:
            inputs = [
                staging.start(p.resized(shape, 1, steps), dtype) if is_timed else placeholder(shape, dtype)
                for shape, dtype, is_timed in zip(self.shapes, self.dtypes, self.is_sequence, strict=True)
            ]
            try:
                results = self._run(inputs)
            except ShapeError as error:
                raise staging.first_refusal() or error from None
            outputs, values = staging.staged(results), staging.staged([check.values for check in current.checks])
        for y, new in zip(results, outputs, strict=True):
            if isinstance(new, Mixed):
                raise new
            if isinstance(staging.timeline.of(new), Time) and not staging.timeline.positions(new, 1):
                raise Mixed(y.scope, "its output does not have the steps on axis 1")
        checks = [
            one._replace(values=x) for one, x in zip(current.checks, values, strict=True) if isinstance(x, Tensor)
        ]
        return _Trace(staging, inputs, outputs, checks)

    def _traces(self) -> tuple[_Trace, _Trace]:
        """Code may tell axes apart by their sizes, so no other axis has the length of a trace."""
        signature, first = signature_of(self._model), None
        shapes = [x.shape for x in (*self._model.weights, *getattr(signature, "specs", signature.input_specs))]
        taken = {size for shape in (*shapes, *self.shapes) for size in shape}
        fixed = max(filter(None, self.lengths), default=0)
        for remainder, (steps, gap) in [
            *itertools.product({fixed: 0, 0: 0}, _LENGTHS),
            *((x, _LENGTHS[1]) for x in _REMAINDERS),
        ]:
            if remainder not in (0, fixed) and len(self._staging.times) == 1:
                break
            short = steps + remainder
            if taken.isdisjoint(pair := (short, short + gap * (1 + short // gap))):
                try:
                    return self._trace(pair[0]), self._trace(pair[1])
                except ShapeError as error:
                    scope, has_branches = vars(error).get("scope", ""), len(self._staging.times) > 1
                    why = (
                        "it needs a sequence of one fixed length"
                        + ", or joins some of different lengths" * has_branches
                    )
                    first = first or Mixed(scope, why)
                except Mixed:
                    raise
                except Exception as error:  # a user's own check of the length
                    first = first or Mixed("", f"at a length of {short} or more it raises {error!r:.200}")
        raise first or Mixed("", "it needs a sequence of one fixed length")

    def _lay_out(self) -> None:
        short, long = self._traces()
        staging = short.staging
        staging.timeline.require_same_as(long.staging.timeline)
        self.timeline, self.inputs, self.outputs, self.checks = staging.timeline, *short[1:]
        self.alignments = staging.alignments
        #: Each tensor's twin in the longer trace.
        self._longer: dict[Tensor, Tensor] = {}
        pairs = list(zip(self.outputs, long.outputs, strict=True))
        pairs += [(ours.values, theirs.values) for ours, theirs in zip(self.checks, long.checks, strict=True)]
        #: Those that the outputs need, each with the number of its layer call.
        self.events: list[tuple[int, Read | Call]] = []
        self._pair(pairs)
        for (number, ours), (_, theirs) in reversed(list(zip(staging.events, long.staging.events, strict=True))):
            if isinstance(ours, Read) and isinstance(theirs, Read) and ours.window in self._longer:
                if ours.reach != theirs.reach:
                    raise Mixed(ours.window.scope, BY_LENGTH)
                self._pair([(ours.source, theirs.source)])
            elif isinstance(ours, Call) and isinstance(theirs, Call) and any(y in self._longer for y in ours.outputs):
                self._require_steady(ours, theirs)
                self._pair(list(zip(ours.inputs, theirs.inputs, strict=True)))
            else:
                continue
            self.events.insert(0, (number, ours))
        self._steps = {ours: theirs.steps for ours, theirs in zip(staging.times, long.staging.times, strict=True)}
        for time, steps in self._steps.items():
            if time.total(long.staging.times[0].steps) != steps:
                raise Mixed(next(x.window.scope for _, x in staging.events if x.time is time), BY_LENGTH)  # type: ignore[union-attr]
        used = {staging.times[0], *(event.time for _, event in self.events)}
        #: Each reads only from those before it. The first is that of the inputs.
        self.times = [time for time in staging.times if time in used]
        #: Of the first trace.
        self.steps = self.times[0].steps
        needed = set().union(*(self.sources(y) for y in self.outputs))
        self._require_alike()
        #: The most steps that an output lags behind.
        self.delay = max((time.delay for time in needed), default=0)

    def _require_alike(self) -> None:
        """At the lengths that the two traces do not stand for: the inputs' own, an odd one, and those past a slice."""
        carriers, bounds = {event.scope for _, event in self.events if isinstance(event, Call)}, set[int]()

        def at(steps: int) -> list[Any]:
            shapes = (
                p.resized(x.shape, 1, steps) if is_timed else x.shape
                for x, is_timed in zip(self.inputs, self.is_sequence, strict=True)
            )
            return fingerprint(lambda: self._run(list(map(placeholder, shapes, self.dtypes))), carriers, bounds)

        usual, fixed = at(self.steps), list(filter(None, self.lengths))
        others = [*fixed, self.steps + 1, *(2 * x for x in bounds), *[_SHORT] * (not fixed)]
        for steps in others:
            try:
                pairs = itertools.zip_longest(usual, at(steps))
            except Exception:
                continue
            if (odd := next(((ours or theirs)[0] for ours, theirs in pairs if ours != theirs), None)) is not None:
                if steps != _SHORT or fixed:
                    raise Mixed(odd, BY_LENGTH)
                title = title_of(self._staging.owners.get(odd, self._model))
                warn(f"{title} treats a sequence of {steps} steps otherwise. A stream treats every one as long.")

    def _pair(self, pending: list[tuple[Tensor, Tensor]]) -> None:
        while pending:
            ours, theirs = pending.pop()
            if (ours.op.name, ours.ndim, len(ours.inputs), ours.attrs.get("starts")) != (
                theirs.op.name, theirs.ndim, len(theirs.inputs), theirs.attrs.get("starts"),
            ):  # fmt: skip
                raise Mixed(ours.scope, BY_LENGTH)
            if ours not in self._longer:
                self._longer[ours] = theirs
                pending += zip(ours.inputs, theirs.inputs, strict=True)

    def _require_steady(self, ours: Call, theirs: Call) -> None:
        if [x.shape for x in ours.carried.variables.values()] != [x.shape for x in theirs.carried.variables.values()]:
            raise Mixed(ours.scope, "the shape of its state depends on the chunk's length")
        for a, b in zip(ours.outputs, theirs.outputs, strict=True):
            first = 2 * isinstance(self.timeline.of(a), Time)
            if a.shape[first:] != b.shape[first:]:
                raise Mixed(ours.scope, "its output does not have one step for each of its input's")

    def sources(self, tensor: Tensor) -> frozenset[Time]:
        """Its time, or those that it sums up. One that holds for all steps counts as a summary of the inputs."""
        time = self.timeline.of(tensor)
        return frozenset([time]) if isinstance(time, Time) else time or frozenset(self.times[:1])

    def is_sequence_of(self, tensor: Tensor, time: Time | None = None) -> bool:
        return isinstance(own := self.timeline.of(tensor), Time) and time in (None, own)

    def shape(self, tensor: Tensor, time: Time, count: int) -> Shape:
        """For so many steps."""
        return self._scaled(tensor.shape, self._longer[tensor].shape, time, count)

    def _scaled(self, short: Shape, long: Shape, time: Time, count: int) -> Shape:
        more = self._steps[time] - time.steps
        return tuple(a + (b - a) * (count - time.steps) // more for a, b in zip(short, long, strict=True))

    def build(self, tensors: Sequence[Tensor], time: Time, count: int, known: dict[Tensor, Tensor]) -> list[Tensor]:
        """These tensors for `count` steps of `time`. `known` has their placeholders, and gains the rest."""
        for node in ancestors(tensors, known):
            known[node] = new = node.on([known[x] for x in node.inputs]) if node.inputs else node
            if node.inputs:
                new.shape = self.shape(node, time, count)
                if "shapes" in node.attrs:
                    pairs = zip(node.attrs["shapes"], self._longer[node].attrs["shapes"], strict=True)
                    new.attrs["shapes"] = tuple(self._scaled(*pair, time, count) for pair in pairs)
        return [known[x] for x in tensors]
