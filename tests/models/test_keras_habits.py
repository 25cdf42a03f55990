"""What Keras programs call around their models: registries, configs, single batches, policies and pictures."""

import json
import pickle
import warnings

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, classifier, integers, mlp, normal

X = normal(10, 6)


@pytest.fixture(autouse=True)
def empty_registry():
    yield
    gg.saving.get_custom_objects().clear()


def scaling(factor):
    class Scale(L.Layer):
        def call(self, x):
            return x * factor

    return Scale


class Holder(L.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(x)

    def get_config(self):
        return {**super().get_config(), "inner": gg.saving.serialize_keras_object(self.inner)}

    @classmethod
    def from_config(cls, config):
        return cls(gg.saving.deserialize_keras_object(config.pop("inner")), **config)


def test_registered_classes_of_one_name_load_by_themselves_and_can_be_replaced(tmp_path):
    double, triple = (gg.saving.register_keras_serializable(f"by{n}")(scaling(n)) for n in (2, 3))
    gg.Sequential([gg.Input((6,)), double(), triple()]).save(path := tmp_path / "m.gguf")
    assert_close(gg.saving.load_model(path)(X), 6 * X)
    assert_close(gg.load_model(path, {"by2>Scale": scaling(5)})(X), 15 * X)
    gg.saving.get_custom_objects().clear()
    with pytest.raises(errors.ArgumentError, match="by2>Scale"):
        gg.load_model(path)
    with gg.utils.custom_object_scope({"Scale": scaling(4)}):
        assert_close(gg.load_model(path, safe_mode=False)(X), 16 * X)
    assert gg.saving.get_registered_object("Scale") is None


def test_a_file_from_before_a_class_was_registered_still_finds_it(tmp_path):
    cls = scaling(2)
    gg.saving.save_model(gg.Sequential([gg.Input((6,)), cls()]), path := tmp_path / "m.gguf")
    gg.utils.register_keras_serializable()(cls)
    assert_close(gg.load_model(path)(X), 2 * X)


def test_a_sublayer_that_get_config_serializes_stays_shared(tmp_path):
    shared = L.Dense(6)
    model = gg.Sequential([gg.Input((6,)), shared, Holder(shared), Holder(scaling(2)())])
    model.save(path := tmp_path / "m.gguf")
    loaded = gg.load_model(path, {"Holder": Holder, "Scale": scaling(2)})
    assert loaded.layers[0] is loaded.layers[1].inner
    assert_same(loaded(X), model(X))


@pytest.mark.parametrize(
    "made",
    [
        lambda: L.Conv2D(3, (2, 1), activation=gg.activations.relu, kernel_regularizer=gg.regularizers.L2(0.5)),
        lambda: L.Bidirectional(L.GRU(2, kernel_initializer=gg.initializers.Constant(2.0))),
        lambda: gg.optimizers.Adam(gg.optimizers.schedules.CosineDecay(0.1, 7)),
        lambda: gg.losses.MeanSquaredError(reduction="sum"),
        lambda: gg.metrics.MeanSquaredError(name="error"),
        lambda: mlp(L.Dropout(0.5)),
    ],
)
def test_serialized_objects_come_back_through_json(made):
    text = json.dumps(gg.saving.serialize_keras_object(value := made()))
    revived = gg.saving.deserialize_keras_object(json.loads(text))
    assert type(revived) is type(value) and json.dumps(gg.saving.serialize_keras_object(revived)) == text


def test_deserializing_only_looks_names_up():
    for entry in ({"class_name": "function", "module": "os", "config": "getcwd"}, {"class_name": "Path", "config": {}}):
        with pytest.raises(errors.ArgumentError, match="not part of ggnet"):
            gg.saving.deserialize_keras_object(entry, safe_mode=False)


def test_json_gives_the_architecture_back():
    model = mlp(scaling(2)())
    twin = gg.models.model_from_json(model.to_json(indent=1), {"Scale": scaling(2)})
    twin.set_weights(model.get_weights())
    assert_same(twin(X), model(X))
    with pytest.raises(errors.FileFormatError, match="to_json"):
        gg.models.model_from_json("model.json")


def test_cloning_with_functions_and_new_inputs():
    inner = gg.Sequential([gg.Input((6,)), L.Dense(6, "relu", name="inner")])
    model = gg.Model(x := gg.Input((6,)), (shared := L.Dense(6, name="shared"))(shared(inner(x) + 1)))

    def linear(layer):
        return type(layer).from_config(layer.get_config() | {"activation": None})

    clone = gg.models.clone_model(model, new := gg.Input((6,)), linear, recursive=True)
    clone.set_weights(model.get_weights())
    kernel, bias, outer, shift = model.get_weights()
    assert clone.input is new
    assert_close(clone(X), ((X @ kernel + bias + 1) @ outer + shift) @ outer + shift)
    doubled = gg.models.clone_model(inner, clone_function=lambda x: x, call_function=lambda layer, x: 2 * layer(x))
    assert_close(doubled(X), 2 * inner(X))


@pytest.mark.slow
def test_single_batches_give_what_keras_gives(backend):
    from tests.oracle import twins

    def build(K):
        model = K.Sequential([K.Input((6,)), K.layers.BatchNormalization(), K.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False)
        return model

    def run(model):
        x, y = normal(40, 6), integers(3, 40)
        logs = [model.train_on_batch(x, y), model.train_on_batch(x[:7], y[:7], class_weight={0: 1, 1: 3, 2: 1})]
        logs += [model.test_on_batch(x, y), list(model.test_on_batch(x, y, x[:, 0] ** 2, return_dict=True).items())]
        return [np.array(logs[:3], float), np.array(dict(logs[3])["loss"]), model.predict_on_batch(x)]

    ours, theirs = twins(build)
    for pair in zip(run(ours.to(backend)), run(theirs), strict=True):
        assert_close(*pair)


def test_arguments_that_change_no_result_are_accepted():
    histories = []
    for compiling, fitting in ({}, {}), ({"run_eagerly": True, "steps_per_execution": 4}, {"workers": 2}):
        gg.utils.set_random_seed(0)
        histories.append(classifier(**compiling).fit(X, integers(3, 10), verbose=0, **fitting).history)
    assert histories[0] == histories[1]


def test_a_mixed_policy_says_that_all_stays_float32():
    expected = (model := mlp())(X)
    try:
        with pytest.warns(UserWarning, match="computes in float32"):
            gg.mixed_precision.set_global_policy(gg.mixed_precision.Policy("mixed_float16"))
        assert gg.mixed_precision.global_policy().name == "mixed_float16"
        assert_same(pickle.loads(pickle.dumps(model))(X), expected)
    finally:
        with warnings.catch_warnings(action="error"):
            gg.config.set_dtype_policy("float32")
    with pytest.warns(UserWarning, match="computes in float32"):
        layer = L.Dense(2, dtype="mixed_bfloat16")
    assert layer.dtype == layer.compute_dtype == layer.dtype_policy.name == "float32"
    with pytest.raises(errors.ArgumentError, match="mixed_float16"):
        gg.mixed_precision.set_global_policy("float64")


@pytest.mark.slow
def test_input_specs_and_trees_and_types_agree_with_keras():
    import keras

    def accepts(K, spec, shape):
        layer = K.layers.Identity()
        layer.input_spec = K.layers.InputSpec(**spec)
        try:
            return layer(K.Input(shape)) is not None
        except ValueError:
            return False

    specs = [{"ndim": 3}, {"min_ndim": 3}, {"max_ndim": 2}, {"axes": {-1: 4}}, {"shape": (None, None, 4)}]
    for spec in [*specs, {"shape": (None, 4, 1), "allow_last_axis_squeeze": True}]:
        for shape in (4,), (5,), (4, 1), (None, 4), (2, None), (2, 2, 4):
            assert accepts(gg, spec, shape) == accepts(keras, spec, shape), (spec, shape)
    nest = {"b": [1, (2, 3)], "a": {"z": 4, "y": 5}}
    for ask in (
        lambda K: (K.tree.flatten(nest), K.tree.flatten_with_path(nest), K.tree.pack_sequence_as(nest, range(5))),
        lambda K: K.tree.map_structure(lambda a, b: a - 2 * b, nest, dict(sorted(nest.items()))),
        lambda K: [K.backend.standardize_dtype(x) for x in (None, float, np.int8, "bfloat16", np.dtype(bool), str)],
        lambda K: (K.backend.epsilon(), K.backend.floatx(), K.backend.image_data_format()),
    ):
        assert ask(gg) == ask(keras)


def test_a_summary_of_a_range_of_layers(capsys):
    gg.Sequential([gg.Input((2,)), *(L.Dense(2, name=x) for x in ("one", "two", "three", "four"))]).summary(
        line_length=80, layer_range=["tw", "three"]
    )
    assert [x.split()[0] for x in capsys.readouterr().out.splitlines() if "(Dense)" in x] == ["two", "three"]


@pytest.mark.parametrize("rankdir", ["TB", "LR"])
def test_plot_model_writes_a_picture_of_nested_models(rankdir, tmp_path):
    inner = gg.Sequential([gg.Input((6,)), L.Dense(6, "relu", name="inner")])
    model = gg.Model(x := gg.Input((6,), name="x"), L.Add(name="sum")([x, inner(x)]))
    options = {"show_layer_names": True, "show_layer_activations": True, "expand_nested": True, "dpi": 50}
    figure = gg.utils.plot_model(model, tmp_path / "m.png", True, rankdir=rankdir, **options)
    boxes = [text for text in figure.axes[0].texts if text.get_text()]
    assert [x.get_text() for x in boxes] == [
        "x (InputLayer)\n(None, 6)",
        "inner (Dense)\nrelu  (None, 6)",
        "sum (Add)\n(None, 6)",
    ]
    assert (np.diff([x.get_position()[rankdir == "TB"] for x in boxes]) > 0).all()
    assert (tmp_path / "m.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("initializers", "he_normal"),
        ("regularizers", "l2"),
        ("constraints", "max_norm"),
        ("losses", "hinge"),
        ("metrics", "auc"),
        ("optimizers", "nadam"),
    ],
)
def test_each_module_serializes_its_own(module, name):
    module = getattr(gg, module)
    config = json.loads(json.dumps(module.serialize(made := module.get(name))))
    bare = {"class_name": config["class_name"], "config": config["config"]}
    for revived in (module.deserialize(config), module.get(config), module.get(bare), module.deserialize(name)):
        assert repr(revived) == repr(made)


def test_activations_serialize_as_their_names():
    assert [gg.activations.serialize(gg.activations.get(x)) for x in ("swish", "relu", None)] == [
        "silu",
        "relu",
        "linear",
    ]
    own = gg.activations.serialize(np.tanh)
    assert gg.activations.deserialize(own, {"tanh": np.tanh}) is np.tanh


def test_saving_warns_of_hooks_that_it_does_not_call(tmp_path):
    class WithAssets(L.Identity):
        def save_assets(self, path):
            raise AssertionError

    with pytest.warns(UserWarning, match="does not call `save_assets`"):
        gg.Sequential([gg.Input((2,)), WithAssets()]).save(tmp_path / "m.gguf")


def test_a_layer_that_reshapes_to_a_batch_of_its_own_choice_can_be_drawn():
    class Pooled(L.Layer):
        def call(self, x):
            return gg.ops.reshape(gg.ops.reshape(x, (30, 2)) + gg.ops.arange(2.0), (10, 6))

    model = gg.Sequential([gg.Input((6,)), Pooled(), L.Identity()])
    assert_close(model.predict(X), X + np.tile([0, 1], 3))
    with pytest.raises(errors.ShapeError, match=r"Cannot reshape \(9, 6\)"):
        model.predict(X[:9])
    with pytest.raises(errors.ShapeError, match=r"Cannot reshape \(None, 7\)"):
        Pooled()(gg.Input((7,)))


def test_a_config_with_more_than_the_constructor_takes_is_saved(tmp_path):
    class Talkative(L.Dense):
        def __init__(self, width):
            super().__init__(width)

        def get_config(self):
            return super().get_config() | {"note": "unused", "name": self.name}

    (model := gg.Sequential([gg.Input((6,)), Talkative(3)])).save(tmp_path / "m.gguf")
    assert_same(gg.load_model(tmp_path / "m.gguf", {"Talkative": Talkative})(X), model(X))
