import copy
import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, integers, mlp, normal

X, Y = normal(12, 6), normal(12, 3, seed=1)


def test_the_pipe_makes_a_new_model_that_shares_layers():
    base = gg.Sequential() >> L.Dense(4, "relu")
    one, other = base >> L.Dense(3), base >> L.Dense(2)
    assert (len(base.layers), base.built) == (1, False)
    one.compile("adam", "mse")
    before = other.predict(X)
    one.fit(X, Y, verbose=0)
    kernel, bias, *head = other.get_weights()
    assert_close(other.predict(X), np.maximum(X @ kernel + bias, 0) @ head[0] + head[1])
    assert (other.predict(X) != before).any()


def test_sequential_grows_and_shrinks():
    model = gg.Sequential()
    model.add(L.Dense(4, input_shape=(6,)))
    hidden = model.predict(X)
    model.add(L.Dense(2))
    assert model.predict(X).shape == (12, 2)
    assert (model.input_shape, model.output_shape, model.count_params()) == ((None, 6), (None, 2), 38)
    model.pop()
    assert_same(model.predict(X), hidden)


def test_layers_and_models_can_be_called_on_arrays():
    model = mlp()
    assert_close(model(X), model.predict(X))
    assert_close(X >> model.layers[0] >> model.layers[1], model.predict(X))
    assert_close(L.Add()([X, X]), 2 * X)


def test_predict_classes():
    model = mlp()
    assert model.predict_classes(X).tolist() == model.predict(X).argmax(1).tolist()
    single = mlp(outputs=1, activation="sigmoid")
    assert single.predict_classes(X).tolist() == (single.predict(X)[:, 0] > 0.5).tolist()


def test_predictions_and_weights_are_copies():
    model = mlp()
    first, expected = model.predict(X), model.predict(X).copy()
    model.get_weights()[0][:] = model.named_weights()["head/kernel"][:] = 0
    model.predict(-X)
    assert_same([first, model.predict(X)], [expected, expected])


def test_set_weights_is_all_or_nothing():
    model = mlp()
    before = model.get_weights()
    zeros = [0 * w for w in before]
    for bad, message in [
        (zeros[:3], "4 weights, got 3"),
        ([*zeros[:3], np.zeros(4)], r"'head/bias' has shape \(3,\), got \(4,\)"),
        ([*zeros[:3], [np.nan] * 3], "NaN"),
    ]:
        with pytest.raises(gg.GgnetError, match=message):
            model.set_weights(bad)
    assert_same(model.get_weights(), before)


def test_changing_a_layer_takes_effect():
    model = mlp()
    before = model.predict(X)
    model.get_layer("head").activation = "relu"
    assert_same(model.predict(X), np.maximum(before, 0))


def shared_twice():
    shared, x = L.Dense(6, name="shared", use_bias=False), gg.Input((6,))
    model = gg.Model(x, x >> shared >> gg.Sequential([shared], name="inner"))
    model.compile(gg.optimizers.SGD(0.1, weight_decay=0.5), "mse")
    return model


def reloaded(model, folder):
    model.save(folder / "m.gguf")
    return gg.load_model(folder / "m.gguf")


@pytest.mark.parametrize(
    "duplicate", [lambda m, _: m, reloaded, lambda m, _: copy.deepcopy(m), lambda m, _: pickle.loads(pickle.dumps(m))]
)
def test_a_shared_layer_stays_one_layer(duplicate, tmp_path, backend):
    model = duplicate(shared_twice(), tmp_path).to(backend)
    assert model.get_layer("shared") is model.get_layer("inner").layers[0]
    (w,) = model.get_weights()
    g = 2 * (X @ w @ w - X) / X.size
    gg.Trainer(model).step(X, X)
    assert_close(model.get_weights(), [0.95 * w - 0.1 * ((X @ w).T @ g + X.T @ g @ w.T)])


def two_by_two():
    a, b = gg.Input((6,), name="a"), gg.Input((6,), name="b")
    h = L.Dense(4)(a - 2 * b)
    return gg.Model([a, b], [L.Dense(3, name="left")(h), L.Dense(3, name="right")(h)])


def test_inputs_and_outputs_are_matched_by_name():
    model = two_by_two()
    model.compile("adam", {"right": "mae", "left": "mse"}, {"right": 2}, {"left": "mae"})
    left, right = model.predict([X, -X])
    assert_same(model.predict({"b": -X, "a": X}), [left, right])
    losses = np.mean((left - Y) ** 2), np.mean(np.abs(right + Y))
    logs = model.evaluate({"b": -X, "a": X}, {"right": -Y, "left": Y}, verbose=0, return_dict=True)
    expected = {
        "loss": losses[0] + 2 * losses[1],
        "left_loss": losses[0],
        "right_loss": losses[1],
        "left_mae": np.mean(np.abs(left - Y)),
    }
    assert logs == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-5)
    history = model.fit([X, -X], [Y, -Y], epochs=3, verbose=0).history
    assert all(history[name][-1] < history[name][0] for name in ("left_loss", "right_loss"))
    for call, message in [
        (lambda: model.predict({"a": X}), "lacks the key 'b'"),
        (lambda: model.predict({"a": X, "c": X}), "key 'c'"),
        (lambda: model.predict(X), "list of 2"),
        (lambda: model.fit([X, X], {"left": Y}), "lacks the key 'right'"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            call()
    with pytest.warns(UserWarning, match="lacks the key 'right'"):
        model.compile("adam", {"left": "mse"})
    expected = np.mean((model.predict([X, X])[0] - Y) ** 2)
    assert model.evaluate([X, X], [Y, Y], verbose=0, return_dict=True)["loss"] == pytest.approx(expected, rel=1e-5)


def test_targets_beside_added_losses_alone_only_warn():
    model = gg.Sequential([gg.Input((6,)), L.ActivityRegularization(l2=1.0)])
    model.compile("adam")
    with pytest.warns(UserWarning, match="no use for `y`"):
        assert model.evaluate(X, X, verbose=0) == pytest.approx(np.square(X).sum(1).mean(), rel=1e-5)


def test_results_have_what_programs_use_of_a_tensor():
    embedding = L.Embedding(5, 2, mask_zero=True)
    y = embedding(np.array([[3, 0]]))
    assert y._keras_mask.numpy().tolist() == [[True, False]] and L.Dense(1)(X)._keras_mask is None
    assert embedding.compute_mask(np.array([[3, 0]])).numpy().tolist() == [[True, False]]
    assert embedding(gg.Input((4,)))._keras_mask.shape == (None, 4)
    best = gg.ops.argmax(np.array([[0.0, 1.0]]), -1)[0]
    assert {1: "b"}[best] == {1: "b"}[best.numpy()] == "b" and type(y.sum().numpy()) is np.float32
    assert type(pickle.loads(pickle.dumps(y[0, 0, 0]))) is np.float32


def test_dicts_of_tensors_and_an_output_without_a_loss(tmp_path):
    inner = two_by_two()
    p, q = gg.Input((6,)), gg.Input((6,))
    left, right = inner({"b": q, "a": p})
    model = gg.Model({"q": q, "p": p}, {"z": left, "spare": right})
    model.compile("adam", {"z": "mse", "spare": None})
    model.fit({"p": X, "q": -X}, {"z": Y}, verbose=0)
    result = reloaded(model, tmp_path).predict({"p": X, "q": -X})
    assert_same([result["z"], result["spare"]], inner.predict([X, -X]))


@pytest.mark.parametrize("duplicate", [lambda m, _: m, reloaded, lambda m, _: copy.deepcopy(m)])
def test_models_cut_from_the_middle(duplicate, tmp_path):
    model = duplicate(mlp(L.Dense(5, name="middle")), tmp_path)
    cut = model.get_layer("middle").output
    front, back = gg.Model(model.inputs, cut), gg.Model(cut, model.output)
    assert_same(reloaded(back, tmp_path).predict(front.predict(X)), model.predict(X))
    assert list(back.named_weights()) == ["head/kernel", "head/bias"]


def test_a_free_length(backend):
    x = gg.Input((None, 4))
    h = (
        x
        >> L.Conv1D(4, 3, padding="causal")
        >> L.PositionalEmbedding(9)
        >> L.TransformerBlock(2, causal=True, rope=True)
    )
    model = gg.Model(x, h >> L.LSTM(2, return_sequences=True)).to(backend)
    assert model.output_shape == (None, None, 2)
    data = normal(3, 10, 4)
    assert_close(model.predict(data[:, :5]), model.predict(data[:, :9])[:, :5])
    with pytest.raises(errors.ShapeError, match="only 9 positions"):
        model.predict(data)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(0, 5)), min_size=1, max_size=7),
    st.booleans(),
)
def test_layers_come_in_the_order_of_keras(edges, as_dict):
    def build(K):
        tensors = [K.Input((2,), name=name) for name in "ba"]
        shared = K.layers.Dense(2, name="shared")
        for index, (first, second, kind) in enumerate(edges):
            a, b = tensors[first % len(tensors)], tensors[second % len(tensors)]
            makers = [
                lambda a=a: shared(a),
                lambda a=a, b=b: a + b,
                lambda a=a, b=b, i=index: K.layers.Add(name=f"m{i}")([a, b]),
            ]
            tensors.append(makers[kind]() if kind < 3 else K.layers.Dense(2, name=f"d{index}")(a))
        outputs = [K.layers.Add(name="all")([tensors[-1], *tensors[:2]]), tensors[2 + len(edges) // 2]]
        return K.Model(tensors[:2], dict(zip("yx", outputs, strict=True)) if as_dict else outputs)

    assert [layer.name for layer in build(gg).layers] == [layer.name for layer in build(keras).layers]


def test_a_deep_model_can_be_copied():
    x = h = gg.Input((2,))
    for _ in range(600):
        h = h + 1
    assert_same(copy.deepcopy(gg.Model(x, h)).predict(np.zeros((1, 2))), np.full((1, 2), 600))


def test_a_dropped_model_frees_its_memory_without_the_collector():
    gc.disable()
    try:
        model = mlp(L.BatchNormalization(), L.Dropout(0.1))
        model.fit(X, Y, verbose=0)
        weight = weakref.ref(model.weights[0].storage.buffer)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_summary():
    lines = []
    model = mlp(L.BatchNormalization(name="norm")).freeze("hidden")
    model.summary(print_fn=lines.append)
    rows = [line.split() for line in lines]
    assert ["hidden", "(Dense)", "(None,", "8)", "56", "frozen"] in rows
    assert ["norm", "(BatchNormalization)", "(None,", "8)", "32"] in rows
    assert lines[-4:] == [
        "Total params: 115 (460 B)",
        "Trainable params: 43",
        "Non-trainable params: 72",
        "Backend: cpu",
    ]


def dense_for_six():
    layer = L.Dense(3, name="six")
    layer(gg.Input((6,)))
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense_for_six()(gg.Input((5,))), r"Dense 'six'.*\(None, 5\).*\(None, 6\)"),
        (lambda: L.Add(name="sum")([gg.Input((2,)), gg.Input((3,))]), r"Add 'sum'.*\(None, 2\) and \(None, 3\)"),
        (lambda: L.Conv2D(1, 5, name="c")(gg.Input((4, 4, 1))), r"Conv2D 'c'.*\(5, 5\) is larger.*\(4, 4\)"),
        (lambda: L.MaxPooling1D(5)(gg.Input((4, 1))), "larger than its input"),
        (lambda: L.LSTM(2)(gg.Input((4,))), "needs 3 axes"),
        (lambda: L.LSTM(2)(gg.Input((4, 1)), initial_state=gg.Input((2,))), "must be 2 of shape"),
        (lambda: L.Dense(2)(gg.Input((None,))), "must be known"),
        (lambda: L.Reshape((4,))(gg.Input((6,))), "Cannot reshape"),
        (lambda: L.TransformerBlock(3)(gg.Input((2, 8))), "num_heads=3 does not divide its width of 8"),
        (lambda: L.MultiHeadAttention(2, 2)(gg.Input((2, 8))), "missing a required argument: 'value'"),
        (lambda: L.PositionalEmbedding()(gg.Input((None, 8))), "give `max_length`"),
        (lambda: L.Dense(2)([gg.Input((2,)), gg.Input((2,))]), "takes one tensor"),
        (lambda: L.Add()(gg.Input((2,))), "takes a list"),
        (lambda: gg.Model(gg.Input((2,)), gg.Input((2,), name="lost") >> L.Dense(1)), "disconnected.*'lost'"),
        (lambda: mlp(L.Dense(2, name="head")), "'head' is used by two layers"),
        (lambda: gg.Model(x := gg.Input((2,), name="a"), L.Dense(1, name="a")(x)), "'a' is used by two layers"),
        (lambda: gg.Model(X, X), "symbolic tensor"),
        (lambda: gg.Sequential([L.Dense]), "Call the class"),
        (lambda: gg.Sequential([L.Dense(1)]).count_params(), "not built"),
        (lambda: L.Dense(1) >> L.Dense(1), "pipe starts"),
        (lambda: L.Dense(0), "`units` must be an integer of at least 1, got 0"),
        (lambda: L.Dense(1, "rellu"), "Did you mean 'relu'"),
        (lambda: L.Dense(1, name="a/b"), "free of"),
        (lambda: L.Dense(1, name=X), "`name` must be a non-empty string"),
        (lambda: gg.Sequential(X), "must be a list of layers"),
        (lambda: L.BatchNormalization()(gg.Input((2, 2)), mask=()), "empty shape"),
        (lambda: L.Multiply()([gg.Input((2,))] * 2, mask=1), "one for each input"),
        (lambda: L.MultiHeadAttention(1, 2)(x := gg.Input((2, 2)), x, 1), "the same length"),
        (lambda: L.MultiHeadAttention(1, 2)(x := gg.Input((2, 2)), x, use_causal_mask=X), "True or False"),
        (lambda: L.Dropout(1), "below 1"),
        (lambda: L.Conv2D(1, 3, data_format="NCHW"), "channels_last"),
        (lambda: L.Conv2D(1, 3, 2, dilation_rate=2), "both exceed 1"),
        (lambda: gg.Input(6), "list or tuple"),
        (lambda: bool(gg.Input((1,)) > 0), "no truth value"),
        (lambda: np.asarray(gg.Input((1,))), "gg.ops"),
        (lambda: L.Dense(10**7)(gg.Input((10**7,))), "needs 800 TB"),
        (lambda: mlp().get_layer("haed"), "Did you mean 'head'"),
    ],
)
def test_mistakes_get_their_own_message(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call()


class Gated(L.Layer):
    """Written as in Keras."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units, self.gate = units, L.Dense(units, "sigmoid")

    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(input_shape[-1], self.units), initializer="he_normal", name="kernel")
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False, name="calls")

    def call(self, inputs, training=False):
        if training:
            self.calls.assign(self.calls + 1)
        y = ops.matmul(inputs, self.kernel) * self.gate(inputs)
        self.add_loss(0.1 * ops.mean(ops.square(y)))
        return y


class Pinball(gg.losses.Loss):
    def __init__(self, quantile):
        super().__init__()
        self.quantile = quantile

    def call(self, y_true, y_pred):
        error = y_true - y_pred
        return ops.mean(ops.maximum(self.quantile * error, (self.quantile - 1) * error), axis=-1)


def test_own_layers_and_losses_train_and_load(backend, tmp_path):
    model = gg.Sequential([gg.Input((6,)), Gated(3, name="gated")])
    model.compile("adam", Pinball(0.8), backend=backend)
    kernel, _, gate, _ = model.get_weights()
    y = X @ kernel / (1 + np.exp(-X @ gate))
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(
        np.mean(np.maximum(0.8 * (Y - y), 0.2 * (y - Y))) + 0.1 * np.mean(y**2), rel=1e-5
    )
    losses = model.fit(X, Y, epochs=4, verbose=0).history["loss"]
    assert losses == sorted(losses, reverse=True)
    assert model.named_weights()["gated/calls"] == 4
    model.save(tmp_path / "m.gguf")
    with pytest.raises(errors.ArgumentError, match=r"custom_objects=\{'Gated'"):
        gg.load_model(tmp_path / "m.gguf")
    loaded = gg.load_model(tmp_path / "m.gguf", {"Gated": Gated, "Pinball": Pinball}, backend=backend)
    assert list(loaded.named_weights()) == list(model.named_weights())
    assert loaded.evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)


def test_to_categorical():
    labels = integers(4, 5, 2)
    assert_same(gg.utils.to_categorical(labels, 6), np.eye(6)[labels])
    with pytest.raises(errors.DataError, match="row 1 has 7"):
        gg.utils.to_categorical([0, 7], 3)


def test_errors_list_inputs_whose_keys_are_numbers():
    a, b = gg.Input((6,)), gg.Input((6,))
    model = gg.Model({1: a, 2: b}, a + b)
    for x in ({1: X}, X):
        with pytest.raises(gg.errors.ArgumentError, match="1, 2"):
            model.predict(x)
