"""Shuffles, as functions of a seed."""

from collections.abc import Sequence

import numpy as np

from ggnet.graph.tensor import Array

#: A longer permutation is computed piece by piece: stored, it takes 8 bytes per row.
_MOST_STORED = 1 << 22
_PIECE = 1 << 16
_ROUNDS = 6


class Permutation:
    """A Feistel network over the next power of two, applied again to results that are out of range."""

    def __init__(self, size: int, generator: "np.random.Generator") -> None:
        self._size, self._bits = size, max(2, (size - 1).bit_length())
        self._keys = generator.integers(2**64, size=_ROUNDS, dtype=np.uint64)
        self._start, self._piece = 0, np.zeros(0, np.int64)

    def _scramble(self, numbers: Array) -> Array:
        low_bits, high_bits = self._bits // 2, self._bits - self._bits // 2
        for key in self._keys:
            low = numbers & (1 << low_bits) - 1
            mixed = (low + key) * 0xBF58476D1CE4E5B9  # SplitMix64's multipliers
            mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB
            numbers = low << high_bits | (numbers >> low_bits) ^ (mixed >> 64 - high_bits)
        return numbers

    def __getitem__(self, part: slice) -> Array:
        if not self._start <= part.start <= part.stop <= self._start + len(self._piece):
            stop = min(max(part.stop, part.start + _PIECE), self._size)
            numbers = self._scramble(np.arange(part.start, stop, dtype=np.uint64))
            while (outside := np.flatnonzero(numbers >= self._size)).size:
                numbers[outside] = self._scramble(numbers[outside])
            self._start, self._piece = part.start, numbers.astype(np.int64)
        return self._piece[part.start - self._start : part.stop - self._start]


Order = Array | Permutation


def stratified(ranks: Array, count: int, generator: "np.random.Generator") -> Array:
    """The places of a sample. In the order of the `ranks`, with ties at random, it takes every k-th."""
    mixed = generator.permutation(len(ranks))
    ordered = mixed[np.argsort(ranks[mixed], kind="stable")]
    return np.asarray(ordered[((np.arange(count) + generator.random()) * len(ranks) / max(count, 1)).astype(int)])


def shuffled(size: int, seed: Sequence[int]) -> Order:
    """A permutation of the numbers below `size`, to be read in slices."""
    generator = np.random.default_rng(seed)
    return generator.permutation(size) if size <= _MOST_STORED else Permutation(size, generator)
