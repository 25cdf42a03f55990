"""The ops that load on first use against Keras's, in values, types and gradients."""

import functools

import jax
import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet.base import tree
from ggnet.layers.operation import BASIC_FUNCTIONS, graph_functions
from tests.graph.keras_ops import CASES, inputs_of
from tests.helpers import assert_close, normal, value_and_gradients

#: Keras cannot compile these.
NEED_VALUES = "bartlett blackman hamming hanning kaiser rearrange".split()


@functools.cache
def from_keras(name):
    """With the weights that `value_and_gradients` gives the outputs."""

    def total(xs):
        ys = tree.leaves(CASES[name][0](keras.ops, *xs))
        return sum((y * normal(*y.shape, seed=100 + n)).sum() for n, y in enumerate(ys)), ys

    both = jax.grad(total, has_aux=True)
    if name not in NEED_VALUES:
        both = jax.jit(both)
    gradients, values = both(inputs_of(name))
    return list(map(np.asarray, values)), gradients


def kind(dtype):
    return "int" if "int" in str(dtype) else str(dtype)


def test_every_op_has_a_case():
    late = {name for name in graph_functions() if not name.startswith("image.")} - BASIC_FUNCTIONS
    assert late - {name.split()[0] for name in CASES} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_op_agrees_with_keras(name, backend):
    kinds = []

    def ours(*xs):
        ys = tree.leaves(CASES[name][0](gg.ops, *xs))
        kinds.extend(kind(y.dtype) for y in ys)
        return ys

    (values, _, gradients), (expected, slopes) = value_and_gradients(ours, inputs_of(name), backend), from_keras(name)
    assert kinds == [kind(y.dtype) for y in expected]
    for found, wanted in zip(values, expected, strict=True):
        assert_close(found, wanted, 1e-5 if wanted.dtype.kind == "f" else 0)
    assert_close(gradients, slopes)
