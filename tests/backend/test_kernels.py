"""Every CPU kernel against the portable lowering, on random shapes and thread counts.

`make sanitize` runs this file under AddressSanitizer, at each vector width.
"""

import copy
import ctypes
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet.backend import pieces, planner, program
from ggnet.backend.cpu import chains, intake, kernel_calls, kernels, tuned
from ggnet.backend.packed import types
from ggnet.graph import functions as f
from ggnet.graph import nn, noise
from ggnet.graph.matrices import Matrix
from ggnet.graph.primitives import Window, gather
from ggnet.graph.recurrence import Cell, recur
from ggnet.networks import packing
from ggnet.quant import quantizing
from ggnet.training import pacing
from tests.helpers import ROOT, assert_close, assert_same, integers, mlp, normal, relative, value_and_gradients

threads = st.integers(1, 5)
small, medium = st.integers(1, 5), st.integers(1, 70)
large = st.one_of(medium, st.integers(250, 560))
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
activations = st.sampled_from([None, "relu", "tanh"])


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """Threads and recomputing for even the smallest program; and, under AddressSanitizer, poison after every block."""
    monkeypatch.setattr(kernel_calls, "_LEAST_WORK", 0)
    monkeypatch.setattr(chains, "_LARGE", 64)
    monkeypatch.setattr(tuned, "_LEAST_TURNED", 1000)
    sanitizer = ctypes.CDLL(None)
    if not hasattr(sanitizer, "__asan_poison_memory_region"):
        return
    poison, unpoison = (sanitizer[f"__asan_{name}_memory_region"] for name in ("poison", "unpoison"))
    aligned, run = planner.aligned, program.Program.run
    for module in (planner, program):
        monkeypatch.setattr(module, "aligned", lambda size: aligned(size) + 64)
    monkeypatch.setattr(planner.Arenas, "give_back", lambda *_: None)

    def guarded_run(self):
        places = {(*self._locate(block), block.size) for x in self._instructions for block in (*x.reads, *x.writes)}
        gaps = [
            (ctypes.c_void_p(buffer.base + 4 * (start + size)), ctypes.c_size_t(256)) for buffer, start, size in places
        ]
        for gap in gaps:
            poison(*gap)
        run(self)
        for gap in gaps:
            unpoison(*gap)

    monkeypatch.setattr(program.Program, "run", guarded_run)


def compare(function, shapes, count, tolerance=2e-5):
    arrays = [normal(*shape, seed=index) for index, shape in enumerate(shapes)]
    gg.configure(cpu_kernels=False, threads=1)
    expected, _, expected_gradients = value_and_gradients(function, arrays)
    gg.configure(cpu_kernels=True, threads=count)
    values, _, gradients = value_and_gradients(function, arrays)
    assert_close(values, expected, tolerance)
    # Beside the values, because a gradient that cancels to nothing has no scale of its own.
    assert_close([values, gradients], [expected, expected_gradients], tolerance)


@given(large, large, large, st.booleans(), st.booleans(), st.booleans(), activations, threads)
def test_product(rows, depth, columns, flip_a, flip_b, has_bias, activation, count):
    def function(a, b, bias):
        a, b = (f.transpose(x) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
        # On a grid, so that both paths get exact sums and agree on which side of relu's kink they lie.
        a, b, bias = (x + f.stop_gradient(f.floor(8 * x) / 32 - x) for x in (a, b, bias))
        y = nn.dense(a, b, bias if has_bias else None)
        return getattr(f, activation)(y) if activation else y

    compare(function, [(rows, depth)[:: 1 - 2 * flip_a], (depth, columns)[:: 1 - 2 * flip_b], (columns,)], count)


@given(medium, large, medium, st.integers(1, 9), threads)
def test_sums_of_products(rows, depth, columns, rank, count):
    def function(x, w, a, b):
        thin = x @ a @ b
        # `thin` is computed once, so the sum must not write over it.
        return x @ w + x @ a @ b + (x * x) @ w, thin * 2

    compare(function, [(rows, depth), (depth, columns), (depth, rank), (rank, columns)], count)


@given(medium, large, large, st.sampled_from(["f16", "q4_0", "q8_0", "q6_k"]), st.booleans(), threads)
def test_float_products_with_a_quantized_matrix(rows, depth, columns, kind, is_table, count):
    gg.configure(threads=count)
    matrix = Matrix.inputs_last((depth, columns)) if is_table else Matrix.inputs_first((depth, columns))
    weight = gg.Variable(normal(depth, columns))
    packing.hold(weight, quantizing.pack(weight.numpy(), matrix, types()[kind], None))
    (y,), (g,), (slope,) = value_and_gradients(lambda x: nn.dense(x, weight, None), [x := normal(rows, depth, seed=1)])
    assert_close([y, slope], [x @ weight.numpy(), g @ weight.numpy().T], 2e-5)


@given(pairs, st.integers(1, 4), st.integers(64, 90), st.tuples(medium, medium), st.booleans(), threads)
def test_attention_to_a_cache(leading, queries, keys, widths, is_masked, count):
    places = f.convert_to_tensor(integers(keys + 2, queries) * 1.0)
    masks = [
        f.convert_to_tensor(integers(2, leading[0], 1, queries, keys) * (np.arange(queries)[:, None] > 0.0))
    ] * is_masked
    shapes = [(*leading, queries, widths[0]), (*leading, keys, widths[0]), (*leading, keys, widths[1])]
    compare(lambda q, k, v: nn.attend(q, k, v, 0.2, masks, places, None), shapes, count)


@given(small, small, medium, medium, medium, st.permutations(range(4)), threads)
def test_batched_product_of_views(batch, heads, rows, depth, columns, order, count):
    shape = batch, heads, rows, depth
    stored = [shape[axis] for axis in np.argsort(order)]
    compare(lambda a, b: f.transpose(a, order) @ b, [stored, (heads, depth, columns)], count)


@given(small, pairs, pairs, pairs, st.integers(1, 40), st.integers(1, 40), st.sampled_from(["same", "valid"]), threads)
def test_convolution(batch, size, strides, dilation, channels, filters, mode, count):
    window, image = Window(size, strides, dilation), (8, 7)
    padding = nn.window_padding(mode, image, window)
    shapes = [(batch, *image, channels), (*size, channels, filters), (filters,)]
    compare(lambda x, kernel, bias: f.tanh(nn.convolve(x / 8, kernel, bias, window, padding)), shapes, count)
    shapes[1] = (*size, filters, channels)
    compare(lambda x, kernel, bias: nn.convolve_transposed(x, kernel, bias, window, padding), shapes, count)


wide, sides = st.integers(16, 50), st.tuples(st.integers(9, 14), st.integers(9, 14))
margins = st.tuples(st.integers(0, 3), st.integers(0, 3))


@given(st.integers(2, 5), sides, wide, wide, margins, margins, st.booleans(), threads)
def test_winograd(batch, image, channels, filters, above, beside, has_bias, count):
    def function(x, kernel, bias):
        return nn.convolve(x, kernel / 12, bias if has_bias else None, Window((3, 3), (1, 1)), [above, beside])

    compare(function, [(batch, *image, channels), (3, 3, channels, filters), (filters,)], count, 5e-6)


@given(small, pairs, pairs, pairs, st.integers(1, 40), st.integers(1, 2), margins, margins, threads)
def test_depthwise(batch, size, strides, dilation, channels, multiplier, above, beside, count):
    shapes = [(batch, 7, 11, channels), (*size, channels, multiplier), (channels * multiplier,)]
    compare(
        lambda *given: nn.convolve_depthwise(*given, Window(size, strides, dilation), [above, beside]), shapes, count
    )


@given(pairs, st.sampled_from([(1, 1), (1, 2)]), pairs, st.integers(2, 5), small, st.integers(1, 20), margins, threads)
def test_grouped_convolution(size, strides, dilation, groups, depth, filters, margin, count):
    shapes = [(2, 7, 8, groups * depth), (*size, depth, groups * filters), (groups * filters,)]
    compare(lambda *given: nn.convolve(*given, Window(size, strides, dilation), [margin, margin]), shapes, count)


@given(pairs, pairs, pairs, st.sampled_from([2, 4, 8, 16]), st.integers(2, 13), margins, threads)
def test_convolution_in_small_groups(size, strides, dilation, depth, groups, margin, count):
    shapes = [(2, 7, 8, groups * depth), (*size, depth, groups * depth), (groups * depth,)]
    compare(lambda *given: nn.convolve(*given, Window(size, strides, dilation), [margin, margin]), shapes, count)


@given(st.sampled_from(["dense", "plain", "winograd", "depthwise"]), wide, st.sampled_from([None, 0.5, 0]), threads)
def test_a_fixed_norm_and_a_relu_fold_into_the_kernel_before(kind, channels, ceiling, count):
    window, padding = Window((3, 3), (1, 1 + (kind == "plain"))), [(1, 1)] * 2
    convolve = nn.convolve_depthwise if kind == "depthwise" else nn.convolve
    shape = {"dense": (channels, channels), "depthwise": (3, 3, channels, 1)}.get(kind, (3, 3, channels, channels))

    def function(x, kernel, bias, mean, variance, scale, offset):
        y = nn.dense(x, kernel / 9, bias) if kind == "dense" else convolve(x, kernel / 9, bias, window, padding)
        y = f.relu(nn.standardize(y - mean, f.abs(variance), scale, offset, 0.1))
        return f.stop_gradient(y if ceiling is None else f.minimum(y * 1.0, ceiling))

    compare(function, [(16, 16, 16, channels), shape, *[(channels,)] * 5], count)


@given(small, pairs, pairs, medium, st.sampled_from(["same", "valid"]), st.booleans(), threads)
def test_max_pool_with_ties(batch, size, strides, channels, mode, after_relu, count):
    window = Window(size, strides)

    def function(x):
        x = f.floor(2 * x) + (x - f.stop_gradient(x))
        return nn.max_pool(f.relu(x) if after_relu else x, window, nn.window_padding(mode, (7, 6), window))

    compare(function, [(batch, 7, 6, channels)], count)


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from("abc")), max_size=7), medium, st.randoms(), threads)
def test_map(axes, width, random, count):
    axes = [*axes, (width, random.choice("abc"))]
    order = random.sample(range(len(axes)), len(axes))

    def function(a, b):
        a, b = f.transpose(a, order), f.transpose(b, order)
        parts = f.tanh(a) * f.sigmoid(b), f.relu(a) - f.exp(b), a / f.sqrt(f.abs(b) + 1), (a > b) + f.equal(a, 0)
        return [*parts, f.concatenate([a, a], -1)[..., ::2]]

    compare(function, [[1 if absent == name else size for size, absent in axes] for name in "ab"], count)


STEPS = [
    f.add, f.subtract, f.multiply, f.maximum, f.minimum, lambda a, b: f.where(a > b, a, 2 * b),
    lambda a, b: a - f.mean(a * b, -1, True), lambda a, b: a * f.mean(b, 0, True), lambda a, b: a + f.mean(b * b),
    lambda a, _: f.gelu(a, False), lambda a, _: f.silu(a), lambda a, _: f.log(a * a + 1),
    lambda a, _: f.reshape(f.transpose(a), a.shape), lambda a, _: f.flip(a, 0), lambda a, _: f.softplus(a),
    lambda a, _: f.pad(a, [(1, 0), (0, 0), (0, 2)])[:-1, :, 2:], lambda a, _: f.sin(a) + f.cos(a),
]  # fmt: skip


@given(small, st.integers(1, 300), st.one_of(medium, st.just(600)), st.integers(1, 30), st.randoms(), threads)
def test_any_chain(items, rows, width, length, random, count):
    plan = [(random.choice(STEPS), random.randint(1, 3), random.randint(1, 4)) for _ in range(length)]

    def function(*values):
        values = [f.broadcast_to(x, values[0].shape) for x in values]
        for step, a, b in plan:
            values.append(f.tanh(step(values[-a], values[-b])) if a == 1 else step(values[-a], values[-b]) / 2)
        return values[-1], values[len(values) // 2]

    rows = min(rows, 20_000 // width)
    compare(function, [(items, rows, width), (width,), (items, rows, 1), (items, 1, width)], count)


def test_ties_share_the_gradient_of_a_maximum():
    compare(
        lambda a, b: [op(a + f.stop_gradient(f.floor(a) - a), b * 0) for op in (f.maximum, f.minimum)], [(99,), ()], 1
    )


@given(medium, medium, st.integers(1, 300), threads)
def test_gather(rows, width, length, count):
    indices = f.convert_to_tensor(integers(rows + 4, length) - 2.0)
    compare(lambda table: gather(table, indices), [(rows, width)], count)


@given(st.lists(st.tuples(small, st.booleans()), max_size=3), st.integers(1, 5000), st.randoms(), threads)
def test_reduce(axes, length, random, count):
    axes = [*axes, (length, random.random() < 0.5)]
    random.shuffle(axes)
    order = random.sample(range(len(axes)), len(axes))
    reduced = [index for index, (_, chosen) in enumerate(axes) if chosen]

    def function(x):
        x = f.transpose(x, order)
        return [f.mean(x, reduced), f.max(x, reduced), f.stop_gradient(nn.sum_of_squares(x)) / x.size]

    compare(function, [[size for size, _ in axes]], count)


@given(medium, large, threads)
def test_softmax_crossentropy_and_argmax(rows, width, count):
    labels = f.convert_to_tensor(integers(width + 2, rows) - 1)
    compare(lambda x: [f.softmax(5 * x), nn.sparse_crossentropy(5 * x, labels)], [(rows, width)], count)
    compare(lambda x: f.argmax(f.floor(x), -1), [(rows, width)], count, 0)


@given(small, small, medium, medium, st.sampled_from(["none", "causal", "keys", "all"]), threads)
def test_attention_weights(batch, heads, queries, keys, masking, count):
    shapes = {"causal": (queries, keys), "keys": (batch, 1, 1, keys), "all": (batch, 1, queries, keys)}
    allowed = None if masking == "none" else f.convert_to_tensor(integers(3, *shapes[masking]) > 0)
    compare(lambda x: nn.attention_weights(x, 0.7, allowed), [(batch, heads, queries, keys)], count)


@given(
    pairs, st.integers(24, 70), st.one_of(medium, st.integers(90, 220)), st.tuples(*[st.integers(1, 40)] * 2),
    st.sets(st.sampled_from(["causal", "keys", "queries", "all"])), st.sampled_from([None, 1, 2]), threads,
)  # fmt: skip
def test_attention(leading, queries, keys, widths, masking, dropout_edition, count):
    shapes = {"keys": (leading[0], 1, 1, keys), "queries": (leading[0], 1, queries, 1), "all": (queries, keys)}
    masks = [f.convert_to_tensor(integers(3, *shape) > 0) for name, shape in shapes.items() if name in masking]
    # As in a stream, the queries may be the last of the keys.
    places = f.convert_to_tensor(np.arange(keys - queries, keys)) if "causal" in masking else None

    def function(*given):
        with noise.of_edition(dropout_edition):
            dropout = dropout_edition and noise.dropout_mask((*leading, queries, keys), 0.3)
        return nn.attend(*(f.swapaxes(x, 1, 2) for x in given), 0.3, masks, places, dropout)

    sizes = (queries, widths[0]), (keys, widths[0]), (keys, widths[1])
    compare(function, [(leading[0], time, leading[1], width) for time, width in sizes], count)


@given(small, st.integers(4, 700), small, st.integers(1, 12), st.booleans(), threads)
def test_normalize_groups(batch, places, groups, depth, weighted, count):
    def function(x, scale, offset):
        return nn.normalize_groups(x + 1, scale if weighted else None, offset if weighted else None, 1e-3, groups)

    compare(function, [(batch, places, groups * depth), *[(groups * depth,)] * 2], count)


@given(large, st.integers(3, 70), st.booleans(), st.booleans(), threads)
def test_normalize(rows, width, centre, weighted, count):
    def function(x, scale, offset):
        return nn.normalize_rows(x + 1, scale if weighted else None, offset if weighted else None, 1e-3, centre)

    compare(function, [(rows, width), (width,), (width,)], count)


@given(st.integers(8, 700), medium, st.booleans(), threads)
def test_normalize_columns(rows, width, weighted, count):
    def function(x, scale, offset):
        return nn.normalize_columns(x + 1, scale if weighted else None, offset if weighted else None, 1e-3, None)

    compare(function, [(rows, width), (width,), (width,)], count)


@given(st.integers(1, 3000), threads)
def test_adam(size, count):
    def function(weight, g, m, v, rate):
        return [f.stop_gradient(x) for x in nn.adam(weight, g, m, v * v, rate / 100, 0.9, 0.99, 1e-7)]

    compare(function, [(size,)] * 4 + [()], count)


@given(medium, medium, st.floats(0.01, 0.99), st.sampled_from([1, 2]), threads)
def test_noise(rows, width, rate, edition, count):
    def function(x):
        with noise.of_edition(edition):
            dropped = x * noise.dropout_mask(x.shape, rate) * noise.dropout_mask(x.shape, rate, 1)
            return dropped, x * noise.uniform(x.shape)

    compare(function, [(rows, width)], count, 0)


@given(
    st.sampled_from(["simple", "lstm", "gru"]), small, st.integers(1, 15), st.one_of(medium, st.just(270)),
    st.booleans(), st.booleans(), st.sampled_from([slice(None), slice(1), slice(1, None)]), threads,
)  # fmt: skip
def test_recurrence(kind, steps, batch, units, masked, drops, used, count):
    width = units * {"simple": 1, "lstm": 4, "gru": 3}[kind]
    mask = f.convert_to_tensor(integers(3, steps, batch) > 0) if masked else None

    def function(inputs, kernel, bias, *states):
        cell = Cell(kind, kernel / (2 * units**0.5), bias if kind == "gru" else None)
        cell = cell._replace(dropout=[noise.dropout_mask((batch, units), 0.3) for _ in range(drops * width // units)])
        return recur(cell, inputs * 1.5, states, mask)[used]

    compare(
        function, [(steps, batch, width), (units, width), (width,), *[(batch, units)] * (1 + (kind == "lstm"))], count
    )


@given(small, medium, st.sampled_from(["f16", "q8_0", "q4_0", "q4_k"]), threads)
def test_quantized_product_in_parts(rows, units, kind, count):
    model = gg.quantize(gg.Sequential([gg.Input((256,)), gg.layers.Dense(16 + units)]), kind)
    # Exact in float16, to which ggml rounds the inputs for some shapes of a part and not for others.
    compare(lambda x: f.stop_gradient(model(f.clip(f.floor(16 * x) / 16, -1, 1))), [(rows, 256)], count)


def test_a_quantized_kernel_that_is_too_deep_for_ggml():
    model = gg.quantize(gg.Sequential([gg.Input((65_568,)), gg.layers.Dense(3)]), "q8_0")
    compare(lambda x: f.stop_gradient(model(x)), [(2, 65_568)], 2)


def test_squares_that_overflow_give_no_nan():
    compare(lambda x: f.stop_gradient(nn.normalize_groups(x * 1e21, None, None, 1e-3, 1) + x), [(1, 64, 3)], 1)


def test_a_hidden_query_may_hold_anything():
    q, shown = normal(1, 1, 30, 4), np.arange(30)[:, None] != 7
    q[..., 7, :] = np.nan
    y = value_and_gradients(
        lambda q, k: nn.attend(q, k, k, 1, [f.convert_to_tensor(shown)], None, None), [q, q[..., :5, :]]
    )
    assert np.isfinite(y[0]).all()


def in_bf16(x):
    """Rounded to the nearest, and at a tie to the even one."""
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.round(fraction * 256) / 256, exponent)


@pytest.fixture
def bf16(monkeypatch):
    """Where the instruction is missing, a build that has its definition stands in."""
    library = kernels.library()
    if library.name == "avx512" and not library.has_bf16:
        library = kernels._open("avx2", "avx2")
        # One pool of threads is enough.
        monkeypatch.setattr(kernel_calls, "_LEAST_WORK", 1 << 60)
        monkeypatch.setattr(kernels, "library", lambda: library)
    monkeypatch.setattr(library, "has_bf16", True)
    gg.configure(matmul_precision="bf16")


@given(st.tuples(*[st.one_of(st.integers(32, 99), st.integers(250, 560))] * 3), st.booleans(), st.booleans(), threads)
def test_product_in_bf16(bf16, sizes, flip_a, flip_b, count):
    gg.configure(threads=count)
    a, b, bias = normal(*sizes[:2]), normal(*sizes[1:], seed=1), normal(sizes[2], seed=2)
    a[3, 5], b[7, 2] = np.nan, 1 + 2**-8

    def function(a, b, bias):
        return f.stop_gradient(nn.dense(f.transpose(a) if flip_a else a, f.transpose(b) if flip_b else b, bias))

    (y,) = gg.tree.flatten(value_and_gradients(function, [a.T if flip_a else a, b.T if flip_b else b, bias])[0])
    assert np.isnan(y[3]).all()
    assert_close(np.delete(y, 3, 0), np.delete(in_bf16(a) @ in_bf16(b) + bias, 3, 0), 2e-6)


def test_convolution_in_bf16(bf16):
    arrays = [normal(2, 13, 13, 9), normal(3, 3, 9, 40, seed=1)]

    def results(arrays):
        return value_and_gradients(lambda x, w: nn.convolve(x, w, None, Window((3, 3), (2, 2)), [(1, 1)] * 2), arrays)

    y, _, gradients = results(arrays)
    gg.configure(matmul_precision="f32")
    assert_close(y, results([in_bf16(x).astype(np.float32) for x in arrays])[0], 2e-6)
    assert 1e-4 < relative(gradients, results(arrays)[2]) < 1e-2


@given(st.integers(6, 20), medium, st.sampled_from(["plain", "masked", "argmax", "root"]), threads)
def test_crossentropy_in_pieces(monkeypatch, steps, words, kind, count):
    monkeypatch.setattr(pieces, "_LEAST_LOGITS", 0)
    monkeypatch.setattr(pieces, "_ROWS", 7)
    monkeypatch.setattr(pieces, "_LEAST_ROWS", 7)
    sizes, pack = [], kernels.pack
    labels, kept = (f.convert_to_tensor(integers(limit, 3, steps) * 1.0) for limit in (words + 1, 2))

    def function(x, kernel, bias):
        loss = nn.sparse_crossentropy(logits := nn.dense(x, kernel, bias), labels)
        best = f.cast(f.argmax(f.softmax(logits), -1), "float32")
        results = {
            "plain": loss,
            "masked": f.sum(loss * kept),
            "argmax": [f.mean(loss), best],
            "root": f.sqrt(loss + 1),
        }
        return results[kind]

    with mock.patch.object(kernels, "pack", lambda *given: (sizes.append(given), pack(*given))[1]):
        compare(function, [(3, steps, 4), (4, words + 1), (words + 1,)], count)
    # The slope of the root depends on the loss, so it needs all rows first.
    assert (max(fields["rows"] for name, fields in sizes if name == "crossentropy") < 14) == (kind != "root")


@given(medium, medium, st.sampled_from([np.float32, np.float64]), st.integers(2, 5))
def test_rows_are_copied_in_parts(rows, width, dtype, count):
    gg.configure(threads=count)
    kernel_calls.program_threads.cache_clear()
    source, target = normal(rows + 9, width).astype(dtype), np.zeros((rows, width), dtype)
    with mock.patch.object(intake, "_LEAST_FLOATS", 0):
        copy_rows = intake.row_copier(source, target)
    for chosen in (slice(9, None), integers(rows + 9, rows)):
        copy_rows(chosen)
        assert_same(target, source[chosen])


def test_a_burst():
    models = [model := mlp(gg.layers.Dropout(0.5)), copy.deepcopy(model)]
    x, y = normal(60, 6), normal(60, 3)
    with mock.patch.multiple(pacing, _SECONDS=1e9, _QUIET_SECONDS=-1):
        models[0].fit(x, y, 3, shuffle=False, verbose=0)
    for first in range(0, 60, 3):
        models[1].train_on_batch(x[first : first + 3], y[first : first + 3])
    assert_same(*(model.get_weights() for model in models))


def test_these_tests_reach_every_kernel(monkeypatch):
    seen, pack = set(), kernels.pack
    monkeypatch.setattr(kernels, "pack", lambda name, fields: (seen.add(name), pack(name, fields))[1])
    test_winograd.hypothesis.inner_test(2, (12, 12), 16, 16, (1, 1), (1, 1), True, 1)
    test_depthwise.hypothesis.inner_test(1, (2, 2), (1, 1), (1, 1), 3, 1, (0, 0), (0, 0), 1)
    test_attention.hypothesis.inner_test((1, 1), 24, 3, (2, 2), (), None, 1)
    test_attention_to_a_cache.hypothesis.inner_test((1, 1), 1, 64, (2, 2), False, 1)
    test_quantized_product_in_parts.hypothesis.inner_test(2, 20, "q8_0", 2)
    test_a_burst()
    test_rows_are_copied_in_parts.hypothesis.inner_test(3, 3, np.float32, 2)
    test_gather.hypothesis.inner_test(3, 3, 3, 1)
    test_quantized_product_in_parts.hypothesis.inner_test(1, 20, "q8_0", 2)
    test_product.hypothesis.inner_test(9, 9, 9, False, False, True, "relu", 1)
    test_max_pool_with_ties.hypothesis.inner_test(1, (2, 2), (2, 2), 3, "valid", False, 1)
    test_softmax_crossentropy_and_argmax.hypothesis.inner_test(3, 3, 1)
    test_attention_weights.hypothesis.inner_test(1, 1, 3, 3, "causal", 1)
    test_normalize.hypothesis.inner_test(3, 3, True, True, 1)
    test_normalize_columns.hypothesis.inner_test(9, 3, True, 1)
    test_adam.hypothesis.inner_test(3, 1)
    test_noise.hypothesis.inner_test(3, 3, 0.5, 1, 1)
    test_noise.hypothesis.inner_test(3, 3, 0.5, 2, 1)
    test_recurrence.hypothesis.inner_test("lstm", 2, 2, 2, False, False, slice(None), 1)
    assert seen == set(re.findall(r"\} ([a-z_]+)_args;", (ROOT / "ggnet/backend/cpu/kernels/kernels.h").read_text()))


def test_the_build_suits_the_cpu():
    library = kernels.library()
    assert library.lanes == library.code.ggnet_cpu_lanes() or "/" in library.name
