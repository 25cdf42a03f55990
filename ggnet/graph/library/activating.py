"""The activations that are not among Keras's ops."""

from typing import Any

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor

__all__ = ["mish", "relu"]


def mish(x: Any) -> Tensor:
    return f.multiply(x, f.tanh(f.softplus(x)))


def relu(x: Any, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Tensor:
    slope = checks.checked("relu", "negative_slope", negative_slope, checks.number())
    threshold = checks.checked("relu", "threshold", threshold, checks.number())
    if slope and not threshold and max_value is None:
        return f.leaky_relu(x, slope)
    y = f.where(f.greater(x, threshold), x, 0) if threshold else f.relu(x)
    if max_value is not None:
        y = f.clip(y, 0, max_value)
    return f.subtract(y, slope * f.relu(f.subtract(threshold, x))) if slope else y
