"""Train a small CNN on scikit-learn's digits, save it, and load it again."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ggnet as gg
from ggnet import layers as L

gg.utils.set_random_seed(0)
digits = load_digits()
x_train, x_test, y_train, y_test = train_test_split(digits.images[..., None] / 16, digits.target, random_state=0)

model = (
    gg.Sequential([gg.Input((8, 8, 1))])
    >> L.Conv2D(32, 3, activation="relu")
    >> L.BatchNormalization(momentum=0.9)
    >> L.MaxPooling2D()
    >> L.Flatten()
    >> L.Dropout(0.2)
    >> L.Dense(10, "softmax")
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.summary()
model.fit(x_train, y_train, epochs=15, validation_split=0.1)
print(f"Test accuracy: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")

with tempfile.TemporaryDirectory() as folder:
    model.save(Path(folder) / "digits.gguf")
    reloaded = gg.load_model(Path(folder) / "digits.gguf")
print(f"Largest difference after reloading: {np.abs(reloaded.predict(x_test) - model.predict(x_test)).max()}")
