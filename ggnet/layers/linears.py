"""A layer's weights as the matrices that the C export stores and `BlockPruning` thins, and its sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable

if TYPE_CHECKING:
    from ggnet.layers.layer import Layer


class Linear(NamedTuple):
    """A weight, seen as (inputs, outputs)."""

    weight: Variable
    bias: Variable | None = None
    #: The end of its name, where a layer has two. The recurrent one has the second row of any bias with two.
    side: str = ""
    #: The weight's axes that are outputs: its last ones, or if negative, all but so many last ones.
    output_axes: int = 1
    #: For one that is never stored in blocks: what to call it.
    kind: str = ""

    @property
    def is_recurrent(self) -> bool:
        return self.side == "_recurrent"

    @property
    def is_transposed(self) -> bool:
        return self.output_axes < 0

    @property
    def shape(self) -> Shape:
        last = math.prod(self.weight.shape[-abs(self.output_axes) :])
        return (last, self.weight.size // last) if self.is_transposed else (self.weight.size // last, last)

    def read(self) -> Array:
        values = self.weight.numpy()
        return values.reshape(self.shape[::-1]).T if self.is_transposed else values.reshape(self.shape)

    def as_weight(self, matrix: Array) -> Array:
        return (matrix.T if self.is_transposed else matrix).reshape(self.weight.shape)


class Linears(NamedTuple):
    matrices: Sequence[Linear] = ()
    sizes: Mapping[str, int] = {}
    #: What Opus's own functions would not honour.
    unusual: str = ""


def linears_of(layer: "Layer") -> Linears:
    return layer._linears() if layer.built else Linears()
