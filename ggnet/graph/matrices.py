"""Weights as the matrices that they are quantized as, and the rows that they multiply."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.tensor import Array, Shape, Tensor
from ggnet.graph.variable import Variable


class Matrix(NamedTuple):
    """ggml's layout: one row per output, and one column per input."""

    rows: int
    columns: int
    #: Whether the weight has its inputs first, as Keras's kernels do.
    transposed: bool

    @classmethod
    def inputs_first(cls, shape: Shape, input_axes: int = -1) -> "Matrix":
        return cls(math.prod(shape[input_axes:]), math.prod(shape[:input_axes]), True)

    @classmethod
    def inputs_last(cls, shape: Shape) -> "Matrix":
        return cls(math.prod(shape[:-1]), shape[-1], False)

    def arrange(self, values: Array) -> Array:
        return values.reshape(self.columns, self.rows).T if self.transposed else values.reshape(-1, self.columns)


# What `importance` collects


class Inputs(NamedTuple):
    weight: Variable
    #: (batch, ..., the matrix's columns)
    rows: Tensor
    #: 1 for each row that is not padding.
    real: Tensor


def _without_padding(real: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or mask.shape != real.shape[: mask.ndim]:
        return real
    return f.multiply(real, f.reshape(f.not_equal(mask, 0), mask.shape + (1,) * (real.ndim - mask.ndim)))


def note_inputs(weight: Variable, rows_and_mask: Callable[[], tuple[Tensor, Tensor | None]]) -> None:
    """A layer says what it multiplies `weight` by. The function runs only if someone asks."""
    if (noted := trace.current().matrix_inputs) is not None:
        rows, mask = rows_and_mask()
        noted.append(Inputs(weight, rows, _without_padding(f.ones(rows.shape[:-1]), mask)))


@contextmanager
def padded_batch(mask: Callable[[], Tensor | None]) -> Iterator[None]:
    """For a layer that folds time into the batch: `mask` marks the rows of that batch that are real."""
    noted = trace.current().matrix_inputs
    before = len(noted or ())
    yield
    if noted:
        noted[before:] = [one._replace(real=_without_padding(one.real, mask())) for one in noted[before:]]
