"""What a layer on the host makes of all rows, in a form that batches can be cut from."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ggnet.base.machine import require_memory
from ggnet.errors import ShapeError
from ggnet.graph.dtypes import FLOAT, INT, STRING
from ggnet.graph.tensor import Array, Shape

#: Larger counts are held sparse, and filled in batch by batch.
_MOST_DENSE = 1 << 22


class RowShape(tuple[int, ...]):
    """That of a `Prepared` array, with what a trace must know to find it and to take it."""

    key: Any
    dtype: str


class Prepared:
    """It serves a `Dataset` as an array. With `lengths`, each row uses only that much of the second axis."""

    strings: Array

    def __init__(self, values: Any, shape: Shape | None = None, lengths: Array | None = None) -> None:
        self._values, self.lengths = values, lengths
        self.shape = self._whole = values.shape if shape is None else shape
        self.dtype = values.dtype
        #: Tells a trace which call of a layer it is for.
        self.key: Any = None

    @classmethod
    def standing_for(cls, strings: Array) -> Self:
        """Zeros, which take the place of strings among a program's inputs."""
        if not strings.ndim or not strings.size:
            raise ShapeError(f"The text needs at least one row, as in [text], got the shape {strings.shape}.")
        self = cls(np.broadcast_to(np.float32(0), strings.shape))
        self.key, self.strings = STRING, strings
        return self

    @classmethod
    def counts(cls, ids: Array, sizes: Any, shape: Shape, is_binary: bool, weights: Any = None) -> Self:
        """How often each id occurs, along the last axis. Each count takes the next of `sizes` ids, and skips -1."""
        cells, depth = math.prod(shape[:-1]), shape[-1]
        places = (np.repeat(np.arange(cells) * depth, sizes) + ids)[ids >= 0]
        places, found = np.unique(places, return_counts=True)
        values = (np.minimum(found, 1) if is_binary else found).astype(np.float32)
        if weights is not None:
            values *= weights[places % depth]
        if cells * depth <= _MOST_DENSE:
            dense = np.zeros(shape, np.float32)
            dense.reshape(-1)[places] = values
            return cls(dense)
        from scipy.sparse import csr_array

        width = math.prod(shape[1:])
        return cls(csr_array((values, np.divmod(places, width)), (shape[0], width)), shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_shape(self) -> RowShape:
        shape = RowShape(self.shape[1:])
        shape.key, shape.dtype = self.key, FLOAT if self.dtype.kind == "f" else INT
        return shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        values = self._values[[rows] if isinstance(rows, int | np.integer) else rows]
        values = (values if isinstance(values, np.ndarray) else values.toarray()).reshape(-1, *self._whole[1:])
        return np.asarray(values if self.lengths is None else values[:, : self.shape[1]])

    def dense(self) -> Array:
        if isinstance(self._values, np.ndarray):
            return self._values.reshape(self.shape)
        require_memory(4 * self.size, f"Counts of shape {self.shape}")
        return self[:]

    def narrowed(self, rows: Any) -> Self:
        """As long as the longest of these rows, but never empty, which a tensor cannot be."""
        if self.lengths is None:
            return self
        other = copy.copy(self)
        other.shape = (len(self), max(1, int(self.lengths[rows].max())), *self.shape[2:])
        return other

    def in_rows(self, count: int) -> Self:
        """With all that comes from one of `count` rows of data in one row."""
        if count == len(self):
            return self
        return type(self)(self._values.reshape((count, -1)))


class Ragged(Prepared):
    """Rows of different lengths, which are padded only when a batch is taken."""

    def __init__(self, rows: Sequence[Array], fill: int, width: int, lengths: Array | None, dtype: type) -> None:
        super().__init__(np.concatenate([*rows, [fill]]).astype(dtype), (len(rows), width), lengths)
        self._ends = np.cumsum([0, *map(len, rows)])

    def __getitem__(self, rows: Any) -> Array:
        places = self._ends[:-1][rows].reshape(-1, 1) + np.arange(self.shape[1])
        return np.asarray(self._values[np.where(places < self._ends[1:][rows].reshape(-1, 1), places, -1)])

    def dense(self) -> Array:
        return self[:]
