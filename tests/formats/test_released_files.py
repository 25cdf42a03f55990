"""Files of version 1 of the format open, whole. `released/make.py` wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.layers.structure import walk
from tests.helpers import assert_close, assert_same


@pytest.fixture
def folder():
    return Path(__file__).with_name("released") / "version_1"


def opened(folder, name, backend="cpu"):
    expected = json.loads((folder / "expected.json").read_text())[name]
    x = [np.array(values) for values in expected.get("x", [])]
    return gg.load_model(folder / f"{name}.gguf", backend=backend), x, expected


def test_a_model_of_every_layer(folder, backend):
    model, x, expected = opened(folder, "plain", backend)
    assert_close(model.predict(x), np.array(expected["output"]))
    assert [layer.name for layer in model.layers if not layer.trainable] == ["part1"]
    assert len({type(layer) for layer in walk(model)}) > 50


def test_training_goes_on_from_the_optimizer_and_random_state(folder):
    model, x, expected = opened(folder, "optimizer")
    assert_close(model.predict(x), np.array(expected["output"]))
    assert (model.optimizer.iterations, list(model.history.history)) == (1, ["loss", "accuracy"])
    history = model.fit(x, expected["y"], 4, verbose=0)
    assert history.history["loss"] == pytest.approx([expected["next_loss"]], 1e-5)
    assert_close(model.get_weights(), [np.array(values) for values in expected["next_weights"]])


def test_weights_alone(folder):
    _, x, expected = opened(folder, "optimizer")
    model = gg.Sequential([gg.Input((4,)), L.Dense(6, "tanh"), L.BatchNormalization(), L.Dense(3, "softmax")])
    model.load_weights(folder / "weights.gguf")
    assert_close(model.predict(x), np.array(expected["output"]))


def test_a_formula(folder):
    model, _, expected = opened(folder, "formula")
    output = model.predict(gg.datasets.penguins().loc[expected["rows"]])
    assert list(output) == ["Adelie", "Chinstrap", "Gentoo"]
    assert_close(output.to_numpy(), np.array(expected["output"]))


def test_a_quantized_model_and_its_importance(folder):
    small, x, expected = opened(folder, "quantized")
    kinds = [kind for kind in gg.quantization_report(small)["type"] if kind != "f32"]
    assert (kinds, small.trainable_weights) == (["q8_0", "q4_0", "f16", "q4_k"], [])
    assert_close(small.predict(x), np.array(expected["output"]), 2e-2)
    assert_close(small.dequantize().predict(x), np.array(expected["output"]))

    model, saved = gg.load_model(folder / "float.gguf"), gg.Importance.load(folder / "importance.gguf")
    fresh = gg.importance(model, x, verbose=0)
    assert_same((saved + fresh).counts, (fresh + fresh).counts)
    assert_close(dict(saved), dict(fresh))
