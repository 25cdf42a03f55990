"""Fixed transformations of the data, kept inside the model."""

from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag
from ggnet.data.arrays import as_array, chunks
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Shape, Tensor, as_tensor
from ggnet.layers.layer import Layer
from ggnet.layers.normalization import AlongAxes
from ggnet.layers.symbolic import OpenShape

Numbers = Annotated[Any, checks.numbers_array]
OptionalNumbers = Annotated[Any, checks.optional(checks.numbers_array)]


class Rescaling(Layer):
    """`x * scale + offset`."""

    scale: Numbers
    offset: Numbers = 0.0
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return f.add(f.multiply(inputs, self.scale), self.offset)


class Normalization(AlongAxes):
    """Standardises each feature on `axis`, with a given mean and variance or those that `adapt` finds."""

    axis: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.integer()))] = -1
    mean: OptionalNumbers = None
    variance: OptionalNumbers = None
    invert: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.mean is None) != (self.variance is None) or np.any(np.less(self.variance or 0, 0)):
            raise ArgumentError(f"{self._title}: give both `mean` and a non-negative `variance`, or neither.")

    @property
    def _kept(self) -> int | Shape:
        return () if self.axis is None else self.axis

    def build(self, input_shape: OpenShape) -> None:
        shape = self._measure(input_shape, self._kept)
        if self.mean is None:
            self.adapt_mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
            self.adapt_variance = self.add_weight(shape, "ones", trainable=False, name="variance")
            # Unused, but part of Keras's list of weights.
            self.count = self.add_weight((), "zeros", trainable=False, name="count")

    def adapt(self, data: Any) -> None:
        """Take the mean and variance from `data`."""
        if self.mean is not None:
            raise StateError(f"{self._title} was given its mean and variance, so it cannot adapt.")
        values = as_array(data, "data")
        values = values[:, None] if values.ndim == 1 and self.axis is not None else values
        if not self.built:
            self.build(values.shape)
        kept = axes_of(self._kept, values.ndim)
        others = tuple(axis for axis in range(values.ndim) if axis not in kept)
        mean = values.mean(others, np.float64, keepdims=True)
        # In runs of rows, so that a mapped file is never in memory whole.
        squares = sum(np.square(rows - mean).sum(others) for _, rows in chunks(values))
        mean, variance = mean.squeeze(others), squares * mean.size / values.size
        if mean.shape != self._sizes:
            raise ShapeError(
                f"{self._title} was built for features of shape {self._sizes}, got data of shape {values.shape}."
            )
        self.set_weights([mean, variance, 0])

    def call(self, inputs: Tensor) -> Tensor:
        axes = self._axes(inputs, self._kept)
        shape = [size if axis in axes else 1 for axis, size in enumerate(inputs.shape)]
        given = (self.adapt_mean, self.adapt_variance) if self.mean is None else (self.mean, self.variance)
        mean, variance = (
            f.reshape(x, shape) if x.size == np.prod(shape) else f.reshape(f.broadcast_to(x, self._sizes), shape)
            for x in map(as_tensor, given)
        )
        deviation = f.maximum(f.sqrt(variance), 1e-7)
        return f.add(inputs * deviation, mean) if self.invert else f.divide(inputs - mean, deviation)
