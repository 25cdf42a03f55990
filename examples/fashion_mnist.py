"""Train an MLP and a CNN on Fashion-MNIST (Zalando Research), and check them after a reload in a new process.

The data comes from Debian's dataset-fashion-mnist package, or from a folder with the four .gz files.
"""

import argparse
import gzip
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np

import ggnet as gg
from ggnet import layers as L

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(folder, part):
    def array(name, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return array("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255), array("labels-idx1", 8)


def load(folder):
    try:
        return read(folder, "train"), read(folder, "t10k")
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing. Name the data's folder, or: apt install dataset-fashion-mnist")


def mlp():
    return [L.Flatten(), L.Dense(256, "relu"), L.Dense(128, "relu")]


def cnn():
    first, second = L.Conv2D(32, 3, activation="relu"), L.Conv2D(64, 3, activation="relu")
    return [first, L.MaxPooling2D(), second, L.MaxPooling2D(), L.Flatten()]


def predict_from_file(path, x):
    return gg.load_model(path, backend="cpu").predict(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    (x_train, y_train), (x_test, y_test) = load(options.folder)

    for layers, batch_size in ((mlp, 128), (cnn, 64)):
        gg.utils.set_random_seed(0)
        model = gg.Sequential([gg.Input((28, 28, 1)), *layers(), L.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], backend="cpu")
        model.fit(x_train, y_train, batch_size, options.epochs)
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            model.save(Path(folder) / "model.gguf")
            reloaded = pool.apply(predict_from_file, (Path(folder) / "model.gguf", x_test))
        _, accuracy = model.evaluate(x_test, y_test, verbose=0)
        is_identical = np.array_equal(reloaded, model.predict(x_test))
        print(f"{layers.__name__}: test accuracy {accuracy:.4f}; identical in a new process: {is_identical}")


if __name__ == "__main__":
    main()
