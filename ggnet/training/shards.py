"""One rank's part of a batch's measurement, which the ranks add up to what one process would find."""

import bisect
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ggnet import losses
from ggnet.backend.devices import Device
from ggnet.base.warning import warn
from ggnet.data.dataset import Dataset
from ggnet.distributed import growth
from ggnet.distributed.exchange import staging_for
from ggnet.distributed.group import Group
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph.axes import stand_ins
from ggnet.graph.noise import Position
from ggnet.graph.primitives import binary
from ggnet.graph.sharing import Sharing
from ggnet.graph.tensor import Tensor, placeholder
from ggnet.graph.trace import Trace
from ggnet.graph.variable import Action, Variable
from ggnet.losses import Loss
from ggnet.networks.network import Network
from ggnet.networks.prediction import batch_specs
from ggnet.networks.runtime import has_own_steps, runtime_of
from ggnet.training.measurement import SQUARED_NORM, Measurement
from ggnet.training.own_step import OwnStep, logs_of, specs_for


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
    """The graph alone, with a list of its terms."""

    def __init__(self, model: Network, data: Dataset, rows: int, training: bool) -> None:
        self.rows, self.entries = rows, []
        self.terms: list[Tensor] = []
        self.titles: list[str] = []
        with Trace(training=training, is_dry=True, sharing=Sharing()).active() as self.trace:
            self._forward(model, data, [placeholder(*spec) for spec in batch_specs(model, data, rows)])

    def _term(self, value: Tensor, owner: str) -> Tensor:
        self.terms.append(value)
        self.titles.append(owner)
        return value

    def _loss(self, loss: Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        total, divisor = losses.terms_of(loss, y_true, y_pred, weight)
        return self._term(total if isinstance(divisor, Tensor) else total * (1 / divisor), f"The loss {loss.name!r}")


class _OwnSurvey:
    """The graph of a user's step, whose terms are the losses that it differentiates."""

    def __init__(self, model: Network, data: Dataset, rows: int, training: bool) -> None:
        sharing = Sharing()
        with Trace(is_dry=True, sharing=sharing).active() as self.trace:
            logs_of(model, data, [placeholder(*spec) for spec in specs_for(data, rows)], training)
        self.rows, self.terms, self.titles = rows, sharing.losses, ["A loss of `train_step`"] * len(sharing.losses)


def _surveys(model: Network, data: Dataset, rows: int, training: bool) -> tuple[Any, Any]:
    kind = _OwnSurvey if has_own_steps(model) else _Survey
    # The first trace may build layers. If the shapes are plainly wrong, it says so with the real number of rows.
    kind(model, data, rows, training)
    few, many = itertools.islice(stand_ins([*data.layout[1], *(weight.shape for weight in model.weights)], 17), 2)
    try:
        return kind(model, data, few, training), kind(model, data, many, training)
    except ShapeError:
        raise growth.depends_on_rows() from None


def _surveyed(
    model: Network, data: Dataset, rows: int, training: bool, group: Group
) -> tuple[list[growth.Growth], list[noise.Layout]]:
    """How each term grows with the rows, and where the batch lies in each draw of noise."""
    few, many = _surveys(model, data, rows, training)
    statistics = [value for x, value in few.trace.updates.items() if not (x.is_state or x.learned)]
    growths = growth.of_terms(few.terms, many.terms, few.rows, many.rows, statistics)
    inseparable = [owner for owner, one in zip(few.titles, growths, strict=True) if not one.is_separable]
    if inseparable and group.size > 1 and not group.rank:
        warn(
            f"{inseparable[0]} is neither a sum nor a mean of values that each depend on one row. "
            "Each rank computes it on its own rows, so the result will differ from that of one process."
        )
    absent, pairs = rows - len(_rows_to_run(share_of(group, rows))), zip(few.trace.noise, many.trace.noise, strict=True)
    return growths, [noise.Layout.between(a.shape, b.shape, few.rows, absent) for a, b in pairs]


def _doing(model: Network, data: Dataset, rows: int, training: bool) -> str:
    """What must be equal on all ranks, in words for a message."""
    marks = [weight.trainable for weight in model.weights]
    trained = f" with {sum(marks)} trainable weights (set {zlib.crc32(bytes(marks)):08x})" if training else ""
    return f"{'trains on' if training else 'evaluates'} {rows} rows of shapes {data.layout[1]}{trained}"


class OwnShard(OwnStep):
    """The ranks pool each gradient by weights where it is taken, and at the end whatever else has changed."""

    def __init__(self, device: Device, model: Network, data: Dataset, rows: int, training: bool, group: Group) -> None:
        self.own, (growths, layouts) = share_of(group, rows), _surveyed(model, data, rows, training, group)
        add_up = functools.partial(group.sum, _doing(model, data, rows, training))
        sharing = Sharing(len(self.own) / rows, add_up, [one.degree for one in growths])
        with noise.laid_out(layouts):
            super().__init__(device, model, data, rows, training, len(_rows_to_run(self.own)), sharing)

    def draw(self, position: Position) -> None:
        super().draw(position._replace(first_row=_rows_to_run(self.own).start))


class Shard(Measurement):
    """To a `Trainer` it is the measurement of all `rows`. Only this rank's are filled in."""

    def __init__(self, device: Device, model: Network, data: Dataset, rows: int, training: bool, group: Group) -> None:
        self.group, self.own = group, share_of(group, rows)
        self._share = len(_rows_to_run(self.own)) / rows
        self._divisors: dict[Tensor, Tensor] = {}
        #: Holds what starts the current run's sums. The program must not hold its owner.
        self._starters: list[Callable[[int], None]] = []

        growths, layouts = _surveyed(model, data, rows, training, group)
        self._growths, self.doing = iter(growths), _doing(model, data, rows, training)
        sharing = Sharing(len(self.own) / rows, functools.partial(group.sum, self.doing))
        with noise.laid_out(layouts):
            super().__init__(device, model, data, rows, training, len(_rows_to_run(self.own)), sharing)
        if not training:
            self._staging(model, [], [])
        self._is_training, self.report = training, np.zeros(self.report.size)
        # A masked loss is divided by a count over the whole batch. That is needed before any gradient can be.
        self._count = self.probe([f.stack(list(self._divisors.values()))]) if self._divisors else None
        # A run that finds a bad index may be repeated.
        if self._buckets and self.own and device.is_cpu and not self.device_checks:
            ends, starters = list(self._buckets), self._starters
            early = list(self.flat.staged.values())[: ends[-1]]
            self.program.announce(early, lambda count: starters[-1](bisect.bisect(ends, count)))

    def _term(self, value: Tensor, owner: str) -> Tensor:
        return f.multiply(value, self._share ** (1 - next(self._growths).degree))

    def _loss(self, loss: Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        total, divisor = losses.terms_of(loss, y_true, y_pred, weight)
        if not isinstance(divisor, Tensor):
            return self._term(total * (1 / divisor), "")
        next(self._growths)
        feed = noise.feed((), lambda *_: None)
        self._divisors[feed] = divisor
        return f.divide_no_nan(total, feed)

    def _statistic(self, variable: Variable, value: Tensor) -> Tensor:
        # The changes are averaged, not the values: the shares add up to 1 only within rounding.
        # Unlike other ops, a primitive reads the variable's old value.
        change = f.multiply(binary("subtract", value, variable), self._share)
        return change if self.group.rank else binary("add", variable, change)

    def _staging(self, model: Network, trained: list[Variable], others: list[Variable]) -> Mapping[Variable, Variable]:
        #: Statistics that do not add up need a copy of the report for each rank.
        self.copies = self.group.size if any(x and x.merge for _, _, x in self.entries) else 1
        spare = self.copies * max(self.entries[-1][1].stop, self.objective_at + 1)
        self.flat = staging_for(runtime_of(model).device(model), [*reversed(trained), *others], spare)
        #: The gradients of the last layers are summed while the backward pass goes on.
        self._buckets, self._rest = self.flat.buckets(len(trained) if self.group.size > 1 else 0)
        self.has_norm = not self._buckets
        return self.flat.staged

    def draw(self, position: Position) -> None:
        super().draw(position._replace(first_row=_rows_to_run(self.own).start))

    def run(self, rows: Any = None) -> None:
        self.commit(self.measure(rows))

    def measure(self, rows: Any = None) -> list[Action]:
        """Runs this rank's rows, and then adds up all ranks' gradients, statistics and reports."""
        flat, reports = self.flat, self.flat.spare.reshape(self.copies, -1)
        if self._count:
            counts = self._count(self)[0].astype(float) if self.own else np.zeros(len(self._divisors))
            self.group.sum(f"{self.doing}, and counts its targets", counts)
            for feed, count in zip(self._divisors, counts, strict=True):
                self.program.feeds[feed][...] = count
        with ExitStack() as stack:
            if self._buckets:
                self._starters[:] = [stack.enter_context(self.group.summing(self.doing, [*self._buckets.values()]))]
            actions = super().measure(rows)
            if self.own:
                flat.download()
                reports[...] = 0
                own = reports[self.group.rank % self.copies]
                own[...] = self.outputs[0]
                # The sum of the norms bounds the norm of the sum, which is all that the check for overflow needs.
                own[SQUARED_NORM] = math.sqrt(own[SQUARED_NORM])
            else:
                flat.values[...] = 0
        rates = f" at the rates {self.rates.tolist()}" if self._is_training else ""
        self.group.sum(self.doing + rates, self._rest)
        if self._buckets:
            self.group.finish_sums()
        flat.upload()

        reports = reports.astype(float)
        self.report[...] = reports.sum(0)
        self.report[SQUARED_NORM] **= 2
        if self._buckets:
            gradients = flat.values[: flat.ends[len(self.gradients) - 1]]
            # Not `dot`, whose threads would take the other ranks' cores.
            self.report[SQUARED_NORM] += np.einsum("i,i", gradients, gradients)
        for _, where, finisher in self.entries:
            if finisher and finisher.merge:
                self.report[where] = functools.reduce(finisher.merge, reports[:, where])
        return actions
