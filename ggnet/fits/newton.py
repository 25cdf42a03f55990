"""The maximum likelihood of a GLM, by Newton's method in float64."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnet.base.machine import require_memory
from ggnet.errors import DataError
from ggnet.fits.likelihood import Likelihood, free_weights, hazards
from ggnet.fits.ridge import linear_links
from ggnet.graph.tensor import Array
from ggnet.tabular.design import Design, slices
from ggnet.tabular.families import Targets, at_risk

_MOST_WEIGHTS, _MOST_STEPS = 4_000, 100
#: As in R.
_RANK_TOLERANCE = 1e-7


def inverse(hessian: Array) -> Array:
    """Always finite and positive: a flat direction gets a very large value."""
    sizes, axes = np.linalg.eigh(hessian)
    return np.asarray(axes / np.maximum(np.abs(sizes), 1e-15 * np.abs(sizes).max() + 1e-100) @ axes.T)


def _orthogonal(design: Design, table: Array) -> tuple[Array, dict[int, Array]]:
    """A matrix that makes the inputs orthogonal. Those that earlier ones make up are left out, and come with those."""
    triangle: Any = np.zeros((0, design.width))
    for rows in slices(len(table), min(design.width, 256)):
        triangle = np.linalg.qr(np.vstack([triangle, design.inputs(table[rows]) / np.sqrt(len(table))]), "r")
    # Each row is a unit vector, and then the blend of inputs that makes it.
    found, aliased, count = np.zeros((design.width, len(triangle) + design.width)), {}, 0
    for place, rest in enumerate(np.hstack([triangle.T, np.eye(design.width)])):
        for _ in range(2):
            rest = rest - found[:count, : len(triangle)] @ rest[: len(triangle)] @ found[:count]
        if (size := np.linalg.norm(rest[: len(triangle)])) > _RANK_TOLERANCE:
            found[count], count = rest / size, count + 1
        else:
            aliased[place] = np.flatnonzero(np.abs(rest[len(triangle) :][:place]) > 1e-5)
    return found[:count, len(triangle) :].T, aliased


class Newton:
    """`weights` has the shape (1 + orthogonal inputs, units)."""

    def __init__(self, design: Design, table: Array, targets: Targets) -> None:
        self.design, self._table, self.targets, outcome = design, table, targets, design.outcome
        self.basis, self.aliased = _orthogonal(design, table)
        self.free = free_weights(outcome, self.basis.shape[1], design.has_intercept)
        self.free[:, 0] &= outcome.name != "multinomial"
        most = min(_MOST_WEIGHTS, len(table) - (outcome.family.has_scale or outcome.name == "quantile"))
        if not 0 < (count := self.free.sum()) <= most:
            raise DataError(
                f"A GLM of {outcome.response.text!r} would have {count:,} coefficients for {len(table):,} rows. It "
                f'takes 1 to {most:,}. Name other terms, or use hidden="auto".'
            )
        self.weights = np.zeros(self.free.shape)
        self.weights[0] = np.where(self.free[0], outcome.start, -outcome.centre / outcome.scale)
        self.link = np.tile(self.weights[0], (len(table), 1, 1))

    def parts(self) -> Iterator[tuple[slice, Array]]:
        """Runs of rows, with a constant and the orthogonal inputs. Those of cox depend on each other."""
        count, width = len(self._table), self.design.width + self.free.shape[1] ** 2
        if is_whole := self.design.outcome.name == "cox":
            require_memory(32 * count * width, "A Cox model of this size")
        for rows in [slice(None)] if is_whole else slices(count, width):
            x = self.design.inputs(self._table[rows]) @ self.basis
            yield rows, np.column_stack([np.ones(len(x)), x])

    def derivatives(self, likelihood: Likelihood, targets: Targets) -> tuple[Array, Array]:
        """The gradient and the Hessian by the free weights, unit after unit."""
        ends = np.cumsum(self.free.sum(0))
        own = {unit: slice(end - self.free[:, unit].sum(), end) for unit, end in enumerate(ends)}
        gradient, hessian = np.zeros(self.free.shape), np.zeros((ends[-1], ends[-1]))
        for rows, x in self.parts():
            t, link, inputs = targets.rows(rows), self.link[rows], [x[:, free] for free in self.free.T]
            gradient += x.T @ likelihood.slopes(t, link)[:, 0]
            curvature = likelihood.curvature(t, link)[:, 0]
            for u, v in itertools.combinations_with_replacement(own, 2):
                hessian[own[u], own[v]] += inputs[u].T * curvature[:, u, v] @ inputs[v]
            if likelihood.outcome.name == "cox":
                risk, total = hazards(t, link)
                means = at_risk(t.y, risk * inputs[0]) / total
                hessian -= means.T @ (t.weight * t.event * means)
        return gradient.T[self.free.T], np.triu(hessian) + np.triu(hessian, 1).T

    def solve(self, likelihood: Likelihood) -> Array:
        """Gives the last step, which is large only where the likelihood has no maximum."""
        step, loss = np.zeros(self.free.shape), likelihood.loss(self.targets, self.link)
        for _ in range(_MOST_STEPS):
            gradient, hessian = self.derivatives(likelihood, self.targets)
            step.T[self.free.T] = move = -inverse(hessian) @ gradient
            change = np.concatenate([linear_links(x[:, 1:], step[:, None]) for _, x in self.parts()])
            for length in min(1, 20 / np.abs(change).max(initial=1)) * 0.5 ** np.arange(50):
                if (lower := likelihood.loss(self.targets, self.link + length * change)) <= loss + 1e-13 * abs(loss):
                    break
            else:
                break
            self.weights, self.link, loss = self.weights + length * step, self.link + length * change, lower
            if -gradient @ move < 1e-9 * self.targets.weight.mean():
                break
        return step
