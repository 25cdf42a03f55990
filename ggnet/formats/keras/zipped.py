"""What Keras saved: a zip archive, its members in a folder, an HDF5 file, or shards. Nothing is unpacked to disk."""

import contextlib
import json
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ggnet.base import tree
from ggnet.base.files import explained
from ggnet.base.machine import format_bytes, require_memory
from ggnet.errors import FileFormatError, GgnetError
from ggnet.formats.keras import budget, hdf5

_METADATA, _CONFIG, _WEIGHTS = "metadata.json", "config.json", "model.weights.h5"
_SAVED_MODEL = "saved_model.pb"
_VOCABULARY = re.compile(r"assets/(.*)vocabulary\.txt")
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
#: The weights are held as the file's bytes and as arrays, in each of two processes.
_COPIES = 4
#: Of a zip archive's last record, with its comment.
_LONGEST_END = 22 + 0xFFFF


class Saved(NamedTuple):
    #: With the compile settings. None if there are only weights.
    config: dict[str, Any] | None
    #: Keras's, or "" if it is not noted.
    version: str
    stored: hdf5.Contents
    #: The lookup layers' vocabularies, by the path of each one's folder.
    vocabularies: Mapping[str, str] = {}

    @property
    def is_keras_2(self) -> bool:
        return self.version.startswith("2.")


def _document(text: bytes, name: str, path: str) -> dict[str, Any]:
    def require(count: int, most: int, what: str) -> None:
        if count > most:
            raise FileFormatError(f"{path} has {count:,} {what} in {name}, and the limit is {most:,}.")

    require(len(text), budget.MOST_JSON_BYTES, "bytes")
    require(text.count(b","), budget.MOST_JSON_VALUES, "values")
    require(text.count(b'"') // 2, budget.MOST_JSON_VALUES, "strings")
    require(text.count(b"[") + text.count(b"{"), budget.MOST_JSON_CONTAINERS, "lists and dicts")
    brackets = _STRINGS.sub(b"", text).translate(None, _NOT_BRACKETS)[: 2 * budget.MOST_JSON_CONTAINERS]
    depths = np.where(np.isin(np.frombuffer(brackets, np.uint8), list(b"[{")), 1, -1).cumsum()
    require(int(depths.max(initial=0)), budget.MOST_DEPTH, "levels of nesting")
    try:
        document = json.loads(text.decode())
    except ValueError as error:
        raise FileFormatError(f"{path} is damaged: {name} is not JSON: {error}.") from None
    if not isinstance(document, dict):
        raise FileFormatError(f"{path} is damaged: {name} is not a JSON object.")
    return document


def _bytes_of(path: str) -> bytes:
    with explained(path, "read"):
        # A pipe or a device would never end.
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            raise FileFormatError(f"{path} is not a regular file.")
        require_memory(_COPIES * status.st_size, f"Reading {path}")
        return Path(path).read_bytes()


class _Archive:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._path, self._size = path, os.fstat(file.fileno()).st_size
        with self._unzipping():
            self._zip = zipfile.ZipFile(file)
            self._check_directory(file)
        self.names = self._zip.namelist()
        self._bytes_left = max(self._size * budget.MOST_EXPANSION, 4 * budget.ALWAYS_UNPACKED)
        if not {_METADATA, _CONFIG, _WEIGHTS} & set(self.names):
            raise FileFormatError(f"{path} is a zip archive, but not one that Keras saved: it has no {_CONFIG}.")

    def _check_directory(self, file: BinaryIO) -> None:
        """It has no checksum, and a member that it loses or misnames would pass as one that was never there."""
        members = self._zip.infolist()
        file.seek(max(self._size - _LONGEST_END, 0))
        end = file.read()
        (count,) = struct.unpack_from("<H", end, end.rindex(b"PK\5\6") + 10)
        if count not in (len(members), 0xFFFF):
            raise zipfile.BadZipFile(f"it lists {len(members)} of its {count} members")
        for info in members:
            self._zip.open(info).close()  # which compares the name with the member's own

    @contextlib.contextmanager
    def _unzipping(self) -> Iterator[None]:
        try:
            yield
        except GgnetError:
            raise
        except (
            zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError, ValueError,
        ) as error:  # fmt: skip
            raise FileFormatError(
                f"{self._path} is a truncated or damaged zip archive: {str(error) or 'it ends too soon'}."
            ) from error

    def member(self, name: str) -> bytes:
        try:
            info = self._zip.getinfo(name)
        except KeyError:
            raise FileFormatError(f"{self._path} has no {name}.") from None
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileFormatError(f"{self._path}: {name:.200} is compressed by a method other than deflate.")
        packed = min(info.compress_size, self._size)
        most = min(self._bytes_left, max(packed * budget.MOST_EXPANSION, budget.ALWAYS_UNPACKED))
        most = most if name == _WEIGHTS else min(most, budget.MOST_JSON_BYTES)
        if info.file_size > most:
            raise FileFormatError(
                f"{self._path}: {name:.200} declares {format_bytes(info.file_size)} in {format_bytes(packed)}, "
                f"and the limit is {format_bytes(most)}."
            )
        self._bytes_left -= info.file_size
        require_memory(_COPIES * info.file_size, f"Reading {self._path}")
        with self._unzipping(), self._zip.open(info) as member:
            # With a count, because otherwise all of a member is inflated before it is cut to its declared size.
            return member.read(info.file_size + 1)


def _of_members(member: Callable[[str], bytes], names: Iterable[str], path: str, with_config: bool) -> Saved:
    version = str(_document(member(_METADATA), _METADATA, path).get("keras_version"))
    config = _document(member(_CONFIG), _CONFIG, path) if with_config else None
    found = {name: _VOCABULARY.fullmatch(name.replace("\\", "/")) for name in names}
    vocabularies = {folder[1]: member(name).decode() for name, folder in found.items() if folder}
    return Saved(config, version, hdf5.read(member(_WEIGHTS), path), vocabularies)


def _of_hdf5(path: str, with_config: bool) -> Saved:
    stored, config = hdf5.read(_bytes_of(path), path), None

    def document(name: str) -> dict[str, Any]:
        return _document(stored.texts[name].encode(), name, path)

    if with_config and "model_config" in stored.texts:
        config = document("model_config")
        if "training_config" in stored.texts:
            config["compile_config"] = settings = document("training_config")
            settings["optimizer"] = settings.pop("optimizer_config", None)
    # Only Keras 1 notes no version, and its weights alone are laid out as in Keras 2.
    return Saved(config, stored.texts.get("keras_version", "2." * bool(stored.lists)), stored)


def _of_shards(path: str) -> Saved:
    listed = _document(_bytes_of(path), "its map", path)["weight_map"].values()
    whole = hdf5.Contents({}, {}, {}, {})
    for name in dict.fromkeys(tree.leaves(list(listed))):
        if os.path.basename(name) != name:
            raise FileFormatError(f"{path} names the shard {name!r:.200}, which is not in its folder.")
        shard = hdf5.read(_bytes_of(os.path.join(os.path.dirname(path), name)), name)
        whole.arrays.update(shard.arrays)
        whole.names.update(shard.names)
    return Saved(None, "", whole)


def is_in_pieces(path: str) -> bool:
    """Whether it is a folder that Keras wrote, or the map of sharded weights."""
    is_folder = any(os.path.isfile(os.path.join(path, name)) for name in (_WEIGHTS, _SAVED_MODEL))
    return is_folder or path.endswith(".weights.json")


def read(path: str, with_config: bool = True) -> Saved:
    if os.path.isfile(os.path.join(path, _SAVED_MODEL)):
        raise FileFormatError(
            f"{path} is a TensorFlow SavedModel. Convert it: tf_keras.models.load_model(folder).save('model.h5')."
        )
    if os.path.isdir(path):
        names = (x.relative_to(path).as_posix() for x in Path(path, "assets").rglob("*"))
        return _of_members(lambda name: _bytes_of(os.path.join(path, name)), names, path, with_config)
    with explained(path, "read"), open(path, "rb") as file:
        if (start := file.read(2)) == b"PK":
            archive = _Archive(file, path)
            return _of_members(archive.member, archive.names, path, with_config)
    return _of_shards(path) if start.startswith(b"{") else _of_hdf5(path, with_config)
