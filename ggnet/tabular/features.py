"""What each variable of a formula turns into: numbers without gaps, and codes of levels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ggnet.graph.tensor import Array
from ggnet.tabular import columns
from ggnet.tabular.notes import Notes
from ggnet.tabular.readers import gaps_in, is_levels, places_in

DAYS_IN_YEAR = 365.2425
_WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun".split()
#: Of days since 1970, which began on a Thursday.
_OF_DATES = {
    "trend": lambda days: days / DAYS_IN_YEAR,
    "season sin": lambda days: np.sin(2 * np.pi * days / DAYS_IN_YEAR),
    "season cos": lambda days: np.cos(2 * np.pi * days / DAYS_IN_YEAR),
    "weekday": lambda days: (np.floor(days) + 3) % 7,
    "hour sin": lambda days: np.sin(2 * np.pi * (days % 1)),
    "hour cos": lambda days: np.cos(2 * np.pi * (days % 1)),
}


class Pooling(NamedTuple):
    """Levels with fewer than `least_rows`, or past the `most_levels` commonest, share one."""

    least_rows: int
    most_levels: int
    #: Whether ordered categories become their ranks.
    ranks: bool


class Feature(NamedTuple):
    name: str
    #: The place of its variable.
    variable: int
    #: "value", "missing", "level", "rank", a part of a date, or a column of a matrix.
    part: str | int
    #: What a gap becomes.
    fill: float = 0
    levels: list[Any] | None = None
    #: Each code's share of the training rows. The codes are the levels, then gaps, and then all other values.
    shares: list[float] | None = None
    #: The levels that were too rare for a code of their own.
    rare: list[Any] | None = None

    @property
    def labels(self) -> list[str]:
        shown = [_WEEKDAYS[int(x)] if self.part == "weekday" else str(columns.label_of(x)) for x in self.levels or []]
        return [*shown, "(missing)", "(other)"]

    def _raw(self, values: Any) -> Any:
        if isinstance(self.part, int):
            return values[:, self.part]
        return _OF_DATES[self.part](values) if self.part in _OF_DATES else values

    def of(self, values: Any, notes: Notes | None = None) -> Array:
        """`notes` hears of levels that the training rows did not have."""
        if self.part == "missing":
            return gaps_in(values)
        values = self._raw(values)
        if self.levels is None or self.part == "weekday":
            values = np.where(np.isnan(values), self.fill, values)
        if self.levels is None:
            return np.asarray(values)
        places = places_in(self.levels, values)
        others = values[places == -2]
        if notes and self.part != "weekday" and len(new := others[places_in(self.rare or [], others) < 0]):
            notes.warn(
                "levels",
                f"{self.name!r} has {columns.plain_level(new[0])!r}, which the training rows did not have. "
                f"The {len(new):,} rows with new levels get those of {'rare ones' if self.rare else 'an average one'}.",
            )
        return np.where(places >= 0, places, self.fill if self.part == "rank" else len(self.levels) - 1 - places)


def _with_shares(feature: Feature, values: Any) -> Feature:
    counts = np.bincount(feature.of(values).astype(int), minlength=len(feature.labels))
    return feature._replace(shares=(counts / len(values)).tolist())


def _of_levels(name: str, variable: int, values: Any, pooling: Pooling, notes: Notes) -> Iterator[Feature]:
    levels = list(map(columns.plain_level, values.categories))
    counts = np.bincount(values.codes[values.codes >= 0], minlength=len(levels))
    if values.ordered and pooling.ranks:
        yield Feature(name, variable, "rank", float(np.median(values.codes[values.codes >= 0])), levels)
        return
    is_kept = (counts >= pooling.least_rows) & (np.argsort(np.argsort(-counts, kind="stable")) < pooling.most_levels)
    # One rare level has a code of its own either way.
    is_kept = counts > 0 if np.count_nonzero(counts[~is_kept]) == 1 else is_kept
    rare = [levels[place] for place in np.flatnonzero(~is_kept & (counts > 0))]
    if rare:
        notes.add("levels", "Pooled rare levels", f"{name} ({len(rare):,})")
    yield _with_shares(
        Feature(name, variable, "level", 0, [levels[x] for x in np.flatnonzero(is_kept)], None, rare), values
    )


def _of_dates(name: str, variable: int, days: Array) -> Iterator[Feature]:
    """A cycle counts once the rows span it and reach several of its points; before that it only mimics the trend."""
    known = days[~np.isnan(days)]
    weekdays, span = np.unique(_OF_DATES["weekday"](known)), np.ptp(known)
    is_daily = span >= 14 and np.diff(np.unique(np.floor(known))).min() < 7
    parts = ["trend"]
    parts += ["season sin", "season cos"] * bool(span > 360 and len(np.unique(known % DAYS_IN_YEAR // 31)) > 2)
    parts += ["hour sin", "hour cos"] * bool(span > 1 and len(np.unique(known % 1)) > 2)
    for part in parts:
        yield Feature(f"{name}[{part}]", variable, part, float(np.median(_OF_DATES[part](known))))
    if is_daily and len(known) >= 10 * len(weekdays):
        yield _with_shares(
            Feature(f"{name}[weekday]", variable, "weekday", float(weekdays[0]), weekdays.tolist()), days
        )


def features_of(name: str, variable: int, values: Any, is_date: bool, pooling: Pooling, notes: Notes) -> list[Feature]:
    gaps = gaps_in(values)
    if is_levels(values):
        found = list(_of_levels(name, variable, values, pooling, notes))
    elif is_date:
        found = list(_of_dates(name, variable, values))
        kinds = dict.fromkeys(str(feature.part).split()[0] for feature in found)
        notes.add("text", "Split dates", f"{name} ({', '.join(kinds)})")
    elif values.ndim == 1:
        found = [Feature(name, variable, "value", float(np.median(values[~gaps])))]
    else:
        found = [Feature(f"{name}{n + 1}", variable, n, x) for n, x in enumerate(np.median(values[~gaps], 0).tolist())]
    if gaps.any():
        notes.add("gaps", "Filled and flagged gaps", f"{name} ({gaps.sum():,})")
        found += [Feature(f"{name}[missing]", variable, "missing")] * (found[0].part != "level")
    return found
