"""Automatic names, and help with misspelt ones."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable

from ggnet.base import seeds

_taken: Counter[str] = Counter()
_rehearsed: Counter[str] = Counter()


def _counts() -> Counter[str]:
    """A save builds its model once more, and that must not change the names that come after."""
    return _rehearsed if seeds.is_rehearsing() else _taken


def snake_case(name: str) -> str:
    name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", name)
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()


def automatic(stem: str) -> str:
    """The next of `stem`, `stem_1`, `stem_2`, ..."""
    taken = _counts()
    number = taken[stem]
    taken[stem] += 1
    return f"{stem}_{number}" if number else stem


def reserve(name: str) -> None:
    """Keep automatic names clear of `name`, so that new layers can join loaded ones."""
    match = re.fullmatch(r"(.*)_([0-9]{1,9})", name)
    stem, number = (match[1], int(match[2])) if match else (name, 0)
    _counts()[stem] = max(_counts()[stem], number + 1)


def reset() -> None:
    _taken.clear()


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number added to each repeat."""
    result: dict[str, None] = {}
    for name in names:
        candidate, number = name, 0
        while candidate in result:
            number += 1
            candidate = f"{name}_{number}"
        result[candidate] = None
    return list(result)


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the near names, or else the known ones."""
    names = list(map(str, known))
    twins = [other for other in names if other.strip().casefold() == str(name).strip().casefold()]
    if near := twins or difflib.get_close_matches(str(name), names, n=4):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    more = ", ..." if len(names) > 30 else ""
    return f"Choose from: {', '.join(names[:30])}{more}." if names else "There are none."
