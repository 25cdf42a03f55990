"""Callbacks that watch one log for improvement."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from ggnet.base import checks, names
from ggnet.base.checks import Flag, Natural, NonNegative, Number, Rate, Text
from ggnet.callbacks.callback import Callback, Level
from ggnet.errors import ArgumentError, StateError
from ggnet.metrics.scoring import direction_of
from ggnet.networks.objective import logged_metrics
from ggnet.networks.runtime import has_own_steps, runtime_of
from ggnet.optimizers.schedules import LearningRateSchedule

OptionalNumber = Annotated[float | None, checks.optional(checks.number())]


class Monitor(Callback):
    """The base of callbacks that follow the log `monitor`. NaN and infinity never count as best."""

    _: KW_ONLY
    monitor: Text = "val_loss"
    """The name of the log to follow. One that is not logged raises. NaN and infinity never count as best."""
    mode: Annotated[str, checks.one_of("auto", "min", "max")] = "auto"
    """Whether "min" or "max" is best. "auto" goes by the loss or metric; set it for a log that a callback adds."""
    verbose: Level = 0
    """1 prints a line when it acts."""

    #: The attributes that a checkpoint keeps.
    _kept: ClassVar[tuple[str, ...]] = ()

    @property
    def _key(self) -> str:
        return f"{type(self).__name__}/{self.monitor}"

    def _is_unfinished(self, epoch: int) -> bool:
        """A stop has cut it short. It counts once a later run has finished it."""
        return self._kept_counts is not None and self.model.history.next_epoch == epoch

    def _keep(self, epoch: int, rate: float | None = None) -> None:
        if not self._is_unfinished(epoch):
            self._commit(self._key, {"epoch": epoch} | {name: getattr(self, name) for name in self._kept}, rate)

    def _resume(self, logs: dict[str, Any]) -> None:
        if not self._kept:
            return
        counts, last = self._kept_counts.get(self._key, {}), self.params["initial_epoch"] - 1
        for name in self._kept:
            setattr(self, name, counts.get(name, getattr(self, name)))
        if counts.get("epoch", last) != last and self.monitor in logs:
            # The run was saved or stopped before this callback's turn came.
            stops = self.model.stop_training
            self.on_epoch_end(last, logs)
            self.model.stop_training = stops
        self._keep(last)

    def _start_watching(self) -> None:
        """Raise now for a name that cannot appear, rather than after an epoch's work."""
        self.best: float | None = None
        # Another callback or the user's own loop may add logs, so an unknown name stands trial until the epoch ends.
        known = self._param("metrics", [self.monitor])
        if self.monitor.removeprefix("val_") in known and self.monitor not in known:
            raise ArgumentError(
                f"{type(self).__name__} monitors {self.monitor!r}, but `fit` has no validation data. "
                f"Give it some, or monitor {self.monitor.removeprefix('val_')!r}."
            )
        if self.monitor not in known and self.mode == "auto":
            raise self._unknown(known, " For a log that a callback adds, set `mode`.")
        self._sign = {"min": 1, "max": -1}[self._direction() if self.mode == "auto" else self.mode]

    def _unknown(self, known: Any, hint: str = "") -> ArgumentError:
        owner = type(self).__name__
        return ArgumentError(
            f"{owner} monitors {self.monitor!r}, which is not logged. {names.suggest(self.monitor, known)}{hint}"
        )

    def _direction(self) -> str:
        name = self.monitor.removeprefix("val_")
        if name.endswith(("loss", "crossentropy", "error")):
            return "min"
        tracked = logged_metrics(self.model) if runtime_of(self.model).objective else {}
        if name not in tracked and self.monitor in self._param("metrics", ()) and not has_own_steps(self.model):
            return "min"
        if name in tracked and (direction := direction_of(tracked[name])):
            return str(direction)
        raise ArgumentError(f'{type(self).__name__} cannot tell which way {name!r} improves. Set mode="min" or "max".')

    def _current(self, logs: Any) -> float | None:
        """None in an epoch without validation."""
        if self.monitor not in logs:
            if self.monitor in self._param("metrics", ()):
                return None
            raise self._unknown(logs)
        if np.size(logs[self.monitor]) != 1:
            raise ArgumentError(
                f"{type(self).__name__} needs one number, but {self.monitor!r} has several. Average it."
            )
        return float(np.asarray(logs[self.monitor]).item())

    def _beats(self, value: float, rival: float | None, margin: float = 0) -> bool:
        return math.isfinite(value) and (rival is None or self._sign * (rival - value) > abs(margin))


class EarlyStopping(Monitor):
    """Ends `fit` when a log no longer improves.

    Afterwards it has the `best` value, the `best_epoch`, and the `stopped_epoch`, which is 0 if it did not stop the
    run.

    Example:
        >>> model = gg.Sequential([L.Dense(1)])
        >>> model.compile(gg.optimizers.SGD(0.0), "mse")
        >>> stop = gg.callbacks.EarlyStopping("loss", patience=2)
        >>> model.fit(np.ones((4, 2)), np.ones(4), epochs=9, verbose=0, callbacks=[stop]).epoch
        [0, 1, 2]
    """

    monitor: Text = "val_loss"
    min_delta: Number = 0.0
    """An improvement must be larger than this to count."""
    patience: Natural = 0
    """It stops after so many epochs without improvement."""
    _: KW_ONLY
    baseline: OptionalNumber = None
    """An improvement renews the patience only if it also beats this value."""
    restore_best_weights: Flag = False
    """Whether the best epoch's weights and statistics come back when `fit` returns, early or not."""
    start_from_epoch: Natural = 0
    """Epochs before this one, counting from 0, are not looked at."""

    _positions = "verbose mode baseline restore_best_weights start_from_epoch"
    _kept = "best", "best_epoch", "wait"

    def _resume(self, logs: dict[str, Any]) -> None:
        self.best_weights = self._kept_arrays.get(self._key)
        had_best = self._kept_counts.get(self._key, {}).get("best") is not None
        if self.restore_best_weights and had_best and self.best_weights is None:
            # Only a backup holds the best weights, and without them their score is no use either.
            del self._kept_counts[self._key]
        super()._resume(logs)

    def on_train_begin(self, logs: Any = None) -> None:
        self._start_watching()
        self.wait = self.stopped_epoch = self.best_epoch = 0
        self.best_weights = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (current := self._current(logs)) is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._beats(current, self.best, self.min_delta):
            self.best, self.best_epoch = current, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
                if self._kept_arrays is not None:
                    self._kept_arrays[self._key] = self.best_weights
            if self._beats(current, self.baseline, self.min_delta):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch = epoch
            self.model.stop_training = True
        self._keep(epoch)

    def on_train_end(self, logs: Any = None) -> None:
        if self.stopped_epoch and self.verbose:
            self._say(f"Epoch {self.stopped_epoch + 1}: stopping early.")
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
            if self.verbose:
                self._say(f"Restored the weights of epoch {self.best_epoch + 1}.")


class ReduceLROnPlateau(Monitor):
    """Lowers the rate of `model.optimizer` when a log no longer improves, and logs it as "learning_rate".

    A rate that follows a schedule is refused.
    """

    monitor: Text = "val_loss"
    factor: Rate = 0.1
    """What the rate is multiplied by, below 1."""
    patience: Natural = 10
    """It acts after so many epochs without improvement."""
    _: KW_ONLY
    min_delta: Number = 1e-4
    """An improvement must be larger than this to count."""
    cooldown: Natural = 0
    """The epochs after a change before it starts to count again."""
    min_lr: NonNegative = 0.0
    """The rate never falls below this."""

    _positions = "verbose mode min_delta cooldown min_lr"
    _kept = "best", "wait", "cooldown_counter"

    def on_train_begin(self, logs: Any = None) -> None:
        if isinstance(self.model.optimizer.get_config().get("learning_rate"), LearningRateSchedule):
            raise StateError("ReduceLROnPlateau cannot change a learning rate that follows a schedule.")
        self._start_watching()
        self.wait = self.cooldown_counter = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        rate = logs["learning_rate"] = optimizer.learning_rate
        if (current := self._current(logs)) is None or self._is_unfinished(epoch):
            return
        lower = None
        if self.cooldown_counter:
            self.cooldown_counter, self.wait = self.cooldown_counter - 1, 0
        if self._beats(current, self.best, self.min_delta):
            self.best, self.wait = current, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience and rate > self.min_lr:
                lower = max(rate * self.factor, self.min_lr)
                self.cooldown_counter, self.wait = self.cooldown, 0
        self._keep(epoch, lower)
        if lower is not None and self.verbose:
            self._say(f"Epoch {epoch + 1}: the learning rate falls to {lower:g}.")
