"""R's calls inside a formula, such as I(a - b). They are parsed into tuples, which only this module interprets."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ggnet.base import names
from ggnet.errors import ArgumentError, DataError, GgnetError
from ggnet.graph.tensor import Array
from ggnet.tabular.formulas import FUNCTIONS, Dialect
from ggnet.tabular.readers import Clean, gaps_in, is_levels, places_in

#: ("column", name), ("value", constant), or a function's name and then its arguments.
Tree = tuple[Any, ...]

TOKEN = re.compile(r"""`[^`]+`|"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[\w.]+|%\w*/?%|[=!<>]=|\*\*|\S""")
_MOST_TOKENS, _MOST_DEGREE = 200, 20
_AS_PYTHON = {"^": "**", "&": "and", "|": "or", "!": "not", "%in%": "in", "%%": "%", "%/%": "//"}
_CONSTANTS = {"TRUE": True, "True": True, "FALSE": False, "False": False, "NA": np.nan, "Inf": np.inf}
_ALIASES = {"C": "factor", "as.factor": "factor", "as.ordered": "ordered", "as.integer": "trunc", "as.numeric": "I"}
_SUMMARIES: dict[str, Callable[..., Any]] = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "sd": lambda x: np.std(x, ddof=1),
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS, "tan": np.tan, "tanh": np.tanh, "floor": np.floor, "ceiling": np.ceil, "trunc": np.trunc,
    "log": lambda x, base=np.e: np.log(x) / np.log(base), "round": lambda x, digits=0: np.round(x, int(digits)),
    "pmin": np.minimum, "pmax": np.maximum,
    "Add": np.add, "Sub": np.subtract, "Mult": np.multiply, "Div": np.divide, "Pow": np.power, "Mod": np.mod,
    "FloorDiv": np.floor_divide, "USub": np.negative, "UAdd": np.positive,
    "And": np.minimum, "Or": np.maximum, "Not": lambda x: 1 - np.sign(np.abs(x)),
}  # fmt: skip
COMPARISONS = dict(zip("Eq NotEq Lt LtE Gt GtE".split(), "eq ne lt le gt ge".split(), strict=True))
ROUNDING = {"floor", "ceiling", "trunc", "round", "Mod", "FloorDiv"}
_JUMPING = {*COMPARISONS, *ROUNDING, *"In Not cut factor ordered relevel ifelse".split()}
#: The arguments after the first, with their defaults.
_SIGNATURES: dict[str, dict[str, Any]] = {
    "log": {"base": np.e}, "round": {"digits": 0}, "poly": {"degree": 1, "raw": False},
    "scale": {"center": True, "scale": True}, "factor": {"levels": None}, "ordered": {"levels": None},
    "relevel": {"ref": None}, "cut": {"breaks": None}, "ifelse": {"yes": None, "no": None},
    "pmin": {"y": None}, "pmax": {"y": None}, "cbind": {"y": None}, "Surv": {"event": 1},
}  # fmt: skip


@dataclass(frozen=True)
class Expression:
    tree: Tree
    #: As it was written.
    text: str = field(compare=False)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node[1] for node in nodes_of(self.tree) if node[0] == "column"))

    @property
    def jumps(self) -> bool:
        return any(node[0] in _JUMPING for node in nodes_of(self.tree))

    @property
    def source(self) -> str:
        """As a formula must spell it."""
        is_odd = self.tree[0] == "column" and not re.fullmatch(r"[^\W\d][\w.]*", self.text)
        return f"`{self.text}`" if is_odd else self.text


def nodes_of(tree: Tree) -> Iterator[Tree]:
    yield tree
    for inner in () if tree[0] in ("column", "value") else tree[1:]:
        yield from nodes_of(inner)


def numbers(values: Any) -> Array:
    """Categories that are numbers or booleans count as such."""
    if not is_levels(values):
        return np.asarray(values, float)
    return np.asarray(np.append(np.asarray(values.categories, float), np.nan)[values.codes])


def _compare(name: str, left: Any, right: Any) -> Array:
    if is_levels(left) and isinstance(right, str):
        if name not in ("eq", "ne") and not left.ordered:
            raise ValueError("The categories have no order.")
        result = getattr(operator, name)(left.codes, places_in(list(left.categories), [right])[0])
        return np.where(gaps_in(left), np.nan, result)
    if is_levels(left) and is_levels(right) and name in ("eq", "ne"):
        result = getattr(operator, name)(np.asarray(left, object), np.asarray(right, object))
        return np.where(gaps_in(left) | gaps_in(right), np.nan, result)
    left, right = numbers(left), numbers(right)
    return np.where(np.isnan(left) | np.isnan(right), np.nan, getattr(operator, name)(left, right))


def _factor(values: Any, levels: Any = None, ordered: bool = False) -> pd.Categorical:
    found = pd.Categorical(values).remove_unused_categories()
    if found.categories.dtype.kind == "f" and (np.abs(found.categories) < 2**53).all():
        whole = found.categories.astype(int)
        found = found.rename_categories(int) if (whole == found.categories).all() else found
    if levels is not None:
        found = pd.Categorical.from_codes(np.maximum(places_in(levels, found), -1), levels)
    return found.as_ordered() if ordered else found


def _relevel(values: Any, reference: Any) -> pd.Categorical:
    found = _factor(values)
    first = places_in(list(found.categories), [reference])[0]
    return found.reorder_categories(
        found.categories[np.argsort(np.arange(len(found.categories)) != first, kind="stable")]
    )


def _choose(test: Any, yes: Any, no: Any) -> Any:
    test = numbers(test)
    if any(is_levels(x) or isinstance(x, str) for x in (yes, no)):
        yes, no = np.asarray(yes, object), np.asarray(no, object)
        return pd.Categorical(np.where(np.isnan(test), np.asarray(None), np.where(test, yes, no)))
    return np.where(np.isnan(test), np.nan, np.where(test, yes, no))


def _polynomials(x: Array, degree: int, steps: list[list[float]]) -> Array:
    """R's orthonormal polynomials, by their three-term recurrence. The `steps` that it lacks are learnt from `x`."""
    steps += [] if steps else [[0, np.sqrt(len(x))]]
    found = [np.zeros_like(x), np.full_like(x, 1 / steps[0][1])]
    for power in range(1, degree + 1):
        is_new = power == len(steps)
        centre = np.sum(x * found[-1] ** 2) if is_new else steps[power][0]
        following = (x - centre) * found[-1] - steps[power - 1][1] * found[-2]
        steps += [[centre, float(np.linalg.norm(following))]] if is_new else []
        found.append(following / steps[power][1])
    return np.column_stack(found[2:])


_OTHERS: dict[str, Callable[..., Any]] = {
    "I": lambda x: numbers(x) if is_levels(x) and x.categories.inferred_type != "string" else x,
    "c": lambda *items: [x.item() if isinstance(x, np.generic) else x for x in items],
    "factor": _factor,
    "ordered": lambda values, levels: _factor(values, levels, ordered=True),
    "relevel": _relevel,
    "cut": lambda x, breaks: pd.cut(numbers(x), breaks),
    "ifelse": _choose,
    "is.na": lambda x: gaps_in(x).astype(float),
    "In": lambda x, among: (places_in(among if isinstance(among, list) else [among], x) >= 0).astype(float),
    "Powers": lambda x, degree: numbers(x)[:, None] ** np.arange(1, degree + 1),
    "Polynomials": lambda x, degree, steps: _polynomials(numbers(x), degree, steps),
}
#: These only have a meaning around a whole term or response.
OUTERMOST = "offset", "cbind", "Surv"
_CALLABLE = [x for x in (*_ON_NUMBERS, *_OTHERS, *_SUMMARIES) if x.islower()] + ["I", "poly", "scale", *OUTERMOST]


def value_of(tree: Tree, clean: Clean) -> Any:
    name, *parts = tree
    if name in ("column", "value"):
        return clean[parts[0]] if name == "column" else parts[0]
    if name in OUTERMOST:
        raise ValueError(f"{name}() cannot stand there.")
    arguments = [value_of(part, clean) for part in parts]
    if name in COMPARISONS:
        return _compare(COMPARISONS[name], *arguments)
    return _ON_NUMBERS[name](*map(numbers, arguments)) if name in _ON_NUMBERS else _OTHERS[name](*arguments)


def _frozen(tree: Tree, clean: Clean) -> Tree:
    if tree[0] in ("column", "value"):
        return tree
    name, parts = tree[0], [_frozen(part, clean) for part in tree[1:]]
    if name == "relevel" and places_in(list(_factor(value_of(parts[0], clean)).categories), [parts[1][1]])[0] < 0:
        raise ValueError(f"There is no level {parts[1][1]!r}.")
    if name not in (*_SUMMARIES, "scale", "poly", "cut"):
        return name, *parts
    x, *options = (value_of(part, clean) for part in parts)
    x = numbers(x)[np.isfinite(numbers(x))]
    if name in _SUMMARIES:
        return "value", float(_SUMMARIES[name](x))
    if name == "cut":
        if np.ndim(options[0]) == 0 and not 2 <= options[0] <= len(x):
            raise ValueError("It needs a number of intervals from 2 to the number of rows.")
        return name, parts[0], ("value", pd.cut(x, options[0], retbins=True)[1].tolist())
    if name == "scale":
        centre = float(x.mean() if options[0] is True else options[0])
        spread = np.sqrt(np.sum((x - centre) ** 2) / (len(x) - 1)) if options[1] is True else options[1]
        return "Div", ("Sub", parts[0], ("value", centre)), ("value", float(spread or 1))
    if options[0] not in range(1, min(len(np.unique(x)), _MOST_DEGREE + 1)):
        raise ValueError(f"The degree must be below the number of distinct values, and from 1 to {_MOST_DEGREE}.")
    _polynomials(x, degree := int(options[0]), steps := list[list[float]]())
    common = parts[0], ("value", degree)
    return ("Powers", *common) if options[1] else ("Polynomials", *common, ("value", steps))


def _explained(work: Callable[[Tree, Clean], Any], expression: Expression, clean: Clean) -> Any:
    try:
        with np.errstate(all="ignore"):
            return work(expression.tree, clean)
    except GgnetError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"Cannot compute {expression.text} from {', '.join(expression.columns)}. {error}") from None


def frozen(expression: Expression, clean: Clean) -> Expression:
    """With the means, scales and the like of these rows, so that it treats later rows alike."""
    return Expression(_explained(_frozen, expression, clean), expression.text)


def evaluate(expression: Expression, clean: Clean, only_numbers: bool = False) -> Any:
    """Clean values for a frozen expression; a matrix for poly(). What is not finite is a gap."""

    def work(tree: Tree, clean: Clean) -> Any:
        if is_levels(values := value_of(tree, clean)) and not only_numbers:
            return values
        values = numbers(values)
        values = values if values.ndim else np.full(len(next(iter(clean.values()))), values)
        if len(values) != len(next(iter(clean.values()))):
            raise ValueError("It must give one value per row.")
        return np.where(np.isinf(values), np.nan, values) if np.isinf(values).any() else values

    return _explained(work, expression, clean)


def has_all(expressions: Iterable[Expression], clean: Clean) -> Array:
    """Whether each row has a value for every one."""
    return np.asarray(~np.any([gaps_in(evaluate(x, clean)) for x in expressions], 0))


def undefined(expression: Expression, clean: Clean, gaps: Array) -> str | None:
    """Says where the expression has `gaps` although its columns have none."""
    odd = gaps & ~np.any([gaps_in(clean[name]) for name in expression.columns] or [gaps], 0)
    if not odd.any():
        return None
    values = ", ".join(f"{name} is {clean[name][odd.argmax()]}" for name in expression.columns)
    return f"{expression.text} has no finite value where {values}."


def _call(name: str, given: list[Tree], named: dict[str, Tree]) -> Tree:
    name = _ALIASES.get(name := name.removeprefix("np."), name)
    if name not in _CALLABLE:
        raise ValueError(f"It has no function {name!r}. {names.suggest(name, _CALLABLE)}")
    if name == "c":
        return name, *given
    if name == "factor" and named.pop("ordered", ("value", False))[1] is True:
        name = "ordered"
    named.pop("na.rm", None)
    defaults = _SIGNATURES.get(name, {})
    rest = list(defaults.items())[max(len(given) - 1, 0) :]
    if not 1 <= len(given) <= 1 + len(defaults) or named.keys() - dict(rest).keys():
        raise ValueError(f"The arguments of {name} are ({', '.join(['x', *defaults])}).")
    return name, *given, *(named.get(key, ("value", default)) for key, default in rest)


def _tree(node: ast.AST, words: dict[str, str]) -> Tree:
    def inner(*nodes: ast.AST) -> list[Tree]:
        return [_tree(x, words) for x in nodes]

    match node:
        case ast.Constant(int() | float() as value):
            return "value", value if abs(value) < 2**53 else float(str(value))
        case ast.Name(key) if (word := words[key])[0] in "\"'":
            return "value", word[1:-1]
        case ast.Name(key):
            return ("value", _CONSTANTS[word]) if (word := words[key]) in _CONSTANTS else ("column", word.strip("`"))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return type(sign).__name__, *inner(left, right)
        case ast.UnaryOp(unary, operand):
            return type(unary).__name__, *inner(operand)
        case ast.BoolOp(joint, [first, *rest]):
            return type(joint).__name__, *inner(first, rest[0] if len(rest) == 1 else ast.BoolOp(joint, rest))
        case ast.Call(ast.Name(key), arguments, keywords):
            return _call(words[key], inner(*arguments), {words[x.arg or ""]: _tree(x.value, words) for x in keywords})
    raise SyntaxError


def _parsed(text: str) -> Expression:
    # Python's parser knows neither R's names nor its operators, so it gets stand-ins.
    words, parts = dict[str, str](), list[str]()
    try:
        if len(tokens := TOKEN.findall(text)) > _MOST_TOKENS:
            raise ValueError(f"A call may have at most {_MOST_TOKENS} names, numbers and signs.")
        for token in tokens:
            if re.match(r"""[`"'].|[^\W\d]|\.\D""", token):
                words[token := f"w{len(words)}"] = tokens[len(parts)]
            elif not re.fullmatch(r"[\d.]+([eE][-+]?\d+)?|[-+*/(),<>=]|[=!<>]=|\*\*", token):
                token = _AS_PYTHON[token]
            parts.append(token)
        return Expression(_tree(ast.parse(" ".join(parts), mode="eval").body, words), " ".join(text.split()))
    except (KeyError, SyntaxError, ValueError) as error:
        usual = "A call holds columns, numbers, quoted text, arithmetic, comparisons and other calls."
        reason = error if isinstance(error, ValueError) else usual
        raise ArgumentError(f"A formula cannot hold {text!r:.200}. {reason}") from None


def of_column(name: str) -> Expression:
    return Expression(("column", name), name)


R = Dialect(of_column, _parsed, "write I(a - b)", "I(column^2)")
