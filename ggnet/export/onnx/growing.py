"""Constants that grow with a free size, such as `arange(length)`, as the ops that make them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.export.onnx.builder import NEEDS_SIZE, longs
from ggnet.export.onnx.translating import Translator, form
from ggnet.export.onnx.zipping import Free, Node, joined, values_of
from ggnet.export.subject import Refusal
from ggnet.graph.dtypes import INT
from ggnet.graph.tensor import Array

_MOST_NUMBERS = 8


@form
def constant(t: Translator, y: Node) -> str:
    if y.is_fixed:
        return t.op.stored(y.array())
    tables = [values_of(x) for x in y.tensors]
    for rule in (_turns, _ramp, _numbers, _triangle, _corner):
        if name := rule(t, y, tables):
            return t.op.cast(name, np.int32) if y.dtype == INT else name
    raise Refusal(NEEDS_SIZE)


def _along(t: Translator, y: Node, axis: int, dtype: Any = np.float32) -> str:
    """Each value's place on that axis."""
    shape = [-1 if n == axis else 1 for n in range(len(y.shape))]
    return t.op("Reshape", t.op.cast(t.op.count_to(y.shape[axis]), dtype), longs(*shape))


def _turns(t: Translator, y: Node, tables: Sequence[Array]) -> str | None:
    if "frequencies" not in y.attrs:
        return None
    angles = t.op("Mod", t.op("Mul", _along(t, y, 1, float), y.attrs["frequencies"]), np.array(math.tau), fmod=1)
    angles = t.op.cast(angles, np.float32)
    return t.op("Concat", t.op("Cos", angles), t.op("Sin", angles), axis=0)


def _ramp(t: Translator, y: Node, tables: Sequence[Array]) -> str | None:
    """A first value, and one step along each axis."""
    fits = []
    for table in tables:
        first = float(table.flat[0])
        ends = [float(np.moveaxis(table, axis, 0)[-1].flat[0]) for axis in range(table.ndim)]
        steps = [0 if end == first else (end - first) / (n - 1) for end, n in zip(ends, table.shape, strict=True)]
        ramp = first + sum(map(np.multiply, steps, np.ix_(*map(range, table.shape))))
        if not np.allclose(table, ramp, 2e-7, 1e-7 * min(max(map(abs, [*steps, 0])), 1)):
            return None
        fits.append([first, *steps])
    first, *steps = (x[0] if np.allclose(x, x[0], 1e-6, 0) else joined(x) for x in zip(*fits, strict=True))
    name = t.op.number(first)
    for axis, step in enumerate(steps):
        if step != 0:
            # Between the ends of one value, the step is infinite.
            finite = t.op("Clip", t.op.number(step), -3e38, 3e38) if isinstance(step, Free) else float(step)
            name = t.op("Add", t.op("Mul", _along(t, y, axis), finite), name)
    return t.op("Expand", name, t.op.sizes(y.shape))


def _numbers(t: Translator, y: Node, tables: Sequence[Array]) -> str | None:
    """Such as a shape."""
    if any(isinstance(size, Free) for size in y.shape) or tables[0].size > _MOST_NUMBERS:
        return None
    numbers = (t.op.number(joined(x)) for x in zip(*(table.ravel().tolist() for table in tables), strict=True))
    return t.op("Reshape", t.op("Concat", *(t.op("Unsqueeze", x, longs(0)) for x in numbers), axis=0), longs(*y.shape))


def _triangle(t: Translator, y: Node, tables: Sequence[Array]) -> str | None:
    """One value up to a diagonal and another above it, as in a causal mask."""
    for shift in (0, -1, 1) if len(y.shape) > 1 else ():
        low, high = tables[0][..., -1, 0].flat[0], tables[0][..., 0, -1].flat[0]
        if all(np.all(x == np.where(np.tri(x.shape[-2], x.shape[-1], shift, bool), low, high)) for x in tables):
            rows, columns = (_along(t, y, len(y.shape) - back) for back in (2, 1))
            values = t.op("Where", t.op("Greater", columns, t.op("Add", rows, shift)), float(high), float(low))
            return t.op("Expand", values, t.op.sizes(y.shape))
    return None


def _corner(t: Translator, y: Node, tables: Sequence[Array]) -> str | None:
    """The largest table, if it starts with each of the others."""
    largest = max(tables, key=np.size)
    if not all(np.array_equal(x, largest[tuple(map(slice, x.shape))]) for x in tables):
        return None
    t.limits.append((y.first.scope, largest.shape))
    sizes = t.op.sizes(y.shape)
    # A slice past the end is only shorter, and the reshape then fails.
    return t.op("Reshape", t.op("Slice", largest, longs(*[0] * largest.ndim), sizes), sizes)
