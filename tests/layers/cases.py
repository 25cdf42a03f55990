"""Layers to test, written so that `L` may be ggnet's layers or Keras's.

A record in `ggnet.diagnostics.records` gives a layer its cases. Those that are written out here go deeper.
"""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ggnet as gg
from ggnet.base import tree
from ggnet.diagnostics.records import RECORDS, SHAPES
from ggnet.layers.structure import walk
from tests.helpers import integers, normal

ROWS = 11
VECTOR, SEQUENCE, IMAGE, VOLUME = (7,), (9, 5), (9, 8, 3), (5, 4, 6, 2)
FIRST = {"data_format": "channels_first"}


class Case(NamedTuple):
    #: (K, L, *inputs) to the output or outputs
    draw: Any
    shapes: tuple
    #: "normal", "ids", or "padded": sequences with all-zero steps at the start, middle and end
    data: str = "normal"

    def build(self, K):
        inputs = [K.Input(shape) for shape in self.shapes]
        return K.Model(inputs, self.draw(K, K.layers, *inputs))

    def inputs(self):
        if self.data == "ids":
            return [integers(6, ROWS, *shape) + np.eye(1, shape[0], 2, int)[0] for shape in self.shapes]
        arrays = [normal(ROWS, *shape, seed=index) for index, shape in enumerate(self.shapes)]
        for index, x in enumerate(arrays):
            if self.data == "padded" and x.ndim > 2:
                padding = integers(3, *x.shape[:2], seed=index) == 0
                padding[:, 2] = False
                x[padding] = 0
        return arrays


def one(name, shape, *args, **kwargs):
    """One layer behind a Dense, so that its input's gradient is tested too."""
    return Case(lambda K, L, x: getattr(L, name)(*args, **kwargs)(L.Dense(shape[-1])(x)), (shape,))


def several(shape, *layers):
    """Each (name, *args, kwargs) on the same input, since each model costs Keras a compilation."""

    def draw(K, L, x):
        h = L.Dense(shape[-1])(x)
        return tree.leaves([getattr(L, name)(*args, **kwargs)(h) for name, *args, kwargs in layers])

    return Case(draw, (shape,))


def masked(draw, *shapes):
    def with_masks(K, L, *xs):
        return draw(L, *(L.Dense(x.shape[-1])(L.Masking()(x) if len(x.shape) > 2 else x) for x in xs))

    return Case(with_masks, shapes or (SEQUENCE,), "padded")


def two(name, *shapes, **kwargs):
    return Case(lambda K, L, *xs: getattr(L, name)(**kwargs)([L.Dense(x.shape[-1])(x) for x in xs]), shapes)


def attention(call=lambda q, v: ((q, v), {}), **kwargs):
    def draw(K, L, q, v):
        args, named = call(L.Dense(5)(q), L.Dense(4)(v))
        return L.MultiHeadAttention(**{"num_heads": 2, "key_dim": 3} | kwargs)(*args, **named)

    return Case(draw, (SEQUENCE, (6, 4)))


def from_states(name):
    def draw(K, L, x, *states):
        # Keras ignores the input's own mask when there is an initial state, so it is passed by hand.
        options = {"initial_state": [L.Dense(4)(state) for state in states], "mask": K.ops.any(x, axis=-1)}
        return getattr(L, name)(4, return_sequences=True, return_state=True)(x, **options)

    return Case(draw, (SEQUENCE, *[(4,)] * (1 + (name == "LSTM"))), "padded")


def plain_attention(L, q, v):
    return [
        L.Attention()([q, v]),
        L.Attention(True, "concat")([v, v, L.Dense(5)(v)], use_causal_mask=True),
        *L.Attention(True)([q, q], use_causal_mask=True, return_attention_scores=True),
        L.AdditiveAttention()([q, L.Dense(3)(v), v]),
        L.AdditiveAttention(False)([q, v]),
    ]


def attention_variants(K, L, q, v):
    q, v = L.Dense(5)(q), L.Dense(5)(v)
    return [
        *L.GroupQueryAttention(3, 4, 2)(q, v, return_attention_scores=True),
        L.GroupQueryAttention(2, 3, 1, use_bias=False, use_gate=True, sliding_window=3)(q, q, use_causal_mask=True),
        L.MultiHeadAttention(2, 3, use_gate=True, sliding_window=2)(q, q),
    ]


def attention_over_axes(K, L, q, v):
    q, v = L.Dense(3)(q), L.Dense(2)(v)
    return [
        *L.MultiHeadAttention(2, 3)(q, v, return_attention_scores=True),
        *L.MultiHeadAttention(2, 3, attention_axes=(3, 1), output_shape=(2, 2))(q, v, return_attention_scores=True),
        L.MultiHeadAttention(2, 3, attention_axes=1)(q, q, use_causal_mask=True),
    ]


def reversible(K, L, ids):
    tied = L.ReversibleEmbedding(7, 3, mask_zero=True)
    free = L.ReversibleEmbedding(7, 3, False, logit_soft_cap=0.1)
    return [tied(L.GRU(3)(tied(ids)), reverse=True), free(free(ids), reverse=True)]


def spectral(K, L, x):
    h = L.SpectralNormalization(L.Conv1D(4, 2), 2)(L.Dense(5)(x))
    return L.SpectralNormalization(L.Dense(3))(h)


def regularized(K, L, x):
    R = K.regularizers
    hidden = L.Dense(4, kernel_regularizer=R.L1(0.02), bias_regularizer="l2", activity_regularizer=R.L2(0.03))
    return L.Dense(3, kernel_regularizer=R.L1L2(0.01, 0.05))(hidden(x))


def operators(K, L, x):
    h = L.Dense(6)(x)
    gate = K.ops.sigmoid(h[:, :1, ::-1]) * 2 - 1 / (1 + h[:, -1:] ** 2)
    return K.ops.concatenate(
        [-h[:, 1:8:3] * gate, K.ops.mean(abs(h), axis=1, keepdims=True) @ np.eye(6, dtype="f4")], 1
    )


ACTIVATIONS = "relu leaky_relu elu selu gelu silu sigmoid tanh softplus softmax log_softmax exponential linear"
RECURRENT = "SimpleRNN", "LSTM", "GRU"

WITH_KERAS = {
    "Dense": one("Dense", VECTOR, 5, "relu"),
    "Dense rank 4": one("Dense", IMAGE, 2, use_bias=False),
    "Dense regularized": Case(regularized, (VECTOR,)),
    "operators": Case(operators, (SEQUENCE,)),
    **{f"Activation {name}": one("Activation", SEQUENCE, name) for name in ACTIVATIONS.split()},
    "ReLU": one("ReLU", VECTOR),
    "ReLU shaped": one("ReLU", VECTOR, max_value=1.0, negative_slope=0.1, threshold=0.3),
    "LeakyReLU": one("LeakyReLU", VECTOR),
    "ELU": one("ELU", VECTOR, 0.6),
    "Softmax": one("Softmax", SEQUENCE, axis=1),
    "Softmax axes": one("Softmax", IMAGE, axis=(1, 2)),
    "Identity": one("Identity", VECTOR),
    "Dropout off": one("Dropout", VECTOR, 0.0),
    "Flatten": one("Flatten", IMAGE),
    "Reshape": one("Reshape", IMAGE, (-1, 2, 3, 3, 2)),
    "Permute": one("Permute", IMAGE, (3, 1, 2)),
    "RepeatVector": one("RepeatVector", VECTOR, 3),
    "ZeroPadding1D": one("ZeroPadding1D", SEQUENCE, (1, 2)),
    "ZeroPadding2D": one("ZeroPadding2D", IMAGE, ((1, 0), (2, 3))),
    "UpSampling1D": one("UpSampling1D", SEQUENCE, 3),
    "UpSampling2D": one("UpSampling2D", IMAGE, (2, 3)),
    "UpSampling2D bilinear": one("UpSampling2D", IMAGE, (2, 3), interpolation="bilinear"),
    **{
        f"{name} {padding} {options}": one(name, shape, *sizes, padding=padding, **options)
        for name, shape, sizes in [
            ("Conv1D", SEQUENCE, (3, 4)),
            ("Conv2D", IMAGE, (5, (3, 2))),
            ("DepthwiseConv2D", IMAGE, ((2, 3),)),
            ("Conv1DTranspose", SEQUENCE, (3, 4)),
            ("Conv2DTranspose", IMAGE, (2, (3, 2))),
        ]
        for padding in ("valid", "same")
        for options in ({}, {"strides": 2}, {"strides": 5}, {"dilation_rate": 2})
    },
    "Conv1D causal": one("Conv1D", SEQUENCE, 3, 3, padding="causal", dilation_rate=2, activation="tanh"),
    "Conv1D causal strided": one("Conv1D", SEQUENCE, 3, 4, 2, "causal"),
    "Conv2D groups": one("Conv2D", (5, 6, 6), 4, 3, groups=2, activation="relu"),
    "Conv2D pointwise": one("Conv2D", IMAGE, 4, 1, use_bias=False),
    "DepthwiseConv2D multiplier": one("DepthwiseConv2D", IMAGE, 3, depth_multiplier=2, activation="relu"),
    **{
        f"Conv2DTranspose output_padding {padding}": one(
            "Conv2DTranspose", IMAGE, 2, (3, 4), 3, padding, output_padding=(1, 2)
        )
        for padding in ("valid", "same")
    },
    "Conv1DTranspose output_padding": one("Conv1DTranspose", SEQUENCE, 2, 4, 2, "same", output_padding=0),
    **{
        f"{kind}Pooling{rank} {options}": one(f"{kind}Pooling{rank}", shape, *options)
        for kind in ("Max", "Average")
        for rank, shape in (("1D", SEQUENCE), ("2D", IMAGE))
        for options in [(2,), (3, 2, "same"), (4, 1, "same")]
    },
    **{
        f"Global{kind}Pooling{rank}": one(f"Global{kind}Pooling{rank}", shape, keepdims=kind == "Max")
        for kind in ("Max", "Average")
        for rank, shape in (("1D", SEQUENCE), ("2D", IMAGE))
    },
    "GlobalAveragePooling1D masked": masked(lambda L, x: L.GlobalAveragePooling1D()(x)),
    "Masking": masked(lambda L, x: x),
    "Embedding": Case(lambda K, L, x: L.Embedding(7, 3)(x), ((5,),), "ids"),
    "Embedding mask_zero": Case(
        lambda K, L, x: L.LSTM(3, return_sequences=True)(L.Embedding(7, 3, mask_zero=True)(x)), ((5,),), "ids"
    ),
    **{name: one(name, SEQUENCE, 6) for name in RECURRENT},
    **{
        f"{name} backwards": one(name, SEQUENCE, 3, go_backwards=True, return_sequences=True, return_state=True)
        for name in RECURRENT
    },
    **{
        f"{name} masked": masked(lambda L, x, name=name: getattr(L, name)(4, return_sequences=True)(x))
        for name in RECURRENT
    },
    **{f"{name} initial_state": from_states(name) for name in RECURRENT},
    "LSTM activations": one("LSTM", SEQUENCE, 3, "relu", "tanh", use_bias=False),
    "GRU reset before": one("GRU", SEQUENCE, 3, reset_after=False),
    "GRU no bias": one("GRU", SEQUENCE, 3, use_bias=False),
    "GRU masked backwards": masked(lambda L, x: L.GRU(4, go_backwards=True)(x)),
    **{
        f"Bidirectional {mode}": masked(
            lambda L, x, mode=mode: L.Bidirectional(L.GRU(3, return_sequences=True), mode)(x)
        )
        for mode in ("concat", "sum", "mul", "ave", None)
    },
    "Bidirectional states": masked(lambda L, x: L.Bidirectional(L.LSTM(3, return_state=True))(x)),
    "Bidirectional own backward": masked(
        lambda L, x: L.Bidirectional(L.LSTM(3), backward_layer=L.GRU(2, go_backwards=True))(x)
    ),
    **{
        f"RNN {name}": masked(lambda L, x, name=name: L.RNN(getattr(L, f"{name}Cell")(4), True, True)(x))
        for name in RECURRENT
    },
    "RNN stacked": Case(
        lambda K, L, x: tree.leaves(L.RNN([L.LSTMCell(4), L.GRUCell(3)], True, True, True)(x)), (SEQUENCE,)
    ),
    "RNN bidirectional": masked(lambda L, x: L.Bidirectional(L.RNN(L.GRUCell(3, "relu"), True))(x)),
    "Lambda": Case(lambda K, L, x: L.Lambda(K.ops.softmax, arguments={"axis": 1})(L.Dense(3)(x)), (SEQUENCE,)),
    "TimeDistributed": masked(lambda L, x: L.TimeDistributed(L.Dense(3))(x)),
    "TimeDistributed Conv2D": Case(lambda K, L, x: L.TimeDistributed(L.Conv2D(2, 3))(L.Dense(2)(x)), ((3, 5, 4, 2),)),
    "TimeDistributed BatchNormalization": Case(
        lambda K, L, x: L.TimeDistributed(L.BatchNormalization())(x), (SEQUENCE,)
    ),
    "MultiHeadAttention cross": attention(),
    "MultiHeadAttention causal": attention(lambda q, v: ((q, q), {"use_causal_mask": True}), use_bias=False),
    "MultiHeadAttention scores": attention(
        lambda q, v: ((q, v, v * v), {"return_attention_scores": True}), value_dim=5, output_shape=(2, 3)
    ),
    "MultiHeadAttention attention_mask": attention(
        lambda q, v: ((q, v), {"attention_mask": q[:, :, :1] * 0 + np.tri(9, 6, dtype="f4") > 0})
    ),
    "MultiHeadAttention masked": masked(
        lambda L, q, v: L.GlobalAveragePooling1D()(L.MultiHeadAttention(2, 3)(q, v)), SEQUENCE, (6, 4)
    ),
    "MultiHeadAttention masked scores": masked(
        lambda L, x: L.MultiHeadAttention(2, 3)(x, x, return_attention_scores=True)[0]
    ),
    "BatchNormalization": one("BatchNormalization", VECTOR, momentum=0.8),
    "BatchNormalization image": one("BatchNormalization", IMAGE, axis=1, center=False),
    "BatchNormalization masked": masked(lambda L, x: L.BatchNormalization(momentum=0.5, scale=False)(x)),
    "LayerNormalization": one("LayerNormalization", SEQUENCE),
    "LayerNormalization axes": one("LayerNormalization", IMAGE, axis=(1, 3), center=False),
    "RMSNormalization": one("RMSNormalization", SEQUENCE),
    "GroupNormalization": one("GroupNormalization", (5, 4, 6), 2),
    "GroupNormalization instance": one("GroupNormalization", SEQUENCE, -1),
    "Normalization": one("Normalization", SEQUENCE),
    "Normalization given": one("Normalization", (3,), mean=[1, 2, 3], variance=[4, 0.5, 2], invert=True),
    "Rescaling": one("Rescaling", (3,), [0.5, 2, 1], -1),
    **{name: two(name, SEQUENCE, (9, 1), (5,)) for name in ("Add", "Multiply", "Average", "Maximum", "Minimum")},
    **{
        f"{name} masked": masked(lambda L, a, b, name=name: getattr(L, name)()([a, b]), SEQUENCE, SEQUENCE)
        for name in ("Add", "Multiply", "Maximum", "Concatenate")
    },
    "Subtract": two("Subtract", SEQUENCE, SEQUENCE),
    "Concatenate": two("Concatenate", SEQUENCE, (2, 5), axis=1),
    "Concatenate masked time": masked(lambda L, a, b: L.GRU(2)(L.Concatenate(axis=1)([a, b])), SEQUENCE, (4, 5)),
    "Dot": two("Dot", VECTOR, VECTOR, axes=1, normalize=True),
    "Dot matrices": two("Dot", SEQUENCE, (4, 9), axes=(1, 2)),
    "more on sequences": several(
        SEQUENCE,
        ("DepthwiseConv1D", 3, 2, "same", 2, {"activation": "tanh"}),
        ("SeparableConv1D", 3, 2, {"dilation_rate": 2, "depth_multiplier": 2, "pointwise_regularizer": "l2"}),
        ("Cropping1D", (2, 0), {}),
        ("AdaptiveMaxPooling1D", 4, {}),
        ("AdaptiveAveragePooling1D", 6, {}),
        ("UnitNormalization", {}),
        ("PReLU", {}),
    ),
    "more on images": several(
        IMAGE,
        ("SeparableConv2D", 4, (3, 2), 2, "same", {"activation": "relu", "use_bias": False}),
        ("Cropping2D", ((1, 2), (0, 3)), {}),
        ("AdaptiveMaxPooling2D", (4, 2), {}),
        ("AdaptiveAveragePooling2D", 3, {}),
        ("UnitNormalization", (1, 3), {}),
        ("PReLU", {"shared_axes": [1, 2]}),
        *(("UpSampling2D", (2, 3), {"interpolation": name}) for name in ("bicubic", "lanczos3", "lanczos5")),
    ),
    "convolutions of volumes": several(
        VOLUME,
        ("Conv3D", 3, (3, 2, 2), (2, 1, 2), "same", {"activation": "tanh"}),
        ("Conv3D", 4, 2, {"groups": 2, "dilation_rate": (2, 1, 2)}),
        ("Conv3DTranspose", 3, (3, 2, 2), (2, 3, 1), "same", {}),
        ("Conv3DTranspose", 2, 2, 3, {"output_padding": (0, 1, 2)}),
    ),
    "more on volumes": several(
        VOLUME,
        ("AveragePooling3D", 3, (2, 1, 2), "same", {}),
        ("GlobalAveragePooling3D", {"keepdims": True}),
        ("AdaptiveMaxPooling3D", 3, {}),
        ("AdaptiveAveragePooling3D", (2, 4, 4), {}),
        ("UpSampling3D", (2, 1, 3), {}),
        ("ZeroPadding3D", ((1, 0), (0, 2), (1, 1)), {}),
        ("Cropping3D", {}),
    ),
    "sequences with channels first": several(
        (4, 7),
        ("Conv1D", 3, 2, {"activation": "softmax", "padding": "causal"} | FIRST),
        ("SeparableConv1D", 3, 2, FIRST),
        ("Conv1DTranspose", 3, 2, 2, FIRST),
        ("AveragePooling1D", 2, FIRST),
        ("GlobalAveragePooling1D", {"keepdims": True} | FIRST),
        ("ZeroPadding1D", (1, 2), FIRST),
    ),
    "images with channels first": several(
        (3, 6, 5),
        ("Conv2D", 4, 3, 2, "same", FIRST),
        ("DepthwiseConv2D", 2, FIRST),
        ("MaxPooling2D", FIRST),
        ("GlobalMaxPooling2D", FIRST),
        ("AdaptiveAveragePooling2D", 2, FIRST),
        ("UpSampling2D", {"interpolation": "bilinear"} | FIRST),
        ("Cropping2D", (1, 2), FIRST),
        ("Flatten", FIRST),
    ),
    "volumes with channels first": several(
        (2, 3, 4, 5), ("Conv3D", 3, 2, FIRST), ("MaxPooling3D", FIRST), ("UpSampling3D", FIRST)
    ),
    "noise off": Case(
        lambda K, L, *xs: [
            L.GaussianNoise(0.0)(L.GaussianDropout(0.0)(L.AlphaDropout(0.0)(getattr(L, f"SpatialDropout{n}D")(0.0)(h))))
            for n, h in enumerate((L.Dense(2)(x) for x in xs), 1)
        ],
        ((5, 3), (5, 4, 3), VOLUME),
    ),
    "Attention": masked(plain_attention, SEQUENCE, (6, 5)),
    "MultiHeadAttention variants": Case(attention_variants, (SEQUENCE, (6, 4))),
    "MultiHeadAttention axes": Case(attention_over_axes, ((3, 4, 2, 3), (2, 4, 3, 2))),
    "ConvLSTM1D": several((4, 6, 2), ("ConvLSTM1D", 3, 2, 2, {"return_sequences": True, "return_state": True})),
    "ConvLSTM2D": several(
        (3, 2, 5, 4),
        ("ConvLSTM2D", 2, (3, 2), {"padding": "same", "dilation_rate": 2, "go_backwards": True}),
        ("ConvLSTM2D", 3, 2, {"return_sequences": True, "use_bias": False, "activation": "relu"} | FIRST),
    ),
    "ConvLSTM3D": one("ConvLSTM3D", (2, 3, 3, 4, 2), 2, 2),
    "EinsumDense": several(
        (4, 3, 5),
        ("EinsumDense", "abcd,cde->abe", (None, 6), "tanh", "e", {}),
        ("EinsumDense", "abcd,def->abecf", (4, 2, 3, 2), {"bias_axes": "be"}),
        ("EinsumDense", "...d,de->...e", 2, {"bias_axes": "e", "kernel_regularizer": "l2"}),
        ("EinsumDense", "ab...,bc->ac...", 2, {"bias_axes": "c"}),
    ),
    "STFTSpectrogram": several(
        (20, 2),
        *(("STFTSpectrogram", mode, 6, {}) for mode in ("magnitude", "imag", "stft")),
        ("STFTSpectrogram", "psd", 8, 3, 16, "hamming", True, "spectrum", "same", True, {}),
    ),
    "MelSpectrogram": one("MelSpectrogram", (40,), 16, 4, num_mel_bins=3, power_to_db=False, mag_exp=1.0),
    "LayerNormalization rms_scaling": one("LayerNormalization", IMAGE, (1, 3), scale=False, rms_scaling=True),
    "ReversibleEmbedding": Case(reversible, ((5,),), "ids"),
    "SpectralNormalization": Case(spectral, (SEQUENCE,)),
}

OUR_OWN = {
    "Dropout": one("Dropout", SEQUENCE, 0.4, (None, 1, None)),
    "ConvLSTM dropout": one("ConvLSTM1D", (3, 4, 2), 2, 2, dropout=0.3, recurrent_dropout=0.3),
    "LSTM dropout": one("LSTM", SEQUENCE, 3, dropout=0.3, recurrent_dropout=0.3),
    "GRU dropout": one("GRU", SEQUENCE, 3, dropout=0.3),
    "MultiHeadAttention rope": attention(key_dim=4, rope=True, dropout=0.2),
    "GatedDeltaNet": one("GatedDeltaNet", (19, 3), 2, 3),
    "GatedDeltaNet masked": masked(lambda L, x: L.GatedDeltaNet(1, 4, 3, 2)(x)),
    "PositionalEmbedding": one("PositionalEmbedding", SEQUENCE, 12),
    "TransformerBlock": one("TransformerBlock", (9, 6), 2),
    "TransformerBlock masked": masked(
        lambda L, x: L.TransformerBlock(2, 7, "gelu", "layer", True, True, 0.1)(x), (9, 8)
    ),
    **{
        f"SequencePooling {mode}": masked(lambda L, x, mode=mode: L.SequencePooling(mode)(x))
        for mode in ("mean", "max", "first", "last")
    },
}


def recorded(record, options):
    shape, merges = SHAPES[record.architecture], record.architecture == "merges"

    def draw(K, L, *xs):
        hs = [L.Dense(shape[-1])(x) for x in xs]
        return getattr(L, record.layer)(*record.arguments, **record.named, **options)(hs if merges else hs[0])

    return Case(draw, (shape,) * (1 + merges))


# Keras takes seconds to import, so its list of layers is read as text.
_IN_KERAS = (Path(importlib.util.find_spec("keras").origin).parent / "layers/__init__.py").read_text().split()
for _record in (record for record in RECORDS if record.architecture != "augmentations"):
    _is_random = "Dropout" in _record.layer or "Noise" in _record.layer
    for _options in [{}, *({key: value} for key, value in _record.options.items())]:
        _cases = WITH_KERAS if _record.layer in _IN_KERAS and not _is_random else OUR_OWN
        _cases[f"{_record.layer} record {_options}"] = recorded(_record, _options)

ALL = WITH_KERAS | OUR_OWN

#: The modules of `ggnet.layers` whose layers take strings or augment images, and have tests of their own.
TESTED_ELSEWHERE = "categories", "hashing", "images", "lookups", "vectorization"
_PUBLIC = {getattr(gg.layers, name) for name in gg.layers.__all__} - {gg.Layer, gg.layers.Wrapper}
_LAYERS = {cls for cls in _PUBLIC if isinstance(cls, type) and issubclass(cls, gg.Layer)}
#: Those that need a case.
CLASSES = {cls for cls in _LAYERS if cls.__module__.split(".")[2] not in TESTED_ELSEWHERE}
_ON_THE_HOST = "Hashing", "HashedCrossing", "IntegerLookup", "StringLookup", "TextVectorization"
#: Those that `diagnose` and the fuzzer must draw. RandAugment and AugMix only choose among other augmentations.
DRAWN = {cls.__name__ for cls in _LAYERS} - {*_ON_THE_HOST, "RandAugment", "AugMix"}


def covering(cases, layers_of=walk):
    """For the dearest tests: the names of enough cases to have each class of layer on each kind of data."""
    seen, chosen = set(), []
    for name, case in cases.items():
        uses = {(type(layer), case.data) for layer in layers_of(case.build(gg))}
        chosen += [name] * (not uses <= seen)
        seen |= uses
    return chosen


def matrices_of(model, *endings):
    """The names of the weights that can be quantized."""
    whole = tuple(cls for cls in CLASSES if cls.__name__.startswith(("ConvLSTM", "Einsum", "STFT")))
    skipped = tuple(path for layer, path in walk(model).items() if isinstance(layer, whole))
    names = [name for name in model.named_weights() if name.endswith(endings) and not name.startswith(skipped)]
    return [name for name in names if not name.endswith("reverse_embeddings")]
