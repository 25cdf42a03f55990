"""Numbers, dates and times that a table holds as text. Each function takes a column's distinct texts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ggnet.errors import DataError
from ggnet.graph.tensor import Array

PLACEHOLDERS = {"", "-", "--", ".", "?", "#n/a", "missing", "n/a", "n.a.", "na", "nan", "none", "null", "unknown"}
_QUANTITY = re.compile(
    r"(?P<sign>[-+\u2212(]?)(?P<currency>[$\u20ac\u00a3]?) ?(?P<minus>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,']|\s(?=\d{3}\b))*(?:[eE][-+]?\d+)?)\)?"
    r"(?P<unit>\s?(?:[%$\u20ac\u00a3]|(?:\u00b0|[^\W\d_]{1,10})(?:[^\W\d_]|/[^\W\d_]{1,4})?))?"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:(?:19|20)\d\d(?:-0\d|-1[0-2]|[- ]?Q[1-4]|[- ]{_MONTH})|"
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)"
    rf"(?:\d\d){{1,2}}|(?:\d\d?\.?[- ]?{_MONTH}|{_MONTH}(?: \d\d?)?),?[- ]?(?:\d\d){{1,2}})(?:,?[ T]\d\d?:.*)?",
    re.IGNORECASE,
)
_QUARTER = re.compile(r"[- ]?[Qq]([1-4])")
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
#: The rest of such a column counts as gaps.
_LEAST_SHARE = 0.95
_MOST_UNITS, _MOST_CODES = 4, 10


class Spelling(NamedTuple):
    #: "number", "date" or "clock".
    kind: str
    unit: str = ""
    #: "." or ","; or "" if no value has told.
    decimal: str = ""
    is_day_first: bool | None = None


def _unit_of(match: re.Match[str]) -> str:
    unit = match["currency"] + (match["unit"] or "").strip()
    return unit.removesuffix("s") if len(unit) > 2 else unit


def _decimal_mark(name: str, matches: Sequence[re.Match[str]]) -> str:
    numbers = [match["digits"] for match in matches]
    for digits in numbers:
        marks = re.findall("[.,]", digits)
        if len(marks) > 1:
            return str(marks[-1]) if marks[0] != marks[-1] else ".,"[marks[0] == "."]
        if marks and not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
            return str(marks[0])
    with_comma = [digits for digits in numbers if "," in digits]
    if len(with_comma) == len(numbers) and matches[0]["currency"] not in ("$", "\u00a3"):
        raise DataError(
            f"The column {name!r} holds numbers as text, such as {numbers[0]!r}. "
            'Read the file with thousands="," if 1,500 means 1500, or with decimal="," if it means 1.5.'
        )
    return "." if with_comma else ""


def _day_order(name: str, matches: Sequence[re.Match[str]]) -> bool | None:
    if not (pairs := [match for match in matches if match["first"]]):
        return None
    is_first, is_second = (any(int(match[part]) > 12 for match in pairs) for part in ("first", "second"))
    if is_first == is_second and (is_first or pairs[0]["mark"] != "."):
        raise DataError(
            f"The column {name!r} holds dates such as {pairs[0][0]!r}, which do not tell whether the day or the month "
            "comes first. Convert it with pd.to_datetime, with dayfirst=True or False."
        )
    return not is_second


def _of_quantities(name: str, matches: Sequence[re.Match[str]], has_others: bool) -> Spelling | None:
    examples = {_unit_of(match): match for match in matches}
    if len(units := examples.keys() - {""}) > 1:
        # Not 1st and 2nd, or the seats 12A and 12B.
        are_units = all(re.fullmatch(r"\s.*|(?!st|nd|rd|th)[^A-Z]*", examples[x]["unit"] or "") for x in units)
        if are_units and len(units) <= _MOST_UNITS and len(matches) > _MOST_CODES:
            raise DataError(
                f"The column {name!r} mixes units, as in {' and '.join(repr(examples[x][0]) for x in sorted(units))}. "
                f"Convert it to one unit. If they are categories, write factor(`{name}`)."
            )
        return None
    texts = [match[0] for match in matches]
    if all(map(str.isdigit, texts)):
        # Nothing else explains why these are text, so they are codes.
        is_coded = len(texts) <= _MOST_CODES or (len(set(map(len, texts))) == 1 and len(texts[0]) == 5)
        if (is_coded and not has_others) or any(re.match(r"0\d", text) for text in texts):
            return None
    elif len({match["digits"] for match in matches}) < len(matches) <= _MOST_CODES and units:
        return None
    return Spelling("number", min(units, default=""), _decimal_mark(name, matches))


def spelling_of(name: str, texts: Sequence[str], counts: Array) -> Spelling | None:
    """None for categories. `counts` has the rows of each text."""
    filled = {text: count for text, count in zip(texts, counts, strict=True) if text.lower() not in PLACEHOLDERS}
    for pattern in (_DATE, _CLOCK, _QUANTITY):
        matches = [match for text in filled if (match := pattern.fullmatch(text))]
        is_most = sum(filled[match[0]] for match in matches) >= _LEAST_SHARE * sum(filled.values())
        if not (matches and is_most and len(matches) > 4 * (len(filled) - len(matches))):
            continue
        if pattern is _QUANTITY:
            return _of_quantities(name, matches, len(matches) < len(texts))
        return Spelling("date", is_day_first=_day_order(name, matches)) if pattern is _DATE else Spelling("clock")
    return None


def days_of(dates: pd.DatetimeIndex) -> Array:
    """Since 1970, by the clock on the wall."""
    return np.asarray((dates.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def _quantities(name: str, texts: Sequence[str], spelling: Spelling) -> Array:
    matches = list(map(_QUANTITY.fullmatch, texts))
    found = list(filter(None, matches))
    for match in (match for match in found if _unit_of(match) not in ("", spelling.unit)):
        known = f"the unit {spelling.unit!r}" if spelling.unit else "no unit"
        raise DataError(f"The column {name!r} has {match[0]!r}, but had {known} in training. Convert it.")
    decimal = spelling.decimal or (found and _decimal_mark(name, found)) or "."

    def number(match: re.Match[str]) -> str:
        sign = "-" if match["minus"] or match["sign"] not in ("", "+") else ""
        return sign + re.sub(rf"[^-+\deE{decimal}]", "", match["digits"]).replace(",", ".")

    return np.asarray(pd.to_numeric([match and number(match) for match in matches], errors="coerce"), float)


def numbers_in(name: str, texts: Sequence[str], spelling: Spelling) -> Array:
    """Days for dates, and hours for times. NaN where a text is none of its kind."""
    if spelling.kind == "number":
        return _quantities(name, texts, spelling)
    if spelling.kind == "clock":
        parts = [match.groups("0") if (match := _CLOCK.fullmatch(text)) else [np.nan] * 3 for text in texts]
        return np.asarray(np.array(parts, float).reshape(-1, 3) @ [1, 1 / 60, 1 / 3600])
    matches = list(map(_DATE.fullmatch, texts))
    is_day_first = spelling.is_day_first
    if is_day_first is None:
        is_day_first = _day_order(name, list(filter(None, matches)))
    days = np.full(len(texts), np.nan)
    # pandas would put the day first even after a year.
    for has_pair in (False, True):
        places = [place for place, match in enumerate(matches) if match and bool(match["first"]) == has_pair]
        chosen, first = (
            [_QUARTER.sub(lambda x: f"-{3 * int(x[1]) - 2:02}", texts[place]) for place in places],
            has_pair and bool(is_day_first),
        )
        days[places] = days_of(pd.to_datetime(chosen, errors="coerce", dayfirst=first, utc=True, format="mixed"))
    return days
