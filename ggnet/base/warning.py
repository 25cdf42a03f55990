"""Warnings that point at the user's line, however deep inside ggnet they arise."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_given: ContextVar[set[str] | None] = ContextVar("given", default=None)


@contextmanager
def once(given: set[str]) -> Iterator[None]:
    """Inside, a warning that is in `given` is left out, and any other joins it."""
    token = _given.set(given)
    try:
        yield
    finally:
        _given.reset(token)


def warn(message: str) -> None:
    if (given := _given.get()) is not None and message in given:
        return
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((depth for depth, name in enumerate(modules, 1) if name.partition(".")[0] != "ggnet"), 1)
    warnings.warn(message, stacklevel=level)
    if given is not None:
        given.add(message)
