"""Attention with fewer heads of keys than of queries."""

from ggnet.base.checks import Count, Flag, Rate
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Shape
from ggnet.layers.attending import Heads
from ggnet.layers.structure import title_of

__all__ = ["GroupQueryAttention"]


class GroupQueryAttention(Heads):
    """As `MultiHeadAttention`, but neighbouring heads of queries share their keys and values."""

    head_dim: Count
    num_query_heads: Count
    num_key_value_heads: Count
    dropout: Rate = 0.0
    use_bias: Flag = True
    _projections = "_query_dense", "_key_dense", "_gate_dense", "_value_dense", "_output_dense"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_query_heads % self.num_key_value_heads:
            raise ArgumentError(
                f"{title_of(self)}: num_key_value_heads={self.num_key_value_heads} must divide "
                f"num_query_heads={self.num_query_heads}."
            )

    def _sizes(self, width: int) -> tuple[Shape, Shape, Shape, Shape]:
        shared = self.num_key_value_heads, self.head_dim
        return (self.num_query_heads, self.head_dim), shared, shared, (width,)
