"""Joins elementwise steps and the sums that close them into chains, each of which is one pass over memory.

This works on views, after lowering, so reshapes, transposes and broadcasts need no rules of their own.
"""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.instructions import Instruction
from ggnet.backend.views import Block, View

#: The name of an instruction whose one argument is a `Step`.
STEP = "step"
_RANK = CONSTANTS["MAP_RANK"]
#: More operands than this would not fit the first-level cache, or the prefetcher's streams.
_MOST_OPERANDS, _MOST_STEPS = 16, 40
#: From this many floats on, a few steps cost less than writing a result and reading it back.
_LARGE, _FEW_STEPS = 1 << 15, 4
_SLOW = {"log", "sin", "cos", "softplus", "power"}


class Sum(NamedTuple):
    """(outer, length, inner) to (outer, inner), in chunks of the length."""

    length: int
    inner: int
    chunk: int


class Step(NamedTuple):
    """Its inputs have the same size, and their values meet in the order of their axes."""

    serial: int
    function: str
    out: View
    inputs: tuple[View, ...]
    scale: float = 0.0
    offset: float = 0.0
    sum: Sum | None = None


def cuts_of(views: Iterable[View]) -> set[int]:
    """After how many values each view's stride changes."""
    return {cut for x in views for cut in itertools.accumulate([size for size, _ in x.runs[::-1]], operator.mul)}


def are_nested(cuts: set[int]) -> bool:
    """Whether one loop nest can walk all the views."""
    return len(cuts) <= _RANK and not any(outer % inner for inner, outer in itertools.pairwise(sorted(cuts)))


class Chain:
    def __init__(self, instruction: Instruction) -> None:
        step: Step = instruction.arguments[0]
        #: The one that the chain stands in place of, and is named after.
        self.last = instruction
        self.steps, self.size, self.sum = [step], step.inputs[0].size, step.sum
        self.cuts = cuts_of(step.inputs if step.sum else (step.out, *step.inputs))
        #: A dict for its order, so that the same graph always gives the same chains.
        self.inputs = dict.fromkeys(step.inputs)
        #: The steps whose results later ones can take straight from the tile.
        self.makers = {step.out.block: step} if not step.sum and step.out.is_whole else {}
        self.written = {step.out.block}

    def makes(self, x: View) -> bool:
        return x.block in self.makers and x.is_whole

    def reads(self, block: Block) -> bool:
        return any(x.block is block and x.is_whole for x in self.inputs)

    def put_first(self, earlier: "Chain") -> bool:
        """Take over its steps, if both can be one pass."""
        inputs, cuts = earlier.inputs | {x: None for x in self.inputs if not earlier.makes(x)}, self.cuts | earlier.cuts
        fits = len(inputs) <= _MOST_OPERANDS and len(self.steps) + len(earlier.steps) <= _MOST_STEPS
        sums_agree = not (self.sum and earlier.sum) or self.sum == earlier.sum
        if not (fits and sums_agree and self.size == earlier.size and are_nested(cuts)):
            return False
        self.steps, self.inputs, self.cuts, self.sum = earlier.steps + self.steps, inputs, cuts, self.sum or earlier.sum
        self.makers |= earlier.makers
        self.written |= earlier.written
        return True

    def recipe(self, block: Block, known: "Chain") -> list[Step]:
        """The steps that make a block, but for those that the other chain has."""
        needed, steps = {block}, []
        for step in reversed(self.steps):
            if step.out.block in needed and step.out.block in self.makers and step.out.block not in known.makers:
                steps.append(step)
                needed |= {x.block for x in step.inputs}
        return steps[::-1]

    def repeat(self, steps: list[Step], may_add: bool, writes: Counter[Block]) -> None:
        """Compute these again, if they are cheap and read no new large operand; or just one, if it `may_add`."""
        makers = self.makers | {step.out.block: step for step in steps}
        operands = [*self.inputs, *(x for step in steps for x in step.inputs)]
        inputs = {x: None for x in operands if not (x.block in makers and x.is_whole)}
        added = [
            x
            for x in inputs
            if x.block.size >= self.size and not (x in self.inputs or (x.is_whole and self.reads(x.block)))
        ]
        is_cheap = len(steps) <= _FEW_STEPS and _SLOW.isdisjoint(x.function for x in steps) and len(added) <= may_add
        is_safe = all(writes[x.block] <= 1 and x.block not in makers and x.block not in self.written for x in inputs)
        fits = len(inputs) + len(self.steps) + len(steps) <= CONSTANTS["MOST_SLOTS"]
        if is_cheap and is_safe and fits and are_nested(cuts := self.cuts | cuts_of(inputs)):
            self.steps = sorted(self.steps + steps, key=lambda step: step.serial)
            self.makers, self.inputs, self.cuts = makers, inputs, cuts


def chained(instructions: Sequence[Instruction]) -> list[Instruction | Chain]:
    """A chain stands where its last step stood. It is open to more steps until something else needs its memory."""
    placed: dict[Instruction | Chain, None] = {}
    # The open chains, by the blocks that they touch.
    users = defaultdict[Block, dict[Chain, None]](dict)

    def close(chain: Chain) -> None:
        for block in (*chain.written, *(x.block for x in chain.inputs)):
            users[block].pop(chain, None)

    for one in instructions:
        for chain in {chain: None for block in one.writes for chain in users[block]}:
            close(chain)
        own = Chain(one) if one.name == STEP else None
        neighbours = {chain: None for block in one.reads for chain in users[block]}
        for chain in neighbours:
            results = [x for x in own.inputs if x.block in chain.written] if own else []
            shares = own and any(
                block.size >= _LARGE and own.reads(block) and chain.reads(block) for block in one.reads
            )
            if own and (results or shares) and all(map(chain.makes, results)) and own.put_first(chain):
                close(chain)
                del placed[chain]
            elif not chain.written.isdisjoint(one.reads):
                close(chain)
        placed[own or one] = None
        if own:
            for block in (*own.written, *(x.block for x in own.inputs)):
                users[block][own] = None
    return list(placed)


def recompute(items: Sequence[Instruction | Chain], needed: set[Block], writes: Counter[Block]) -> None:
    """Let each chain repeat a few steps of earlier ones, where that spares it a large operand, or them a result.

    So a norm and its activation store nothing for their gradient. `needed` blocks are stored in any case.
    """
    origins: dict[Block, Chain] = {}
    for chain in (x for x in items if isinstance(x, Chain) and x.size >= _LARGE):
        # In order of their making, so that each can build on the one before.
        wanted = [x.block for x in chain.inputs if x.block in origins and x.is_whole]
        for block in sorted(wanted, key=lambda block: origins[block].makers[block].serial):
            chain.repeat(origins[block].recipe(block, chain), block not in needed, writes)
        origins |= {block: chain for block in chain.makers if block in chain.written and writes[block] == 1}
