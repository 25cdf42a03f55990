"""ONNX nodes and their constants, and the ops that compute a free size from the sizes that exist."""

import copy
import itertools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper

from ggnet.export.onnx.zipping import Free, each
from ggnet.export.subject import Refusal
from ggnet.graph.tensor import Array

NEEDS_SIZE = "computes with a free size in a way that ONNX cannot follow. Give the input a fixed size."
_MOST_DIVISOR = 16
_PAIRS: dict[str, Any] = {"Add": operator.add, "Sub": operator.sub, "Min": min, "Max": max}


def text(name: Any) -> str:
    """As UTF-8 can hold it."""
    return (name if isinstance(name, bytes) else str(name).encode(errors="backslashreplace")).decode(errors="replace")


def type_of(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def longs(*values: Any) -> Array:
    return np.array(values, np.int64)


class Builder:
    def __init__(self, reserved: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, Array] = {}
        #: Labels the nodes that come next.
        self.scope = ""
        self._reserved, self._numbers = set(reserved), itertools.count()
        self._small: dict[Any, str] = {}
        #: The free sizes that can be had: as a name, or as a tensor's name and its axis.
        self._sizes: dict[Free, str | tuple[str, int]] = {}

    def inner(self) -> Self:
        """For the body of a loop, which sees all that is outside it."""
        inner = copy.copy(self)
        inner.nodes, inner._sizes = [], dict(self._sizes)
        return inner

    def fresh(self, stem: str) -> str:
        name = text(f"{self.scope}/{stem}_{next(self._numbers)}")
        return self.fresh(stem) if name in self._reserved else name

    def stored(self, values: Any, stem: str = "constant") -> str:
        values = np.asarray(values)
        key = (values.shape, values.dtype, values.tobytes()) if values.size < 16 and stem == "constant" else object()
        if key not in self._small:
            self.arrays[self._small.setdefault(key, self.fresh(stem))] = values
        return self._small[key]

    def ops(self, kind: str, inputs: Sequence[Any], outputs: int | Sequence[str], **attributes: Any) -> list[str]:
        """An input is a name, an array, a float32, or None for one that is left out."""
        values = (np.float32(x) if type(x) in (int, float) else x for x in inputs)
        given = [x if isinstance(x, str) else "" if x is None else self.stored(x) for x in values]
        names = [self.fresh(kind) for _ in range(outputs)] if isinstance(outputs, int) else list(outputs)
        self.nodes.append(helper.make_node(kind, given, names, self.fresh(kind), **attributes))
        return names

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(kind, inputs, 1, **attributes)[0]

    def cast(self, x: Any, dtype: Any) -> str:
        return self("Cast", x, to=type_of(dtype))

    # Free sizes

    def note(self, name: str, shape: Sequence[Any]) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, Free):
                self._sizes.setdefault(size, (name, axis))

    def size(self, wanted: Any) -> Any:
        """A whole number, as a vector of one."""
        if not isinstance(wanted, Free):
            return longs(wanted)
        found = self._sizes.get(wanted) or self._derived(wanted)
        if found is None:
            raise Refusal(NEEDS_SIZE)
        if isinstance(found, tuple):
            found = self("Shape", found[0], start=found[1], end=found[1] + 1)
        self._sizes[wanted] = found
        return found

    def sizes(self, wanted: Sequence[Any]) -> Any:
        if not any(isinstance(size, Free) for size in wanted):
            return longs(*wanted)
        return self("Concat", *map(self.size, wanted), axis=0)

    def count_to(self, size: Any) -> str:
        return self("Range", np.int64(0), self("Squeeze", self.size(size)), np.int64(1))

    def _derived(self, wanted: Free) -> str | None:
        rules = self._line, self._product, self._pair, self._clipped, self._quotient
        return next(filter(None, (rule(wanted) for rule in rules)), None)

    def _scaled(self, size: Free, times: int, plus: int = 0, over: int = 1) -> str:
        name = self.size(size)
        for kind, number, neutral in (("Mul", times, 1), ("Add", plus, 0), ("Div", over, 1)):
            name = name if number == neutral else self(kind, name, longs(number))
        return str(name)

    def _line(self, wanted: Free) -> str | None:
        for size in self._sizes:
            other = next(n for n, x in enumerate(size) if x != size[0])
            slope = Fraction(wanted[other] - wanted[0], size[other] - size[0])
            times, over = slope.numerator, slope.denominator
            if not isinstance(plus := each(lambda x, y: y * over - x * times, size, wanted), Free):  # noqa: B023
                return self._scaled(size, times, plus, over)
        return None

    def _factors(self, wanted: Any) -> list[Any] | None:
        if not isinstance(wanted, Free):
            return [wanted]
        for size in self._sizes:
            divides = min(wanted) > 0 and min(size) > 0 and not any(y % x for x, y in zip(size, wanted, strict=True))
            if divides and (rest := self._factors(each(int.__floordiv__, wanted, size))):
                return [size, *rest]
        return None

    def _product(self, wanted: Free) -> str | None:
        factors = self._factors(wanted)
        return self("ReduceProd", self.sizes(factors)) if factors else None

    def _pair(self, wanted: Free) -> str | None:
        for (a, b), (kind, function) in itertools.product(itertools.permutations(self._sizes, 2), _PAIRS.items()):
            if function(a[0], b[0]) == wanted[0] and each(function, a, b) == wanted:
                return self(kind, self.size(a), self.size(b))
        return None

    def _clipped(self, wanted: Free) -> str | None:
        """Such as `min(length, 64)` or `max(32 - length, 0)`."""
        for size, sign, (kind, end) in itertools.product(self._sizes, (1, -1), (("Min", max), ("Max", min))):
            limit, function = end(wanted), _PAIRS[kind]
            points = {(x, y) for x, y in zip(size, wanted, strict=True) if y != limit}
            plus = min(y - sign * x for x, y in points)
            if len(points) > 1 and wanted == tuple(function(sign * x + plus, limit) for x in size):
                return self(kind, self._scaled(size, sign, plus), longs(limit))
        return None

    def _quotient(self, wanted: Free) -> str | None:
        for size, over in itertools.product(self._sizes, range(2, _MOST_DIVISOR + 1)):
            for plus in (0, over - 1):
                if wanted == tuple((x + plus) // over for x in size):
                    return self._scaled(size, 1, plus, over)
        return None

    def number(self, wanted: Any) -> Any:
        """A float32 scalar: a size, or a line through one; or the reciprocal or the root of either."""
        if not isinstance(wanted, Free):
            return np.float32(wanted)
        sign = math.copysign(1, max(wanted, key=abs))
        for power in (1, -1, 2, -2) if min(sign * x for x in wanted) > 0 else (1,):
            if found := self._real((sign * np.array(wanted, float)) ** power):
                found = found if power == 1 else self("Pow", found, np.float64(1 / power))
                return self("Squeeze", self.cast(found if sign > 0 else self("Neg", found), np.float32))
        raise Refusal(NEEDS_SIZE)

    def _real(self, wanted: Array) -> str | None:
        whole = Free(map(round, wanted.tolist()))
        is_whole = len(set(whole)) > 1 and np.allclose(whole, wanted, 1e-6, 0)
        if is_whole and (found := self._derived(whole)):
            return self.cast(found, float)
        for size in self._sizes:
            slope, offset = np.polyfit(size, wanted, 1, w=1 / np.maximum(np.abs(wanted), 1e-30))
            if np.allclose(slope * np.array(size) + offset, wanted, 1e-6, 0) and np.ptp(wanted) > 1e-4 * max(wanted):
                return self("Add", self("Mul", self.cast(self.size(size), float), np.array(slope)), np.array(offset))
        return None
