"""Learned vectors for token ids and for positions."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, OptionalCount
from ggnet.constraints import ConstraintLike
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import low_rank, trace
from ggnet.graph.matrices import Matrix
from ggnet.graph.tensor import Tensor, exact
from ggnet.graph.variable import Variable
from ggnet.initializers import InitializerLike
from ggnet.layers.adapters import Adaptable
from ggnet.layers.layer import Layer
from ggnet.layers.linears import Linear, Linears
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.stream_state import StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike
from ggnet.tracing.function import run_or_trace

_length = checks.optional(checks.one_or_many(checks.optional(checks.count)))


class _Table(Layer):
    embeddings: Variable

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_last(weight.shape) if weight.name == "embeddings" else None

    def _rows(self, indices: Tensor) -> Tensor:
        rows = low_rank.gather(self.embeddings, f.reshape(indices, -1))
        return f.reshape(rows, (*indices.shape, -1))


class Vocabulary(_Table, Adaptable):
    """The base of layers with a vector for each id."""

    input_dim: Count
    """The number of ids. One outside 0 to `input_dim - 1` raises."""
    output_dim: Count
    """The width of each vector."""
    _: KW_ONLY
    embeddings_initializer: InitializerLike = "uniform"
    """Gives the first values of the table: a name, an initializer or a function."""
    embeddings_regularizer: RegularizerLike = None
    """A penalty on the table that is added to the loss."""
    embeddings_constraint: ConstraintLike = None
    """A limit on the table that is applied after each update."""
    mask_zero: Flag = False
    """Whether id 0 marks padding, which later layers, losses and metrics leave out."""
    _adapted = "embeddings"

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        checks.checked(type(self).__name__, "input_length", arguments.pop("input_length", None), _length)
        self._given = arguments.pop("weights", None)
        return super()._as_fields(arguments)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (given := vars(self).pop("_given")) is not None:
            self.build(None)
            self.built = True
            is_listed = isinstance(given, list | tuple) and len(given) == 1 and np.ndim(given[0]) == 2
            self.set_weights([given[0] if is_listed else given, *(x.numpy() for x in self.weights[1:])])

    def build(self, input_shape: OpenShape | None = None) -> None:
        self.embeddings = self.add_weight(
            (self.input_dim, self.output_dim),
            self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
            name="embeddings",
        )
        self._add_lora()

    def call(self, inputs: Tensor) -> Tensor:
        ids = exact(inputs)
        trace.current().checks.append(trace.RangeCheck.of_ids(ids, self.input_dim, f"token ids for {title_of(self)}"))
        return self._rows(ids)

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Any:
        return run_or_trace(lambda: f.not_equal(inputs, 0)) if self.mask_zero else None


class Embedding(Vocabulary):
    """A learned vector for each id from 0 to `input_dim - 1`.

    `weights=[table]` gives its first values. Keras 2's `input_length` changes nothing.

    Shapes:
        input: (batch, ...), of ids
        output: (batch, ..., output_dim)
        weights: `embeddings` (input_dim, output_dim)

    Example:
        >>> L.Embedding(100, 8, mask_zero=True)(np.array([[5, 9, 0]])).shape
        (1, 3, 8)
    """

    embeddings_initializer: InitializerLike = "uniform"
    embeddings_regularizer: RegularizerLike = None
    embeddings_constraint: ConstraintLike = None
    mask_zero: Flag = False

    def _linears(self) -> Linears:
        return Linears([Linear(self.embeddings, kind="Embedding")], {"OUT_SIZE": self.output_dim})


class PositionalEmbedding(_Table):
    """Adds a learned vector to each position of a sequence. Keras lacks it.

    Shapes:
        input: (batch, time, features)
        output: the same
        weights: `embeddings` (max_length, features)
    """

    max_length: OptionalCount = None
    """The most steps that it takes. None is the input's length, which must then be known."""
    embeddings_initializer: InitializerLike = "uniform"
    """Gives the first values of the table: a name, an initializer or a function."""
    embeddings_regularizer: RegularizerLike = None
    """A penalty on the table that is added to the loss."""
    embeddings_constraint: ConstraintLike = None
    """A limit on the table that is applied after each update."""
    supports_masking = True

    def build(self, input_shape: OpenShape) -> None:
        width = feature_count(input_shape, 3)
        if not (length := self.max_length or input_shape[1]):
            raise ShapeError("Its length is None, so give `max_length`.")
        self.embeddings = self.add_weight(
            (length, width),
            self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
            name="embeddings",
        )

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        length, width = self.embeddings.shape
        require_features(inputs, width, 3)
        if stream:
            return f.add(inputs, self._rows(stream._positions_below(length, title_of(self))))
        if inputs.shape[1] > length:
            raise ShapeError(f"Its table has the shape {(length, width)}: only {length} positions. Raise `max_length`.")
        return f.add(inputs, self.embeddings[: inputs.shape[1]])
