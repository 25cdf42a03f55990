"""The loop of `Model.fit`."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import checks, tree
from ggnet.base.progress import Progress, verbosity
from ggnet.callbacks import Callback
from ggnet.data.arrays import is_frame
from ggnet.data.dataset import Dataset, Rows
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, ShapeError
from ggnet.models.model import Model
from ggnet.models.prediction import batch_size_of, undoing_build
from ggnet.training import examples
from ggnet.training.examples import Given
from ggnet.training.history import History
from ggnet.training.programs import Tally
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
    ) -> None:
        self.batch_size = batch_size_of("fit", batch_size)
        self.epochs: int = checks.checked("fit", "epochs", epochs, checks.natural)
        self.initial_epoch: int = checks.checked("fit", "initial_epoch", initial_epoch, checks.natural)
        self.level = verbosity("fit", verbose)
        self.shuffle: bool = checks.checked("fit", "shuffle", shuffle, checks.flag)
        self.split = checks.checked("fit", "validation_split", validation_split, checks.optional(checks.rate))
        size = self.batch_size if validation_batch_size is None else validation_batch_size
        self.validation_batch_size = batch_size_of("fit", size, "validation_batch_size")
        self._frequency = checks.checked("fit", "validation_freq", validation_freq, checks.one_or_many(checks.count))

    def validates(self, epoch: int) -> bool:
        return bool(
            epoch + 1 in self._frequency if isinstance(self._frequency, tuple) else (epoch + 1) % self._frequency == 0
        )


def _datasets(
    trainer: Trainer, plan: Schedule, given: Given, class_weight: Any, validation_data: Any
) -> tuple[Dataset, Dataset | None]:
    """The training and validation rows, all checked before any weight changes."""
    model = trainer.model
    training, validation = examples.gather_split(
        model, given, plan.split if validation_data is None else 0, class_weight
    )
    with LOCK:
        trainer._prepare(training, min(plan.batch_size, len(training)), True)
    if validation is not None:
        examples.warn_of_missing_classes(model, training, validation)
    try:
        if validation_data is not None:
            parts = [validation_data] if is_frame(validation_data) else validation_data
            if not isinstance(parts, list | tuple) or len(parts) not in (1, 2, 3):
                raise ArgumentTypeError("It must be a tuple (x, y) or (x, y, sample_weight), or a DataFrame.")
            validation = examples.gather(model, Given(*parts)._replace(na_action=given.na_action))
        if validation is not None:
            with LOCK:
                trainer._prepare(validation, min(plan.validation_batch_size, len(validation)), False)
    except (ArgumentError, DataError, ShapeError) as error:
        error.args = (f"In `validation_data`: {error}",)
        raise
    return training, validation


class _Hooks:
    """The callbacks, by event. Only the methods that a callback overrides are called."""

    def __init__(self, callbacks: Any) -> None:
        given = [] if callbacks is None else tree.leaves(callbacks)
        self.all: Sequence[Callback] = checks.checked(
            "fit", "callbacks", given, checks.sequence(checks.instance_of(Callback, "a Callback"))
        )

    def listeners(self, event: str) -> list[Any]:
        return [getattr(callback, event) for callback in self.all if callback._listens_to(event)]

    def fire(self, event: str, *arguments: Any) -> None:
        for listener in self.listeners(event):
            listener(*arguments)


def _train_epoch(
    trainer: Trainer, plan: Schedule, data: Dataset, epoch: int, hooks: _Hooks, progress: Progress
) -> Tally:
    model, tally = trainer.model, Tally()
    random = model._random
    order = np.random.default_rng([random.seed, random.epochs]).permutation(len(data)) if plan.shuffle else None
    before, after = hooks.listeners("on_train_batch_begin"), hooks.listeners("on_train_batch_end")

    def batches() -> Iterator[tuple[Rows, int]]:
        for step, batch in enumerate(data.batches(plan.batch_size, order)):
            for listener in before:
                listener(step, {})
            yield batch
            for listener in after:
                listener(step, tally.logs())
            if time.monotonic() >= progress.due:
                progress.show(step + 1, tally.logs())
            if model.stop_training:
                return

    trainer._train(data, batches(), tally, f"epoch {epoch + 1}, ")
    model._random.epochs += 1
    return tally


def fit(model: Model, plan: Schedule, given: Given, class_weight: Any, validation_data: Any, callbacks: Any) -> History:
    hooks = _Hooks(callbacks)
    with Trainer(model, plan.batch_size) as trainer:
        with undoing_build(model):
            training, validation = _datasets(trainer, plan, given, class_weight, validation_data)
        steps = math.ceil(len(training) / plan.batch_size)
        params = {"epochs": plan.epochs, "steps": steps, "verbose": plan.level, "initial_epoch": plan.initial_epoch}
        names = [name for name, _, _ in trainer._measurement.entries]
        for callback in hooks.all:
            callback.set_model(model)
            callback.set_params(params | {"metrics": names + [f"val_{name}" for name in names if validation]})
        model.stop_training = False
        hooks.fire("on_train_begin", {})
        history = model.history = History(params)
        logs: dict[str, Any] = {}
        for epoch in range(plan.initial_epoch, plan.epochs):
            hooks.fire("on_epoch_begin", epoch, {})
            with Progress(plan.level, steps, f"Epoch {epoch + 1}/{plan.epochs}") as progress:
                logs = _train_epoch(trainer, plan, training, epoch, hooks, progress).logs()
                if validation is not None and plan.validates(epoch):
                    hooks.fire("on_test_begin", {})
                    before, after = hooks.listeners("on_test_batch_begin"), hooks.listeners("on_test_batch_end")
                    scores = trainer._evaluate(validation, plan.validation_batch_size, 0, before, after)
                    hooks.fire("on_test_end", scores)
                    logs |= {f"val_{name}": value for name, value in scores.items()}
                progress.finish(logs)
            # Once before the callbacks, for a checkpoint; and again for the logs that they add.
            history._record(epoch, logs)
            hooks.fire("on_epoch_end", epoch, logs)
            history._record(epoch, logs)
            if model.stop_training:
                break
        hooks.fire("on_train_end", logs)
    return history
