"""NumPy-like functions for writing layers, losses and metrics. Gradients come for free.

Inside a layer's `call` they build the graph, on symbolic tensors they become steps of a functional
model, and on plain arrays they return arrays. There, true is 1.0.
"""

import functools
from collections.abc import Callable
from typing import Any

from ggnet.base import checks
from ggnet.errors import ArgumentTypeError
from ggnet.graph import custom
from ggnet.layers.operation import GRAPH_FUNCTIONS, publish
from ggnet.layers.symbolic import symbols_in
from ggnet.tracing.function import run_or_trace

_PUBLISHED = {name: publish(name) for name in GRAPH_FUNCTIONS}
_PUBLISHED |= {"absolute": _PUBLISHED["abs"], "swish": _PUBLISHED["silu"]}
__all__ = ["custom_gradient", "ndim", "shape", *sorted(_PUBLISHED)]


def shape(x: Any) -> tuple[Any, ...]:
    """The shape of `x`. Inside `call`, every size is a number."""
    return tuple(x.shape)


def ndim(x: Any) -> int:
    """The number of axes of `x`."""
    return len(x.shape)


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function of tensors that returns `(output, grad)`.

    `grad(upstream)` takes the gradient of each output, and returns that of each positional argument. Weights that `f`
    reads by itself keep their usual gradient.
    """
    checks.checked("custom_gradient", "f", f, checks.function)

    @functools.wraps(f)
    def with_own_gradient(*args: Any, **kwargs: Any) -> Any:
        if symbols_in((args, kwargs)):
            raise ArgumentTypeError(
                "A custom_gradient takes no symbolic tensors. Use it in a Lambda or a layer's `call`."
            )
        return run_or_trace(lambda: custom.call(f, args, kwargs))

    return with_own_gradient


def __getattr__(name: str) -> Any:
    if name not in _PUBLISHED:
        raise AttributeError(f"gg.ops has no function {name!r}.")
    return _PUBLISHED[name]


def __dir__() -> list[str]:
    return __all__
