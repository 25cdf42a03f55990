"""The gated delta rule, in chunks of steps that are a few matrix products each."""

from typing import Any

import numpy as np

from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.arithmetic import accumulated
from ggnet.graph.composites import composite, node_of
from ggnet.graph.control import scan
from ggnet.graph.tensor import Op, Tensor, as_tensor

__all__ = ["gated_delta"]

_CHUNK = 16


def _inverse(lower: Tensor) -> Tensor:
    """(I + lower)^-1 for matrices that are zero from the diagonal up.

    Inverses of blocks on the diagonal are joined in pairs. A power series would cancel badly where keys are alike.
    """
    places = np.arange(lower.shape[-1])
    highest_bit = np.frexp(places[:, None] ^ places)[1]
    inverse: Tensor = np.eye(len(places)) - lower * (highest_bit == 1)
    for bit in range(2, highest_bit.max() + 1):
        inverse = inverse - inverse @ (lower * (highest_bit == bit)) @ inverse
    return inverse


_INVERSE = Op("inverse", lambda y, g: [-(p.swap_last(y) @ g @ p.swap_last(y))], definition=_inverse)


@composite
def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> list[Tensor]:
    """Within a chunk, step t writes u_t = beta_t (v_t - g_t S k_t). All u solve one triangular system."""
    batch, length, heads, _ = v.shape
    count = -(-length // _CHUNK)
    size = -(-length // count)

    def in_chunks(x: Tensor, fill: float = 0) -> Tensor:
        """(chunks, batch, heads, steps, width). The steps that fill the last chunk leave the state alone."""
        x = f.pad(
            f.repeat(x, heads // x.shape[2], 2), [(0, 0), (0, count * size - length), (0, 0), (0, 0)], "constant", fill
        )
        return f.transpose(f.reshape(x, (batch, count, size, heads, -1)), (1, 0, 3, 2, 4))

    q, k, v, g, beta = in_chunks(q), in_chunks(k), in_chunks(v), in_chunks(g[..., None], 1), in_chunks(beta[..., None])
    # Products, and not sums of logarithms, so that a decay may be 0.
    below = np.tri(size, k=-1)
    decay, from_start = accumulated(g * below + (1 - below), 3, "multiply"), accumulated(g, 3, "multiply")
    weighted = k * beta
    solve = node_of(_INVERSE, [(weighted @ p.swap_last(k)) * (decay * below)], decay.shape)
    fresh, recalled = solve @ (v * beta), solve @ (weighted * from_start)
    to_end = k * p.swap_last(decay[..., -1:, :])

    def chunk(start: Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        fresh, recalled, to_end, kept, query = parts
        written = fresh - recalled @ start
        return start * kept + p.swap_last(to_end) @ written, (written, query @ start)

    sequences = fresh, recalled, to_end, from_start[..., -1:, :], q * from_start
    last, (written, from_state) = scan(chunk, p.swap_last(state), sequences)
    y = from_state + ((q @ p.swap_last(k)) * (decay * np.tri(size))) @ written
    return [f.reshape(f.transpose(y, (1, 0, 3, 2, 4)), (batch, count * size, heads, -1))[:, :length], p.swap_last(last)]


def step_by_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> list[Tensor]:
    """`delta_rule` as one loop over the steps, whose body does not depend on their number."""

    def step(memory: Tensor, row: list[Tensor]) -> tuple[Tensor, Tensor]:
        query, key, value, decay, rate = row
        memory = memory * decay
        memory = memory + rate * (value - memory @ key) * p.swap_last(key)
        return memory, memory @ query

    q, k = (f.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    last, y = scan(step, state, [f.swapaxes(x, 0, 1)[..., None] for x in (q, k, v, g[..., None], beta[..., None])])
    return [f.swapaxes(y[..., 0], 0, 1), last]


def gated_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None) -> tuple[Tensor, Tensor]:
    """For each step `S = g S`, then `S += beta (v - S k) k^T`, and `y = S q`. Gives all `y` and the last `S`.

    `q` and `k` are (batch, time, key heads, dk), `v` is (batch, time, value heads, dv), `g` and `beta` are
    (batch, time, value heads), and `state` is (batch, value heads, dv, dk) or None for zeros. Neighbouring value heads
    share a key head.
    """
    q, k, v, g, beta = map(as_tensor, (q, k, v, g, beta))
    fits = q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2] and not v.shape[2] % q.shape[2]
    if not (fits and g.shape == beta.shape == v.shape[:3]):
        raise ShapeError(
            "gated_delta takes q and k as (batch, time, key heads, dk), v as (batch, time, value heads, dv), and g and "
            "beta as (batch, time, value heads), where the key heads divide the value heads. "
            f"Got {', '.join(str(x.shape) for x in (q, k, v, g, beta))}."
        )
    shape = v.shape[0], *v.shape[2:], q.shape[3]
    if (state := f.zeros(shape) if state is None else as_tensor(state)).shape != shape:
        raise ShapeError(f"gated_delta: `state` must be (batch, value heads, dv, dk), here {shape}, got {state.shape}.")
    y, last = delta_rule(q, k, v, g, beta, state)
    return y, last
