"""What convolution and pooling share: a sequence is handled as an image of height 1."""

from collections.abc import Callable
from typing import Annotated

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.stream_state import StreamState

Sizes1D = Annotated[Shape, checks.per_axis(1, checks.count)]
Sizes2D = Annotated[Shape, checks.per_axis(2, checks.count)]
PaddingMode = Annotated[str, checks.one_of("valid", "same")]


def window_of(*per_axis: Shape) -> Window:
    return Window(*((1, *sizes)[-2:] for sizes in per_axis))


def on_image(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    return compute(x) if x.ndim == 4 else f.squeeze(compute(f.expand_dims(x, 1)), 1)


def image_and_mask(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """`x` as an image, and its padding mask as (batch, height, width)."""
    mask = x.mask
    if mask is not None:
        mask = f.broadcast_to(f.reshape(mask, (*mask.shape, 1, 1)[: x.ndim - 1]), x.shape[:-1])
    if x.ndim == 4:
        return x, mask
    return f.expand_dims(x, 1), None if mask is None else f.expand_dims(mask, 1)


def image_size(x: Tensor) -> Shape:
    return (1, *x.shape[1:-1])[-2:]


def continued(stream: StreamState, x: Tensor, window: Window, mode: str, padding: Padding) -> tuple[Tensor, Padding]:
    """A chunk with the earlier steps that its windows need, which take the place of padding in time."""
    axis = 4 - x.ndim
    if mode == "same" and window.extent[axis] > 1:
        stream.refuse('with padding="same", a step needs later ones')
    x = stream._with_history(x, window.extent[axis], window.strides[axis], padding[axis][0])
    return x, [(0, 0) if index == axis else pair for index, pair in enumerate(padding)]
