"""Loops as ONNX's Scan, and the usual recurrences as its RNN, GRU and LSTM."""

from typing import Any

import numpy as np
from onnx import helper

from ggnet.export.onnx.builder import NEEDS_SIZE, longs, type_of
from ggnet.export.onnx.translating import Translator, form, held
from ggnet.export.onnx.zipping import Free, Node, joined
from ggnet.export.subject import Refusal
from ggnet.graph import composites, delta
from ggnet.graph.tensor import Array, Tensor, placeholder

#: ONNX's op, and our gates in its order.
_CELLS = {
    "simple": ("RNN", [0]), "lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [0, 1, 2]),
    "gru_reset_before": ("GRU", [0, 1, 2]),
}  # fmt: skip


@form
def scan(t: Translator, y: Node, _: Any, steps: range, carries: list[Node], rows: list[Node], captured: Any) -> Any:
    firsts, sequences = list(map(t.name, carries)), list(map(t.name, rows))
    if not rows:
        sequences = [t.op.count_to(joined(len(composites.arguments(x)[1]) for x in y.tensors))]
    for node in captured:
        t.name(node)

    def parameters(x: Tensor) -> list[Tensor]:
        _, _, carried, stepped, _ = composites.arguments(x)
        return [placeholder(one.shape[n >= len(carried) :], one.dtype) for n, one in enumerate(carried + stepped)]

    inner, traces = t.inner(), list(map(parameters, y.tensors))
    inputs = [(t.op.fresh("step"), held(x.dtype)) for x in traces[0]]
    for tensors, (name, _) in zip(zip(*traces, strict=True), inputs, strict=True):
        inner.given(tensors, name)
    inputs += [(t.op.fresh("step"), np.int64)] * (not rows)
    calls = zip(map(composites.arguments, y.tensors), traces, strict=True)
    results = inner.nodes(body(given, outside) for (body, *_, outside), given in calls)
    outputs = [(inner.op("Identity", inner.name(x)), held(x.dtype)) for x in results]
    ins, outs = (
        [helper.make_tensor_value_info(x, type_of(kind), None) for x, kind in side] for side in (inputs, outputs)
    )
    backwards, stacked = int(steps.step < 0), len(results) - len(carries)
    directions = {"scan_input_directions": [backwards] * len(sequences)}
    directions |= {"scan_output_directions": [backwards] * stacked} if stacked else {}
    body = helper.make_graph(inner.op.nodes, t.op.fresh("body"), ins, outs)
    return t.op.ops("Scan", firsts + sequences, len(results), body=body, num_scan_inputs=len(sequences), **directions)


@form
def delta_rule(t: Translator, y: Node, *_: Node) -> Any:
    return t.written(y, lambda y: delta.step_by_step(*y.inputs))


@form
def recurrence(
    t: Translator, y: Node, kind: str, x: Node, kernel: Node, bias: Any, states: list[Node], mask: Any, dropout: Any
) -> list[str] | None:
    op, (cell, order), (units, width) = t.op, _CELLS[kind], kernel.first.shape
    if dropout or not all(one.is_fixed for one in (kernel, bias) if one):
        return None
    if any(isinstance(size, Free) for size in kernel.shape):
        raise Refusal(NEEDS_SIZE)

    def by_gate(values: Array) -> Array:
        return values.T.reshape(len(order), units, -1)[order].reshape(1, width, *values.shape[:-1]).astype(np.float32)

    def bias_of(node: Node | None) -> Array:
        return by_gate(node.array() if node else np.zeros(width))

    if x.op.name == "dense" and all(one.is_fixed for one in x.inputs[1:]):
        x, entry, entry_bias = x.arguments()
        projection = by_gate(entry.array())
    else:
        projection, entry_bias = by_gate(np.eye(width)), None
    weights = projection, by_gate(kernel.array()), np.hstack([bias_of(entry_bias), bias_of(bias)])
    sequence, lengths, starts = t.typed(x), None, [op("Unsqueeze", t.typed(one), longs(0)) for one in states]
    if mask:
        # ONNX masks only the end of a row. So the real steps move to the front, and each step then reads its last.
        real = t.typed(mask)
        counts = op.cast(op("CumSum", real, np.int64(0)), np.int64)
        places = op.ops("TopK", [real, op.size(mask.shape[0])], 2, axis=0)[1]
        sequence = op(
            "GatherElements", sequence, op("Expand", op("Unsqueeze", places, longs(2)), op("Shape", sequence))
        )
        lengths = op.cast(op("ReduceSum", real, longs(0), keepdims=0), np.int32)
    options = {"hidden_size": units} | ({"linear_before_reset": 1} if kind == "gru" else {})
    named = (op.stored(values, name) for values, name in zip(weights, ("kernel", "recurrent", "bias"), strict=True))
    outputs, *last = op.ops(cell, [sequence, *named, lengths, *starts], 1 + len(states), **options)
    outputs = op("Squeeze", outputs, longs(1))
    if mask:
        latest = op("Expand", op("Unsqueeze", counts, longs(2)), op("Shape", outputs))
        outputs = op("GatherElements", op("Concat", starts[0], outputs, axis=0), latest)
        has_run = op("Unsqueeze", op.cast(lengths, bool), longs(0, 2))
        last = [op("Where", has_run, new, old) for new, old in zip(last, starts, strict=True)]
    return [outputs, *(op("Squeeze", one, longs(0)) for one in last)]
