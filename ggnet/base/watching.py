"""Noticing that an object has changed, since programs hold the values that it had when they were traced.

An assignment announces itself. A list, a dict, an array or a class that changes in place must be looked at.
"""

import operator
import types
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

#: What ggnet keeps on an object for its own purposes, or follows in other ways.
BOOKKEEPING = frozenset("_calls _edits _own_arguments _snapshot _weights built name trainable".split())
_LARGEST_WATCHED_ARRAY = 16 << 20
#: Through other libraries' objects, which may lead anywhere.
_MOST_HOPS = 2
_PLAIN = bool, int, float, str, bytes, type(None)
_CONTAINERS = list, tuple, set, deque
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType


class Edits:
    """Counts changes to any object, so that a training step can skip looking for them."""

    total = 0
    #: Set by `graph.trace`: what a layer does to itself while it is traced is no edit.
    are_ignored: ClassVar[Callable[[], bool]] = bool


def public_attributes(value: Any) -> dict[str, Any]:
    return {name: item for name, item in vars(value).items() if name[0] != "_" and name not in BOOKKEEPING}


class Watched:
    _edits = 0
    #: True for users' own layers, losses and regularizers, whose code may read any attribute.
    _is_traced: ClassVar[bool] = False
    _family: ClassVar[str] = ""

    def _attributes(self) -> dict[str, Any]:
        """Those that a graph may depend on."""
        if not self._is_traced:
            return public_attributes(self)
        return {name: value for name, value in vars(self).items() if name not in BOOKKEEPING}

    def _count_edit(self) -> None:
        self.__dict__["_edits"] = self._edits + 1
        Edits.total += 1

    def _notice_changes(self) -> bool:
        """Count an edit if something differs from the last look. False if only an assignment can change anything."""
        if (snapshot := self.__dict__.get("_snapshot")) is None or snapshot.is_outdated(self):
            if snapshot is not None:
                self._count_edit()
            self._accept_changes()
        return bool(self.__dict__["_snapshot"].needs_looks)

    def _accept_changes(self) -> None:
        self.__dict__["_snapshot"] = _Snapshot(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_snapshot"}


def _own_classes(value: Any) -> list[Mapping[str, Any]]:
    return [vars(cls) for cls in type(value).__mro__ if getattr(cls, "_is_traced", False)]


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, Watched):
        shared = [x for items in _own_classes(value) for name, x in items.items() if name[:2] != "__"]
        return [*_parts(value._attributes()), *shared]
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, _CONTAINERS) else _parts(public_attributes(value))


def _differ(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) != len(new) or any(map(operator.is_not, old, new))


class _Snapshot:
    """It holds no reference to its owner, so that dropping a model frees its memory at once."""

    def __init__(self, owner: Watched) -> None:
        self._own, self._classes, self._ids = _parts(owner), _own_classes(owner), list[int]()
        #: For each thing inside that can change in place, a function that says whether it has.
        self._inner: list[Callable[[], bool]] = []
        #: False where every change is an assignment to one of ggnet's own objects, which announces it.
        self.needs_looks = owner._is_traced
        seen, pending = {id(owner)}, [(part, 0) for part in self._own]
        while pending:
            value, hops = pending.pop()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                pending += self._watch(value, hops, owner._family)

    def _add(self, value: Any, has_changed: Callable[[], bool]) -> None:
        self._inner.append(has_changed)
        self.needs_looks |= not isinstance(value, Watched) or value._is_traced

    def _watch(self, value: Any, hops: int, family: str) -> list[tuple[Any, int]]:
        """Returns what lies inside `value`."""
        if isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_WATCHED_ARRAY:
                before = value.tobytes()
                self._add(value, lambda: value.tobytes() != before)
            return []
        # A model watches its own layers, but not those of a network inside a loss.
        inside = list(value._walk()) if getattr(type(value), "_family", "") == "layer" != family else []
        if isinstance(value, Watched):
            if not inside and value._family not in ("loss", "metric", "regularizer"):
                return []
        elif not isinstance(value, (dict, *_CONTAINERS)):
            hops += 1
            if hops > _MOST_HOPS or not getattr(value, "__dict__", None) or isinstance(value, _CODE):
                return []
        parts = _parts(value)
        if not isinstance(value, tuple):
            self._add(value, lambda: _differ(parts, _parts(value)))
        return [(part, hops) for part in (*parts, *inside)]

    def is_outdated(self, owner: Watched) -> bool:
        # A prediction takes microseconds, so the quick look comes first. `_own` keeps these ids from being reused.
        ids = [*map(id, vars(owner).values())]
        for items in self._classes:
            ids += map(id, items.values())
        if ids != self._ids:
            if _differ(self._own, _parts(owner)):
                return True
            self._ids = ids
        return bool(self._inner) and any(has_changed() for has_changed in self._inner)
