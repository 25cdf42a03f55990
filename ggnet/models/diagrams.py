"""A model's graph of layers as boxes, for `Model.plot` and `plot_model`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ggnet.base import checks, files, tree
from ggnet.base.configurable import name_of
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import Spec
from ggnet.models.summary import frozen_mark
from ggnet.networks.network import Network, a_model
from ggnet.networks.runtime import is_drawn, signature_of, wiring_of
from ggnet.networks.topology import slots_in

__all__ = ["plot_model"]

_MOST_PIXELS, _LONGEST_SIDE = 5e7, 30_000
Label = Callable[[Layer, Sequence[Spec]], str]


def label(layer: Layer, specs: Sequence[Spec]) -> str:
    shapes = ", ".join(str(spec.shape) for spec in specs)
    return f"{layer.name} ({name_of(type(layer))})\n{shapes}  {frozen_mark(layer)}".rstrip()


def boxes(model: Network, label: Label = label, expand_nested: bool = False) -> list[tuple[str, bool, list[int]]]:
    """For `plots.graph`: one box per input and per call of a layer."""
    found: list[tuple[str, bool, list[int]]] = []

    def add(layer: Layer, specs: Sequence[Spec], sources: list[int]) -> list[int]:
        found.append((label(layer, specs), frozen_mark(layer) == "frozen", sources))
        return [len(found) - 1] * len(specs)

    def enter(inner: Network, sources: list[int]) -> list[int]:
        """From the boxes that give its inputs, to those that give its outputs."""
        wiring, owners = wiring_of(inner), list(sources)
        for step in wiring.steps:
            layer, given = step.layer, [owners[slot] for slot in slots_in(step)]
            if expand_nested and isinstance(layer, Network) and is_drawn(layer):
                owners += enter(layer, given[: len(wiring_of(layer).input_layers)])
            else:
                owners += add(layer, wiring.specs[len(owners) :][: step.output_count], given)
        return [owners[slot.number] for slot in tree.leaves(wiring.outputs)]

    wiring = wiring_of(model)
    enter(model, [add(layer, [spec], [])[0] for layer, spec in zip(wiring.input_layers, wiring.specs, strict=False)])
    return found


def plot_model(
    model: Network,
    to_file: Any = "model.png",
    show_shapes: bool = False,
    show_dtype: bool = False,
    show_layer_names: bool = False,
    rankdir: str = "TB",
    expand_nested: bool = False,
    dpi: int = 200,
    show_layer_activations: bool = False,
    show_trainable: bool = False,
) -> Any:
    """Draws the layers into an image file, and returns the figure. It needs matplotlib, and no Graphviz.

    Args:
        model: A built model. One that is no graph of layers is one box.
        to_file: A name that ends in .png, .jpg, .jpeg, .svg or .pdf.
        show_shapes: Whether a box has its outputs' shapes.
        show_dtype: Whether it has their types.
        show_layer_names: Whether it has the layer's name beside its class.
        rankdir: "TB" draws from top to bottom, and "LR" from left to right.
        expand_nested: Whether a nested model's layers take the place of its box.
        dpi: Pixels per inch. A very large picture gets fewer.
        show_layer_activations: Whether a box names its activation.
        show_trainable: Whether it has its frozen mark.
    """
    from ggnet import plots

    def text(layer: Layer, specs: Sequence[Spec]) -> str:
        kind, activation = name_of(type(layer)), getattr(layer, "activation", None)
        details = (
            show_layer_activations and getattr(activation, "__name__", activation),
            show_shapes and ", ".join(str(spec.shape) for spec in specs),
            show_dtype and ", ".join(spec.dtype for spec in specs),
            show_trainable and frozen_mark(layer),
        )
        title = f"{layer.name} ({kind})" if show_layer_names else kind
        return f"{title}\n{'  '.join(map(str, filter(None, details)))}".rstrip()

    checks.checked("plot_model", "model", model, a_model)
    path = checks.checked("plot_model", "to_file", to_file, checks.file_path)
    is_sideways = checks.checked("plot_model", "rankdir", rankdir, checks.one_of("TB", "LR")) == "LR"
    dpi = checks.checked("plot_model", "dpi", dpi, checks.positive)
    ending = path.rpartition(".")[2].lower()
    checks.checked("plot_model", "the ending of to_file", ending, checks.one_of("png", "jpg", "jpeg", "svg", "pdf"))
    if is_drawn(model):
        drawn = boxes(model, text, expand_nested)
    else:
        drawn = [(text(model, signature_of(model).output_specs), False, [])]
    figure = plots.graph(drawn, is_sideways)
    width, height = figure.get_size_inches()
    density = min(dpi, math.sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
    files.write({path: [plots.rendered(figure, ending, density)]})
    return figure
