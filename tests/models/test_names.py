"""Automatic names count the models and layers that the user has, and no others."""

import copy
import pickle

import pytest

import ggnet as gg
from ggnet import layers as L
from tests.helpers import normal

X = normal(4, 3)


@pytest.fixture(autouse=True)
def no_names_taken():
    gg.utils.clear_session()


def piped(**options):
    return gg.Sequential([gg.Input((3,))], **options) >> L.Dense(4) >> L.Dropout(0.1) >> L.Dense(3)


def test_a_pipe_counts_as_one_model():
    first, second = piped(), piped()
    assert (second.name, first.name, gg.Sequential().name) == ("sequential_1", "sequential", "sequential_2")


def test_a_pipe_keeps_the_name_that_it_was_given():
    assert piped(name="encoder").name == "encoder"


def test_a_model_that_grows_in_a_loop_is_one_model():
    model = gg.Sequential()
    for _ in range(5):
        model = model >> L.Dense(3)
    assert model.name == "sequential"


def test_models_that_are_kept_are_named_in_order_and_can_be_nested_together():
    base = piped()
    one, other = base >> L.Dense(1), base >> L.Dense(2)
    x = gg.Input((3,))
    both = gg.Model(x, [other(x), one(x), base(x)])
    assert both.output_names == ["sequential_2", "sequential_1", "sequential"]


def test_a_name_that_was_seen_stays_with_its_model():
    model = piped()
    assert model.name == "sequential"
    model = model >> L.Dense(1)
    assert model.name == "sequential_1"
    (renamed := piped()).name = "mine"
    assert (renamed >> L.Dense(1)).name != renamed.name == "mine"


TWINS = (
    copy.deepcopy,
    gg.models.clone_model,
    lambda model: pickle.loads(pickle.dumps(model)),
    lambda model: gg.Sequential.from_config(model.get_config()),
    lambda model: gg.models.clone_model(model, clone_function=lambda layer: layer),
)


@pytest.mark.parametrize("twin", TWINS)
def test_a_copy_has_the_name_and_passes_it_to_no_pipe(twin):
    model = piped()
    longer = twin(model) >> L.Dense(1)
    assert (twin(model).name, model.name, longer.name) == ("sequential", "sequential", "sequential_1")


def next_names():
    x = gg.Input((3,))
    return x.name, (layer := L.Dense(1)).name, gg.Sequential().name, gg.Model(x, layer(x)).name


USES = {
    "fit": lambda model, path: model.fit(X, X, verbose=0),
    "save and load": lambda model, path: (model.save(path / "m.gguf"), gg.load_model(path / "m.gguf")),
    "Keras's file": lambda model, path: (model.export(path / "m.keras"), gg.load_model(path / "m.keras")),
    "snapshot": lambda model, path: gg.Trainer(model).snapshot(),
    "quantize": lambda model, path: gg.quantize(model, "f16"),
    "export": lambda model, path: (gg.export_c(model, path), gg.export_onnx(model, path / "m.onnx")),
    "summary": lambda model, path: model.summary(),
    "lora": lambda model, path: (gg.lora(model), gg.merge_lora(model)),
    "parity": lambda model, path: gg.parity(model, X, X, backend="cpu"),
}


@pytest.mark.parametrize("use", USES)
def test_using_a_model_takes_no_names(use, tmp_path):
    model = piped()
    model.compile("adam", "mse")
    USES[use](model, tmp_path)
    assert next_names() == ("input_layer_1", "dense_2", "sequential_1", "model")
