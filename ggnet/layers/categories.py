"""Bins for numbers, and columns for ids. Both are in graph ops."""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, Self

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count, OptionalCount
from ggnet.data.arrays import as_array
from ggnet.data.strings import batches_to_adapt
from ggnet.errors import ArgumentError, StateError
from ggnet.graph import dtypes, trace
from ggnet.graph import functions as f
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers.host import AnyType, DenseOnly, encoded_shape, output_modes
from ggnet.layers.layer import Layer
from ggnet.layers.structure import title_of

__all__ = ["CategoryEncoding", "Discretization"]


def _encoded(ids: Tensor, mode: str, depth: int, dtype: str | None, weights: Any = None) -> Tensor:
    """An id out of range has no column."""
    hot = f.one_hot(ids if ids.ndim else ids[None], depth)
    if mode != "one_hot":
        hot = hot if weights is None else hot * f.expand_dims(weights, -1)
        hot = (f.sum if mode == "count" else f.max)(hot, int(ids.ndim > 1))
    return f.cast(f.reshape(hot, encoded_shape(ids.shape, mode, depth)), dtype)  # type: ignore[arg-type]


class CategoryEncoding(Layer):
    """Turns ids into columns, one for each id below `num_tokens`. An id out of range has no column.

    With "count", `layer(ids, count_weights=w)` sums a weight for each id in place of 1.

    Shapes:
        input: (batch, ids), or (ids,) for one row
        output: (batch, num_tokens); for "one_hot", one more axis of that size, which replaces a last one of size 1

    Example:
        >>> L.CategoryEncoding(4, "count")(np.array([[0, 2, 2]])).tolist()
        [[1.0, 0.0, 2.0, 0.0]]
    """

    num_tokens: Count
    """The number of different ids."""
    output_mode: Annotated[str, output_modes("one_hot", "multi_hot", "count")] = "multi_hot"
    """"one_hot" for a vector for each id, or "multi_hot" or "count" for whether or how often each id is in a row."""
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""
    _: KW_ONLY
    dtype: AnyType = None
    """The type of the result. None is "float32"."""

    def call(self, inputs: Tensor, count_weights: Any = None) -> Tensor:
        if count_weights is not None and self.output_mode != "count":
            raise ArgumentError(f'{title_of(self)}: `count_weights` needs output_mode="count".')
        return _encoded(f.cast(inputs, dtypes.INT), self.output_mode, self.num_tokens, self.dtype, count_weights)


def _ascending(value: Any) -> tuple[float, ...]:
    if np.ndim(numbers := checks.numbers_array(value)) != 1 or numbers != sorted(numbers):
        raise checks.Expected("a list of numbers in ascending order")
    return tuple(numbers)


def _thinned(sketch: Array, spacing: float) -> Array:
    """A sketch has values in its first row, and the number of data that each stands for in its second."""
    if sketch.shape[1] * spacing < 1:
        return sketch
    shares, totals = np.arange(0, 1, spacing) + spacing, sketch[1].cumsum()
    values, reached = (np.interp(shares, totals / totals[-1], row) for row in (sketch[0], totals))
    return np.array([values, np.diff(reached, prepend=0)], np.float32)


class Discretization(Layer):
    """Puts numbers into bins. A value's id is the number of `bin_boundaries` at or below it.

    Shapes:
        input: (batch, values)
        output: for "int", the same shape; for "one_hot", one more axis of bins, which replaces a last one of size 1;
            else (batch, bins)

    Example:
        >>> L.Discretization([0.0, 10.0])(np.array([[-3.0, 0.0, 25.0]])).tolist()
        [[0, 1, 2]]
    """

    bin_boundaries: Annotated[tuple[float, ...] | None, checks.optional(_ascending)] = None
    """Numbers in ascending order. There is one bin more than boundaries."""
    num_bins: OptionalCount = None
    """In place of `bin_boundaries`: the number of bins, whose boundaries `adapt` finds as quantiles."""
    epsilon: Annotated[float, checks.share] = 0.01
    """The error that `adapt` allows in a quantile, as a share of the data."""
    output_mode: Annotated[str, output_modes("int", "one_hot", "multi_hot", "count")] = "int"
    """"int" for ids, "one_hot" for a vector for each value, or "multi_hot" or "count" for whether or how often each bin
    is in a row."""
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""
    dtype: AnyType = None
    """The type of a result that is not ids. None is "float32"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.bin_boundaries is None) == (self.num_bins is None):
            raise ArgumentError(f"{title_of(self)} needs either `bin_boundaries` or `num_bins`.")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """One that has adapted has both `num_bins` and `bin_boundaries`."""
        if config.get("num_bins") is None:
            return cls(**config)
        self = cls(**{**config, "bin_boundaries": None})
        self.bin_boundaries = config.get("bin_boundaries")
        return self

    def _with_batch(self, sketch: Array, batch: Any) -> Array:
        values = np.sort(as_array(np.reshape(batch, -1), "data").astype(np.float32))
        step = max(values.size / (1 / self.epsilon), 1)
        picked = values[int(step - 1) :: int(step)]
        both = np.concatenate([[picked, np.full_like(picked, step)], sketch], 1)
        return _thinned(both[:, np.argsort(both[0])], self.epsilon)

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Find the boundaries in `data`: an array, or the first `steps` batches of a source. None is all of them."""
        if self.num_bins is None:
            raise StateError(f"{title_of(self)} was given its boundaries, so it cannot adapt. Give `num_bins` instead.")
        batches = batches_to_adapt(data, steps)
        if batches is None:
            # As in Keras, each item of a list or a Series is a batch, which moves the estimates a little.
            values = as_array(data, "data")
            batches = [values] if isinstance(data, np.ndarray) else values[:steps]
        sketch = functools.reduce(self._with_batch, batches, np.zeros((2, 0), np.float32))
        self.bin_boundaries = _thinned(sketch, 1 / self.num_bins)[0, :-1].tolist()

    def call(self, inputs: Tensor) -> Tensor:
        if (boundaries := self.bin_boundaries) is None:
            if not (self.num_bins and trace.current().is_dry):
                raise StateError(f"{title_of(self)} has no boundaries. Call its `adapt` first.")
            boundaries = (0.0,) * (self.num_bins - 1)
        passed = f.sum(f.expand_dims(inputs, -1) >= np.array(boundaries), -1) if boundaries else f.zeros_like(inputs)
        ids = f.cast(passed, dtypes.INT)
        return ids if self.output_mode == "int" else _encoded(ids, self.output_mode, len(boundaries) + 1, self.dtype)
