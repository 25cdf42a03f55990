"""NumPy's arithmetic, comparisons and reductions on tensors."""

import functools
import math
import numbers
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import primitives as p
from ggnet.graph.casts import cast
from ggnet.graph.composites import node_of
from ggnet.graph.dtypes import BOOL, FLOAT, INT, of_arithmetic
from ggnet.graph.shaping import (
    Axes,
    arange,
    axes_of,
    axis_of,
    expand_dims,
    moveaxis,
    ones_like,
    require_dense,
    reshape,
    squeeze,
)
from ggnet.graph.tensor import CONSTANT, Op, Tensor, as_tensor, copy, exact

__all__ = [
    "abs", "add", "all", "any", "argmax", "clip", "cos", "cumsum", "divide", "divide_no_nan", "equal", "erf", "exp",
    "expm1", "floor", "greater", "greater_equal", "less", "less_equal", "log", "logical_and", "logical_not",
    "logical_or", "logsumexp", "matmul", "max", "maximum", "mean", "min", "minimum", "multiply", "negative",
    "normalize", "not_equal", "one_hot", "power", "rsqrt", "sign", "sin", "sqrt", "square", "std", "subtract",
    "sum", "var", "where",
]  # fmt: skip


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int | numbers.Real) and checks.fits_float(value)


def _keeps(keepdims: Any) -> bool:
    return bool(checks.checked("ops", "keepdims", keepdims, checks.flag))


def add(x1: Any, x2: Any) -> Tensor:
    """`x1 + x2`."""
    if _is_number(x1):
        x1, x2 = x2, x1
    return p.affine(as_tensor(x1), 1, x2) if _is_number(x2) else p.binary("add", as_tensor(x1), as_tensor(x2))


def subtract(x1: Any, x2: Any) -> Tensor:
    """`x1 - x2`."""
    if _is_number(x2):
        return p.affine(as_tensor(x1), 1, -(int if isinstance(x2, numbers.Integral) else float)(x2))
    return p.affine(as_tensor(x2), -1, x1) if _is_number(x1) else p.binary("subtract", as_tensor(x1), as_tensor(x2))


def multiply(x1: Any, x2: Any) -> Tensor:
    """`x1 * x2`."""
    if _is_number(x1):
        x1, x2 = x2, x1
    return p.affine(as_tensor(x1), x2, 0) if _is_number(x2) else p.binary("multiply", as_tensor(x1), as_tensor(x2))


def divide(x1: Any, x2: Any) -> Tensor:
    """`x1 / x2`."""
    return p.binary("divide", as_tensor(x1), as_tensor(x2))


def divide_no_nan(x1: Any, x2: Any) -> Tensor:
    """`x1 / x2`, and 0 where `x2` is 0."""
    is_zero = logical_not(x2)
    return p.select(is_zero, as_tensor(0), divide(x1, add(x2, is_zero)))


def floor_divide(x1: Any, x2: Any) -> Tensor:
    """`x1 // x2`, the quotient rounded down.

    Floats must be finite, with a divisor other than 0 and a quotient below `2**24`.
    """
    a, b = p.alike(as_tensor(x1), as_tensor(x2))
    dtype = of_arithmetic(a.dtype, b.dtype)
    quotient = cast(floor(a / b), dtype)
    # A device's division may be off in its last digits, so the remainder corrects it.
    quotient += cast(floor((a - quotient * b) / b), dtype)
    rest = (a - quotient * b) * sign(b)
    return subtract(quotient + (rest >= abs(b)), rest < 0)


def mod(x1: Any, x2: Any) -> Tensor:
    """`x1 % x2`, the remainder that has the sign of `x2`.

    Floats must be finite, with a divisor other than 0 and a quotient below `2**24`.
    """
    return subtract(x1, floor_divide(x1, x2) * x2)


def negative(x: Any) -> Tensor:
    """`-x`."""
    return multiply(x, -1)


def square(x: Any) -> Tensor:
    """`x * x`."""
    return multiply(x, x)


def power(x1: Any, x2: Any) -> Tensor:
    """`x1 ** x2`. A negative base needs a whole exponent."""
    if _is_number(x2) and x2 == 0.5:
        return sqrt(x1)
    if _is_number(x2) and float(np.finfo(np.float32).max) < math.fabs(x2) < math.inf:
        raise ArgumentError(f"power: the exponent {x2:.3g} is too large.")
    if not (_is_number(x2) and float(x2).is_integer() and -128 < x2 < 128):
        return p.binary("power", as_tensor(x1), as_tensor(x2))
    base, exponent = as_tensor(x1), int(x2)
    if exponent < 0 or not isinstance(x2, numbers.Integral):
        base = p.as_float(base)
    if exponent < 0:
        return divide(1, power(base, -exponent))
    if exponent < 2:
        return base if exponent else ones_like(base)
    half = square(power(base, exponent // 2))
    return multiply(half, base) if exponent % 2 else half


def exp(x: Any) -> Tensor:
    """e to the power of `x`."""
    return p.unary("exp", as_tensor(x))


def expm1(x: Any) -> Tensor:
    """`exp(x) - 1`."""
    return p.unary("expm1", as_tensor(x))


def log(x: Any) -> Tensor:
    """The natural logarithm of `x`."""
    return p.unary("log", as_tensor(x))


def sqrt(x: Any) -> Tensor:
    """The square root of `x`."""
    return p.unary("sqrt", as_tensor(x))


def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`."""
    return divide(1, sqrt(x))


def sin(x: Any) -> Tensor:
    """The sine of `x`, in radians. On Vulkan it is the driver's, which is wrong for angles as large as 1e10."""
    return p.unary("sin", as_tensor(x))


def cos(x: Any) -> Tensor:
    """The cosine of `x`, in radians. On Vulkan it is the driver's, which is wrong for angles as large as 1e10."""
    return p.unary("cos", as_tensor(x))


def erf(x: Any) -> Tensor:
    """The error function of `x`."""
    # The approximation's error is absolute, so small values take the Taylor series.
    is_small = less(abs(x), 0.5)
    small = p.select(is_small, as_tensor(x), as_tensor(0))
    series, squared = as_tensor(0), square(small)
    for n in reversed(range(6)):
        series = series * squared + (-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1))
    return p.select(is_small, series * small, p.erf(as_tensor(x)))


def abs(x: Any) -> Tensor:
    """The absolute value of `x`."""
    x = as_tensor(x)
    return maximum(x, -x) if x.dtype == INT else p.unary("abs", x)


def sign(x: Any) -> Tensor:
    """-1 where `x` is negative, 0 where it is 0, and 1 where it is positive."""
    if as_tensor(x).dtype == INT:
        return copy(p.unary("sign", as_tensor(x)), INT, bound=1)
    # The second term is NaN for NaN, and otherwise 0.
    return add(p.unary("sign", as_tensor(x)), 0 * p.unary("sigmoid", p.stop_gradient(as_tensor(x))))


def floor(x: Any) -> Tensor:
    """`x` rounded down."""
    return p.unary("floor", as_tensor(x))


def _difference(x1: Any, x2: Any) -> Tensor:
    """`x1 - x2`, as far as its sign goes."""
    a, b = exact(as_tensor(x1)), exact(as_tensor(x2))
    if a.dtype == b.dtype == INT:
        return Tensor(p.DIFFERENCE, [a, b], p.broadcast_shape(a.shape, b.shape))
    return subtract(*(x if _is_number(x) else p.as_float(as_tensor(x)) for x in (x1, x2)))


def greater(x1: Any, x2: Any) -> Tensor:
    """`x1 > x2`."""
    return p.unary("step", _difference(x1, x2))


def less(x1: Any, x2: Any) -> Tensor:
    """`x1 < x2`."""
    return greater(x2, x1)


def _is_finite(x: Any) -> bool:
    source = p.unreshaped(as_tensor(x))
    return source.dtype in (INT, BOOL) or (source.op is CONSTANT and bool(np.isfinite(source.attrs["value"]).all()))


def _are_numbers(x1: Any, x2: Any) -> Tensor | int:
    """1 where neither is NaN."""
    sizes = [abs(x) for x in (x1, x2) if not _is_finite(x)]
    return greater(functools.reduce(add, sizes), -1) if sizes else 1


def greater_equal(x1: Any, x2: Any) -> Tensor:
    """`x1 >= x2`."""
    return copy(subtract(_are_numbers(x1, x2), less(x1, x2)), BOOL)


def less_equal(x1: Any, x2: Any) -> Tensor:
    """`x1 <= x2`."""
    return greater_equal(x2, x1)


def equal(x1: Any, x2: Any) -> Tensor:
    """`x1 == x2`."""
    if _is_finite(x1) or _is_finite(x2):
        return logical_not(_difference(x1, x2))
    # Two equal infinities differ by NaN.
    return copy(subtract(_are_numbers(x1, x2), greater(abs(subtract(x1, x2)), 0)), BOOL)


def not_equal(x1: Any, x2: Any) -> Tensor:
    """`x1 != x2`."""
    return copy(subtract(1, equal(x1, x2)), BOOL)


def logical_not(x: Any) -> Tensor:
    """True where `x` is 0."""
    return p.unary("is_zero", as_tensor(x))


def logical_and(x1: Any, x2: Any) -> Tensor:
    """True where neither `x1` nor `x2` is 0."""
    return logical_not(logical_not(x1) + logical_not(x2))


def logical_or(x1: Any, x2: Any) -> Tensor:
    """True where `x1` or `x2` is not 0."""
    return logical_not(logical_not(x1) * logical_not(x2))


def where(condition: Any, x1: Any, x2: Any) -> Tensor:
    """`x1` where `condition` holds, else `x2`."""
    return p.select(logical_not(condition), as_tensor(x2), as_tensor(x1))


def maximum(x1: Any, x2: Any) -> Tensor:
    """The larger of `x1` and `x2` at each place."""
    x1, x2 = p.alike(as_tensor(x1), as_tensor(x2))
    return (p.larger if x1.dtype == x2.dtype == FLOAT else p.larger_of)(x1, x2)


def mirrored(x: Tensor) -> Tensor:
    """The values in reverse order. The lowest integer has no negative."""
    return subtract(-1, x) if x.dtype == INT else negative(x)


def minimum(x1: Any, x2: Any) -> Tensor:
    """The smaller of `x1` and `x2` at each place."""
    a, b = p.alike(as_tensor(x1), as_tensor(x2))
    if a.dtype == b.dtype == FLOAT:
        return p.smaller(a, b)
    dtype = of_arithmetic(a.dtype, b.dtype)
    return mirrored(maximum(mirrored(cast(a, dtype)), mirrored(cast(b, dtype))))


def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    """`x` limited to the range from `x_min` to `x_max`. Either limit may be None, or a tensor."""
    x = as_tensor(x) if x_min is None else maximum(x, x_min)
    return as_tensor(x) if x_max is None else minimum(x, x_max)


def _reduce(reduction: Any, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    axes = tuple(sorted(axes_of(axis, x.ndim)))
    result: Tensor = reduction(x, axes)
    return result if _keeps(keepdims) else squeeze(result, axes)


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum of `x` over `axis`, which is one axis, several, or None for all.

    The result lacks those axes. With `keepdims` they stay with size 1, so that it broadcasts against `x`.

    Example:
        >>> ops.sum([[1.0, 2.0], [3.0, 4.0]], axis=1, keepdims=True).tolist()
        [[3.0], [7.0]]
    """
    # A model's `losses` may be empty.
    return _reduce(p.reduce_sum, [0.0] if isinstance(x, list) and not x else x, axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False, initial: float | None = None) -> Tensor:
    """The maximum of `x`, and at least `initial` if that is given.

    `axis` and `keepdims` are as in `sum`. Ties share the gradient.
    """
    return clip(_reduce(p.reduce_max, x, axis, keepdims), initial, None)


def min(x: Any, axis: Axes = None, keepdims: bool = False, initial: float | None = None) -> Tensor:
    """The minimum of `x`, and at most `initial` if that is given.

    `axis` and `keepdims` are as in `sum`. Ties share the gradient.
    """
    return clip(mirrored(max(mirrored(as_tensor(x)), axis, keepdims)), None, initial)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean of `x`, as floats. `axis` and `keepdims` are as in `sum`."""
    total = sum(p.as_float(as_tensor(x)), axis, keepdims)
    return multiply(total, total.size / as_tensor(x).size)


def var(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The variance of `x`, which divides by the count and not by one less. `axis` and `keepdims` are as in `sum`."""
    return mean(square(subtract(x, mean(x, axis, True))), axis, keepdims)


def std(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The standard deviation of `x`, the root of `var`. `axis` and `keepdims` are as in `sum`."""
    return sqrt(var(x, axis, keepdims))


def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """True where some value of `x` is not 0. `axis` and `keepdims` are as in `sum`."""
    return max(not_equal(x, 0), axis, keepdims)


def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """True where no value of `x` is 0. `axis` and `keepdims` are as in `sum`."""
    return logical_not(max(logical_not(x), axis, keepdims))


def accumulated(x: Tensor, axis: int, function: str) -> Tensor:
    """Running sums or products, in as many passes as the length has bits. No later value touches an earlier one."""
    starts, steps, size = (0,) * x.ndim, (1,) * x.ndim, x.shape[axis]
    for bit in range((size - 1).bit_length()):
        earlier = p.slice_(x, p.resized(x.shape, axis, size - 2**bit), starts, steps)
        shifted = p.embed(earlier, x.shape, p.resized(starts, axis, 2**bit), steps, float(function == "multiply"))
        x = p.binary(function, x, shifted)
    return x


_CUMSUM = Op("cumsum", definition=lambda x, axis: accumulated(x, axis, "add"))


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sums of `x` along `axis` or, for None, of all its values in a row.

    `x` is first cast to `dtype`. With None it keeps its type, but bools become int32. It takes as many passes as the
    length has bits.
    """
    x = reshape(x, -1) if axis is None else as_tensor(x)
    x = cast(x, dtype or (INT if x.dtype == BOOL else x.dtype))
    along = axis_of(axis or 0, x.ndim)
    sums: Tensor = node_of(_CUMSUM, [x, along], x.shape, of_arithmetic(x.dtype))
    return sums if x.shape[along] > 1 else x


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. `axis` and `keepdims` are as in `sum`."""
    peak = p.stop_gradient(p.unary("finite", max(x, axis, True)))
    result = add(log(sum(exp(subtract(x, peak)), axis, True)), peak)
    return result if _keeps(keepdims) else squeeze(result, axes_of(axis, result.ndim))


def normalize(x: Any, axis: Axes = -1, epsilon: float | None = 1e-7, *, order: int = 2) -> Tensor:
    """`x` scaled to length 1 along `axis`.

    Args:
        x: The vectors.
        axis: One axis, several, or None for all.
        epsilon: The least length to divide by. None means 1e-7.
        order: That of the norm: 2 is Euclidean, and 1 the sum of the sizes. Unlike in Keras, it goes by name only.
    """
    x = p.as_float(as_tensor(x))
    epsilon = 1e-7 if epsilon is None else checks.checked("normalize", "epsilon", epsilon, checks.non_negative)
    if (order := checks.checked("normalize", "order", order, checks.count)) == 2:
        return divide(x, sqrt(maximum(sum(square(x), axis, True), epsilon * epsilon)))
    total = sum(power(abs(x), order), axis, True)
    return divide(x, maximum(power(total, 1 / order), epsilon))


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first maximum of `x` along `axis`, as int32.

    For None it is the place among all values in a row. With `keepdims`, the axis stays with size 1.
    """
    x = as_tensor(x)
    if axis is None:
        return reshape(argmax(reshape(x, -1), 0), (1,) * x.ndim if _keeps(keepdims) else ())
    axis = axis_of(axis, x.ndim)
    x = equal(x, max(x, axis, True)) if x.dtype == INT else x
    index = p.reshape(p.first_maximum(p.stop_gradient(moveaxis(x, axis, -1))), p.resized(x.shape, axis, 1))
    return index if _keeps(keepdims) else squeeze(index, axis)


def one_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Tensor:
    """A new axis with a 1 at each index, and zeros elsewhere.

    Args:
        x: The indices. One that is out of range gives all zeros.
        num_classes: The size of the new axis.
        axis: Where the new axis lies in the result.
        dtype: The result's type. None means float32.
        sparse: Must be False.

    Example:
        >>> ops.one_hot([2, 0], 3).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    require_dense("one_hot", sparse=sparse)
    classes = arange(checks.checked("one_hot", "num_classes", num_classes, checks.count))
    return moveaxis(cast(equal(expand_dims(x, -1), classes), dtype), -1, axis)


def matmul(x1: Any, x2: Any) -> Tensor:
    """The matrix product `x1 @ x2`: (..., n, k) and (..., k, m) give (..., n, m).

    The leading axes broadcast. As in NumPy, a vector is a row on the left and a column on the right.
    """
    a, b = as_tensor(x1), as_tensor(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ShapeError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    if of_arithmetic(*(x.dtype for x in p.alike(a, b))) == INT:
        # No backend has a matrix product of integers.
        return sum(a * b, -1) if b.ndim == 1 else sum(a[..., None] * (expand_dims(b, -3) if a.ndim > 1 else b), -2)
    if b.ndim <= 2:
        product = p.matmul(reshape(a, (-1, b.shape[0])), reshape(b, (b.shape[0], math.prod(b.shape[1:]))))
        return p.reshape(product, a.shape[:-1] + b.shape[1:])
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = p.broadcast_shape(a.shape[:-2], b.shape[:-2])
    return p.matmul(p.broadcast(a, batch + a.shape[-2:]), p.broadcast(b, batch + b.shape[-2:]))
