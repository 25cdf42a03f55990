"""A column as tensors, and a formula's calls on such columns. It mirrors `expressions`, for exports."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ggnet import ops
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.tabular import columns
from ggnet.tabular.expressions import COMPARISONS, Expression, Tree, evaluate, numbers, value_of
from ggnet.tabular.readers import is_levels

#: Stands for every level that the training rows did not have.
OTHER = "\0other"
_BY_NAME = {
    **{name: name for name in "abs cos exp log10 log1p log2 sin sqrt square tan tanh floor trunc".split()},
    "ceiling": "ceil", "Add": "add", "Mult": "multiply", "Div": "divide", "Pow": "power", "Mod": "mod",
    "FloorDiv": "floor_divide", "USub": "negative", "UAdd": "copy", "pmin": "minimum", "pmax": "maximum",
    "And": "minimum", "Or": "maximum", "Not": "logical_not",
    "Sub": "subtract", "Eq": "equal", "NotEq": "not_equal", "Lt": "less", "LtE": "less_equal", "Gt": "greater",
    "GtE": "greater_equal",
}  # fmt: skip


def is_gap(x: Tensor) -> Tensor:
    return f.logical_not(f.abs(x) < math.inf)


def nan_where(condition: Tensor, x: Any) -> Tensor:
    return f.where(condition, math.nan, x)


class Number(NamedTuple):
    """The sum of two floats. The second keeps what a float32 would lose of a date or a coordinate."""

    near: Tensor
    rest: Any = 0.0

    @classmethod
    def of(cls, near: Tensor, rest: Any = 0.0) -> "Number":
        return cls(nan_where(is_gap(near), near), rest)

    def number(self) -> "Number":
        return self

    def gaps(self) -> Tensor:
        return is_gap(self.near)

    def minus(self, value: float) -> Tensor:
        return f.add(self.near - float(near := np.float32(value)), self.rest - (value - float(near)))

    def fraction(self) -> Tensor:
        """Whole numbers may be left in it."""
        return f.add(self.near - f.floor(self.near), self.rest)

    def whole(self) -> Tensor:
        return f.add(f.floor(self.near), f.floor(self.fraction()))

    def share_of(self, period: float) -> Tensor:
        """As `fraction`, of so many periods. The period goes in two parts, of which the first leaves no error."""
        count, first = f.floor(self.near / period), round(period)
        return f.divide(self.near - count * first - count * (period - first) + self.rest, period)

    def beyond(self, values: Any) -> Tensor:
        """Its differences from each of these, as far as their signs go. One float counts as the nearest to a value."""
        near = (values := np.ravel(np.array(values, float))).astype(np.float32)
        if isinstance(self.rest, Tensor):
            return f.add(self.near[:, None] - near, self.rest[:, None] - (values - near))
        if len(set(near)) < len(set(values)):
            raise ValueError("A float cannot tell the values apart.")
        return f.subtract(self.near[:, None], near)

    def coded(self, levels: Any) -> "Coded":
        # A gap stands in for no level at all.
        matches = f.equal(self.beyond(levels or [math.nan]), 0)
        codes = f.where(f.any(matches, 1), f.argmax(matches, 1) * 1.0, len(levels))
        return Coded.of(nan_where(self.gaps(), codes), levels)


class Coded(NamedTuple):
    """Places among the `values`, of which one is a gap."""

    codes: Tensor
    values: Any

    @classmethod
    def of(cls, given: Tensor, levels: Sequence[Any]) -> "Coded":
        count = len(levels)
        codes = f.where((given >= 0) & (given < count) & f.equal(given, f.floor(given)), given, count)
        labels = pd.Index([*map(columns.label_of, levels), OTHER], dtype=object)
        values = pd.Categorical.from_codes([*range(count + 1), -1], labels)
        return cls(f.where(is_gap(given) | f.equal(given, -1), count + 1, codes), values)

    def coded(self, levels: Any) -> "Coded":
        return self

    def looked_up(self, function: Callable[[Any], Any]) -> Tensor:
        return f.take(np.asarray(function(self.values), float), self.codes)

    def number(self) -> Number:
        return Number(self.looked_up(numbers))

    def gaps(self) -> Tensor:
        return self.looked_up(pd.isna)


def _plain(value: Any) -> Any:
    return value.number().minus(0) if isinstance(value, Number | Coded) else value


def _chosen(test: Tensor, *sides: Any) -> Any:
    if not any(isinstance(x, Coded | str) for x in sides):
        return Number(nan_where(is_gap(test), f.where(test, *map(_plain, sides))))
    yes, no = (x if isinstance(x, Coded) else Coded(f.zeros(()), [x]) for x in sides)
    codes = f.where(test, yes.codes + 1, no.codes + 1 + len(yes.values))
    return Coded(f.where(is_gap(test), 0, codes), pd.Categorical(np.array([None, *yes.values, *no.values], object)))


def _polynomials(x: Number, steps: Sequence[Sequence[float]]) -> list[Number]:
    found: list[Any] = [0.0, 1 / steps[0][1]]
    for (_, before), (centre, norm) in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        found.append((x.minus(centre) * found[-1] - before * found[-2]) / norm)
    return list(map(Number, found[2:]))


def _on_numbers(name: str, x: Any, *others: Any) -> Any:
    if name in ("I", "relevel", "factor", "ordered"):
        is_limited = name in ("factor", "ordered") and others[0] is not None
        return Number(nan_where(f.logical_not(_on_numbers("In", x, *others).near), x.near)) if is_limited else x
    if name == "In":
        return Number(f.any(f.equal(x.beyond(others[0]), 0), 1) * 1.0)
    if name == "is.na":
        return Number(x.gaps() * 1.0)
    if name == "cut":
        labels = pd.cut([], breaks := others[0]).categories
        codes = f.sum(x.beyond(breaks) > 0, 1)
        return Coded(codes, pd.Categorical.from_codes([-1, *range(len(labels)), -1], labels))
    if name == "ifelse":
        return _chosen(_plain(x), *others)
    if name == "Polynomials":
        return _polynomials(x.number(), others[1])
    if name == "Powers":
        return [Number(_plain(x) ** power) for power in range(1, others[0] + 1)]
    if name == "Sub" and isinstance(x, Number) and not isinstance(others[0], Number | Coded):
        return Number(x.minus(others[0]))
    if name == "Sub" and isinstance(x, Number) and isinstance(others[0], Number):
        return Number(x.near - others[0].near + (x.rest - others[0].rest))
    first, *rest = given = list(map(_plain, (x, *others)))
    if name in COMPARISONS and isinstance(x, Number) and isinstance(others[0], int | float):
        given = [x.beyond(others[0])[:, 0], 0]
    elif name in COMPARISONS:
        given = [_on_numbers("Sub", x, *others).near, 0]
    if name == "log":
        return Number.of(f.log(first) / f.log(rest[0] if rest else math.e))
    if name == "round":
        return Number(ops.round(first, int(rest[0])))
    gaps = functools.reduce(f.add, (is_gap(one) for one in given if isinstance(one, Tensor)))
    return Number.of(nan_where(gaps, getattr(ops, _BY_NAME[name])(*given) * 1.0))


def computed(tree: Tree, values: dict[str, Any]) -> Any:
    """A `Number`, a `Coded`, a list of numbers for a matrix, or a constant."""
    name, *parts = tree
    if name == "column":
        return values[parts[0]]
    if not (used := (expression := Expression(tree, name)).columns):
        return value_of(tree, {})
    if len(used) == 1 and isinstance(source := values[used[0]], Coded):
        # Whatever follows from one column of levels is a table, which the host works out.
        result = evaluate(expression, {used[0]: source.values})
        return source._replace(values=result) if is_levels(result) else Number(source.looked_up(lambda _: result))
    return _on_numbers(name, *(computed(part, values) for part in parts))
