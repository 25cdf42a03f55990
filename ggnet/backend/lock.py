"""A lock that serves threads in turn. With a plain one, a loop of steps takes it back before a waiter wakes."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any


class FairLock:
    """Re-entrant. `with` gets the native lock's own methods, so Ctrl-C cannot come between taking and releasing it."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._queue = threading.RLock()
        #: When a thread last took it after another one, on the monotonic clock.
        self.changed_hands = -math.inf
        self._last = threading.get_ident()

    @property
    def __enter__(self) -> Callable[[], bool]:
        if not self._lock._is_owned():
            # Whoever waits for the lock holds the queue, so the thread that had it last comes behind.
            with self._queue, self._lock:
                if (thread := threading.get_ident()) != self._last:
                    self._last, self.changed_hands = thread, time.monotonic()
        return self._lock.__enter__  # type: ignore[no-any-return]

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__  # type: ignore[no-any-return]

    def before_fork(self) -> None:
        self.__enter__()

    def after_fork(self, in_child: bool = False) -> None:
        if in_child:
            # A thread that waited is gone, and would hold it for ever.
            self._queue = threading.RLock()
        self._lock.release()
