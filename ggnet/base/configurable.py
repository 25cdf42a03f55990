"""Objects whose arguments are declared once, as typed fields.

The constructor, its checks, `get_config` and `repr` all derive from the fields. A subclass may
write its own `__init__` instead, as in Keras; its arguments are then recorded for `get_config`.
"""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

from ggnet.base import docstrings, names
from ggnet.base.checks import Check, Expected, checked
from ggnet.base.later import Registry
from ggnet.base.watching import BOOKKEEPING, TRACED_FAMILIES, Edits, Watched, is_built_in, noting_reads
from ggnet.errors import ArgumentError, ArgumentTypeError

_REQUIRED = inspect.Parameter.empty

#: ggnet's own classes by "family.Name": all that a file can name without `custom_objects`.
BUILT_IN: Registry[type["Configurable"]] = Registry()


class _Field(NamedTuple):
    default: Any
    check: Check | None
    keyword_only: bool


_declared: dict[type, dict[str, _Field]] = {}


def fields_of(cls: type) -> dict[str, _Field]:
    if cls not in _declared:
        _declared[cls] = _collect_fields(cls)
    return _declared[cls]


def _collect_fields(cls: type) -> dict[str, _Field]:
    fields: dict[str, _Field] = {}
    for base in reversed(cls.__mro__):
        keyword_only = False
        hints: dict[str, Any] = inspect.get_annotations(base)
        for name, hint in hints.items():
            if hint is KW_ONLY:
                keyword_only = True
            elif typing.get_origin(hint) is typing.Annotated:
                if name in fields and fields[name].keyword_only and not keyword_only:
                    del fields[name]  # declared again to give it a position
                fields[name] = _Field(getattr(cls, name, _REQUIRED), hint.__metadata__[0], keyword_only)
    for name in getattr(cls, "_positions", "").split():
        fields[name] = fields.pop(name)._replace(keyword_only=False)
    # A class's own positional fields come before the keyword-only ones it inherits.
    return dict(sorted(fields.items(), key=lambda item: item[1].keyword_only))


class _Signature:
    """Shows the fields to `help` and to a notebook's completion."""

    def __get__(self, instance: object, owner: type["Configurable"]) -> inspect.Signature | None:
        if instance is not None:
            return None
        if owner.__init__ is not Configurable.__init__:
            return inspect.signature(types.MethodType(owner.__init__, owner))
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(name, kinds[field.keyword_only], default=field.default)
                for name, field in fields_of(owner).items()
            ]
        )


class Computed:
    """As `property`, but an attribute of the same name hides it: a user's class may have one."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._function(instance)


class Configurable(Watched):
    __signature__: ClassVar[Any] = _Signature()
    #: Fields that come by position after all the others, in this order, wherever they were declared.
    _positions: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_built_in(cls):
            BUILT_IN[f"{cls._family}.{name_of(cls)}"] = cls
            if cls.__doc__:
                cls.__doc__ = docstrings.Completed(cls.__doc__)
        elif cls._family in TRACED_FAMILIES:
            cls._is_traced = True
            if cls.__getattribute__ is object.__getattribute__:
                cls.__getattribute__ = noting_reads  # type: ignore[assignment, method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.__dict__.update(_edits=0, _own_arguments={})
        if overridden(cls, "__init__"):
            self._record_own_arguments(args, kwargs)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        owner, fields = name_of(type(self)), fields_of(type(self))
        positional = [name for name, field in fields.items() if not field.keyword_only]
        if len(args) > len(positional):
            raise ArgumentTypeError(
                f"{owner} takes {len(positional)} positional arguments ({', '.join(positional)}), "
                f"got {len(args)}. Pass the others by name."
            )
        given, kwargs = dict(zip(positional, args, strict=False)), self._as_fields(kwargs)
        for name in kwargs:
            if name not in fields:
                raise ArgumentTypeError(f"{owner} has no argument `{name}`. {names.suggest(name, fields)}")
            if name in given:
                raise ArgumentTypeError(f"{owner} got `{name}` twice.")
        given |= kwargs
        for name, field in fields.items():
            value = given.get(name, self.__dict__.get(name, field.default))
            if value is _REQUIRED:
                raise ArgumentTypeError(f"{owner} needs the argument `{name}`.")
            self.__dict__[name] = checked(owner, name, value, field.check) if field.check else value
        self.__post_init__()

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The named arguments, less those that are no fields: older names, and what is only used up."""
        return arguments

    def __post_init__(self) -> None:
        """Checks across fields, and set-up of other attributes."""

    def __setattr__(self, name: str, value: Any) -> None:
        if (field := fields_of(type(self)).get(name)) and field.check:
            value = checked(type(self).__name__, name, value, field.check)
            self._changed(name, value)
        elif self._family in TRACED_FAMILIES and name not in BOOKKEEPING:
            is_new, is_tracing = self.__dict__.get(name, _REQUIRED) is not value, Edits.traced() is not None
            if is_new and self._is_traced and (is_tracing or name in self._caches):
                self._mark_cache(name, is_tracing)
                if not is_tracing:
                    self._count_edit()
            if is_new and not is_tracing and name[0] != "_":
                self._assigned(name, value)
        super().__setattr__(name, value)

    def _changed(self, name: str, value: Any) -> None:
        """A field is being set: programs that were built from the old value are out of date."""
        self._count_edit()

    def _assigned(self, name: str, value: Any) -> None:
        """As `_changed`, for an attribute that is no field."""
        self._count_edit()

    def _record_own_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        own = list(inspect.signature(type(self).__init__).parameters.values())[1:]
        positional = [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.__dict__["_own_arguments"] = dict(zip(positional, args, strict=False)) | kwargs

    def get_config(self) -> dict[str, Any]:
        """The arguments that make an object like this one."""
        config = {name: self.__dict__.get(name, field.default) for name, field in fields_of(type(self)).items()}
        if not overridden(type(self), "__init__"):
            return config
        own = inspect.signature(type(self).__init__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in own.values())
        common = {name: config[name] for name in ("name", "trainable") if name in config and (takes_any or name in own)}
        return {**self.__dict__["_own_arguments"], **common}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """A new object from `config`, the dict that `get_config` gave."""
        return cls(**config)

    def _saved_class(self) -> type["Configurable"]:
        return type(self)

    def _describe(self) -> dict[str, Any]:
        """What a file stores. Unlike `get_config`, it must hold nested objects themselves."""
        config = self.get_config()
        if overridden(type(self), "__init__", "get_config", "from_config") != ["__init__", "get_config"]:
            return config
        # Keras saves a `get_config` that has more than `__init__` takes, so many do.
        own = inspect.signature(type(self).__init__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in own.values())
        return {name: value for name, value in config.items() if takes_any or name in own}

    @classmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self:
        return cls.from_config(description)

    def __repr__(self) -> str:
        shown = []
        for name, field in fields_of(type(self)).items():
            value, default = self.__dict__.get(name, field.default), field.default
            if default is _REQUIRED or repr(value) != repr(field.check(default) if field.check else default):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def name_of(cls: type) -> str:
    """What files and messages call a class."""
    return str(vars(cls).get("_known_as", cls.__name__))


def saved_class(value: Configurable) -> type[Configurable]:
    return value._saved_class()


def overridden(cls: type, *methods: str) -> list[str]:
    """Those of `methods` that come from a user's class."""
    return [name for name in methods if not is_built_in(next((x for x in cls.__mro__ if name in vars(x)), object))]


def look_up(name: str, table: Mapping[str, Any], what: str) -> Any:
    """`table[name]`, whatever the case and underscores: "HeNormal" finds "he_normal"."""
    wanted = name.replace("_", "").lower()
    for key, value in table.items():
        if key.replace("_", "").lower() == wanted:
            return value
    raise ArgumentError(f"Unknown {what} {name!r}. {names.suggest(name, table)}")


def name_or_callable(get: Callable[[Any], Any], family: str) -> Check:
    """A check for fields such as `activation`, which keep what was given and resolve it on use.

    Of ggnet's own objects, only those of this `family` will do.
    """

    def check(value: Any) -> Any:
        if not (value is None or isinstance(value, str) or callable(value)):
            raise Expected("a name or a callable", wrong_type=True)
        cls = value if isinstance(value, type) else type(value)
        if issubclass(cls, Configurable) and cls._family != family:
            raise Expected(f"a name or a callable, but no {cls._family}", wrong_type=True)
        if isinstance(value, str):
            get(value)
        return value() if isinstance(value, type) else value

    return check
