"""The user's classes and functions that files may name without `custom_objects`."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from ggnet.base import checks
from ggnet.errors import ArgumentTypeError

__all__ = [
    "CustomObjectScope", "custom_object_scope", "get_custom_objects", "get_registered_name", "get_registered_object",
    "register_keras_serializable",
]  # fmt: skip

Registered = TypeVar("Registered")

_registered: dict[str, Any] = {}
_scopes: list["CustomObjectScope"] = []


def _checked(custom_objects: Any) -> dict[str, Any]:
    if not isinstance(custom_objects, Mapping | None):
        raise ArgumentTypeError(f"`custom_objects` must be a dict from names to objects, got {custom_objects!r:.100}.")
    return dict(custom_objects or {})


def get_custom_objects() -> dict[str, Any]:
    """The registered classes and functions by name. It is the table itself, so it can be changed."""
    return _registered


def register_keras_serializable(package: str = "Custom", name: str | None = None) -> Callable[[Registered], Registered]:
    """A decorator for your own class or function, so that loading finds it without `custom_objects`.

    Files call it "package>name", from `package` and `name`, which by default is its own.
    """
    if not isinstance(package, str):
        raise ArgumentTypeError("Call the decorator: @register_keras_serializable().")
    checks.checked("register_keras_serializable", "name", name, checks.optional(checks.text))

    def register(value: Any) -> Any:
        _registered[f"{package}>{name or value.__name__}"] = value
        return value

    return register


def get_registered_name(obj: Any) -> str:
    """The name that the class or function `obj` was registered under, or else its own."""
    found = (name for name, known in _registered.items() if known is obj and ">" in name)
    return next(found, getattr(obj, "__name__", type(obj).__name__))


def get_registered_object(name: str, custom_objects: Any = None, module_objects: Any = None) -> Any:
    """Your class or function that is called `name`, or None.

    It is looked for in the dict `custom_objects`, the open scopes, the registry, and last in the dict `module_objects`.
    """
    known = _checked(module_objects) | known_objects(custom_objects)
    return known.get(name, known.get(name.rpartition(">")[2]))


def known_objects(custom_objects: Any) -> dict[str, Any]:
    """The registered ones, those of the open scopes and those given. The later ones win."""
    known = {name.rpartition(">")[2]: value for name, value in _registered.items()} | _registered
    for given in (*(scope.custom_objects for scope in _scopes), _checked(custom_objects)):
        known |= {name: given[short] for name in _registered if (short := name.rpartition(">")[2]) in given} | given
    return known


class CustomObjectScope:
    """Inside a `with` block, loading finds the classes and functions that `custom_objects` has by name."""

    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self.custom_objects = _checked(custom_objects)

    def __enter__(self) -> Self:
        _scopes.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _scopes.remove(self)


custom_object_scope = CustomObjectScope
