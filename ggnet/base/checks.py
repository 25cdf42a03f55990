"""Argument checks. Each returns the value in its normal form.

The aliases at the end attach a check to a field of a `Configurable`.
"""

import inspect
import math
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np

from ggnet.base import names
from ggnet.errors import ArgumentError, ArgumentTypeError

Check = Callable[[Any], Any]
#: Keras 2's arguments of `fit`, `evaluate` and `predict`. ggnet reads a source ahead by itself.
_ABOUT_WORKERS = "max_queue_size", "use_multiprocessing", "workers"
_FLOAT32 = np.finfo(np.float32)


class Expected(Exception):
    """A check's complaint; `checked` adds whose argument it was."""

    def __init__(self, what: str, *, wrong_type: bool = False) -> None:
        super().__init__(what)
        self.wrong_type = wrong_type


def checked(owner: str, argument: str, value: Any, check: Check) -> Any:
    try:
        return check(value)
    except Expected as expected:
        error = ArgumentTypeError if expected.wrong_type else ArgumentError
        raise error(f"{owner}: `{argument}` must be {expected}, got {value!r:.200}.") from None


def reject_unknown(method: Callable[..., Any], unknown: Mapping[str, Any]) -> None:
    """For `**unknown`: an argument that is not supported raises, unless it cannot change a result."""
    for name in (name for name in unknown if name not in _ABOUT_WORKERS):
        known = [x for x in inspect.signature(method).parameters if x not in ("self", "unknown")]
        raise ArgumentTypeError(f"{method.__name__} has no argument `{name}`. {names.suggest(name, known)}")


def instance_of(cls: type, what: str) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, cls):
            raise Expected(what, wrong_type=True)
        return value

    return check


def function(value: Any) -> Any:
    if not callable(value):
        raise Expected("a function", wrong_type=True)
    return value


def function_of_targets(value: Any) -> Any:
    try:
        inspect.signature(function(value)).bind(None, None)
    except TypeError:
        raise Expected("a function of (y_true, y_pred)", wrong_type=True) from None
    except ValueError:
        pass  # some built-in functions show no signature
    return value


def file_path(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise Expected("a path", wrong_type=True)
    return os.path.expanduser(path)


def integer(least: float = -math.inf, most: float = math.inf) -> Check:
    what = "an integer" + (f" of at least {least}" if least > -math.inf else "")

    def check(value: Any) -> int:
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
            raise Expected(what, wrong_type=True)
        if int(value) < least:
            raise Expected(what)
        if int(value) > most:
            raise Expected(f"an integer of at most {most}")
        return int(value)

    return check


def fits_float(value: Any) -> bool:
    """False for an integer so large that `float` would raise."""
    return not isinstance(value, int) or abs(value) <= sys.float_info.max


def number(what: str = "a finite number", holds: Callable[[float], bool] = math.isfinite) -> Check:
    def check(value: Any) -> float:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise Expected(what, wrong_type=True)
        if not (fits_float(value) and math.isfinite(value) and holds(float(value))):
            raise Expected(what)
        if math.fabs(value) > float(_FLOAT32.max):
            raise Expected(f"{what} that float32 can hold")
        return float(value)

    return check


def flag(value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise Expected("True or False", wrong_type=True)
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise Expected("a non-empty string", wrong_type=True)
    return str(value)


def one_of(*choices: Any) -> Check:
    def check(value: Any) -> Any:
        if isinstance(value, str) and value.lower() in choices:
            value = value.lower()
        if isinstance(value, np.ndarray) or value not in choices:
            raise Expected(" or ".join(map(repr, choices)))
        return choices[choices.index(value)]

    return check


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def sequence(check: Check) -> Check:
    def check_each(value: Any) -> tuple[Any, ...]:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if not isinstance(value, list | tuple):
            raise Expected("a list or tuple", wrong_type=True)
        try:
            return tuple(map(check, value))
        except Expected as expected:
            raise Expected(f"a list or tuple in which each item is {expected}") from None

    return check_each


def one_or_many(check: Check) -> Check:
    many = sequence(check)
    return lambda value: many(value) if isinstance(value, list | tuple) else check(value)


def per_axis(rank: int, check: Check) -> Check:
    """One value for all `rank` axes, or one for each."""

    def check_all(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            return (check(value),) * rank
        if len(value) != rank:
            raise Expected(f"one value or a tuple of {rank}")
        return tuple(map(check, value))

    return check_all


def numeric_type(value: Any) -> str:
    try:
        if np.dtype(value).kind in "biuf":
            return str(np.dtype(value).name)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise Expected("a boolean, integer or float type")


def numbers_array(value: Any) -> Any:
    """A number or nested lists of numbers, as JSON can hold them."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise Expected("a finite number or an array of them")
    return array.astype(float).tolist()


count = integer(1, 2**63 - 1)
natural = integer(0)
positive = number("a positive number, and not 0 in float32", lambda value: value >= float(_FLOAT32.tiny))
non_negative = number("a number of at least 0", lambda value: value >= 0)
fraction = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
share = number("a number between 0 and 1", lambda value: 0 < value < 1)
rate = number("a number of at least 0 and below 1", lambda value: 0 <= value < 1)

Count = Annotated[int, count]
Natural = Annotated[int, natural]
Integer = Annotated[int, integer()]
Number = Annotated[float, number()]
Positive = Annotated[float, positive]
NonNegative = Annotated[float, non_negative]
Fraction = Annotated[float, fraction]
Rate = Annotated[float, rate]
Flag = Annotated[bool, flag]
Text = Annotated[str, text]
Function = Annotated[Callable[..., Any], function]
OptionalText = Annotated[str | None, optional(text)]
OptionalCount = Annotated[int | None, optional(count)]
OptionalPositive = Annotated[float | None, optional(positive)]
Seed = Annotated[int | None, optional(natural)]
Axes = Annotated[int | tuple[int, ...], one_or_many(integer())]
Float32 = Annotated[str | None, one_of(None, "float32")]
