"""The options of `gg.dnn`, checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ggnet.backend import devices
from ggnet.base import checks, names, seeds
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.models import Model
from ggnet.tabular.families import FAMILIES
from ggnet.tabular.notes import KINDS


def _family(value: Any) -> Any:
    return checks.one_of("auto", *FAMILIES)(value.lower() if isinstance(value, str) else value)


def _hidden(value: Any) -> Any:
    if isinstance(value, str):
        return checks.one_of("auto")(value)
    sizes = checks.one_or_many(checks.count)(value)
    return sizes if isinstance(sizes, tuple) else (sizes,)


def _strict(value: Any) -> Any:
    if isinstance(value, bool):
        return KINDS if value else ()
    return checks.sequence(checks.one_of(*KINDS))([value] if isinstance(value, str) else value)


def _model(value: Any) -> Any:
    return value if isinstance(value, Model) else checks.function(value)


_CHECKS = {
    "family": _family,
    "hidden": _hidden,
    "seed": checks.optional(checks.natural),
    "weights": lambda value: value,
    "verbose": checks.one_of("auto", 0, 1, 2),
    "model": checks.optional(_model),
    "epochs": checks.optional(checks.count),
    "batch_size": checks.optional(checks.count),
    "learning_rate": checks.optional(checks.positive),
    "quantile": checks.optional(checks.share),
    "power": checks.optional(checks.number("a number between 1 and 2", lambda value: 1 < value < 2)),
    "na_action": checks.one_of("impute", "drop", "raise"),
    "strict": _strict,
    "backend": checks.text,
}

#: In an update, each of these takes the place of earlier choices.
_UNDOES = {"family": ("quantile", "power"), "hidden": ("model",), "model": ("hidden",)}


class Settings(NamedTuple):
    family: str = "auto"
    hidden: Any = "auto"
    seed: Any = None
    #: A column's name, or a value per row.
    weights: Any = None
    verbose: Any = "auto"
    #: A model that has not been trained here, or a function that makes one.
    model: Any = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    quantile: float | None = None
    power: float | None = None
    na_action: str = "impute"
    strict: tuple[str, ...] = ()
    backend: str = "auto"

    @property
    def kind(self) -> str:
        return "plain" if self.model is not None else {"auto": "ensemble", (): "glm"}.get(self.hidden, "plain")

    def changed(self, owner: str, options: Mapping[str, Any]) -> "Settings":
        for name in options.keys() - _CHECKS.keys():
            raise ArgumentTypeError(f"{owner} has no argument `{name}`. {names.suggest(name, _CHECKS)}")
        given = {name: checks.checked(owner, name, value, _CHECKS[name]) for name, value in options.items()}
        undone = {other: getattr(Settings(), other) for name in given for other in _UNDOES.get(name, ())}
        new = self._replace(**undone | given)
        devices.check_name(new.backend)
        if new.model is not None and new.hidden != "auto":
            raise ArgumentError(f"{owner} takes `hidden` or `model`, but not both.")
        for name, family in (("quantile", "quantile"), ("power", "tweedie")):
            if getattr(new, name) is not None and new.family != family:
                raise ArgumentError(f'{owner}: `{name}` goes with family="{family}".')
        return new._replace(seed=seeds.draw()) if new.seed is None else new
