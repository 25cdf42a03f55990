"""Attention and the transformer block."""

import functools
import math
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet import initializers
from ggnet.base import checks
from ggnet.base.checks import Count, Flag, OptionalCount, Rate, Seed
from ggnet.base.configurable import fields_of
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.matrices import Matrix, note_inputs
from ggnet.graph.noise import dropout_mask
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.activation import ActivationLike
from ggnet.layers.core import Affine, Dense, Dropout
from ggnet.layers.layer import Layer
from ggnet.layers.normalization import LayerNormalization, RMSNormalization
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.stream_state import StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

_sizes = checks.sequence(checks.count)


class _Projection(Affine):
    """A Dense whose input or output features span several axes."""

    features_in: Annotated[Shape, _sizes]
    features_out: Annotated[Shape, _sizes]

    def build(self, input_shape: Any = None) -> None:
        def as_matrix(shape: Shape, dtype: Any = None) -> Array:
            # So that the fans are those of the product.
            sizes = math.prod(self.features_in), math.prod(self.features_out)
            return np.reshape(initializers.get(self.kernel_initializer)(sizes, dtype=dtype), shape)

        shape = self.features_in + self.features_out
        self.kernel = self.add_weight(
            shape, as_matrix, regularizer=self.kernel_regularizer, constraint=self.kernel_constraint, name="kernel"
        )
        self._add_bias(*self.features_out)

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_first(weight.shape, len(self.features_in)) if weight.name == "kernel" else None

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        kernel = f.reshape(self.kernel, (math.prod(self.features_in), -1))
        note_inputs(self.kernel, lambda: (f.reshape(inputs, (*inputs.shape[:2], -1)), mask))
        bias = None if self.bias is None else f.reshape(self.bias, -1)
        y = nn.dense(f.reshape(inputs, (-1, kernel.shape[0])), kernel, bias)
        return f.reshape(y, inputs.shape[:2] + self.features_out)


class MultiHeadAttention(Affine):
    """Attention over (batch, time, features), called as `layer(query, value, key=None)`.

    `rope=True` rotates queries and keys by their positions. A query that may attend to nothing
    gives the output's bias.
    """

    num_heads: Count
    key_dim: Count
    value_dim: OptionalCount = None
    dropout: Rate = 0.0
    _: KW_ONLY
    output_shape: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.count))] = None
    rope: Flag = False
    seed: Seed = None
    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope and self.key_dim % 2:
            raise ArgumentError(
                f"{title_of(self)}: `rope` rotates pairs of features, so key_dim={self.key_dim} must be even."
            )

    def build(self, query_shape: OpenShape, value_shape: Any, key_shape: Any = None) -> None:  # type: ignore[override]
        def projection(name: str, features_in: Shape, features_out: Shape) -> _Projection:
            shared = fields_of(Affine).keys() - fields_of(Layer).keys()
            layer = _Projection(features_in, features_out, name=name, **{key: getattr(self, key) for key in shared})
            layer.build()
            return layer

        query, value, key = (
            feature_count(shape or (), 3) for shape in (query_shape, value_shape, key_shape or value_shape)
        )
        keys, values = (self.num_heads, self.key_dim), (self.num_heads, self.value_dim or self.key_dim)
        output = self.output_shape or query
        self.query_dense = projection("query", (query,), keys)
        self.key_dense = projection("key", (key,), keys)
        self.value_dense = projection("value", (value,), values)
        self.output_dense = projection("attention_output", values, output if isinstance(output, tuple) else (output,))

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: bool = False,
        use_causal_mask: bool = False,
        stream: StreamState | None = None,
    ) -> Any:
        value = as_tensor(value)
        key = value if key is None else as_tensor(key)
        for name, flag in (("use_causal_mask", use_causal_mask), ("return_attention_scores", return_attention_scores)):
            checks.checked(title_of(self), name, flag, checks.flag)
        if query.shape[0] != value.shape[0] or key.shape[:2] != value.shape[:2]:
            raise ShapeError("The query, value and key need the same batch, and the last two the same length.")
        if stream and not (use_causal_mask and key.shape[1] == query.shape[1]):
            stream.refuse("its attention is not causal over one sequence, so a step needs later ones")
        if stream and (attention_mask is not None or return_attention_scores):
            stream.refuse("`attention_mask` and the attention scores span the whole sequence")
        padding = [f.not_equal(mask, 0) for mask in (value_mask, key_mask) if mask is not None]
        real_keys = functools.reduce(f.multiply, padding) if padding else None
        q = self._heads(self.query_dense, query, query_mask)
        k, v = self._heads(self.key_dense, key, real_keys), self._heads(self.value_dense, value, real_keys)
        if self.rope:
            q, k = self._rotate(q, stream), self._rotate(k, stream)
        if stream:
            k, v = stream._with_cache("keys", k, 2), stream._with_cache("values", v, 2)
            if real_keys is not None:
                real_keys = stream._with_cache("real_keys", f.broadcast_to(real_keys, key.shape[:2]), 1)

        shape = (*q.shape[:3], k.shape[2])
        masks = [f.expand_dims(mask, (1, 3)) for mask in [query_mask] if mask is not None]
        masks += [f.expand_dims(mask, (1, 2)) for mask in [real_keys] if mask is not None]
        if attention_mask is not None:
            explicit = f.not_equal(attention_mask, 0)
            masks.append(f.expand_dims(explicit, 1) if explicit.ndim == 3 else explicit)
        for mask in masks:
            f.broadcast_to(mask, shape)  # raises unless it fits the scores
        places = (stream.positions() if stream else f.arange(shape[2])) if use_causal_mask else None

        scoring = self.key_dim**-0.5, masks, places
        dropout = dropout_mask(shape, self.dropout, self.seed) if training and self.dropout else None
        output = self.output_dense(f.swapaxes(nn.attend(q, k, v, *scoring, dropout), 1, 2), mask=query_mask)
        return (output, nn.attention_scores(q, k, *scoring)) if return_attention_scores else output

    @staticmethod
    def _rotate(x: Tensor, stream: StreamState | None) -> Tensor:
        sizes = x.shape[2], x.shape[3] // 2
        table = (
            stream._feed((2, *sizes), lambda seen: nn.rotations(seen, *sizes)) if stream else nn.rotations(0, *sizes)
        )
        return nn.rotate_positions(x, table)

    @staticmethod
    def _heads(projection: _Projection, x: Tensor, mask: Any) -> Tensor:
        require_features(x, projection.features_in[0], 3)
        return f.swapaxes(projection(x, mask=mask), 1, 2)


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
