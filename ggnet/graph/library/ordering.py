"""Sorting, and what is read off sorted values."""

from typing import Any

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph.library.picking import along_rows
from ggnet.graph.tensor import Tensor

__all__ = ["absolute", "sort"]

absolute = f.abs


def sort(x: Any, axis: int = -1) -> Tensor:
    """The values in rising order along an axis."""
    x = f.moveaxis(x, axis, -1)
    n = x.shape[-1]
    a, b = x[..., None], x[..., None, :]
    ranks = f.sum((b < a) + (b == a) * np.tri(n, k=-1), -1)
    return f.moveaxis(along_rows(x, f.sum((ranks[..., None] == np.arange(n)) * np.arange(n)[:, None], -2)), -1, axis)
