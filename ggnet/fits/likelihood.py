"""A family's weighted loss and its derivatives by the link, in float64."""

import itertools
from typing import NamedTuple

import numpy as np

from ggnet.graph.tensor import Array
from ggnet.tabular.families import HOST, Targets, at_risk
from ggnet.tabular.outcomes import Outcome

_STEP = 1e-3


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-HOST.softplus(-x)))


def hazards(t: Targets, link: Array) -> tuple[Array, Array]:
    """For cox: each row's weighted risk, and the sum of it over the rows that are still at risk then."""
    risk = t.weight * HOST.exp(link[..., 0] + t.offset)
    return risk, np.maximum(at_risk(t.y, risk), 1e-300)


class Likelihood(NamedTuple):
    """Links have the shape (rows, members, units)."""

    outcome: Outcome
    #: The width over which a quantile's kink is rounded.
    rounding: float = 0.02

    def _excess(self, t: Targets, link: Array) -> Array:
        return np.asarray((link[..., 0] + t.offset - t.y) / self.rounding)

    def _expected_events(self, t: Targets, link: Array) -> Array:
        risk, total = hazards(t, link)
        return np.asarray(risk * at_risk(-t.y, t.weight * t.event / total))

    def loss(self, t: Targets, link: Array) -> float:
        if self.outcome.name != "quantile":
            return float(np.sum(t.weight * self.outcome.loss(t, link)))
        excess = self._excess(t, link)
        return float(self.rounding * np.sum(t.weight * (HOST.softplus(excess) - self.outcome.parameter * excess)))

    def slopes(self, t: Targets, link: Array) -> Array:
        outcome, steps = self.outcome, _STEP * np.eye(link.shape[-1])
        if outcome.name == "cox":
            return np.asarray(self._expected_events(t, link) - t.weight * t.event)[..., None]
        if outcome.name == "multinomial":
            slopes = outcome.means(link, t.offset) - (t.y[..., None] == np.arange(len(steps)))
        elif outcome.name == "quantile":
            slopes = _sigmoid(self._excess(t, link))[..., None] - outcome.parameter
        else:
            slopes = np.stack([outcome.loss(t, link + x) - outcome.loss(t, link - x) for x in steps], -1) / (2 * _STEP)
        return np.asarray(t.weight[..., None] * slopes)

    def curvature(self, t: Targets, link: Array) -> Array:
        """(rows, members, units, units). For cox, this leaves out what the rows have in common."""
        outcome, steps = self.outcome, _STEP / 2 * np.eye(link.shape[-1])
        if outcome.name == "cox":
            return self._expected_events(t, link)[..., None, None]
        if outcome.name == "multinomial":
            chances = outcome.means(link, t.offset)
            result = chances[..., None] * (np.eye(len(steps)) - chances[..., None, :])
        elif outcome.name == "quantile":
            excess = self._excess(t, link)[..., None, None]
            result = _sigmoid(excess) * _sigmoid(-excess) / self.rounding
        else:
            result = np.empty((*link.shape, len(steps)))
            for u, v in itertools.combinations_with_replacement(range(len(steps)), 2):
                corners = (
                    a * b * outcome.loss(t, link + a * steps[u] + b * steps[v]) for a in (1, -1) for b in (1, -1)
                )
                result[..., u, v] = result[..., v, u] = sum(corners) / _STEP**2
        return np.asarray(t.weight[..., None, None] * result)


def free_weights(outcome: Outcome, inputs: int, has_intercept: bool = True) -> Array:
    """Which weights of a linear model are fitted, by input and unit. The first input is the constant 1."""
    free = np.zeros((1 + inputs, len(outcome.start)), bool)
    units = slice(None if outcome.name == "multinomial" else 1)
    free[0], free[1:, units] = True, True
    free[0, units] = has_intercept and outcome.name != "cox"
    return free
