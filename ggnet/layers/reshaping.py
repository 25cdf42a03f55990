"""Layers that move values without changing them, and upsampling."""

from collections.abc import Sequence
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Count
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import resampling
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import require_rank
from ggnet.layers.spatial import DataFormat, Sizes2D, Spatial
from ggnet.layers.stream_state import StreamState


class Flatten(Spatial):
    """All axes after the batch as one. The channels go last, whatever `data_format` is."""

    data_format: DataFormat = None

    def call(self, inputs: Tensor) -> Tensor:
        return f.reshape(self._last(inputs) if inputs.ndim > 2 else inputs, (*inputs.shape[:1], -1))


class Reshape(Layer):
    """Each row in `target_shape`, where one size may be -1."""

    target_shape: Annotated[Shape, checks.sequence(checks.integer(-1))]

    def call(self, inputs: Tensor) -> Tensor:
        return f.reshape(inputs, inputs.shape[:1] + self.target_shape)


class Permute(Layer):
    """Reorders the axes after the batch, which count from 1."""

    dims: Annotated[Shape, checks.sequence(checks.count)]

    def call(self, inputs: Tensor) -> Tensor:
        if sorted(self.dims) != list(range(1, inputs.ndim)):
            raise ShapeError(f"dims={self.dims} must be an order of the axes from 1 to {inputs.ndim - 1}.")
        return f.transpose(inputs, (0, *self.dims))


class RepeatVector(Layer):
    """(batch, features) to (batch, n, features)."""

    n: Count

    def call(self, inputs: Tensor) -> Tensor:
        require_rank(inputs.shape, 2)
        return f.repeat(f.expand_dims(inputs, 1), self.n, 1)


before_and_after = checks.per_axis(2, checks.natural)


class ZeroPadding(Spatial):
    def _pad(self, inputs: Tensor, padding: Sequence[tuple[int, int]], stream: StreamState | None) -> Tensor:
        x = self._last(inputs, len(padding) + 2, stream)
        return self._restored(f.pad(x, [(0, 0), *padding, (0, 0)]))


class ZeroPadding1D(ZeroPadding):
    """Zeros before and after a sequence: a number, or (before, after)."""

    padding: Annotated[Any, before_and_after] = 1
    data_format: DataFormat = None

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pad(inputs, [self.padding], stream)


class ZeroPadding2D(ZeroPadding):
    """Zeros around an image: a number, (rows, columns), or ((top, bottom), (left, right))."""

    padding: Annotated[Any, checks.per_axis(2, before_and_after)] = (1, 1)
    data_format: DataFormat = None

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pad(inputs, self.padding, stream)


class UpSampling1D(Layer):
    """Repeats each step `size` times."""

    size: Count = 2

    def call(self, inputs: Tensor) -> Tensor:
        require_rank(inputs.shape, 3)
        return f.repeat(inputs, self.size, 1)


class UpSampling2D(Spatial):
    """Enlarges an image by whole factors."""

    size: Sizes2D = (2, 2)
    data_format: DataFormat = None
    interpolation: Annotated[str, checks.one_of("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")] = "nearest"

    def call(self, inputs: Tensor) -> Tensor:
        x = self._last(inputs, 4)
        for axis, factor in enumerate(self.size, 1):
            is_repeated = self.interpolation == "nearest"
            x = f.repeat(x, factor, axis) if is_repeated else resampling.enlarged(x, axis, factor, self.interpolation)
        return self._restored(x)
