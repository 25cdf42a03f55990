"""The ops that load on first use at 0, the infinities, NaN, ties and large sizes, against NumPy and SciPy."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import special

import ggnet as gg
from ggnet import ops
from ggnet.backend import devices
from ggnet.graph.library import pointwise, transcendental
from ggnet.tracing.function import evaluate
from tests.graph.test_edges import LARGEST, PAIRS, SAFE_PAIRS, VALUES
from tests.helpers import assert_close, assert_same, normal, value_and_gradients

OF_ONE = {
    **{
        name: getattr(np, name)
        for name in "absolute angle arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conj conjugate cosh deg2rad "
        "exp2 fabs imag isfinite isinf isnan isneginf isposinf isreal log10 log1p log2 rad2deg real reciprocal round "
        "signbit sinh trunc".split()
    },
    **{name: getattr(special, name) for name in ("erfc", "erfinv", "log_expit")},
    "i0": lambda x: np.where(np.isinf(x), np.inf, special.i0(x)),
    "nan_to_num": lambda x: np.nan_to_num(x, posinf=LARGEST, neginf=-LARGEST),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "sparse_sigmoid": lambda x: np.clip(x / 2 + 0.5, 0, 1),
    "sparse_plus": lambda x: np.where(x <= -1, 0, np.where(x >= 1, x, (x + 1) ** 2 / 4)),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
}
OF_ONE["log_sigmoid"] = OF_ONE.pop("log_expit")
OF_TWO = {name: getattr(np, name) for name in "arctan2 fmax fmin heaviside hypot logaddexp logical_xor".split()}
OF_TWO |= {name: getattr(np, name) for name in ("isclose", "logaddexp2", "true_divide")}
#: A share of 1, and not of the result, as for the ops that they are made of.
ABSOLUTE = dict.fromkeys("arccos log2 log10 log_sigmoid logaddexp logaddexp2 sinc sinh celu".split(), 1e-6)
ALONG_AN_AXIS = "argmin nanmax nanmin nansum nanprod nancumsum cumprod prod ptp sort nanmean count_nonzero".split()


def assert_agrees(name, backend, ours, theirs, *values):
    found = evaluate(lambda: ours(*map(ops.convert_to_tensor, values)), devices.choose(backend))
    with np.errstate(all="ignore"):
        expected = np.asarray(theirs(*(x.astype(float) for x in values))).astype(np.float32)
    np.testing.assert_allclose(found, expected, 1e-5, ABSOLUTE.get(name, 1e-36))


def test_every_elementwise_op_is_covered():
    elsewhere = {"allclose", "floor_divide", "fmod", "ldexp", "mod", "saturate_cast", "select", "sinc", "tan"}
    assert {*pointwise.__all__, *transcendental.__all__} - {*OF_ONE, *OF_TWO} == elsewhere


@pytest.mark.parametrize("name", OF_ONE)
def test_an_op_of_one_value(name, backend):
    assert_agrees(name, backend, getattr(ops, name), OF_ONE[name], VALUES)


@pytest.mark.parametrize("name", OF_TWO)
def test_an_op_of_two_values(name, backend):
    assert_agrees(name, backend, getattr(ops, name), OF_TWO[name], *SAFE_PAIRS.T)


@pytest.mark.parametrize("name", ["sinc", "tan"])
def test_a_periodic_op(name, backend):
    assert_agrees(
        name, backend, getattr(ops, name), getattr(np, name), VALUES[~(np.abs(VALUES) > 3) | np.isinf(VALUES)]
    )


@pytest.mark.parametrize("name", ["floor_divide", "fmod", "mod"])
def test_a_remainder(name, backend):
    values = np.float32([0, 0.25, 0.1, 1, 3, 7.5, 360, 1000, np.nan])
    a, b = np.meshgrid(np.r_[values, -values], np.float32([0.25, -0.5, 3, -7.5, 360, np.nan]))
    assert_agrees("log2", backend, getattr(ops, name), getattr(np, name), a, b)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_an_op_along_an_axis(name, backend):
    ours, theirs = (functools.partial(getattr(m, name), axis=1) for m in (ops, np))
    assert_agrees(name, backend, ours, theirs, SAFE_PAIRS if name == "nanmean" else PAIRS)


@pytest.mark.parametrize(("name", "low", "high"), [("log1p", -0.999, 9), ("erfc", -3, 9), ("arctan", -40, 40)])
def test_a_series_keeps_its_digits_everywhere(name, low, high, backend):
    assert_agrees(name, backend, getattr(ops, name), OF_ONE[name], np.linspace(low, high, 4001, dtype=np.float32))


def test_slopes_at_zero(backend):
    slopes = dict.fromkeys(["arcsin", "arcsinh", "arctan", "arctanh", "log1p", "sinh", "tan", "celu"], 1)
    for name, slope in (slopes | {"sinc": 0, "cosh": 0, "arccos": -1, "erfc": -2 / np.sqrt(np.pi)}).items():
        _, (weight,), (gradient,) = value_and_gradients(getattr(ops, name), [np.zeros(2)], backend)
        assert_close(gradient, weight * slope)


def test_sorting_keeps_ties_in_order_and_nan_last(backend):
    x = np.random.default_rng(0).choice(VALUES, (3, 77))
    order, (_, best), places = evaluate(
        lambda: [ops.argsort(x), ops.top_k(x, 20), ops.searchsorted(np.sort(x[0]), VALUES)], devices.choose(backend)
    )
    assert_same(order, np.argsort(x, kind="stable"))
    assert_same(best, 76 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1][:, :20])
    assert_same(places, np.searchsorted(np.sort(x[0]), VALUES))


def test_the_top_of_a_large_vocabulary(backend):
    x = normal(2, 20_000)
    (values, places), (weight, _), (gradient,) = value_and_gradients(lambda x: ops.top_k(x, 40), [x], backend)
    assert_same(places, np.argsort(-x)[:, :40])
    assert_same([values, np.take_along_axis(gradient, places, 1)], [-np.sort(-x)[:, :40], weight])
    assert np.count_nonzero(gradient) == 80


@given(arrays.arrays(np.int32, arrays.array_shapes(max_dims=2, max_side=20)), st.data())
def test_integers_sort_exactly(x, data):
    k = data.draw(st.integers(1, x.shape[-1]))
    assert_same(ops.sort(x), np.sort(x))
    assert_same(ops.top_k(x, k)[1], np.argsort(~x, kind="stable")[..., :k])


@given(st.data())
def test_indexing_is_that_of_numpy(data):
    x = normal(3, 4, 2)
    parts = [
        st.sampled_from([-2, 1, slice(None), slice(None, None, -1), slice(1, None), [1, -1], np.array([[0], [1]])])
    ] * data.draw(st.integers(1, 3))
    key = [data.draw(part) for part in parts]
    key.insert(data.draw(st.integers(0, len(key))), data.draw(st.sampled_from([None, ...])))
    assert_same(ops.get_item(x, tuple(key)), x[tuple(key)])


@given(st.data())
def test_einsum_is_that_of_numpy(data):
    sizes = dict(zip("abcd", (2, 3, 1, 4), strict=True))
    terms = data.draw(st.lists(st.text("abcd", min_size=1, max_size=4), min_size=1, max_size=3))
    kept = data.draw(st.permutations(sorted(set("".join(terms)))))[: data.draw(st.integers(0, 4))]
    equation = ",".join(terms) + data.draw(st.sampled_from(["", "->" + "".join(kept)]))
    xs = [np.random.default_rng(0).integers(-3, 4, [sizes[x] for x in term]).astype(np.float32) for term in terms]
    assert_same(ops.einsum(equation, *xs), np.einsum(equation, *xs))


@pytest.mark.parametrize("mode", ["edge", "wrap"])
def test_the_modes_of_padding_that_keras_lacks(mode):
    assert_same(ops.pad(normal(2, 3), [(1, 0), (4, 2)], mode), np.pad(normal(2, 3), [(1, 0), (4, 2)], mode))


def test_singular_and_larger_matrices():
    assert ops.det([[1.0, 2], [2, 4]]) == 0
    assert np.isnan(ops.cholesky([[1.0, 2], [2, 1]])).any()
    x = normal(24, 24) + 6 * np.eye(24)
    assert_close([ops.inv(x), *ops.qr(np.triu(x))], [np.linalg.inv(x), *np.linalg.qr(np.triu(x))])


def test_a_histogram_takes_edges_as_in_numpy():
    x, edges = normal(50), np.float32([-1, 0, 0.2, 3])
    assert_same(ops.histogram(x, edges), np.histogram(x, edges))


def test_capped_attention():
    q, k, v = (normal(1, 3, 1, 4, seed=seed) for seed in range(3))
    weights = special.softmax(0.7 * np.tanh(q[0, :, 0] @ k[0, :, 0].T / 2 / 0.7), -1)
    assert_close(ops.dot_product_attention(q, k, v, attn_logits_soft_cap=0.7)[0, :, 0], weights @ v[0, :, 0])


def test_the_gradient_of_a_product_of_segments(backend):
    _, (weight,), (gradient,) = value_and_gradients(
        lambda x: ops.segment_prod(x, [1, 0, 1, 1]), [np.float32([2, 3, 0, 5])], backend
    )
    assert_close(gradient, weight[[1, 0, 1, 1]] * [0, 1, 10, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.einsum("ij,jk", x), "no equation for 1"),
        (lambda x: ops.einsum("ijk", x), "does not fit"),
        (lambda x: ops.einsum("ij,jk", x, x), "do not agree"),
        (lambda x: ops.einsum("ij->k", x), "no operand has"),
        (lambda x: ops.tensordot(x, x, 1), "differ in size"),
        (lambda x: ops.top_k(x, 4), "cannot take 4"),
        (lambda x: ops.take_along_axis(x, [[3]], 1), "from -3 to 2"),
        (lambda x: gg.function(lambda x: ops.take_along_axis(x, x * 0 + 3, 1))(x), "take_along_axis .* has 3"),
        (lambda x: ops.take_along_axis(x, [0], 1), "as many axes"),
        (lambda x: ops.slice(x, (0, 0), (3, 1)), "does not fit"),
        (lambda x: ops.scatter([[5]], [1.0], (3,)), "indices for scatter"),
        (lambda x: ops.segment_sum(x, [0, 1, 2]), "one id for each row"),
        (lambda x: ops.rearrange(x, "a b -> a"), "each axis once"),
        (lambda x: ops.rearrange(x, "a (b c) -> a b c"), "Cannot split"),
        (lambda x: ops.roll(x, (1, 2, 3), (0, 1)), "one for each axis"),
        (lambda x: ops.quantile(x, 50), "from 0 to 1"),
        (lambda x: ops.inv(x), "square"),
        (lambda x: ops.inv(np.eye(513)), "up to 512"),
        (lambda x: ops.norm(x, 2), "not supported for 2 axes"),
        (lambda x: ops.fft(x), "pair"),
        (lambda x: ops.stft(x, 4, 1, 2), "at least 4"),
        (lambda x: ops.rfft(x, 1_000_003), "needs"),
        (lambda x: ops.eye(10**12), "needs"),
        (lambda x: ops.ctc_decode(x[None], [2], "beam_search"), "'greedy'"),
        (lambda x: ops.one_hot(x, 2, sparse=True), "`sparse`"),
        (lambda x: ops.pad(x, 1, "reflect", 2.0), "`constant_values`"),
        (lambda x: ops.dot_product_attention(x, x, x), "three times"),
        (lambda x: gg.function(ops.nonzero)(x), "depends on values"),
        (lambda x: ops.unique(gg.Input((3,))), "depends on values"),
        (lambda x: gg.function(lambda x: x[x > 0])(x), "mask as an index"),
        (lambda x: gg.function(lambda x: x[: ops.argmax(x)])(x), "gg.ops.slice"),
        (lambda x: gg.function(lambda x: ops.segment_sum(x, x[:, 0]))(x), "`num_segments`"),
        (lambda x: gg.function(lambda x: ops.while_loop(ops.any, ops.sin, x))(x), "`maximum_iterations`"),
        (lambda x: ops.map(ops.sin, gg.Input((3,))), "no symbolic tensors"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call(normal(2, 3))
