"""Differentiation, from graph to graph. It knows no backend."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

from ggnet.base import tree
from ggnet.graph import composites, primitives, trace
from ggnet.graph.dtypes import BOOL, INT
from ggnet.graph.tensor import OUTPUT, Before, Op, Shape, Tensor, ancestors, copy


def gradients(loss: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of `loss` for each source; None where the loss does not depend on it."""
    return pull([loss], [primitives.full(loss.shape, 1)], sources, set())


def pull(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], sources: Sequence[Tensor], ends: Container[Tensor]
) -> list[Tensor | None]:
    """The vector-Jacobian product. It does not look behind the tensors in `ends`."""
    seeds: dict[Tensor, Tensor] = {}
    # In a trace of its own, where no variable reads as the value that it was assigned.
    with trace.Trace().active():
        for y, g in zip(outputs, cotangents, strict=True):
            if g is not None and y.dtype not in (INT, BOOL):
                seeds[y] = _add(seeds.get(y), g)
        return _pull(seeds, sources, ends)


def push(
    outputs: Sequence[Tensor], sources: Sequence[Tensor], tangents: Sequence[Tensor], ends: Container[Tensor]
) -> list[Tensor | None]:
    """The Jacobian-vector product. `pull` is linear in its cotangents, so pulling it in turn transposes it."""
    before, cotangents = Before(), [copy(primitives.full(y.shape, 0)) for y in outputs]
    return pull(filled(pull(outputs, cotangents, sources, ends), sources), tangents, cotangents, before)


def filled(parts: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    return [primitives.full(x.shape, 0) if part is None else part for part, x in zip(parts, like, strict=True)]


def _pull(seeds: Mapping[Tensor, Tensor], sources: Sequence[Tensor], ends: Container[Tensor]) -> list[Tensor | None]:
    # Only nodes between the sources and the seeds are visited, so frozen layers cost nothing.
    between, nodes = set(sources), []
    for node in ancestors(seeds, ends):
        has_slope = node.dtype not in (INT, BOOL) and (node.op.gradient or node.op.definition or node.op is OUTPUT)
        if has_slope and not between.isdisjoint(node.inputs):
            between.add(node)
            nodes.append(node)

    found: dict[Tensor, Any] = dict(seeds)
    for node in reversed(nodes):
        if (g := found.get(node)) is None:
            continue
        with trace.scoped(f"{node.scope.removesuffix(':backward')}:backward"):
            if node.op is OUTPUT:
                parts = found.setdefault(node.inputs[0], [None] * len(node.inputs[0].attrs["shapes"]))
                parts[node.attrs["index"]] = _add(parts[node.attrs["index"]], g)
                continue
            for x, part in zip(node.inputs, (node.op.gradient or _composite_gradient)(node, g), strict=True):
                if part is not None and x in between:
                    found[x] = _add(found.get(x), unbroadcast(part, x.shape))
    return [found.get(source) for source in sources]


def _composite_gradient(node: Tensor, g: Any) -> Any:
    return composites.node_of(_gradient_op(node.op), [g, *composites.arguments(node)], [x.shape for x in node.inputs])


@functools.cache
def _gradient_op(op: Op) -> Op:
    """The composite `<name>_gradient(g, *arguments)`. A backend may have a form for it, and it has a gradient too."""

    def definition(g: Any, *arguments: Any) -> list[Tensor]:
        sources: list[Tensor] = []

        def source(x: Tensor) -> Tensor:
            # One tensor may be two of the arguments, or follow from another.
            sources.append(copy(x))
            return sources[-1]

        assert op.definition
        results = tree.leaves(op.definition(*composites.with_tensors(source, arguments)))
        return filled(pull(results, tree.leaves(g), sources, set(sources)), sources)

    return Op(f"{op.name}_gradient", definition=definition)


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else primitives.binary("add", total, part)


def unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return primitives.reshape(primitives.reduce_sum(g, axes), shape)
