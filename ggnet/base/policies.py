"""Keras's dtype policies. A mixed one is only a request for speed, so it is accepted, and all stays float32."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.warning import warn

_NAMES = "float32", "mixed_float16", "mixed_bfloat16"


def _name_of(policy: Any) -> Any:
    return "float32" if policy is None or policy is np.float32 else getattr(policy, "name", policy)


@dataclass(frozen=True)
class DTypePolicy:
    """A policy for types. Under each, ggnet computes and keeps weights in float32.

    `name` is "float32", "mixed_float16" or "mixed_bfloat16".
    """

    name: str = "float32"

    def __post_init__(self) -> None:
        checks.checked("DTypePolicy", "name", self.name, checks.one_of(*_NAMES))

    @property
    def compute_dtype(self) -> str:
        """The type that layers compute in."""
        return "float32"

    @property
    def variable_dtype(self) -> str:
        """The type of weights."""
        return "float32"


def float32(policy: Any) -> str:
    """The check of a `dtype` argument."""
    if (name := checks.one_of(*_NAMES)(_name_of(policy))) != "float32":
        warn(f"ggnet computes in float32 under the policy {name!r} too, so it saves neither time nor memory here.")
    return "float32"


def policy_of(owner: str, policy: Any) -> DTypePolicy:
    checks.checked(owner, "policy", policy, float32)
    return DTypePolicy(_name_of(policy))


PolicyLike = Annotated[Any, float32]
