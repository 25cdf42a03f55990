"""Users' own layers, losses and subclasses: they work, or they are refused. Nothing is silently ignored."""

import numpy as np
import pytest
from scipy import stats

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.layers.structure import walk
from ggnet.networks.runtime import runtime_of
from tests.helpers import assert_close, assert_same, classifier, integers, mlp, normal

X, Y = normal(12, 6), normal(12, 3, seed=1)


class Scale(L.Layer):
    def __init__(self):
        super().__init__()
        self.factor = 1.0

    def call(self, x):
        self.last_batch = x.shape[0]
        return x * self.factor


class Scaled(gg.losses.MeanSquaredError):
    factor = 1.0

    def call(self, y_true, y_pred):
        return self.factor * super().call(y_true, y_pred)


def test_a_changed_attribute_reaches_cached_programs():
    layer, loss = Scale(), Scaled()
    model = gg.Sequential([gg.Input((3,)), layer])
    model.compile("sgd", loss)
    before = model.evaluate(Y, 0 * Y, verbose=0)
    layer.factor = 2.0
    assert model.evaluate(Y, 0 * Y, verbose=0) == pytest.approx(4 * before)
    loss.factor = 10.0
    assert model.evaluate(Y, 0 * Y, verbose=0) == pytest.approx(40 * before)
    programs = len(runtime_of(model).functions._entries)
    for _ in range(3):
        model.predict(Y, 5)
    assert len(runtime_of(model).functions._entries) == programs + 2


def test_a_built_layer_refuses_changes_that_its_weights_would_not_follow():
    layer = mlp().get_layer("head")
    for name, value in {"units": 4, "use_bias": False, "kernel_regularizer": "l2"}.items():
        with pytest.raises(errors.StateError, match=name):
            setattr(layer, name, value)
    layer.build((None, 8))
    assert len(layer.weights) == 2


def subclass(base, **members):
    return type("Own", (base,), members)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mlp(subclass(L.Layer, call=lambda self, x: L.Dense(3)(x))()), "never in `call`"),
        (lambda: subclass(gg.metrics.Metric)(), "must define `update_state` and `result`"),
        (lambda: mlp(loss=subclass(gg.losses.Loss, __call__=print)()), "must define `call`"),
        (lambda: mlp(loss=Scaled()).fit(X, Y, sample_weight=np.ones_like(Y)), "sample_weight"),
        (lambda: mlp(loss=lambda y, p: ops.argmax(p, -1)).fit(X, Y), "no gradient"),
        (lambda: mlp().add_loss(1), "inside a layer's `call`"),
        (lambda: setattr(mlp().optimizer, "lr", 0.5), "no setting `lr`"),
        (lambda: ops.sum(X, axes=1), r"takes \(x, axis, keepdims\)"),
        (lambda: mlp().summary(line_lenght=80), "line_length"),
    ],
)
def test_what_cannot_be_honoured_raises(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call()


def test_a_subclass_that_draws_a_model_loads_as_a_model(tmp_path):
    class Net(gg.Sequential):
        def __init__(self, units):
            super().__init__([gg.Input((6,)), L.Dense(units)])

    model = Net(2)
    model.save(tmp_path / "m.gguf")
    assert_same(gg.load_model(tmp_path / "m.gguf").predict(X), model.predict(X))


class Perceptual(gg.losses.Loss):
    def __init__(self, features):
        super().__init__()
        self.features = features

    def call(self, y_true, y_pred):
        return ops.mean(ops.square(self.features(y_true) - self.features(y_pred)), -1)


def test_a_loss_with_a_network_inside_is_never_rebuilt_with_other_weights(tmp_path):
    loss = Perceptual(mlp(inputs=3))
    model = mlp(loss=loss)
    model.save(tmp_path / "m.gguf")
    loaded = gg.load_model(tmp_path / "m.gguf", {"Perceptual": loss})
    assert loaded.evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)
    with pytest.raises(gg.GgnetError, match="Perceptual"):
        gg.load_model(tmp_path / "m.gguf", {"Perceptual": Perceptual})


def test_a_loss_as_a_metric_ignores_the_same_labels():
    loss = gg.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    model = mlp(activation="softmax", loss=loss, metrics=[loss])
    as_loss, as_metric = model.evaluate(X, integers(4, 12) - 1, verbose=0)
    assert as_metric == pytest.approx(as_loss)


def test_refused_data_does_not_fix_the_shapes():
    model = gg.Sequential([L.Dense(4), L.Dense(3)])
    model.compile("sgd", "mse")
    for call in (model.fit, model.evaluate, gg.Trainer(model).step):
        with pytest.raises(errors.ShapeError):
            call(Y, X)
        assert not model.weights
    model.fit(X, Y, verbose=0)
    assert model.input_shape == (None, 6)


def test_a_clone_has_new_weights_and_the_same_marks():
    model = gg.Sequential([classifier().freeze(), L.Dense(1)])
    clone = gg.models.clone_model(model)
    assert [layer.trainable for layer in walk(clone)] == [layer.trainable for layer in walk(model)]
    assert (clone.get_weights()[0] != model.get_weights()[0]).all()


class Sampling(L.Layer):
    def call(self, x):
        return [gg.random.normal(x.shape, x, 2), gg.random.uniform(x.shape, -1, 3)]


def test_noise_is_fresh_and_has_its_distribution(backend):
    x = gg.Input((100,))
    model = gg.Model(x, Sampling()(x))
    model.compile("sgd", "mse", backend="cpu")
    twin, ones = gg.Trainer(model).snapshot().to(backend), np.ones((200, 100))
    normals, uniforms = model.predict(ones)
    assert_close(twin.predict(ones), [normals, uniforms], 1e-4)
    assert stats.kstest(normals.ravel(), "norm", (1, 2)).pvalue > 0.001
    assert stats.kstest(uniforms.ravel(), "uniform", (-1, 4)).pvalue > 0.001
    assert (model.predict(ones)[0] != normals).mean() > 0.99
