"""Logarithms, inverse angles and special functions, to about six digits."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph.library.pointwise import fabs, floats, isinf, signbit
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "cosh", "erfc", "erfinv", "exp2",
    "hypot", "i0", "ldexp", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "sinc", "sinh", "tan",
]  # fmt: skip

_LOG_2 = math.log(2)
# Highest powers first. The first is the fit of Numerical Recipes, and the others are those of Giles (2010).
_ERFC = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196, 1.00002368,
    -1.26551223,
)  # fmt: skip
_ERFINV_MIDDLE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503, -0.00417768164,
    0.246640727, 1.50140941,
)  # fmt: skip
_ERFINV_TAIL = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613, 0.00943887047,
    1.00167406, 2.83297682,
)  # fmt: skip

_Piece = Callable[[Tensor], Any]


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    return functools.reduce(lambda total, one: f.add(total * x, one), coefficients[1:], as_tensor(coefficients[0]))


def _in_pieces(x: Tensor, is_first: Tensor, first: _Piece, second: _Piece) -> Tensor:
    """Each piece sees 1 where it does not count, so that it spoils no gradient there."""
    return f.where(is_first, first(f.where(is_first, x, 1.0)), second(f.where(is_first, 1.0, x)))


def _side(x: Tensor) -> Tensor:
    """-1 or 1. Unlike `abs(x)`, `x * side` has a slope at 0."""
    return f.subtract(1, 2 * (x < 0))


def _odd_series(x: Tensor, sign: int) -> Tensor:
    """arctanh or, with the sign -1, arctan. For sizes up to 0.42."""
    return f.multiply(x, _polynomial([sign**n / (2 * n + 1) for n in reversed(range(10))], x * x))


def log1p(x: Any) -> Tensor:
    """`log(1 + x)`, with all its digits near 0."""
    x = floats(x)
    return _in_pieces(x, f.abs(x) < 0.5, lambda x: 2 * _odd_series(x / (2 + x), 1), lambda x: f.log(1 + x))


def log2(x: Any) -> Tensor:
    """The logarithm of `x` to the base 2."""
    return f.divide(f.log(x), _LOG_2)


def log10(x: Any) -> Tensor:
    """The logarithm of `x` to the base 10."""
    return f.divide(f.log(x), math.log(10))


def exp2(x: Any) -> Tensor:
    """`2 ** x`."""
    return f.power(2.0, floats(x))


def ldexp(x1: Any, x2: Any) -> Tensor:
    """`x1 * 2 ** x2`."""
    return f.multiply(x1, exp2(x2))


def logaddexp(x1: Any, x2: Any) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    a, b = floats(x1), floats(x2)
    # Two equal infinities differ by NaN.
    gap = f.where(f.equal(a, b), 0.0, f.abs(a - b))
    return f.add(f.maximum(a, b), log1p(f.exp(-gap)))


def logaddexp2(x1: Any, x2: Any) -> Tensor:
    """`log2(2 ** x1 + 2 ** x2)`, without overflow."""
    return f.divide(logaddexp(f.multiply(x1, _LOG_2), f.multiply(x2, _LOG_2)), _LOG_2)


def cbrt(x: Any) -> Tensor:
    """The cube root of `x`, with its sign."""
    return f.multiply(_side(floats(x)), f.power(fabs(x), 1 / 3))


def hypot(x1: Any, x2: Any) -> Tensor:
    """`sqrt(x1 ** 2 + x2 ** 2)`, without overflow."""
    a, b = floats(x1), floats(x2)
    size = f.abs(a) + f.abs(b)
    scale = f.where(size > 2.0**50, 2.0**-70, f.where(size < 2.0**-50, 2.0**70, 1.0))
    squares = f.square(a * scale) + f.square(b * scale)
    return f.where(isinf(a) | isinf(b), math.inf, _in_pieces(squares, f.equal(size, 0), f.zeros_like, f.sqrt) / scale)


def tan(x: Any) -> Tensor:
    """The tangent of `x`, in radians."""
    return f.divide(f.sin(x), f.cos(x))


def sinc(x: Any) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at 0."""
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(6))]
    x = floats(x) * math.pi
    return _in_pieces(x, f.abs(x) < 1, lambda x: _polynomial(series, x * x), lambda x: f.sin(x) / x)


def sinh(x: Any) -> Tensor:
    """The hyperbolic sine of `x`."""
    return f.multiply(f.tanh(x), cosh(x))


def cosh(x: Any) -> Tensor:
    """The hyperbolic cosine of `x`."""
    x = floats(x)
    return f.add(f.exp(x - _LOG_2), f.exp(-x - _LOG_2))


def arctan2(x1: Any, x2: Any) -> Tensor:
    """The angle of the point that lies `x2` across and `x1` up, from -pi to pi."""
    y, x = floats(x1), floats(x2)
    is_steep = f.abs(y) > f.abs(x)
    short, long = f.where(is_steep, x, y), f.where(is_steep, y, x)
    # A GPU divides by way of the reciprocal, which is 0 for the largest floats.
    scale = f.where(f.abs(long) > 2.0**100, 2.0**-30, 1.0)
    ratio = short * scale / (long * scale + f.equal(long, 0))
    ratio = f.where(isinf(short) & isinf(long), f.sign(short) * f.sign(long), ratio)
    base = 2 * _odd_series(ratio / (1 + f.sqrt(1 + ratio * ratio)), -1)
    half_turn = math.pi - 2 * math.pi * signbit(y)
    return f.where(is_steep, half_turn / 2 - base, base + half_turn * signbit(x))


def arctan(x: Any) -> Tensor:
    """The inverse tangent of `x`, from -pi/2 to pi/2."""
    return arctan2(x, 1.0)


def _other_leg(x: Any) -> Tensor:
    return f.sqrt(f.subtract(1.0, x) * f.add(1.0, x))


def arcsin(x: Any) -> Tensor:
    """The inverse sine of `x`, from -pi/2 to pi/2."""
    return arctan2(x, _other_leg(x))


def arccos(x: Any) -> Tensor:
    """The inverse cosine of `x`, from 0 to pi."""
    return arctan2(_other_leg(x), x)


def _unless_large(x: Tensor, function: _Piece) -> Tensor:
    """Both inverse hyperbolic functions approach `log(2 * x)`, long before a square overflows."""
    return _in_pieces(x, x > 1e4, lambda x: f.log(x) + _LOG_2, function)


def arcsinh(x: Any) -> Tensor:
    """The inverse hyperbolic sine of `x`."""
    side = _side(x := floats(x))
    return f.multiply(side, _unless_large(side * x, lambda x: log1p(x + x * x / (1 + f.sqrt(1 + x * x)))))


def arccosh(x: Any) -> Tensor:
    """The inverse hyperbolic cosine of `x`, which is NaN below 1."""
    return _unless_large(floats(x), lambda x: log1p(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1)))


def arctanh(x: Any) -> Tensor:
    """The inverse hyperbolic tangent of `x`, which is NaN beyond -1 and 1."""
    return f.multiply(log1p(x) - log1p(-floats(x)), 0.5)


def erfc(x: Any) -> Tensor:
    """`1 - erf(x)`, with all its digits in the tail."""

    def far(x: Tensor) -> Any:
        t = 2 / (2 + f.abs(x))
        return _side(x) * t * f.exp(_polynomial(_ERFC, t) - x * x) + 2 * (x < 0)

    x = floats(x)
    return _in_pieces(x, f.abs(x) < 0.5, lambda x: 1 - f.erf(x), far)


def erfinv(x: Any) -> Tensor:
    """The value whose `erf` is `x`."""
    x = floats(x)
    w = -f.log((1 - x) * (1 + x))
    middle, tail = lambda w: _polynomial(_ERFINV_MIDDLE, w - 2.5), lambda w: _polynomial(_ERFINV_TAIL, f.sqrt(w) - 3)
    return f.multiply(x, f.where(f.equal(f.abs(x), 1), math.inf, _in_pieces(w, w < 5, middle, tail)))


def i0(x: Any) -> Tensor:
    """The modified Bessel function of `x`, of the first kind and order 0."""
    # The mean of a smooth periodic function needs few points.
    return f.mean(cosh(floats(x)[..., None] * np.cos((np.arange(16) + 0.5) * math.pi / 32)), -1)
