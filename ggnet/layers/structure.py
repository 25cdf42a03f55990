"""What ggnet asks about a layer. These are functions, since any name on `Layer` could clash with a user's own."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ggnet.base import names
from ggnet.base.configurable import name_of, overridden
from ggnet.base.watching import runs_users_code
from ggnet.graph.matrices import Matrix
from ggnet.graph.state import variables_in
from ggnet.graph.variable import LOOSE, Variable

if TYPE_CHECKING:
    from ggnet.layers.layer import Layer


def title_of(layer: "Layer") -> str:
    return f"{name_of(type(layer))} {layer.name!r}"


def sublayers_of(layer: "Layer") -> list["Layer"]:
    return layer._sublayers()


def walk(outer: "Layer", enter: Callable[["Layer"], None] | None = None) -> dict["Layer", str]:
    """A layer and all inside it, each once, with its path from there and a "/" after it.

    `enter` gets each before its sublayers are looked for.
    """
    paths: dict[Layer, str] = {}
    pending = [(outer, "")]
    while pending:
        layer, path = pending.pop()
        if layer not in paths:
            paths[layer] = path
            if enter:
                enter(layer)
            if inner := layer._sublayers():
                steps = zip(inner, names.distinct(x.name for x in inner), strict=True)
                pending += reversed([(sublayer, f"{path}{name}/") for sublayer, name in steps])
    return paths


def own_weights(layer: "Layer") -> list[Variable]:
    """Without those of sublayers. Running statistics come last."""
    loose = dict.fromkeys(x for x in variables_in(layer).values() if x.role == LOOSE) if runs_users_code(layer) else ()
    return sorted([*layer._weights, *loose], key=lambda weight: not weight.learned)


def weights_by_name(outer: "Layer") -> dict[str, Variable]:
    found: dict[Variable, str] = {}
    for layer, path in walk(outer).items():
        own = own_weights(layer)
        for weight, name in zip(own, names.distinct(x.name for x in own), strict=True):
            found.setdefault(weight, path + name)
    return {name: weight for weight, name in found.items()}


def quantizable(outer: "Layer") -> dict[Variable, Matrix]:
    """The weights that can be quantized."""
    return {weight: matrix for layer in walk(outer) for weight in layer._weights if (matrix := layer._matrix(weight))}


def host_types_of(layer: "Layer") -> tuple[str, ...]:
    """The types that it reads on the host: "string", "int64", both or none."""
    return () if vars(layer).get("invert") else layer._host_types


def may_read_text(outer: "Layer") -> bool:
    """Whether it has a layer that runs on the host, or a user's `build` may yet make one."""
    return any(host_types_of(x) or (not x.built and overridden(type(x), "build")) for x in walk(outer))


def takes_stream(layer: "Layer") -> bool:
    return "stream" in parameters_of(type(layer).call)[1:]


def undoer(layer: "Layer") -> Callable[[], None]:
    """For a layer that is not built: what makes it so again. It keeps the weights that its `__init__` made."""
    weights = list(layer._weights)

    def undo() -> None:
        layer._unbuild()
        layer._weights += weights

    return undo


def build_records(outer: "Layer") -> list[Any]:
    """For each layer of a walk: the arguments that its `build` got, or whether it is built if there were none."""
    return [layer.built and (layer._built_for or True) for layer in walk(outer)]


def build_by(outer: "Layer", records: Iterable[Any]) -> None:
    """The inverse of `build_records`."""
    remaining = iter(records)

    def build(layer: "Layer") -> None:
        if (record := next(remaining, False)) and not layer.built:
            if record is not True:
                layer.build(*record[0], **record[1])
            layer.built = True

    walk(outer, build)


@functools.cache
def parameters_of(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]
