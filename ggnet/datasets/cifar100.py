"""CIFAR-100: small colour photographs in 100 fine and 20 coarse classes."""

import numpy as np

from ggnet.base import checks
from ggnet.datasets import cifar, stored

__all__ = ["load_data"]

CHECKSUM = "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"


def load_data(label_mode: str = "fine") -> stored.Split:
    """50,000 and 10,000 uint8 images of shape (32, 32, 3), with a column of "fine" or "coarse" labels.

    `label_mode` chooses between those 100 and 20 classes. They come as `(x_train, y_train), (x_test, y_test)`, and are
    downloaded once, into Keras's cache.
    """
    key = checks.checked("load_data", "label_mode", label_mode, checks.one_of("fine", "coarse")) + "_labels"
    folder = cifar.unpacked("cifar-100-python.tar.gz", "cifar-100-python", CHECKSUM)
    return cifar.batches(folder, ["train"], key, np.int64), cifar.batches(folder, ["test"], key, np.int64)
