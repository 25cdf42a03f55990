"""Learns a `Design` from a formula and a raw frame."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ggnet.errors import ArgumentError, DataError
from ggnet.graph.tensor import Array
from ggnet.tabular import columns, counts, expressions, formulas, readers
from ggnet.tabular.design import Block, Design, slices
from ggnet.tabular.encoding import Scaling
from ggnet.tabular.expressions import Expression, evaluate
from ggnet.tabular.features import Feature, Pooling, features_of
from ggnet.tabular.notes import Notes
from ggnet.tabular.outcomes import Outcome
from ggnet.tabular.readers import Clean, Reader, gaps_in, is_levels

#: By the kind of model.
_POOLING = {"glm": Pooling(1, 2**31, False), "plain": Pooling(3, 200, True), "ensemble": Pooling(3, 20_000, True)}
_MOST_INPUTS = {"glm": 2_000, "plain": 50_000, "ensemble": 50_000}
_LEAST_ROWS, _SAMPLED_ROWS = 3, 100_000
_Terms = list[tuple[Expression, ...]]


class Training(NamedTuple):
    design: Design
    clean: Clean
    table: Array
    #: The places of these rows in the frame.
    rows: Array
    #: For a table of counts, the place of each case among the rows.
    cases: Array | None


def parsed(
    formula: str, frame: pd.DataFrame, spared: Collection[Any], weights: str | None
) -> tuple[Outcome, _Terms, bool]:
    """The outcome, which is still to be learnt; the terms in R's order; and whether there is an intercept."""
    responses, terms, has_intercept = formulas.parse(
        formula, columns.names_in(frame), [*spared, weights], expressions.R
    )
    if len(responses) > 1:
        raise ArgumentError(f"gg.dnn takes one response, got {len(responses)}. Fit each in turn.")
    offsets = [term for term in terms if len(term) == 1 and term[0].tree[0] == "offset"]
    outcome = Outcome(responses[0], [Expression(x.tree[1], x.text) for (x,) in offsets], weights)
    return outcome, sorted((term for term in terms if term not in offsets), key=len), has_intercept


def _written(outcome: Outcome, terms: _Terms, has_intercept: bool) -> tuple[str, str]:
    parts = [":".join(x.source for x in term) for term in terms] + [x.text for x in outcome.offsets]
    return outcome.response.source, " + ".join(parts or ["1"]) + " - 1" * (not has_intercept)


def updated(design: Design, changes: str, frame: pd.DataFrame) -> str:
    """The formula in which each dot of `changes` is that side of the design's."""
    terms = [tuple(design.variables[place] for place in term) for term in design.terms]
    response, predictors = _written(design.outcome, terms, True)
    tokens = list(expressions.TOKEN.finditer(changes))
    tilde = next((token.start() for token in tokens if token[0] == "~"), -1)

    def filled(token: re.Match[str]) -> str:
        if token[0] != ".":
            return token[0]
        return response if token.start() < tilde else f"({predictors})" + " - 1" * (not design.has_intercept)

    text = (response if tokens and tokens[0][0] == "~" else "") + expressions.TOKEN.sub(filled, changes)
    return " ~ ".join(_written(*parsed(text, frame, [], design.outcome.weights)))


def _read(frame: pd.DataFrame, used: Sequence[Expression], notes: Notes) -> tuple[dict[str, Reader], Clean]:
    nodes = [node for x in used for node in expressions.nodes_of(x.tree)]
    factors = {node[1] for node in nodes if node[0] in ("factor", "ordered", "relevel")}
    found = {
        name: Reader.learn(name, columns.column(frame, name), notes, ("column", name) in factors)
        for name in dict.fromkeys(name for x in used for name in x.columns)
    }
    return found, readers.read(found, frame, found, notes)


def _usable(outcome: Outcome, clean: Clean, notes: Notes) -> Array:
    for needed in dict.fromkeys(outcome.needs):
        gaps = gaps_in(evaluate(needed, clean))
        if problem := expressions.undefined(needed, clean, gaps):
            raise DataError(f"{problem} Drop or mend such rows.")
        if gaps.any():
            notes.add("gaps", "Dropped rows with no value for", f"{needed.text} ({gaps.sum():,})")
    return np.flatnonzero(outcome.is_known(clean) & (outcome.weights_in(clean) > 0))


def _flaw(variable: Expression, clean: Clean, may_be_id: bool, has_company: bool) -> str | None:
    values = evaluate(expressions.frozen(variable, clean), clean)
    if (gaps := gaps_in(values)).all():
        return "empty"
    if not gaps.any() and np.ptp(values.codes if is_levels(values) else values, 0).max() == 0:
        return "constant"
    return "an id" if may_be_id and readers.looks_like_id(variable.text, values, has_company) else None


def _kept(terms: _Terms, formula: str, found: dict[str, Reader], clean: Clean, notes: Notes) -> _Terms:
    """Only `.` can bring in an id: a column that the formula names is wanted."""
    named, flawed = {token.strip("`") for token in expressions.TOKEN.findall(formula)}, set()
    for variable in (variables := dict.fromkeys(itertools.chain(*terms))):
        name = variable.text
        may_be_id = variable.tree[0] == "column" and name not in named and found[name].kind != "date"
        if flaw := _flaw(variable, clean, may_be_id, len(variables) > 2):
            flawed.add(variable)
            if may_be_id and columns.is_saved_index(name) and flaw == "an id":
                notes.warn("columns", f"{name!r} looks like a saved index, and is left out. Read it with index_col=0.")
            else:
                notes.add("columns", "Left out", f"{name} ({flaw})")
    return [term for term in terms if flawed.isdisjoint(term)]


def _blocks(design: Design, kind: str) -> Iterator[Block]:
    """As in R, a factor gives up its first level where the term without it is in the model."""
    own: dict[int, list[int]] = {}
    for place, feature in enumerate(design.features):
        own.setdefault(feature.variable, []).extend([place] * (feature.part != "missing"))
    present = {frozenset(term) for term in design.terms} | ({frozenset[int]()} if design.has_intercept else set())

    def coded(place: int, term: tuple[int, ...]) -> tuple[int, list[int] | None]:
        if (feature := design.features[place]).shares is None:
            return place, None
        codes, rest = np.flatnonzero(feature.shares).tolist(), frozenset(term) - {feature.variable}
        drops = rest in present if kind == "glm" else len(codes) == 2
        present.update([rest] if not rest else [])
        return place, codes[drops:]

    for term in design.terms:
        if kind != "ensemble" or len(term) > 1:
            yield from ([coded(x, term) for x in places] for places in itertools.product(*(own[x] for x in term)))
    # An ensemble takes each feature as it is, with the codes last.
    places = sorted(range(len(design.features)), key=lambda place: design.features[place].shares is not None)
    for place in places:
        if kind == "ensemble" or design.features[place].part == "missing":
            yield [(place, None)]


def sampled(count: int, most: int) -> Array:
    """Places that are the same each time, and follow no pattern in the rows."""
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _scaling(design: Design, table: Array, kind: str) -> Scaling:
    if kind != "ensemble":
        first = design.inputs(table[:1])
        sums = np.zeros((2, design.width))
        for rows in slices(len(table), design.width):
            moved = design.inputs(table[rows]) - first
            sums += [moved.sum(0), np.square(moved).sum(0)]
        mean, square = sums / len(table)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        if kind == "glm" and not design.has_intercept:
            return Scaling(0 * mean, np.where(size := np.hypot(deviation, mean + first[0]), size, 1))
        is_number = np.repeat([any(codes is None for _, codes in x) for x in design.blocks], design.widths)
        is_scaled = (deviation > 0) & (is_number if kind == "plain" else True)
        return Scaling(mean + first[0], np.where(is_scaled, deviation, 1))
    values = design.inputs(table[sampled(len(table), min(_SAMPLED_ROWS, 2_000_000 // design.width))])
    least, low, middle, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1], 0)
    scale = np.where(high > low, high - low, most - least)
    is_number = np.arange(design.width) < design.width - sum(x.shares is not None for x in design.features)
    return Scaling(np.where(is_number, middle, 0), np.where(is_number & (scale > 0), scale, 1))


def _require_rows(count: int, total: int, outcome: Outcome) -> None:
    if count < _LEAST_ROWS:
        raise DataError(
            f"Only {count} of {total:,} rows have all that a fit of {outcome.response.text!r} needs. "
            f"It takes at least {_LEAST_ROWS}."
        )


def learn(
    formula: str, frame: pd.DataFrame, plan: tuple[Outcome, _Terms, bool], kind: str, na_action: str, notes: Notes
) -> Training:
    """`plan` is from `parsed`, and `kind` is "ensemble", "plain" or "glm"."""
    outcome, terms, has_intercept = plan
    _require_rows(len(frame), len(frame), outcome)
    found, clean = _read(frame, [outcome.response, *outcome.needs, *itertools.chain(*terms)], notes)
    if not outcome.response.columns or any(found[x].kind == "date" for x in outcome.response.tree[1:] if x in found):
        raise DataError(f"The response {outcome.response.text!r} must be a column of numbers or classes.")
    outcome.response, *outcome.offsets = (expressions.frozen(x, clean) for x in (outcome.response, *outcome.offsets))
    _require_rows(len(rows := _usable(outcome, clean, notes)), len(frame), outcome)
    clean = readers.rows_of(clean, rows) if len(rows) < len(frame) else clean
    written, terms = terms, _kept(terms, formula, found, clean, notes)
    variables = list(dict.fromkeys(itertools.chain(*terms)))
    if na_action == "drop" and variables:
        is_whole = expressions.has_all((expressions.frozen(x, clean) for x in variables), clean)
        if not is_whole.all():
            notes.add("gaps", "Dropped rows with gaps", f"{len(rows) - is_whole.sum():,} of {len(rows):,}")
            _require_rows(int(is_whole.sum()), len(frame), outcome)
            clean, rows = readers.rows_of(clean, is_whole), rows[is_whole]
    outcome.learn(clean, notes)
    if not terms and (written or kind != "glm" or outcome.name == "cox" or not has_intercept):
        raise DataError(f"No column is left to predict {outcome.response.text!r} from. {' '.join(notes.steps)}")

    places = {variable: place for place, variable in enumerate(variables)}
    variables, features = [expressions.frozen(x, clean) for x in variables], list[Feature]()
    cases = counts.cases_in(frame, rows, clean, outcome, {name for x in variables for name in x.columns})
    if cases is not None:
        notes.add(None, "Read as a table of counts", f"{outcome.weights_in(clean).sum():,.0f} cases")
    by_case = counts.by_case(clean, outcome, cases)
    for place, variable in enumerate(variables):
        is_date = variable.tree[0] == "column" and found[variable.text].kind == "date"
        features += features_of(variable.text, place, evaluate(variable, by_case), is_date, _POOLING[kind], notes)
    used = {name for x in (*outcome.needs, *variables) for name in x.columns}
    design = Design(
        formula,
        {name: reader for name, reader in found.items() if name in used},
        variables,
        [tuple(places[x] for x in term) for term in terms],
        has_intercept or outcome.name in ("cox", "ordinal"),
        outcome,
        features,
        [],
        list(notes.strict),
        na_action,
    )
    design.blocks = list(_blocks(design, kind))
    if design.width > _MOST_INPUTS[kind]:
        width, block = max(zip(design.widths, design.blocks, strict=True), key=lambda pair: pair[0])
        raise DataError(
            f"The terms make {design.width:,} columns, and the limit is {_MOST_INPUTS[kind]:,}. The term "
            f"{':'.join(features[x].name for x, _ in block)} makes {width:,}. Leave it out, or merge rare levels."
        )
    clean = {name: clean[name] for name in design.readers}
    table = design.table(clean, len(rows), notes)
    design.scaling = _scaling(design, table, kind)
    return Training(design, clean, table, rows, cases)
