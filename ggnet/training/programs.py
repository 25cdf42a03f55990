"""The programs of a step. The first changes no state; the second commits what the first left."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnet import losses, metrics
from ggnet.backend.computation import Computation
from ggnet.backend.program import Program, new_trace
from ggnet.base.warning import warn
from ggnet.data.dataset import Dataset
from ggnet.errors import StateError
from ggnet.graph import autodiff, nn, trace
from ggnet.graph import functions as f
from ggnet.graph.tensor import Array, Shape, Tensor, placeholder
from ggnet.graph.trace import Trace
from ggnet.graph.variable import Variable
from ggnet.metrics import Metric
from ggnet.models.model import Model
from ggnet.models.prediction import forward
from ggnet.training.examples import label_of
from ggnet.training.objective import objective_of

#: Places in a batch's report. Losses are multiplied by the number of rows, so that they add up.
SQUARED_NORM, LOSS = 0, 1
_ON_DIFFERENCES = (
    losses.MeanSquaredError, losses.MeanAbsoluteError, losses.Huber,
    metrics.MeanSquaredError, metrics.MeanAbsoluteError, metrics.R2Score,
)  # fmt: skip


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
        #: Where each log's numbers lie in the report. A loss has no metric.
        self.entries: list[tuple[str, slice, Metric | None]] = []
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
        return list(feeds.values()), *self._measure(model, feeds, outputs, penalties)

    def _measure(
        self, model: Model, feeds: Mapping[str, Tensor], outputs: Sequence[Tensor], penalties: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        heads = objective_of(model).heads(model)
        terms, head_losses, tracked = list(penalties), [], []
        # A table's numeric response is scaled for training, and reported in its own units.
        scaling, in_own_units = model._encoding and model._encoding.response_scaling, None

        def own_units(y_true: Tensor, y_pred: Tensor, user: Any) -> tuple[Tensor, Tensor]:
            if not scaling:
                return y_true, y_pred
            # A large centre would swamp the errors in float32, so it is left out where it cancels.
            cancels = isinstance(user, _ON_DIFFERENCES) and not user._overridden("call")
            centre = 0 if cancels else scaling.centre
            return y_true * scaling.scale + centre, y_pred * scaling.scale + centre

        with trace.scoped("(loss)"):
            for head, y_pred in zip(heads, outputs, strict=True):
                if head.loss is not None:
                    y_true, weight = (
                        feeds[label_of("y", head, heads)],
                        feeds.get(label_of("sample_weight", head, heads)),
                    )
                    value = self._loss(head.loss, y_true, y_pred, weight)
                    terms.append(value * head.weight)
                    if scaling:
                        in_own_units = (
                            self._loss(head.loss, *own_units(y_true, y_pred, head.loss), weight) * head.weight
                        )
                    head_losses += [(f"{head.name}_loss", None, [value * self.rows])] if len(heads) > 1 else []
            if not terms:
                raise StateError(f"{model._title} was compiled without a loss. Give `compile` one.")
            terms += [
                self._term(f.sum(x.regularizer(x)), "A regularizer") for x in model.trainable_weights if x.regularizer
            ]
            loss = sum(terms[1:], terms[0])
            shown = loss if in_own_units is None else loss - terms[len(penalties)] + in_own_units
            logs: list[tuple[str, Metric | None, list[Tensor]]] = [("loss", None, [shown * self.rows]), *head_losses]
        with trace.scoped("(metrics)"):
            for head, y_pred in zip(heads, outputs, strict=True):
                for name, metric, is_weighted in head.tracked:
                    weight = feeds.get(label_of("sample_weight", head, heads)) if is_weighted else None
                    parts = metric._statistics(*own_units(feeds[label_of("y", head, heads)], y_pred, metric), weight)
                    if isinstance(metric, metrics.MeanMetricWrapper):
                        # A user's function may give one value for the whole batch.
                        parts = [self._term(part, f"The metric {name!r}") for part in parts]
                    tracked.append((name, metric, parts))
        start = LOSS
        for name, owner, parts in [*logs, *tracked]:
            stop = start + sum(part.size for part in parts)
            self.entries.append((name, slice(start, stop), owner))
            start = stop
        #: Where the report has the loss that is differentiated.
        self.objective_at = LOSS if shown is loss else start
        report = [part for _, _, parts in [*logs, *tracked] for part in parts]
        return loss, report if shown is loss else [*report, loss * self.rows]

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


class Tally:
    """The reports of an epoch's batches, added up in float64: many at a time, which costs a step less."""

    _MOST_PENDING = 256

    def __init__(self) -> None:
        self._rows = 0
        self._pending: list[list[float]] = []
        self._totals: Array | None = None
        self._entries: list[tuple[str, slice, Metric | None]] = []

    def add(self, measurement: Measurement, report: list[float]) -> None:
        self._entries = measurement.entries
        self._rows += measurement.rows
        self._pending.append(report)
        if len(self._pending) == self._MOST_PENDING:
            self._settle()

    def state(self) -> list[float]:
        """For `resume`."""
        return [self._rows, *self._settle().tolist()]

    def resume(self, measurement: Measurement, state: Sequence[float]) -> None:
        self._entries, self._rows, self._totals = measurement.entries, int(state[0]), np.array(state[1:])

    def _settle(self) -> Array:
        if self._totals is not None and not self._pending:
            return self._totals
        reports = np.array(self._pending if self._totals is None else [self._totals, *self._pending])
        totals: Array = reports.sum(0)
        for _, place, metric in self._entries:
            if metric and not metric._is_additive:
                totals[place] = functools.reduce(metric._merge, reports[:, place])
        self._totals, self._pending = totals, []
        return totals

    def logs(self) -> dict[str, Any]:
        totals = self._settle()
        return {
            name: metric._result(totals[place]) if metric else float(totals[place][0] / self._rows)
            for name, place, metric in self._entries
        }
