"""Layers that act in training only: noise, other kinds of dropout, and a penalty."""

import math
from typing import ClassVar

from ggnet import regularizers
from ggnet.base.checks import NonNegative, Rate, Seed
from ggnet.graph import functions as f
from ggnet.graph.draws import Draws
from ggnet.graph.noise import dropout_mask
from ggnet.graph.primitives import as_float
from ggnet.graph.tensor import Tensor
from ggnet.layers.core import Dropout
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import require_rank
from ggnet.layers.spatial import DataFormat, Spatial

__all__ = [
    "ActivityRegularization", "AlphaDropout", "GaussianDropout", "GaussianNoise", "SpatialDropout1D",
    "SpatialDropout2D", "SpatialDropout3D",
]  # fmt: skip

#: What SELU gives for minus infinity.
_SATURATED = -1.7580993408473766


class GaussianNoise(Layer):
    """In training, adds normal noise with a mean of 0.

    Shapes:
        input: any shape
        output: the same
    """

    stddev: NonNegative
    """The noise's standard deviation."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""
    supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not self.stddev:
            return inputs
        return f.add(inputs, Draws(self.seed).normal(inputs.shape, 0.0, self.stddev))


class GaussianDropout(Layer):
    """In training, multiplies by normal noise with the mean and the variance of a `Dropout`'s factors.

    Shapes:
        input: any shape
        output: the same
    """

    rate: Rate
    """At least 0, and below 1. The noise has the mean 1 and the variance `rate / (1 - rate)`."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""
    supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not self.rate:
            return inputs
        stddev = math.sqrt(self.rate / (1 - self.rate))
        return f.multiply(inputs, Draws(self.seed).normal(inputs.shape, 1.0, stddev))


class AlphaDropout(Dropout):
    """Dropout for SELU: it saturates the values that it drops, and keeps a mean of 0 and a variance of 1.

    Shapes:
        input: any shape
        output: the same
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not self.rate:
            return super().call(inputs)
        dropped = super().call(inputs - _SATURATED, True) + _SATURATED
        return f.multiply(dropped, math.sqrt((1 - self.rate) / (1 + self.rate * _SATURATED**2)))


def _without_channels(x: Tensor, axis: int, rate: float, seed: int | None) -> Tensor:
    shape = tuple(size if index in (0, axis % x.ndim) else 1 for index, size in enumerate(x.shape))
    return f.multiply(x, dropout_mask(shape, rate, seed))


class SpatialDropout1D(Layer):
    """In training, drops whole channels of a sequence, and scales up the rest.

    Shapes:
        input: (batch, time, channels)
        output: the same
    """

    rate: Rate
    """The chance that a channel is dropped: at least 0, and below 1."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""
    supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        require_rank(inputs.shape, 3)
        return _without_channels(inputs, -1, self.rate, self.seed) if training and self.rate else inputs


class _SpatialDropout(Spatial):
    rate: Rate
    """The chance that a channel is dropped: at least 0, and below 1."""
    data_format: DataFormat = None
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""
    supports_masking = True
    _rank: ClassVar[int]

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        require_rank(inputs.shape, self._rank)
        return _without_channels(inputs, self._channel_axis, self.rate, self.seed) if training and self.rate else inputs


class SpatialDropout2D(_SpatialDropout):
    """In training, drops whole channels of an image, and scales up the rest.

    Shapes:
        input: (batch, height, width, channels)
        output: the same
    """

    _rank = 4


class SpatialDropout3D(_SpatialDropout):
    """In training, drops whole channels of a volume, and scales up the rest.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: the same
    """

    _rank = 5


class ActivityRegularization(Layer):
    """Passes its input on, and adds its L1 and L2 penalties per row to the loss.

    Shapes:
        input: any shape
        output: the same
    """

    l1: NonNegative = 0.0
    """The factor of the sum of absolute values."""
    l2: NonNegative = 0.0
    """The factor of the sum of squares."""
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        self.add_loss(regularizers.L1L2(self.l1, self.l2)(as_float(inputs)) / (inputs.shape[0] if inputs.ndim else 1))
        return inputs
