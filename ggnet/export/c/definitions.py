"""The forms that ops take in C, where weights are stored in Opus's layouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.backend import integers
from ggnet.export.c.constants import Weights
from ggnet.export.c.loops import LINEAR, LOOP, STORED
from ggnet.graph import composites, delta, nn
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.bodies import Body
from ggnet.graph.control import SCAN
from ggnet.graph.dtypes import EXACT, FLOAT, INT
from ggnet.graph.primitives import Window
from ggnet.graph.recurrence import RECURRENCE
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import OUTPUT, PLACEHOLDER, Before, Shape, Tensor, ancestors, copy, placeholder, several
from ggnet.graph.variable import Variable
from ggnet.tabular.in_ops import named


def given(shape: Shape, dtype: str) -> tuple[Tensor, Tensor]:
    """A placeholder for floats, and those as a tensor of this type."""
    x = placeholder(shape)
    return x, copy(p.unary("trunc", x), INT, bound=EXACT) if dtype == INT else copy(x, dtype)


class _Forms:
    """By the names of ops."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def _linear(self, x: Tensor, axes: int, kernel: Tensor, shape: Shape) -> Tensor | None:
        """The last `axes` of `x` times `kernel`, if that is a stored matrix of this shape, or some of its columns."""
        source, first = p.unmoved(kernel), 0
        if is_transposed := source.op is p.TRANSPOSE and source.shape == shape:
            shape, source = source.inputs[0].shape[::-1], p.unmoved(source.inputs[0])
        whole = shape
        if (
            source.op is OUTPUT
            and (split := source.inputs[0]).op is p.SPLIT
            and source.shape == shape
            and not is_transposed
        ):
            first = sum(part[1] for part in split.attrs["shapes"][: source.attrs["index"]])
            whole, source = split.inputs[0].shape if split.attrs["axis"] == 1 else (), p.unmoved(split.inputs[0])
        if not (matrix := self._weights.matrices.get(source)) or (linear := matrix.linear).kind:
            return None
        if (linear.shape, linear.is_transposed) != (whole, is_transposed) or (
            matrix.is_in_blocks and (first | shape[1]) % 8
        ):
            return None
        return Tensor(LINEAR, [x], (*x.shape[:-axes], shape[1]), matrix=matrix, first=first)

    def matmul(self, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        return self._linear(a, 1, b, b.shape) if b.ndim == 2 else None

    def split(self, y: Tensor, x: Tensor) -> list[Tensor] | None:
        """A bias of two rows is two arrays."""
        views = [self._weights.views.get((x, row)) for row in range(2)]
        if tuple(view and view.shape for view in views) != y.attrs["shapes"]:
            return None
        return [Tensor(STORED, (), shape, view=view) for view, shape in zip(views, y.attrs["shapes"], strict=True)]

    def convolve(self, y: Tensor, x: Tensor, kernel: Tensor, bias: Any, window: Window, padding: Any) -> Tensor:
        patches, groups = nn.patches_of(x, window, padding), x.shape[-1] // kernel.shape[2]
        if (product := self._linear(patches, 3, kernel, (kernel.size // kernel.shape[3], kernel.shape[3]))) is None:
            grouped = f.swapaxes(f.reshape(patches, (*patches.shape[:5], groups, -1)), 5, 6)
            terms = f.expand_dims(grouped, -1) * f.reshape(kernel, (*kernel.shape[:3], groups, -1))
            product = f.reshape(f.sum(terms, (3, 4, 5)), y.shape)
        return nn.biased(product, bias)

    def windows(self, y: Tensor, x: Tensor) -> Tensor | None:
        """One dilated window over values that were spaced out for it reads just those."""
        window = y.attrs["window"]
        if x.op is not p.EMBED or x.attrs["steps"] != (1, *window.dilation, 1) or any(x.attrs["starts"]):
            return None
        is_whole = x.inputs[0].shape[1:3] == window.size and x.shape[1:3] == window.extent
        return p.reshape(x.inputs[0], y.shape) if is_whole else None

    def max_pool(self, y: Tensor, x: Tensor, window: Window, padding: nn.Padding) -> Tensor:
        return f.max(nn.patches_of(x, window, padding, nn.LOWEST), (3, 4))

    def standardize(self, y: Tensor, centred: Tensor, variance: Any, scale: Any, offset: Any, epsilon: float) -> Any:
        if not (isinstance(variance, Variable) and isinstance(scale, Variable | None)):
            return None
        with np.errstate(all="ignore"):
            factor = (1 if scale is None else scale.numpy()) / np.sqrt(variance.numpy().astype(float) + epsilon)
        return nn.biased(centred * named("factor", factor), offset)

    def delta_rule(self, y: Tensor, *inputs: Tensor) -> list[Tensor]:
        return delta.step_by_step(*inputs)

    def scan(
        self, y: Tensor, body: Body, steps: range, carries: list[Tensor], rows: list[Tensor], captured: Any
    ) -> Any:
        """Integers may need two floats each, so a loop that has any is written out."""
        if INT in (*y.attrs["dtypes"], *(x.dtype for x in y.inputs)):
            return None
        # Weights go in as they are, so that the body finds its matrices.
        live = [x for x in dict.fromkeys(captured) if any(one.op is PLACEHOLDER for one in ancestors([x]))]
        stand_ins = {x: placeholder(x.shape) for x in live}
        parameters = [*(placeholder(x.shape) for x in carries), *(placeholder(x.shape[1:]) for x in rows)]
        outputs = in_c_forms(body(parameters, [stand_ins.get(x, x) for x in captured]), self._weights)
        inside = {"parameters": [*parameters, *stand_ins.values()], "outputs": outputs}
        counts = {"carried": len(carries), "stepped": len(rows), "steps": steps}
        return several(LOOP, [*carries, *rows, *live], y.attrs["shapes"], FLOAT, **inside, **counts)


def _projecting(node: Tensor) -> Any:
    """A recurrence projects each step's input in its loop, so that the wider sequence is never stored."""
    if node.op is not SCAN:
        return composites.expanded(node) if node.op is RECURRENCE else None
    body, steps, carries, rows, captured = composites.arguments(node)
    if not rows or rows[0].op.name != "dense" or rows[0].ndim < 3:
        return None
    (x, *weights), before = composites.arguments(rows[0]), Before()
    rows, first = [x, *rows[1:]], len(carries)
    given = [placeholder(one.shape[n >= first :], one.dtype) for n, one in enumerate(carries + rows)]
    outputs = body([*given[:first], nn.dense(given[first], *weights), *given[first + 1 :]], captured)
    body = Body(given, outputs, before)
    return composites.node_of(
        SCAN, [body, steps, carries, rows, body.captured], [*node.attrs["shapes"]], node.attrs["dtypes"]
    )


def in_c_forms(outputs: Sequence[Tensor], weights: Weights) -> list[Tensor]:
    """The graph that `loops` writes. An integer is the nearest float."""
    forms = _Forms(weights)

    def rule(node: Tensor) -> Any:
        if (form := getattr(forms, node.op.name, None)) and (y := form(node, *composites.arguments(node))) is not None:
            return y
        return composites.expanded(node) if node.op.definition else integers.in_floats(node)

    return [integers.parts(y)[0] for y in Rewriter(rule)(Rewriter(_projecting)(outputs))]
