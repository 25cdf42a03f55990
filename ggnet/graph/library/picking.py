"""Reading and writing at indices that may be computed."""

import math

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor

__all__: list[str] = []


def along_rows(x: Tensor, places: Tensor) -> Tensor:
    """For each row on the last axis of `x`, the values at its `places`, which are known to be in range."""
    count, size = math.prod(x.shape[:-1]), x.shape[-1]
    flat = p.as_float(places) + size * np.arange(count).reshape(*x.shape[:-1], 1)
    return p.reshape(p.gather(f.reshape(x, (-1, 1)), f.reshape(flat, -1)), flat.shape)
