"""From a chain to the arguments of the kernel that runs it."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ggnet.backend.cpu.chains import Chain, Step
from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.views import Block, View

_RANK = CONSTANTS["MAP_RANK"]


class Pass(NamedTuple):
    """The steps of a chain that something needs, and their operands in memory."""

    steps: list[Step]
    inputs: list[View]
    outputs: list[View]
    cuts: set[int]

    @classmethod
    def of(cls, chain: Chain, needed: Container[Block]) -> "Pass":
        steps, outputs, wanted = list[Step](), list[View](), dict[View, None]()
        for step in reversed(chain.steps):
            block = step.out.block
            readers = [x for x in wanted if x.block is block and chain.makes(x)]
            is_stored = block in needed and block in chain.written
            if is_stored or readers:
                steps.append(step)
                outputs += [step.out] * (is_stored and not step.sum)
                wanted = {x: None for x in wanted if x not in readers} | dict.fromkeys(step.inputs)
        return cls(_with_products_joined(steps[::-1], outputs), list(wanted), outputs, chain.cuts)

    def overwrites(self) -> list[tuple[Block, Block]]:
        """An output may take the place of an input that no later step reads."""
        last = {x.block: time for time, step in enumerate(self.steps) for x in step.inputs}
        partial = {x.block for x in self.inputs if not x.is_whole}
        return [
            (step.out.block, x.block)
            for time, step in enumerate(self.steps)
            if step.out in self.outputs and step.out.is_whole
            for x in self.inputs
            if x.block not in partial and x.size == step.out.size and last[x.block] <= time
        ]

    def fields(self, sums: Sequence[View]) -> dict[str, Any]:
        """`sums` has a place for each step that is one."""
        cuts = sorted(self.cuts)
        shape = (1,) * (_RANK - len(cuts)) + tuple(a // b for a, b in zip(cuts, [1, *cuts], strict=False))[::-1]
        operands = [word for x in (*self.inputs, *self.outputs) for word in (x, *x.reshaped(*shape).strides)]
        operands += [word for x in sums for word in (x, *(0,) * _RANK)]
        is_copy = [step.function for step in self.steps] == ["identity"]
        words, slots = ([], 2) if is_copy else self._code(len(sums))
        return {
            "operands": operands, "steps": words, "inputs": len(self.inputs), "outputs": len(self.outputs),
            "sums": len(sums), "slots": slots, "step_count": 0 if is_copy else len(self.steps), "shape": shape,
        }  # fmt: skip

    def _code(self, sums: int) -> tuple[list[Any], int]:
        """The words of the steps, and the number of slots."""
        first_sum = len(self.inputs) + len(self.outputs)
        last = {x.block: step for step in self.steps for x in step.inputs}
        made, free, words = dict[Block, int](), list[int](), list[Any]()
        next_sum, first_spare, count = first_sum, first_sum + sums, first_sum + sums
        for step in self.steps:
            slots = [made[x.block] if x.block in made else self.inputs.index(x) for x in step.inputs]
            free += {
                slot
                for x, slot in zip(step.inputs, slots, strict=True)
                if slot >= first_spare and last[x.block] is step
            }
            if step.sum:
                to, next_sum = next_sum, next_sum + 1
            elif step.out in self.outputs:
                to = len(self.inputs) + self.outputs.index(step.out)
            else:
                to, count = (free.pop(), count) if free else (count, count + 1)
            made[step.out.block] = to
            words += code_of(step.function), to, *(slots * 3)[:3], step.scale, step.offset
        return words, count


def code_of(function: str) -> int:
    return CONSTANTS[f"F_{function.upper()}"]


def _with_products_joined(steps: list[Step], outputs: list[View]) -> list[Step]:
    """A product that only one sum or addition reads becomes part of it."""
    uses = Counter(x.block for step in steps for x in step.inputs) + Counter(x.block for x in outputs)
    joined: dict[Block, Step] = {}
    for step in steps:
        for number, x in enumerate(step.inputs if step.function in ("add", "sum") else ()):
            if uses[x.block] == 1 and x.block in joined and joined[x.block].function == "multiply":
                inputs = *joined.pop(x.block).inputs, *step.inputs[:number], *step.inputs[number + 1 :]
                step = step._replace(function="dot" if step.sum else "multiply_add", inputs=inputs, offset=-0.0)
                break
        joined[step.out.block] = step
    return list(joined.values())
