"""The layers for text and categories, and models with them, against Keras on TensorFlow."""

import pickle

import numpy as np
import pytest

import ggnet as gg
from tests.helpers import assert_close
from tests.text import oracle


@pytest.fixture(scope="module")
def expected(tensorflow, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "expected.pickle"
    tensorflow(oracle.__file__, path)
    return pickle.loads(path.read_bytes())


def test_layers_on_data(expected, subtests):
    for name, results in oracle.layer_cases(gg):
        with subtests.test(name):
            for ours, theirs in zip(results, expected[name], strict=True):
                if not isinstance(theirs, np.ndarray):
                    assert ours == theirs
                elif theirs.dtype.kind == "f":
                    assert ours.dtype == theirs.dtype
                    assert_close(ours, theirs, 1e-6)
                else:
                    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_layers_in_graph_ops(expected, backend):
    for name, layer, inputs in oracle.graph_cases(gg):
        for x, theirs in zip(inputs, expected[name], strict=True):
            ours = gg.Sequential([gg.Input(x.shape[1:]), layer]).to(backend).predict(x)
            np.testing.assert_array_equal(ours, theirs, name, strict=True)


@pytest.mark.filterwarnings("ignore:validation_split")
@pytest.mark.parametrize("name", oracle.MODELS)
def test_models_predict_and_train(expected, name, backend):
    for ours, theirs in zip(oracle.trained(gg, name, backend=backend), expected[name], strict=True):
        assert_close(np.asarray(ours), np.asarray(theirs), 1e-4)
