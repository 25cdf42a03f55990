"""Inputs and outputs in lists and dicts inside each other."""

import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet.base import tree
from tests.helpers import assert_close, assert_same, normal

X = {"tags": normal(12, 2), "pair": [normal(12, 3, seed=1), normal(12, 3, seed=2)]}
Y = {"whole": normal(12, 1, seed=3), "parts": {"b": normal(12, 2, seed=4), "a": normal(12, 2, seed=5)}}


def build(K):
    left, right, tags = K.Input((3,)), K.Input((3,)), K.Input((2,))
    joined = K.layers.Concatenate()([left, 2 * right, tags])
    a, b, whole = (K.layers.Dense(units)(joined) for units in (2, 2, 1))
    model = K.Model({"tags": tags, "pair": [left, right]}, {"whole": whole, "parts": {"b": b, "a": a}})
    model.compile(K.optimizers.SGD(0.1), {"whole": "mse", "parts": {"b": "mae", "a": "mse"}})
    return model


def flat(outputs):
    return [np.asarray(x) for x in tree.leaves(tree.with_sorted_keys(outputs))]


@pytest.mark.slow
def test_they_train_and_predict_as_in_keras(backend):
    from tests.oracle import twins

    ours, theirs = twins(build)
    logs = [model.fit(X, Y, batch_size=5, shuffle=False, verbose=0).history for model in (ours.to(backend), theirs)]
    assert_close(logs[0]["loss"], logs[1]["loss"])
    assert tree.outline(ours.predict(X)) == tree.outline(theirs.predict(X, verbose=0))
    assert_close(flat(ours.predict(X)), flat(theirs.predict(X, verbose=0)))


@pytest.mark.filterwarnings("error")
def test_every_entry_point_and_copy_takes_them(tmp_path):
    model = build(gg)
    model.fit(X, Y, validation_split=0.25, verbose=0)
    model.save(tmp_path / "model.gguf")
    expected = flat(model.predict(X))
    for copy in (gg.load_model(tmp_path / "model.gguf"), pickle.loads(pickle.dumps(model))):
        assert_same(flat(copy.predict(X)), expected)
        assert copy.evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)
    outer = gg.Model(
        ends := [gg.Input((3,)), gg.Input((3,)), gg.Input((2,))], model({"pair": ends[:2], "tags": ends[2]})
    )
    for outputs in (model(X), model.predict(lambda: [(X, Y)]), outer.predict([*X["pair"], X["tags"]])):
        assert_close(flat(outputs), expected)
    assert model.metrics_names == ["loss", "parts_a_loss", "parts_b_loss", "whole_loss"]


def test_a_subclass_takes_them():
    class Sum(gg.Model):
        def call(self, x):
            return {"sums": [x["pair"][0] + x["pair"][1], x["tags"]]}

    assert_close(Sum().predict(X)["sums"], [X["pair"][0] + X["pair"][1], X["tags"]])


def test_other_nesting_is_refused_with_the_right_one():
    with pytest.raises(gg.errors.ArgumentError, match=r"nested as the model's inputs are: \{'pair': \['pair_0'"):
        build(gg).predict({"tags": X["tags"], "pair": X["pair"][:1]})


def test_a_key_that_is_no_input_warns_if_none_is_missing():
    model = gg.Model(x := gg.Input((2,), name="tags"), 2 * x)
    with pytest.warns(UserWarning, match="unused: .'id'"):
        assert_close(model.predict({"tags": X["tags"], "id": np.arange(12)}), 2 * X["tags"])
