"""Dropout masks and other noise: a pure function of seed, step, call and position in the global batch.

ggml has no random op. Noise is a `feed`, which the host fills before each run, unless a backend has a
form that computes the same hash.

A GPU has only floats, so the work per value is exact in float32. The values come in chunks, and the chunks in pages. A
page gets fresh keys at each step, which shuffle a fixed table into `TERMS` numbers for each chunk. A value's 16 bits
are the lowest of their dot product with fixed numbers for its place in the chunk.

That is edition 2. Edition 1 hashes each value's number in integers, which a GPU cannot follow. A model that was saved
with it keeps it, so that its run resumes exactly.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from ggnet.base.machine import require_memory
from ggnet.graph import trace
from ggnet.graph.tensor import Array, Op, Shape, Tensor

EDITION = 2
TERMS, CHUNK, PAGE = 8, 256, 1 << 14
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
    """A tensor that `fill` writes afresh for each run. `mask` says that it is noise."""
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
_edition = ContextVar("edition", default=EDITION)


def laid_out(layouts: Sequence[Layout]) -> AbstractContextManager[None]:
    """One for each call of noise in the trace inside. Without them, this process holds the whole batch."""
    return trace.setting(_layouts, layouts)


def of_edition(edition: int) -> AbstractContextManager[None]:
    return trace.setting(_edition, edition)


def _scramble(word: Any) -> Any:
    """An integer, or an array of uint32."""
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        word = (word ^ word >> shift) * multiplier & _WORD
    return word ^ word >> 16


def chunk_table(chunks: Array) -> Array:
    """Fixed numbers of 10 bits, `TERMS` for each chunk of a page."""
    words = (chunks[:, None] % PAGE * TERMS + np.arange(1, TERMS + 1)).astype(np.uint32)
    return np.asarray(_scramble(words) & 1023)


@functools.cache
def place_table() -> Array:
    """Fixed numbers of 11 bits, (`TERMS`, `CHUNK`)."""
    words = ~np.arange(TERMS * CHUNK, dtype=np.uint32).reshape(TERMS, CHUNK)
    return np.asarray(_scramble(words) & 2047, np.float32)


class Mask(NamedTuple):
    """One call of dropout or, with no `rate`, of uniform values."""

    rate: float | None
    seed: int | None
    call: int
    #: None in a process that holds the whole batch.
    layout: Layout | None = None
    #: Gives the seed and the step, if they are not the run's.
    place: Callable[[], tuple[int, int]] | None = None
    edition: int = EDITION

    @property
    def draws(self) -> int:
        """Of 16 bits, for each value."""
        return 2 if self.rate is None else 1

    @property
    def threshold(self) -> int:
        if self.edition == 1:
            return int((self.rate or 0) * 2**32)
        return min(round((self.rate or 0) * 2**16), 2**16 - 1)

    @property
    def scale(self) -> float:
        return 1 / (1 - (self.rate or 0))

    def key(self, position: Position) -> tuple[int, int, int]:
        """The number of the first value, and the two words that the pages' keys come from."""
        seed, step = self.place() if self.place else (position.seed if self.seed is None else self.seed, position.step)
        first = _scramble(_scramble(seed & _WORD) + self.call + 1 & _WORD)
        second = _scramble(first + step & _WORD)
        start = position.first_row * self.layout.row_size & _WORD if self.layout else 0
        return start, second, _scramble(second ^ first)

    def page_keys(self, pages: Array, position: Position) -> Array:
        """The odd factors and the shifts, as (2, draws, pages, `TERMS`)."""
        _, second, third = self.key(position)
        numbers = (2 * pages + np.arange(self.draws)[:, None])[..., None] * TERMS + np.arange(TERMS)
        words = _scramble(_scramble(numbers.astype(np.uint32) ^ second) + third)
        return np.stack([words & 1023 | 1, words >> 10 & 1023])

    def _bits(self, start: int, size: int, position: Position) -> Array:
        """Each value's number to compare with the threshold; or 23 bits for a uniform one."""
        if self.edition == 1:
            _, second, third = self.key(position)
            words = _scramble(_scramble(np.arange(start, start + size).astype(np.uint32) ^ second) + third)
            return np.asarray(words >> 9 if self.rate is None else words)
        chunks = np.arange(start // CHUNK, (start + size - 1) // CHUNK + 1)
        factors, shifts = self.page_keys(chunks // PAGE, position)
        sums = (chunk_table(chunks) * factors + shifts & 1023).astype(np.float32) @ place_table()
        bits = sums.reshape(self.draws, -1)[:, start % CHUNK :][:, :size].astype(np.int32) & 0xFFFF
        return np.asarray(bits[0] * 128 + (bits[1] >> 9) if self.rate is None else bits[0])

    def fill(self, out: Array, position: Position) -> None:
        require_memory(32 * out.size, "A dropout mask")
        _, count, gap = self.layout or Layout(0)
        runs, start = out.reshape(count, -1), self.key(position)[0]
        for run in runs:
            bits, start = self._bits(start, run.size, position), start + run.size + gap
            # A uniform value is the middle of one of 2**23 equal bins, so never 0 or 1.
            run[:] = (bits + 0.5) / 2**23 if self.rate is None else bits >= self.threshold
        runs *= np.float32(self.scale)


def dropout_mask(shape: Shape, rate: float, seed: int | None = None) -> Tensor:
    """0 with probability `rate`, otherwise 1 / (1 - rate)."""
    return _noted(shape, _next_call(rate, seed))


def uniform(shape: Shape, seed: int | None = None) -> Tensor:
    """Values between 0 and 1."""
    return _noted(shape, _next_call(None, seed))


def uniform_at(shape: Shape, place: Callable[[], tuple[int, int]]) -> Tensor:
    """As `uniform`, but from the seed and the step that `place` gives at each run."""
    return _noted(shape, _next_call(None, None)._replace(call=0, place=place))


def _next_call(rate: float | None, seed: int | None) -> Mask:
    call, layouts = len(trace.current().noise), _layouts.get()
    return Mask(rate, seed, call, layouts[call] if layouts else None, edition=_edition.get())


def _noted(shape: Shape, mask: Mask) -> Tensor:
    trace.current().noise.append(noise := feed(shape, mask.fill, mask))
    return noise
