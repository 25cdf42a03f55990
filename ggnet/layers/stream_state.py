"""What a layer is given while a stream runs it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from ggnet.base import checks
from ggnet.base.machine import require_memory
from ggnet.base.watching import Opaque
from ggnet.graph import functions as f
from ggnet.graph import nn, noise, trace
from ggnet.graph import primitives as p
from ggnet.graph.axes import Mixed
from ggnet.graph.tensor import Array, Shape, Tensor
from ggnet.graph.variable import Variable

#: From the number of steps that a stream was fed to the number that have reached some tensor.
Clock = Callable[[int], int]
#: Attention looks at this many places of its cache, or at the power of two that holds all steps.
LEAST_REACH = 256


@dataclass
class Carried:
    """What one call of a layer keeps between chunks."""

    variables: dict[str, Variable] = field(default_factory=dict)
    #: The variables that have a row per step, and grow.
    caches: set[str] = field(default_factory=set)
    #: Functions of the steps so far and of the chunk's length. The graph is the same whenever their values are.
    phases: list[Callable[[int, int], Any]] = field(default_factory=list)
    #: From the steps that came in to those that went out, where the two differ.
    output_clock: Clock | None = None

    def make_room(self, name: str, rows: int) -> None:
        cache = self.variables[name]
        require_memory(8 * rows * cache.shape[1], f"A cache of {rows} steps")
        self.variables[name] = Variable.of(np.pad(cache.numpy(), [(0, rows - cache.shape[0]), (0, 0)]))


def reach(steps: int) -> int:
    return max(LEAST_REACH, 1 << (steps - 1).bit_length())


class StreamState(Opaque):
    """What a layer's `call` gets as `stream` while a stream runs it, if it has such a parameter; otherwise None.

    The layer's first argument is then one chunk, of shape (batch, time, ...).
    """

    def __init__(
        self, carried: Carried, seen: int, length: int, is_dry: bool, clock: Clock = int, feeds: Any = None
    ) -> None:
        self._feeds: dict[Hashable, Tensor] = {} if feeds is None else feeds
        self._carried, self._seen, self._length, self._clock = carried, seen, length, clock
        #: A dry run is never computed. It only notes in `carried` what the layer asks for.
        self._is_dry = is_dry

    def state(self, name: str, shape: Sequence[int]) -> Variable:
        """A variable that starts as zeros. What the layer passes to its `assign` is its value in the next chunk."""
        if self._is_dry:
            sizes = checks.checked("stream.state", "shape", shape, checks.sequence(checks.count))
            self._carried.variables.setdefault(
                checks.checked("stream.state", "name", name, checks.text), Variable.zeros(sizes, name)
            )
        return self._carried.variables[name]

    def positions(self) -> Tensor:
        """The place in the whole sequence of each of the chunk's steps, counting from 0."""
        return self.shared("positions", (self._length,), lambda seen: np.arange(seen, seen + self._length))

    def turns(self, frequencies: Array) -> Tensor:
        """As `nn.turns`, for the chunk's steps."""
        shape = 2, self._length, len(frequencies)
        return self.shared(frequencies.tobytes(), shape, lambda seen: nn.rotations(seen, shape[1], frequencies))

    def refuse(self, why: str) -> NoReturn:
        """Say that the layer cannot stream with the arguments that it has."""
        raise Mixed(trace.scope(), why)

    def _feed(self, shape: Shape, fill: Callable[[int], Array]) -> Tensor:
        """A tensor that `fill` makes for each chunk, from the number of steps so far."""
        clock = self._clock
        return noise.feed(shape, lambda out, position: np.copyto(out, fill(clock(position.step))))

    def shared(self, key: Hashable, shape: Shape, fill: Callable[[int], Array]) -> Tensor:
        """As `_feed`, but made once for all layers that are in step and give the same `key`."""
        if (whole := (key, shape, self._clock)) not in self._feeds:
            self._feeds[whole] = self._feed(shape, fill)
        return self._feeds[whole]

    def _phase(self, function: Callable[[int, int], Any]) -> Any:
        if self._is_dry:
            self._carried.phases.append(function)
        return function(self._seen, self._length)

    def _is_first(self) -> bool:
        return bool(self._phase(lambda seen, _: not seen))

    def _lead(self, lead: int) -> int:
        """The steps to put before this chunk, for a layer that puts `lead` before the sequence."""
        if not lead:
            return 0
        self._carried.output_clock = lambda steps: steps and steps + lead
        return lead * self._is_first()

    def _with_history(self, x: Tensor, extent: int, stride: int, lead: int) -> Tensor:
        """The steps of the windows that this chunk completes, in a sequence that starts with `lead` zeros."""

        def windows(steps: int) -> int:
            return max(0, (lead + steps - extent) // stride + 1)

        if (stride, lead) != (1, extent - 1):
            self._carried.output_clock = windows
        start = self._phase(lambda seen, _: extent - 1 + windows(seen) * stride - lead - seen)
        if extent > 1:
            history = self.state("history", p.resized(x.shape, 1, extent - 1))
            x = f.concatenate([history, x], 1)
            history.assign(x[:, 1 - extent :])
        # No tensor is empty. Zeros stand in, and the stream computes nothing that follows from them.
        return x[:, start:] if x.shape[1] - start >= extent else f.zeros(p.resized(x.shape, 1, extent))

    def with_cache(self, name: str, x: Tensor, axis: int) -> Tensor:
        """All steps so far along `axis`, and then zeros up to a length that seldom changes."""
        by_step = f.moveaxis(x, axis, 0)
        rows = f.reshape(by_step, (self._length, -1))
        count = self._phase(lambda seen, length: reach(seen + length))
        if self._is_dry:
            self._carried.caches.add(name)
            self.state(name, (1, rows.shape[1]))
            return x
        cache = self._carried.variables[name]
        cache.assign(filled := p.put_rows(cache, self.positions(), rows))
        return f.moveaxis(f.reshape(filled[:count], (count, *by_step.shape[1:])), 0, axis)
