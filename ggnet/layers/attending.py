"""What the layers of attention with several heads share."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from ggnet import initializers
from ggnet.base import checks
from ggnet.base.checks import Flag, OptionalCount, Rate, Seed
from ggnet.base.configurable import fields_of
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import low_rank, nn
from ggnet.graph.matrices import Matrix, note_inputs
from ggnet.graph.noise import dropout_mask
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.adapters import Adaptable
from ggnet.layers.core import Affine
from ggnet.layers.layer import Layer
from ggnet.layers.linears import Linear, Linears
from ggnet.layers.shapes import feature_count, require_features, require_rank
from ggnet.layers.stream_state import StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

_sizes = checks.sequence(checks.count)


class _Projection(Affine, Adaptable):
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
        self._add_lora()

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_first(weight.shape, len(self.features_in)) if weight.name == "kernel" else None

    def _linears(self) -> Linears:
        linear = Linear(self.kernel, self.bias, output_axes=len(self.features_out))
        return Linears([linear], {"OUT_SIZE": linear.shape[1]})

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        kernel = f.reshape(self.kernel, (math.prod(self.features_in), -1))
        note_inputs(self.kernel, lambda: (f.reshape(inputs, (*inputs.shape[:2], -1)), mask))
        bias = None if self.bias is None else f.reshape(self.bias, -1)
        y = low_rank.dense(f.reshape(inputs, (-1, kernel.shape[0])), kernel, bias)
        return f.reshape(y, inputs.shape[:2] + self.features_out)


class _Unfolding(NamedTuple):
    """Between tensors of any rank and sequences: the attention `axes` become time, and the `others` the batch."""

    axes: Shape
    others: Shape

    @classmethod
    def of(cls, rank: int, attention_axes: int | Shape | None) -> Self:
        inner = tuple(range(1, rank - 1))
        axes = inner if attention_axes is None else axes_of(attention_axes, rank)
        if not axes or set(axes) - set(inner):
            raise ShapeError(f"attention_axes={attention_axes} must lie between its batch and its features.")
        return cls(axes, tuple(axis for axis in range(rank - 1) if axis not in axes))

    def sizes(self, x: Tensor) -> tuple[Shape, Shape]:
        return tuple(x.shape[axis] for axis in self.others), tuple(x.shape[axis] for axis in self.axes)

    def sequence(self, x: Tensor) -> Tensor:
        if x.ndim == 3:
            return x
        return f.reshape(f.transpose(x, (*self.others, *self.axes, -1)), (*map(math.prod, self.sizes(x)), -1))

    def padding(self, mask: Any, x: Tensor) -> Any:
        if mask is None or x.ndim == 3:
            return mask
        mask = f.reshape(mask, (*as_tensor(mask).shape, *[1] * x.ndim)[: x.ndim])
        return self.sequence(f.broadcast_to(mask, (*x.shape[:-1], 1)))[..., 0]

    def explicit(self, mask: Any, query: Tensor, value: Tensor) -> Tensor:
        """As in Keras, an `attention_mask` gains the axes that it lacks before those of the queries."""
        (rows, queries), keys, mask = self.sizes(query), self.sizes(value)[1], f.not_equal(mask, 0)
        while len(queries + keys) < mask.ndim <= len(rows + queries + keys):
            mask = f.expand_dims(mask, -len(queries + keys) - 1)
        if query.ndim == 3:
            return as_tensor(mask)
        heads = mask.shape[len(rows)] if mask.ndim > len(queries + keys) else 1
        mask = f.broadcast_to(mask, (*rows, heads, *queries, *keys))
        return f.reshape(mask, (math.prod(rows), heads, math.prod(queries), -1))

    def restored(self, y: Tensor, query: Tensor) -> Tensor:
        rows, queries = self.sizes(query)
        y = f.reshape(y, rows + queries + y.shape[2:])
        return f.moveaxis(y, tuple(range(query.ndim - 1)), self.others + self.axes)


class Heads(Affine):
    """The base of attention with several heads. Its queries may have more of them than its keys and values."""

    _: KW_ONLY
    dropout: Rate = 0.0
    """In training, the fraction of the attention weights that is dropped."""
    sliding_window: OptionalCount = None
    """If given, a query sees only the keys that are fewer than so many steps away."""
    flash_attention: Annotated[bool | None, checks.optional(checks.flag)] = None
    """Accepted as in Keras. It changes nothing."""
    use_gate: Flag = False
    """Whether each head's result is multiplied by a sigmoid of one more projection of the query, `gate`."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""

    supports_masking = True
    rope: bool = False
    attention_axes: int | Shape | None = None
    #: The attributes for the projections of the query, key, gate, value and output. Keras's files have these names.
    _projections: ClassVar[Sequence[str]]

    def _sizes(self, width: int) -> tuple[Shape, Shape, Shape, Shape]:
        """The heads and the width of its queries, keys and values, and the features of its output."""
        raise NotImplementedError

    def build(self, query_shape: OpenShape, value_shape: Any, key_shape: Any = None) -> None:  # type: ignore[override]
        if hasattr(self, "_compute_attention"):
            raise ArgumentError(
                f"{title_of(self)} overrides Keras's private `_compute_attention`, which ggnet would never call. "
                "Write the attention as a Layer, with EinsumDense or Dense for its projections."
            )
        shapes = query_shape, value_shape or (), key_shape or value_shape or ()
        query, value, key = (feature_count(shape, max(len(query_shape), 3)) for shape in shapes)
        queries, keys, values, output = self._sizes(query)
        attended = queries[0], values[1]
        features = {
            "query": ((query,), queries), "key": ((key,), keys), "gate": ((query,), attended),
            "value": ((value,), values), "attention_output": (attended, output),
        }  # fmt: skip
        shared = {option: getattr(self, option) for option in fields_of(Affine).keys() - fields_of(Layer).keys()}
        for attribute, (name, sizes) in zip(self._projections, features.items(), strict=True):
            if name != "gate" or self.use_gate:
                setattr(self, attribute, projection := _Projection(*sizes, name=name, **shared))
                projection.build()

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
        require_rank(query.shape, max(query.ndim, 3))
        if query.shape[0] == 1:  # learned queries, for all rows alike
            query = f.broadcast_to(query, value.shape[:1] + query.shape[1:])
        unfolding = _Unfolding.of(query.ndim, self.attention_axes)
        rows, queries = unfolding.sizes(query)
        if value.ndim != query.ndim or rows != unfolding.sizes(value)[0] or key.shape[:-1] != value.shape[:-1]:
            raise ShapeError("The query, value and key need the same batch, and the last two the same length.")
        if len(queries) > 1 and (use_causal_mask or self.sliding_window):
            raise ShapeError("`use_causal_mask` and `sliding_window` need one attention axis. Give `attention_axes`.")
        if stream and not (use_causal_mask and query.ndim == 3 and key.shape[1] == query.shape[1]):
            stream.refuse("its attention is not causal over one sequence, so a step needs later ones")
        if stream and (attention_mask is not None or return_attention_scores):
            stream.refuse("`attention_mask` and the attention scores span the whole sequence")

        padding = [f.not_equal(unfolding.padding(x, value), 0) for x in (value_mask, key_mask) if x is not None]
        output, scores = self._attend(
            [unfolding.sequence(x) for x in (query, key, value)],
            unfolding.padding(query_mask, query),
            functools.reduce(f.multiply, padding) if padding else None,
            [] if attention_mask is None else [unfolding.explicit(attention_mask, query, value)],
            use_causal_mask,
            self.dropout if training else 0,
            stream,
        )
        output = unfolding.restored(output, query)
        if not return_attention_scores:
            return output
        return output, f.reshape(scores(), (*rows, -1, *queries, *unfolding.sizes(value)[1]))

    def _attend(
        self,
        sequences: list[Tensor],
        real_queries: Any,
        real_keys: Tensor | None,
        explicit: list[Tensor],
        is_causal: bool,
        rate: float,
        stream: StreamState | None,
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """The output, and what gives the scores."""
        query, key, value = sequences
        to_query, to_key, to_gate, to_value, to_output = (vars(self).get(name) for name in self._projections)
        q = self._heads(to_query, query, real_queries)
        k, v = self._heads(to_key, key, real_keys), self._heads(to_value, value, real_keys)
        if self.rope:
            q, k = self._rotate(q, stream), self._rotate(k, stream)
        places, window = f.arange(q.shape[2]), self.sliding_window
        if stream:
            k, v, real_keys, places, window = stream.recalled(k, v, real_keys, 2, window)
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            k, v = f.repeat(k, repeats, 1), f.repeat(v, repeats, 1)

        shape = (*q.shape[:3], k.shape[2])
        masks = [f.expand_dims(mask, (1, 3)) for mask in [real_queries] if mask is not None]
        masks += [f.expand_dims(mask, (1, 2)) for mask in [real_keys] if mask is not None] + explicit
        for mask in masks:
            f.broadcast_to(mask, shape)  # raises unless it fits the scores
        if window:
            masks.append(f.less(f.abs(places[:, None] - f.arange(shape[3])), window))

        scoring = q.shape[3] ** -0.5, masks, places if is_causal else None
        y = nn.attend(q, k, v, *scoring, dropout_mask(shape, rate, self.seed) if rate else None)
        if to_gate:
            y = y * f.sigmoid(self._heads(to_gate, query, real_queries))
        return cast(Layer, to_output)(f.swapaxes(y, 1, 2), mask=real_queries), lambda: nn.attention_scores(
            q, k, *scoring
        )

    @staticmethod
    def _rotate(x: Tensor, stream: StreamState | None) -> Tensor:
        frequencies = 10000.0 ** (-np.arange(half := x.shape[3] // 2) / half)
        return nn.rotate_positions(x, stream.turns(frequencies) if stream else nn.turns(x.shape[2], frequencies))

    @staticmethod
    def _heads(projection: Any, x: Tensor, mask: Any) -> Tensor:
        require_features(x, projection.features_in[0], 3)
        return f.swapaxes(projection(x, mask=mask), 1, 2)
