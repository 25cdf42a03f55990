"""The traces of one function at several sizes, as one graph whose numbers may be free."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ggnet.graph import composites
from ggnet.graph.dtypes import INT
from ggnet.graph.primitives import unmoved
from ggnet.graph.tensor import CONSTANT, PLACEHOLDER, VARIABLE, Array, Tensor, ancestors


class Free(tuple[Any, ...]):
    """A number that differs between the traces."""


def joined(values: Iterable[Any]) -> Any:
    found = Free(values)
    return found[0] if len(set(found)) == 1 else found


def each(function: Callable[..., Any], *numbers: Any) -> Any:
    """Arithmetic on numbers that may be free."""
    count = max((len(x) for x in numbers if isinstance(x, Free)), default=1)
    return joined(map(function, *(x if isinstance(x, Free) else [x] * count for x in numbers)))


def values_of(constant: Tensor) -> Array:
    return np.asarray(constant.attrs["whole"], np.int32) if constant.dtype == INT else constant.attrs["value"]


class Unlike(Exception):
    """The traces differ in their ops."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        #: That of the trace which has an op more.
        self.scope = max(tensors, key=lambda x: len(ancestors([x]))).scope


class Node:
    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self.tensors, self.first = tensors, tensors[0]
        self.op, self.dtype, self.attrs = self.first.op, self.first.dtype, self.first.attrs
        if len({(x.op.name, x.kind, x.ndim, x.dtype, len(x.inputs)) for x in tensors}) > 1:
            raise Unlike(tensors)
        self.shape = self.numbers(lambda x: x.shape)
        self.inputs: list[Node] = []
        #: Whether it has the same values in every run.
        self.is_fixed = False
        #: Whether it follows from an input.
        self.is_live = self.op is PLACEHOLDER

    def numbers(self, get: Callable[[Tensor], Sequence[Any]]) -> list[Any]:
        return list(map(joined, zip(*map(get, self.tensors), strict=True)))

    def arguments(self) -> list[Any]:
        """As `composites.arguments`, with nodes for the tensors."""
        inputs = iter(self.inputs)
        return composites.with_tensors(lambda _: next(inputs), composites.arguments(self.first))

    def array(self) -> Array:
        """Of one that `is_fixed`."""
        source: Any = unmoved(self.first)
        if source.op not in (VARIABLE, CONSTANT):
            return np.asarray(Tensor.computed(self.first))
        return np.reshape(source.numpy() if source.op is VARIABLE else values_of(source), self.first.shape)


def zipped(outputs: Iterable[tuple[Tensor, ...]], known: dict[Tensor, Node]) -> list[Node]:
    """The nodes that are not yet `known`, in an order to compute in. Each is known by its tensor in the first trace."""
    pending, new = list(outputs), []
    while pending:
        if (node := known.get((tensors := pending.pop())[0])) is None:
            new.append(known.setdefault(tensors[0], Node(tensors)))
            pending += zip(*(x.inputs for x in tensors), strict=True)
        elif any(x is not y for x, y in zip(node.tensors, tensors, strict=True)):
            raise Unlike((*tensors, *node.tensors))
    new.sort(key=lambda node: node.first.serial)
    for node in new:
        node.inputs = [known[x] for x in node.first.inputs]
        node.is_live |= any(x.is_live for x in node.inputs)
        if node.op is CONSTANT:
            node.is_fixed = all(np.array_equal(values_of(x), values_of(node.first), True) for x in node.tensors[1:])
        elif node.op is VARIABLE or (node.inputs and all(x.is_fixed for x in node.inputs)):
            node.is_fixed = len({repr((x.shape, x.attrs)) for x in node.tensors}) == 1
    return new
