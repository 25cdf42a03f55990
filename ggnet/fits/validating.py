"""Cross-validation of `gg.dnn`."""

import copy
import heapq
import warnings
from typing import Any

import numpy as np
import pandas as pd

from ggnet.base import checks, docstrings
from ggnet.base.progress import Progress, verbosity
from ggnet.base.warning import once, warn
from ggnet.errors import ArgumentError, DataError
from ggnet.fits.fit import dnn
from ggnet.fits.judging import Judge, dealt
from ggnet.fits.learnt import Learnt, per_row, planned, weighted
from ggnet.fits.options import Settings
from ggnet.graph.tensor import Array
from ggnet.tabular import columns, counts, planning
from ggnet.tabular.notes import Notes
from ggnet.tabular.readers import Reader, gaps_in, is_levels


def _keys(values: "pd.Series[Any]", what: str, least: int) -> tuple[Array, Array]:
    """Each row's place among the distinct values, and the rows of each."""
    name = str(values.name or what)
    if what == "time":
        clean = Reader.learn(name, values, Notes(), False).read(name, values, Notes())
        if is_levels(clean) and not clean.ordered:
            raise DataError(f"cv: `time` must be numbers or dates, but {name!r} has {clean[0]!r}.")
    else:
        clean = Reader("levels").read(name, values, Notes())
    if gaps_in(clean).any():
        raise DataError(f"cv: every row needs a value for `{what}`, but {name!r} has {gaps_in(clean).sum():,} gaps.")
    _, keys, sizes = np.unique(clean.codes if is_levels(clean) else clean, return_inverse=True, return_counts=True)
    if len(sizes) < least:
        raise DataError(f"cv: these folds need {least} different values of `{what}`, but {name!r} has {len(sizes)}.")
    return keys, sizes


def _by_group(values: "pd.Series[Any]", count: int, generator: np.random.Generator) -> Array:
    """The largest group first, each to the fold with the fewest rows."""
    keys, sizes = _keys(values, "groups", count)
    folds, loads = np.empty(len(sizes), int), [(0, fold) for fold in range(count)]
    for group in np.lexsort((generator.random(len(sizes)), -sizes)):
        load, folds[group] = loads[0]
        heapq.heapreplace(loads, (load + sizes[group], folds[group]))
    return np.asarray(folds[keys])


def _by_time(values: "pd.Series[Any]", count: int) -> Array:
    """Periods of about equal size, from -1. Rows of one moment stay together."""
    keys, sizes = _keys(values, "time", count + 1)
    starts = [0]
    for period in range(1, count + 1):
        even = int(np.searchsorted(np.cumsum(sizes) - sizes / 2, len(keys) * period / (count + 1)))
        starts.append(min(max(even, starts[-1] + 1), len(sizes) - (count + 1 - period)))
    return np.searchsorted(starts, keys, "right") - 2


def _scores(learnt: Learnt, rows: pd.DataFrame) -> dict[str, float]:
    # New levels are to be expected here.
    with warnings.catch_warnings(action="ignore"):
        clean, table = learnt.design.answered(rows)
    judge = Judge(learnt.design.outcome, learnt.design.outcome.targets(clean), np.zeros(len(table), int))
    return judge.scores(learnt.links(table).mean(1, keepdims=True))


@docstrings.borrowing(dnn, Settings._fields)
def cv(
    formula: str, data: Any, folds: int = 5, *, groups: Any = None, time: Any = None, **options: Any
) -> pd.DataFrame:
    """Cross-validates `gg.dnn`: it fits afresh for each fold. Its `options` are those of `gg.dnn`.

    Args:
        folds: The number of fits, each of which is tested on rows that it did not train on.
        groups: A column's name or a value per row. No group is split between folds.
        time: Instead, numbers or dates, given likewise. Each fold is tested on a period after all that it was trained
            on.
        model: In place of `hidden`, your own model or a function that makes one, as in `gg.dnn`. Each fold trains a
            copy.

    Returns:
        A DataFrame with a row for each fold, from 1: `train_rows`, `test_rows` and the family's scores.

    Example:
        >>> scores = gg.cv("body_mass_g ~ species", gg.datasets.penguins(), folds=2, hidden=(), verbose=0)
        >>> list(scores)
        ['train_rows', 'test_rows', 'rmse', 'r_squared']
    """
    count = checks.checked("cv", "folds", folds, checks.integer(1 if time is not None else 2))
    if groups is not None and time is not None:
        raise ArgumentError("cv takes `groups` or `time`, but not both.")
    frame, settings = weighted(data, Settings().changed("cv", options))
    spared, level = groups if isinstance(groups, str) else None, verbosity("cv", settings.verbose)
    given, records = set[str](), []
    with once(given):
        (design, clean, _, rows, cases), targets, notes = planned(
            checks.checked("cv", "formula", formula, checks.text), frame, settings, spared
        )
    if level and notes.steps:
        print("\n".join(notes.steps), flush=True)
    generator = np.random.default_rng(settings.seed)
    if cases is not None and groups is None and time is None:
        # The terms are written out, since an id no longer looks like one when its rows repeat.
        formula = planning.updated(design, ". ~ .", frame)
        targets = design.outcome.targets(counts.by_case(clean, design.outcome, cases))
        frame, rows = frame.iloc[rows[cases]].copy(), np.arange(len(cases))
        frame.isetitem(columns.names_in(frame).index(str(settings.weights)), targets.weight[:, 0])
    if time is not None:
        places = _by_time(per_row(frame, time, "time").iloc[rows], count)
    elif groups is not None:
        places = _by_group(per_row(frame, groups, "groups").iloc[rows], count, generator)
    elif count > len(rows):
        raise DataError(f"cv: {count:,} folds need as many rows, but there are {len(rows):,}.")
    else:
        places = dealt(design.outcome, targets, count, generator)
    settings = settings._replace(family=design.outcome.name, verbose=0)
    with once(given), Progress(level, count, "Folds") as progress:
        for fold in range(count):
            trains, tests = places != fold if time is None else places < fold, places == fold
            if design.outcome.classes and (is_new := tests & ~np.isin(targets.y[:, 0], targets.y[trains])).any():
                label = design.outcome.labels[int(targets.y[is_new.argmax(), 0])]
                warn(f"Fold {fold + 1} trains on no row of the class {label!r}, so its scores leave such rows out.")
                tests &= ~is_new
            own = settings._replace(model=copy.deepcopy(settings.model))
            try:
                scores = _scores(Learnt.of(formula, frame.iloc[rows[trains]], own, spared), frame.iloc[rows[tests]])
            except DataError as error:
                raise DataError(f"In fold {fold + 1}: {error}") from None
            records.append({"train_rows": trains.sum(), "test_rows": tests.sum(), **scores})
            progress.tick(fold + 1, scores)
    return pd.DataFrame(records, pd.RangeIndex(1, count + 1, name="fold"))
