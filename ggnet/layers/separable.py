"""Depthwise convolution of sequences, and the separable convolutions."""

from dataclasses import KW_ONLY

from ggnet.base.checks import Count
from ggnet.constraints import ConstraintLike
from ggnet.graph import sliding
from ggnet.graph.matrices import Matrix, note_inputs
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.initializers import InitializerLike
from ggnet.layers.convolution import Depthwise
from ggnet.layers.spatial import PaddingMode, Sizes1D, Sizes2D
from ggnet.layers.stream_state import StreamState
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike

__all__ = ["DepthwiseConv1D", "SeparableConv1D", "SeparableConv2D", "SeparableConvolution1D", "SeparableConvolution2D"]


class DepthwiseConv1D(Depthwise):
    """A convolution of each channel of a sequence by itself, giving `depth_multiplier` channels for each.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, channels · depth_multiplier)
        weights: `kernel` (kernel_size..., channels, depth_multiplier) and `bias` (channels · depth_multiplier,)
    """

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    padding: PaddingMode = "valid"
    depth_multiplier: Count = 1
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)


class _Separable(Depthwise):
    filters: Count
    """The number of output channels."""
    _: KW_ONLY
    pointwise_initializer: InitializerLike = "glorot_uniform"
    """Gives the first values of the pointwise kernel: a name, an initializer or a function."""
    pointwise_regularizer: RegularizerLike = None
    """A penalty on the pointwise kernel that is added to the loss."""
    pointwise_constraint: ConstraintLike = None
    """A limit on the pointwise kernel that is applied after each update."""

    def build(self, input_shape: OpenShape) -> None:
        channels, multiplier = self._count_channels(input_shape), self.depth_multiplier
        point = (1,) * len(self.kernel_size)
        self.depthwise_kernel = self._add("depthwise_kernel", "depthwise", *self.kernel_size, channels, multiplier)
        self.pointwise_kernel = self._add("pointwise_kernel", "pointwise", *point, channels * multiplier, self.filters)
        self.bias = self._add("bias", "bias", self.filters) if self.use_bias else None

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_first(weight.shape) if weight.name == "pointwise_kernel" else super()._matrix(weight)

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        x = self._slide(sliding.convolved_depthwise, inputs, self.depthwise_kernel, None, stream)
        note_inputs(self.pointwise_kernel, lambda: (x, None))
        return self._activated(sliding.convolved_pointwise(x, self.pointwise_kernel, self.bias))


class SeparableConv1D(_Separable):
    """A `DepthwiseConv1D`, and then a convolution of size 1 that mixes the channels.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, filters)
        weights: `depthwise_kernel` (kernel_size..., channels, depth_multiplier), `pointwise_kernel` (1, channels ·
            depth_multiplier, filters) and `bias` (filters,)
    """

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    padding: PaddingMode = "valid"
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)


class SeparableConv2D(_Separable):
    """A `DepthwiseConv2D`, and then a convolution of size 1 that mixes the channels.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, filters)
        weights: `depthwise_kernel` (kernel_size..., channels, depth_multiplier), `pointwise_kernel` (1, 1, channels ·
            depth_multiplier, filters) and `bias` (filters,)
    """

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"


SeparableConvolution1D, SeparableConvolution2D = SeparableConv1D, SeparableConv2D
