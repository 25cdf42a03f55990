"""The layers that the architectures share."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, OptionalCount, OptionalPositive, Rate, Text
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.noise import dropout_mask
from ggnet.graph.primitives import with_mask
from ggnet.graph.recomputing import recomputed
from ggnet.graph.tensor import Tensor
from ggnet.graph.trace import is_compared
from ggnet.layers import Dense, Layer, RMSNormalization
from ggnet.layers.activation import activation_function
from ggnet.layers.shapes import feature_count
from ggnet.layers.stream_state import StreamState
from ggnet.layers.symbolic import OpenShape
from ggnet.pretrained.rope import Rope, a_rope

Part = Annotated[Layer, checks.instance_of(Layer, "a layer")]


def activated(name: str, x: Tensor) -> Tensor:
    return f.gelu(x, approximate=True) if name == "gelu_tanh" else activation_function(name)(x)


def built(layer: Any, width: int) -> Any:
    layer.build((None, None, width))
    return layer


def _dropped(x: Tensor, rate: float, by_row: bool = False) -> Tensor:
    return x * dropout_mask((x.shape[0], 1, 1) if by_row else x.shape, rate) if rate else x


class SelfAttention(Layer):
    """Neighbouring heads of queries may share their keys and values."""

    heads: Count
    head_width: Count
    _: KW_ONLY
    key_heads: OptionalCount = None
    causal: Flag = False
    use_bias: Flag = True
    output_bias: Flag = True
    rope: Annotated[Rope | None, checks.optional(a_rope)] = None
    #: With it, each head's queries and keys pass an RMS norm.
    norm_epsilon: OptionalPositive = None
    window: OptionalCount = None
    scale: OptionalPositive = None
    dropout: Rate = 0.0
    supports_masking = True

    def build(self, input_shape: OpenShape) -> None:
        width, shared = feature_count(input_shape, 3), self.key_heads or self.heads
        self.q_proj, self.k_proj, self.v_proj = (
            built(Dense(heads * self.head_width, use_bias=self.use_bias, name=f"{name}_proj"), width)
            for name, heads in zip("qkv", (self.heads, shared, shared), strict=True)
        )
        self.o_proj = built(Dense(width, use_bias=self.output_bias, name="o_proj"), self.q_proj.units)
        if self.norm_epsilon:
            self.q_norm, self.k_norm = (
                built(RMSNormalization(epsilon=self.norm_epsilon, name=f"{name}_norm"), self.head_width)
                for name in "qk"
            )

    def call(self, inputs: Tensor, mask: Any = None, training: bool = False, stream: StreamState | None = None) -> Any:
        (batch, length), width = inputs.shape[:2], self.head_width
        q, k, v = (
            f.reshape(one(inputs), (batch, length, -1, width)) for one in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.norm_epsilon:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope:
            frequencies = self.rope.frequencies(width)
            turns = stream.turns(frequencies) if stream else nn.turns(length, frequencies)
            table = f.expand_dims(turns * self.rope.gain, 2)
            q, k = nn.rotate_positions(q, table), nn.rotate_positions(k, table)
        places, real, window = f.arange(length), mask, self.window
        if stream:
            if not self.causal or mask is not None:
                stream.refuse("its attention is not causal, so a step needs later ones")
            k, v, real, places, window = stream.recalled(k, v, None, 1, window)
        # The queries of a group become more steps of one head, so that no key is repeated.
        shared, group = k.shape[2], self.heads // k.shape[2]
        q = f.reshape(f.swapaxes(f.reshape(q, (batch, length, shared, -1)), 1, 2), (batch, shared, -1, width))
        places = f.repeat(places, group)
        masks = [] if real is None else [f.expand_dims(f.not_equal(real, 0), (1, 2))]
        if window and (stream or window < length or is_compared()):
            masks.append(f.less(places[:, None] - f.arange(k.shape[1]), window))
        noise = dropout_mask((*q.shape[:3], k.shape[1]), self.dropout) if training and self.dropout else None
        scoring = self.scale or width**-0.5, masks, places if self.causal else None
        y = nn.attend(q, f.swapaxes(k, 1, 2), f.swapaxes(v, 1, 2), *scoring, noise)
        y = f.swapaxes(f.reshape(y, (batch, shared, length, -1)), 1, 2)
        return self.o_proj(with_mask(f.reshape(y, (batch, length, -1)), mask))


class FeedForward(Layer):
    units: Count
    activation: Text
    _: KW_ONLY
    gated: Flag = False
    use_bias: Flag = True
    supports_masking = True

    def build(self, input_shape: OpenShape) -> None:
        width = feature_count(input_shape, 3)
        if self.gated:
            self.gate_proj = built(Dense(self.units, use_bias=self.use_bias, name="gate_proj"), width)
        self.up_proj = built(Dense(self.units, use_bias=self.use_bias, name="up_proj"), width)
        self.down_proj = built(Dense(width, use_bias=self.use_bias, name="down_proj"), self.units)

    def call(self, inputs: Tensor) -> Any:
        gate, up = self.gate_proj(inputs) if self.gated else None, self.up_proj(inputs)
        hidden = activated(self.activation, up) if gate is None else activated(self.activation, gate) * up
        return self.down_proj(with_mask(hidden, inputs.mask))


class Block(Layer):
    """Attention and then a feed-forward network, each added to its input. Each has a norm before it, or after that."""

    attention_norm: Part
    attention: Part
    mlp_norm: Part
    mlp: Part
    _: KW_ONLY
    norm_first: Flag = True
    #: Of each one's result: its values, and whole rows.
    dropouts: Annotated[tuple[float, float], checks.per_axis(2, checks.rate)] = (0.0, 0.0)
    drop_path: Rate = 0.0
    layer_scale: Flag = False
    remat: Flag = False
    supports_masking = True

    def build(self, input_shape: OpenShape) -> None:
        for part in (self.attention_norm, self.attention, self.mlp_norm, self.mlp):
            part.build(input_shape)
        names = ("attention_scale", "mlp_scale") * self.layer_scale
        self._scales = [self.add_weight([feature_count(input_shape)], "ones", name=name) for name in names]

    def call(self, inputs: Tensor, training: bool = False) -> Any:
        return recomputed(self._both, inputs, training) if self.remat else self._both(inputs, training)

    def _both(self, x: Tensor, training: bool) -> Tensor:
        for number, (norm, part) in enumerate(((self.attention_norm, self.attention), (self.mlp_norm, self.mlp))):
            y = _dropped(part(norm(x) if self.norm_first else x), self.dropouts[number] * training)
            y = _dropped(y * self._scales[number] if self._scales else y, self.drop_path * training, by_row=True)
            x = with_mask(x + y, x.mask)
            x = x if self.norm_first else norm(x)
        return x


class Pool(Layer):
    """One vector for each sequence, without its padding. Several `modes` stand side by side."""

    modes: Annotated[tuple[str, ...], checks.sequence(checks.text)]
    MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        real = f.ones((*inputs.shape[:2], 1)) if mask is None else f.expand_dims(f.cast(mask, "float32"), -1)
        return f.concatenate([self._pooled(mode, inputs, real) for mode in self.modes], -1)

    @staticmethod
    def _pooled(mode: str, x: Tensor, real: Tensor) -> Any:
        places = real * np.arange(1, x.shape[1] + 1)[:, None]
        if mode in ("cls", "patches"):
            return x[:, 0] if mode == "cls" else f.mean(x[:, 1:], 1)
        if mode == "max":
            return f.max(f.where(real, x, -math.inf), 1)
        weights = {"weightedmean": places, "lasttoken": f.equal(places, f.max(places, 1, True)) * real}.get(mode, real)
        total = f.maximum(f.sum(weights, 1), 1e-9)
        return f.sum(x * weights, 1) / (f.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)

    def compute_mask(self, inputs: Any, mask: Any) -> None:
        """Each row is real."""


class Padding(Layer):
    """Marks the steps of the first input at which the second has the id `pad`."""

    pad: Annotated[int, checks.natural]
    _takes_list = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0]

    def compute_mask(self, inputs: list[Tensor], mask: Any) -> Tensor:
        return f.not_equal(inputs[1], self.pad)
