"""What a fit has learnt about each column: importance, average effects and partial dependence."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ggnet.base import names
from ggnet.errors import ArgumentError
from ggnet.fits.learnt import Learnt
from ggnet.graph.tensor import Array
from ggnet.tabular.expressions import Expression, evaluate, has_all
from ggnet.tabular.planning import sampled
from ggnet.tabular.readers import gaps_in, is_levels, rows_of

_MOST_ROWS, _MOST_LEVELS = 5_000, 20


def _columns(learnt: Learnt) -> list[str]:
    return list(dict.fromkeys(name for variable in learnt.design.variables for name in variable.columns))


def importance(learnt: Learnt, repeats: int | None) -> pd.DataFrame:
    design, held, (cases, judge) = learnt.design, learnt.held_rows(), learnt.cases()
    rows = held[sampled(len(held), _MOST_ROWS)]
    repeats = repeats or min(-(-_MOST_ROWS // len(rows)), 20)
    clean, judge = rows_of(cases, again := np.tile(rows, repeats)), judge.rows(rows)
    table, generator = design.table(clean, len(again)), np.random.default_rng(learnt.settings.seed)
    before, found = judge.errors(learnt.fold_links(table[: len(rows)])), {}
    for name in _columns(learnt):
        shuffled = cases[name][np.concatenate([generator.permutation(rows) for _ in range(repeats)])]
        links = learnt.fold_links(design.table(clean | {name: shuffled}, len(again), like=(table, name)))
        rises = np.mean([judge.errors(part) for part in np.split(links, repeats)], 0) - before
        found[name] = rises.sum(), rises.std() * np.sqrt(len(rows))
    frame = pd.DataFrame(found.values(), pd.Index(found, name="column"), ["importance", "std_error"])
    return frame.sort_values("importance", ascending=False, kind="stable")


class _Probe:
    """Predicts some training rows, with one column changed."""

    def __init__(self, learnt: Learnt) -> None:
        self.learnt, self.design, outcome = learnt, learnt.design, learnt.design.outcome
        rows = sampled(learnt.count, max(_MOST_ROWS // len(outcome.start), 100))
        self.clean, self.count = rows_of(learnt.rows.clean, rows), len(rows)
        self._table, self._offset = self.design.table(self.clean, len(rows)), outcome.offset_in(self.clean, len(rows))
        self._weights = outcome.weights_in(self.clean)
        #: Of two classes, the first adds nothing.
        self._outputs = slice(1 if len(outcome.labels) == 2 else 0, None)

    def means(self, name: str, values: Any) -> Array:
        """(rows, 1 + members, outputs): the prediction, and then its variations."""
        table = self.design.table(self.clean | {name: values}, self.count, like=(self._table, name))
        varied, self._factor = self.learnt.varied_links(table)
        links = varied if self.design.members > 1 else self.learnt.links(table)
        links = np.hstack([links.mean(1, keepdims=True), varied])
        return self.design.outcome.means(links, self._offset)[..., self._outputs]

    def at(self, name: str, value: Any) -> Array:
        like = self.clean[name]
        if is_levels(like):
            return self.means(name, pd.Categorical.from_codes(np.full(self.count, value), dtype=like.dtype))
        parts = {x.part for x in self.design.features if self.design.variables[x.variable].text == name}
        if cycle := 7 if "weekday" in parts else int("hour sin" in parts):
            # Each row keeps its weekday and hour, or a few dates would pick those at random.
            value = value + np.nan_to_num((like - value + cycle / 2) % cycle - cycle / 2)
        return self.means(name, np.full(self.count, value))

    def averaged(self, values: Array, rows: Any = slice(None)) -> Iterator[dict[str, Any]]:
        """A record for each output."""
        values, weights, labels = values[rows], self._weights[rows], self.design.outcome.labels
        means = np.average(values, 0, weights)
        errors = np.sqrt(self._factor * np.sum((means[1:] - means[1:].mean(0)) ** 2, 0))
        spreads = np.sqrt(np.average((values[:, 0] - means[0]) ** 2, 0, weights))
        for place, (estimate, error, spread) in enumerate(zip(means[0], errors, spreads, strict=True)):
            record = {"estimate": estimate, "std_error": error, "spread": spread}
            yield record | ({"class": labels[place]} if len(labels) > 2 else {})

    def _variables(self, name: str) -> list[Expression]:
        return [x for x in self.design.variables if name in x.columns]

    def _is_defined(self, name: str, values: Array) -> Array:
        return has_all(self._variables(name), self.clean | {name: values})

    def levels(self, name: str) -> list[tuple[Any, Any]] | None:
        """The commonest values, each with its label; None for a column that has a slope."""
        values, design = self.learnt.rows.clean[name], self.design
        known = values[~gaps_in(values)]
        distinct, counts = np.unique(known.codes if is_levels(values) else known, return_counts=True)
        own = self._variables(name)
        if is_stepped := not is_levels(values) and all(x.jumps and x.columns == [name] for x in own):
            # Of the values that the terms cannot tell apart, the first stands for all.
            found = [evaluate(x, {name: distinct}) for x in own]
            keys = np.column_stack([x.codes if is_levels(x) else x for x in found])
            firsts = np.sort(np.unique(keys, axis=0, return_index=True)[1])
            distinct, counts = distinct[firsts], np.add.reduceat(counts, firsts)
        is_factor = any(
            x.part in ("level", "rank") and name in design.variables[x.variable].columns for x in design.features
        )
        if not (is_levels(values) or (is_stepped and is_factor) or len(distinct) <= (_MOST_LEVELS if is_factor else 2)):
            return None
        chosen = distinct[np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])]
        labels = values.categories[chosen] if is_levels(values) else design.readers[name].restored(chosen)
        return list(zip(chosen, labels, strict=True))

    def slopes(self, name: str) -> tuple[Array, Array]:
        """Each row's slope, and which rows have one."""
        x, jumps = self.clean[name], any(variable.jumps for variable in self._variables(name))
        # A network is rough at a small scale.
        size = 0.5 if jumps else 1e-5 if self.learnt.glm else 0.1
        step, is_known = size * np.nanstd(self.learnt.rows.clean[name]), ~np.isnan(x) & self._is_defined(name, x)
        low, high = x - step, x + step
        if self.design.readers[name].kind == "date":
            low, high = x - 7 * np.ceil(step / 7), x + 7 * np.ceil(step / 7)
        elif size > 1e-5 and len(seen := np.unique(x[is_known])) > 1:
            low, high = np.where(is_known, np.clip([low, high], seen[0], seen[-1]), [low, high])
        is_known &= self._is_defined(name, low) & self._is_defined(name, high)
        return (self.means(name, high) - self.means(name, low)) / (high - low)[:, None, None], is_known


def _shown(label: Any) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)


def effects(learnt: Learnt) -> pd.DataFrame:
    probe, records = _Probe(learnt), []
    for name in _columns(learnt):
        if (levels := probe.levels(name)) is None:
            slopes, is_known = probe.slopes(name)
            found = probe.averaged(slopes, is_known) if is_known.any() else ()
            records += [{"column": name, **x, "contrast": "slope"} for x in found]
            continue
        (first, reference), *others = levels
        base = probe.at(name, first)
        for value, label in others:
            contrast = f"{_shown(label)} - {_shown(reference)}"
            records += [
                {"column": name, **x, "contrast": contrast} for x in probe.averaged(probe.at(name, value) - base)
            ]
    known = ["column", "estimate", "std_error", "spread", "contrast"] + ["class"] * (
        len(learnt.design.outcome.labels) > 2
    )
    return pd.DataFrame(records, columns=known).set_index("column")


class Partial(pd.DataFrame):
    """The mean prediction with one column held at each value of the index. `spread` is its deviation among the rows."""

    def plot(self) -> Any:  # type: ignore[override]
        """A matplotlib figure, with two standard errors to each side."""
        from ggnet.fits import figures

        return figures.partial(self, self.attrs["response"], self.attrs["is_discrete"], self.attrs["is_probability"])


def partial(learnt: Learnt, name: str, points: int) -> Partial:
    if name not in (known := _columns(learnt)):
        raise ArgumentError(f"The fit has no predictor {name!r}. {names.suggest(name, known)}")
    probe, outcome = _Probe(learnt), learnt.design.outcome
    grid = levels = probe.levels(name)
    if grid is None:
        values = learnt.rows.clean[name]
        chosen = np.unique(np.nanquantile(values, np.linspace(0.01, 0.99, points), method="nearest"))
        grid = list(zip(chosen, learnt.design.readers[name].restored(chosen), strict=True))
    found = [(label, record) for value, label in grid for record in probe.averaged(probe.at(name, value))]
    frame = Partial([record for _, record in found], pd.Index([label for label, _ in found], name=name))
    response = "relative risk" if outcome.name == "cox" else outcome.response.text
    if outcome.labels:
        response = f"probability of {response}" + (f" = {outcome.labels[1]}" if len(outcome.labels) == 2 else "")
    frame.attrs = {"response": response, "is_discrete": levels is not None, "is_probability": bool(outcome.labels)}
    return frame
