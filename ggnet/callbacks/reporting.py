"""What `fit` does by itself, as callbacks for your own loop: calling others, keeping a history, showing progress."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ggnet.base.progbar import Progbar
from ggnet.callbacks.callback import EVENTS, Callback, callbacks_in
from ggnet.networks import history

__all__ = ["CallbackList", "History", "ProgbarLogger"]


class History(history.History, Callback):
    """Collects the logs of every epoch that it sees, as the `History` that `fit` returns does for one run.

    `history` maps each log's name to its values, `epoch` lists the epochs, and `params` are those of `set_params`.
    """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        history.append(self, epoch, logs or {})


class ProgbarLogger(Callback):
    """Shows the progress, as the "verbose" of its `params` says. In `fit` it takes the place of the usual report."""

    _shows_progress = True
    _is_training = False
    progbar: Any = None

    def _start(self, title: str) -> None:
        self.seen, level = 0, self._param("verbose", "auto")
        self.progbar = Progbar(self._param("steps", None), verbose=level, stateless_metrics=())
        self.progbar.title = title

    def _advance(self, batch: int, logs: Any) -> None:
        self.seen = batch + 1
        self.progbar.update(self.seen, (logs or {}).items(), finalize=False)

    def _finish(self, logs: Any) -> None:
        self.progbar.update(self.seen, (logs or {}).items(), finalize=True)

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_training = True

    def on_train_end(self, logs: Any = None) -> None:
        self._is_training = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start(f"Epoch {epoch + 1}/{self._param('epochs', '?')}")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._advance(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._finish(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._is_training:
            self._start("evaluate")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._is_training:
            self._advance(batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._is_training:
            self._finish(logs)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._start("predict")

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._advance(batch, None)

    def on_predict_end(self, logs: Any = None) -> None:
        self._finish(None)


class CallbackList(Callback):
    """Passes each event on to several callbacks, for a loop of your own.

    Args:
        callbacks: A list of them. `BackupAndRestore` and `BlockPruning` work only in `fit`.
        add_history: Whether to add a `History`, unless there is one.
        add_progbar: Whether to add a `ProgbarLogger`, unless there is one.
        model: Passed to `set_model`.
        **params: Passed to `set_params`, such as `epochs`, `steps` and `verbose`.
    """

    def __init__(
        self,
        callbacks: Any = None,
        add_history: bool = False,
        add_progbar: bool = False,
        model: Any = None,
        **params: Any,
    ) -> None:
        self.callbacks = callbacks_in("CallbackList", callbacks)
        for cls, is_wanted in ((History, add_history), (ProgbarLogger, add_progbar)):
            if is_wanted and not any(isinstance(callback, cls) for callback in self.callbacks):
                self.callbacks.append(cls())
        if model is not None:
            self.set_model(model)
        if params:
            self.set_params(params)

    def append(self, callback: Callback) -> None:
        """Adds one more `callback`."""
        self.callbacks += callbacks_in("CallbackList", callback)

    def set_model(self, model: Any) -> None:
        """Gives `model` to each callback. A `History` among them becomes `model.history`."""
        self.model = model
        for callback in self.callbacks:
            callback.set_model(model)
            if isinstance(callback, History):
                model.history = callback

    def set_params(self, params: dict[str, Any]) -> None:
        """Gives `params` to each callback."""
        self.params = params
        for callback in self.callbacks:
            callback.set_params(params)

    def _members(self) -> list[Callback]:
        # A subclass may do more at each event, so it must be called itself.
        return callbacks_in("CallbackList", self.callbacks) if type(self) is CallbackList else [self]


def _forwarding(event: str) -> Callable[..., None]:
    signature = inspect.signature(base := getattr(Callback, event))

    @functools.wraps(base)
    def forward(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        logs = given.pop("logs", None)
        self, *number, logs = *given.values(), {} if logs is None else logs
        for callback in self.callbacks:
            getattr(callback, event)(*number, logs)

    return forward


for _event in EVENTS:
    setattr(CallbackList, _event, _forwarding(_event))
