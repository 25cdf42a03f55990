"""Penalised linear models, one for each fold, fitted together."""

import numpy as np

from ggnet.fits.judging import FOLDS, Judge
from ggnet.fits.likelihood import Likelihood, free_weights
from ggnet.graph.tensor import Array
from ggnet.tabular.planning import sampled

#: In units of one row's curvature.
_PENALTIES = np.logspace(4, -5, 19)
_PATIENCE = 2


def linear_links(x: Array, weights: Array) -> Array:
    """`weights` has the shape (1 + inputs, members, units), and starts with the intercepts."""
    flat = weights.reshape(len(weights), -1)
    return np.asarray(x @ flat[1:] + flat[0]).reshape(len(x), *weights.shape[1:])


class Ridge:
    """It works along the principal axes of `x`, where a few steps of L-BFGS are enough."""

    def __init__(self, x: Array, judge: Judge, intercepts: Array, has_intercept: bool = True) -> None:
        is_wide = x.shape[1] > len(x)
        sizes, axes = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
        is_kept = sizes > 1e-12 * sizes.max(initial=0)
        sizes, axes = sizes[is_kept], axes[:, is_kept]
        self._axes = x.T @ axes / np.sqrt(sizes) if is_wide else axes
        self._x, self._sizes = x @ self._axes, np.append(len(x), sizes)[:, None, None]
        self._likelihood, self._judge = Likelihood(judge.outcome), judge
        self._free = free_weights(judge.outcome, len(sizes), has_intercept)[:, None]
        self._weights = np.zeros((1 + len(sizes), FOLDS, len(intercepts)))
        self._weights[0] = intercepts
        some = sampled(len(x), 1 + 500_000 // len(intercepts) ** 2)
        curvature = self._likelihood.curvature(judge.targets.rows(some), self.links()[some, :1])
        self._curvature = max(np.trace(curvature.mean((0, 1))) / len(intercepts), 1e-6)

    def links(self) -> Array:
        return linear_links(self._x, self._weights)

    def weights(self) -> Array:
        return np.concatenate([self._weights[:1], np.tensordot(self._axes, self._weights[1:], 1)])

    def fit(self, penalty: float, steps: int = 20) -> None:
        """From where the last fit ended."""
        from scipy.optimize import minimize

        first, t = self._weights, self._judge.masked(FOLDS, held=False)
        penalties = self._curvature * penalty * (np.arange(len(first)) > 0)[:, None, None]
        scales = self._free / np.sqrt(self._curvature * self._sizes + penalties)

        def objective(move: Array) -> tuple[float, Array]:
            weights = first + scales * move.reshape(first.shape)
            links = linear_links(self._x, weights)
            slopes = self._likelihood.slopes(t, links)
            gradient = np.concatenate([slopes.sum(0)[None], np.tensordot(self._x.T, slopes, 1)]) + penalties * weights
            return self._likelihood.loss(t, links) + np.sum(penalties * weights**2) / 2, (scales * gradient).ravel()

        options = {"maxiter": steps, "maxfun": 2 * steps, "gtol": 0.02, "ftol": 0}
        found = minimize(objective, np.zeros(first.size), jac=True, method="L-BFGS-B", options=options)
        self._weights = first + scales * found.x.reshape(first.shape)


def best_ridge(x: Array, judge: Judge) -> Array:
    """The weights, under the penalty with the least held-out error."""
    ridge, errors = Ridge(x, judge, np.array(judge.outcome.start)), list[float]()
    for penalty in _PENALTIES:
        ridge.fit(penalty)
        errors.append(judge.error(ridge.links()))
        if (since := len(errors) - 1 - np.argmin(errors)) == 0:
            best = ridge.weights()
        elif since >= _PATIENCE:
            break
    return best
