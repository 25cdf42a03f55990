"""Each op's value against NumPy, and its gradient against float64 finite differences of the NumPy version."""

import itertools
import math

import numpy as np
import pytest

import ggnet as gg
from ggnet.base import tree
from ggnet.graph import functions as f
from ggnet.graph import nn, primitives
from ggnet.graph.primitives import Window
from ggnet.layers.operation import BASIC_FUNCTIONS
from tests.helpers import assert_close, assert_same, normal, value_and_gradients

erf = np.vectorize(math.erf)
A, B, C, D = (9, 37), (11, 5, 19), (3, 7, 6, 5), (2, 3, 2, 3, 2, 5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def patches(x, size, strides, dilation, padding, fill=0.0):
    x = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    extent = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, extent, (1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]


def transposed_convolution(x, kernel):
    out = np.zeros((len(x), 2 * x.shape[1] + 1, x.shape[2] + 1, kernel.shape[2]))
    for i, j in itertools.product(range(3), range(2)):
        out[:, i : i + 2 * x.shape[1] : 2, j : j + x.shape[2]] += x @ kernel[i, j].T
    return out


def layer_norm(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-3)


def rotated(x):
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.arange(x.shape[-2])[:, None] / 10000 ** (np.arange(half) / half))
    z = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([z.real, z.imag], -1)


def same(function, *shapes):
    """For what reads the same in NumPy."""
    return lambda *xs: function(f, *xs), lambda *xs: function(np, *xs), shapes


def pair(ours, theirs, *shapes):
    return ours, theirs, shapes


PAD, TRIANGLE, IDS = [(1, 2), (0, 1)], np.tri(5, 19, -1), np.arange(9) * 5 % 37
CASES = {
    **{
        f"{name} {a} {b}": same(lambda m, x, y, name=name: getattr(m, name)(x, y * y + 1), a, b)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
        for a, b in [(A, A), (A, (37,)), ((9, 1), A), ((11, 1, 19), (5, 1)), ((), A), (D, (2, 1, 2, 1, 2, 1))]
    },
    **{
        name: same(lambda m, x, name=name: getattr(m, name)(x), B)
        for name in "abs cos exp expm1 floor negative sign sin square tanh zeros_like ones_like".split()
    },
    **{
        name: same(lambda m, x, y, name=name: getattr(m, name)(m.floor(x), m.floor(y)), A, (37,))
        for name in "equal not_equal greater greater_equal less less_equal logical_and logical_or".split()
    },
    **{
        f"{name} {axis}": same(lambda m, x, name=name, axis=axis: getattr(m, name)(x, axis, keepdims=axis == 1), C)
        for name in ("sum", "mean", "max", "min", "var", "std")
        for axis in (None, 0, 1, -1, (0, 2), (1, 3))
    },
    **{
        f"matmul {a} {b}": same(lambda m, x, y: m.matmul(x, y), a, b)
        for a, b in [
            (A, (37, 21)), ((1, 300), (300, 50)), (B, (19, 3)), (C, (7, 5, 9)), ((19,), (4, 19, 3)), (A, (37,)),
            ((70, 531), (531, 275)), ((3, 2000), (2000, 5)),
        ]
    },
    "matmul transposed": same(lambda m, x, y: m.transpose(x) @ m.transpose(y), (37, 13), (35, 37)),
    "sum long": same(lambda m, x: [m.sum(x, 0), m.sum(x), m.max(x, 0), m.sum(m.transpose(x), 1)], (3001, 7)),
    "cumsum": same(lambda m, x: [m.cumsum(x, 1), m.cumsum(x), m.cumsum(x > 0, 0)], A),
    "copy": same(lambda m, x: m.copy(x), A),
    "log": same(lambda m, x: m.log(x * x + 0.1), A),
    "sqrt": same(lambda m, x: m.sqrt(x * x + 0.1), A),
    "power": same(lambda m, x: [x**3, (x * x + 1) ** -2, (x * x + 1) ** 0.5, (x * x + 1) ** 1.7, 2**x, x**0], A),
    "clip": same(lambda m, x: [m.clip(x, -0.5, 0.7), m.clip(x, 0, np.inf), m.clip(x, None, 0.2)], A),
    "where": same(lambda m, x, y: m.where(x > y, x, 2 * y), B, (5, 1)),
    "logical_not": same(lambda m, x: m.logical_not(m.floor(x)), A),
    "any": same(lambda m, x: m.any(x > 1, 0), A),
    "all": same(lambda m, x: m.all(x > -1, 0), A),
    "argmax": same(lambda m, x: [m.argmax(m.floor(x), 1), m.argmax(m.floor(x), -1, keepdims=True), m.argmax(x)], B),
    "reshape": same(lambda m, x: m.reshape(m.transpose(x, (1, 0, 2)), (-1, 11)) * 2, B),
    "transpose": same(lambda m, x: m.transpose(x, (5, 3, 1, 4, 2, 0)), D),
    "swapaxes": same(lambda m, x: m.swapaxes(x, 0, -1), B),
    "moveaxis": same(lambda m, x: m.moveaxis(x, (0, 3), (2, 0)), C),
    "expand_dims": same(lambda m, x: m.expand_dims(x, (0, -1)), A),
    "squeeze": same(lambda m, x: [m.squeeze(x), m.squeeze(x, 2)], (1, 9, 1)),
    "broadcast_to": same(lambda m, x: m.broadcast_to(x, (2, 9, 5)), (9, 1)),
    "concatenate": same(lambda m, x, y: m.concatenate([x, y, x], 1), B, (11, 2, 19)),
    "stack": same(lambda m, x, y: m.stack([x, y], -1), A, A),
    "split": same(lambda m, x: [m.tanh(m.split(x, [3, 20], 1)[1]), m.split(x, 3)[2]], A),
    "unstack": same(lambda m, x: list(m.unstack(x, axis=1))[::2], B),
    "pad": same(lambda m, x: m.pad(x, [(0, 1), (2, 0), (1, 3)], constant_values=2), B),
    "repeat": same(lambda m, x: [m.repeat(x, 3, 1), m.repeat(x, 2)], B),
    "tile": same(lambda m, x: m.tile(x, (2, 1, 3)), A),
    "take": same(lambda m, x: [m.take(x, [[0, 4], [4, -1]], 1), m.take(x, 7)], B),
    "flip": same(lambda m, x: m.flip(x, (0, 2)), B),
    "get_item": same(lambda m, x: [x[1:, ::2], x[..., -1], x[None, 2, ::-2, 1:4], x[:, 1, None] * x[:, 2:3]], C),
    "full": same(lambda m, x: x + m.full((37,), 2) + m.ones((9, 1)) + m.zeros(A) + m.arange(1, 38), A),
    "relu": pair(f.relu, lambda x: np.maximum(x, 0), B),
    "leaky_relu": pair(f.leaky_relu, lambda x: np.where(x > 0, x, 0.2 * x), A),
    "elu": pair(lambda x: f.elu(x, 0.7), lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), A),
    "selu": pair(f.selu, lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(x)), A),
    "gelu": pair(lambda x: f.gelu(x, False), lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, A),
    "gelu tanh": pair(f.gelu, lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2, A),
    "erf": pair(f.erf, erf, A),
    "silu": pair(f.silu, lambda x: x * sigmoid(x), A),
    "sigmoid": pair(f.sigmoid, sigmoid, B),
    "softplus": pair(f.softplus, lambda x: np.log1p(np.exp(x)), A),
    "softmax": pair(lambda x: [f.softmax(x), f.softmax(x, 1)], lambda x: [softmax(x), softmax(x, 1)], B),
    "log_softmax": pair(f.log_softmax, lambda x: np.log(softmax(x)), B),
    "logsumexp": pair(lambda x: f.logsumexp(x, 1), lambda x: np.log(np.exp(x).sum(1)), B),
    "rsqrt": pair(lambda x: f.rsqrt(x * x + 1), lambda x: (x * x + 1) ** -0.5, A),
    "normalize": pair(f.normalize, lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True), A),
    "divide_no_nan": pair(
        lambda x: f.divide_no_nan(x, 2 * TRIANGLE), lambda x: np.where(TRIANGLE, x / 2, 0), B
    ),
    "cast": pair(lambda x: [f.cast(3 * x, "int32"), f.cast(x, "bool")], lambda x: [np.trunc(3 * x), x != 0], A),
    "one_hot": pair(lambda x: x * f.one_hot(IDS, 37), lambda x: x * np.eye(37)[IDS], A),
    "convert_to_tensor": pair(lambda x: x * f.convert_to_tensor([2]), lambda x: x * 2, A),
    "dense": pair(
        lambda x, w, b: [then(nn.dense(x, w, b)) for then in (f.convert_to_tensor, f.relu, f.tanh)],
        lambda x, w, b: [x @ w + b, np.maximum(x @ w + b, 0), np.tanh(x @ w + b)],
        B, (19, 35), (35,),
    ),
    **{
        f"convolve {strides} {dilation}": pair(
            lambda x, w, b, s=strides, d=dilation: f.relu(nn.convolve(x, w, b, Window((3, 2), s, d), PAD)),
            lambda x, w, b, s=strides, d=dilation: np.maximum(
                np.einsum("nhwcij,ijcf->nhwf", patches(x, (3, 2), s, d, PAD), w) + b, 0
            ),
            C, (3, 2, 5, 19), (19,),
        )
        for strides, dilation in [((1, 1), (1, 1)), ((2, 3), (1, 1)), ((1, 1), (2, 3)), ((4, 2), (1, 1))]
    },
    "convolve_depthwise": pair(
        lambda x, w: nn.convolve_depthwise(x, w, None, Window((3, 2), (1, 1)), PAD),
        lambda x, w: np.einsum("nhwcij,ijcm->nhwcm", patches(x, (3, 2), (1, 1), (1, 1), PAD), w).reshape(3, 8, 6, 10),
        C, (3, 2, 5, 2),
    ),
    "convolve_transposed": pair(
        lambda x, w: nn.convolve_transposed(x, w, None, Window((3, 2), (2, 1)), [(0, 0)] * 2),
        transposed_convolution,
        C, (3, 2, 9, 5),
    ),
    "max_pool": pair(
        lambda x: nn.max_pool(x, Window((3, 2), (2, 1)), PAD),
        lambda x: patches(x, (3, 2), (2, 1), (1, 1), PAD, -np.inf).max((4, 5)),
        (9, 7, 6, 19),
    ),
    "average_pool": pair(
        lambda x: nn.average_pool(x, Window((3, 2), (2, 1)), PAD),
        lambda x: np.nanmean(patches(x, (3, 2), (2, 1), (1, 1), PAD, np.nan), (4, 5)),
        C,
    ),
    "normalize_rows": pair(
        lambda x, a, b: [nn.normalize_rows(x, a, b, 1e-3, True), nn.normalize_rows(x, a, None, 1e-3, False)],
        lambda x, a, b: [layer_norm(x) * a + b, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * a],
        (75, 37), (37,), (37,),
    ),
    "normalize_columns": pair(
        lambda x, a, b: nn.normalize_columns(x, a, b, 1e-3, None)[0],
        lambda x, a, b: layer_norm(x, 0) * a + b,
        (301, 37), (37,), (37,),
    ),
    "sparse_crossentropy": pair(
        lambda x: nn.sparse_crossentropy(x, f.convert_to_tensor(IDS)), lambda x: -np.log(softmax(x))[range(9), IDS], A
    ),
    "attention_weights": pair(
        lambda x: nn.attention_weights(x, 0.3, f.convert_to_tensor(TRIANGLE)),
        lambda x: TRIANGLE * np.exp(0.3 * x) / np.maximum((TRIANGLE * np.exp(0.3 * x)).sum(-1, keepdims=True), 1e-30),
        B,
    ),
    "rotate_positions": pair(
        lambda x: nn.rotate_positions(x, nn.turns(9, 1e4 ** (-np.arange(5) / 5))), rotated, (2, 3, 9, 10)
    ),
}  # fmt: skip


def test_every_published_op_has_a_case():
    elsewhere = {"arange", "ones", "zeros", "stop_gradient", "cond", "fori_loop", "gated_delta", "scan"}
    assert set(BASIC_FUNCTIONS) - {name.split()[0] for name in CASES} == elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name, backend):
    ours, theirs, shapes = CASES[name]
    arrays = [normal(*shape, seed=index).astype(float) for index, shape in enumerate(shapes)]
    values, weights, gradients = value_and_gradients(ours, arrays, backend)
    for value, expected in zip(values, tree.leaves(theirs(*arrays)), strict=True):
        assert_close(value, expected)

    def total(index, change):
        moved = [x + change * (place == index) if place == index else x for place, x in enumerate(arrays)]
        return sum((y * weight).sum() for y, weight in zip(tree.leaves(theirs(*moved)), weights, strict=True))

    for (index, gradient), seed in itertools.product(enumerate(gradients), (50, 51)):
        direction = normal(*gradient.shape, seed=seed).astype(float)
        slope = (total(index, 1e-7 * direction) - total(index, -1e-7 * direction)) / 2e-7
        assert np.vdot(gradient, direction) == pytest.approx(slope, abs=1e-4 * float(np.linalg.norm(gradient)) + 1e-6)


def test_stop_gradient(backend):
    x = normal(9, 3)
    (value,), (weight,), (gradient,) = value_and_gradients(lambda x: x * f.stop_gradient(x), [x], backend)
    assert_close([value, gradient], [x * x, weight * x])


def test_ties_and_kinks_follow_keras(backend):
    zeros = np.zeros((1, 2, 2, 1))
    cases = [
        (f.relu, [0, 0, 0, 0]),
        (f.leaky_relu, [1, 1, 1, 1]),
        (f.max, [0.25] * 4),
        (lambda x: nn.max_pool(x, Window((2, 2), (2, 2)), [(0, 0)] * 2), [1, 0, 0, 0]),
    ]
    for function, slopes in cases:
        _, (weight,), (gradient,) = value_and_gradients(function, [zeros], backend)
        assert_close(gradient.ravel(), weight.ravel() * slopes)


def test_where_does_not_leak_the_other_side(backend):
    x = np.array([-1.0, 0.0, 4.0])
    (value,), _, _ = value_and_gradients(lambda x: f.where(x > 0, f.sqrt(x) / x, 7), [x], backend)
    assert_close(value, np.array([7, 7, 0.5]))


def test_a_gradient_that_is_not_chosen_may_be_infinite(backend):
    x = np.array([-1.0, 0.0, 4.0])
    for function in (
        lambda x: f.sqrt(f.relu(x)),
        lambda x: f.sqrt(f.where(x > 0, x, 0)),
        lambda x: f.relu(x) ** 1.5 / 12,
    ):
        _, (weight,), (gradient,) = value_and_gradients(function, [x], backend)
        assert_close(gradient, weight * [0, 0, 0.25])


@pytest.mark.parametrize("place", [0, 9, 19])
def test_nan_is_never_swallowed(place, backend):
    x = np.ones((20, 20))
    x[place, place] = np.nan

    def function(x):
        pooled = [nn.max_pool(f.reshape(x, (1, -1, 2, n)), Window((2, 2), (2, 2)), [(0, 0)] * 2) for n in (1, 20)]
        return [f.relu(x), f.max(x, 0), f.max(x, 1), f.clip(x, -1, 2), nn.sparse_crossentropy(x, f.ones(20)), *pooled]

    assert [np.isnan(y).sum() for y in value_and_gradients(function, [x], backend)[0]] == [1] * 7


def test_minus_infinity_rules_a_class_out(backend):
    def function(x):
        ruled_out = x + np.array([0, 0, -np.inf, 0])
        pooled = nn.max_pool(f.reshape(ruled_out, (1, 1, 4, 1)), Window((1, 2), (1, 2)), [(0, 0)] * 2)
        return [nn.sparse_crossentropy(ruled_out, f.zeros(1)), pooled, f.argmax(x - np.inf, -1)]

    (loss, pooled, index), _, (gradient,) = value_and_gradients(function, [np.ones((1, 4))], backend)
    assert_close([loss, pooled.ravel(), index], [np.log([3]), np.ones(2), np.zeros(1)])
    assert np.isfinite(gradient).all()


def test_long_sums_are_whole(backend):
    x = np.arange(600_001) % 7 + np.linspace(0, 1, 600_001)

    def function(x):
        x = f.stop_gradient(x)
        scattered = primitives.scatter_add(x[:70_000, None], f.zeros(70_000), 2)
        return [f.sum(x), f.max(x), f.reshape(x[1:], (3, -1)) @ f.ones((200_000, 2)), scattered]

    expected = [x.sum(), x.max(), x[1:].reshape(3, -1) @ np.ones((200_000, 2)), np.array([[x[:70_000].sum()], [0]])]
    for ours, theirs in zip(value_and_gradients(function, [x], backend)[0], expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_saturation(backend):
    x = np.array([-1e30, -200, -88, -20, -1e-4, 0, 1e-4, 20, 88, 200, 1e30])
    values, _, (gradient,) = value_and_gradients(lambda x: [f.tanh(x), f.sigmoid(x), f.softmax(x)], [x], backend)
    assert_close(values, [np.tanh(x), (1 + np.tanh(x / 2)) / 2, np.eye(11)[-1]], 1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "sigmoid", "softplus"])
def test_vectorised_functions_are_accurate_to_a_few_ulps(name):
    x = np.concatenate([np.linspace(-80, 80, 20001), np.geomspace(1e-30, 1, 999)]).astype(np.float32)
    expected = {
        "sigmoid": sigmoid,
        "softplus": lambda x: np.logaddexp(x, 0),
        **{one: getattr(np, one) for one in ("exp", "expm1", "tanh")},
    }[name](x.astype(float))
    np.testing.assert_allclose(getattr(gg.ops, name)(x), expected, rtol=5e-7)


def test_exp_overflows_and_passes_nan():
    np.testing.assert_array_equal(gg.ops.exp(np.array([89, -np.inf, np.nan, np.inf])), [np.inf, 0, np.nan, np.inf])


def test_indices_are_clamped_on_the_device(backend):
    table = normal(4, 3)
    (rows,), _, _ = value_and_gradients(primitives.gather, [table, np.array([-5, 2, 1e9])], backend)
    assert_same(rows, table[[0, 2, 3]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gg.ops.add(x, x.T), r"\(2, 3\) and \(3, 2\)"),
        (lambda x: gg.ops.matmul(x, x), "Cannot multiply"),
        (lambda x: gg.ops.reshape(x, (4, -1)), "Cannot reshape"),
        (lambda x: gg.ops.sum(x, 2), "out of range"),
        (lambda x: gg.ops.transpose(x, (0,)), "not an order"),
        (lambda x: gg.ops.concatenate([x, x.T]), "must be equal"),
        (lambda x: gg.ops.split(x, [5], 1), "empty|Cannot split"),
        (lambda x: gg.ops.get_item(x, slice(2, 2)), "selects nothing"),
        (lambda x: gg.ops.take(x, [3], 1), "out of range"),
        (lambda x: gg.ops.pad(x, [(-1, 0), (0, 0)]), "pair per axis"),
        (lambda x: gg.ops.arange(0, 1, 0), "other than 0"),
        (lambda x: gg.ops.one_hot(x, 10**12), "needs 12 TB"),
        (lambda x: gg.ops.exp("text"), "Expected a tensor"),
        (lambda x: gg.ops.exp(x[:0]), "empty"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call(normal(2, 3))
