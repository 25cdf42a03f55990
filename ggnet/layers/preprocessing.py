"""Fixed transformations of the data, kept inside the model."""

from typing import Annotated, Any

import numpy as np

from ggnet.base import checks, seeds
from ggnet.base.checks import Flag
from ggnet.base.warning import warn
from ggnet.data.arrays import as_array, chunks
from ggnet.data.sources import inputs_of, is_source
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.layers.layer import Layer
from ggnet.layers.normalization import AlongAxes
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

Numbers = Annotated[Any, checks.numbers_array]
OptionalNumbers = Annotated[Any, checks.optional(checks.numbers_array)]


_NO_VARIANCE = 1e-14


class _Statistic:
    """A field that reads as the value in use: the given one, or else that of the weight."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: "Normalization | None", owner: type) -> Any:
        if layer is None:
            return None
        weight = vars(layer).get(f"adapt_{self._name}") if layer.built else None
        return vars(layer).get(self._name) if weight is None else weight.numpy()

    def __set__(self, layer: "Normalization", value: Any) -> None:
        vars(layer)[self._name] = value


class Rescaling(Layer):
    """`x * scale + offset`, in training and outside it.

    Shapes:
        input: any shape
        output: the same
    """

    scale: Numbers
    """A number, or an array that broadcasts to the input. 1 / 255 takes bytes to the range from 0 to 1."""
    offset: Numbers = 0.0
    """A number or such an array, added after scaling."""
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return f.add(f.multiply(inputs, self.scale), self.offset)


class Normalization(AlongAxes):
    """Standardises each feature, with a given mean and variance or those that `adapt` finds.

    Shapes:
        input: (batch, ...)
        output: the same
        weights: none if the statistics are given; else `mean` and `variance`, with the input's sizes on `axis`, and an
            unused scalar `count`, none of which trains

    Example:
        >>> layer = L.Normalization()
        >>> layer.adapt(np.array([[0.0], [4.0]]))
        >>> layer(np.array([[6.0]])).round(3).tolist()
        [[2.0]]
    """

    axis: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.integer()))] = -1
    """The axis, or the axes, on which each place has its own statistics. None is one mean and variance for all."""
    mean: OptionalNumbers = _Statistic()
    """A number, or one for each feature. Give it together with `variance`, or leave both to `adapt`."""
    variance: OptionalNumbers = _Statistic()
    """A number, or one for each feature."""
    invert: Flag = False
    """Whether it undoes the standardisation instead."""
    #: Whether `adapt` has run, or the user has been told that it has not.
    _is_accounted_for = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.mean is None) != (self.variance is None) or np.any(np.less(self.variance or 0, 0)):
            raise ArgumentError(f"{title_of(self)}: give both `mean` and a non-negative `variance`, or neither.")
        if self.variance is not None and not seeds.is_restoring():
            self._warn_of_constants(self.variance)

    @property
    def _adapts(self) -> bool:
        return vars(self)["mean"] is None

    def _warn_of_constants(self, variance: Any) -> None:
        if not self.invert and (constant := np.flatnonzero(np.less(variance, _NO_VARIANCE))).size:
            warn(
                f"{title_of(self)}: the features {constant[:10].tolist()} have no variance, so any other value in them "
                "will be multiplied by 1e7. Drop them, or give `mean` and a `variance` of 1 there."
            )

    def _warn_if_never_adapted(self) -> None:
        if not (self._is_accounted_for or trace.current().is_dry):
            self._is_accounted_for = True
            if not self.mean.any() and (self.variance == 1).all():
                warn(
                    f"{title_of(self)} was never adapted, so it changes nothing. Call its `adapt` on the training data."
                )

    @property
    def _kept(self) -> int | Shape:
        return () if self.axis is None else self.axis

    def build(self, input_shape: OpenShape) -> None:
        shape = self._measure(input_shape, self._kept)
        if self._adapts:
            self.adapt_mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
            self.adapt_variance = self.add_weight(shape, "ones", trainable=False, name="variance")
            # Unused, but part of Keras's list of weights.
            self.count = self.add_weight((), "zeros", trainable=False, name="count")

    def adapt(self, data: Any) -> None:
        """Take the mean and variance from `data`: an array, or a source of batches."""
        if not self._adapts:
            raise StateError(f"{title_of(self)} was given its mean and variance, so it cannot adapt.")
        count, mean, squares = 0, np.zeros(()), np.zeros(())
        for values in inputs_of(data, "data") if is_source(data) else [data]:
            more, other_mean, other_squares = self._moments(as_array(values, "data"))
            share, gap = more / (count + more), other_mean - mean
            count, mean, squares = count + more, mean + share * gap, squares + other_squares + count * share * gap**2
        variance = squares / count
        self.set_weights([mean, variance, 0])
        self._is_accounted_for = True
        self._warn_of_constants(variance)

    def _moments(self, values: Array) -> tuple[int, Array, Array]:
        """For each feature: the number of values, their mean, and their squared distances from it."""
        values = values[:, None] if values.ndim == 1 and self.axis is not None else values
        if not self.built:
            self.build(values.shape)
        kept = axes_of(self._kept, values.ndim)
        others = tuple(axis for axis in range(values.ndim) if axis not in kept)
        mean = values.mean(others, np.float64, keepdims=True)
        if mean.squeeze(others).shape != self._sizes:
            raise ShapeError(
                f"{title_of(self)} was built for features of shape {self._sizes}, got data of shape {values.shape}."
            )
        # In runs of rows, so that a mapped file is never in memory whole.
        squares = sum(np.square(rows - mean).sum(others) for _, rows in chunks(values))
        return values.size // mean.size, mean.squeeze(others), np.asarray(squares)

    def call(self, inputs: Tensor) -> Tensor:
        axes = self._axes(inputs, self._kept)
        shape = [size if axis in axes else 1 for axis, size in enumerate(inputs.shape)]
        if self._adapts:
            self._warn_if_never_adapted()
        given = (self.adapt_mean, self.adapt_variance) if self._adapts else (self.mean, self.variance)
        mean, variance = (
            f.reshape(x, shape) if x.size == np.prod(shape) else f.reshape(f.broadcast_to(x, self._sizes), shape)
            for x in map(as_tensor, given)
        )
        deviation = f.maximum(f.sqrt(variance), 1e-7)
        return f.add(inputs * deviation, mean) if self.invert else f.divide(inputs - mean, deviation)
