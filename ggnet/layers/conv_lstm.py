"""LSTMs whose products are convolutions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, Rate, Seed
from ggnet.constraints import ConstraintLike
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn, sliding
from ggnet.graph.control import scan
from ggnet.graph.noise import dropout_mask
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Shape, Tensor
from ggnet.graph.variable import Variable
from ggnet.initializers import InitializerLike
from ggnet.layers import cells
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.convolution import Sliding
from ggnet.layers.core import Affine
from ggnet.layers.recurrent import OwnCell
from ggnet.layers.shapes import feature_count, require_rank
from ggnet.layers.spatial import PaddingMode, Sizes1D, Sizes2D, Sizes3D
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike

__all__ = ["ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"]


def _gates(x: Tensor, kernel: Tensor, window: Window, mode: str, masks: Sequence[Tensor]) -> Tensor:
    """The terms of all four gates. With dropout, each sees `x` through a mask of its own."""

    def convolve(x: Tensor, kernel: Tensor) -> Tensor:
        rows = f.reshape(x, (-1, *x.shape[1 - kernel.ndim :]))
        y = sliding.convolved(rows, kernel, None, window, nn.window_padding(mode, sliding.image_size(rows), window))
        return f.reshape(y, x.shape[: 1 - kernel.ndim] + y.shape[1:])

    if not masks:
        return convolve(x, kernel)
    return f.concatenate(
        [convolve(x * mask, part) for mask, part in zip(masks, f.split(kernel, 4, -1), strict=True)], -1
    )


class _ConvLSTM(Sliding, Affine, OwnCell):
    filters: Count
    """The number of channels of the states and of the output."""
    kernel_size: Sizes2D
    strides: Sizes2D = (1, 1)
    padding: PaddingMode = "valid"
    _: KW_ONLY
    activation: ActivationLike = "tanh"
    """The activation of the new values, and of the memory where it is read."""
    recurrent_activation: ActivationLike = "sigmoid"
    """The activation of the gates."""
    recurrent_initializer: InitializerLike = "orthogonal"
    """Gives the first values of the recurrent kernel: a name, an initializer or a function."""
    recurrent_regularizer: RegularizerLike = None
    """A penalty on the recurrent kernel that is added to the loss."""
    recurrent_constraint: ConstraintLike = None
    """A limit on the recurrent kernel that is applied after each update."""
    unit_forget_bias: Flag = True
    """Whether the forget gate's bias starts at 1, so that it remembers at first."""
    dropout: Rate = 0.0
    """In training, the fraction of the input's values that is dropped. One mask holds for all steps."""
    recurrent_dropout: Rate = 0.0
    """The same for the state, where it enters the recurrent product."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""

    def build(self, input_shape: OpenShape) -> None:
        rank, width = len(self.kernel_size) + 3, 4 * self.filters
        self._step = tuple(feature_count(input_shape, rank, axis) for axis in range(2, rank))
        self._add_kernel(*self.kernel_size, self._count_channels((None, *self._step)), width)
        self.recurrent_kernel = self.add_weight(
            (*self.kernel_size, self.filters, width),
            self.recurrent_initializer,
            regularizer=self.recurrent_regularizer,
            constraint=self.recurrent_constraint,
            name="recurrent_kernel",
        )
        opened = cells.with_open_forget_gate(self.bias_initializer)
        self._add_bias(width, initializer=opened if self.unit_forget_bias else None)

    def _matrix(self, weight: Variable) -> None:
        return None

    def _require_sequences(self, x: Tensor) -> None:
        require_rank(x.shape, len(self._step) + 2)
        if x.shape[2:] != self._step:
            raise ShapeError(f"It was built for steps of shape {self._step}.")

    def _zero_states(self, batch: int) -> list[Any]:
        step = self._last(f.zeros((batch, *self._step)))
        shape = _gates(step, self.kernel, self._window, self.padding, ()).shape
        return [self._restored(f.zeros((*shape[:-1], self.filters)))] * 2

    def _recur(self, x: Tensor, states: list[Any], mask: Tensor | None, training: bool) -> cells.Run:
        def masks(shape: Shape, rate: float) -> list[Tensor]:
            return [dropout_mask(shape, rate, self.seed) for _ in range(4 if training and rate else 0)]

        is_first = self.data_format == sliding.FIRST
        x, states = f.moveaxis(x, 2, -1) if is_first else x, list(map(self._last, states))
        terms = _gates(x, self.kernel, self._window, self.padding, masks(x.shape[1:], self.dropout))
        kept = masks(states[0].shape, self.recurrent_dropout)
        window = sliding.window_of(self.kernel_size, (1,) * len(self.kernel_size))
        activate, gate = map(activation_function, (self.activation, self.recurrent_activation))

        def step(old: list[Tensor], row: tuple[Tensor, Tensor | None]) -> tuple[list[Tensor], Tensor]:
            sums = row[0] + _gates(old[0], self.recurrent_kernel, window, "same", kept)
            enter, forget, candidate, show = f.split(sums, 4, -1)
            c = gate(forget) * old[1] + gate(enter) * activate(candidate)
            new = [cells.where_real(row[1], *pair) for pair in zip((gate(show) * activate(c), c), old, strict=True)]
            return new, new[0]

        last, outputs = scan(step, states, (nn.biased(terms, self.bias), mask))
        return f.moveaxis(outputs, -1, 2) if is_first else outputs, list(map(self._restored, last))


class ConvLSTM1D(_ConvLSTM):
    """An `LSTM` over a series of sequences, whose products are convolutions.

    Shapes:
        input: (batch, time, length, channels)
        output: (batch, new length, filters), with time after the batch if `return_sequences`
        states: [h, c], each like one step's output
        weights: `kernel` (kernel_size..., channels, 4 · filters), `recurrent_kernel` (kernel_size..., filters, 4 ·
            filters) and `bias` (4 · filters,)
    """

    kernel_size: Sizes1D
    strides: Sizes1D = (1,)
    _: KW_ONLY
    dilation_rate: Sizes1D = (1,)


class ConvLSTM2D(_ConvLSTM):
    """An `LSTM` over a series of images, whose products are convolutions.

    Shapes:
        input: (batch, time, height, width, channels)
        output: (batch, new height, new width, filters), with time after the batch if `return_sequences`
        states: [h, c], each like one step's output
        weights: `kernel` (kernel_size..., channels, 4 · filters), `recurrent_kernel` (kernel_size..., filters, 4 ·
            filters) and `bias` (4 · filters,)
    """

    strides: Annotated[Any, checks.per_axis(2, checks.count)] = 1
    _: KW_ONLY
    dilation_rate: Annotated[Any, checks.per_axis(2, checks.count)] = 1


class ConvLSTM3D(_ConvLSTM):
    """An `LSTM` over a series of volumes, whose products are convolutions.

    Shapes:
        input: (batch, time, depth, height, width, channels)
        output: (batch, new depth, new height, new width, filters), with time after the batch if `return_sequences`
        states: [h, c], each like one step's output
        weights: `kernel` (kernel_size..., channels, 4 · filters), `recurrent_kernel` (kernel_size..., filters, 4 ·
            filters) and `bias` (4 · filters,)
    """

    kernel_size: Sizes3D
    strides: Annotated[Any, checks.per_axis(3, checks.count)] = 1
    _: KW_ONLY
    dilation_rate: Annotated[Any, checks.per_axis(3, checks.count)] = 1
