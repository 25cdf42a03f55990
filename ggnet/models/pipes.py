"""The names in `Sequential() >> a >> b`. It makes three models and keeps the last, which gets the first one's name.

So a Sequential is named when its name is first read, and a name that has been read never moves.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ggnet.base import names

Made = TypeVar("Made")


class _Pipe:
    """Models that wait for a name, oldest first."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.models: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def hand_out(self) -> None:
        for model in list(self.models):
            if "name" not in vars(model):
                vars(model)["name"], self.name = self.name or names.automatic("sequential"), ""
            _pipes.pop(model, None)


_pipes: "weakref.WeakKeyDictionary[Any, _Pipe]" = weakref.WeakKeyDictionary()


class NameOnFirstUse:
    def __get__(self, model: Any, owner: type) -> str:
        return "" if model is None else str(vars(settled(model)).get("name", ""))


def settled(model: Made) -> Made:
    """It has its name from now on. A copy needs that at once, since no pipe may take over the original's name."""
    if pipe := _pipes.get(model):
        pipe.hand_out()
    return model


def start(model: Any) -> None:
    """Sets its name aside, for whichever model of its pipe is the oldest alive when one's name is read."""
    _wait(model, _Pipe(vars(model).pop("name")))


def next_model(source: Any, make: Callable[..., Made]) -> Made:
    """A new model, which waits behind `source` if that still has no name."""
    if "name" in vars(source):
        return make()
    pipe = _pipes[source]
    _wait(model := make(name=pipe.name), pipe)
    return model


def _wait(model: Any, pipe: _Pipe) -> None:
    _pipes[model], pipe.models[model] = pipe, None
