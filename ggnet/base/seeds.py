"""The source of seeds for initializers and models. NumPy's global generator is never read."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_source = random.Random()
_own_source: ContextVar[random.Random | None] = ContextVar("own_source", default=None)
#: None, or whether the objects that are being restored will be thrown away.
_restoring: ContextVar[bool | None] = ContextVar("restoring", default=None)


def reseed(seed: int) -> None:
    _source.seed(seed)


def draw() -> int:
    return 0 if is_restoring() else (_own_source.get() or _source).getrandbits(32)


@contextmanager
def using(seed: int | None) -> Iterator[None]:
    """Draw from this seed for a while, and leave the shared source alone."""
    token = _own_source.set(None if seed is None else random.Random(seed))
    try:
        yield
    finally:
        _own_source.reset(token)


def is_restoring() -> bool:
    return _restoring.get() is not None


def is_rehearsing() -> bool:
    """No weight takes a value then: a user's `__init__` may load some into a layer that the real model shares."""
    return bool(_restoring.get())


@contextmanager
def restoring(rehearsal: bool = False) -> Iterator[None]:
    """Build objects whose values are about to be overwritten, or never used, without drawing any."""
    token = _restoring.set(rehearsal or is_rehearsing())
    try:
        yield
    finally:
        _restoring.reset(token)
