"""The built-in architectures. Between them they use the layers that run on the device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet import layers as L
from ggnet import ops
from ggnet.base import names, seeds
from ggnet.diagnostics.cases import ROWS, Case, from_user, made_up_inputs
from ggnet.diagnostics.records import RECORDS, SHAPES
from ggnet.layers import Input, Layer
from ggnet.models import Model, Sequential
from ggnet.tracing.tape import GradientTape


def _case(model: Model, frozen: str, mean: float = 0) -> Case:
    generator = np.random.default_rng(0)
    x = [values + mean for values in made_up_inputs(model.to("cpu"), generator)]
    model.compile("adam", "mse")
    return Case(model, x, generator.normal(size=(ROWS, *model.output_shape[1:])), frozen)


def _sequential(shape: tuple[int, ...], *layers: Layer, mean: float = 0) -> Case:
    return _case(Sequential([Input(shape), *layers, L.Dense(3, name="head")]), layers[0].name, mean)


def _functional(inputs: Any, body: Any, frozen: str = "frozen", outputs: int = 3) -> Case:
    return _case(Model(inputs, body >> L.Dense(outputs, name="head")), frozen)


def _adapted(width: int) -> L.Normalization:
    layer = L.Normalization()
    layer.adapt([[0] * width, range(2, 2 + width)])
    return layer


def _chain(shape: tuple[int, ...], *layers: Layer, **options: Any) -> Case:
    x = h = Input(shape)
    for layer in layers:
        h = layer(h)
    return _functional(x, h, **options)


def _attention() -> Case:
    x = Input((6, 8))
    return _functional(x, L.MultiHeadAttention(2, 4, name="frozen")(x, x) >> L.SequencePooling("mean"))


def _residual() -> Case:
    x = Input((6,))
    return _functional(x, x + (x >> L.Dense(6, "relu", name="frozen")))


def _multi_input() -> Case:
    a, b = Input((4,)), Input((4,))
    return _functional([a, b], [a >> L.Dense(4, name="frozen"), b >> L.Dense(4)] >> L.Add(), outputs=2)


def _joined(outputs: list[Any]) -> Any:
    return [y >> L.Flatten() if y.ndim > 2 else y for y in outputs] >> L.Concatenate()


def _side_by_side(name: str, given: Any) -> Any:
    return _joined([getattr(L, x.layer)(*x.arguments, **x.named)(given) for x in RECORDS if x.architecture == name])


def _from_records(name: str) -> Case:
    """The layers side by side, behind one that is frozen."""
    x = Input(SHAPES[name])
    h = x >> L.Dense(SHAPES[name][-1], name="frozen")
    return _functional(x, _side_by_side(name, [h, x >> L.Dense(h.shape[-1])] if name == "merges" else h))


def _augmentations() -> Case:
    """No weight comes before them, since finite differences fail where they round."""
    x = Input(SHAPES["augmentations"])
    bins = L.Pipeline([L.Flatten(), L.Discretization([-1, 0, 1]), L.CategoryEncoding(4, "one_hot")])
    # MixUp and CutMix draw their shares with `argmax`.
    h = _joined([_side_by_side("augmentations", ops.sigmoid(x)), bins(x), ops.one_hot(ops.argmax(x, -1), 3)])
    return _functional(x, h >> L.Rescaling(0.2, -0.1) >> L.Dense(4, name="frozen"))


def _attention_kinds() -> Case:
    x, embedding = Input((4,)), L.ReversibleEmbedding(10, 4, embeddings_initializer="he_normal", name="frozen")
    h = embedding(x)
    outputs = [L.Attention(True)([h, h]), L.AdditiveAttention()([h, h]), L.GroupQueryAttention(2, 2, 1)(h, h)]
    return _functional(x, _joined([*outputs, embedding(h, reverse=True)]))


def _padded_sequences() -> Case:
    layers = L.Masking(), L.Bidirectional(L.GRU(4, return_sequences=True), name="frozen"), L.SimpleRNN(4)
    case = _chain((5, 3), *layers)
    for row, values in enumerate(case.x[0]):
        values[2 + row % 4 :] = 0
    return case


def _block(name: str, ff_dim: int, **options: Any) -> Layer:
    return L.TransformerBlock(2, ff_dim, name=name, **options)


class _Subclass(Model):
    """A sequence model with a weight and steps of its own. Its "same" padding delays a stream."""

    # ggnet takes a class of its own package for a built-in one, and this one stands for a user's.
    __module__ = "diagnosed"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = L.Conv1D(4, 3, padding="same", activation="tanh", name="frozen")
        self.memory, self.head = L.SimpleRNN(4, return_sequences=True), L.Dense(3, name="head")
        self.gain = self.add_weight((4,), "ones", name="gain")

    def call(self, inputs: Any) -> Any:
        return self.head(self.memory(self.window(inputs)) * self.gain)

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y = data
        with GradientTape() as tape:
            loss = ops.mean(ops.square(self(x, training=True) - y))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def predict_step(self, data: Any) -> Any:
        return ops.softmax(self(data))


def _subclass() -> Case:
    model, generator = _Subclass(), np.random.default_rng(0)
    model.build((None, 6, 2))
    model.compile("adam", backend="cpu")
    return Case(model, generator.normal(size=(ROWS, 6, 2)), generator.normal(size=(ROWS, 6, 3)), "frozen")


def _dnn() -> Case:
    import pandas as pd

    from ggnet.fits.fit import dnn

    generator, count = np.random.default_rng(0), 3 * ROWS
    size, kind, day = (
        generator.uniform(1, 9, count),
        generator.integers(3, size=count),
        generator.integers(700, size=count),
    )
    columns = {
        "size": size,
        "weight": [f"{x:.1f} kg" for x in generator.uniform(1, 9, count)],
        "colour": np.array(["red", "green", "blue"])[kind],
        "sold": pd.to_datetime(19_000 + day, unit="D"),
    }
    frame = pd.DataFrame(columns).mask(generator.random((count, len(columns))) < 0.15)
    frame["price"] = np.sin(size) + kind + day / 300
    return from_user(dnn("price ~ .", frame, seed=0, verbose=0, epochs=4, backend="cpu").model, frame, None)


def _lora() -> Case:
    from ggnet.pretrained.lora import lora

    embedding = L.Embedding(10, 8, embeddings_initializer="he_normal")
    model = Sequential([Input((6,)), embedding, _block("blk1", 16, causal=True, rope=True), L.Dense(3, name="head")])
    # Adapters start with a factor of 0, which would leave the other without a gradient.
    for weight in lora(model, rank=2, alpha=4).trainable_weights:
        weight.assign(weight.numpy() + np.random.default_rng(0).normal(0, 0.1, weight.shape))
    return _case(model, "blk1/")


#: Drawn from built-in layers, each with one vector of outputs for a row.
OF_LAYERS: dict[str, Callable[[], Case]] = {
    "mlp": lambda: _sequential((6,), L.Dense(16, "relu")),
    "dropout": lambda: _sequential((6,), L.Dense(16, "relu"), L.Dropout(0.3)),
    "conv1d": lambda: _sequential((10, 2), L.Conv1D(4, 3, activation="relu"), L.Flatten()),
    "conv2d_pool": lambda: _sequential((8, 8, 1), L.Conv2D(4, 3, activation="relu"), L.MaxPooling2D(), L.Flatten()),
    "batch_norm": lambda: _sequential((6,), L.Dense(16), L.BatchNormalization(), mean=2),
    "lstm": lambda: _sequential((5, 3), L.LSTM(8)),
    "gru": lambda: _sequential((5, 3), L.GRU(8)),
    "layer_norm": lambda: _chain((6,), L.Dense(16), L.LayerNormalization(name="frozen")),
    "embedding_pos": lambda: _chain((6,), L.Embedding(10, 8, name="frozen"), L.PositionalEmbedding(), L.Flatten()),
    "attention": _attention,
    "transformer_block": lambda: _chain((6, 8), _block("blk1", 16), L.SequencePooling("mean"), frozen="blk1/"),
    "residual": _residual,
    "cayley_q": lambda: _chain(
        (10, 12),
        L.Dense(16),
        L.PositionalEmbedding(),
        _block("blk1", 32),
        _block("blk2", 32),
        L.SequencePooling("mean"),
        frozen="blk1/",
        outputs=18,
    ),
    "multi_input": _multi_input,
    "padded_sequences": _padded_sequences,
    "causal_rope": lambda: _chain(
        (6,),
        L.Embedding(10, 8, mask_zero=True, embeddings_initializer="he_normal"),
        _block("blk1", 16, norm="layer", causal=True, rope=True, dropout=0.1),
        L.SequencePooling("last"),
        frozen="blk1/",
    ),
    "delta_attention": lambda: _chain(
        (24, 8),
        L.GatedDeltaNet(1, 8, num_value_heads=2, name="frozen"),
        _block("blk1", 16, causal=True),
        L.SequencePooling("mean"),
    ),
    "cells": lambda: _chain(
        (5, 3),
        L.RNN([L.LSTMCell(4), L.GRUCell(3), L.SimpleRNNCell(4, "gelu")], name="frozen", stateful=True),
        L.Lambda(ops.tanh),
    ),
    **{name: functools.partial(_from_records, name) for name in SHAPES if name != "augmentations"},
    "augmentations": _augmentations,
    "attention_kinds": _attention_kinds,
    # Each takes the first axis of the last one's result for time.
    "conv_lstm": lambda: _sequential(
        (2, 2, 3, 4, 1), L.ConvLSTM3D(2, (1, 1, 2)), L.ConvLSTM2D(2, 2), L.ConvLSTM1D(2, 2), L.Flatten()
    ),
    "time_distributed": lambda: _chain(
        (6,),
        L.Rescaling(2, 1),
        _adapted(6),
        L.Dense(6),
        L.RepeatVector(3),
        L.TimeDistributed(L.Dense(4), name="frozen"),
        L.RMSNormalization(),
        L.Flatten(),
    ),
}
ARCHITECTURES = OF_LAYERS | {"subclass": _subclass, "dnn": _dnn, "lora": _lora}
STREAMING = "lstm", "gru", "cells", "conv_lstm", "subclass", "lora"


def build(name: str) -> Case:
    """The same weights and data every time."""
    seeds.reseed(0)
    names.reset()
    return ARCHITECTURES[name]()._replace(must_run=("c", "onnx", *["stream"] * (name in STREAMING)))
