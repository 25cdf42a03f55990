"""A GLM's coefficients, standard errors and deviance."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ggnet.fits.judging import Judge
from ggnet.fits.likelihood import Likelihood
from ggnet.fits.newton import Newton, inverse
from ggnet.fits.ridge import Ridge
from ggnet.graph.tensor import Array
from ggnet.tabular.design import Design
from ggnet.tabular.families import HOST, LEAST_DISPERSION, Targets
from ggnet.tabular.notes import Notes, listed
from ggnet.tabular.planning import sampled

#: The length of the steps in `Glm.neighbours`, in standard errors.
NUDGE = 1e-4
_MOST_DIRECTIONS = 100
_MOST_CELLS = 4_000_000


class Glm(NamedTuple):
    """The weights are those of `linear_links`, for the design's inputs."""

    weights: Array
    #: One member without each fold.
    by_fold: Array
    #: Members a little way along each direction of the covariance, and as far back.
    neighbours: Array
    #: Each coefficient's term; for multinomial, its class and term.
    terms: list[Any]
    #: The columns of `frame`.
    values: Array
    facts: dict[str, float]

    def frame(self) -> pd.DataFrame:
        is_nested = isinstance(self.terms[0], tuple)
        index = pd.MultiIndex.from_tuples(self.terms, names=["class", "term"]) if is_nested else self.terms
        frame = pd.DataFrame(self.values, index, ["estimate", "std_error", "statistic", "p_value"])
        return frame if is_nested else frame.rename_axis("term")


def _solved(design: Design, table: Array, targets: Targets, notes: Notes) -> tuple[Newton, Likelihood]:
    newton, outcome, names = Newton(design, table, targets), design.outcome, design.names
    if aliased := newton.aliased if names else {}:
        causes = [
            f"{names[x]!r} "
            + (f"follows from {listed([repr(names[y]) for y in others])}" if len(others) else "is constant")
            for x, others in aliased.items()
        ]
        notes.warn("fit", f"Collinear terms get no coefficient: {'; '.join(causes[:5])}{'; ...' * (len(causes) > 5)}.")
    # A quantile's loss has no curvature, so it is rounded, less and less.
    for rounding in 0.25 ** np.arange(13 if outcome.name == "quantile" else 1):
        step = newton.solve(likelihood := Likelihood(outcome, rounding))
    moves = np.abs(newton.basis @ step[1:]).max(1)
    if moves.max() > 0.01 and outcome.family.link != "identity":
        terms = listed([repr(names[x]) for x in np.argsort(-moves) if moves[x] > 0.2 * moves.max()])
        notes.warn(
            "fit",
            f"Perfect separation: in some rows, {outcome.response.text!r} follows exactly from {terms}. The likelihood "
            "has no maximum, so those estimates mean nothing. Leave the term out, or merge rare levels.",
        )
    return newton, likelihood


def _sandwich(newton: Newton, likelihood: Likelihood) -> Array:
    """For a quantile. The residuals' density at 0 is from Epanechnikov's kernel, with Hall and Sheather's width."""
    from scipy.special import ndtri

    t, level = newton.targets, likelihood.outcome.parameter
    misses, z = (t.y - t.offset - newton.link[..., 0])[:, 0], ndtri(level)
    reach = (ndtri(0.975) ** 2 * 1.5 * np.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1) / len(misses)) ** (1 / 3)
    spread = min(np.std(t.y), np.ptp(np.quantile(misses, [0.25, 0.75])) / 1.34)
    width = max(spread, 1e-3 * np.std(misses), 1e-6) * np.ptp(
        ndtri(np.clip([level - reach, level + reach], 1e-4, 0.9999))
    )
    density = np.mean(np.maximum(0.75 * (1 - (misses / width) ** 2), 0)) / width
    # The rows that the fit passes through lie on the side that they pull to.
    pulls = np.where(likelihood.slopes(t, newton.link)[:, 0] < 0, level, 1 - level) * t.weight / density
    bread, meat = np.zeros((2, newton.free.sum(), newton.free.sum()))
    for rows, x in newton.parts():
        x = x[:, newton.free[:, 0]]
        bread, meat = bread + x.T @ (t.weight[rows] * x), meat + x.T @ (pulls[rows] ** 2 * x)
    return np.asarray(inverse(bread) @ meat @ inverse(bread))


def _covariance(newton: Newton, likelihood: Likelihood) -> tuple[Array, dict[str, float]]:
    """Of the free weights; and the facts for a summary."""
    outcome, t, link = likelihood.outcome, newton.targets, newton.link
    facts, scale = {"df_residual": float(len(link) - newton.free.sum())}, 1.0
    if outcome.name == "quantile":
        return _sandwich(newton, likelihood), facts
    if outcome.name == "cox":
        return inverse(newton.derivatives(likelihood, t)[1]), facts | {"log_likelihood": -likelihood.loss(t, link)}
    facts["deviance"] = float(2 * np.sum(t.weight * outcome.excess(t, link)))
    if outcome.family.has_scale:
        # With the means as responses, the curvature is the expected one.
        means = (outcome.means(link, t.offset)[..., 0] - outcome.centre) / outcome.scale
        slopes, t = likelihood.slopes(t, link)[..., 0], t._replace(y=means)
        scale = np.sum(slopes**2 / np.maximum(likelihood.curvature(t, link)[..., 0, 0], 1e-300)) / facts["df_residual"]
        facts["dispersion"] = float(scale * outcome.scale**2)
    if outcome.name == "nbinom":
        facts["dispersion"] = float(LEAST_DISPERSION + np.exp(newton.weights[0, 1]))
    return scale * inverse(newton.derivatives(likelihood, t)[1]), facts


def _reported(newton: Newton) -> tuple[list[Any], Array, Array]:
    """The terms, their estimates in the data's units, and the slopes of those by the free weights."""
    from scipy.linalg import block_diag

    design, outcome, free = newton.design, newton.design.outcome, newton.free
    kept = [place for place in range(len(design.names)) if place not in newton.aliased]
    slopes = newton.basis[kept] / design.scaling.scale[kept, None]
    to_raw = outcome.scale * block_diag(1, slopes)
    to_raw[0, 1:] = -outcome.scale * design.scaling.centre[kept] @ slopes
    raw, names = to_raw @ newton.weights, np.array(["(Intercept)", *np.array(design.names, object)[kept]], object)
    raw[0, 0] += outcome.centre
    estimates, jacobian = raw.T[free.T], block_diag(*(to_raw[np.ix_(own, own)] for own in free.T))
    terms, count = list(names[free[:, 0]]), free[:, 0].sum()
    if outcome.name == "multinomial":
        return [(label, name) for label in outcome.classes[1:] for name in names[free[:, 1]]], estimates, jacobian  # type: ignore[index]
    if outcome.name != "ordinal":
        return terms, estimates[:count], jacobian[:count]
    gaps, labels = newton.weights[0, 1:], outcome.labels
    thresholds = np.append(0, np.cumsum(HOST.softplus(gaps) + 1e-6)) - estimates[0]
    by_gaps = np.tri(len(thresholds), len(gaps), -1) * np.exp(-HOST.softplus(-gaps))
    by_weights = np.pad(by_gaps, [(0, 0), (count, 0)]) - jacobian[0]
    terms = [*terms[1:], *(f"{labels[place]}|{labels[place + 1]}" for place in range(len(thresholds)))]
    return terms, np.append(estimates[1:count], thresholds), np.vstack([jacobian[1:count], by_weights])


def fit_glm(design: Design, table: Array, targets: Targets, judged: Array, judge: Judge, notes: Notes) -> Glm:
    """`judged` is the table of the judge's rows."""
    from scipy.special import ndtr, stdtr

    newton, likelihood = _solved(design, table, targets, notes)
    covariance, facts = _covariance(newton, likelihood)
    sizes, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(np.maximum(sizes, 0))
    terms, estimates, jacobian = _reported(newton)
    errors = np.maximum(np.linalg.norm(jacobian @ root, axis=1), 1e-16 * np.abs(estimates) + 1e-300)
    has_t = design.outcome.family.has_scale or design.outcome.name == "quantile"
    below = -np.abs(estimates / errors)
    chances = 2 * (stdtr(facts["df_residual"], below) if has_t else ndtr(below))

    def for_inputs(weights: Array) -> Array:
        return np.concatenate([weights[:1], np.tensordot(newton.basis, weights[1:], 1)])

    if len(root) > _MOST_DIRECTIONS:
        root = root @ np.random.default_rng(0).normal(0, _MOST_DIRECTIONS**-0.5, (len(root), _MOST_DIRECTIONS))
    nudges = np.zeros((*newton.free.T.shape, 2 * root.shape[1]))
    nudges[newton.free.T] = NUDGE * np.hstack([root, -root])
    rows = sampled(len(judged), max(_MOST_CELLS // (design.width + 20 * len(nudges)), 20 * design.width))
    intercepts = np.where(newton.free[0], design.outcome.start, newton.weights[0])
    ridge = Ridge(design.inputs(judged[rows]) @ newton.basis, judge.rows(rows), intercepts, design.has_intercept)
    # Just enough to stay finite where a fold is separated.
    ridge.fit(0.01, steps=100)
    weights, values = newton.weights[:, None], np.column_stack([estimates, errors, estimates / errors, chances])
    neighbours = weights + nudges.transpose(1, 2, 0)
    return Glm(for_inputs(weights), for_inputs(ridge.weights()), for_inputs(neighbours), terms, values, facts)
