"""The one place where neighbouring ops become one kernel."""

import math
from collections import Counter

from ggnet.backend.cpu.forms import KERNEL
from ggnet.graph import primitives as p
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import OUTPUT, Op, Tensor, ancestors, outputs_of

#: With a bias as its third input, and an `activation`.
_PRODUCT = Op("matmul")
_FOLD_PRODUCT = Op("fold_product")


def fused(outputs: list[Tensor]) -> list[Tensor]:
    nodes = ancestors(outputs)
    uses, shared = Counter([*outputs, *(x for node in nodes for x in node.inputs)]), set[Tensor]()

    def product_behind(x: Tensor) -> Tensor | None:
        """One that nothing else needs, and that has no activation yet."""
        while x.op is p.RESHAPE and x not in shared:
            x = x.inputs[0]
        return x if x.op.name == "matmul" and x not in shared and not x.attrs.get("activation") else None

    def rule(y: Tensor) -> Tensor | None:
        if (kind := y.kind) in ("relu_gradient", "tanh_gradient", "sigmoid_gradient"):
            return _before_unpooling(y)
        if not (kind in ("add", "relu", "tanh", "fold") and (x := product_behind(y.inputs[0])) is not None):
            return None
        if y.op is p.UNARY:
            return p.reshape(Tensor(_PRODUCT, x.inputs, x.shape, activation=y.kind), y.shape)
        if len(x.inputs) > 2:
            return None
        if y.op is p.FOLD:
            # A convolution's input gradient, or a transposed convolution, without storing the patches.
            patches = y.inputs[0].shape
            fits = x.shape == (math.prod(patches[:3]), math.prod(patches[3:]))
            return Tensor(_FOLD_PRODUCT, x.inputs, y.shape, window=y.attrs["window"], patches=patches) if fits else None
        is_bias = y.inputs[1].shape == x.shape[-1:] == y.shape[-1:] and x.size == y.size
        return p.reshape(Tensor(_PRODUCT, [*x.inputs, y.inputs[1]], x.shape), y.shape) if is_bias else None

    rewriter = Rewriter(rule)
    for node in nodes:
        rewriter.visit(node)
        if uses[node] > 1:
            shared |= {rewriter.new[node], p.unreshaped(rewriter.new[node])}
    return rewriter(outputs)


def _before_unpooling(slope: Tensor) -> Tensor | None:
    """Only the maxima get a gradient, so an activation's slope is taken on the small side of the pooling."""
    y, g = map(p.unreshaped, slope.inputs)
    unpool = g.inputs[0] if g.op is OUTPUT else g
    if not (unpool.op is KERNEL and unpool.kind == "max_pool" and len(unpool.inputs) == 3):
        return None
    x, pooled, pooled_g = unpool.inputs
    if p.unreshaped(x) is not y:
        return None
    return p.reshape(outputs_of(unpool.on([x, pooled, p.binary(slope.kind, pooled, pooled_g)]))[0], slope.shape)
