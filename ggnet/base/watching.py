"""Noticing that an object has changed, since programs hold the values that it had when they were traced.

An assignment announces itself. A list, a dict, an array or a class that changes in place must be looked at.
"""

import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Sequence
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
        if (snapshot := self.__dict__.get("_snapshot")) is None or snapshot.is_outdated():
            if snapshot is not None:
                self._count_edit()
            self._accept_changes()
        return self._is_traced or bool(self.__dict__["_snapshot"].inner)

    def _accept_changes(self) -> None:
        self.__dict__["_snapshot"] = _Snapshot(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_snapshot"}


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, Watched):
        own = [vars(cls) for cls in type(value).__mro__ if getattr(cls, "_is_traced", False)]
        return [*_parts(value._attributes()), *(x for items in own for key, x in items.items() if key[:2] != "__")]
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, _CONTAINERS) else _parts(public_attributes(value))


def _differ(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) != len(new) or any(map(operator.is_not, old, new))


class _Snapshot:
    """It holds no reference to its owner, so that dropping a model frees its memory at once."""

    def __init__(self, owner: Watched) -> None:
        self._owner, self._own = weakref.ref(owner), _parts(owner)
        #: For each thing inside that can change in place, a function that says whether it has.
        self.inner: list[Callable[[], bool]] = []
        seen, pending = {id(owner)}, [(part, 0) for part in self._own]
        while pending:
            value, hops = pending.pop()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                pending += self._watch(value, hops, owner._family)

    def _watch(self, value: Any, hops: int, family: str) -> list[tuple[Any, int]]:
        """Returns what lies inside `value`."""
        if isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_WATCHED_ARRAY:
                before = value.tobytes()
                self.inner.append(lambda: value.tobytes() != before)
            return []
        if isinstance(value, Watched):
            if value._family == "layer" != family:
                # A network inside a loss. A model watches its own layers.
                return [(layer._attributes(), hops) for layer in self._layers_in(value)]
            if value._family not in ("loss", "metric", "regularizer"):
                return []
        elif not isinstance(value, (dict, *_CONTAINERS)):
            hops += 1
            if hops > _MOST_HOPS or not getattr(value, "__dict__", None) or isinstance(value, _CODE):
                return []
        parts = _parts(value)
        if not isinstance(value, tuple):
            self.inner.append(lambda: _differ(parts, _parts(value)))
        return [(part, hops) for part in parts]

    def _layers_in(self, network: Any) -> list[Watched]:
        layers = list(network._walk())
        edits = [layer._edits for layer in layers]
        self.inner.append(lambda: edits != [layer._edits for layer in layers])
        return layers

    def is_outdated(self) -> bool:
        return _differ(self._own, _parts(self._owner())) or any(has_changed() for has_changed in self.inner)
