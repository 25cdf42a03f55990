"""Layers, with Keras 3's names, arguments, defaults and weight layouts."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from ggnet.base import later, serializing
from ggnet.layers.activation import ELU, Activation, LeakyReLU, PReLU, ReLU, Softmax
from ggnet.layers.attention import MultiHeadAttention, TransformerBlock
from ggnet.layers.cells import GRUCell, LSTMCell, SimpleRNNCell, StackedRNNCells
from ggnet.layers.convolution import Conv1D, Conv1DTranspose, Conv2D, Conv2DTranspose, DepthwiseConv2D
from ggnet.layers.core import Dense, Dropout, Identity, Masking
from ggnet.layers.embedding import Embedding, PositionalEmbedding
from ggnet.layers.input import Input, InputLayer
from ggnet.layers.input_spec import InputSpec
from ggnet.layers.layer import Layer
from ggnet.layers.merging import (
    Add,
    Average,
    Concatenate,
    Dot,
    Maximum,
    Minimum,
    Multiply,
    Subtract,
    add,
    average,
    concatenate,
    dot,
    maximum,
    minimum,
    multiply,
    subtract,
)
from ggnet.layers.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    RMSNormalization,
    UnitNormalization,
)
from ggnet.layers.pooling import (
    AveragePooling1D,
    AveragePooling2D,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    MaxPooling1D,
    MaxPooling2D,
    SequencePooling,
)
from ggnet.layers.preprocessing import Normalization, Rescaling
from ggnet.layers.recurrent import GRU, LSTM, RNN, SimpleRNN
from ggnet.layers.reshaping import (
    Flatten,
    Permute,
    RepeatVector,
    Reshape,
    UpSampling1D,
    UpSampling2D,
    ZeroPadding1D,
    ZeroPadding2D,
)
from ggnet.layers.wrappers import Bidirectional, Lambda, TimeDistributed, Wrapper

Convolution1D, Convolution1DTranspose = Conv1D, Conv1DTranspose
Convolution2D, Convolution2DTranspose = Conv2D, Conv2DTranspose
MaxPool1D, MaxPool2D, AvgPool1D, AvgPool2D = MaxPooling1D, MaxPooling2D, AveragePooling1D, AveragePooling2D
GlobalMaxPool1D, GlobalMaxPool2D = GlobalMaxPooling1D, GlobalMaxPooling2D
GlobalAvgPool1D, GlobalAvgPool2D = GlobalAveragePooling1D, GlobalAveragePooling2D
serialize, deserialize = serializing.for_module("layer")

__all__ = [
    "ELU",
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "Add",
    "Average",
    "AveragePooling1D",
    "AveragePooling2D",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNormalization",
    "Bidirectional",
    "Concatenate",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Convolution1D",
    "Convolution1DTranspose",
    "Convolution2D",
    "Convolution2DTranspose",
    "Dense",
    "DepthwiseConv2D",
    "Dot",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",

    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "GroupNormalization",
    "Identity",
    "Input",
    "InputLayer",
    "InputSpec",
    "LSTMCell",
    "Lambda",
    "Layer",
    "LayerNormalization",
    "LeakyReLU",
    "Masking",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPooling1D",
    "MaxPooling2D",
    "Maximum",
    "Minimum",
    "MultiHeadAttention",
    "Multiply",
    "Normalization",
    "PReLU",
    "Permute",
    "PositionalEmbedding",
    "RMSNormalization",
    "ReLU",
    "RepeatVector",
    "Rescaling",
    "Reshape",
    "SequencePooling",
    "SimpleRNN",
    "SimpleRNNCell",
    "Softmax",
    "StackedRNNCells",
    "Subtract",
    "TimeDistributed",
    "TransformerBlock",
    "UnitNormalization",
    "UpSampling1D",
    "UpSampling2D",
    "Wrapper",
    "ZeroPadding1D",
    "ZeroPadding2D",
    "add",
    "average",
    "concatenate",
    "deserialize",
    "dot",
    "maximum",
    "minimum",
    "multiply",
    "serialize",
    "subtract",
]  # fmt: skip

# Last, since mypy sees no name after them until they are resolved.
if TYPE_CHECKING:
    from ggnet.layers.adaptive_pooling import *
    from ggnet.layers.categories import *
    from ggnet.layers.conv_lstm import *
    from ggnet.layers.cropping import *
    from ggnet.layers.delta_net import *
    from ggnet.layers.einsum_dense import *
    from ggnet.layers.grouped_attention import *
    from ggnet.layers.hashing import *
    from ggnet.layers.images import *
    from ggnet.layers.lookups import *
    from ggnet.layers.plain_attention import *
    from ggnet.layers.regularization import *
    from ggnet.layers.reversible import *
    from ggnet.layers.separable import *
    from ggnet.layers.spectral import *
    from ggnet.layers.spectrograms import *
    from ggnet.layers.vectorization import *
    from ggnet.layers.volumes import *

later.register("ggnet.layers.applied", "ggnet.layers.remat")
later.serve(
    globals(),
    "ggnet.layers.separable",
    "ggnet.layers.cropping",
    "ggnet.layers.regularization",
    "ggnet.layers.volumes",
    "ggnet.layers.plain_attention",
    "ggnet.layers.conv_lstm",
    "ggnet.layers.grouped_attention",
    "ggnet.layers.spectral",
    "ggnet.layers.reversible",
    "ggnet.layers.adaptive_pooling",
    "ggnet.layers.categories",
    "ggnet.layers.hashing",
    "ggnet.layers.lookups",
    "ggnet.layers.vectorization",
    "ggnet.layers.images",
    "ggnet.layers.einsum_dense",
    "ggnet.layers.spectrograms",
    "ggnet.layers.delta_net",
)
