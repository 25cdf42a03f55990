"""The forms of the portable path: what ggml lacks in other ops, and ops that read quantized weights as they are."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.tensor import CONSTANT, Op, Tensor, constant
from ggnet.graph.variable import Variable

#: Whole exponents below 2**7 are multiplied out, which is exact wherever float32 holds the result.
_BITS = 7


def present(gradients: Sequence[Tensor], sources: Sequence[Tensor | None]) -> list[Tensor]:
    """What a gradient's form returns: one for each argument that is given."""
    return [g for g, x in zip(gradients, sources, strict=True) if x is not None]


def _multiplied_out(base: Tensor, exponent: Tensor) -> Tensor:
    result, rest = constant(1), f.abs(exponent)
    for _ in range(_BITS):
        half = f.floor(rest * 0.5)
        result, rest, base = result * p.select(rest - 2 * half, base, constant(1)), half, base * base
    return p.select(exponent < 0, 1 / result, result)


def power(x: Tensor, y: Tensor) -> Tensor:
    """C's `pow`."""
    base, is_fraction = f.abs(x), y > f.floor(y)
    size = f.exp(y * f.log(base))
    if not (y.op is CONSTANT and (y.attrs["value"] > np.floor(y.attrs["value"])).all()):
        size = p.select((1 - is_fraction) * (f.abs(y) < 2**_BITS), _multiplied_out(base, y), size)
        size = p.select(f.equal(x, 1) + f.equal(x, -1) * (f.abs(y) > -1), constant(1), size)
        # The reciprocal tells -0 from 0.
        is_negated = (x + 1 / x < 0) * p.unary("is_zero", y - 2 * f.floor(y * 0.5) - 1)
        size = size * (1 - 2 * is_negated)
    return p.select(is_fraction * (x < 0) * (x > -math.inf), constant(math.nan), size)


def expm1(x: Tensor) -> Tensor:
    """For the CPU, where ggml takes exp(x) - 1 literally and loses the digits of a small x."""
    return f.multiply(f.tanh(x * 0.5), f.exp(x) + 1)


def packed_matrix(kernel: Tensor) -> tuple[Any, bool] | None:
    """The quantized weight whose matrix `kernel` is, and whether it is that transposed."""
    x, shape, is_swapped = p.unmoved(kernel), kernel.shape, False
    while x.op is p.TRANSPOSE and x.shape == shape:
        x, shape, is_swapped = p.unmoved(x.inputs[0]), shape[::-1], not is_swapped
    if not (isinstance(x, Variable) and x.packed):
        return None
    rows, columns, has_inputs_first = x.packed.matrix
    fits = shape == ((columns, rows) if has_inputs_first else (rows, columns))
    return (x, has_inputs_first != is_swapped) if fits else None


def _packed_rows(weight: Any, indices: Tensor, phase: str = "") -> Tensor:
    """Some rows of a quantized weight's matrix, in float32."""
    shape = indices.size, weight.packed.stored_shape[1]
    rows = Tensor(Op("packed_rows"), [weight.packed.words, indices], shape, weight=weight, phase=phase)
    return p.slice_(rows, (indices.size, weight.packed.matrix.columns), (0, 0), (1, 1))


def gather(table: Tensor, indices: Tensor) -> Tensor | None:
    found = packed_matrix(table)
    return _packed_rows(found[0], indices) if found and not found[1] else None


def unpacked(weight: Variable, phase: str) -> Tensor:
    """For any op that has no form here. Each `phase` gets a copy of its own."""
    assert weight.packed
    rows = _packed_rows(weight, f.arange(weight.packed.matrix.rows), phase)
    return p.reshape(p.swap_last(rows) if weight.packed.matrix.transposed else rows, weight.shape)


def dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor | None:
    if (found := packed_matrix(kernel)) is None or not found[1]:
        return None
    weight = found[0]
    rows = f.reshape(x, (-1, x.shape[-1]))
    # ggml passes the inputs through float16, so each row is brought into its range.
    peak = f.max(f.abs(rows), -1, True) + 1e-30
    padded = f.pad(rows / peak, [(0, 0), (0, weight.packed.stored_shape[1] - x.shape[-1])])
    y = Tensor(Op("packed_product"), [padded, weight.packed.words], (rows.shape[0], kernel.shape[1]), weight=weight)
    return p.reshape(nn.biased(y * peak, bias), (*x.shape[:-1], kernel.shape[1]))
