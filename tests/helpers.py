import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet.backend import devices
from ggnet.backend.program import Program
from ggnet.base import tree
from ggnet.graph import autodiff
from ggnet.graph import functions as f
from ggnet.graph.noise import Position
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import outputs_of
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.tracing.function import Function

ROOT = Path(__file__).parent.parent
IS_LONG_RUN = os.environ.get("GGNET_HYPOTHESIS") == "long"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def integers(limit, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, limit, shape)


def relative(ours, theirs):
    """max|a - b| / max|b| over all arrays together."""
    ours, theirs = ([np.asarray(x, float) for x in tree.leaves(side)] for side in (ours, theirs))
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    a, b = (np.concatenate([np.zeros(1), *(x.ravel() for x in side)]) for side in (ours, theirs))
    return np.abs(a - b).max() / (np.abs(b).max() or 1)


def assert_close(ours, theirs, tolerance=1e-5):
    error = relative(ours, theirs)
    assert error <= tolerance, f"relative error {error:.3g}"


def assert_same(ours, theirs):
    assert_close(ours, theirs, 0)


def value_and_gradients(function, arrays, backend="cpu"):
    """The outputs, random weights for them, and the gradients of the weighted sum, through a real program."""
    weights = []

    def body(*inputs):
        outputs = tree.leaves(function(*inputs))
        weights.extend(normal(*y.shape, seed=100 + index) for index, y in enumerate(outputs))
        total = f.sum(f.stack([f.sum(y * weight) for y, weight in zip(outputs, weights, strict=True)]))
        gradients = autodiff.gradients(total, inputs)
        return outputs, [f.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True)]

    compiled = Function(devices.choose(backend), [(np.shape(x), "float32") for x in arrays], body, training=True)
    for target, array in zip(compiled.inputs, arrays, strict=True):
        target[...] = array
    compiled.draw(Position(7, 3, 5))
    # Twice, because a program must not spoil its own inputs or constants.
    compiled.run()
    compiled.run()
    results = compiled.results()
    return results[: len(weights)], weights, results[len(weights) :]


def mlp(*middle, inputs=6, outputs=3, activation=None, optimizer="adam", loss="mse", **options):
    hidden, head = L.Dense(8, "tanh", name="hidden"), L.Dense(outputs, activation, name="head")
    model = gg.Sequential([gg.Input((inputs,)), hidden, *middle, head])
    model.compile(optimizer, loss, **options)
    return model


def classifier(*middle, **options):
    return mlp(*middle, activation="softmax", loss="sparse_categorical_crossentropy", **options)


def state_of(model):
    """Weights, moments and step count."""
    slots = [
        slot
        for weight in model.weights
        for _, slot in sorted(optimizer_state(model.optimizer).slots.get(weight, {}).items())
    ]
    return [model.get_weights(), [slot.numpy() for slot in slots], np.array(model.optimizer.iterations)]


def spoil_on_vulkan(patch, kind, factor):
    """Each node of this kind comes out too large, but not on the CPU. `patch` is a `setattr`."""
    real = Program.__init__

    def rule(node):
        is_hit = node.kind == kind and "is_spoilt" not in node.attrs
        if is_hit and "shapes" in node.attrs:
            return [y * factor for y in outputs_of(node.on(node.inputs, is_spoilt=True))]
        return node.on(node.inputs, is_spoilt=True) * factor if is_hit else None

    def spoilt(self, device, inputs, outputs, *args, **kwargs):
        real(self, device, inputs, outputs if device.is_cpu else Rewriter(rule)(outputs), *args, **kwargs)

    patch(Program, "__init__", spoilt)


def python(code, *arguments, check=True, timeout=600, **environment):
    """Run code in a new process, with gg, L, np, sys and these helpers at hand."""
    prelude = "import sys, numpy as np, ggnet as gg\nfrom ggnet import layers as L\nfrom tests.helpers import *\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=ROOT,
        env=os.environ | environment,
    )
    assert not check or done.returncode == 0, done.stderr
    return done
