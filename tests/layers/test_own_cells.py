"""`RNN` with a user's cell, `stateful=True`, and `Lambda`."""

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, normal
from tests.models.subclassed import LeakyCell

X = normal(4, 12, 3)


def test_a_cell_is_traced_once_whatever_the_length():
    calls = []

    class Counted(LeakyCell):
        def call(self, inputs, states):
            calls.append(None)
            return super().call(inputs, states)

    model = gg.Sequential([gg.Input((None, 3)), L.RNN(Counted(2))])
    calls.clear()
    model.predict(normal(1, 300, 3))
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["SimpleRNN", "LSTM", "GRU"])
def test_a_cell_by_itself_takes_the_steps_of_its_layer(name):
    layer, cell = getattr(L, name)(5), getattr(L, f"{name}Cell")(5)
    expected, states = layer(X), cell.get_initial_state(4)
    cell.build((None, 3))
    cell.set_weights(layer.get_weights())
    for step in range(12):
        output, states = cell(X[:, step], states)
    assert_close(output, expected)


def test_padding_changes_nothing_for_a_cell_of_one_s_own():
    model = gg.Sequential([gg.Input((None, 3)), L.Masking(), L.Bidirectional(L.RNN(LeakyCell(4)))])
    assert len(model.weights) == 6
    assert_close(model.predict(np.insert(X, [0, 5, 12], 0, 1)), model.predict(X))


@pytest.mark.parametrize("make", [L.LSTM, lambda units, **options: L.RNN(LeakyCell(units), **options)])
def test_a_stateful_layer_goes_on_until_it_is_reset(make, backend):
    model = gg.Sequential([gg.Input((None, 3)), layer := make(2, stateful=True)]).to(backend)
    whole = model.predict(X)
    assert_same(layer.states[0].numpy(), whole)
    layer.reset_states()
    model.predict(X[:, :5]), model(X[:, 5:7])
    assert_close(model.predict(X[:, 7:]), whole)


def halved(x, by=2):
    return x / by


def test_a_lambda_is_saved_by_name(tmp_path):
    x = gg.Input((12, 3))
    ends = [L.Lambda(halved, arguments={"by": 4})(x), L.Lambda(lambda pair: pair[0] * pair[1])([x, x])]
    (model := gg.Model(x, ends)).save(path := tmp_path / "m.gguf")
    assert halved.__code__.co_code not in path.read_bytes()
    with pytest.raises(errors.ArgumentError, match=r"custom_objects={'(halved|<lambda>)'"):
        gg.load_model(path)
    loaded = gg.load_model(path, {"halved": halved, "<lambda>": model.layers[-1].function})
    assert_same(loaded.predict(X), [X / 4, X * X])


def test_a_lambda_gets_the_mask_and_the_mode_if_it_asks():
    def counts(x, mask, training):
        return ops.sum(mask, 1) + training

    model, x = gg.Sequential([L.Masking(), L.Lambda(counts)]), np.insert(X, 3, 0, 1)
    assert (model(x).tolist(), model(x, training=True).tolist()) == ([12] * 4, [13] * 4)


def test_a_lambda_warns_of_weights_that_it_does_not_hold():
    dense = L.Dense(2)
    with pytest.warns(UserWarning, match="neither trained nor saved"):
        L.Lambda(lambda x: dense(x))(gg.Input((3,)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: L.RNN(L.Dense(2)), "state_size"),
        (lambda: L.RNN([]), "at least one cell"),
        (lambda: L.RNN(L.GRUCell(2))(X[0]), "at least 3 axes"),
        (lambda: L.RNN(LeakyCell(2))(X, initial_state=[X[:, 0]]), "`initial_state` must"),
        (lambda: L.RNN(type("Own", (LeakyCell,), {"call": lambda self, x, states: x})(2))(X), r"\(output, states\)"),
        (lambda: L.RNN(type("Own", (LeakyCell,), {"call": lambda self, x, states: (x, x)})(2))(X), "new states"),
        (lambda: L.GatedDeltaNet(2, 4, num_value_heads=3), "multiple of"),
        (lambda: ops.gated_delta(X, X, X, X, X), "key heads"),
        (lambda: ops.scan(print, 0.0, gg.Input((3,))), "`call` of a layer"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(gg.GgnetError, match=message):
        mistake()
