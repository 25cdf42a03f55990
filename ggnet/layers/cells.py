"""What a recurrent layer does at each step. The built-in cells and layers share their weights and their kernels."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, cast

import numpy as np

from ggnet import initializers
from ggnet.base import checks, tree
from ggnet.base.checks import Count, Flag, Rate, Seed
from ggnet.base.configurable import overridden
from ggnet.constraints import ConstraintLike
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import low_rank, nn, trace
from ggnet.graph.control import scan
from ggnet.graph.matrices import note_inputs
from ggnet.graph.noise import dropout_mask
from ggnet.graph.recurrence import Cell, recur
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.initializers import InitializerLike
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.core import Affine
from ggnet.layers.layer import Layer
from ggnet.layers.linears import Linear, Linears
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.structure import parameters_of, title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike
from ggnet.tracing.function import run_or_trace

#: The output after every step, as (time, batch, ...), and the final states.
Run = tuple[Tensor, list[Tensor]]


class Gates(Affine):
    """The weights of a built-in cell, and its run over a whole sequence."""

    units: Count
    """The width of the state and of the output."""
    activation: ActivationLike = "tanh"
    """What gives the state its new values: a name or a function."""
    _: KW_ONLY
    recurrent_initializer: InitializerLike = "orthogonal"
    """Gives the first values of the recurrent kernel: a name, an initializer or a function."""
    recurrent_regularizer: RegularizerLike = None
    """A penalty on the recurrent kernel that is added to the loss."""
    recurrent_constraint: ConstraintLike = None
    """A limit on the recurrent kernel that is applied after each update."""
    dropout: Rate = 0.0
    """In training, the fraction of the input's values that is dropped. One mask holds for all steps."""
    recurrent_dropout: Rate = 0.0
    """The same for the state, where it enters the recurrent product."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""

    _gates: ClassVar[int] = 1
    _states: ClassVar[int] = 1
    #: Of its input.
    _rank: ClassVar[int] = 2

    def build(self, input_shape: OpenShape) -> None:
        width = self._gates * self.units
        self._add_kernel(feature_count(input_shape, self._rank), width)
        self.recurrent_kernel = self.add_weight(
            (self.units, width),
            self.recurrent_initializer,
            regularizer=self.recurrent_regularizer,
            constraint=self.recurrent_constraint,
            name="recurrent_kernel",
        )
        self._build_bias(width)

    def _build_bias(self, width: int) -> None:
        self._add_bias(width)

    def _cell(self) -> tuple[Cell, Tensor | None]:
        """The recipe of a step, and the bias of the input's projection."""
        raise NotImplementedError

    def _linears(self) -> Linears:
        cell, second = self._cell()[0], self.bias if self.bias is not None and self.bias.ndim == 2 else None
        matrices = Linear(self.kernel, self.bias, "_input"), Linear(self.recurrent_kernel, second, "_recurrent")
        is_usual = cell.kind != "gru_reset_before" and (cell.activation, cell.gate) == (f.tanh, f.sigmoid)
        sizes = {"OUT_SIZE": self.units, "STATE_SIZE": self.units * self._states}
        return Linears(matrices, sizes, "" if is_usual else "reset_after=False or other activations")

    def _zero_states(self, batch: int) -> list[Tensor]:
        return [f.zeros((batch, self.units))] * self._states

    def _recur(self, x: Tensor, states: Sequence[Tensor], mask: Tensor | None, training: bool) -> Run:
        """`x` and `mask` have time first."""
        require_features(x, self.kernel.shape[0], 3)
        cell, bias = self._cell()
        if training and self.recurrent_dropout:
            masks = [dropout_mask(states[0].shape, self.recurrent_dropout, self.seed) for _ in range(self._gates)]
            cell = cell._replace(dropout=masks)
        outputs, *last = recur(cell, self._project(x, bias, training), states, mask)

        def by_row(steps: Tensor) -> tuple[Tensor, Tensor | None]:
            return f.swapaxes(steps, 0, 1), None if mask is None else f.transpose(mask)

        note_inputs(self.kernel, lambda: by_row(x))
        note_inputs(self.recurrent_kernel, lambda: by_row(f.concatenate([states[0][None], outputs])[:-1]))
        return outputs, last

    def _project(self, x: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        """All steps' input terms in one product. A dropout mask holds for all steps."""
        if not (training and self.dropout):
            return low_rank.dense(x, self.kernel, bias)
        parts = self._gates if self.recurrent_dropout else 1
        kernels = f.split(self.kernel, parts, 1)
        y = f.concatenate(
            [nn.dense(x * dropout_mask(x.shape[1:], self.dropout, self.seed), one, None) for one in kernels], -1
        )
        return nn.biased(y, bias)


class SimpleGates(Gates):
    def _cell(self) -> tuple[Cell, Tensor | None]:
        return Cell("simple", self.recurrent_kernel, None, activation_function(self.activation)), self.bias


class _Gated(Gates):
    recurrent_activation: ActivationLike = "sigmoid"
    """The activation of the gates."""

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # In Keras this only groups the products otherwise.
        checks.checked(
            type(self).__name__, "implementation", arguments.pop("implementation", 2), checks.one_of(0, 1, 2)
        )
        return super()._as_fields(arguments)

    def _gated_cell(self, kind: str, bias: Tensor | None = None) -> Cell:
        activation, gate = map(activation_function, (self.activation, self.recurrent_activation))
        return Cell(kind, self.recurrent_kernel, bias, activation, gate)


def with_open_forget_gate(initializer: Any) -> Callable[..., Array]:
    """For the bias of an LSTM's four gates."""

    def initialize(shape: Shape, dtype: Any = None) -> Array:
        values = np.array(initializers.get(initializer)(shape, dtype=dtype))
        values.reshape(4, -1)[1] = 1
        return values

    return initialize


class LSTMGates(_Gated):
    _: KW_ONLY
    unit_forget_bias: Flag = True
    """Whether the forget gate's bias starts at 1, so that it remembers at first."""
    _gates, _states = 4, 2

    def _build_bias(self, width: int) -> None:
        opened = with_open_forget_gate(self.bias_initializer)
        self._add_bias(width, initializer=opened if self.unit_forget_bias else None)

    def _cell(self) -> tuple[Cell, Tensor | None]:
        return self._gated_cell("lstm"), self.bias


class GRUGates(_Gated):
    _: KW_ONLY
    reset_after: Flag = True
    """Whether the reset gate acts after the recurrent product, which then has its own bias, or before it."""
    _gates = 3

    def _build_bias(self, width: int) -> None:
        self._add_bias(*((2, width) if self.reset_after else (width,)))

    def _cell(self) -> tuple[Cell, Tensor | None]:
        if not self.reset_after:
            return self._gated_cell("gru_reset_before"), self.bias
        input_bias, recurrent_bias = (None, None) if self.bias is None else f.unstack(self.bias)
        return self._gated_cell("gru", recurrent_bias), input_bias


def require_states(given: Any, zeros: Any, what: str) -> list[Tensor]:
    """`given` as a flat list, if it has the shapes of `zeros`."""
    states = [as_tensor(x) for x in tree.leaves(given)]
    if (shapes := [x.shape for x in states]) != (wanted := [x.shape for x in tree.leaves(zeros)]):
        amount = f"be {len(wanted)} of shape {wanted[0]}" if len(set(wanted)) == 1 else f"have the shapes {wanted}"
        raise ShapeError(f"{what} must {amount}, got the shapes {shapes}.")
    return states


class _Cell(Gates):
    @property
    def state_size(self) -> int | list[int]:
        """The width of its state, or of each."""
        return self.units if self._states == 1 else [self.units] * self._states

    @property
    def output_size(self) -> int:
        """The width of its output."""
        return self.units

    def get_initial_state(self, batch_size: int) -> Any:
        """Its states for `batch_size` rows: a list of zeros."""
        return run_or_trace(lambda: self._zero_states(batch_size))

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> Any:
        require_features(inputs, self.kernel.shape[0], 2)
        given = require_states(states, self._zero_states(inputs.shape[0]), "`states`")
        _, last = self._recur(inputs[None], given, None, training)
        return last[0], last if isinstance(states, list | tuple) else last[0]


class SimpleRNNCell(_Cell, SimpleGates):
    """One step of a `SimpleRNN`: `output, states = cell(inputs, states)`.

    Shapes:
        input: (batch, features)
        output: (batch, units)
        states: [h], of shape (batch, units)
        weights: `kernel` (features, units), `recurrent_kernel` (units, units) and `bias` (units,)
    """


class LSTMCell(_Cell, LSTMGates):
    """One step of an `LSTM`: `output, [h, c] = cell(inputs, [h, c])`.

    Shapes:
        input: (batch, features)
        output: (batch, units)
        states: [h, c], each (batch, units)
        weights: `kernel` (features, 4 · units), `recurrent_kernel` (units, 4 · units) and `bias` (4 · units,)

    Example:
        >>> cell = L.LSTMCell(4)
        >>> output, (h, c) = cell(np.ones((2, 3)), cell.get_initial_state(2))
        >>> output.shape
        (2, 4)
    """


class GRUCell(_Cell, GRUGates):
    """One step of a `GRU`: `output, states = cell(inputs, states)`.

    Shapes:
        input: (batch, features)
        output: (batch, units)
        states: [h], of shape (batch, units)
        weights: `kernel` (features, 3 · units), `recurrent_kernel` (units, 3 · units) and `bias` (2, 3 · units), or (3
            · units,) without `reset_after`
    """


def a_cell(value: Any) -> Layer:
    if not isinstance(value, Layer) or not hasattr(value, "state_size"):
        raise checks.Expected("a layer with a `state_size` and a `call(inputs, states)`", wrong_type=True)
    return value


def _sizes(cell: Any) -> list[int]:
    return [checks.checked(title_of(cell), "state_size", size, checks.count) for size in tree.leaves(cell.state_size)]


def zero_states(cell: Any, batch: int) -> list[Any]:
    """Nested as the cell takes them."""
    if not hasattr(cell, "get_initial_state"):
        return [f.zeros((batch, size)) for size in _sizes(cell)]
    states = tree.transform(as_tensor, cell.get_initial_state(batch_size=batch))
    return list(states) if isinstance(states, list | tuple) else [states]


def build_cell(cell: Any, shape: OpenShape) -> None:
    """One whose `build` wants more than its input's shape waits for its first call."""
    if len(parameters_of(type(cell).build)) == 1:
        cell.build(shape)


class StackedRNNCells(Layer):
    """One cell made of several, of which each takes the output of the one before.

    Shapes:
        input: (batch, features)
        output: that of the last cell
        states: a list with each cell's states
        weights: those of the cells
    """

    cells: Annotated[Sequence[Layer], checks.sequence(a_cell)]
    """At least one cell, from the first to the last."""
    _fixed = ("cells",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cells:
            raise ArgumentError(f"{title_of(self)} needs at least one cell.")

    @property
    def state_size(self) -> list[Any]:
        """That of each cell."""
        return [cast(Any, cell).state_size for cell in self.cells]

    @property
    def output_size(self) -> int:
        """That of the last cell."""
        return _output_size(self.cells[-1])

    def build(self, input_shape: OpenShape) -> None:
        for cell in self.cells:
            build_cell(cell, input_shape)
            input_shape = (input_shape[0], _output_size(cell))

    def get_initial_state(self, batch_size: int) -> Any:
        """A list of each cell's first states, for `batch_size` rows."""
        return run_or_trace(lambda: [zero_states(cell, batch_size) for cell in self.cells])

    def call(self, inputs: Tensor, states: Any) -> Any:
        zeros, new = self.get_initial_state(inputs.shape[0]), []
        for cell, own in zip(self.cells, tree.refill(zeros, require_states(states, zeros, "`states`")), strict=True):
            inputs, own = cell(inputs, own)
            new.append(own if isinstance(own, list | tuple) else [own])
        return inputs, new


def _output_size(cell: Any) -> int:
    return int(getattr(cell, "output_size", None) or _sizes(cell)[0])


def run_cell(cell: Any, x: Tensor, states: list[Any], mask: Tensor | None, training: bool) -> Run:
    """`x` and `mask` have time first. A masked step keeps the nested `states`, and repeats the last output."""
    if cell.built and not (overridden(type(cell), "call") or cell.activity_regularizer):
        trace.current().met[id(cell)] = cell
        if isinstance(cell, Gates):
            return cell._recur(x, states, mask, training)
        if isinstance(cell, StackedRNNCells):
            last: list[Tensor] = []
            for inner, own in zip(cell.cells, states, strict=True):
                x, new = run_cell(inner, x, own, mask, training)
                last += new
            return x, last

    def step(old: list[Tensor], row: tuple[Tensor, Tensor | None]) -> tuple[list[Tensor], Tensor]:
        match cell(row[0], tree.refill(states, old)):
            case (Tensor() as output, given):
                new = require_states(given, old, f"The new states of {title_of(cell)}")
                return [where_real(row[1], *pair) for pair in zip(new, old, strict=True)], output
        raise ArgumentTypeError(f"The `call` of {title_of(cell)} must return (output, states).")

    last, outputs = scan(step, first := tree.leaves(states), (x, mask))
    if mask is not None:
        before = first[0] if first[0].shape == outputs.shape[1:] else f.zeros(outputs.shape[1:])
        _, outputs = scan(lambda old, row: (where_real(row[0], row[1], old),) * 2, before, (mask, outputs))
    return outputs, last


def where_real(is_real: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    return new if is_real is None else f.where(f.reshape(is_real, (-1, *(1,) * (new.ndim - 1))), new, old)
