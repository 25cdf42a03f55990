"""Every op and every layer under jvp, vjp, vmap and a second derivative. Keras runs on JAX here."""

import functools
import itertools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.base import tree
from ggnet.layers.operation import BASIC_FUNCTIONS
from ggnet.layers.structure import walk
from tests.graph import test_second_derivatives as composites
from tests.helpers import normal, relative
from tests.layers.cases import CLASSES, WITH_KERAS, covering
from tests.oracle import twins

pytestmark = pytest.mark.slow

A, B, ROWS = (3, 4), (2, 3, 4), 3


def like(values, seed):
    return [normal(*x.shape, seed=seed + number) for number, x in enumerate(tree.leaves(values))]


def dot(m, values, seed):
    return sum(m.sum(x * weight) for x, weight in zip(tree.leaves(values), like(values, seed), strict=True))


def stacks(xs):
    """Rows that differ, and keep the zeros that masks and ids rest on."""
    return [np.stack([np.roll(x, shift, 0 if x.ndim else None) for shift in range(ROWS)]) for x in xs]


def mapped_axes(count):
    """All arguments, and then each by itself."""
    return [(0,) * count, *(tuple(0 if n == one else None for n in range(count)) for one in range(count) if count > 1)]


def batched(vmap, function, xs, rows):
    return [
        vmap(function, axes)(*(x if axis is None else many for x, many, axis in zip(xs, rows, axes, strict=True)))
        for axes in mapped_axes(len(xs))[: None if len(xs) < 4 else 3]
    ]


def in_ggnet(function, xs, backend, weights=()):
    every = tuple(range(len(xs)))

    def floats(*xs):
        return [ops.cast(y, "float32") for y in tree.leaves(function(*xs))]

    def loss(*xs):
        return dot(ops, [ops.sin(y) for y in floats(*xs)], 10)

    def first(*xs):
        return [*gg.grad(loss, every)(*xs), *gg.grad(loss, list(weights))(*xs)]

    def slope(*xs):
        return dot(ops, first(*xs), 20)

    def everything(xs, rows):
        ys, tangents = gg.jvp(floats, xs, like(xs, 30))
        return {
            "value": ys,
            "jvp": tangents,
            "vjp": gg.vjp(floats, xs, like(ys, 40))[1],
            "vmap": batched(gg.vmap, floats, xs, rows),
            "vmap of grad": gg.vmap(first)(*rows),
            "second": [*gg.grad(slope, every)(*xs), *gg.grad(slope, list(weights))(*xs)],
        }

    return gg.function(everything, backend=backend)(xs, stacks(xs))


def in_jax(function, xs, weights=()):
    """`function` takes the list of weights first."""

    def floats(weights, *xs):
        return [jnp.asarray(y, "float32") for y in tree.leaves(function(weights, *xs))]

    def gradients(scalar, weights, xs):
        by_weights, by_inputs = jax.grad(lambda weights, xs: scalar(weights, *xs), (0, 1))(weights, list(xs))
        return [*by_inputs, *by_weights]

    def first(weights, *xs):
        return gradients(lambda *given: dot(jnp, [jnp.sin(y) for y in floats(*given)], 10), weights, xs)

    def everything(weights, xs, rows):
        fixed = functools.partial(floats, weights)
        ys, tangents = jax.jvp(fixed, xs, like(xs, 30))
        return {
            "value": ys,
            "jvp": tangents,
            "vjp": jax.vjp(fixed, *xs)[1](like(ys, 40)),
            "vmap": batched(jax.vmap, fixed, xs, rows),
            "vmap of grad": jax.vmap(functools.partial(first, weights))(*rows),
            "second": gradients(lambda *given: dot(jnp, first(*given), 20), weights, xs),
        }

    return jax.jit(everything)(list(weights), xs, stacks(xs))


def assert_agree(ours, theirs):
    errors = {name: relative(ours[name], expected) for name, expected in theirs.items()}
    assert all(error <= 1e-4 for error in errors.values()), errors


# Ops. `m` is gg.ops or keras.ops.


def call(name, *arguments, shapes=(B,), before=lambda x: x):
    return lambda m, x, *others: getattr(m, name)(before(x), *others, *arguments), shapes


def ids(m, x, count):
    return m.cast(m.clip(m.abs(x) * 2, 0, count - 1), "int32")


def clipped_gradient(m, x, y):
    @m.custom_gradient
    def product(a, b):
        return a * m.sin(b), lambda upstream: (upstream * m.cos(a * b), 3 * upstream * a)

    return product(x, y) * x


def scanned(m, h, xs, w):
    def step(carry, x):
        h = m.tanh(carry["h"] @ w + x)
        return {"h": h, "n": carry["n"] + 1}, [h * m.cast(carry["n"], "float32"), m.sum(h)]

    carry, ys = (m.scan if m is ops else jax.lax.scan)(step, {"h": h, "n": np.int32(0)}, xs, reverse=True)
    return [carry["h"], *ys]


OPS = {
    **{
        name: call(name)
        for name in """abs copy cos elu erf exp expm1 floor gelu leaky_relu log_softmax negative normalize ones_like
        relu selu sigmoid sign silu sin softmax softplus square tanh transpose zeros_like convert_to_tensor""".split()
    },
    **{name: call(name, before=lambda x: x * x + 0.3) for name in ("log", "rsqrt", "sqrt")},
    **{
        name: call(name, shapes=(B, (3, 1)))
        for name in """add subtract multiply maximum minimum equal not_equal greater greater_equal less less_equal
        logical_and logical_or""".split()
    },
    **{name: call(name, 1) for name in "argmax cumsum expand_dims flip logsumexp max mean min std sum var".split()},
    **{name: call(name, 1, before=lambda x: x > 0.3) for name in ("all", "any")},
    "logical_not": call("logical_not", before=lambda x: x > 0),
    "divide": (lambda m, x, y: m.divide(x, y * y + 1), (B, A)),
    "divide_no_nan": (lambda m, x, y: m.divide_no_nan(x, (y * y + 1) * np.tri(3, 4, dtype="f4")), (B, A)),
    "power": (lambda m, x, y: [m.power(x * x + 1, y), x**3], (B, A)),
    "clip": call("clip", -0.5, 0.7),
    "where": (lambda m, x, y: m.where(x > y, x * y, m.exp(y)), (B, A)),
    "cast": (lambda m, x: x * m.cast(m.cast(3 * x, "int32") * 2 + 1, "float32"), (A,)),
    "one_hot": (lambda m, x, y: m.one_hot(ids(m, x, 4), 4) * y, ((3,), A)),
    "stop_gradient": (lambda m, x: x * x * m.stop_gradient(x), (A,)),
    "full": (lambda m, x: x * m.full((4,), 2.0) + m.ones((3, 1)) + m.zeros(A) * x + m.arange(4) * x, (A,)),
    **{
        f"matmul {a} {b}": call("matmul", shapes=(a, b))
        for a, b in [(A, (4, 5)), (B, (2, 4, 2)), ((4,), (4,)), (B, (4,)), ((3,), B)]
    },
    "broadcast_to": call("broadcast_to", (2, 3, 5), shapes=((3, 1),)),
    "reshape": call("reshape", (4, -1)),
    "squeeze": call("squeeze", 1, shapes=((3, 1, 2),)),
    "swapaxes": call("swapaxes", 0, 2),
    "moveaxis": call("moveaxis", 0, -1),
    "repeat": call("repeat", 2, 1),
    "tile": call("tile", (2, 1, 2)),
    "split": call("split", [1], 2),
    "unstack": (lambda m, x: m.unstack(x, axis=1)[::2], (B,)),
    "pad": call("pad", [(0, 1), (2, 0), (1, 1)], "constant", 2.0),
    "concatenate": (lambda m, x, y: m.concatenate([x, y * y, x], 1), (B, (2, 1, 4))),
    "stack": (lambda m, x, y: m.stack([x, y], -1), (A, A)),
    "take": (lambda m, x, y: m.take(x, ids(m, y, 3), 1), (B, (5,))),
    "get_item": (lambda m, x: [x[1:, ::2], x[..., -1], x[None, 1, ::-1, 1:4], x[..., ids(m, x[0, 0, 0], 4)]], (B,)),
    "custom_gradient": (clipped_gradient, (A, A)),
    "scan": (scanned, (A, (5, 3, 4), (4, 4))),
    "fori_loop": (lambda m, x, y: m.fori_loop(1, 3, lambda i, h: m.sin(h * y[i]) + h, x), (A, A)),
    "cond": (lambda m, x, y: m.cond(x[0, 0] > 0, lambda: m.sqrt(x[0, 0]) * y, lambda: x * m.sin(y)), (A, A)),
}
#: JAX has no forward mode of these, or lets the branch that is not taken spoil a batched gradient.
IN_JAX = {
    "custom_gradient": lambda x, y: product_with_slopes(x, y) * x,
    "cond": lambda x, y: jnp.where(x[0, 0] > 0, jnp.sqrt(jnp.abs(x[0, 0])) * y, x * jnp.sin(y)),
    "divide_no_nan": lambda x, y: x / (y * y + 1) * np.tri(3, 4),
}


@jax.custom_jvp
def product_with_slopes(a, b):
    return a * jnp.sin(b)


product_with_slopes.defjvp(lambda ab, d: (product_with_slopes(*ab), d[0] * jnp.cos(ab[0] * ab[1]) + 3 * d[1] * ab[0]))
FUNCTIONS = {
    **{
        name: (functools.partial(one, ops), IN_JAX.get(name) or functools.partial(one, keras.ops), shapes)
        for name, (one, shapes) in OPS.items()
    },
    **{f"composite {name}": case for name, case in composites.CASES.items()},
}


def arguments_of(name):
    return [0.7 * normal(*shape, seed=number) for number, shape in enumerate(FUNCTIONS[name][2])]


@functools.cache
def op_in_jax(name):
    return in_jax(lambda _, *xs: FUNCTIONS[name][1](*xs), arguments_of(name))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_op(backend, name):
    assert_agree(in_ggnet(FUNCTIONS[name][0], arguments_of(name), backend), op_in_jax(name))


def test_every_op_has_a_case():
    # The first three are in "full", and the last is "composite delta_rule".
    assert set(BASIC_FUNCTIONS) - {name.split()[0] for name in OPS} == {"arange", "ones", "zeros", "gated_delta"}


# Layers


def inputs_of(case):
    return [np.float32(x[:4]) for x in case.inputs()]


def layer_in_jax(theirs, xs):
    others = [x.value for x in theirs.non_trainable_variables]

    def function(weights, *xs):
        return theirs.stateless_call(weights, others, list(xs))[0]

    return in_jax(function, xs, [x.value for x in theirs.trainable_variables])


#: Layers are made of the ops above, which take every path.
LAYERS_BY_TURNS = list(zip(itertools.cycle(["tuned", "portable", "vulkan"]), covering(WITH_KERAS)))


@pytest.mark.parametrize(("backend", "name"), LAYERS_BY_TURNS, indirect=["backend"])
def test_a_layer_that_keras_has(backend, name):
    (model, twin), xs = twins(WITH_KERAS[name].build), inputs_of(WITH_KERAS[name])
    assert_agree(in_ggnet(lambda *xs: model(list(xs)), xs, backend, model.trainable_weights), layer_in_jax(twin, xs))


def rms(x, scale, epsilon=1e-6):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale


def delta_net(weights, x):
    log_rate, bias, query, key, value, decay, beta, gate, scale, output = weights
    q, k, v, z = (jax.nn.silu(x @ w).reshape(*x.shape[:2], -1, 3) for w in (query, key, value, gate))
    q, k = (one / jnp.sqrt(jnp.sum(one * one, -1, keepdims=True) + 1e-6) for one in (q, k))
    g = jnp.exp(-jnp.exp(log_rate) * jax.nn.softplus(x @ decay + bias))
    y, _ = composites.delta_steps(q / 3**0.5, k, v, g, jax.nn.sigmoid(x @ beta), jnp.zeros((len(x), 4, 3, 3)))
    return (rms(y, scale) * z).reshape(*x.shape[:2], -1) @ output


def block(weights, x):
    first, wq, bq, wk, bk, wv, bv, wo, bo, second, w_in, b_in, w_out, b_out = weights
    q, k, v = (jnp.einsum("btf,fhd->bthd", rms(x, first), w) + b for w, b in [(wq, bq), (wk, bk), (wv, bv)])
    x = x + jnp.einsum("bthd,hdf->btf", jax.nn.dot_product_attention(q, k, v, is_causal=True), wo) + bo
    return x + jax.nn.silu(rms(x, second) @ w_in + b_in) @ w_out + b_out


NOT_IN_KERAS = {
    "GatedDeltaNet": (lambda: L.GatedDeltaNet(2, 3, num_value_heads=4), delta_net),
    "TransformerBlock": (lambda: L.TransformerBlock(2, causal=True), block),
    "PositionalEmbedding": (lambda: L.PositionalEmbedding(), lambda weights, x: x + weights[0]),
    "SequencePooling": (lambda: L.SequencePooling("max"), lambda _, x: x.max(1)),
}


@pytest.mark.parametrize("name", NOT_IN_KERAS)
def test_a_layer_of_our_own(backend, name):
    layer, xs = NOT_IN_KERAS[name][0](), [normal(2, 19, 6)]
    layer(*xs)
    layer.set_weights([w + 0.1 * normal(*w.shape) for w in layer.get_weights()])
    assert_agree(in_ggnet(layer, xs, backend, layer.weights), in_jax(NOT_IN_KERAS[name][1], xs, layer.get_weights()))


def test_every_layer_has_a_case():
    covered = {type(layer) for _, name in LAYERS_BY_TURNS for layer in walk(WITH_KERAS[name].build(gg))}
    assert {cls.__name__ for cls in CLASSES - covered} == set(NOT_IN_KERAS)
