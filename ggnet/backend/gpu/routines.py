"""What the GPU's forms share. Each stands in for the composite of its name, and must give the same values.

A form is written in other ops, or as a routine: ggml calls on views. A gradient that needs what the forward pass has
computed asks for it again, and lowering runs it once.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ggnet.graph.tensor import Op, Shape, Tensor, several

if TYPE_CHECKING:
    from ggnet.backend.gpu.dispatches import VulkanLowering

Gpu: TypeAlias = "VulkanLowering"
F = TypeVar("F", bound=Callable[..., Any])
FORMS: dict[str, Callable[..., Any]] = {}
ROUTINE = Op("routine")


def form(function: F) -> F:
    FORMS[function.__name__] = function
    return function


def routine(call: Callable[..., Any], inputs: Sequence[Tensor], shapes: Shape | list[Shape], *parameters: Any) -> Any:
    """The node that `call(gpu, *views, *parameters)` lowers; its outputs for a list of shapes."""
    attrs = {"call": call, "parameters": parameters, "function": call.__name__.lstrip("_")}
    return (
        several(ROUTINE, inputs, shapes, **attrs)
        if isinstance(shapes, list)
        else Tensor(ROUTINE, inputs, shapes, **attrs)
    )


def is_from(x: Tensor, call: Callable[..., Any]) -> bool:
    return x.op is ROUTINE and x.attrs["call"] is call


def divisor(size: int, least: int, most: int) -> int | None:
    """The largest one in a range."""
    return next((part for part in range(most, least - 1, -1) if size % part == 0), None)
