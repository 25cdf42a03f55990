"""House prices of California's districts, from the census of 1990."""

from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.datasets import stored

__all__ = ["load_data"]

CHECKSUM = "1a2e3a52e0398de6463aebe6f4a8da34fb21fbb6b934cf88c3425e766f2a1a6f"
_ROWS = {"large": None, "small": 600}


def load_data(
    version: str = "large", path: Any = "california_housing.npz", test_split: float = 0.2, seed: int | None = 113
) -> stored.Split:
    """20,640 rows of 8 features, or 600 if "small", with median prices in dollars.

    Args:
        version: "large" or "small".
        path: The download's name in Keras's cache.
        test_split: The share of the rows for the test.
        seed: Fixes the shuffle before that split.

    Returns:
        `(x_train, y_train), (x_test, y_test)`.
    """
    rows = _ROWS[checks.checked("load_data", "version", version, checks.one_of(*_ROWS))]
    checks.checked("load_data", "test_split", test_split, checks.rate)
    x, y = stored.arrays_of(stored.fetch("california_housing.npz", CHECKSUM, path), "x", "y")
    return stored.divided(*stored.mixed(x[:rows], y[:rows], np.random.RandomState(seed)), test_split)
