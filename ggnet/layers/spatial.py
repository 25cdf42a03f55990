"""What the layers on sequences, images and volumes share. They compute with the channels last."""

from dataclasses import KW_ONLY
from typing import Annotated

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph import sliding
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import require_rank
from ggnet.layers.stream_state import StreamState
from ggnet.layers.symbolic import OpenShape

Sizes1D = Annotated[Shape, checks.per_axis(1, checks.count)]
Sizes2D = Annotated[Shape, checks.per_axis(2, checks.count)]
Sizes3D = Annotated[Shape, checks.per_axis(3, checks.count)]
PaddingMode = Annotated[str, sliding.padding_mode]
DataFormat = Annotated[str | None, sliding.data_format]


class Spatial(Layer):
    """The base of layers with a `data_format`."""

    _: KW_ONLY
    data_format: DataFormat = None

    @property
    def _channel_axis(self) -> int:
        return 1 if self.data_format == sliding.FIRST else -1

    def _last(self, x: Tensor, rank: int | None = None, stream: StreamState | None = None) -> Tensor:
        """`x` with its channels last. It must have `rank` axes."""
        require_rank(x.shape, rank)
        if stream and self.data_format == sliding.FIRST:
            stream.refuse("its channels are on axis 1, where a stream has its steps")
        return sliding.channels_last(x, self.data_format)

    def _last_shape(self, shape: OpenShape) -> OpenShape:
        return (*shape[:1], *shape[2:], *shape[1:2]) if self.data_format == sliding.FIRST else tuple(shape)

    def _restored(self, y: Tensor) -> Tensor:
        return sliding.restored(y, self.data_format)


def spread_mask(x: Tensor) -> Tensor | None:
    """The padding mask of `x`, with a value for each place on all axes but the last."""
    if x.mask is None:
        return None
    return f.broadcast_to(f.reshape(x.mask, (*x.mask.shape, *[1] * x.ndim)[: x.ndim - 1]), x.shape[:-1])


def continued(stream: StreamState, x: Tensor, window: Window, mode: str, padding: Padding) -> tuple[Tensor, Padding]:
    """A chunk with the earlier steps that its windows need, which take the place of padding in time."""
    axis = int(x.ndim == 3)
    if mode == "same" and window.extent[axis] > 1:
        stream.refuse('with padding="same", a step needs later ones')
    x = stream._with_history(x, window.extent[axis], window.strides[axis], padding[axis][0])
    return x, [(0, 0) if index == axis else pair for index, pair in enumerate(padding)]
