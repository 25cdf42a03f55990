"""Changing a tensor's type, in ops that round alike on every device."""

from typing import Any

from ggnet.graph import primitives as p
from ggnet.graph.composites import composite
from ggnet.graph.dtypes import BOOL, FLOAT, INT, held_as
from ggnet.graph.tensor import Tensor, as_tensor, constant, copy, exact

__all__ = ["cast"]


def cast(x: Any, dtype: Any) -> Tensor:
    """`x` in the type `dtype`: "float32", "int32", "bool", "float16" or "bfloat16".

    Other integer types mean int32, and float64 means float32. On the way to int32, floats are rounded towards 0, what
    is too large becomes the nearest int32, and NaN becomes 0.
    """
    return _as(as_tensor(x), held_as(dtype, "cast"))


def _as(x: Tensor, wanted: str) -> Tensor:
    x = exact(x) if wanted == INT else x
    if x.dtype == wanted:
        return x
    if wanted == FLOAT or x.dtype == BOOL:
        return copy(x, wanted, bound=1)
    return copy(x != 0, BOOL) if wanted == BOOL else to_integer(x) if wanted == INT else to_half(x, wanted)


@composite
def to_integer(x: Tensor) -> Tensor:
    """Towards 0. As in Keras, what is too large becomes the nearest int32, and NaN becomes 0."""
    return copy(p.select(abs(x) < 2.0**31, p.unary("trunc", x), ((x > 0) - (x < 0)) * 2.0**31), INT)


@composite
def to_half(x: Tensor, dtype: str) -> Tensor:
    """The nearest value, by Veltkamp's splitting: drivers differ in how their own conversions round."""
    plain = p.unary("finite", p.stop_gradient(x))
    is_large = abs(plain) > 1
    small = plain * p.select(is_large, constant(2.0**-20), constant(1))
    spread = small * (2**13 + 1 if dtype == "float16" else 2**16 + 1)
    rounded = (spread - (spread - small)) * p.select(is_large, constant(2.0**20), constant(1))
    if dtype == "float16":
        # Its smallest values are evenly spaced, and from 65,536 on it overflows.
        rounded = p.select(abs(plain) < 2.0**-14, plain + 0.75 - 0.75, rounded * 2.0**112 * 2.0**-112)
    # Both terms are 0: the first carries the gradient, and the second any NaN.
    return copy(rounded + (p.unary("finite", x) - plain) + 0 * p.unary("sigmoid", p.stop_gradient(x)), dtype)
