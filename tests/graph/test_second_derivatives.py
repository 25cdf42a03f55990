"""The gradient of a gradient through every composite, on each path, against JAX."""

import functools
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ggnet.graph
from ggnet.base import tree
from ggnet.graph import autodiff, casts, delta, nn, resampling, sliding
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.composites import composite
from ggnet.graph.primitives import Window
from ggnet.graph.recurrence import Cell, recur
from ggnet.graph.tensor import ancestors, placeholder
from tests.helpers import assert_close, integers, normal, value_and_gradients

pytestmark = pytest.mark.slow

IMAGE, PAD, NHWC = (2, 6, 5, 4), [(1, 1), (0, 1)], ("NHWC", "HWIO", "NHWC")
WINDOW = Window((3, 2), (2, 1))
LABELS, ALLOWED = integers(5, 6), np.tri(4, 5, dtype="f4")
ROWS = np.broadcast_to(np.float32([[1], [0], [1], [1], [1], [0], [1]]), (7, 3))
KEPT = 2 * integers(2, 2, 2, 4, 5).astype("f4")
STEPS = (integers(3, 4, 2) > 0).astype("f4")


def conv(x, kernel, groups=1):
    return lax.conv_general_dilated(x, kernel, (2, 1), PAD, dimension_numbers=NHWC, feature_group_count=groups)


def pooled(x, start, join):
    return lax.reduce_window(x, start, join, (1, 3, 2, 1), (1, 2, 1, 1), [(0, 0), *PAD, (0, 0)])


def max_pool(x):
    # JAX has no second derivative of its own for this window.
    padded = jnp.pad(x, [(0, 0), *PAD, (0, 0)], constant_values=-1e9)
    return jnp.max(jnp.stack([padded[:, i : i + 5 : 2, j : j + 5] for i in range(3) for j in range(2)]), 0)


def patches(x):
    channels_first = lax.conv_general_dilated_patches(x, (3, 2), (2, 1), PAD, dimension_numbers=NHWC)
    return channels_first.reshape(*channels_first.shape[:3], 4, 6).mT


def normalized(x, axis, centre=True, weights=1.0):
    def mean(values):
        return jnp.average(values, axis, jnp.broadcast_to(weights, x.shape), keepdims=True)

    x = x - mean(x) * centre
    return x / jnp.sqrt(mean(x * x) + 1e-3)


def steps_of(kind, mask, inputs, kernel, bias, *states):
    outputs, sigmoid = [], jax.nn.sigmoid
    for time, x in enumerate(inputs):
        h = states[0]
        if kind == "simple":
            new = [jnp.tanh(x + h @ kernel)]
        elif kind == "lstm":
            write, forget, candidate, show = jnp.split(x + h @ kernel, 4, 1)
            c = sigmoid(forget) * states[1] + sigmoid(write) * jnp.tanh(candidate)
            new = [sigmoid(show) * jnp.tanh(c), c]
        else:
            (xz, xr, xh), (hz, hr, hh) = (jnp.split(part, 3, 1) for part in (x, h @ kernel + bias * (kind == "gru")))
            update, reset = sigmoid(xz + hz), sigmoid(xr + hr)
            candidate = jnp.tanh(xh + (reset * hh if kind == "gru" else (reset * h) @ kernel[:, 6:]))
            new = [update * h + (1 - update) * candidate]
        states = (
            new if mask is None else [jnp.where(mask[time, :, None], *pair) for pair in zip(new, states, strict=True)]
        )
        outputs.append(states[0])
    return [jnp.stack(outputs), *states]


def recurrence(kind, gates, mask):
    def ours(inputs, kernel, bias, *states):
        cell = Cell(kind, kernel, bias if kind == "gru" else None)
        return recur(cell, inputs, states, None if mask is None else f.convert_to_tensor(mask))

    shapes = [(4, 2, 3 * gates), (3, 3 * gates), (3 * gates,), *[(2, 3)] * (1 + (kind == "lstm"))]
    return ours, functools.partial(steps_of, kind, mask), shapes


def adam(weight, g, m, v, rate):
    m, v = 0.9 * m + 0.1 * g, 0.8 * v * v + 0.2 * g * g
    return [weight - rate * m / (jnp.sqrt(v) + 0.1), m, v]


def delta_steps(q, k, v, g, beta, state):
    """The definition, one step at a time."""

    def step(s, row):
        q, k, v, g, beta = row
        s = g[..., None, None] * s
        s = s + beta[..., None, None] * (v - jnp.einsum("bhvk,bhk->bhv", s, k))[..., None] * k[..., None, :]
        return s, jnp.einsum("bhvk,bhk->bhv", s, q)

    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    last, y = lax.scan(step, state, [jnp.swapaxes(x, 0, 1) for x in (q, k, v, g, beta)])
    return jnp.swapaxes(y, 0, 1), last


def straight(x, value):
    return x + lax.stop_gradient(value - x)


#: Ours, JAX's, and the shapes of the arguments.
CASES = {
    **{
        f"dense {name}": (
            lambda x, w, b, name=name: getattr(f, name)(nn.dense(x, w, b)),
            lambda x, w, b, name=name: getattr(jax.nn, name)(x @ w + b),
            [(2, 3, 4), (4, 5), (5,)],
        )
        for name in ("relu", "tanh", "sigmoid", "softmax")
    },
    **{
        f"convolve in {groups}": (
            lambda x, w, b: f.tanh(nn.convolve(x / 4, w, b, WINDOW, PAD)),
            lambda x, w, b, groups=groups: jnp.tanh(conv(x / 4, w, groups) + b),
            [IMAGE, (3, 2, 4 // groups, 6), (6,)],
        )
        for groups in (1, 2)
    },
    "convolve_depthwise": (
        lambda x, w, b: nn.convolve_depthwise(x, w, b, WINDOW, PAD),
        lambda x, w, b: conv(x, w.reshape(3, 2, 1, 8), 4) + b,
        [IMAGE, (3, 2, 4, 2), (8,)],
    ),
    "convolve_transposed": (
        lambda x, w, b: nn.convolve_transposed(x, w, b, WINDOW, [(0, 0)] * 2),
        lambda x, w, b: lax.conv_transpose(x, w, (2, 1), "VALID", dimension_numbers=NHWC, transpose_kernel=True) + b,
        [IMAGE, (3, 2, 3, 4), (3,)],
    ),
    "max_pool": (lambda x: nn.max_pool(f.tanh(x), WINDOW, PAD), lambda x: max_pool(jnp.tanh(x)), [IMAGE]),
    "average_pool": (
        lambda x: nn.average_pool(x, WINDOW, PAD),
        lambda x: pooled(x, 0.0, lax.add) / pooled(jnp.ones_like(x), 0.0, lax.add),
        [IMAGE],
    ),
    "patches": (lambda x: f.reshape(nn.patches(x, WINDOW, PAD), (2, 3, 5, 6, 4)), patches, [IMAGE]),
    **{
        f"adaptive_pool {join.__name__}": (
            lambda x, join=join: sliding.adaptive_pool(x, 3, join is jnp.mean),
            lambda x, join=join: jnp.stack([join(x[:, :, a:b], 2) for a, b in [(0, 2), (1, 4), (3, 5)]], 2),
            [(2, 1, 5, 4)],
        )
        for join in (jnp.mean, jnp.max)
    },
    **{
        f"resized {method}": (
            lambda x, method=method: resampling.resized(x, 1, 4, method, True),
            lambda x, method=method: jax.image.resize(x, (2, 4, 5, 4), method),
            [IMAGE],
        )
        for method in ("nearest", "bicubic")
    },
    **{
        f"enlarged {method}": (
            lambda x, method=method: resampling.enlarged(x, 2, 2, method),
            lambda x, method=method: jax.image.resize(x, (2, 6, 10, 4), method),
            [IMAGE],
        )
        for method in ("bilinear", "lanczos3")
    },
    **{
        f"normalize_rows {centre}": (
            lambda x, a, b, centre=centre: nn.normalize_rows(x, a, b, 1e-3, centre),
            lambda x, a, b, centre=centre: normalized(x, 1, centre) * a + b,
            [(5, 7), (7,), (7,)],
        )
        for centre in (True, False)
    },
    **{
        f"normalize_columns {mask is None}": (
            lambda x, a, b, mask=mask: nn.normalize_columns(
                x, a, b, 1e-3, mask if mask is None else f.cast(mask, "f4")
            )[0],
            lambda x, a, b, mask=mask: normalized(x, 0, weights=1.0 if mask is None else mask) * a + b,
            [(7, 3), (3,), (3,)],
        )
        for mask in (None, ROWS)
    },
    "normalize_groups": (
        lambda x, a, b: nn.normalize_groups(x, a, b, 1e-3, 2),
        lambda x, a, b: normalized(x.reshape(2, 5, 2, 3), (1, 3)).reshape(x.shape) * a + b,
        [(2, 5, 6), (6,), (6,)],
    ),
    "maximum, minimum and gelu": (
        lambda a, b: f.maximum(a, b) * f.minimum(f.gelu(a, False), b),
        lambda a, b: jnp.maximum(a, b) * jnp.minimum(jax.nn.gelu(a, False), b),
        [(4, 3), (3,)],
    ),
    "standardize": (
        lambda x, v, a, b: nn.standardize(x, v * v, a, b, 0.1),
        lambda x, v, a, b: x / jnp.sqrt(v * v + 0.1) * a + b,
        [(4, 3), (3,), (3,), (3,)],
    ),
    "sparse_crossentropy": (
        lambda x: nn.sparse_crossentropy(x, f.cast(LABELS, "int32")),
        lambda x: -jax.nn.log_softmax(x)[np.arange(6), LABELS],
        [(6, 5)],
    ),
    "sum_of_squares": (nn.sum_of_squares, lambda x: jnp.sum(x * x), [(3, 4)]),
    "adam": (lambda w, g, m, v, rate: nn.adam(w, g, m, v * v, rate, 0.9, 0.8, 0.1), adam, [(5,)] * 4 + [()]),
    "attention_weights": (lambda x: nn.attention_weights(x, 0.7, None), lambda x: jax.nn.softmax(0.7 * x), [(2, 4, 5)]),
    "attention_weights masked": (
        lambda x: nn.attention_weights(x, 0.7, f.convert_to_tensor(ALLOWED)),
        lambda x: jax.nn.softmax(0.7 * x, where=ALLOWED > 0),
        [(2, 4, 5)],
    ),
    "attend": (
        lambda q, k, v: nn.attend(q, k, v, 0.7, [], f.convert_to_tensor(np.arange(4.0)), f.convert_to_tensor(KEPT)),
        lambda q, k, v: (jax.nn.softmax(0.7 * q @ k.mT, where=ALLOWED > 0) * KEPT) @ v,
        [(2, 2, 4, 3), (2, 2, 5, 3), (2, 2, 5, 2)],
    ),
    "committed": (
        lambda new, old: [nn.committed(f.convert_to_tensor(go), new * old, old) for go in (0.0, 1.0)],
        lambda new, old: [old, new * old],
        [(5,), (5,)],
    ),
    **{
        f"recurrence {kind} {mask is None}": recurrence(kind, gates, mask)
        for kind, gates in {"simple": 1, "lstm": 4, "gru": 3, "gru_reset_before": 3}.items()
        for mask in (None, STEPS)
    },
    "delta_rule": (
        lambda q, k, v, g, beta, s: delta.gated_delta(q, k / 2, v, f.sigmoid(g + 2), f.sigmoid(beta), s),
        lambda q, k, v, g, beta, s: delta_steps(q, k / 2, v, jax.nn.sigmoid(g + 2), jax.nn.sigmoid(beta), s),
        [(2, 37, 2, 3), (2, 37, 2, 3), (2, 37, 4, 5), (2, 37, 4), (2, 37, 4), (2, 4, 5, 3)],
    ),
    "whole numbers": (
        lambda x: x * f.argmax(x, -1, True) + x * x * f.cast(x, "int32"),
        lambda x: x * jnp.argmax(x, -1, keepdims=True) + x * x * x.astype("int32"),
        [(3, 4)],
    ),
    "to_half": (lambda x: casts.to_half(x, "float16"), lambda x: straight(x, x.astype("float16")), [(9,)]),
    "one tensor twice": (lambda x: nn.dense(x, x, f.sum(x, 0)), lambda x: x @ x + x.sum(0), [(3, 3)]),
}


def loss_of(module, outputs):
    """It is not linear in the outputs, so the gradients that reach a composite have gradients too."""
    return sum(module.sum(module.sin(y) * normal(*y.shape, seed=50)) for y in tree.leaves(outputs))


def first_gradients(function, *inputs):
    gradients = autodiff.gradients(loss_of(f, function(*inputs)), inputs)
    return [f.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True)]


@functools.cache
def in_jax(name):
    _, theirs, shapes = CASES[name]
    arrays = [0.7 * normal(*shape, seed=index) for index, shape in enumerate(shapes)]
    first, pull = jax.vjp(jax.grad(lambda xs: loss_of(jnp, theirs(*xs))), arrays)
    return arrays, first, pull([normal(*x.shape, seed=100 + index) for index, x in enumerate(arrays)])[0]


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_of_the_gradient(backend, name):
    arrays, first, second = in_jax(name)
    ours = value_and_gradients(functools.partial(first_gradients, CASES[name][0]), arrays, backend)
    assert_close(ours[0], first, 2e-5)
    assert_close(ours[2], second, 2e-5)


def test_every_composite_has_a_case():
    modules = [importlib.import_module(f"ggnet.graph.{x.name}") for x in pkgutil.iter_modules(ggnet.graph.__path__)]
    code = composite(abs).__code__
    defined = {name for module in modules for name, x in vars(module).items() if getattr(x, "__code__", 0) is code}
    graphs = [first_gradients(ours, *map(placeholder, shapes)) for ours, _, shapes in CASES.values()]
    assert {"convolve", "softmax_gradient"} < defined
    assert defined | {"recurrence"} <= {x.op.name for x in ancestors(tree.leaves(graphs))}


def test_autodiff_sees_composites_and_no_kernel():
    x, kernel = placeholder(IMAGE), placeholder((3, 2, 4, 6))
    graph = ancestors(autodiff.gradients(nn.convolve(x, kernel, None, WINDOW, PAD), [x, kernel]))
    assert [node.op.name for node in graph if node.op.definition] == ["convolve_gradient"]
    assert not any(node.op in (p.WINDOWS, p.MATMUL) for node in graph)
