"""A model that needs all of its input at once."""

from typing import Any

from ggnet.export.c.calls import Calls, Value
from ggnet.export.c.code import Code, View
from ggnet.export.c.constants import Weights
from ggnet.export.c.flattening import Flat
from ggnet.export.c.interface import Interface, Port, claim_names


def checked_input(code: Code, number: int, shape: Any) -> Value:
    view = View.of(f"in{number}", shape)
    code.require(f"gg_are_finite({view.array}, {view.size})", "gg_not_finite")
    return Value(view)


def compile_whole(flat: Flat, name: str, weights: Weights, why_no_frames: str) -> Interface:
    input_names, output_names = claim_names(flat, name, weights)
    calls = Calls(weights)
    values = {end.slot: checked_input(calls.code, n, (1, *end.shape)) for n, end in enumerate(flat.inputs)}
    for step in flat.steps:
        values.update(zip(step.outputs, calls.whole(step, values), strict=True))
    for number, end in enumerate(flat.outputs):
        calls.code.copy(View.of(f"out{number}", ()), values[end.slot].data)

    inputs, outputs = (
        [Port(end, label, values[end.slot].data.shape[1:]) for end, label in zip(ends, labels, strict=True)]
        for ends, labels in ((flat.inputs, input_names), (flat.outputs, output_names))
    )
    return Interface(name, inputs, outputs, *calls.code.finish(), why_no_frames=why_no_frames)
