"""Convolutions, channels last."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated

from ggnet.base import checks
from ggnet.base.checks import ChannelsLast, Count, Flag
from ggnet.constraints import ConstraintLike
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.axes import MIXES, keeps_apart, stand_ins
from ggnet.graph.matrices import Matrix, note_inputs
from ggnet.graph.primitives import Window, resized
from ggnet.graph.tensor import Shape, Tensor, placeholder
from ggnet.graph.variable import Variable
from ggnet.initializers import InitializerLike
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.core import Affine
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.spatial import (
    PaddingMode,
    Sizes1D,
    Sizes2D,
    continued,
    image_and_mask,
    image_size,
    on_image,
    window_of,
)
from ggnet.layers.stream_state import StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike


class _Sliding(Layer):
    _: KW_ONLY
    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"
    data_format: ChannelsLast = None
    dilation_rate: Sizes2D = (1, 1)
    activation: ActivationLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ArgumentError(f"{title_of(self)}: `strides` and `dilation_rate` cannot both exceed 1.")

    def _count_channels(self, input_shape: OpenShape) -> int:
        self._channels = feature_count(input_shape, len(self.kernel_size) + 2)
        return self._channels

    def _margins(self, image: Shape, window: Window) -> nn.Padding:
        return nn.window_padding(self.padding, image, window)

    def _patch_rows(self, patches: Tensor) -> Tensor:
        """The patches as (batch, height, width, ..., the columns of the kernel's matrix)."""
        raise NotImplementedError

    def _multiplied(self, image: Tensor, mask: Tensor | None, window: Window) -> tuple[Tensor, Tensor | None]:
        """What the kernel multiplies. A patch is padding if all of it is."""
        margins = self._margins(image.shape[1:3], window)
        if mask is not None:
            mask = f.max(nn.patches_of(mask[..., None], window, margins), (3, 4, 5))
        return self._patch_rows(nn.patches_of(image, window, margins)), mask

    def _slide(
        self,
        convolve: Callable[..., Tensor],
        x: Tensor,
        weight: Variable,
        bias: Tensor | None,
        stream: StreamState | None = None,
    ) -> Tensor:
        require_features(x, self._channels, len(self.kernel_size) + 2)
        window = window_of(self.kernel_size, self.strides, self.dilation_rate)
        kernel = f.reshape(weight, window.size + weight.shape[-2:])
        note_inputs(weight, lambda: self._multiplied(*image_and_mask(x), window))
        margins = self._margins(image_size(x), window)
        if stream:
            x, margins = continued(stream, x, window, self.padding, margins)

        y = on_image(x, lambda x: convolve(x, kernel, bias, window, margins))
        activate = activation_function(self.activation)
        if stream and callable(self.activation):
            # A user's function may work across time.
            steps = placeholder(resized(y.shape, 1, next(stand_ins([y.shape], 1000))))
            if not keeps_apart([steps], [activate(steps)], 1):
                stream.refuse(MIXES)
        return activate(y)


class _Convolution(_Sliding, Affine):
    filters: Count
    _: KW_ONLY
    groups: Count = 1

    def build(self, input_shape: OpenShape) -> None:
        channels = self._count_channels(input_shape)
        if channels % self.groups or self.filters % self.groups:
            raise ShapeError(f"groups={self.groups} must divide its {channels} channels and {self.filters} filters.")
        self._add_kernel(*self.kernel_size, channels // self.groups, self.filters)
        self._add_bias(self.filters)

    def _patch_rows(self, patches: Tensor) -> Tensor:
        by_group = f.moveaxis(f.reshape(patches, (*patches.shape[:5], self.groups, -1)), 5, 3)
        return f.reshape(by_group, (*by_group.shape[:4], -1))

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._slide(nn.convolve, inputs, self.kernel, self.bias, stream)


class Conv1D(_Convolution):
    """Convolution over (batch, time, channels). With `padding="causal"`, no output sees a later input."""

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    padding: Annotated[str, checks.one_of("valid", "same", "causal")] = "valid"
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)


class Conv2D(_Convolution):
    """Convolution over (batch, height, width, channels)."""

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"


class DepthwiseConv2D(_Sliding):
    """A convolution of each channel by itself, giving `depth_multiplier` channels for each."""

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"
    depth_multiplier: Count = 1
    _: KW_ONLY
    use_bias: Flag = True
    depthwise_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    depthwise_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    depthwise_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None

    def build(self, input_shape: OpenShape) -> None:
        channels = self._count_channels(input_shape)
        shape = (*self.kernel_size, channels, self.depth_multiplier)
        self.kernel = self.add_weight(
            shape,
            self.depthwise_initializer,
            regularizer=self.depthwise_regularizer,
            constraint=self.depthwise_constraint,
            name="kernel",
        )
        self.bias = None
        if self.use_bias:
            shape = (channels * self.depth_multiplier,)
            self.bias = self.add_weight(
                shape,
                self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
                name="bias",
            )

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_first(weight.shape, 2) if weight.name == "kernel" else None

    def _patch_rows(self, patches: Tensor) -> Tensor:
        return f.reshape(f.moveaxis(patches, 5, 3), (*patches.shape[:3], self._channels, -1))

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._slide(nn.convolve_depthwise, inputs, self.kernel, self.bias, stream)


class _Transposed(_Sliding, Affine):
    filters: Count
    _: KW_ONLY
    output_padding: Annotated[Shape | None, checks.optional(checks.per_axis(2, checks.natural))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(extra >= stride for extra, stride in zip(self.output_padding or (), self.strides, strict=False)):
            raise ArgumentError(f"{title_of(self)}: `output_padding` must be less than `strides`.")

    def build(self, input_shape: OpenShape) -> None:
        self._add_kernel(*self.kernel_size, self.filters, self._count_channels(input_shape))
        self._add_bias(self.filters)

    def _margins(self, image: Shape, window: Window) -> nn.Padding:
        margins = []
        extras = (None, *(self.output_padding or (None, None)))[-2:]
        for extent, stride, extra in zip(window.extent, window.strides, extras, strict=True):
            if self.padding == "valid":
                margins.append((0, -max(stride - extent, 0) if extra is None else -extra))
            else:
                total = extent - (stride if extra is None else extent % 2 + extra)
                before = max(total, 0) // 2
                margins.append((before, total - before))
        return margins

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_last(weight.shape) if weight.name == "kernel" else None

    def _multiplied(self, image: Tensor, mask: Tensor | None, window: Window) -> tuple[Tensor, Tensor | None]:
        return image, mask

    def call(self, inputs: Tensor) -> Tensor:
        return self._slide(nn.convolve_transposed, inputs, self.kernel, self.bias)


class Conv1DTranspose(_Transposed):
    """The transpose of Conv1D: `strides` lengthens the sequence."""

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    padding: PaddingMode = "valid"
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)
    output_padding: Annotated[Shape | None, checks.optional(checks.per_axis(1, checks.natural))] = None


class Conv2DTranspose(_Transposed):
    """The transpose of Conv2D: `strides` enlarges the image."""

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"


def margins_of(layer: _Transposed, window: Window) -> nn.Padding:
    """What it cuts from each end of its full result."""
    return layer._margins((), window)
