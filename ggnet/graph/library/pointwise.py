"""Rounding, tests of values, and the other elementwise functions that need no series."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import BOOL, INT, declared
from ggnet.graph.functions import abs as absolute
from ggnet.graph.functions import divide as true_divide
from ggnet.graph.functions import floor_divide, mod
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = [
    "absolute", "allclose", "angle", "ceil", "conj", "conjugate", "deg2rad", "fabs", "floor_divide", "fmax", "fmin",
    "fmod", "heaviside", "imag", "isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal",
    "logical_xor", "mod", "nan_to_num", "rad2deg", "real", "reciprocal", "round", "saturate_cast", "select", "signbit",
    "true_divide", "trunc",
]  # fmt: skip

LARGEST = float(np.finfo(np.float32).max)


def floats(x: Any) -> Tensor:
    return p.as_float(as_tensor(x))


def ceil(x: Any) -> Tensor:
    """`x` rounded up."""
    return f.negative(f.floor(-floats(x)))


def trunc(x: Any) -> Tensor:
    """`x` rounded towards 0."""
    x = as_tensor(x)
    return x if x.dtype == INT else p.unary("trunc", x)


def round(x: Any, decimals: int = 0) -> Tensor:
    """`x` rounded to so many `decimals`, which may be negative. A half goes to the even neighbour."""
    x, decimals = as_tensor(x), checks.checked("round", "decimals", decimals, checks.integer(-38, 38))
    if x.dtype == INT:
        return x if decimals >= 0 else f.cast(round(round(floats(x), decimals)), INT)
    scaled = x * 10.0**decimals
    below = f.floor(scaled)
    rest, is_odd = scaled - below, below > 2 * f.floor(below * 0.5)
    whole = f.add(below, (rest > 0.5) + f.equal(rest, 0.5) * is_odd)
    return f.divide(whole, 10.0**decimals) if decimals else whole


def fabs(x: Any) -> Tensor:
    """The absolute value of `x`, as a float."""
    return f.abs(floats(x))


def reciprocal(x: Any) -> Tensor:
    """`1 / x`."""
    return f.divide(1, x)


def fmod(x1: Any, x2: Any) -> Tensor:
    """The remainder of `x1 / x2` that has the sign of `x1`. It has the limits of `mod`."""
    return f.multiply(f.sign(x1), mod(f.abs(x1), f.abs(x2)))


def deg2rad(x: Any) -> Tensor:
    """The degrees `x` as radians."""
    return f.multiply(x, math.pi / 180)


def rad2deg(x: Any) -> Tensor:
    """The radians `x` as degrees."""
    return f.multiply(x, 180 / math.pi)


def isnan(x: Any) -> Tensor:
    """True where `x` is NaN."""
    return f.logical_not(fabs(x) > -1)


def isfinite(x: Any) -> Tensor:
    """True where `x` is neither infinite nor NaN."""
    return f.less(fabs(x), math.inf)


def isposinf(x: Any) -> Tensor:
    """True where `x` is plus infinity."""
    return f.greater(floats(x), LARGEST)


def isneginf(x: Any) -> Tensor:
    """True where `x` is minus infinity."""
    return isposinf(-floats(x))


def isinf(x: Any) -> Tensor:
    """True where `x` is infinite."""
    return isposinf(fabs(x))


def signbit(x: Any) -> Tensor:
    """True where `x` is negative, or is -0."""
    return f.less(floats(x) + reciprocal(x), 0)


def isclose(x1: Any, x2: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """True where `abs(x1 - x2) <= atol + rtol * abs(x2)`. With `equal_nan`, also where both are NaN."""
    a, b = floats(x1), floats(x2)
    is_close = f.logical_or(f.equal(a, b), isfinite(a) & isfinite(b) & (f.abs(a - b) <= atol + rtol * f.abs(b)))
    return f.logical_or(is_close, isnan(a) & isnan(b)) if equal_nan else is_close


def allclose(x1: Any, x2: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose(x1, x2, rtol, atol, equal_nan)` holds everywhere."""
    return f.all(isclose(x1, x2, rtol, atol, equal_nan))


def nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with `nan` in place of NaN, and `posinf` and `neginf` in place of the infinities.

    For those, None means the largest float of that sign.
    """
    if (tensor := as_tensor(x)).dtype in (INT, BOOL):
        return tensor
    ends = [LARGEST if posinf is None else posinf, -LARGEST if neginf is None else neginf]
    return select([isnan(x), isposinf(x), isneginf(x)], [nan, *ends], x)


def fmax(x1: Any, x2: Any) -> Tensor:
    """`maximum(x1, x2)`, which prefers a number to NaN."""
    return f.where(f.greater(x1, x2) | isnan(x2), x1, x2)


def fmin(x1: Any, x2: Any) -> Tensor:
    """`minimum(x1, x2)`, which prefers a number to NaN."""
    return f.where(f.less(x1, x2) | isnan(x2), x1, x2)


def heaviside(x1: Any, x2: Any) -> Tensor:
    """0 where `x1` is negative, `x2` where it is 0, and 1 where it is positive."""
    return f.where(f.equal(x1, 0), floats(x2), f.relu(f.sign(floats(x1))))


def logical_xor(x1: Any, x2: Any) -> Tensor:
    """True where just one of `x1` and `x2` is 0."""
    return f.not_equal(f.logical_not(x1), f.logical_not(x2))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """At each place, the entry of `choicelist` for the first condition in `condlist` that holds, or else `default`."""
    if not (isinstance(condlist, list | tuple) and isinstance(choicelist, list | tuple)) or (
        not 0 < len(condlist) == len(choicelist)
    ):
        raise ShapeError("select needs two non-empty lists of one length: the conditions and their choices.")
    result = as_tensor(default)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = f.where(condition, choice, result)
    return result


def saturate_cast(x: Any, dtype: Any) -> Tensor:
    """`cast(x, dtype)`, after `x` is limited to the range of that type."""
    name = checks.checked("saturate_cast", "dtype", dtype, declared)
    limits: dict[str, tuple[float, float]] = {BOOL: (0, 1), "float16": (-65504, 65504)}
    if "int" in name:
        limits[name] = max(np.iinfo(name).min, -(2**31)), min(np.iinfo(name).max, 2**31 - 1)
    elif name == "bfloat16":
        limits[name] = -(2.0**128 - 2.0**120), 2.0**128 - 2.0**120
    return f.cast(f.clip(x, *limits.get(name, (None, None))), name)


# There are no complex tensors, so these see real numbers only.


def real(x: Any) -> Tensor:
    """`x` itself, since there are no complex tensors."""
    return f.copy(x)


conj = conjugate = real


def imag(x: Any) -> Tensor:
    """Zeros in the shape of `x`, since there are no complex tensors."""
    return f.zeros_like(x)


def isreal(x: Any) -> Tensor:
    """True at each place of `x`, since there are no complex tensors."""
    return f.ones_like(x, BOOL)


def angle(x: Any) -> Tensor:
    """Pi where `x` is negative, else 0."""
    return f.where(isnan(x), math.nan, signbit(x) * math.pi)
