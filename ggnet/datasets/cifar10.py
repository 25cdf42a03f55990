"""CIFAR-10: small colour photographs in 10 classes."""

import numpy as np

from ggnet.datasets import cifar, stored

__all__ = ["load_data"]

CHECKSUM = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"


def load_data() -> stored.Split:
    """50,000 and 10,000 uint8 images of shape (32, 32, 3), with a column of labels.

    They come as `(x_train, y_train), (x_test, y_test)`, and are downloaded once, into Keras's cache.
    """
    folder = cifar.unpacked("cifar-10-python.tar.gz", "cifar-10-batches-py", CHECKSUM)
    training = [f"data_batch_{number}" for number in range(1, 6)]
    return cifar.batches(folder, training, "labels", np.uint8), cifar.batches(
        folder, ["test_batch"], "labels", np.uint8
    )
