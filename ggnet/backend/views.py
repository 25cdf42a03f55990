"""Strided views of blocks of memory, as in NumPy. Slices, transposes and reshapes are only new views."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.graph.tensor import Array, Shape

#: Blocks start at multiples of this many floats: the largest alignment that Vulkan may demand.
ALIGNMENT = 64

Run = tuple[int, int]  # size, stride
Axis = tuple[Run, ...]


class Block:
    """Memory for `size` floats. Unless it is given a `home`, the planner finds it one."""

    __slots__ = ("home", "size")

    def __init__(self, size: int, home: Any = None) -> None:
        self.size = size
        self.home = home


def merge(runs: Iterable[Run]) -> Axis:
    """The fewest runs that visit the same places in the same order."""
    merged: list[Run] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride and size > 1:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged)


def size_of(axis: Axis) -> int:
    return axis[0][0] if len(axis) == 1 else math.prod([size for size, _ in axis])


def offsets(axis: Axis) -> Array:
    """Where each position of an axis lies."""
    table = np.zeros(1, np.int64)
    for size, stride in axis:
        table = np.add.outer(table, np.arange(size) * stride).reshape(-1)
    return table


class View(NamedTuple):
    """An axis may consist of several runs, so the patches of an image can be one matrix."""

    block: Block
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, block: Block, shape: Shape) -> "View":
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(block, 0, ()).strided(shape, strides)

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    @property
    def size(self) -> int:
        return math.prod(map(size_of, self.axes))

    @property
    def runs(self) -> Axis:
        return merge(itertools.chain(*self.axes))

    @property
    def is_plain(self) -> bool:
        """Whether each axis has one stride."""
        return all(len(axis) <= 1 for axis in self.axes)

    @property
    def strides(self) -> Shape:
        return tuple([axis[0][1] if axis else 0 for axis in self.axes])

    @property
    def is_contiguous(self) -> bool:
        runs = self.runs
        return not runs or (len(runs) == 1 and runs[0][1] == 1)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its block, in order."""
        return self.offset == 0 and self.size == self.block.size and self.is_contiguous

    def strided(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> "View":
        axes = tuple([(run,) if run[0] > 1 else () for run in zip(shape, strides, strict=True)])
        return View(self.block, self.offset + shift, axes)

    def transpose(self, order: Iterable[int]) -> "View":
        return View(self.block, self.offset, tuple([self.axes[axis] for axis in order]))

    def broadcast(self, shape: Shape) -> "View":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        grown = [axis or (((size, 0),) if size > 1 else ()) for axis, size in zip(axes, shape, strict=True)]
        return View(self.block, self.offset, tuple(grown))

    def slice(self, shape: Shape, starts: Sequence[int], steps: Sequence[int]) -> "View":
        """Needs a plain view."""
        shift = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return self.strided(shape, [step * stride for step, stride in zip(steps, self.strides, strict=True)], shift)

    def reshape(self, shape: Shape) -> "View | None":
        """None if the new axes do not line up with the runs."""
        runs = list(self.runs)
        axes = []
        for wanted in reversed(shape):
            axis: list[Run] = []
            while wanted > 1:
                size, stride = runs.pop()
                taken = min(size, wanted)
                if size % taken or wanted % taken:
                    return None
                if size > taken:
                    runs.append((size // taken, stride * taken))
                axis.insert(0, (taken, stride))
                wanted //= taken
            axes.append(tuple(axis))
        return View(self.block, self.offset, tuple(reversed(axes)))

    def reshaped(self, *shape: int) -> "View":
        """`reshape`, where it is known to work."""
        view = self.reshape(shape)
        assert view is not None
        return view


class Walk(NamedTuple):
    """A loop over the same positions of several views."""

    shape: Shape
    strides: tuple[Shape, ...]
    offsets: Shape


def walk(views: Sequence[View]) -> Walk:
    """The fewest axes that cover plain views of one shape; at least one."""
    shape: list[int] = []
    columns: list[Shape] = []
    for size, strides in zip(views[0].shape, zip(*(view.strides for view in views), strict=True), strict=True):
        if size == 1:
            continue
        if columns and columns[-1] == tuple([size * stride for stride in strides]):
            shape[-1] *= size
            columns[-1] = strides
        else:
            shape.append(size)
            columns.append(strides)
    if not shape:
        shape, columns = [1], [(1,) * len(views)]
    return Walk(tuple(shape), tuple(zip(*columns, strict=True)), tuple([view.offset for view in views]))


def limit_rank(whole: Walk, rank: int) -> Iterator[Walk]:
    """`whole` in pieces of at most `rank` axes, by unrolling its shortest outer axes."""
    if len(whole.shape) <= rank:
        yield whole
        return
    axis = min(range(len(whole.shape) - 1), key=whole.shape.__getitem__)
    shape, *strides = (values[:axis] + values[axis + 1 :] for values in (whole.shape, *whole.strides))
    for index in range(whole.shape[axis]):
        shifted = tuple(offset + index * old[axis] for offset, old in zip(whole.offsets, whole.strides, strict=True))
        yield from limit_rank(Walk(shape, tuple(strides), shifted), rank)
