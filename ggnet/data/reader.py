"""A thread that prepares the next item while the current one is in use."""

import functools
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from ggnet.base.warning import warn

T = TypeVar("T")
_END: Any = object()
_PATIENCE_SECONDS = 5


def _serve(jobs: SimpleQueue[Any]) -> None:
    for job, answer in iter(jobs.get, None):
        try:
            answer.put((job(), None))
        except BaseException as error:
            answer.put((None, error))


class Reader:
    """One thread does every job, because a source may hold what is tied to a thread, such as a database cursor."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, job: Callable[[], T]) -> Callable[[], T]:
        """Returns a function that waits for the job's result, or raises its exception."""
        if self._thread is None:
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), name="ggnet-reader", daemon=True)
            self._thread.start()
        answer: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()
        self._jobs.put((job, answer))

        def result() -> T:
            value, error = answer.get()
            if error is not None:
                raise error
            return value

        return result

    def ahead(self, items: Iterator[T]) -> Iterator[T]:
        """The same items, each made while the one before it is in use."""
        advance = functools.partial(next, items, _END)
        pending = self.start(advance)
        while (item := pending()) is not _END:
            pending = self.start(advance)
            yield item

    def close(self) -> None:
        if self._thread is not None:
            thread, self._thread = self._thread, None
            self._jobs.put(None)
            thread.join(_PATIENCE_SECONDS)
            if thread.is_alive():
                warn("The data source is still busy with a batch. Its thread will end when that call returns.")
