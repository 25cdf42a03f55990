"""Findings that are slow to make, kept on disk for a while. A cache that is damaged or unwritable only costs time."""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ggnet.base import files

#: The entries that could not be written.
_unwritten: dict[str, bytes] = {}


def folder() -> Path:
    if chosen := os.environ.get("GGNET_CACHE"):
        return Path(chosen)
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache", "ggnet")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _path(key: Any, suffix: str) -> Path:
    return folder() / "devices" / f"{_digest(key)}.{suffix}"


def _try_lock(descriptor: int) -> bool:
    """False only while another process has it. The system frees the lock of one that dies."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def _turn(key: Any, patience: float) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # RuntimeError: the user has no home.
        with contextlib.suppress(OSError, RuntimeError):
            (path := _path(key, "lock")).parent.mkdir(parents=True, exist_ok=True)
            lock, end = stack.enter_context(path.open("ab")), time.monotonic() + patience
            while not _try_lock(lock.fileno()) and time.monotonic() < end:
                time.sleep(0.05)
        yield


def recall(key: Any) -> Any:
    """The latest finding that still holds, or None."""
    texts, found = [_unwritten.get(_digest(key), b"")], []
    with contextlib.suppress(OSError, RuntimeError):
        texts.append(_path(key, "json").read_bytes())
    for text in texts:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            entry = json.loads(text)
            if entry.pop("digest") == _digest(entry) and abs(time.time() - entry["made"]) < entry["lasts"]:
                found.append(entry)
    return max(found, key=lambda entry: entry["made"])["value"] if found else None


def find(key: Any, make: Callable[[], tuple[Any, float]], patience: float, again: bool = False) -> Any:
    """`make` gives the finding and the seconds that it holds for. Both it and the key must suit JSON.

    Of processes that ask at once, one makes it, and the others wait for up to `patience` seconds.
    """
    if not again and (value := recall(key)) is not None:
        return value
    with _turn(key, patience):
        if not again and (value := recall(key)) is not None:
            return value
        value, lasts = make()
        entry = {"key": key, "value": value, "made": time.time(), "lasts": lasts}
        text = json.dumps(entry | {"digest": _digest(entry)}, indent=1).encode()
        try:
            files.write({str(_path(key, "json")): [text]})
        except (OSError, RuntimeError):
            _unwritten[_digest(key)] = text
    return value
