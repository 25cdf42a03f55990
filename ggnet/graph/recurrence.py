"""Recurrences over time-major sequences."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.composites import in_float, node_of, with_tensors
from ggnet.graph.control import scan
from ggnet.graph.tensor import Op, Tensor

Activation = Callable[[Tensor], Tensor]


class Cell(NamedTuple):
    """One step's recipe. `kind` is "simple", "lstm", "gru" or "gru_reset_before"."""

    kind: str
    kernel: Tensor
    bias: Tensor | None = None
    activation: Activation = f.tanh
    gate: Activation = f.sigmoid
    #: Recurrent dropout: one mask per gate, or none.
    dropout: Sequence[Tensor] = ()


def recur(cell: Cell, inputs: Tensor, states: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    """The first state after every step, as (time, batch, units), and then the final states.

    `inputs` is (time, batch, gates * units), already projected. `mask` is (time, batch); a masked
    step keeps the states.
    """
    inputs, *states = map(in_float, (inputs, *states))
    if not (cell.activation is f.tanh and cell.gate is f.sigmoid):
        # An activation may be a user's code, which must run while its layer is traced.
        return _scanned(cell, inputs, states, mask)
    arguments = with_tensors(in_float, [cell.kind, inputs, cell.kernel, cell.bias, states, mask, list(cell.dropout)])
    results: list[Tensor] = node_of(
        RECURRENCE, arguments, [inputs.shape[:1] + states[0].shape, *(x.shape for x in states)]
    )
    return results


def _recurrence(
    kind: str,
    inputs: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    states: list[Tensor],
    mask: Tensor | None,
    dropout: list[Tensor],
) -> list[Tensor]:
    cell = Cell(kind, kernel, bias, dropout=list(map(f.stop_gradient, dropout)))
    return _scanned(cell, inputs, states, None if mask is None else f.stop_gradient(mask))


RECURRENCE = Op("recurrence", definition=_recurrence)


def _scanned(cell: Cell, inputs: Tensor, states: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    advance = stepper(cell)

    def step(old: list[Tensor], row: tuple[Tensor, Tensor | None, Tensor | None]) -> tuple[list[Tensor], Tensor]:
        new = unless_masked(advance(row[0], *old), old, *row[1:])
        return new, new[0]

    masks = [None, None] if mask is None else [f.expand_dims(one, -1) for one in (mask, 1 - mask)]
    last, outputs = scan(step, list(states), (inputs, *masks))
    return [outputs, *last]


def unless_masked(new: list[Tensor], old: Sequence[Tensor], keeps: Tensor | None, skips: Tensor | None) -> list[Tensor]:
    return new if keeps is None else [after * keeps + before * skips for before, after in zip(old, new, strict=True)]


def stepper(cell: Cell, projected: Tensor | None = None) -> Callable[..., list[Tensor]]:
    """From a projected input and the states to the new states. `projected` is the recurrent term, if it is known."""
    units = cell.kernel.shape[0]
    kernels = f.split(cell.kernel, cell.kernel.shape[1] // units, 1)

    def dropped(h: Tensor, gate: int) -> Tensor:
        return f.multiply(h, cell.dropout[gate]) if cell.dropout else h

    def project(h: Tensor) -> Tensor:
        if projected is not None:
            return projected
        if not cell.dropout:
            return nn.biased(h @ cell.kernel, cell.bias)
        parts = [dropped(h, gate) @ kernel for gate, kernel in enumerate(kernels)]
        return nn.biased(f.concatenate(parts, 1), cell.bias)

    def simple(x: Tensor, h: Tensor) -> list[Tensor]:
        return [cell.activation(x + project(h))]

    def lstm(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        write, forget, candidate, show = f.split(x + project(h), 4, 1)
        c = cell.gate(forget) * c + cell.gate(write) * cell.activation(candidate)
        return [cell.gate(show) * cell.activation(c), c]

    def gru(x: Tensor, h: Tensor) -> list[Tensor]:
        (x_gates, x_new), (h_gates, h_new) = (f.split(part, [2 * units], 1) for part in (x, project(h)))
        update, reset = map(cell.gate, f.split(x_gates + h_gates, 2, 1))
        candidate = cell.activation(x_new + reset * h_new)
        return [candidate + update * (h - candidate)]

    def gru_reset_before(x: Tensor, h: Tensor) -> list[Tensor]:
        parts = f.split(x, 3, 1)
        update, reset = (cell.gate(parts[gate] + dropped(h, gate) @ kernels[gate]) for gate in (0, 1))
        candidate = cell.activation(parts[2] + (reset * dropped(h, 2)) @ kernels[2])
        return [candidate + update * (h - candidate)]

    steps: dict[str, Callable[..., list[Tensor]]] = {x.__name__: x for x in (simple, lstm, gru, gru_reset_before)}
    return steps[cell.kind]
