"""Freezing and padding masks, where layers are put together in the user's own way."""

import warnings
from typing import Annotated, Any

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from tests.helpers import assert_close, normal


class Holder(gg.Model):
    def call(self, x):
        return self.layers[0](x)


class Early(Holder):
    def __init__(self, inner, **kwargs):
        self.inner = inner
        super().__init__(**kwargs)


class Declared(Holder):
    inner: Annotated[Any, None] = None

    def __init__(self, inner, **kwargs):
        super().__init__(inner=inner, **kwargs)


class Appending(Holder):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.stack = []
        self.stack.append(inner)


class Building(Holder):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.by_name = {}

    def build(self, shape):
        self.by_name["inner"] = L.Dense(2)


HOLDERS = {cls.__name__: (cls, lambda: L.Dense(2)) for cls in (Early, Declared, Appending, Building, L.TimeDistributed)}
HOLDERS |= {"cells": (L.RNN, lambda: [L.GRUCell(2)]), "both ways": (L.Bidirectional, lambda: L.GRU(2))}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_layer_that_is_made_frozen_freezes_all_that_it_holds(name):
    cls, inner = HOLDERS[name]
    (layer := cls(inner(), trainable=False)).build((None, 3, 4))
    layer(gg.Input((3, 4)))
    assert layer.weights and not layer.trainable_weights
    layer.trainable = True
    assert layer.trainable_weights == layer.weights


def test_a_layer_that_is_only_copied_is_not_frozen():
    L.Bidirectional(pattern := L.GRU(2), trainable=False)
    assert pattern.trainable


def test_a_variable_that_cannot_train_says_so_when_it_alone_is_unfrozen():
    model = gg.Sequential([gg.Input((32,)), L.BatchNormalization(), L.Dense(2)])
    for variable, why in [
        (gg.Variable(1.0, trainable=False), "made with trainable=False"),
        (model.layers[0].moving_mean, "statistics"),
        (gg.quantize(model, "q8_0").layers[1].kernel, "quantized"),
    ]:
        with pytest.warns(UserWarning, match=f"stays frozen.*{why}"):
            variable.trainable = True
        assert not variable.trainable
    with warnings.catch_warnings(action="error"):
        assert len(model.freeze().unfreeze().trainable_weights) == 4


@pytest.mark.parametrize(
    "layer",
    [L.Reshape((3, 2)), L.Permute((1, 2)), L.ZeroPadding1D(0), L.Cropping1D(0), L.Lambda(lambda x: x)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_that_changes_nothing_warns_just_if_it_drops_the_mask(layer):
    embedded = L.Embedding(5, 2, mask_zero=True, weights=[table := normal(5, 2)])(ids := gg.Input((3,)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        y = layer(embedded)
    is_dropped = any("drops the padding mask" in str(one.message) for one in caught)
    assert is_dropped == (y._keras_mask is None)
    mean = gg.Model(ids, L.GlobalAveragePooling1D()(y)).predict(np.array([[1, 0, 0]]))[0]
    assert_close(mean, table[[1, 0, 0] if is_dropped else [1]].mean(0))


def test_a_convolutional_lstm_says_how_to_mask_whole_steps():
    with pytest.raises(errors.ShapeError, match=r"only whole steps.*TimeDistributed"):
        gg.Sequential([gg.Input((None, 4, 1)), L.Masking(), L.ConvLSTM1D(2, 2)])
    model = gg.Sequential([gg.Input((None, 4)), L.Masking(), L.TimeDistributed(L.Reshape((4, 1))), L.ConvLSTM1D(2, 2)])
    assert_close(model.predict(np.pad(x := normal(2, 2, 4), [(0, 0), (0, 1), (0, 0)])), model.predict(x))
