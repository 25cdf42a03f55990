"""Operations on the bits of int32 values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import BOOL, INT
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = [
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "left_shift", "right_shift",
]  # fmt: skip

_PLACES = 2.0 ** np.arange(16)


def _bits(x: Any) -> Tensor:
    """Two new axes: the upper and the lower half, which floats hold exactly, and their 16 bits."""
    x = f.cast(x, INT)
    high = f.floor_divide(x, 2**16)
    shifted = f.floor(p.as_float(f.stack([high, x - high * 2**16], -1))[..., None] * (1 / _PLACES))
    return f.subtract(shifted, 2 * f.floor(shifted * 0.5))


def _bit_by_bit(function: Callable[[Tensor, Tensor], Any], x: Any, y: Any) -> Tensor:
    high, low = f.unstack(f.cast(f.sum(function(_bits(x), _bits(y)) * _PLACES, -1), INT), -1)
    return f.cast(high * 2**16 + low, BOOL if as_tensor(x).dtype == as_tensor(y).dtype == BOOL else INT)


def bitwise_and(x: Any, y: Any) -> Tensor:
    """The bits that both `x` and `y` have, as int32. Two bools give a bool."""
    return _bit_by_bit(f.logical_and, x, y)


def bitwise_or(x: Any, y: Any) -> Tensor:
    """The bits that `x` or `y` has, as int32. Two bools give a bool."""
    return _bit_by_bit(f.logical_or, x, y)


def bitwise_xor(x: Any, y: Any) -> Tensor:
    """The bits that just one of `x` and `y` has, as int32. Two bools give a bool."""
    return _bit_by_bit(f.not_equal, x, y)


def bitwise_invert(x: Any) -> Tensor:
    """`x` with each bit flipped, as int32. A bool gives its opposite."""
    return f.logical_not(x) if as_tensor(x).dtype == BOOL else f.subtract(-1, f.cast(x, INT))


def _power_of_two(exponent: Any, most: int) -> Tensor:
    """As int32 wraps it."""
    return f.take((2 ** np.arange(most + 1)).astype(np.int32), f.minimum(f.cast(exponent, INT), most))


def left_shift(x: Any, y: Any) -> Tensor:
    """`x` with its bits moved up by `y`."""
    return f.multiply(f.cast(x, INT), _power_of_two(y, 32))


def right_shift(x: Any, y: Any) -> Tensor:
    """`x` with its bits moved down by `y`. It keeps its sign."""
    x = f.cast(x, INT)
    return f.where(f.greater(y, 30), -f.cast(x < 0, INT), f.floor_divide(x, _power_of_two(y, 30)))


bitwise_not, bitwise_left_shift, bitwise_right_shift = bitwise_invert, left_shift, right_shift
