"""Folds, and the errors of models on the rows that they did not learn from."""

from typing import NamedTuple

import numpy as np

from ggnet.graph.tensor import Array
from ggnet.tabular.families import Targets
from ggnet.tabular.outcomes import Outcome
from ggnet.tabular.planning import sampled

FOLDS = 5
_MOST_PAIRED = 2000


def dealt(outcome: Outcome, t: Targets, count: int, generator: np.random.Generator) -> Array:
    """A fold for each row. Every fold gets its share of each class, or of each range of the response."""
    rows = len(t.y)
    order = np.lexsort((generator.random(rows), t.y[:, 0], t.event[:, 0]))
    if outcome.classes is None:
        order = order[np.argsort(np.arange(rows) + 4 * count * generator.random(rows))]
    folds = np.empty(rows, int)
    folds[order] = np.arange(rows) % count
    return folds


class Judge(NamedTuple):
    """Links have the shape (rows, members, units), and member k has not learnt from fold k."""

    outcome: Outcome
    targets: Targets
    folds: Array

    def rows(self, rows: Array) -> "Judge":
        return Judge(self.outcome, self.targets.rows(rows), self.folds[rows])

    def masked(self, members: int, held: bool) -> Targets:
        """With a weight per row and member, which is 0 on the other side of the fold."""
        is_held = self.folds[:, None] == np.arange(members)
        return self.targets._replace(weight=self.targets.weight * (is_held == held))

    def errors(self, links: Array, held: bool = True) -> Array:
        """Each row's part of the mean error."""
        t = self.masked(links.shape[1], held)
        return np.asarray((self.outcome.errors(t, links) * t.weight).sum(1) / t.weight.sum())

    def error(self, links: Array, held: bool = True) -> float:
        return float(self.errors(links, held).sum())

    def own(self, links: Array) -> Array:
        """(rows, 1, units): from the member that has not seen the row."""
        return np.asarray(links[np.arange(len(links)), self.folds, None])

    def scores(self, links: Array) -> dict[str, float]:
        """For rows that all have such a member."""
        outcome, t, error = self.outcome, self.targets, self.error(links)
        means, y, weight = outcome.means(self.own(links), t.offset)[:, 0], t.y[:, 0], t.weight[:, 0]
        if outcome.name == "cox":
            return {outcome.family.error[0]: error, "concordance": _concordance(t, means[:, 0])}
        baseline = self.error(np.broadcast_to(outcome.start, links.shape))
        explained = 1 - error / baseline if baseline else 0.0
        if outcome.name == "gaussian":
            return {"rmse": error**0.5, "r_squared": explained}
        scores = {outcome.family.error[0]: error, "explained": explained}
        if outcome.classes:
            return scores | {"accuracy": float(np.average(means.argmax(1) == y, weights=weight))}
        misses = y * outcome.scale + outcome.centre - means[:, 0]
        return scores | {"rmse": float(np.average(misses**2, weights=weight) ** 0.5)}


def _concordance(t: Targets, risk: Array) -> float:
    """Of the pairs in which one row is known to have failed first, the share in which it has the higher risk."""
    rows = sampled(len(risk), _MOST_PAIRED)
    time, event, risk = t.y[rows], t.event[rows] > 0, risk[rows, None]
    is_known = event & ((time < time.T) | ((time == time.T) & ~event.T))
    return float(0.5 + np.sign(risk - risk.T)[is_known].sum() / (2 * max(is_known.sum(), 1)))
