"""Layers over (batch, depth, height, width, channels)."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.convolution import Convolution, Transposed
from ggnet.layers.pooling import GlobalPooling, Pooling
from ggnet.layers.reshaping import ZeroPadding, before_and_after
from ggnet.layers.spatial import DataFormat, PaddingMode, Sizes3D, Spatial
from ggnet.layers.stream_state import StreamState

__all__ = [
    "AveragePooling3D", "AvgPool3D", "Conv3D", "Conv3DTranspose", "Convolution3D", "Convolution3DTranspose",
    "GlobalAveragePooling3D", "GlobalAvgPool3D", "GlobalMaxPool3D", "GlobalMaxPooling3D", "MaxPool3D", "MaxPooling3D",
    "UpSampling3D", "ZeroPadding3D",
]  # fmt: skip


class Conv3D(Convolution):
    """Convolution over a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, filters)
        weights: `kernel` (kernel_size..., channels / groups, filters) and `bias` (filters,)
    """

    kernel_size: Sizes3D
    strides: Sizes3D = (1, 1, 1)
    padding: PaddingMode = "valid"
    _: KW_ONLY
    dilation_rate: Sizes3D = (1, 1, 1)


class Conv3DTranspose(Transposed):
    """The transpose of `Conv3D`: `strides` enlarges a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, filters)
        weights: `kernel` (kernel_size..., filters, channels) and `bias` (filters,)
    """

    kernel_size: Sizes3D
    strides: Sizes3D = (1, 1, 1)
    """The factor by which it enlarges: a number, or one for each axis."""
    padding: PaddingMode = "valid"
    """With "same", a size n becomes `n * strides`. "valid" adds as much as the window exceeds the stride."""
    _: KW_ONLY
    dilation_rate: Sizes3D = (1, 1, 1)
    output_padding: Annotated[Shape | None, checks.optional(checks.per_axis(3, checks.natural))] = None


class _Pooling3D(Pooling):
    pool_size: Sizes3D
    strides: Annotated[Shape | None, checks.optional(checks.per_axis(3, checks.count))] = None


class MaxPooling3D(_Pooling3D):
    """The maximum of each window of a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, channels)
    """

    pool_size: Sizes3D = (2, 2, 2)

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pool(nn.max_pool, inputs, stream)


class AveragePooling3D(_Pooling3D):
    """The mean of each window of a volume, not counting what `padding` adds.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, channels)
    """

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pool(nn.average_pool, inputs, stream)


class GlobalMaxPooling3D(GlobalPooling):
    """The maximum of each channel of a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, channels)
    """

    def call(self, inputs: Tensor) -> Tensor:
        return self._pool(f.max, inputs, 5)


class GlobalAveragePooling3D(GlobalPooling):
    """The mean of each channel of a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, channels)
    """

    def call(self, inputs: Tensor) -> Tensor:
        return self._pool(f.mean, inputs, 5)


class ZeroPadding3D(ZeroPadding):
    """Adds zeros around a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, channels)
    """

    padding: Annotated[Any, checks.per_axis(3, before_and_after)] = ((1, 1), (1, 1), (1, 1))
    """How many: a number, one for each axis, or a (before, after) pair for each."""
    data_format: DataFormat = None

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pad(inputs, self.padding, stream)


class UpSampling3D(Spatial):
    """Enlarges a volume by whole factors, repeating each cell.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, channels)
    """

    size: Sizes3D = (2, 2, 2)
    """The factor: a number, or one for each axis."""
    data_format: DataFormat = None

    def call(self, inputs: Tensor) -> Tensor:
        x = self._last(inputs, 5)
        for axis, factor in enumerate(self.size, 1):
            x = f.repeat(x, factor, axis)
        return self._restored(x)


Convolution3D, Convolution3DTranspose, MaxPool3D, AvgPool3D = Conv3D, Conv3DTranspose, MaxPooling3D, AveragePooling3D
GlobalMaxPool3D, GlobalAvgPool3D = GlobalMaxPooling3D, GlobalAveragePooling3D
