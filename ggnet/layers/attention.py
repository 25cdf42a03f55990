"""Attention and the transformer block."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks, tree
from ggnet.base.checks import Count, Flag, OptionalCount, Rate
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.activation import ActivationLike
from ggnet.layers.attending import Heads
from ggnet.layers.attending import _Projection as _Projection  # older pickles look for it here
from ggnet.layers.core import Dense, Dropout
from ggnet.layers.layer import Layer
from ggnet.layers.normalization import LayerNormalization, RMSNormalization
from ggnet.layers.shapes import feature_count
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape


class MultiHeadAttention(Heads):
    """Attention over (batch, ..., features), called as `layer(query, value, key=None)`.

    `rope=True` rotates queries and keys by their positions. A query that may attend to nothing
    gives the output's bias.
    """

    num_heads: Count
    key_dim: Count
    value_dim: OptionalCount = None
    dropout: Rate = 0.0
    use_bias: Flag = True
    output_shape: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.count))] = None
    attention_axes: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.integer()))] = None
    _: KW_ONLY
    rope: Flag = False
    _projections = "query_dense", "key_dense", "_gate_dense", "value_dense", "output_dense"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope and self.key_dim % 2:
            raise ArgumentError(
                f"{title_of(self)}: `rope` rotates pairs of features, so key_dim={self.key_dim} must be even."
            )

    def _sizes(self, width: int) -> tuple[Shape, Shape, Shape, Shape]:
        keys, output = (self.num_heads, self.key_dim), self.output_shape or width
        return keys, keys, (self.num_heads, self.value_dim or self.key_dim), tuple(tree.leaves(output))


class TransformerBlock(Layer):
    """Pre-norm self-attention, then a pre-norm feed-forward network, each added to its input.

    Its width is its input's, and `ff_dim` defaults to four times that.
    """

    num_heads: Count
    ff_dim: OptionalCount = None
    activation: ActivationLike = "silu"
    norm: Annotated[str, checks.one_of("rms", "layer")] = "rms"
    causal: Flag = False
    rope: Flag = False
    dropout: Rate = 0.0
    supports_masking = True

    def build(self, input_shape: OpenShape) -> None:
        width = feature_count(input_shape, 3)
        if width % self.num_heads:
            raise ShapeError(f"num_heads={self.num_heads} does not divide its width of {width}.")
        if self.rope and width // self.num_heads % 2:
            raise ShapeError(
                f"`rope` needs an even width per head, but {self.num_heads} heads share a width of {width}."
            )
        norm = RMSNormalization if self.norm == "rms" else LayerNormalization
        self.attention_norm = norm(name="attention_norm")
        self.attention = MultiHeadAttention(
            self.num_heads, width // self.num_heads, dropout=self.dropout, rope=self.rope, name="attention"
        )
        self.ff_norm = norm(name="ff_norm")
        self.ff_in = Dense(self.ff_dim or 4 * width, self.activation, name="ff_in")
        self.ff_out = Dense(width, name="ff_out")
        self.residual_dropout = Dropout(self.dropout, name="dropout")
        self.attention.build(input_shape, input_shape)
        for layer in (self.attention_norm, self.ff_norm, self.ff_in):
            layer.build(input_shape)
        self.ff_out.build((None, self.ff_in.units))

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        h = self.attention_norm(inputs)
        attended = self.attention(h, h, query_mask=mask, value_mask=mask, use_causal_mask=self.causal)
        x = with_mask(inputs + self.residual_dropout(attended), mask)
        return f.add(x, self.residual_dropout(self.ff_out(self.ff_in(self.ff_norm(x)))))
