"""The families of `gg.dnn`. Each loss is written once, for the graph and for NumPy in float64."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph.tensor import Array, Tensor

#: Nearer to a Poisson than this, the terms of a negative binomial cancel beyond what floats hold.
LEAST_DISPERSION = 1e-4


class Targets(NamedTuple):
    """Columns of the shape (rows, 1), or (rows, members) where members differ."""

    #: A number, a class's code, a share of successes, or the rank of a time.
    y: Any
    event: Any
    weight: Any
    offset: Any

    def rows(self, rows: Any) -> "Targets":
        return Targets(*(part[rows] for part in self))


def at_risk(time: Array, values: Array) -> Array:
    """For each row, the sum of `values` over the rows whose time is no earlier."""
    order = np.argsort(-time[:, 0], kind="stable")
    return np.cumsum(values[order], 0)[np.searchsorted(-time[order, 0], -time[:, 0], "right") - 1]


def _log_gamma(x: Array) -> Any:
    from scipy.special import gammaln

    return gammaln(x)


def _stirling(x: Tensor) -> Tensor:
    """The log of the gamma function, to 4e-4."""
    far = x + 2
    return f.add((far - 0.5) * f.log(far) - far + 1 / (12 * far) - f.log(x * (x + 1)), np.log(2 * np.pi) / 2)


HOST = SimpleNamespace(
    exp=lambda x: np.exp(np.minimum(x, 300)), expm1=np.expm1, log=np.log, maximum=np.maximum, equal=np.equal,
    sum=np.sum, softplus=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))), log_gamma=_log_gamma,
    logsumexp=lambda x, axis: x.max(axis) + np.log(np.exp(x - x.max(axis, keepdims=True)).sum(axis)),
    at_risk=at_risk, matmul=np.matmul,
)  # fmt: skip
GRAPH = SimpleNamespace(
    **{name: getattr(f, name) for name in "expm1 log maximum equal sum softplus logsumexp matmul".split()},
    exp=lambda x: f.exp(f.minimum(x, 50)),
    log_gamma=_stirling,
    # The rows of a batch stand for all that are at risk.
    at_risk=lambda time, values: f.matmul(f.less_equal(time, f.transpose(time)) * 1.0, values),
)

# Each loss takes one of the above, the targets, the linear predictor `eta` of the shape (rows, members), the `link` of
# the shape (rows, members, units) whose first unit that is, and the family's parameter. It gives the negative log
# likelihood of each row and member, less what depends on `y` alone.


def _gaussian(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    return (eta - t.y) * (eta - t.y) / 2


def _binomial(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    return t.y * xp.softplus(-eta) + (1 - t.y) * xp.softplus(eta)


def _multinomial(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    return xp.logsumexp(link, -1) - xp.sum(link * xp.equal(t.y[..., None], np.arange(link.shape[-1])), -1)


def _poisson(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    return xp.exp(eta) - t.y * eta


def _nbinom(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    """The second unit sets the dispersion."""
    size = 1 / (LEAST_DISPERSION + xp.exp(link[..., 1]))
    odds = eta - xp.log(size)
    return xp.log_gamma(size) - xp.log_gamma(t.y + size) + size * xp.softplus(odds) + t.y * xp.softplus(-odds)


def _gamma(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    return t.y * xp.exp(-eta) + eta


def _tweedie(xp: Any, t: Targets, eta: Any, link: Any, power: float) -> Any:
    return xp.exp((2 - power) * eta) / (2 - power) - t.y * xp.exp((1 - power) * eta) / (1 - power)


def _ordinal(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    """Proportional odds. The first threshold is 0, and the further units set the gaps between the thresholds."""
    count, y = link.shape[-1], t.y[..., None]
    gaps = xp.softplus(link[..., 1:]) + 1e-6
    above = eta[..., None] - xp.matmul(gaps, np.triu(np.ones((count - 1, count)), 1))
    sides = xp.equal(y, np.arange(count)) * xp.softplus(above) + xp.equal(y, np.arange(count) + 1) * xp.softplus(-above)
    return xp.sum(sides, -1) - xp.sum(xp.equal(y, np.arange(1, count)) * xp.log(-xp.expm1(-gaps)), -1)


def _quantile(xp: Any, t: Targets, eta: Any, link: Any, level: float) -> Any:
    return xp.maximum(level * (t.y - eta), (level - 1) * (t.y - eta))


def _cox(xp: Any, t: Targets, eta: Any, link: Any, _: float) -> Any:
    """The partial likelihood, with Breslow's rule for ties."""
    return t.event * (xp.log(xp.at_risk(t.y, t.weight * xp.exp(eta)) + 1e-12) - eta)


class Family(NamedTuple):
    link: str
    loss: Callable[..., Any]
    #: The responses that it takes, in words and as a test.
    takes: str = "numbers"
    holds: Callable[[Array], Any] = np.isfinite
    #: The link's units for so many classes. In a GLM, all but the first are constant unless the link is "softmax".
    units: Callable[[int], int] = lambda classes: 1
    #: Whether a GLM estimates the variance's scale from the residuals.
    has_scale: bool = False
    #: What the error is called, and the multiple of the loss that goes by that name.
    error: tuple[str, float] = "deviance", 2
    #: The noise usually grows with about this power of the mean.
    growth: float = 0


FAMILIES = {
    "gaussian": Family("identity", _gaussian, has_scale=True, error=("mse", 2)),
    "binomial": Family("logit", _binomial, "shares from 0 to 1", lambda y: (y >= 0) & (y <= 1), error=("log_loss", 1)),
    "multinomial": Family("softmax", _multinomial, units=lambda classes: classes, error=("log_loss", 1)),
    "poisson": Family("log", _poisson, "counts of at least 0", lambda y: y >= 0, growth=0.5),
    # Its deviance is no error, since any model can lower that by claiming more dispersion.
    "nbinom": Family(
        "log", _nbinom, "counts of at least 0", lambda y: y >= 0, lambda _: 2, error=("log_loss", 1), growth=0.75
    ),
    "gamma": Family("log", _gamma, "numbers above 0", lambda y: y > 0, has_scale=True, growth=1),
    "tweedie": Family("log", _tweedie, "numbers of at least 0", lambda y: y >= 0, has_scale=True, growth=0.75),
    "ordinal": Family("cumulative logit", _ordinal, units=lambda classes: classes - 1, error=("log_loss", 1)),
    "quantile": Family("identity", _quantile, error=("pinball_loss", 1)),
    "cox": Family("log", _cox, "times of at least 0", lambda y: y >= 0, error=("partial_log_loss", 1)),
}
