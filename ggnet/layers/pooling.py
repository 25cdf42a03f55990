"""Pooling over windows, whole images and masked sequences."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag
from ggnet.graph import functions as f
from ggnet.graph import nn, sliding
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import require_rank
from ggnet.layers.spatial import DataFormat, PaddingMode, Sizes1D, Sizes2D, Spatial
from ggnet.layers.stream_state import StreamState


class Pooling(Spatial):
    pool_size: Sizes2D
    """The size of the window: a number, or one for each axis that it slides along."""
    strides: Annotated[Shape | None, checks.optional(checks.per_axis(2, checks.count))] = None
    """How far the window moves at a time: a number, or one for each axis. None is `pool_size`."""
    padding: PaddingMode = "valid"
    """"valid" keeps the window inside the input. With "same", a size n becomes `ceil(n / strides)`."""
    data_format: DataFormat = None

    def _pool(self, pool: Callable[..., Tensor], inputs: Tensor, stream: StreamState | None) -> Tensor:
        x = self._last(inputs, len(self.pool_size) + 2, stream)
        window = sliding.window_of(self.pool_size, self.strides or self.pool_size)
        margins = nn.window_padding(self.padding, sliding.image_size(x), window)
        return self._restored(sliding.pooled(pool, x, window, margins))


class _Pooling1D(Pooling):
    pool_size: Sizes1D
    strides: Annotated[Shape | None, checks.optional(checks.per_axis(1, checks.count))] = None


class MaxPooling1D(_Pooling1D):
    """The maximum of each window of a sequence.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, channels)
    """

    pool_size: Sizes1D = (2,)

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pool(nn.max_pool, inputs, stream)


class MaxPooling2D(Pooling):
    """The maximum of each window of an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, channels)
    """

    pool_size: Sizes2D = (2, 2)

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pool(nn.max_pool, inputs, stream)


class AveragePooling1D(_Pooling1D):
    """The mean of each window of a sequence, not counting what `padding` adds.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, channels)
    """

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pool(nn.average_pool, inputs, stream)


class AveragePooling2D(Pooling):
    """The mean of each window of an image, not counting what `padding` adds.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, channels)
    """

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pool(nn.average_pool, inputs, stream)


class GlobalPooling(Spatial):
    data_format: DataFormat = None
    keepdims: Flag = False
    """Whether the pooled axes stay, with the size 1."""

    def _pool(self, reduce: Callable[..., Tensor], inputs: Tensor, rank: int) -> Tensor:
        return self._restored(reduce(self._last(inputs, rank), tuple(range(1, rank - 1)), self.keepdims))


class GlobalMaxPooling1D(GlobalPooling):
    """The maximum over time. As in Keras it ignores masks; `SequencePooling("max")` honours them.

    Shapes:
        input: (batch, time, channels)
        output: (batch, channels)
    """

    def call(self, inputs: Tensor) -> Tensor:
        return self._pool(f.max, inputs, 3)


class GlobalMaxPooling2D(GlobalPooling):
    """The maximum of each channel of an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, channels)
    """

    def call(self, inputs: Tensor) -> Tensor:
        return self._pool(f.max, inputs, 4)


class GlobalAveragePooling1D(GlobalPooling):
    """The mean over the steps that are not padding.

    Shapes:
        input: (batch, time, channels)
        output: (batch, channels)
    """

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        pooled = _pool_sequence("mean", self._last(inputs, 3), mask)
        return self._restored(f.expand_dims(pooled, 1)) if self.keepdims else pooled


class GlobalAveragePooling2D(GlobalPooling):
    """The mean of each channel of an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, channels)
    """

    def call(self, inputs: Tensor) -> Tensor:
        return self._pool(f.mean, inputs, 4)


class SequencePooling(Layer):
    """One vector from the steps that are not padding. A row with no such step gives zeros. Keras lacks it.

    Shapes:
        input: (batch, time, features)
        output: (batch, features)

    Example:
        >>> x, real = np.array([[[1.0], [5.0], [9.0]]]), np.array([[True, True, False]])
        >>> L.SequencePooling("last")(x, mask=real).tolist()
        [[5.0]]
    """

    mode: Annotated[str, checks.one_of("mean", "max", "first", "last")] = "mean"
    """The "mean", "max", "first" or "last" of those steps."""

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        return _pool_sequence(self.mode, inputs, mask)


def _pool_sequence(mode: str, x: Tensor, mask: Any) -> Tensor:
    require_rank(x.shape, 3)
    if mask is None:
        if mode in ("first", "last"):
            return f.get_item(x, (slice(None), 0 if mode == "first" else -1))
        return f.mean(x, 1) if mode == "mean" else f.max(x, 1)
    real = f.expand_dims(f.broadcast_to(mask, x.shape[:2]), -1)
    if mode == "mean":
        return f.divide_no_nan(f.sum(x * real, 1), f.sum(real, 1))
    if mode == "max":
        return f.multiply(f.max(x * real + (1 - real) * nn.LOWEST, 1), f.max(real, 1))
    ranks = real * np.arange(1, x.shape[1] + 1)[:: -1 if mode == "first" else 1, None]
    return f.sum(x * (real * f.equal(ranks, f.max(ranks, 1, True))), 1)
