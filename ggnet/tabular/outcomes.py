"""The response of `gg.dnn`: its family, its targets, and the way back from a link to predictions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ggnet.errors import ArgumentError, DataError
from ggnet.graph.tensor import Array
from ggnet.tabular import columns
from ggnet.tabular.expressions import Expression, evaluate, has_all, of_column
from ggnet.tabular.families import FAMILIES, HOST, Family, Targets, at_risk
from ggnet.tabular.notes import Notes
from ggnet.tabular.readers import Clean, is_levels, key_of, places_in

_MOST_CLASSES = 1000
_FOR_CLASSES = "binomial", "multinomial", "ordinal"
_EVENTS = {"true": 1, "yes": 1, "dead": 1, "1": 1, "false": 0, "no": 0, "alive": 0, "censored": 0, "0": 0}


def _guessed_family(values: Any, has_offset: bool) -> str:
    if is_levels(values):
        return "ordinal" if values.ordered else "multinomial"
    if np.isin(values, (0, 1)).all() and not has_offset:
        return "binomial"
    if (values % 1).any() or values.min() < 0:
        return "gaussian"
    is_skewed = np.mean((values - values.mean()) ** 3) > 0.3 * values.std() ** 3
    return "poisson" if has_offset or (is_skewed and np.mean(values == 0) >= 0.01) else "gaussian"


@dataclass
class Outcome:
    response: Expression
    offsets: list[Expression]
    #: The column that has the weights.
    weights: str | None
    name: str = "auto"
    #: A quantile's level, or a Tweedie power.
    parameter: float = 0.0
    classes: list[Any] | None = None
    #: Of a response with the identity link.
    centre: float = 0.0
    scale: float = 1.0
    #: For cox, the code of a row with no event.
    censored: int = 0
    #: The link of a model without predictors.
    start: list[float] = field(default_factory=list)

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    @property
    def labels(self) -> list[Any]:
        return list(map(columns.label_of, self.classes or []))

    @property
    def parts(self) -> list[Expression]:
        """The two of cbind() and Surv(), or else the response."""
        name, *trees = self.response.tree
        return [Expression(x, self.response.text) for x in trees] if name in ("cbind", "Surv") else [self.response]

    @property
    def needs(self) -> list[Expression]:
        """No row can do without these."""
        return [*self.parts, *self.offsets, *([of_column(self.weights)] if self.weights else [])]

    def is_known(self, clean: Clean) -> Array:
        return has_all(self.needs, clean)

    # Learning

    def _refusal(self, problem: str) -> DataError:
        return DataError(f"The response {self.response.text!r} {problem}")

    def _learn_classes(self, values: Any) -> None:
        if not is_levels(values) and (values % 1).any():
            raise self._refusal(f"holds numbers such as {values[values % 1 != 0][0]:g}, but {self.name} takes classes.")
        found = (values if is_levels(values) else pd.Categorical(values.astype(int))).remove_unused_categories()
        self.classes = list(map(columns.plain_level, found.categories))
        if (count := len(self.classes)) == 1:
            raise self._refusal(f"has only one class, {self.classes[0]!r}, so there is nothing to learn.")
        if count > min(_MOST_CLASSES, max(len(values) / 2, 10)):
            raise self._refusal(
                f"has {count:,} classes in {len(values):,} rows, such as {self.classes[0]!r}. The limit is "
                f"{_MOST_CLASSES:,}, and half the rows. If they are numbers, convert them."
            )
        if self.name == "binomial" and count > 2:
            raise self._refusal(f'has {count} classes, but binomial takes 2. Use family="multinomial".')
        if self.name == "ordinal" and count > 2 and isinstance(self.classes[0], str) and not found.ordered:
            raise self._refusal(
                f"has classes with no order. Make it an ordered pandas Categorical, or write "
                f"ordered({self.response.source}, levels = c({', '.join(map(repr, self.classes[:3]))}, ...))."
            )
        self.name = "binomial" if count == 2 else self.name

    def _learn_family(self, clean: Clean) -> None:
        implied = {"cbind": "binomial", "Surv": "cox"}.get(self.response.tree[0])
        if self.name not in ("auto", implied) and (implied or self.name == "cox"):
            problem = f"needs family={implied!r}" if implied else "must be Surv(time, event) for cox"
            raise ArgumentError(f"The response {self.response.text!r} {problem}.")
        if (values := evaluate(self.parts[0], clean)).ndim > 1:
            raise self._refusal("must be one value per row.")
        self.name = implied or (_guessed_family(values, bool(self.offsets)) if self.name == "auto" else self.name)
        is_binary = self.name == "binomial" and not is_levels(values) and np.isin(values, (0, 1)).all()
        if not implied and self.name in _FOR_CLASSES and (self.name != "binomial" or is_levels(values) or is_binary):
            self._learn_classes(values)
        elif is_levels(values) and values.categories.inferred_type == "string":
            raise self._refusal(f"holds text such as {values[0]!r}, but {self.name} takes {self.family.takes}.")
        if self.name == "multinomial" and self.offsets:
            raise ArgumentError(f"The response {self.response.text!r} has several classes, which take no offset.")
        if self.name == "cox" and not is_levels(events := evaluate(self.parts[1], clean)):
            # As in R, 1 and 2 stand for censored and dead.
            self.censored = int(events.min() == 1 and events.max() == 2)

    def learn(self, clean: Clean, notes: Notes) -> None:
        self._learn_family(clean)
        t = self.targets(clean)
        y, weight, offset = (
            (self.observed(clean) if self.classes is None else t.y[:, 0]),
            t.weight[:, 0],
            t.offset[:, 0],
        )
        if np.ptp(y) == 0:
            raise self._refusal(f"is {y[0]:g} in every row, so there is nothing to learn.")
        if not t.event.any():
            raise self._refusal("has no event, so there is nothing to learn.")
        if self.name in ("poisson", "nbinom") and (y % 1).any() and not self.weights:
            notes.warn("fit", f"The response {self.response.text!r} has {y[y % 1 != 0][0]:g}, which is no count.")
        self.start = [0.0] * self.family.units(len(self.classes or ()))
        if self.family.link == "identity":
            level, rest = self.parameter if self.name == "quantile" else None, y - offset
            found = np.quantile(rest, level, weights=weight, method="inverted_cdf") if level else None
            self.centre = float(np.average(rest, 0, weight) if found is None else found)
            self.scale = float(np.std(rest / np.abs(y).max()) * np.abs(y).max()) or 1.0
        elif self.name in _FOR_CLASSES:
            totals = np.bincount(y.astype(int), weight) if self.classes else np.array([weight @ (1 - y), weight @ y])
            odds = np.log(np.cumsum(totals[::-1])[-2::-1] / np.cumsum(totals)[:-1])
            ordinal = [odds[0] - offset.mean(), *np.log(np.expm1(-np.diff(odds)))]
            self.start = list(map(float, np.log(totals / totals[0]) if self.name == "multinomial" else ordinal))
        elif self.name != "cox":
            self.start[0] = float(np.log(weight @ y / (weight @ HOST.exp(offset))))
            if not -40 < self.start[0] < 40:
                raise self._refusal(f"is far from exp(offset). {self.name} has a log link: write offset(log(...)).")
        if self.name == "nbinom":
            some = t.rows(slice(None, None, 1 + len(y) // 10_000))
            links = np.array([[self.start[0], x] for x in np.arange(-5, 5, 0.1)])
            self.start = links[np.argmin(some.weight.T @ self.loss(some, links[None]))].tolist()

    # Rows

    def observed(self, clean: Clean) -> Array:
        """The response in its own units: a number, a share of successes, a time, or a class's code."""
        if self.classes is not None:
            if (codes := places_in(self.classes, values := evaluate(self.response, clean))).min() < 0:
                raise self._refusal(f"has the class {values[codes.argmin()]!r}, which the training rows did not have.")
            return codes
        y = evaluate(self.parts[0], clean, only_numbers=True)
        if self.response.tree[0] == "cbind":
            failures = evaluate(self.parts[1], clean, only_numbers=True)
            if (least := min(y.min(), failures.min())) < 0:
                raise self._refusal(f"has {least:g}, but takes counts of successes and failures.")
            y = y / np.where(y + failures > 0, y + failures, 1)
        if not (holds := self.family.holds(y)).all():
            raise self._refusal(f"has {y[holds.argmin()]:g}, but the {self.name} family takes {self.family.takes}.")
        return np.asarray(y)

    def _events(self, clean: Clean) -> Array:
        values = evaluate(self.parts[1], clean)
        known = np.array([_EVENTS.get(key_of(x), -1) for x in values.categories]) if is_levels(values) else None
        events = values - self.censored if known is None else known[values.codes]
        if not (holds := np.isin(events, (0, 1))).all():
            raise self._refusal(
                f"has the event {values[holds.argmin()]!s}. Use 0 and 1, or a comparison: Surv(time, status == 2)."
            )
        return np.asarray(events, float)

    def weights_in(self, clean: Clean) -> Array:
        """A binomial row counts once for each trial."""
        weight = evaluate(self.needs[-1], clean, True) if self.weights else np.ones(len(next(iter(clean.values()))))
        if (weight < 0).any():
            raise DataError(f"The weights {self.weights!r} cannot be negative, but one is {np.nanmin(weight):g}.")
        is_counted = self.response.tree[0] == "cbind"
        return np.asarray(weight * (sum(np.abs(evaluate(x, clean, True)) for x in self.parts) if is_counted else 1))

    def offset_in(self, clean: Clean, count: int) -> Array:
        return np.asarray(sum((evaluate(x, clean, True) for x in self.offsets), np.zeros(count)) / self.scale)[:, None]

    def targets(self, clean: Clean) -> Targets:
        y, is_timed = self.observed(clean), self.name == "cox"
        y = np.unique(y, return_inverse=True)[1] + 0.0 if is_timed else (y - self.centre) / self.scale
        event = self._events(clean) if is_timed else np.broadcast_to(1.0, y.shape)
        return Targets(y[:, None], event[:, None], self.weights_in(clean)[:, None], self.offset_in(clean, len(y)))

    # From links, of the shape (rows, members, units)

    def loss(self, t: Targets, link: Array) -> Array:
        return np.asarray(self.family.loss(HOST, t, link[..., 0] + t.offset, link, self.parameter))

    def excess(self, t: Targets, link: Array) -> Array:
        """The loss above that of a perfect fit, in the response's units."""
        if self.family.link == "identity":
            return self.loss(t, link) * self.scale ** (2 if self.name == "gaussian" else 1)
        if self.classes is not None:
            return self.loss(t, link)
        y = np.maximum(t.y, 1e-100)
        perfect = np.log(y / np.maximum(1 - y, 1e-100)) if self.name == "binomial" else np.log(y)
        least = self.family.loss(HOST, t, perfect, link, self.parameter)
        return np.asarray(np.maximum(self.loss(t, link) - least, 0))

    def errors(self, t: Targets, link: Array) -> Array:
        """As `family.error` names them."""
        if self.name == "nbinom":
            return np.asarray(self.loss(t, link) + HOST.log_gamma(t.y + 1))
        if self.name == "cox":
            # As if all rows were at risk, so that a small fold compares with a large one.
            shares = (at_risk(t.y, t.weight) + 1e-12) / at_risk(t.y, np.ones_like(t.y))
            return np.asarray(self.loss(t, link) - t.event * np.log(shares))
        return self.loss(t, link) if self.name in _FOR_CLASSES else self.family.error[1] * self.excess(t, link)

    def means(self, link: Array, offset: Array) -> Array:
        """(rows, members, outputs): the response, or each class's probability."""
        eta = link[..., 0] + offset
        if self.name == "multinomial":
            return np.asarray(np.exp(link - HOST.logsumexp(link, -1)[..., None]))
        if self.name in _FOR_CLASSES:
            codes = range(len(self.classes)) if self.classes else [1]
            return np.asarray(
                np.exp(-np.stack([self.loss(Targets(np.full((1, 1), x), 1, 1, offset), link) for x in codes], -1))
            )
        return np.asarray(eta * self.scale + self.centre if self.family.link == "identity" else HOST.exp(eta))[
            ..., None
        ]

    def framed(self, means: Array, index: Any) -> pd.DataFrame:
        return pd.DataFrame(means, index, self.labels or ["risk" if self.name == "cox" else self.response.text])
