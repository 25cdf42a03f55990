"""Tables of counts, such as R's `Titanic`, in which a row stands for all the cases of one response in one cell.

To hold out such a row would take that response from its cell, so the folds must be dealt case by case.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from ggnet.graph.tensor import Array
from ggnet.tabular import columns
from ggnet.tabular.outcomes import Outcome
from ggnet.tabular.readers import Clean, rows_of

#: Past this many, a case stands for several.
_MOST_CASES = 20_000


def _split(groups: Array, values: Any) -> Array:
    """Codes from 0, which are equal where both the groups and the values are."""
    codes, distinct = pd.factorize(values if values.dtype.kind in "iuf" else values.astype(str), use_na_sentinel=False)
    return np.asarray(pd.factorize(groups * len(distinct) + codes)[0])


def _is_crossed(frame: pd.DataFrame, rows: Array, counts: Array, outcome: Outcome, predictors: Collection[str]) -> bool:
    """Whether no cell has a response twice, and most cases are in cells that have most responses."""
    cells = answers = whole = np.zeros(len(rows), int)
    for name in outcome.response.columns:
        answers = _split(answers, columns.column(frame, name).iloc[rows])
    if (kinds := answers.max() + 1) > len(rows) / 2:
        return False
    for label, column in frame.items():
        codes = _split(whole, values := column.iloc[rows])
        is_counts = str(label) == outcome.weights or (
            values.dtype.kind in "iuf" and np.array_equal(values.to_numpy(float, na_value=0), counts)
        )
        # Nor do an id, or the response in other words, tell the cells apart.
        is_key = not is_counts and codes.max() < len(rows) / 2 and _split(answers, codes).max() >= kinds
        if is_key or str(label) in predictors:
            cells = _split(cells, codes)
            if np.average(np.bincount(cells)[cells] > kinds / 2, weights=counts) <= 0.5:
                return False
    return bool(_split(cells, answers).max() + 1 == len(rows))


def cases_in(
    frame: pd.DataFrame, rows: Array, clean: Clean, outcome: Outcome, predictors: Collection[str]
) -> Array | None:
    """The place in `clean` of each case, or None if the weights are no such counts.

    Those of a survey must not be split, or a model would be judged on the rows that it learnt from.
    """
    if outcome.weights in (None, *predictors, *outcome.response.columns) or outcome.response.tree[0] == "cbind":
        return None
    counts = outcome.weights_in(clean)
    if (counts % 1).any() or counts.max() == 1 or not _is_crossed(frame, rows, counts, outcome, predictors):
        return None
    return np.repeat(np.arange(len(rows)), np.ceil(counts * min(_MOST_CASES / counts.sum(), 1)).astype(int))


def by_case(clean: Clean, outcome: Outcome, cases: Array | None) -> Clean:
    """A row's cases share its weight."""
    if cases is None:
        return clean
    return rows_of(clean | {str(outcome.weights): outcome.weights_in(clean) / np.bincount(cases)}, cases)
