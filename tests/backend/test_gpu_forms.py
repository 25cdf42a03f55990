"""Vulkan's own forms against the portable path and NumPy, on random shapes and at the limits of a dispatch."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggnet as gg
from ggnet import layers as L
from ggnet.backend import devices, emit
from ggnet.backend.gpu import adam, dispatches, long_attention, row_ops
from ggnet.backend.portable import row_pieces
from ggnet.backend.program import Program
from ggnet.graph import functions as f
from ggnet.graph import nn, noise
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import placeholder
from ggnet.tracing.function import evaluate
from tests.backend import test_kernels
from tests.helpers import assert_close, assert_same, integers, normal, python, value_and_gradients

pytestmark = pytest.mark.usefixtures("vulkan_device")
small, pairs = test_kernels.small, test_kernels.pairs


def compare(function, shapes, threads=None, tolerance=2e-5):
    arrays = [normal(*shape, seed=index) for index, shape in enumerate(shapes)]
    gg.configure(cpu_kernels=False)
    expected, _, expected_gradients = value_and_gradients(function, arrays)
    values, _, gradients = value_and_gradients(function, arrays, "vulkan")
    assert_close(values, expected, tolerance)
    assert_close([values, gradients], [expected, expected_gradients], tolerance)


#: These are about how the CPU itself cuts or rounds its work.
CPU_ONLY = (
    "test_quantized_product_in_parts",
    "test_float_products_with_a_quantized_matrix",
    "test_product_in_bf16",
    "test_crossentropy_in_pieces",
    "test_rows_are_copied_in_parts",
)
PROPERTIES = [name for name, test in vars(test_kernels).items() if hasattr(test, "hypothesis") and name not in CPU_ONLY]


@pytest.mark.parametrize("name", PROPERTIES)
def test_what_holds_for_the_cpu_kernels(name, monkeypatch):
    # A third of the shapes: a software driver is slow, and compiles a shader for each window.
    monkeypatch.setattr(
        test_kernels, "compare", lambda *arguments: zlib.crc32(repr(arguments[1]).encode()) % 3 or compare(*arguments)
    )
    getattr(test_kernels, name)()


@pytest.mark.parametrize(
    ("batch", "depth", "rows", "columns"),
    [(1, 2048, 70, 3), (2, 2053, 9, 5), (3, 4099, 1, 2), (1, 6000, 3, 66), (1, 70001, 2, 1)],
)
def test_long_sums_in_pieces(batch, depth, rows, columns):
    def function(a, b):
        return [f.swapaxes(a, 1, 2) @ b / depth**0.5, f.sum(b, (0, 1)) / depth**0.5, f.max(b, 1)]

    compare(function, [(batch, depth, rows), (batch, depth, columns)], tolerance=5e-5)


@settings(max_examples=20)
@given(small, pairs, pairs, pairs, small, st.integers(1, 2), st.sampled_from(["same", "valid", "causal"]))
def test_depthwise_convolution_and_average_pooling(batch, size, strides, dilation, channels, multiplier, mode):
    def function(x, kernel, bias):
        windows = Window(size, strides, dilation), Window(size, strides)
        first, second = ((window, nn.window_padding(mode, (8, 7), window)) for window in windows)
        return nn.convolve_depthwise(x, kernel, bias, *first), nn.average_pool(x, *second)

    compare(function, [(batch, 8, 7, channels), (*size, channels, multiplier), (channels * multiplier,)])


@given(st.sampled_from([3, 50, 3000]), st.integers(1, 200), small)
def test_the_gradient_of_an_embedding(monkeypatch, vocabulary, tokens, width):
    monkeypatch.setattr(dispatches, "_TOKENS", 32)
    ids = integers(min(vocabulary, 40), tokens) * (vocabulary // 40 or 1)
    _, (weight,), (found,) = value_and_gradients(lambda x: f.take(x, ids, 0), [normal(vocabulary, width)], "vulkan")
    np.add.at(expected := np.zeros((vocabulary, width)), ids, weight)
    assert_close(found, expected)


@given(small, small, st.integers(1, 12), st.integers(1, 12), st.integers(1, 700), st.data())
def test_attention_in_blocks(monkeypatch, batch, heads, queries, keys, most, data):
    monkeypatch.setattr(long_attention, "MOST_SCORES", most)
    shapes = (batch, 1, queries, 1), (batch, 1, 1, keys), (queries, keys), (batch, heads, queries, keys)
    masks = [f.convert_to_tensor(integers(5, *shape) > 0) for shape in shapes if data.draw(st.booleans())]
    places, drops = f.arange(queries) if data.draw(st.booleans()) else None, data.draw(st.booleans())

    def function(q, k, v):
        return nn.attend(q, k, v, 0.6, masks, places, noise.dropout_mask(shapes[-1], 0.3) if drops else None)

    compare(function, [(batch, heads, queries, 4), (batch, heads, keys, 4), (batch, heads, keys, 3)])


def test_the_memory_of_attention_is_linear_in_the_length():
    def floats(length):
        model = gg.Sequential([gg.Input((length, 16)), L.TransformerBlock(2, causal=True, dropout=0.1)])
        model.compile("adam", "mse", backend="vulkan")
        data = gg.training.examples.gather(model, gg.tabular.routing.Given(*[normal(1, length, 16)] * 2))
        program = gg.Trainer(model)._prepare(data, 1, True).program
        return sum(program._needs) + program.nbytes // 4

    assert floats(16384) < 1.5 * floats(4096) < 16384**2 / 2


@pytest.mark.parametrize("shape", [(), (7,), (3, 100), (1000, 257), (noise.PAGE * noise.CHUNK + 300,)])
def test_noise_is_the_same_on_all_paths(shape):
    def draws(backend):
        return value_and_gradients(lambda _: [noise.dropout_mask(shape, 0.9), noise.uniform(shape)], [0.0], backend)[0]

    tuned = draws("cpu")
    gg.configure(cpu_kernels=False)
    assert_same(draws("cpu"), tuned)
    assert_same(draws("vulkan"), tuned)


@given(st.lists(st.tuples(small, st.sampled_from(["", "a", "b", "c", "ab", "bc"])), max_size=4))
def test_where_leaks_nothing_from_the_other_side(axes):
    a, b, c = (normal(*[1 if name in absent else size for size, absent in axes], seed=ord(name)) for name in "abc")
    a, b = np.where(a > 0.5, np.nan, a), np.where(b > 0.5, -np.inf, b)
    found = evaluate(lambda: f.where(f.greater(c, 0), a, b), devices.choose("vulkan"))
    np.testing.assert_array_equal(found, np.where(c > 0, a, b))


@given(small, st.sampled_from([1, 3, 64]), st.randoms())
def test_parts_that_are_computed_in_their_concatenation(rows, width, random):
    choices = [(random.randrange(4), random.random(), random.random()) for _ in range(8)]

    def function(x):
        made = [x, f.tanh(x)]
        for kind, first, second in choices:
            a, b = (made[int(share * len(made))] for share in (first, second))
            both = f.concatenate([f.sigmoid(a), b])
            made.append([both[rows:] * 2, (f.reshape(both, (2, rows, width)) * b)[0], a + b, both[:rows]][kind])
        return [made[-1], f.stack(made[-3:]), f.stack([f.stack(made[2:4]), f.stack(made[3:5])])]

    compare(function, [(rows, width)])


def test_adam_in_pieces_and_with_betas_near_one(monkeypatch):
    monkeypatch.setattr(adam, "MOST_UPDATED", 128)
    for beta in (0.999, 0.999999):

        def function(weight, g, m, rate, beta=beta):
            weight, m, v = nn.adam(weight, g, m, g * 0, rate / 100, 0.9, beta, 1e-7)
            return [f.stop_gradient(x) for x in (weight, m, v / (1 - beta))]

        compare(function, [(300,)] * 3 + [()])


def test_pooling_in_pieces(monkeypatch):
    monkeypatch.setattr(dispatches, "_MOST_POOLED", 100)
    compare(lambda x: nn.max_pool(x, Window((2, 2), (2, 2)), [(0, 0)] * 2), [(9, 5, 6, 17)])


@given(st.integers(1, 2_000_000))
def test_no_shader_is_launched_past_its_rows(count):
    firsts, counts = zip(*row_pieces(count), strict=True)
    assert list(firsts) == [0, *np.cumsum(counts)[:-1]] and sum(counts) == count
    assert all(rows <= 512 or (rows % 512 == 0 and rows <= 262144) for rows in counts)


@pytest.mark.parametrize(("rows", "width", "mean"), [(1100, 5, 0), (9, 64, 100), (1030, 256, None)])
def test_norms_in_pieces(rows, width, mean, monkeypatch):
    monkeypatch.setattr(row_ops, "_MOST_ROWS", 512)
    centre, shapes = mean is not None, [(rows, width), (width,)]
    compare(lambda x, scale: nn.normalize_rows(x + (mean or 0), scale, None, 1e-3, centre), shapes)


def test_a_product_wider_than_one_dispatch():
    model, x = gg.Sequential([gg.Input((2,)), L.Dense(2**21)]), normal(9, 2)
    assert_close(model.to("vulkan").predict(x), x @ model.get_weights()[0])


def test_a_tensor_beyond_32_bit_addresses_is_refused(monkeypatch):
    monkeypatch.setattr(emit, "_ADDRESSABLE", 1 << 20)
    monkeypatch.setattr(emit, "_ALWAYS_BINDABLE", 1 << 20)
    x = placeholder((1024, 257))
    with pytest.raises(MemoryError, match=r"One tensor of tanh needs 1\.05 MB"):
        Program(devices.choose("vulkan"), [x], [f.tanh(x)])


def test_with_f16_operands_sums_stay_in_float32_and_noise_stays_exact():
    code = """
        gg.configure(matmul_precision="f16")
        x = np.full((16, 3, 3, 200), 64, np.float32)
        for layer in (L.Dense(16, kernel_initializer="ones"), L.Conv2D(16, 3, kernel_initializer="ones")):
            assert_same(*(gg.Sequential([layer]).to(on).predict(8 * x) for on in ("vulkan", "cpu")))
        dropout = lambda x: L.Dropout(0.4, seed=1)(x, training=True)
        assert_same(*(value_and_gradients(dropout, [x], on) for on in ("vulkan", "cpu")))
    """
    python(code)


@pytest.mark.parametrize("subgroup", [4, 16])
def test_products_with_other_sizes_of_subgroup(subgroup):
    code = """
        for rows, depth, columns in [(4099, 2, 1), (2048, 70, 3), (300, 33, 60), (3, 300, 70)]:
            model, x = gg.Sequential([gg.Input((depth,)), L.Dense(columns)]).to("vulkan"), normal(rows, depth)
            assert_close(model.predict(x, rows), x @ model.get_weights()[0])
    """
    # Lavapipe's subgroup is one vector.
    python(code, LP_NATIVE_VECTOR_WIDTH=str(32 * subgroup), GGNET_TRIAL="0")


def test_the_gradient_of_a_deep_kernel_with_subgroups_of_four():
    code = """
        from tests.backend.test_gpu_forms import Window, compare, nn
        convolve = lambda x, kernel: nn.convolve(x, kernel, None, Window((3, 3), (1, 1)), [(0, 0)] * 2)
        compare(convolve, [(2, 9, 9, 70), (3, 3, 70, 18)])
    """
    python(code, LP_NATIVE_VECTOR_WIDTH="128", GGNET_TRIAL="0")
