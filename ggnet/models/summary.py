"""The table that `Model.summary` prints."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from ggnet.base.machine import format_bytes
from ggnet.layers.layer import Layer
from ggnet.models.topology import slots_in

if TYPE_CHECKING:
    from ggnet.models.model import Model

_HEADER = "Layer (type)", "Output shape", "Params", "Frozen", "Connected to"


def _frozen_mark(layer: Layer) -> str:
    marks = {weight.trainable for weight in layer.weights if weight.learned} or {layer.trainable or layer.built}
    return "partly" if len(marks) > 1 else "" if marks.pop() else "frozen"


def _rows(model: "Model", expand_nested: bool, indent: str = "") -> Iterator[tuple[str, ...]]:
    wiring = model._topology
    for layer in wiring.operations if wiring and model._lists_inputs else model.layers:
        shapes, parents = ["?"], []
        if wiring:
            shapes = [
                str(spec.shape) for spec, source in zip(wiring.specs, wiring.sources, strict=True) if source is layer
            ]
            parents = [
                wiring.sources[slot].name for step in wiring.steps if step.layer is layer for slot in slots_in(step)
            ]
        count = f"{layer.count_params():,}" if layer.built else "?"
        title = f"{indent}{layer.name} ({type(layer).__name__})"
        yield title, ", ".join(dict.fromkeys(shapes)), count, _frozen_mark(layer), ", ".join(dict.fromkeys(parents))
        if expand_nested and hasattr(layer, "_topology"):
            yield from _rows(cast("Model", layer), True, indent + "  ")


def lines(model: "Model", expand_nested: bool, show_trainable: bool) -> list[str]:
    shown = True, True, True, show_trainable, model._lists_inputs
    table = [list(itertools.compress(row, shown)) for row in (_HEADER, *_rows(model, expand_nested))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *body = (
        "  ".join(
            cell.rjust(width) if name == "Params" else cell.ljust(width)
            for name, cell, width in zip(_HEADER, row, widths, strict=False)
        ).rstrip()
        for row in table
    )
    rule = "-" * (sum(widths) + 2 * len(widths) - 2)
    total, trainable = (sum(weight.size for weight in group) for group in (model.weights, model.trainable_weights))
    footer = [
        f"Total params: {total:,} ({format_bytes(4 * total)})",
        f"Trainable params: {trainable:,}",
        f"Non-trainable params: {total - trainable:,}",
    ]
    unbuilt = ["Not built yet: the first data, or an Input, fixes the shapes."]
    return [
        f'Model: "{model.name}"',
        rule,
        header,
        rule,
        *body,
        rule,
        *(footer if model.built else unbuilt),
        f"Backend: {model.backend}",
    ]
