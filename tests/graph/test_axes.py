"""The axis rules against what ops really do: changing one place of the input may change only that place."""

import numpy as np
import pytest

from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.axes import Follower, Mixed, Place
from ggnet.graph.primitives import Window
from ggnet.graph.recurrence import Cell, recur
from ggnet.graph.tensor import Op, constant, placeholder
from ggnet.tracing.function import evaluate
from tests.helpers import normal

#: All sizes are equal, so that no analysis can tell the axes by them.
SHAPE = (4, 4, 4, 4)
W, NONE = normal(4, 4, seed=1), [(0, 0)] * 2


def kernel(*size):
    return constant(normal(*size, 4, 4, seed=2))


FUNCTIONS = {
    "elementwise": lambda x: f.where(x > 0, f.tanh(x), x * x) + 1,
    "a table by position": lambda x: x * W,
    "a uniform table": lambda x: x + f.reshape(f.tanh(f.broadcast_to(W[0], (16, 4))) @ W, (4, 4, 4)),
    "zeros like": lambda x: x + f.zeros_like(x),
    "transposed and back": lambda x: f.transpose(f.exp(f.transpose(x, (2, 0, 3, 1))), (1, 3, 0, 2)),
    "transposed": lambda x: x + f.swapaxes(x, 1, 2),
    "folded and back": lambda x: f.reshape(f.softmax(f.reshape(x, (16, 16))), SHAPE),
    "scrambled": lambda x: f.reshape(f.transpose(f.reshape(x, (8, 32))), SHAPE),
    "reduced": lambda x: x - f.mean(x, 1, True) + f.max(x, 3, True),
    "flipped": lambda x: f.flip(x, 2),
    "shifted": lambda x: f.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0), (0, 0)]),
    "split and joined": lambda x: f.concatenate(f.split(x, 2, 2)[::-1], 2),
    "product": lambda x: x @ x,
    "gathered": lambda x: f.take(W[0], f.cast(x > 0, "int32")),
    "dense": lambda x: nn.dense(x, constant(W), None),
    "convolved": lambda x: nn.convolve(x, kernel(1, 3), None, Window((1, 3), (1, 1)), [(0, 0), (1, 1)]),
    "transposed convolution": lambda x: nn.convolve_transposed(
        x, kernel(1, 2), None, Window((1, 2), (1, 1)), [(0, 0), (0, 1)]
    ),
    "normalized": lambda x: nn.normalize_rows(x, None, None, 1e-3, True),
    "recurrent": lambda x: f.reshape(
        recur(Cell("simple", constant(W)), f.reshape(x, (4, 16, 4)), [f.zeros((16, 4))], None)[0], SHAPE
    ),
}


def keeps_apart(x, y, axis, times=1):
    """Whether the rules prove that each place on the axis of x becomes `times` in a row in y."""
    follower = Follower(x.shape[axis])
    follower.places[x] = Place(axis)
    try:
        return follower.leads(y, axis) == times
    except Mixed:
        return False


def commutes_with_picking(function, axis):
    """Repeating and reordering the places of the input does the same to the output."""
    x, places = normal(*SHAPE), [2, 0, 0, 1]
    plain, picked = (evaluate(lambda y=y: function(constant(y))) for y in (x, x.take(places, axis)))
    return np.allclose(plain.take(places, axis), picked, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_rules_tell_which_axes_stay_apart(name):
    x, function = placeholder(SHAPE), FUNCTIONS[name]
    proven = [keeps_apart(x, function(x), axis) for axis in range(4)]
    assert proven == [commutes_with_picking(function, axis) for axis in range(4)]


def test_a_place_may_become_several():
    x = placeholder(SHAPE)
    tiled = nn.convolve_transposed(x, kernel(1, 3), None, Window((1, 3), (1, 3)), NONE)
    assert keeps_apart(x, tiled, 2, times=3)
    assert keeps_apart(x, f.repeat(x, 3, 2), 2, times=3)
    assert not keeps_apart(x, f.tile(x, (3, 1)), 2, times=3)


def test_only_reshapes_go_without_a_rule():
    assert {op.name for op in vars(p).values() if isinstance(op, Op) and op.axes is None} == {"reshape"}
