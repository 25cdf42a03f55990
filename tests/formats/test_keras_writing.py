"""Keras opens what `export` writes, predicts the same, and goes on training. So does ggnet."""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import json
import re
import warnings

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.base import tree
from ggnet.base.configurable import Configurable, fields_of
from ggnet.formats.keras import entries, op_classes, stand_ins
from ggnet.layers import applied
from ggnet.layers.operation import Operation, graph_functions
from ggnet.layers.structure import walk
from tests.helpers import assert_close, assert_same, integers, mlp, normal, relative
from tests.images import test_augmentations as images
from tests.layers.cases import WITH_KERAS

pytestmark = pytest.mark.slow
X, Y, SEQUENCES, IDS = normal(8, 6), normal(8, 3, seed=1), normal(8, 5, 4), integers(6, 8, 5)
IDS[:, 0], IDS[::2, 3:] = 1, 0


def shaken(model):
    """Biases and statistics are moved off their defaults, so that no two weights can be mixed up unseen."""
    model.set_weights([w + 0.1 * np.abs(normal(*w.shape, seed=n)) for n, w in enumerate(model.get_weights())])
    return model


def exported(model, folder, **options):
    model.export(folder / "m.keras", format="keras")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping|.*build config")
        return keras.saving.load_model(folder / "m.keras", **options)


def outputs(model, x):
    return [np.asarray(y) for y in tree.leaves(tree.with_sorted_keys(model.predict_on_batch(x)))]


def assert_each_opens(inputs, drawn, x, folder):
    """One model for many cases, since Keras takes long to start on each. The error names those that differ."""
    model, names = shaken(gg.Model(inputs, tree.leaves(drawn))), [path[0] for path in tree.paths(drawn)]
    with warnings.catch_warnings(action="ignore"):
        results = zip(
            names, outputs(theirs := exported(model, folder), x), tree.leaves(model(x, training=False)), strict=True
        )
    assert [name for name, *pair in results if pair[0].shape != pair[1].shape or not relative(*pair) <= 1e-5] == []
    return theirs


def assert_opens(model, x, folder):
    theirs, expected = exported(shaken(model), folder), outputs(model, x)
    assert_close(outputs(theirs, x), expected)
    assert_close(outputs(gg.load_model(folder / "m.keras"), x), expected)
    return theirs


@functools.cache
def cases_that_add_something():
    """A case counts if it has a class, or sets an argument of one, that none before it does."""
    seen, kept = set(), []
    for name, case in WITH_KERAS.items():
        # A layer's text shows the arguments that are not at their defaults.
        if new := {(type(x), key) for x in walk(case.build(gg)) for key in re.findall(r"(\w+)=", repr(x))} - seen:
            seen |= new
            kept.append(name)
    return kept


@pytest.mark.parametrize("part", range(4))
def test_ordinary_layers(part, tmp_path):
    cases = {name: WITH_KERAS[name] for name in cases_that_add_something()[part::4]}
    inputs = {name: [gg.Input(shape) for shape in case.shapes] for name, case in cases.items()}
    drawn = {name: case.draw(gg, L, *inputs[name]) for name, case in cases.items()}
    assert_each_opens(tree.leaves(inputs), drawn, [x for case in cases.values() for x in case.inputs()], tmp_path)


ON_IMAGES = [*images.CASES, images.case("RandAugment", (0, 1), 3, 0.2), images.case("AugMix", (0, 1), 2)]


def test_layers_on_images(tmp_path):
    x = gg.Input((3, 11, 3))  # either axis can be the channels
    layers = [getattr(L, name)(*args, **options) for name, args, options in ON_IMAGES]
    drawn = {f"{n} {one}": one(x) for n, one in enumerate([*layers, L.Pipeline([L.RandomFlip(), L.Dense(2)])])}
    theirs = assert_each_opens([x], drawn, images.X[:, :3], tmp_path)
    # Most act only in training, so their settings are compared.
    for layer, (name, args, options) in zip(layers, ON_IMAGES, strict=True):
        made = getattr(keras.layers, name)(*args, **options, name=layer.name)
        found = theirs.get_layer(layer.name)
        found = found.layers[0] if isinstance(found, keras.layers.Pipeline) else found
        read, given = (json.loads(json.dumps(x.get_config())) for x in (found, made))
        if read | {"seed": 0} != given | {"seed": 0}:
            # A factor may be written as the range that it stands for.
            twins = (type(made).from_config(config | {"seed": 1}) for config in (read, given))
            assert_same(*(np.asarray(twin(images.X[:, :3], training=True)) for twin in twins))


def test_no_layer_is_left_out():
    models = [*(case.build(gg) for case in WITH_KERAS.values()), with_text("int")]
    tried = {type(x).__name__ for model in models for x in walk(model)} | {name for name, *_ in ON_IMAGES}
    classes = {
        x for x in map(functools.partial(getattr, L), L.__all__) if isinstance(x, type) and issubclass(x, gg.Layer)
    }
    assert {x.__name__ for x in classes} - tried == {
        "Layer",
        "Wrapper",
        "Pipeline",
        *(x.__name__ for x in stand_ins.LACKING if x is not L.Lambda),
    }


#: Keras takes these among its `**kwargs`.
IN_KWARGS = "input_dim", "rms_scaling"


def parameters(cls):
    return {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}


@pytest.mark.parametrize("module", ["layers", "losses", "metrics", "optimizers", "initializers", "constraints"])
def test_what_keras_lacks_is_known(module):
    ours, theirs = getattr(gg, module), getattr(keras, module)
    for cls in {x for x in map(functools.partial(getattr, ours), ours.__all__) if isinstance(x, type)}:
        assert hasattr(theirs, cls.__name__) or cls in stand_ins.LACKING
        if issubclass(cls, Configurable) and cls not in stand_ins.LACKING:
            known = {*parameters(getattr(theirs, cls.__name__)), *entries.OWN_ARGUMENTS, *entries.LEFT_OUT, *IN_KWARGS}
            assert (cls, fields_of(cls).keys() - known) == (cls, set())


def test_each_op_has_the_arguments_of_its_class():
    for name, function in graph_functions().items():
        if (found := op_classes.class_for(name)) and name not in ("einsum", "meshgrid"):
            cls = getattr(importlib.import_module(found.module), found.name)
            options = [x for x in inspect.signature(function).parameters if x not in ("kwargs", "num_tokens")][
                found.operands :
            ]
            late = list(inspect.signature(cls.call).parameters)[1 + found.operands :]
            assert (name, set(options) - parameters(cls)) == (name, set(late))


#: For the arguments of ops that have no default, by name. The others get a tensor.
ARGUMENTS = {
    "axis": 1, "axis1": 1, "axis2": 2, "axes": [1], "source": 1, "destination": 2, "dtype": "int32", "fill_value": 2.0,
    "k": 2, "kth": 1, "q": 0.5, "shift": 1, "repeats": 2, "newshape": (-1, 9), "x_min": 0.3, "x_max": 0.6, "key": 0,
    "indices": [1, 0], "indices_or_sections": 3, "num_classes": 2, "pad_width": ((0, 0), (1, 0), (0, 1)),
    "pool_size": 2, "output_size": 2, "threshold": 0.5, "default_value": 1.0, "max_val": 1.0, "size": (2, 2),
    "kernel": np.ones((2, 3, 2)), "bins": [0.3, 0.6], "sequence_length": 3, "sequence_stride": 1, "fft_length": 4,
}  # fmt: skip


#: Keras refuses that tensor, or the result is NaN or random.
NOT_FOR_THIS_INPUT = re.compile("bitwise|shift|ldexp|meshgrid|histogram|cholesky_|batch_n|arccosh|psnr|sobel|elastic")


def test_ops_with_their_defaults(tmp_path):
    x, drawn = gg.Input((3, 3)), {}
    for name, function in graph_functions().items():
        needed = [x.name for x in inspect.signature(function).parameters.values() if x.default is x.empty]
        if op_classes.class_for(name) and not NOT_FOR_THIS_INPUT.search(name):
            # Some need other shapes, types or arguments.
            with contextlib.suppress(gg.GgnetError):
                drawn[name] = Operation(name)(*([x, x] if key == "xs" else ARGUMENTS.get(key, x) for key in needed))
    assert len(drawn) > 200
    values = np.random.default_rng(0).uniform(0.1, 0.3, (3, 3, 3)).astype("f4")
    assert_each_opens([x], drawn, values + values.mT + 0.4 * np.eye(3, dtype="f4"), tmp_path)


def with_ops():
    ops, x = gg.ops, gg.Input((5, 4))
    a, b = ops.split(L.Dense(6)(x), 2, axis=-1)
    results = [
        2 / (1 + ops.exp(-a)) - b**2 * np.arange(3),
        ops.where(a > b, a, 0.5)[:, ::-2, None, 1:],
        ops.take(x, [2, 0], axis=1) @ np.ones((4, 2)),
        x[..., -1],
        gg.activations.mish(gg.activations.relu(a, 0.1, 0.7)),
        ops.einsum("bij,bik->bjk", a, b),
        ops.batch_normalization(x, np.ones(4), np.full(4, 2.0), -1, scale=np.arange(4.0)),
        applied.CustomScaleLayer(0.3)([a, applied.StochasticDepth(0.5)(applied.LayerScale(0.2, 3)(b))]),
        ops.pad(ops.transpose(a, (0, 2, 1)), ((0, 0), (1, 0), (0, 2)), constant_values=1.5),
        ops.sum(ops.stack([a, b], 1), (1, 2), keepdims=True),
        ops.one_hot(ops.argmax(a, -1), 3),
        ops.cast(ops.clip(a * 9, -3, 3), "int32"),
        ops.reshape(ops.concatenate(ops.unstack(b, axis=1)[::2], -1), (-1, 3, 3)),
        ops.normalize(ops.gelu(a)) + ops.softmax(ops.abs(b), 1),
    ]
    return gg.Model(x, results), SEQUENCES


def nested_and_shared():
    shared, twice, x = L.Dense(6, "tanh"), L.Dense(6), gg.Input((6,))
    inner = gg.Model(x, {"z": shared(L.Dense(6)(x)), "a": L.Dense(6)(x)})
    chain = gg.Sequential([gg.Input((6,)), twice, shared, twice, L.BatchNormalization()])
    a, b = gg.Input((6,), name="a"), gg.Input((6,), name="b")
    first, second = inner(a), inner(shared(b))
    ends = {"sum": L.Add()([first["z"], second["a"], chain(shared(a))]), "z": second["z"]}
    return gg.Model({"b": b, "a": a}, ends), {"a": X, "b": X[::-1]}


def masked_branches():
    ids, x = gg.Input((None,), dtype="int32"), gg.Input((6,))
    h = L.Embedding(6, 4, mask_zero=True)(ids)
    attended = L.MultiHeadAttention(2, 2)(L.Dense(4)(h), h, use_causal_mask=True)
    both = L.Bidirectional(L.GRU(2), backward_layer=L.LSTM(2, go_backwards=True))(L.Dense(4)(L.Add()([h, attended])))
    side = L.Dense(4)(L.Dense(4)(L.Dense(4)(x)))
    return gg.Model([ids, x], L.Concatenate()([side, both, L.SequencePooling()(L.Dense(4)(h))])), [IDS, X]


def what_keras_lacks():
    chain = [
        L.PositionalEmbedding(7),
        L.TransformerBlock(2, causal=True),
        L.TransformerBlock(1, 3, "gelu", "layer", dropout=0.1),
        L.Lambda(lambda x, by: gg.ops.tanh(x) * by, arguments={"by": 2}),
        L.SequencePooling("last"),
        L.Dense(3, gg.activations.relu, kernel_initializer=lambda shape, dtype: np.ones(shape)),
    ]
    return gg.Sequential([gg.Input((None, 4)), *chain]), SEQUENCES


def built_by_data():
    model = gg.Sequential([L.Embedding(6, 3), gg.Sequential([L.Conv1D(2, 2), L.LeakyReLU(0.3)]), L.Flatten()])
    model.predict(IDS, verbose=0)
    return model, IDS


@pytest.mark.parametrize("make", [with_ops, nested_and_shared, masked_branches, what_keras_lacks, built_by_data])
def test_models(make, tmp_path):
    assert_opens(*make(), tmp_path)


@pytest.mark.parametrize("seed", [*range(7), 96])
def test_random_masked_graphs_keep_their_weights_apart(seed, tmp_path):
    """Keras numbers layers by their depth, which the ops that it draws for masks add to."""
    random, ids, x = np.random.default_rng(seed), gg.Input((5,), dtype="int32"), gg.Input((5, 4))
    found, shared = [L.Embedding(6, 4, mask_zero=True)(ids), L.Masking()(x), x], L.Dense(4)
    steps = [
        lambda a, b: L.Dense(4)(a),
        lambda a, b: L.Dense(4)(a * 2),
        lambda a, b: shared(a),
        lambda a, b: L.Add()([a, b]),
        lambda a, b: L.Multiply()([a, b]),
        lambda a, b: L.Dense(4)(L.Concatenate()([a, b])),
        lambda a, b: L.MultiHeadAttention(1, 2)(a, b),
        lambda a, b: L.SimpleRNN(4, return_sequences=True)(a),
        lambda a, b: L.Dense(4)(L.RepeatVector(5)(L.GlobalAveragePooling1D()(a))),
        lambda a, b: L.BatchNormalization()(a),
        lambda a, b: L.Attention(use_scale=True)([a, b]),
        lambda a, b: L.GroupQueryAttention(2, 2, 1)(a, b),
        lambda a, b: L.Bidirectional(L.GRU(2, return_sequences=True))(a),
        lambda a, b: L.GRU(4, return_sequences=True)(a, initial_state=L.GRU(4, return_state=True)(b)[1]),
        lambda a, b: L.LayerNormalization()(L.Dropout(0.1)(a)),
        lambda a, b: L.Conv1D(4, 1)(L.RMSNormalization()(a)),
        lambda a, b: L.Dense(4)(L.Softmax()(a)),
        lambda a, b: L.Dense(4)(L.Concatenate(1)([a, b]))[:, :5],
        lambda a, b: L.Dense(4)(L.Maximum()([a, b, a])),
        lambda a, b: L.Dense(4)(L.Dot(2)([a, b])),
        lambda a, b: L.TimeDistributed(L.Dense(4))(a),
        lambda a, b: gg.Sequential([L.Dense(4)])(a),
    ]
    for _ in range(14):
        found.append(steps[random.integers(len(steps))](*(found[n] for n in random.integers(len(found), size=2))))
    model = shaken(gg.Model([ids, x], found[-5:]))
    with warnings.catch_warnings(action="ignore"):
        theirs = exported(model, tmp_path)
    for layer in model.layers:
        assert_same(theirs.get_layer(layer.name).get_weights(), layer.get_weights())


def scale(y_true, y_pred):
    return (y_true - y_pred) ** 2 * 3


COMPILED = [
    lambda M: {"optimizer": M.Adam(0.05, amsgrad=True), "loss": "mse", "metrics": ["rmse", "accuracy", "huber"]},
    lambda M: {"optimizer": M.Nadam(M.schedules.CosineDecay(0.05, 9)), "loss": gg.losses.Huber(0.3), "loss_weights": 2},
    lambda M: {"optimizer": M.Adafactor(0.1, gradient_accumulation_steps=3), "loss": scale, "metrics": [scale]},
    lambda M: {"optimizer": M.SGD(0.1, 0.9, use_ema=True), "loss": gg.losses.mae, "metrics": [gg.metrics.R2Score()]},
    lambda M: {"optimizer": M.Muon(0.02, exclude_layers=["head"]), "loss": "LogCosh", "weighted_metrics": ["MAE"]},
]


@pytest.mark.parametrize("number", range(len(COMPILED)))
def test_training_goes_on(number, tmp_path):
    inner = gg.Sequential(
        [L.Dense(5, name="frozen"), L.Dense(4, "tanh", kernel_constraint="UnitNorm", kernel_regularizer="l2")]
    )
    model = mlp(inner, L.BatchNormalization(), L.Reshape((2, 2)), L.PositionalEmbedding(), L.Flatten())
    model = gg.Model(model.input, model.output) if number % 2 else model
    inner.trainable = False
    inner.layers[1].trainable = True
    model.compile(**COMPILED[number](gg.optimizers))
    options = {"x": X, "y": Y, "batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
    model.fit(**options)
    theirs = exported(model, tmp_path, custom_objects={"scale": scale})
    again = gg.load_model(tmp_path / "m.keras", {"scale": scale})
    expected = model.fit(**options).history
    for other in theirs, again:
        assert_close(
            np.array(tree.leaves(tree.aligned(expected, other.fit(**options).history))),
            np.array(tree.leaves(expected)),
            1e-4,
        )
        assert_close(other.predict(X, verbose=0), model.predict(X, verbose=0), 1e-4)


def own_classes(K):
    class Gate(K.layers.Layer):
        def __init__(self, units, inner, **kwargs):
            super().__init__(**kwargs)
            self.units, self.inner, self.more = units, inner, [K.layers.Dense(units) for _ in range(2)]

        def build(self, shape):
            self.shift = self.add_weight(shape=shape[-1:], initializer="ones", trainable=False)
            self.gain = self.add_weight(shape=shape[-1:], initializer="ones")

        def call(self, x, twice=False):
            h = self.inner(x * self.gain + self.shift)
            return {"b": self.more[0](h) * (1 + twice), "a": self.more[1](h)}

        def get_config(self):
            return super().get_config() | {"units": self.units, "inner": K.saving.serialize_keras_object(self.inner)}

        @classmethod
        def from_config(cls, config):
            return cls(**config | {"inner": K.saving.deserialize_keras_object(config["inner"])})

    class Net(K.Model):
        def __init__(self, units, **kwargs):
            super().__init__(**kwargs)
            self.top, self.bottom, self._last = (K.layers.Dense(units) for _ in range(3))

        def call(self, x):
            return self._last(self.top(K.ops.tanh(self.bottom(x))))

    return {"Gate": Gate, "Net": Net}


def test_classes_of_ones_own_go_by_name(tmp_path, monkeypatch):
    ours, x = own_classes(gg), gg.Input((6,))
    monkeypatch.setitem(gg.saving.get_custom_objects(), "mine>Gate", ours["Gate"])
    gated = ours["Gate"](3, L.Dense(4, "relu"))(x, True)
    theirs = own_classes(keras)
    for model in gg.Model(x, ours["Net"](2)(gated["b"] - gated["a"] * 3)), ours["Net"](6):
        model.predict(X, verbose=0)
        opened = exported(shaken(model), tmp_path, custom_objects={"mine>Gate": theirs["Gate"], "Net": theirs["Net"]})
        assert_close(outputs(opened, X), outputs(model, X))


def with_text(mode):
    words, ids, number = gg.Input((1,), dtype="string"), gg.Input((2,), dtype="int64"), gg.Input((1,))
    padded = {"max_tokens": 9, "pad_to_max_tokens": mode != "int"}
    sentences = L.TextVectorization(output_mode=mode, output_sequence_length=4 if mode == "int" else None, **padded)
    whole, integer = L.StringLookup(output_mode=mode, num_oov_indices=2), L.IntegerLookup(mask_token=0)
    bins = L.Discretization(num_bins=3)
    for layer, data in zip((sentences, whole, integer, bins), (*TEXT_DATA[:1], *TEXT_DATA), strict=True):
        layer.adapt(data[:3])
    found = [sentences(words), whole(words), L.CategoryEncoding(9, "count")(integer(ids)), bins(number)]
    found += L.Hashing(5, salt=3)(words), L.HashedCrossing(7, "one_hot")((words, words))
    return gg.Model([words, ids, number], [L.Dense(2)(L.Rescaling(0.5)(x)) for x in found])


TEXT_DATA = [np.array([["The cat"], ["a dog, the\nend"], ["größe cat"], ["new cat"]]), IDS[:4, 1:3], X[:4, :1]]
PREDICT = """
import sys, keras, numpy as np, tensorflow as tf
words, *others = np.load(sys.argv[1]).values()
for path in sys.argv[2:]:
    np.savez(path, *keras.saving.load_model(path)([tf.constant(words.tolist()), *map(tf.constant, others)]))
"""


def test_text_layers(tensorflow, tmp_path):
    models = {tmp_path / f"{mode}.keras": with_text(mode) for mode in ("int", "multi_hot", "tf_idf")}
    for path, model in models.items():
        model.export(path)
    np.savez(tmp_path / "x.npz", *TEXT_DATA)
    tensorflow("-c", PREDICT, tmp_path / "x.npz", *models)
    for path, model in models.items():
        assert_close(list(np.load(f"{path}.npz").values()), outputs(model, TEXT_DATA))
        assert_same(outputs(gg.load_model(path), TEXT_DATA), outputs(model, TEXT_DATA))


def test_settings_of_training_open_in_keras():
    """Each class that needs no argument, and each function."""
    for module in gg.constraints, gg.initializers, gg.losses, gg.metrics, gg.optimizers, gg.regularizers:
        for name in set(module.__all__) - {"get", "serialize", "deserialize", "schedules", "Reduction"}:
            value = getattr(module, name)
            try:
                value = value() if isinstance(value, type) else value
            except gg.errors.ArgumentTypeError:
                continue
            if name not in ("Constraint", "Initializer", "Loss", "Metric", "Optimizer", "Regularizer"):
                read = keras.saving.deserialize_keras_object(json.loads(json.dumps(entries.Entries()(value))))
                theirs = getattr(getattr(keras, module.__name__.partition(".")[2]), name, read)
                assert read is theirs or type(read) is theirs, name


@pytest.mark.parametrize("name", [*gg.losses.ALIASES, "logcosh", "MSE"])
def test_a_loss_under_another_name_means_the_same_to_keras(name, tmp_path):
    model, x = gg.Sequential([gg.Input((3,)), L.Dense(3, "sigmoid")]), np.eye(3) * 0.5 + 0.2
    model.compile("sgd", name)
    model.export(tmp_path / "m.keras")
    theirs = keras.saving.load_model(tmp_path / "m.keras")
    assert theirs.evaluate(x, x, verbose=0) == pytest.approx(model.evaluate(x, x, verbose=0), rel=1e-5)


def test_a_stateful_layer_gets_its_batch_size(tmp_path):
    model = gg.Sequential([gg.Input((5, 4), batch_size=8), L.LSTM(2, stateful=True)])
    assert assert_opens(model, SEQUENCES, tmp_path).input_shape == (8, 5, 4)


def test_one_error_names_all_that_keras_lacks_and_nothing_is_written(tmp_path):
    x = gg.Input((5, 4))
    results = [
        L.GatedDeltaNet(1, 2, name="delta")(x),
        L.TransformerBlock(2, rope=True)(x),
        L.TransformerBlock(2, name="padded")(L.Masking()(x)),
        L.Dense(2, lambda x: x, name="inline")(x),
        L.Dense(2, gg.ops.gelu, name="rough")(x),
        L.TimeDistributed(L.Lambda(abs, name="wrapped"))(x),
        L.Lambda(lambda x: gg.ops.reshape(x, (x.shape[0] * 5, 4)), name="sized")(x),
        (x > 0) + (x > 1),
    ]
    (path := tmp_path / "m.keras").write_text("earlier")
    with pytest.raises(gg.errors.ArgumentError) as caught:
        gg.Model(x, results).export(path)
    causes = "'delta'", "`rope`", "'padded'", "'inline'", "'rough'", "'wrapped'", "'sized'", "bools"
    assert [sum(cause in line for line in str(caught.value).splitlines()) for cause in causes] == [1] * len(causes)
    with pytest.raises(gg.errors.ArgumentError, match="dequantize"):
        gg.quantize(mlp(inputs=32), "q8_0").export(path)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [("m.keras", "litert", "export_c"), ("m", None, "export_c"), ("m.h5", "keras", "ends in")],
)
def test_other_formats_raise(name, kind, message, tmp_path):
    with pytest.raises(gg.errors.ArgumentError, match=message):
        mlp().export(tmp_path / name, kind)


def test_what_the_file_loses_is_warned_of(tmp_path):
    model = mlp(loss=lambda a, b: a - b)
    model.weights[0].trainable = False
    with pytest.warns(UserWarning, match=r"(?s)hidden/kernel.*without `compile`"):
        assert not assert_opens(model, X, tmp_path).compiled


def test_exporting_leaves_no_trace(tmp_path):
    def following(exports):
        gg.utils.clear_session()
        gg.utils.set_random_seed(1)
        model, _ = what_keras_lacks()
        before = copy.deepcopy(model.get_config())
        for _ in itertools.repeat(None, exports):
            model.export(tmp_path / "m.keras")
        assert model.get_config() == before
        fresh = mlp(L.Embedding(3, 2), L.Flatten())
        return [layer.name for layer in walk(fresh)], fresh.get_weights()[0].tolist()

    assert following(1) == following(0)
