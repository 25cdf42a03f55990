"""The one writer of ggnet's files, and saying why a file cannot be used.

It takes bytes and hands out no file, because a library that is given one may lose a write's error.
"""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ggnet.errors import FileAccessError, GgnetError, MissingFileError

Pieces = Iterable[bytes | memoryview]


@contextlib.contextmanager
def explained(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except GgnetError:
        raise
    except OSError as error:
        kind = MissingFileError if error.errno == errno.ENOENT else FileAccessError
        explanation = kind(f"Cannot {action} {path}: {error.strerror or error}.")
        explanation.errno = error.errno
        raise explanation from error


def _target(path: str) -> Path:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileAccessError(f"Cannot write {path}: it is a folder or a device, not a file.")
    return target


@contextlib.contextmanager
def _staged(target: Path, pieces: Pieces) -> Iterator[Path]:
    """A temporary file beside `target`, complete and on disk."""
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as file:
            size = sum(map(file.write, pieces))
            file.flush()
            os.fsync(file.fileno())
        if (arrived := temporary.stat().st_size) != size:
            raise OSError(errno.EIO, f"only {arrived} of {size} bytes arrived")
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _sync_folder(path: Path) -> None:
    """A rename is durable only once its folder is. Not every system can sync one."""
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(contents: Mapping[str, Pieces]) -> None:
    """Write these files. None takes an earlier one's place until all are complete."""
    with contextlib.ExitStack() as stack:
        ready = {}
        for path, pieces in contents.items():
            with explained(path, "write"):
                target = _target(path)
                temporary = stack.enter_context(_staged(target, pieces))
                if target.exists():
                    shutil.copymode(target, temporary)
                ready[path] = temporary, target
        for path, (temporary, target) in ready.items():
            with explained(path, "write"):
                os.replace(temporary, target)
            _sync_folder(target.parent)


def require_writable(path: str) -> None:
    """Raise now what `write` would raise later, short of a full disk. An earlier file stays as it is."""
    with explained(path, "write"), _staged(_target(path), []):
        pass


def is_device(path: str) -> bool:
    """Whether it can only be added to. That holds for /dev/stdout even where it leads to a file."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return not stat.S_ISREG(found.st_mode) or any(os.path.samestat(found, os.fstat(stream)) for stream in (1, 2))
    return False


def append(path: str, data: bytes) -> None:
    """Add all of `data` to a file, or none of it."""
    with explained(path, "write"):
        before = os.path.getsize(path) if os.path.isfile(path) else 0
        try:
            with open(path, "ab") as file:
                file.write(data)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, before)
            raise
