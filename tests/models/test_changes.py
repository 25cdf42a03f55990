"""A change to any attribute of a layer takes effect and is saved, or it raises."""

import collections
import copy
import dataclasses
import enum
import inspect
import logging
import pickle
import threading
import types
import warnings

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.base import tree
from ggnet.layers.structure import walk
from ggnet.training.trainer import losses_and_gradients
from tests.helpers import assert_same, mlp, normal
from tests.layers.cases import ALL, covering

X = np.float32([[-1, 2, 5]])


@dataclasses.dataclass(slots=True)
class Settings:
    _top: float


def clipping(make, read):
    class Clip(L.Layer):
        def __init__(self):
            super().__init__()
            self.bounds = make(1.0)

        def call(self, x):
            self.calls = [*getattr(self, "calls", []), x.shape]
            return ops.clip(x, 0, read(self.bounds))

    return Clip


def set_item(key):
    return lambda bounds: bounds.__setitem__(key, 3.0)


#: How an upper bound is held, how it is read, and how it is changed in place.
HOLDERS = {
    "number": (float, float, None),
    "tuple": (lambda top: (0, top), max, None),
    "function": ({1.0: lambda: 1, 3.0: lambda: 3}.get, lambda bounds: bounds(), None),
    "enum": (enum.Enum("Top", {"LOW": 1.0, "HIGH": 3.0}), lambda bounds: bounds.value, None),
    "list": (lambda top: [0, top], max, set_item(1)),
    "dict": (lambda top: {"top": top}, lambda bounds: bounds["top"], set_item("top")),
    "array": (lambda top: np.array([0, top]), max, set_item(1)),
    "nested": (lambda top: ({"all": [top]},), lambda bounds: bounds[0]["all"][0], lambda x: set_item(0)(x[0]["all"])),
    "set": (lambda top: {top}, max, lambda bounds: bounds.add(3.0)),
    "dataclass": (Settings, lambda bounds: bounds._top, lambda bounds: setattr(bounds, "_top", 3.0)),
    "namespace": (lambda top: types.SimpleNamespace(top=top), lambda x: x.top, lambda x: setattr(x, "top", 3.0)),
}
USES = {
    "predict": lambda model: model.predict(X).max(),
    "call": lambda model: model(X).max(),
    "evaluate": lambda model: model.evaluate(X, 0 * X, verbose=0),
    "step": lambda model: gg.Trainer(model).step(X, 0 * X),
    "fit": lambda model: model.fit(X, 0 * X, verbose=0).history["loss"][0],
}


def highest(y_true, y_pred):
    return ops.max(y_pred, -1)


def around(layer):
    model = gg.Sequential([gg.Input((3,)), layer])
    model.compile("sgd", highest)
    return model


def changes(holder):
    make, _, change = HOLDERS[holder]
    yield lambda layer: setattr(layer, "bounds", make(3.0))
    if change:
        yield lambda layer: change(layer.bounds)


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_of_any_kind_takes_effect(holder, use):
    for change in changes(holder):
        model = around(layer := clipping(*HOLDERS[holder][:2])())
        assert USES[use](model) == 1
        change(layer)
        assert USES[use](model) == 3
        traced = len(layer.calls)
        assert (USES[use](model), len(layer.calls)) == (3, traced + (use == "call"))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_from_a_callback_holds_from_the_next_step(holder):
    for change in changes(holder):
        model = around(layer := clipping(*HOLDERS[holder][:2])())
        callback = gg.callbacks.LambdaCallback(on_train_batch_end=lambda *_, c=change, layer=layer: c(layer))
        history = model.fit(np.repeat(X, 2, 0), np.zeros((2, 3)), 1, verbose=0, callbacks=[callback])
        assert history.history["loss"] == [2]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_is_saved_or_the_save_says_that_it_is_not(holder, tmp_path):
    for change in changes(holder):
        cls = clipping(*HOLDERS[holder][:2])
        model = around(layer := cls())
        model.save(path := tmp_path / "m.gguf")
        change(layer)
        if holder in ("enum", "set", "dataclass", "namespace"):
            with pytest.warns(UserWarning, match="`bounds` of Clip .* cannot hold"):
                model.save(path)
            continue
        model.save(path)
        own = {"Clip": cls, "<lambda>": layer.bounds}
        gg.load_model(path, own).save(path)
        assert gg.load_model(path, own).predict(X).max() == copy.deepcopy(model).predict(X).max() == 3


class Private(L.Layer):
    factor = 1

    def __init__(self):
        super().__init__()
        self._shift, self.logger, self.noise = 0, logging.getLogger("test"), np.random.normal(size=3)

    def __getstate__(self):
        return vars(self) | {"_calls": []}

    def call(self, x):
        self.logger.debug("traced")
        return x * self.factor + self._shift + self.noise


def test_private_deleted_and_class_attributes(monkeypatch, tmp_path):
    model = around(layer := Private())
    for change, expected in [
        (lambda: setattr(layer, "_shift", 1), 6),
        (lambda: setattr(layer, "factor", 2), 11),
        (lambda: delattr(layer, "factor"), 6),
        (lambda: monkeypatch.setattr(Private, "factor", 3), 16),
    ]:
        model.predict(X)
        change()
        assert (model.predict(X) - layer.noise).max() == pytest.approx(expected)
    generator, names = np.random.get_state()[1].tolist(), copy.copy(gg.base.names._taken)
    with warnings.catch_warnings(action="error"):
        model.save(tmp_path / "m.gguf")
    assert gg.base.names._taken == names
    assert np.random.get_state()[1].tolist() == generator or threading.active_count() > 1
    for other in (gg.load_model(tmp_path / "m.gguf", {"Private": Private}), pickle.loads(pickle.dumps(model))):
        assert_same(other.predict(X), model.predict(X))


class Caching(L.Layer):
    seen = collections.Counter()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.tables, self.notes, self.hook, self.order = {}, [], None, np.int32([0, 1, 2])

    def build(self, input_shape):
        self.kernel = self.add_weight(input_shape[-1:])

    def call(self, x, training=False):
        self.seen[len(x.shape)] += 1
        self.used = self.kernel if training else None
        return ops.take(x, self.order, 1) * self.kernel + self.tables.setdefault(x.shape, np.zeros(10**6))[:3]


@pytest.mark.filterwarnings("error")
def test_caches_and_notes_are_neither_watched_nor_saved(tmp_path):
    model, other = around(layer := Caching()), around(Caching())
    note = gg.callbacks.LambdaCallback(on_train_batch_end=lambda *_: (layer.notes.append(X), other.predict(X)))
    layer.hook, layer.alias, layer.big, layer.order = print, layer.kernel, np.ones(10**6), np.int32([2, 1, 0])
    model.fit(X, X, verbose=0, callbacks=[note])
    traces = Caching.seen.total()
    model.fit(X, X, epochs=30, verbose=0, callbacks=[note])
    assert Caching.seen.total() == traces
    model.save(path := tmp_path / "m.gguf")
    loaded = gg.load_model(path, {"Caching": Caching, "highest": highest})
    assert (path.stat().st_size < 10_000, loaded.layers[0].order.dtype) == (True, np.int32)
    assert_same(loaded.predict(X), model.predict(X))


def test_an_attribute_that_keeps_changing_in_place_warns_of_the_cost():
    model = around(layer := clipping(*HOLDERS["list"][:2])())
    grow = gg.callbacks.LambdaCallback(on_epoch_end=lambda *_: layer.bounds.append(0))
    with pytest.warns(UserWarning, match="`bounds` of a Clip keeps changing"):
        model.fit(X, X, epochs=25, verbose=0, callbacks=[grow])


def test_a_save_leaves_alone_what_a_constructor_shares_with_the_model(tmp_path):
    backbone = gg.Sequential([gg.Input((3,)), L.Dense(3)])
    backbone.save_weights(tmp_path / "first.gguf")

    class Pretrained(L.Layer):
        def __init__(self):
            super().__init__()
            self.network = backbone.freeze()
            backbone.load_weights(tmp_path / "first.gguf")

        def call(self, x):
            return self.network(x)

    model = around(Pretrained()).unfreeze()
    first = model.predict(X)
    model.fit(X, X, verbose=0, callbacks=[gg.callbacks.ModelCheckpoint(tmp_path / "m.gguf")])
    trained = model.predict(X)
    model.compile("adam", "mse")
    model.save(tmp_path / "m.gguf")
    assert (backbone.trainable, len(model.trainable_weights), (trained != first).any()) == (True, 2, True)
    assert_same(model.predict(X), trained)
    assert_same(gg.load_model(tmp_path / "m.gguf", {"Pretrained": Pretrained}).predict(X), trained)


def test_a_stream_refuses_a_layer_that_changed_in_place():
    layer = clipping(*HOLDERS["list"][:2])()
    stream = gg.Sequential([gg.Input((None, 3)), layer]).stream()
    stream.feed(X[None])
    layer.bounds[1] = 3.0
    with pytest.raises(errors.StateError, match="have changed"):
        stream.feed(X[None])


class Weighted(gg.losses.Loss):
    def __init__(self):
        super().__init__()
        self.factors = [1.0]

    def call(self, y_true, y_pred):
        return self.factors[0] * highest(y_true, y_pred)


def test_losses_regularizers_and_the_optimizer(tmp_path):
    dense, scale = (
        L.Dense(3, kernel_initializer="identity", activity_regularizer=gg.regularizers.L1(0)),
        L.Rescaling([1, 1, 1]),
    )
    model, loss = gg.Sequential([gg.Input((3,)), dense, scale]), Weighted()
    model.compile(gg.optimizers.SGD(0.0), loss)
    trainer = gg.Trainer(model)
    for change, expected in [
        (lambda: None, 5),
        (lambda: loss.factors.insert(0, 2.0), 10),
        (lambda: scale.scale.__setitem__(2, 2.0), 20),
        (lambda: setattr(dense.activity_regularizer, "l1", 1), 28),
        (lambda: setattr(model, "activity_regularizer", gg.regularizers.L1(1)), 41),
    ]:
        change()
        assert trainer.step(X, X) == expected
    model.save(tmp_path / "m.gguf")
    assert gg.load_model(tmp_path / "m.gguf", {"Weighted": Weighted}).evaluate(X, X, verbose=0) == 41
    dense.kernel.regularizer = gg.regularizers.L2(1)
    assert trainer.step(X, X) == 44
    with pytest.warns(UserWarning, match="The regularizer of"):
        model.save(tmp_path / "m.gguf")

    swap = gg.callbacks.LambdaCallback(on_train_batch_end=lambda *_: setattr(model, "optimizer", other))
    other = gg.optimizers.SGD(0.0)
    model.fit(np.repeat(X, 3, 0), np.repeat(X, 3, 0), 1, verbose=0, callbacks=[swap])
    assert other.iterations == 2


def test_a_network_inside_a_loss():
    class Through(gg.losses.Loss):
        def call(self, y_true, y_pred):
            return highest(y_true, self.network(y_pred))

    loss, layer = Through(), L.Rescaling(1)
    loss.network = gg.Sequential([gg.Input((3,)), layer])
    model = around(L.Identity())
    model.compile("sgd", loss)
    assert model.evaluate(X, X, verbose=0) == 5
    layer.scale = 2
    assert model.evaluate(X, X, verbose=0) == 10


def other_values(name, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value / 2 + 0.125]
    if isinstance(value, tuple | list):
        return [tree.transform(lambda x: L.GRUCell(2) if isinstance(x, L.Layer) else x and x + 1, value), value[::-1]]
    if isinstance(value, L.Layer):
        return [L.GRU(2), L.Dense(2)]
    return ["relu", "same", "valid", "sum", "max", "bilinear", "layer", "l2", 2, (2,)]


def answers(model, x):
    """In inference, and the loss in training."""
    outputs = tree.leaves(model.predict(x))
    return [outputs, np.array(losses_and_gradients(gg.Trainer(model), x, [0 * y for y in outputs])[0][0])]


def last_layers(model):
    """The last layer, and those inside it."""
    layers = list(walk(model))
    return layers[max(index for index, layer in enumerate(layers) if layer in model.layers) :]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", covering(ALL, last_layers))
def test_every_argument_of_every_layer_is_honoured_or_refused(name, tmp_path):
    """Honoured: the running model then does what one does that is built afresh from the file."""
    original, x = ALL[name].build(gg), ALL[name].inputs()
    original.compile(gg.optimizers.SGD(0.0), "mse")
    model = None
    for index, target in enumerate(last_layers(original)):
        for key in sorted(inspect.signature(type(target)).parameters.keys() - {"name", "args", "kwargs"}):
            for value in other_values(key, getattr(target, key, None)):
                try:
                    setattr(copy.deepcopy(target), key, value)
                except gg.GgnetError:
                    continue
                # The changes pile up, so that the programs built for one are those that the next must replace.
                if model is None:
                    answers(model := copy.deepcopy(original), x)
                try:
                    setattr(last_layers(model)[index], key, value)
                    changed = answers(model, x)
                    model.save(tmp_path / "m.gguf")
                except gg.GgnetError:
                    model = None
                    continue
                assert_same(answers(gg.load_model(tmp_path / "m.gguf"), x), changed)
                break


def dense():
    return mlp().get_layer("head")


@pytest.mark.parametrize(
    ("make", "name", "value", "message"),
    [
        (dense, "dtype_policy", "float64", "float32"),
        (mlp, "dtype_policy", "int8_from_float32", "float32"),
        (Private, "dtype_policy", types.SimpleNamespace(name="bfloat16"), "float32"),
        (dense, "kernel_constraint", "unit_norm", "is built"),
        (dense, "lora_enabled", True, "cannot honour"),
        (dense, "kernel", np.zeros((8, 3)), "`assign`"),
        (lambda: L.Dense(2), "input_dim", 3, "cannot change"),
        (lambda: gg.Input((2,)).call.layer, "shape", (3,), "cannot change"),
        (lambda: L.Bidirectional(L.GRU(2)), "layer", L.LSTM(2), "cannot change"),
        (lambda: L.Bidirectional(L.GRU(2)).layer, "trainable", False, "forward_layer"),
    ],
)
def test_what_cannot_be_honoured_raises(make, name, value, message):
    with pytest.raises(gg.GgnetError, match=message):
        setattr(make(), name, value)


def test_what_nothing_reads_warns():
    with pytest.warns(UserWarning, match="Did you mean 'trainable'"):
        dense().trainabel = False
    with pytest.warns(UserWarning, match="Use `compile`"):
        mlp().loss = "mae"
    with warnings.catch_warnings(action="error"):
        dense().dtype_policy, dense().kernel_constraint, mlp().note = "float32", None, "baseline"


class Wrapper(L.Layer):
    inner = None

    def call(self, x):
        return x if self.inner is None else self.inner(x)


class Forgetful(L.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)

    def call(self, x):
        return x

    def get_config(self):
        return {}


def with_a_late_sublayer():
    wrapper = Wrapper()
    wrapper.inner = L.Dense(2)
    return around(wrapper)


def with_tied_weights():
    model = gg.Sequential([gg.Input((3,)), L.Dense(3), L.Dense(3)])
    model.layers[1].kernel = model.layers[0].kernel
    return model


def with_one_name_twice():
    model = mlp()
    model.layers[0].name = "head"
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_a_late_sublayer, "Wrapper .* has other sublayers"),
        (with_tied_weights, "`kernel` after it was made"),
        (with_one_name_twice, "used by two layers"),
        (lambda: around(Forgetful(2)), "missing 1 required"),
    ],
)
def test_what_would_not_load_is_not_saved(make, message, tmp_path):
    model, path = make(), tmp_path / "m.gguf"
    model.compile("sgd", highest)
    x = np.ones((1, *model.input_shape[1:]))
    for save in (model.save, lambda path: model.fit(x, x, callbacks=[gg.callbacks.ModelCheckpoint(path)])):
        with pytest.raises(errors.StateError, match=f"would not load: .*{message}"):
            save(path)
    assert (path.exists(), model.optimizer.iterations) == (False, 0)
    model.save_weights(path)
    model.load_weights(path)


def test_normalization_shows_its_statistics_and_warns_of_useless_ones(tmp_path):
    layer = L.Normalization()
    assert layer.mean is None
    layer.adapt([[1], [3]])
    gg.Sequential([gg.Input((1,)), layer]).save(tmp_path / "m.gguf")
    with warnings.catch_warnings(action="error"):
        loaded, waiting = gg.load_model(tmp_path / "m.gguf"), around(L.Normalization())
        assert loaded.predict([4]) == 2
    for one in (layer, loaded.layers[0]):
        assert (one.mean.tolist(), one.variance.tolist()) == ([2], [1])
    with pytest.warns(UserWarning, match="never adapted") as caught:
        waiting.fit(normal(5, 3), normal(5, 3), 2, verbose=0)
    assert len(caught) == 1
    for make in (lambda: L.Normalization().adapt([[1, 7], [3, 7]]), lambda: L.Normalization(-1, [0, 0], [1, 0])):
        with pytest.warns(UserWarning, match=r"features \[1\] have no variance"):
            make()
