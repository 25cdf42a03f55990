"""What every exported layer promises. A new layer fails here until it has a record, or a case in cases.py."""

import copy
import json
import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet.base import tree
from ggnet.diagnostics import steps
from ggnet.diagnostics.cases import Case
from ggnet.layers.structure import walk
from tests.helpers import assert_close, assert_same, normal
from tests.layers.cases import ALL, CLASSES


def prepared(name):
    model, x = ALL[name].build(gg), ALL[name].inputs()
    model.set_weights([w + 0.1 * np.abs(normal(*w.shape)) for w in model.get_weights()])
    model.compile(gg.optimizers.SGD(0.05, momentum=0.9), "mse", backend="cpu")
    return model, x, [normal(*y.shape, seed=5) for y in tree.leaves(model.predict(x))]


def test_every_exported_layer_has_a_case_and_a_docstring():
    assert {type(layer) for case in ALL.values() for layer in walk(case.build(gg))} >= CLASSES
    assert all(vars(cls).get("__doc__") for cls in CLASSES)


@pytest.mark.parametrize("name", ALL)
def test_round_trips(name, tmp_path):
    model, x, y = prepared(name)
    model.fit(x, y, verbose=0)
    for layer in model.layers:
        assert repr(type(layer).from_config(layer.get_config())) == repr(layer)
    rebuilt = gg.Model.from_config(json.loads(json.dumps(model.get_config())))
    rebuilt.set_weights(model.get_weights())
    model.save(tmp_path / "m.gguf")
    for other in (rebuilt, gg.load_model(tmp_path / "m.gguf"), pickle.loads(pickle.dumps(model))):
        assert other.get_config() == model.get_config()
        assert list(other.named_weights()) == list(model.named_weights())
        assert_same(other.predict(x), model.predict(x))


@pytest.mark.slow
# Its gradient takes the singular vectors for constants, as Keras's does.
@pytest.mark.parametrize("name", [name for name in ALL if name != "SpectralNormalization"])
def test_gradients_match_finite_differences(name, tmp_path):
    outcome = steps.gradient(steps.Bench(Case(*prepared(name), None), "cpu", tmp_path))
    assert outcome.status == "PASS", outcome.detail


def trained(model, x, y):
    results = [model.predict(x), gg.Trainer(model).gradients(x, y)]
    model.fit(x, y, epochs=5, verbose=0)
    return [*results, model.get_weights()]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["portable", "vulkan"])
@pytest.mark.parametrize("name", ALL)
def test_paths_agree(name, path, request):
    backend = request.getfixturevalue("vulkan_device") if path == "vulkan" else "cpu"
    model, x, y = prepared(name)
    expected = trained(copy.deepcopy(model), x, y)
    gg.configure(cpu_kernels=False)
    for ours, theirs in zip(trained(model.to(backend), x, y), expected, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("cls", sorted(CLASSES, key=lambda cls: cls.__name__))
def test_unknown_arguments_raise(cls):
    with pytest.raises(gg.errors.ArgumentTypeError, match="kernel_limit"):
        cls(kernel_limit="unit_norm")
