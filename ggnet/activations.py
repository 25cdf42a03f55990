"""The activations that layers take by name, as functions. Only `threshold` has no such name."""

import sys
from typing import Any

from ggnet import ops
from ggnet.base import absent, serializing
from ggnet.base.codec import FUNCTIONS
from ggnet.layers.activation import LATE_ACTIVATIONS, activation_function

__all__ = [
    "deserialize", "elu", "exponential", "gelu", "get", "leaky_relu", "linear", "log_softmax", "mish", "relu", "selu",
    "serialize", "sigmoid", "silu", "softmax", "softplus", "swish", "tanh",
]  # fmt: skip
_LATE = [*LATE_ACTIVATIONS, "threshold"]
__all__ += _LATE

elu, exponential, leaky_relu, log_softmax = ops.elu, ops.exp, ops.leaky_relu, ops.log_softmax
selu, sigmoid, silu, softmax, softplus, tanh = ops.selu, ops.sigmoid, ops.silu, ops.softmax, ops.softplus, ops.tanh
swish = silu


def linear(x: Any) -> Any:
    """`x` itself."""
    return x


def gelu(x: Any, approximate: bool = False) -> Any:
    """`x` times the standard normal distribution function of `x`. With `approximate`, that is the tanh form."""
    return ops.gelu(x, approximate)


def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`."""
    return ops.multiply(x, ops.tanh(ops.softplus(x)))


def relu(x: Any, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Any:
    """`x` above `threshold`, up to `max_value`; `negative_slope * (x - threshold)` below."""
    if negative_slope and not threshold and max_value is None:
        return ops.leaky_relu(x, negative_slope)
    y = ops.threshold(x, threshold, 0.0) if threshold else ops.relu(x)
    if max_value is not None:
        y = ops.clip(y, 0.0, max_value)
    return y - negative_slope * ops.relu(ops.subtract(threshold, x)) if negative_slope else y


def get(identifier: Any) -> Any:
    """The activation that `identifier` names, such as "relu". None is `linear`, and a callable is returned as it is."""
    activation_function(identifier := serializing.revived(identifier))
    return identifier if callable(identifier) else getattr(sys.modules[__name__], (identifier or "linear").lower())


def serialize(activation: Any) -> Any:
    """The name of `activation`, if it is one of these functions; for any other, a dict that names it."""
    found = (name for name in __all__ if getattr(sys.modules[__name__], name) is activation)
    return next(found, None) or serializing.serialize_keras_object(activation)


deserialize = serializing.for_module("", get)[1]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise absent.refusal(__name__, name, __all__)
    return getattr(ops, name)


def __dir__() -> list[str]:
    return __all__


FUNCTIONS.update({f"activations.{x.__name__}": x for x in (gelu, linear, mish, relu)})
