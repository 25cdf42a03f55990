"""A recurrence's gradient in few nodes for each step.

Apart from one product, a cell works on each unit alone. So its slopes are found for all steps at once, by autodiff of
the cell, and the loop back through time only multiplies and adds.
"""

import functools
from typing import Any

from ggnet.backend.expansions import present
from ggnet.backend.gpu.routines import form
from ggnet.graph import autodiff, nn
from ggnet.graph import functions as f
from ggnet.graph.recurrence import Cell, stepper, unless_masked
from ggnet.graph.tensor import Shape, Tensor, copy

_KINDS = "simple", "lstm", "gru"


def _step(cell: Cell, x: Tensor, projected: Tensor, states: list[Tensor], mask: list[Any]) -> list[Tensor]:
    return unless_masked(stepper(cell, projected)(x, *states), states, *mask)


def _forward(cell: Cell, inputs: Tensor, states: list[Tensor], mask: Tensor | None) -> tuple[Any, Any, Any]:
    """Each step's recurrent term; each state's history, from the first state on; and the last states."""
    masks = [[None] * inputs.shape[0]] * 2 if mask is None else [f.unstack(one[..., None]) for one in (mask, 1 - mask)]
    terms, history = [], [states]
    for x, *kept in zip(f.unstack(inputs), *masks, strict=True):
        terms.append(nn.biased(history[-1][0] @ cell.kernel, cell.bias))
        history.append(_step(cell, x, terms[-1], history[-1], kept))
    return f.stack(terms), [f.stack(list(one)) for one in zip(*history, strict=True)], history[-1]


@form
def recurrence(kind: str, inputs: Tensor, kernel: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor] | None:
    states, mask, dropout = rest
    if kind not in _KINDS or dropout:
        return None
    _, histories, last = _forward(Cell(kind, kernel, bias), inputs, states, mask)
    return [histories[0][1:], *last]


def _total(*terms: Tensor | None) -> Any:
    given = [x for x in terms if x is not None]
    return functools.reduce(f.add, given) if given else None


def _slopes(y: Tensor, sources: list[Tensor], leading: Shape) -> list[Tensor | None]:
    """Of each unit of `y`, by each of its gates in each source: (steps, batch, gates, units)."""
    found = autodiff.pull([y], [f.ones(y.shape)], sources, set(sources))
    return [None if one is None else f.reshape(one, (*leading, -1, y.shape[1])) for one in found]


def _times(g: Tensor | None, slopes: Tensor | None, step: int) -> Tensor | None:
    return None if g is None or slopes is None else g * slopes[step]


@form
def recurrence_gradient(
    gs: list[Any], kind: str, inputs: Tensor, kernel: Tensor, bias: Tensor | None, *rest: Any
) -> list[Tensor] | None:
    states, mask, dropout = rest
    if kind not in _KINDS or dropout:
        return None
    cell, (steps, batch, width) = Cell(kind, kernel, bias), inputs.shape
    terms, histories, _ = _forward(cell, inputs, states, mask)
    sources = [copy(f.reshape(x, (steps * batch, -1))) for x in (inputs, terms, *(one[:-1] for one in histories))]
    x, term, *olds = sources
    masks = [None, None] if mask is None else [f.reshape(one, (-1, 1)) for one in (mask, 1 - mask)]
    # An LSTM's new output follows from its new memory, whose gradient is therefore summed first.
    output, *memories = _step(cell, x, term, olds, masks)
    by_inputs, *slopes = _slopes(output, sources + memories, (steps, batch))
    own = [_slopes(memory, sources, (steps, batch))[1:] for memory in memories]
    d_output, *d_memories = (None if g is None else g[:, None] for g in gs[1:])
    d_terms, d_outputs = [], []
    for step in reversed(range(steps)):
        d_outputs.append(_total(d_output, None if gs[0] is None else gs[0][step][:, None]))
        arriving = [(d_outputs[-1], slopes)]
        arriving += [
            (_total(g, _times(d_outputs[-1], slopes[-1], step)), one) for g, one in zip(d_memories, own, strict=True)
        ]
        d_term, direct, *d_memories = (
            _total(*(_times(g, one[source], step) for g, one in arriving)) for source in range(1 + len(olds))
        )
        d_terms.append(f.reshape(d_term, (batch, width)))
        d_output = _total((d_terms[-1] @ f.transpose(kernel))[:, None], direct)
    d_term = f.reshape(f.stack(d_terms[::-1]), (-1, width))
    # Only a GRU treats its inputs and its recurrent term differently.
    d_inputs = f.stack(d_outputs[::-1]) * by_inputs if kind == "gru" else d_term
    d_states = autodiff.filled([None if g is None else g[:, 0] for g in (d_output, *d_memories)], states)
    gradients = f.reshape(d_inputs, inputs.shape), f.transpose(olds[0]) @ d_term, f.sum(d_term, 0)
    return present([*gradients, *d_states, f.zeros((steps, batch))], [inputs, kernel, bias, *states, mask])
