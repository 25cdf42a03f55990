"""From planned instructions to a ggml graph that is ready to run."""

import ctypes
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ggnet.backend import ggml
from ggnet.backend.devices import Device
from ggnet.backend.instructions import Instruction, Operand
from ggnet.backend.memory import Buffer, Context, free_with
from ggnet.backend.views import Block, View
from ggnet.base.machine import format_bytes
from ggnet.errors import BackendError, OutOfMemoryError

Locate = Callable[[Block], tuple[Buffer, int]]
#: `supports_op` knows neither that a wider matrix needs more work groups than Vulkan promises, nor that shaders
#: address in 32 bits. Every Vulkan device can bind a tensor of the third size.
_WIDEST_MATRIX, _ADDRESSABLE, _ALWAYS_BINDABLE = 65535 * 32, (1 << 32) - 256, 1 << 27
#: The neighbours that Vulkan runs as one dispatch.
_FUSED = {("add", "add"), ("mul_mat", "add"), ("rms_norm", "mul")}
_ADAM = "opt_step_adamw"


def _bytes(x: Operand) -> int:
    return 4 * math.prod(size for size, stride in zip(x.shape, x.strides or x.shape, strict=True) if stride)


def _extent(x: Operand) -> int:
    if x.strides is None:
        return min(_bytes(x), 4 * x.block.size)
    return 4 + 4 * sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))


class Graph:
    """`launch()` runs the instructions and returns ggml's status.

    The order of the instructions is the order of execution. A node's sources are leaves, so ggml sees no structure,
    except where a node writes over the result of the one before it. Nothing misses that result, so ggml may fuse them.
    """

    def __init__(
        self, instructions: Sequence[Instruction], locate: Locate, device: Device, threads: int, seat: int = 0
    ) -> None:
        self._locate, self._device = locate, device
        self._backend = device.backend(threads, seat)
        self._tensors: dict[Operand, int] = {}
        #: The last node, with its instruction.
        self._last: tuple[int, Instruction] | None = None
        #: The nodes that ggml runs, and the bytes of their operands and results.
        self.nodes = self.moved = 0
        #: On a GPU: each tensor and its address, by the buffer that it lies in, which this keeps alive.
        self._placed = defaultdict[Buffer, list[tuple[ggml.Tensor, int]]](list)
        capacity = 1 + sum(2 + sum(isinstance(x, Operand) for x in one.arguments) for one in instructions)
        self._context = Context(capacity, ggml.graph_overhead_custom(capacity, False))
        graph = ggml.new_graph_custom(self._context.handle, capacity, False)
        for instruction in instructions:
            if node := self._stock(instruction):
                ggml.build_forward_expand(graph, node)
                self.nodes, self._last = self.nodes + 1, (node, instruction)
        del self._tensors, self._locate, self._last

        # No Python runs inside `launch`, so Ctrl-C cannot come between it and the statement before.
        if not device.is_cpu:
            self.launch = functools.partial(ggml.backend_graph_compute, self._backend, graph)
            #: The same, but it does not wait for the device.
            self.submit = functools.partial(ggml.backend_graph_compute_async, self._backend, graph)
        elif plan := ggml.backend_graph_plan_create(self._backend, graph):
            free_with(self, ggml.backend_graph_plan_free, self._backend, plan)
            self.plan = self._backend, plan
            self.launch = functools.partial(ggml.backend_graph_plan_compute, *map(ctypes.c_void_p, self.plan))
        else:
            raise OutOfMemoryError("There is no memory left for ggml's work space.")

    def shift(self, buffer: Buffer, floats: int) -> None:
        """From the next launch on, the tensors in this buffer lie so much further on. Only on a GPU."""
        for tensor, address in self._placed[buffer]:
            tensor.data = address + 4 * floats

    def _address(self, x: Operand) -> int:
        buffer, offset = self._locate(x.block)
        return buffer.base + 4 * (offset + x.offset)

    def _bind(self, tensor: int, operand: Operand) -> int:
        described, (buffer, address) = ggml.Tensor.from_address(tensor), self._locate_all(operand)
        if operand.strides is not None:
            extent, runs = 4, list(zip(operand.shape, operand.strides, strict=True))[::-1]
            for axis, (size, stride) in enumerate(runs + [(1, 0)] * (4 - len(runs))):
                described.strides[axis] = step = 4 * stride if size > 1 else extent
                extent = max(extent, (step or 4 * (not self._device.is_cpu)) * size)
        # ggml makes a clamp a view of its operand, though its shader writes anywhere.
        described.viewed = described.data = None
        ggml.backend_tensor_alloc(buffer.handle, tensor, address)
        if not self._device.is_cpu:
            self._placed[buffer].append((described, address))
        return tensor

    def _unbound(self, operand: Operand) -> int:
        tensor: int = ggml.new_tensor_4d(self._context.handle, operand.type, *(*operand.shape[::-1], 1, 1, 1, 1)[:4])
        return tensor

    def _leaf(self, operand: Operand) -> int:
        if operand not in self._tensors:
            self._tensors[operand] = self._bind(self._unbound(operand), operand)
        return self._tensors[operand]

    def _node(self, instruction: Instruction) -> int:
        name, given = instruction.name, instruction.arguments
        make = functools.partial(getattr(ggml, name), self._context.handle)
        if name == "reglu_split":
            # The shader takes any strides, though the constructor does not.
            node: int = make(*(leaves := list(map(self._unbound, given))))
            for leaf, operand in zip(leaves, given, strict=True):
                self._bind(leaf, operand)
            return node
        arguments = [self._leaf(x) if isinstance(x, Operand) else x for x in given]
        if name == _ADAM:
            (weight := ggml.Tensor.from_address(arguments[0])).flags = ggml.FLAG_PARAMETER
            node, weight.flags = int(make(*arguments)), 0
            return node
        if self._last and (self._last[1].name, name) in _FUSED and not self._device.is_cpu:
            first, second, result, before = (self._span(x) for x in (*given, instruction.result, self._last[1].result))
            if result and result == before and [first, second].count(before) == 1:
                arguments[first != before] = self._last[0]
        return int(make(*arguments))

    def _span(self, x: Any) -> Any:
        """Equal for contiguous operands that ggml takes for the same tensor."""
        shape = tuple(itertools.dropwhile((1).__eq__, x.shape))
        view = View(x.block, 0, ()).strided(x.shape, x.strides or ()) if x.strides else None
        return (view is None or view.is_contiguous) and (self._locate_all(x), shape)

    def _stock(self, instruction: Instruction) -> int | None:
        name, given = instruction.name, instruction.arguments
        if name == "cpy" and given[0][2:] == given[1][2:] and self._locate_all(given[0]) == self._locate_all(given[1]):
            return None
        node = self._node(instruction)
        if instruction.result is None:
            ggml.backend_view_init(node)
        else:
            self._bind(node, instruction.result)
        # Vulkan skips a node that it does not support, and reports success.
        if not (self._device.is_cpu or self._suits_vulkan(instruction, node)):
            raise self._refusal(instruction)
        if not ggml.backend_supports_op(self._backend, node):
            raise self._refusal(instruction)
        return node

    def _suits_vulkan(self, instruction: Instruction, node: int) -> bool:
        """Gives the node what Vulkan needs beyond the CPU, and counts its bytes."""
        name, result = instruction.name, instruction.result
        operands = [x for x in instruction.arguments if isinstance(x, Operand) and x is not result]
        written = [result] if result else [operands[0], *operands[2:4]] if name == _ADAM else []
        self.moved += sum(map(_bytes, operands + written))
        if self._last and _ADAM in (name, self._last[1].name):
            # ggml does not know that Adam writes its moments. One more source puts a barrier on each side.
            ggml.Tensor.from_address(node).sources[-1] = self._last[0]
        if name == "mul_mat":
            ggml.mul_mat_set_prec(node, ggml.PRECISION_F32)
        is_too_wide = name == "mul_mat" and max(x.shape[-2] for x in operands) > _WIDEST_MATRIX
        return not is_too_wide and max(map(_extent, operands + written)) <= _ADDRESSABLE

    def _locate_all(self, operand: Operand) -> tuple[Buffer, int]:
        return self._locate(operand.block)[0], self._address(operand)

    def _refusal(self, instruction: Instruction) -> Exception:
        shapes = [x.shape for x in (instruction.result, *instruction.arguments) if isinstance(x, Operand)]
        where = f"{instruction.label} in {instruction.scope!r}" if instruction.scope else instruction.label
        largest = 4 * max(block.size for block in (*instruction.reads, *instruction.writes))
        if largest > _ALWAYS_BINDABLE:
            return self._device.out_of_memory(largest, f"One tensor of {where}")
        return BackendError(
            f"{self._device.name} cannot run {where} (ggml's {instruction.name} on shapes {shapes}, up to "
            f'{format_bytes(4 * max(map(math.prod, shapes)))}). Use backend="cpu".'
        )
