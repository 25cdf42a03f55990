"""The programs of a step. The first changes no state; the second commits what the first left."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet import losses, metrics
from ggnet.backend.program import Program, new_trace
from ggnet.base.warning import once, warn
from ggnet.data.dataset import Dataset
from ggnet.errors import StateError
from ggnet.function import Computation
from ggnet.graph import autodiff, nn, trace
from ggnet.graph import functions as f
from ggnet.graph.tensor import Array, Shape, Tensor, placeholder
from ggnet.graph.trace import Trace
from ggnet.graph.variable import Variable
from ggnet.metrics import Metric
from ggnet.models.model import Model
from ggnet.networks.objective import Head, objective_of
from ggnet.networks.prediction import forward
from ggnet.training import scoring
from ggnet.training.examples import label_of

#: Places in a batch's report. A step's losses are multiplied by the number of rows, so that they add up.
SQUARED_NORM, LOSS = 0, 1
_ON_DIFFERENCES = (
    losses.MeanSquaredError, losses.MeanAbsoluteError, losses.Huber,
    metrics.MeanSquaredError, metrics.MeanAbsoluteError, metrics.R2Score,
)  # fmt: skip


class _Quotients:
    """A loss over all batches, from pairs of a sum and its divisor. A plain sum has the divisor 0."""

    _is_additive = True

    def _merge(self, total: Array, batch: Array) -> Array:
        return np.asarray(total + batch)

    def _result(self, total: Array) -> float:
        return float(sum(value / (divisor or 1) for value, divisor in total.reshape(-1, 2)))


#: A log's name, what finishes its numbers, and those. With nothing to finish it, it is a mean over the rows.
_Log = tuple[str, Metric | _Quotients | None, list[Tensor]]


class _Scored(NamedTuple):
    """An output that has targets."""

    head: Head
    y_true: Tensor
    y_pred: Tensor
    weight: Tensor | None
    #: A table's numeric response is standardised for training, and reported in its own units.
    scaling: Any

    def in_own_units(self, user: Any) -> tuple[Tensor, Tensor]:
        if not self.scaling:
            return self.y_true, self.y_pred
        # A large centre would swamp the errors in float32, so it is left out where it cancels.
        centre = 0 if is_on_differences(user) else self.scaling.centre
        return self.y_true * self.scaling.scale + centre, self.y_pred * self.scaling.scale + centre


def is_on_differences(user: Any) -> bool:
    return isinstance(user, _ON_DIFFERENCES) and not user._overridden("call")


def _staged(model: Model, variable: Variable | None, shape: Shape) -> Variable:
    staging = model._runtime.staging
    if variable not in staging:
        staging[variable] = Variable.zeros(shape)
    return staging[variable]


class Measurement:
    """One batch's loss and metrics and, in training, its gradients and new running statistics.

    `held` is the number of the batch's rows that this process has, if not all.
    """

    def __init__(self, model: Model, data: Dataset, rows: int, training: bool, held: int | None = None) -> None:
        self.rows = rows
        #: Where each log's numbers lie in the report.
        self.entries: list[tuple[str, slice, Metric | _Quotients | None]] = []
        self.gradients: dict[Variable, Variable] = {}
        self.statistics: dict[Variable, Variable] = {}
        with new_trace(model._runtime.device(model), training).active() as current:
            inputs, loss, parts = self._forward(model, data, held or rows)
            norm = f.zeros(())
            staged: dict[Variable, Tensor] = {}
            if training:
                # The rates ride along with the batch, so a step needs one upload.
                inputs.append(placeholder((2,)))
                staged, norm = self._stage(model, loss, current.updates)
                staged[_staged(model, None, (2,))] = inputs[-1]
            with trace.scoped("(report)"):
                report = f.concatenate([f.reshape(part, -1) for part in (norm, *parts)])
            self.computation = self._compile(model, current, inputs, report, staged)
        self.program = self.computation.program
        self.report, self.rates = self.computation.outputs[0], self.computation.inputs[-1]

    # What differs for a part of a batch

    def _term(self, value: Tensor, owner: str) -> Tensor:
        """A number that was computed from the rows at hand, as it counts towards the batch."""
        return value

    def _loss(self, loss: losses.Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        value: Tensor = loss(y_true, y_pred, weight)
        return value

    def _statistic(self, variable: Variable, value: Tensor) -> Tensor:
        return value

    def _staging(self, model: Model, variables: Sequence[Variable]) -> Mapping[Variable, Variable]:
        return {x: _staged(model, x, x.shape) for x in variables}

    def _compile(
        self, model: Model, trace: Trace, inputs: list[Tensor], report: Tensor, staged: Mapping[Variable, Tensor]
    ) -> Computation:
        return Computation(model._runtime.device(model), trace, inputs, [report], staged)

    # The graph

    def _forward(self, model: Model, data: Dataset, rows: int) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """The inputs, the loss and the parts of the report."""
        feeds = {name: placeholder((rows, *shape)) for name, shape in zip(*data.layout, strict=True)}
        outputs = forward(model, list(feeds.values())[: len(model.inputs)])
        penalties = [self._term(x, f"The loss that {x.scope!r} adds") for x in trace.current().penalties]
        objective, scored = objective_of(model), []
        heads, scaling = objective.heads(model), model._encoding and model._encoding.response_scaling
        trace.current().watched[id(objective)] = objective
        for head, y_pred in zip(heads, outputs, strict=True):
            if head.needs_targets:
                y_true, weight = (feeds.get(label_of(kind, head, heads)) for kind in ("y", "sample_weight"))
                scored.append(_Scored(head, y_true, y_pred, weight, scaling))  # type: ignore[arg-type]
        with once(objective._warnings):
            with trace.scoped("(loss)"):
                loss, logs = self._losses(model, [x for x in scored if x.head.loss is not None], penalties, rows)
            readings = [scoring.Reading.of(one.y_true, one.y_pred) for one in scored]
            for one, reading in zip(scored, readings, strict=True):
                with trace.scoped("(metrics)"):
                    logs += self._metrics(one, reading)
                y = data.arrays[data.names.index(label_of("y", one.head, heads))]
                scoring.warn_of_mistakes(one.head, reading.link, one.y_pred, y)
        start = LOSS
        for name, owner, parts in logs:
            stop = start + sum(part.size for part in parts)
            self.entries.append((name, slice(start, stop), owner))
            start = stop
        #: Where the report has the loss that is differentiated.
        self.objective_at = start if scaling and trace.current().training else LOSS
        report = [part for _, _, parts in logs for part in parts]
        return list(feeds.values()), loss, report if self.objective_at == LOSS else [*report, loss * self.rows]

    def _losses(
        self, model: Model, scored: Sequence[_Scored], penalties: Sequence[Tensor], rows: int
    ) -> tuple[Tensor, list[_Log]]:
        """The loss to differentiate, and the logs of the whole loss and of each output's."""
        if not (scored or penalties):
            raise StateError(f"{model._title} was compiled without a loss. Give `compile` one.")
        norms = [self._term(f.sum(x.regularizer(x)), "A regularizer") for x in model.trainable_weights if x.regularizer]
        names = [f"{one.head.name}_loss" for one in scored if len(model.outputs) > 1]

        def total(values: Sequence[Tensor]) -> Tensor:
            weighted = (value * one.head.weight for one, value in zip(scored, values, strict=False))
            return functools.reduce(f.add, [*penalties, *weighted, *norms] or [f.zeros(())])

        if not trace.current().training:
            # Sums and divisors add up apart, so that the result does not depend on where the batches end.
            pairs, whole = [self._quotient(one, rows) for one in scored], [total([]) * self.rows, f.full((), rows)]
            for one, (value, divisor) in zip(scored, pairs, strict=True):
                whole += [value * one.head.weight, divisor]
            by_name = zip(["loss", *names], [whole, *pairs], strict=False)
            return whole[0], [(name, _Quotients(), parts) for name, parts in by_name]

        def values(own_units: bool) -> list[Tensor]:
            ends = [one.in_own_units(one.head.loss) if own_units else one[1:3] for one in scored]
            return [self._loss(one.head.loss, *pair, one.weight) for one, pair in zip(scored, ends, strict=True)]  # type: ignore[arg-type]

        shown = values(True)
        loss = reported = total(shown)
        if scored and (scaling := scored[0].scaling):
            unit = objective_of(model)._divisors.get(scaling.key)
            loss = total(values(False) if unit is None else [shown[0] * (1 / unit)])
        by_name = zip(["loss", *names], [[reported], *([x] for x in shown)], strict=False)
        return loss, [(name, None, [value * self.rows]) for name, (value,) in by_name]

    def _quotient(self, one: _Scored, rows: int) -> list[Tensor]:
        loss: Any = one.head.loss
        value, divisor = loss._terms(*one.in_own_units(loss), one.weight)
        owner = f"The loss {loss.name!r}"
        if isinstance(divisor, Tensor):
            return [self._term(value, owner), divisor]
        if loss.reduction == "sum":
            return [self._term(value, owner), f.zeros(())]
        return [self._term(value * (1 / divisor), owner) * self.rows, f.full((), rows)]

    def _metrics(self, one: _Scored, reading: scoring.Reading) -> Iterator[_Log]:
        for tracked in one.head.tracked:
            y_true, y_pred = one.in_own_units(metric := tracked.metric)
            y_pred = reading.for_metric(tracked, y_true, y_pred)
            parts = metric._statistics(y_true, y_pred, one.weight if tracked.is_weighted else None)
            if isinstance(metric, metrics.MeanMetricWrapper):
                # A user's function may mix the rows.
                parts = [self._term(part, f"The metric {tracked.name!r}") for part in parts]
            yield tracked.name, metric, parts

    def _stage(
        self, model: Model, loss: Tensor, updates: Mapping[Variable, Tensor]
    ) -> tuple[dict[Variable, Tensor], Tensor]:
        """Assignments to the staging variables, and a number that is finite only if all of them are."""
        weights = model.trainable_weights
        gradients = {w: g for w, g in zip(weights, autodiff.gradients(loss, weights), strict=True) if g is not None}
        if weights and not gradients:
            raise StateError(
                f"The loss has no gradient for any trainable weight of {model._title}. "
                "Look for argmax, a comparison, a cast to integers or stop_gradient on the way to it."
            )
        if not weights and any(weight.learned for weight in model.weights):
            warn(f"All of {model._title} is frozen, so training will not change it.")
        staging = self._staging(model, list({**gradients, **updates}))
        self.gradients = {weight: staging[weight] for weight in gradients}
        self.statistics = {x: staging[x] for x in updates if x not in gradients}
        staged = {self.gradients[weight]: g for weight, g in gradients.items()}
        staged |= {self.statistics[x]: self._statistic(x, updates[x]) for x in self.statistics}
        with trace.scoped("(report)"):
            sizes = [*map(nn.sum_of_squares, gradients.values()), *(0 * f.sum(x) for x in updates.values())]
            return staged, f.sum(f.stack(sizes)) if sizes else f.zeros(())


class Update:
    """Commits a measurement: weights, the optimizer's state and running statistics."""

    def __init__(self, model: Model, measurement: Measurement, applies: bool) -> None:
        device = measurement.program.device
        with new_trace(device).active(), trace.scoped("(optimizer)"):
            assignments = model.optimizer._assignments(measurement.gradients, _staged(model, None, (2,)), applies)
            self.program = Program(device, [], [], {**assignments, **measurement.statistics})


class Blend:
    """Moves a target's weights towards a model's by `tau`, its one input. Running statistics are copied."""

    def __init__(self, model: Model, pairs: Sequence[tuple[Variable, Variable]], copies: bool) -> None:
        device = model._runtime.device(model)
        with new_trace(device).active():
            tau = placeholder(())
            assignments = {old: old + (new - old) * tau if new.learned and not copies else new for new, old in pairs}
            self.program = Program(device, [tau], [], assignments)
