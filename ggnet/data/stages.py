"""The iterators that a `Dataset` is made of."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ggnet.data.sources import Pass

_END: Any = object()
_DRAWS = 1024
_PATIENCE_SECONDS = 5


def in_round(turn: Pass | None, number: int) -> Pass | None:
    return turn and turn._replace(number=(*turn.number, number))


def in_branch(turn: Pass | None, number: int) -> Pass | None:
    return turn and turn._replace(seed=(*turn.seed, number + 1))


def mixed(items: Iterator[Any], size: int, generator: np.random.Generator) -> Iterator[Any]:
    """Each item is drawn from a buffer, where the next takes its place."""
    buffer = list(itertools.islice(items, size))
    places = itertools.chain.from_iterable(generator.integers(size, size=_DRAWS).tolist() for _ in itertools.count())
    for item, place in zip(items, places, strict=False):
        yield buffer[place]
        buffer[place] = item
    yield from map(buffer.__getitem__, generator.permutation(len(buffer)).tolist())


def grouped(items: Iterator[Any], size: int, drop_remainder: bool) -> Iterator[list[Any]]:
    while len(group := list(itertools.islice(items, size))) >= (size if drop_remainder else 1):
        yield group


def windows(items: Iterator[Any], size: int, shift: int, stride: int, drop_remainder: bool) -> Iterator[list[Any]]:
    span = (size - 1) * stride + 1
    held = list(itertools.islice(items, span))
    while len(held) >= (span if drop_remainder else 1):
        yield held[::stride]
        held = held[shift:] + list(itertools.islice(items, max(shift - span, 0), shift))


def interleaved(sources: Iterator[Iterator[Any]], cycle: int, block: int) -> Iterator[Any]:
    """A source that ends gives its place to the next one, which waits for that place's next turn."""
    places: deque[Iterator[Any] | None] = deque(itertools.islice(sources, cycle))
    while places:
        if (source := places.popleft() or next(sources, None)) is None:
            continue
        taken = 0
        for item in itertools.islice(source, block):
            taken += 1
            yield item
        places.append(source if taken == block else None)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int, ahead: int) -> Iterator[Any]:
    """The results in order, with `ahead` more under way. Dropping the iterator ends the threads."""
    pool = ThreadPoolExecutor(threads, "ggnet-dataset")
    pending: deque[Future[Any]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False)
        # Calls that were cancelled, or that ran on beside later ones, would make seeded draws depend on timing.
        wait(pending, _PATIENCE_SECONDS)


def prefetched(items: Iterator[Any], count: int) -> Iterator[Any]:
    for item in in_threads(lambda _: next(items, _END), itertools.count(), 1, count):
        if item is _END:
            return
        yield item
