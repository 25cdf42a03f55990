"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import checks
from ggnet.graph.tensor import Array
from ggnet.pretrained.configs import Config

_TRAINED = "original_max_position_embeddings"
a_base = checks.number("a number above 1", lambda x: x > 1)


class Rope(NamedTuple):
    theta: float
    #: It slows all pairs of features down, or under YaRN the slow ones. `divisors` has one for each pair.
    factor: float = 1.0
    divisors: tuple[float, ...] = ()
    #: YaRN's: the context that the model was trained on, the turns in it that make a pair fast and slow, whether
    #: those two bounds are rounded, and what lengthens the queries and keys.
    trained: int = 0
    fast: float = 32.0
    slow: float = 1.0
    rounds: bool = True
    gain: float = 1.0

    def as_yarn(self, trained: int, scale: float = 1) -> "Rope":
        return self._replace(trained=trained, gain=1 + 0.1 * scale * math.log(max(self.factor, 1)))

    def frequencies(self, width: int) -> Array:
        pairs = np.arange(width // 2)
        plain = np.asarray(self.theta ** (-2 * pairs / width) / np.array(self.divisors or 1))
        if not self.trained:
            return np.asarray(plain / self.factor)
        low, high = (width / 2 * math.log(self.trained / (math.tau * x), self.theta) for x in (self.fast, self.slow))
        low, high = (math.floor(low), math.ceil(high)) if self.rounds else (low, high)
        low, high = max(low, 0), min(high, width - 1)
        share = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
        return np.asarray(plain * (1 - share + share / self.factor))


def a_rope(value: Any) -> Rope:
    """A file holds it as a plain tuple."""
    return Rope(*checks.instance_of(tuple, "a tuple")(value))


def rope_of(config: Config, context: int, width: int) -> Rope:
    if isinstance(given := config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}, Rope):
        return given
    own = Config(given, f"The RoPE settings in {config.where}")
    for place in (config, own):
        place.require(partial_rotary_factor=1, rope_interleaved=False)
    kinds = checks.one_of("default", "dynamic", "linear", "llama3", "yarn")
    kind = own("rope_type" if "rope_type" in given else "type", "default", kinds)
    theta, newer = 10000, Config(config.values.get("rope_parameters") or {}, own.where)
    for place in (config, newer, own):
        theta = place("rope_theta", theta, a_base)
    rope = Rope(theta)
    # Dynamic scaling starts only past the context length.
    if kind in ("default", "dynamic"):
        return rope
    trained = own(_TRAINED, config(_TRAINED, context))
    factor = own.number("factor", context / trained if kind == "yarn" else 1)
    if kind == "llama3":
        low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
        share = np.clip((trained * rope.frequencies(width) / math.tau - low) / (high - low or 1e-9), 0, 1)
        return rope._replace(divisors=tuple((1 / (share + (1 - share) / factor)).tolist()))
    rope = rope._replace(factor=factor)
    if kind == "linear":
        return rope
    scales = [own(name, 0, checks.non_negative) for name in ("mscale", "mscale_all_dim")]
    gains = [rope.as_yarn(trained, scale).gain for scale in (scales if all(scales) else (1, 0))]
    return rope._replace(
        trained=trained, fast=own.number("beta_fast", 32), slow=own.number("beta_slow", 1),
        rounds=own.flag("truncate", True), gain=own.number("attention_factor", gains[0] / gains[1]),
    )  # fmt: skip
