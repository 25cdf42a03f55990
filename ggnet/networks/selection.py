"""Choosing layers of a model by name, prefix or position."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ggnet.base import checks, names, tree
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.layers.layer import Layer
from ggnet.layers.structure import title_of, walk

if TYPE_CHECKING:
    from ggnet.networks.network import Network


def _paths(model: "Network") -> dict[str, Layer]:
    nested = {path.removesuffix("/"): layer for layer, path in walk(model).items() if path}
    return nested | {layer.name: layer for layer in model.layers}


def by_name(model: "Network", name: str) -> Layer:
    paths = _paths(model)
    if name not in paths:
        inner = [path for path in paths if path.endswith(f"/{name}")]
        hint = f"Did you mean {' or '.join(map(repr, inner))}?" if inner else names.suggest(name, paths)
        raise ArgumentError(f"{title_of(model)} has no layer named {name!r}. {hint}")
    return paths[name]


def by_position(model: "Network", position: Any) -> list[Layer]:
    try:
        found = model.layers[position]
    except (IndexError, TypeError, ValueError):
        found = []
    if not found:
        known = ", ".join(f"{index}: {layer.name}" for index, layer in enumerate(model.layers))
        raise ArgumentError(
            f"{position!r} selects no layer of {title_of(model)}. Its layers are {known or 'none yet'}."
        )
    return found if isinstance(found, list) else [found]


def select(model: "Network", selectors: Sequence[Any], prefix: str | None) -> list[Layer]:
    """With no selector, the model itself. A selector that matches nothing raises."""
    if not selectors and prefix is None:
        return [model]
    chosen = []
    if prefix is not None:
        checks.checked(title_of(model), "prefix", prefix, checks.text)
        paths = _paths(model)
        chosen = [layer for path, layer in paths.items() if f"{path}/".startswith(prefix)]
        if not chosen:
            raise ArgumentError(f"No layer of {title_of(model)} starts with {prefix!r}. {names.suggest(prefix, paths)}")
    for selector in tree.leaves(selectors):
        if isinstance(selector, str):
            chosen.append(by_name(model, selector))
        elif isinstance(selector, slice | numbers.Integral) and not isinstance(selector, bool):
            chosen += by_position(model, selector)
        elif isinstance(selector, Layer) and selector in walk(model):
            chosen.append(selector)
        else:
            raise ArgumentTypeError(
                f"Select layers of {title_of(model)} by name, index, slice or object, got {selector!r:.100}."
            )
    if not chosen:
        raise ArgumentError(f"An empty list selects no layer of {title_of(model)}.")
    return chosen
