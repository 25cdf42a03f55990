"""Arithmetic on the CPU kernels. What they lack falls through to the portable path."""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggnet.backend import expansions, ggml
from ggnet.backend.cpu import (  # noqa: F401 (each enters its forms)
    chains,
    filters,
    forms,
    fusion,
    kernels,
    norms,
    quantized_forms,
    tiled_attention,
    whole_loops,
)
from ggnet.backend.cpu.chains import STEP, Chain, Step, Sum
from ggnet.backend.cpu.kernel_calls import FORMS, Call, Table, lanes, loaded, program_threads, rounded_up, threads_for
from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.cpu.partition import Parts, partition
from ggnet.backend.cpu.passes import Pass, code_of
from ggnet.backend.devices import CPU
from ggnet.backend.instructions import Instruction, Operand
from ggnet.backend.portable import PortableLowering
from ggnet.backend.process import Process
from ggnet.backend.views import Axis, Block, View, limit_rank, merge, offsets, size_of, walk
from ggnet.graph.primitives import MATMUL, resized
from ggnet.graph.tensor import Tensor, ancestors

_MAP_RANK, _TILE_ROWS = CONSTANTS["MAP_RANK"], CONSTANTS["TILE_ROWS"]
#: Sums run in chunks, which threads can share and which keep rounding errors small.
_ROW_CHUNK, _COLUMN_CHUNK, _CHUNK_FLOATS = 4096, 256, 1 << 14
#: The cost of a step, relative to an addition, if it is not that.
_EFFORTS = dict.fromkeys(["exp", "expm1", "tanh", "sigmoid", "gelu", "gelu_slope", "divide", "sqrt"], 4)
_EFFORTS |= dict.fromkeys(["log", "sin", "cos", "softplus", "power"], 40)
#: With fewer keys, a head's rows stay in the cache however far apart they lie.
_MANY_KEYS = 192
#: With a shorter side, rounding the operands of a product costs more than it saves.
_LEAST_ROUNDED = 32
#: A smaller matrix is in the cache, whichever way it is read.
_LEAST_TURNED = 1 << 16


class TunedLowering(PortableLowering):
    alignment = 1
    unpacked_types = ()

    def __init__(self) -> None:
        super().__init__()
        program_threads.cache_clear()
        self._serials = itertools.count()
        self._rounds = Process.matmul_precision == "bf16" and loaded().has_bf16
        self.forms = {"gather": expansions.gather, **FORMS}

    def simplified(self, outputs: list[Tensor]) -> list[Tensor]:
        if any(x.kind == "dense_gradient" and expansions.packed_matrix(x.inputs[2]) for x in ancestors(outputs)):
            # A gradient needs the values that it is the slope of. With many rows, this is also quicker.
            self.forms["dense"] = quantized_forms.exact_dense
        return super().simplified(fusion.simplified(outputs))

    def fused(self, outputs: list[Tensor]) -> list[Tensor]:
        return fusion.fused(outputs)

    def kernel(self, name: str, writes: dict[str, View], threads: int, overwrites: Any = (), **fields: Any) -> None:
        if "scratch_size" in fields:
            writes = writes | {"scratch": self.new(threads, fields["scratch_size"])}
        # A view is a field, or the table of an `axis`.
        firsts = [value[0] if type(value) is tuple else value for value in fields.values()]
        reads = [value.block for value in firsts if type(value) is View]
        blocks = [view.block for view in writes.values()]
        self.emit(Instruction(name, reads, blocks, fields=fields | writes, overwrites=overwrites, parts=threads))

    # Elementwise steps, which `settled` joins

    def _step(self, function: str, out: View, inputs: Sequence[View], **parameters: Any) -> None:
        step = Step(next(self._serials), function, out, tuple(inputs), **parameters)
        overwrites = () if step.sum else self.overwritable(out, inputs)
        self.emit(Instruction(STEP, [x.block for x in inputs], [out.block], [step], overwrites=overwrites))

    def elementwise(self, function: str, out: View, *inputs: View, **parameters: float) -> None:
        views = out, *inputs
        if len(out.axes) <= _MAP_RANK:
            return self._step(function, out, inputs, **parameters)
        for piece in limit_rank(walk(views), _MAP_RANK):
            layouts = zip(views, piece.offsets, piece.strides, strict=True)
            result, *sources = (
                View(x.block, offset, ()).strided(piece.shape, strides) for x, offset, strides in layouts
            )
            self._step(function, result, sources, **parameters)

    def settled(self, values: list[View], first: int) -> list[View]:
        fresh, self.instructions[first:] = self.instructions[first:], []
        items, needed = chains.chained(fresh), {x.block for x in values}
        needed |= {block for one in items if isinstance(one, Instruction) for block in (*one.reads, *one.writes)}
        chains.recompute(items, needed, Counter(block for one in fresh for block in one.writes))
        passes = {}
        for chain in (x for x in reversed(items) if isinstance(x, Chain)):
            passes[chain] = Pass.of(chain, needed)
            needed |= {x.block for x in passes[chain].inputs}
        for one in items:
            if isinstance(one, Instruction):
                self.instructions.append(one)
            elif passes[one].steps:
                self._emit_pass(passes[one], one.last)
        self.forget({block for chain in passes for block in chain.written} - needed)
        return values

    def finished(self) -> list[Instruction]:
        given, self.instructions = self.instructions, []
        for one in given:
            if one.name == STEP:
                self._emit_pass(Pass.of(Chain(one), one.writes), one)
            else:
                self.instructions.append(one)
        return self.instructions

    def _emit_pass(self, whole: Pass, last: Instruction) -> None:
        size, sums = max(whole.cuts, default=1), [step for step in whole.steps if step.sum]
        self._scope, self._label = last.scope, last.label if len(whole.steps) == 1 else f"fused {last.label}"
        shape = sums[0].sum if sums else None
        chunks = -(-shape.length // shape.chunk) if shape else 1
        partials = [
            x.out if chunks == 1 else self.new(x.out.size // shape.inner, chunks, shape.inner) for x in sums if shape
        ]
        fields = whole.fields(partials) | (shape._asdict() if shape else {})
        effort = len(whole.inputs) + len(whole.outputs) + sum(_EFFORTS.get(x.function, 1) for x in whole.steps) // 2
        scratch = self.new(threads := threads_for(size * effort), fields["slots"], CONSTANTS["SLOT"])
        reads, writes = ([x.block for x in side] for side in (whole.inputs, (*whole.outputs, *partials, scratch)))
        self.emit(
            Instruction(
                "chain", reads, writes, (), None, fields | {"scratch": scratch}, whole.overwrites(), parts=threads
            )
        )
        for step, partial in zip(sums, partials, strict=True) if chunks > 1 else ():
            self._reduce("sum", partial, [1], step.out)

    def _mapped(self, function: str, node: Tensor, *inputs: View, **parameters: float) -> View:
        out = self.new(*node.shape)
        self.elementwise(function, out, *(self.plain(x).broadcast(node.shape) for x in inputs), **parameters)
        return out

    def _lower_unary(self, node: Tensor, x: View) -> View:
        return self._mapped(node.attrs["function"], node, x)

    def _lower_select(self, node: Tensor, *inputs: View) -> View:
        return self._mapped("select", node, *inputs)

    def _lower_affine(self, node: Tensor, x: View) -> View:
        return self._mapped("affine", node, x, **node.attrs)

    def _lower_embed(self, node: Tensor, x: View) -> View:
        starts, steps = node.attrs["starts"], node.attrs["steps"]
        if max(steps) > 1 or node.size < _CHUNK_FLOATS:
            return super()._lower_embed(node, x)
        # Only the margins are filled.
        out, corner = self.new(*node.shape), (0,) * node.ndim
        for axis, (start, size, whole) in enumerate(zip(starts, x.shape, node.shape, strict=True)):
            for first, count in ((0, start), (start + size, whole - start - size)):
                if count:
                    margin = out.slice(resized(node.shape, axis, count), resized(corner, axis, first), steps)
                    self.fill(margin, node.attrs["fill"])
        self.copy(out.slice(x.shape, starts, steps), x)
        return out

    # Rows and reductions

    def _lower_softmax(self, node: Tensor, x: View, allowed: View | None = None) -> View:
        out, x, width = self.new(*node.shape), self.contiguous(x), node.shape[-1]
        fields = {"x": x, "rows": node.size // width, "width": width, "scale": node.attrs.get("scale", 1)}
        if allowed is not None:
            allowed = self.contiguous(allowed.broadcast((*allowed.shape[:-1], width))).broadcast(node.shape)
            fields |= {"allowed": allowed, "allowed_rows": self.constant(offsets(sum(allowed.axes[:-1], ())))}
        self.kernel(
            "softmax", {"y": out}, threads_for(8 * node.size), self.overwritable(out, [x, allowed or x]), **fields
        )
        return out

    def _lower_gather(self, node: Tensor, table: View, indices: View) -> View:
        out, fields = self.new(*node.shape), {"table": self.contiguous(table), "indices": self.contiguous(indices)}
        sizes = {"rows": table.shape[0], "width": node.shape[1], "count": indices.size}
        self.kernel("gather", {"out": out}, threads_for(2 * node.size), **fields, **sizes)
        return out

    def _lower_scatter_add(self, node: Tensor, rows: View, indices: View) -> View:
        out, fields = self.new(*node.shape), {"values": self.contiguous(rows), "indices": self.contiguous(indices)}
        sizes = {"rows": node.shape[0], "width": node.shape[1], "count": indices.size}
        self.kernel("scatter_add", {"table": out}, threads_for(node.size + 2 * rows.size), **fields, **sizes)
        return out

    def _lower_reduce(self, node: Tensor, x: View) -> View:
        function, axes = node.attrs["function"], node.attrs["axes"]
        long = [axis for axis in axes if x.shape[axis] > 1] or [0]
        length, inner = x.size // node.size, math.prod(x.shape[long[-1] + 1 :])
        is_adjacent = math.prod(x.shape[long[0] : long[-1] + 1]) == length
        if function == "max" or not (x.is_whole and is_adjacent and inner <= _ROW_CHUNK):
            return self._reduce(function, x, axes).reshaped(*node.shape)
        out, chunk = (
            self.new(*node.shape),
            _ROW_CHUNK if inner == 1 else min(max(_CHUNK_FLOATS // inner, 32), _COLUMN_CHUNK),
        )
        self._step(
            "sum" if function == "sum" else "dot", out, [x] * (1 + (function != "sum")), sum=Sum(length, inner, chunk)
        )
        return out

    def _reduce(self, function: str, x: View, axes: Sequence[int], into: View | None = None) -> View:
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
        out = into if into and length <= chunk else self.new(outer, math.ceil(length / chunk), inner)
        self.kernel(
            "reduce", {"out": out}, threads_for(x.size), x=x, function=code_of(function), outer=outer,
            outer_stride=outer_stride, length=length, length_stride=length_stride, inner=inner, chunk=chunk,
        )  # fmt: skip
        return out if length <= chunk else self._reduce("max" if function == "max" else "sum", out, [1], into)

    # The matrix product

    def _axis(self, axes: Sequence[Axis]) -> tuple[Any, int]:
        """The kernel's `axis`: a table of offsets, or a stride."""
        runs = merge(itertools.chain(*axes))
        return (self.constant(offsets(runs)), 0) if len(runs) > 1 else (0, runs[0][1] if runs else 1)

    def _multiply(self, c: View, a: View, b: View, parts: Parts, **fields: Any) -> None:
        for name, view in {"a": a, "b": b, "c": c}.items():
            for part, axes in {"batch": view.axes[:-2], "rows": view.axes[-2:-1], "columns": view.axes[-1:]}.items():
                fields[f"{name}_{part}"] = self._axis(axes)
        (*leading, rows, columns), depth = c.shape, a.shape[-1]
        deep, wide = -(-depth // parts.depth), rounded_up(columns, 2 * lanes() * parts.columns) // parts.columns
        wide = min(wide, CONSTANTS["BLOCK_VECTORS"] * lanes()) + CONSTANTS["COPIED_TILES"] * _TILE_ROWS
        block = min(deep, CONSTANTS["BLOCK_DEPTH"]) * wide + CONSTANTS["UNPACKED"] * ("unpack" in fields)
        self.kernel(
            "product", {"c": c}, parts.threads, a=a, b=b, batch=math.prod(leading), rows=rows, columns=columns,
            depth=depth, row_parts=parts.rows, column_parts=parts.columns, depth_parts=parts.depth, scratch_size=block,
            is_bf16=self._rounds and min(rows, columns, depth) >= _LEAST_ROUNDED, **fields,
        )  # fmt: skip

    def _lower_matmul(self, node: Tensor, a: View, b: View, bias: View | None = None) -> View:
        *leading, rows, columns = node.shape
        is_thin = columns < lanes() < rows and a.size >= _LEAST_TURNED and not (leading or bias or node.attrs)
        if is_thin and a.axes[0][-1][1] == 1 < a.shape[1]:
            # A thin weight's gradient. Its transpose fills the vectors, and reads `a` along its memory.
            swapped = Tensor(MATMUL, (), (columns, rows))
            return self._lower_matmul(swapped, b.transpose((1, 0)), a.transpose((1, 0))).transpose((1, 0))
        cut = "rows columns" if bias or node.attrs else "rows columns depth"
        parts = partition(math.prod(leading), rows, columns, a.shape[-1], _TILE_ROWS, cut)
        slabs = self.new(parts.depth, *node.shape)
        c = View.of(slabs.block, node.shape)
        self._multiply(
            c, a, b, parts, bias=bias and self.contiguous(bias), row_group=_TILE_ROWS, c_part=node.size, **node.attrs
        )
        return c if parts.depth == 1 else self._reduce("sum", slabs, [0]).reshaped(*node.shape)

    def _lower_product_onto(self, node: Tensor, a: View, b: View, addend: View | None = None) -> View:
        """With a `weight`, `b` is that one's quantized bytes."""
        out, fields = self.new(*node.shape), dict[str, Any]()
        if addend is not None:
            fields["addend"] = addend = self.contiguous(addend)
            is_apart = addend.block is not a.block and addend.block is not b.block
            fields["overwrites"] = self.overwritable(out, [addend] * is_apart)
        if (weight := node.attrs.get("weight")) is not None:
            self.packed_weights.add(weight)
            kind, b = weight.packed.type, b.strided((1, 1), (1, 1))
            unpack = ctypes.cast(ggml.get_type_traits(kind.number).contents.to_float, ctypes.c_void_p).value
            fields |= {"unpack": unpack, "block": kind.block, "block_bytes": kind.block_bytes}
            fields |= {
                "row_bytes": kind.nbytes(weight.packed.matrix.columns),
                "is_transposed": node.attrs["is_transposed"],
            }
        cut = "rows columns" if weight is None else "columns"
        parts = partition(1, a.shape[0], node.shape[1], a.shape[1], _TILE_ROWS, cut)
        self._multiply(out, a, b, parts, row_group=_TILE_ROWS, **fields)
        return out

    def _lower_quantized_row(self, node: Tensor, x: View, words: View) -> View:
        self.packed_weights.add(weight := node.attrs["weight"])
        CPU.backend(1)  # which fills ggml's tables
        out, kind, (rows, width) = self.new(*node.shape), weight.packed.type, weight.packed.stored_shape
        own = ggml.get_type_traits_cpu(kind.number).contents
        self.kernel(
            "quantized_row", {"y": out}, threads_for(rows * width // 2), x=self.contiguous(x), blocks=words,
            dot=own.dot, round=ggml.get_type_traits_cpu(own.other_type).contents.from_float, rows=rows,
            row_bytes=kind.nbytes(width), width=x.size, padded_width=width,
            scratch_size=rounded_up(2 * width, CONSTANTS["LINE"]),
        )  # fmt: skip
        return out

    def _dot_rows(self, a: View, b: View | Operand) -> View:
        if isinstance(b, View):
            return self._lower_matmul(Tensor(MATMUL, (), (a.shape[0], b.shape[0])), a, b.transpose((1, 0)))
        first, out = len(self.instructions), super()._dot_rows(a, b)
        threads = threads_for(a.size * b.shape[-2] // 2)
        self.instructions[first:] = [replace(one, parts=threads) for one in self.instructions[first:]]
        return out

    def _lower_fold_product(self, node: Tensor, a: View, b: View) -> View:
        """Each tile of the product is added straight into the image. Threads take whole images."""
        out, window, patches = self.new(*node.shape), node.attrs["window"], node.attrs["patches"]
        rows, columns = size_of(a.axes[0]), size_of(b.axes[1])
        is_tiled = rows * columns == node.size and window.size == window.strides == window.extent
        if not is_tiled:
            self.fill(out, 0)
        c = self.patches(out, patches, window).reshaped(rows, columns)
        group = _TILE_ROWS if is_tiled else rows // node.shape[0]
        parts = partition(1, rows, columns, a.shape[-1], group, "rows")
        self._multiply(c, a, b, parts, addend=None if is_tiled else c, row_group=group)
        return out

    def _lower_kernel(self, node: Tensor, *inputs: View) -> list[View]:
        call: Call = node.attrs["call"]
        fields = {name: self.constant(np.array(x, np.int64)) if type(x) is Table else x for name, x in call.parameters}
        reads = {}
        for name, x in zip(call.inputs, inputs, strict=True):
            if not kernels.has_field(call.name, f"{name}_strides"):
                reads[name] = self.contiguous(x)
                continue
            is_scattered = x.strides[-1] != 1 or (
                call.name == "attention" and name in "kv" and x.shape[2] >= _MANY_KEYS
            )
            reads[name] = self.contiguous(x) if is_scattered and name != "allowed" else self.plain(x)
            fields[f"{name}_strides"] = reads[name].strides
        writes = {name: self.new(*shape) for name, shape in zip(call.outputs, node.attrs["shapes"], strict=True)}
        overwrites: list[tuple[Block, Block]] = [
            (writes[written].block, reads[read].block)
            for written, read in call.overwrites
            if reads[read].is_whole and [x.block for x in reads.values()].count(reads[read].block) == 1
        ]
        self.kernel(call.name, writes, call.threads, overwrites, **reads, **fields)
        return list(writes.values())
