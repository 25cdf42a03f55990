"""Normalisation over the batch, over each row, and over groups of channels."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Axes, Flag, Fraction, Integer, NonNegative
from ggnet.constraints import ConstraintLike
from ggnet.errors import ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import nn, trace
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Shape, Tensor, as_tensor
from ggnet.initializers import InitializerLike
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape, Spec
from ggnet.regularizers import RegularizerLike


class AlongAxes(Layer):
    """The base of layers whose weights span the input's `axis`."""

    supports_masking = True

    def _measure(self, shape: OpenShape, axis: int | Shape) -> Shape:
        self._sizes = tuple(feature_count(shape, axis=one) for one in sorted(axes_of(axis, len(shape))))
        return self._sizes

    def _axes(self, x: Tensor, axis: int | Shape) -> list[int]:
        axes = sorted(axes_of(axis, x.ndim))
        for one, size in zip(axes, self._sizes, strict=True):
            require_features(x, size, axis=one)
        return axes

    def _normalize_rows(self, x: Tensor, axis: int | Shape, weights: list[Any], epsilon: float, centre: bool) -> Tensor:
        axes = self._axes(x, axis)
        last = list(range(-len(axes), 0))
        x = f.moveaxis(x, axes, last)
        scale, offset = (None if weight is None else f.reshape(weight, -1) for weight in weights)
        y = nn.normalize_rows(f.reshape(x, (-1, math.prod(self._sizes))), scale, offset, epsilon, centre)
        return f.moveaxis(f.reshape(y, x.shape), last, axes)


class _Scaled(AlongAxes):
    _: KW_ONLY
    epsilon: NonNegative = 1e-3
    """What is added to the variance, so that it never divides by 0."""
    center: Flag = True
    """Whether a learned `beta` is added."""
    scale: Flag = True
    """Whether the result is multiplied by a learned `gamma`."""
    beta_initializer: InitializerLike = "zeros"
    """Gives the first values of `beta`: a name, an initializer or a function."""
    gamma_initializer: InitializerLike = "ones"
    """Gives the first values of `gamma`: a name, an initializer or a function."""
    beta_regularizer: RegularizerLike = None
    """A penalty on `beta` that is added to the loss."""
    gamma_regularizer: RegularizerLike = None
    """A penalty on `gamma` that is added to the loss."""
    beta_constraint: ConstraintLike = None
    """A limit on `beta` that is applied after each update."""
    gamma_constraint: ConstraintLike = None
    """A limit on `gamma` that is applied after each update."""

    def _has_gamma_and_beta(self) -> tuple[bool, bool]:
        return self.scale, self.center

    def _add_gamma_and_beta(self, shape: Shape) -> None:
        has_gamma, has_beta = self._has_gamma_and_beta()
        self.gamma = self.beta = None
        if has_gamma:
            self.gamma = self.add_weight(
                shape,
                self.gamma_initializer,
                regularizer=self.gamma_regularizer,
                constraint=self.gamma_constraint,
                name="gamma",
            )
        if has_beta:
            self.beta = self.add_weight(
                shape,
                self.beta_initializer,
                regularizer=self.beta_regularizer,
                constraint=self.beta_constraint,
                name="beta",
            )


class BatchNormalization(_Scaled):
    """Normalises each channel over the batch to mean 0 and variance 1, then scales and shifts it.

    In training it uses the batch's statistics, without padded steps, and updates its moving ones. Frozen or in
    inference, it uses the moving ones. Keras's `renorm` is missing.

    Shapes:
        input: (batch, ...), with the channels on `axis`
        output: the same
        weights: `gamma`, `beta`, `moving_mean` and `moving_variance`, each (channels,); the last two do not train
    """

    axis: Integer = -1
    """The axis of the channels. Statistics are taken over all others."""
    momentum: Fraction = 0.99
    """The share of the moving statistics that each step keeps."""
    epsilon: NonNegative = 1e-3
    _: KW_ONLY
    moving_mean_initializer: InitializerLike = "zeros"
    """Gives the first values of `moving_mean`."""
    moving_variance_initializer: InitializerLike = "ones"
    """Gives the first values of `moving_variance`."""
    synchronized: Flag = False
    """It changes nothing in one process. Under MPI, True raises: each rank normalises its own rows."""

    def build(self, input_shape: OpenShape) -> None:
        shape = self._measure(input_shape, self.axis)
        self._add_gamma_and_beta(shape)
        self.moving_mean = self.add_weight(shape, self.moving_mean_initializer, trainable=False, name="moving_mean")
        self.moving_variance = self.add_weight(
            shape, self.moving_variance_initializer, trainable=False, name="moving_variance"
        )

    def call(self, inputs: Tensor, training: bool = False, mask: Any = None) -> Tensor:
        (axis,) = self._axes(inputs, self.axis)
        x = f.moveaxis(inputs, axis, -1)
        if not (training and self.trainable):
            y = nn.standardize(
                x - self.moving_mean, as_tensor(self.moving_variance), self.gamma, self.beta, self.epsilon
            )
            return f.moveaxis(y, -1, axis)
        if self.synchronized and trace.current().sharing:
            raise StateError(f"{title_of(self)} cannot honour synchronized=True: each rank normalises its own rows.")
        rows = f.reshape(x, (-1, x.shape[-1]))
        if mask is not None:
            mask = f.moveaxis(f.broadcast_to(f.expand_dims(mask, -1), inputs.shape), axis, -1)
            mask = f.reshape(mask, rows.shape)
        y, mean, variance = nn.normalize_columns(rows, self.gamma, self.beta, self.epsilon, mask)
        for moving, batch in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving * self.momentum + batch * (1 - self.momentum))
        return f.moveaxis(f.reshape(y, x.shape), -1, axis)


class LayerNormalization(_Scaled):
    """Normalises each row over `axis` to mean 0 and variance 1, then scales and shifts it.

    It is the same in training and outside it. Over the time axis, it counts padding.

    Shapes:
        input: (batch, ...)
        output: the same
        weights: `gamma` and `beta`, with the input's sizes on `axis`

    Example:
        >>> L.LayerNormalization()(np.array([[10.0, 30.0]])).round(3).tolist()
        [[-1.0, 1.0]]
    """

    axis: Axes = -1
    """The axis, or the axes, to take the statistics over."""
    epsilon: NonNegative = 1e-3
    _: KW_ONLY
    rms_scaling: Flag = False
    """As in Keras, it then still divides by the deviation, but neither centres nor shifts, and always scales. For the
    root mean square, use `RMSNormalization`."""

    def _has_gamma_and_beta(self) -> tuple[bool, bool]:
        return (True, False) if self.rms_scaling else super()._has_gamma_and_beta()

    def build(self, input_shape: OpenShape) -> None:
        self._add_gamma_and_beta(self._measure(input_shape, self.axis))

    def _counts_padding(self, x: Spec) -> bool:
        return x.is_masked_along(self.axis)

    def call(self, inputs: Tensor) -> Tensor:
        if self.rms_scaling:
            axes = self._axes(inputs, self.axis)
            gamma = f.reshape(self.gamma, [size if axis in axes else 1 for axis, size in enumerate(inputs.shape)])
            return f.multiply(inputs * f.rsqrt(f.var(inputs, axes, True) + self.epsilon), gamma)
        return self._normalize_rows(inputs, self.axis, [self.gamma, self.beta], self.epsilon, centre=True)


class RMSNormalization(AlongAxes):
    """Divides each row by its root mean square over `axis`, then scales it.

    Shapes:
        input: (batch, ...)
        output: the same
        weights: `scale`, with the input's sizes on `axis`
    """

    axis: Axes = -1
    """The axis, or the axes, to take the mean over."""
    epsilon: NonNegative = 1e-6
    """What is added to the mean square, so that it never divides by 0."""

    def build(self, input_shape: OpenShape) -> None:
        self.scale = self.add_weight(self._measure(input_shape, self.axis), "ones", name="scale")

    def _counts_padding(self, x: Spec) -> bool:
        return x.is_masked_along(self.axis)

    def call(self, inputs: Tensor) -> Tensor:
        return self._normalize_rows(inputs, self.axis, [self.scale, None], self.epsilon, centre=False)


class UnitNormalization(Layer):
    """Scales each row to the Euclidean length 1.

    Shapes:
        input: any shape
        output: the same
    """

    axis: Axes = -1
    """The axis, or the axes, that the length is taken over."""
    supports_masking = True

    def _counts_padding(self, x: Spec) -> bool:
        return x.is_masked_along(self.axis)

    def call(self, inputs: Tensor) -> Tensor:
        return f.normalize(inputs, self.axis, 1e-12)


class GroupNormalization(_Scaled):
    """Normalises each row over all positions and each group of channels, then scales and shifts it.

    It passes a padding mask on, but counts the padded steps.

    Shapes:
        input: (batch, ...), with the channels on `axis`
        output: the same
        weights: `gamma` and `beta` (channels,)
    """

    groups: Annotated[int, checks.integer(-1)] = 32
    """The number of groups, which must divide the channels. -1 is one for each channel."""
    axis: Integer = -1
    """The axis of the channels."""
    epsilon: NonNegative = 1e-3

    def build(self, input_shape: OpenShape) -> None:
        (channels,) = self._measure(input_shape, self.axis)
        if not self.groups or channels % self.groups:
            raise ShapeError(f"groups={self.groups} must divide its {channels} channels.")
        self._add_gamma_and_beta((channels,))

    def _counts_padding(self, x: Spec) -> bool:
        return len(x.mask_shape or ()) > 1

    def call(self, inputs: Tensor) -> Tensor:
        (axis,) = self._axes(inputs, self.axis)
        x = f.moveaxis(inputs, axis, -1)
        groups = x.shape[-1] if self.groups == -1 else self.groups
        y = nn.normalize_groups(
            f.reshape(x, (x.shape[0], -1, x.shape[-1])), self.gamma, self.beta, self.epsilon, groups
        )
        return f.moveaxis(f.reshape(y, x.shape), -1, axis)
