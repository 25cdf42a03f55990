"""Adapters on any model, and gradients through quantized weights."""

import copy
import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.backend import pieces
from ggnet.backend.program import Program
from tests.helpers import assert_close, assert_same, integers, mlp, normal, relative


class Own(L.Layer):
    def build(self, shape):
        self.w = self.add_weight((shape[-1], 5), name="w")

    def call(self, x):
        return gg.ops.tanh(x @ self.w)


class Tied(L.Layer):
    def build(self, shape):
        self.table = L.ReversibleEmbedding(9, 32, name="table")
        self.table.build()

    def call(self, ids):
        return self.table(gg.ops.tanh(self.table(ids)), reverse=True)


KINDS = {
    "dense": (lambda: [L.Dense(7, "relu"), L.Dense(3)], normal(6, 4, 32), None),
    "convolutions": (
        lambda: [L.Conv2D(8, 3), L.Conv2D(4, 2, groups=2), L.DepthwiseConv2D(2), L.Conv2DTranspose(2, 2)],
        normal(6, 7, 7, 4),
        None,
    ),
    "recurrent": (
        lambda: [L.Conv1D(6, 2), L.Bidirectional(L.LSTM(4, return_sequences=True)), L.GRU(3)],
        normal(6, 5, 4),
        None,
    ),
    "attention": (lambda: [L.TransformerBlock(2, causal=True)], normal(6, 5, 32), None),
    "einsum and own": (lambda: [L.EinsumDense("ab,bcd->acd", (3, 4)), Own()], normal(6, 8), None),
    "tied": (lambda: [Tied()], integers(9, 6, 5), "table"),
}


def made(kind, quantized=False, backend="cpu"):
    layers, x, targets = KINDS[kind]
    model = gg.Sequential([gg.Input(x.shape[1:]), *layers()])
    is_quantized = quantized and kind != "einsum and own"
    return (gg.quantize(model, "q8_0") if is_quantized else model).to(backend), x, targets


def with_random_adapters(model, targets=None):
    for number, weight in enumerate(gg.lora(model, 2, 3, targets).trainable_weights):
        weight.assign(0.2 * normal(*weight.shape, seed=number))
    return model


def summed(model):
    """The weights of the same model without adapters, by NumPy."""
    values = model.named_weights()
    for name in [name for name in values if name.endswith("_a")]:
        a, b, (path, _, own) = values.pop(name), values.pop(f"{name[:-1]}b"), name[:-2].rpartition("lora_")
        values[path + own] += 1.5 * np.tensordot(a, b, 1)
    return list(values.values())


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_are_those_of_the_summed_weights(kind, quantized, backend, request):
    (model, x, targets), plain = made(kind, quantized, backend), made(kind)[0]
    before = model.predict(x)
    assert_close(gg.lora(copy.deepcopy(model), targets=targets).predict(x), before, 1e-6)
    plain.set_weights(summed(with_random_adapters(model, targets)))
    # ggml rounds the inputs of a quantized product. The kernels do not, where they take a gradient through one.
    is_exact = not quantized or "vulkan" in backend or "tuned" in request.node.name
    assert_close(model.predict(x), plain.predict(x), 0.03 if quantized else 1e-5)

    def gradients(one):
        found = gg.grad(lambda x: gg.ops.sum(gg.ops.sin(one(x))), wrt=one.trainable_weights)(x)
        by_weight = dict(zip(one.trainable_weights, found, strict=True))
        return [by_weight.get(weight) for weight in one.weights]

    ours = dict(zip(model.weights, gradients(model), strict=True))
    bases = [weight for weight in model.weights if "lora" not in weight.name]
    found, expected = [], []
    for base, whole in zip(bases, gradients(plain), strict=True):
        if base.adapter:
            a, b = base.adapter.a.numpy(), base.adapter.b.numpy()
            found += [ours[base.adapter.a], ours[base.adapter.b]]
            inputs = [range(a.ndim - 1)] * 2
            expected += [
                1.5 * np.tensordot(whole, b, [range(a.ndim - 1, whole.ndim), range(1, b.ndim)]),
                1.5 * np.tensordot(a, whole, inputs),
            ]
    assert len(found) == len(model.trainable_weights) > 0
    assert_close(found, expected, 1e-4 if (is_exact and kind != "recurrent") or not quantized else 0.05)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_train_save_load_and_merge(kind, quantized, tmp_path):
    model, x, targets = made(kind, quantized)
    base, y = copy.deepcopy(model), normal(*model.predict(x).shape)
    gg.lora(model, 2, 3, targets).compile("adam", "mse")
    losses = model.fit(x, y, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert_same([x.numpy() for x in model.non_trainable_weights], base.get_weights())

    model.save(tmp_path / "m.gguf")
    gg.save_lora(model, tmp_path / "a.gguf")
    adapted = gg.load_lora(base, tmp_path / "a.gguf")
    assert_same(adapted.predict(x), model.predict(x))
    assert [x.trainable for x in adapted.weights] == [x.trainable for x in model.weights]
    copies = gg.load_model(tmp_path / "m.gguf", {"Own": Own, "Tied": Tied}), pickle.loads(pickle.dumps(model))
    for one in (model, *copies):
        one.fit(x, y, epochs=6, initial_epoch=5, verbose=0)
        assert_same(one.get_weights(), model.get_weights())

    expected = summed(model)
    assert_close(gg.merge_lora(model).get_weights(), expected, 1e-6)
    model.save(tmp_path / "m.gguf")
    assert_same(gg.load_model(tmp_path / "m.gguf", {"Own": Own, "Tied": Tied}).predict(x), model.predict(x))


@pytest.mark.parametrize(
    "layer", [lambda: L.Dense(256), lambda: L.Conv1D(256, 2, padding="same")], ids=["dense", "convolution"]
)
def test_no_float_copy_of_a_quantized_model_exists(layer, backend, monkeypatch):
    model = gg.quantize(gg.Sequential([gg.Input((2, 256)), *(layer() for _ in range(24))]), "q4_0")
    needs, link = [], Program.link
    monkeypatch.setattr(Program, "link", lambda self: (needs.append(sum(self._needs)), link(self))[1])
    gg.lora(model, 2).compile("sgd", "mse", backend=backend)
    model.train_on_batch(normal(2, 2, 256), normal(2, 2, 256))
    assert max(needs) < sum(x.size for x in model.non_trainable_weights) / 4


@pytest.mark.parametrize("kind", ["frozen", "quantized", "trained", "by hand"])
def test_the_logits_come_in_pieces_on_every_path(kind, backend, monkeypatch):
    class Head(L.Dense):
        def call(self, x):
            return gg.ops.reshape(gg.ops.reshape(x, (-1, 32)) @ self.kernel + self.bias, (*x.shape[:2], -1))

    def step(least):
        monkeypatch.setattr(pieces, "_LEAST_LOGITS", least)
        gg.utils.set_random_seed(0)
        model = gg.Sequential(
            [gg.Input((64, 4)), L.Dense(32), (Head if kind == "by hand" else L.Dense)(2000, name="head")]
        )
        model = gg.quantize(model, "q8_0", overrides={"^dense": "f32"}) if kind == "quantized" else model
        model.get_layer("head").trainable = kind in ("trained", "by hand")
        loss = gg.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)
        model.compile("sgd", loss, metrics=["accuracy"], backend=backend)
        x, y, needs[:] = normal(8, 64, 4), integers(9, 8, 64) - 1, []
        return [model.train_on_batch(x, y), model.test_on_batch(x, y), model.get_weights()], max(needs)

    needs, link = [], Program.link
    monkeypatch.setattr(Program, "link", lambda self: (needs.append(sum(self._needs)), link(self))[1])
    monkeypatch.setattr(pieces, "_ROWS", 32)
    (whole, large), (cut, small) = step(2**24), step(0)
    assert_close(cut, whole)
    assert small < 8 * 64 * 2000 <= large


def test_targets_and_freezing():
    model = gg.quantize(
        gg.Sequential([gg.Input((4,)), L.Embedding(9, 32), L.TransformerBlock(2, name="block")]), "q8_0"
    )
    gg.lora(model, 4, targets=["query", "ff_out$"])
    shapes = [(32, 4), (4, 2, 16), (128, 4), (4, 32)]
    assert [x.shape for x in model.trainable_weights] == shapes
    assert not model.freeze().trainable_weights
    assert [x.shape for x in model.unfreeze("block/ff_out").trainable_weights] == [(32,), *shapes[2:]]
    again = gg.quantize(model, "q4_0")
    assert [x.shape for x in again.trainable_weights if "lora" in x.name] == shapes[2:]


def test_refusals(tmp_path):
    model = mlp(L.Dense(8, kernel_constraint="non_neg", name="kept"))
    for call, message in [
        (lambda: gg.lora(model), "has a constraint"),
        (lambda: gg.lora(model, 0), "`rank` must be"),
        (lambda: gg.lora(model, 2**40, targets="head"), "of memory"),
        (lambda: gg.lora(model, targets="haed"), "matches no layer with a matrix. Did you mean 'head'"),
        (lambda: gg.lora(gg.Sequential([L.Dense(2)])), "Build it first"),
        (lambda: gg.merge_lora(model), "has no LoRA adapters"),
        (lambda: L.Dense(2).enable_lora(2), "not built yet"),
    ]:
        with pytest.raises(gg.GgnetError, match=message):
            call()
    assert len(model.trainable_weights) == 6
    model.save(tmp_path / "m.gguf")
    gg.save_lora(gg.lora(model, targets="head"), tmp_path / "a.gguf")
    model.save_weights(tmp_path / "w.gguf")
    other = gg.lora(mlp(L.Dense(8, name="kept")), alpha=2, targets="head")
    for call, message in [
        (lambda: other.load_weights(tmp_path / "w.gguf"), "has alpha=2, but that in .* has 16"),
        (lambda: gg.mix(other, model, "head"), "has alpha=2"),
        (lambda: gg.lora(model), "already"),
        (lambda: model.get_layer("head").enable_lora(2), "already"),
        (lambda: gg.load_lora(mlp(outputs=4), tmp_path / "a.gguf"), r"'head/kernel' of the shape \(8, 3\)"),
        (lambda: gg.load_lora(model, tmp_path / "m.gguf"), "no file from gg.save_lora"),
        (lambda: gg.load_model(tmp_path / "a.gguf"), "gg.load_lora"),
        (lambda: model.load_weights(tmp_path / "a.gguf"), "gg.load_lora"),
        (lambda: model.export(tmp_path / "m.keras"), "gg.merge_lora"),
    ]:
        with pytest.raises(gg.GgnetError, match=message):
            call()
    normed = gg.lora(gg.Sequential([gg.Input((4,)), L.SpectralNormalization(L.Dense(3))])).unfreeze()
    with pytest.raises(errors.StateError, match="cannot have a LoRA adapter"):
        normed(normal(2, 4), training=True)


@pytest.mark.slow
def test_enable_lora_equals_keras(tmp_path):
    import keras

    def draw(K):
        layers = (
            K.layers.Embedding(9, 6, lora_rank=2),
            K.layers.Conv1D(5, 2),
            K.layers.EinsumDense("abc,cde->abde", (None, 2, 3)),
        )
        model = K.Sequential([K.Input((4,)), *layers, K.layers.Dense(2, lora_rank=1)])
        layers[1].enable_lora(2, lora_alpha=3)
        layers[2].enable_lora(2)
        model.compile(K.optimizers.SGD(0.1, 0.9), "mse")
        return model

    ours, theirs, x, y = draw(gg), draw(keras), integers(9, 8, 4), normal(8, 3, 2, 2)
    assert [(w.name, w.trainable) for w in ours.weights] == [(w.name, w.trainable) for w in theirs.weights]
    ours.set_weights(theirs.get_weights())
    for model in (ours, theirs):
        model.fit(x, y, epochs=4, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert [(w.shape, w.trainable) for w in gg.models.clone_model(ours).weights] == [
        (w.shape, w.trainable) for w in ours.weights
    ]
    assert all(layer.lora_enabled for layer in ours.layers)
    # Keras's files hold the sums.
    theirs.save(tmp_path / "m.keras")
    assert relative(gg.load_model(tmp_path / "m.keras", compile=False).predict(x), theirs.predict(x, verbose=0)) < 1e-5
    assert relative(gg.load_model(tmp_path / "m.keras").predict(x), theirs.predict(x, verbose=0)) < 1e-5
