"""The base class, and callbacks that wrap a function."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

from ggnet.base import checks, names, tree
from ggnet.base.checks import Function
from ggnet.base.configurable import Computed, Configurable
from ggnet.errors import ArgumentTypeError, NonFiniteError
from ggnet.optimizers.optimizer import require_settable_rate

#: Programs give True for 1.
Level = Annotated[int, lambda value: int(value) if isinstance(value, bool) else checks.natural(value)]


class Callback(Configurable):
    """The base class: override the events you need. `self.model` and `self.params` are set before the first.

    Epochs and batches count from 0. Set `self.model.stop_training = True` to end `fit`; for `evaluate` and
    `predict` there are `stop_evaluating` and `stop_predicting`.

    Only the events that you define are called. One on each training batch makes a GPU wait for the host.

    Example:
        >>> class StopAtOnce(gg.callbacks.Callback):
        ...     def on_epoch_end(self, epoch, logs=None):
        ...         self.model.stop_training = True
        >>> model = gg.Sequential([L.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> model.fit(np.ones((4, 2)), np.ones(4), epochs=9, verbose=0, callbacks=[StopAtOnce()]).epoch
        [0]
    """

    _family = "callback"
    # A `set_model` that was written for Keras may set `_model`.
    model: Any = Computed(lambda self: vars(self).get("_model"))
    params: Any = None
    #: During `fit`: the counts that the history keeps, by callback.
    _kept_counts: Any = None
    #: During `fit`: the arrays that only a backup keeps, by callback.
    _kept_arrays: Any = None
    _shows_progress = False

    def set_model(self, model: Any) -> None:
        """Called with the `model` before the first event."""
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        """Called with `params`, a dict of "epochs", "steps" and "verbose", before the first event.

        `fit` adds "initial_epoch" and the names of the "metrics". Under MPI it also has the "rank". Callbacks run on
        every rank, so let only rank 0 print and write.
        """
        self.params = params

    def on_train_begin(self, logs: Any = None) -> None:
        """Before the first epoch. `logs` is empty."""

    def on_train_end(self, logs: Any = None) -> None:
        """After the last epoch, with its `logs`."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Before each `epoch`, which counts from 0. `logs` is empty."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """After each `epoch` and its validation. `logs` has the results by name; what you add reaches the history."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Before each step. `batch` counts from 0 in each epoch, and `logs` is empty."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """After the step number `batch`, with the epoch's `logs` so far."""
        self.on_batch_end(batch, logs)

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Another name for `on_train_batch_begin(batch, logs)`."""

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """Another name for `on_train_batch_end(batch, logs)`."""

    def on_test_begin(self, logs: Any = None) -> None:
        """Before each validation, and before `evaluate`. `logs` is empty."""

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Before each `batch` of validation or `evaluate`. `logs` is empty."""

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """After each `batch` of validation or `evaluate`, with the `logs` so far."""

    def on_test_end(self, logs: Any = None) -> None:
        """After each validation and after `evaluate`, with the results in `logs`."""

    def on_predict_begin(self, logs: Any = None) -> None:
        """Before `predict`. `logs` is empty."""

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Before each `batch` of `predict`. `logs` is empty."""

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        """After each `batch` of `predict`, with its "outputs" in `logs`."""

    def on_predict_end(self, logs: Any = None) -> None:
        """After `predict`. `logs` is empty."""

    def _param(self, name: str, default: Any) -> Any:
        """A loop of the user's own may give few `params`, or none."""
        return (self.params or {}).get(name, default)

    @property
    def _is_first_rank(self) -> bool:
        return not self._param("rank", 0)

    def _members(self) -> list["Callback"]:
        """The callbacks that are called in its place."""
        return [self]

    def _preparing(
        self, model: Any, go_to: Callable[[int], None], arrays: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """Around the part of `fit` that builds the model. `arrays` become the `_kept_arrays`."""
        return nullcontext()

    def _absorbs(self, error: NonFiniteError) -> bool:
        """Whether `fit` is to stop, and not to raise."""
        return False

    def _resume(self, logs: dict[str, Any]) -> None:
        """After `on_train_begin`. If this run goes on with another, `logs` are those of the epoch before."""

    def _commit(self, key: str, counts: dict[str, Any], rate: float | None = None) -> None:
        """Keep counts for a run that resumes this one. No call parts them from a new `rate`, so Ctrl-C cannot."""
        counters = {} if self._kept_counts is None else self._kept_counts
        optimizer = self.model.optimizer
        if rate is not None:
            require_settable_rate(optimizer)
            optimizer.__dict__["learning_rate"] = rate
        counters[key] = counts

    def _say(self, message: str) -> None:
        if self._is_first_rank:
            print(message)

    def _listens_to(self, event: str) -> bool:
        """So that a step pays for its logs only when someone reads them."""
        aliases = {event, event.replace("train_batch", "batch")}
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(Callback, name) for name in aliases)

    def _skips_batches(self, event: str, cls: type, frequency: int | str) -> bool:
        """Whether it is a `cls` that acts only once an epoch. A subclass may do more."""
        return event == "on_train_batch_end" and frequency == "epoch" and type(self) is cls


EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def callbacks_in(owner: str, callbacks: Any) -> list[Callback]:
    given = [] if callbacks is None else tree.leaves(callbacks)
    return [*checks.checked(owner, "callbacks", given, checks.sequence(checks.instance_of(Callback, "a Callback")))]


class LambdaCallback(Callback):
    """A callback from functions, each named after its event.

    Args:
        on_epoch_begin: Called with `(epoch, logs)` before each epoch.
        on_epoch_end: Likewise after it.
        on_train_begin: Called with `logs` before the first epoch.
        on_train_end: Likewise after the last.
        on_train_batch_begin: Called with `(batch, logs)` before each step.
        on_train_batch_end: Likewise after it.
        **others: Functions for any other event of `Callback`.
    """

    def __init__(
        self,
        on_epoch_begin: Any = None,
        on_epoch_end: Any = None,
        on_train_begin: Any = None,
        on_train_end: Any = None,
        on_train_batch_begin: Any = None,
        on_train_batch_end: Any = None,
        **others: Any,
    ) -> None:
        functions = others | {name: value for name, value in locals().items() if name in EVENTS}
        for event, function in functions.items():
            if event not in EVENTS:
                raise ArgumentTypeError(f"LambdaCallback has no event `{event}`. {names.suggest(event, EVENTS)}")
            if function is not None:
                setattr(self, event, checks.checked("LambdaCallback", event, function, checks.function))


class LearningRateScheduler(Callback):
    """Sets the learning rate of `model.optimizer` before each epoch, and logs it as "learning_rate"."""

    schedule: Function
    """A function `(epoch, rate)` or `(epoch)` that returns the new rate. Epochs count from 0."""
    verbose: Level = 0
    """1 prints each rate."""

    _applied_to = None

    def _resume(self, logs: dict[str, Any]) -> None:
        self._applied_to = self._kept_counts.get("LearningRateScheduler", {}).get("epoch")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        takes_rate = len(inspect.signature(self.schedule).parameters) > 1
        if takes_rate and epoch == self._applied_to:
            return
        rate = self.schedule(epoch, optimizer.learning_rate) if takes_rate else self.schedule(epoch)
        rate = checks.checked("LearningRateScheduler", "schedule(epoch)", rate, checks.non_negative)
        self._commit("LearningRateScheduler", {"epoch": epoch}, rate)
        if self.verbose:
            self._say(f"Epoch {epoch + 1}: the learning rate is {rate:g}.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["learning_rate"] = self.model.optimizer.learning_rate
