"""The distributions that take more than a formula. Each makes a fixed number of draws."""

import math
from typing import Any

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.draws import Draws
from ggnet.graph.dtypes import FLOAT, INT
from ggnet.graph.library.picking import along_rows
from ggnet.graph.library.pointwise import floats
from ggnet.graph.library.transcendental import erfinv, log1p
from ggnet.graph.tensor import Shape, Tensor

#: Each try of a gamma value fails in under 5% of cases.
_TRIES = 6


def integers(draws: Draws, shape: Shape, low: Any, high: Any) -> Tensor:
    """One draw has too few bits for a wide range. So a second moves it, round the range's end if need be."""
    low = f.cast(low, INT)
    count = p.broadcast(f.cast(high, INT) - low, shape)
    widths = count, f.minimum(count, 2**16)
    first, second = (f.minimum(f.cast(draws.unit(shape) * width, INT), width - 1) for width in widths)
    return f.add(low, first - second + count * f.less(first, second))


def truncated_normal(draws: Draws, shape: Shape) -> Tensor:
    return f.multiply(erfinv((2 * draws.unit(shape) - 1) * math.erf(math.sqrt(2))), math.sqrt(2))


def categories(draws: Draws, logits: Tensor, count: int) -> Tensor:
    """The class whose logit is highest once Gumbel's noise is added."""
    noise = -f.log(-log1p(-draws.unit((logits.shape[0], count, logits.shape[1]))))
    return f.argmax(logits[:, None] - f.max(logits, 1)[:, None, None] + noise, -1)


def log_gamma(draws: Draws, shape: Shape, alpha: Any) -> Tensor:
    """The logarithms of gamma values, since those of a small `alpha` underflow. By Marsaglia and Tsang's method."""
    alpha = p.broadcast(floats(alpha), shape)
    is_small, tries = alpha < 1, (*shape, _TRIES)
    d = (alpha + is_small - 1 / 3)[..., None]
    x = draws.normal(tries)
    step = x / f.sqrt(9 * d)
    log_v = 3 * log1p(f.maximum(step, -0.999))
    # For a large `alpha` hardly a try fails, and rounding would decide.
    is_good = (f.log(draws.unit(tries)) < 0.5 * x * x + d * (log_v - f.expm1(log_v))) | (d > 1e4)
    chosen = along_rows(log_v + f.log(d), f.argmax(is_good, -1, True))[..., 0]
    return f.add(chosen, is_small * f.log(draws.unit(shape)) / alpha)


def beta(draws: Draws, shape: Shape, first: Any, second: Any) -> Tensor:
    return f.sigmoid(log_gamma(draws, shape, first) - log_gamma(draws, shape, second))


def successes(draws: Draws, shape: Shape, counts: Tensor, chances: Tensor, most: int) -> Tensor:
    """How many of so many uniform values lie below the chance. Their median is a beta value, and settles half."""
    left, chance = (p.broadcast(p.stop_gradient(f.cast(x, FLOAT)), shape) for x in (f.floor(counts), chances))
    total = f.zeros(shape)
    for _ in range(most.bit_length()):
        half = f.floor((left + 1) * 0.5)
        median = beta(draws, shape, f.maximum(half, 1), f.maximum(left + 1 - half, 1))
        is_below = (median < chance) | (chance >= 1)
        total += is_below * half
        left = f.where(is_below, left - half, f.relu(half - 1))
        chance = f.where(
            chance >= 1, 1.0, f.where(is_below, (chance - median) / (1 - median), chance / (median + 1e-37))
        )
    return total
