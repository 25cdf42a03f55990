"""A raw column as clean values: floats in which NaN is a gap, or a Categorical."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ggnet.errors import DataError
from ggnet.graph.tensor import Array
from ggnet.tabular import columns, spellings
from ggnet.tabular.notes import Notes
from ggnet.tabular.spellings import PLACEHOLDERS, Spelling

#: Clean values by column.
Clean = dict[str, Any]


def key_of(level: Any) -> str:
    """The same for levels that a person would take for one: "Male " and "male", or 1 and "1.0"."""
    text = str(columns.label_of(level)).strip()
    text = text.casefold() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def places_in(levels: list[Any], values: Any) -> Array:
    """Each value's place among the `levels`; -1 for a gap, and -2 for a value that is none of them."""
    values = pd.Categorical(values)
    exact = {level: place for place, level in enumerate(levels)}
    found = [exact.get(columns.plain_level(level), -2) for level in values.categories]
    if -2 in found:
        near = {key_of(level): place for level, place in exact.items()}
        found = [near.get(key_of(x), -2) if at < 0 else at for at, x in zip(found, values.categories, strict=True)]
    return np.asarray(np.array([*found, -1])[values.codes])


def is_levels(values: Any) -> bool:
    return isinstance(values, pd.Categorical)


def gaps_in(values: Any) -> Array:
    return np.asarray(values.codes < 0 if is_levels(values) else np.isnan(values).any(tuple(range(1, values.ndim))))


def rows_of(clean: Clean, rows: Any) -> Clean:
    return {name: values[rows] for name, values in clean.items()}


def _distinct(name: str, values: "pd.Series[Any]") -> tuple[Array, list[Any]]:
    try:
        places, distinct = pd.factorize(values)
    except (TypeError, NotImplementedError):
        example = values.dropna().iloc[0]
        raise DataError(f"The column {name!r} holds values such as {example!r:.60}. Use numbers or text.") from None
    return places, [x.strip() if isinstance(x, str) else x for x in distinct.tolist()]


def _categories(name: str, values: "pd.Series[Any]", notes: Notes, keeps_case: bool) -> pd.Categorical:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    places, distinct = _distinct(name, values)
    distinct = list(map(columns.plain_level, distinct))
    keys, spelt = list(map(str if keeps_case else key_of, distinct)), dict[str, Any]()
    # The commonest spelling stands for its twins.
    for place in np.argsort(-np.bincount(places[places >= 0], minlength=len(keys)), kind="stable"):
        if (usual := spelt.setdefault(keys[place], distinct[place])) != distinct[place]:
            notes.add("levels", "Merged spellings", f"{distinct[place]!r} with {usual!r} in {name}")
    spelt.pop("", None)
    order = sorted(spelt, key=lambda key: (isinstance(spelt[key], str), isinstance(spelt[key], tuple), spelt[key]))
    codes = np.append(pd.Index(order).get_indexer(pd.Index(keys)), -1)[places]
    return pd.Categorical.from_codes(codes, pd.Index([columns.label_of(spelt[key]) for key in order]))


def _kind_of(values: "pd.Series[Any]") -> str:
    """By its type alone. "text" may still be any other kind."""
    inferred = pd.api.types.infer_dtype(values)
    if inferred in ("boolean", "categorical", "interval"):
        return "levels"
    if inferred.startswith(("date", "period")):
        return "date"
    if inferred.startswith("timedelta"):
        return "duration"
    return "number" if inferred != "string" and columns.is_plain_numbers(values) else "text"


class Reader(NamedTuple):
    """Reads later frames as it read the first, whatever type they give the column."""

    #: "levels", or a kind of `Spelling`.
    kind: str
    unit: str = ""
    decimal: str = ""
    is_day_first: bool | None = None
    zone: str | None = None
    #: For levels that differ only in case on purpose, as those of a Categorical do, or "AA", "Aa" and "aa".
    keeps_case: bool = False

    @classmethod
    def learn(cls, name: str, values: "pd.Series[Any]", notes: Notes, is_factor: bool) -> "Reader":
        if (kind := _kind_of(values)) == "date":
            return cls("date", zone=str(zone) if (zone := getattr(values.dtype, "tz", None)) else None)
        if kind in ("number", "duration"):
            return cls("number")
        places, distinct = _distinct(name, values)
        texts, spelling = list(map(str, distinct)), None
        if kind == "text" and not is_factor:
            counts = pd.Series(np.bincount(places[places >= 0])).groupby(np.array(texts, object)).sum()
            spelling = spellings.spelling_of(name, list(counts.index), counts.to_numpy())
        if spelling is None:
            keys, spelt = set(map(key_of, distinct)) - {""}, set(texts) - {""}
            return cls("levels", keeps_case=len(keys) < len(spelt) and (kind == "levels" or len(keys) == 1))
        if spelling.kind != "date":
            unit = "hours" if spelling.kind == "clock" else spelling.unit
            notes.add("text", "Read as numbers", name + (f" (in {unit})" if unit else ""))
        return cls(*spelling)

    def _dates(self, values: "pd.Series[Any]") -> Array:
        if isinstance(values.dtype, pd.PeriodDtype):
            values = values.dt.to_timestamp()
        is_mixed = values.dtype == object and isinstance(values.dropna().iloc[0], datetime.datetime)
        dates = pd.DatetimeIndex(pd.to_datetime(values, utc=is_mixed))
        return spellings.days_of(dates.tz_convert(self.zone) if dates.tz and self.zone else dates)

    def _texts(self, name: str, values: "pd.Series[Any]", notes: Notes) -> Array:
        places, distinct = _distinct(name, values)
        texts = list(map(str, distinct))
        numbers = spellings.numbers_in(name, texts, Spelling(*self[:4]))
        odd = [x for x, y in zip(texts, numbers, strict=True) if np.isnan(y) and x.lower() not in PLACEHOLDERS]
        if odd and np.isnan(numbers).all():
            raise DataError(f"The column {name!r} must hold {self.kind}s, as in training, but has {odd[0]!r:.60}.")
        if odd:
            notes.warn("text", f"The column {name!r} has {odd[0]!r:.60}, which is no {self.kind} and counts as a gap.")
        return np.asarray(np.append(numbers, np.nan)[places])

    def read(self, name: str, values: "pd.Series[Any]", notes: Notes) -> Any:
        if self.kind == "levels":
            return _categories(name, values, notes, self.keeps_case)
        if values.isna().all():
            return np.full(len(values), np.nan)
        if (kind := _kind_of(values)) == "duration":
            return (pd.to_timedelta(values) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
        if kind == self.kind == "date":
            return self._dates(values)
        if self.kind == "date" or not columns.is_plain_numbers(values):
            return self._texts(name, values, notes)
        numbers = values.to_numpy(float, na_value=np.nan)
        return np.where(np.isinf(numbers), np.nan, numbers)

    def restored(self, clean: Any) -> Any:
        """Values that `read` gives back unchanged."""
        return pd.to_datetime(np.round(clean * 864e5), unit="ms") if self.kind == "date" else clean


def read(readers: dict[str, Reader], frame: pd.DataFrame, wanted: Iterable[str], notes: Notes) -> Clean:
    return {name: readers[name].read(name, columns.column(frame, name), notes) for name in wanted}


def looks_like_id(name: str, values: Any, has_company: bool) -> bool:
    """A run of row numbers counts only with `has_company`, since it may be the one predictor."""
    if is_levels(values):
        singles = np.count_nonzero(np.bincount(values.codes[values.codes >= 0]) == 1)
        return bool(not values.ordered and singles > max(len(values) / 2, 10))
    if (values % 1).any() or len(pd.unique(values)) < 0.95 * len(values):
        return False
    is_named = re.search(r"(?i:(^|[^a-z])(id|index|key|row|rownames|rownumber))$|[a-z]I[dD]$|^(?i:id)[^a-z]", name)
    is_run = len(values) >= 50 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    return bool(is_named or columns.is_saved_index(name) or (is_run and has_company))
