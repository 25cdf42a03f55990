"""The loop of `Model.fit`."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from ggnet.backend.process import LOCK
from ggnet.base import checks
from ggnet.base.progress import SILENT, FewLines, Progress, verbosity
from ggnet.base.warning import warn
from ggnet.callbacks.callback import LearningRateScheduler
from ggnet.callbacks.calling import Hooks
from ggnet.callbacks.monitoring import ReduceLROnPlateau
from ggnet.data.arrays import column_names, is_frame
from ggnet.data.dataset import Batch
from ggnet.data.feeds import ArrayFeed, Feed, Turn
from ggnet.data.sources import is_source, refuse_beside_source
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, NonFiniteError, ShapeError
from ggnet.metrics.metric import Metric
from ggnet.networks.history import History, Unfinished, end, midway_of, record, under_way, was_interrupted
from ggnet.networks.network import Network
from ggnet.networks.parts import keeping
from ggnet.networks.prediction import limit_of, optional_count, undoing_build
from ggnet.networks.preprocessor import frame_in, preprocessor_of
from ggnet.networks.runtime import has_own_steps, runtime_of
from ggnet.tabular.routing import Given
from ggnet.training import examples
from ggnet.training.tally import Step, Tally
from ggnet.training.trainer import Trainer


class Schedule:
    """`fit`'s arguments that are not data, checked."""

    def __init__(
        self,
        batch_size: Any,
        epochs: Any,
        initial_epoch: Any,
        verbose: Any,
        shuffle: Any,
        validation_split: Any,
        validation_batch_size: Any,
        validation_freq: Any,
        steps_per_epoch: Any,
        validation_steps: Any,
    ) -> None:
        self.batch_size = optional_count("fit", "batch_size", batch_size)
        self.epochs: int = checks.checked("fit", "epochs", epochs, checks.natural)
        self.level, self._is_terse = verbosity("fit", verbose), verbose == "auto"
        self.start_at(initial_epoch)
        self.shuffle: bool = checks.checked("fit", "shuffle", shuffle, checks.flag)
        self.split = checks.checked("fit", "validation_split", validation_split, checks.optional(checks.rate))
        self.validation_batch_size = optional_count("fit", "validation_batch_size", validation_batch_size)
        self.limit = limit_of("fit", steps_per_epoch, "steps_per_epoch")
        self.validation_limit = limit_of("fit", validation_steps, "validation_steps")
        self._frequency = checks.checked("fit", "validation_freq", validation_freq, checks.one_or_many(checks.count))

    def start_at(self, epoch: Any) -> None:
        self.initial_epoch: int = checks.checked("fit", "initial_epoch", epoch, checks.natural)
        self.may_resume = self.initial_epoch > 0 or isinstance(epoch, Unfinished)
        self.lines = FewLines(self.epochs - self.initial_epoch if self._is_terse else 0)

    def validates(self, epoch: int) -> bool:
        return bool(
            epoch + 1 in self._frequency if isinstance(self._frequency, tuple) else (epoch + 1) % self._frequency == 0
        )

    def count_validations(self) -> int:
        if isinstance(self._frequency, tuple):
            return len({epoch for epoch in self._frequency if self.initial_epoch < epoch <= self.epochs})
        return int(self.epochs // self._frequency - self.initial_epoch // self._frequency)

    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on, by argument."""
        return {
            **{f"`{name}`": getattr(self, name) for name in ("batch_size", "epochs", "initial_epoch", "shuffle")},
            **{f"`{limit.argument}`": limit.steps for limit in (self.limit, self.validation_limit)},
            "`validation_split`": self.split,
            "`validation_batch_size`": self.validation_batch_size,
            "`validation_freq`": self._frequency,
        }


def _prepare(trainer: Trainer, feed: Feed, training: bool) -> Step:
    # Outside the lock, which a source that runs the model needs.
    sample = feed.sample()
    with LOCK:
        return trainer._prepare(*sample, training)


def _validation_feed(model: Network, plan: Schedule, validation_data: Any, training: Given) -> Feed:
    na_action = training.na_action
    if is_source(validation_data):
        refuse_beside_source("fit", validation_batch_size=plan.validation_batch_size)
        given = Given(validation_data, na_action=na_action)
        return examples.source_feed(model, "fit", given, plan.validation_limit, what="validation_data")
    is_lone = is_frame(validation_data) or (has_own_steps(model) and hasattr(validation_data, "ndim"))
    is_lone |= getattr(model, "makes_targets", False) and not isinstance(validation_data, tuple)
    parts = [validation_data] if is_lone else validation_data
    if not isinstance(parts, list | tuple) or len(parts) not in (1, 2, 3):
        raise ArgumentTypeError(
            "It must be a tuple (x, y) or (x, y, sample_weight), a DataFrame, or a source of batches."
        )
    given = Given(*parts)._replace(na_action=na_action)
    if isinstance(column := training.sample_weight, str) and given.sample_weight is None:
        if (frame := frame_in(model, given.x)) is not None and column in column_names(frame):
            given = given._replace(sample_weight=column)
        else:
            warn(f"`validation_data` has no column {column!r}, so `val_loss` is not weighted as `loss` is. Add it.")
    rows = examples.gather(model, given)
    return ArrayFeed(rows, plan.validation_batch_size or plan.batch_size, plan.validation_limit)


def _feeds(
    trainer: Trainer, plan: Schedule, given: Given, class_weight: Any, validation_data: Any, stack: ExitStack
) -> tuple[Feed, Feed | None, Step | None]:
    """The batches, and validation's function. What is in memory is checked before any weight changes."""
    model, held, tested = trainer.model, None, None
    if plan.validation_limit.steps and validation_data is None and not plan.split:
        raise ArgumentError("fit: `validation_steps` needs `validation_data` or `validation_split`.")
    if is_source(given.x):
        refuse_beside_source("fit", batch_size=plan.batch_size, validation_split=plan.split or None)
        training = examples.source_feed(model, "fit", given, plan.limit, class_weight)
    else:
        rows, held = examples.gather_split(model, given, plan.split if validation_data is None else 0, class_weight)
        if held is not None and not plan.shuffle and preprocessor_of(model) and preprocessor_of(model).formula:
            warn(
                "With a formula, validation_split draws a random sample even with shuffle=False, so a time series "
                "would be trained on its future. Pass its last rows as `validation_data` instead."
            )
        training = ArrayFeed(rows, plan.batch_size, plan.limit)
    stack.enter_context(training).require_epochs(plan.epochs - plan.initial_epoch)
    _prepare(trainer, training, True)
    validation: Feed | None = None
    if held is not None:
        examples.warn_of_missing_classes(model, rows, held)
        validation = ArrayFeed(held, plan.validation_batch_size or plan.batch_size, plan.validation_limit)
    try:
        if validation_data is not None:
            validation = _validation_feed(model, plan, validation_data, given)
        if validation is not None:
            stack.enter_context(validation).require_epochs(plan.count_validations())
            # A source may not bear two passes at once, and this one's first batch has been checked.
            if not (validation_data is given.x and is_source(given.x)):
                tested = _prepare(trainer, validation, False)
    except (ArgumentError, DataError, ShapeError) as error:
        if not is_source(validation_data):
            error.args = (f"In `validation_data`: {error}",)
        raise
    return training, validation, tested


class _Run:
    """One call of `fit`, once its data is ready."""

    def __init__(
        self,
        trainer: Trainer,
        plan: Schedule,
        hooks: Hooks,
        training: Feed,
        validation: Feed | None,
        tested: Step | None,
    ) -> None:
        self.trainer, self.model, self.team = trainer, trainer.model, trainer._team
        self.plan, self.hooks, self.training, self.validation = plan, hooks, training, validation
        self.level = SILENT if self.team.rank else plan.level
        params = {
            "epochs": plan.epochs,
            "steps": training.steps,
            "verbose": self.level,
            "initial_epoch": plan.initial_epoch,
        }
        self.history = History(params | ({"rank": self.team.rank} if self.team.is_shared else {}))
        #: Validation's function, whose `test_step` may have logs of its own.
        self.tested = tested
        self.measurement = _prepare(trainer, training, True)
        #: The epoch that is under way, its tally, and the number of its shuffle.
        self.open: tuple[int, Tally, int] = plan.initial_epoch, Tally(), runtime_of(self.model).random.epochs
        self.earlier = self._resumed(self.model.history or History())

    def _resumed(self, earlier: History) -> History:
        """`earlier` if this run goes on with it, and otherwise an empty history."""
        midway, was_loaded = midway_of(earlier), runtime_of(self.model).was_loaded
        # A checkpoint from a running epoch 0 goes on unasked.
        is_asked = self.plan.may_resume or (was_loaded and midway and "shuffles" not in midway)
        if not (is_asked and self.plan.initial_epoch == earlier.next_epoch):
            return History()
        epoch, tally, shuffles = self.open
        if midway and list(midway["place"]) == self._place(epoch):
            tally.resume(self.measurement, midway["done"], midway["tally"])
            self.open = epoch, tally, midway.get("shuffles", shuffles)
        elif midway and list(midway["place"][:2]) == self._place(epoch)[:2]:
            warn(
                f"The last run stopped after {midway['done']} steps of epoch {epoch + 1}. That epoch starts again, "
                "because the data's size, the batch size, `shuffle` or the metrics are not the same."
            )
        return earlier if was_loaded or was_interrupted(earlier) else History()

    def _place(self, epoch: int) -> list[Any]:
        """Tells a run that resumes a checkpoint from one that only starts with its weights."""
        random, measurement = runtime_of(self.model).random, self.measurement
        logs = [name for name, _, _ in measurement.entries]
        return [epoch, random.steps, self.plan.shuffle, *self.training.extent, measurement.report.size, *logs]

    def _midway(self, has_ended: bool = False) -> dict[str, Any] | None:
        epoch, tally, shuffles = self.open
        if not tally.batches:
            return None
        midway = {"place": self._place(epoch), "done": tally.batches, "tally": tally.state()}
        # A stop moves on to the next shuffle, for a `fit` that does not resume.
        return (
            midway | {"shuffles": shuffles} if has_ended or shuffles != runtime_of(self.model).random.epochs else midway
        )

    def _train_epoch(self, progress: Progress) -> bool:
        """Whether a callback has stopped the run."""
        (epoch, tally, shuffles), model, team = self.open, self.model, self.team
        team.meet(f"starts epoch {epoch + 1} at step {tally.batches + 1}")
        before, after = self.hooks.listeners("on_train_batch_begin"), self.hooks.listeners("on_train_batch_end")
        # An attribute of a user's class takes longer to read.
        is_shared, stops, done, flags = team.is_shared, False, tally.batches, vars(model)

        def watched(batches: Iterator[Batch]) -> Iterator[Batch]:
            nonlocal done, stops
            for batch in batches:
                for listener in before:
                    tally.catch_up()
                    listener(done, {})
                if before or after:
                    runtime_of(model).notice_changes(model)
                yield batch
                done = tally.batches
                if after:
                    logs = tally.logs()
                    for listener in after:
                        listener(done - 1, dict(logs))
                if time.monotonic() >= progress.due:
                    progress.show(done, tally.logs())
                if team.meet("ends a step", bool(model.stop_training)) if is_shared else flags["stop_training"]:
                    stops = model.stop_training = True
                    return

        tally.pace = int(self.training.may_join and not (before or after or is_shared))
        pace = (lambda: tally.pace) if tally.pace else None
        turn = Turn(epoch, (runtime_of(model).random.seed, shuffles), done, self.plan.shuffle, pace)
        for data, batches in self.training.parts(turn, team.share):
            if done == turn.done:
                team.require_same_data(data)
            self.trainer._train(data, watched(batches), tally, f"epoch {epoch + 1}, ")
            if stops and done != self.training.steps:
                break
        return stops

    def _trained(self, progress: Progress) -> tuple[bool, dict[str, Any]]:
        """Whether the run is to stop, and the epoch's logs."""
        tally = self.open[1]
        try:
            return self._train_epoch(progress), tally.logs()
        except NonFiniteError as error:
            if not self.hooks.absorb(error):
                raise
        logs = tally.logs() if tally.batches else {name: math.nan for name, _, _ in self.measurement.entries}
        return True, logs | {"loss": math.nan}

    def _epoch(self, may_drift: bool) -> dict[str, Any]:
        (epoch, tally, _), model, history = self.open, self.model, self.history
        self.hooks.fire("on_epoch_begin", epoch, {})
        if may_drift:
            self.team.align(model)
        self.open = epoch, tally, runtime_of(model).random.epochs
        with Progress(
            self.hooks.level(self.level), self.training.steps, f"Epoch {epoch + 1}/{self.plan.epochs}"
        ) as progress:
            runtime_of(model).is_in_epoch = True
            try:
                stops, logs = self._trained(progress)
            finally:
                runtime_of(model).is_in_epoch = False
                tally.catch_up()
            is_whole = not stops or tally.batches == self.training.steps
            if self.validation is not None and self.plan.validates(epoch):
                # An epoch that is cut short goes on later, with its metrics.
                with keeping(model, Metric, not is_whole) if self.measurement.keeps_metrics else nullcontext():
                    logs |= self._validate(self.validation)
            progress.finish(logs, tally.batches, self.plan.lines)
        # Once before the callbacks, for a checkpoint; and again for the logs that they add.
        record(history, epoch, logs)
        random = runtime_of(model).random
        following = (epoch + 1, Tally(), random.epochs + 1) if is_whole else self.open
        # One statement, so that Ctrl-C finds both as they were or both as they will be.
        self.open, random.epochs = following, random.epochs + 1
        self.hooks.fire("on_epoch_end", epoch, logs)
        record(history, epoch, logs)
        return logs

    def _validate(self, feed: Feed) -> dict[str, Any]:
        scores = self.trainer._evaluate(feed, SILENT, self.hooks)
        return {f"val_{name}": value for name, value in scores.items()}

    def complete(self) -> History:
        model, team, plan, hooks, history = self.model, self.team, self.plan, self.hooks, self.history
        names = [name for name, _, _ in self.measurement.entries]
        if self.validation is not None:
            names += [f"val_{name}" for name, _, _ in (self.tested or self.measurement).entries]
        hooks.introduce(model, history.params | {"metrics": names})
        setters = [type(x).__name__ for x in hooks.all if isinstance(x, LearningRateScheduler | ReduceLROnPlateau)]
        if setters and has_own_steps(model) and id(model.optimizer) not in self.measurement.owners:
            warn(f"{setters[0]} sets the rate of `model.optimizer`, which `train_step` does not use.")
        # A callback may change the weights or the rate on one rank alone.
        may_drift = team.meet("starts to fit", bool(hooks.all))
        model.stop_training = False
        hooks.fire("on_train_begin", {})
        with under_way(history, self.earlier, self._midway) as (counters, logs):
            random = runtime_of(model).random
            model.history, random.epochs = history, self.open[2]
            with hooks.resumed(counters, logs), closing(plan.lines):
                logs = {}
                for _ in range(plan.initial_epoch, plan.epochs):
                    logs = self._epoch(may_drift)
                    if team.meet("ends an epoch", bool(model.stop_training)):
                        model.stop_training = True
                        break
                has_converged = any(getattr(callback, "stopped_epoch", 0) for callback in hooks.all)
                end(history, model.stop_training and not has_converged)
                plan.lines.close()
                if plan.epochs > plan.initial_epoch:
                    model.optimizer.finalize_variable_values(model.trainable_weights)
                hooks.fire("on_train_end", logs)
        if may_drift:
            team.align(model)
        return history


def fit(
    model: Network,
    plan: Schedule,
    given: Given,
    class_weight: Any,
    validation_data: Any,
    callbacks: Any,
    distribute: Any,
) -> History:
    checks.checked("fit", "distribute", distribute, checks.one_of(None, "mpi"))
    with Trainer(model, distribute=distribute) as trainer, ExitStack() as stack, trainer._team.guard():
        hooks = Hooks("fit", callbacks)
        with undoing_build(model), hooks.preparing(model, plan.start_at):
            trainer._team.require_same("arguments to `fit`", plan.facts())
            training, validation, tested = _feeds(trainer, plan, given, class_weight, validation_data, stack)
            trainer._start(*training.sample(), True)
        return _Run(trainer, plan, hooks, training, validation, tested).complete()
