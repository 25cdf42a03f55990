"""Recurrent layers over (batch, time, features)."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from ggnet import initializers
from ggnet.base import checks, tree
from ggnet.base.checks import Count, Flag, Rate, Seed
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.matrices import note_inputs
from ggnet.graph.noise import dropout_mask
from ggnet.graph.recurrence import Cell, recur
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.initializers import InitializerLike
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.core import Affine
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.stream_state import StreamState
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike


def _never_stateful(value: Any) -> bool:
    if checks.flag(value):
        raise checks.Expected("False (to carry the state from call to call, use model.stream())")
    return False


class Recurrent(Affine):
    """The base of recurrent layers. A masked step keeps the state and repeats the output before it."""

    units: Count
    activation: ActivationLike = "tanh"
    _: KW_ONLY
    recurrent_initializer: InitializerLike = "orthogonal"
    recurrent_regularizer: RegularizerLike = None
    dropout: Rate = 0.0
    recurrent_dropout: Rate = 0.0
    return_sequences: Flag = False
    return_state: Flag = False
    go_backwards: Flag = False
    zero_output_for_mask: Flag = False
    stateful: Annotated[bool, _never_stateful] = False
    #: In Keras this changes the speed and never the result.
    unroll: Flag = False
    seed: Seed = None

    _gates: ClassVar[int] = 1
    _states: ClassVar[int] = 1

    def build(self, input_shape: OpenShape) -> None:
        width = self._gates * self.units
        self._add_kernel(feature_count(input_shape, 3), width)
        self.recurrent_kernel = self.add_weight(
            (self.units, width),
            self.recurrent_initializer,
            regularizer=self.recurrent_regularizer,
            name="recurrent_kernel",
        )
        self._build_bias(width)

    def _build_bias(self, width: int) -> None:
        self._add_bias(width)

    def _cell(self) -> tuple[Cell, Tensor | None]:
        """The recipe of a step, and the bias of the input's projection."""
        raise NotImplementedError

    def call(
        self,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
        stream: StreamState | None = None,
    ) -> Any:
        require_features(sequences, self.kernel.shape[0], 3)
        batch, length, _ = sequences.shape
        states = self._initial_states(initial_state, batch)
        carried = [stream.state(f"state_{number}", x.shape) for number, x in enumerate(states)] if stream else []
        if stream and self.go_backwards:
            stream.refuse("it reads the sequence from its end")
        if stream and (initial_state is None or not stream._is_first()):
            states = list(carried)
        x = f.swapaxes(sequences, 0, 1)
        if mask is not None:
            mask = f.transpose(f.broadcast_to(f.not_equal(mask, 0), (batch, length)))
        if self.go_backwards:
            x, mask = f.flip(x, 0), None if mask is None else f.flip(mask, 0)

        cell, bias = self._cell()
        if training and self.recurrent_dropout:
            masks = [dropout_mask(states[0].shape, self.recurrent_dropout, self.seed) for _ in range(self._gates)]
            cell = cell._replace(dropout=masks)
        first = states[0]
        outputs, *states = recur(cell, self._project(x, bias, training), states, mask)
        for variable, state in zip(carried, states, strict=False):
            variable.assign(state)

        def by_row(steps: Tensor) -> tuple[Tensor, Tensor | None]:
            return f.swapaxes(steps, 0, 1), None if mask is None else f.transpose(mask)

        note_inputs(self.kernel, lambda: by_row(x))
        note_inputs(self.recurrent_kernel, lambda: by_row(f.concatenate([first[None], outputs])[:-1]))

        output = outputs if self.return_sequences else states[0]
        if mask is not None and self.zero_output_for_mask:
            output = output * f.expand_dims(mask if self.return_sequences else mask[-1], -1)
        if self.return_sequences:
            output = f.swapaxes(output, 0, 1)
        return (output, *states) if self.return_state else output

    def _initial_states(self, given: Any, batch: int) -> list[Tensor]:
        shape = (batch, self.units)
        states = [f.zeros(shape)] * self._states if given is None else [as_tensor(x) for x in tree.leaves(given)]
        if [x.shape for x in states] != [shape] * self._states:
            shapes = [x.shape for x in states]
            raise ShapeError(f"`initial_state` must be {self._states} of shape {shape}, got the shapes {shapes}.")
        return states

    def _project(self, x: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        """All steps' input terms in one product. A dropout mask holds for all steps."""
        if not (training and self.dropout):
            return nn.dense(x, self.kernel, bias)
        parts = self._gates if self.recurrent_dropout else 1
        kernels = f.split(self.kernel, parts, 1)
        y = f.concatenate(
            [nn.dense(x * dropout_mask(x.shape[1:], self.dropout, self.seed), one, None) for one in kernels], -1
        )
        return nn.biased(y, bias)

    def compute_mask(self, inputs: Tensor, mask: Any) -> Any:
        if mask is None or not self.return_sequences:
            return None
        # The outputs come in the order in which the steps were read.
        return f.flip(mask, -1) if self.go_backwards else as_tensor(mask)


class SimpleRNN(Recurrent):
    """`h = activation(x @ kernel + h @ recurrent_kernel + bias)`."""

    def _cell(self) -> tuple[Cell, Tensor | None]:
        return Cell("simple", self.recurrent_kernel, None, activation_function(self.activation)), self.bias


class _Gated(Recurrent):
    recurrent_activation: ActivationLike = "sigmoid"

    def _gated_cell(self, kind: str, bias: Tensor | None = None) -> Cell:
        activation, gate = map(activation_function, (self.activation, self.recurrent_activation))
        return Cell(kind, self.recurrent_kernel, bias, activation, gate)


class LSTM(_Gated):
    """Long short-term memory. The gates are in the order i, f, c, o, and the states are [h, c]."""

    _: KW_ONLY
    unit_forget_bias: Flag = True
    _gates, _states = 4, 2

    def _build_bias(self, width: int) -> None:
        def with_open_forget_gate(shape: Shape, dtype: Any = None) -> Array:
            values = np.array(initializers.get(self.bias_initializer)(shape, dtype=dtype))
            values[self.units : 2 * self.units] = 1
            return values

        self._add_bias(width, initializer=with_open_forget_gate if self.unit_forget_bias else None)

    def _cell(self) -> tuple[Cell, Tensor | None]:
        return self._gated_cell("lstm"), self.bias


class GRU(_Gated):
    """Gated recurrent unit. The gates are in the order z, r, h."""

    _: KW_ONLY
    reset_after: Flag = True
    _gates = 3

    def _build_bias(self, width: int) -> None:
        self._add_bias(*((2, width) if self.reset_after else (width,)))

    def _cell(self) -> tuple[Cell, Tensor | None]:
        if not self.reset_after:
            return self._gated_cell("gru_reset_before"), self.bias
        input_bias, recurrent_bias = (None, None) if self.bias is None else f.unstack(self.bias)
        return self._gated_cell("gru", recurrent_bias), input_bias


def state_count(layer: Recurrent) -> int:
    return layer._states
