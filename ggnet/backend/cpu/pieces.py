"""Cross-entropy over a large vocabulary, some rows at a time: from the last layer's product back to its gradients.

So the logits of all rows never exist at once. This is a pass over a graph that has been fused.
"""

import functools
import itertools
from typing import Any

from ggnet.backend.cpu.kernel_calls import KERNEL
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import OUTPUT, Tensor, ancestors

#: Pieces cost a few percent of time, since the kernel's gradient is added up from theirs.
_LEAST_LOGITS, _ROWS = 1 << 24, 512
_BY_ROW = "crossentropy", "first_maximum"


def in_pieces(outputs: list[Tensor]) -> list[Tensor]:
    def sources() -> list[Tensor]:
        logits = (p.unreshaped(x.inputs[0]) for x in ancestors(outputs) if x.op is KERNEL and x.kind == "crossentropy")
        return [x for x in dict.fromkeys(logits) if x.op.name == "matmul" and x.ndim == 2 and _is_large(x)]

    for _ in sources():
        outputs = next(filter(None, (_split(x, outputs) for x in sources())), outputs)
    return outputs


def _is_large(logits: Tensor) -> bool:
    """The kernel's gradient for one piece takes as much memory as so many rows as the kernel has."""
    return logits.size >= _LEAST_LOGITS and logits.shape[0] >= 2 * _ROWS + logits.inputs[0].shape[1]


def _role(node: Tensor, wide: dict[Tensor, str], logits: Tensor) -> str | None:
    """Its pieces are "wide" like the logits, or they are "joined" or "added". None if it needs all rows at once."""
    (rows, width), given = logits.shape, [x in wide for x in node.inputs]
    if node.op is OUTPUT:
        return "wide" if node.size == logits.size else "joined"
    if node.op is KERNEL:
        return "wide" if node.kind in _BY_ROW and not any(given[1:]) else None
    if node.op.name == "matmul" and node.ndim == 2:
        # An activation must wait for the whole sum.
        return "joined" if given == [True, False] else "added" if given == [False, True] and not node.attrs else None
    if node.kind == "sum":
        return "added" if node.attrs["axes"] == tuple(range(node.inputs[0].ndim - 1)) else None
    if node.op is p.BINARY and not all(
        x in wide or x.size == 1 or x.shape == (*node.shape[:-1], 1) for x in node.inputs
    ):
        return None
    is_local = node.op in (p.RESHAPE, p.BINARY, p.AFFINE) or (node.op is p.SOFTMAX and all(given))
    return "wide" if is_local and node.shape[-1] == width and node.size == rows * width else None


def _piece(inputs: list[Any], made: dict[Tensor, Tensor], rows: slice, logits: Tensor, node: Tensor) -> Tensor:
    """`made` has the pieces of the wide nodes so far, each as a matrix."""
    count, width = rows.stop - rows.start, logits.shape[1]

    def own(x: Tensor) -> Tensor:
        return f.reshape(x, (logits.shape[0], -1))[rows] if x.size > 1 else f.reshape(x, ())

    if node is logits:
        return Tensor(node.op, [inputs[0][rows], *inputs[1:]], (count, width), **node.attrs)
    if node.op.name == "matmul":
        a, b = (made.get(x, new) for x, new in zip(node.inputs, inputs, strict=True))
        a = a if node.inputs[0] in made else a[:, rows]
        return Tensor(node.op, [a, b], (a.shape[0], b.shape[1]), **node.attrs)
    given = [made[x] if x in made else own(new) for x, new in zip(node.inputs, inputs, strict=True)]
    if node.op is p.RESHAPE or node.kind == "sum":
        return given[0] if node.op is p.RESHAPE else f.sum(given[0], 0)
    attrs: dict[str, Any] = dict(node.attrs)
    if node.op is KERNEL:
        attrs["shapes"] = tuple((count, width if shape == node.inputs[0].shape else 1) for shape in attrs["shapes"])
        attrs["call"] = attrs["call"]._replace(parameters=(("rows", count), ("width", width)))
        return Tensor(KERNEL, given, (), **attrs)
    return Tensor(
        node.op, given, given[0].attrs["shapes"][attrs["index"]] if node.op is OUTPUT else (count, width), **attrs
    )


def _split(logits: Tensor, outputs: list[Tensor]) -> list[Tensor] | None:
    nodes, wide, ends, later = ancestors(outputs), {logits: "wide"}, dict[Tensor, str](), {logits}
    for node in nodes:
        if any(x in wide for x in node.inputs):
            # What it reads beside them must be known before the first piece. A factor that depends on the loss is not.
            if not (role := _role(node, wide, logits)) or any(x in later and x not in wide for x in node.inputs):
                return None
            (wide if role == "wide" else ends)[node] = role
        if not later.isdisjoint(node.inputs):
            later.add(node)
    if any(y in wide for y in outputs):
        return None

    region, rewriter = [x for x in nodes if x in wide or x in ends], Rewriter(lambda _: None)
    earlier = [x for x in nodes if x.serial < logits.serial]
    rewriter([*earlier, *(x for node in region for x in node.inputs if x not in wide)])
    count, parts = logits.shape[0] // _ROWS, {end: list[Tensor]() for end in ends}
    with trace.Trace().active():
        for start, stop in itertools.pairwise(logits.shape[0] * n // count for n in range(count + 1)):
            made: dict[Tensor, Tensor] = {}
            for node in region:
                inputs = [rewriter.new.get(x) for x in node.inputs]
                piece = trace.in_scope(
                    node.scope, functools.partial(_piece, inputs, made, slice(start, stop), logits), node
                )
                if node in wide:
                    made[node] = piece
                elif ends[node] == "added" and parts[node]:
                    parts[node] = [trace.in_scope(node.scope, parts[node][0].__add__, piece)]
                else:
                    parts[node].append(piece)
        rewriter.new |= {end: p.reshape(p.concat(some, 0), end.shape) for end, some in parts.items()}
    return rewriter(outputs)
