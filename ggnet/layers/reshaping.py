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
    """All axes after the batch as one. The channels go last, whatever `data_format` is.

    Shapes:
        input: (batch, ...)
        output: (batch, the product of the other sizes)
    """

    data_format: DataFormat = None

    def call(self, inputs: Tensor) -> Tensor:
        return f.reshape(self._last(inputs) if inputs.ndim > 2 else inputs, (*inputs.shape[:1], -1))


class Reshape(Layer):
    """Gives each row another shape, with its values in the same order.

    Shapes:
        input: (batch, ...)
        output: (batch, target_shape...)

    Example:
        >>> L.Reshape((-1, 2))(np.ones((4, 6))).shape
        (4, 3, 2)
    """

    target_shape: Annotated[Shape, checks.sequence(checks.integer(-1))]
    """The new shape, without the batch. One size may be -1, for whatever is left."""

    def call(self, inputs: Tensor) -> Tensor:
        return f.reshape(inputs, inputs.shape[:1] + self.target_shape)


class Permute(Layer):
    """Reorders the axes after the batch.

    Shapes:
        input: (batch, ...)
        output: the same sizes, in the order of `dims`
    """

    dims: Annotated[Shape, checks.sequence(checks.count)]
    """The input's axes in their new order, counting from 1: (2, 1) swaps time and features."""

    def call(self, inputs: Tensor) -> Tensor:
        if sorted(self.dims) != list(range(1, inputs.ndim)):
            raise ShapeError(f"dims={self.dims} must be an order of the axes from 1 to {inputs.ndim - 1}.")
        return f.transpose(inputs, (0, *self.dims))


class RepeatVector(Layer):
    """Repeats each row's vector, to make a sequence of it.

    Shapes:
        input: (batch, features)
        output: (batch, n, features)
    """

    n: Count
    """The number of copies."""

    def call(self, inputs: Tensor) -> Tensor:
        require_rank(inputs.shape, 2)
        return f.repeat(f.expand_dims(inputs, 1), self.n, 1)


before_and_after = checks.per_axis(2, checks.natural)


class ZeroPadding(Spatial):
    def _pad(self, inputs: Tensor, padding: Sequence[tuple[int, int]], stream: StreamState | None) -> Tensor:
        x = self._last(inputs, len(padding) + 2, stream)
        return self._restored(f.pad(x, [(0, 0), *padding, (0, 0)]))


class ZeroPadding1D(ZeroPadding):
    """Adds zeros before and after a sequence.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, channels)
    """

    padding: Annotated[Any, before_and_after] = 1
    """How many steps: a number for both ends, or (before, after)."""
    data_format: DataFormat = None

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pad(inputs, [self.padding], stream)


class ZeroPadding2D(ZeroPadding):
    """Adds zeros around an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, channels)
    """

    padding: Annotated[Any, checks.per_axis(2, before_and_after)] = (1, 1)
    """How many on each side: a number, (rows, columns), or ((top, bottom), (left, right))."""
    data_format: DataFormat = None

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._pad(inputs, self.padding, stream)


class UpSampling1D(Layer):
    """Lengthens a sequence by repeating each step.

    Shapes:
        input: (batch, time, features)
        output: (batch, time · size, features)
    """

    size: Count = 2
    """How often each step appears."""

    def call(self, inputs: Tensor) -> Tensor:
        require_rank(inputs.shape, 3)
        return f.repeat(inputs, self.size, 1)


class UpSampling2D(Spatial):
    """Enlarges an image by whole factors.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, channels)
    """

    size: Sizes2D = (2, 2)
    """The factor: a number, or (rows, columns)."""
    data_format: DataFormat = None
    interpolation: Annotated[str, checks.one_of("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")] = "nearest"
    """"nearest", which repeats pixels, "bilinear", "bicubic", "lanczos3" or "lanczos5"."""

    def call(self, inputs: Tensor) -> Tensor:
        x = self._last(inputs, 4)
        for axis, factor in enumerate(self.size, 1):
            is_repeated = self.interpolation == "nearest"
            x = f.repeat(x, factor, axis) if is_repeated else resampling.enlarged(x, axis, factor, self.interpolation)
        return self._restored(x)
