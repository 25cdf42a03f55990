"""The functions of a step. The first changes no state; the second commits what the first left."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ggnet import losses, metrics
from ggnet.backend.devices import Device
from ggnet.backend.memory import joined
from ggnet.base.warning import once, warn
from ggnet.base.watching import edits_of
from ggnet.data.dataset import Dataset
from ggnet.errors import NonFiniteError, StateError
from ggnet.graph import autodiff, nn, trace
from ggnet.graph import functions as f
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.primitives import as_float
from ggnet.graph.sharing import Sharing
from ggnet.graph.tensor import Shape, Tensor
from ggnet.graph.variable import Ledger, Variable
from ggnet.layers.structure import title_of
from ggnet.metrics import scoring
from ggnet.metrics.scoring import Finisher, is_on_differences
from ggnet.networks.heads import Head
from ggnet.networks.network import Network
from ggnet.networks.objective import objective_of
from ggnet.networks.parts import own_metrics
from ggnet.networks.prediction import batch_specs, forward
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.networks.runtime import runtime_of, signature_of
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.rates import NOT_FINITE
from ggnet.optimizers.updates import build_for_training, update
from ggnet.tracing.function import Function, not_finite
from ggnet.training.examples import label_of

#: Places in a batch's report. A step's losses are multiplied by the number of rows, so that they add up.
SQUARED_NORM, LOSS = 0, 1
#: A loss over all batches, from pairs of a sum and its divisor. A plain sum has the divisor 0.
_QUOTIENTS = Finisher(lambda total: float(sum(value / (divisor or 1) for value, divisor in total.reshape(-1, 2))))
#: A log's name, what finishes its numbers, and those. With nothing to finish it, it is a mean over the rows.
_Log = tuple[str, Finisher | None, list[Tensor]]


def refusal(report: Sequence[float]) -> NonFiniteError:
    return not_finite(NOT_FINITE if math.isfinite(report[LOSS]) else f"loss is {report[LOSS]}")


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


def _staged(model: Network, variable: Variable | None, shape: Shape) -> Variable:
    staging = runtime_of(model).staging
    if variable not in staging:
        staging[variable] = Variable.zeros(shape)
    return staging[variable]


class Measurement(Function):
    """One batch's loss and metrics and, in training, its gradients and new running statistics.

    `held` is the number of the batch's rows that this process has, if not all.
    """

    def __init__(
        self,
        device: Device,
        model: Network,
        data: Dataset,
        rows: int,
        training: bool,
        held: int = 0,
        sharing: Sharing | None = None,
    ) -> None:
        self.rows = rows
        #: Where each log's numbers lie in the report.
        self.entries: list[tuple[str, slice, Finisher | None]] = []
        self.gradients: dict[Variable, Variable] = {}
        self.statistics: dict[Variable, Variable] = {}
        #: Whether the update checks the gradients, where they lie side by side.
        self.is_remote = not (device.is_cpu or sharing)
        #: Whether the graph puts the gradients' norm into the report.
        self.has_norm = not self.is_remote
        #: For `ahead`: what runs its steps, and the optimizer that that is for.
        self.runner: tuple[Any, Any] = None, None

        def body(*inputs: Tensor) -> Tensor:
            current, norm, staged = trace.current(), f.zeros(()), dict[Variable, Tensor]()
            current.sharing, self.entries = sharing, []
            loss, parts = self._forward(model, data, inputs[: len(data.names)])
            if sharing:
                sharing.settle([x for x in current.updates if x.is_state])
            state = {x: value for x, value in current.updates.items() if x.is_state}
            if training:
                weights = {x: value for x, value in current.updates.items() if not x.is_state}
                staged, norm = self._stage(model, loss, weights)
                staged |= {} if self.is_remote else {_staged(model, None, (2,)): inputs[-1]}
                for variable in [x for x in state if not isinstance(x, Ledger)]:
                    self.statistics[variable] = _staged(model, variable, variable.shape)
                    staged[self.statistics[variable]] = state.pop(variable)
            for pairs in (self.gradients, self.statistics) if self.is_remote else ():
                joined(list(pairs.items()), device)
            current.updates = staged | state
            with trace.scoped("(report)"):
                return f.concatenate([f.reshape(part, -1) for part in (norm, *parts)])

        # The rates ride along with the batch, so a step needs one upload. So does the largest squared norm.
        specs = [*batch_specs(model, data, held or rows), *[((2 + self.is_remote,), FLOAT)] * training]
        super().__init__(device, specs, body, training, stages=training)
        self.report = self.outputs[0]
        self.rates: Any = self.inputs[-1]

    # What differs for a part of a batch

    def _term(self, value: Tensor, owner: str) -> Tensor:
        """A number that was computed from the rows at hand, as it counts towards the batch."""
        return value

    def _loss(self, loss: losses.Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        value: Tensor = loss(y_true, y_pred, weight)
        return value

    def _statistic(self, variable: Variable, value: Tensor) -> Tensor:
        return value

    def _staging(self, model: Network, trained: list[Variable], others: list[Variable]) -> Mapping[Variable, Variable]:
        return {x: _staged(model, x, x.shape) for x in (*trained, *others)}

    # The graph

    def _forward(self, model: Network, data: Dataset, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The loss and the parts of the report."""
        feeds, rows = dict(zip(data.names, inputs, strict=True)), inputs[0].shape[0]
        outputs = map(as_float, forward(model, inputs))
        penalties = [self._term(x, f"The loss that {x.scope!r} adds") for x, _ in trace.current().penalties]
        objective, scored = objective_of(model), []
        heads, scaling = objective.heads(model), preprocessor_of(model) and preprocessor_of(model).response_scaling
        trace.current().watched[id(objective)] = objective
        for head, y_pred in zip(heads, outputs, strict=True):
            if head.needs_targets:
                y_true, weight = (feeds.get(label_of(kind, head, heads)) for kind in ("y", "sample_weight"))
                scored.append(_Scored(head, y_true, y_pred, weight, scaling))  # type: ignore[arg-type]
        with once(objective.warnings):
            with trace.scoped("(loss)"):
                loss, logs = self._losses(model, [x for x in scored if x.head.loss is not None], penalties, rows)
            readings = [scoring.Reading.of(one.y_true, one.y_pred) for one in scored]
            for one, reading in zip(scored, readings, strict=True):
                with trace.scoped("(metrics)"):
                    logs += self._metrics(one, reading)
                y = data.arrays[data.names.index(label_of("y", one.head, heads))]
                scoring.warn_of_mistakes(one.head.name, one.head.loss, one.head.tracked, reading.link, one.y_pred, y)
        own, current = own_metrics(model), trace.current()
        #: Whether some metrics count in themselves, and must be reset.
        self.keeps_metrics = bool(own)
        compiled = {one.metric for head in heads for one in head.tracked}
        for metric in own:
            if metric not in compiled and (metric in current.ledgers or current.updates.keys() & metric.variables):
                logs.append((str(metric.name), scoring.reading_of(metric.result), []))
        start = LOSS
        for name, owner, parts in logs:
            stop = start + sum(part.size for part in parts)
            self.entries.append((name, slice(start, stop), owner))
            start = stop
        #: Where the report has the loss that is differentiated.
        self.objective_at = start if scaling and trace.current().training else LOSS
        report = [part for _, _, parts in logs for part in parts]
        return loss, report if self.objective_at == LOSS else [*report, loss * self.rows]

    def _losses(
        self, model: Network, scored: Sequence[_Scored], penalties: Sequence[Tensor], rows: int
    ) -> tuple[Tensor, list[_Log]]:
        """The loss to differentiate, and the logs of the whole loss and of each output's."""
        if not (scored or penalties):
            raise StateError(f"{title_of(model)} was compiled without a loss. Give `compile` one.")
        norms = [self._term(f.sum(x.regularizer(x)), "A regularizer") for x in model.trainable_weights if x.regularizer]
        names = [f"{one.head.name}_loss" for one in scored if len(signature_of(model).output_names) > 1]

        def total(values: Sequence[Tensor]) -> Tensor:
            weighted = (value * one.head.weight for one, value in zip(scored, values, strict=False))
            return functools.reduce(f.add, [*penalties, *weighted, *norms] or [f.zeros(())])

        if not trace.current().training:
            # Sums and divisors add up apart, so that the result does not depend on where the batches end.
            pairs, whole = [self._quotient(one, rows) for one in scored], [total([]) * self.rows, f.full((), rows)]
            for one, (value, divisor) in zip(scored, pairs, strict=True):
                whole += [value * one.head.weight, divisor]
            by_name = zip(["loss", *names], [whole, *pairs], strict=False)
            return whole[0], [(name, _QUOTIENTS, parts) for name, parts in by_name]

        def values(own_units: bool) -> list[Tensor]:
            ends = [one.in_own_units(one.head.loss) if own_units else one[1:3] for one in scored]
            return [self._loss(one.head.loss, *pair, one.weight) for one, pair in zip(scored, ends, strict=True)]  # type: ignore[arg-type]

        shown = values(True)
        loss = reported = total(shown)
        if scored and (scaling := scored[0].scaling):
            unit = objective_of(model).divisors.get(scaling.key)
            loss = total(values(False) if unit is None else [shown[0] * (1 / unit)])
        by_name = zip(["loss", *names], [[reported], *([x] for x in shown)], strict=False)
        return loss, [(name, None, [value * self.rows]) for name, (value,) in by_name]

    def _quotient(self, one: _Scored, rows: int) -> list[Tensor]:
        loss: Any = one.head.loss
        value, divisor = losses.terms_of(loss, *one.in_own_units(loss), one.weight)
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
            finisher, parts = scoring.measured(metric, y_true, y_pred, one.weight if tracked.is_weighted else None)
            if isinstance(metric, metrics.MeanMetricWrapper):
                # A user's function may mix the rows.
                parts = [self._term(part, f"The metric {tracked.name!r}") for part in parts]
            yield tracked.name, finisher, parts

    def _stage(
        self, model: Network, loss: Tensor, updates: Mapping[Variable, Tensor]
    ) -> tuple[dict[Variable, Tensor], Tensor]:
        """Assignments to the staging variables, and a number that is finite only if all of them are."""
        weights = model.trainable_weights
        gradients = {w: g for w, g in zip(weights, autodiff.gradients(loss, weights), strict=True) if g is not None}
        if weights and not gradients:
            raise StateError(
                f"The loss has no gradient for any trainable weight of {title_of(model)}. "
                "Look for argmax, a comparison, a cast to integers or stop_gradient on the way to it."
            )
        if not weights and any(weight.learned for weight in model.weights):
            warn(f"All of {title_of(model)} is frozen, so training will not change it.")
        staging = self._staging(model, list(gradients), [x for x in updates if x not in gradients])
        self.gradients = {weight: staging[weight] for weight in gradients}
        self.statistics = {x: staging[x] for x in updates if x not in gradients}
        staged = {self.gradients[weight]: g for weight, g in gradients.items()}
        staged |= {self.statistics[x]: self._statistic(x, updates[x]) for x in self.statistics}
        with trace.scoped("(report)"):
            sizes = list(map(nn.sum_of_squares, gradients.values())) if self.has_norm else []
            sizes += [0 * f.sum(as_float(x)) for x in updates.values()]
            return staged, f.sum(f.stack(sizes)) if sizes else f.zeros(())


def update_of(model: Network, measurement: Measurement, applies: bool | None) -> Function:
    """Commits a measurement: weights, the optimizer's state and running statistics.

    With None for `applies`, it goes through the optimizer's `apply`, which counts the step and checks the new values.
    """
    optimizer = model.optimizer

    def body() -> list[Tensor]:
        with trace.scoped("(optimizer)"):
            if applies is None:
                build_for_training(optimizer, model.weights)
                optimizer.apply_gradients(
                    (optimizer.scale_loss(g), weight) for weight, g in measurement.gradients.items()
                )
            else:
                update(optimizer, measurement.gradients, f.unstack(_staged(model, None, (2,))), applies)
        current = trace.current()
        current.updates |= measurement.statistics
        current.vouched |= set(measurement.statistics.values())
        return []

    idle = optimizer_state(optimizer).idle_totals(measurement.gradients)
    staged = tuple(map(id, [*measurement.gradients.values(), *measurement.statistics.values(), *idle]))
    key = "update", optimizer, edits_of(optimizer), staged, applies
    return runtime_of(model).function(model, key, lambda device: Function(device, [], body, guarded=applies is None))
