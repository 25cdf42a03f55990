"""Nested lists, tuples and dicts. As in Keras, dicts are walked in the order of their keys."""

from collections.abc import Callable, Iterable
from typing import Any

from ggnet.base import later, tree
from ggnet.errors import ArgumentError

__all__ = ["assert_same_structure", "flatten", "flatten_with_path", "is_nested", "map_structure", "pack_sequence_as"]


def is_nested(structure: Any) -> bool:
    """Whether it is a list, a tuple or a dict."""
    return isinstance(structure, list | tuple | dict)


def flatten(structure: Any) -> list[Any]:
    """The leaves."""
    return tree.leaves(tree.with_sorted_keys(structure))


def flatten_with_path(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each leaf, after the keys and positions that lead to it."""
    return list(zip(tree.paths(tree.with_sorted_keys(structure)), flatten(structure), strict=True))


def pack_sequence_as(structure: Any, flat_sequence: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    values, paths = list(flat_sequence), tree.paths(tree.with_sorted_keys(structure))
    if len(values) != len(paths):
        raise ArgumentError(f"pack_sequence_as: the structure has {len(paths)} leaves, got {len(values)}.")
    return tree.refill(structure, map(dict(zip(paths, values, strict=True)).get, tree.paths(structure)))


def assert_same_structure(a: Any, b: Any) -> None:
    """Raises unless they are nested alike."""
    if (first := {*tree.paths(a)}) != (second := {*tree.paths(b)}):
        raise ArgumentError(f"The structures differ at {min(first ^ second, key=str)}.")


def map_structure(func: Callable[..., Any], *structures: Any) -> Any:
    """The nesting of the structures, with `func` applied to their corresponding leaves."""
    if not structures:
        raise ArgumentError("map_structure needs at least one structure.")
    for other in structures[1:]:
        assert_same_structure(structures[0], other)
    return pack_sequence_as(structures[0], map(func, *map(flatten, structures)))


later.serve(globals())
