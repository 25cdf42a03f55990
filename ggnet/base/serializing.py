"""Objects as dicts with `class_name` and `config`, which users' `get_config` and `from_config` pass around."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ggnet.base import checks, tree
from ggnet.base.codec import FUNCTIONS, Described, UnknownObjectError
from ggnet.base.configurable import BUILT_IN, Configurable, name_of, saved_class
from ggnet.base.custom_objects import CustomObjectScope, get_registered_name, get_registered_object
from ggnet.base.watching import is_built_in
from ggnet.errors import ArgumentTypeError

__all__ = ["deserialize_keras_object", "serialize_keras_object"]

_MODULES = {
    "layer": "layers", "loss": "losses", "metric": "metrics", "optimizer": "optimizers", "initializer": "initializers",
    "schedule": "optimizers.schedules", "regularizer": "regularizers", "constraint": "constraints",
    "generator": "random",
}  # fmt: skip


def _entry(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"class_name": "__numpy__", "config": {"value": value.tolist(), "dtype": value.dtype.name}}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Configurable):
        cls = saved_class(value)
        is_ours, config = is_built_in(cls), serialize_keras_object(value.get_config())
        module = f"ggnet.{_MODULES.get(cls._family, '')}" if is_ours else None
        registered = None if is_ours else get_registered_name(cls)
        return Described(value, module=module, class_name=name_of(cls), config=config, registered_name=registered)
    if callable(value):
        module, _, name = next((key for key, known in FUNCTIONS.items() if known is value), "").partition(".")
        module, name = (f"ggnet.{module}", name) if name else ("builtins", get_registered_name(value))
        return Described(value, module=module, class_name="function", config=name, registered_name="function")
    if not isinstance(value, str | int | float | None):
        raise ArgumentTypeError(f"Cannot serialize {value!r:.100}. Give plain values, or an object of ggnet's kinds.")
    return value


def serialize_keras_object(obj: Any) -> Any:
    """`obj`, a layer, loss, optimizer or the like, as a dict that JSON can hold. Lists and dicts may hold several."""
    return tree.transform(_entry, obj)


def _class_of(entry: Mapping[str, Any], family: str) -> Any:
    module = str(entry.get("module") or "").partition(".")[2]
    family = next((key for key, name in _MODULES.items() if name == module), family)
    for name in (
        () if module and not entry.get("registered_name") else (entry.get("registered_name"), entry["class_name"])
    ):
        if name and (own := get_registered_object(name)) is not None:
            return own
    for key in (f"{one}.{entry['class_name']}" for one in (family, *(() if module else _MODULES))):
        if key in BUILT_IN:
            return BUILT_IN[key]
    raise UnknownObjectError(entry["class_name"])


def revived(data: Any, family: str = "") -> Any:
    """Anything but a description is returned as it is. A class is first looked for in this `family`."""
    match data:
        case {"class_name": "__numpy__", "config": {"value": value, "dtype": dtype}}:
            return np.array(value, checks.checked("deserialize", "dtype", dtype, checks.numeric_type))
        case {"class_name": "function", "config": str(name)}:
            if (key := f"{str(data.get('module')).partition('.')[2]}.{name}") in FUNCTIONS:
                return FUNCTIONS[key]
            if (own := get_registered_object(name)) is None:
                raise UnknownObjectError(name)
            return own
        case {"class_name": str(), "config": dict(config)}:
            return _class_of(data, family).from_config(revived(config))
        case dict():
            return {key: revived(item) for key, item in data.items()}
        case list() | tuple():
            return (list if isinstance(data, list) else tuple)(map(revived, data))
    return data


def deserialize_keras_object(config: Any, custom_objects: Any = None, safe_mode: bool = True) -> Any:
    """The object that `serialize_keras_object` described as `config`.

    `custom_objects` has your own classes and functions by name. Names are only looked up, whatever `safe_mode` says.
    """
    with CustomObjectScope(custom_objects):
        return revived(config)


def for_module(family: str, get: Callable[[Any], Any] = str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A module's `serialize` and `deserialize`. Its `get` finds an object by name."""

    def serialize(obj: Any, /) -> Any:
        """`obj` as a dict that JSON can hold. A name stays a name."""
        return serialize_keras_object(obj)

    def deserialize(config: Any, custom_objects: Any = None) -> Any:
        """The object for `config`: a dict from `serialize`, or a name. `custom_objects` has your classes."""
        with CustomObjectScope(custom_objects):
            return get_registered_object(config) or get(config) if isinstance(config, str) else revived(config, family)

    return serialize, deserialize
