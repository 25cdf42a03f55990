"""NumPy-like functions for writing layers, losses and metrics. Gradients come for free.

Inside a layer's `call` they build the graph, on symbolic tensors they become steps of a functional
model, and on plain arrays they return arrays. There, true is 1.0.
"""

from typing import Any

from ggnet.layers.operation import GRAPH_FUNCTIONS, publish

_PUBLISHED = {name: publish(name) for name in GRAPH_FUNCTIONS}
_PUBLISHED |= {"absolute": _PUBLISHED["abs"], "swish": _PUBLISHED["silu"]}
__all__ = ["ndim", "shape", *sorted(_PUBLISHED)]


def shape(x: Any) -> tuple[Any, ...]:
    """The shape of `x`. Inside `call`, every size is a number."""
    return tuple(x.shape)


def ndim(x: Any) -> int:
    """The number of axes of `x`."""
    return len(x.shape)


def __getattr__(name: str) -> Any:
    if name not in _PUBLISHED:
        raise AttributeError(f"gg.ops has no function {name!r}.")
    return _PUBLISHED[name]


def __dir__() -> list[str]:
    return __all__
