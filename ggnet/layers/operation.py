"""Graph functions as they are published: on graph tensors, on symbols, and on plain arrays."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks, later, names, tree
from ggnet.base.codec import FUNCTIONS
from ggnet.base.warning import warn
from ggnet.data.strings import is_text
from ggnet.errors import ArgumentTypeError
from ggnet.graph import arithmetic, casts, control, delta, indexing, nonlinear, shaping
from ggnet.graph.dtypes import INT, STRING
from ggnet.graph.tensor import fixed, settled
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import Symbol, symbols_in
from ggnet.tracing.function import run_or_trace
from ggnet.tracing.results import Result

_BASIC = nonlinear, arithmetic, casts, shaping, indexing, control, delta
_CATALOGUE = "ggnet.layers.catalogue"
#: Those that have loaded. One of a namespace has its name in front, as in "image.resize".
GRAPH_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_first_names: dict[tuple[str, Callable[..., Any]], str] = {}
#: Scripts shape their strings with these before a layer reads them.
_ON_STRINGS: dict[str, Callable[..., Any]] = {
    "convert_to_tensor": lambda x, *_: x,
    "expand_dims": np.expand_dims,
    "reshape": np.reshape,
    "squeeze": np.squeeze,
}
#: The parameters that decide a shape. They take arrays, and tensors that follow from constants, as plain numbers.
_SIZES = {*"N M axes axis indices_or_sections k newshape num num_classes num_segments pad_width repeats shape".split()}
_MORE_SIZES = {"arange": ("start", "stop", "step"), "roll": ("shift",), "slice": ("start_indices",)}
#: Per function, the position that Keras gives to another argument, and that argument.
_READ_OTHERWISE = {"normalize": (2, "order"), "unstack": (1, "num")}


def graph_functions() -> dict[str, Callable[..., Any]]:
    """All of them, with those that load on first use."""
    importlib.import_module(_CATALOGUE)
    return GRAPH_FUNCTIONS


def is_graph_function(name: str) -> bool:
    return name in GRAPH_FUNCTIONS or name in graph_functions()


def published(name: str) -> Callable[..., Any]:
    """A graph function as it takes symbols and arrays too."""
    return FUNCTIONS[f"ops.{checks.checked('ops', 'name', name, _function_name)}"]


def _function_name(value: Any) -> str:
    if not is_graph_function(name := checks.text(value)):
        raise checks.Expected("the name of a function of gg.ops")
    return name


class Operation(Layer):
    """A function of `gg.ops` or an operator, as a step of a functional model. As in Keras, it drops masks."""

    function: Annotated[str, _function_name]
    _takes_list = None

    def __post_init__(self) -> None:
        self.__dict__["name"] = self.name or names.automatic(self.function.rpartition(".")[2])
        super().__post_init__()

    @staticmethod
    def _as_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def call(self, *args: Any, **kwargs: Any) -> Any:
        function = GRAPH_FUNCTIONS.get(self.function) or graph_functions()[self.function]
        return function(*args, **kwargs)


def _apply(function: str, *args: Any, **kwargs: Any) -> Any:
    return Operation(function)._call_on_symbols(args, kwargs)


Symbol.apply = staticmethod(_apply)


def _are_integers(arguments: dict[str, Any]) -> bool:
    """False too if they name a `dtype`."""
    given = (x for x in tree.leaves(arguments) if x is not None)
    return all(np.asarray(x).dtype.kind in "iu" for x in given)


def _wrapped(name: str) -> Callable[..., Any]:
    function = GRAPH_FUNCTIONS[name]
    signature = inspect.signature(function)
    sizes = [*(_SIZES & signature.parameters.keys()), *_MORE_SIZES.get(name, ())]
    position, theirs = _READ_OTHERWISE.get(name, (math.inf, ""))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"ops.{name} takes ({', '.join(signature.parameters)}): {error}.") from None
        if len(args) > position:
            ours = list(signature.parameters)[int(position)]
            warn(f"ops.{name} takes this position for `{ours}`, and Keras for `{theirs}`. Pass either by name.")
        bound.arguments |= {key: settled(bound.arguments[key]) for key in sizes if key in bound.arguments}
        if symbols_in((args, kwargs)):
            if name in control.__all__ or any(map(inspect.isroutine, tree.leaves((args, kwargs)))):
                raise ArgumentTypeError(f"ops.{name} takes no symbolic tensors. Use it in the `call` of a layer.")
            return _apply(name, *bound.args, **bound.kwargs)
        if name in _ON_STRINGS and bound.arguments.get("dtype") in (None, STRING) and is_text(bound.args[0]):
            return _ON_STRINGS[name](np.array(bound.args[0], object), *bound.args[1:]).view(Result)
        result = run_or_trace(lambda: tree.transform(fixed, function(*bound.args, **bound.kwargs)))
        if name in ("arange", "convert_to_tensor") and isinstance(result, Result) and _are_integers(bound.arguments):
            result.stands_for = INT
        return result

    call.__module__ = f"ggnet.ops.{name}".rpartition(".")[0]
    return call


def enter(*modules: ModuleType, namespace: str = "") -> None:
    """Publishes the `__all__` of these modules in `gg.ops`, or in a namespace of it. An alias stays an alias."""
    for module in modules:
        for plain in module.__all__:
            name, function = f"{namespace}.{plain}".lstrip("."), getattr(module, plain)
            GRAPH_FUNCTIONS[name] = function
            first = _first_names.setdefault((namespace, function), name)
            FUNCTIONS[f"ops.{name}"] = _wrapped(name) if first == name else FUNCTIONS[f"ops.{first}"]


enter(*_BASIC)
later.register(_CATALOGUE)
BASIC_FUNCTIONS = frozenset(GRAPH_FUNCTIONS)
