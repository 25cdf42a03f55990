"""Warnings and messages that point at the user's line, however deep inside ggnet they arise."""

import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_given: ContextVar[set[str] | None] = ContextVar("given", default=None)


@contextmanager
def once(given: set[str]) -> Iterator[None]:
    """Inside, a warning that is in `given` is left out, and any other joins it."""
    token = _given.set(given)
    try:
        yield
    finally:
        _given.reset(token)


def users_line() -> str:
    """The innermost line that is neither ggnet's nor NumPy's, to end a message with."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not (file := frame.f_code.co_filename).startswith((_PACKAGE, _NUMPY)):
            code = linecache.getline(file, number, frame.f_globals).strip()
            return f'\n  File "{file}", line {number}' + (f"\n    {code}" if code else "")
    return ""


def warn(message: str) -> None:
    if (given := _given.get()) is not None and message in given:
        return
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((depth for depth, file in enumerate(files, 1) if not file.startswith(_PACKAGE)), 1)
    warnings.warn(message, stacklevel=level)
    if given is not None:
        given.add(message)
