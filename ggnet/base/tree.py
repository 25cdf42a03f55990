"""Nested lists, tuples and dicts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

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
    branches = [transform(function, branch) for branch in tree]
    return branches if isinstance(tree, list) else tuple(branches)


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """The same nesting, with `values` as its leaves."""
    remaining = iter(values)
    return transform(lambda _: next(remaining), tree)
