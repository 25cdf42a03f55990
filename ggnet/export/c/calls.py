"""One call of a layer as C statements, on a batch of one row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ggnet.base import tree
from ggnet.base.tree import Slot
from ggnet.export.c import definitions, text
from ggnet.export.c.code import Code, View
from ggnet.export.c.constants import Weights
from ggnet.export.c.flattening import Step
from ggnet.export.c.loops import Lowering
from ggnet.graph import functions as f
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Shape, Tensor, as_tensor, placeholder
from ggnet.graph.trace import Trace
from ggnet.layers.recurrent import Recurrent, state_count


class Value(NamedTuple):
    """A tensor and its padding mask, both packed."""

    data: View
    mask: View | None = None

    @property
    def views(self) -> list[View]:
        return [self.data] if self.mask is None else [self.data, self.mask]

    def each(self, change: Callable[[View], View]) -> "Value":
        return Value(*map(change, self.views))


class Traced(NamedTuple):
    """A call's graph. `inputs` and `parts` hold each tensor followed by its mask, if it has one."""

    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def parts(self) -> list[Tensor]:
        return [part for y in self.outputs for part in (y, y.mask) if part is not None]

    def values(self, views: Sequence[View]) -> list[Value]:
        """From a view for each of `parts`."""
        rest = iter(views)
        return [Value(next(rest), None if y.mask is None else next(rest)) for y in self.outputs]


def trace(step: Step, function: Callable[..., Any], shapes: Mapping[Slot, Sequence[Shape]]) -> Traced:
    inputs, tensors = [], {}
    with Trace(is_sealed=True).active():
        for slot in step.inputs:
            data, *mask = parts = [placeholder(shape) for shape in shapes[slot]]
            tensors[slot] = with_mask(data, mask[0] if mask else None)
            inputs += parts
        return Traced(inputs, step.call(function, tensors))


class Calls:
    def __init__(self, weights: Weights) -> None:
        self.code, self.weights = Code(), weights

    def announce(self, step: Step) -> None:
        self.code.add(text.comment(step.title))

    def lower(
        self, step: Step, traced: Traced, values: Mapping[Slot, Value], targets: Sequence[View] | None = None
    ) -> list[Value]:
        given = dict(zip(traced.inputs, (view for slot in step.inputs for view in values[slot].views), strict=True))
        return traced.values(self._write(step, traced.parts, given, targets))

    def _write(self, step: Step, outputs: list[Tensor], *arguments: Any) -> list[View]:
        graph = definitions.in_c_forms(outputs, self.weights)
        return Lowering(self.code, self.weights, step.path).run(graph, *arguments)

    def apply(self, step: Step, function: Callable[..., Any], values: Mapping[Slot, Value]) -> list[Value]:
        shapes = {slot: [view.shape for view in values[slot].views] for slot in step.inputs}
        return self.lower(step, trace(step, function, shapes), values)

    def whole(self, step: Step, values: Mapping[Slot, Value]) -> list[Value]:
        """The outputs of a call whose inputs are all at hand."""
        self.announce(step)
        if isinstance(step.layer, Recurrent):
            return self._recur(step, values)
        return self.apply(step, step.layer, values)

    def start_states(self, step: Step, values: Mapping[Slot, Value], states: Sequence[View]) -> None:
        if (given := step.argument("initial_state")) is None:
            for state in states:
                self.code.clear(state)
            return
        starts = self.apply(
            step._replace(args=tree.leaves(given), kwargs={}), lambda *xs: list(map(as_tensor, xs)), values
        )
        for state, start in zip(states, starts, strict=True):
            self.code.copy(state, start.data)

    def advance_states(self, step: Step, x: View, mask: View | None, states: Sequence[View], output: View) -> None:
        """One step of a recurrent layer. A masked step keeps the states."""
        code, layer = self.code, step.layer
        is_real = None if mask is None else f"{code.element(mask)} != 0"
        with code.inside(f"if ({is_real})" if is_real else ""):
            given = {placeholder((1, view.size)): view.packed_as((1, view.size)) for view in (x, *states)}
            with Trace(is_sealed=True).active():
                new = definitions.cell(layer, self.weights.matrices[layer], *given)
            for state, view in zip(states, self._write(step, new, given), strict=True):
                code.copy(state, view)
        code.copy(output, states[0])
        if is_real and layer.zero_output_for_mask:
            with code.inside(f"if (!({is_real}))"):
                code.clear(output)

    def _recur(self, step: Step, values: Mapping[Slot, Value]) -> list[Value]:
        code, layer = self.code, step.layer

        def operands(x: Tensor, mask: Any) -> list[Tensor]:
            mask = x.mask if mask is None else as_tensor(mask)
            passed_on = None if mask is None else f.flip(mask, -1) if layer.go_backwards else mask
            return [x] if passed_on is None else [x, passed_on, f.broadcast_to(mask, x.shape[:2])]

        reading = step._replace(args=(step.args[0], step.argument("mask")), kwargs={})
        x, *masks = (value.data for value in self.apply(reading, operands, values))
        length = x.shape[1]
        states = [code.scratch((1, layer.units)) for _ in range(state_count(layer))]
        output = code.scratch((1, length, layer.units) if layer.return_sequences else (1, layer.units))
        self.start_states(step, values, states)
        with code.loop(length) as turn:
            time = f"({length - 1} - {turn})" if layer.go_backwards else turn
            target = output.row(0).row(turn) if layer.return_sequences else output
            self.advance_states(step, x.row(0).row(time), masks[1].row(0).row(time) if masks else None, states, target)
        first = Value(output, masks[0] if masks and layer.return_sequences else None)
        return [first, *map(Value, states)] if layer.return_state else [first]
