"""Recurrent layers over (batch, time, features)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from ggnet.base import checks, tree
from ggnet.base.checks import Flag
from ggnet.base.configurable import Computed
from ggnet.errors import ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.state import State, Stateful, restore
from ggnet.graph.tensor import Shape, Tensor, as_tensor
from ggnet.graph.variable import STATE, Variable
from ggnet.layers import cells
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import require_features, require_steps
from ggnet.layers.stream_state import StreamState
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.tracing.function import run_or_trace


class Looping(Layer, Stateful):
    """The base of recurrent layers. A masked step keeps the state and repeats the output before it."""

    _: KW_ONLY
    return_sequences: Flag = False
    """Whether it gives the output of every step, and not only the last."""
    return_state: Flag = False
    """Whether it gives `(output, *states)`, with the states after the last step."""
    go_backwards: Flag = False
    """Whether it reads the sequence from its end. The outputs come in the order of reading."""
    zero_output_for_mask: Flag = False
    """Whether a masked step gives zeros, in place of the output before it."""
    stateful: Flag = False
    """Whether each batch starts from the last states of the one before, until `reset_state()`. The first batch fixes
    the number of rows. Pass `shuffle=False` to `fit`."""
    unroll: Flag = False
    """Accepted as in Keras. It changes nothing."""

    #: Whether its first states may be other than zeros.
    _has_own_start: ClassVar[bool] = True
    _carried: Sequence[Variable] = ()
    _caches = frozenset(("_carried",))

    def _zero_states(self, batch: int) -> list[Any]:
        raise NotImplementedError

    def _recur(self, x: Tensor, states: list[Any], mask: Tensor | None, training: bool) -> cells.Run:
        raise NotImplementedError

    def call(
        self,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
        stream: StreamState | None = None,
    ) -> Any:
        self._require_sequences(sequences)
        batch, length, *_ = sequences.shape
        zeros = self._zero_states(batch)
        states = cells.require_states(zeros if initial_state is None else initial_state, zeros, "`initial_state`")
        if stream and self.go_backwards:
            stream.refuse("it reads the sequence from its end")
        carried = [stream.state(f"state_{n}", x.shape) for n, x in enumerate(states)] if stream else self._kept(states)
        if stream and (initial_state is not None or self._has_own_start):
            states = [f.where(stream.positions()[0], *pair) for pair in zip(carried, states, strict=True)]
        elif carried and initial_state is None:
            states = list(map(as_tensor, carried))
        x = f.swapaxes(sequences, 0, 1)
        if mask is not None:
            if (given := as_tensor(mask).shape)[2:]:
                raise ShapeError(
                    f"Its padding mask has the shape {given}, but it can skip only whole steps. Masking marks each "
                    "place of the other axes, so give it steps that are flat, and reshape them with TimeDistributed."
                )
            mask = f.transpose(f.broadcast_to(f.not_equal(mask, 0), (batch, length)))
        if self.go_backwards:
            x, mask = f.flip(x, 0), None if mask is None else f.flip(mask, 0)

        outputs, states = self._recur(x, tree.refill(zeros, states), mask, training)
        for variable, state in zip(carried, states, strict=False):
            variable.assign(state)
        output = outputs if self.return_sequences else self._final(outputs, states)
        if mask is not None and self.zero_output_for_mask:
            real = mask if self.return_sequences else mask[-1]
            output = output * f.reshape(real, real.shape + (1,) * (output.ndim - real.ndim))
        if self.return_sequences:
            output = f.swapaxes(output, 0, 1)
        return (output, *tree.refill(zeros, states)) if self.return_state else output

    def get_initial_state(self, batch_size: int) -> Any:
        """The list of states that it starts from for `batch_size` rows, unless it is given others."""
        return run_or_trace(lambda: self._zero_states(batch_size))

    def _require_sequences(self, x: Tensor) -> None:
        require_steps(x.shape)

    def _final(self, outputs: Tensor, states: list[Tensor]) -> Tensor:
        return f.get_item(outputs, -1)

    def compute_mask(self, inputs: Tensor, mask: Any) -> Any:
        if mask is None or not self.return_sequences:
            return None
        # The outputs come in the order in which the steps were read.
        return f.flip(mask, -1) if self.go_backwards else as_tensor(mask)

    # With stateful=True

    def _kept(self, states: Sequence[Tensor]) -> Sequence[Variable]:
        """The first batch fixes their number of rows."""
        current = trace.current()
        if self.stateful and current.sharing:
            raise StateError(f"{title_of(self)} is stateful, so its batches cannot be shared among ranks.")
        if not self.stateful or current.is_dry:
            return ()
        if not self._carried:
            self._carry([x.shape for x in states])
        if (rows := self._carried[0].shape[0]) != states[0].shape[0]:
            raise ShapeError(
                f"It is stateful, and holds the states of {rows} rows. Give it batch_size={rows}, and a number of rows "
                "which that divides. For other sequences, use model.stream()."
            )
        return self._carried

    def _carry(self, shapes: Sequence[Shape]) -> None:
        vars(self)["_carried"] = [Variable.zeros(shape, "state") for shape in shapes]
        for variable in self._carried:
            variable.role = STATE

    @Computed
    def states(self) -> list[Variable]:
        """With stateful=True, what the next batch starts from. There are none before the first batch."""
        return list(self._carried)

    def reset_state(self) -> None:
        """With stateful=True, let the next batch start from zeros."""
        for variable in self._carried:
            variable.assign(np.zeros(variable.shape))

    reset_states = reset_state

    def _get_state(self, weights: Sequence[Variable]) -> State:
        values = {str(number): x.storage.read() for number, x in enumerate(self._carried)}
        return {"count": len(values), **values} if self.stateful else {}

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        values = [state[str(number)] for number in range(state["count"])]
        if [x.shape for x in values] != [x.shape for x in self._carried]:
            self._carry([x.shape for x in values])
            self._count_edit()
        for variable, value in zip(self._carried, values, strict=True):
            restore(variable, value)


class OwnCell(Looping):
    """The base of recurrent layers that hold their weights themselves, where Keras's have a cell for them."""

    _has_own_start = False

    @Computed
    def cell(self) -> Self:
        """The layer itself, so that `layer.cell.kernel` and the like work."""
        return self


class Recurrent(cells.Gates, OwnCell):
    """A built-in cell and its loop in one layer."""

    _rank = 3

    def _require_sequences(self, x: Tensor) -> None:
        require_features(x, self.kernel.shape[0], 3)

    def _final(self, outputs: Tensor, states: list[Tensor]) -> Tensor:
        return states[0]


class SimpleRNN(Recurrent, cells.SimpleGates):
    """The plain recurrent layer: `h = activation(x @ kernel + h @ recurrent_kernel + bias)` at each step.

    Call it as `layer(x)`, or as `layer(x, initial_state=states)` to start from other states than zeros. A masked step
    keeps the state and repeats the output before it.

    Shapes:
        input: (batch, time, features)
        output: (batch, units), or (batch, time, units) with `return_sequences`
        states: [h], of shape (batch, units)
        weights: `kernel` (features, units), `recurrent_kernel` (units, units) and `bias` (units,)
    """


class _Gated(Recurrent):
    _: KW_ONLY
    use_cudnn: Annotated[str | bool, checks.one_of("auto", True, False)] = "auto"
    """Accepted as in Keras. It changes nothing."""


class LSTM(_Gated, cells.LSTMGates):
    """Long short-term memory: a recurrent layer whose gates write to, keep and read a memory `c`.

    Call it as `layer(x)`, or as `layer(x, initial_state=states)` to start from other states than zeros. A masked step
    keeps the state and repeats the output before it.

    The weights hold the gates in the order i, f, c, o. Its `cell` is the layer itself. Keras 2's `implementation` is
    accepted, and changes nothing.

    Shapes:
        input: (batch, time, features)
        output: (batch, units), or (batch, time, units) with `return_sequences`
        states: [h, c], each (batch, units)
        weights: `kernel` (features, 4 · units), `recurrent_kernel` (units, 4 · units) and `bias` (4 · units,)

    Example:
        >>> outputs, h, c = L.LSTM(4, return_sequences=True, return_state=True)(np.ones((2, 5, 3)))
        >>> outputs.shape, h.shape
        ((2, 5, 4), (2, 4))
    """


class GRU(_Gated, cells.GRUGates):
    """Gated recurrent unit: a recurrent layer with one state, and gates that update and reset it.

    Call it as `layer(x)`, or as `layer(x, initial_state=states)` to start from other states than zeros. A masked step
    keeps the state and repeats the output before it.

    The weights hold the gates in the order z, r, h. Its `cell` is the layer itself. Keras 2's `implementation` is
    accepted, and changes nothing.

    Shapes:
        input: (batch, time, features)
        output: (batch, units), or (batch, time, units) with `return_sequences`
        states: [h], of shape (batch, units)
        weights: `kernel` (features, 3 · units), `recurrent_kernel` (units, 3 · units) and `bias` (2, 3 · units), or (3
            · units,) without `reset_after`

    Example:
        >>> L.GRU(4)(np.ones((2, 5, 3))).shape
        (2, 4)
    """


def _cell_or_cells(value: Any) -> Layer:
    return cells.StackedRNNCells(value) if isinstance(value, list | tuple) else cells.a_cell(value)


class RNN(Looping):
    """Runs a cell, or a list of them, over time.

    A cell of your own is a layer with a `state_size`, a `call(inputs, states)` that returns `(output, states)`, and
    perhaps a `get_initial_state(batch_size)`. Its `call` is traced once, whatever the length. `initial_state` and masks
    work as in `LSTM`.

    Shapes:
        input: (batch, time, ...)
        output: the cell's last, or (batch, time, ...) with `return_sequences`
        weights: those of the cell

    Example:
        >>> L.RNN([L.GRUCell(6), L.LSTMCell(4)])(np.ones((2, 5, 3))).shape
        (2, 4)
    """

    cell: Annotated[Layer, _cell_or_cells]
    """A cell, or a list of them, which becomes a `StackedRNNCells`."""
    return_sequences: Flag = False
    return_state: Flag = False
    go_backwards: Flag = False
    stateful: Flag = False
    _fixed = ("cell",)

    def build(self, input_shape: OpenShape) -> None:
        require_steps(input_shape)
        cells.build_cell(self.cell, (input_shape[0], *input_shape[2:]))

    def _zero_states(self, batch: int) -> list[Any]:
        return cells.zero_states(self.cell, batch)

    def _recur(self, x: Tensor, states: list[Any], mask: Tensor | None, training: bool) -> cells.Run:
        return cells.run_cell(self.cell, x, states, mask, training)
