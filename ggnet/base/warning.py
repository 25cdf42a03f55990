"""Warnings that point at the user's line, however deep inside ggnet they arise."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((depth for depth, file in enumerate(files, 1) if not file.startswith(_PACKAGE)), 1)
    warnings.warn(message, stacklevel=level)
    if given is not None:
        given.add(message)
