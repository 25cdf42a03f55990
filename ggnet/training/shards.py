"""One rank's part of a batch's measurement, which the ranks add up to what one process would find."""

import dataclasses
import functools
import math
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.backend.devices import Device
from ggnet.backend.memory import Buffer, place
from ggnet.backend.planner import aligned
from ggnet.base.warning import warn
from ggnet.data.dataset import Dataset
from ggnet.distributed import growth
from ggnet.distributed.group import Group
from ggnet.errors import ShapeError
from ggnet.function import Computation
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph.noise import Position
from ggnet.graph.primitives import binary
from ggnet.graph.tensor import Tensor, ancestors, placeholder
from ggnet.graph.trace import Trace
from ggnet.graph.variable import Variable
from ggnet.losses import Loss
from ggnet.models.model import Model
from ggnet.training.measurement import SQUARED_NORM, Measurement

_STAND_INS = 17, 19, 23, 29, 31, 37, 41, 43, 47, 53


def share_of(group: Group, count: int) -> range:
    """The places in a batch of this rank's rows. The first ranks take those left over."""
    size, spare = divmod(count, group.size)
    first = group.rank * size + min(group.rank, spare)
    return range(first, first + size + (group.rank < spare))


def _rows_to_run(own: range) -> range:
    """A rank with no rows runs the batch's first and discards the result, so that it needs no path of its own."""
    return own or range(1)


def shared(group: Group, batches: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    """Each batch's rows for this rank, and the count of the whole batch."""
    for rows, count in batches:
        own = _rows_to_run(share_of(group, count))
        is_slice = isinstance(rows, slice)
        yield slice(rows.start + own.start, rows.start + own.stop) if is_slice else rows[own.start : own.stop], count


class _Survey(Measurement):
    """The graph alone, in primitives, with a list of its terms."""

    def __init__(self, model: Model, data: Dataset, rows: int, training: bool) -> None:
        self.rows, self.entries = rows, []
        self.terms: list[Tensor] = []
        self.owners: list[str] = []
        with Trace(training=training).active() as self.trace:
            self._forward(model, data, rows)

    def _term(self, value: Tensor, owner: str) -> Tensor:
        self.terms.append(value)
        self.owners.append(owner)
        return value

    def _loss(self, loss: Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        total, divisor = loss._terms(y_true, y_pred, weight)
        return self._term(total if isinstance(divisor, Tensor) else total * (1 / divisor), f"The loss {loss.name!r}")


def _surveys(model: Model, data: Dataset, rows: int, training: bool) -> tuple[_Survey, _Survey]:
    # A stand-in that equals another size could be mistaken for it.
    taken = {size for shape in (*data.layout[1], *(weight.shape for weight in model.weights)) for size in shape}
    few, many, *_ = sorted(_STAND_INS, key=taken.__contains__)
    try:
        return _Survey(model, data, few, training), _Survey(model, data, many, training)
    except ShapeError:
        pass
    # If the shapes are plainly wrong, this says so with the real number of rows.
    _Survey(model, data, rows, training)
    raise growth.depends_on_rows()


class _Flat:
    """Staging variables side by side, with `spare` floats behind them. On the CPU, MPI works on them in place."""

    def __init__(self, device: Device, variables: Sequence[Variable], spare: int) -> None:
        self.staged = {x: Variable.zeros(x.shape) for x in variables}
        members = [*self.staged.values(), Variable.zeros((spare,))]
        place(members, device)
        sizes: dict[Buffer, int] = {}
        for member in members:
            storage: Any = member.storage
            sizes[storage.buffer] = storage.offset + aligned(member.size)
        host = next(iter(sizes)).host
        self.values = np.zeros(sum(sizes.values()), np.float32) if host is None else host
        self.spare = self.values[self.values.size - aligned(spare) :][:spare]
        parts = np.split(self.values, np.cumsum(list(sizes.values()))[:-1])
        self._remote = list(zip(sizes, parts, strict=True)) if host is None and variables else []

    def download(self) -> None:
        for buffer, part in self._remote:
            buffer.read(0, part)

    def upload(self) -> None:
        for buffer, part in self._remote:
            buffer.write(0, part)


#: Batches of all sizes use one buffer, for as long as a program holds it.
_flats: weakref.WeakValueDictionary[Any, _Flat] = weakref.WeakValueDictionary()


class Shard(Measurement):
    """To a `Trainer` it is the measurement of all `rows`. Only this rank's are filled in."""

    def __init__(self, model: Model, data: Dataset, rows: int, training: bool, group: Group) -> None:
        self.group, self.own = group, share_of(group, rows)
        self._share = len(_rows_to_run(self.own)) / rows
        self._divisors: dict[Tensor, Tensor] = {}

        few, many = _surveys(model, data, rows, training)
        growths = growth.of_terms(few.terms, many.terms, many.rows / few.rows, few.trace.updates.values())
        self._growths = iter(growths)
        inseparable = [owner for owner, one in zip(few.owners, growths, strict=True) if not one.is_separable]
        if inseparable and group.size > 1 and not group.rank:
            warn(
                f"{inseparable[0]} is neither a sum nor a mean of values that each depend on one row. "
                "Each rank computes it on its own rows, so the result will differ from that of one process."
            )
        layouts = [
            noise.Layout.between(a.feed.shape, b.feed.shape, few.rows, rows - len(_rows_to_run(self.own)))
            for a, b in zip(few.trace.noise, many.trace.noise, strict=True)
        ]
        with noise.laid_out(layouts):
            super().__init__(model, data, rows, training, len(_rows_to_run(self.own)))
        self.report = np.zeros(self.report.size)
        # What must be equal on all ranks, in words for a message.
        marks = zlib.crc32(bytes(weight in self.gradients for weight in model.weights))
        trained = f" with {len(self.gradients)} trainable weights (set {marks:08x})" if training else ""
        self.doing = f"{'trains on' if training else 'evaluates'} {rows} rows of shapes {data.layout[1]}{trained}"

    def _term(self, value: Tensor, owner: str) -> Tensor:
        return f.multiply(value, self._share ** (1 - next(self._growths).degree))

    def _loss(self, loss: Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        total, divisor = loss._terms(y_true, y_pred, weight)
        if not isinstance(divisor, Tensor):
            return self._term(total * (1 / divisor), "")
        next(self._growths)
        feed = placeholder(())
        self._divisors[feed] = divisor
        return f.divide_no_nan(total, feed)

    def _statistic(self, variable: Variable, value: Tensor) -> Tensor:
        # The changes are averaged, not the values: the shares add up to 1 only within rounding.
        # Unlike other ops, a primitive reads the variable's old value.
        change = f.multiply(binary("subtract", value, variable), self._share)
        return change if self.group.rank else binary("add", variable, change)

    def _staging(self, model: Model, variables: Sequence[Variable]) -> Mapping[Variable, Variable]:
        #: Statistics that do not add up need a copy of the report for each rank.
        self.copies = self.group.size if any(x and not x._is_additive for _, _, x in self.entries) else 1
        spare = self.copies * max(self.entries[-1][1].stop, self.objective_at + 1)
        device = model._runtime.device(model)
        key = device, tuple(map(id, variables)), spare
        self.flat = _flats[key] = _flats.get(key) or _Flat(device, variables, spare)
        return self.flat.staged

    def _compile(
        self, model: Model, trace: Trace, inputs: list[Tensor], report: Tensor, staged: Mapping[Variable, Tensor]
    ) -> Computation:
        if not staged:
            self._staging(model, [])
        return _Exchange(self, model._runtime.device(model), trace, inputs, report, staged, self._divisors)


class _Divisors:
    """A masked loss is divided by a count over the whole batch. That is needed before any gradient can be."""

    def __init__(self, device: Device, trace: Trace, whole: Computation, divisors: Mapping[Tensor, Tensor]) -> None:
        counts = f.stack(list(divisors.values()))
        needed, arrays = set(ancestors([counts])), dict(zip(whole._feeds, whole.program.inputs, strict=True))
        inputs = [x for x in arrays if x in needed]
        self._program = Computation(device, dataclasses.replace(trace, checks=[], noise=[]), inputs, [counts]).program
        self._copies = list(zip(self._program.inputs, map(arrays.__getitem__, inputs), strict=True))
        self._feeds = [arrays[x] for x in divisors]

    def settle(self, shard: Shard) -> None:
        for target, source in self._copies:
            target[...] = source
        self._program.run()
        counts = self._program.outputs[0].astype(float) if shard.own else np.zeros(len(self._feeds))
        shard.group.sum(f"{shard.doing}, and counts its targets", counts)
        for feed, count in zip(self._feeds, counts, strict=True):
            feed[...] = count


class _Exchange(Computation):
    """Runs this rank's rows, and then adds up all ranks' gradients, statistics and reports in one all-reduce."""

    def __init__(
        self,
        shard: Shard,
        device: Device,
        trace: Trace,
        inputs: Sequence[Tensor],
        report: Tensor,
        staged: Mapping[Variable, Tensor],
        divisors: Mapping[Tensor, Tensor],
    ) -> None:
        super().__init__(device, trace, [*inputs, *divisors], [report], staged)
        self.inputs = self.inputs[: len(inputs)]
        self._shard, self._has_rates = weakref.proxy(shard), bool(staged)
        self._divisors = _Divisors(device, trace, self, divisors) if divisors else None

    def draw_noise(self, position: Position) -> None:
        super().draw_noise(position._replace(first_row=_rows_to_run(self._shard.own).start))

    def run(self, rows: Any = None) -> None:
        shard = self._shard
        flat, reports = shard.flat, shard.flat.spare.reshape(shard.copies, -1)
        if self._divisors:
            self._divisors.settle(shard)
        super().run(rows)
        if shard.own:
            flat.download()
            reports[...] = 0
            own = reports[shard.group.rank % shard.copies]
            own[...] = self.outputs[0]
            # The sum of the norms bounds the norm of the sum, which is all that the check for overflow needs.
            own[SQUARED_NORM] = math.sqrt(own[SQUARED_NORM])
        else:
            flat.values[...] = 0
        rates = f" at the rates {self.inputs[-1].tolist()}" if self._has_rates else ""
        shard.group.sum(shard.doing + rates, flat.values)
        flat.upload()

        reports = reports.astype(float)
        shard.report[...] = reports.sum(0)
        shard.report[SQUARED_NORM] **= 2
        for _, where, metric in shard.entries:
            if metric and not metric._is_additive:
                shard.report[where] = functools.reduce(metric._merge, reports[:, where])
