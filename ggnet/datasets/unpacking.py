"""Unpacking tar and zip archives. It makes only folders and plain files, and only inside the given folder."""

import functools
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ggnet.base import files
from ggnet.base.warning import warn
from ggnet.errors import FileFormatError

#: What Python's readers of archives raise on bad bytes, beside an `OSError` with no number.
DAMAGE = tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError


class _Member(NamedTuple):
    name: str
    is_folder: bool
    #: It gives None for what has no content in the archive, such as a device.
    open: Callable[[], IO[bytes] | None]
    is_program: bool = False


def _tar_members(path: str) -> Iterator[_Member]:
    def content(member: tarfile.TarInfo) -> IO[bytes] | None:
        """A link gives the content of the member that it names, and never that of a file on disk."""
        try:
            return archive.extractfile(member)
        except (KeyError, RecursionError):
            return None

    with tarfile.open(path) as archive:
        for member in archive:
            is_program = member.isfile() and bool(member.mode & stat.S_IXUSR)
            yield _Member(member.name, member.isdir(), functools.partial(content, member), is_program)


def _zip_members(path: str) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            yield _Member(member.filename, member.filename.endswith("/"), functools.partial(archive.open, member))


KINDS = {"tar": (tarfile.is_tarfile, _tar_members), "zip": (zipfile.is_zipfile, _zip_members)}


def _write(member: _Member, root: Path) -> bool:
    """False if it is left out."""
    target = Path(os.path.realpath(root / member.name))
    if not target.is_relative_to(root):
        return False
    if member.is_folder:
        target.mkdir(parents=True, exist_ok=True)
        return True
    if target == root or (content := member.open()) is None:
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    # An earlier file may be a hard link to one elsewhere.
    target.unlink(missing_ok=True)
    with content, open(target, "xb") as file:
        shutil.copyfileobj(content, file)
    if member.is_program:
        target.chmod(target.stat().st_mode | stat.S_IXUSR)
    return True


def _unpack(path: str, root: Path, kinds: tuple[str | None, ...]) -> None:
    for kind, (matches, members) in KINDS.items():
        if {kind, "auto"} & {*kinds} and matches(path):
            root.mkdir(exist_ok=True)
            if skipped := [member.name for member in members(path) if not _write(member, root)]:
                warn(
                    f"{len(skipped)} members of {path} were left out, such as {skipped[0]!r:.200}: "
                    "they lie outside its folder, or are devices, or links to no file in the archive."
                )
            return
    warn(f"{path} was not unpacked: it is no archive of the format {' or '.join(map(repr, kinds))}.")


def unpack(path: str, folder: str, kinds: str | tuple[str | None, ...] | None) -> None:
    """Other files in `folder` stay. A failure leaves no new folder."""
    root = Path(os.path.realpath(folder))
    is_new = not root.exists()
    with files.explained(path, "unpack"):
        try:
            _unpack(path, root, kinds if isinstance(kinds, tuple) else (kinds,))
        except BaseException as error:
            if is_new:
                shutil.rmtree(root, ignore_errors=True)
            if isinstance(error, DAMAGE) or (isinstance(error, OSError) and error.errno is None):
                raise FileFormatError(f"Cannot unpack {path}: {error}. Delete it, to download it again.") from error
            raise
