"""Keras's serialized objects as ggnet's. Names are looked up in tables; nothing is imported or evaluated."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ggnet import constraints, initializers, layers, losses, metrics, optimizers, regularizers
from ggnet.base import checks
from ggnet.base.configurable import Configurable, fields_of, overridden
from ggnet.errors import ArgumentError, ArgumentTypeError, FileFormatError, GgnetError
from ggnet.formats.blame import MALFORMED
from ggnet.formats.keras import arguments, budget
from ggnet.formats.keras.weights import CLASS_NAMES
from ggnet.layers.activation import activation_function
from ggnet.layers.applied import OF_APPLICATIONS
from ggnet.layers.vocabularies import WithVocabulary

_MODULES = {
    f"keras.{module.__name__.removeprefix('ggnet.')}": module
    for module in (constraints, initializers, layers, losses, metrics, optimizers, optimizers.schedules, regularizers)
}
_PUBLISHED = {theirs: ours for ours, theirs in CLASS_NAMES.items()}


class Unsupported(FileFormatError):
    """Something in the file that cannot be honoured. Without a message, it has been reported already."""


def explain(error: BaseException) -> str:
    if isinstance(error, GgnetError):
        return str(error)
    return f"Its description is not valid. {type(error).__name__}: {error!s:.200}"


def is_object(data: Any) -> bool:
    return isinstance(data, dict) and "class_name" in data and "config" in data


def is_from_keras(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("module")).partition(".")[0] == "keras"


def name_of(entry: Mapping[str, Any]) -> str:
    """The name of a class or function, without the package that it was registered under."""
    return str(entry["config" if entry["class_name"] == "function" else "class_name"]).rpartition(">")[2]


def _is_keras(value: Any) -> bool:
    """Whether its code, or that of a class that it derives from, lies in Keras's folder."""
    folders = tuple(folder + os.sep for folder in getattr(sys.modules.get("keras"), "__path__", ()))
    owners = value, *getattr(value, "__mro__", type(value).__mro__)
    return any(str(getattr(inspect.getmodule(owner), "__file__", "")).startswith(folders) for owner in owners)


class Objects:
    def __init__(self, custom_objects: Mapping[str, Any] | None) -> None:
        if not isinstance(custom_objects, Mapping | None):
            raise ArgumentTypeError(f"`custom_objects` must be a dict from names to objects, got {custom_objects!r}.")
        self.custom = dict(custom_objects or {})
        for name, value in self.custom.items():
            if not (callable(value) or isinstance(value, str | Configurable)) or _is_keras(value):
                raise ArgumentTypeError(
                    f"custom_objects[{name!r}] must be a class or function written with ggnet, got {value!r:.100}."
                )
        self.warnings: list[str] = []

    def __call__(self, data: Any) -> Any:
        match data:
            case list():
                return [self(item) for item in data]
            case {"class_name": "__tuple__", "config": {"value": list(items)}}:
                return tuple(self(items))
            case {"class_name": "__slice__", "config": {"start": start, "stop": stop, "step": step}}:
                return slice(start, stop, step)
            case {"class_name": "__ellipsis__"}:
                return ...
            case {"class_name": "__numpy__" | "__tensor__", "config": {"value": value}}:
                if (array := np.array(value, object)).size and isinstance(array.flat[0], str):
                    raise Unsupported("An array of strings is not supported.")
                return array.astype(int if "int" in str(data["config"].get("dtype")) else float)
            # As an activation, a lambda has lost its class and is only its bytecode, defaults and closure.
            case {"class_name": "__lambda__"} | {"value": [str(), None | [*_], None | [*_]]}:
                raise Unsupported("It holds a Python lambda, and no code from a file is run. Use a named function.")
            case {"class_name": "function", "config": str(name)}:
                return self.function(name)
            case {"class_name": str(), "config": dict()}:
                return self.object(data)
            case dict():
                return {key: self(item) for key, item in data.items()}
        return data

    def supplied(self, *names: Any) -> Any:
        """What the user gave under one of these names, with or without its package."""
        keys = [key for name in names if isinstance(name, str) for key in (name, name.rpartition(">")[2])]
        return next((self.custom[key] for key in keys if key in self.custom), None)

    def function(self, name: str) -> Any:
        return self.supplied(name) or self._missing(name.rpartition(">")[2])

    @staticmethod
    def _missing(name: str) -> Any:
        raise Unsupported(f"ggnet has no {name!r:.100}. Supply your own: custom_objects={{{name!r:.100}: ...}}.")

    def class_of(self, entry: Mapping[str, Any]) -> Any:
        name = entry["class_name"]
        module = _MODULES.get(str(entry.get("module")))
        # Early versions of Keras 3 write "OrthogonalInitializer".
        ours = name.removesuffix("Initializer") if module is initializers else _PUBLISHED.get(name, name)
        if module and ours in module.__all__ and isinstance(getattr(module, ours), type):
            return getattr(module, ours)
        if (own := self.supplied(entry.get("registered_name"), name)) is not None:
            return own
        if is_from_keras(entry) and name in OF_APPLICATIONS:
            return OF_APPLICATIONS[name]
        return self._missing(name)

    def of_lambda(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """A Lambda's arguments, with the user's own function in place of the file's."""
        given = config["function"]
        own_name = name_of(given) if is_object(given) and given["class_name"] == "function" else given
        if (function := self.supplied(config["name"], own_name)) is None:
            raise Unsupported(
                "A Lambda holds Python code, and no code from a file is run. "
                "Supply its function under the layer's name: custom_objects={name: function}."
            )
        return {key: config[key] for key in ("name", "trainable", "arguments", "mask") if key in config} | {
            "function": function
        }

    def object(self, entry: Mapping[str, Any]) -> Any:
        cls = self.class_of(entry)
        if not isinstance(cls, type):
            return cls
        if not issubclass(cls, Configurable):
            raise Unsupported(f"{cls.__name__} must be a subclass of one of ggnet's classes.")
        return cls.from_config(self.arguments(cls, entry["config"]))

    def arguments(self, cls: type[Configurable], config: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments for `cls`. The error names each one that it cannot take."""
        has_own_init = bool(overridden(cls, "__init__"))
        own = inspect.signature(cls.__init__).parameters if has_own_init else {}
        takes_fields = not has_own_init or any(x.kind is x.VAR_KEYWORD for x in own.values())
        fields = {name: field for name, field in fields_of(cls).items() if takes_fields and name not in own}
        takes_others = bool(overridden(cls, "from_config") or (has_own_init and takes_fields))
        if not has_own_init:
            budget.check_arguments(config)

        result, problems = {}, []
        for name, data in config.items():
            try:
                # Keras adds an adapter into the kernel that it saves.
                if name in ("lora_rank", "lora_alpha") and name not in own:
                    continue
                if name in fields:
                    result[name] = self._field(cls, name, data, fields[name].default, fields[name].check)
                elif name in own or (name == "vocabulary_size" and issubclass(cls, WithVocabulary)):
                    result[name] = self(data)
                elif name in ("name", "trainable") or arguments.changes_nothing(name, self._plain(name, data)):
                    continue
                elif takes_others:
                    result[name] = self(data)
                else:
                    problems.append(arguments.unsupported(name, self._plain(name, data)))
            except MALFORMED as error:
                why = explain(error)
                problems.append(why if why[:1] in ("", "`") else f"`{name:.60}`: {why}")
        if problems:
            raise Unsupported(" ".join(filter(None, problems[:20])))
        return result

    def _plain(self, name: str, data: Any) -> Any:
        return self(data) if name == "dtype" else data

    def _field(
        self, cls: type[Configurable], name: str, data: Any, default: Any, check: Callable[[Any], Any] | None
    ) -> Any:
        if name.endswith("activation") and isinstance(data, str):
            return self._activation(data)
        try:
            value = self(data)
            if check:
                check(value)
            return value
        except checks.Expected as expected:
            raise Unsupported(arguments.unsupported(name, value, f"It must be {expected}.")) from None
        except (Unsupported, ArgumentError) as error:
            if not name.endswith("_initializer"):
                raise
            self.warnings.append(
                f"{cls.__name__}'s `{name}` is replaced by the default; the weights are the file's. {error}"
            )
            return default

    def _activation(self, name: str) -> Any:
        if name not in self.custom:
            try:
                activation_function(name)
                return name
            except ArgumentError:
                pass
        return self.function(name)
