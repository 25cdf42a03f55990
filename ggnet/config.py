"""What Keras programs ask about their backend. `gg.backend` has the same names; `gg.configure` has ggnet's settings."""

from typing import Any

from ggnet.base import checks, later
from ggnet.base.policies import DTypePolicy, policy_of

__all__ = [
    "backend", "disable_traceback_filtering", "dtype_policy", "enable_unsafe_deserialization", "epsilon", "floatx",
    "image_data_format", "set_dtype_policy", "set_floatx", "set_image_data_format",
]  # fmt: skip

_policy = DTypePolicy()


def backend() -> str:
    """The name of what computes: always "ggml"."""
    return "ggml"


def epsilon() -> float:
    """What losses and metrics keep their divisors and logarithms from 0 by."""
    return 1e-7


def floatx() -> str:
    """The type that ggnet computes in."""
    return "float32"


def set_floatx(value: str) -> None:
    """Accepts only the `value` "float32"."""
    checks.checked("set_floatx", "value", value, checks.one_of(floatx()))


def image_data_format() -> str:
    """The default `data_format` of layers."""
    return "channels_last"


def set_image_data_format(data_format: str) -> None:
    """Accepts only "channels_last". For the other, give each layer its `data_format`."""
    checks.checked("set_image_data_format", "data_format", data_format, checks.one_of(image_data_format()))


def dtype_policy() -> DTypePolicy:
    """The policy that was set last."""
    return _policy


def set_dtype_policy(policy: Any) -> None:
    """Sets `policy`, a `DTypePolicy` or its name. A mixed one warns: ggnet goes on computing in float32."""
    global _policy
    _policy = policy_of("set_dtype_policy", policy)


def disable_traceback_filtering() -> None:
    """Changes nothing: ggnet never filters a traceback."""


def enable_unsafe_deserialization() -> None:
    """Changes nothing: ggnet never runs code from a file. Supply a Lambda's function in `custom_objects`."""


later.serve(globals())
