"""Arithmetic on the CPU kernels. What they lack falls through to the portable path."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ggnet.backend import expansions
from ggnet.backend.cpu import forms, fusion, kernels
from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.instructions import Instruction
from ggnet.backend.portable import PortableLowering
from ggnet.backend.views import Axis, Block, View, limit_rank, merge, offsets, size_of, walk
from ggnet.graph.tensor import Tensor

_MAP_RANK = CONSTANTS["MAP_RANK"]
_TILE_ROWS = CONSTANTS["TILE_ROWS"]
#: Sums run in chunks, which threads can share and which keep rounding errors small.
_ROW_CHUNK, _COLUMN_CHUNK = 4096, 256


def _code(function: str | None) -> int:
    return CONSTANTS[f"F_{(function or 'identity').upper()}"]


class TunedLowering(PortableLowering):
    alignment = 1
    unpacked_types = ()

    def __init__(self) -> None:
        super().__init__()
        library = kernels.library()
        assert library is not None
        self._panel = 2 * library.lanes
        self._work = 0
        self.forms = {"gather": expansions.gather, "dense": expansions.dense, **forms.FORMS}

    def fused(self, outputs: list[Tensor]) -> list[Tensor]:
        return fusion.fused(outputs)

    def kernel(self, name: str, writes: dict[str, View], work: int, overwrites: Any = (), **fields: Any) -> None:
        # A view is a field, or the table of an `axis`.
        firsts = [value[0] if type(value) is tuple else value for value in fields.values()]
        reads = [value.block for value in firsts if type(value) is View]
        blocks = [view.block for view in writes.values()]
        self.emit(Instruction(name, reads, blocks, fields=fields | writes, overwrites=overwrites))
        self._work += work

    def work(self) -> float:
        stock = sum(x.writes[0].size for x in self.instructions if x.fields is None)
        return (self._work + stock) / max(len(self.instructions), 1)

    def elementwise(self, function: str, out: View, *inputs: View, **parameters: float) -> None:
        overwrites = self.overwritable(out, inputs)
        views = (out, inputs[0], inputs[-1])
        for piece in limit_rank(walk(views), _MAP_RANK):
            result, a, b = (view._replace(offset=offset) for view, offset in zip(views, piece.offsets, strict=True))
            unused = _MAP_RANK - len(piece.shape)
            out_strides, a_strides, b_strides = ((0,) * unused + strides for strides in piece.strides)
            self.kernel(
                "map", {"out": result}, len(views) * math.prod(piece.shape), overwrites,
                function=_code(function), shape=(1,) * unused + piece.shape, a=a, b=b,
                out_strides=out_strides, a_strides=a_strides, b_strides=b_strides, **parameters,
            )  # fmt: skip

    def _lower_unary(self, node: Tensor, x: View) -> View:
        if f"F_{node.attrs['function'].upper()}" not in CONSTANTS:
            return super()._lower_unary(node, x)
        out = self.new(*node.shape)
        self.elementwise(node.attrs["function"], out, self.plain(x))
        return out

    def _lower_select(self, node: Tensor, condition: View, a: View, b: View) -> View:
        condition, a, b = (self.plain(x).broadcast(node.shape) for x in (condition, a, b))
        return self._combine("add", self._combine("if", condition, a), self._combine("unless", condition, b))

    def _lower_affine(self, node: Tensor, x: View) -> View:
        out = self.new(*node.shape)
        self.elementwise("affine", out, self.plain(x), **node.attrs)
        return out

    def _lower_softmax(self, node: Tensor, x: View, allowed: View | None = None) -> View:
        out, x, width = self.new(*node.shape), self.contiguous(x), node.shape[-1]
        fields = {"x": x, "rows": node.size // width, "width": width, "scale": node.attrs.get("scale", 1)}
        if allowed is not None:
            allowed = self.contiguous(allowed.broadcast((*allowed.shape[:-1], width))).broadcast(node.shape)
            fields |= {"allowed": allowed, "allowed_rows": self.constant(offsets(sum(allowed.axes[:-1], ())))}
        self.kernel("softmax", {"y": out}, 8 * node.size, self.overwritable(out, [x, allowed or x]), **fields)
        return out

    def _lower_reduce(self, node: Tensor, x: View) -> View:
        return self._reduce(node.attrs["function"], x, node.attrs["axes"]).reshaped(*node.shape)

    def _reduce(self, function: str, x: View, axes: Sequence[int]) -> View:
        others = [axis for axis in range(len(x.axes)) if axis not in axes]
        kept = list(merge(run for axis in others for run in x.axes[axis]))
        # The order within a reduction is free, so follow memory.
        reduced = merge(sorted((run for axis in axes for run in x.axes[axis]), key=lambda run: -run[1])) or ((1, 1),)
        by_rows = reduced[-1][1] == 1 or not kept or function == "sum_of_squares"
        inner, inner_stride = (1, reduced[-1][1]) if by_rows else kept.pop()
        if len(reduced) > 1 or len(kept) > 1 or inner_stride != 1:
            order = [*others, *axes] if by_rows else [*axes, *others]
            return self._reduce(function, self.contiguous(x.transpose(order)), [order.index(axis) for axis in axes])

        (outer, outer_stride), (length, length_stride) = kept[0] if kept else (1, 0), reduced[0]
        chunk = _ROW_CHUNK if by_rows else _COLUMN_CHUNK
        out = self.new(outer, math.ceil(length / chunk), inner)
        self.kernel(
            "reduce", {"out": out}, x.size, x=x, function=_code(function), outer=outer, outer_stride=outer_stride,
            length=length, length_stride=length_stride, inner=inner, chunk=chunk,
        )  # fmt: skip
        return out if length <= chunk else self._reduce("max" if function == "max" else "sum", out, [1])

    # The matrix product

    def _axis(self, axes: Sequence[Axis]) -> tuple[Any, int]:
        """The kernel's `axis`: a table of offsets, or a stride."""
        runs = merge(itertools.chain(*axes))
        return (self.constant(offsets(runs)), 0) if len(runs) > 1 else (0, runs[0][1] if runs else 1)

    def _partition(self, batch: int, rows: int, columns: int, depth: int, group: int, cut: str) -> tuple[int, int, int]:
        """Parts of the rows, columns and depth that give the busiest thread the least to do."""
        tiles, panels = math.ceil(rows / group), math.ceil(columns / self._panel)

        def cycles(parts: tuple[int, int, int]) -> float:
            height = math.ceil(tiles / parts[0]) * group
            width, deep = math.ceil(panels / parts[1]), math.ceil(depth / parts[2])
            packing, reading = 4 * width, height / 2
            summing = 2000 + parts[2] * batch * rows * panels * 4 / self.threads if parts[2] > 1 else 0
            tasks = math.ceil(batch * math.prod(parts) / self.threads)
            return tasks * deep * (height * width + packing + reading) + summing

        def choices(name: str, limit: int) -> list[int]:
            return [n for n in range(1, min(self.threads, limit) + 1) if self.threads % n == 0] if name in cut else [1]

        candidates = itertools.product(choices("rows", tiles), choices("columns", panels), choices("depth", depth))
        return min((parts for parts in candidates if math.prod(parts) <= self.threads), key=cycles)

    def _multiply(self, c: View, a: View, b: View, parts: tuple[int, int, int], **fields: Any) -> None:
        for name, view in {"a": a, "b": b, "c": c}.items():
            for part, axes in {"batch": view.axes[:-2], "rows": view.axes[-2:-1], "columns": view.axes[-1:]}.items():
                fields[f"{name}_{part}"] = self._axis(axes)
        *leading, rows, columns = c.shape
        scratch = self.new(self.threads, CONSTANTS["BLOCK_DEPTH"], CONSTANTS["BLOCK_COLUMNS"])
        self.kernel(
            "product", {"c": c, "scratch": scratch}, c.size * a.shape[-1] // 8 + b.size, a=a, b=b,
            batch=math.prod(leading), rows=rows, columns=columns, depth=a.shape[-1],
            row_parts=parts[0], column_parts=parts[1], depth_parts=parts[2], **fields,
        )  # fmt: skip

    def _lower_matmul(self, node: Tensor, a: View, b: View, bias: View | None = None) -> View:
        *leading, rows, columns = node.shape
        activation = node.attrs.get("activation")
        cut = "rows columns" if bias or activation else "rows columns depth"
        parts = self._partition(math.prod(leading), rows, columns, a.shape[-1], _TILE_ROWS, cut)
        slabs = self.new(parts[2], *node.shape)
        c = View.of(slabs.block, node.shape)
        bias = bias and self.contiguous(bias)
        self._multiply(c, a, b, parts, bias=bias, activation=_code(activation), row_group=_TILE_ROWS, c_part=node.size)
        return c if parts[2] == 1 else self._reduce("sum", slabs, [0]).reshaped(*node.shape)

    def _lower_packed_product(self, node: Tensor, x: View, words: View) -> View:
        self._work += node.size * x.shape[1] // 8
        return super()._lower_packed_product(node, x, words)

    def _lower_fold_product(self, node: Tensor, a: View, b: View) -> View:
        """Each tile of the product is added straight into the image. Threads take whole images."""
        out = self.new(*node.shape)
        self.fill(out, 0)
        rows, columns = size_of(a.axes[0]), size_of(b.axes[1])
        c = self.patches(out, node.attrs["patches"], node.attrs["window"]).reshaped(rows, columns)
        per_image = rows // node.shape[0]
        parts = self._partition(1, rows, columns, a.shape[-1], per_image, "rows")
        self._multiply(c, a, b, parts, accumulate=1, row_group=per_image)
        return out

    def _lower_kernel(self, node: Tensor, *inputs: View) -> list[View]:
        call: forms.Call = node.attrs["call"]
        reads = {name: self.contiguous(x) for name, x in zip(call.inputs, inputs, strict=True)}
        writes = {name: self.new(*shape) for name, shape in zip(call.outputs, node.attrs["shapes"], strict=True)}
        overwrites: list[tuple[Block, Block]] = [
            (writes[written].block, reads[read].block)
            for written, read in call.overwrites
            if reads[read].is_whole and [x.block for x in reads.values()].count(reads[read].block) == 1
        ]
        work = call.effort * sum(x.size for x in inputs)
        self.kernel(
            call.name, writes, work + writes[call.outputs[0]].size, overwrites, **reads, **dict(call.parameters)
        )
        return list(writes.values())
