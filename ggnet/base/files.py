"""Writing files whole or not at all, and saying why a file cannot be used."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ggnet.errors import FileAccessError, GgnetError, MissingFileError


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


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Path]:
    """A temporary file beside `path`, which takes its place once it is complete and on disk."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    with explained(path, "write"):
        if target.exists() and not target.is_file():
            raise FileAccessError(f"Cannot write {path}: it is a folder or a device, not a file.")
        try:
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    # The rename itself is durable only once the folder is. Not every system can sync one.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
