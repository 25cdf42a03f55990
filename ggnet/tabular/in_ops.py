"""What a table's preprocessor does on the host, written in ops, so that an export takes the raw columns."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ggnet.base.warning import warn
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.tensor import Tensor, constant
from ggnet.tabular.column_ops import Coded, Number, computed, is_gap, nan_where
from ggnet.tabular.design import LARGEST_INPUT, Block, Design
from ggnet.tabular.encoding import Encoding, Scaling
from ggnet.tabular.ensemble import link_of
from ggnet.tabular.expressions import COMPARISONS, ROUNDING, Expression, Tree, nodes_of
from ggnet.tabular.families import GRAPH, Targets
from ggnet.tabular.features import DAYS_IN_YEAR, Feature
from ggnet.tabular.formulas import Factor

#: From a network's inputs to its outputs.
Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]
#: From 0, where a float holds a value to 1e-5 of its spread.
_MOST_SPREADS = 100


class Column(NamedTuple):
    """A "number" or a "date", in days since 1970, comes as two floats to add up. NaN is a gap.

    "text" comes as a level's place among the `levels`. -1 or NaN is a gap, and any other number a new level.
    """

    name: str
    kind: str
    levels: Sequence[Any] = ()
    #: Whether a level may come in another case, or with spaces around it.
    folds: bool = False


def named(name: str, values: Any) -> Tensor:
    """A constant whose array gets this name in an export."""
    return constant(values).on((), name=name)


def _column(name: str, levels: Sequence[Any], folds: bool) -> Column:
    """Levels that are numbers come as themselves, if a float can tell them apart."""
    are_numbers = all(isinstance(x, int | float) for x in levels) and len(set(np.array(levels, np.float32))) == len(
        set(levels)
    )
    return Column(name, "number") if are_numbers else Column(name, "text", list(dict.fromkeys(levels)), folds)


class Table:
    columns: list[Column]
    #: Of the output, and of its columns.
    name: str
    outputs: list[str]
    classes: list[Any]

    def answer(self, raw: Sequence[Sequence[Tensor]], run: Run) -> Tensor:
        """What `predict` gives, as a matrix. `raw` has the vectors of each column."""
        return self._answer(self._values(raw), run)

    def _values(self, raw: Sequence[Sequence[Tensor]]) -> dict[str, Any]:
        pairs = zip(self.columns, raw, strict=True)
        return {x.name: Coded.of(parts[0], x.levels) if x.levels else Number.of(*parts) for x, parts in pairs}

    def _answer(self, values: dict[str, Any], run: Run) -> Tensor:
        raise NotImplementedError


def _crossed(a: Tensor, b: Tensor) -> Tensor:
    return f.reshape(a[:, :, None] * b[:, None, :], (a.shape[0], -1))


def _scaled(blocks: Sequence[tuple[Tensor, float]], scaling: Scaling | None) -> Tensor:
    """Each block has had a number taken off, so that a year or the like keeps its digits."""
    x = f.concatenate([block for block, _ in blocks], 1)
    taken = np.concatenate([np.full(block.shape[1], number) for block, number in blocks])
    centre, scale = scaling or (0, np.ones(1))
    return f.divide(x - named("centre", centre - taken), named("spread", scale))


class EncodedTable(Table):
    """That of `model.fit` with a frame. A gap, or a level that it has not seen, gives NaN."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        levels = {factor.column: levels for factor, levels in encoding.levels.items()}
        self.columns = [_column(name, levels.get(name, ()), False) for name in encoding.predictors]
        self.classes = encoding.labels
        has_names = encoding.describes_output and encoding.responses
        self.outputs = list(map(str, encoding.labels or encoding.responses)) if has_names else []
        self.name = str(encoding.responses[0]) if has_names and len(encoding.responses) == 1 else "output"

    def input_names(self) -> list[str]:
        """Of the columns that `on_encoded` takes."""

        def choices(factor: Factor) -> list[str]:
            levels = self.encoding.levels.get(factor)
            return [str(factor)] if levels is None else [f"({factor} == {level!r})" for level in levels]

        return [" * ".join(parts) for term in self.encoding.terms for parts in itertools.product(*map(choices, term))]

    def on_encoded(self, x: Tensor, run: Run) -> Tensor:
        if scaling := self.encoding.scaling:
            centre, scale = (np.reshape(part, x.shape[1:]) for part in scaling)
            # A column such as a year is far from 0 for its spread, so one float is too coarse for its centre.
            with trace.scoped("columns"):
                x = x - named("centre", centre) - named("centre_rest", centre - centre.astype(np.float32))
                x = x / named("spread", scale)
        (y,) = run([x])
        with trace.scoped("responses"):
            return self._responses(y)

    def _responses(self, y: Tensor) -> Tensor:
        y, encoding = f.reshape(y, (y.shape[0], -1)), self.encoding
        if encoding.classes is None:
            scaling = encoding.response_scaling
            return y if scaling is None else f.add(y * named("spread", scaling.scale), named("centre", scaling.centre))
        if y.shape[1] == 1:
            y = f.concatenate([0 * y if encoding.from_logits else 1 - y, y], 1)
        return f.softmax(y) if encoding.from_logits else y

    def _answer(self, values: dict[str, Any], run: Run) -> Tensor:
        encoding, gaps, blocks = self.encoding, [], list[tuple[Tensor, float]]()

        def block(factor: Factor, taken: float) -> Tensor:
            if (levels := encoding.levels.get(factor)) is not None:
                codes = (
                    values[factor.column]
                    .coded(levels)
                    .looked_up(lambda x: pd.Index(levels, dtype=object).get_indexer(x))
                )
                gaps.append(codes < 0)
                return f.one_hot(codes, len(levels))
            tree: Any = "column", factor.column
            for name in reversed(factor.functions):
                tree = name, tree
            gaps.append(is_gap(x := computed(tree, values).minus(taken)))
            return f.expand_dims(f.where(gaps[-1], 0, x), 1)

        for term in encoding.terms:
            is_plain = len(term) == 1 and term[0] not in encoding.levels
            place = sum(x.shape[1] for x, _ in blocks)
            taken = float(encoding.scaling.centre[place]) if is_plain and encoding.scaling else 0
            blocks.append((functools.reduce(_crossed, (block(factor, taken) for factor in term)), taken))
        y = self._responses(run([_scaled(blocks, encoding.scaling)])[0])
        return nan_where(functools.reduce(f.add, gaps)[:, None], y)


class DesignTable(Table):
    """That of `gg.dnn`."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.columns = [self._column(name) for name in design.predictors] or [Column("rows", "number")]
        self.outputs = list(map(str, design.outcome.framed(np.zeros((0, len(design.outcome.labels) or 1)), None)))
        self.classes = design.outcome.labels
        self.name = design.outcome.response.text if design.describes_output else "output"

    def _column(self, name: str) -> Column:
        design = self.design
        if (reader := design.readers[name]).kind != "levels":
            return Column(name, "date" if reader.kind == "date" else "number")

        def is_passed(tree: Tree) -> bool:
            """Whether the values are the column's own."""
            parts = tree[2:] if tree[0] == "ifelse" else tree[1:2] * (tree[0] in ("I", "factor", "ordered", "relevel"))
            return tree == ("column", name) or any(map(is_passed, parts))

        def levels() -> Iterator[Any]:
            for place, variable in enumerate([*design.variables, *design.outcome.offsets]):
                for node in nodes_of(variable.tree):
                    if node[0] in (*COMPARISONS, "In") and is_passed(node[1]):
                        yield from (x[1] for x in nodes_of(node[2]) if x[0] == "value" and isinstance(x[1], str))
                for feature in design.features if is_passed(variable.tree) else ():
                    yield from [*(feature.levels or ()), *(feature.rare or ())] * (feature.variable == place)

        return _column(name, list(levels()), True)

    def problems(self, has_doubles: bool) -> Iterator[str]:
        design, zeros = self.design, f.zeros((2,))
        values = self._values([[zeros] * (1 + (has_doubles or x.kind == "date")) for x in self.columns])
        for place, term in enumerate((*design.variables, *design.outcome.offsets)):
            kinds = [
                design.readers[x[1]].kind if x[0] == "column" else ""
                for node in nodes_of(term.tree)
                if node[0] in COMPARISONS
                for x in node[1:]
            ]
            try:
                if ("levels", "levels") in zip(kinds[::2], kinds[1::2], strict=True):
                    raise ValueError("Their levels are not known.")
                if not isinstance(value := computed(term.tree, values), int | float):
                    for feature in (x for x in design.features if x.variable == place):
                        self._feature(feature, value)
            except (AttributeError, KeyError, TypeError, ValueError):
                yield f"The term {term.text} cannot be written in ops on floats. Make it a column of the frame."

    def rough_terms(self) -> Iterator[str]:
        """Those that round, or that vary so little for their size that a float's error shows."""
        design, first = self.design, np.cumsum([0, *self.design.widths])
        sizes = np.broadcast_to(np.abs(design.scaling.centre / design.scaling.scale), design.width)
        for block, start, end in zip(design.blocks, first, first[1:], strict=False):
            terms = [design.variables[design.features[place].variable] for place, _ in block]
            calls = {node[0] for term in terms for node in nodes_of(term.tree)}
            is_computed = len(terms) > 1 or calls != {"column"}
            if calls & ROUNDING or (is_computed and sizes[start:end].max(initial=0) > _MOST_SPREADS):
                yield ":".join(term.text for term in terms)

    def _feature(self, feature: Feature, value: Any) -> tuple[Tensor, float]:
        """Less a number, which it gives too."""
        part, fill = feature.part, feature.fill
        if part == "missing":
            return (value[0] if isinstance(value, list) else value).gaps() * 1.0, 0
        if feature.levels is not None and part != "weekday":
            return value.coded(feature.levels).looked_up(feature.of), 0
        value = value[part] if isinstance(part, int) else value.number()
        if part == "weekday":
            day = f.where(value.gaps(), fill, (value.whole() + 3) % 7)
            return Number.of(day).coded(feature.levels).looked_up(feature._replace(part="level").of), 0
        if part == "trend":
            x = value.minus(fill * DAYS_IN_YEAR) / DAYS_IN_YEAR
        elif isinstance(part, str) and " " in part:
            cycle, function = part.split()
            share = value.fraction() if cycle == "hour" else value.share_of(DAYS_IN_YEAR)
            x = getattr(f, function)(math.tau * share) - fill
        else:
            x = value.minus(fill)
        return f.where(is_gap(x), 0, x), fill

    def _block(self, block: Block, table: Sequence[tuple[Tensor, float]]) -> tuple[Tensor, float]:
        def part(place: int, codes: list[int] | None) -> Tensor:
            x, taken = table[place]
            if codes is None:
                return f.expand_dims(x + taken, 1)
            shares = np.array(self.design.features[place].shares)
            return f.where(f.take(shares == 0, x)[:, None], shares[codes], f.equal(x[:, None], codes) * 1.0)

        if len(block) == 1 and block[0][1] is None:
            return table[block[0][0]][0][:, None], table[block[0][0]][1]
        return functools.reduce(_crossed, itertools.starmap(part, block)), 0

    def _answer(self, values: dict[str, Any], run: Run) -> Tensor:
        design, outcome = self.design, self.design.outcome
        zero = f.zeros_like(next(iter(values.values())).gaps(), "float32")

        def value_of(expression: Expression) -> Any:
            value = computed(expression.tree, values)
            return Number.of(zero + value) if isinstance(value, int | float) else value

        variables = list(map(value_of, design.variables))
        table = [self._feature(feature, variables[feature.variable]) for feature in design.features]
        blocks = [self._block(block, table) for block in design.blocks] or [(zero[:, None], 0)]
        (y,) = run([f.clip(_scaled(blocks, design.scaling), -LARGEST_INPUT, LARGEST_INPUT)])
        if not design.describes_output:
            return y
        if design.ending:
            logs = [f.log(f.maximum(x, 1e-30)) for x in (y, 1 - y)]
            y = logs[0] if design.ending == "softmax" else logs[0] - logs[1]
        link = f.mean(link_of(y, np.array(outcome.start), design.members), 1, True)
        offset = functools.reduce(f.add, (value_of(x).number().minus(0) for x in outcome.offsets), zero) / outcome.scale
        gaps = [is_gap(offset)]
        if design.na_action == "drop" or "gaps" in design.strict:
            gaps += [(x[0] if isinstance(x, list) else x).gaps() for x in variables]
        return nan_where(functools.reduce(f.add, gaps)[:, None], self._means(link, offset[:, None]))

    def _means(self, link: Tensor, offset: Tensor) -> Tensor:
        outcome, eta = self.design.outcome, link[..., 0] + offset
        if outcome.name == "multinomial":
            return f.softmax(link[:, 0])
        if outcome.name in ("binomial", "ordinal"):
            codes = range(len(outcome.classes)) if outcome.classes else [1]
            targets = (Targets(f.full((1, 1), code), 1, 1, offset) for code in codes)
            return f.exp(-f.concatenate([outcome.family.loss(GRAPH, t, eta, link, 0) for t in targets], 1))
        return f.add(eta * outcome.scale, outcome.centre) if outcome.family.link == "identity" else f.exp(eta)


def table_of(preprocessor: Any, refusals: list[str], has_doubles: bool) -> Table | None:
    """None for a model that takes arrays."""
    if isinstance(preprocessor, Design):
        refusals += (table := DesignTable(preprocessor)).problems(has_doubles)
        for term in dict.fromkeys(table.rough_terms()):
            warn(f"The export computes {term} in float32, so some rows may differ from `predict`. Make it a column.")
        return table
    return EncodedTable(preprocessor) if isinstance(preprocessor, Encoding) and not preprocessor.takes_arrays else None
