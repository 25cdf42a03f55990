"""A small residual CNN on scikit-learn's digits."""

from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import ggnet as gg
from ggnet import layers as L


def convolve(x):
    return x >> L.Conv2D(24, 3, padding="same", use_bias=False) >> L.BatchNormalization(momentum=0.9)


def residual_block(x):
    return x + convolve(convolve(x) >> L.ReLU()) >> L.ReLU()


gg.utils.set_random_seed(0)
pixels, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(pixels / 16, labels, random_state=0)

x = gg.Input((64,))
h = residual_block(convolve(x >> L.Reshape((8, 8, 1))) >> L.ReLU())
h = residual_block(h >> L.MaxPooling2D())
model = gg.Model(x, h >> L.GlobalAveragePooling2D() >> L.Dense(10, "softmax"))
model.compile(
    gg.optimizers.Adam(gg.optimizers.schedules.CosineDecay(0.005, 15 * 43)), "sparse_categorical_crossentropy"
)
model.fit(x_train, y_train, epochs=15, verbose=0)

print("Test accuracy")
print(f"Residual CNN: {(model.predict_classes(x_test) == y_test).mean():.3f}")
baseline = LogisticRegression(max_iter=1000).fit(x_train, y_train)
print(f"Baseline, logistic regression: {baseline.score(x_test, y_test):.3f}")
