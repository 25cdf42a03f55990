"""What stands at a padded step does not reach a real one, or the layer warns that it does."""

import warnings

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from tests.helpers import assert_close, relative

LAYERS = [
    *(L.Activation("softmax"), L.BatchNormalization(), L.Conv1D(2, 1), L.Dense(2), L.ELU(), L.Identity()),
    *(L.GRU(2, return_sequences=True), L.GroupNormalization(2), L.PositionalEmbedding(), L.TransformerBlock(2)),
    *(cls(axis) for cls in (L.LayerNormalization, L.RMSNormalization, L.Softmax) for axis in (-1, 1, (1, 2))),
    *map(L.TimeDistributed, (L.BatchNormalization(), L.Dense(2))),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_layer_warns_just_if_padding_changes_its_result(layer):
    table, ids = L.Embedding(4, 4, "he_normal", mask_zero=True), np.array([[1, 2, 3, 0, 0], [2, 2, 0, 0, 0]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = gg.Sequential([gg.Input((5,)), table, layer, L.GlobalAveragePooling1D()])
    before = model(ids, training=True)
    table.embeddings.assign_add(np.outer([1, 0, 0, 0], [3, 1, -2, 5]))
    assert len(caught) == (relative(model(ids, training=True), before) > 1e-5)


@pytest.mark.parametrize("cell", [L.SimpleRNN, L.GRU, L.LSTM])
@pytest.mark.parametrize("wrap", [lambda layer: layer, L.Bidirectional])
def test_a_mask_is_reversed_with_the_outputs(cell, wrap, backend):
    reader = wrap(cell(3, go_backwards=True, return_sequences=True))
    model = gg.Sequential([gg.Input((None,)), L.Embedding(3, 4, mask_zero=True), reader, L.GlobalAveragePooling1D()])
    bare = model.to(backend).predict([[1, 2]])
    assert_close(model.predict([[1, 2, 0, 0], [0, 0, 1, 2], [0, 1, 0, 2]]), np.repeat(bare, 3, 0))
