"""What a layer is given while a stream runs it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ggnet.base import checks
from ggnet.base.machine import require_memory
from ggnet.base.watching import Opaque
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn, noise, trace
from ggnet.graph import primitives as p
from ggnet.graph.axes import Mixed
from ggnet.graph.tensor import Array, Shape, Tensor
from ggnet.graph.variable import Variable

#: Attention looks at this many places of its cache, or at the power of two that holds all steps.
LEAST_REACH = 256


class LeftToPlan(BaseException):
    """The layer carries nothing itself. A stream follows its ops, as those of a layer with no `stream` parameter."""


@dataclass
class Carried:
    """What one call of a layer keeps between chunks."""

    #: The most steps that attention may see, and whether it also drops those outside a window of its own.
    window: int | None = None
    forgets: bool = True
    variables: dict[str, Variable] = field(default_factory=dict)
    #: The variables that have a row per step, and grow.
    caches: set[str] = field(default_factory=set)
    #: Functions of the steps before a chunk and after it. The graph is the same whenever their values are.
    phases: list[Callable[[int, int], Any]] = field(default_factory=list)
    #: The most steps that it can take.
    limit: int | None = None

    def make_room(self, name: str, rows: int) -> None:
        cache = self.variables[name]
        require_memory(8 * rows * cache.shape[1], f"A cache of {rows} steps")
        self.variables[name] = Variable.of(np.pad(cache.numpy(), [(0, rows - cache.shape[0]), (0, 0)]))


def reach(steps: int) -> int:
    return max(LEAST_REACH, 1 << (steps - 1).bit_length())


class Recalled(NamedTuple):
    """What a chunk's queries may attend to."""

    keys: Tensor
    values: Tensor
    #: (batch, keys), or None if all up to the last query are.
    real: Tensor | None
    #: Each query's own place among the keys, and how many it sees up to there.
    places: Tensor
    window: int | None


class StreamState(Opaque):
    """What a layer's `call` gets as `stream` while a stream runs it, if it has such a parameter; otherwise None.

    The layer's first argument is then one chunk, of shape (batch, time, ...).
    """

    def __init__(
        self,
        carried: Carried,
        length: int,
        seen: int | None = None,
        clock: Callable[[int], int] = int,
        feeds: Any = None,
    ) -> None:
        """`clock` gives the steps that have been `seen` from those that the stream was fed."""
        self._feeds: dict[Hashable, Tensor] = {} if feeds is None else feeds
        self._carried, self._seen, self._length, self._clock = carried, seen or 0, length, clock
        #: A dry run is never computed. It only notes in `carried` what the layer asks for.
        self._is_dry = seen is None

    def state(self, name: str, shape: Sequence[int]) -> Variable:
        """The variable of this `name` and `shape`, which starts as zeros.

        What the layer passes to its `assign` is its value in the next chunk.
        """
        if self._is_dry:
            sizes = checks.checked("stream.state", "shape", shape, checks.sequence(checks.count))
            self._carried.variables.setdefault(
                checks.checked("stream.state", "name", name, checks.text), Variable.zeros(sizes, name)
            )
        return self._carried.variables[name]

    def positions(self) -> Tensor:
        """The place in the whole sequence of each of the chunk's steps, counting from 0."""
        return self._feed("positions", (self._length,), lambda seen: np.arange(seen, seen + self._length))

    def refuse(self, why: str) -> NoReturn:
        """Raise an error that names the layer, and says `why` it cannot stream with the arguments that it has."""
        raise Mixed(trace.scope(), why)

    def turns(self, frequencies: Array) -> Tensor:
        """As `nn.turns`, for the chunk's steps."""
        shape = 2, self._length, len(frequencies)
        table = self._feed(frequencies.tobytes(), shape, lambda seen: nn.rotations(seen, shape[1], frequencies))
        table.attrs["frequencies"] = frequencies
        return table

    def _positions_below(self, limit: int, owner: str) -> Tensor:
        def positions(seen: int) -> Array:
            if (end := seen + self._length) > limit:
                raise ShapeError(
                    f"{owner} has only {limit} positions, and this chunk would end at {end}. "
                    "Reset the stream, or raise `max_length`."
                )
            return np.arange(seen, end)

        self._carried.limit = limit
        return self._feed(object(), (self._length,), positions)

    def _feed(self, key: Hashable, shape: Shape, fill: Callable[[int], Array]) -> Tensor:
        """A tensor that `fill` makes for each chunk, from the steps so far. Layers that are in step share it."""
        if (whole := (key, shape, clock := self._clock)) not in self._feeds:
            self._feeds[whole] = noise.feed(shape, lambda out, position: np.copyto(out, fill(clock(position.step))))
        return self._feeds[whole]

    def recalled(self, keys: Tensor, values: Tensor, real: Any, axis: int, own_window: int | None) -> Recalled:
        """With those of earlier chunks before them, along `axis`."""
        carried, length = self._carried, self._length
        window = min(filter(None, (carried.window, own_window if carried.forgets else None)), default=None)
        marks = (
            None
            if real is None and not window
            else f.broadcast_to(1 if real is None else real, (keys.shape[0], length))
        )

        def recall(name: str, x: Tensor, axis: int) -> Tensor:
            return self._with_recent(name, x, axis, window - 1) if window else self._with_cache(name, x, axis)

        return Recalled(
            recall("keys", keys, axis),
            recall("values", values, axis),
            None if marks is None else recall("real_keys", marks, 1),
            f.arange(window - 1, window - 1 + length) if window else self.positions(),
            window or own_window,
        )

    def _with_recent(self, name: str, x: Tensor, axis: int, count: int) -> Tensor:
        if count:
            recent = self.state(name, p.resized(x.shape, axis, count))
            x = f.concatenate([recent, x], axis)
            recent.assign(x[(*[slice(None)] * axis, slice(-count, None))])
        return x

    def _with_cache(self, name: str, x: Tensor, axis: int) -> Tensor:
        """All steps so far along `axis`, and then zeros up to a length that seldom changes."""
        by_step = f.moveaxis(x, axis, 0)
        rows = f.reshape(by_step, (self._length, -1))
        if self._is_dry:
            self._carried.phases.append(lambda _, end: reach(end))
            self._carried.caches.add(name)
            self.state(name, (1, rows.shape[1]))
            return x
        cache, count = self._carried.variables[name], reach(self._seen + self._length)
        cache.assign(filled := p.put_rows(cache, self.positions(), rows))
        return f.moveaxis(f.reshape(filled[:count], (count, *by_step.shape[1:])), 0, axis)
