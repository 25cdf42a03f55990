"""Every layer and every diagnostic architecture in onnxruntime, against `predict`."""

import copy
import itertools

import numpy as np
import pytest

import ggnet as gg
from ggnet.base import tree
from ggnet.diagnostics.architectures import OF_LAYERS, build
from ggnet.errors import ShapeError
from tests.export.programs import randomized
from tests.export.runtime import Session
from tests.export.test_layers import MORE
from tests.helpers import assert_close
from tests.layers.cases import ALL

CASES = ALL | MORE


def agree(session, model, x):
    """A copy predicts, since a stateful layer would go on from its last batch."""
    for rows in (len(x[0]), 1):
        some = [one[:rows] for one in x]
        wanted = tree.leaves(copy.deepcopy(model).predict(some if len(some) > 1 else some[0]))
        for ours, theirs in zip(session(some), wanted, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert_close(ours, theirs)


def opened(model, x):
    """Specs with as many free axes as the model takes, and inputs of other sizes; None if it fixes every axis."""
    least = 3 if max(one.ndim for one in x) > 2 else 2
    choices = (1, 2, 3), (1, 2), (1,), (2, 3, 4), (2, 3), (2,)
    # A table of positions allows only fewer steps, and a product may leave only its last input free.
    for more, first, axes in itertools.product((3, -1), (0, len(x) - 1), choices):
        free = [[axis for axis in axes if least <= one.ndim > axis and n >= first] for n, one in enumerate(x)]
        others = [
            one[np.ix_(*(np.arange(max(size + more * (axis in own), 1)) % size for axis, size in enumerate(one.shape)))]
            for one, own in zip(x, free, strict=True)
        ]
        try:
            wanted = tree.leaves(gg.function(copy.deepcopy(model))(others if len(x) > 1 else others[0]))
        except (ShapeError, ValueError):
            continue
        if any(a.shape != b.shape for a, b in zip(x, others, strict=True)):
            shapes = (
                [None if n in own else size for n, size in enumerate(one.shape)]
                for one, own in zip(x, free, strict=True)
            )
            return [gg.InputSpec(shape=shape) for shape in shapes], others, wanted
    return None


def check_free_axes(model, x, folder):
    if found := opened(model, x):
        specs, others, wanted = found
        agree(session := Session(model, folder, input_signature=specs), model, x)
        for ours, theirs in zip(session(others), wanted, strict=True):
            assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_layer(name, tmp_path):
    model, x = randomized(CASES[name].build(gg)), CASES[name].inputs()
    agree(Session(model, tmp_path), model, x)
    check_free_axes(model, x, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is stateful")
@pytest.mark.parametrize("name", OF_LAYERS)
def test_every_architecture_with_free_axes(name, tmp_path):
    """`ggnet diagnose` runs each at its own sizes."""
    model, x, *_ = build(name)
    check_free_axes(randomized(gg.models.clone_model(model)), tree.leaves(x), tmp_path)


def test_most_layers_are_tried_at_a_second_length():
    sequences = [case for case in CASES.values() if len(case.shapes[0]) > 1][::8]
    assert np.mean([bool(opened(case.build(gg), case.inputs())) for case in sequences]) > 0.85
