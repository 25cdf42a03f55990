"""How threads share a matrix product."""

import itertools
import math
from typing import NamedTuple

from ggnet.backend.cpu.kernel_calls import lanes, threads_for


class Parts(NamedTuple):
    rows: int
    columns: int
    #: Each of these has a copy of the result, and the copies are then added up.
    depth: int
    threads: int


def partition(batch: int, rows: int, columns: int, depth: int, group: int, cut: str) -> Parts:
    """What gives the busiest thread the least to do. `cut` names the axes that may be cut, the rows only by `group`."""
    tiles, panels = math.ceil(rows / group), math.ceil(columns / (2 * lanes()))
    threads = threads_for(batch * depth * (rows * columns // 12 + columns))
    # However many threads there are, the copies stay small beside the operands.
    copies = min(max(depth * (rows + columns) // (4 * rows * columns), 2), depth)

    def cycles(parts: tuple[int, int, int]) -> float:
        height = math.ceil(tiles / parts[0]) * group
        width, deep = math.ceil(panels / parts[1]), math.ceil(depth / parts[2])
        packing, reading = 4 * width, height / 2
        summing = 2000 + parts[2] * batch * rows * panels * 4 / threads if parts[2] > 1 else 0
        tasks = math.ceil(batch * math.prod(parts) / threads)
        return tasks * deep * (height * width + packing + reading) + summing

    def choices(name: str, limit: int) -> list[int]:
        return [n for n in range(1, min(threads, limit) + 1) if threads % n == 0] if name in cut else [1]

    candidates = itertools.product(choices("rows", tiles), choices("columns", panels), choices("depth", copies))
    best = min((parts for parts in candidates if math.prod(parts) <= threads), key=cycles)
    return Parts(*best, min(threads, batch * math.prod(best)))
