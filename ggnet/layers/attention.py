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
    """Scaled dot-product attention with several heads, called as `layer(query, value, key=None)`.

    Without a `key`, the value is the key too. A call also takes `use_causal_mask=True`, which hides later steps; an
    `attention_mask`, true where a query may see a key; and `return_attention_scores=True`, for `(output, scores)`.
    Padded steps are left out. A query that may attend to nothing gives the output's bias.

    Overriding Keras's private `_compute_attention` raises.

    Shapes:
        query: (batch, queries, features); more axes may stand before the features
        value, key: (batch, keys, features), each with its own width
        attention_mask: (batch, queries, keys), or with the heads after the batch
        output: the query's shape, or with `output_shape` for its features
        scores: (batch, num_heads, queries, keys)
        weights: `query/kernel` and `key/kernel` (features, num_heads, key_dim), `value/kernel` (features, num_heads,
            value_dim), `attention_output/kernel` (num_heads, value_dim, output features), and a `bias` for each

    Example:
        >>> query, value = np.ones((1, 5, 8)), np.ones((1, 7, 8))
        >>> output, scores = L.MultiHeadAttention(2, 4)(query, value, return_attention_scores=True)
        >>> output.shape, scores.shape
        ((1, 5, 8), (1, 2, 5, 7))
    """

    num_heads: Count
    """The number of heads."""
    key_dim: Count
    """The width of each head's queries and keys."""
    value_dim: OptionalCount = None
    """The width of each head's values. None is `key_dim`."""
    dropout: Rate = 0.0
    use_bias: Flag = True
    output_shape: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.count))] = None
    """The size, or the sizes, of the output's features. None is the query's width."""
    attention_axes: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.integer()))] = None
    """The axes to attend over. None is all between the batch and the features."""
    _: KW_ONLY
    rope: Flag = False
    """Whether queries and keys are rotated by their positions, with base 10,000. Feature `i` pairs with `i + key_dim /
    2`, so `key_dim` must be even. Keras lacks it."""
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

    That is `h = x + attention(attention_norm(x))`, then `h + ff_out(ff_in(ff_norm(h)))`. Attention leaves padded steps
    out. Keras lacks this layer.

    Shapes:
        input: (batch, time, width)
        output: the same
        weights: those of the five parts, by names such as `attention/query/kernel` and `ff_in/kernel` (width, ff_dim)

    Example:
        >>> L.TransformerBlock(2, causal=True, rope=True)(np.ones((1, 5, 8))).shape
        (1, 5, 8)
    """

    num_heads: Count
    """The number of heads. It must divide the width."""
    ff_dim: OptionalCount = None
    """The inner width of the feed-forward network. None is four times the input's."""
    activation: ActivationLike = "silu"
    """That of `ff_in`: a name or a function."""
    norm: Annotated[str, checks.one_of("rms", "layer")] = "rms"
    """"rms" for `RMSNormalization`, or "layer" for `LayerNormalization`."""
    causal: Flag = False
    """Whether a step sees only itself and those before it."""
    rope: Flag = False
    """Whether queries and keys are rotated by their positions. Each head's width must then be even."""
    dropout: Rate = 0.0
    """In training, the rate of dropout on the attention weights and on both branches."""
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
