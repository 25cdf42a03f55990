"""What a program does with each kept pickle: predict, train on, and read the weights. Pickles name this module."""

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.base import tree
from tests.helpers import integers, normal

PENGUINS = gg.datasets.penguins().dropna()
MEASURES = PENGUINS[["bill_length_mm", "flipper_length_mm"]]
STEPS = normal(3, 5, 2)
PADDED = normal(8, 3, 2) * (integers(3, 8, 3, 1) > 0), normal(8, 3, 1, seed=1)
WORDS = [integers(6, 9, 5), normal(9, 2, 4)]


class Gate(L.Layer):
    def __init__(self, sharpness, **kwargs):
        super().__init__(**kwargs)
        self.sharpness = sharpness

    def build(self, input_shape):
        self.inner = L.Dense(input_shape[-1], name="inner")

    def call(self, x):
        return x * ops.sigmoid(self.sharpness * self.inner(x))


def pinball(y_true, y_pred):
    return ops.mean(ops.maximum(0.8 * (y_true - y_pred), 0.2 * (y_pred - y_true)), -1)


def train_branching(model):
    model.fit(WORDS, [integers(3, 9), normal(9)], 4, verbose=0)


def sequential(model):
    yield model.predict(normal(12, 4))
    model.fit(normal(12, 4), integers(3, 12), 4, verbose=0)
    yield model.get_weights()


def branching(model):
    yield model.predict(WORDS)
    train_branching(model)
    yield model.get_weights()


def frame(model):
    yield model.predict(PENGUINS[::100]).to_numpy()
    model.fit(PENGUINS, verbose=0)
    yield model.get_weights()


def quantized(model):
    # In float32, because each path rounds a quantized product's inputs in its own way.
    ids, kept = integers(5, 3, 6), gg.Trainer(model).snapshot()
    yield np.array([weight.trainable for weight in model.weights])
    yield kept.dequantize().predict(ids)
    model.fit(ids, normal(3, 4), verbose=0)
    yield model.get_layer("head").get_weights()


def classifier(estimator):
    yield estimator.predict_proba(MEASURES[::100])
    yield estimator.fit(MEASURES, PENGUINS["species"]).model_.get_weights()


def regressor(estimator):
    yield estimator.predict(MEASURES[::100])
    yield estimator.fit(MEASURES, PENGUINS["body_mass_g"]).model_.get_weights()


def layer(lstm):
    yield lstm(STEPS)
    model = gg.Sequential([gg.Input(STEPS.shape[1:]), lstm])
    model.compile(gg.optimizers.SGD(0.5), "mse")
    model.fit(STEPS, normal(3, 5, 3), shuffle=False, verbose=0)
    yield lstm.get_weights()


def every_layer(model):
    yield model.predict([np.ones((1, *(size or 8 for size in x.shape[1:]))) for x in model.inputs])


def stream(opened):
    yield opened.feed(STEPS)


def midway(model):
    history = model.fit(*PADDED, 2, 3, 0, initial_epoch=model.history.next_epoch)
    yield np.array(history.history["loss"])
    yield model.get_weights()


frame_own_loss = frame


def results(name, value):
    return tree.leaves(list(globals()[name](value)))
