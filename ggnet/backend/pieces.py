"""Cross-entropy over a large vocabulary, some rows at a time: from the last layer's product back to its gradients.

So the logits of all rows never exist at once. This is a pass over a graph that still has its composites.
"""

import functools
import itertools
from typing import Any

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import OUTPUT, Shape, Tensor, ancestors

#: Pieces cost a few percent of time, and more where the kernel's gradient is added up from theirs.
_LEAST_LOGITS, _ROWS, _LEAST_ROWS = 1 << 24, 512, 64
_BY_ROW = "sparse_crossentropy", "first_maximum"
#: The pieces of a node are as wide as the logits, or they are joined row by row, or they are added up.
_WIDE, _JOINED, _ADDED = "wide", "joined", "added"


def _product_behind(logits: Tensor) -> Tensor | None:
    while logits.op.name == "reshape" or (logits.kind == "add" and logits.inputs[1].shape == logits.shape[-1:]):
        logits = logits.inputs[0]
    return logits if logits.kind == "dense" or (logits.kind == "matmul" and logits.ndim == 2) else None


def in_pieces(outputs: list[Tensor]) -> list[Tensor]:
    def sources() -> list[Tensor]:
        losses = [x for x in ancestors(outputs) if x.kind.startswith("sparse_crossentropy")]
        found = dict.fromkeys(_product_behind(x.inputs[-2]) for x in losses)
        return [x for x in found if x is not None and x.size >= _LEAST_LOGITS]

    for _ in sources():
        outputs = next(filter(None, (_split(x, outputs) for x in sources())), outputs)
    return outputs


def _role(node: Tensor, wide: dict[Tensor, str], logits: Tensor) -> str | None:
    """None if it needs all rows at once."""
    width, given, kind = logits.shape[-1], [x in wide for x in node.inputs], node.kind
    if node.op is OUTPUT:
        roles = (_JOINED, _ADDED, _ADDED) if node.inputs[0].kind == "dense_gradient" else (_WIDE, _JOINED)
        return roles[node.attrs["index"]]
    if kind in ("dense_gradient", "sparse_crossentropy_gradient"):
        return _WIDE if sum(given) == 1 and given[kind != "dense_gradient"] else None
    if kind in _BY_ROW:
        return None if any(given[1:]) else _JOINED
    if kind == "matmul" and node.ndim == 2:
        return _JOINED if given == [True, False] else _ADDED if given == [False, True] else None
    if kind == "sum":
        return _ADDED if node.attrs["axes"] == tuple(range(node.inputs[0].ndim - 1)) else None
    if node.op is p.BINARY and not all(
        x in wide or x.size == 1 or x.shape in ((width,), (*node.shape[:-1], 1)) for x in node.inputs
    ):
        return None
    is_local = node.op.name == "reshape" or node.op in (p.BINARY, p.AFFINE, p.SOFTMAX)
    return _WIDE if is_local and node.shape[-1] == width and node.size == logits.size else None


def _piece(inputs: list[Any], made: dict[Tensor, Tensor], rows: slice, logits: Tensor, node: Tensor) -> Tensor:
    """`made` has the pieces of the wide nodes so far, each as a matrix."""
    count, width, kind = rows.stop - rows.start, logits.shape[-1], node.kind

    def own(x: Tensor) -> Tensor:
        return f.get_item(f.reshape(x, (logits.size // width, -1)), rows)

    def like(given: list[Tensor], shape: Shape) -> Tensor:
        shapes = {"shapes": tuple(x.shape for x in given[1:])} if "shapes" in node.attrs else {}
        return Tensor(node.op, given, () if shapes else shape, node.dtype, **node.attrs | shapes)

    given = [made.get(x, new) for x, new in zip(node.inputs, inputs, strict=True)]
    others = [(x in made, new) for x, new in zip(node.inputs, given, strict=True)]
    if node is logits:
        return like([own(given[0]), *given[1:]], (count, width))
    if node.op is OUTPUT:
        return like(given, given[0].attrs["shapes"][node.attrs["index"]])
    if kind == "dense_gradient":
        return like([given[0], own(given[1]), *given[2:]], ())
    if kind == "matmul":
        return p.matmul(given[0] if node.inputs[0] in made else given[0][:, rows], given[1])
    if kind == "sum":
        return f.sum(given[0], 0)
    if kind.startswith(_BY_ROW):
        shape = (count, 1) if kind == "first_maximum" else (count,)
        return like([x if is_wide else own(x)[:, 0] for is_wide, x in others], shape)
    given = [x if is_wide else f.reshape(x, -1) if x.size == 1 or x.ndim == 1 else own(x) for is_wide, x in others]
    return like(given, (count, width))


def _count(logits: Tensor, has_sums: bool) -> int:
    rows = logits.size // logits.shape[-1]
    if not has_sums:
        return -(-rows // min(max(_LEAST_LOGITS * 3 // 4 // logits.shape[-1], _LEAST_ROWS), _ROWS))
    # The kernel's gradient for one piece takes as much memory as so many rows as the kernel has.
    return rows // _ROWS if rows >= 2 * _ROWS + logits.inputs[0].shape[-1] else 1


def _split(logits: Tensor, outputs: list[Tensor]) -> list[Tensor] | None:
    nodes, wide, ends, later = ancestors(outputs), {logits: _WIDE}, dict[Tensor, str](), {logits}
    for node in nodes:
        if any(x in wide for x in node.inputs):
            # What it reads beside them must be known before the first piece. A factor that depends on the loss is not.
            if not (role := _role(node, wide, logits)) or any(x in later and x not in wide for x in node.inputs):
                return None
            (wide if role == _WIDE else ends)[node] = role
        if not later.isdisjoint(node.inputs):
            later.add(node)
    if any(y in wide for y in outputs) or (count := _count(logits, _ADDED in ends.values())) < 2:
        return None

    region, rewriter = [x for x in nodes if x in wide or x in ends], Rewriter(lambda _: None)
    earlier = [x for x in nodes if x.serial < logits.serial]
    rewriter([*earlier, *(x for node in region for x in node.inputs if x not in wide)])
    rows, parts = logits.size // logits.shape[-1], {end: list[Tensor]() for end in ends}
    with trace.Trace().active():
        for start, stop in itertools.pairwise(rows * n // count for n in range(count + 1)):
            made: dict[Tensor, Tensor] = {}
            for node in region:
                inputs = [rewriter.new.get(x) for x in node.inputs]
                piece = trace.in_scope(
                    node.scope, functools.partial(_piece, inputs, made, slice(start, stop), logits), node
                )
                if node in wide:
                    made[node] = piece
                elif ends[node] == _ADDED and parts[node]:
                    parts[node] = [trace.in_scope(node.scope, parts[node][0].__add__, piece)]
                else:
                    parts[node].append(piece)
        rewriter.new |= {end: p.reshape(p.concat(some, 0), end.shape) for end, some in parts.items()}
    return rewriter(outputs)
