"""C's `pow` in other ops, for backends that lack it."""

import math

from ggnet.graph import functions as f
from ggnet.graph.primitives import select, unary
from ggnet.graph.tensor import Tensor, constant

#: Whole exponents below 2**7 are multiplied out, which is exact wherever float32 holds the result.
_BITS = 7


def _multiplied_out(base: Tensor, exponent: Tensor) -> Tensor:
    result, rest = constant(1), f.abs(exponent)
    for _ in range(_BITS):
        half = f.floor(rest * 0.5)
        result, rest, base = result * select(rest - 2 * half, base, constant(1)), half, base * base
    return select(exponent < 0, 1 / result, result)


def power(x: Tensor, y: Tensor, may_be_whole: bool) -> Tensor:
    base, is_fraction = f.abs(x), y > f.floor(y)
    size = f.exp(y * f.log(base))
    if may_be_whole:
        size = select((1 - is_fraction) * (f.abs(y) < 2**_BITS), _multiplied_out(base, y), size)
        size = select(f.equal(x, 1) + f.equal(x, -1) * (f.abs(y) > -1), constant(1), size)
        # The reciprocal tells -0 from 0.
        is_negated = (x + 1 / x < 0) * unary("is_zero", y - 2 * f.floor(y * 0.5) - 1)
        size = size * (1 - 2 * is_negated)
    return select(is_fraction * (x < 0) * (x > -math.inf), constant(math.nan), size)
