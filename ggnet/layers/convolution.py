"""Convolutions over sequences and images, and the bases of all others."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Count, Flag
from ggnet.base.configurable import overridden
from ggnet.constraints import ConstraintLike
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn, sliding
from ggnet.graph.matrices import Matrix, note_inputs
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Shape, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.initializers import InitializerLike
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.adapters import Adaptable
from ggnet.layers.core import Affine
from ggnet.layers.linears import Linear, Linears
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.spatial import PaddingMode, Sizes1D, Sizes2D, Spatial, spread_mask
from ggnet.layers.stream_state import LeftToPlan, StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike
from ggnet.tracing.function import run_or_trace


class Sliding(Spatial):
    """The base of layers that slide a kernel over their input."""

    _: KW_ONLY
    kernel_size: Sizes2D
    """The size of the window: a number, or one for each axis that it slides along."""
    strides: Sizes2D = (1, 1)
    """How far the window moves at a time: a number, or one for each axis."""
    padding: PaddingMode = "valid"
    """"valid" keeps the window inside the input. "same" adds zeros, so that a size n becomes `ceil(n / strides)`."""
    dilation_rate: Sizes2D = (1, 1)
    """The spacing of the kernel's taps: a number, or one for each axis. It and `strides` cannot both exceed 1."""
    activation: ActivationLike = None
    """A name such as "relu", or a function. None leaves the result linear."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sliding.require_steps_or_gaps(title_of(self), self.strides, self.dilation_rate)

    @property
    def _window(self) -> Window:
        return sliding.window_of(self.kernel_size, self.strides, self.dilation_rate)

    def _count_channels(self, input_shape: OpenShape) -> int:
        self._channels = feature_count(input_shape, len(self.kernel_size) + 2, self._channel_axis)
        return self._channels

    def _margins(self, image: Shape, window: Window) -> nn.Padding:
        return nn.window_padding(self.padding, image, window)

    def _patch_rows(self, patches: Tensor) -> Tensor:
        """The patches as (batch, height, width, ..., the columns of the kernel's matrix)."""
        raise NotImplementedError

    def _multiplied(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the kernel multiplies. A patch is padding if all of it is."""
        where = self._window, self._margins(sliding.image_size(x), self._window)
        if (mask := spread_mask(x)) is not None:
            mask = f.max(sliding.patches(mask[..., None], *where), (3, 4, 5))
        return self._patch_rows(sliding.patches(x, *where)), mask

    def _slide(
        self,
        convolve: Callable[..., Tensor],
        inputs: Tensor,
        kernel: Variable,
        bias: Tensor | None,
        stream: StreamState | None = None,
    ) -> Tensor:
        """The result has its channels last."""
        require_features(inputs, self._channels, len(self.kernel_size) + 2, self._channel_axis)
        x = self._last(inputs, stream=stream)
        note_inputs(kernel, lambda: self._multiplied(x))
        return convolve(x, kernel, bias, self._window, self._margins(sliding.image_size(x), self._window))

    def _activated(self, y: Tensor) -> Tensor:
        """The output, from a result with its channels last."""
        return activation_function(self.activation)(self._restored(y))


class Convolution(Sliding, Affine, Adaptable):
    filters: Count
    """The number of output channels."""
    _: KW_ONLY
    groups: Count = 1
    """Splits the channels and the filters into so many groups, each convolved by itself. It must divide both."""

    def build(self, input_shape: OpenShape) -> None:
        channels = self._count_channels(input_shape)
        if channels % self.groups or self.filters % self.groups:
            raise ShapeError(f"groups={self.groups} must divide its {channels} channels and {self.filters} filters.")
        self._add_kernel(*self.kernel_size, channels // self.groups, self.filters)
        self._add_bias(self.filters)
        self._add_lora()

    def _patch_rows(self, patches: Tensor) -> Tensor:
        by_group = f.moveaxis(f.reshape(patches, (*patches.shape[:5], self.groups, -1)), 5, 3)
        return f.reshape(by_group, (*by_group.shape[:4], -1))

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        """The convolution of `inputs` with a `kernel` of the shape of its own, without bias or activation.

        A subclass may call it, or override it.
        """

        def with_this_kernel(x: Tensor, _: Tensor, *others: Any) -> Tensor:
            if (shape := as_tensor(kernel).shape) != self.kernel.shape:
                raise ShapeError(f"`kernel` must have the shape {self.kernel.shape}, got {shape}.")
            return sliding.convolved(x, kernel, *others)

        return run_or_trace(lambda: self._restored(self._slide(with_this_kernel, as_tensor(inputs), self.kernel, None)))

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        if not overridden(type(self), "convolution_op"):
            return self._activated(self._slide(sliding.convolved, inputs, self.kernel, self.bias, stream))
        if stream:
            raise LeftToPlan
        return self._activated(nn.biased(self._last(self.convolution_op(inputs, self.kernel)), self.bias))


class Conv1D(Convolution):
    """Convolution along a sequence. It drops a padding mask.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, filters)
        weights: `kernel` (kernel_size..., channels / groups, filters) and `bias` (filters,)

    Example:
        >>> L.Conv1D(8, 3, padding="causal")(np.ones((2, 10, 4))).shape
        (2, 10, 8)
    """

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    padding: Annotated[str, checks.one_of("valid", "same", "causal")] = "valid"
    """"valid" keeps the window inside the input. "same" adds zeros at both ends, so that a length n becomes `ceil(n /
    strides)`. "causal" adds them at the start, so that no output sees a later input."""
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)

    def _linears(self) -> Linears:
        (taps,), (gap,), inputs = self.kernel_size, self.dilation_rate, self._channels
        sizes = {"IN_SIZE": inputs, "OUT_SIZE": self.filters, "STATE_SIZE": inputs * gap * (taps - 1)}
        linear = Linear(self.kernel, self.bias, kind="a grouped Conv1D" * (self.groups > 1))
        unusual = "groups or a dilation" * (max(self.groups, gap) > 1)
        return Linears([linear], sizes | {"DELAY": (taps - 1) // 2}, unusual)


class Conv2D(Convolution):
    """Convolution over an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, filters)
        weights: `kernel` (kernel_size..., channels / groups, filters) and `bias` (filters,)

    Example:
        >>> L.Conv2D(8, 3, activation="relu")(np.ones((2, 10, 10, 3))).shape
        (2, 8, 8, 8)
    """

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"

    def _linears(self) -> Linears:
        unusual = "groups or a dilation" * (max(self.groups, *self.dilation_rate) > 1)
        return Linears([Linear(self.kernel, self.bias, kind="Conv2D")], {}, unusual)


class Depthwise(Sliding):
    _: KW_ONLY
    depth_multiplier: Count = 1
    """The number of kernels for each input channel."""
    use_bias: Flag = True
    """Whether a learned bias is added."""
    depthwise_initializer: InitializerLike = "glorot_uniform"
    """Gives the first values of the depthwise kernel: a name, an initializer or a function."""
    bias_initializer: InitializerLike = "zeros"
    """Gives the first values of the bias: a name, an initializer or a function."""
    depthwise_regularizer: RegularizerLike = None
    """A penalty on the depthwise kernel that is added to the loss."""
    bias_regularizer: RegularizerLike = None
    """A penalty on the bias that is added to the loss."""
    depthwise_constraint: ConstraintLike = None
    """A limit on the depthwise kernel that is applied after each update."""
    bias_constraint: ConstraintLike = None
    """A limit on the bias that is applied after each update."""

    def _add(self, name: str, kind: str, *shape: int) -> Variable:
        """A weight with the options whose names begin with `kind`."""
        options = {key: getattr(self, f"{kind}_{key}") for key in ("initializer", "regularizer", "constraint")}
        return self.add_weight(shape, name=name, **options)

    def build(self, input_shape: OpenShape) -> None:
        channels = self._count_channels(input_shape)
        self.kernel = self._add("kernel", "depthwise", *self.kernel_size, channels, self.depth_multiplier)
        self.bias = self._add("bias", "bias", channels * self.depth_multiplier) if self.use_bias else None

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_first(weight.shape, -2) if weight.name in ("kernel", "depthwise_kernel") else None

    def _patch_rows(self, patches: Tensor) -> Tensor:
        return f.reshape(f.moveaxis(patches, 5, 3), (*patches.shape[:3], self._channels, -1))

    def call(self, inputs: Tensor, stream: StreamState | None = None) -> Tensor:
        return self._activated(self._slide(sliding.convolved_depthwise, inputs, self.kernel, self.bias, stream))


class DepthwiseConv2D(Depthwise):
    """A convolution of each channel of an image by itself, giving `depth_multiplier` channels for each.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, channels · depth_multiplier)
        weights: `kernel` (kernel_size..., channels, depth_multiplier) and `bias` (channels · depth_multiplier,)
    """

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"
    depth_multiplier: Count = 1


class Transposed(Sliding, Affine):
    filters: Count
    """The number of output channels."""
    _: KW_ONLY
    output_padding: Annotated[Shape | None, checks.optional(checks.per_axis(2, checks.natural))] = None
    """Cells to add at the end of each axis, fewer than `strides`. If given, a size n becomes `(n - 1) * strides +
    output_padding` plus the window's size for "valid", or plus that modulo 2 for "same"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sliding.require_less_than_strides(title_of(self), self.output_padding, self.strides)

    def build(self, input_shape: OpenShape) -> None:
        self._add_kernel(*self.kernel_size, self.filters, self._count_channels(input_shape))
        self._add_bias(self.filters)

    def _margins(self, image: Shape, window: Window) -> nn.Padding:
        return sliding.transposed_margins(self.padding, window, self.output_padding)

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_last(weight.shape) if weight.name == "kernel" else None

    def _multiplied(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, spread_mask(x)

    def call(self, inputs: Tensor) -> Tensor:
        return self._activated(self._slide(sliding.convolved_transposed, inputs, self.kernel, self.bias))


class Conv1DTranspose(Transposed):
    """The transpose of `Conv1D`: `strides` lengthens a sequence.

    Shapes:
        input: (batch, time, channels)
        output: (batch, new time, filters)
        weights: `kernel` (kernel_size..., filters, channels) and `bias` (filters,)
    """

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    """The factor by which it enlarges: a number, or one for each axis."""
    padding: PaddingMode = "valid"
    """With "same", a size n becomes `n * strides`. "valid" adds as much as the window exceeds the stride."""
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)
    output_padding: Annotated[Shape | None, checks.optional(checks.per_axis(1, checks.natural))] = None

    def _linears(self) -> Linears:
        taps, outputs, inputs = self.kernel.shape
        sizes = {"KERNEL_SIZE": taps, "STRIDE": self.strides[0], "IN_CHANNELS": inputs, "OUT_CHANNELS": outputs}
        return Linears([Linear(self.kernel, self.bias, output_axes=-1)], sizes)


class Conv2DTranspose(Transposed):
    """The transpose of `Conv2D`: `strides` enlarges an image.

    Shapes:
        input: (batch, height, width, channels)
        output: (batch, new height, new width, filters)
        weights: `kernel` (kernel_size..., filters, channels) and `bias` (filters,)

    Example:
        >>> L.Conv2DTranspose(8, 3, strides=2, padding="same")(np.ones((2, 5, 5, 3))).shape
        (2, 10, 10, 8)
    """

    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    """The factor by which it enlarges: a number, or one for each axis."""
    padding: PaddingMode = "valid"
    """With "same", a size n becomes `n * strides`. "valid" adds as much as the window exceeds the stride."""
