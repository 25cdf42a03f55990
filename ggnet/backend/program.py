"""A graph compiled for one device and one set of shapes."""

import functools
import itertools
import operator
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from ggnet.backend import integers, planner
from ggnet.backend.cpu.jobs import Jobs
from ggnet.backend.cpu.tuned import TunedLowering
from ggnet.backend.devices import Device
from ggnet.backend.emit import Graph
from ggnet.backend.instructions import ON_HOST, Instruction
from ggnet.backend.memory import Buffer, Resident, Span, allocate, place, wait
from ggnet.backend.planner import Arenas, aligned
from ggnet.backend.portable import PortableLowering
from ggnet.backend.process import Process, kernels_in_use
from ggnet.backend.scratch import Scratch
from ggnet.backend.views import Block
from ggnet.base.warning import warn
from ggnet.errors import BackendError
from ggnet.graph.dtypes import INT
from ggnet.graph.noise import FEED, Position
from ggnet.graph.primitives import as_float
from ggnet.graph.rewrites import in_forms
from ggnet.graph.tensor import Array, Tensor, kept_error
from ggnet.graph.variable import Variable

#: Below this many floats per instruction, waiting for ggml's other threads costs more than they save.
_THREADED_WORK = 12_000


def _path(device: Device) -> type[PortableLowering]:
    library = kernels_in_use() if device.is_cpu else None
    if Process.matmul_precision == "bf16" and not (library and library.has_bf16):
        _say_no_bf16()
    if not device.is_cpu:
        from ggnet.backend.gpu.dispatches import VulkanLowering

        return VulkanLowering
    return TunedLowering if library else PortableLowering


@functools.cache
def _say_no_bf16() -> None:
    warn('matmul_precision="bf16" needs the CPU kernels and a processor with AVX512-BF16, so products stay in float32.')


class _Region:
    """Tensors side by side, so that they cross to or from a device in one transfer."""

    def __init__(self, device: Device, tensors: Sequence[Tensor], blocks: Sequence[Block]) -> None:
        starts = list(itertools.accumulate((aligned(block.size) for block in blocks), initial=0))
        (self.buffer,) = allocate(device, starts[-1:], "One batch", claims=True)
        self.size, host = starts[-1], self.buffer.host
        self.staging = np.zeros(self.size, np.float32) if host is None else host
        #: On the host: the memory itself on the CPU, otherwise a staging copy.
        self.arrays = [
            self.staging[start:][: x.size].reshape(x.shape) for start, x in zip(starts, tensors, strict=False)
        ]
        for start, block in zip(starts, blocks, strict=False):
            block.home = Resident(self.buffer, start)

    def offset_of(self, array: Array) -> int:
        return (array.ctypes.data - self.staging.ctypes.data) // 4

    def variable(self, array: Array) -> Variable:
        """One of the `arrays` where it lies on the device, for another program to read."""
        variable = Variable.of(array)
        variable.storage = Resident(self.buffer, self.offset_of(array), array.shape)
        return variable

    def upload(self) -> None:
        if self.size:
            self.buffer.write(0, self.staging)

    def download(self) -> None:
        if self.size:
            self.buffer.read(0, self.staging)


def _by_tensor(tensors: Sequence[Tensor], parts: Iterator[Array], dtype: type) -> list[list[Array]]:
    """For each: the array that the host uses and, for an integer, the floats that stand for it."""
    return [[np.zeros(x.shape, dtype), next(parts), next(parts)] if x.dtype == INT else [next(parts)] for x in tensors]


def _on_host(instruction: Instruction, buffer: Buffer, offset: int) -> int:
    values = np.empty(instruction.writes[0].size, np.float32)
    buffer.read(offset, values)
    instruction.arguments[0](values)
    buffer.write(offset, values)
    return 0


class Program:
    """Fill the arrays in `inputs`, call `run`, and read the arrays in `outputs`, all under `LOCK`.

    `updates` are assigned as if at the end of the run: every read sees the old values. If it `defers` them, `run`
    computes only what the outputs need, and `commit` does the rest. No other program may run between the two.
    """

    def __init__(
        self,
        device: Device,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        updates: Mapping[Variable, Tensor] | None = None,
        defers: bool = False,
    ) -> None:
        updates = updates or {}
        self.device = device
        self._settings = self._current_settings()
        lowering = _path(device)()
        in_floats = in_forms(lowering.forms, integers.in_floats)
        wanted = in_floats(lowering.simplified([*outputs, *map(as_float, updates.values())]))
        entering = in_floats(inputs)
        given, wanted = ([part for x in group for part in integers.parts(x)] for group in (entering, wanted))
        results, leaves = wanted[: len(wanted) - len(updates)], lowering.leaves
        leaves |= {variable: Block(variable.size) for variable in updates}
        targets, wanted = [Block(x.size) for x in results], lowering.fused(wanted)
        pairs, aliases = list(zip([*targets, *leaves.values()], wanted, strict=True)), dict[Block, Block]()
        for phase in (pairs[: len(results)], pairs[len(results) :]) if defers else (pairs,):
            first = len(lowering.instructions)
            values = lowering.settled(lowering.lower([y for _, y in phase]), first)
            aliases |= planner.deliver(lowering, [(x, y) for (x, _), y in zip(phase, values, strict=True)], first)
        self._commit_at = first if defers else len(lowering.instructions)
        self._instructions = lowering.finished()
        feeds = [x for x in leaves if x.op is FEED]
        is_read = [x.inputs[1] in leaves for x in entering if x.dtype == INT]
        for tensor in given:
            leaves.setdefault(tensor, Block(tensor.size))
        variables = [x for x in leaves if isinstance(x, Variable)]
        if len(variables) + len(given) + len(feeds) < len(leaves):
            raise kept_error()

        place(variables, device)
        self.variables, members = variables, [x for span in variables if isinstance(span, Span) for x in span.members]
        self._storages = {variable: variable.storage for variable in (*variables, *members, *lowering.packed_weights)}
        self._revision = Process.revision
        for variable in variables:
            leaves[variable].home = variable.storage
        self.given = _Region(device, [*given, *feeds], [leaves[x] for x in (*given, *feeds)])
        self.results = _Region(device, results, targets)
        self.nbytes = 4 * (self.given.size + self.results.size + self._store(lowering.constants))
        for block, target in aliases.items():
            block.home = target.home
        planner.plan(self._instructions, arenas := Arenas(device.buffer_limit))

        entries = _by_tensor(inputs, arrays := iter(self.given.arrays), np.float64)
        exits = _by_tensor(outputs, iter(self.results.arrays), np.int32)
        self.inputs, self.outputs = ([group[0] for group in side] for side in (entries, exits))
        self._exits = [group for group in exits if group[1:]]
        wide = zip((group for group in entries if group[1:]), is_read, strict=True)
        self._entries = [(values, near, rest if has_rest else None) for (values, near, rest), has_rest in wide]
        #: The arrays of the graph's `feed` nodes.
        self.feeds = dict(zip(feeds, arrays, strict=True))
        self.fills = [(feed.attrs["fill"], array) for feed, array in self.feeds.items()]
        self.is_tuned, self._needs = isinstance(lowering, TunedLowering), arenas.sizes
        self._threads = lowering.threads if not self.is_tuned and lowering.work() >= _THREADED_WORK else 1
        self._scratch = Scratch.suiting(device, sum(arenas.sizes))
        self.link()

    def _store(self, constants: Mapping[Block, Array]) -> int:
        arenas = Arenas(self.device.buffer_limit)
        places = [arenas.take(block.size) for block in constants]
        buffers = allocate(self.device, arenas.sizes, "One batch") if constants else []
        for (block, value), (arena, offset) in zip(constants.items(), places, strict=True):
            block.home = Resident(buffers[arena], offset)
            buffers[arena].write(offset, value)
        return sum(arenas.sizes)

    def link(self) -> Callable[[], int]:
        """Bind the instructions to the scratch memory as it is now. Returns `launch`."""
        self._buffers = self._scratch.lend(self, self._needs)
        self._graphs: list[Graph | Jobs] = []
        self._followed: dict[Program, Graph] = {}
        deferred = self._instructions[self._commit_at :]
        self.commit: Callable[[], int] = self._launcher(deferred) if deferred else int
        #: Runs the graph with no transfers, and returns 0 on success. None while the program is not linked.
        self.launch: Callable[[], int] | None = self._launcher(self._instructions[: self._commit_at])
        return self.launch

    def _launcher(self, instructions: Sequence[Instruction]) -> Callable[[], int]:
        parts: list[Callable[[], int]] = []
        for is_on_host, group in itertools.groupby(instructions, lambda one: one.name == ON_HOST):
            if is_on_host:
                parts += [
                    functools.partial(_on_host, one, *self._locate(one.writes[0])) if one.writes else one.arguments[0]
                    for one in group
                ]
            else:
                self._graphs.append(self._bound(list(group)))
                parts.append(self._graphs[-1].launch)
        return parts[0] if len(parts) == 1 else lambda: next(filter(None, map(operator.call, parts)), 0)

    def _bound(self, instructions: Sequence[Instruction]) -> Graph | Jobs:
        if self.is_tuned:
            return Jobs(instructions, self._locate)
        return Graph(instructions, self._locate, self.device, self._threads)

    def announce(self, variables: Sequence[Variable], listener: Callable[[int], None]) -> None:
        """From now on, a run on the CPU tells `listener` whenever it is done with more of these, from the first on."""
        last = {id(x.home): end for end, one in enumerate(self._instructions, 1) for x in (*one.reads, *one.writes)}
        ends = itertools.accumulate((last[id(x.storage)] for x in variables), max)
        for end, count in reversed({end: count for count, end in enumerate(ends, 1)}.items()):
            self._instructions.insert(end, Instruction(ON_HOST, (), (), [functools.partial(listener, count)]))
            self._commit_at += end <= self._commit_at
        self.unlink()

    def unlink(self) -> None:
        self.launch, self.commit, self._graphs, self._followed, self._buffers = None, int, [], {}, []

    @property
    def jobs(self) -> Jobs:
        """Of a linked program on the tuned path that defers nothing and never stops for the host."""
        (jobs,) = self._graphs
        assert isinstance(jobs, Jobs)
        return jobs

    @property
    def length(self) -> int:
        return len(self._instructions)

    def followed_by(self, other: "Program", moves: Mapping[Buffer, tuple[Buffer, int]]) -> Graph:
        """Both as one graph. What they have in the buffers that `moves` names lies in the others, from an offset on."""
        if other not in self._followed:
            # Linking one may make the scratch memory grow, and unlink the other.
            for program in (other, self, other):
                program.launch or program.link()
            own = {block for one in self._instructions for block in (*one.reads, *one.writes)}

            def locate(block: Block) -> tuple[Buffer, int]:
                buffer, offset = (self if block in own else other)._locate(block)
                buffer, shift = moves.get(buffer, (buffer, 0))
                return buffer, shift + offset

            # Two are in use at a time, under gradient accumulation.
            self._followed = dict([*self._followed.items()][-1:])
            self._followed[other] = Graph([*self._instructions, *other._instructions], locate, self.device, 1)
        return self._followed[other]

    def _locate(self, block: Block) -> tuple[Buffer, int]:
        home = block.home
        return (home.buffer if isinstance(home, Resident) else self._buffers[home.arena]), home.offset

    @staticmethod
    def _current_settings() -> Hashable:
        return Process.threads, Process.cpu_kernels, Process.matmul_precision, Process.forks

    def is_current(self) -> bool:
        """False once a setting has changed or one of its variables has moved."""
        if self._revision != Process.revision:
            moved = any(variable.storage is not storage for variable, storage in self._storages.items())
            if moved or self._settings != self._current_settings():
                return False
            self._revision = Process.revision
        return True

    def fill_feeds(self, position: Position) -> None:
        for fill, array in self.fills:
            fill(array, position)

    def split_integers(self) -> None:
        for entry in self._entries:
            integers.split(*entry)

    def join_integers(self) -> None:
        """The inputs, from the floats that stand for them."""
        for values, near, rest in self._entries:
            values[...] = near + (0 if rest is None else rest.astype(float))

    def run(self) -> None:
        if self._entries:
            self.split_integers()
        if is_remote := not self.device.is_cpu:
            wait(self.device)
            self.given.upload()
        if status := (self.launch or self.link())():
            self.check(status)
        if is_remote:
            self.results.download()
        for arrays in self._exits:
            integers.join(*arrays)

    def check(self, status: int) -> None:
        if status:
            raise BackendError(f"ggml failed with status {status} on {self.device.name}.")

    def time_instructions(self, repeats: int) -> Iterator[tuple[str, str, float]]:
        """After a `run`, one instruction at a time. Yields each one's scope, op and median seconds."""
        graphs = [self._bound([one]) for one in self._instructions]
        seconds = np.zeros((repeats + 1, len(graphs)))
        for row in seconds:
            for index, graph in enumerate(graphs):
                start = time.perf_counter()
                graph.launch()
                row[index] = time.perf_counter() - start
        for one, median in zip(self._instructions, np.median(seconds[1:], axis=0), strict=True):
            yield one.scope, one.label, float(median)
