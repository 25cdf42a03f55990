"""From a graph to instructions: the part that all paths share.

A method `_lower_<op>` takes a node and its inputs' views. Subclasses supply the arithmetic.
"""

import abc
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ggnet.backend.expansions import unpacked
from ggnet.backend.instructions import ON_HOST, Instruction
from ggnet.backend.views import Block, View, size_of
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import OUTPUT, Array, Shape, Tensor, ancestors
from ggnet.graph.variable import Variable

_SMALL_CONSTANT = 1024


class Lowering(abc.ABC):
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants: dict[Block, Array] = {}
        #: The blocks of placeholders and variables.
        self.leaves: dict[Tensor, Block] = {}
        self.packed_weights: set[Variable] = set()
        self._views: dict[Tensor, Any] = {}
        self._known: dict[Hashable, Any] = {}
        self._scope = self._label = ""

    def lower(self, outputs: Sequence[Tensor]) -> list[View]:
        # The quantized weights and their reshapes wait for a use.
        views, waiting = self._views, dict[Tensor, Variable]()

        def unpack(x: Tensor, scope: str = "") -> View:
            # Just before it is used, and again for the gradient, so that few weights are in float32 at any one time.
            return self.reshape(self.lower([unpacked(waiting[x], scope)])[0], *x.shape)

        for node in ancestors(outputs, views):
            if isinstance(node, Variable) and node.packed:
                waiting[node] = node
                continue
            if waiting and node.op.name == "reshape" and node.inputs[0] in waiting:
                waiting[node] = waiting[node.inputs[0]]
                continue
            inputs = [views[x] if x in views else unpack(x, node.scope) for x in node.inputs]
            self._scope, self._label = node.scope, node.kind
            rule = getattr(self, f"_lower_{node.op.name}")
            if not inputs or node.op is OUTPUT:
                views[node] = rule(node, *inputs)
                continue
            # Common subexpressions: the same op on the same memory is computed once.
            key = (node.op.name, node.shape, *inputs, *node.attrs.items())
            if key not in self._known:
                self._known[key] = rule(node, *inputs)
            views[node] = self._known[key]
        self._scope, self._label = "", "copy"
        return [views[x] if x in views else unpack(x) for x in outputs]

    # What a path supplies

    @abc.abstractmethod
    def elementwise(self, function: str, out: View, *inputs: View) -> None:
        """Write "identity" or a binary function of plain views into the plain view `out`."""

    # Helpers

    def forget(self, blocks: set[Block]) -> None:
        """They were never stored, so whatever needs them later computes them again."""

        def is_lost(value: Any) -> bool:
            return any(
                (x.block if type(x) is View else x) in blocks for x in (value if type(value) is list else [value])
            )

        caches: list[dict[Any, Any]] = [self._views, self._known]
        for cache in caches:
            for key in [key for key, value in cache.items() if is_lost(value)]:
                del cache[key]

    def emit(self, instruction: Instruction) -> None:
        instruction.scope, instruction.label = self._scope, self._label
        self.instructions.append(instruction)

    @staticmethod
    def new(*shape: int) -> View:
        size = 1
        for length in shape:
            size *= length
        return View.of(Block(size), shape)

    def constant(self, value: Array) -> View:
        key = (value.tobytes(), value.dtype) if value.size <= _SMALL_CONSTANT else object()
        if key not in self._known:
            self._known[key] = block = Block(value.nbytes // 4)
            self.constants[block] = value
        return View.of(self._known[key], value.shape)

    def fill(self, out: View, value: float) -> None:
        self.copy(out, self.constant(np.array(value, np.float32)).broadcast(out.shape))

    def copy(self, out: View, x: View) -> None:
        """`out` must be plain."""
        shape = tuple(size for axis in x.axes for size, _ in axis)
        strides = (stride for axis in x.axes for _, stride in axis)
        self.elementwise("identity", out.reshaped(*shape), x.strided(shape, strides))

    def copied(self, x: View) -> View:
        out = self.new(*x.shape)
        self.copy(out, x)
        return out

    def contiguous(self, x: View, alignment: int = 1) -> View:
        if x.is_contiguous and x.offset % alignment == 0:
            return x
        key = (x.block, x.offset, x.runs)
        if key not in self._known:
            self._known[key] = self.copied(x).block
        return View.of(self._known[key], x.shape)

    def plain(self, x: View) -> View:
        return x if x.is_plain else self.contiguous(x)

    def reshape(self, x: View, *shape: int) -> View:
        return x.reshape(shape) or self.contiguous(x).reshaped(*shape)

    @staticmethod
    def overwritable(out: View, inputs: Sequence[View]) -> list[tuple[Block, Block]]:
        """The inputs of an elementwise op that its output may replace."""
        return [
            (out.block, x.block)
            for x in inputs
            if x.block.size == out.block.size
            and x.is_whole
            and out.is_whole
            and all(other == x for other in inputs if other.block is x.block)
        ]

    # Leaves

    def _lower_placeholder(self, node: Tensor) -> View:
        return View.of(self.leaves.setdefault(node, Block(node.size)), node.shape)

    _lower_variable = _lower_feed = _lower_placeholder

    def _lower_constant(self, node: Tensor) -> View:
        return self.constant(node.attrs["value"])

    def _lower_output(self, node: Tensor, outputs: Sequence[View]) -> View:
        return outputs[int(node.attrs["index"])]

    def _lower_exchange(self, node: Tensor, x: View) -> View:
        out = self.copied(x)
        self.emit(Instruction(ON_HOST, [out.block], [out.block], [node.attrs["call"]]))
        return out

    # Movement
    def _lower_reshape(self, node: Tensor, x: View) -> View:
        return self.reshape(x, *node.shape)

    def _lower_transpose(self, node: Tensor, x: View) -> View:
        return x.transpose(node.attrs["order"])

    def _lower_broadcast(self, node: Tensor, x: View) -> View:
        return x.broadcast(node.shape)

    def _lower_slice(self, node: Tensor, x: View) -> View:
        return self.plain(x).slice(node.shape, node.attrs["starts"], node.attrs["steps"])

    def _lower_embed(self, node: Tensor, x: View) -> View:
        out = self.new(*node.shape)
        self.fill(out, node.attrs["fill"])
        self.copy(out.slice(x.shape, node.attrs["starts"], node.attrs["steps"]), x)
        return out

    @staticmethod
    def _pieces(whole: View, shapes: Iterable[Shape], axis: int) -> list[View]:
        pieces, start, strides = [], 0, whole.strides
        for shape in shapes:
            pieces.append(whole.strided(shape, strides, start * strides[axis]))
            start += shape[axis]
        return pieces

    def _lower_concat(self, node: Tensor, *parts: View) -> View:
        out = self.new(*node.shape)
        for piece, part in zip(self._pieces(out, [x.shape for x in parts], node.attrs["axis"]), parts, strict=True):
            self.copy(piece, part)
        return out

    def _lower_split(self, node: Tensor, x: View) -> list[View]:
        return self._pieces(self.plain(x), node.attrs["shapes"], node.attrs["axis"])

    @staticmethod
    def patches(image: View, shape: Shape, window: Window) -> View:
        batch, row, column, channel = image.strides
        (down, across), (tall, wide) = window.strides, window.dilation
        return image.strided(shape, (batch, row * down, column * across, row * tall, column * wide, channel))

    def _lower_windows(self, node: Tensor, x: View) -> View:
        return self.patches(self.plain(x), node.shape, node.attrs["window"])

    def _lower_fold(self, node: Tensor, patches: View) -> View:
        window = node.attrs["window"]
        out = self.new(*node.shape)
        self.fill(out, 0)
        target = self.patches(out, patches.shape, window)
        if all(extent <= stride for extent, stride in zip(window.extent, window.strides, strict=True)):
            self.copy(target, patches)
            return out
        # Overlapping windows are added one tap at a time.
        patches = self.plain(patches)
        shape = (*patches.shape[:3], 1, 1, size_of(patches.axes[5]))
        for tap in itertools.product(*map(range, window.size)):
            total, part = (view.slice(shape, (0, 0, 0, *tap, 0), (1,) * 6) for view in (target, patches))
            self.elementwise("add", total, total, part)
        return out

    def _lower_binary(self, node: Tensor, a: View, b: View) -> View:
        out = self.new(*node.shape)
        self.elementwise(node.attrs["function"], out, *(self.plain(x).broadcast(node.shape) for x in (a, b)))
        return out
