"""int32 in exact float32 ops, because ggml has no integer arithmetic.

An integer is the nearest float and a small rest. One that is known to stay within 2**24 has no rest, and then its ops
are those of floats. A rest that nothing reads is never computed, so ids and labels cost no more than floats.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.errors import DataError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import BOOL, EXACT, FLOAT, INT
from ggnet.graph.tensor import (
    CONSTANT,
    COPY,
    PLACEHOLDER,
    VARIABLE,
    Array,
    Op,
    Tensor,
    constant,
    outputs_of,
    placeholder,
)

_PAIR = Op("pair")
_HALF = 2**16


class _Integer(NamedTuple):
    near: Tensor
    rest: Tensor
    #: No value is farther from 0.
    bound: int


def pair(near: Tensor, rest: Tensor | None = None, bound: int = 2**31) -> Tensor:
    """The int32 tensor `near + rest`."""
    rest = p.full(near.shape, 0) if rest is None or bound <= EXACT else rest
    return Tensor(_PAIR, [near, rest], near.shape, INT, bound=bound)


def parts(x: Tensor) -> Sequence[Tensor]:
    """The floats that hold a tensor, once `in_floats` has rewritten it."""
    return x.inputs if x.op is _PAIR else [x]


def split(values: Array, near: Array, rest: Array | None) -> None:
    """On the host. As in Keras, a fraction is dropped. Where no `rest` is read, any size will do."""
    near[...] = whole = np.trunc(values)
    if rest is not None:
        if not -(2**31) <= whole.min() <= whole.max() < 2**31:
            raise DataError(
                f"An integer input has {whole.flat[np.abs(whole).argmax()]:.0f}, which int32 cannot hold. "
                "Make the numbers smaller, or leave the Input as float32."
            )
        rest[...] = whole - near


def join(values: Array, near: Array, rest: Array) -> None:
    values[...] = near.astype(np.int64) + rest.astype(np.int64)


def _digits(x: Tensor, base: int) -> tuple[Tensor, Tensor]:
    high = f.floor(x * (1 / base))
    return high, x - high * base


def _halves(terms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The upper and the lower 16 bits of a sum of whole floats."""
    highs, lows = zip(*(_digits(x, _HALF) for x in terms), strict=True)
    carry, low = _digits(functools.reduce(f.add, lows), _HALF)
    return _digits(functools.reduce(f.add, (_digits(x, _HALF)[1] for x in highs), carry), _HALF)[1], low


def _wrapped(terms: Sequence[Tensor]) -> Tensor:
    high, low = _halves(terms)
    high = (high - _HALF * (high > _HALF // 2 - 1)) * _HALF
    return pair(near := high + low, high - near + low)


def _pieces(x: _Integer, bits: int) -> Iterator[Tensor]:
    """Floats of so many bits, which add up to the same lowest 32 bits."""
    for half, unit in zip(_halves(x[:2]), (_HALF, 1), strict=True):
        for shift in range(0, 16, bits):
            half, piece = _digits(half, 2**bits)
            yield piece * (unit << shift)


def _arithmetic(node: Tensor, a: _Integer, b: _Integer) -> Tensor:
    if (bound := a.bound * b.bound if node.kind == "multiply" else a.bound + b.bound) <= EXACT:
        return pair(node.on([a.near, b.near], FLOAT), None, bound)
    if node.kind == "multiply":
        factors = list(_pieces(b, 16))
        return _wrapped([x * y for x in _pieces(a, 8) for y in factors])
    return _wrapped([*a[:2], *(x if node.kind == "add" else -x for x in b[:2])])


def _reduction(node: Tensor, x: _Integer) -> Tensor:
    near, count = node.on([x.near], FLOAT), x.near.size // node.size
    if node.kind == "max":
        return pair(near, node.on([p.select(x.near < near, constant(-math.inf), x.rest)], FLOAT), x.bound)
    if count * x.bound <= EXACT:
        return pair(near, None, count * x.bound)
    if (bits := (EXACT // count).bit_length() - 1) < 1:
        raise ShapeError(f"A sum of int32 takes at most {EXACT // 2:,} values, got {count:,}. Cast them to float32.")
    return _wrapped([node.on([piece], FLOAT) for piece in _pieces(x, bits)])


def _moved(node: Tensor, inputs: Sequence[_Integer]) -> Any:
    """Both parts move alike. An index or a condition only says how."""
    control = {p.GATHER: 1, p.SELECT: 0}.get(node.op)
    fill = node.attrs.get("fill", 0)
    bound = max(abs(int(fill)), *(x.bound for n, x in enumerate(inputs) if n != control))
    near = node.on([x.near for x in inputs], FLOAT)
    rests = [x.near if n == control else x.rest for n, x in enumerate(inputs)]
    rest = node.on(rests, FLOAT, **{"fill": fill - float(np.float32(fill))} if node.op is p.EMBED else {})
    if node.op is p.SPLIT:
        return [pair(*both, bound) for both in zip(outputs_of(near), outputs_of(rest), strict=True)]
    return pair(near, rest, bound)


def in_floats(node: Tensor) -> Any:
    """A `Rewriter`'s rule for primitives."""
    if node.op is _PAIR:
        return None
    if node.dtype != INT and _PAIR not in [x.op for x in node.inputs]:
        # A reshape is also how an int32 variable is read as floats, and that one must stay.
        if node.op is p.RESHAPE and node.inputs[0].op is p.RESHAPE and node.inputs[0].inputs[0].dtype != INT:
            return p.reshape(node.inputs[0], node.shape)
        # These only tell tensors apart, and would hide neighbours from each other.
        return node.inputs[0] if node.op in (COPY, p.STOP_GRADIENT) and node.dtype != BOOL else None
    inputs = [
        _Integer(x.inputs[0], x.inputs[1], x.attrs["bound"])
        if x.op is _PAIR
        else _Integer(x, p.full(x.shape, 0), 1 if x.dtype == BOOL else 2**31)
        for x in node.inputs
    ]
    if node.op is p.DIFFERENCE:
        a, b = inputs
        # Floats that are close differ exactly, and the rests cannot make up for a larger gap.
        return a.near - b.near if min(a.bound, b.bound) < EXACT else (a.near - b.near) + (a.rest - b.rest)
    if node.dtype != INT:
        made = node.on([x.near for x in inputs])
        return outputs_of(made) if "shapes" in made.attrs else made
    if node.op is PLACEHOLDER:
        return pair(placeholder(node.shape), placeholder(node.shape))
    if node.op is VARIABLE:
        return pair(Tensor(p.RESHAPE, [node], node.shape), None, EXACT)
    if node.op is CONSTANT:
        whole, near = node.attrs["whole"].astype(float), node.attrs["value"]
        return pair(constant(near), constant(whole - near), int(np.abs(whole).max()))
    if node.op is COPY and node.inputs[0].op is not _PAIR:
        # The largest int32 is no float.
        return pair(x := node.inputs[0], -(x >= 2.0**31), node.attrs.get("bound", 2**31))
    if node.op is p.BINARY:
        return _arithmetic(node, *inputs)
    return _reduction(node, *inputs) if node.op.name == "reduce" else _moved(node, inputs)
