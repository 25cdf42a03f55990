"""Fashion-MNIST: small grey pictures of clothes, in 10 classes."""

import gzip
import os

import numpy as np

from ggnet.datasets import stored
from ggnet.graph.tensor import Array

__all__ = ["load_data"]


def _values(name: str, header: int, shape: tuple[int, ...]) -> Array:
    path = stored.fetch(name, None, folder=os.path.join("datasets", "fashion-mnist"))
    with stored.reading(path), gzip.open(path) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header).reshape(shape).copy()


def _part(stem: str) -> tuple[Array, Array]:
    labels = _values(f"{stem}-labels-idx1-ubyte.gz", 8, (-1,))
    return _values(f"{stem}-images-idx3-ubyte.gz", 16, (len(labels), 28, 28)), labels


def load_data() -> stored.Split:
    """60,000 and 10,000 uint8 images of shape (28, 28), with their labels.

    They come as `(x_train, y_train), (x_test, y_test)`, and are downloaded once, into Keras's cache.
    """
    return _part("train"), _part("t10k")
