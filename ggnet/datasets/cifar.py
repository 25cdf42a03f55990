"""What CIFAR-10 and CIFAR-100 share."""

import os

import numpy as np

from ggnet.datasets.downloads import get_file, keras_home
from ggnet.datasets.stored import reading, unpickled
from ggnet.graph.tensor import Array

ORIGIN = "https://www.cs.toronto.edu/~kriz/"


def unpacked(archive: str, inner: str, checksum: str) -> str:
    """The folder of the batches. Keras 2 kept the archive under another name."""
    earlier = f"{inner}.tar.gz"
    name = earlier if os.path.exists(os.path.join(keras_home(), "datasets", earlier)) else f"{inner}-target"
    return os.path.join(get_file(name, ORIGIN + archive, extract=True, file_hash=checksum), inner)


def batches(folder: str, names: list[str], key: str, label_type: type) -> tuple[Array, Array]:
    images: list[Array] = []
    labels: list[Array] = []
    for name in names:
        with reading(path := os.path.join(folder, name)), open(path, "rb") as file:
            batch = unpickled(file)
            images.append(batch["data"].reshape(-1, 3, 32, 32))
            labels.append(np.array(batch[key], label_type).reshape(len(images[-1]), 1))
    return np.ascontiguousarray(np.concatenate(images).transpose(0, 2, 3, 1)), np.concatenate(labels)
