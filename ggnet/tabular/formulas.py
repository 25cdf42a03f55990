"""R's formulas. `formulaic` parses them into a tree; no part of one is ever evaluated as Python."""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import names
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError

FUNCTIONS = {
    "abs": np.abs, "cos": np.cos, "exp": np.exp, "log": np.log, "log10": np.log10, "log1p": np.log1p,
    "log2": np.log2, "sin": np.sin, "sqrt": np.sqrt, "square": np.square,
}  # fmt: skip
_MOST_CHARACTERS, _MOST_NESTING, _MOST_TERMS, _MOST_FACTORS = 100_000, 32, 100_000, 16
#: formulaic takes quadratic time over a run of these.
_MOST_DOTS_AND_POWERS = 100

#: Each term's names in the order written, by the set of them: `a:b` and `b:a` are one term.
_Terms = dict[frozenset[str], tuple[str, ...]]


class Factor(NamedTuple):
    """A column and the functions around it, outermost first. "C" marks categories."""

    column: str
    functions: tuple[str, ...] = ()

    def __str__(self) -> str:
        shown = [name for name in self.functions if name != "C"]
        return "".join(f"{name}(" for name in shown) + self.column + ")" * len(shown)

    @property
    def columns(self) -> list[str]:
        return [self.column]

    @property
    def text(self) -> str:
        return f"C({self})" if "C" in self.functions else str(self)


class Dialect(NamedTuple):
    """What the names and calls in a formula become. Each result has `columns` and `text`."""

    name: Callable[[str], Any]
    call: Callable[[str], Any]
    #: How to write arithmetic, and a square, for messages.
    arithmetic: str
    square: str


class Formula(NamedTuple):
    responses: list[Any]
    terms: list[tuple[Any, ...]]
    has_intercept: bool


def _require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ArgumentError(
            f"A formula may have at most {limit:,} {what}. "
            "Write `.` for all other columns, and leave it to the network to find interactions."
        )


class _Expansion:
    """Multiplies out formulaic's tree. Its own way has no limit, and a few `*` ask for billions of terms."""

    def __init__(self, others: Sequence[str]) -> None:
        self._others, self._count = others, 0
        #: The terms that were subtracted without being there, and those whose power is only themselves.
        self.idle: list[tuple[str, tuple[str, ...]]] = []

    def _spend(self, count: int) -> None:
        self._count += count
        _require_at_most(self._count, _MOST_TERMS, "terms when it is multiplied out")

    def _single(self, names: Sequence[str]) -> _Terms:
        self._spend(len(names))
        return {frozenset([name]): (name,) for name in names}

    def _products(self, left: Collection[tuple[str, ...]], right: Collection[tuple[str, ...]]) -> _Terms:
        self._spend(len(left) * len(right))
        terms: _Terms = {}
        for a, b in itertools.product(left, right):
            term = tuple(dict.fromkeys(a + b))
            _require_at_most(len(term), _MOST_FACTORS, "columns in one interaction")
            terms.setdefault(frozenset(term), term)
        return terms

    def _combined(self, symbol: str, left: _Terms, right: _Terms) -> _Terms:
        """It changes `left`, so that a long sum takes linear time."""
        if symbol in (":", "*") and len(left) == 1 and left.keys() == right.keys():
            self.idle += [("^", term) for term in left.values()]
        if symbol == ":":
            return self._products(left.values(), right.values())
        if symbol == "-":
            removed = [left.pop(key, None) for key in right]
            self.idle += [("-", term) for term in right.values() if not any(removed)]
            return left
        if symbol in ("^", "**"):
            order = " ".join(itertools.chain(*right.values()))
            if order not in ("1", "2", "3"):
                raise ArgumentError("A power in a formula is 1, 2 or 3, as in (a + b + c)^2.")
            power = left
            for _ in range(int(order) - 1):
                power = self._products(power.values(), left.values())
            self.idle += [("^", term) for term in left.values() if order != "1" and len(left) == 1]
            return power
        if symbol == "/":
            self._spend(len(left))
            right = self._products([tuple(dict.fromkeys(itertools.chain(*left.values())))], right.values())
        elif symbol not in ("+", "*"):
            raise ArgumentError(f"A formula cannot hold {symbol!r} there.")
        crossed = self._products(left.values(), right.values()) if symbol == "*" else {}
        for key, term in itertools.chain(right.items(), crossed.items()):
            left.setdefault(key, term)
        return left

    def __call__(self, node: Any) -> _Terms:
        # In a loop, because a long sum is as deep as it is long.
        pending = []
        while len(getattr(node, "args", ())) == 2:
            pending.append(node)
            node = node.args[0]
        if not hasattr(node, "args"):
            terms = self._single([node.token])
        elif not node.args:
            terms = self._single(self._others)
        else:
            terms = self._combined(node.operator.symbol, {}, self(node.args[0]))
        for node in reversed(pending):
            terms = self._combined(node.operator.symbol, terms, self(node.args[1]))
        return terms


def _call(text: str) -> Factor:
    """Such as log(`body mass`)."""
    functions, inner = [], text.strip()
    while (match := re.fullmatch(r"(\w+)\s*\((.*)\)", inner, re.DOTALL)) and match[1] in (*FUNCTIONS, "C"):
        functions.append(match[1])
        _require_at_most(len(functions), _MOST_NESTING, "levels of nesting")
        inner = match[2].strip()
    column = re.fullmatch(r"`([^`]+)`|([^\W\d][\w.]*)", inner)
    if not functions or not column or ("C" in functions and len(functions) > 1):
        raise ArgumentError(
            f"A formula cannot hold {text!r:.200}. It takes columns, C(column) for categories, and these "
            f"functions of a column: {', '.join(FUNCTIONS)}. Put a name with spaces in `back quotes`, "
            "join responses with +, and compute anything else as a new column."
        )
    return Factor(column[1] or column[2], tuple(functions))


_PLAIN = Dialect(
    Factor, _call, 'make a column: data.assign(change=data.y - data.a), and then "change ~ b"', "square(column)"
)


def _refuse_arithmetic(responses: str, text: str, dialect: Dialect) -> None:
    """A formula's operators would drop a column or a number there in silence. Only `.` has columns to take away."""
    if re.search(r"[:*^/]|\b[0-9]", responses) or ("-" in responses and "." not in responses):
        raise ArgumentError(
            f'The responses of a formula, before the "~", are only joined with +. Got {text!r:.200}. For a difference '
            f"or other arithmetic, {dialect.arithmetic}."
        )


def _warn_of_idle(idle: Sequence[Any], factors: dict[str, Any], absent: set[Any], dialect: Dialect) -> None:
    """`absent` has the columns that `.` leaves out anyway."""
    for symbol, term in idle:
        parts = [factors.get(name, Factor(name)) for name in term]
        if term != ("1",) and absent.isdisjoint(name for x in parts for name in x.columns):
            shown = ":".join(x.text for x in parts)
            return warn(
                f"In a formula, {shown} times itself is only {shown}. For a square, write {dialect.square}."
                if symbol == "^"
                else f"The formula has no term {shown!r} to take away, so that part changes "
                f"nothing. To leave a column out, write its bare name. For a difference, {dialect.arithmetic}."
            )


def _parsed(text: str, columns: Sequence[str], spared: Collection[Any], dialect: Dialect) -> tuple[list[_Terms], Any]:
    """The terms on each side of the "~", and what each name in them stands for."""
    from formulaic.parser import DefaultFormulaParser
    from formulaic.parser.algos.tokenize import tokenize

    # formulaic evaluates some calls to learn their variables, so it gets only stand-in names.
    stand_ins: dict[Any, str] = {}
    parts, on_left = list[str](), True
    absent = set(spared)
    for token in tokenize(text):
        kind = token.kind.value if token.kind else ""
        on_left &= "~" not in token.token or kind != "operator"
        if kind == "name" and token.token == "." and text[token.source_start or 0] != "`":
            kind = "operator"
        if kind in ("name", "python"):
            factor = (dialect.name if kind == "name" else dialect.call)(token.token)
            absent.update(factor.columns if on_left else ())
            if parts and parts[-1].startswith("v"):
                raise ArgumentError(
                    f"A formula needs an operator such as + before {token.token!r:.200}. "
                    "Put a name with spaces in `back quotes`."
                )
            parts.append(stand_ins.setdefault(factor, f"v{len(stand_ins)}"))
        elif re.fullmatch(r"[-+~:*^/().]+|[0-9]", token.token):
            parts.append(token.token)
        else:
            raise ArgumentError(
                f'A formula, such as "y ~ a + b", cannot hold {token.token!r:.200}. '
                f"Put a column's name in `back quotes`. For arithmetic, {dialect.arithmetic}."
            )
    depths = itertools.accumulate((part == "(") - (part == ")") for part in parts)
    _require_at_most(max(depths, default=0), _MOST_NESTING, "levels of nesting")
    plain = " ".join(parts)
    _require_at_most(sum(map(plain.count, (".", "^", "**"))), _MOST_DOTS_AND_POWERS, "dots and powers")
    _refuse_arithmetic(plain.partition("~")[0] if "~" in plain else "", text, dialect)
    others = [stand_ins.setdefault(dialect.name(x), f"v{len(stand_ins)}") for x in columns if x not in absent]
    root = DefaultFormulaParser().get_ast(plain)
    sides = root.args if hasattr(root, "args") and root.operator.symbol == "~" else []
    expand, factors = _Expansion(others), {name: factor for factor, name in stand_ins.items()}
    terms = list(map(expand, sides))
    if {name for factor in stand_ins for name in factor.columns} <= set(columns):
        _warn_of_idle(expand.idle, factors, absent, dialect)
    return terms, factors


def suggest_column(name: str, columns: Sequence[str]) -> str:
    """The end of a message about a column that the data lacks."""
    for header, separator in itertools.product(columns, ";\t|,"):
        if name.casefold() in (part.strip(' "').casefold() for part in header.split(separator)) and separator in header:
            return f"It has one named {header!r:.80}. Read the file with sep={separator!r}."
    if 2 * sum(header.startswith("Unnamed: ") for header in columns) >= len(columns) > 1:
        return f"{names.suggest(name, columns)} If lines stand above the header, read the file with skiprows=."
    return names.suggest(name, columns)


def parse(text: str, columns: Sequence[str], spared: Collection[Any] = (), dialect: Dialect = _PLAIN) -> Formula:
    """`.` stands for the `columns` that are neither responses nor `spared`."""
    from formulaic.errors import FormulaicError

    _require_at_most(len(text), _MOST_CHARACTERS, "characters")
    try:
        sides, factors = _parsed(text, columns, spared, dialect)
    except (FormulaicError, RecursionError, StopIteration) as error:
        raise ArgumentError(f"Cannot read the formula {text!r:.200}. {str(error).partition(chr(10))[0]}") from None
    known = set(columns)
    for name in (name for factor in factors.values() for name in factor.columns if name not in known):
        raise ArgumentError(f"The data has no column {name!r:.200}. {suggest_column(name, columns)}")

    both_sides = [[term for term in side.values() if term != ("1",)] for side in sides]
    left, right = both_sides if len(both_sides) == 2 else ([], [])
    has_intercept = bool(sides) and frozenset("1") in sides[-1]
    is_whole = left and (right or (has_intercept and dialect is not _PLAIN))
    if not is_whole or max(map(len, left)) > 1 or not set(itertools.chain(*left, *right)) <= factors.keys():
        raise ArgumentError(f'A formula has responses, "~" and then predictors, as in "y ~ a + b". Got {text!r:.200}.')
    responses, terms = [factors[name] for (name,) in left], [tuple(factors[name] for name in term) for term in right]
    # As in I(after - before) ~ before, a response may be made of several columns, and one of them a predictor.
    lone = {x.columns[0] for x in responses if len(x.columns) == 1}
    if both := lone & {name for term in terms for x in term for name in x.columns}:
        raise ArgumentError(f"The formula has {min(both)!r} both as a response and as a predictor.")
    return Formula(responses, terms, has_intercept)
