"""One column of a data frame as numbers, with a message for each way in which real tables go wrong."""

import datetime
import decimal
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ggnet.base import names
from ggnet.base.warning import warn
from ggnet.errors import DataError
from ggnet.graph.tensor import Array
from ggnet.tabular.formulas import FUNCTIONS, Factor, suggest_column
from ggnet.tabular.spellings import spelling_of

_NUMBER = re.compile(r"[-+\u2212(]?[$\u20ac\u00a3]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%)$\u20ac]?")
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d))([ T].*)?")
_PLACEHOLDERS = {"", "-", "--", ".", "?", "missing", "n/a", "na", "nan", "none", "null", "unknown"}
_MOST_PLAIN_LEVELS = 20


def names_in(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name in frame.columns]


def column(frame: pd.DataFrame, name: str) -> "pd.Series[Any]":
    # pandas remembers both facts, so a wide frame's names are not searched once per column.
    if frame.columns.inferred_type == "string" and frame.columns.is_unique and name in frame.columns:
        return frame[name]
    known = names_in(frame)
    if known.count(name) != 1:
        problem = "more than one column" if name in known else "no column"
        hint = "Rename one." if name in known else f"The model needs it. {suggest_column(name, known)}"
        raise DataError(f"The data has {problem} named {name!r}. {hint}")
    return frame.iloc[:, known.index(name)]


def is_saved_index(name: str) -> bool:
    """What pandas, R and polars call a column with no header."""
    return bool(re.fullmatch(r"Unnamed: 0(\.\d+)?|\.\.\.1|", name))


def is_missing(frame: pd.DataFrame, columns: Sequence[str]) -> Array:
    """Per row and column."""

    def gaps(values: "pd.Series[Any]") -> Array:
        # Arrow and nullable floats can hold NaN beside their own missing value.
        return (
            np.isnan(values.to_numpy(float, na_value=np.nan)) if values.dtype.kind == "f" else values.isna().to_numpy()
        )

    return np.array([gaps(column(frame, name)) for name in columns], bool).reshape(len(columns), len(frame)).T


def is_plain_numbers(values: "pd.Series[Any]") -> bool:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return False
    return values.dtype.kind in "biuf" or (
        values.dtype.kind == "O"
        and all(isinstance(x, numbers.Real | decimal.Decimal | np.bool_) for x in values.dropna())
    )


def plain_level(level: Any) -> Any:
    """A level as a file can hold it."""
    if isinstance(level, pd.Interval) and isinstance(level.left, numbers.Real):
        return plain_level(level.left), plain_level(level.right), level.closed
    level = level.item() if isinstance(level, np.generic) else level
    return level if isinstance(level, bool | int | float | str) else str(level)


def label_of(level: Any) -> Any:
    """The inverse of `plain_level`."""
    return pd.Interval(*level) if isinstance(level, tuple) else level


def _refuse_disguises(name: str, values: "pd.Series[Any]", distinct: Sequence[Any]) -> None:
    texts = [text for x in values.iloc[:2000] if (text := str(x).strip()).lower() not in _PLACEHOLDERS]

    def mostly(pattern: re.Pattern[str]) -> bool:
        return sum(bool(pattern.fullmatch(text)) for text in texts) >= max(0.8 * len(texts), 1)

    leave_out = f"drop it (in a formula: - `{name}`)"
    if isinstance(distinct[0], datetime.date | datetime.time | datetime.timedelta | pd.Period) or mostly(_DATE):
        raise DataError(
            f"The column {name!r} holds dates or times, such as {distinct[0]!s}. Derive numbers from it, "
            f"such as the month or the days since a start, and {leave_out}."
        )
    if mostly(_NUMBER):
        example = max(distinct, key=lambda x: (not _NUMBER.fullmatch(str(x).strip()), "," in str(x)))
        if not _NUMBER.fullmatch(str(example).strip()):
            advice = f"If that marks a missing value, read the file with na_values={str(example)!r}"
        elif "," in str(example):
            advice = 'Read the file with thousands="," if 1,500 means 1500, or with decimal="," if it means 1.5'
        else:
            advice = "Convert it with pd.to_numeric"
        raise DataError(
            f"The column {name!r} holds numbers as text, such as {example!r}. {advice}. "
            f"If they are categories, write C(`{name}`)."
        )
    if len(distinct) > max(_MOST_PLAIN_LEVELS, len(values) / 2):
        if (spelling := spelling_of(name, sorted(set(texts)), np.ones(len(set(texts))))) and spelling.unit:
            raise DataError(
                f"The column {name!r} holds numbers with the unit {spelling.unit!r}, such as {texts[0]!r}. "
                "Take the unit off and convert it with pd.to_numeric, or use gg.dnn, which does that."
            )
        raise DataError(
            f"The column {name!r} has {len(distinct)} different texts in {len(values)} rows, so it looks like an id. "
            f"If so, {leave_out}. If they are categories, write C(`{name}`) or make it a pandas Categorical."
        )


def levels_of(frame: pd.DataFrame, factor: Factor, as_categories: bool = False) -> list[Any] | None:
    """The categories that occur, in their own or in sorted order; None for numbers. No value may be missing."""
    values = column(frame, factor.column)
    as_categories |= "C" in factor.functions
    if pd.api.types.infer_dtype(values) == "boolean" and set(factor.functions) <= {"C"}:
        return [False, True]
    if is_plain_numbers(values) and not as_categories:
        return None
    if isinstance(values.dtype, pd.CategoricalDtype):
        distinct = list(values.cat.remove_unused_categories().cat.categories)
    else:
        try:
            distinct = sorted(values.unique(), key=lambda x: (1, x) if isinstance(x, str) else (0, x))
        except (TypeError, NotImplementedError):
            raise DataError(
                f"The column {factor.column!r} holds values such as {values.iloc[0]!r:.60}. Use numbers or text."
            ) from None
        if not as_categories:
            _refuse_disguises(factor.column, values, distinct)
    if set(factor.functions) - {"C"}:
        raise DataError(f"{factor} needs numbers, but the column {factor.column!r} holds {distinct[0]!r}.")
    return list(dict.fromkeys(map(plain_level, distinct)))


def warn_of_near_twins(factor: Factor, levels: Sequence[Any]) -> None:
    """Such as "male" and "Male ", which a person would take for one level."""
    first: dict[str, Any] = {}
    for level in levels:
        key = unicodedata.normalize("NFKC", str(level)).casefold().strip().removesuffix(".")
        if (twin := first.setdefault(key, level)) is not level:
            return warn(
                f"The column {factor.column!r} has both {twin!r} and {level!r}. They count as different levels."
            )


def codes(frame: pd.DataFrame, factor: Factor, levels: Sequence[Any]) -> Array:
    try:
        places, distinct = pd.factorize(column(frame, factor.column))
    except (TypeError, NotImplementedError):
        raise DataError(f"The column {factor.column!r} must hold categories, not lists or the like.") from None
    known = {level: code for code, level in enumerate(levels)}
    for place, level in enumerate(map(plain_level, distinct)):
        if level not in known:
            twin = next((other for other in levels if str(other) == str(level)), None)
            hint = f"In training it was {twin!r}, of type {type(twin).__name__}: convert the column."
            raise DataError(
                f"The column {factor.column!r} has {level!r} in row {frame.index[int(np.argmax(places == place))]}, "
                "which the training rows did not have. Map it to a known value, or fit a new model. "
                + (names.suggest(level, map(str, levels)) if twin is None else hint)
            )
    return np.array([known[plain_level(level)] for level in distinct], int)[places]


def numbers_of(frame: pd.DataFrame, factor: Factor) -> Array:
    values = column(frame, factor.column)
    if not is_plain_numbers(values.astype(object) if isinstance(values.dtype, pd.CategoricalDtype) else values):
        example = next(x for x in values if not isinstance(x, numbers.Real))
        raise DataError(
            f"The column {factor.column!r} must hold numbers, but has {example!r:.60}. Convert it with pd.to_numeric."
        )
    result = values.to_numpy(float)
    with np.errstate(all="ignore"):
        for function in reversed(factor.functions):
            result = FUNCTIONS[function](result)
    if (bad := np.flatnonzero(~np.isfinite(result))).size:
        raise DataError(
            f"{factor} is {result[bad[0]]} in row {frame.index[bad[0]]}, where the column {factor.column!r} has "
            f"{values.iloc[bad[0]]}. Drop or mend such rows."
        )
    return result
