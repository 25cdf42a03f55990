"""`gg.ops` as Keras programs use it: on arrays, for sizes, on symbolic tensors, and in files."""

import copy
import pickle

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.base import tree
from tests.helpers import assert_close, assert_same, normal, python

X = np.float32([[3, 0, 1, 3], [0, 2, 2, 1]])


def public(module):
    return {name for name in dir(module) if not name.startswith("_")}


def test_the_names_and_their_namespaces_are_those_of_keras():
    lacking = "eig eigh gcd lcm lstsq matrix_rank nextafter pinv polar svd vectorize view view_as_complex view_as_real"
    assert public(keras.ops) - public(ops) == set(lacking.split())
    for name in ("nn", "numpy", "linalg"):
        assert public(getattr(ops, name)) == public(getattr(keras.ops, name)) - set(lacking.split())
        assert all(getattr(getattr(ops, name), one) is getattr(ops, one) for one in public(getattr(ops, name)))
    assert all(public(getattr(keras, name)) <= public(getattr(gg, name)) for name in ("activations", "random"))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: [m.nonzero(X), m.where(X > 2), m.nonzero(X * 0)],
        lambda m: [
            m.bincount(np.int32(X[0])),
            m.bincount(np.int32(X[0]), X[1], 6),
            m.bincount(np.int32(X), minlength=4),
        ],
        lambda m: [m.unique(X), m.unique(X[0], True, True, True, True), m.unique(X, axis=1, return_counts=True)],
        lambda m: [m.unique(X, size=2), m.unique(X, size=6, fill_value=-1, return_counts=True), m.unique(X, size=6)],
        lambda m: m.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (np.int32(0), X)),
        lambda m: m.while_loop(lambda x: m.sum(x) < 1e9, lambda x: x * 2, X, 4),
        lambda m: [
            m.arange(4),
            m.arange(4.0),
            m.arange(4, dtype="float32"),
            m.arange(1, 4, None),
            m.arange(m.argmax(X[1])),
        ],
        lambda m: [m.convert_to_tensor([1, 2]), m.greater(X, 1), m.isnan(X), ~m.less(X, 2) & m.less(X, 3), m.zeros(())],
        lambda m: [m.convert_to_tensor(X)[m.greater(X, 1)], m.convert_to_tensor(X)[m.arange(2), m.argmax(X, 1)]],
    ],
)
def test_arrays_come_out_with_the_values_and_types_of_keras(call):
    ours, theirs = ([m.convert_to_numpy(y) for y in tree.leaves(call(m))] for m in (ops, keras.ops))
    assert [y.dtype for y in ours] == [y.dtype for y in theirs]
    assert_same(ours, theirs)


def test_questions_about_a_tensor():
    for x in (X, X.tolist(), ops.abs(X), gg.Variable(X)):
        assert (ops.shape(x), ops.ndim(x), ops.size(x)) == ((2, 4), 2, 8)
    symbol = gg.Input((3,), dtype="int32")
    assert (ops.shape(symbol), ops.size(symbol)) == ((None, 3), None)
    assert [ops.dtype(x) for x in (X, symbol, ops.less(X, 1))] == ["float32", "int32", "bool"]
    assert [ops.is_tensor(x) for x in (X, symbol, ops.abs(X), 1)] == [False, True, True, False]


def test_a_result_is_still_an_array():
    y = ops.greater(X, 1)
    assert y.dtype == np.float32
    assert type((y + 1)[0].numpy()) is type(pickle.loads(pickle.dumps(y))) is np.ndarray
    assert all(isinstance(number, np.float32) for number in (y.sum(), ops.sum(X) + 1, y[0, 0]))
    assert repr(y) == repr((X > 1).astype(np.float32))
    assert X[1][ops.argmax(X[1])] == [5, 2][ops.argmin(X[0])] == 2
    assert_same(L.Dense(2, kernel_initializer="ones")(X).numpy(), np.float32([[7, 7], [5, 5]]))
    y[...] -= 0.5
    assert_same(y.numpy(), (X > 1) - 0.5)


def test_sizes_may_be_computed_with_ops(backend):
    def function(x):
        counts = ops.concatenate([ops.expand_dims(ops.shape(x)[0], -1), ops.convert_to_tensor([1])], 0)
        half = ops.cast(ops.ceil(x.shape[1] / 3), "int32")
        rates = [float(rate) for rate in ops.linspace(0.0, 1.0, 3)]
        return [ops.tile(x, counts), x[:, :half] * rates[1], ops.reshape(x, (half, half, -1)), ops.arange(half)]

    expected = [np.tile(X, (2, 1)), X[:, :2] / 2, X.reshape(2, 2, 2), np.arange(2)]
    assert_same(gg.function(function, backend=backend)(X), expected)


def test_a_while_loop_in_a_trace_stops_by_its_condition_or_its_limit(backend):
    def doubled(x):
        return ops.sum(ops.while_loop(lambda y: ops.sum(y) < 100, lambda y: y * 2, x, 6))

    run = gg.function(gg.value_and_grad(doubled), backend=backend)
    assert_same([run(X), run(X / 64)], [[12 * 16, np.full(X.shape, 16)], [12, np.full(X.shape, 64)]])


def drawn(K):
    m, x = K.ops, K.Input((4, 6))
    y = K.layers.Dense(6, "hard_swish")(x)
    outputs = [
        m.einsum("bij,bkj->bik", x, y),
        m.top_k(y, 2)[0],
        m.take_along_axis(x, m.argsort(y), -1),
        m.pad(m.roll(y, 2, 1), ((0, 0), (1, 2), (0, 0)), "reflect"),
        m.pad(x % 0.5 + y // 2, ((0, 0), (1, 0), (0, 0)), constant_values=2.0),
        m.layer_normalization(m.rms_normalization(y), axis=1),
        m.average(m.cumprod(y, 1), 1),
        m.log1p(m.abs(y)),
        m.average_pool(y, 2, 2),
        m.one_hot(m.argmin(x, 1), 4, 1),
        K.activations.relu(y, 0.1, 2.0, 0.5) + K.activations.relu(x) + K.activations.celu(x),
    ]
    return K.Model(x, outputs)


@pytest.mark.slow
def test_late_ops_are_steps_of_models_in_both_kinds_of_file(tmp_path):
    theirs, x = drawn(keras), normal(3, 4, 6)
    ours, expected = drawn(gg), [np.asarray(y) for y in theirs(x)]
    ours.set_weights(theirs.get_weights())
    assert [y.shape for y in ours.outputs] == [y.shape for y in theirs.outputs]
    theirs.save(tmp_path / "m.keras")
    for model in (ours, copy.deepcopy(ours), gg.load_model(tmp_path / "m.keras")):
        assert_close(model.predict(x, verbose=0), expected)
    ours.save(tmp_path / "m.gguf")
    (tmp_path / "m.pickle").write_bytes(pickle.dumps(ours))
    np.save(tmp_path / "x.npy", x)
    for opening in ("gg.load_model(folder / 'm.gguf')", "pickle.loads((folder / 'm.pickle').read_bytes())"):
        python(
            f"""
            import pickle
            assert "ggnet.graph.library" not in sys.modules
            folder = Path(sys.argv[1])
            np.savez(folder / "y.npz", *{opening}.predict(np.load(folder / "x.npy"), verbose=0))
            """,
            tmp_path,
        )
        assert_close(list(np.load(tmp_path / "y.npz").values()), expected)


@pytest.mark.parametrize("name", sorted(public(keras.activations) - {"deserialize", "get", "serialize", "threshold"}))
def test_an_activation_by_name_and_as_a_function(name):
    x = 3 * normal(5, 4)
    expected = np.asarray(getattr(keras.activations, name)(x))
    for layer in (L.Activation(name), L.Activation(gg.activations.get(name))):
        assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    assert_close(getattr(gg.activations, name)(x), expected)
