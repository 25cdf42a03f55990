"""The random models, streamed, quantized and exported. GGNET_FUZZ multiplies their number."""

import contextlib
import copy
import itertools
import os
from collections import Counter

import numpy as np
import pytest

import ggnet as gg
from ggnet.backend.packed import types
from ggnet.base import tree
from ggnet.layers.structure import may_read_text, quantizable, takes_stream, weights_by_name
from ggnet.networks import packing, prediction
from ggnet.networks.runtime import is_drawn, wiring_of
from ggnet.networks.topology import run_steps
from ggnet.quant.quantizing import pack
from tests.export.programs import link
from tests.export.runtime import Session
from tests.fuzz import scripts, subclasses
from tests.fuzz.networks import new_scope
from tests.fuzz.results import TOLERANCE, gap
from tests.models.test_streams import joined_outputs

SEEDS = range(int(150 * float(os.environ.get("GGNET_FUZZ", 1))))
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def models():
    """Those with no mistake that are drawn as graphs and run on the device, each with its seed and inputs."""
    for seed in SEEDS:
        script = scripts.script(seed)
        scope = new_scope()
        gg.utils.set_random_seed(seed)
        if not script.has_mistake:
            with contextlib.suppress(gg.GgnetError):
                exec(script.setup, scope)
                if is_drawn(model := scope.get("model")) and not may_read_text(model):
                    yield seed, model, list(prediction.input_arrays(model, scope["x"]).values())


def streamed(model, x, size):
    """The chunks' outputs, joined; None if the model is refused."""
    try:
        stream = model.stream(len(x[0]))
    except (gg.errors.ArgumentError, gg.errors.ShapeError):
        return None
    is_sequence = stream._plan.is_sequence
    if len(lengths := {one.shape[1] for one in itertools.compress(x, is_sequence)}) > 1:
        return None
    chunks = [
        stream.feed([one[:, first : first + size] if timed else one for one, timed in zip(x, is_sequence, strict=True)])
        for first in range(0, lengths.pop(), size)
    ]
    try:
        return joined_outputs(stream, list(map(tree.leaves, chunks)))[0]
    except gg.errors.ShapeError as error:
        assert '"same" padding' in str(error)
        return None


def test_every_tensor_of_a_model_streams_exactly_or_is_refused():
    outcomes = Counter()
    for seed, model, x in models():
        wiring = wiring_of(model)
        tensors = run_steps(wiring.steps, model.inputs, [tree.Slot(number) for number in range(len(wiring.specs))])
        for layer, tensor in zip(wiring.sources, tensors, strict=True):
            part = gg.Model(model.inputs, tensor)
            if (joined := streamed(part, x, 1 + seed % 3)) is not None:
                assert gap(part.predict(x), joined) <= TOLERANCE, (seed, layer.name)
            outcomes[joined is not None, takes_stream(layer)] += 1
    assert len(outcomes) == 4 and min(outcomes.values()) > len(SEEDS) / 15, outcomes


def test_a_model_runs_from_packed_weights_and_reloads(tmp_path):
    close = []
    for seed, model, x in models():
        guide, matrices = gg.importance(model, x, verbose=0), quantizable(model)
        for name, weight in weights_by_name(model).items():
            if weight in matrices:
                kind = types()[("q4_0", "q5_1", "q8_0", "q3_k", "bf16")[seed % 5]]
                packing.hold(weight, pack(weight.numpy(), matrices[weight], kind, guide.get(name)))
        model.save(tmp_path / "m.gguf")
        outputs = tree.leaves(model.predict(x))
        loaded = gg.load_model(tmp_path / "m.gguf", subclasses.BY_NAME)
        np.testing.assert_equal(tree.leaves(loaded.predict(x)), outputs, str(seed))
        exact = tree.leaves(copy.deepcopy(model).dequantize().predict(x))
        close.append(max(map(gap, exact, outputs)) < 0.05)
    # Inputs are rounded to eight bits, which a maximum or a narrow norm can magnify at will.
    assert len(close) > len(SEEDS) / 2 and np.mean(close) > 0.95


def test_a_model_exports_exactly_or_is_refused(tmp_path):
    outcomes, for_c = Counter(), {}
    for seed, model, x in models():
        wanted = tree.leaves(model.predict(x))
        with contextlib.suppress(gg.errors.ArgumentError):
            found = (session := Session(model, tmp_path))(x)
            is_random = "RandomUniformLike" in session.ops
            assert is_random or max(map(gap, wanted, found)) <= TOLERANCE, seed
            outcomes["onnx"] += 1
        with contextlib.suppress(gg.errors.ArgumentError):
            gg.export_c(model, tmp_path / "tried")
            for_c[seed] = model, x, wanted
        outcomes["all"] += 1
    for seed, exported in link(tmp_path, {seed: model for seed, (model, *_) in for_c.items()}).items():
        _, x, wanted = for_c[seed]
        for ours, theirs in zip(exported.predict(x, exported.has_frame), wanted, strict=True):
            assert gap(theirs, ours.reshape(theirs.shape)) <= TOLERANCE, seed
    assert outcomes["onnx"] > 0.95 * outcomes["all"] and len(for_c) > outcomes["all"] / 2, (outcomes, len(for_c))
