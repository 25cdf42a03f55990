"""The activations that layers take by name, as functions."""

from typing import Any

from ggnet import ops
from ggnet.base.codec import FUNCTIONS
from ggnet.layers.activation import activation_function

__all__ = [
    "elu", "exponential", "gelu", "get", "leaky_relu", "linear", "log_softmax", "relu", "selu", "sigmoid", "silu",
    "softmax", "softplus", "swish", "tanh",
]  # fmt: skip

elu, exponential, leaky_relu, log_softmax, relu = ops.elu, ops.exp, ops.leaky_relu, ops.log_softmax, ops.relu
selu, sigmoid, silu, softmax, softplus, tanh = ops.selu, ops.sigmoid, ops.silu, ops.softmax, ops.softplus, ops.tanh
swish = silu


def linear(x: Any) -> Any:
    """`x` itself."""
    return x


def gelu(x: Any, approximate: bool = False) -> Any:
    """GELU, exact by default."""
    return ops.gelu(x, approximate)


def get(identifier: Any) -> Any:
    """The activation with this name. A callable is returned as it is."""
    activation_function(identifier)
    return identifier if callable(identifier) else globals()[(identifier or "linear").lower()]


FUNCTIONS.update({"activations.linear": linear, "activations.gelu": gelu})
