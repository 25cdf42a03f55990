"""What ggnet asks about a layer. These are functions, since any name on `Layer` could clash with a user's own."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from ggnet.base import names
from ggnet.base.configurable import name_of
from ggnet.graph.matrices import Matrix
from ggnet.graph.variable import Variable

if TYPE_CHECKING:
    from ggnet.layers.layer import Layer


def title_of(layer: "Layer") -> str:
    return f"{name_of(type(layer))} {layer.name!r}"


def sublayers_of(layer: "Layer") -> list["Layer"]:
    return layer._sublayers()


def walk(outer: "Layer") -> dict["Layer", str]:
    """A layer and all inside it, each once, with its path from there and a "/" after it."""
    paths: dict[Layer, str] = {}
    pending = [(outer, "")]
    while pending:
        layer, path = pending.pop()
        if layer not in paths:
            paths[layer] = path
            if inner := layer._sublayers():
                steps = zip(inner, names.distinct(x.name for x in inner), strict=True)
                pending += reversed([(sublayer, f"{path}{name}/") for sublayer, name in steps])
    return paths


def own_weights(layer: "Layer") -> list[Variable]:
    """Without those of sublayers. Running statistics come last."""
    return sorted(layer._weights, key=lambda weight: not weight.learned)


def weights_by_name(outer: "Layer") -> dict[str, Variable]:
    return {path + weight.name: weight for layer, path in walk(outer).items() for weight in own_weights(layer)}


def quantizable(outer: "Layer") -> dict[Variable, Matrix]:
    """The weights that can be quantized."""
    return {weight: matrix for layer in walk(outer) for weight in layer._weights if (matrix := layer._matrix(weight))}


def takes_stream(layer: "Layer") -> bool:
    return "stream" in parameters_of(type(layer).call)[1:]


def unbuild(layer: "Layer") -> None:
    layer._unbuild()


@functools.cache
def parameters_of(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]
