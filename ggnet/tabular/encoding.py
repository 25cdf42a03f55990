"""How a model turns a data frame into its input, and its output back into columns."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ggnet.base.machine import require_memory
from ggnet.errors import DataError
from ggnet.graph.tensor import Array
from ggnet.tabular import columns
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


@dataclass
class Encoding:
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
