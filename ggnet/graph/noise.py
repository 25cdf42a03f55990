"""Dropout masks and other noise: a pure function of seed, step, call and position in the global batch.

ggml has no random op. The portable path makes masks here and uploads them with the batch; the
CPU kernel computes the same hash from an uploaded key.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggnet.graph import trace
from ggnet.graph.tensor import Array, Shape, Tensor, placeholder

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # MurmurHash3's finalizer


class Position(NamedTuple):
    """Where a batch stands in a run."""

    seed: int
    step: int
    first_row: int = 0


class Noise(NamedTuple):
    """A placeholder that is filled afresh for each run."""

    feed: Tensor
    fill: Callable[[Array, Position], None]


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
    """One call of dropout. `row_size` is 0 for a mask that all rows share."""

    rate: float
    seed: int | None
    call: int
    row_size: int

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
        words = np.arange(size, dtype=np.uint32)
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
    """0 with probability `rate`, otherwise 1 / (1 - rate). The first axis is the batch."""
    return make_mask(shape, _next_call(shape, rate, seed))


def uniform(shape: Shape, seed: int | None = None) -> Tensor:
    """Values between 0 and 1."""
    feed = placeholder(shape)
    trace.current().noise.append(Noise(feed, _next_call(shape, 0, seed).fill_uniform))
    return feed


def _next_call(shape: Shape, rate: float, seed: int | None) -> Mask:
    return Mask(rate, seed, len(trace.current().noise), math.prod(shape[1:]) if shape else 0)


@trace.composite
def make_mask(shape: Shape, mask: Mask) -> Tensor:
    feed = placeholder(shape)
    trace.current().noise.append(Noise(feed, mask.fill))
    return feed
