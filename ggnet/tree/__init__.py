"""Nested lists, tuples and dicts. As in Keras, dicts are walked in the order of their keys."""

from collections.abc import Callable, Iterable
from typing import Any

from ggnet.base import later, tree
from ggnet.errors import ArgumentError

__all__ = ["assert_same_structure", "flatten", "flatten_with_path", "is_nested", "map_structure", "pack_sequence_as"]


def is_nested(structure: Any) -> bool:
    """Whether `structure` is a list, a tuple or a dict."""
    return isinstance(structure, list | tuple | dict)


def flatten(structure: Any) -> list[Any]:
    """A list of the leaves of `structure`, with those of a dict in the order of its sorted keys.

    Example:
        >>> gg.tree.flatten({"b": [2, 3], "a": 1})
        [1, 2, 3]
    """
    return tree.leaves(tree.with_sorted_keys(structure))


def flatten_with_path(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """A pair `(path, leaf)` for each leaf of `structure`. A path is a tuple of the keys and positions on the way."""
    return list(zip(tree.paths(tree.with_sorted_keys(structure)), flatten(structure), strict=True))


def pack_sequence_as(structure: Any, flat_sequence: Iterable[Any]) -> Any:
    """The inverse of `flatten`: the values of `flat_sequence`, nested like `structure`."""
    values, paths = list(flat_sequence), tree.paths(tree.with_sorted_keys(structure))
    if len(values) != len(paths):
        raise ArgumentError(f"pack_sequence_as: the structure has {len(paths)} leaves, got {len(values)}.")
    return tree.refill(structure, map(dict(zip(paths, values, strict=True)).get, tree.paths(structure)))


def assert_same_structure(a: Any, b: Any) -> None:
    """Raises an `ArgumentError` unless the same keys and positions lead to the leaves of `a` and of `b`."""
    if (first := {*tree.paths(a)}) != (second := {*tree.paths(b)}):
        raise ArgumentError(f"The structures differ at {min(first ^ second, key=str)}.")


def map_structure(func: Callable[..., Any], *structures: Any) -> Any:
    """The nesting that all `structures` share, with `func` applied to their corresponding leaves.

    Example:
        >>> gg.tree.map_structure(lambda a, b: a + b, {"x": [1, 2]}, {"x": [10, 20]})
        {'x': [11, 22]}
    """
    if not structures:
        raise ArgumentError("map_structure needs at least one structure.")
    for other in structures[1:]:
        assert_same_structure(structures[0], other)
    return pack_sequence_as(structures[0], map(func, *map(flatten, structures)))


later.serve(globals())
