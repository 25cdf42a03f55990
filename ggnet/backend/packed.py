"""ggml's tensor types, and weights that are held in one of them."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggnet.backend import ggml
from ggnet.base.machine import require_memory
from ggnet.errors import StateError
from ggnet.graph.matrices import Matrix
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable

#: The types that a weight can be held in: all that ggml quantizes, multiplies and looks up on both backends.
PACKED_TYPES = (
    "f16", "bf16", "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
)  # fmt: skip
_PLAIN = {"f32": "<f4", "f64": "<f8", "i8": "i1", "i16": "<i2", "i32": "<i4", "i64": "<i8"}


class TensorType(NamedTuple):
    number: int
    name: str
    #: Values per block.
    block: int
    block_bytes: int

    def padded(self, count: int) -> int:
        return -(-count // self.block) * self.block

    def nbytes(self, count: int) -> int:
        """For `count` values, padded to whole blocks."""
        return self.padded(count) // self.block * self.block_bytes

    @property
    def is_readable(self) -> bool:
        return self.name in _PLAIN or bool(ggml.get_type_traits(self.number).contents.to_float)

    def values(self, data: Array) -> Array:
        """What whole blocks of bytes stand for, flat."""
        if self.name in _PLAIN:
            return data.view(_PLAIN[self.name])
        values, data = np.empty(data.nbytes // self.block_bytes * self.block, np.float32), np.ascontiguousarray(data)
        ggml.get_type_traits(self.number).contents.to_float(data.ctypes.data, values.ctypes.data, values.size)
        return values


@functools.cache
def types() -> dict[int | str, TensorType]:
    """By number and by lower-case name."""
    found: dict[int | str, TensorType] = {}
    for number in range(ggml.TYPE_COUNT):
        traits = ggml.get_type_traits(number).contents
        if traits.block and traits.block_bytes:
            kind = TensorType(number, traits.name.decode().lower(), traits.block, traits.block_bytes)
            found[number] = found[kind.name] = kind
    return found


def quantize_rows(rows: Array, kind: TensorType, importance: Array | None) -> Array:
    """The bytes of a matrix whose rows are padded to whole blocks. `importance` has a value per column."""
    count, width = rows.shape
    require_memory(6 * count * kind.padded(width), f"Quantizing a matrix of shape {rows.shape}")
    padded, weights = np.zeros((count, kind.padded(width)), np.float32), np.zeros(kind.padded(width), np.float32)
    padded[:, :width] = rows
    if importance is not None:
        weights[:width] = importance
    data = np.empty(count * kind.nbytes(width), np.uint8)
    pointer = None if importance is None else ctypes.c_void_p(weights.ctypes.data)
    ggml.quantize_chunk(kind.number, padded.ctypes.data, data.ctypes.data, 0, *padded.shape, pointer)
    return data


@dataclass(eq=False)
class Packed:
    """The storage of a quantized weight. Its values never change."""

    type: TensorType
    matrix: Matrix
    shape: Shape
    #: The bytes, four to a float, so that they move between devices like any variable.
    words: Variable
    #: For reports: the relative RMS error of quantizing, and why this type is not the one asked for.
    error: float = 0.0
    reason: str = ""

    @classmethod
    def of(cls, kind: TensorType, matrix: Matrix, shape: Shape, data: Array) -> "Packed":
        require_memory(data.nbytes, f"A quantized weight of shape {shape}")
        words = np.zeros(-(-data.nbytes // 4), np.float32)
        words.view(np.uint8)[: data.nbytes] = data
        return cls(kind, matrix, shape, Variable.of(words))

    @property
    def nbytes(self) -> int:
        return self.matrix.rows * self.type.nbytes(self.matrix.columns)

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.matrix.rows, self.type.padded(self.matrix.columns)

    def data(self) -> Array:
        return self.words.storage.view().view(np.uint8)[: self.nbytes]

    def read(self) -> Array:
        require_memory(8 * math.prod(self.stored_shape), f"Unpacking a weight of shape {self.shape}")
        rows = self.type.values(self.data()).reshape(self.stored_shape)[:, : self.matrix.columns]
        return np.ascontiguousarray(rows.T if self.matrix.transposed else rows).reshape(self.shape)

    view = read

    def write(self, value: Array) -> None:
        """Only the values that it holds, so that a model can be given its own weights back."""
        if not np.array_equal(value, self.read()):
            raise self.refusal(f"of shape {self.shape}")

    def refusal(self, name: str) -> StateError:
        return StateError(
            f"The weight {name} is held as {self.type.name}, so it cannot change. Call model.dequantize()."
        )
