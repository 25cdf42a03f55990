"""R's formulas. `formulaic` parses them into terms; no part of one is ever evaluated as Python."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import names
from ggnet.errors import ArgumentError

FUNCTIONS = {
    "abs": np.abs, "cos": np.cos, "exp": np.exp, "log": np.log, "log10": np.log10, "log1p": np.log1p,
    "log2": np.log2, "sin": np.sin, "sqrt": np.sqrt, "square": np.square,
}  # fmt: skip
#: Each `*` doubles the number of terms.
_MOST_CROSSINGS, _HIGHEST_ORDER = 10, 3


class Factor(NamedTuple):
    """A column and the functions around it, outermost first. "C" marks categories."""

    column: str
    functions: tuple[str, ...] = ()

    def __str__(self) -> str:
        shown = [name for name in self.functions if name != "C"]
        return "".join(f"{name}(" for name in shown) + self.column + ")" * len(shown)


class Formula(NamedTuple):
    responses: list[Factor]
    terms: list[tuple[Factor, ...]]


def _call(text: str) -> Factor:
    """Such as log(`body mass`)."""
    functions, inner = [], text.strip()
    while (match := re.fullmatch(r"(\w+)\s*\((.*)\)", inner, re.DOTALL)) and match[1] in (*FUNCTIONS, "C"):
        functions.append(match[1])
        inner = match[2].strip()
    column = re.fullmatch(r"`([^`]+)`|([^\W\d][\w.]*)", inner)
    if not functions or not column or ("C" in functions and len(functions) > 1):
        raise ArgumentError(
            f"A formula cannot hold {text!r}. It takes columns, C(column), and these functions of a column: "
            f"{', '.join(FUNCTIONS)}. Put a name with spaces in `back quotes`, join responses with +, "
            "and compute anything else as a new column."
        )
    return Factor(column[1] or column[2], tuple(functions))


def _parsed(text: str, columns: Sequence[str]) -> tuple[Any, dict[str, Factor]]:
    from formulaic.parser import DefaultFormulaParser
    from formulaic.parser.algos.tokenize import tokenize

    # formulaic evaluates some calls to learn their variables, so it gets only stand-in names.
    stand_ins: dict[Factor, str] = {}
    parts, on_left = [], True
    used_on_left = set()
    for token in tokenize(text):
        kind = token.kind.value if token.kind else ""
        on_left &= "~" not in token.token or kind != "operator"
        if kind == "name" and token.token == "." and text[token.source_start or 0] != "`":
            kind = "operator"
        if kind in ("name", "python"):
            factor = Factor(token.token) if kind == "name" else _call(token.token)
            used_on_left |= {factor.column} if on_left else set()
            parts.append(stand_ins.setdefault(factor, f"v{len(stand_ins)}"))
        elif re.fullmatch(r"[-+~:*^/().]+|[0-9]", token.token):
            parts.append(token.token)
        else:
            raise ArgumentError(f"A formula cannot hold {token.token!r}. Put a column's name in `back quotes`.")
    plain = " ".join(parts)
    orders = re.findall(r"(?:\*\*|\^) ([0-9])", plain)
    if plain.count("*") > _MOST_CROSSINGS or len(orders) > 1 or int(*orders) > _HIGHEST_ORDER:
        raise ArgumentError(f"The formula {text!r} has too many interactions. A network finds its own.")
    others = [stand_ins.setdefault(Factor(name), f"v{len(stand_ins)}") for name in columns if name not in used_on_left]
    terms = DefaultFormulaParser().get_terms(plain, context={"__formulaic_variables_available__": others})
    return terms, {name: factor for factor, name in stand_ins.items()}


def parse(text: str, columns: Sequence[str], spared: str | None = None) -> Formula:
    """`.` stands for the `columns` that are neither responses nor `spared`."""
    from formulaic.errors import FormulaicError

    try:
        parsed, factors = _parsed(text, [name for name in columns if name != spared])
    except (FormulaicError, RecursionError, StopIteration) as error:
        raise ArgumentError(f"Cannot read the formula {text!r}. {str(error).partition(chr(10))[0]}") from None
    for factor in factors.values():
        if factor.column not in columns:
            raise ArgumentError(f"The data has no column {factor.column!r}. {names.suggest(factor.column, columns)}")

    def side(name: str) -> list[tuple[Factor, ...]]:
        # A layer has a bias of its own, so the intercept is left out.
        terms = [term.factors for term in getattr(parsed, name, ()) if [x.expr for x in term.factors] != ["1"]]
        if (
            not terms
            or any(x.expr not in factors for term in terms for x in term)
            or (name == "lhs" and max(map(len, terms)) > 1)
        ):
            raise ArgumentError(f'A formula has responses, "~" and then predictors, as in "y ~ a + b". Got {text!r}.')
        return [tuple(factors[x.expr] for x in term) for term in terms]

    formula = Formula([factor for (factor,) in side("lhs")], side("rhs"))
    if both := {x.column for x in formula.responses} & {x.column for term in formula.terms for x in term}:
        raise ArgumentError(f"The formula has {min(both)!r} both as a response and as a predictor.")
    return formula
