"""Bare operators and `keras.ops` functions, which Keras lists among a model's layers."""

import inspect
from collections.abc import Mapping
from typing import Any

from ggnet.base import tree
from ggnet.formats.keras import arguments, budget
from ggnet.formats.keras.objects import Objects, Unsupported
from ggnet.graph.dtypes import AS_IN_KERAS
from ggnet.graph.shaping import axis_of
from ggnet.layers.operation import GRAPH_FUNCTIONS, Operation, graph_functions

#: Keras's modules of ops, and what stands before the names of their functions here.
_MODULES = {f"keras.src.ops.{name}": "" for name in ("core", "einops", "linalg", "math", "nn", "numpy")}
_MODULES["keras.src.ops.image"] = "image."
_RENAMED = {"absolute": "abs", "amax": "max", "amin": "min", "truedivide": "divide"}
_RENAMED |= {"batchnorm": "batch_normalization", "layernorm": "layer_normalization", "rmsnorm": "rms_normalization"}
_NEUTRAL: dict[tuple[str, str], list[Any]] = {
    ("normalize", "order"): [2],
    ("normalize", "epsilon"): [None],
}


def is_operation(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("module")).startswith("keras.src.ops.")


def _function_of(entry: Mapping[str, Any]) -> str | None:
    """Keras's class is the function's name in camel case."""
    if entry["module"] not in _MODULES:
        return None
    wanted = _MODULES[entry["module"]] + entry["class_name"].lower()
    return _RENAMED.get(wanted) or next((name for name in graph_functions() if name.replace("_", "") == wanted), None)


def module_of(class_name: str) -> str | None:
    """For a file that names no modules."""
    return next((module for module in _MODULES if _function_of({"module": module, "class_name": class_name})), None)


def _adds_booleans(entry: Mapping[str, Any]) -> bool:
    """To Keras, that is `or`."""
    operands = [x for node in entry["inbound_nodes"] for x in node["args"]]
    return bool(operands) and all(isinstance(x, dict) and x["config"].get("dtype") == "bool" for x in operands)


class Function:
    """Keras keeps some of an op's arguments in its config, and gives the others at the call."""

    def __init__(self, entry: Mapping[str, Any], decode: Objects) -> None:
        if (function := _function_of(entry)) is None:
            raise Unsupported("gg.ops has no such function.")
        if function == "add" and _adds_booleans(entry):
            function = "logical_or"
        self.layer = Operation(function, name=entry["name"])
        self._signature = inspect.signature(GRAPH_FUNCTIONS[function])
        self._options = {}
        budget.check_arguments(entry["config"])
        for name, value in decode(dict(entry["config"])).items():
            if name == "name" or (function, name) == ("unstack", "num") or value in _NEUTRAL.get((function, name), []):
                continue
            if name in self._signature.parameters and (name != "dtype" or value in AS_IN_KERAS):
                self._options[name] = value
            elif not arguments.changes_nothing(name, value):
                raise Unsupported(arguments.unsupported(name, value))

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """The call's arguments take the places that the config leaves open."""
        options, rest, placed = dict(self._options), list(args), []
        for name, parameter in self._signature.parameters.items():
            if not rest or parameter.kind is parameter.VAR_POSITIONAL:
                break
            placed.append(options.pop(name) if name in options else rest.pop(0))
        return self._signature.bind(*placed, *rest, **kwargs, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, bound = self.layer.function, self._bound(args, kwargs)
        given = bound.arguments
        if function == "get_item" and isinstance(given["key"], list):
            given["key"] = tuple(given["key"])
        if function.endswith(("split", "unstack")):
            x = given["x"]
            parts = given.get("indices_or_sections", x.shape[axis_of(given.get("axis", 0), x.ndim)] or 1)
            budget.check_calls(parts if isinstance(parts, int) else len(tree.leaves(parts)))
        return self.layer(*bound.args, **bound.kwargs)
