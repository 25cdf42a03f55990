"""Linear attention by the gated delta rule."""

from typing import Any, cast

import numpy as np

from ggnet import initializers
from ggnet.base.checks import Count, OptionalCount
from ggnet.errors import ArgumentError
from ggnet.graph import functions as f
from ggnet.graph.delta import gated_delta
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Array, Shape, Tensor
from ggnet.layers.core import Dense
from ggnet.layers.layer import Layer
from ggnet.layers.normalization import RMSNormalization
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.stream_state import StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

__all__ = ["GatedDeltaNet"]

_EPSILON = 1e-6


def _log_rates(shape: Shape, dtype: Any = None) -> Array:
    return np.log(initializers.RandomUniform(1, 16)(shape))


def _step_biases(shape: Shape, dtype: Any = None) -> Array:
    """Their softplus is log-uniform from 0.001 to 0.1, so the heads start with memories of many lengths."""
    return cast(Array, np.log(np.expm1(10 ** initializers.RandomUniform(-3, -1)(shape))))


class GatedDeltaNet(Layer):
    """Causal linear attention by the gated delta rule, with a memory of fixed size. Keras lacks it.

    It wraps `ops.gated_delta` in projections without biases. `q`, `k` and `v` pass a SiLU, `q` and `k` get the length
    1, and `q` is divided by √key_dim. `beta` is a sigmoid, and the decay is `exp(-exp(log_rate) * softplus(x @ W +
    step_bias))`. Each head's result is RMS-normalised and gated by a SiLU, and all are projected back to the input's
    width.

    A masked step leaves the memory alone. It has no convolution of its own: put a causal `Conv1D` before it for that.

    Shapes:
        input: (batch, time, features)
        output: the same
        memory: (batch, num_value_heads, value_dim, key_dim)
        weights: `log_rate` and `step_bias` (num_value_heads,), `norm/scale` (value_dim,), and the kernels of `query`,
            `key`, `value`, `decay`, `beta`, `gate` and `output`
    """

    num_heads: Count
    """The number of heads of queries and keys."""
    key_dim: Count
    """The width of each of those."""
    value_dim: OptionalCount = None
    """The width of each head of values. None is `key_dim`."""
    num_value_heads: OptionalCount = None
    """A multiple of `num_heads`. None is `num_heads`."""
    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.num_value_heads or 0) % self.num_heads:
            raise ArgumentError(
                f"{title_of(self)}: num_value_heads={self.num_value_heads} must be a multiple of "
                f"num_heads={self.num_heads}."
            )

    def build(self, input_shape: OpenShape) -> None:
        def projection(name: str, units: int, features: int, activation: str | None = None) -> Dense:
            layer = Dense(units, activation, use_bias=False, name=name)
            layer.build((None, features))
            return layer

        width, heads = feature_count(input_shape, 3), self.num_value_heads or self.num_heads
        keys, values = self.num_heads * self.key_dim, heads * (self.value_dim or self.key_dim)
        self.log_rate = self.add_weight((heads,), _log_rates, name="log_rate")
        self.step_bias = self.add_weight((heads,), _step_biases, name="step_bias")
        self.query_dense = projection("query", keys, width, "silu")
        self.key_dense = projection("key", keys, width, "silu")
        self.value_dense = projection("value", values, width, "silu")
        self.decay_dense = projection("decay", heads, width)
        self.beta_dense = projection("beta", heads, width, "sigmoid")
        self.gate_dense = projection("gate", values, width, "silu")
        self.norm = RMSNormalization(epsilon=_EPSILON, name="norm")
        self.norm.build((None, values // heads))
        self.output_dense = projection("output", width, values)

    def call(self, inputs: Tensor, mask: Any = None, stream: StreamState | None = None) -> Tensor:
        require_features(inputs, self.query_dense.kernel.shape[0], 3)
        steps, (heads,) = inputs.shape[:2], self.log_rate.shape

        def unit(x: Tensor) -> Tensor:
            x = f.reshape(x, (*steps, self.num_heads, -1))
            return f.multiply(x, f.rsqrt(f.sum(x * x, -1, True) + _EPSILON))

        q, k = unit(self.query_dense(inputs)) * self.key_dim**-0.5, unit(self.key_dense(inputs))
        v, beta = f.reshape(self.value_dense(inputs), (*steps, heads, -1)), self.beta_dense(inputs)
        forgetting = f.exp(self.log_rate) * f.softplus(self.decay_dense(inputs) + self.step_bias)
        if mask is not None:
            real = f.expand_dims(f.not_equal(mask, 0), -1)
            forgetting, beta = forgetting * real, beta * real
        memory = stream.state("memory", (steps[0], heads, v.shape[-1], self.key_dim)) if stream else None
        y, last = gated_delta(q, k, v, f.exp(-forgetting), beta, memory)
        if memory is not None:
            memory.assign(last)
        gated = f.reshape(self.norm(y), (*steps, -1)) * self.gate_dense(inputs)
        return cast(Tensor, self.output_dense(with_mask(gated, inputs.mask)))
