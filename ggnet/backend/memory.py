"""Buffers on a device, and the variables that live in them."""

import math
import mmap
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ggnet.backend import ggml
from ggnet.backend.planner import Arenas, aligned
from ggnet.backend.process import LOCK, Process
from ggnet.backend.views import ALIGNMENT
from ggnet.base.machine import require_memory
from ggnet.errors import OutOfMemoryError
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable

if TYPE_CHECKING:
    from ggnet.backend.devices import Device


def free_with(owner: object, free: Any, *arguments: int) -> None:
    """Free a native handle when `owner` goes. Not at exit or after a fork, where drivers crash."""
    born = Process.forks
    weakref.finalize(owner, lambda: Process.forks == born and free(*arguments)).atexit = False


#: What the work that was submitted to each device needs alive.
_busy: dict["Device", list[object]] = {}


def keep_busy(device: "Device", needs: object) -> None:
    """Before work is submitted with no wait. Whatever touches the device next then waits for it."""
    _busy.setdefault(device, []).append(needs)


def wait(device: "Device") -> None:
    device.require_usable()
    if device in _busy:
        ggml.backend_synchronize(device.backend(1))
        del _busy[device]


class Context:
    """ggml's storage for the descriptions of tensors and graphs. A full one aborts, so size it first."""

    def __init__(self, tensors: int, extra: int = 0) -> None:
        size = tensors * ggml.tensor_overhead() + extra + 1024
        require_memory(size, "The program")
        self._memory = host_array(size // 4)
        self.handle: int = ggml.init(ggml.ContextParameters(self._memory.nbytes, self._memory.ctypes.data, True))
        free_with(self, ggml.free, self.handle)


def host_array(size: int) -> Array:
    try:
        memory = np.zeros(size + ALIGNMENT, np.float32)
    except MemoryError as error:
        raise OutOfMemoryError(f"{error}. Use a smaller batch or a smaller model.") from None
    start = -memory.ctypes.data // 4 % ALIGNMENT
    return memory[start : start + size]


class Buffer:
    """`size` floats on a device. On the CPU they are the NumPy array `host`."""

    def __init__(self, device: "Device", size: int) -> None:
        self.device = device
        self.host = host_array(size) if device.is_cpu else None
        if self.host is not None:
            self.handle: int = ggml.backend_cpu_buffer_from_ptr(self.host.ctypes.data, 4 * size)
        else:
            self.handle = device.allocate(4 * size)
        free_with(self, device.free, self.handle)
        self.base: int = ggml.backend_buffer_get_base(self.handle)
        if self.host is None:
            self._context = Context(1)
            self._all = ggml.new_tensor_4d(self._context.handle, ggml.F32, size, 1, 1, 1)
            ggml.backend_tensor_alloc(self.handle, self._all, self.base)

    def claim(self) -> None:
        """Write to each page of a new buffer, so that it counts as used before its first use."""
        if self.host is not None:
            self.host[:: mmap.PAGESIZE // 4] = 0

    def write(self, offset: int, values: Array, waits: bool = True) -> None:
        values = np.ascontiguousarray(values).reshape(-1).view(np.float32)
        if self.host is not None:
            self.host[offset : offset + values.size] = values
        else:
            wait(self.device) if waits else self.device.require_usable()
            ggml.backend_tensor_set(self._all, values.ctypes.data, 4 * offset, values.nbytes)

    def read(self, offset: int, out: Array) -> None:
        """Into the flat array `out`."""
        if self.host is not None:
            out[:] = self.host[offset : offset + out.size]
        else:
            wait(self.device)
            ggml.backend_tensor_get(self._all, out.ctypes.data, 4 * offset, out.nbytes)


def allocate(device: "Device", sizes: Sequence[int], what: str, claims: bool = False) -> list[Buffer]:
    device.require_memory(4 * sum(sizes), what)
    buffers = [Buffer(device, max(size, ALIGNMENT)) for size in sizes]
    for buffer in buffers if claims else ():
        buffer.claim()
    return buffers


class Resident(NamedTuple):
    """A variable's storage on a device."""

    buffer: Buffer
    offset: int
    shape: Shape = ()

    def read(self) -> Array:
        require_memory(4 * math.prod(self.shape), f"A copy of a tensor of shape {self.shape}")
        value = np.empty(self.shape, np.float32)
        with LOCK:
            self.buffer.read(self.offset, value.reshape(-1))
        return value

    def view(self) -> Array:
        host = self.buffer.host
        return self.read() if host is None else host[self.offset :][: math.prod(self.shape)].reshape(self.shape)

    def write(self, value: Array) -> None:
        with LOCK:
            self.buffer.write(self.offset, value)


def device_of(variable: Variable) -> "Device | None":
    if isinstance(variable.storage, Resident):
        return variable.storage.buffer.device
    return device_of(variable.packed.words) if variable.packed else None


def place(variables: Iterable[Variable], device: "Device") -> None:
    """Move the variables that are elsewhere into one flat buffer on `device`, the trainable ones first."""
    with LOCK:
        holders = dict.fromkeys(x.packed.words if x.packed else x for x in variables)
        moving = [variable for variable in holders if device_of(variable) is not device]
        if not moving:
            return
        moving.sort(key=lambda variable: not variable.trainable)
        arenas = Arenas(device.buffer_limit)
        places = [arenas.take(variable.size) for variable in moving]
        buffers = allocate(device, arenas.sizes, "The model's state")
        for buffer in () if device.is_cpu else buffers:
            # A span takes in the gaps between its members.
            ggml.backend_buffer_clear(buffer.handle, 0)
        for variable, (arena, offset) in zip(moving, places, strict=True):
            storage = Resident(buffers[arena], offset, variable.shape)
            storage.write(variable.storage.view())
            Process.revision += device_of(variable) is not None
            variable.storage = storage


class Span(Variable):
    """Variables that lie side by side on a device, as one flat one. A program must not use both it and them."""

    #: Longer ones would only need more scratch memory.
    MOST = 1 << 24
    members: Sequence[Variable]

    @classmethod
    def over(cls, members: Sequence[Variable]) -> "Span":
        first: Any = members[0].storage
        span = cls.of(np.broadcast_to(np.float32(0), sum(aligned(x.size) for x in members)))
        span.members, span.storage = members, first._replace(shape=span.shape)
        return span


def joined(rows: Sequence[Sequence[Variable]], device: "Device") -> list[tuple[Span, ...]]:
    """Rows such as a weight, its gradient and its moments, as few rows of spans.

    Those that are not on the device yet are placed in the order of the first column. None is moved within it.
    """

    def home(variable: Any) -> tuple[Buffer, int]:
        return variable.storage.buffer, variable.storage.offset

    place([row[0] for row in rows], device)
    buffers = list(dict.fromkeys(home(row[0])[0] for row in rows))
    rows = sorted(rows, key=lambda row: (buffers.index(home(row[0])[0]), home(row[0])[1]))
    for column in zip(*rows, strict=True):
        place(column, device)
    runs: list[list[Sequence[Variable]]] = []
    ends, size = list[tuple[Buffer, int]](), 0
    for row in rows:
        length = aligned(row[0].size)
        if list(map(home, row)) != ends or size + length > Span.MOST:
            runs.append([])
            size = 0
        runs[-1].append(row)
        ends, size = [(buffer, offset + length) for buffer, offset in map(home, row)], size + length
    return [tuple(map(Span.over, zip(*run, strict=True))) for run in runs]
