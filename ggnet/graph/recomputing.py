"""Functions whose gradient computes their inner values again, so that those need not be kept."""

import functools
from collections.abc import Callable
from typing import Any

from ggnet.base import tree
from ggnet.graph import autodiff, composites, trace
from ggnet.graph import primitives as p
from ggnet.graph.bodies import Body
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.tensor import VARIABLE, Before, Op, Tensor, ancestors, copy


def _afresh(x: Tensor) -> Tensor:
    """The same values in other memory, or lowering would see that all that follows has been computed before."""
    is_data = x.op is not VARIABLE and x.dtype == FLOAT
    return Tensor(p.AFFINE, [x], x.shape, scale=1.0, offset=-0.0) if is_data else copy(x)


def _gradient(node: Tensor, gs: list[Tensor | None]) -> list[Tensor | None]:
    body, ys, outside, captured = composites.arguments(node)
    before, sources = Before(), list(map(_afresh, outside))
    again = body(sources, captured)
    for x in ancestors(again, before):
        x.scope = f"{x.scope.removesuffix(':backward')}:backward"
    return [*[None] * len(ys), *autodiff.pull(again, gs, sources, set(sources)), *[None] * len(captured)]


_RECOMPUTED = Op("remat", _gradient, definition=lambda body, ys, outside, captured: ys)


def _tail(y: Tensor) -> list[Tensor]:
    """From the logits to `y`, if it ends in a softmax or a sigmoid, so that a loss still finds them. Otherwise `y`."""
    tail = [y]
    while tail[0].op in (p.RESHAPE, p.TRANSPOSE):
        tail.insert(0, tail[0].inputs[0])
    return [tail[0].inputs[0], *tail] if tail[0].kind in ("softmax", "sigmoid") else [y]


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`. It is traced once, as any other, so its noise and its assignments happen once."""
    before, result = Before(), function(*args, **kwargs)
    if not trace.is_active() or trace.current().is_dry:
        return result
    found = [y for y in tree.leaves(result) if isinstance(y, Tensor) and y.dtype == FLOAT and y not in before]
    tails = {y: tail for y in found if (tail := _tail(y))[0] not in before}
    if not (ys := list(dict.fromkeys(tail[0] for tail in tails.values()))):
        return result
    outside = list(dict.fromkeys(x for node in ancestors(ys, before) for x in node.inputs if x in before))
    body = Body(outside, ys, before)
    marked = dict(
        zip(ys, composites.node_of(_RECOMPUTED, [body, ys, outside, body.captured], [y.shape for y in ys]), strict=True)
    )
    new = {
        id(y): p.with_mask(functools.reduce(lambda x, node: node.on([x]), rest, marked[first]), y.mask)
        for y, (first, *rest) in tails.items()
    }
    return tree.transform(lambda y: new.get(id(y), y), result)
