"""Models that real Keras saved: they predict and train on as they do there."""

import copy
import functools

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet.base import tree
from ggnet.cli import main
from ggnet.formats.keras import layer_order
from ggnet.networks.runtime import runtime_of, signature_of
from tests.formats.keras_files import CONFIG, members_of, randomized, saved, with_config, zipped
from tests.helpers import assert_close, assert_same, integers, normal, python, relative, state_of
from tests.layers.cases import WITH_KERAS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:(?s).*differences from Keras", "ignore:.*(mask|`inputs` as a dict)"),
]


def fit(model, x, y, epochs=2):
    return model.fit(x, y, 4, epochs=epochs, shuffle=False, verbose=0).history


def assert_same_logs(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(np.array(ours[name]), np.array(theirs[name]), 1e-4)


#: Keras writes a Lambda as code.
IN_FILES = {name: case for name, case in WITH_KERAS.items() if name != "Lambda"}


def side_by_side(K):
    """Every case as a part of one model, because each model costs Keras a compilation."""
    inputs = {name: [K.Input(shape) for shape in case.shapes] for name, case in IN_FILES.items()}
    outputs = {name: tree.leaves(case.draw(K, K.layers, *inputs[name])) for name, case in IN_FILES.items()}
    model = K.Model(tree.leaves(inputs), tree.leaves(outputs))
    model.owners = " | ".join(name for name, group in outputs.items() for _ in group)
    return model


@pytest.fixture(scope="module")
def every_layer(tmp_path_factory):
    theirs = randomized(side_by_side)
    x = tree.leaves([case.inputs() for case in IN_FILES.values()])
    folder = tmp_path_factory.mktemp("every_layer")
    theirs.save_weights(folder / "m.weights.h5")
    expected = list(zip(theirs.owners.split(" | "), theirs.predict(x, verbose=0), strict=True))

    def differing(model):
        pairs = zip(model.predict(x), expected, strict=True)
        return [name for ours, (name, y) in pairs if not relative(ours, y) <= 1e-5]

    return saved(theirs, folder), differing


def test_every_layer_predicts_as_in_keras_and_saves_to_gguf(every_layer, tmp_path):
    path, differing = every_layer
    with pytest.warns(UserWarning, match=r"Keras:\n- MultiHeadAttention [^\n]*`attention_mask`[^\n]*$"):
        model = gg.load_model(path, backend="cpu")
    assert differing(model) == []
    model.save(tmp_path / "m.gguf")
    assert differing(gg.load_model(tmp_path / "m.gguf", backend="cpu")) == []


def test_every_layer_takes_its_weights_from_keras(every_layer):
    path, differing = every_layer
    model = side_by_side(gg).to("cpu")
    model.load_weights(path.with_name("m.weights.h5"))
    assert differing(model) == []


def test_every_op(tmp_path):
    def draw(K):
        o, x, ids = K.ops, K.Input((4, 6)), K.Input((4,))
        positive, other = o.abs(x) + 0.5, x[:, ::-1]
        plain = "absolute cos elu erf exp expm1 floor gelu leaky_relu log_softmax negative relu selu sigmoid sign silu"
        plain += " sin softmax softplus square stop_gradient tanh normalize ones_like zeros_like"
        pairs = "add subtract multiply divide true_divide divide_no_nan maximum minimum equal not_equal greater less"
        outputs = [
            *(getattr(o, name)(x) for name in plain.split()),
            *(getattr(o, name)(positive) for name in ("log", "sqrt", "rsqrt")),
            *(getattr(o, name)(x, other) for name in f"{pairs} greater_equal less_equal".split()),
            *(getattr(o, name)(x, axis=1) for name in "sum max min amax mean var std logsumexp argmax flip".split()),
            o.all(x > -1, axis=2), o.any(x > 1, axis=(1, 2), keepdims=True), (x > 0) + (other > 0),
            (x > 0) & ~(other > 0) | (x < -1), o.where(x > 0, x, 2 * other), o.power(positive, x), x**3,
            o.clip(x, -0.5, 1), o.cast(3 * x, "int32"), o.gelu(x, approximate=False), o.elu(x, 0.3),
            o.leaky_relu(x, 0.1), o.one_hot(o.cast(ids, "int32"), 3), o.matmul(x, o.swapaxes(other, 1, 2)),
            o.reshape(x, (-1, 2, 12)), o.squeeze(o.expand_dims(x, 2), 2), o.transpose(x, (0, 2, 1)),
            o.moveaxis(x, 1, 2), o.concatenate([x, other], -1), o.stack([x, other], 2), o.split(x, 3, -1)[2],
            o.split(x, [1, 3], 1)[1], o.unstack(x, axis=1)[3], o.repeat(x, 2, 1), o.tile(x, (1, 2, 1)),
            o.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=3.0), o.take(x, np.array([2, 0]), axis=1),
            x[..., None, 1], x[:, -1], 2 - x * np.arange(6, dtype="f4"), x * o.convert_to_tensor(np.full(6, 2, "f4")),
        ]  # fmt: skip
        return K.Model([x, ids], outputs)

    theirs, x = draw(keras), [normal(3, 4, 6), integers(3, 3, 4)]
    ours = gg.load_model(saved(theirs, tmp_path))
    assert signature_of(ours).output_names == theirs.output_names
    for one, other in zip(ours.predict(x), theirs.predict(x, verbose=0), strict=True):
        assert_close(one, other)


def tangled(K):
    """Nested, shared and frozen layers, a mask, and dicts at both ends."""
    L = K.layers
    ids, features = K.Input((5,), dtype="int32", name="ids"), K.Input((4,), name="features")
    shared, frozen = L.Dense(4, "tanh", name="shared"), L.Dense(4, name="frozen", trainable=False)
    x = K.Input((4,))
    pair = K.Model(x, {"b": shared(x), "a": L.LayerNormalization()(x)}, name="pair")
    tower = K.Sequential([L.Dense(4, kernel_regularizer="l2"), frozen, shared], name="tower")
    tower.trainable = False
    shared.trainable = True
    reader = L.Bidirectional(L.GRU(2), name="reader")
    reader.backward_layer.trainable = False
    text = reader(L.Embedding(7, 3, mask_zero=True)(ids))
    first, second = pair(features), pair(tower(text))
    h = L.BatchNormalization(momentum=0.6)(shared(first["a"] * second["a"] + first["b"] - text))
    outputs = {"kind": L.Dense(3, name="kind")(h), "size": L.Dense(1, name="size")(h + second["b"])}
    model = K.Model({"ids": ids, "features": features}, outputs | {"pair": second["b"]}, name="tangled")
    model.compile(
        K.optimizers.SGD(0.05, momentum=0.9, weight_decay=0.01),
        {"kind": K.losses.SparseCategoricalCrossentropy(from_logits=True), "size": "mse", "pair": K.losses.huber},
        {"kind": 1.0, "size": 0.3, "pair": 2.0},
        {"kind": ["accuracy"], "size": [K.metrics.RootMeanSquaredError(), K.losses.mean_absolute_error]},
    )
    return model


TANGLED_X = {"ids": integers(7, 12, 5), "features": normal(12, 4)}
TANGLED_Y = {"kind": integers(3, 12), "size": normal(12, 1), "pair": normal(12, 4, seed=1)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The file after one epoch, and what Keras goes on to do."""
    theirs = randomized(tangled)
    fit(theirs, TANGLED_X, TANGLED_Y, 1)
    path = saved(theirs, tmp_path_factory.mktemp("tangled"))
    return path, theirs.predict(TANGLED_X, verbose=0), fit(theirs, TANGLED_X, TANGLED_Y), theirs


def test_a_tangled_model_trains_on_as_in_keras(trained, backend):
    path, predictions, logs, theirs = trained
    ours = gg.load_model(path, backend=backend)
    assert_close(ours.predict(TANGLED_X), predictions)
    assert ours.optimizer.iterations == 3
    assert_same_logs(fit(ours, TANGLED_X, TANGLED_Y), logs)
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)


def test_names_sharing_and_frozen_marks_carry_over_and_into_gguf(trained, tmp_path):
    path, _, _, theirs = trained
    loaded = gg.load_model(path, backend="cpu")
    loaded.save(tmp_path / "m.gguf")
    models = loaded, gg.load_model(tmp_path / "m.gguf", backend="cpu"), copy.deepcopy(loaded)
    for ours in models:
        assert [(x.name, x.trainable) for x in ours.layers] == [(x.name, x.trainable) for x in theirs.layers]
        assert [weight.trainable for weight in ours.weights] == [weight.trainable for weight in theirs.weights]
        assert ours.get_layer("shared") is ours.get_layer("tower").layers[2]
        assert ours.get_layer("shared") in ours.get_layer("pair").layers
        assert ours.get_layer("reader").forward_layer.name == theirs.get_layer("reader").forward_layer.name
        fit(ours, TANGLED_X, TANGLED_Y)
    for ours in models[1:]:
        assert_same(state_of(ours), state_of(loaded))


def test_weights_come_from_an_archive_whatever_its_name(trained, tmp_path):
    path, predictions, _, _ = trained
    (tmp_path / "m.gguf").write_bytes(path.read_bytes())
    ours = tangled(gg)
    ours.load_weights(tmp_path / "m.gguf")
    assert_close(ours.predict(TANGLED_X), predictions)


def test_compile_false(trained):
    ours = gg.load_model(trained[0], compile=False)
    assert ours.optimizer is None
    with pytest.raises(errors.StateError, match="not compiled"):
        fit(ours, TANGLED_X, TANGLED_Y)


def test_neither_keras_nor_h5py_enters_the_process(trained):
    code = """
        gg.load_model(sys.argv[1])
        print(sorted({"keras", "h5py", "jax", "tensorflow"} & set(sys.modules)))
    """
    assert python(code, trained[0]).stdout == "[]\n"


def small(K, *middle):
    L = K.layers
    return K.Sequential([K.Input((3,)), L.Dense(3, "tanh", name="hidden"), *middle, L.Dense(3, name="head")])


X, Y = normal(12, 3), normal(12, 3, seed=1)
OPTIMIZERS = {
    "SGD": lambda o: o.SGD(o.schedules.PiecewiseConstantDecay([4], [0.1, 0.02]), clipvalue=0.1),
    "SGD nesterov": lambda o: o.SGD(0.1, 0.8, True, gradient_accumulation_steps=2),
    "Adam": lambda o: o.Adam(0.05, clipnorm=0.3),
    "Adam amsgrad": lambda o: o.Adam(
        o.schedules.CosineDecay(0.01, 9, warmup_target=0.1, warmup_steps=2),
        beta_2=0.5,
        amsgrad=True,
        gradient_accumulation_steps=2,
    ),
    "AdamW": lambda o: o.AdamW(o.schedules.ExponentialDecay(0.05, 2, 0.7, True), 0.1, global_clipnorm=0.5),
    "RMSprop": lambda o: "rmsprop",
    "RMSprop centered": lambda o: o.RMSprop(0.02, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_as_in_keras(name, tmp_path):
    theirs = randomized(small)
    theirs.compile(OPTIMIZERS[name](keras.optimizers), "mse")
    fit(theirs, X, Y, 1)
    if name == "Adam":
        theirs.optimizer.learning_rate = 0.02
    ours = gg.load_model(saved(theirs, tmp_path))
    assert_same_logs(fit(ours, X, Y), fit(theirs, X, Y))
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)


def test_state_that_fits_other_frozen_marks(tmp_path):
    theirs = randomized(small)
    theirs.compile("adam", "mse")
    assert gg.load_model(saved(theirs, tmp_path)).optimizer.variables == []
    theirs.optimizer.build(theirs.trainable_variables)
    for index, variable in enumerate(theirs.optimizer.variables):
        variable.assign(np.full(variable.shape, index + 1))
    theirs.get_layer("hidden").trainable = False
    state = state_of(gg.load_model(saved(theirs, tmp_path)))
    assert_same(state[1:], [[x.numpy() for x in theirs.optimizer.variables[2:]], np.array(1)])

    theirs.compile("adam", "mse")
    theirs.optimizer.build(theirs.trainable_variables)
    theirs.get_layer("hidden").trainable = True
    with pytest.warns(UserWarning, match="optimizer's state does not fit"):
        assert gg.load_model(saved(theirs, tmp_path)).optimizer.variables == []


RATES = ("Precision", "Recall"), ("Sensitivity", "Specificity")


def test_every_loss_metric_initializer_and_regularizer_keeps_its_settings(tmp_path):
    def make(K):
        def every(module, base, **options):
            ours = getattr(gg, module)
            names = [name for name in ours.__all__ if name[0].isupper() and name not in (base, "MeanMetricWrapper")]
            classes = [name for name in names if isinstance(getattr(ours, name), type)]
            return [getattr(getattr(K, module), name)(**options.get(name, {})) for name in classes]

        losses = every("losses", "Loss", BinaryCrossentropy={"label_smoothing": 0.1, "reduction": "sum"})
        metrics = every(
            "metrics",
            "Metric",
            AUC={"num_thresholds": 4, "thresholds": [0.2, 0.7]},
            Recall={"top_k": 2, "name": "found"},
            **{name: {"num_classes": 3, "target_class_ids": [1]} for name in ("IoU", "OneHotIoU")},
            **{name: {"num_classes": 3} for name in ("MeanIoU", "OneHotMeanIoU")},
            **{f"{a}At{b}": {b.lower(): 0.4} for pair in RATES for a, b in (pair, pair[::-1])},
        )
        initializers = every("initializers", "Initializer", Constant={"value": 2.0}, RandomNormal={"seed": 3})
        regularizers = every(
            "regularizers", "Regularizer", L1={"l1": 0.25}, L1L2={"l1": 0.5}, OrthogonalRegularizer={"factor": 0.5}
        )
        x = K.Input((3,))
        layers = [K.layers.Dense(3, kernel_initializer=one) for one in initializers if type(one).__name__ != "STFT"]
        layers += [K.layers.Dense(3, bias_regularizer=one) for one in regularizers]
        model = K.Model(x, K.layers.add([layer(x) for layer in layers]))
        model.compile("sgd", losses[0], metrics=metrics, weighted_metrics=losses[1:])
        return model

    def settings(model):
        given = [x.bias_regularizer or x.kernel_initializer for x in model.layers[1:-1]]
        objects = [x for x in [*given, *tree.leaves(runtime_of(model).objective.settings)] if x is not None]
        return [(type(x), x.get_config() | {"dtype": None, "name": None}) for x in objects]

    ours = gg.load_model(saved(randomized(make), tmp_path))
    assert settings(ours) == settings(make(gg))
    assert "found" in [metric.name for metric in runtime_of(ours).objective.settings["metrics"]]


def test_mask_ops_reorder_layers_as_in_keras():
    def draw(K, seed):
        L, random = K.layers, np.random.default_rng(seed)
        inputs = [K.Input((5,), name="ids"), K.Input((5, 2), name="x")]
        tensors = [L.Embedding(3, 2, mask_zero=True, name="words")(inputs[0]), inputs[1]]
        for name in map(str, range(12)):
            a, b = (tensors[index] for index in random.integers(len(tensors), size=2))
            kind = random.choice(["Dense", "Masking", "BatchNormalization", "Add", "Concatenate", "Sequential"])
            if kind in ("Add", "Concatenate"):
                a = getattr(L, kind)(name=f"{name}_merge")([a, b])
            if kind == "Sequential":
                a = K.Sequential([L.Dense(2)], name=f"{name}_model")(a)
            tensors.append((getattr(L, kind)(name=name) if kind[0] in "MB" else L.Dense(2, name=name))(a))
        return K.Model(inputs, [L.BatchNormalization(name=f"end{index}")(x) for index, x in enumerate(tensors[-4:])])

    reordered = 0
    for seed in range(12):
        ours, theirs = draw(gg, seed), randomized(functools.partial(draw, seed=seed))
        assert [x.name for x in layer_order.layers_of(ours)] == [x.name for x in theirs.layers]
        reordered += layer_order.layers_of(ours) != ours.layers
    assert reordered > 2


def test_the_training_argument_of_a_call_is_overridden_as_in_keras(tmp_path):
    def draw(K):
        x = K.Input((3,))
        h = K.layers.BatchNormalization(momentum=0.5)(x, training=False)
        model = K.Model(x, K.layers.BatchNormalization(momentum=0.5)(h * h, training=True))
        model.compile("sgd", "mse")
        return model

    theirs = randomized(draw)
    ours = gg.load_model(saved(theirs, tmp_path))
    assert_close(ours.predict(X), theirs.predict(X, verbose=0))
    assert_same_logs(fit(ours, X, Y), fit(theirs, X, Y))


def test_a_sequential_with_masks_free_lengths_and_models_inside(tmp_path):
    def draw(K):
        L = K.layers
        stepwise = L.TimeDistributed(K.Sequential([L.Dense(3), L.Dense(4, L.LeakyReLU(0.1))]))
        inner = K.Sequential([L.LSTM(3, return_sequences=True), L.Dropout(0.5)])
        inner.compile("adam", "mse")
        first = K.Input((None,), dtype="int32")
        return K.Sequential([first, L.Embedding(6, 3, mask_zero=True), stepwise, inner, L.GlobalAveragePooling1D()])

    theirs, x = randomized(draw), integers(6, 5, 7)
    ours = gg.load_model(saved(theirs, tmp_path))
    assert isinstance(ours, gg.Sequential)
    assert ours.input_shape == (None, None)
    assert_close(ours.predict(x), theirs.predict(x, verbose=0))


def test_sharing_between_nested_models_and_namesakes_that_are_not_shared(tmp_path):
    def draw(K):
        L, x = K.layers, K.Input((3,))
        shared = L.Dense(3, "tanh", name="same")
        twice = K.Sequential([shared, L.Dense(3)], name="twice")
        namesake = K.Sequential([L.Dense(3, name="same")], name="namesake")
        return K.Model(x, K.Sequential([twice, L.Dense(3)], name="outer")(shared(twice(namesake(x)))))

    theirs = randomized(draw)
    ours = gg.load_model(saved(theirs, tmp_path))
    assert ours.get_layer("outer").layers[0] is ours.get_layer("twice")
    assert_same(ours.get_weights(), theirs.get_weights())
    assert_close(ours.predict(X), np.asarray(theirs(X)))


def test_a_model_that_was_never_built(tmp_path):
    theirs = keras.Sequential([keras.layers.Dense(3)])
    theirs.compile("adam", "mse")
    with pytest.warns(UserWarning, match="not yet been built"):
        path = saved(theirs, tmp_path)
    ours = gg.load_model(path)
    assert not ours.built
    first, second = fit(ours, X, Y)["loss"]
    assert second < first


def own_objects(K):
    """The same code, once for each framework."""

    class Gate(K.layers.Layer):
        def __init__(self, width, inner, **kwargs):
            super().__init__(**kwargs)
            self.width, self.inner = width, inner
            self.stack = [K.layers.Dense(width), [K.layers.LayerNormalization(), K.layers.Dense(width)]]
            self.by_name = {"z": K.layers.Dense(width), "a": K.layers.Dense(width)}

        def build(self, shape):
            self.shift = self.add_weight(shape=(self.width,), trainable=False, name="shift")
            self.gain = self.add_weight(shape=(self.width,), name="gain")
            for layer in tree.leaves([list(self.stack[1]), self.stack[0], self.inner, *self.by_name.values()]):
                layer.build(shape)

        def call(self, x):
            h = self.stack[1][1](self.stack[1][0](self.stack[0](self.inner(x))))
            return self.by_name["z"](h) * self.gain + self.by_name["a"](x) + self.shift

        def get_config(self):
            return super().get_config() | {"width": self.width, "inner": self.inner}

    class Dense(K.layers.Dense):
        def call(self, x):
            return 2 * super().call(x)

    class Power(K.losses.Loss):
        def __init__(self, exponent, **kwargs):
            super().__init__(**kwargs)
            self.exponent = exponent

        def call(self, y_true, y_pred):
            return K.ops.mean((y_true - y_pred) ** self.exponent, -1)

        def get_config(self):
            return super().get_config() | {"exponent": self.exponent}

    class Inverse(K.optimizers.schedules.LearningRateSchedule):
        def __init__(self, start):
            self.start = start

        def __call__(self, step):
            return self.start / (1 + step)

        def get_config(self):
            return {"start": self.start}

    def bent(x):
        return x * K.ops.tanh(x)

    def worst(y_true, y_pred):
        return K.ops.max(K.ops.abs(y_true - y_pred), -1)

    def pull(x):
        return 0.1 * K.ops.sum(K.ops.abs(x - 1))

    return {x.__name__: x for x in (Gate, Dense, Power, Inverse, bent, worst, pull)}


@pytest.fixture(scope="module")
def with_own_objects(tmp_path_factory):
    own = own_objects(keras)
    keras.saving.register_keras_serializable("lab")(own["Gate"])
    keras.saving.register_keras_serializable("lab")(own["bent"])
    theirs = randomized(
        lambda K: small(
            K, own["Gate"](3, K.layers.Dense(3)), own["Dense"](3, own["bent"], bias_regularizer=own["pull"])
        )
    )
    theirs.compile(keras.optimizers.SGD(own["Inverse"](0.02), 0.9), own["Power"](2), metrics=[own["worst"]])
    fit(theirs, X, Y, 1)
    path = saved(theirs, tmp_path_factory.mktemp("own"))
    return path, theirs.predict(X, verbose=0), fit(theirs, X, Y), theirs.get_weights()


@pytest.mark.parametrize("lacking", [None, "Power", "worst", "Inverse"])
def test_own_objects_may_be_supplied_now_or_for_the_gguf_file(with_own_objects, lacking, tmp_path):
    path, predictions, logs, weights = with_own_objects
    own = own_objects(gg)
    ours = gg.load_model(path, {name: value for name, value in own.items() if name != lacking})
    assert_close(ours.predict(X), predictions)
    if lacking:
        with pytest.raises(errors.StateError, match=f"can only predict.*custom_objects=..{lacking}"):
            fit(ours, X, Y)
        ours.save(tmp_path / "m.gguf")
        ours = gg.load_model(tmp_path / "m.gguf", own)
    assert_same_logs(fit(ours, X, Y), logs)
    assert_close(ours.get_weights(), weights, 1e-4)


def test_own_layers_and_functions_are_asked_for_together(with_own_objects):
    with pytest.raises(errors.FileFormatError, match=r"(?s)Gate 'gate.*custom_objects.*ggnet has no 'Dense'"):
        gg.load_model(with_own_objects[0])
    with pytest.raises(errors.ArgumentTypeError, match=r"\['Gate'\] must be .* written with ggnet"):
        gg.load_model(with_own_objects[0], own_objects(keras))


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        (lambda: {"optimizer": type("Own", (keras.optimizers.SGD,), {})(), "loss": "mse"}, "optimizer 'Own'"),
        (lambda: {"loss": type("Mine", (keras.losses.Hinge,), {})(), "metrics": [fit]}, "'Mine'.*'fit'"),
        (lambda: {"loss": lambda a, b: a - b}, "lambda"),
        (lambda: {"loss": keras.losses.MeanSquaredError(reduction="none")}, "reduction"),
    ],
)
@pytest.mark.filterwarnings("ignore:The object being serialized")
def test_compile_settings_that_cannot_be_honoured_stop_only_training(settings, why, tmp_path):
    theirs = randomized(small)
    theirs.compile(**settings())
    loaded = gg.load_model(saved(theirs, tmp_path))
    with pytest.raises(errors.StateError, match=f"can only predict.*{why}"):
        fit(loaded, X, Y)
    loaded.save(tmp_path / "m.gguf")
    for ours in loaded, gg.load_model(tmp_path / "m.gguf"):
        assert_close(ours.predict(X), np.asarray(theirs(X)))
        ours.compile("sgd", "mse")
        first, second = fit(ours, X, Y)["loss"]
        assert second < first


def test_a_deliberate_difference_that_changes_predictions_is_warned_of(tmp_path):
    def draw(K):
        L = K.layers
        x, state, pixels = K.Input((5, 4)), K.Input((2,)), K.Input((3,), dtype="uint8", name="pixels")
        h = L.Masking()(x)
        squares = K.ops.reshape(x, (-1, 5, 2, 2))
        outputs = {
            "rms": L.GlobalAveragePooling1D()(L.RMSNormalization(name="rms")(h)),
            "decoder": L.GRU(2, name="decoder")(h, initial_state=state),
            "attention": L.MultiHeadAttention(1, 2, name="attention")(h, h),
            "softmax": K.Sequential([L.Masking(), L.Softmax(name="softmax")])(K.ops.pad(x, ((0, 0), (0, 0), (0, 1)))),
            "pixels": pixels - 100,
            "harmless": L.GlobalAveragePooling1D()(L.add([h, L.MultiHeadAttention(1, 2, name="harmless")(h, h)])),
            "unmasked": L.RMSNormalization(name="unmasked")(x),
            "inner": L.RMSNormalization(axis=1, name="inner")(x[:, :4]),
            "last_two": L.RMSNormalization(axis=(1, 2), name="last_two")(x),
            "wrapped": L.TimeDistributed(L.RMSNormalization(axis=1, name="wrapped"))(squares),
            "wrapped_last": L.TimeDistributed(L.RMSNormalization(name="wrapped_last"))(squares),
        }
        return K.Model([x, state, pixels], outputs)

    theirs, x = randomized(draw), [normal(5, 5, 4), normal(5, 2), integers(255, 5, 3).astype("uint8")]
    x[0][:, 3:] = 0
    with pytest.warns(UserWarning, match="differences from Keras") as caught:
        ours = gg.load_model(saved(theirs, tmp_path))
    (message,) = [str(one.message) for one in caught if "differences" in str(one.message)]
    expected = theirs.predict(x, verbose=0)
    differing = {name for name, y in ours.predict(x).items() if np.abs(y - expected[name]).max() > 1e-4}
    assert differing == {name for name in expected if f"{name!r}" in message}
    assert len(differing) == 7


def test_an_initializer_that_ggnet_lacks_is_replaced(tmp_path):
    def halves(shape, dtype=None):
        return np.full(shape, 0.5, "f4")

    theirs = randomized(lambda K: small(K, K.layers.Dense(3, kernel_initializer=halves)))
    with pytest.warns(UserWarning, match="`kernel_initializer` is replaced by the default.*'halves'"):
        assert_same(gg.load_model(saved(theirs, tmp_path)).get_weights(), theirs.get_weights())


def test_the_spellings_of_keras_3_0(tmp_path):
    theirs, x, y = (
        randomized(lambda K: small(K, K.layers.Dense(3, kernel_initializer="orthogonal"))),
        normal(8, 3),
        normal(8, 3, seed=1),
    )
    theirs.compile("adam", "mse")
    fit(theirs, x, y)
    theirs.optimizer.learning_rate = 0.03
    members = with_config(
        members_of(saved(theirs, tmp_path)), lambda config: config["compile_config"].update(optimizer="adam")
    )
    assert b'"Orthogonal"' in members[CONFIG]
    members[CONFIG] = members[CONFIG].replace(b'"Orthogonal"', b'"OrthogonalInitializer"')
    (tmp_path / "old.keras").write_bytes(zipped(members))
    assert_same_logs(fit(gg.load_model(tmp_path / "old.keras"), x, y), fit(theirs, x, y))


def test_load_weights_names_a_mismatch_and_changes_nothing(tmp_path):
    path = tmp_path / "m.weights.h5"
    randomized(small).save_weights(path)
    L = gg.layers
    for layers, why in [
        ([L.Dense(3), L.Dense(4, name="head")], r"'head/kernel' has the shape \(3, 4\).*dense_1/vars/0.*\(3, 3\)"),
        ([L.Dense(3), L.Dense(3), L.Dense(3, name="extra")], "lacks the weight 'extra/kernel'"),
        ([L.Dense(3)], "more weights than the model: 'layers/dense_1/vars/0'"),
    ]:
        model = gg.Sequential([gg.Input((3,)), *layers])
        before = model.get_weights()
        with pytest.raises(errors.ShapeError, match=why):
            model.load_weights(path)
        assert_same(model.get_weights(), before)
    with pytest.warns(UserWarning, match="head, hidden in another order"):
        gg.Sequential([gg.Input((3,)), L.Dense(3, name="head"), L.Dense(3, name="hidden")]).load_weights(path)
    with pytest.raises(errors.FileFormatError, match="holds only weights"):
        gg.load_model(path)


def test_the_commands_take_a_keras_file_and_nothing_replaces_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    keras.Sequential([keras.Input((32,)), keras.layers.Dense(8, name="head")]).save("m.keras")
    before, model = (tmp_path / "m.keras").read_bytes(), gg.load_model("m.keras")
    for command in ("quantize m.keras q q4_0", "mix m.keras q mixed kernel", "inspect m.keras", "export-c m.keras c"):
        assert main(command.split()) == 0
        assert "head" in capsys.readouterr().out
    assert_same(gg.load_model("mixed").get_weights(), gg.quantize(model, "q4_0").get_weights())
    assert main("mix m.keras q m.keras kernel".split()) == 2
    for save in (model.save, model.save_weights):
        with pytest.raises(gg.errors.FileAccessError, match="is a Keras file"):
            save("m.keras")
    assert (tmp_path / "m.keras").read_bytes() == before
