"""From planned instructions to a ggml graph that is ready to run."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ggnet.backend import ggml
from ggnet.backend.cpu import kernels
from ggnet.backend.devices import Device
from ggnet.backend.instructions import Instruction, Operand
from ggnet.backend.memory import Buffer, Context, free_with
from ggnet.backend.views import Block, View
from ggnet.base.machine import format_bytes
from ggnet.errors import BackendError, OutOfMemoryError

Locate = Callable[[Block], tuple[Buffer, int]]
_ALL_THREADS = -1
_Strides = ctypes.c_size_t * 4
#: `supports_op` does not know that a wider matrix needs more work groups than Vulkan promises.
_WIDEST_VULKAN_MATRIX = 1 << 21
#: Every Vulkan device can bind a tensor of this many bytes.
_ALWAYS_BINDABLE = 1 << 27


class Graph:
    """`launch()` runs the instructions and returns ggml's status.

    Each node gets fresh leaves as its sources, so ggml sees no structure to reorder or fuse, and
    the order of the instructions is the order of execution.
    """

    def __init__(self, instructions: Sequence[Instruction], locate: Locate, device: Device, threads: int) -> None:
        self._locate, self._device = locate, device
        self._backend = device.backend(threads)
        self._tensors: dict[Operand, int] = {}
        self._arguments: list[Any] = []
        capacity = 1 + sum(1 + sum(isinstance(x, Operand) for x in one.arguments) for one in instructions)
        self._context = Context(capacity, ggml.graph_overhead_custom(capacity, False))
        graph = ggml.new_graph_custom(self._context.handle, capacity, False)
        for instruction in instructions:
            node = self._stock(instruction) if instruction.fields is None else self._kernel(instruction)
            if node:
                ggml.build_forward_expand(graph, node)
        del self._tensors, self._locate

        # No Python runs inside `launch`, so Ctrl-C cannot come between it and the statement before.
        if not device.is_cpu:
            self.launch = functools.partial(ggml.backend_graph_compute, self._backend, graph)
        elif plan := ggml.backend_graph_plan_create(self._backend, graph):
            free_with(self, ggml.backend_graph_plan_free, self._backend, plan)
            self.launch = functools.partial(
                ggml.backend_graph_plan_compute, *map(ctypes.c_void_p, (self._backend, plan))
            )
        else:
            raise OutOfMemoryError("There is no memory left for ggml's work space.")

    def _address(self, x: Operand | View) -> int:
        buffer, offset = self._locate(x.block)
        return buffer.base + 4 * (offset + x.offset)

    def _bind(self, tensor: int, operand: Operand) -> int:
        if operand.strides is not None:
            byte_strides, extent = _Strides.from_address(tensor + ggml.STRIDES_OFFSET), 4
            runs = list(zip(operand.shape, operand.strides, strict=True))[::-1]
            for axis, (size, stride) in enumerate(runs + [(1, 0)] * (4 - len(runs))):
                byte_strides[axis] = step = 4 * stride if size > 1 else extent
                extent = max(extent, step * size)
        ggml.backend_tensor_alloc(self._locate(operand.block)[0].handle, tensor, self._address(operand))
        return tensor

    def _leaf(self, operand: Operand) -> int:
        if operand not in self._tensors:
            sizes = (*operand.shape[::-1], 1, 1, 1, 1)[:4]
            self._tensors[operand] = self._bind(ggml.new_tensor_4d(self._context.handle, operand.type, *sizes), operand)
        return self._tensors[operand]

    def _stock(self, instruction: Instruction) -> int | None:
        name, given = instruction.name, instruction.arguments
        if name == "cpy" and given[0][2:] == given[1][2:] and self._locate_all(given[0]) == self._locate_all(given[1]):
            return None
        arguments = [self._leaf(x) if isinstance(x, Operand) else x for x in given]
        node: int = getattr(ggml, name)(self._context.handle, *arguments)
        if instruction.result is None:
            ggml.backend_view_init(node)
        else:
            self._bind(node, instruction.result)
        # Vulkan skips a node that it does not support, and reports success.
        too_wide = name == "mul_mat" and max(given[0].shape[1], given[1].shape[1]) > _WIDEST_VULKAN_MATRIX
        if (too_wide and not self._device.is_cpu) or not ggml.backend_supports_op(self._backend, node):
            raise self._refusal(instruction)
        return node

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

    def _kernel(self, instruction: Instruction) -> int:
        def resolve(value: Any) -> Any:
            """A view becomes its address: alone, or as the table of an `axis`."""
            if type(value) is tuple and type(value[0]) is View:
                return self._address(value[0]), *value[1:]
            return self._address(value) if type(value) is View else value

        library = kernels.library()
        assert library is not None and instruction.fields is not None
        packed = kernels.pack(instruction.name, {name: resolve(value) for name, value in instruction.fields.items()})
        arguments = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
        self._arguments.append(arguments)
        function = library.address(instruction.name)
        node: int = ggml.custom_4d(
            self._context.handle, ggml.F32, 1, 1, 1, 1, None, 0, function, _ALL_THREADS, arguments
        )
        return node
