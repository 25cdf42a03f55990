"""Modules that load on first use, so that `import ggnet` stays quick."""

import importlib.util
from typing import Any, TypeVar

from ggnet.base import absent

Value = TypeVar("Value")

_known: list[str] = []


def register(*modules: str) -> None:
    """These enter names into a `Registry` as they load."""
    _known.extend(modules)


def load_all() -> None:
    # A module may register more, so the list can grow meanwhile.
    for module in _known:
        importlib.import_module(module)


class Registry(dict[str, Value]):
    """Filled by modules as they load. `in` and indexing load them all before they give up; `get` does not."""

    def __contains__(self, key: object) -> bool:
        if not super().__contains__(key):
            load_all()
        return super().__contains__(key)

    def __missing__(self, key: str) -> Value:
        if key not in self:
            raise KeyError(key)
        return self[key]


def serve(namespace: dict[str, Any], *modules: str) -> None:
    """Call it last in a public module, with `globals()`. That module then also has the `__all__` of `modules`."""
    register(*modules)
    own, title = namespace.pop("__all__"), namespace["__name__"]

    def everything() -> list[str]:
        return [*own, *(name for module in modules for name in importlib.import_module(module).__all__)]

    def find(name: str) -> Any:
        if name == "__all__":
            return everything()
        if name.startswith("_"):
            raise AttributeError(f"module {title!r} has no attribute {name!r}")
        if why := absent.explanation(title, name):
            raise AttributeError(why)
        # `from package import module` asks here first.
        if "__path__" in namespace and name.isidentifier() and importlib.util.find_spec(inner := f"{title}.{name}"):
            return importlib.import_module(inner)
        for module in map(importlib.import_module, modules):
            if name in module.__all__:
                return namespace.setdefault(name, getattr(module, name))
        raise absent.refusal(title, name, everything())

    namespace.update(__getattr__=find, __dir__=everything)
