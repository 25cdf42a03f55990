"""Dropout masks and other noise: a pure function of seed, step, call and position in the global batch.

ggml has no random op. Noise is a `feed`, which the host fills before each run, unless a backend has a
form that computes the same hash.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from ggnet.base.machine import require_memory
from ggnet.graph import trace
from ggnet.graph.tensor import Array, Op, Shape, Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # MurmurHash3's finalizer


class Position(NamedTuple):
    """Where a batch stands in a run."""

    seed: int
    step: int
    first_row: int = 0


START = Position(0, 0)
FEED = Op("feed")


def feed(shape: Shape, fill: Callable[[Array, Position], None], mask: "Mask | None" = None) -> Tensor:
    """A tensor that `fill` writes afresh for each run. `mask` says that it is one of dropout."""
    return Tensor(FEED, (), shape, arguments=[shape, mask], fill=fill)


def repeated(noise: Tensor, count: int) -> Tensor:
    """So many independent draws like this one."""
    return feed((count, *noise.shape), noise.attrs["fill"], noise.attrs["arguments"][1])


class Layout(NamedTuple):
    """Where the batch lies in some noise, for a process that holds only some of its rows."""

    #: The values per row; 0 for noise that all rows share.
    row_size: int
    #: If the batch is not the first axis, the values come in this many runs, with those of other rows between them.
    runs: int = 1
    gap: int = 0

    @classmethod
    def between(cls, shape: Shape, other: Shape, rows: int, absent: int) -> "Layout":
        """From the shape for `rows` rows and that for another number. `absent` rows are held elsewhere."""
        if shape == other:
            return cls(0)
        axis = next(axis for axis, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b)
        row_size = math.prod(shape[axis:]) // rows
        return cls(row_size, math.prod(shape[:axis]), absent * row_size)


_layouts: ContextVar[Sequence[Layout] | None] = ContextVar("layouts", default=None)


@contextmanager
def laid_out(layouts: Sequence[Layout]) -> Iterator[None]:
    """One for each call of noise in the trace inside. Without them, the first axis is taken for the batch."""
    token = _layouts.set(layouts)
    try:
        yield
    finally:
        _layouts.reset(token)


def _scramble(word: int) -> int:
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        word = (word ^ word >> shift) * multiplier & _WORD
    return word ^ word >> 16


def _scramble_all(words: Array) -> None:
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        words ^= words >> shift
        words *= multiplier
    words ^= words >> 16


class Mask(NamedTuple):
    """One call of dropout. The last three fields are its `Layout`."""

    rate: float
    seed: int | None
    call: int
    row_size: int
    runs: int = 1
    gap: int = 0

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32)

    def key(self, position: Position) -> tuple[int, int, int]:
        """Element i is kept if scramble(scramble((i + key[0]) ^ key[1]) + key[2]) >= threshold."""
        seed = position.seed if self.seed is None else self.seed
        first = _scramble(_scramble(seed & _WORD) + self.call + 1 & _WORD)
        second = _scramble(first + position.step & _WORD)
        return position.first_row * self.row_size & _WORD, second, _scramble(second ^ first)

    def words(self, size: int, position: Position) -> Array:
        start, second, third = self.key(position)
        require_memory(16 * size, "A dropout mask")
        words = np.arange(size, dtype=np.uint32)
        if self.runs > 1:
            words += words // (size // self.runs) * (self.gap & _WORD)
        words += start
        words ^= second
        _scramble_all(words)
        words += third
        _scramble_all(words)
        return words

    def fill(self, out: Array, position: Position) -> None:
        np.multiply(
            self.words(out.size, position) >= self.threshold, np.float32(1 / (1 - self.rate)), out=out.reshape(-1)
        )

    def fill_uniform(self, out: Array, position: Position) -> None:
        # The middles of 2**23 equal bins, so never 0 or 1.
        out.reshape(-1)[:] = ((self.words(out.size, position) >> 9) + 0.5) / 2**23


def dropout_mask(shape: Shape, rate: float, seed: int | None = None) -> Tensor:
    """0 with probability `rate`, otherwise 1 / (1 - rate)."""
    mask = _next_call(shape, rate, seed)
    return _noted(feed(shape, mask.fill, mask))


def uniform(shape: Shape, seed: int | None = None) -> Tensor:
    """Values between 0 and 1."""
    return _noted(feed(shape, _next_call(shape, 0, seed).fill_uniform))


def uniform_at(shape: Shape, place: Callable[[], tuple[int, int]]) -> Tensor:
    """As `uniform`, but from the seed and the step that `place` gives at each run."""
    mask = _next_call(shape, 0, None)._replace(call=0)
    return _noted(feed(shape, lambda out, position: mask.fill_uniform(out, Position(*place(), position.first_row))))


def _next_call(shape: Shape, rate: float, seed: int | None) -> Mask:
    call, layouts = len(trace.current().noise), _layouts.get()
    return Mask(rate, seed, call, *(layouts[call] if layouts else Layout(math.prod(shape[1:]) if shape else 0)))


def _noted(noise: Tensor) -> Tensor:
    trace.current().noise.append(noise)
    return noise
