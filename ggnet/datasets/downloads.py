"""Files from the web, kept in Keras's cache folder under Keras's names."""

import hashlib
import http.client
import os
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

from ggnet.base import checks, files
from ggnet.base.progress import Progress, verbosity
from ggnet.datasets import unpacking
from ggnet.errors import ArgumentError, FileFormatError, MissingFileError

__all__ = ["get_file"]

_PIECE = 1 << 20
_PATIENCE_SECONDS = 60


class _Checksum(NamedTuple):
    algorithm: str
    digest: str

    def holds_for(self, path: str) -> bool:
        with files.explained(path, "read"), open(path, "rb") as file:
            return hashlib.file_digest(file, self.algorithm).hexdigest() == self.digest


def _checksum(digest: str, algorithm: str) -> _Checksum:
    if algorithm == "auto":
        algorithm = "sha256" if len(digest) == 64 else "md5"
    return _Checksum(algorithm, digest.lower())


def keras_home() -> str:
    return os.path.expanduser(os.environ.get("KERAS_HOME") or os.path.join("~", ".keras"))


def _is_writable(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _layout(fname: str | None, origin: str, extracts: bool) -> tuple[str, str]:
    """The names of the download, and of what `get_file` returns."""
    name = fname or os.path.basename(urllib.parse.urlsplit(origin).path)
    if name in ("", os.curdir, os.pardir) or name != os.path.basename(name):
        raise ArgumentError(
            f"get_file: `fname` must be a file's name with no folder, got {name!r}. "
            "Folders go in `cache_dir` and `cache_subdir`."
        )
    if not extracts:
        return name, name
    return (name, f"{name.partition('.')[0]}_extracted") if fname and "." in name else (f"{name}_archive", name)


def _pieces(origin: str, checksum: _Checksum | None, advice: str) -> Iterator[bytes]:
    """It raises before its end unless all has arrived, so that nothing is kept of a bad download."""
    digest, size = hashlib.new(checksum.algorithm if checksum else "sha256"), 0
    try:
        with urllib.request.urlopen(origin, timeout=_PATIENCE_SECONDS) as response:
            expected = int(response.headers.get("Content-Length") or 0)
            with Progress(verbosity("get_file", "auto"), -(-expected // _PIECE) or None, "MiB") as progress:
                while piece := response.read(_PIECE):
                    digest.update(piece)
                    size += len(piece)
                    progress.tick(size // _PIECE, {})
                    yield piece
        if size < expected:
            raise OSError(f"only {size} of {expected} bytes arrived")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise MissingFileError(f"Cannot download {origin}: {error}. {advice}") from error
    if checksum and digest.hexdigest() != checksum.digest:
        raise FileFormatError(
            f"{origin} gave a file whose {checksum.algorithm} is {digest.hexdigest()}, not {checksum.digest}, "
            f"so it was not kept. {advice}"
        )


def _download(origin: str, path: str, checksum: _Checksum | None, force: bool) -> None:
    advice = f"Fetch that file by other means, and save it as {path}"
    if os.path.exists(path) and not force:
        if checksum is None or checksum.holds_for(path):
            return
        advice += f" (the file that is there now does not have the {checksum.algorithm} {checksum.digest})"
    print(f"Downloading data from {origin}", flush=True)
    files.write({path: _pieces(origin, checksum, advice)})


def get_file(
    fname: Any = None,
    origin: str | None = None,
    untar: bool = False,
    md5_hash: str | None = None,
    file_hash: str | None = None,
    cache_subdir: Any = "datasets",
    hash_algorithm: str = "auto",
    extract: bool = False,
    archive_format: Any = "auto",
    cache_dir: Any = None,
    force_download: bool = False,
) -> str:
    """Downloads a file, unless it is in the cache and has its checksum. A failed download leaves no file.

    Args:
        fname: The file's name, with no folder. None takes it from the address.
        origin: The address.
        untar: As `extract`, for a tar archive.
        md5_hash: An MD5 checksum, if there is no `file_hash`.
        file_hash: The checksum that the file must have, in hexadecimal.
        cache_subdir: The folder inside `cache_dir`.
        hash_algorithm: "sha256" or "md5". "auto" goes by the length of `file_hash`.
        extract: Whether to unpack it. An archive gives only folders and plain files, inside its own folder.
        archive_format: "tar", "zip", a list of those, or "auto".
        cache_dir: None is `$KERAS_HOME` or `~/.keras`. If it cannot be written to, `.keras` in the temporary folder is
            used.
        force_download: Whether to download it even if it is there.

    Returns:
        The path of the local copy, or of the folder that it was unpacked into.
    """

    def checked(name: str, value: Any, check: checks.Check) -> Any:
        return checks.checked("get_file", name, value, check)

    address = checked("origin", origin, checks.text)
    algorithm = checked("hash_algorithm", hash_algorithm, checks.one_of("auto", "sha256", "md5"))
    digest = checked("file_hash", file_hash or md5_hash, checks.optional(checks.text))
    kinds = checked("archive_format", archive_format, checks.one_or_many(checks.one_of("auto", None, *unpacking.KINDS)))
    extracts = bool(extract or untar)
    name, result = _layout(checked("fname", fname or None, checks.optional(checks.file_path)), address, extracts)
    inner = checked("cache_subdir", cache_subdir or None, checks.optional(checks.file_path)) or ""
    folder = os.path.join(checked("cache_dir", cache_dir or keras_home(), checks.file_path), inner)
    if not _is_writable(folder) and (extracts or not os.path.exists(os.path.join(folder, name))):
        kept, folder = os.path.join(folder, name), os.path.join(tempfile.gettempdir(), ".keras", inner)
        with files.explained(folder, "make"):
            os.makedirs(folder, exist_ok=True)
        name = kept if os.path.exists(kept) and not force_download else name
    path, result = os.path.join(folder, name), os.path.join(folder, result)
    _download(address, path, digest and _checksum(digest, algorithm if file_hash else "md5"), force_download)
    if extracts:
        unpacking.unpack(path, result, "tar" if untar else kinds)
    return result
