"""The nodes of a graph.

Every tensor holds float32. Integers and booleans are floats with exact values, which covers
labels and token ids up to `LARGEST_INDEX`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph import trace
from ggnet.graph.operators import Operators

Shape = tuple[int, ...]
Array = NDArray[Any]
LARGEST_INDEX = 2**24

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Op:
    """A kind of node. The backend lowers it by name.

    `gradient(node, g)` gives one gradient (or None) per input; autodiff undoes broadcasting.
    For a node with several outputs, `g` is a list with None for the unused ones.
    """

    name: str
    gradient: Callable[["Tensor", Any], Sequence["Tensor | None"]] | None = None


PLACEHOLDER, CONSTANT, VARIABLE, OUTPUT = map(Op, ("placeholder", "constant", "variable", "output"))


class Tensor(Operators):
    __slots__ = ("attrs", "inputs", "mask", "op", "scope", "serial", "shape")
    functions: ClassVar[Any]
    shape: Shape

    def __init__(self, op: Op, inputs: Sequence["Tensor"], shape: Iterable[int], /, **attrs: Any) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = tuple(shape)
        self.attrs = attrs
        self.mask: Tensor | None = None
        self.serial = next(_serials)
        self.scope = trace.scope()
        if self.shape and min(self.shape) < 1:
            given = " and ".join(str(x.shape) for x in self.inputs) or "its input"
            raise ShapeError(f"{op.name} of {given} would give the empty shape {self.shape}.")

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def _apply(self, function: str, *args: Any) -> Any:
        return getattr(self.functions, function)(*args)

    def __repr__(self) -> str:
        return f"<Tensor {self.op.name} {self.shape}>"


def placeholder(shape: Iterable[int]) -> Tensor:
    return Tensor(PLACEHOLDER, (), shape)


def constant(value: Any) -> Tensor:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"Expected a tensor, a number or an array of numbers, got {value!r:.100}.")
    with np.errstate(over="ignore"):
        return Tensor(CONSTANT, (), array.shape, value=array.astype(np.float32, order="C"))


def as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return constant(value)
    # A variable that was assigned earlier in this trace reads as its new value.
    return trace.current().updates.get(value, value) if value.op is VARIABLE else value


def several(op: Op, inputs: Sequence[Tensor], shapes: Sequence[Shape], /, **attrs: Any) -> list[Tensor]:
    """The outputs of a new node that has more than one."""
    return outputs_of(Tensor(op, inputs, (), shapes=tuple(shapes), **attrs))


def outputs_of(node: Tensor) -> list[Tensor]:
    return [Tensor(OUTPUT, (node,), shape, index=i) for i, shape in enumerate(node.attrs["shapes"])]


def ancestors(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Everything that `outputs` need, in order of creation, which is an order to compute in."""
    pending = list(outputs)
    found: dict[Tensor, None] = {}
    while pending:
        if (tensor := pending.pop()) not in found:
            found[tensor] = None
            pending += tensor.inputs
    return sorted(found, key=lambda tensor: tensor.serial)
