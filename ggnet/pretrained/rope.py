"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.graph.tensor import Array
from ggnet.pretrained.configs import Config

_TRAINED = "original_max_position_embeddings"


def rope_of(config: Config, context: int, width: int) -> dict[str, Any]:
    """`theta`, and the `type` of scaling with its numbers."""
    given = config.values.get("rope_parameters") or config.values.get("rope_scaling") or {}
    rope = Config(given, f"The RoPE settings in {config.where}")
    for place in (config, rope):
        place.require(partial_rotary_factor=1, rope_interleaved=False)
    kinds = checks.one_of("default", "dynamic", "linear", "llama3", "yarn")
    kind = rope("rope_type" if "rope_type" in given else "type", "default", kinds)
    theta = rope("rope_theta", config.values.get("rope_theta") or 10000, checks.number("above 1", lambda x: x > 1))
    result: dict[str, Any] = {"theta": theta}
    # Dynamic scaling starts only past the context length.
    if kind in ("default", "dynamic"):
        return result
    trained = rope(_TRAINED, config(_TRAINED, context))
    factor = rope.number("factor", context / trained if kind == "yarn" else 1)
    if kind == "linear":
        return result | {"type": kind, "factor": factor}
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        share = np.clip((trained * frequencies(result, width) / (2 * math.pi) - low) / (high - low or 1e-9), 0, 1)
        return result | {"type": "divisors", "divisors": (1 / (share + (1 - share) / factor)).tolist()}
    scales = [rope(name, 0, checks.non_negative) for name in ("mscale", "mscale_all_dim")]
    gain = yarn_gain(factor, scales[0]) / yarn_gain(factor, scales[1]) if all(scales) else yarn_gain(factor)
    bounds = rope.number("beta_fast", 32), rope.number("beta_slow", 1), rope.flag("truncate", True)
    return result | yarn(factor, trained, rope.number("attention_factor", gain), *bounds)


def yarn_gain(factor: float, scale: float = 1) -> float:
    return 1 + 0.1 * scale * math.log(max(factor, 1))


def yarn(
    factor: float, trained: int, gain: float | None = None, fast: float = 32, slow: float = 1, rounds: bool = True
) -> dict[str, Any]:
    numbers = {"factor": factor, "trained": trained, "gain": gain or yarn_gain(factor), "fast": fast, "slow": slow}
    return {"type": "yarn", "rounds": rounds} | numbers


def frequencies(rope: Mapping[str, Any], width: int) -> Array:
    pairs = np.arange(width // 2)
    plain = np.asarray(rope["theta"] ** (-2 * pairs / width))
    if rope.get("type") != "yarn":
        return plain / np.asarray(rope.get("divisors") or rope.get("factor", 1))
    # The pairs that turn so many times in the context that the model was trained on.
    low, high = (
        width / 2 * math.log(rope["trained"] / (2 * math.pi * rope[turns]), rope["theta"]) for turns in ("fast", "slow")
    )
    low, high = (math.floor(low), math.ceil(high)) if rope["rounds"] else (low, high)
    low, high = max(low, 0), min(high, width - 1)
    share = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
    return np.asarray(plain * (1 - share + share / rope["factor"]))
