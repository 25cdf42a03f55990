"""Recurrences over time-major sequences, unrolled into primitives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Tensor
from ggnet.graph.trace import composite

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


@composite
def recur(cell: Cell, inputs: Tensor, states: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    """The first state after every step, as (time, batch, units), and then the final states.

    `inputs` is (time, batch, gates * units), already projected. `mask` is (time, batch); a masked
    step keeps the states.
    """
    step = _stepper(cell)
    keeps = [] if mask is None else f.unstack(f.expand_dims(mask, -1))
    skips = [] if mask is None else f.unstack(f.expand_dims(1 - mask, -1))
    outputs = []
    for time, x in enumerate(f.unstack(inputs)):
        new = step(x, *states)
        if mask is not None:
            new = [after * keeps[time] + before * skips[time] for before, after in zip(states, new, strict=True)]
        states = new
        outputs.append(states[0])
    return [f.stack(outputs), *states]


def _stepper(cell: Cell) -> Callable[..., list[Tensor]]:
    units = cell.kernel.shape[0]
    kernels = f.split(cell.kernel, cell.kernel.shape[1] // units, 1)

    def dropped(h: Tensor, gate: int) -> Tensor:
        return f.multiply(h, cell.dropout[gate]) if cell.dropout else h

    def project(h: Tensor) -> Tensor:
        if not cell.dropout:
            return nn.product(h, cell.kernel, cell.bias, None)
        whole = f.concatenate([dropped(h, gate) @ kernel for gate, kernel in enumerate(kernels)], 1)
        return whole if cell.bias is None else f.add(whole, cell.bias)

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

    steps: dict[str, Callable[..., list[Tensor]]] = {
        "simple": simple,
        "lstm": lstm,
        "gru": gru,
        "gru_reset_before": gru_reset_before,
    }
    return steps[cell.kind]
