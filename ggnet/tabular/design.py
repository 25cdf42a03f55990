"""The `Preprocessor` of `gg.dnn`: from a raw frame to clean values, features, and a network's inputs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ggnet.base.machine import require_memory
from ggnet.data.arrays import as_pandas
from ggnet.errors import ArgumentError, DataError, StateError
from ggnet.graph.tensor import Array
from ggnet.networks.network import Network
from ggnet.networks.preprocessor import frame_in
from ggnet.tabular import readers
from ggnet.tabular.encoding import Scaling, labels_of
from ggnet.tabular.ensemble import FamilyLoss, link_of
from ggnet.tabular.expressions import Expression, evaluate, undefined
from ggnet.tabular.families import Targets
from ggnet.tabular.features import Feature
from ggnet.tabular.notes import Notes
from ggnet.tabular.outcomes import Outcome
from ggnet.tabular.readers import Clean, Reader
from ggnet.tabular.routing import Given

#: A product of features. Each has the codes that get a column, or None to pass as it is.
Block = list[tuple[int, list[int] | None]]

_CHUNK_CELLS = 1 << 18
#: Its square is still a float32.
LARGEST_INPUT = 1e12


def slices(count: int, width: int) -> Iterator[slice]:
    """Runs of rows that take little memory."""
    step = max(_CHUNK_CELLS // max(width, 1), 256)
    return (slice(first, first + step) for first in range(0, count, step))


def packed(targets: Targets, folds: Any = -1) -> Array:
    """As `FamilyLoss` takes them."""
    return np.column_stack([*targets, np.broadcast_to(folds, len(targets.y))]).astype(np.float32)


@dataclass
class Design:
    formula: str
    readers: dict[str, Reader]
    variables: list[Expression]
    #: The places of each term's variables.
    terms: list[tuple[int, ...]]
    has_intercept: bool
    outcome: Outcome
    features: list[Feature]
    blocks: list[Block]
    strict: list[str]
    na_action: str
    scaling: Scaling = Scaling(np.zeros(1), np.ones(1))  # noqa: RUF009
    members: int = 1
    #: The activation that ends a model of the user's own.
    ending: str | None = None
    #: False for another model that is drawn with the same layers, and ends otherwise.
    describes_output: bool = True

    changes_values = True
    response_scaling = None

    def __str__(self) -> str:
        return f"Formula: {self.formula}"

    @property
    def predictors(self) -> list[str]:
        return list(dict.fromkeys(name for x in (*self.variables, *self.outcome.offsets) for name in x.columns))

    @property
    def names(self) -> list[str]:
        """Of the inputs, as R names them."""

        def choices(place: int, codes: list[int] | None) -> list[str]:
            name, labels = self.features[place].name, self.features[place].labels
            return [name] if codes is None else [name + labels[code] for code in codes]

        return [":".join(x) for block in self.blocks for x in itertools.product(*itertools.starmap(choices, block))]

    @property
    def widths(self) -> list[int]:
        return [math.prod(1 if codes is None else len(codes) for _, codes in block) for block in self.blocks]

    @property
    def width(self) -> int:
        """A network needs an input, so a formula with no terms gives one column of zeros."""
        return max(sum(self.widths), 1)

    def table(
        self, clean: Clean, count: int, notes: Notes | None = None, like: tuple[Array, str] | None = None
    ) -> Array:
        """A column per feature. `like` is the table of the same rows, and the one column that has changed since."""
        table = np.empty((count, len(self.features)), order="F") if like is None else like[0].copy("F")
        for variable, own in itertools.groupby(enumerate(self.features), lambda pair: pair[1].variable):
            if like is None or like[1] in self.variables[variable].columns:
                values = evaluate(self.variables[variable], clean)
                if notes and (problem := undefined(self.variables[variable], clean, readers.gaps_in(values))):
                    notes.warn("gaps", f"{problem} Such rows count as gaps.")
                for place, feature in own:
                    table[:, place] = feature.of(values, notes)
        return table

    def inputs(self, table: Array) -> Array:
        """In float64. A level that no training row had is a blend of those that they did have."""

        def part(place: int, codes: list[int] | None) -> Array:
            if codes is None:
                return table[:, place, None]
            given, shares = table[:, place].astype(int), np.array(self.features[place].shares)
            result = np.equal.outer(given, codes).astype(float)
            result[shares[given] == 0] = shares[codes]
            return np.asarray(result)

        def crossed(a: Array, b: Array) -> Array:
            return np.reshape(a[:, :, None] * b[:, None, :], (len(a), a.shape[1] * b.shape[1]))

        parts = [functools.reduce(crossed, itertools.starmap(part, block)) for block in self.blocks]
        return self.scaling.apply(np.hstack(parts) if parts else np.zeros((len(table), 1)))

    def floats(self, table: Array) -> Array:
        """The inputs as a network takes them."""
        require_memory(4 * len(table) * self.width, "The encoded data")
        result = np.empty((len(table), self.width), np.float32)
        for rows in slices(*result.shape):
            result[rows] = self.inputs(table[rows]).clip(-LARGEST_INPUT, LARGEST_INPUT)
        return result

    def links(self, table: Array, run: Callable[[Array], Any]) -> Array:
        """(rows, members, units). `run` gives the network's outputs for its inputs."""
        result = np.empty((len(table), self.members, len(self.outcome.start)))
        for rows in slices(len(table), self.width):
            outputs = np.asarray(run(self.floats(table[rows])), float)
            if self.ending:
                logs = np.log(np.maximum([outputs, 1 - outputs], 1e-30))
                outputs = logs[0] if self.ending == "softmax" else logs[0] - logs[1]
            result[rows] = link_of(outputs, np.array(self.outcome.start), self.members)
        return result

    def loss(self) -> FamilyLoss:
        return FamilyLoss(self.outcome.name, self.outcome.parameter, self.outcome.start, self.members, self.ending)

    def read(self, frame: pd.DataFrame) -> tuple[Array, Array]:
        """The table and the offsets of new rows. A row that gets no prediction has a NaN offset."""
        notes = Notes(self.strict)
        clean = readers.read(self.readers, frame, self.predictors, notes)
        offset = self.outcome.offset_in(clean, len(frame))
        for variable in self.variables if self.na_action == "drop" or "gaps" in self.strict else ():
            if (gaps := readers.gaps_in(evaluate(variable, clean))).any():
                notes.add("gaps", "Gaps", f"{variable.text} (row {frame.index[int(gaps.argmax())]})")
                offset[gaps] = np.nan
        return self.table(clean, len(frame), notes), offset

    def means(self, links: Array, offset: Array) -> Array:
        """(rows, outputs), for the members together."""
        return np.where(np.isnan(offset), np.nan, self.outcome.means(links.mean(1, keepdims=True), offset)[:, 0])

    def answered(self, frame: pd.DataFrame) -> tuple[Clean, Array]:
        """The clean values and the table of the rows that have a response."""
        notes = Notes(self.strict)
        clean = readers.read(self.readers, frame, self.readers, notes)
        if not (is_known := self.outcome.is_known(clean)).any():
            raise DataError(f"No row has a value for {self.outcome.response.text!r}.")
        clean = readers.rows_of(clean, is_known)
        return clean, self.table(clean, int(is_known.sum()), notes)

    # As a model's preprocessor

    def claim(self, model: Network, x: Any, only_warns: bool) -> Any:
        """Arrays count as encoded already."""
        return frame_in(model, x)

    def encode(self, raw: Any, skips_gaps: bool = False) -> Array:
        return self.floats(self.read(as_pandas(raw))[0])

    def examples(self, model: Network, given: Given) -> Given:
        """The arrays for `fit` and `evaluate`."""
        if isinstance(given.x, str) and given.x != self.formula:
            raise StateError(
                f"The model keeps its formula, {self.formula!r:.200}. For another, use the fit's `update`."
            )
        if (frame := frame_in(model, given.x if given.data is None else given.data)) is None:
            return given
        if not isinstance(getattr(model, "loss", None), FamilyLoss) or not self.describes_output:
            return Given(self.encode(frame), given.y, given.sample_weight)
        if given.y is not None or given.sample_weight is not None:
            raise ArgumentError(f"The model finds its response and weights in the frame, by {self.formula!r:.200}.")
        clean, table = self.answered(as_pandas(frame))
        targets = self.outcome.targets(clean)
        return Given(self.floats(table), packed(targets._replace(weight=targets.weight / targets.weight.mean())))

    def answers(self, x: Any) -> bool:
        return self.describes_output

    def answer(self, model: Network, raw: Any, run: Callable[[Any], Any], count: int | None = None) -> pd.DataFrame:
        table, offset = self.read(frame := as_pandas(raw).iloc[:count])
        return self.outcome.framed(self.means(self.links(table, run), offset), frame.index)

    def classes_in(self, answer: pd.DataFrame, choose: Callable[[Array], Array]) -> Any:
        if self.outcome.classes is None:
            raise DataError(f"The model predicts {self.outcome.response.text!r} as a number. Use `predict`.")
        return labels_of(answer, choose, self.outcome.response.text)

    def for_inputs_only(self) -> Self:
        return replace(self, describes_output=False)

    def lent(self, has_same_output: bool) -> Self:
        return self if has_same_output else self.for_inputs_only()

    def to_plain(self) -> dict[str, Any]:
        def plain(expressions: list[Expression]) -> list[Any]:
            return [(x.tree, x.text) for x in expressions]

        outcome = vars(self.outcome) | {
            "response": plain([self.outcome.response]),
            "offsets": plain(self.outcome.offsets),
        }
        return vars(self) | {"variables": plain(self.variables), "outcome": outcome}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        def expressions(pairs: Any) -> list[Expression]:
            return list(itertools.starmap(Expression, pairs))

        self, outcome = cls(**plain), plain["outcome"]
        self.outcome = Outcome(
            **outcome | {"response": expressions(outcome["response"])[0], "offsets": expressions(outcome["offsets"])}
        )
        self.readers = {name: Reader(*fields) for name, fields in self.readers.items()}
        self.variables, self.scaling = expressions(self.variables), Scaling(*self.scaling)
        self.features = list(itertools.starmap(Feature, self.features))
        if max(itertools.chain(*self.terms), default=-1) >= len(self.variables):
            raise DataError("A term has a variable that the formula lacks.")
        return self

    def require_fit(self, shape: Any) -> None:
        """For a model from a file: rows of gaps must find their way to an answer. One alone would broadcast."""
        table, _ = replace(self, strict=[]).read(pd.DataFrame(np.nan, [0, 1], self.predictors))
        if self.describes_output:
            self.means(self.links(table, lambda _: np.full((2, *shape), 0.5)), np.zeros((2, 1)))
