"""Every layer that Keras has, from the same weights: shapes, outputs, losses and trained weights.

On the tuned path. `test_contract.py` holds the others to that one.
"""

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet.base import tree
from ggnet.layers.structure import walk
from tests.helpers import assert_close, normal
from tests.layers.cases import CLASSES, ROWS, WITH_KERAS
from tests.oracle import twins

pytestmark = pytest.mark.slow


def train(K, model, x, **options):
    before = tree.leaves(model.predict(x, verbose=0))
    y = [normal(*output.shape, seed=9) for output in before]
    model.compile(K.optimizers.SGD(0.05, momentum=0.9), ["mse"] * len(y), **options)
    history = model.fit(x, y if len(y) > 1 else y[0], ROWS, epochs=3, shuffle=False, verbose=0)
    return before, np.array(history.history["loss"]), model.get_weights()


@pytest.mark.parametrize("name", WITH_KERAS)
def test_layer(name):
    (model, twin), x = twins(WITH_KERAS[name].build), WITH_KERAS[name].inputs()
    results = train(keras, twin, x if len(x) > 1 else x[0])
    assert [y.shape for y in model.outputs] == [(None, *y.shape[1:]) for y in results[0]]
    for ours, theirs in zip(train(gg, model, x, backend="cpu"), results, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_every_layer_that_keras_has_is_compared():
    used = {type(inner).__name__ for case in WITH_KERAS.values() for inner in walk(case.build(gg))}
    assert {cls.__name__ for cls in CLASSES if hasattr(keras.layers, cls.__name__)} <= used


@pytest.mark.parametrize("axis", [-1, None, (1, 2)])
def test_adapt(axis):
    x = normal(50, 3, 4) * 3 + 10
    ours, theirs = gg.layers.Normalization(axis), keras.layers.Normalization(axis)
    ours.adapt(x)
    theirs.adapt(x)
    assert_close(ours(x), np.asarray(theirs(x)), 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda L: L.Dense(300),
        lambda L: L.Conv1D(100, 3),
        lambda L: L.Conv1DTranspose(100, 3),
        lambda L: L.LSTM(60),
        lambda L: L.GRU(60),
        lambda L: L.Embedding(300, 50),
        lambda L: L.BatchNormalization(),
        lambda L: L.MultiHeadAttention(4, 40),
    ],
)
def test_initial_weights_have_the_same_distribution(make):
    layers = make(gg.layers), make(keras.layers)
    for K, layer in zip((gg, keras), layers, strict=True):
        x = K.Input((5, 80))
        layer(*[x] * (1 + ("attention" in layer.name)))
    assert [w.name for w in layers[0].weights] == [w.name for w in layers[1].weights]
    for ours, theirs in zip(*(layer.get_weights() for layer in layers), strict=True):
        assert (ours.std(), np.median(np.abs(ours))) == pytest.approx(
            (theirs.std(), np.median(np.abs(theirs))), rel=0.05
        )
