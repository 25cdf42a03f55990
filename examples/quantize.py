"""Train an MLP on Fashion-MNIST, quantize it to four bits, and find the layer that carries the loss.

The data is as in fashion_mnist.py. With --digits, it is scikit-learn's small digits.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from fashion_mnist import FOLDER, load, mlp
from sklearn.datasets import load_digits

import ggnet as gg
from ggnet import layers as L

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
parser.add_argument("--digits", action="store_true")
options = parser.parse_args()
if options.digits:
    x, y = load_digits(return_X_y=True)
    (x_train, y_train), (x_test, y_test) = (x[:1400] / 16, y[:1400]), (x[1400:] / 16, y[1400:])
else:
    (x_train, y_train), (x_test, y_test) = load(options.folder)

gg.utils.set_random_seed(0)
model = gg.Sequential([gg.Input(x_train.shape[1:]), *mlp(), L.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, batch_size=128, epochs=5)

importance = gg.importance(model, x_train[:5000], batch_size=256)
small = gg.quantize(model, "q4_0", importance)
print(gg.quantization_report(small).to_string(index=False))

ranking = gg.sensitivity(model, small, x_test, batch_size=256)
print(ranking.to_string(index=False))
mixed, _ = gg.mix(small, gg.quantize(model, "q8_0"), f"^{ranking['layer'][0]}/")

expected = model.predict(x_test)
models = {"f32": model, "q4_0": gg.quantize(model, "q4_0"), "q4_0 with importance": small, "worst layer in q8_0": mixed}
with tempfile.TemporaryDirectory() as folder:
    for name, one in models.items():
        one.save(path := Path(folder) / "model.gguf", include_optimizer=False)
        scores = gg.load_model(path).predict(x_test)
        print(f"{name}, bytes: {path.stat().st_size}")
        print(f"{name}, accuracy: {np.mean(scores.argmax(1) == y_test):.4f}")
        print(f"{name}, output error: {np.linalg.norm(scores - expected) / np.linalg.norm(expected):.4f}")
