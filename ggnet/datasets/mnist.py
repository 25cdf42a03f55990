"""MNIST: handwritten digits."""

from typing import Any

from ggnet.datasets import stored

__all__ = ["load_data"]

CHECKSUM = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"


def load_data(path: Any = "mnist.npz") -> stored.Split:
    """60,000 and 10,000 uint8 images of shape (28, 28), with their digits.

    They come as `(x_train, y_train), (x_test, y_test)`. `path` names the download in Keras's cache.
    """
    file = stored.fetch("mnist.npz", CHECKSUM, path)
    x_train, y_train, x_test, y_test = stored.arrays_of(file, "x_train", "y_train", "x_test", "y_test")
    return (x_train, y_train), (x_test, y_test)
