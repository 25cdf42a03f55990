"""Files of each kind from Keras 2 and Keras 3 on TensorFlow, against what those compute."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet.base import tree
from tests.formats import keras_cases as cases
from tests.formats.keras_cases import TANGLED, X, Y
from tests.helpers import assert_close, assert_same, relative

pytestmark = pytest.mark.filterwarnings(
    "error:(?s).*(differences from Keras|are loaded, but)",
    "ignore:.*mask",
    r"ignore:[^\n]*(\n- Random[^\n]* leaves images as they are[^\n]*)+$",
)

MODELS = [(version, kind) for version in "23" for kind in ("h5", "keras")]
WEIGHTS = [*MODELS, ("2", "old.h5"), ("2", "weights.h5"), ("3", "weights.h5")]


@pytest.fixture(scope="module")
def written(tensorflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    tensorflow(Path(__file__).with_name("keras_writer.py"), folder, *gg.layers.__all__)
    return folder


@pytest.fixture(scope="module")
def expected(written):
    return pickle.loads((written / "expected.pickle").read_bytes())


def fit(model, x, y):
    return model.fit(x, y, 4, shuffle=False, verbose=0).history


def differing(model, group, expected):
    chosen, owners, outputs = expected
    ours = tree.leaves(model.predict(cases.data_for([cases.GROUPS[group][0][n] for n in chosen])))
    return [name for name, a, b in zip(owners, ours, tree.leaves(outputs), strict=True) if not relative(a, b) <= 1e-5]


def test_every_layer_that_both_have_has_a_case(expected):
    covered = {name for group, _ in cases.GROUPS.values() for name, _, _ in group}
    # The base classes, and those that other tests are for.
    covered |= {"InputLayer", "InputSpec", "Lambda", "Layer", "Wrapper"}
    assert (expected["names2"] | expected["names3"]) & set(gg.layers.__all__) <= covered


@pytest.mark.parametrize(
    ("group", "version", "kind"),
    [(name, *x) for name, (_, kinds) in cases.GROUPS.items() for x in MODELS if x[1] in kinds],
)
def test_every_layer_predicts_as_in_keras(written, expected, group, version, kind, tmp_path):
    model = gg.load_model(written / f"{group}{version}.{kind}", backend="cpu")
    assert differing(model, group, expected[group + version]) == []
    if (version, kind) == ("2", "keras"):
        model.save(tmp_path / "m.gguf")
        assert differing(gg.load_model(tmp_path / "m.gguf", backend="cpu"), group, expected[group + version]) == []


@pytest.mark.parametrize(("version", "kinds"), [("2", ["old.h5", "weights.h5"]), ("3", ["weights.h5"])])
def test_every_layer_takes_its_weights(written, version, kinds):
    model = gg.load_model(written / f"layers{version}.keras", backend="cpu")
    weights = model.get_weights()
    for kind in kinds:
        model.set_weights([np.ones_like(x) for x in weights])
        model.load_weights(written / f"layers{version}.{kind}")
        assert_same(model.get_weights(), weights)


@pytest.mark.parametrize(("version", "kind"), MODELS)
def test_a_tangled_model_trains_on_as_in_keras(written, expected, version, kind):
    before, logs, after = expected[f"tangled{version}"]
    model = gg.load_model(written / f"tangled{version}.{kind}")
    assert_close(model.predict(TANGLED[0]), before)
    assert model.optimizer.iterations == 2
    assert fit(model, *TANGLED) == {name: pytest.approx(values, rel=1e-4) for name, values in logs.items()}
    assert_close(model.predict(TANGLED[0]), after, 1e-4)


@pytest.mark.parametrize(("version", "kind"), WEIGHTS)
def test_weights_go_into_a_model_that_is_drawn_here(written, expected, version, kind):
    model = cases.tangled(gg)
    # An .h5 file lists trainable weights first, by the marks that it was written with.
    model.get_layer("tower").trainable = False
    model.load_weights(written / f"tangled{version}.{kind}")
    assert_close(model.predict(TANGLED[0]), expected[f"tangled{version}"][0])


@pytest.mark.parametrize("version", "23")
def test_a_description_in_json_and_its_weights(written, expected, version):
    model = gg.models.model_from_json((written / f"tangled{version}.json").read_text())
    model.load_weights(written / f"tangled{version}.h5")
    assert_close(model.predict(TANGLED[0]), expected[f"tangled{version}"][0])


def test_the_optimizers_of_keras_2_go_on(written, expected):
    for name, weights in expected["optimizers"].items():
        for path in written.glob(f"{name}.*"):
            fit(model := gg.load_model(path), X, Y)
            assert max(map(relative, model.get_weights(), weights)) <= 1e-4, path.name


@pytest.mark.parametrize(
    "name",
    [
        "nodes.h5",
        "masks.h5",
        "cudnn.h5",
        *(f"{x}.{kind}" for x in ("ops", "features", "applications") for kind in ("h5", "keras")),
    ],
)
def test_what_only_keras_2_has(written, expected, name, tmp_path):
    x, outputs = expected[name.partition(".")[0]]
    gg.load_model(written / name).save(tmp_path / "m.gguf")
    ours = tree.leaves(gg.load_model(tmp_path / "m.gguf").predict(x))
    assert [
        n for n, pair in enumerate(zip(ours, tree.leaves(outputs), strict=True)) if not relative(*pair) <= 1e-5
    ] == []


@pytest.mark.parametrize(("version", "kind"), MODELS)
def test_own_layers_and_functions(written, expected, version, kind):
    path, own = written / f"parts{version}.{kind}", cases.own_classes(gg) | {"doubled": cases.doubled}
    with pytest.raises(errors.FileFormatError, match=r"Lambda 'shift'.*no code from a file is run.*custom_objects"):
        gg.load_model(path, own)
    # Keras 2 does not write the name of a Lambda's function.
    own |= {"shift": lambda x: x + 1} | ({"triple": cases.doubled} if version == "2" else {})
    assert_close(gg.load_model(path, own).predict(X), expected[f"parts{version}"])


@pytest.mark.parametrize("version", "23")
def test_a_subclassed_model(written, expected, version):
    own = cases.own_classes(gg)
    with pytest.raises(errors.FileFormatError, match=r"custom_objects=\{'Net'"):
        gg.load_model(written / f"subclass{version}.keras")
    assert_close(gg.load_model(written / f"subclass{version}.keras", own).predict(X), expected[f"subclass{version}"])
    for path in written.glob(f"subclass{version}.*"):
        (model := own["Net"](4))(X)
        model.load_weights(path)
        assert_close(model.predict(X), expected[f"subclass{version}"])


@pytest.mark.parametrize(("version", "kind"), MODELS)
def test_mixed_precision_is_computed_in_float32(written, expected, version, kind):
    with pytest.warns(UserWarning, match="mixed_float16 compute in float32"):
        model = gg.load_model(written / f"mixed{version}.{kind}")
    kernel, bias, head, offset = expected[f"mixed{version}"]
    assert_close(model.predict(X), np.tanh(X @ kernel + bias) @ head + offset)
