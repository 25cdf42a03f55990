"""A graph compiled for one device and one set of shapes."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ggnet.backend import planner
from ggnet.backend.cpu import kernels
from ggnet.backend.cpu.tuned import TunedLowering
from ggnet.backend.devices import Device
from ggnet.backend.emit import Graph
from ggnet.backend.memory import Buffer, Resident, allocate, place
from ggnet.backend.planner import Arenas, Place, aligned
from ggnet.backend.portable import PortableLowering
from ggnet.backend.process import Process, thread_count
from ggnet.backend.views import Block
from ggnet.errors import BackendError
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.trace import Trace
from ggnet.graph.variable import Variable

#: Below this many floats per instruction, waiting for other threads costs more than they save.
_THREADED_WORK = 12_000


def _path(device: Device) -> type[PortableLowering]:
    return TunedLowering if device.is_cpu and Process.cpu_kernels and kernels.library() else PortableLowering


def new_trace(device: Device, training: bool = False) -> Trace:
    """A trace in which coarse ops take the form that suits `device`."""
    return Trace(_path(device).overrides, training)


class _Region:
    """Tensors side by side, so that they cross to or from a device in one transfer."""

    def __init__(self, tensors: Sequence[Tensor], blocks: Sequence[Block], arenas: Arenas) -> None:
        self._shapes = [x.shape for x in tensors]
        self._blocks = blocks
        self._size = sum(aligned(block.size) for block in blocks)
        self._place = arenas.take(self._size) if blocks else Place(0, 0)
        offset = self._place.offset
        for block in blocks:
            block.home = Place(self._place.arena, offset)
            offset += aligned(block.size)

    def attach(self, buffers: Sequence[Buffer]) -> list[Array]:
        """Arrays on the host: the memory itself on the CPU, otherwise a staging copy."""
        self._buffer, start = buffers[self._place.arena], self._place.offset
        host = self._buffer.host
        self._staging = np.zeros(self._size, np.float32) if host is None else host[start : start + self._size]
        return [
            self._staging[block.home.offset - start :][: block.size].reshape(shape)
            for block, shape in zip(self._blocks, self._shapes, strict=True)
        ]

    def upload(self) -> None:
        if self._size:
            self._buffer.write(self._place.offset, self._staging)

    def download(self) -> None:
        if self._size:
            self._buffer.read(self._place.offset, self._staging)


class Program:
    """Fill the arrays in `inputs`, call `run`, and read the arrays in `outputs`, all under `LOCK`.

    `updates` are assigned as if at the end of the run: every read sees the old values.
    """

    def __init__(
        self,
        device: Device,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        updates: Mapping[Variable, Tensor] | None = None,
    ) -> None:
        updates = updates or {}
        self.device = device
        self._settings = self._current_settings()
        lowering = _path(device)(device.is_cpu)
        values = lowering.lower([*outputs, *updates.values()])
        leaves = lowering.leaves
        for tensor in (*inputs, *updates):
            leaves.setdefault(tensor, Block(tensor.size))
        results = [Block(x.size) for x in outputs]
        aliases = planner.deliver(
            lowering, list(zip([*results, *map(leaves.__getitem__, updates)], values, strict=True))
        )

        variables = [x for x in leaves if isinstance(x, Variable)]
        if len(variables) + len(inputs) < len(leaves):
            raise BackendError("A layer or loss uses a tensor from an earlier call. Do not keep tensors between calls.")
        place(variables, device)
        self._storages = {variable: variable.storage for variable in (*variables, *lowering.packed_weights)}
        self._revision = Process.revision
        for variable in variables:
            leaves[variable].home = variable.storage

        arenas = Arenas(device.buffer_limit)
        self._feeds = _Region(inputs, [leaves[x] for x in inputs], arenas)
        self._results = _Region(outputs, results, arenas)
        for block in lowering.constants:
            block.home = arenas.take(block.size)
        for block, target in aliases.items():
            block.home = target.home
        planner.plan(lowering.instructions, arenas)

        self._buffers = allocate(device, arenas, "One batch")
        for buffer in self._buffers:
            buffer.claim()
        self.nbytes = 4 * sum(arenas.sizes)
        self.inputs, self.outputs = self._feeds.attach(self._buffers), self._results.attach(self._buffers)
        for block, value in lowering.constants.items():
            self._buffers[block.home.arena].write(block.home.offset, value)
        self._threads = thread_count() if lowering.work() >= _THREADED_WORK else 1
        self._instructions = lowering.instructions
        self._graph = Graph(self._instructions, self._locate, device, self._threads)
        #: Runs the graph with no transfers, and returns 0 on success.
        self.launch = self._graph.launch

    def _locate(self, block: Block) -> tuple[Buffer, int]:
        home = block.home
        return (home.buffer if isinstance(home, Resident) else self._buffers[home.arena]), home.offset

    @staticmethod
    def _current_settings() -> Hashable:
        return Process.threads, Process.cpu_kernels, Process.forks

    def is_current(self) -> bool:
        """False once a setting has changed or one of its variables has moved."""
        if self._revision != Process.revision:
            moved = any(variable.storage is not storage for variable, storage in self._storages.items())
            if moved or self._settings != self._current_settings():
                return False
            self._revision = Process.revision
        return True

    def run(self) -> None:
        if not self.device.is_cpu:
            self._feeds.upload()
            self.check(self.launch())
            self._results.download()
        elif status := self.launch():
            self.check(status)

    def check(self, status: int) -> None:
        if status:
            raise BackendError(f"ggml failed with status {status} on {self.device.name}.")

    def time_instructions(self, repeats: int) -> Iterator[tuple[str, str, float]]:
        """Run one instruction at a time. Yields each one's scope, op and median seconds."""
        graphs = [Graph([one], self._locate, self.device, self._threads) for one in self._instructions]
        seconds = np.zeros((repeats + 1, len(graphs)))
        for row in seconds:
            for index, graph in enumerate(graphs):
                start = time.perf_counter()
                graph.launch()
                row[index] = time.perf_counter() - start
        for one, median in zip(self._instructions, np.median(seconds[1:], axis=0), strict=True):
            yield one.scope, one.label, float(median)


class _HasProgram(Protocol):
    @property
    def program(self) -> Program: ...


T = TypeVar("T", bound=_HasProgram)


class ProgramCache:
    """The most recently used programs of one model."""

    MOST_PROGRAMS = 24
    MOST_BYTES = 1 << 30
    #: A step needs up to three programs, and an epoch two batch sizes.
    ALWAYS_KEPT = 4

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def find(self, key: Hashable) -> Any:
        entry = self._entries.get(key)
        if entry is None or not entry.program.is_current():
            return None
        self._entries.move_to_end(key)
        return entry

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        entry: T | None = self.find(key)
        if entry is not None:
            return entry
        self._entries = OrderedDict((name, x) for name, x in self._entries.items() if x.program.is_current())
        entry = self._entries[key] = build()
        while len(self._entries) > self.MOST_PROGRAMS or (
            len(self._entries) > self.ALWAYS_KEPT
            and sum(x.program.nbytes for x in self._entries.values()) > self.MOST_BYTES
        ):
            self._entries.popitem(last=False)
        return entry

    def clear(self) -> None:
        self._entries.clear()
