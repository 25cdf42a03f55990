"""Gives each block an offset, reusing memory that is no longer needed.

ggml's own allocator aborts on graphs such as an unrolled recurrence, and cannot say in advance
how much memory it will take.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ggnet.backend.instructions import Instruction
from ggnet.backend.lowering import Lowering
from ggnet.backend.views import ALIGNMENT, Block, View


class Place(NamedTuple):
    arena: int
    offset: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Arenas:
    """Offsets in future buffers of at most `limit` floats each, unless one block is larger."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.sizes = [0]
        # Holes by size for a best fit, and by both ends to join neighbours.
        self._holes: list[tuple[int, Place]] = []
        self._starting: dict[Place, int] = {}
        self._ending: dict[Place, int] = {}

    def take(self, size: int) -> Place:
        size = aligned(size)
        index = bisect.bisect_left(self._holes, (size,))
        if index < len(self._holes):
            room, place = self._holes[index]
            self._forget(place, room)
            if room > size:
                self._remember(Place(place.arena, place.offset + size), room - size)
            return place
        arena, top = len(self.sizes) - 1, self.sizes[-1]
        spare = self._ending.get(Place(arena, top), 0)
        if top > spare and top - spare + size > self.limit:
            self.sizes.append(size)
            return Place(arena + 1, 0)
        if spare:
            self._forget(Place(arena, top - spare), spare)
        self.sizes[-1] += size - spare
        return Place(arena, top - spare)

    def give_back(self, place: Place, size: int) -> None:
        size = aligned(size)
        after = Place(place.arena, place.offset + size)
        if room := self._starting.get(after):
            self._forget(after, room)
            size += room
        if room := self._ending.get(place):
            place = Place(place.arena, place.offset - room)
            self._forget(place, room)
            size += room
        self._remember(place, size)

    def _remember(self, place: Place, size: int) -> None:
        bisect.insort(self._holes, (size, place))
        self._starting[place] = self._ending[Place(place.arena, place.offset + size)] = size

    def _forget(self, place: Place, size: int) -> None:
        del self._holes[bisect.bisect_left(self._holes, (size, place))]
        del self._starting[place], self._ending[Place(place.arena, place.offset + size)]


def _last_uses(instructions: Iterable[Instruction]) -> dict[Block, int]:
    return {block: time for time, x in enumerate(instructions) for block in (*x.reads, *x.writes)}


def deliver(lowering: Lowering, assignments: Sequence[tuple[Block, View]], first: int = 0) -> dict[Block, Block]:
    """Make each value end up in its target, as if all were assigned at once after the last instruction.

    Returns the blocks that can simply be computed in their targets; the other values get a copy.
    No instruction before the `first` writes to a target.
    """
    targets = {target for target, _ in assignments}
    values = [lowering.copied(view) if view.block in targets else view for _, view in assignments]
    instructions = lowering.instructions
    last_use = _last_uses(instructions)
    first_write = {block: time for time, x in reversed(list(enumerate(instructions))) for block in x.writes}

    aliases: dict[Block, Block] = {}
    for (target, _), value in zip(assignments, values, strict=True):
        born, old_value_needed = first_write.get(value.block), last_use.get(target, -1)
        if born is not None and born >= first and value.is_whole and value.block not in aliases:
            replaces = old_value_needed == born and (value.block, target) in instructions[born].overwrites
            if old_value_needed < born or replaces:
                aliases[value.block] = target
                continue
        lowering.copy(View.of(target, value.shape), value)
    return aliases


def plan(instructions: Sequence[Instruction], arenas: Arenas) -> None:
    """Find a place for every block that has no home yet."""
    last_use = _last_uses(instructions)
    borrowed: set[Block] = set()
    for time, instruction in enumerate(instructions):
        for block in instruction.writes:
            if block.home is not None:
                continue
            for written, read in instruction.overwrites:
                if written is block and read in borrowed and last_use[read] == time:
                    block.home = read.home
                    borrowed.remove(read)
                    break
            else:
                block.home = arenas.take(block.size)
            borrowed.add(block)
        for block in (*instruction.reads, *instruction.writes):
            if block in borrowed and last_use[block] == time:
                borrowed.remove(block)
                arenas.give_back(block.home, block.size)
