"""The less common activation functions."""

from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.functions import silu as swish
from ggnet.graph.library.ordering import sort
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = [
    "celu", "glu", "hard_shrink", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "log_sigmoid", "relu6",
    "soft_shrink", "softsign", "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus", "swish", "tanh_shrink",
    "threshold",
]  # fmt: skip


def relu6(x: Any) -> Tensor:
    """`x` limited to the range from 0 to 6."""
    return f.where(f.greater_equal(x, 6), 6, f.relu(x))


def hard_sigmoid(x: Any) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return f.divide(relu6(f.add(x, 3.0)), 6)


def hard_silu(x: Any) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    return f.multiply(x, hard_sigmoid(x))


hard_swish = hard_silu


def hard_tanh(x: Any) -> Tensor:
    """`x` limited to the range from -1 to 1."""
    return f.where(f.abs(x) > 1, f.sign(x), x)


def hard_shrink(x: Any, threshold: float = 0.5) -> Tensor:
    """`x` where it is farther from 0 than `threshold`, else 0."""
    return f.where(f.abs(x) > threshold, x, 0.0)


def soft_shrink(x: Any, threshold: float = 0.5) -> Tensor:
    """`x` moved towards 0 by `threshold`, and no further."""
    return f.where(f.abs(x) > threshold, f.subtract(x, f.where(f.greater(x, threshold), 1.0, -1.0) * threshold), 0.0)


def tanh_shrink(x: Any) -> Tensor:
    """`x - tanh(x)`."""
    return f.subtract(x, f.tanh(x))


def threshold(x: Any, threshold: float, default_value: float) -> Tensor:
    """`x` where it is above `threshold`, else `default_value`."""
    return f.where(f.greater(x, threshold), x, default_value)


def celu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    alpha = checks.checked("celu", "alpha", alpha, checks.number("a number other than 0", bool))
    return f.add(f.maximum(x, 0.0), alpha * f.expm1(f.minimum(x, 0.0) / alpha))


def glu(x: Any, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    values, gates = f.split(x, 2, axis)
    return f.multiply(values, f.sigmoid(gates))


def log_sigmoid(x: Any) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return f.negative(f.softplus(f.negative(x)))


def softsign(x: Any) -> Tensor:
    """`x / (1 + abs(x))`."""
    return f.divide(x, f.abs(x) + 1.0)


def squareplus(x: Any, b: float = 4) -> Tensor:
    """`(x + sqrt(x * x + b)) / 2`."""
    return f.multiply(f.add(x, f.sqrt(f.square(p.as_float(as_tensor(x))) + b)), 0.5)


def sparse_plus(x: Any) -> Tensor:
    """0 up to -1, `x` from 1 on, and `(x + 1) ** 2 / 4` between."""
    return f.where(f.greater_equal(x, 1), x, f.square(f.relu(f.minimum(x, 1) + 1.0)) * 0.25)


def sparse_sigmoid(x: Any) -> Tensor:
    """`(x + 1) / 2`, limited to the range from 0 to 1."""
    return f.multiply(f.clip(f.add(x, 1.0), 0, 2), 0.5)


def sparsemax(x: Any, axis: int = -1) -> Tensor:
    """The highest values of `x` along `axis` less a cut, and 0 for the rest.

    It gives Keras's numbers, which add up to less than 1 where several values are kept.
    """
    rows = f.moveaxis(x, axis, -1)
    falling = -sort(-rows)
    sums = f.cumsum(falling, -1)
    is_kept = falling * np.arange(1, rows.shape[-1] + 1) > sums - 1
    # The paper has `falling` in place of `sums` here.
    cut = (f.sum(f.where(is_kept, sums, 0), -1, True) - 1) / f.sum(is_kept, -1, True)
    return f.moveaxis(f.relu(rows - cut), -1, axis)
