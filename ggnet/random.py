"""Random tensors for a layer's `call`. They are new at each step, equal on all devices, and resume exactly."""

import math
from collections.abc import Sequence
from typing import Any

from ggnet.base import checks
from ggnet.function import run_or_trace
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph.tensor import Tensor

__all__ = ["normal", "uniform"]


def _unit(shape: Any, seed: Any) -> Tensor:
    sizes = checks.checked("random", "shape", shape, checks.sequence(checks.count))
    return noise.uniform(sizes, checks.checked("random", "seed", seed, checks.optional(checks.natural)))


def uniform(shape: Sequence[int], minval: Any = 0.0, maxval: Any = 1.0, *, seed: int | None = None) -> Any:
    """Uniform values. `seed` takes the place of the model's own."""
    return run_or_trace(lambda: minval + _unit(shape, seed) * (maxval - minval))


def normal(shape: Sequence[int], mean: Any = 0.0, stddev: Any = 1.0, *, seed: int | None = None) -> Any:
    """Normal values. `seed` takes the place of the model's own."""

    def box_muller() -> Tensor:
        radius = f.sqrt(f.abs(-2 * f.log(_unit(shape, seed))))
        return f.add(mean, stddev * radius * f.cos(math.pi * _unit(shape, seed)))

    return run_or_trace(box_muller)
