"""Graph functions as they are published: on graph tensors, on symbols, and on plain arrays."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any

from ggnet.base import checks, names
from ggnet.base.codec import FUNCTIONS
from ggnet.base.warning import warn
from ggnet.errors import ArgumentTypeError
from ggnet.graph import arithmetic, casts, control, delta, nonlinear, shaping
from ggnet.graph.tensor import fixed
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import Symbol, symbols_in
from ggnet.tracing.function import run_or_trace

GRAPH_FUNCTIONS = {
    name: getattr(module, name)
    for module in (nonlinear, arithmetic, casts, shaping, control, delta)
    for name in module.__all__
}
#: Per function, the position that Keras gives to another argument, and that argument.
_READ_OTHERWISE = {"normalize": (2, "order"), "unstack": (1, "num")}


class Operation(Layer):
    """A function of `gg.ops` or an operator, as a step of a functional model. As in Keras, it drops masks."""

    function: Annotated[str, checks.one_of(*GRAPH_FUNCTIONS)]
    _takes_list = None

    def __post_init__(self) -> None:
        self.__dict__["name"] = self.name or names.automatic(self.function)
        super().__post_init__()

    @staticmethod
    def _as_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return GRAPH_FUNCTIONS[self.function](*args, **kwargs)


def _apply(function: str, *args: Any, **kwargs: Any) -> Any:
    return Operation(function)._call_on_symbols(args, kwargs)


Symbol.apply = staticmethod(_apply)


def publish(name: str) -> Callable[..., Any]:
    function = GRAPH_FUNCTIONS[name]
    signature = inspect.signature(function)
    position, theirs = _READ_OTHERWISE.get(name, (math.inf, ""))

    @functools.wraps(function)
    def published(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"ops.{name} takes ({', '.join(signature.parameters)}): {error}.") from None
        if len(args) > position:
            ours = list(signature.parameters)[int(position)]
            warn(f"ops.{name} takes this position for `{ours}`, and Keras for `{theirs}`. Pass either by name.")
        if symbols_in((args, kwargs)):
            if name in control.__all__:
                raise ArgumentTypeError(f"ops.{name} takes no symbolic tensors. Use it in the `call` of a layer.")
            return _apply(name, *bound.args, **bound.kwargs)
        return run_or_trace(lambda: fixed(function(*args, **kwargs)))

    published.__module__ = "ggnet.ops"
    FUNCTIONS[f"ops.{name}"] = published
    return published
