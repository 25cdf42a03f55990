"""Noticing that an object has changed, since programs hold the values that it had when they were traced.

An assignment announces itself. A list, a dict, an array or a class that changes in place must be looked at.
"""

import operator
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from ggnet.base.warning import warn

#: What ggnet keeps on an object for its own purposes, or follows in other ways.
BOOKKEEPING = frozenset(
    "_added_losses _built_for _caches _calls _edits _looks _own_arguments _weights built name trainable".split()
)
TRACED_FAMILIES = "layer", "loss", "regularizer", "constraint", "metric", "optimizer", "schedule"
#: Through other libraries' objects, which may lead anywhere.
MOST_HOPS = 2
_LARGEST_WATCHED_ARRAY = 16 << 20
_CHANGES_BEFORE_WARNING = 20
_PLAIN = bool, int, float, str, bytes, type(None)
_CONTAINERS = list, tuple, set, deque
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType


class Edits:
    """Counts changes to any object, so that a training step can skip looking for them."""

    total = 0
    #: Set by `graph.trace`: the objects that the active trace has met, by id. None outside a trace.
    traced: ClassVar[Callable[[], "dict[int, Watched] | None"]] = type(None)


class Opaque:
    """An object of ggnet's that no graph reads from, so that the watch need not look inside."""

    __slots__ = ()


def state_of(value: Any) -> dict[str, Any]:
    """The attributes of an object that is neither code nor ggnet's, whether it has a dict or slots."""
    if isinstance(value, (Opaque, *_CODE)):
        return {}
    state: Any = object.__getstate__(value)
    return {key: x for part in (state if isinstance(state, tuple) else [state]) for key, x in (part or {}).items()}


def _parts(value: Any) -> list[Any]:
    value = value if isinstance(value, (dict, *_CONTAINERS)) else state_of(value)
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


class _Look:
    """What one attribute held. `places` are where Python looks for it: the object's dict and its classes'."""

    def __init__(self, name: str, places: list[Mapping[str, Any]], changes: int = 0) -> None:
        self.changes, self._name = changes, name
        values = [place.get(name) for place in places]
        self._own, self._inherited = values[0], list(zip(places, values, strict=True))[1:]
        #: For each thing inside that can change in place, a function that says whether it has.
        self.inner: list[Callable[[], bool]] = []
        #: Objects inside that keep their own watch.
        self.others: list[Watched] = []
        seen, pending = set(), [(value, 0) for value in values]
        while pending:
            value, hops = pending.pop()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                pending += self._enter(value, hops + (not isinstance(value, (dict, *_CONTAINERS))))

    def _enter(self, value: Any, hops: int) -> list[tuple[Any, int]]:
        """Returns what lies inside `value`."""
        if isinstance(value, Watched):
            # Most schedules run on the host, and no graph depends on them.
            self.others += [value] * (value._family in TRACED_FAMILIES and value._family != "schedule")
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_WATCHED_ARRAY and value.dtype.kind in "biuf":
                before = value.tobytes()
                # `startswith` compares without a copy.
                self.inner.append(lambda: not before.startswith(np.ravel(value).data))
        elif hops <= MOST_HOPS and ((parts := _parts(value)) or isinstance(value, dict | list | set | deque)):
            if not isinstance(value, tuple):
                self.inner.append(lambda: _differ(parts, _parts(value)))
            return [(part, hops) for part in parts]
        return []

    def is_outdated(self, own: dict[str, Any]) -> bool:
        if own.get(self._name) is not self._own:
            return True
        for place, value in self._inherited:
            if place.get(self._name) is not value:
                return True
        return bool(self.inner) and any(has_changed() for has_changed in self.inner)


class _Looks(dict[str, _Look]):
    """By attribute. A copy starts empty, even if a user's own `__getstate__` takes it along."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Looks, ()


def _differ(old: list[Any], new: list[Any]) -> bool:
    return len(old) != len(new) or any(map(operator.is_not, old, new))


def noting_reads(self: "Watched", name: str) -> Any:
    """The `__getattribute__` of users' classes. Only the attributes that a trace has read need watching."""
    if (traced := Edits.traced()) is not None and name not in _OWN_NAMES:
        self._note_read(name, traced)
    return object.__getattribute__(self, name)


class Watched(Opaque):
    _edits = 0
    #: True for users' own classes of the `TRACED_FAMILIES`, whose code may read any attribute.
    _is_traced: ClassVar[bool] = False
    _family: ClassVar[str] = ""
    #: The attributes that its own code has changed while it was traced. They are no settings, and are left alone.
    _caches: frozenset[str] = frozenset()

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("ggnet."):
            _built_in.add(cls)

    def _attributes(self) -> dict[str, Any]:
        """Those that a graph may depend on."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in BOOKKEEPING and name not in self._caches and (self._is_traced or name[0] != "_")
        }

    def _places(self) -> list[Mapping[str, Any]]:
        return [vars(self), *(vars(cls) for cls in type(self).__mro__ if not is_built_in(cls))]

    def _count_edit(self) -> None:
        vars(self)["_edits"] = self._edits + 1
        Edits.total += 1

    def _note_read(self, name: str, traced: dict[int, "Watched"]) -> None:
        if id(self) not in traced:
            traced[id(self)] = self
            notice_changes(self)
        looks, places = vars(self).setdefault("_looks", _Looks()), self._places()
        is_ours = hasattr(type(self), name) and not any(name in place for place in places)
        if not (is_ours or name in looks or name in self._caches):
            looks[name] = _Look(name, places)
            # It may lead to objects that a model does not watch yet.
            Edits.total += bool(looks[name].others)

    def _outdated(self) -> list[str]:
        own = vars(self)
        return [name for name, look in [*own.get("_looks", {}).items()] if look.is_outdated(own)]

    def _mark_cache(self, name: str, is_cache: bool) -> None:
        vars(self)["_caches"] = self._caches | {name} if is_cache else self._caches - {name}
        if is_cache:
            vars(self).get("_looks", {}).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_looks"}


_OWN_NAMES = BOOKKEEPING | {*dir(Watched)} - {"__call__"}


_built_in: set[type] = {object, Opaque, Watched}


def is_built_in(cls: type) -> bool:
    return cls in _built_in


def runs_users_code(owner: Watched) -> bool:
    """Whether it is a user's own layer, loss, regularizer, constraint, metric, optimizer or schedule."""
    return owner._is_traced


def edits_of(owner: Watched) -> int:
    return owner._edits


def count_edit(owner: Watched) -> None:
    """For a change that no assignment to an attribute shows."""
    owner._count_edit()


def settings_mark(owner: Watched) -> tuple[int, bool]:
    """It differs after any change that a graph may depend on."""
    return owner._edits, bool(vars(owner).get("trainable"))


def attributes_of(owner: Watched, other: Watched | None = None) -> dict[str, Any]:
    """Those that a graph may depend on, less those that are caches of `other`."""
    return {name: value for name, value in owner._attributes().items() if other is None or name not in other._caches}


def notice_changes(owner: Watched) -> None:
    """Count an edit if something differs from the last look."""
    for name in owner._outdated():
        looks = vars(owner)["_looks"]
        changes = looks[name].changes + bool(looks[name].inner)
        looks[name] = _Look(name, owner._places(), changes)
        owner._count_edit()
        if changes == _CHANGES_BEFORE_WARNING:
            warn(
                f"`{name}` of a {type(owner).__name__} keeps changing, and each change rebuilds the graph. "
                "Keep what changes in a weight made with trainable=False, or where `call` never reads it."
            )


def accept_changes(owner: Watched) -> None:
    """After a trace."""
    for name in owner._outdated():
        owner._mark_cache(name, True)


def survey(owner: Watched) -> tuple[bool, list[Watched]]:
    """Whether it can change with no assignment to say so, and the objects inside that keep their own watch."""
    notice_changes(owner)
    looks = vars(owner).setdefault("_looks", _Looks())
    if not owner._is_traced:
        for name in owner._attributes().keys() - looks.keys():
            looks[name] = _Look(name, owner._places())
    needs_looks = owner._is_traced or any(look.inner for look in looks.values())
    return needs_looks, [other for look in looks.values() for other in look.others]


def is_read(owner: Watched, name: str) -> bool:
    return not owner._is_traced or name in vars(owner).get("_looks", ())
