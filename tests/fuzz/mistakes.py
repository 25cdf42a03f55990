"""One mistake in a valid script: in an argument, or in the data. Some turn out to be valid too."""

import ast
import inspect

import ggnet as gg
from tests.fuzz.data import TOKENS
from tests.fuzz.networks import new_scope

_HUGE = "2**31", "2**32 + 1", "2**40", "2**63", "10**30", "10**400"
_NUMBERS = "0", "-1", "1", "2", "-7", "37", "0.5", "1e-46", "1e30", "1e39", "-1e300", "np.nan", "np.inf", *_HUGE
_OTHERS = (
    "None", "True", "''", "'same'", "b'a'", "1j", "()", "[]", "{}", "{1: 2}", "(0, 0)", "(1, 2, 3)", "[None]",
    "[[1], 2]", "(2**40, 2**40)", "np.array([2, 3])", "np.array(2)", "np.zeros((0, 2))", "object()", "...",
    "L.Dense(2)", "gg.regularizers.L2()",
)  # fmt: skip
_DATA = (
    "{0}[:0]", "{0}[1:]", "{0}[0]", "{0}[None]", "{0}[..., None]", "{0}[..., :0]", "{0}[..., 1:]", "{0}.T",
    "{0} * np.nan", "{0} + np.inf", "{0} * 1e39", "{0} + 0.5", "{0} - 1", "{0} + 7", "{0} * 0", "{0} * 1j", "{0} > 0",
    "{0}.astype(str)", "{0}.astype(object)", "{0}.tolist()", "[*{0}.tolist(), []]", "iter({0})", "dict(a={0})", "None",
    "np.asfortranarray({0})[::-1]", "{0}.astype('>f8')", "np.repeat({0}, 2, -1)", "[{0}, {0}]", "3", "'a'",
    "{0}.ravel()",
)  # fmt: skip
#: Those that NumPy can do to strings.
_NOT_ARITHMETIC = [form for form in _DATA if not form.startswith("{0} ") and "f8" not in form]
#: A huge number of epochs is no mistake, only long; and `verbose` would print.
_SPARED = "epochs", "verbose", "backend"


def _parsed(source):
    return ast.parse(source, mode="eval").body


def _is_data(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "values"


def _literals(node):
    is_negative = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)
    if is_negative or isinstance(node, ast.Constant | ast.Tuple | ast.List | ast.Dict):
        yield node
    if not (_is_data(node) or is_negative) and getattr(node, "arg", None) not in _SPARED:
        children = [node.value] if isinstance(node, ast.Assign) else ast.iter_child_nodes(node)
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("Chain"):
            # The list itself goes to the subclass's own code.
            children = node.args[0].elts
        for child in node.values if isinstance(node, ast.Dict) else children:
            yield from _literals(child)


def _replace(module, old, source):
    class Replacer(ast.NodeTransformer):
        def visit(self, node):
            return _parsed(source) if node is old else self.generic_visit(node)

    Replacer().visit(module)


def _add_argument(d, module, value):
    """Any that the signature has, so that arguments which valid scripts leave out are tried too."""
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]
    node = d.choice(calls)
    function = eval(ast.unparse(node.func), new_scope() | {"model": gg.Sequential()})
    names = [name for name in inspect.signature(function).parameters if name not in _SPARED]
    if not (names := names[len(node.args) :]):
        return _replace(module, node.args[-1], value)
    name = d.choice(names)
    node.keywords = [*(x for x in node.keywords if x.arg != name), ast.keyword(name, _parsed(value))]


def with_one(d, lines):
    module = ast.parse("\n".join(lines))
    value, kind = d.choice(d.pick(_NUMBERS, _OTHERS)), d.random()
    if kind < 0.2:
        node = d.choice(list(filter(_is_data, ast.walk(module))))
        forms = _NOT_ARITHMETIC if node.args[0].value in TOKENS else _DATA
        _replace(module, node, d.choice(forms).format(ast.unparse(node)))
    elif kind < 0.4:
        _add_argument(d, module, value)
    else:
        node = d.choice(list(_literals(module)))
        is_number = isinstance(getattr(node, "value", None), int | float)
        _replace(module, node, d.choice(_NUMBERS) if is_number and d.chance() else value)
    return ast.unparse(module).splitlines()
