"""Arithmetic in stock ggml ops, all of which Vulkan supports. This path defines every op, and the others extend it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ggnet.backend import expansions, ggml, pieces
from ggnet.backend.instructions import Instruction, Operand
from ggnet.backend.lowering import Lowering
from ggnet.backend.process import thread_count
from ggnet.backend.views import ALIGNMENT, View, Walk, limit_rank, walk
from ggnet.graph.primitives import resized
from ggnet.graph.tensor import Tensor

_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "gate": "reglu_split"}
_UNARY = {"gelu": "gelu_erf", "sign": "sgn"}
#: The unary ops that take rows with gaps between them, as the gates of a recurrent cell are.
_STRIDED_UNARY = ("abs", "exp", "relu", "sgn", "sigmoid", "tanh")
#: Vulkan aborts when one node needs too many work groups, so longer nodes are cut.
MOST_ROWS = 1 << 20
#: Mesa's software driver silently ends a shader's loops after 65,535 turns, so longer sums go in pieces.
LONGEST_LOOP = 1 << 14
LARGEST = float(np.finfo(np.float32).max)


def row_pieces(count: int, most: int = 1 << 18) -> Iterator[tuple[int, int]]:
    """First rows and counts. Past 512 rows Vulkan launches whole multiples of 512, and some shaders run them all."""
    whole = count if count <= 512 else count - count % 512
    for first, end in itertools.pairwise(dict.fromkeys([*range(0, whole, most), whole, count])):
        yield first, end - first


def _threaded(size: int) -> tuple[int, int]:
    """A flat size as rows, because ggml's CPU backend shares rows among its threads."""
    rows = math.gcd(size, 64) if size >= 4096 else 1
    return rows, size // rows


class PortableLowering(Lowering):
    #: Vulkan misreads a view at an odd offset, in anything but a copy or an elementwise op.
    alignment: ClassVar[int] = ALIGNMENT
    #: For these Vulkan converts the other operand in a buffer of its own, which the software driver cannot free.
    unpacked_types: ClassVar[tuple[str, ...]] = ("bf16",)

    def __init__(self) -> None:
        super().__init__()
        self.forms: dict[str, Callable[..., Any]] = {
            x.__name__: x for x in (expansions.power, expansions.gather, expansions.dense, expansions.expm1)
        }

    @functools.cached_property
    def threads(self) -> int:
        return thread_count()

    def simplified(self, outputs: list[Tensor]) -> list[Tensor]:
        """The first rewrite, while the composites are still there."""
        return pieces.in_pieces(outputs)

    def fused(self, outputs: list[Tensor]) -> list[Tensor]:
        """The last rewrite, on a graph of floats with no composites."""
        return outputs

    def settled(self, values: list[View], first: int) -> list[View]:
        """The last word on the instructions from the `first` on, and on where their results lie."""
        return values

    def finished(self) -> list[Instruction]:
        """All instructions, ready to plan."""
        return self.instructions

    def call(self, name: str, result: Operand, *arguments: Any, overwrites: Any = ()) -> None:
        reads = [x.block for x in arguments if isinstance(x, Operand)]
        self.emit(Instruction(name, reads, [result.block], arguments, result, overwrites=overwrites))

    def call_in_place(self, name: str, target: Operand, *arguments: Any, overwrites: Any = ()) -> None:
        reads = [x.block for x in arguments if isinstance(x, Operand) and x is not target]
        self.emit(Instruction(name, reads, [target.block], arguments, overwrites=overwrites))

    def dense(self, x: View) -> View:
        return self.contiguous(x, self.alignment)

    def elementwise(self, function: str, out: View, *inputs: View) -> None:
        whole = walk([out, *inputs])
        if function != "identity" and whole.strides[0][-1] == 1 != whole.strides[1][-1]:
            # ggml wants the first operand's rows contiguous.
            a, b = inputs
            commutes = function in ("add", "multiply") and whole.strides[2][-1] == 1
            inputs = (b, a) if commutes else (self.contiguous(a), b)
            whole = walk([out, *inputs])
        if function != "identity" and whole.strides[0][-1] != 1:
            whole = Walk((*whole.shape, 1), tuple((*strides, 1) for strides in whole.strides), whole.offsets)
        if len(whole.shape) == 1:
            rows, width = _threaded(whole.shape[0])
            whole = Walk((rows, width), tuple((width * step, step) for (step,) in whole.strides), whole.offsets)
        self._walked(function, whole, out, inputs)

    def _walked(self, function: str, whole: Walk, out: View, inputs: Sequence[View]) -> None:
        overwrites = self.overwritable(out, inputs)
        for piece in limit_rank(whole, 4):
            result, *sources = (
                Operand(view.block, offset, piece.shape, strides)
                for view, offset, strides in zip((out, *inputs), piece.offsets, piece.strides, strict=True)
            )
            if function == "identity":
                self.call_in_place("cpy", result, sources[0], result, overwrites=overwrites)
            else:
                self.call(_BINARY[function], result, sources[0], self._second(sources[1]), overwrites=overwrites)

    def _second(self, x: Operand) -> Operand:
        """Lets ggml repeat a binary op's second operand itself."""
        return x._replace(shape=tuple(size if step else 1 for size, step in zip(x.shape, x.strides or (), strict=True)))

    def _map(self, name: str, x: View, *parameters: float) -> View:
        out = self.new(*x.shape)
        runs = x.runs
        if name in _STRIDED_UNARY and len(runs) == 2 and runs[1][1] == 1 and runs[0][1] > runs[1][0]:
            shape, strides = zip(*runs, strict=True)
            self.call(name, Operand.of(out, *shape), Operand(x.block, x.offset, shape, strides))
        else:
            x, shape = self.dense(x), _threaded(x.size)
            self.call(
                name,
                Operand.of(out, *shape),
                Operand.of(x, *shape),
                *parameters,
                overwrites=self.overwritable(out, [x]),
            )
        return out

    def _lower_unary(self, node: Tensor, x: View) -> View:
        function = node.attrs["function"]
        # ggml's own `step` gives 1 at 0 on Vulkan and 0 on the CPU.
        if function == "step":
            return self._map("sgn", self._map("relu", x))
        if function == "relu":
            # ggml's own turns NaN into 0, and training would go on as if nothing had happened.
            return self._combine("add", self._map("relu", x), self._nan_or_zero(self._map("sigmoid", x)))
        if function == "finite":
            return self._clamped(x, -LARGEST, LARGEST)
        if function == "is_zero":
            return self._map("sgn", self._map("relu", self._map("scale_bias", self._map("abs", x), -LARGEST, 1.0)))
        return self._map(_UNARY.get(function, function), x)

    def _nan_or_zero(self, bounded: View) -> View:
        return self._map("scale_bias", bounded, 0.0, 0.0)

    def _lower_affine(self, node: Tensor, x: View) -> View:
        return self._map("scale_bias", x, node.attrs["scale"], node.attrs["offset"])

    def _lower_softmax(self, node: Tensor, x: View) -> View:
        out, shape = self.new(*node.shape), (node.size // node.shape[-1], node.shape[-1])
        self.call("soft_max", Operand.of(out, *shape), Operand.of(self.dense(x), *shape))
        return out

    def _combine(self, function: str, a: View, b: View) -> View:
        out = self.new(*a.shape)
        self.elementwise(function, out, a, b)
        return out

    def _add_up(self, parts: Iterable[View]) -> View:
        return functools.reduce(functools.partial(self._combine, "add"), parts)

    def _pieces_along(self, x: View, axis: int, most: int) -> list[View]:
        sizes = [min(most, x.shape[axis] - first) for first in range(0, x.shape[axis], most)]
        return [x] if len(sizes) == 1 else self._pieces(self.plain(x), [resized(x.shape, axis, n) for n in sizes], axis)

    def _lower_reduce(self, node: Tensor, x: View) -> View:
        axes = node.attrs["axes"]
        x = self.dense(x.transpose([*(axis for axis in range(len(node.shape)) if axis not in axes), *axes]))
        x = x.reshaped(node.size, x.size // node.size)
        out = self._reduce_rows(node.attrs["function"], x)
        if node.attrs["function"] == "max":
            # ggml's maximum skips NaN and starts from the lowest float. This sum is NaN for a row that holds a NaN,
            # 0 for one of only minus infinity, and otherwise positive.
            marks = self._reduce_rows("sum", self._map("sigmoid", self._map("scale_bias", x, 2.0**-125, 0.0)))
            out = self._combine("divide", out, self._combine("add", self._map("sgn", marks), self._nan_or_zero(marks)))
        return out.reshaped(*node.shape)

    def _reduce_rows(self, function: str, x: View) -> View:
        count, width = x.shape
        if (parts := math.ceil(width / LONGEST_LOOP)) > 1:
            chunk = math.ceil(width / parts)
            padded = self.new(count, parts * chunk)
            self.fill(padded, 0 if function == "sum" else -math.inf)
            self.copy(padded.slice(x.shape, (0, 0), (1, 1)), x)
            partial = self._reduce_rows(function, padded.reshaped(count * parts, chunk))
            return self._reduce_rows(function, partial.reshaped(count, parts))
        out = self.new(count)
        for first, rows in row_pieces(count):
            result, source = Operand.of(out, rows, 1, shift=first), Operand.of(x, rows, width, shift=first * width)
            if function == "sum":
                self.call("sum_rows", result, source)
            else:
                self.call("pool_2d", result, source, ggml.POOL_MAX, width, 1, width, 1, 0.0, 0.0)
        return out

    def _lower_matmul(self, node: Tensor, a: View, b: View) -> View:
        last = len(node.shape) - 1
        return self.product(a, b.transpose([*range(last - 1), last, last - 1]))

    def product(self, a: View, b: View) -> View:
        """Each row of `a` times each row of `b`."""
        pieces = (self._pieces_along(x, len(x.axes) - 1, 4 * LONGEST_LOOP) for x in (a, b))
        return self._add_up(self._dot_rows(self.dense(x), self.dense(y)) for x, y in zip(*pieces, strict=True))

    def _dot_rows(self, a: View, b: View | Operand) -> View:
        (*leading, height, depth), width = a.shape, b.shape[-2]
        out, batch = self.new(*leading, height, width), math.prod(leading)
        step = MOST_ROWS if batch == 1 else height
        for first in range(0, height, step):
            rows = min(step, height - first)
            result, left = (
                Operand.of(out, batch, rows, width, shift=first * width),
                Operand.of(a, batch, rows, depth, shift=first * depth),
            )
            self.call("mul_mat", result, b if isinstance(b, Operand) else Operand.of(b, batch, width, depth), left)
        return out

    def _packed(self, node: Tensor, words: View) -> Operand:
        weight = node.attrs["weight"]
        self.packed_weights.add(weight)
        return Operand.of(words, *weight.packed.stored_shape, type=weight.packed.type.number)

    def _lower_packed_rows(self, node: Tensor, words: View, indices: View) -> View:
        return self._get_rows(self._packed(node, words), indices)

    def _lower_packed_product(self, node: Tensor, x: View, words: View) -> View:
        matrix = self._packed(node, words)
        if node.attrs["weight"].packed.type.name in self.unpacked_types or x.shape[1] > 4 * LONGEST_LOOP:
            rows = self._get_rows(matrix, self.constant(np.arange(matrix.shape[0], dtype=np.float32)))
            return self.product(x, rows)
        return self._dot_rows(self.dense(x), matrix)

    def _clamped(self, x: View, low: float, high: float) -> View:
        out = self.copied(x)
        target = Operand.of(out, *_threaded(x.size))
        self.call_in_place("clamp", target, target, low, high)
        return out

    def _indices(self, indices: View, limit: int) -> Operand:
        """Integers inside [0, limit): ggml aborts on any other."""
        if (key := ("indices", indices, limit)) not in self._known:
            clamped = Operand.of(self.dense(self._clamped(indices, 0, limit - 1)), indices.size)
            self._known[key] = integers = Operand.of(self.new(indices.size), indices.size, type=ggml.I32)
            self.call_in_place("cpy", integers, clamped, integers)
        return self._known[key]  # type: ignore[no-any-return]

    def _lower_gather(self, node: Tensor, table: View, indices: View) -> View:
        return self._get_rows(Operand.of(self.dense(table), *table.shape), indices)

    def _get_rows(self, table: Operand, indices: View) -> View:
        out = self.new(indices.size, table.shape[1])
        self.call("get_rows", Operand.of(out, *out.shape), table, self._indices(indices, table.shape[0]))
        return out

    def _lower_scatter_add(self, node: Tensor, rows: View, indices: View) -> View:
        def scatter(rows: View, indices: View) -> View:
            out = self.new(*node.shape)
            result, source = Operand.of(out, *node.shape), Operand.of(self.dense(rows), *rows.shape)
            self.call("get_rows_back", result, source, self._indices(indices, node.shape[0]), result)
            return out

        # A shader walks all the indices once for every 65,535 rows of the table.
        most = LONGEST_LOOP // math.ceil(node.shape[0] / 65535)
        return self._add_up(map(scatter, self._pieces_along(rows, 0, most), self._pieces_along(indices, 0, most)))

    def _lower_put_rows(self, node: Tensor, table: View, indices: View, rows: View) -> View:
        source, places = Operand.of(self.dense(rows), *rows.shape), self._indices(indices, node.shape[0])
        # With ggml's own copy, which is left out when the table is replaced in place.
        out = self.new(*node.shape)
        self._walked("identity", walk([out, table := self.plain(table)]), out, [table])
        target = Operand.of(out, *node.shape)
        self.call_in_place("set_rows", target, target, source, places)
        return out

    def _lower_select(self, node: Tensor, condition: View, a: View, b: View) -> View:
        # Each element is looked up in its own two-row table, so no arithmetic touches the other side.
        out, pairs = self.new(*node.shape), self.new(*node.shape, 2)
        for side, x in enumerate((b, a)):
            self.copy(pairs.strided(node.shape, pairs.strides[:-1], side), x.broadcast(node.shape))
        choice = self._indices(condition.broadcast(node.shape), 2)._replace(shape=(node.size, 1))
        self.call("get_rows", Operand.of(out, node.size, 1, 1), Operand.of(pairs, node.size, 2, 1), choice)
        return out

    def work(self) -> float:
        """Roughly, the floats touched per instruction."""
        sizes = [sum(block.size for block in (*x.reads, *x.writes)) for x in self.instructions]
        return float(np.mean(sizes)) if sizes else 0
