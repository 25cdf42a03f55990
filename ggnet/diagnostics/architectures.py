"""The built-in architectures. Between them they use every layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet import layers as L
from ggnet.base import names, seeds
from ggnet.diagnostics.cases import ROWS, Case, made_up_inputs
from ggnet.layers import Input, Layer
from ggnet.models import Model, Sequential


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


def _merges() -> Case:
    x = Input((6,))
    pair = [x >> L.Dense(4, name="frozen"), x >> L.Dense(4)]
    merges = L.Subtract(), L.Multiply(), L.Average(), L.Maximum(), L.Minimum(), L.Dot(1)
    return _functional(x, [merge(pair) for merge in merges] >> L.Concatenate())


def _global_pooling() -> Case:
    x = Input((4, 4, 2))
    image = x >> L.Conv2D(3, 2, name="frozen")
    sequence = image >> L.Reshape((9, 3))
    pooled = [image >> L.GlobalMaxPooling2D(), image >> L.GlobalAveragePooling2D()]
    return _functional(
        x, [*pooled, sequence >> L.GlobalMaxPooling1D(), sequence >> L.GlobalAveragePooling1D()] >> L.Concatenate()
    )


def _padded_sequences() -> Case:
    layers = L.Masking(), L.Bidirectional(L.GRU(4, return_sequences=True), name="frozen"), L.SimpleRNN(4)
    case = _chain((5, 3), *layers)
    for row, values in enumerate(case.x[0]):
        values[2 + row % 4 :] = 0
    return case


def _block(name: str, ff_dim: int, **options: Any) -> Layer:
    return L.TransformerBlock(2, ff_dim, name=name, **options)


ARCHITECTURES: dict[str, Callable[[], Case]] = {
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
    "merges": _merges,
    "global_pooling": _global_pooling,
    "padded_sequences": _padded_sequences,
    "causal_rope": lambda: _chain(
        (6,),
        L.Embedding(10, 8, mask_zero=True, embeddings_initializer="he_normal"),
        _block("blk1", 16, norm="layer", causal=True, rope=True, dropout=0.1),
        L.SequencePooling("last"),
        frozen="blk1/",
    ),
    "decoder_1d": lambda: _sequential(
        (6, 2),
        L.Conv1DTranspose(4, 3, 2),
        L.ZeroPadding1D(),
        L.MaxPooling1D(),
        L.UpSampling1D(),
        L.AveragePooling1D(3),
        L.Permute((2, 1)),
        L.Flatten(),
    ),
    "decoder_2d": lambda: _sequential(
        (3, 3, 2),
        L.Conv2DTranspose(4, 3, 2, "same"),
        L.GroupNormalization(2),
        L.ZeroPadding2D(),
        L.DepthwiseConv2D(3, 2),
        L.UpSampling2D(),
        L.AveragePooling2D(3),
        L.Flatten(),
    ),
    "activations": lambda: _sequential(
        (6,),
        L.Dense(8),
        L.LeakyReLU(),
        L.Dense(8),
        L.ELU(),
        L.Dense(8),
        L.ReLU(),
        L.Dense(8),
        L.Activation("gelu"),
        L.Softmax(),
        L.Identity(),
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


def build(name: str) -> Case:
    """The same weights and data every time."""
    seeds.reseed(0)
    names.reset()
    return ARCHITECTURES[name]()
