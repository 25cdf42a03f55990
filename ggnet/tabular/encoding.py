"""How a model turns a data frame into its input, and its output back into columns."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ggnet.base.machine import require_memory
from ggnet.base.warning import warn
from ggnet.data.arrays import as_pandas, is_pandas, select
from ggnet.errors import ArgumentTypeError, DataError
from ggnet.graph.tensor import Array
from ggnet.layers.structure import title_of
from ggnet.networks.network import Network
from ggnet.networks.preprocessor import frame_in
from ggnet.networks.runtime import signature_of
from ggnet.tabular import columns
from ggnet.tabular.answers import Answer
from ggnet.tabular.formulas import FUNCTIONS, Factor

_MOST_INPUTS = 1_000_000


class Scaling(NamedTuple):
    centre: Array
    scale: Array

    @classmethod
    def of(cls, values: Array, chosen: Any = True, weights: Any = None) -> Self:
        """Mean 0 and variance 1 for the `chosen` columns. A constant one is only centred."""
        centre = np.average(values, 0, weights)
        deviation = np.sqrt(np.average((values - centre) ** 2, 0, weights))
        varies = deviation > 1e-12 * np.abs(centre)
        return cls(np.where(chosen, centre, 0), np.where(varies & chosen, deviation, 1))

    @property
    def key(self) -> bytes:
        return self.centre.tobytes() + self.scale.tobytes()

    def apply(self, values: Array) -> Array:
        return np.asarray((values - self.centre) / self.scale)

    def undo(self, values: Any) -> Any:
        return values * self.scale + self.centre


def probabilities(y: Array, from_logits: bool) -> Array:
    """One column per class, even from a single unit."""
    if y.shape[1] == 1:
        y = np.hstack([0 * y if from_logits else 1 - y, y])
    return np.exp(y - np.logaddexp.reduce(y, 1, keepdims=True)) if from_logits else y


def _in_place(values: Any, places: Array, frame: pd.DataFrame) -> Any:
    """By position, because an index may repeat."""
    return values.set_axis(places).reindex(range(len(frame))).set_axis(frame.index)


def labels_of(answer: pd.DataFrame, choose: Callable[[Array], Array], name: str | None) -> Any:
    """The labels of the columns that `choose` picks, for the rows that have an answer."""
    places = np.flatnonzero(answer.notna().any(axis=1))
    chosen = choose(answer.iloc[places].to_numpy())
    labels = pd.Series(answer.columns[chosen] if answer.shape[1] > 1 else chosen, name=name)
    # Integers and booleans need a nullable type to stay what they are beside a missing label.
    has_gaps = len(places) < len(answer) and labels.dtype.kind in "bi"
    return _in_place(labels.convert_dtypes() if has_gaps else labels, places, answer)


@dataclass
class Encoding:
    """The `Preprocessor` of tables."""

    #: As it was given, to show and to recognise. It is not parsed again.
    formula: str | None
    terms: list[tuple[Factor, ...]]
    #: The categories of each factor that has them.
    levels: dict[Factor, list[Any]]
    #: None for a frame of plain numbers, which the model takes as an array with named columns.
    scaling: Scaling | None = None
    responses: Sequence[Factor] = ()
    classes: list[Any] | None = None
    from_logits: bool = False
    response_scaling: Scaling | None = None
    #: False from a change to the model's last layers until the next fit.
    describes_output: bool = True
    #: True if it came from another model, or only names the columns. Arrays then count as encoded already.
    takes_arrays: bool = False

    @classmethod
    def learn(cls, frame: pd.DataFrame, formula: str | None, terms: list[tuple[Factor, ...]]) -> Self:
        found = {factor: columns.levels_of(frame, factor) for factor in dict.fromkeys(itertools.chain(*terms))}
        self = cls(formula, terms, {factor: levels for factor, levels in found.items() if levels is not None})
        if self.width > _MOST_INPUTS:
            width, widest = max(zip(self._widths, terms, strict=True))
            raise DataError(
                f"The columns would be encoded as {self.width:,} numbers per row, and the limit is {_MOST_INPUTS:,}. "
                f"The term {':'.join(map(str, widest))} takes {width:,}. Leave it out, or merge rare levels."
            )
        for factor, levels in self.levels.items():
            columns.warn_of_near_twins(factor, levels)
        has_numbers = [any(found[factor] is None for factor in term) for term in terms]
        self.scaling = Scaling.of(self.inputs(frame), np.repeat(has_numbers, self._widths))
        return self

    def __str__(self) -> str:
        return f"Formula: {self.formula}" if self.formula else f"Columns: {', '.join(self.predictors)}"

    @property
    def changes_values(self) -> bool:
        return self.scaling is not None

    def claim(self, model: Network, x: Any, only_warns: bool) -> Any:
        """An array must not skip the encoding in silence."""
        if (frame := frame_in(model, x)) is None and self.changes_values and not self.takes_arrays:
            wanted = (
                f"{title_of(model)} was fitted on a data frame, so it needs one with the columns "
                f"{', '.join(self.predictors)}. Got {type(x).__name__}"
            )
            if not only_warns:
                raise ArgumentTypeError(f"{wanted}.")
            warn(f"{wanted}, which is taken as encoded already, and gives the network's own output.")
        return frame

    def _complete(self, frame: pd.DataFrame) -> Array:
        return np.flatnonzero(~columns.is_missing(frame, self.predictors).any(1))

    def encode(self, raw: Any, skips_gaps: bool = False) -> Any:
        if not skips_gaps:
            only_names = self.takes_arrays and not self.changes_values
            return select(raw, self.predictors) if only_names else self.inputs(as_pandas(raw))
        if not (places := self._complete(frame := as_pandas(raw))).size:
            raise DataError(f"`x` has no row with a value in all of {', '.join(self.predictors)}.")
        return self.inputs(frame.iloc[places])

    def answers(self, x: Any) -> bool:
        return (self.describes_output or not self.takes_arrays) and (self.changes_values or is_pandas(x))

    def answer(self, model: Network, raw: Any, run: Callable[[Any], Any], count: int | None = None) -> Any:
        places = self._complete(frame := as_pandas(raw).iloc[:count])
        none: Any = () if places.size else (0, *signature_of(model).output_specs[0].shape[1:])
        y = run(self.inputs(frame.iloc[places])) if places.size else np.zeros(none, np.float32)
        answer = _in_place(self.outputs(y), places, frame)
        return answer if self.changes_values else Answer(answer)

    def classes_in(self, answer: Any, choose: Callable[[Array], Array]) -> Any:
        return labels_of(answer, choose, str(self.responses[0]) if len(self.responses) == 1 else None)

    def lent(self, has_same_output: bool) -> Self:
        return replace(self if has_same_output and self.changes_values else self.for_inputs_only(), takes_arrays=True)

    def for_inputs_only(self) -> Self:
        return replace(self, classes=None, response_scaling=None, describes_output=False)

    @property
    def labels(self) -> list[Any]:
        return list(map(columns.label_of, self.classes or []))

    @property
    def predictors(self) -> list[str]:
        return list(dict.fromkeys(factor.column for term in self.terms for factor in term))

    @property
    def _widths(self) -> list[int]:
        return [math.prod(len(self.levels.get(factor, [0])) for factor in term) for term in self.terms]

    @property
    def width(self) -> int:
        return sum(self._widths)

    def inputs(self, frame: pd.DataFrame) -> Array:
        """One column per number and per category; an interaction is the product. No value may be missing."""
        require_memory(32 * len(frame) * self.width, "The encoded data")

        @functools.cache
        def block(factor: Factor) -> Array:
            if factor not in self.levels:
                return columns.numbers_of(frame, factor)[:, None]
            levels = self.levels[factor]
            return np.equal.outer(columns.codes(frame, factor, levels), np.arange(len(levels))).astype(float)

        def crossed(a: Array, b: Array) -> Array:
            return np.reshape(a[:, :, None] * b[:, None, :], (len(frame), -1))

        values = np.hstack([functools.reduce(crossed, map(block, term)) for term in self.terms])
        return values if self.scaling is None else self.scaling.apply(values)

    def targets(self, frame: pd.DataFrame) -> Array:
        """Class numbers, or scaled responses."""
        if self.classes is not None:
            return columns.codes(frame, self.responses[0], self.classes)
        values = np.column_stack([columns.numbers_of(frame, factor) for factor in self.responses])
        return values if self.response_scaling is None else self.response_scaling.apply(values)

    def outputs(self, y: Array) -> pd.DataFrame:
        """A probability per class, or each response in its own units."""
        y = y.reshape(len(y), int(np.prod(y.shape[1:])))
        if self.classes is None:
            names = (
                list(map(str, self.responses)) if self.describes_output and len(self.responses) == y.shape[1] else None
            )
            return pd.DataFrame(y if self.response_scaling is None else self.response_scaling.undo(y), columns=names)
        return pd.DataFrame(probabilities(y, self.from_logits), columns=self.labels)

    def to_plain(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name != "takes_arrays" or value}
        return plain | {"levels": list(self.levels.items())}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        def factor(parts: Any) -> Factor:
            if not set(parts[1]) <= {*FUNCTIONS, "C"}:
                raise ValueError(f"Unknown functions {parts[1]}.")
            return Factor(*parts)

        self = cls(**plain)
        self.terms = [tuple(map(factor, term)) for term in self.terms]
        self.levels = {factor(key): levels for key, levels in plain["levels"]}
        self.responses = list(map(factor, self.responses))
        self.scaling, self.response_scaling = (x and Scaling(*x) for x in (self.scaling, self.response_scaling))
        for scaling, count in ((self.scaling, self.width), (self.response_scaling, len(self.responses))):
            if scaling and not (scaling.centre.shape == scaling.scale.shape == (count,) and scaling.scale.all()):
                raise ValueError(f"A scaling does not fit its {count} columns.")
        if not (self.terms and all(self.terms) and all(self.levels.values()) and (self.responses or not self.classes)):
            raise ValueError("The encoding lacks terms, levels or a response.")
        return self

    def require_fit(self, shape: Any) -> None:
        """For a model from a file, whose output has rows of this shape."""
        if self.classes is not None and max(math.prod(shape), 2) != len(self.classes):
            raise ValueError(f"The encoding has {len(self.classes)} classes, but the model gives {shape}.")
        if self.response_scaling and math.prod(shape) != len(self.responses):
            raise ValueError(f"The encoding has {len(self.responses)} responses, but the model gives {shape}.")
