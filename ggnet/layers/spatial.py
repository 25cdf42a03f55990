"""What the layers on sequences, images and volumes share. They compute with the channels last."""

from dataclasses import KW_ONLY
from typing import Annotated

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph import sliding
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import require_rank
from ggnet.layers.stream_state import LeftToPlan, StreamState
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
    """"channels_last", which None also means, or "channels_first" for the channels right after the batch. That moves
    them last and back again, so it is never quicker."""

    @property
    def _channel_axis(self) -> int:
        return 1 if self.data_format == sliding.FIRST else -1

    def _last(self, x: Tensor, rank: int | None = None, stream: StreamState | None = None) -> Tensor:
        """`x` with its channels last. It must have `rank` axes. Subclasses may pass a `stream` on to `call`."""
        require_rank(x.shape, rank)
        if stream:
            raise LeftToPlan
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
