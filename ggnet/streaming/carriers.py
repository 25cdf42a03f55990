"""The calls of layers that carry a state of their own, which a stream makes again for each chunk length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ggnet.base import tree
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.tensor import Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, StreamState
from ggnet.streaming.clocks import Time


class Call(NamedTuple):
    """Of a layer that is given a `StreamState`. Its results are placeholders."""

    layer: Layer
    time: Time
    carried: Carried
    #: Its args and kwargs, in which each tensor is a `Given`. In `inputs`, any mask follows its tensor.
    arguments: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    scope: str
    training: bool | None

    def on(self, inputs: Sequence[Tensor], stream: StreamState) -> list[Tensor]:
        def given(leaf: Any) -> Any:
            if not isinstance(leaf, Given):
                return leaf
            return p.with_mask(inputs[leaf.number], inputs[leaf.number + 1] if leaf.has_mask else None)

        current, (args, kwargs) = trace.current(), tree.transform(given, self.arguments)
        current.training, current.is_in_layer = self.training, True
        with trace.scoped(self.scope):
            return with_masks(self.layer.call(*args, **kwargs | {"stream": stream}))


class Given:
    """A tensor's place among a call's inputs."""

    def __init__(self, number: int, has_mask: bool) -> None:
        self.number, self.has_mask = number, has_mask


def with_masks(values: Any) -> list[Tensor]:
    return [part for x in tree.leaves(values) if isinstance(x, Tensor) for part in (x, x.mask) if part is not None]
