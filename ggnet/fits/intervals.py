"""Conformal prediction intervals, from the residuals of held-out rows."""

import math
from typing import NamedTuple

import numpy as np

from ggnet.base.warning import warn
from ggnet.graph.tensor import Array

_LEAST_IN_BIN, _MOST_BINS = 100, 10
#: With fewer rows, an interval is symmetric.
_LEAST_FOR_SIDES = 200
_RANGES = {"identity": (-np.inf, np.inf), "log": (0, np.inf), "logit": (0, 1)}


class Calibration(NamedTuple):
    #: The size of the residuals, at some levels of the prediction.
    levels: Array
    spreads: Array
    #: The residuals in units of that, in order.
    scores: Array

    @classmethod
    def of(cls, observed: Array, predicted: Array, growth: float) -> "Calibration":
        """With too few rows to measure it, the residuals' size is that power of the prediction."""
        misses = observed - predicted
        bins = np.array_split(np.argsort(predicted), int(np.clip(len(misses) // _LEAST_IN_BIN, 1, _MOST_BINS)))
        levels = np.array([np.median(predicted[rows]) for rows in bins])
        spreads = np.array([np.abs(misses[rows]).mean() for rows in bins])
        if len(bins) == 1 and growth:
            levels = np.unique(predicted)
            spreads = levels**growth
        spreads += 0.05 * spreads.mean() + 1e-300
        return cls(levels, spreads, np.sort(misses / np.interp(predicted, levels, spreads)))

    def bounds(self, predicted: Array, coverage: float, link: str) -> Array:
        """The lower and the upper ends."""
        count = len(self.scores)
        outside = math.floor((count + 1) * (1 - coverage) + 1e-9)
        if not outside:
            warn(f"{count} held-out rows support an interval of at most {count / (count + 1):.1%}, so it is that one.")
        if count >= _LEAST_FOR_SIDES and outside > 1:
            ends = np.array([min(self.scores[outside // 2 - 1], 0), max(self.scores[-((outside + 1) // 2)], 0)])
        else:
            ends = np.array([-1, 1]) * np.sort(np.abs(self.scores))[-max(outside, 1)]
        return np.asarray(
            np.clip(predicted + ends[:, None] * np.interp(predicted, self.levels, self.spreads), *_RANGES[link])
        )
