"""Configurable objects to JSON and back. Decoding looks names up in tables; it imports and evaluates nothing."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ggnet.base import checks, names, tree
from ggnet.base.configurable import BUILT_IN, Configurable, name_of
from ggnet.base.custom_objects import CustomObjectScope, get_registered_name, get_registered_object, known_objects
from ggnet.base.later import Registry
from ggnet.base.tree import Slot
from ggnet.base.watching import BOOKKEEPING
from ggnet.errors import ArgumentError, ArgumentTypeError, FileFormatError

#: ggnet's own functions, by "module.name".
FUNCTIONS: Registry[Callable[..., Any]] = Registry()


class UnknownObjectError(ArgumentError):
    """A file names a class or function of the user's that `custom_objects` lacks."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The model uses {name!r}, which is not part of ggnet. "
            f"Supply it: gg.load_model(path, custom_objects={{{name!r}: ...}})."
        )
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)


class Described(dict[str, Any]):
    """What `serialize_keras_object` gives. In a `get_config`, it is saved as the object, so that sharing survives."""

    def __init__(self, source: Any, /, **entries: Any) -> None:
        super().__init__(entries)
        self.source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Encoder:
    """An object met twice is written once, so sharing survives."""

    def __init__(self) -> None:
        self.numbers: dict[Configurable, int] = {}
        #: What was written for each of those numbers.
        self.entries: dict[int, dict[str, Any]] = {}
        #: The user's classes and functions, under the names written for them.
        self.custom_objects: dict[str, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Described):
            value = value.source
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self(list(value))}
        if isinstance(value, dict):
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            is_usual = value.dtype in (bool, np.int64, np.float64)
            return {"array": self(value.tolist())} | ({} if is_usual else {"dtype": value.dtype.name})
        if isinstance(value, slice):
            return {"slice": self([value.start, value.stop, value.step])}
        if value is ...:
            return {"ellipsis": None}
        if isinstance(value, Slot):
            return {"slot": value.number}
        if isinstance(value, Configurable):
            return self._object(value)
        if callable(value):
            own = next((name for name, function in FUNCTIONS.items() if function is value), None)
            return {"function": own} if own else {"custom_function": self._custom_name(value)}
        raise ArgumentTypeError(f"Cannot save {value!r:.100}. Give its layer a `get_config` that returns plain values.")

    def _object(self, value: Configurable) -> dict[str, Any]:
        if value in self.numbers:
            return {"same_as": self.numbers[value]}
        description, cls = value._describe(), value._saved_class()
        if cls._family != "layer" and any(getattr(leaf, "_family", "") == "layer" for leaf in tree.leaves(description)):
            # A file holds only the model's own weights, so a loss with a network inside must be supplied again.
            return {"custom_function": self._custom_name(value)}
        self.numbers[value] = number = len(self.numbers)
        key = f"{cls._family}.{name_of(cls)}"
        kind = {"class": key} if BUILT_IN.get(key) is cls else {"custom_class": self._custom_name(cls)}
        self.entries[number] = {**kind, "id": number, "config": {key: self(item) for key, item in description.items()}}
        return self.entries[number]

    def _custom_name(self, value: Any) -> str:
        name = next((name for name, known in self.custom_objects.items() if known is value), None)
        name = name or names.distinct([*self.custom_objects, get_registered_name(value)])[-1]
        self.custom_objects[name] = value
        return name


class Decoder:
    def __init__(self, custom_objects: Mapping[str, Any] | None = None) -> None:
        self._custom_objects = known_objects(custom_objects)
        self.objects: dict[int, Any] = {}

    def __call__(self, data: Any) -> Any:
        match data:
            case list():
                return [self(item) for item in data]
            case {"float": text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(self(items))
            case {"dict": list(pairs)}:
                return {self(key): self(item) for key, item in pairs}
            case {"array": items}:
                kind = checks.checked("load", "dtype", data.get("dtype"), checks.optional(checks.numeric_type))
                return np.array(self(items), kind)
            case {"slice": list(parts)}:
                return slice(*self(parts))
            case {"ellipsis": None}:
                return ...
            case {"slot": int(number)}:
                return Slot(number)
            case {"same_as": int(number)}:
                return self.objects[number]
            case {"function": str(name)} if name in FUNCTIONS:
                return FUNCTIONS[name]
            case {"custom_function": str(name)}:
                return self._custom(name)
            case {"class": str(name)} if name in BUILT_IN:
                return self._object(BUILT_IN[name], data)
            case {"custom_class": str(name)}:
                return self._object(self._custom(name), data)
            case dict():
                raise FileFormatError(f"Unknown entry {data!r:.100}. A newer ggnet may be needed.")
        return data

    def _custom(self, name: str) -> Any:
        if (found := get_registered_object(name, self._custom_objects)) is None:
            raise UnknownObjectError(name)
        return found

    def _object(self, cls: Any, data: dict[str, Any]) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, Configurable)):
            raise ArgumentTypeError(f"custom_objects[{data['custom_class']!r}] must be the class itself, got {cls!r}.")
        description = {name: self(item) for name, item in data["config"].items()}
        # A user's `from_config` may deserialize what it holds.
        with CustomObjectScope(self._custom_objects):
            self.objects[data["id"]] = made = cls._rebuild(description)
        self.restore_attributes(made, data)
        return made

    def restore_attributes(self, target: Configurable, entry: Mapping[str, Any]) -> None:
        """Those that were changed after the object was made. Each is encoded by itself."""
        changed = entry.get("attributes", {})
        set_attributes(target, {name: Decoder(self._custom_objects)(value) for name, value in changed.items()})


def set_attributes(target: Configurable, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name in BOOKKEEPING or name.startswith("__" if target._is_traced else "_"):
            raise FileFormatError(f"A file cannot set `{name:.100}` of a {type(target).__name__}.")
        setattr(target, name, value)
