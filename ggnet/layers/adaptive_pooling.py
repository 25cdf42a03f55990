"""Pooling to a given size, whatever that of the input."""

from typing import Any, ClassVar

from ggnet.graph import nn, sliding
from ggnet.graph.tensor import Tensor
from ggnet.layers.spatial import DataFormat, Sizes1D, Sizes2D, Sizes3D, Spatial

__all__ = [
    "AdaptiveAveragePooling1D", "AdaptiveAveragePooling2D", "AdaptiveAveragePooling3D", "AdaptiveMaxPooling1D",
    "AdaptiveMaxPooling2D", "AdaptiveMaxPooling3D",
]  # fmt: skip


class _Adaptive(Spatial):
    output_size: Sizes2D
    """The size of the result, whatever that of the input: a number, or one for each pooled axis."""
    data_format: DataFormat = None
    _pool: ClassVar[Any]

    def call(self, inputs: Tensor) -> Tensor:
        x = self._last(inputs, len(self.output_size) + 2)
        return self._restored(sliding.pooled_to(self._pool, x, self.output_size))


class AdaptiveMaxPooling1D(_Adaptive):
    """The maxima of `output_size` windows that cover a sequence evenly.

    Shapes:
        input: (batch, time, channels)
        output: (batch, output_size, channels)
    """

    output_size: Sizes1D
    _pool = staticmethod(nn.max_pool)


class AdaptiveMaxPooling2D(_Adaptive):
    """The maxima of `output_size` windows that cover an image evenly.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, output_size..., channels)
    """

    output_size: Sizes2D
    _pool = staticmethod(nn.max_pool)


class AdaptiveMaxPooling3D(_Adaptive):
    """The maxima of `output_size` windows that cover a volume evenly.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, output_size..., channels)
    """

    output_size: Sizes3D
    _pool = staticmethod(nn.max_pool)


class AdaptiveAveragePooling1D(_Adaptive):
    """The means of `output_size` windows that cover a sequence evenly.

    Shapes:
        input: (batch, time, channels)
        output: (batch, output_size, channels)
    """

    output_size: Sizes1D
    _pool = staticmethod(nn.average_pool)


class AdaptiveAveragePooling2D(_Adaptive):
    """The means of `output_size` windows that cover an image evenly.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, output_size..., channels)
    """

    output_size: Sizes2D
    _pool = staticmethod(nn.average_pool)


class AdaptiveAveragePooling3D(_Adaptive):
    """The means of `output_size` windows that cover a volume evenly.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, output_size..., channels)
    """

    output_size: Sizes3D
    _pool = staticmethod(nn.average_pool)
