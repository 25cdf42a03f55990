"""Layers that cut cells from the ends of axes."""

from collections.abc import Sequence
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.reshaping import before_and_after
from ggnet.layers.shapes import require_rank
from ggnet.layers.spatial import DataFormat, Spatial

__all__ = ["Cropping1D", "Cropping2D", "Cropping3D"]


def _cropped(x: Tensor, cropping: Sequence[tuple[int, int]]) -> Tensor:
    require_rank(x.shape, len(cropping) + 2)
    if any(sum(pair) >= size for pair, size in zip(cropping, x.shape[1:-1], strict=True)):
        raise ShapeError(f"Cropping {tuple(cropping)} leaves nothing of it.")
    return f.get_item(x, (slice(None), *(slice(before, -after or None) for before, after in cropping)))


class Cropping1D(Layer):
    """Cuts steps from the ends of a sequence.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, channels)
    """

    cropping: Annotated[Any, before_and_after] = (1, 1)
    """How many: a number for both ends, or (before, after)."""

    def call(self, inputs: Tensor) -> Tensor:
        return _cropped(inputs, [self.cropping])


class _Cropping(Spatial):
    cropping: Annotated[Any, None]
    data_format: DataFormat = None

    def call(self, inputs: Tensor) -> Tensor:
        return self._restored(_cropped(self._last(inputs), self.cropping))


class Cropping2D(_Cropping):
    """Cuts the edges of an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, channels)
    """

    cropping: Annotated[Any, checks.per_axis(2, before_and_after)] = ((0, 0), (0, 0))
    """How much of each: a number, (rows, columns), or ((top, bottom), (left, right))."""


class Cropping3D(_Cropping):
    """Cuts the edges of a volume.

    Shapes:
        input: (batch, depth, height, width, channels)
        output: (batch, new depth, new height, new width, channels)
    """

    cropping: Annotated[Any, checks.per_axis(3, before_and_after)] = ((1, 1), (1, 1), (1, 1))
    """How much of each: a number, one for each axis, or a (before, after) pair for each."""
