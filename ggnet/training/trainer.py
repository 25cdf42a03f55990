"""The one place where training steps happen. `fit` is a loop over it."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ggnet.backend.process import LOCK, Process
from ggnet.base import checks
from ggnet.base.progress import Progress, verbosity
from ggnet.base.watching import Edits, Opaque
from ggnet.callbacks.calling import Hooks
from ggnet.data.dataset import Batch, Dataset, Rows
from ggnet.data.feeds import Feed, Turn
from ggnet.data.sources import is_source, refuse_beside_source
from ggnet.errors import ArgumentError, NonFiniteError, ShapeError, StateError
from ggnet.graph import trace
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.noise import Position
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.structure import title_of, weights_by_name
from ggnet.metrics.metric import Metric
from ggnet.networks import parts
from ggnet.networks.network import Network, a_model
from ggnet.networks.objective import objective_of
from ggnet.networks.prediction import batch_size_of, limit_of, optional_count, undoing_build
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import has_own_steps, known_signature, runtime_of
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.rates import traced_schedule
from ggnet.tabular.routing import Given
from ggnet.tracing.function import Function
from ggnet.training import examples
from ggnet.training.measurement import Measurement
from ggnet.training.stepping import stepper
from ggnet.training.tally import Step, Tally
from ggnet.training.teams import team_for


def _units(model: Network) -> Any:
    scaling = preprocessor_of(model) and preprocessor_of(model).response_scaling
    return scaling and scaling.key


def _reset_metrics(model: Any) -> None:
    if has_own_steps(model):
        return model.reset_metrics()  # type: ignore[no-any-return]
    for metric in parts.own_metrics(model):
        metric.reset_state()


def _share_encoding(source: Network, target: Network) -> None:
    """Weights mean nothing without the encoding that they were trained under."""
    Edits.total += _units(source) != _units(target)
    set_preprocessor(target, copy.copy(preprocessor_of(source)))


def _require_same_where_quantized(pairs: Iterable[tuple[Variable, Variable]]) -> None:
    """Before any of the first weights takes the second's values."""
    for target, source in pairs:
        if target.packed:
            target.convert(source.numpy())


def _reported(logs: dict[str, Any], as_dict: bool) -> Any:
    return logs if as_dict else list(logs.values()) if len(logs) != 1 else next(iter(logs.values()))


def divergence(model: Network, error: NonFiniteError, place: str) -> NonFiniteError:
    """The error of a refused step, with its `place` in the run. A loop around `fit` may give it another."""
    what = vars(error).get("what", str(error))
    rate = "" if has_own_steps(model) else f" (now {model.optimizer.learning_rate:g})"
    explained = NonFiniteError(
        f"The {what} at {place}. "
        f"That step was not applied. Lower the learning rate{rate}, scale the inputs, or clip the gradients."
    )
    vars(explained).update(what=what, is_explained=True)
    return explained


class Trainer(Opaque):
    """Trains a compiled model in place, one batch at a time, for a loop of your own. A `with` block closes it.

    Args:
        model: The compiled model.
        batch_size: For `evaluate` and `predict`; None is 32. `step` takes batches of any size.
        distribute: With "mpi", every rank makes the same calls with the same whole batches, and computes its share.

    Example:
        >>> model = gg.Sequential([gg.Input((2,)), L.Dense(1, kernel_initializer="zeros")])
        >>> model.compile("sgd", "mse")
        >>> with gg.Trainer(model) as trainer:
        ...     trainer.step(np.ones((4, 2)), np.full(4, 3.0)), trainer.steps
        (9.0, 1)
    """

    # So that a misspelt `trainer.lr = 0.1` raises.
    __slots__ = ("__weakref__", "_aligned", "_key", "_measurement", "_model", "_started", "_team", "batch_size")

    def __init__(self, model: Network, batch_size: int | None = None, *, distribute: str | None = None) -> None:
        self._team = team_for("Trainer", distribute)
        self._model: Network | None = model
        self._key: Any = None
        self._measurement: Step
        #: The signature that the model had when the ranks last compared their models, and their data.
        self._aligned: Any = None
        self._started: Any = None
        with self._team.guard():
            objective_of(checks.checked("Trainer", "model", model, a_model))
            self.batch_size = batch_size_of("Trainer", batch_size)
            self._team.enlist(model)
            self._align()

    @property
    def model(self) -> Network:
        """The model that is being trained."""
        if self._model is None:
            raise StateError("This Trainer is closed. Make a new one: gg.Trainer(model).")
        return self._model

    @property
    def learning_rate(self) -> float:
        """The next step's rate. Setting it rebuilds nothing."""
        return float(self.model.optimizer.learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.model.optimizer.learning_rate = value

    @property
    def steps(self) -> int:
        """The batches that the model's optimizer has taken, under any trainer or `fit`."""
        if has_own_steps(self.model):
            return runtime_of(self.model).random.steps
        return int(optimizer_state(self.model.optimizer).steps)

    def step(self, x: Any = None, y: Any = None, sample_weight: Any = None, *, data: Any = None) -> float:
        """Trains on one batch, and returns its loss before the update: the log "loss", or else the step's first log.

        Args:
            x: The inputs, a frame that also holds the response, or a formula.
            y: The targets.
            sample_weight: A weight for each row, each step of a sequence, or each output element.
            data: The frame, if `x` is a formula.
        """
        logs = self._step(Given(x, y, sample_weight, data))
        return float(logs["loss"] if "loss" in logs else np.mean(next(iter(logs.values()), math.nan)))

    def gradients(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Array]:
        """The gradients that `step` would use for `x`, `y` and `sample_weight`, before clipping. Changes nothing.

        Returns:
            A dict from each trainable weight's name to an array of its shape. For a `train_step` of your own, that is
            the weight's first gradient outside a loop.
        """
        found: dict[str, Array] = {}
        for _, gradients in reversed(losses_and_gradients(self, x, y, sample_weight)):
            found |= gradients
        return found

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        steps: int | None = None,
        verbose: int | str = 0,
        return_dict: bool = False,
        data: Any = None,
    ) -> Any:
        """As `Model.evaluate`.

        It uses the trainer's `batch_size`, and takes `x`, `y`, `sample_weight`, `steps`, `verbose`, `return_dict` and
        `data` as that does.
        """
        return self._score(Given(x, y, sample_weight, data), self.batch_size, steps, verbose, return_dict)

    def predict(self, x: Any) -> Any:
        """`Model.predict` of `x`, in batches of the trainer's `batch_size`. Under MPI it is this rank's own work."""
        return self.model.predict(x, None if is_source(x) else self.batch_size, 0)

    def snapshot(self) -> Any:
        """An independent copy of the model, with its optimizer and random state."""
        with LOCK:
            return copy.deepcopy(self.model)

    def restore(self, snapshot: Network) -> None:
        """Goes back to the weights, optimizer state, learning rate and random state of `snapshot`.

        The states of metrics and stateful layers go back too. Frozen marks stay as they are.
        """
        model, pairs = self.model, self._paired_weights("restore", snapshot)
        ours, theirs = model.optimizer, snapshot.optimizer
        if type(ours) is not type(theirs):
            raise ArgumentError(
                f"restore: the snapshot's optimizer is {theirs!r}, but the model's is {ours!r}. "
                "For the weights alone, use model.set_weights(snapshot.get_weights())."
            )
        _require_same_where_quantized(pairs)
        with LOCK:
            for weight, saved in pairs:
                if not weight.packed:
                    weight.storage.write(saved.numpy())
            if traced_schedule(ours) is None:
                # With a schedule's plain attributes.
                vars(ours)["learning_rate"] = copy.deepcopy(vars(theirs)["learning_rate"])
            parts.set_states(model, parts.states_of(snapshot))
            runtime_of(model).set_random(copy.copy(runtime_of(snapshot).random))
            _share_encoding(snapshot, model)

    def update_target(self, target: Network, tau: float = 1.0) -> None:
        """Set each weight of `target` to `tau * ours + (1 - tau) * its own`. Running statistics are copied whole.

        The blend runs on the trainer's device, and `target` moves there.
        """
        model, pairs = self.model, self._paired_weights("update_target", target)
        tau = checks.checked("update_target", "tau", tau, checks.fraction)

        def blend(share: Tensor) -> list[Tensor]:
            _require_same_where_quantized((old, new) for new, old in pairs)
            moved = {old: old + (new - old) * share if new.learned and tau < 1 else new for new, old in pairs}
            trace.current().updates = {old: value for old, value in moved.items() if not old.packed}
            return []

        # Two quantized weights never change, so comparing them once will do.
        _require_same_where_quantized((old, new) for new, old in pairs if not new.packed)
        with LOCK:
            if target.backend != model.backend:
                target.to(model.backend)
            # The target keeps the function, so that both go when it does.
            key = "blend", tuple((id(new), new.packed, old.packed) for new, old in pairs), tau == 1
            function = runtime_of(target).function(target, key, lambda device: Function(device, [((), FLOAT)], blend))
            function.inputs[0][...] = tau
            function.run()
            _share_encoding(model, target)

    def close(self) -> None:
        """End this trainer. The model and any snapshots work on."""
        self._model = self._key = self._aligned = self._started = None
        with contextlib.suppress(AttributeError):
            del self._measurement

    def __enter__(self) -> Self:
        objective_of(self.model)
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "<closed Trainer>" if self._model is None else f"<Trainer of {self._model.name!r} at step {self.steps}>"

    def _paired_weights(self, owner: str, other: Any) -> list[tuple[Variable, Variable]]:
        ours, theirs = weights_by_name(self.model), weights_by_name(checks.checked(owner, "model", other, a_model))
        if len(ours) != len(theirs):
            raise ShapeError(f"{owner}: the model has {len(ours)} weights, but {title_of(other)} has {len(theirs)}.")
        for (name, weight), counterpart in zip(ours.items(), theirs.values(), strict=True):
            if weight.shape != counterpart.shape:
                raise ShapeError(
                    f"{owner}: {name!r} has the shape {weight.shape}, but in {title_of(other)} {counterpart.shape}."
                )
        return list(zip(ours.values(), theirs.values(), strict=True))

    def _align(self) -> None:
        if self.model.built and self._aligned is not (ends := known_signature(self.model) or self.model):
            self._team.align(self.model)
            self._aligned = ends

    def _start(self, data: Dataset, count: int, training: bool) -> None:
        """Before the first batch. It may have built the model, as the first trace of a step of its own may."""
        if self._started is not (known_signature(self.model) or self.model):
            self._team.require_same_data(data)
            if has_own_steps(self.model):
                with LOCK:
                    self._prepare(data, count, training)
                self._aligned = None
            self._align()
            self._started = self._aligned

    def _step(self, given: Given, class_weight: Any = None) -> dict[str, Any]:
        with self._team.guard(), undoing_build(self.model):
            batch, tally = examples.gather_split(self.model, given, 0, class_weight)[0], Tally()
            self._start(batch, len(batch), True)
            try:
                self._train(batch, self._team.share(batch.batches(len(batch))), tally)
            finally:
                tally.catch_up()
        return tally.logs()

    def _score(
        self, given: Given, batch_size: int | None, steps: Any, verbose: Any, return_dict: bool, callbacks: Any = None
    ) -> Any:
        with self._team.guard(), undoing_build(self.model):
            hooks = Hooks("evaluate", callbacks)
            level, limit = verbosity("evaluate", verbose), limit_of("evaluate", steps)
            keeping = (
                parts.keeping(self.model, Metric) if runtime_of(self.model).is_in_epoch else contextlib.nullcontext()
            )
            with keeping, examples.feed_of(self.model, given, batch_size, limit) as feed:
                hooks.introduce(self.model, {"epochs": 1, "steps": feed.steps, "verbose": level})
                logs = self._evaluate(feed, 0 if self._team.rank else hooks.level(level), hooks)
        return _reported(logs, return_dict)

    # What `fit` uses

    def _prepare(self, data: Dataset, count: int, training: bool) -> Step:
        """The program for batches of `count` rows. It checks all of `data` the first time."""
        model, runtime = self.model, runtime_of(self.model)
        runtime.notice_changes(model)
        key = data.layout, count, training, Edits.total, Process.revision
        if key != self._key:
            name = "measure", _units(model), *key[:3], self._team.is_shared
            self._measurement = runtime.function(
                model, name, lambda device: self._team.measurement(device, model, data, count, training)
            )
            self._key = *key[:3], Edits.total, Process.revision
        data.check(self._measurement)
        return self._measurement

    def _measure(self, data: Dataset, rows: Rows, count: int, training: bool) -> Step:
        """Fill in a batch, ready to run."""
        measurement, random = self._prepare(data, count, training), runtime_of(self.model).random
        data.filler(measurement.inputs)(rows)
        if measurement.is_random:
            measurement.draw(Position(random.seed, random.steps) if training else random.draw())
        return measurement

    def _train(self, data: Dataset, batches: Iterable[Batch], tally: Tally, where: str = "") -> None:
        """One step per batch. On a GPU, the last of them are under way until the tally catches up."""
        model, seen = self.model, None
        tally.explain = functools.partial(self._divergence, where)
        for rows, count in batches:
            with LOCK:
                while seen != (count, Edits.total, Process.revision):
                    measurement = self._prepare(data, count, True)
                    if measurement.keeps_metrics and not tally.batches:
                        _reset_metrics(model)
                    step, seen = stepper(model, measurement, data, tally), (count, Edits.total, Process.revision)
                    # If the update did not fit on a GPU, "auto" has just moved the model to the CPU.
                    if not measurement.program.device.is_cpu and runtime_of(model).device(model).is_cpu:
                        seen = None
                try:
                    step(rows)
                except NonFiniteError as error:
                    tally.catch_up()
                    raise tally.explain(tally, error) from None
                if len(tally.pending) >= tally.MOST_PENDING:
                    tally.settle()

    def _divergence(self, where: str, tally: Tally, error: NonFiniteError) -> NonFiniteError:
        if "is_explained" in vars(error):
            return error
        return divergence(self.model, error, f"{where}step {(tally.batches if where else self.steps) + 1}")

    def _evaluate(self, feed: Feed, level: int, hooks: Hooks) -> dict[str, Any]:
        flags = vars(self.model)
        flags.pop("stop_evaluating", None)
        hooks.fire("on_test_begin", {})
        before, after = hooks.listeners("on_test_batch_begin"), hooks.listeners("on_test_batch_end")
        # Ranks do not meet between these batches, so one could not stop the others.
        tally, done, stops, may_stop = Tally(), 0, None, not self._team.is_shared
        with Progress(level, feed.steps, "evaluate") as progress:
            for data, batches in feed.parts(Turn(), self._team.share):
                for rows, count in batches:
                    if not done:
                        self._team.require_same_data(data)
                        self._start(data, count, False)
                        with LOCK:
                            if self._prepare(data, count, False).keeps_metrics:
                                _reset_metrics(self.model)
                    for listener in before:
                        listener(done, {})
                    with LOCK:
                        measurement = self._measure(data, rows, count, False)
                        measurement.run(rows)
                        tally.pending.append((measurement, measurement.report.tolist()))
                    if len(tally.pending) >= tally.MOST_PENDING:
                        tally.settle()
                    for listener in after:
                        listener(done, tally.logs())
                    done += 1
                    if time.monotonic() >= progress.due:
                        progress.show(done, tally.logs())
                    if stops := may_stop and flags.get("stop_evaluating"):
                        break
                if stops:
                    break
            progress.finish(logs := tally.logs(), done)
        hooks.fire("on_test_end", logs)
        return logs


def evaluate(
    model: Network, given: Given, batch_size: Any, steps: Any, verbose: Any, return_dict: bool, callbacks: Any = None
) -> Any:
    """`Model.evaluate`, where a batch size may be absent."""
    size = optional_count("evaluate", "batch_size", batch_size)
    if is_source(given.x):
        refuse_beside_source("evaluate", batch_size=size)
    return Trainer(model)._score(given, size, steps, verbose, return_dict, callbacks)


def train_on_batch(model: Network, given: Given, class_weight: Any, return_dict: bool) -> Any:
    return _reported(Trainer(model)._step(given, class_weight), return_dict)


def losses_and_gradients(
    trainer: Trainer, x: Any, y: Any, sample_weight: Any = None
) -> list[tuple[float, dict[str, Array]]]:
    """Each loss that a step differentiates, and its gradients by weight name. Only a user's own step has several."""
    with trainer._team.guard(), LOCK:
        data = examples.gather(trainer.model, Given(x, y, sample_weight))
        trainer._start(data, len(data), True)
        rows, count = next(trainer._team.share(data.batches(len(data))))
        measurement = trainer._measure(data, rows, count, True)
        weights = {name: weight for name, weight in weights_by_name(trainer.model).items() if weight.trainable}
        if not isinstance(measurement, Measurement):
            return [
                (loss, {name: found[weight] for name, weight in weights.items() if weight in found})
                for loss, found in measurement.objectives()
            ]
        measurement.measure(rows)
        staged = measurement.gradients
        gradients = {
            name: staged[x].numpy() if x in staged else np.zeros(x.shape, np.float32) for name, x in weights.items()
        }
        return [(measurement.report.item(measurement.objective_at) / len(data), gradients)]
