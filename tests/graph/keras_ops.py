"""Calls of `keras.ops`, which get either library's `ops` as `m`. A case's name starts with that of its op."""

import keras
import numpy as np

import ggnet as gg
from tests.helpers import normal

V, A, S, B = (7,), (3, 4), (2, 4, 4), (2, 3, 4)
IMAGES, SIGNAL = (2, 6, 4, 4), (2, 40)
IDS = np.int32([2, 0, 2, -1, 3, 2, 9])
INTS = np.int32([0, 1, -1, 12, -77, 2**31 - 1, -(2**31), 123456789])
WITH_NAN = np.where([[1, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]], np.nan, normal(*A)).astype(np.float32)
TIES = np.float32([[1, 3, 1, 0, 3, 3, -2, 1, 0, 5, 1], [2] * 11])
INSIDE = np.linspace(-0.95, 0.95, 21, dtype=np.float32)
WIDE = np.float32([-30, -7.5, -3.2, -1.1, -0.7, -0.3, -0.01, 0.02, 0.4, 0.6, 0.9, 1.3, 2.8, 6.5, 40])
POSITIVE = np.abs(WIDE)


def ids(m, x, count):
    """Indices that are computed in the graph."""
    return m.cast(m.sigmoid(x) * count, "int32")


def activations(m):
    return (gg if m is gg.ops else keras).activations


def definite(m, x):
    return m.matmul(x, m.swapaxes(x, -1, -2)) + 2 * np.eye(x.shape[-1], dtype=np.float32)


def each(names, function, *inputs):
    """`function` takes the op in place of `m`."""
    return {name: (lambda m, *xs, name=name: function(getattr(m, name), *xs), *inputs) for name in names.split()}


def plain(op, *xs):
    return op(*xs)


def along_axes(op, x):
    return [op(x), op(x, 0), op(x, axis=-1, keepdims=True)]


def quantiles(op, x, q):
    methods = "linear", "lower", "higher", "midpoint", "nearest"
    return [op(x, q[1]), *(op(x, np.float32(q), 1, method) for method in methods), op(x, q[1], (0, 1), keepdims=True)]


def sliding(op, x, kernel):
    return [op(x, kernel), op(x, kernel, 2, "same"), op(x, kernel, dilation_rate=2, padding="same")]


ELEMENTWISE = {
    **each(
        "absolute angle arcsinh arctan cbrt ceil celu conj conjugate deg2rad erfc fabs hard_shrink hard_sigmoid "
        "hard_silu hard_swish hard_tanh imag isreal log_sigmoid rad2deg real reciprocal relu6 signbit sinc soft_shrink "
        "softsign sparse_plus sparse_sigmoid squareplus swish tan tanh_shrink trunc",
        plain,
        WIDE,
    ),
    **each("cosh exp2 i0 sinh", plain, WIDE / 4),
    **each("arccos arcsin arctanh erfinv log1p", plain, INSIDE),
    **each("log2 log10", plain, POSITIVE),
    **each("arccosh", plain, POSITIVE + 1),
    **each("isfinite isinf isnan isneginf isposinf", plain, np.float32([0, -2, np.inf, -np.inf, np.nan])),
    **each("arctan2 floor_divide fmax fmin fmod heaviside hypot logaddexp logaddexp2 mod true_divide", plain, B, (4,)),
    **{
        f"{name} of integers": case
        for name, case in each("floor_divide fmod mod", lambda op: op(INTS[:5, None], np.int32([3, -5]))).items()
    },
    **each("bitwise_and bitwise_or bitwise_xor", lambda op: op(INTS[:, None], INTS)),
    **each("bitwise_invert bitwise_not", lambda op: [op(INTS), op(INTS > 0)]),
    **each(
        "bitwise_left_shift bitwise_right_shift left_shift right_shift",
        lambda op: op(INTS[:, None], np.int32([0, 1, 5, 30, 31, 40])),
    ),
    **each("allclose isclose", lambda op, x: [op(x, x + 1e-3), op(x, x + 1e-3, 0, 1e-2, True), op(x, x)], WITH_NAN),
    "celu alpha": (lambda m, x: m.celu(x, 0.4), WIDE),
    "glu": (lambda m, x: [m.glu(x), m.glu(x, 0)], B),
    "ldexp": (lambda m, x: m.ldexp(x, np.int32([-3, 0, 1, 4])), A),
    "logical_xor": (lambda m, x, y: m.logical_xor(x > 0, y > 0), A, A),
    "nan_to_num": (lambda m, x: m.nan_to_num(x, 1, 2, 3), np.float32([4, np.nan, np.inf, -np.inf])),
    "round": (lambda m, x: [m.round(x), m.round(x / 7, 2), m.round(INTS[:5], -1)], np.arange(-6, 7, 0.5, np.float32)),
    "saturate_cast": (lambda m, x: [m.saturate_cast(x * 9, kind) for kind in ("uint8", "int8", "int32")], WIDE),
    "select": (lambda m, x, y: m.select([x > 0.5, y > 0], [x, y], 3.0), A, A),
    "sparsemax": (lambda m, x: [m.sparsemax(x), m.sparsemax(x, 1)], B),
    "threshold": (lambda m, x: m.threshold(x, 0.5, -2.0), WIDE),
}
MAKING = {
    **each("bartlett blackman hamming hanning", lambda op: op(9)),
    **each("eye tri", lambda op: [op(3), op(3, 5, 1), op(4, 2, -1, "int32")]),
    **each("tril triu", lambda op, x: [op(x), op(x, 1), op(x, -1)], B),
    "array": (lambda m, x: [m.array([1, 2]), m.array([[0.5]]), m.array(x), m.array([1, 2], "float32")], A),
    "empty": (lambda m: m.empty((2, 3)),),
    "empty_like": (lambda m, x: m.empty_like(x), A),
    "full_like": (lambda m, x: [m.full_like(x, 2.5), m.full_like(x, 3, "int32")], A),
    "geomspace": (lambda m: [m.geomspace(1, 500, 6), m.geomspace(np.float32([-1, 2]), np.float32([-9, 3]), 4, False)],),
    "identity": (lambda m: m.identity(3),),
    "kaiser": (lambda m: m.kaiser(9, 3.0),),
    "linspace": (
        lambda m, a, b: [m.linspace(0, 1, 5), m.linspace(a, b, 4, False, True, axis=1), m.linspace(a, 2.0, 1)],
        A,
        (4,),
    ),
    "linspace of integers": (lambda m: m.linspace(-3, 8, 5, dtype="int32"),),
    "logspace": (lambda m, x: [m.logspace(0, 2, 5), m.logspace(x, x + 1, 3, base=2, axis=-1)], V),
    "meshgrid": (lambda m, a, b: [m.meshgrid(a, b), m.meshgrid(a, b, a, indexing="ij")], V, (3,)),
    "vander": (lambda m, x: [m.vander(x), m.vander(x, 3, True)], (4,)),
}
MOVING = {
    **each("fliplr flipud ravel", plain, B),
    **each("dstack hstack vstack", lambda op, v, a, b: [op([v, v]), op([a, a]), op([b, b])], V, A, B),
    **each("dsplit hsplit vsplit", lambda op, x: [op(x, 2), op(x, [1])], S),
    "append": (lambda m, a, b: [m.append(a, b), m.append(a, b, 0)], A, (2, 4)),
    "array_split": (lambda m, x: m.array_split(x, 3), V),
    "diag": (lambda m, v, a: [m.diag(v), m.diag(v, -2), m.diag(a), m.diag(a, 2)], V, A),
    "diagflat": (lambda m, x: m.diagflat(x, 1), (2, 2)),
    "diagonal": (lambda m, x: [m.diagonal(x), m.diagonal(x, -1, 2, 1), m.diagonal(x, 1, 0, 2)], B),
    "rearrange": (lambda m, x: m.rearrange(x, "a b (c d) -> (d a) c b", c=2), B),
    "roll": (lambda m, x: [m.roll(x, 5), m.roll(x, (1, -2), (0, 2)), m.roll(x, 4, 2), m.roll(x, 1, (1, 2))], B),
    "roll by a tensor": (lambda m, x: m.roll(x, m.argmax(x[0]) + 1, 1), A),
    "rot90": (lambda m, x: [m.rot90(x, k, (2, 0)) for k in range(-1, 3)], B),
    "slice": (
        lambda m, x: [m.slice(x, (0, 1, 1), (2, -1, 2)), m.slice(x, (1, ids(m, x[0, 0, 0], 3), 9), (1, 2, 2))],
        B,
    ),
    "slice_update": (
        lambda m, x, y: [m.slice_update(x, (1, 0, 2), y), m.slice_update(x, (0, ids(m, x[0, 0, 0], 3), -3), y)],
        B,
        (1, 2, 2),
    ),
    "take_along_axis": (
        lambda m, x, y: [m.take_along_axis(x, ids(m, y, 12) - 6, 1), m.take_along_axis(x, ids(m, y[:1], 3), 0)],
        (3, 12),
        (3, 12),
    ),
    "unravel_index": (lambda m, x: m.unravel_index(ids(m, x, 24), B), V),
    **each(
        "segment_max segment_min segment_sum",
        lambda op, x: [op(x, IDS, 4)[::2], op(x[:3, 0], np.int32([1, 0, 1]), 2), op(INTS[:7], IDS, 4)],
        (7, 2),
    ),
    # JAX has no gradient for it.
    "segment_prod": (lambda m: [m.segment_prod(WIDE[:7], IDS, 4), m.segment_prod(INTS[:7], IDS, 4)],),
    "scatter": (lambda m, x, y: m.scatter(ids(m, x, 3), y, (3, 3, 2)), (7, 2), (7, 2)),
    "scatter_update": (
        lambda m, x, y: [
            *(m.scatter_update(x, np.int32([[1, 2], [0, -1], [1, 2]]), y, how) for how in ("add", "max", "min")),
            m.scatter_update(x, np.int32([[1, 2], [0, 0], [1, 0]]), y),
            m.scatter_update(m.stop_gradient(x), np.int32([[1], [1]]), m.stop_gradient(y), "mul"),
        ],
        B,
        A,
    ),
}
ORDERING = {
    **each("argsort sort", lambda op, x, y: [op(x), op(x, 0), op(x, None), op(y), op(INTS)], A, TIES),
    "argmin": (lambda m, x: along_axes(m.argmin, x), TIES),
    "argpartition": (lambda m, x: m.argpartition(x, 2)[:, 2], A),
    "digitize": (lambda m, x: [m.digitize(x, np.float32(bins)) for bins in ([0, 1, 3], [3, 1, 0])], TIES),
    "histogram": (lambda m, x: [m.histogram(m.stop_gradient(x[0]), *how) for how in [(4,), (3, (0, 3))]], TIES),
    "in_top_k": (lambda m, x: [m.in_top_k(np.int32([2, 5]), x, k) for k in (4, 5)], TIES),
    "isin": (lambda m, x: [m.isin(x, np.float32([5, 0, 2])), m.isin(INTS, INTS[3:6], invert=True)], TIES),
    "searchsorted": (lambda m, x: [m.searchsorted(np.sort(TIES[0]), x, side) for side in ("left", "right")], TIES),
    "top_k": (lambda m, x, y: [m.top_k(x, 1), m.top_k(x, 3), m.top_k(y, 9), m.top_k(INTS, 2)], TIES, (2, 2, 37)),
}
SUMMARIES = {
    **each("amax amin median prod ptp", along_axes, B),
    **each("nanargmax nanargmin nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar", along_axes, WITH_NAN),
    **each("nancumprod nancumsum", lambda op, x: [op(x), op(x, 1)], WITH_NAN),
    **each("quantile", lambda op, x: quantiles(op, x, [0, 0.3, 0.5, 1]), A),
    **each("percentile", lambda op, x: quantiles(op, x, [0, 30, 50, 100]), A),
    **each("nanquantile", lambda op, x: quantiles(op, x, [0, 0.3, 0.5, 1]), WITH_NAN),
    **each("nanpercentile", lambda op, x: op(x, 30, 1), WITH_NAN),
    "average": (lambda m, x, w: [m.average(x), m.average(x, 2, w * w), m.average(x, (0, 2), x * x)], B, (4,)),
    "corrcoef": (lambda m, x: m.corrcoef(x), A),
    "count_nonzero": (lambda m, x: [m.count_nonzero(x), m.count_nonzero(x, 1)], TIES),
    "cumprod": (lambda m, x: [m.cumprod(x), m.cumprod(x, 1)], TIES[:, :5]),
    "diff": (lambda m, x: [m.diff(x), m.diff(x, 2, 1), m.diff(x > 0)], B),
    "prod with a zero": (lambda m, x: [m.prod(x, 1), m.prod(INTS[1:5])], TIES),
    "trapezoid": (lambda m, y, x: [m.trapezoid(y, dx=0.5), m.trapezoid(y, x[:, 0], axis=0), m.trapezoid(y, x)], A, A),
}
EQUATIONS = {
    "ij,jk": [A, (4, 2)],
    "bij,bkj->bki": [B, S],
    "...j, ...kj -> ...k": [B, (3, 5, 4)],
    "bii->ib": [S],
    "ij->": [A],
    "i,j->ji": [V, V],
    "ab,bc,cd,a->d": [A, (4, 2), (2, 5), (3,)],
    "abc,abc->b": [B, (2, 1, 4)],
    "ab,cb->c": [A, A],
}
PRODUCTS = {
    **{f"einsum {text}": (lambda m, *xs, text=text: m.einsum(text, *xs), *xs) for text, xs in EQUATIONS.items()},
    **each("inner kron outer", plain, B, A),
    "cdist": (lambda m, a, b: m.cdist(a, b), B, (5, 4)),
    "cross": (lambda m, a, b: [m.cross(a, b[:, 0], 0), m.cross(a, b, axis=0), m.cross(a[:2], b[:2], axis=0)], A, A),
    "dot": (lambda m, a, b: [m.dot(a, b), m.dot(a, b[0, 0]), m.dot(a[0, 0, 0], b)], B, S),
    "tensordot": (lambda m, a, b: [m.tensordot(a, b, axes) for axes in (2, 0, [[2, 1], [1, 0]], (1, 0))], B, A),
    "trace": (lambda m, x: [m.trace(x), m.trace(x, 1, 1, 2)], B),
    "vdot": (lambda m, a, b: m.vdot(a, b), A, (12,)),
    **each("fft fft2 ifft2", lambda op, a, b: op((a, b)), (2, 5, 6), (2, 5, 6)),
    "fft in two steps": (lambda m, a, b: [m.fft((a, b)), m.rfft(a), m.irfft((a, b))], (2, 600), (2, 600)),
    "rfft": (lambda m, x: [m.rfft(x, n) for n in (None, 5, 12)], V),
    "irfft": (lambda m, a, b: [m.irfft((a, b), n) for n in (None, 5, 13, 20)], V, V),
    "extract_sequences": (lambda m, x: m.extract_sequences(x, 7, 3), SIGNAL),
    "stft": (
        lambda m, x: [m.stft(x, 8, 3, 11), m.stft(x, 8, 4, 8, "hamming", False), m.stft(x, 6, 2, 8, None)],
        SIGNAL,
    ),
    "istft": (
        lambda m, *x: [m.istft(x, 6, 2, 8), m.istft(x, 8, 4, 8, 15, "hamming", False), m.istft(x, 6, 2, 8, None, None)],
        (2, 6, 5),
        (2, 6, 5),
    ),
    "correlate": (
        lambda m, a, b: [m.correlate(*pair, mode) for pair in [(a, b), (b, a)] for mode in ("valid", "same", "full")],
        V,
        (4,),
    ),
}
LINEAR_ALGEBRA = {
    **each("det inv lu_factor slogdet", plain, S),
    "cholesky": (lambda m, x: [m.cholesky(definite(m, x), upper) for upper in (False, True)], S),
    "cholesky_inverse": (lambda m, x: [m.cholesky_inverse(definite(m, x[0]), upper) for upper in (False, True)], S),
    "logdet": (lambda m, x: m.logdet(definite(m, x)), S),
    "norm of vectors": (lambda m, x: [m.norm(x, order, 1) for order in (None, 0, 1, 3, -1, np.inf, -np.inf)], B),
    "norm of matrices": (lambda m, x: [m.norm(x, order, (2, 0), True) for order in ("fro", 1, -1, np.inf, -np.inf)], B),
    "qr": (lambda m, a, b: [m.qr(a), m.qr(b), m.qr(m.stop_gradient(b), "complete")], S, (5, 3)),
    "solve": (lambda m, a, b: [m.solve(a, b), m.solve(a[0], b[0, :, 0])], S, (2, 4, 3)),
    "solve_triangular": (lambda m, a, b: [m.solve_triangular(definite(m, a), b, low) for low in (False, True)], S, S),
}
NETWORKS = {
    **each("adaptive_average_pool adaptive_max_pool", lambda op, x: op(x, (4, 2)), IMAGES),
    **each("average_pool max_pool", lambda op, x: [op(x, 2, 2), op(x, 3, 2, "same")], IMAGES),
    **each("conv depthwise_conv", sliding, IMAGES, (3, 2, 4, 2)),
    **each("conv_transpose", sliding, IMAGES, (3, 2, 5, 4)),
    **each("depth_to_space space_to_depth", lambda op, x: [op(x, 2), op(x, 2, "channels_first")], (2, 8, 4, 8)),
    "separable_conv": (lambda m, *xs: m.separable_conv(*xs), IMAGES, (3, 2, 4, 2), (1, 1, 8, 3)),
    "batch_normalization": (
        lambda m, x, a: [
            m.batch_normalization(x, a[0], a[1] ** 2, 1, a[2], a[3]),
            m.batch_normalization(x, x[0, 0], x[0, 1] ** 2, -1),
        ],
        B,
        (4, 3),
    ),
    "layer_normalization": (
        lambda m, x, a: [
            m.layer_normalization(x),
            m.layer_normalization(x, a, a * 2, (1, 2), 1e-3),
            m.layer_normalization(x, a[:, 0], axis=1),
        ],
        B,
        A,
    ),
    "rms_normalization": (lambda m, x, a: [m.rms_normalization(x), m.rms_normalization(x, a, (1, 2), 0.1)], B, A),
    "moments": (lambda m, x: [m.moments(x, [0, 2]), m.moments(x, [1], True)], B),
    "binary_crossentropy": (
        lambda m, a, b: [
            m.binary_crossentropy(m.sigmoid(a), *how) for how in [(b, True), (m.sigmoid(b),), (b * b / 9,)]
        ],
        A,
        A,
    ),
    "categorical_crossentropy": (
        lambda m, a, b: [m.categorical_crossentropy(a * a, *how) for how in [(b, True, 1), (m.softmax(b),), (b * b,)]],
        B,
        B,
    ),
    "sparse_categorical_crossentropy": (
        lambda m, a, b: [m.sparse_categorical_crossentropy(ids(m, a, 5), *how) for how in [(b, True), (b * b,)]],
        (2, 3, 1),
        B,
    ),
    "ctc_loss": (lambda m, x: m.ctc_loss(np.int32([[1, 2], [3, 0]]), x, np.int32([2, 1]), np.int32([4, 3])), S),
    "ctc_decode": (
        lambda m, x: [m.ctc_decode(x, np.int32([12, 7]), merge_repeated=merges) for merges in (True, False)],
        (2, 12, 3),
    ),
    "dot_product_attention": (
        lambda m, q, k, v, bias: [
            m.dot_product_attention(q, k, v),
            m.dot_product_attention(q, k, v, mask=np.tri(3, 5, 1, bool)[None, None], scale=0.3, is_causal=True),
            m.dot_product_attention(q, k, v, bias, is_causal=True),
        ],
        (2, 3, 4, 6),
        (2, 5, 2, 6),
        (2, 5, 2, 6),
        (2, 1, 3, 5),
    ),
    "multi_hot": (lambda m, x: [m.multi_hot(ids(m, x, 6), 5), m.multi_hot(ids(m, x[0], 6), 6, dtype="int32")], A),
    "psnr": (lambda m, a, b: m.psnr(a, b, 2.0), A, A),
    "unfold": (lambda m, x: [m.unfold(x, 2), m.unfold(x, (2, 3), (2, 1), 1, 2)], IMAGES),
    "fold": (lambda m, x: [m.fold(x, (4, 4), 2), m.fold(x, (5, 5), (2, 3), (2, 1), 1, 2)], (2, 12, 9)),
}
FUNCTIONS = {
    "associative_scan": (
        lambda m, a, b: [
            m.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b)),
            m.associative_scan(lambda x, y: x * y, a, True, 1),
        ],
        (7, 4),
        (7, 4),
    ),
    "jvp": (lambda m, a, b: m.jvp(lambda x: (m.sin(x) * x, x + 1), (a,), (b,), has_aux=True), A, A),
    "map": (lambda m, a, b: m.map(lambda xs: m.sum(xs[0] * xs[1]), (a, b)), A, A),
    "vectorized_map": (lambda m, x: m.vectorized_map(lambda row: m.outer(m.sort(row), row), x), A),
    "switch": (lambda m, x: [m.switch(m.argmax(x[0]) * 0 + n, [m.sin, m.cos, m.exp], x) for n in (-1, 1, 5)], A),
}
ACTIVATIONS = {
    "activations.mish": (lambda m, x: activations(m).mish(x), WIDE),
    "activations.relu": (
        lambda m, x: [activations(m).relu(x, *how) for how in [(), (0.1,), (0, 2.0), (0.1, 6, 0.5), (0.2, 1.0, -1.0)]],
        WIDE,
    ),
}
#: Of the basic ops, the arguments and habits that their own tests lack.
HABITS = {
    "max initial": (lambda m, x: [m.max(x, 1, initial=0.5), m.min(x, 1, initial=-0.5)], A),
    "one_hot axis": (lambda m, x: m.one_hot(ids(m, x, 5), 4, 1, "int32"), A),
    "pad modes": (lambda m, x: [m.pad(x, [(1, 5), (2, 0)], mode) for mode in ("reflect", "symmetric")], A),
    "repeat each": (lambda m, x: [m.repeat(x, np.int32([2, 0, 1]), 0), m.repeat(x, np.int32([2]), 1)], A),
    "softmax axes": (lambda m, x: [m.softmax(x, (0, 2)), m.softmax(x, None), m.log_softmax(x, (0, 2))], B),
    "split at an array": (lambda m, x: m.split(x, np.array([1, 3]), 1), A),
    "get_item by arrays": (
        lambda m, x: [
            x[np.array([1, 0, -1])],
            x[:, ids(m, x[0], 3)],
            x[ids(m, x[0, 0], 2), :, ids(m, x[1], 4) - 4],
            x[:, np.array([[0], [2]]), np.array([1, 3])],
            x[1, None, ::-1, ids(m, x[0, 0], 4)],
            x[:, np.array([True, False, True])],
            x[..., 0, m.argmax(x[0, 0])],
        ],
        B,
    ),
    "mod operators": (
        lambda m, x, y: [x % y, 3 % y, x // y, 3 // y, +x.T, np.ones(4) % y, (IDS[:4] > 0) & (x > 0), True | (x > 0)],
        A,
        A,
    ),
}
CASES = ELEMENTWISE | MAKING | MOVING | ORDERING | SUMMARIES | PRODUCTS | LINEAR_ALGEBRA | NETWORKS | FUNCTIONS
CASES |= ACTIVATIONS | HABITS


def inputs_of(name):
    return [normal(*x, seed=seed) if isinstance(x, tuple) else x for seed, x in enumerate(CASES[name][1:])]
