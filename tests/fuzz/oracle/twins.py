"""ggnet's own layers, and those that Keras runs only on TensorFlow, written from what the manual says of them."""

import functools
import string

import keras
import torch
from keras import layers
from keras.src.backend import get_keras_mask, set_keras_mask

from tests.fuzz.data import TOKENS
from tests.fuzz.oracle import shims


class _SameShape(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True

    def compute_output_shape(self, shape):
        return shape


class SequencePooling(layers.Layer):
    def __init__(self, mode, **options):
        super().__init__(**options)
        self.mode = mode

    def compute_output_shape(self, shape):
        return shape[0], shape[2]

    def call(self, x, mask=None):
        pool = {"mean": lambda y: y.mean(0), "max": lambda y: y.amax(0), "first": lambda y: y[0]}
        rows = x if mask is None else [row[real] for row, real in zip(x, mask.expand(x.shape[:2]), strict=True)]
        return torch.stack([pool.get(self.mode, lambda y: y[-1])(y) if len(y) else y.sum(0) for y in rows])


class PositionalEmbedding(_SameShape):
    def __init__(self, max_length=None, **options):
        super().__init__(**options)
        self.max_length = max_length

    def build(self, shape):
        self.table = self.add_weight((self.max_length or shape[1], shape[2]))

    def call(self, x):
        return x + self.table[: x.shape[1]]


def _rotated(x):
    """Features i and i + width / 2 are a complex number, which turns with the position."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None, None] / 10000 ** (torch.arange(half) / half)
    cos, sin, real, imaginary = angles.cos(), angles.sin(), x[..., :half], x[..., half:]
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


def _copy(x):
    set_keras_mask(y := x.clone(), get_keras_mask(x))
    return y


class MultiHeadAttention(layers.MultiHeadAttention):
    def __init__(self, *args, rope=False, **options):
        super().__init__(*args, **options)
        self.rope = rope

    @functools.wraps(layers.MultiHeadAttention.compute_output_spec)
    def compute_output_spec(self, query, value, *args, **options):
        """Keras declares as many keys as queries."""
        specs = super().compute_output_spec(query, value, *args, **options)
        if not isinstance(specs, tuple):
            return specs
        return specs[0], keras.KerasTensor((*specs[1].shape[:-1], value.shape[1]))

    @functools.wraps(layers.MultiHeadAttention.call)
    def call(self, query, value, key=None, **options):
        """Keras takes the masks off the tensors that it is given, which other layers may yet read."""
        query, value, key = (x if x is None else _copy(x) for x in (query, value, key))
        return super().call(query, value, key, **options)

    def _compute_attention(self, query, key, value, attention_mask, training, _):
        query, key = (_rotated(x) if self.rope else x for x in (query, key))
        # With its scores, Keras gives zeros for a query that has nothing to attend to.
        return super()._compute_attention(query, key, value, attention_mask, training, True)


class TransformerBlock(_SameShape):
    def __init__(
        self, num_heads, ff_dim=None, activation="silu", norm="rms", causal=False, rope=False, dropout=0.0, **options
    ):
        super().__init__(**options)
        self.causal, self.settings = causal, (num_heads, ff_dim, activation, norm, rope, dropout)

    def build(self, shape):
        (heads, ff_dim, activation, norm, rope, rate), width = self.settings, shape[-1]
        norm = shims.RMSNormalization if norm == "rms" else layers.LayerNormalization
        self.first_norm = norm()
        self.attention = MultiHeadAttention(heads, width // heads, dropout=rate, rope=rope)
        self.second_norm = norm()
        self.ff_in, self.ff_out = layers.Dense(ff_dim or 4 * width, activation), layers.Dense(width)
        self.dropout = layers.Dropout(rate)
        self.attention.build(shape, shape)
        for layer in (self.first_norm, self.second_norm, self.ff_in):
            layer.build(shape)
        self.ff_out.build((None, self.ff_in.units))

    def call(self, x):
        normed = self.first_norm(x)
        h = x + self.dropout(self.attention(normed, normed, use_causal_mask=self.causal))
        return h + self.dropout(self.ff_out(self.ff_in(self.second_norm(h))))


class GatedDeltaNet(_SameShape):
    def __init__(self, num_heads, key_dim, value_dim=None, num_value_heads=None, **options):
        super().__init__(**options)
        self.keys, self.values = (num_heads, key_dim), (num_value_heads or num_heads, value_dim or key_dim)

    def build(self, shape):
        (heads, size), width, keys = self.values, shape[-1], self.keys[0] * self.keys[1]
        columns = keys, keys, heads * size, heads, heads, heads * size
        for one in [(heads,), (heads,), *((width, n) for n in columns), (size,), (heads * size, width)]:
            self.add_weight(one)

    def call(self, x, mask=None):
        log_rate, step_bias, *kernels, scale, to_output = (weight.value for weight in self.weights)
        q, k, v, decay, beta, gate = (x @ kernel for kernel in kernels)
        silu, softplus = torch.nn.functional.silu, torch.nn.functional.softplus
        q, k = (silu(y).unflatten(2, self.keys).repeat_interleave(self.values[0] // self.keys[0], 2) for y in (q, k))
        q, k = (y * (y.square().sum(-1, True) + 1e-6).rsqrt() for y in (q, k))
        v, g = silu(v).unflatten(2, self.values), (-log_rate.exp() * softplus(decay + step_bias)).exp()
        memory, ys = torch.zeros(len(x), *self.values, self.keys[1]), []
        for t in range(x.shape[1]):
            new = g[:, t, :, None, None] * memory
            error = v[:, t, ..., None] - new @ k[:, t, ..., None]
            new = new + beta[:, t, :, None, None].sigmoid() * error * k[:, t, :, None]
            memory = new if mask is None else torch.where(mask[:, t, None, None, None], new, memory)
            ys.append((memory @ q[:, t, ..., None])[..., 0] / self.keys[1] ** 0.5)
        y = torch.stack(ys, 1)
        y = y * (y.square().mean(-1, True) + 1e-6).rsqrt() * scale
        return (y.flatten(2) * silu(gate)) @ to_output


class Chain(keras.Model):
    def __init__(self, links):
        super().__init__()
        self.links = links

    def build(self, shape):
        """Its first call builds the links."""

    def call(self, x, training=None):
        for link in self.links:
            x = link(x)
        return x


class _Lookup(layers.Layer):
    """It gets numbers of `TOKENS`. `ids` has the ids that each stands for."""

    def __init__(self, ids, depth, output_mode, length=None):
        super().__init__()
        self.mode, self.length = output_mode, length
        if output_mode == "int":
            self.table = torch.tensor([[*row, *[0] * 9][: length or 1] for row in ids], dtype=torch.int32)
        else:
            self.table = torch.tensor([[float(row.count(n)) for n in range(depth)] for row in ids])

    def compute_output_spec(self, x):
        if self.mode == "int":
            return keras.KerasTensor((None, self.length or x.shape[1]), "int32")
        return keras.KerasTensor((None, self.table.shape[1]))

    def call(self, numbers):
        found = self.table[numbers.long()]
        return found.flatten(1) if self.mode == "int" else found.sum(1).clamp(max=99 if self.mode == "count" else 1)


def StringLookup(vocabulary, output_mode):
    ids = [[vocabulary.index(word) + 1 if word in vocabulary else 0] for word in TOKENS["words"]]
    return _Lookup(ids, len(vocabulary) + 1, output_mode)


def IntegerLookup(vocabulary, output_mode, num_oov_indices=1):
    ids = [[vocabulary.index(n) + num_oov_indices if n in vocabulary else n % num_oov_indices] for n in TOKENS["keys"]]
    return _Lookup(ids, len(vocabulary) + num_oov_indices, output_mode)


def TextVectorization(vocabulary, output_mode, output_sequence_length=None):
    known = [""] * (output_mode == "int") + ["[UNK]", *vocabulary]
    texts = ["".join(x for x in text.lower() if x not in string.punctuation) for text in TOKENS["texts"]]
    ids = [[known.index(word if word in known else "[UNK]") for word in text.split()] for text in texts]
    return _Lookup(ids, len(known), output_mode, output_sequence_length)
