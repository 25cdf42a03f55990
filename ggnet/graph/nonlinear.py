"""Activation functions on tensors."""

import math
from typing import Any

from ggnet.base import checks
from ggnet.graph import arithmetic as a
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import INT
from ggnet.graph.shaping import Axes, moveaxis
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.graph.variable import Variable

__all__ = [
    "elu", "gelu", "leaky_relu", "log_softmax", "relu", "selu", "sigmoid", "silu", "softmax", "softplus", "tanh",
]  # fmt: skip


def relu(x: Any) -> Tensor:
    """`max(x, 0)`."""
    x = as_tensor(x)
    return a.maximum(x, 0) if x.dtype == INT else p.unary("relu", x)


def leaky_relu(x: Any, negative_slope: float = 0.2) -> Tensor:
    """`x` where it is at least 0, else `x * negative_slope`."""
    slope = checks.checked("leaky_relu", "negative_slope", negative_slope, checks.number())
    return a.multiply(x, p.affine(a.less(x, 0), slope - 1, 1))


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    finite = p.unary("finite", as_tensor(x))
    return a.add(relu(x), a.multiply(alpha, a.expm1(finite - relu(finite))))


def selu(x: Any) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, the activation of self-normalising networks."""
    return a.multiply(1.0507009873554805, elu(x, 1.6732632423543772))


def gelu(x: Any, approximate: bool = True) -> Tensor:
    """`x` times the standard normal distribution function of `x`.

    With `approximate`, that is the tanh form. As in Keras, this op defaults to the tanh form, and `activation="gelu"`
    is exact.
    """
    x = as_tensor(x)
    if not checks.checked("gelu", "approximate", approximate, checks.flag):
        return p.unary("gelu", x)
    return a.multiply(x, sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return a.multiply(x, sigmoid(x))


def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return p.unary("sigmoid", as_tensor(x))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent of `x`."""
    return p.unary("tanh", as_tensor(x))


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`."""
    return p.unary("softplus", as_tensor(x))


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to probabilities that add up to 1 over `axis`: one axis, several, or None for all."""
    if axis is None or isinstance(axis, list | tuple):
        return a.exp(log_softmax(x, axis))
    return moveaxis(p.softmax(moveaxis(x, axis, -1)), -1, axis)


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax(x, axis)`, without underflow."""
    x = p.as_float(as_tensor(x))
    shifted = a.subtract(x, p.stop_gradient(a.max(x, axis, True)))
    return a.subtract(shifted, a.log(a.sum(a.exp(shifted), axis, True)))


def logits_behind(y: Tensor, function: str) -> Tensor | None:
    """What went into the "softmax" (over the last axis) or "sigmoid" that gave `y`, if one did."""
    if y.op is p.SOFTMAX if function == "softmax" else y.attrs.get("function") == function:
        return y.inputs[0]
    keeps_classes = function == "sigmoid" or (y.inputs and y.inputs[0].shape[-1:] == y.shape[-1:])
    if y.op is p.RESHAPE and keeps_classes and (logits := logits_behind(y.inputs[0], function)) is not None:
        return p.reshape(logits, y.shape)
    if y.op is p.TRANSPOSE and (function == "sigmoid" or y.attrs["order"][-1] == y.ndim - 1):
        logits = logits_behind(y.inputs[0], function)
        return None if logits is None else p.transpose(logits, y.attrs["order"])
    return None


def ending_of(y: Tensor) -> str | None:
    """The activation that `y` comes from, "linear" for a kernel's product with none, or None for anything else."""
    while y.op in (p.RESHAPE, p.TRANSPOSE):
        y = y.inputs[0]
    if y.op in (p.UNARY, p.SOFTMAX):
        return y.kind
    if y.kind == "add" and isinstance(y.inputs[1], Variable):
        y = p.unreshaped(y.inputs[0])
    has_kernel = y.kind in ("matmul", "dense", "convolve") and isinstance(p.unreshaped(y.inputs[1]), Variable)
    return "linear" if has_kernel else None
