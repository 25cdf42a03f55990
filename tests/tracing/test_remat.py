import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.backend.program import Program
from tests.helpers import assert_close, assert_same, integers, normal


def part(x, w):
    return {"y": ops.tanh(ops.sin(x @ w) @ w), "best": ops.argmax(x, -1), "same": x}


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: gg.value_and_grad(f, wrt=(0, 1)),
        lambda f: gg.grad(lambda x, w: ops.sum(gg.grad(f)(x, w) ** 2), wrt=1),
        lambda f: lambda x, w: gg.jvp(f, (x, w), (x, w)),
        lambda f: gg.vmap(gg.grad(f, wrt=1), in_axes=(0, None)),
        lambda f: gg.grad(lambda x, w: ops.sum(gg.vmap(f, in_axes=(0, None))(x, w)), wrt=1),
        lambda f: gg.grad(
            lambda x, w: ops.scan(lambda total, row: (total + f(row, w * total), None), 1.0, x)[0], wrt=1
        ),
    ],
    ids=["grad", "second", "jvp", "vmap of grad", "grad of vmap", "scan"],
)
def test_it_changes_no_derivative(transform, backend):
    def loss(wrap):
        def f(x, w):
            inner = wrap(lambda x: wrap(part)(x * 2, w=w))(x)
            return ops.mean(inner["y"] * inner["same"])

        return transform(f)(normal(3, 2, 4), 0.3 * normal(4, 4))

    assert_close(loss(gg.remat), loss(lambda f: f))


def test_a_layer_keeps_its_noise_statistics_losses_and_masks(backend, tmp_path):
    def fitted(wrap):
        gg.utils.set_random_seed(1)
        inner = [
            L.Dense(8, activity_regularizer="l2"),
            L.BatchNormalization(),
            L.Dropout(0.5),
            L.TransformerBlock(2, dropout=0.3),
        ]
        first, last = L.Embedding(9, 8, mask_zero=True), L.GlobalAveragePooling1D()
        model = gg.Sequential([gg.Input((5,)), first, wrap(gg.Sequential(inner)), last])
        model.compile(gg.optimizers.SGD(0.1, 0.9), "mse", backend=backend)
        return model, model.fit(x, normal(6, 8), epochs=3, verbose=0).history["loss"]

    x = integers(9, 6, 5)
    (ours, losses), (plain, expected) = fitted(gg.remat), fitted(lambda layer: layer)
    assert_close([ours.get_weights(), losses], [plain.get_weights(), expected])
    ours.save(tmp_path / "m.gguf")
    assert_same(gg.load_model(tmp_path / "m.gguf", backend=backend).predict(x), ours.predict(x))


def test_it_keeps_only_each_parts_input(backend, monkeypatch):
    class Wide(L.Layer):
        def __init__(self, wrap):
            super().__init__()
            self.up, self.down, self.wrap = L.Dense(512, "tanh"), L.Dense(8), wrap

        def call(self, x):
            return self.wrap(lambda x: self.down(self.up(x)))(x)

    needs, link, peaks = [], Program.link, []
    monkeypatch.setattr(Program, "link", lambda self: (needs.append(sum(self._needs)), link(self))[1])
    for wrap in (gg.remat, lambda f: f):
        needs.clear()
        model = gg.Sequential([gg.Input((8,)), *(Wide(wrap) for _ in range(24))])
        model.compile("sgd", "mse", backend=backend)
        model.train_on_batch(normal(512, 8), normal(512, 8))
        peaks.append(max(needs) / 512**2)
    assert peaks[0] < 8 and peaks[1] > 24


def test_on_arrays_and_symbols():
    assert_close(gg.remat(ops.tanh)(normal(3)), np.tanh(normal(3)))
    with pytest.raises(gg.GgnetError, match="Give it a layer"):
        gg.remat(ops.tanh)(gg.Input((2,)))
    with pytest.raises(gg.GgnetError, match="must be a function"):
        gg.remat(3)


@pytest.mark.parametrize(
    ("activation", "loss", "y", "expected"),
    [("softmax", "sparse_categorical_crossentropy", [1], 200), ("sigmoid", "binary_crossentropy", [[0, 1]], 100)],
)
def test_a_loss_still_finds_the_logits(activation, loss, y, expected):
    model = gg.Sequential([gg.Input((2,)), gg.remat(L.Dense(2, activation))])
    model.set_weights([100 * np.eye(2), np.zeros(2)])
    model.compile(gg.optimizers.SGD(1.0), loss)
    assert_close(model.train_on_batch([[1, -1]], y), expected)
    assert_close(model.get_weights()[1], np.array([-1, 1]) * expected / 200)


@pytest.mark.parametrize("style", ["standalone", "opus"])
@pytest.mark.parametrize("shape", [(2,), (None, 2)])
def test_the_c_export_sees_through_it(style, shape, tmp_path):
    a, b, c = L.Dense(3, "relu", name="a"), L.Dense(2, name="b"), L.Dense(2, name="c")

    def files(wrap, folder):
        inner = gg.Sequential([wrap(a), b], name="inner")
        model = gg.Sequential([gg.Input(shape, name="x"), wrap(inner), wrap(wrap(c))], name="m")
        report = gg.export_c(model, folder, style=style)
        return list(report.layer), {path.name: path.read_bytes() for path in folder.iterdir()}

    assert files(gg.remat, tmp_path / "wrapped") == files(lambda layer: layer, tmp_path / "plain")
