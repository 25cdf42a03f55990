"""All that a fit knows: how it is learnt from a frame, and how a file holds it."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ggnet.base import seeds
from ggnet.base.progress import SILENT, verbosity
from ggnet.data.arrays import as_pandas, is_frame
from ggnet.errors import ArgumentTypeError, ShapeError, StateError
from ggnet.fits import recipe
from ggnet.fits.descent import judged_rows, network_links
from ggnet.fits.glm import NUDGE, Glm, fit_glm
from ggnet.fits.intervals import Calibration
from ggnet.fits.judging import FOLDS, Judge, dealt
from ggnet.fits.leaks import warn_of_leaks
from ggnet.fits.options import Settings
from ggnet.fits.ridge import linear_links
from ggnet.graph.tensor import Array
from ggnet.models import Model
from ggnet.models.cloning import clone_model
from ggnet.networks.history import History, record
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.tabular import columns, counts, planning, readers
from ggnet.tabular.design import Design, slices
from ggnet.tabular.ensemble import TableEnsemble
from ggnet.tabular.families import Targets
from ggnet.tabular.notes import Notes
from ggnet.tabular.readers import Clean

WEIGHTS = "(weights)"


def frame_of(data: Any, what: str = "data") -> pd.DataFrame:
    if not is_frame(data):
        hint = " Collect it first." if hasattr(data, "collect") else ""
        raise ArgumentTypeError(f"`{what}` must be a data frame, got a {type(data).__name__}.{hint}")
    return as_pandas(data)


def per_row(frame: pd.DataFrame, values: Any, what: str) -> "pd.Series[Any]":
    """A column by its name, or as many values as there are rows."""
    if isinstance(values, str):
        return columns.column(frame, values)
    if np.shape(values) != (len(frame),):
        raise ShapeError(f"`{what}` must be a column's name or {len(frame)} values, got the shape {np.shape(values)}.")
    if isinstance(values, pd.Series) and values.index.is_unique and set(values.index) == set(frame.index):
        values = values.loc[frame.index]
    return pd.Series(values if isinstance(values, pd.Series) else np.asarray(values)).set_axis(frame.index)


def weighted(data: Any, settings: Settings) -> tuple[pd.DataFrame, Settings]:
    """The frame, with the weights as a column of it."""
    frame = frame_of(data).copy(deep=False)
    if settings.weights is None or isinstance(settings.weights, str):
        return frame, settings
    frame[WEIGHTS] = per_row(frame, settings.weights, "weights")
    return frame, settings._replace(weights=WEIGHTS)


def planned(
    formula: str, frame: pd.DataFrame, settings: Settings, spared: Any = None
) -> tuple[planning.Training, Targets, Notes]:
    notes = Notes({*settings.strict, *(["gaps"] if settings.na_action == "raise" else [])})
    plan = planning.parsed(formula, frame, [spared, WEIGHTS], settings.weights)
    plan[0].name = settings.family
    plan[0].parameter = {"quantile": settings.quantile or 0.5, "tweedie": settings.power or 1.5}.get(settings.family, 0)
    training = planning.learn(formula, frame, plan, settings.kind, settings.na_action, notes)
    targets = training.design.outcome.targets(training.clean)
    warn_of_leaks(training.design, training.table, targets.y[:, 0], notes)
    return training, targets, notes


class Rows(NamedTuple):
    """The training rows."""

    clean: Clean
    labels: Any
    #: One for each case.
    folds: Array
    #: The row of each case, or None if each row is one.
    cases: Array | None

    def to_plain(self) -> tuple[Any, ...]:
        def plain(values: Any) -> Any:
            if not readers.is_levels(values):
                return values
            return values.codes, list(map(columns.plain_level, values.categories)), values.ordered

        parts = [self.labels.get_level_values(level) for level in range(self.labels.nlevels)]
        labels = [(x.name if x.name is None else str(x.name), str(x.dtype), _plain_labels(x)) for x in parts]
        return {name: plain(values) for name, values in self.clean.items()}, labels, self.folds, self.cases

    @classmethod
    def from_plain(cls, clean: Any, labels: Any, folds: Array, cases: Array | None) -> Self:
        count = len(folds) if cases is None else int(cases.reshape(len(folds)).max()) + 1

        def values(plain: Any) -> Any:
            if not isinstance(plain, tuple):
                return np.asarray(plain, float).reshape(count)
            return pd.Categorical.from_codes(plain[0].reshape(count), _index(plain[1]), plain[2])

        parts = [_labels_from(kind, plain).rename(name) for name, kind, plain in labels]
        index = parts[0] if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)
        return cls({name: values(plain) for name, plain in clean.items()}, index[np.arange(count)], folds, cases)


def _index(levels: list[Any]) -> Any:
    return pd.Index(list(map(columns.label_of, levels)))


def _plain_labels(labels: Any) -> Any:
    if labels.dtype.kind in "Mm" or isinstance(labels, pd.PeriodIndex):
        return labels.asi8
    is_numeric = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "if"
    return labels.to_numpy() if is_numeric else list(map(columns.plain_level, labels))


def _labels_from(kind: str, plain: Any) -> Any:
    if kind.startswith("period"):
        return pd.PeriodIndex.from_ordinals(plain, freq=kind[7:-1])
    if kind.startswith(("datetime64", "timedelta64")):
        return pd.Index(plain).astype(kind)
    return pd.Index(plain) if isinstance(plain, np.ndarray) else _index(plain)


def _judge(design: Design, targets: Targets, folds: Array) -> Judge:
    return Judge(design.outcome, targets._replace(weight=targets.weight / targets.weight.mean()), folds)


@dataclass
class Learnt:
    model: Model
    design: Design
    #: The model's own changes if it is trained on.
    history: History
    settings: Settings
    notes: list[str]
    count: int
    glm: Glm | None
    #: None after a save without the data.
    kept: Rows | None
    #: On held-out rows.
    scores: dict[str, float]
    calibration: Calibration | None = None

    @classmethod
    def of(cls, formula: str, frame: pd.DataFrame, settings: Settings, spared: Any = None) -> Self:
        """It trains `settings.model` itself, and keeps an untrained copy for later fits."""
        (design, clean, table, rows, cases), targets, notes = planned(formula, frame, settings, spared)
        if (level := verbosity("dnn", settings.verbose)) and notes.steps:
            print("\n".join(notes.steps), flush=True)
        by_case = counts.by_case(clean, design.outcome, cases)
        judged, answers = (table, targets) if cases is None else (table[cases], design.outcome.targets(by_case))
        folds = dealt(design.outcome, answers, FOLDS, np.random.default_rng(settings.seed))
        judge, glm, untrained = _judge(design, answers, folds), None, copy.deepcopy(settings.model)
        with seeds.using(settings.seed):
            if settings.kind == "glm":
                glm = fit_glm(design, table, targets, judged, judge, notes)
                model = recipe.linear_model(design, glm.weights, settings.backend)
            else:
                train = recipe.train_ensemble if settings.kind == "ensemble" else recipe.train_single
                model = train(design, judged, judge, settings, level)
        set_preprocessor(model, design)
        kept = Rows(clean, frame.index[rows], folds.astype(np.int8), cases)
        self = cls(
            model,
            design,
            model.history or History(),
            settings._replace(model=untrained),
            notes.lines,
            len(rows),
            glm,
            kept,
            {},
        )
        judge, links = judge.rows(held := self.held_rows()), self.fold_links(judged[held])
        self.scores = judge.scores(links)
        if design.outcome.classes is None and design.outcome.name != "cox":
            observed = design.outcome.observed(readers.rows_of(by_case, held))
            predicted = design.means(judge.own(links), judge.targets.offset)[:, 0]
            self.calibration = Calibration.of(observed, predicted, design.outcome.family.growth)
        return self

    # Links, of the shape (rows, members, units)

    def _linear(self, table: Array, weights: Array) -> Array:
        parts = (self.design.inputs(table[rows]) for rows in slices(len(table) or 1, self.design.width))
        return np.concatenate([linear_links(x, weights) for x in parts])

    def links(self, table: Array) -> Array:
        """Their mean is the prediction."""
        return self._linear(table, self.glm.weights) if self.glm else network_links(self.model, self.design, table)

    def fold_links(self, table: Array) -> Array:
        """Member k has not learnt from fold k. A single network is the only member."""
        return self._linear(table, self.glm.by_fold) if self.glm else self.links(table)

    def varied_links(self, table: Array) -> tuple[Array, float]:
        """Members whose squared deviations in any result, summed and times the number, are its variance."""
        if self.glm:
            return self._linear(table, self.glm.neighbours), 1 / (2 * NUDGE**2)
        others = self._other_networks if self.design.members == 1 else []
        return np.hstack([network_links(x, self.design, table) for x in (self.model, *others)]), (FOLDS - 1) / FOLDS

    @functools.cached_property
    def _other_networks(self) -> list[Model]:
        """A single network again, without each of the other folds."""
        clean, judge = self.cases()
        table = self.design.table(clean, len(judge.folds))
        judges = (judge._replace(folds=(judge.folds - fold) % FOLDS) for fold in range(1, FOLDS))
        with seeds.using(self.settings.seed):
            return [recipe.train_single(self.design, table, x, self.fresh_settings(), SILENT) for x in judges]

    # The training rows

    @property
    def rows(self) -> Rows:
        if self.kept is None:
            raise StateError("This fit was saved with data=False, so it does not have its training rows.")
        return self.kept

    def cases(self) -> tuple[Clean, Judge]:
        """What the folds were dealt from."""
        clean = counts.by_case(self.rows.clean, self.design.outcome, self.rows.cases)
        return clean, _judge(self.design, self.design.outcome.targets(clean), self.rows.folds)

    def held_rows(self) -> Array:
        """A sample of the cases that some member has not learnt from."""
        rows = judged_rows(self.design, len(self.rows.folds))
        return rows[self.rows.folds[rows] == 0] if self.settings.kind == "plain" else rows

    def fresh_settings(self) -> Settings:
        return self.settings._replace(model=copy.deepcopy(self.settings.model))

    # Files

    def __getstate__(self) -> dict[str, Any]:
        """As in a file, an untrained copy of the model stands in for a function that made it."""
        if self.settings.model is None or isinstance(self.settings.model, Model):
            return vars(self)
        with seeds.using(self.settings.seed):
            return vars(self) | {"settings": self.settings._replace(model=clone_model(self.model))}

    def to_plain(self, has_data: bool) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)[3:]}
        plain["history"] = self.history.params, self.history.history
        settings = self.settings._asdict() | {"model": self.settings.model is not None}
        return plain | {"settings": settings, "kept": self.kept.to_plain() if has_data and self.kept else None}

    @classmethod
    def from_plain(cls, model: Model, plain: dict[str, Any]) -> Self:
        self, options = cls(model, preprocessor_of(model), **plain), plain["settings"]
        history, logs = History(plain["history"][0]), plain["history"][1]
        for epoch, values in enumerate(zip(*logs.values(), strict=True)):
            record(history, epoch, dict(zip(logs, values, strict=True)))
        with seeds.using(options["seed"]):
            own = {"model": clone_model(model) if options["model"] else None, "backend": "auto"}
        self = replace(
            self,
            history=history,
            settings=Settings().changed("The file", options | own),
            glm=self.glm and Glm(*self.glm),
            kept=self.kept and Rows.from_plain(*self.kept),
            calibration=self.calibration and Calibration(*self.calibration),
        )
        if part := next(self._misfits(), None):
            raise ShapeError(f"The fit's {part} do not go with the rest of it.")
        return self

    def _misfits(self) -> Iterator[str]:
        """The parts of a file that are each well formed, but contradict another."""
        design, kind, history = self.design, self.settings.kind, self.history
        is_ensemble = isinstance(next(iter(self.model.layers), None), TableEnsemble)
        if (kind == "glm") != bool(self.glm) or (kind == "ensemble" and not is_ensemble):
            yield "options"
        needed = ["steps", "batch_size"] * bool(history.epoch) + ["network_share"] * (kind == "ensemble")
        if not all(isinstance(history.params.get(name), int | float) for name in needed) or (
            history.epoch and "val_loss" not in history.history
        ):
            yield "logs"
        if glm := self.glm:
            sides = {x.shape[::2] for x in (glm.weights, glm.by_fold, glm.neighbours) if x.size}
            members = glm.weights.shape[1:2], glm.by_fold.shape[1:2]
            if sides != {(1 + design.width, len(design.outcome.start))} or members != ((1,), (FOLDS,)):
                yield "weights"
            if glm.values.size != 4 * len(glm.terms) or len(set(map(type, glm.terms))) > 1:
                yield "coefficients"
        if (known := self.calibration) and not (known.scores.size and known.levels.size == known.spreads.size > 0):
            yield "intervals"
        if kept := self.kept:
            are_levels = {name: readers.is_levels(values) for name, values in kept.clean.items()}
            were_levels = {name: reader.kind == "levels" for name, reader in design.readers.items()}
            if len(kept.labels) != self.count or are_levels != were_levels:
                yield "training rows"
            if not np.isin(kept.folds, range(FOLDS)).all() or not design.outcome.is_known(kept.clean).all():
                yield "folds and responses"
            self.cases()
