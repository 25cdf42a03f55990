"""Reverse-mode differentiation, from graph to graph."""

from collections.abc import Sequence
from typing import Any

from ggnet.graph import primitives, trace
from ggnet.graph.tensor import OUTPUT, Shape, Tensor, ancestors


def gradients(loss: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of `loss` for each source; None where the loss does not depend on it."""
    # Only nodes between the sources and the loss are visited, so frozen layers cost nothing.
    wanted = set(sources)
    between = set(wanted)
    nodes = []
    for node in ancestors([loss]):
        if (node.op.gradient or node.op is OUTPUT) and not between.isdisjoint(node.inputs):
            between.add(node)
            nodes.append(node)

    found: dict[Tensor, Any] = {loss: primitives.full(loss.shape, 1)}
    for node in reversed(nodes):
        if (g := found.get(node)) is None:
            continue
        with trace.scoped(f"{node.scope}:backward"):
            if node.op.gradient is None:
                parent, index = node.inputs[0], node.attrs["index"]
                if parent not in found:
                    found[parent] = [None] * len(parent.attrs["shapes"])
                found[parent][index] = _add(found[parent][index], g)
                continue
            for x, part in zip(node.inputs, node.op.gradient(node, g), strict=True):
                if part is not None and x in between:
                    found[x] = _add(found.get(x), _unbroadcast(part, x.shape))
    return [found.get(source) for source in sources]


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else primitives.binary("add", total, part)


def _unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return primitives.reshape(primitives.reduce_sum(g, axes), shape)
