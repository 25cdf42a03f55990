"""Learn the digits 0 to 4, then teach a new head the digits 5 to 9 from a few rows, on the frozen base."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ggnet as gg
from ggnet import layers as L

gg.utils.set_random_seed(0)
digits = load_digits()
images, is_old = digits.images[..., None] / 16, digits.target < 5
x_few, x_test, y_few, y_test = train_test_split(
    images[~is_old], digits.target[~is_old] - 5, train_size=50, stratify=digits.target[~is_old], random_state=0
)

layers = [L.Conv2D(32, 3, activation="relu"), L.BatchNormalization(momentum=0.9), L.MaxPooling2D(), L.Flatten()]
base = gg.Sequential([gg.Input((8, 8, 1)), *layers], name="base")
first = gg.Sequential([base, L.Dense(5, "softmax")])
first.compile("adam", "sparse_categorical_crossentropy")
first.fit(images[is_old], digits.target[is_old], epochs=10, verbose=0)

model = gg.Sequential([base, L.Dense(5, "softmax", name="head")]).freeze("base")
model.compile(gg.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.summary()
before = base.get_weights()
model.fit(x_few, y_few, 10, epochs=30, verbose=0)
print(f"The base is unchanged: {all(map(np.array_equal, before, base.get_weights()))}")
print(f"Test accuracy with the frozen base: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")

# No new compile is needed. The batch normalisation stays frozen, because 50 rows give poor statistics.
model.unfreeze(layers[0])
model.optimizer.learning_rate = 1e-4
model.fit(x_few, y_few, 10, epochs=10, verbose=0)
print(f"Test accuracy after tuning the convolution too: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")
