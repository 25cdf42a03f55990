"""GGUF files: metadata and named tensors.

The `gguf` package writes them. Reading is done here, because that package and ggml's own reader
trust the counts in a file, and a damaged one makes them hang or crash.
"""

import contextlib
import math
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ggnet.base.files import explained, replacing
from ggnet.errors import FileFormatError
from ggnet.graph.tensor import Array, Shape

MOST_NAME_BYTES, MOST_AXES = 63, 4
_MOST_ENTRIES = 1 << 20
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES: dict[int, np.dtype[Any]] = {0: np.dtype("<f4"), 27: np.dtype("<i8")}
_FOREIGN = {b"PK\x03\x04": "a zip archive, such as a Keras or PyTorch file", b"\x89HDF": "an HDF5 file"}


def write(path: str, architecture: str, metadata: Mapping[str, str | int], tensors: Mapping[str, Array]) -> None:
    import gguf

    with replacing(path) as temporary, contextlib.closing(gguf.GGUFWriter(temporary, architecture)) as writer:
        for key, value in metadata.items():
            (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)  # type: ignore[arg-type]
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


class TensorInfo(NamedTuple):
    shape: Shape
    type: int
    offset: int


class Reader:
    """Reads the header at once, and each tensor on demand."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self.path = file, path
        self._size = os.fstat(file.fileno()).st_size
        if (magic := file.read(4)) != b"GGUF":
            raise FileFormatError(
                f"{path} is not a GGUF file: it is {_FOREIGN.get(magic, 'something else' if magic else 'empty')}."
            )
        if (version := self._scalar("I")) not in (2, 3):
            raise FileFormatError(
                f"{path} has GGUF version {version}, but only little-endian versions 2 and 3 can be read."
            )
        tensor_count, key_count = self._count(), self._count()
        self.metadata = {self._string(): self._value(self._scalar("I")) for _ in range(key_count)}
        self.tensors = {self._string(): self._tensor_info() for _ in range(tensor_count)}
        alignment = self.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.damaged("its alignment is not a positive number")
        self._data_start = math.ceil(file.tell() / alignment) * alignment

    def damaged(self, why: str) -> FileFormatError:
        return FileFormatError(f"{self.path} is truncated or damaged: {why}.")

    def _bytes(self, count: int) -> bytes:
        if self._file.tell() + count > self._size:
            raise self.damaged(f"it ends after {self._size} bytes")
        return self._file.read(count)

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _count(self) -> int:
        if (count := int(self._scalar("Q"))) > _MOST_ENTRIES:
            raise self.damaged(f"it declares {count} entries, and the limit is {_MOST_ENTRIES}")
        return count

    def _string(self) -> str:
        return self._bytes(self._scalar("Q")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self._scalar(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY and (item := self._scalar("I")) != _ARRAY:
            return [self._value(item) for _ in range(self._count())]
        raise self.damaged("its metadata has a value of an unknown type")

    def _tensor_info(self) -> TensorInfo:
        if (rank := self._scalar("I")) > MOST_AXES:
            raise self.damaged(f"a tensor has {rank} axes")
        return TensorInfo(tuple(self._scalar("Q") for _ in range(rank))[::-1], self._scalar("I"), self._scalar("Q"))

    def read(self, name: str) -> Array:
        """The tensor's values, flat."""
        if name not in self.tensors or self.tensors[name].type not in _TENSOR_TYPES:
            raise self.damaged(f"the tensor {name!r} is missing or has an unknown type")
        shape, kind, offset = self.tensors[name]
        self._file.seek(min(self._data_start + offset, self._size))
        return np.frombuffer(self._bytes(math.prod(shape) * _TENSOR_TYPES[kind].itemsize), _TENSOR_TYPES[kind])


@contextlib.contextmanager
def opened(path: str) -> Iterator[Reader]:
    with explained(path, "read"), open(path, "rb") as file:
        yield Reader(file, path)
