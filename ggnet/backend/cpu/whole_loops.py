"""The forms of recurrences: one kernel for all steps, so a program's size does not depend on their number."""

from typing import Any

from ggnet.backend.cpu.kernel_calls import form, kernel, lanes, rounded_up, threads_for
from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.expansions import present
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor

_CELLS = {kind: CONSTANTS[f"CELL_{kind.upper()}"] for kind in ("simple", "lstm", "gru")}


def _packed(weights: Tensor, count: int, is_transposed: bool) -> Tensor:
    """Cut into `count` matrices side by side. All threads read the one copy."""
    (units, width), order = weights.shape, -1 if is_transposed else 1
    (depth, columns), (row_stride, column_stride) = (units, width // count)[::order], (width, 1)[::order]
    sizes: Any = {"depth": depth, "columns": columns, "row_stride": row_stride, "column_stride": column_stride}
    shape = count, depth, rounded_up(columns, 2 * lanes())
    return kernel("pack", {"b": weights}, {"packed": shape}, count=count, apart=width // count, **sizes)[0]


def _recur(
    kind: str, inputs: Tensor, weights: Tensor, bias: Any, states: list[Tensor], mask: Any, dropout: list[Tensor]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the gradient reads, and the sizes."""
    (steps, batch, width), units = inputs.shape, weights.shape[0]
    threads = min(threads_for(inputs.size * (8 + units // 8)), batch)
    sizes = {"cell": _CELLS[kind], "steps": steps, "batch": batch, "units": units, "threads": threads}
    masks = {"mask": mask, "dropout": f.stack(dropout) if dropout else None}
    given = {"inputs": inputs, "packed": _packed(weights, len(dropout) or 1, False), "bias": bias, **masks}
    given |= zip(("first_hidden", "first_memory"), states, strict=False)
    history = steps + 1, batch, units
    outputs = {
        "gates": inputs.shape,
        "hidden": history,
        "memory": history,
        "projected": (batch, width),
        "dropped": history[1:],
    }
    left = kernel("recur", given, outputs, {"gates": "inputs"}, **sizes)
    return dict(zip(outputs, left[:3], strict=False)) | masks, sizes


@form
def recurrence(kind: str, *arguments: Any) -> list[Tensor] | None:
    if kind not in _CELLS:
        return None
    saved, _ = _recur(kind, *arguments)
    return [saved["hidden"][1:], saved["hidden"][-1], saved["memory"][-1]][: 2 + (kind == "lstm")]


@form
def recurrence_gradient(gs: list[Tensor], kind: str, *arguments: Any) -> list[Tensor] | None:
    if kind not in _CELLS:
        return None
    (saved, sizes), (inputs, weights, bias, states, mask, dropout) = _recur(kind, *arguments), arguments
    (units, width), state, gates = weights.shape, states[0].shape, len(dropout) or 1
    given = saved | {"packed": _packed(weights, gates, True)}
    given |= zip(("g_sequence", "g_hidden", "g_memory"), gs, strict=False)
    outputs = {"d_inputs": inputs.shape, "d_hidden": state, "d_memory": state, "dropped": state}
    outputs |= {"d_projected": inputs.shape} if kind == "gru" else {}
    d_inputs, d_hidden, d_memory, _, *own = kernel("recur_gradient", given, outputs, {"d_inputs": "gates"}, **sizes)
    d_projected, before = f.reshape(own[0] if own else d_inputs, (-1, width)), saved["hidden"][:-1]
    by_gate = zip([before * one for one in dropout] or [before], f.split(d_projected, gates, 1), strict=True)
    d_weights = p.concat([p.matmul(p.swap_last(f.reshape(h, (-1, units))), slopes) for h, slopes in by_gate], 1)
    results = [d_inputs, d_weights, f.sum(d_projected, 0), d_hidden, d_memory, f.zeros(inputs.shape[:2])]
    return present(results, [inputs, weights, bias, *[*states, None][:2], mask]) + [f.zeros(state)] * len(dropout)
