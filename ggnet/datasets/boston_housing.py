"""House prices of Boston's suburbs in the 1970s. One feature encodes race, so prefer `california_housing`."""

from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.datasets import stored

__all__ = ["load_data"]

CHECKSUM = "f553886a1f8d56431e820c5b82552d9d95cfcb96d1e678153f8839538947dff5"


def load_data(path: Any = "boston_housing.npz", test_split: float = 0.2, seed: int | None = 113) -> stored.Split:
    """506 rows of 13 features, with median prices in thousands of dollars.

    They come as `(x_train, y_train), (x_test, y_test)`: shuffled by `seed`, with the share `test_split` for the test.
    `path` names the download in Keras's cache. One feature encodes race, so prefer `california_housing`.
    """
    checks.checked("load_data", "test_split", test_split, checks.rate)
    x, y = stored.arrays_of(stored.fetch("boston_housing.npz", CHECKSUM, path), "x", "y")
    return stored.divided(*stored.mixed(x, y, np.random.RandomState(seed)), test_split)
