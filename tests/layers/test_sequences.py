"""Padding, causality and long sequences."""

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, integers, normal

READERS = {
    "SimpleRNN": lambda: [L.SimpleRNN(3)],
    "LSTM": lambda: [L.LSTM(3, return_sequences=True), L.LSTM(3)],
    "GRU": lambda: [L.GRU(3, go_backwards=True)],
    "Bidirectional": lambda: [L.Bidirectional(L.LSTM(3, return_sequences=True)), L.Bidirectional(L.GRU(2))],
    "GlobalAveragePooling1D": lambda: [L.RMSNormalization(), L.GlobalAveragePooling1D()],
    "BatchNormalization": lambda: [L.BatchNormalization(), L.SequencePooling("max")],
    "TransformerBlock": lambda: [L.TransformerBlock(2, rope=True), L.SequencePooling("last")],
    **{mode: lambda mode=mode: [L.SequencePooling(mode)] for mode in ("mean", "max", "first", "last")},
    "a loss per step": lambda: [L.GRU(3, return_sequences=True)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_padding_changes_nothing(name, backend):
    model = gg.Sequential(
        [gg.Input((None,)), L.Embedding(9, 4, "he_normal", mask_zero=True), *READERS[name](), L.Dense(2)]
    )
    model.compile("sgd", "mse", metrics=["mae"], backend=backend)
    trainer, ids, results = gg.Trainer(model), 1 + integers(8, 9, 5), []
    for before, after in [(0, 0), (3, 0), (0, 3)]:
        x = np.pad(ids, [(0, 0), (before, after)])
        y = trainer.predict(x)
        real = y[:, before : before + 5] if y.ndim == 3 else y
        results.append([real, np.array(trainer.evaluate(x, np.ones_like(y))), trainer.gradients(x, np.ones_like(y))])
    for padded in results[1:]:
        for ours, bare in zip(padded, results[0], strict=True):
            assert_close(ours, bare, 2e-5)


@pytest.mark.parametrize("mode", ["mean", "max", "first", "last"])
def test_sequence_pooling(mode):
    x, mask = normal(3, 4, 2), np.array([[0, 1, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]], bool)
    pool = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0), "first": lambda x: x[0], "last": lambda x: x[-1]}[
        mode
    ]
    assert_close(L.SequencePooling(mode)(x, mask=mask), np.array([pool(x[0, 1:3]), pool(x[1]), [0, 0]]))
    assert_close(L.SequencePooling(mode)(x), np.array([pool(row) for row in x]))


def test_future_and_padded_tokens_never_reach_real_outputs(backend):
    x, real = gg.Input((6, 4)), gg.Input((6,))
    y = L.TransformerBlock(2, causal=True, dropout=0.3)(x, mask=real, training=True)
    model = gg.Model([x, real], y)
    model.compile("sgd", "mse", backend=backend)
    trainer = gg.Trainer(model)
    start = trainer.snapshot()
    data, mask = normal(9, 6, 4), np.ones((9, 6))
    mask[0], mask[:, 1] = 0, 0
    changed = data.copy()
    changed[:, [1, 4, 5]] *= 1000
    first = model.predict([data, mask])
    trainer.restore(start)
    second = model.predict([changed, mask])
    assert_same(second[:, [0, 2, 3]], first[:, [0, 2, 3]])
    assert (second[1:, 4] != first[1:, 4]).all()
    assert all(np.isfinite(values).all() for values in [first, *trainer.gradients([data, mask], data).values()])


@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_the_transformer_block_is_what_it_says(norm):
    block, x = L.TransformerBlock(2, norm=norm, causal=True), normal(3, 5, 6)
    block.build((None, 5, 6))
    block.set_weights([w + 0.1 * normal(*w.shape) for w in block.get_weights()])
    w = block.named_weights()

    def normalized(x, name):
        if norm == "rms":
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{name}/scale"]
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3) * w[f"{name}/gamma"] + w[
            f"{name}/beta"
        ]

    h = normalized(x, "attention_norm")
    q, k, v = (
        np.einsum("btd,dhk->bthk", h, w[f"attention/{n}/kernel"]) + w[f"attention/{n}/bias"]
        for n in ("query", "key", "value")
    )
    scores = np.exp(np.einsum("bthk,bshk->bhts", q, k) / 3**0.5) * np.tri(5)
    heads = np.einsum("bhts,bshk->bthk", scores / scores.sum(-1, keepdims=True), v)
    y = (
        x
        + np.einsum("bthk,hkd->btd", heads, w["attention/attention_output/kernel"])
        + w["attention/attention_output/bias"]
    )
    h = normalized(y, "ff_norm") @ w["ff_in/kernel"] + w["ff_in/bias"]
    assert h.shape[-1] == 24
    assert_close(block(x), y + h / (1 + np.exp(-h)) @ w["ff_out/kernel"] + w["ff_out/bias"])


def test_positional_embedding_adds_its_table():
    layer, x = L.PositionalEmbedding(7), normal(2, 5, 3)
    assert_close(layer(x), x + layer.get_weights()[0][:5])


def test_a_layer_that_drops_the_mask_says_so():
    with pytest.warns(UserWarning, match="Conv1D 'conv' drops the padding mask"):
        gg.Input((5, 2)) >> L.Masking() >> L.Conv1D(2, 2, name="conv")


def stacked(steps):
    return gg.Sequential([gg.Input((steps, 2)), L.LSTM(3, return_sequences=True), L.LSTM(3), L.Dense(1)])


@pytest.mark.slow
def test_two_lstms_train_over_a_thousand_steps(backend):
    model = stacked(1000)
    model.compile(gg.optimizers.SGD(0.1), "mse", backend=backend)
    trainer, x, y = gg.Trainer(model), normal(2, 1000, 2), np.ones(2)
    assert trainer.step(x, y) > 1.2 * trainer.evaluate(x, y)


@pytest.mark.slow
@pytest.mark.parametrize("cpu_kernels", [True, False])
def test_a_recurrence_grows_linearly_with_its_length(cpu_kernels):
    gg.configure(cpu_kernels=cpu_kernels, threads=1)

    def sizes(steps):
        model = stacked(steps)
        model.compile("sgd", "mse")
        trainer = gg.Trainer(model)
        trainer.gradients(normal(8, steps, 2), np.ones(8))
        program = trainer._measurement.program
        written = sum(x.result.shape[-1] if x.result else 1 for x in program._instructions)
        return np.array([program.nbytes, len(program._instructions), written])

    assert (sizes(200) <= 10.5 * sizes(20)).all()
