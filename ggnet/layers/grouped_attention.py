"""Attention with fewer heads of keys than of queries."""

from ggnet.base.checks import Count, Flag, Rate
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Shape
from ggnet.layers.attending import Heads
from ggnet.layers.structure import title_of

__all__ = ["GroupQueryAttention"]


class GroupQueryAttention(Heads):
    """As `MultiHeadAttention`, and called like it, but neighbouring heads of queries share their keys and values.

    Shapes:
        query: (batch, queries, features)
        value, key: (batch, keys, features), each with its own width
        output: the query's shape
        weights: `query/kernel` (features, num_query_heads, head_dim), `key/kernel` and `value/kernel` (features,
            num_key_value_heads, head_dim), `attention_output/kernel` (num_query_heads, head_dim, features), and a
            `bias` for each
    """

    head_dim: Count
    """The width of each head."""
    num_query_heads: Count
    """The number of heads of queries."""
    num_key_value_heads: Count
    """The number of heads of keys and values. It must divide `num_query_heads`."""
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
