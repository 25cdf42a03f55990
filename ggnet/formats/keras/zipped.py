"""The `.keras` zip archive: its description and its weights. Nothing is unpacked to disk."""

import contextlib
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ggnet.base.files import explained
from ggnet.base.machine import format_bytes, require_memory
from ggnet.errors import FileFormatError, GgnetError
from ggnet.formats.keras import budget, hdf5

_METADATA, _CONFIG, _WEIGHTS = "metadata.json", "config.json", "model.weights.h5"
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
#: The weights are held as the file's bytes and as arrays, in each of two processes.
_COPIES = 4


class Archive:
    """A `.keras` file, or a bare HDF5 file, which is like one with only its weights."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self.path = file, path
        self._size = os.fstat(file.fileno()).st_size
        self._zip = None
        if file.read(2) == b"PK":
            with self._unzipping():
                self._zip = zipfile.ZipFile(file)
            self._require_keras_3(self._zip.namelist())

    @property
    def has_model(self) -> bool:
        return self._zip is not None

    def _require_keras_3(self, members: list[str]) -> None:
        if not {_METADATA, _CONFIG, _WEIGHTS} & set(members):
            raise FileFormatError(f"{self.path} is a zip archive, but not one that Keras saved: it has no {_CONFIG}.")
        version = str(self._json(_METADATA).get("keras_version"))
        if version.startswith("2."):
            raise FileFormatError(f"{self.path} is from Keras {version:.20}. {hdf5.HOW_TO_CONVERT}")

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
                f"{self.path} is a truncated or damaged zip archive: {str(error) or 'it ends too soon'}."
            ) from error

    def _member(self, name: str, most: float = float("inf")) -> bytes:
        assert self._zip is not None
        try:
            info = self._zip.getinfo(name)
        except KeyError:
            raise FileFormatError(f"{self.path} has no {name}.") from None
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileFormatError(f"{self.path}: {name} is compressed by a method other than deflate.")
        packed = min(info.compress_size, self._size)
        most = min(most, max(packed * budget.MOST_EXPANSION, budget.ALWAYS_UNPACKED))
        if info.file_size > most:
            raise FileFormatError(
                f"{self.path}: {name} declares {format_bytes(info.file_size)} in {format_bytes(packed)}, "
                f"and the limit is {format_bytes(most)}."
            )
        require_memory(_COPIES * info.file_size, f"Reading {self.path}")
        with self._unzipping(), self._zip.open(info) as member:
            # With a count, because otherwise all of a member is inflated before it is cut to its declared size.
            return member.read(info.file_size + 1)

    def _json(self, name: str) -> dict[str, Any]:
        text = self._member(name, budget.MOST_JSON_BYTES)
        self._require(text.count(b","), budget.MOST_JSON_VALUES, f"values in {name}")
        self._require(text.count(b'"') // 2, budget.MOST_JSON_VALUES, f"strings in {name}")
        self._require(text.count(b"[") + text.count(b"{"), budget.MOST_JSON_CONTAINERS, f"lists and dicts in {name}")
        brackets = _STRINGS.sub(b"", text).translate(None, _NOT_BRACKETS)[: 2 * budget.MOST_JSON_CONTAINERS]
        depths = np.where(np.isin(np.frombuffer(brackets, np.uint8), list(b"[{")), 1, -1).cumsum()
        self._require(int(depths.max(initial=0)), budget.MOST_DEPTH, f"levels of nesting in {name}")
        try:
            document = json.loads(text.decode())
        except ValueError as error:
            raise FileFormatError(f"{self.path} is damaged: {name} is not JSON: {error}.") from None
        if not isinstance(document, dict):
            raise FileFormatError(f"{self.path} is damaged: {name} is not a JSON object.")
        return document

    def _require(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise FileFormatError(f"{self.path} has {count:,} {what}, and the limit is {most:,}.")

    def config(self) -> dict[str, Any]:
        return self._json(_CONFIG)

    def weights(self) -> hdf5.Contents:
        if self._zip is not None:
            return hdf5.read(self._member(_WEIGHTS), self.path)
        require_memory(_COPIES * self._size, f"Reading {self.path}")
        self._file.seek(0)
        return hdf5.read(self._file.read(), self.path)


@contextlib.contextmanager
def opened(path: str) -> Iterator[Archive]:
    with explained(path, "read"), open(path, "rb") as file:
        yield Archive(file, path)
