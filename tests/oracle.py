"""Runs one script in ggnet and in Keras. A `build(K)` function gets either module as K."""

import keras
import numpy as np

import ggnet as gg
from tests.helpers import normal


def twins(build):
    """The same model in both, with the same weights. Biases and scales are moved off their defaults."""
    keras.utils.set_random_seed(0)
    ours, theirs = build(gg), build(keras)
    weights = [w + 0.1 * np.abs(normal(*w.shape, seed=index)) for index, w in enumerate(theirs.get_weights())]
    theirs.set_weights([w.astype(old.dtype) for w, old in zip(weights, theirs.get_weights(), strict=True)])
    for layer in theirs.layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    ours.set_weights(theirs.get_weights())
    return ours, theirs
