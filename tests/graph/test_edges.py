"""Every op at 0, at the infinities, at NaN and at the ends of its domain, against NumPy and SciPy in float64."""

import functools
import itertools
import warnings

import jax
import keras
import numpy as np
import pytest
from scipy import special

import ggnet as gg
from ggnet.backend import devices
from ggnet.graph import functions as f
from ggnet.graph import nn, shaping
from ggnet.graph.primitives import Window
from ggnet.layers.operation import BASIC_FUNCTIONS, GRAPH_FUNCTIONS
from ggnet.tracing.function import evaluate
from tests.helpers import assert_close, assert_same, normal, value_and_gradients

LARGEST = float(np.finfo(np.float32).max)
MODERATE = [0, 1e-30, 1e-10, 1e-4, 0.5, 1, 2, 3, 15, 20.5, 88, 100, 1e10]
VALUES = np.array([*(sign * x for x in [*MODERATE, LARGEST, np.inf] for sign in (1.0, -1.0)), np.nan], np.float32)
PAIRS = np.stack(np.meshgrid(VALUES, VALUES, indexing="ij"), -1).reshape(-1, 2)
#: Without the sizes at which a float32 square or sum overflows on the way, as it does in NumPy too.
SAFE_PAIRS = PAIRS[~(np.abs(PAIRS) == LARGEST).any(1)]


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


OF_ONE = {
    **{
        name: getattr(np, name) for name in "abs exp expm1 floor log logical_not negative sign sqrt square tanh".split()
    },
    "sin": np.sin,
    "cos": np.cos,
    "erf": special.erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x >= 0, x, 0.2 * x),
    "elu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
}
#: A share of 1, and not of the result: these are flat or cross zero where a GPU's own functions lose their digits.
ABSOLUTE = dict.fromkeys("cos elu gelu log log_softmax logsumexp selu sin softplus tanh".split(), 1e-6)
#: Numbers below 1e-38 count as 0 on the way to a result. A deviation is the root of one.
UNDERFLOW, ABSOLUTE["std"] = 1e-36, 1e-18
OF_TWO = {
    **{name: getattr(np, name) for name in "add subtract multiply divide maximum minimum power".split()},
    **{name: getattr(np, name) for name in "equal not_equal greater greater_equal less less_equal".split()},
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "divide_no_nan": lambda a, b: np.where(b == 0, 0, a / b),
}
ALONG_AN_AXIS = {
    **{name: getattr(np, name) for name in "all any argmax cumsum max mean min std sum var".split()},
    "logsumexp": special.logsumexp,
    "softmax": special.softmax,
    "log_softmax": lambda x, axis: (
        x - x.max(axis, keepdims=True) - special.logsumexp(x - x.max(axis, keepdims=True), axis, keepdims=True)
    ),
    "normalize": lambda x, axis: x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-7),
}
OTHERS = {
    "where": lambda m, a, b: m.where(a, b, -a),
    "clip": lambda m, a, b: m.stack([m.clip(a, b, np.inf), m.clip(a, -np.inf, b), m.clip(a, -1, 2)]),
    "matmul": lambda m, a, b: m.matmul(m.reshape(a, (-1, 1, 1)), m.reshape(b, (-1, 1, 1))),
    "moves": lambda m, a, b: m.flip(m.pad(m.tile(m.take(m.concatenate([a, b]), [0, 5, 899, 960]), 2), 1)),
}


def assert_agrees(name, backend, ours, theirs, *arrays):
    found = evaluate(lambda: ours(*map(f.convert_to_tensor, arrays)), devices.choose(backend))
    with np.errstate(all="ignore"):
        expected = np.asarray(theirs(*(x.astype(float) for x in arrays))).astype(np.float32)
    np.testing.assert_allclose(found, expected, 1e-5, ABSOLUTE.get(name, UNDERFLOW))


def test_every_op_that_computes_is_covered():
    covered = {*OF_ONE, *OF_TWO, *ALONG_AN_AXIS, *OTHERS, *shaping.__all__, "cast", "get_item", "one_hot"}
    # These only run other ops.
    covered |= {"cond", "fori_loop", "gated_delta", "scan"}
    assert set(BASIC_FUNCTIONS) <= covered


@pytest.mark.parametrize("name", OF_ONE)
def test_an_op_of_one_value(name, backend):
    # Vulkan promises no digits of the sine of a large angle, and docs/layers.md says so.
    is_beyond = (backend == "vulkan" and name in ("sin", "cos")) & np.isfinite(VALUES) & (np.abs(VALUES) > 1e4)
    assert_agrees(name, backend, GRAPH_FUNCTIONS[name], OF_ONE[name], VALUES[~is_beyond])


@pytest.mark.parametrize("name", OF_TWO)
def test_an_op_of_two_tensors(name, backend):
    assert_agrees(name, backend, lambda a, b: GRAPH_FUNCTIONS[name](a * 1, b * 1), OF_TWO[name], *PAIRS.T)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_TWO)
def test_an_op_of_a_tensor_and_a_number(name, backend):
    def both_ways(function, stack, x):
        return stack([function(*pair) for number in VALUES.tolist() for pair in [(x, number), (number, x)]], 1)

    ours, theirs = GRAPH_FUNCTIONS[name], lambda a, b: OF_TWO[name](*np.broadcast_arrays(a, b))
    assert_agrees(
        name,
        backend,
        functools.partial(both_ways, ours, f.stack),
        functools.partial(both_ways, theirs, np.stack),
        VALUES,
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_an_op_along_an_axis(name, axis, backend):
    def ours(x):
        return GRAPH_FUNCTIONS[name](x, 1) if axis else f.transpose(GRAPH_FUNCTIONS[name](f.stack(f.unstack(x, 1)), 0))

    overflows = name in ("mean", "std", "var", "normalize")
    assert_agrees(name, backend, ours, lambda x: ALONG_AN_AXIS[name](x, 1), SAFE_PAIRS if overflows else PAIRS)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_ops(name, backend):
    assert_agrees(name, backend, *(functools.partial(OTHERS[name], m) for m in (f, np)), *PAIRS.T)


def test_casts_and_one_hot(backend):
    def ours(x):
        return f.concatenate(
            [f.stack([f.cast(x, kind) for kind in ("bool", "int32", "float32")], 1), f.one_hot(x, 3)], 1
        )

    def theirs(x):
        return np.column_stack(
            [x != 0, np.trunc(np.nan_to_num(x)).clip(-(2**31), 2**31 - 1), x, np.equal.outer(x, range(3))]
        )

    assert_agrees("cast", backend, ours, theirs, VALUES)


def test_exact_gelu(backend):
    assert_agrees("gelu", backend, lambda x: f.gelu(x, False), lambda x: x * special.ndtr(x), VALUES)


def test_max_pooling(backend):
    def ours(x):
        pooled = nn.max_pool(f.reshape(x, (-1, 1, 2, 1)), Window((1, 3), (1, 3)), [(0, 0), (0, 1)])
        return f.reshape(pooled, -1)

    assert_agrees("max", backend, ours, lambda x: x.max(1), PAIRS)


def test_whole_powers_are_exact(backend):
    bases, exponents = np.array(list(itertools.product([-3, -2, -0.5, 2, 10], range(8))), np.float32).T

    def ours():
        return [f.power([-2, -2], [2, 3]), f.power(2.0, f.arange(-126, 128)), f.power(bases, exponents)]

    expected = [[4, -8], 2.0 ** np.arange(-126, 128), bases.astype(float) ** exponents]
    for found, wanted in zip(evaluate(ours, devices.choose(backend)), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_the_slopes_of_a_power_are_those_of_jax(backend):
    x, y = np.float32([[2, 0.5, 3, 0, 0, 4], [1.5, -2, 0, 1, 2.5, 1]])
    _, (weight,), gradients = value_and_gradients(f.power, [x, y], backend)
    assert_close(gradients, jax.grad(lambda x, y: (x**y * weight).sum(), (0, 1))(x, y))
    _, (weight,), (slope,) = value_and_gradients(lambda x: f.power(x, [2, 3]), [np.float32([-2, -2])], backend)
    assert_close(slope, weight * [-4, 12])


def test_the_slope_of_a_maximum_at_infinity(backend):
    def function(x):
        return f.sum(f.sigmoid(f.maximum(x, [-np.inf, -np.inf, 0])))

    _, (weight,), (slope,) = value_and_gradients(function, [np.float32([-np.inf, 0, np.inf])], backend)
    assert_close(slope, weight * np.array([0, 0.25, 0]))


def test_positions_that_keras_reads_otherwise_warn_and_keep_their_meaning():
    x = normal(3, 2)
    with pytest.warns(UserWarning, match="`epsilon`, and Keras for `order`"):
        assert_close(gg.ops.normalize(x, -1, 100), x / 100)
    with pytest.warns(UserWarning, match="`axis`, and Keras for `num`"):
        assert_same(gg.ops.unstack(x, 1), list(x.T))
    with warnings.catch_warnings(action="error"):
        for order in (1, 2, 3):
            assert_close(*(np.asarray(K.ops.normalize(x, 0, order=order, epsilon=None)) for K in (gg, keras)))
        assert_same(gg.ops.unstack(x, num=2, axis=1), list(x.T))
    with pytest.raises(gg.errors.ShapeError, match="num=2"):
        gg.ops.unstack(x, num=2)
