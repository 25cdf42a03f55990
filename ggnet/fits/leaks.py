"""Finds a column that gives the response away."""

import numpy as np
import pandas as pd

from ggnet.graph.tensor import Array
from ggnet.tabular.design import Design
from ggnet.tabular.notes import Notes
from ggnet.tabular.planning import sampled

_LEAST_ROWS, _MOST_ROWS = 20, 10_000
#: Of the response's variance.
_EXPLAINED = 0.998


def _tells(x: Array, is_code: bool, y: Array, y_ranks: Array, has_classes: bool) -> bool:
    _, groups, sizes = np.unique(x, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return False
    if len(sizes) <= len(x) / 4 and has_classes:
        pairs, counts = np.unique(groups * len(x) + y_ranks.astype(int) - 1, return_counts=True)
        within, chance = np.sum(counts**2 / sizes[pairs // len(x)]), np.sum(np.bincount(y.astype(int)) ** 2) / len(x)
        return bool(within - chance > _EXPLAINED * (len(x) - chance))
    if len(sizes) <= len(x) / 4:
        return bool(np.var((np.bincount(groups, y) / sizes)[groups]) > _EXPLAINED * np.var(y))
    if is_code:
        return False
    if has_classes:
        # Ties go against it, in one order or the other.
        changes = (np.count_nonzero(np.diff(y[np.lexsort((sign * y, x))])) for sign in (1, -1))
        return bool(max(changes) < len(np.unique(y)) and np.sum(y != np.median(y)) >= 5)
    ranks = (np.cumsum(sizes) - sizes / 2)[groups]
    return bool(max(np.corrcoef(a, b)[0, 1] ** 2 for a, b in ((x / np.abs(x).max(), y), (ranks, y_ranks))) > _EXPLAINED)


def warn_of_leaks(design: Design, table: Array, response: Array, notes: Notes) -> None:
    rows = sampled(len(table), _MOST_ROWS)
    if len(y := response[rows]) < _LEAST_ROWS or not np.ptp(y):
        return
    ranks, has_classes = pd.Series(y).rank().to_numpy(), design.outcome.classes is not None
    found = (
        design.variables[feature.variable].text
        for place, feature in enumerate(design.features)
        if _tells(table[rows, place], feature.shares is not None, y, ranks, has_classes)
    )
    for name in list(dict.fromkeys(found))[:3]:
        notes.warn(
            "fit",
            f"{name!r} alone {'separates the classes of' if has_classes else 'predicts'} "
            f"{design.outcome.response.text!r} all but perfectly. If it leaks the response, and would not be known "
            "beforehand, leave it out.",
        )
