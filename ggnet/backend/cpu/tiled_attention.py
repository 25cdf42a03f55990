"""The forms of attention. Its memory is linear in the length, unless a mask of the user's own is not."""

import functools
import math
from typing import Any

from ggnet.backend.cpu.kernel_calls import call_behind, form, kernel, lanes, rounded_up, threads_for
from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.expansions import present
from ggnet.graph import functions as f
from ggnet.graph.tensor import Shape, Tensor

#: Fewer queries would leave most of a tile empty, and their scores are few.
_LEAST_QUERIES = 24
#: With so many keys for each of a few queries, they are a cache.
_LEAST_CACHE = 16
#: Each slab of a head's queries has its own gradients of the keys and values.
_MOST_SLABS = 4


class _Attention:
    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, masks: list[Tensor], places: Any, dropout: Tensor | None
    ) -> None:
        (batch, heads, queries, width), (keys, value_width) = q.shape, v.shape[2:]
        by_key = [mask for mask in masks if math.prod(mask.shape[-1:]) > 1]
        #: These hide whole queries, so they can wait for the result.
        self.by_query = [mask for mask in masks if math.prod(mask.shape[-1:]) == 1]
        scores, block = (batch, heads, queries, keys), CONSTANTS["QUERY_VECTORS"] * lanes()
        allowed = f.broadcast_to(functools.reduce(f.multiply, by_key), scores) if by_key else None
        self.inputs = {"q": q, "k": k, "v": v, "allowed": allowed, "places": places}
        self.threads = threads_for(math.prod(scores) * (width + value_width) // 4)
        self.row = rounded_up(width, lanes()) + rounded_up(value_width, lanes())
        self.sizes: dict[str, Any] = {
            "batch": batch, "heads": heads, "queries": queries, "keys": keys, "width": width,
            "value_width": value_width, "scale": scale, "threads": self.threads,
        }  # fmt: skip
        noise = None if dropout is None or dropout.shape != scores else call_behind(dropout)
        if noise is not None and noise.kind == "noise" and (mask := dict(noise.attrs["call"].parameters))["draws"] == 1:
            self.inputs |= dict(zip(("key", "noise_places"), noise.inputs, strict=True))
            self.sizes |= {"threshold": mask["threshold"], "noise_scale": mask["scale"]}
        elif dropout is not None:
            self.inputs["dropout"] = f.broadcast_to(dropout, scores)
        #: The slabs of each head that give all threads the same number of tasks.
        self.slabs = min(self.threads // math.gcd(self.threads, batch * heads), -(-queries // block))
        self.scratch = block * 3 * (CONSTANTS["KEYS"] + self.row)
        outputs = {"y": (batch, queries, heads, value_width), "statistics": (*scores[:3], 2)}
        self.y, self.statistics = kernel(
            "attention", self.inputs, outputs, slabs=self.slabs, scratch_size=self.scratch, **self.sizes
        )

    def masked(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda y, mask: f.where(mask, y, 0.0), self.by_query, x)


def _time_major(x: Tensor) -> Shape:
    return x.shape[0], x.shape[2], x.shape[1], x.shape[3]


def _suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.shape[2] >= _LEAST_QUERIES and q.shape[:2] == k.shape[:2] == v.shape[:2]


def _to_cache(q: Tensor, k: Tensor, v: Tensor, scale: float, masks: list[Tensor], places: Any, dropout: Any) -> Any:
    """For a stream's few new steps. Most of its cache may still be empty."""
    (batch, heads, queries, width), (keys, value_width) = q.shape, v.shape[2:]
    if (
        places is None
        or dropout is not None
        or keys < _LEAST_CACHE * queries
        or {k.shape[:2], v.shape[:2]} != {q.shape[:2]}
    ):
        return None
    allowed = f.broadcast_to(functools.reduce(f.multiply, masks), (*q.shape[:3], keys)) if masks else None
    inputs = {"q": q, "k": k, "v": v, "allowed": allowed, "places": places}
    return kernel(
        "cached_attention", inputs, {"y": (*q.shape[:3], value_width)}, effort=1, batch=batch, heads=heads,
        queries=queries, keys=keys, width=width, value_width=value_width, scale=scale,
        scratch_size=rounded_up(keys, CONSTANTS["LINE"]),
    )[0]  # fmt: skip


@form
def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    if not _suits(q, k, v):
        return _to_cache(q, k, v, *rest)
    call = _Attention(q, k, v, *rest)
    return call.masked(f.swapaxes(call.y, 1, 2))


@form
def attend_gradient(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, masks: list[Tensor], places: Any, dropout: Tensor | None
) -> list[Tensor] | None:
    if not _suits(q, k, v):
        return None
    call = _Attention(q, k, v, scale, masks, places, dropout)
    slabs = min(call.slabs, _MOST_SLABS)
    inputs = call.inputs | {"g": call.masked(g), "y": call.y, "statistics": call.statistics}
    outputs = {"dq": _time_major(q), "dk": (slabs, *_time_major(k)), "dv": (slabs, *_time_major(v))}
    scratch = rounded_up(call.scratch + k.shape[2] * call.row, CONSTANTS["LINE"])
    dq, dk, dv = kernel("attention", inputs, outputs, slabs=slabs, scratch_size=scratch, **call.sizes)
    others = [*masks, places, dropout]
    zeros = [f.zeros(() if x is None else x.shape) for x in others]
    return [*(f.swapaxes(x, 1, 2) for x in (dq, f.sum(dk, 0), f.sum(dv, 0))), *present(zeros, others)]
