"""Nested lists, tuples and dicts."""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_BRANCHING = dict, list, tuple


@dataclass(frozen=True)
class Slot:
    """A leaf that stands for the value with this number."""

    number: int


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _BRANCHING):
        return [tree]
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, _BRANCHING):
            found += leaves(branch)
        else:
            found.append(branch)
    return found


def transform(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with `function` applied to each leaf."""
    if not isinstance(tree, _BRANCHING):
        return function(tree)
    if isinstance(tree, dict):
        return {key: transform(function, branch) for key, branch in tree.items()}
    return _like(tree, [transform(function, branch) for branch in tree])


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """The same nesting, with `values` as its leaves."""
    remaining = iter(values)
    return transform(lambda _: next(remaining), tree)


def flat_dict(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """A value that is a dict gives its own items."""
    return {
        name: leaf
        for key, value in values.items()
        for name, leaf in (flat_dict(value) if isinstance(value, dict) else {key: value}).items()
    }


def outline(tree: Any) -> Any:
    """The shapes of the leaves. It is equal for two nests that can stand in for each other."""
    if isinstance(tree, dict):
        return {key: outline(branch) for key, branch in tree.items()}
    if isinstance(tree, _BRANCHING):
        return list(map(outline, tree))
    return None if tree is None else tuple(getattr(tree, "shape", ()))


def aligned(model: Any, tree: Any) -> Any:
    """`tree`, nested alike, with its dicts in the order of those in `model`."""
    if isinstance(model, dict):
        return {key: aligned(branch, tree[key]) for key, branch in model.items()}
    if isinstance(model, _BRANCHING):
        return _like(tree, [aligned(*pair) for pair in zip(model, tree, strict=True)])
    return tree


def paths(tree: Any) -> list[tuple[Any, ...]]:
    """The keys and positions that lead to each leaf."""
    if not isinstance(tree, _BRANCHING):
        return [()]
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [(key, *path) for key, branch in branches for path in paths(branch)]


def leaves_along(model: Any, tree: Any) -> list[Any] | None:
    """What `tree` has where `model` has its leaves; None if it is nested otherwise."""
    if not isinstance(model, _BRANCHING):
        return [tree]
    if isinstance(model, dict):
        fits = isinstance(tree, Mapping) and tree.keys() == model.keys()
        parts = [leaves_along(branch, tree[key]) for key, branch in model.items()] if fits else [None]
    else:
        fits = isinstance(tree, list | tuple) and len(tree) == len(model)
        parts = list(map(leaves_along, model, tree)) if fits else [None]
    return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]


def with_sorted_keys(tree: Any) -> Any:
    """In the order in which Keras walks it."""
    if isinstance(tree, dict):
        is_named = all(isinstance(key, str) for key in tree)
        return {key: with_sorted_keys(tree[key]) for key in (sorted(tree) if is_named else tree)}
    return _like(tree, list(map(with_sorted_keys, tree))) if isinstance(tree, _BRANCHING) else tree


def arrays_in(tree: Any) -> Any:
    """The same nesting, with each list of plain numbers as an array."""
    if isinstance(tree, list) and tree and all(isinstance(leaf, numbers.Real) for leaf in leaves(tree)):
        with contextlib.suppress(ValueError):
            return np.array(tree)
    if isinstance(tree, dict):
        return {key: arrays_in(branch) for key, branch in tree.items()}
    return _like(tree, list(map(arrays_in, tree))) if isinstance(tree, _BRANCHING) else tree


def _like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, list):
        return items
    return sequence._make(items) if hasattr(sequence, "_make") else tuple(items)
