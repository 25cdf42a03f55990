"""Types of tensors, against NumPy, ml_dtypes and Keras."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.backend import devices
from ggnet.errors import ArgumentError, DataError, ShapeError
from ggnet.tracing.function import evaluate
from tests.helpers import assert_close, assert_same, integers, normal

BIG = 2**24
_EDGES = [0, 1, -1, 255, 65535, -65536, BIG - 1, BIG, BIG + 1, -BIG - 1, 2**30 + 1, 2**31 - 65, 2**31 - 1, -(2**31)]
EDGES = np.array([*_EDGES, *np.random.default_rng(0).integers(-(2**31), 2**31, 10)], np.int32)
A, B = (x.copy() for x in np.meshgrid(EDGES, EDGES))


def run(backend, function, *arrays):
    """Through a model, so that the values come as data."""
    inputs = [gg.Input(x.shape[1:], dtype=x.dtype) for x in arrays]
    return gg.Model(inputs, function(ops, *inputs)).to(backend).predict(list(arrays), len(arrays[0]))


ON_INTEGERS = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "with numbers": lambda m, a, b: 7 - a * 3 + (b - 16777217) * -70001,
    "negative and abs": lambda m, a, b: m.concatenate([-a, m.abs(a), m.sign(a)], 1),
    "power": lambda m, a, b: a**3,
    "extremes": lambda m, a, b: m.stack([m.maximum(a, b), m.minimum(a, b), m.clip(a, -5, BIG + 1)], 1),
    "reductions": lambda m, a, b: m.stack([m.max(a - b, 1), m.min(a - b, 1), m.sum(a * b, 1)], 1),
    "argmax": lambda m, a, b: m.argmax(m.minimum(a, b), 1),
    "where": lambda m, a, b: m.where(a > b, a, 0) + m.zeros_like(a) + m.ones_like(b),
    "movement": lambda m, a, b: m.tile(m.flip(m.split(a, 2, 1)[1], 1)[:, ::3], (1, 2)),
    "pad and take": lambda m, a, b: m.take(m.pad(a, [(0, 0), (2, 1)], constant_values=-3), [0, 10, 14, -1], 1),
    "a large fill": lambda m, a, b: m.pad(a, [(0, 0), (0, 1)], constant_values=2**31 - 1),
    "matmul": lambda m, a, b: m.matmul(m.reshape(a, (-1, 4, 6)), m.reshape(b, (-1, 6, 4))),
    "with a bool": lambda m, a, b: a * (b > 0),
}


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_int32_is_exact_and_wraps(backend, name):
    ours = run(backend, ON_INTEGERS[name], A, B)
    assert ours.dtype == np.int32
    assert ours.tolist() == ON_INTEGERS[name](np, A, B).astype(np.int32).tolist()


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "greater"])
def test_every_pair_of_types_gives_the_numbers_of_numpy(name):
    operands = [np.array([1, 2, 5], kind) for kind in ("int32", "int64", "uint8", "float16", "float32")]
    operands += [np.array([True] * 3), 3, 2.5, True, -4]
    for a, b in itertools.product(operands, repeat=2):
        if not (name == "power" and np.min(a) < 0):
            assert_close(getattr(ops, name)(a, b), getattr(np, name)(np.asarray(a, float), np.asarray(b, float)))


def test_integers_beyond_int32_are_floats_or_an_error():
    x, large = gg.Input((1,), dtype="int64"), np.array([[3_000_000_000]])
    as_floats = gg.Model(x, x / 2)
    assert as_floats.predict(large) == as_floats(large) == 1.5e9
    for y in (x, (x - 1) / 2):
        with pytest.raises(DataError, match="3000000000, which int32 cannot hold"):
            gg.Model(x, y).predict(large)


def test_a_penalty_on_integers_does_not_wrap():
    model = gg.Sequential([gg.Input((1,), dtype="int32"), L.Identity(activity_regularizer="l2")])
    model.compile("sgd")
    assert model.evaluate([[50_000]], verbose=0) == pytest.approx(0.01 * 50_000**2)


def test_comparisons_of_int32_are_exact(backend):
    names = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"

    def compare(m, a, b):
        return m.stack([getattr(m, name)(a, other) for name in names for other in (b, BIG, BIG + 1, 3)], 1)

    assert_same(run(backend, compare, A, B), compare(np, A, B))


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=600))
def test_sums_and_products_of_any_int32(values):
    x = np.array(values, np.int32)
    assert ops.sum(x) == x.sum(dtype=np.int32)
    assert ops.multiply(x, x[::-1]).tolist() == (x * x[::-1]).tolist()


def test_a_sum_that_cannot_be_exact_is_refused():
    with pytest.raises(ShapeError, match="at most 8,388,608 values"):
        evaluate(lambda: ops.sum(ops.broadcast_to(np.int32(3), (2**23 + 1,))))


@pytest.mark.parametrize("kind", [np.int32, np.int64, list])
def test_neighbours_beyond_float32_differ(kind):
    a, b = ([BIG + n] if kind is list else np.array([BIG + n], kind) for n in (0, 1))
    assert ops.equal(a, b).tolist() == [0.0]
    assert ops.cast(b, "int32").tolist() == [BIG + 1]


def test_halves_round_to_the_nearest_even(backend):
    bits = np.random.default_rng(0).integers(0, 2**32, 20000, np.uint32)
    ties = [bits & 0xFFFFE000 | 0x1000, bits & 0xFFFF0000 | 0x8000]
    edges = [1.0001, 65504, 65519.99, 65520, 2.0**-24, 2.0**-25, 3 * 2.0**-25, 3.4e38, np.inf, -np.inf, np.nan, 0]
    x = np.concatenate([*(one.view(np.float32) for one in (bits, *ties)), np.float32(edges), normal(5000) * 1e-4])
    # Devices may flush what lies below float32's normal range.
    x = x[~((np.abs(x) < 1e-30) & (x != 0))]
    for name, kind in (("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)):
        with np.errstate(all="ignore"):
            expected = x.astype(kind).astype(np.float32)
        ours = evaluate(lambda name=name: ops.cast(ops.cast(x, name), "float32"), devices.choose(backend))
        np.testing.assert_array_equal(ours, expected)


def test_a_cast_to_a_half_passes_the_gradient():
    x = gg.Input((3,))
    model = gg.Model(x, ops.cast(L.Dense(1, use_bias=False, name="d")(x), "float16"))
    model.compile("sgd", lambda y_true, y_pred: y_pred[:, 0])
    assert_close(gg.Trainer(model).gradients(np.eye(3), np.zeros(3))["d/kernel"], np.full((3, 1), 1 / 3))


@pytest.mark.slow
def test_types_and_casts_are_those_of_keras(backend):
    import keras

    floats = np.float32([[1.0001, -2.7, 0, 3e9, -3e9, np.inf, np.nan, 0.5]])
    for dtype in ("int32", "bool", "float16"):
        ours = evaluate(lambda dtype=dtype: ops.cast(floats, dtype), devices.choose(backend))
        np.testing.assert_array_equal(ours, np.asarray(keras.ops.cast(keras.ops.convert_to_tensor(floats), dtype)))

    def results(K):
        x, n, m = K.Input((4,)), K.Input((4,), dtype="int32"), K.ops
        half, truth = K.Input((4,), dtype="float16"), K.Input((4,), dtype="bool")
        return [
            x, n, half, truth, m.argmax(x, -1), x > 0, m.equal(n, 2), n + 1, n * n, n * 0.5, n / 2, n + x, m.sum(n, 1),
            m.mean(n, 1), m.max(n, 1), m.sqrt(n), m.any(x, 1), m.logical_not(x), m.where(truth, n, n), m.one_hot(n, 3),
            m.reshape(half, (-1, 2, 2)), m.cast(x, "bfloat16"), m.zeros_like(n), m.concatenate([n, x], 1), m.abs(n),
            K.layers.Flatten()(n), K.layers.Dense(2)(n), K.layers.Embedding(3, 2)(n),
        ]  # fmt: skip

    assert [y.dtype for y in results(gg)] == [y.dtype for y in results(keras)]


def test_the_types_of_arrays():
    assert ops.argmax([[1.0, 3.0]], -1).dtype == np.int32
    assert (half := ops.cast(1.0001, "float16")).dtype == np.float16 and half == 1
    with pytest.raises(ArgumentError, match="dtype"):
        ops.cast(1, "text")


def test_released_arithmetic_keeps_its_numbers():
    """Truth counts as 1.0, and only int32 data wraps."""
    x, pixels = np.float32([-1, 2, 3]), np.full(100_000, 255, np.uint8)
    results = ops.greater(x, 0), ops.square([100_000]), ops.sum(ops.square(pixels)), ops.arange(3)
    assert {y.dtype for y in results} == {np.dtype("float32")}
    assert_close(results[1:3], [np.array([1e10]), np.array(255.0**2 * 100_000)])
    counts = evaluate(
        lambda: (h := ops.convert_to_tensor(x)) * 0 + ((h > 0) + (h > 2)) - 0.5 * -(h < 0) + ops.sum(h > 0)
    )
    assert counts.tolist() == [2.5, 3, 4]


@pytest.mark.parametrize("dtype", ["int32", "bool", "float16"])
def test_an_input_converts_its_data_everywhere(dtype, tmp_path):
    x = gg.Input((None, 2), dtype=dtype)
    model, data = gg.Model(x, x * 1.0), np.array([[[1.0001, -2.5], [0, 7.9]]])
    model.save(tmp_path / "m.gguf")
    copies = gg.load_model(tmp_path / "m.gguf"), pickle.loads(pickle.dumps(model)), gg.Sequential([model])
    results = [model(data), model.stream().feed(data), *(one.predict(data) for one in (model, model, *copies))]
    assert_same(results, [data.astype(dtype)] * 7)


def test_integers_come_whole_from_a_mapped_file_and_a_source(tmp_path):
    x = gg.Input((1,), dtype="int64")
    model, data = gg.Model(x, x + 1), BIG + np.arange(70)[:, None]
    np.save(tmp_path / "x.npy", data)
    for given_as in (data, data.tolist(), np.load(tmp_path / "x.npy", "r"), lambda: iter([(data[:9],), (data[9:],)])):
        assert model.predict(given_as).tolist() == (data + 1).tolist()


def test_a_model_on_int32_ids_trains_as_one_on_floats(backend):
    results, x, y = [], integers(9, 20, 5), integers(3, 20)
    for dtype in (None, "int32"):
        gg.utils.set_random_seed(0)
        model = gg.Sequential([gg.Input((5,), dtype=dtype), L.Embedding(9, 4, mask_zero=True), L.GRU(3, name="top")])
        model.compile("adam", "mse", backend=backend)
        results.append([model.fit(x, np.eye(3)[y], verbose=0).history["loss"], model.get_weights()])
        for bad in (9, -1, 0.5, 2**32):
            with pytest.raises(DataError, match="row 1 has"):
                model.predict([[0] * 5, [bad] * 5])
    assert_same(*results)


@pytest.mark.slow
def test_ids_beyond_float32_get_their_rows(backend):
    table = np.arange(BIG + 4, dtype=np.float32)[:, None] % 1000
    layer, ids = L.Embedding(BIG + 4, 1, "zeros"), np.array([[BIG, BIG + 1, BIG + 3, 5, BIG - 1]])
    model = gg.Sequential([layer]).to(backend)
    model.build((None, 5))
    model.set_weights([table])
    assert_same([model.predict(ids), model(ids), layer(ids), layer(ids.tolist())], [table[ids]] * 4)
    with pytest.raises(DataError, match="from 0 to 16777219"):
        model.predict(ids + 1)
    with pytest.raises(DataError, match='use dtype="int32"'):
        gg.Sequential([gg.Input((5,)), layer]).predict(ids)

    model.compile("sgd", "mse")
    (gradient,) = gg.Trainer(model).gradients(ids, table[ids] - 1).values()
    assert np.flatnonzero(gradient).tolist() == sorted(ids[0])
