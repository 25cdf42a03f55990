"""Where a product or a convolution takes over the work of the ops behind it. `chains.py` joins the rest."""

import math
from collections import Counter

from ggnet.backend.cpu.kernel_calls import KERNEL, call_behind
from ggnet.graph import composites, nn, trace
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import CONSTANT, OUTPUT, Op, Tensor, ancestors, outputs_of

#: With a bias as its third input, and a `ceiling` or `is_tanh` as in kernels.h.
_PRODUCT = Op("matmul")
#: Of matrices, with any third input added. The second may be quantized, as `quantized_forms.py` says.
PRODUCT_ONTO = Op("product_onto")
_FOLD_PRODUCT = Op("fold_product")
_LINEAR = "dense", "convolve", "convolve_depthwise"


def _uses(nodes: list[Tensor], outputs: list[Tensor]) -> Counter[Tensor]:
    return Counter([*outputs, *(x for node in nodes for x in node.inputs)])


def simplified(outputs: list[Tensor]) -> list[Tensor]:
    """A batch norm with fixed statistics goes into the kernel before it, if that is far smaller than its results."""
    nodes = ancestors(outputs)
    if not any(node.kind == "standardize" for node in nodes):
        return outputs
    uses, rewriter = _uses(nodes, outputs), Rewriter(lambda _: None)

    def folded(y: Tensor) -> Tensor | None:
        if (centred := y.inputs[0]).kind != "subtract" or uses[centred] > 1:
            return None
        x, mean = centred.inputs
        while x.op is p.RESHAPE and uses[x] == 1 and x.shape[-1:] == x.inputs[0].shape[-1:]:
            x = x.inputs[0]
        by_filter = all(one.shape == x.shape[-1:] for one in (mean, *y.inputs[1:]))
        if not (x.kind in _LINEAR and uses[x] == 1 and by_filter and 4 * x.inputs[1].size <= x.size):
            return None
        inputs, weights, bias, *rest = composites.arguments(rewriter.new[x])
        if getattr(p.unreshaped(weights), "packed", None):
            return None
        _, variance, scale, offset, epsilon = composites.arguments(rewriter.new[y])
        scaled = nn.standardize(f.reshape(weights, (-1, x.shape[-1])), variance, scale, None, epsilon)
        bias = nn.standardize(nn.biased(-rewriter.new[mean], bias), variance, scale, offset, epsilon)
        return p.reshape(getattr(nn, x.kind)(inputs, f.reshape(scaled, weights.shape), bias, *rest), y.shape)

    with trace.Trace().active():
        for node in nodes:
            rewriter.visit(node)
            if node.kind == "standardize" and (result := trace.in_scope(node.scope, folded, node)) is not None:
                rewriter.new[node] = result
    return rewriter(outputs)


def _ceiling(y: Tensor, so_far: float) -> float:
    """That of a relu, or of a relu and this minimum. 0 for any other op."""
    if y.kind == "relu" and not so_far:
        return math.inf
    if y.kind != "minimum" or y.inputs[1].op is not CONSTANT or y.inputs[1].size > 1:
        return 0
    return min(so_far, value) if (value := y.inputs[1].attrs["value"].item()) > 0 else 0


def fused(outputs: list[Tensor]) -> list[Tensor]:
    nodes = ancestors(outputs)
    uses, shared = _uses(nodes, outputs), set[Tensor]()

    def unshared(x: Tensor) -> Tensor:
        while x.op is p.RESHAPE and x not in shared:
            x = x.inputs[0]
        return x

    def rule(y: Tensor) -> Tensor | None:
        if (kind := y.kind) in ("relu_gradient", "tanh_gradient", "sigmoid_gradient"):
            return _before_unpooling(y)
        if kind not in ("add", "relu", "minimum", "tanh", "fold"):
            return None
        x, *others = map(unshared, y.inputs)
        if kind == "add" and (result := _sum_of_products(y, [x, *others], shared)) is not None:
            return p.reshape(result, y.shape)
        if x in shared:
            return None
        result = _after_product(y, x) if x.op.name == "matmul" else _after_kernel(y, x)
        return None if result is None else p.reshape(result, y.shape)

    rewriter = Rewriter(rule)
    for node in nodes:
        rewriter.visit(node)
        if uses[node] > 1:
            shared |= {rewriter.new[node], p.unreshaped(rewriter.new[node])}
    return rewriter(outputs)


def _depth(x: Tensor) -> int:
    """Of a product of matrices that could take an addend; otherwise 0."""
    is_plain = (x.op is p.MATMUL or x.op is PRODUCT_ONTO) and len(x.inputs) == x.ndim == 2
    return x.inputs[0].shape[1] if is_plain else 0


def _sum_of_products(y: Tensor, terms: list[Tensor], shared: set[Tensor]) -> Tensor | None:
    """The deeper product adds the other as it stores its results, which costs it next to nothing."""
    other, x = sorted(terms, key=_depth)
    if not _depth(x) or x in shared or other.op.name not in ("matmul", "product_onto"):
        return None
    fits = other.shape == x.shape and y.inputs[0].shape == y.inputs[1].shape
    return Tensor(PRODUCT_ONTO, [*x.inputs, other], x.shape, **x.attrs) if fits else None


def _after_kernel(y: Tensor, x: Tensor) -> Tensor | None:
    if (node := call_behind(x)) is None or "ceiling" not in (parameters := dict(node.attrs["call"].parameters)):
        return None
    if "g" in node.attrs["call"].inputs or not (ceiling := _ceiling(y, parameters["ceiling"])):
        return None
    call = node.attrs["call"]._replace(parameters=tuple((parameters | {"ceiling": ceiling}).items()))
    return outputs_of(node.on(node.inputs, call=call))[0]


def _after_product(y: Tensor, x: Tensor) -> Tensor | None:
    if not x.attrs.get("is_tanh") and (ceiling := _ceiling(y, x.attrs.get("ceiling", 0))):
        return Tensor(_PRODUCT, x.inputs, x.shape, ceiling=ceiling)
    if y.kind == "tanh" and not x.attrs:
        return Tensor(_PRODUCT, x.inputs, x.shape, is_tanh=True)
    if x.attrs or len(x.inputs) > 2:
        return None
    if y.op is p.FOLD:
        # A convolution's input gradient, or a transposed convolution, without storing the patches.
        patches = y.inputs[0].shape
        fits = x.shape == (math.prod(patches[:3]), math.prod(patches[3:]))
        return Tensor(_FOLD_PRODUCT, x.inputs, y.shape, window=y.attrs["window"], patches=patches) if fits else None
    is_bias = y.kind == "add" and y.inputs[1].shape == x.shape[-1:] == y.shape[-1:] and x.size == y.size
    return Tensor(_PRODUCT, [*x.inputs, y.inputs[1]], x.shape) if is_bias else None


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
