"""Calling the callbacks of one `fit`, `evaluate` or `predict`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from ggnet.base.progress import SILENT
from ggnet.callbacks.callback import callbacks_in
from ggnet.errors import NonFiniteError


class Hooks:
    """The callbacks, by event. Only the methods that a callback overrides are called."""

    def __init__(self, owner: str, callbacks: Any) -> None:
        self.all = [member for callback in callbacks_in(owner, callbacks) for member in callback._members()]
        self._arrays: dict[str, Any] = {}

    def introduce(self, model: Any, params: dict[str, Any]) -> None:
        for callback in self.all:
            callback.set_model(model)
            callback.set_params({name: list(x) if isinstance(x, list) else x for name, x in params.items()})

    def level(self, wanted: int) -> int:
        """The verbosity of the usual progress report."""
        return SILENT if any(callback._shows_progress for callback in self.all) else wanted

    def listeners(self, event: str) -> list[Any]:
        return [getattr(callback, event) for callback in self.all if callback._listens_to(event)]

    def fire(self, event: str, *arguments: Any) -> None:
        for listener in self.listeners(event):
            listener(*arguments)

    def absorb(self, error: NonFiniteError) -> bool:
        """Whether a callback turns it into a stop."""
        return any(callback._absorbs(error) for callback in self.all)

    @contextmanager
    def preparing(self, model: Any, go_to: Callable[[int], None]) -> Iterator[None]:
        """Inside, `fit` takes in its data and builds the model. A callback may have it `go_to` another epoch."""
        with ExitStack() as stack:
            for callback in self.all:
                stack.enter_context(callback._preparing(model, go_to, self._arrays))
            yield

    @contextmanager
    def resumed(self, counters: dict[str, dict[str, Any]], logs: dict[str, Any]) -> Iterator[None]:
        """Inside, the callbacks keep their counts in `counters`, and start from what is there."""
        try:
            for callback in self.all:
                callback._kept_counts, callback._kept_arrays = counters, self._arrays
                callback._resume(logs)
            yield
        finally:
            for callback in self.all:
                callback._kept_counts = callback._kept_arrays = None


class Predicting:
    """Tells the callbacks of the batches of one `predict`."""

    def __init__(self, model: Any, callbacks: Any) -> None:
        self._model, self._hooks = model, Hooks("predict", callbacks)
        self.may_stop = True
        self._done: int | None = None

    def begin(self, steps: int | None, level: int) -> int:
        if self._done is None:
            self._done = 0
            vars(self._model).pop("stop_predicting", None)
            self._hooks.introduce(self._model, {"epochs": 1, "steps": steps, "verbose": level})
            self._hooks.fire("on_predict_begin", {})
        return self._hooks.level(level)

    def before(self) -> None:
        self._hooks.fire("on_predict_batch_begin", self._done, {})

    def after(self, outputs: Any) -> bool:
        self._hooks.fire("on_predict_batch_end", self._done, {"outputs": outputs})
        self._done = (self._done or 0) + 1
        return self.may_stop and bool(self._model.stop_predicting)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None and self._done is not None:
            self._hooks.fire("on_predict_end", {})
