"""Trading time for memory: a function's inner values are computed again for its gradient."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.errors import ArgumentTypeError
from ggnet.graph import trace
from ggnet.graph.recomputing import recomputed
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import symbols_in


class Remat(Layer):
    """What `gg.remat` makes of a layer."""

    layer: Annotated[Layer, checks.instance_of(Layer, "a layer")]
    supports_masking = True
    _takes_list = None
    _fixed = ("layer",)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return recomputed(self.layer, *args, **kwargs)

    def compute_mask(self, inputs: Any, mask: Any) -> None:
        """The outputs keep those that the layer gave them."""


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, but keeping only its inputs for the gradient. The rest is computed a second time, to save memory.

    `f` is a layer, or any function inside a `call` or a transform. Values and derivatives stay the same: it is traced
    once, so dropout draws one mask and running statistics move once.

    Example:
        >>> wide = gg.Sequential([L.Dense(64, "relu"), L.Dense(8)])
        >>> gg.Sequential([gg.Input((8,)), gg.remat(wide)]).output_shape
        (None, 8)
    """
    checks.checked("remat", "f", f, checks.function)
    if isinstance(f, Layer) and (trace.is_building() or not trace.is_active()):
        return Remat(f, name=f.name)

    @functools.wraps(f, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if symbols_in((args, kwargs)):
            raise ArgumentTypeError("remat cannot draw a model with a function. Give it a layer or a model.")
        return recomputed(f, *args, **kwargs)

    return run


def unwrapped(path: str, layers: dict[str, Layer]) -> str:
    """A layer's path as it would be without `gg.remat`. `layers` has those around it, by their paths."""
    *outer, last = path.split("/")
    kept = (x for n, x in enumerate(outer, 1) if not isinstance(layers.get("/".join(outer[:n])), Remat))
    return "/".join([*kept, last])
