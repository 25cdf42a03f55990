"""GGUF files: metadata and named tensors.

They are read and written here. The `gguf` package and ggml's own reader trust the counts in a file, so a damaged
one makes them hang or crash, and the package's writer loses the error of a write that fails.
"""

import contextlib
import math
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ggnet.backend.packed import Packed, TensorType, types
from ggnet.base import files
from ggnet.base.machine import format_bytes, require_memory
from ggnet.errors import FileAccessError, FileFormatError
from ggnet.graph.tensor import Array, Shape

MOST_NAME_BYTES, MOST_AXES = 63, 4
MOST_ENTRIES = 1 << 17
#: Over all arrays in the metadata. The vocabulary of a large language model has about a million.
MOST_ITEMS = 1 << 22
MOST_HEADER_BYTES = 1 << 28
MOST_NESTING = 8
#: A piece of a tensor has this many values: a multiple of every type's block.
PIECE = 1 << 18
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_CODES = {code: number for number, code in _SCALARS.items()}
_STRING, _ARRAY = 8, 9
_ALIGNMENT = 32
_QUANTIZATION_VERSION = "general.quantization_version"
_FOREIGN = {b"PK\x03\x04": "a zip archive, such as a Keras or PyTorch file", b"\x89HDF": "an HDF5 file"}


def is_keras_file(path: str) -> bool:
    """Whether the file starts as Keras's do: as a zip archive or as HDF5. False if it cannot be read."""
    try:
        if not os.path.isfile(path := os.path.expanduser(path)):
            return False
        with open(path, "rb") as file:
            return file.read(4) in _FOREIGN
    except OSError:
        return False


class Stored(NamedTuple):
    shape: Shape
    type: TensorType
    pieces: Iterable[Array]


def _text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def _entry(key: str, value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return _text(key) + struct.pack("<IIQ", _ARRAY, _CODES[value.dtype.char], len(value)) + value.tobytes()
    if isinstance(value, list):
        return _text(key) + struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_text, value))
    if isinstance(value, str):
        return _text(key) + struct.pack("<I", _STRING) + _text(value)
    code = "?" if isinstance(value, bool) else "f" if isinstance(value, float) else "I"
    if code == "I" and not 0 <= value < 1 << 32:
        raise FileFormatError(f"{key} is {value}, but the file holds it in 32 bits.")
    return _text(key) + struct.pack(f"<I{code}", _CODES[code], value)


def _pieces(
    entries: Mapping[str, bytes], tensors: Mapping[str, Stored], alignment: int
) -> Iterator[bytes | memoryview]:
    header, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(entries)), *entries.values()], 0
    sizes = [tensor.type.nbytes(math.prod(tensor.shape)) for tensor in tensors.values()]
    for (name, (shape, kind, _)), size in zip(tensors.items(), sizes, strict=True):
        header.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind.number, offset))
        offset += size + -size % alignment
    yield from header
    yield bytes(-sum(map(len, header)) % alignment)
    for tensor, size in zip(tensors.values(), sizes, strict=True):
        yield from (piece.data for piece in tensor.pieces)
        yield bytes(-size % alignment)


def write(path: str, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """Integers in the metadata become uint32. A tensor is `Stored`, `Packed`, or contiguous float32 or int64."""

    def stored(tensor: Array | Packed | Stored) -> Stored:
        if isinstance(tensor, Stored):
            return tensor
        if isinstance(tensor, Packed):
            return Stored(tensor.stored_shape, tensor.type, [tensor.data()])
        return Stored(tensor.shape, types()[f"{tensor.dtype.kind}{8 * tensor.itemsize}"], [tensor])

    if len(tensors) > MOST_ENTRIES:
        raise FileFormatError(f"{path} would have {len(tensors):,} tensors, and the limit is {MOST_ENTRIES:,}.")
    values, tensors = (
        {"general.architecture": architecture, **metadata},
        {name: stored(x) for name, x in tensors.items()},
    )
    if any(tensor.type.block > 1 for tensor in tensors.values()):
        import gguf

        values[_QUANTIZATION_VERSION] = gguf.GGML_QUANT_VERSION
    entries = {key: _entry(key, value) for key, value in values.items()}
    files.write({path: _pieces(entries, tensors, _ALIGNMENT)})


def stored_name(name: str, number: int, taken: Mapping[str, Any], room: int = MOST_NAME_BYTES) -> str:
    """GGUF's names are short C strings. `number` makes a shortened one distinct."""
    encoded = name.encode(errors="replace")
    if len(encoded) <= room and name.isprintable() and "~" not in name and name not in taken:
        return name
    return f"{number}~{encoded[15 - room :].decode(errors='ignore').replace(chr(0), '')}"


class TensorInfo(NamedTuple):
    shape: Shape
    type: TensorType
    offset: int

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


class Source:
    """A file whose counts and lengths are not trusted."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self.file, self.path = file, path
        self.size = os.fstat(file.fileno()).st_size

    def damaged(self, why: str) -> FileFormatError:
        return FileFormatError(f"{self.path} is truncated or damaged: {why}.")

    def take(self, count: int) -> bytes:
        if count < 0 or self.file.tell() + count > self.size:
            raise self.damaged(f"it ends after {self.size} bytes")
        require_memory(count, f"Reading {self.path}")
        return self.file.read(count)

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def limited(self, count: int, limit: int, what: str) -> int:
        if not 0 <= count <= limit:
            raise self.damaged(f"it declares {count} {what}, and the limit is {limit}")
        return count


class Reader(Source):
    """Reads the header at once, and each tensor on demand."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        super().__init__(file, path)
        if (magic := file.read(4)) != b"GGUF":
            raise FileFormatError(
                f"{path} is not a GGUF file: it is {_FOREIGN.get(magic, 'something else' if magic else 'empty')}."
            )
        if (version := self.scalar("I")) not in (2, 3):
            raise FileFormatError(
                f"{path} has GGUF version {version}, but only little-endian versions 2 and 3 can be read."
            )
        tensor_count, key_count = (self.limited(self.scalar("Q"), MOST_ENTRIES, x) for x in ("tensors", "keys"))
        self._items = 0
        self.metadata: dict[str, Any] = {}
        #: Where each key and its value lie in the file.
        self._spans: dict[str, tuple[int, int]] = {}
        for _ in range(key_count):
            start, key = file.tell(), self._name()
            self.metadata[key] = self._value(self.scalar("I"))
            self._spans[key] = start, file.tell() - start
        self.tensors = {self._name(): self._tensor_info() for _ in range(tensor_count)}
        self.alignment = self.metadata.get("general.alignment", _ALIGNMENT)
        if type(self.alignment) is not int or self.alignment not in (1 << power for power in range(21)):
            raise self.damaged("its alignment is not a power of 2 up to 1048576")
        self._data_start = file.tell() + -file.tell() % self.alignment
        if len(self.tensors) < tensor_count or len(self.metadata) < key_count:
            raise self.damaged("two tensors or two keys have one name")
        ends = [self._data_start + info.offset + info.nbytes for info in self.tensors.values()]
        if max(ends, default=0) > self.size:
            raise self.damaged(f"it ends after {self.size} bytes, and its tensors need {max(ends)}")
        # As in ggml. Nothing else would show that an offset is wrong.
        offset = 0
        for name, info in self.tensors.items():
            if info.offset != offset:
                raise self.damaged(f"its tensors overlap or leave a gap, at {name!r:.100}")
            offset += info.nbytes + -info.nbytes % self.alignment

    def _header_bytes(self, count: int) -> bytes:
        if self.size >= self.file.tell() + count > MOST_HEADER_BYTES:
            raise self.damaged(f"its header is larger than the limit of {format_bytes(MOST_HEADER_BYTES)}")
        return self.take(count)

    def _string(self) -> str:
        return self._header_bytes(self.scalar("Q")).decode(errors="replace")

    def _name(self) -> str:
        """A damaged key would pass for an unknown one, and leave its setting at the default."""
        try:
            return self._header_bytes(self.scalar("Q")).decode()
        except UnicodeError:
            raise self.damaged("the name of a key or a tensor is not UTF-8") from None

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise self.damaged("its metadata has a value of an unknown type")
        self.limited(depth + 1, MOST_NESTING, "levels of arrays")
        item, count = self.scalar("I"), self.scalar("Q")
        self._items = self.limited(self._items + count, MOST_ITEMS, "items in arrays")
        if item in _SCALARS:
            return np.frombuffer(self._header_bytes(count * struct.calcsize(_SCALARS[item])), f"<{_SCALARS[item]}")
        return [self._value(item, depth + 1) for _ in range(count)]

    def _tensor_info(self) -> TensorInfo:
        shape = tuple(self.scalar("Q") for _ in range(self.limited(self.scalar("I"), MOST_AXES, "axes")))[::-1]
        if (kind := types().get(number := self.scalar("I"))) is None:
            raise FileFormatError(f"{self.path} has a tensor of type {number}, which this ggml does not know.")
        if (shape or (1,))[-1] % kind.block:
            raise self.damaged(f"a {kind.name} tensor has the shape {shape}, which is not whole blocks")
        return TensorInfo(shape, kind, self.scalar("Q"))

    def info(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise self.damaged(f"the tensor {name!r} is missing")
        return self.tensors[name]

    def read(self, name: str, first: int = 0, count: int | None = None) -> Array:
        """The tensor's bytes, or `count` of them from `first` on."""
        info = self.info(name)
        self.file.seek(self._data_start + info.offset + first)
        return np.frombuffer(self.take(min(count or info.nbytes, info.nbytes - first)), np.uint8)

    def pieces(self, name: str) -> Iterator[Array]:
        """The tensor's bytes, `PIECE` values at a time."""
        info = self.info(name)
        step = info.type.nbytes(PIECE)
        return (self.read(name, first, step) for first in range(0, info.nbytes, step))

    def _raw_entry(self, key: str) -> bytes:
        start, length = self._spans[key]
        self.file.seek(start)
        return self.take(length)

    def rewrite(self, path: str, texts: Mapping[str, str], tensors: Mapping[str, tuple["Reader", str]]) -> None:
        """Write this file's metadata, byte for byte except for `texts`, and tensors of any open files."""
        entries = {key: _entry(key, texts[key]) if key in texts else self._raw_entry(key) for key in self._spans}
        for reader, key in tensors.values():
            if reader.info(key).type.block > 1 and _QUANTIZATION_VERSION in reader._spans.keys() - entries.keys():
                entries[_QUANTIZATION_VERSION] = reader._raw_entry(_QUANTIZATION_VERSION)
        stored = {name: Stored(*reader.info(key)[:2], reader.pieces(key)) for name, (reader, key) in tensors.items()}
        files.write({path: _pieces(entries, stored, self.alignment)})

    def require_whole(self) -> None:
        """llama.cpp splits a large model into files that each hold some of its tensors."""
        if isinstance(count := self.metadata.get("split.count"), int) and count > 1:
            raise FileFormatError(
                f"{self.path} is one of {count} parts of a split GGUF file, and lacks the other parts' tensors. "
                "Join them first: llama-gguf-split --merge FIRST_PART OUTPUT"
            )


@contextlib.contextmanager
def opened_file(path: str) -> Iterator[BinaryIO]:
    with files.explained(path, "read"):
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileAccessError(f"Cannot read {path}: it is a folder or a device, not a file.")
        with open(path, "rb") as file:
            yield file


@contextlib.contextmanager
def opened(path: str) -> Iterator[Reader]:
    with opened_file(path) as file:
        yield Reader(file, path)
