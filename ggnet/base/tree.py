"""Nested lists, tuples and dicts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Slot:
    """A leaf that stands for the value with this number."""

    number: int


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def transform(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        return {key: transform(function, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [transform(function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return function(tree)


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """The same nesting, with `values` as its leaves."""
    remaining = iter(values)
    return transform(lambda _: next(remaining), tree)
