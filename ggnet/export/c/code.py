"""The body of a C function, and the memory that it works in."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from ggnet.graph.tensor import Shape


@dataclass(frozen=True)
class View:
    """Floats of the C array `array`. Strides and offsets count floats, and `shift` is an offset known only in C."""

    array: str
    shape: Shape
    strides: Shape
    offset: int = 0
    shift: str = ""
    #: The number of its block, for a view of the scratch space.
    block: int | None = None

    @classmethod
    def of(cls, array: str, shape: Sequence[int], offset: int = 0, block: int | None = None) -> "View":
        return cls(array, tuple(shape), _packed(shape), offset, "", block)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, _packed(self.shape), strict=True))

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + skip)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None where the values would have to move."""
        runs = [list(run) for run in _runs(self.shape, [self.strides])]
        strides = []
        for size in shape:
            if size > 1:
                if runs[0][0] % size:
                    return None
                runs[0][0] //= size
            strides.append(runs[0][0] * runs[0][1] if size > 1 else 0)
            runs = runs[1:] if size > 1 and runs[0][0] == 1 else runs
        return self.strided(shape, strides)

    def packed_as(self, shape: Sequence[int]) -> "View":
        return self.strided(shape, _packed(shape))

    def shifted(self, index: str, stride: int) -> "View":
        if not stride or index == "0":
            return self
        term = index if stride == 1 else f"{stride} * {index}"
        return replace(self, shift=f"{self.shift} + {term}")

    def row(self, index: str | int) -> "View":
        """`self[index]`."""
        rest = self.strided(self.shape[1:], self.strides[1:])
        if isinstance(index, int):
            return replace(rest, offset=rest.offset + index * self.strides[0])
        return rest.shifted(index, self.strides[0])


def _packed(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _runs(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, ...]]:
    """The axes that one loop can cover in all views: each run's length, then its stride in each view."""
    runs: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides, strict=False):
        if size > 1 and runs and runs[-1][1:] == tuple(size * step for step in steps):
            runs[-1] = (runs[-1][0] * size, *steps)
        elif size > 1:
            runs.append((size, *steps))
    return runs


@dataclass
class _Block:
    size: int
    first: int
    last: int
    offset: int = 0


class Code:
    def __init__(self) -> None:
        #: The floats that last from one frame to the next, which start at zero; and the checks so far.
        self.memory = self.checks = 0
        #: Whether some of those floats have changed for good, and whether an error can come after that.
        self.has_changed = self.fails_late = False
        self._lines: list[str] = []
        self._blocks: list[_Block] = []
        self._depth = 1

    def scratch(self, shape: Sequence[int]) -> View:
        self._blocks.append(_Block(math.prod(shape), len(self._lines), len(self._lines)))
        return View.of("w", shape, block=len(self._blocks) - 1)

    def lasting(self, shape: Sequence[int]) -> View:
        self.memory += math.prod(shape)
        return View.of("state->memory", shape, self.memory - math.prod(shape))

    def element(self, view: View) -> str:
        """The view's first float. A block's place is not known yet, so a mark stands for it."""
        start = view.offset if view.block is None else f"\0{view.block},{view.offset}\0"
        return f"{view.array}[{start}{view.shift}]"

    def pointer(self, view: View) -> str:
        return f"&{self.element(view)}"

    def add(self, statement: str) -> None:
        for number in re.findall(r"\0(\d+),", statement):
            self._blocks[int(number)].last = len(self._lines)
        self._lines.append("\n".join("    " * self._depth + line for line in statement.split("\n")))

    def require(self, condition: str, error: str) -> None:
        self.fails_late, self.checks = self.fails_late or self.has_changed, self.checks + 1
        self.add(f"if (!{condition}) return {error};")

    def copy(self, target: View, source: View) -> None:
        """Both are packed."""
        self.add(f"memcpy({self.pointer(target)}, {self.pointer(source)}, sizeof(float) * {source.size});")

    def assign(self, target: View, source: View) -> None:
        """Of two matrices whose rows are packed."""
        with self.over(target.shape[:1], [target, source]) as rows:
            self.copy(*rows)

    def apart(self, view: View) -> View:
        """A copy, if it lies in the lasting floats."""
        if view.array == "state->memory":
            self.copy(copy := self.scratch(view.shape), view)
            return copy
        return view

    def clear(self, target: View) -> None:
        self.add(f"memset({self.pointer(target)}, 0, sizeof(float) * {target.size});")

    @contextmanager
    def inside(self, opening: str) -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        start = len(self._lines)
        self._depth += 1
        yield
        self._depth -= 1
        for block in self._blocks:
            # The next turn of a loop needs again what this one used.
            if block.first < start <= block.last:
                block.last = len(self._lines)
        self.add("}")

    @contextmanager
    def loop(self, count: int) -> Iterator[str]:
        if count == 1:
            yield "0"
            return
        index = f"i{self._depth}"
        with self.inside(f"for (int {index} = 0; {index} < {count}; {index}++)"):
            yield index

    @contextmanager
    def over(self, shape: Shape, views: Sequence[View]) -> Iterator[list[View]]:
        """Loop over `shape`, the first axes of all the views, and give what is left of each."""
        rest = [view.strided(view.shape[len(shape) :], view.strides[len(shape) :]) for view in views]
        with ExitStack() as loops:
            for count, *strides in _runs(shape, [view.strides for view in views]):
                index = loops.enter_context(self.loop(count))
                rest = [view.shifted(index, stride) for view, stride in zip(rest, strides, strict=True)]
            yield rest

    def finish(self) -> tuple[str, int]:
        """The text, and the floats of scratch space. Blocks that are never in use together share a place."""
        placed: list[_Block] = []
        for block in sorted(self._blocks, key=lambda block: -block.size):
            rivals = [other for other in placed if other.first <= block.last and block.first <= other.last]
            for other in sorted(rivals, key=lambda other: other.offset):
                if other.offset < block.offset + block.size:
                    block.offset = max(block.offset, other.offset + other.size)
            placed.append(block)
        body = re.sub(
            r"\0(\d+),(\d+)\0", lambda at: str(self._blocks[int(at[1])].offset + int(at[2])), "\n".join(self._lines)
        )
        start = "float *const w = state->scratch;" if any("\0" in line for line in self._lines) else "(void)state;"
        size = max((block.offset + block.size for block in placed), default=0)
        return f"    {start}\n{body.replace('[0 + ', '[')}", size
