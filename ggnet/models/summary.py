"""What `Model.summary` shows."""

import html
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ggnet.base import checks, notebook, tree
from ggnet.base.configurable import name_of, overridden
from ggnet.base.machine import format_bytes
from ggnet.errors import ArgumentError
from ggnet.graph import trace
from ggnet.graph.tensor import Tensor
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.structure import sublayers_of
from ggnet.layers.symbolic import infer, symbol_of
from ggnet.networks.network import Network
from ggnet.networks.prediction import forward
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.networks.runtime import is_drawn, is_ready, known_signature, wiring_of
from ggnet.networks.topology import slots_in

_HEADER = "Layer (type)", "Output shape", "Params", "Frozen", "Connected to"


def frozen_mark(layer: Layer) -> str:
    marks = {weight.trainable for weight in layer.weights if weight.learned} or {layer.trainable or layer.built}
    return "partly" if len(marks) > 1 else "" if marks.pop() else "frozen"


def _lists_inputs(model: Network) -> bool:
    """A chain does not."""
    return any(isinstance(layer, InputLayer) for layer in model.layers)


def _own_shapes(layer: Layer) -> list[str]:
    signature = known_signature(layer) if isinstance(layer, Network) else None
    return [str(spec.shape) for spec in signature.output_specs] if signature else ["?"]


def _traced_shapes(model: Network) -> dict[Layer, list[str]]:
    """For a model that is not drawn: what each layer gives in its `call`."""
    layers: list[Layer] = []

    def outputs_of_all(*inputs: Tensor) -> list[Tensor]:
        found: list[tuple[Layer, Tensor]] = []

        def call(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            outputs = layer.call(*args, **kwargs)
            found.extend((layer, y) for y in tree.leaves(outputs))
            return outputs

        trace.current().call_layer = call
        forward(model, inputs)
        layers[:] = (layer for layer, _ in found)
        return [y for _, y in found]

    shapes: dict[Layer, list[str]] = {}
    if (signature := known_signature(model)) and overridden(type(model), "call"):
        specs = infer(outputs_of_all, [symbol_of(spec, model) for spec in signature.input_specs], {})
        for layer, spec in zip(layers, specs, strict=True):
            shapes.setdefault(layer, []).append(str(spec.shape))
    return shapes


def _between(layers: list[Layer], layer_range: Any) -> list[Layer]:
    """From the first whose name starts with one pattern, to the last whose name starts with the other."""
    patterns = checks.checked("summary", "layer_range", layer_range, checks.per_axis(2, checks.text))
    places = [[n for n, layer in enumerate(layers) if re.match(pattern, layer.name)] for pattern in patterns]
    if not all(places):
        raise ArgumentError(f"summary: `layer_range` needs two names of layers, got {layer_range!r:.100}.")
    return layers[min(places[0] + places[1]) : max(places[0] + places[1]) + 1]


def _rows(model: Network, expand_nested: bool, layer_range: Any = None, indent: str = "") -> Iterator[tuple[str, ...]]:
    wiring = wiring_of(model) if model.built and is_drawn(model) else None
    traced, drawn = (
        {} if is_drawn(model) else _traced_shapes(model),
        wiring.operations if wiring and _lists_inputs(model) else [],
    )
    layers = [*(listed := drawn or model.layers), *(x for x in sublayers_of(model) if x not in listed)]
    for layer in layers if layer_range is None else _between(layers, layer_range):
        shapes, parents = traced.get(layer) or _own_shapes(layer), []
        if wiring and layer in wiring.sources:
            shapes = [
                str(spec.shape) for spec, source in zip(wiring.specs, wiring.sources, strict=True) if source is layer
            ]
            parents = [
                wiring.sources[slot].name for step in wiring.steps if step.layer is layer for slot in slots_in(step)
            ]
        count = f"{sum(x.size for x in layer.weights):,}" if layer.built or layer.weights else "?"
        title = f"{indent}{layer.name} ({name_of(type(layer))})"
        yield title, ", ".join(dict.fromkeys(shapes)), count, frozen_mark(layer), ", ".join(dict.fromkeys(parents))
        if expand_nested and isinstance(layer, Network):
            yield from _rows(layer, True, None, indent + "  ")


class Summary:
    def __init__(self, model: Network, expand_nested: bool, show_trainable: bool, layer_range: Any = None) -> None:
        shown = True, True, True, show_trainable, _lists_inputs(model)
        self.title = f'Model: "{model.name}"'
        self.table = [
            list(itertools.compress(row, shown)) for row in (_HEADER, *_rows(model, expand_nested, layer_range))
        ]
        total, trainable = (sum(weight.size for weight in group) for group in (model.weights, model.trainable_weights))
        counts = [
            f"Total params: {total:,} ({format_bytes(sum(weight.nbytes for weight in model.weights))})",
            f"Trainable params: {trainable:,}",
            f"Non-trainable params: {total - trainable:,}",
        ]
        self.footer = counts if is_ready(model) else ["Not built yet: the first data, or an Input, fixes the shapes."]
        if kinds := Counter(weight.packed.type.name for weight in model.weights if weight.packed):
            self.footer.append(f"Quantized: {', '.join(f'{count} in {kind}' for kind, count in kinds.items())}")
        if line := str(preprocessor_of(model) or ""):
            self.footer.append(line)
        self.footer.append(f"Backend: {model.backend}")

    def lines(self) -> list[str]:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        aligners = [str.rjust if name == "Params" else str.ljust for name in self.table[0]]
        header, *body = ("  ".join(map(operator.call, aligners, row, widths)).rstrip() for row in self.table)
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        return [self.title, rule, header, rule, *body, rule, *self.footer]

    def html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            sides = ("right" if name == "Params" else "left" for name in self.table[0])
            parts = (
                f'<{tag} style="text-align: {side}; white-space: pre">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(row(cells, "td") for cells in self.table[1:])
        return notebook.as_plain_text(
            f"<b>{html.escape(self.title)}</b>"
            f"<table><thead>{row(self.table[0], 'th')}</thead><tbody>{body}</tbody></table>"
            f"{'<br>'.join(map(html.escape, self.footer))}"
        )

    def show(self, print_fn: Callable[[str], Any] | None) -> None:
        notebook.show("\n".join(self.lines()), self.html(), print_fn)
