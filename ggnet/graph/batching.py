"""`vmap`, from graph to graph: each op on a row becomes one op on all rows, which lie on a new first axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.base import tree
from ggnet.errors import ShapeError, StateError
from ggnet.graph import composites, trace
from ggnet.graph import primitives as p
from ggnet.graph.custom import CUSTOM, with_gradient
from ggnet.graph.dtypes import EXACT
from ggnet.graph.tensor import OUTPUT, Before, Op, Tensor, ancestors, placeholder

#: What becomes of the attributes that name axes.
_SHIFTED: dict[str, Callable[[Any], Any]] = {
    "axis": lambda axis: axis + 1,
    "axes": lambda axes: tuple(axis + 1 for axis in axes),
    "order": lambda order: (0, *(axis + 1 for axis in order)),
    "starts": lambda starts: (0, *starts),
    "steps": lambda steps: (1, *steps),
}


def _merged(x: Tensor) -> Tensor:
    return p.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


class Batcher:
    """`given` has, for some tensors of one row, those of all `size` rows."""

    def __init__(self, given: Mapping[Tensor, Tensor], size: int) -> None:
        self.size, self.new = size, dict[Tensor, Any](given)

    def __call__(self, outputs: Sequence[Tensor], before: Before) -> list[Tensor]:
        # In a trace of its own, where no variable reads as the value that it was assigned.
        with trace.Trace().active():
            return self._batched(outputs, before)

    def _batched(self, outputs: Sequence[Tensor], before: Before) -> list[Tensor]:
        for node in ancestors(outputs, before):
            if node not in self.new and any(x in self.new for x in node.inputs):
                self.new[node] = trace.in_scope(node.scope, self._rule, node)
        return list(map(self._whole, outputs))

    def _whole(self, x: Tensor) -> Tensor:
        return self.new[x] if x in self.new else p.broadcast(x, (self.size, *x.shape))

    def _rule(self, node: Tensor) -> Any:
        op, shape = node.op, (self.size, *node.shape)
        if op is OUTPUT:
            return self.new[node.inputs[0]][node.attrs["index"]]
        if op in _SPECIAL and (result := _SPECIAL[op](self, node, *node.inputs)) is not None:
            return result if isinstance(result, list) else p.reshape(result, shape)
        if op.definition:
            before, result = Before(), composites.expanded(node)
            return tree.refill(result, self._batched(tree.leaves(result), before))
        if op.axes is p.elementwise:
            inputs = [self._of_rank(x, node.ndim) if x in self.new else x for x in node.inputs]
        else:
            inputs = list(map(self._whole, node.inputs))
        attrs = {name: _SHIFTED[name](value) if name in _SHIFTED else value for name, value in node.attrs.items()}
        if op is p.SPLIT:
            return p.split(inputs[0], [part[node.attrs["axis"]] for part in attrs["shapes"]], attrs["axis"])
        return Tensor(op, inputs, shape, node.dtype, **attrs)

    def _of_rank(self, x: Tensor, rank: int) -> Tensor:
        return p.reshape(self.new[x], (self.size, *(1,) * (rank - x.ndim), *x.shape))

    def _matmul(self, node: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        """A matrix that all rows share is not repeated."""
        if node.ndim > 2 or (a in self.new and b in self.new):
            return None
        if a in self.new:
            return p.matmul(_merged(self.new[a]), b)
        product = p.matmul(_merged(p.swap_last(self.new[b])), p.swap_last(a))
        return p.swap_last(p.reshape(product, (self.size, *node.shape[::-1])))

    def _on_images(self, node: Tensor, x: Tensor) -> Tensor:
        return Tensor(node.op, [_merged(self.new[x])], (self.size * node.shape[0], *node.shape[1:]), **node.attrs)

    def _places(self, indices: Tensor, count: int) -> Tensor:
        """In the rows' tables, one after another."""
        if self.size * count > EXACT:
            raise ShapeError(f"vmap over {self.size} tables of {count:,} rows is past the limit of {EXACT:,} rows.")
        return _merged(p.as_float(self._whole(indices)) + count * np.arange(self.size)[:, None])

    def _gather(self, node: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        if table not in self.new:
            return p.gather(table, _merged(self.new[indices]))
        return p.gather(_merged(self.new[table]), self._places(indices, table.shape[0]))

    def _scatter_add(self, node: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
        count = node.shape[0]
        return p.scatter_add(_merged(self._whole(rows)), self._places(indices, count), self.size * count)

    def _put_rows(self, node: Tensor, *inputs: Tensor) -> Tensor:
        raise StateError("A stream's cache cannot be written inside vmap.")

    def _custom(self, node: Tensor, *inputs: Tensor) -> list[Tensor]:
        body, ys, xs, captured = composites.arguments(node)

        def gradient(*upstream: Tensor) -> list[Tensor]:
            before, rows = Before(), [placeholder(y.shape) for y in ys]
            self.new |= zip(rows, upstream, strict=True)
            return self._batched(body(rows, captured), before)

        return with_gradient(list(map(self._whole, ys)), list(map(self._whole, xs)), gradient)


#: The ops that do not simply take one more axis.
_SPECIAL: dict[Op, Callable[..., Any]] = {
    p.MATMUL: Batcher._matmul,
    p.WINDOWS: Batcher._on_images,
    p.FOLD: Batcher._on_images,
    p.GATHER: Batcher._gather,
    p.SCATTER_ADD: Batcher._scatter_add,
    p.PUT_ROWS: Batcher._put_rows,
    CUSTOM: Batcher._custom,
}
