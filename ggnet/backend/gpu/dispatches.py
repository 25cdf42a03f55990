"""The primitives on a GPU, where each node is a dispatch and memory traffic is the cost.

ggml's elementwise shaders take any strides. So a result keeps its operand's order in memory, and an image stays
channels first from one convolution to the next.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ggnet.backend import ggml
from ggnet.backend.gpu import adam, dropout, images, long_attention, pools, recurrences, row_ops  # noqa: F401
from ggnet.backend.gpu.routines import FORMS, divisor
from ggnet.backend.instructions import ON_HOST, Instruction, Operand
from ggnet.backend.portable import LONGEST_LOOP, MOST_ROWS, PortableLowering
from ggnet.backend.views import ALIGNMENT, Axis, Block, View, Walk, merge, size_of, walk
from ggnet.graph.primitives import inverse_order, resized
from ggnet.graph.tensor import Array, Shape, Tensor

#: Up to so many floats, a dispatch costs more than the work in it.
_SMALL = 1 << 17
#: The most terms that one thread adds up, and the fewest in a row that is worth a workgroup.
_SERIAL, _WORTHY_ROW = 256, 32
#: A product is split if its sum is so long, into up to so many tiles, each with a sum of at least `_SERIAL` terms.
_LONG_SUM, _ENOUGH_TILES, _TILE = 2048, 256, 64
#: The tokens of an embedding's gradient that are compared with each other at once.
_TOKENS = 2048
#: ggml launches the pooling shader along one axis of workgroups.
_MOST_POOLED = 1 << 24


def _memory_order(x: View) -> list[int]:
    return sorted(range(len(x.axes)), key=lambda axis: -x.strides[axis])


class VulkanLowering(PortableLowering):
    def __init__(self) -> None:
        super().__init__()
        # The modules that are imported above have entered theirs.
        self.forms |= FORMS
        del self.forms["expm1"]
        #: Blocks that are computed in their place in a concatenation; and those that still could be.
        self._moved: dict[Block, tuple[Block, int]] = {}
        self._movable: set[Block] = set()

    def shared_constant(self, key: Hashable, make: Callable[[], Array]) -> View:
        """One that is stored once, however large."""
        if key not in self._known:
            self._known[key] = self.constant(np.ascontiguousarray(make(), np.float32))
        return self._known[key]  # type: ignore[no-any-return]

    # Concatenation with no copies

    def emit(self, instruction: Instruction) -> None:
        super().emit(instruction)
        # The host takes a block whole.
        (self._movable.difference_update if instruction.name == ON_HOST else self._movable.update)(instruction.writes)

    def _lower_concat(self, node: Tensor, *parts: View) -> View:
        return self.joined(parts, node.attrs["axis"])

    def joined(self, parts: Sequence[View], axis: int) -> View:
        out = self.new(*resized(parts[0].shape, axis, sum(x.shape[axis] for x in parts)))
        for piece, part in zip(self._pieces(out, [x.shape for x in parts], axis), parts, strict=True):
            fits = part.is_whole and piece.is_contiguous and piece.offset % ALIGNMENT == 0
            if fits and part.block in self._movable and part.block not in self._moved:
                self._moved[part.block] = out.block, piece.offset
            else:
                self.copy(piece, part)
        self._movable.add(out.block)
        return out

    def _relocated(self, x: Any) -> Any:
        """A view or an operand, where its block has gone."""
        while isinstance(x, View | Operand) and x.block in self._moved:
            block, offset = self._moved[x.block]
            x = x._replace(block=block, offset=offset + x.offset)
        return x

    def settled(self, values: list[View], first: int) -> list[View]:
        for one in [x for x in self.instructions if not self._moved.keys().isdisjoint([*x.reads, *x.writes])]:
            one.overwrites = ()
            one.reads, one.writes = (
                [self._relocated(View(block, 0, ())).block for block in blocks] for blocks in (one.reads, one.writes)
            )
            one.arguments, one.result = list(map(self._relocated, one.arguments)), self._relocated(one.result)
        self._movable.clear()
        return list(map(self._relocated, values))

    # Elementwise

    def elementwise(self, function: str, out: View, *inputs: View) -> None:
        order = _memory_order(out)
        out, *others = (x.transpose(order) for x in (out, *inputs))
        shape, strides, offsets = whole = walk([out, *others])
        if function == "identity" and 1 in strides[1][:-2]:
            # ggml transposes through shared memory if the source's rows are the last axis but one.
            order = sorted(range(len(shape) - 1), key=lambda axis: strides[1][axis] == 1)
            shape, *moved = ((*(values[axis] for axis in order), values[-1]) for values in (shape, *strides))
            whole = Walk(shape, tuple(moved), offsets)
        self._walked(function, whole, out, others)

    def _second(self, x: Operand) -> Operand:
        return x

    def like(self, x: View) -> View:
        """New memory, with its axes in the same order."""
        order = _memory_order(x)
        return self.new(*x.transpose(order).shape).transpose(inverse_order(order))

    def _combine(self, function: str, a: View, b: View) -> View:
        shape = np.broadcast_shapes(a.shape, b.shape)
        a, b = (self.plain(x).broadcast(shape) for x in (a, b))
        # What both only repeat is computed once.
        sizes = [size if one or other else 1 for size, one, other in zip(shape, a.strides, b.strides, strict=True)]
        a, b = (x.strided(sizes, x.strides) for x in (a, b))
        full = [x for x in (a, b) if all(stride for _, stride in x.runs)]
        out = self.like(full[0]) if full and not any(x.is_contiguous for x in full) else self.new(*sizes)
        self.elementwise(function, out, a, b)
        return out.broadcast(shape)

    def _lower_binary(self, node: Tensor, a: View, b: View) -> View:
        for one, other in ((a, b), (b, a)) if node.kind == "multiply" else ():
            if one.block.size == 1 and self.constants.get(one.block) == 1:
                return other.broadcast(node.shape)
        return self._combine(node.kind, a, b)

    def _map(self, name: str, x: View, *parameters: float) -> View:
        """On the whole block if that costs no more: a broadcast or transposed view, or the gates of a cell."""
        block = x.block
        if block.size > max(x.size, min(4 * x.size, _SMALL)):
            return super()._map(name, x, *parameters)
        if (key := (name, block, parameters)) not in self._known:
            if name == "scale_bias" and block.size == 1 and block in self.constants:
                with np.errstate(all="ignore"):
                    scale, offset = np.array(parameters, np.float32)
                    self._known[key] = self.constant(np.asarray(self.constants[block] * scale + offset))
            else:
                self._known[key] = super()._map(name, View.of(block, (block.size,)), *parameters)
        return x._replace(block=self._known[key].block)

    def _clamped(self, x: View, low: float, high: float) -> View:
        return self._map("clamp", x, low, high)

    def _is_zero(self, x: View) -> View:
        # Vulkan's step is 1 at 0.
        return self._map("step", self._map("scale_bias", self._map("abs", x), -1.0, 0.0))

    def _lower_unary(self, node: Tensor, x: View) -> View:
        if node.kind == "relu":
            # A gate is max(a, 0) * b. This b is 1, or NaN where x is, which the maximum would lose.
            return self._combine("gate", x, self._map("scale_bias", self._map("sigmoid", x), 0.0, 1.0))
        return self._is_zero(x) if node.kind == "is_zero" else super()._lower_unary(node, x)

    def _lower_select(self, node: Tensor, condition: View, a: View, b: View) -> View:
        # `b` is written over `a` or, where the condition holds, beside it. No arithmetic touches either.
        size, both = node.size, self.new(2, *node.shape)
        out = View.of(both.block, node.shape)
        self.copy(out, a.broadcast(node.shape))
        places = self._indices(condition if condition.size == 1 else condition.broadcast(node.shape), 2)
        self.put(Operand(both.block, 0, (size, 2, 1), (1, size, 1)), b.broadcast(node.shape), places)
        return out

    def put(self, target: Operand, values: View, places: Operand) -> None:
        """One value into each row of `target`, which is (rows, width, 1). There is one place, or one for each row."""
        values = values if len(values.runs) <= 1 else self.contiguous(values)
        step = values.runs[0][1] if values.runs else 1
        source = Operand(values.block, values.offset, (values.size, 1, 1), (step, 1, 1))
        self.call_in_place("set_rows", target, target, source, places._replace(shape=(*places.shape, 1)))

    # Sums

    def _lower_reduce(self, node: Tensor, x: View) -> View:
        return self.sum(x, node.attrs["axes"]) if node.kind == "sum" else super()._lower_reduce(node, x)

    def _reduce_rows(self, function: str, x: View) -> View:
        return self._sum_rows(x) if function == "sum" else self.row_maxima(x)

    def sum(self, x: View, axes: Iterable[int]) -> View:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        kept = merge(run for axis, runs in enumerate(x.axes) if axis not in axes for run in runs)
        summed = merge(sorted((run for axis in axes for run in x.axes[axis]), key=lambda run: -run[1]))
        return self.reshape(self._sum_rows(x._replace(axes=(kept, summed))), *shape)

    def _sum_rows(self, x: View) -> View:
        (kept, summed), (count, width) = x.axes, x.shape
        if not summed:
            return x._replace(axes=(kept,))
        size, stride = summed[-1]
        is_row = stride == 1 and size >= _WORTHY_ROW
        if not is_row and width <= _SERIAL and len(kept + summed) <= 4 and x.offset % ALIGNMENT == 0:
            out, (shape, strides) = self.new(count), zip(*kept, *summed, strict=True)
            result = Operand.of(out, *shape[: len(kept)], *[1] * len(summed))
            self.call("repeat_back", result, Operand(x.block, x.offset, shape, strides), result)
            return out
        if len(summed) > 1:
            return self._in_two_stages(x, summed[:-1], summed[-1:])
        if size > (LONGEST_LOOP if is_row else _SERIAL):
            least, most = (_SERIAL, LONGEST_LOOP) if is_row else (8, _SERIAL)
            if part := divisor(size, least, min(most, 4 * math.isqrt(size))):
                return self._in_two_stages(x, ((size // part, stride * part),), ((part, stride),))
        return super()._reduce_rows("sum", self.dense(x))

    def _in_two_stages(self, x: View, outer: Axis, inner: Axis) -> View:
        kept, count = x.axes[0], x.shape[0]
        if kept and outer[-1][1] < kept[-1][1]:
            parts = self._sum_rows(x._replace(axes=(merge(kept + outer), inner)))
            return self._sum_rows(parts.reshaped(count, size_of(outer)))
        parts = self._sum_rows(x._replace(axes=(merge(outer + kept), inner)))
        return self._sum_rows(parts.reshaped(size_of(outer), count).transpose((1, 0)))

    def pooled(self, x: View, kind: int, size: Shape, strides: Shape, padding: Shape = (0, 0)) -> View:
        """Windows on the last two axes. A maximum skips NaN, and starts from the lowest float."""
        *leading, height, width = (x := self.dense(x)).shape
        sizes = zip((height, width), size, strides, padding, strict=True)
        shape = [(length + 2 * pad - extent) // step + 1 for length, extent, step, pad in sizes]
        out, count = self.new(*leading, *shape), math.prod(leading)
        most = max(_MOST_POOLED // math.prod(shape) // ALIGNMENT, 1) * ALIGNMENT
        for first in range(0, count, most):
            planes = min(most, count - first)
            result = Operand.of(out, planes, *shape, shift=first * math.prod(shape))
            source = Operand.of(x, planes, height, width, shift=first * height * width)
            self.call("pool_2d", result, source, kind, *size[::-1], *strides[::-1], *map(float, padding[::-1]))
        return out

    def row_maxima(self, x: View) -> View:
        """Of a matrix, as `pooled` finds them."""
        count, width = x.shape
        x = self.dense(x).reshaped(count, 1, width)
        while width > 1:
            size = width if width <= _SERIAL else _TILE
            x = self.pooled(x, ggml.POOL_MAX, (1, size), (1, size), (0, (-width % size + 1) // 2))
            width = x.shape[2]
        return x.reshaped(count)

    # Products

    def product(self, a: View, b: View) -> View:
        (*leading, height, depth), width, last = a.shape, b.shape[-2], len(a.axes) - 1
        if width > MOST_ROWS:
            return self.joined([self.product(a, piece) for piece in self._pieces_along(b, last - 1, MOST_ROWS)], last)
        if height > MOST_ROWS and leading:
            pieces = self._pieces_along(a, last - 1, MOST_ROWS)
            return self.joined([self.product(piece, b) for piece in pieces], last - 1)
        # With few rows, ggml gives each column a workgroup.
        tiles = math.prod(leading) * (width if height <= 8 else math.ceil(height / _TILE) * math.ceil(width / _TILE))
        if depth < _LONG_SUM or (most := min(depth // _SERIAL, _ENOUGH_TILES // tiles)) < 2:
            return super().product(a, b)
        # A weight's gradient has a small result and a long sum. Its pieces become a batch of products.
        counts = [count for count in range(most, most // 4 + 1, -1) if depth % count == 0]
        if not counts and depth % most:
            whole = depth - depth % most
            return self._add_up(map(self.product, *(self._pieces_along(x, last, whole) for x in (a, b))))
        lined_up = (n for n in counts if all(x.reshape((*x.shape[:-1], n, depth // n)) for x in (a, b)))
        count, order = next(lined_up, counts[0] if counts else most), (last, *range(last), last + 1)
        a, b = (self.reshape(x, *x.shape[:-1], count, depth // count).transpose(order) for x in (a, b))
        return self.sum(super().product(a, b), (0,)).reshaped(*leading, height, width)

    def _lower_scatter_add(self, node: Tensor, rows: View, indices: View) -> View:
        """ggml's own walks all the tokens for each row of the table. Here equal tokens find each other by a product."""
        count = node.shape[0]
        if count <= min(indices.size, _TOKENS):
            return super()._lower_scatter_add(node, rows, indices)
        out, ids = self.new(*node.shape), self._map("floor", self._clamped(indices, 0, count - 1))
        self.fill(out, 0)
        table = Operand.of(out, *node.shape)
        for number, (part, own) in enumerate(
            zip(*(self._pieces_along(x, 0, _TOKENS) for x in (rows, ids)), strict=True)
        ):
            same = self._is_zero(
                self._combine("subtract", self.reshape(own, own.size, 1), self.reshape(own, 1, own.size))
            )
            totals = super().product(same, part.transpose((1, 0)))
            if number:
                totals = self._combine("add", totals, self._get_rows(table, own))
            self.call_in_place("set_rows", table, table, Operand.of(totals, *part.shape), self._indices(own, count))
        return out

    def _lower_routine(self, node: Tensor, *inputs: View) -> Any:
        return node.attrs["call"](self, *inputs, *node.attrs["parameters"])
