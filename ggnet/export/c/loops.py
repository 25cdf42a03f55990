"""Graph primitives as C loops. Movements are only new views, and elementwise ops join the loop that reads them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ggnet.export.c import text
from ggnet.export.c.code import Code, View
from ggnet.export.c.constants import Weights
from ggnet.export.subject import Subject
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import OUTPUT, Op, Shape, Tensor, ancestors

#: Some columns of a stored matrix times the last axes of an input; a scan in these ops; and a part of an array.
LINEAR, LOOP, STORED = map(Op, ("linear", "loop", "stored"))
_UNARY = {
    **{name: f"{name}f($)" for name in "exp expm1 log sqrt sin cos tanh floor trunc".split()},
    **{name: f"gg_{name}($)" for name in "relu sigmoid softplus gelu sign finite".split()},
    "abs": "fabsf($)",
    "step": "(float)($ > 0)",
    "is_zero": "(float)($ == 0)",
}
_BINARY = {"add": "($ + $)", "subtract": "($ - $)", "multiply": "($ * $)", "divide": "($ / $)", "power": "powf($, $)"}
#: Longer expressions are stored, and longer sums are taken in double.
_LONGEST_EXPRESSION, _LONGEST_FLOAT_SUM = 120, 2048


class Expression(NamedTuple):
    """A tensor's element in C. Each $ stands for the next of `views`, which all have the tensor's shape."""

    template: str
    views: tuple[View, ...]
    shape: Shape
    #: Scratch space that only this expression reads, element for element, so its result can go there.
    spare: View | None = None

    @classmethod
    def of(cls, view: View, is_spare: bool = False) -> "Expression":
        return cls("$", (view,), view.shape, view if is_spare else None)

    def moved(self, shape: Sequence[int], strides: Callable[[Shape], Sequence[int]]) -> "Expression":
        views = tuple(view.strided(shape, strides(view.strides)) for view in self.views)
        return Expression(self.template, views, tuple(shape))

    def transposed(self, order: Sequence[int]) -> "Expression":
        return self.moved([self.shape[axis] for axis in order], lambda strides: [strides[axis] for axis in order])

    def sliced(self, shape: Shape, starts: Sequence[int], steps: Sequence[int]) -> "Expression":
        return Expression(self.template, tuple(_part(view, shape, starts, steps) for view in self.views), shape)


def _part(view: View, shape: Shape, starts: Sequence[int], steps: Sequence[int]) -> View:
    skip = sum(start * stride for start, stride in zip(starts, view.strides, strict=True))
    return view.strided(shape, [step * stride for step, stride in zip(steps, view.strides, strict=True)], skip)


def _windows(view: View, shape: Shape, window: Window) -> View:
    batch, rows, columns, channels = view.strides
    (down, across), (row_gap, column_gap) = window.strides, window.dilation
    return view.strided(shape, (batch, rows * down, columns * across, rows * row_gap, columns * column_gap, channels))


def _filled(template: str, operands: Sequence[str]) -> str:
    return "".join(part + operand for part, operand in zip(template.split("$"), [*operands, ""], strict=True))


class Lowering:
    """Writes the statements of a graph."""

    def __init__(self, code: Code, weights: Weights, subject: Subject) -> None:
        self.code, self.weights, self._subject, self._scope = code, weights, subject, ""
        #: The results that are used, of the nodes that have several.
        self._read: set[tuple[Tensor, int]] = set()

    def run(self, outputs: Sequence[Tensor], given: Mapping[Tensor, View]) -> list[View]:
        """Packed views of `outputs`."""
        order = ancestors(outputs, given)
        uses = Counter([*outputs, *(x for tensor in order for x in tensor.inputs)])
        self._read.update((y.inputs[0], y.attrs["index"]) for y in order if y.op is OUTPUT)
        values: dict[Tensor, Any] = {tensor: Expression.of(view) for tensor, view in given.items()}
        for tensor in order:
            if tensor.inputs and tensor.scope != self._scope and tensor.scope in self._subject.layers:
                self._scope = tensor.scope
                self.code.add(text.comment(self._subject.title(tensor.scope)))
            value = getattr(self, f"_lower_{tensor.op.name}")(tensor, *(values[x] for x in tensor.inputs))
            if isinstance(value, Expression) and (uses[tensor] > 1 or len(value.template) > _LONGEST_EXPRESSION):
                value = self._computed(value)._replace(spare=None)
            values[tensor] = value
        return [self._packed(values[y]) for y in outputs]

    def _text(self, x: Expression, views: Sequence[View]) -> str:
        return _filled(x.template, [self.code.element(view) for view in views])

    def _store(self, target: View, x: Expression, operator: str = "=") -> View:
        if operator == "=" and x.template == "$" and target.is_packed and x.views[0].is_packed:
            self.code.copy(target, x.views[0])
            return target
        with self.code.over(x.shape, [target, *x.views]) as (place, *views):
            self.code.add(f"{self.code.element(place)} {operator} {self._text(x, views)};")
        return target

    def _packed(self, x: Expression) -> View:
        if x.template == "$" and x.views[0].is_packed:
            return x.views[0].packed_as(x.shape)
        return self._store(x.spare.packed_as(x.shape) if x.spare else self.code.scratch(x.shape), x)

    def _computed(self, x: Expression) -> Expression:
        """`x` in a form that costs nothing to read again."""
        if x.views:
            return x if x.template == "$" else Expression.of(self._packed(x), True)
        if len(x.template) <= _LONGEST_EXPRESSION:
            return x
        return self._spread(Expression.of(self._packed(Expression(x.template, (), ()))), x.shape)

    def _spread(self, x: Expression, shape: Shape) -> Expression:
        if x.shape == shape:
            return x
        added, sizes = [0] * (len(shape) - len(x.shape)), x.shape
        is_repeated = math.prod(shape) > math.prod(sizes)
        return (self._computed(x) if is_repeated else x).moved(
            shape, lambda strides: added + [stride * (size > 1) for stride, size in zip(strides, sizes, strict=True)]
        )

    def _apply(self, template: str, shape: Shape, *operands: Expression) -> Expression:
        parts = [self._spread(x, shape) for x in operands]
        views = tuple(view for x in parts for view in x.views)
        spare = next((x.spare for x in parts if x.spare), None)
        return Expression(_filled(template, [x.template for x in parts]), views, shape, spare)

    def _reshaped(self, x: Expression, shape: Shape) -> Expression:
        views = tuple(new for view in x.views if (new := view.reshaped(shape)))
        if len(views) < len(x.views):
            return Expression.of(self._packed(x).packed_as(shape), True)
        return Expression(x.template, views, shape, x.spare)

    def _reduced(self, function: str, x: Expression, kept: int, shape: Shape) -> Expression:
        """The sum or the maximum over all but the first `kept` axes."""
        code, result = self.code, self.code.scratch(x.shape[:kept])
        is_long = function == "sum" and math.prod(x.shape[kept:]) > _LONGEST_FLOAT_SUM
        with code.over(x.shape[:kept], [result, *x.views]) as (place, *views), code.inside(""):
            code.add(f"{'double' if is_long else 'float'} total = {0 if function == 'sum' else '-INFINITY'};")
            with code.over(x.shape[kept:], views) as terms:
                term = ("(double)" if is_long else "") + self._text(x, terms)
                code.add(f"total += {term};" if function == "sum" else f"total = gg_max(total, {term});")
            code.add(f"{code.element(place)} = {'(float)' if is_long else ''}total;")
        return Expression.of(result.packed_as(shape), True)

    def _lower_constant(self, y: Tensor) -> Expression:
        values = y.attrs["value"]
        if (values == values.flat[0]).all():
            return Expression(text.number(values.flat[0]), (), y.shape)
        path = self._subject.path(y.scope)
        return Expression.of(self.weights.constant(path, y.attrs.get("name", "constant"), values))

    def _lower_variable(self, y: Tensor) -> Expression:
        return Expression.of(self.weights.view(y))

    def _lower_stored(self, y: Tensor) -> Expression:
        return Expression.of(y.attrs["view"])

    def _lower_reshape(self, y: Tensor, x: Expression) -> Expression:
        return self._reshaped(x, y.shape)

    def _lower_transpose(self, y: Tensor, x: Expression) -> Expression:
        return x.transposed(y.attrs["order"])

    def _lower_broadcast(self, y: Tensor, x: Expression) -> Expression:
        return self._spread(x, y.shape)

    def _lower_slice(self, y: Tensor, x: Expression) -> Expression:
        return x.sliced(y.shape, y.attrs["starts"], y.attrs["steps"])

    def _lower_split(self, y: Tensor, x: Expression) -> list[Expression]:
        axis, starts, parts = y.attrs["axis"], [0] * len(x.shape), []
        for shape in y.attrs["shapes"]:
            parts.append(x.sliced(shape, starts, [1] * len(shape)))
            starts[axis] += shape[axis]
        return parts

    def _lower_output(self, y: Tensor, parts: Sequence[Expression]) -> Any:
        return parts[y.attrs["index"]]

    def _lower_embed(self, y: Tensor, x: Expression) -> Expression:
        result = self._store(self.code.scratch(y.shape), Expression(text.number(y.attrs["fill"]), (), y.shape))
        self._store(_part(result, x.shape, y.attrs["starts"], y.attrs["steps"]), x)
        return Expression.of(result, True)

    def _lower_concat(self, y: Tensor, *parts: Expression) -> Expression:
        result, axis, starts = self.code.scratch(y.shape), y.attrs["axis"], [0] * y.ndim
        for x in parts:
            self._store(_part(result, x.shape, starts, [1] * y.ndim), x)
            starts[axis] += x.shape[axis]
        return Expression.of(result, True)

    def _lower_windows(self, y: Tensor, x: Expression) -> Expression:
        x = self._computed(x)
        return Expression(x.template, tuple(_windows(view, y.shape, y.attrs["window"]) for view in x.views), y.shape)

    def _lower_fold(self, y: Tensor, patches: Expression) -> Expression:
        result = self.code.scratch(y.shape)
        self.code.clear(result)
        self._store(_windows(result, patches.shape, y.attrs["window"]), patches, "+=")
        return Expression.of(result, True)

    def _lower_unary(self, y: Tensor, x: Expression) -> Expression:
        return self._apply(_UNARY[y.attrs["function"]], y.shape, x)

    def _lower_affine(self, y: Tensor, x: Expression) -> Expression:
        scale, offset = y.attrs["scale"], y.attrs["offset"]
        times, plus = f" * {text.number(scale)}" * (scale != 1), f" + {text.number(offset)}" * (offset != 0)
        return self._apply(f"(${times}{plus})", y.shape, x)

    def _lower_binary(self, y: Tensor, a: Expression, b: Expression) -> Expression:
        return self._apply(_BINARY[y.attrs["function"]], y.shape, a, b)

    def _lower_select(self, y: Tensor, *operands: Expression) -> Expression:
        return self._apply("($ != 0 ? $ : $)", y.shape, *operands)

    def _lower_reduce(self, y: Tensor, x: Expression) -> Expression:
        kept = [axis for axis in range(y.ndim) if axis not in y.attrs["axes"]]
        return self._reduced(y.attrs["function"], x.transposed([*kept, *y.attrs["axes"]]), len(kept), y.shape)

    def _lower_matmul(self, y: Tensor, a: Expression, b: Expression) -> Expression:
        shape = (*y.shape, a.shape[-1])
        rows = self._computed(a).moved(shape, lambda strides: (*strides[:-1], 0, strides[-1]))
        columns = self._computed(b).moved(shape, lambda strides: (*strides[:-2], 0, strides[-1], strides[-2]))
        return self._reduced("sum", self._apply("($ * $)", shape, rows, columns), y.ndim, y.shape)

    def _lower_softmax(self, y: Tensor, x: Expression) -> Expression:
        code, source = self.code, self._packed(x)
        result = code.scratch(y.shape)
        with code.over(y.shape[:-1], [result, source]) as (target, row):
            code.add(f"gg_softmax({code.pointer(target)}, {code.pointer(row)}, {y.shape[-1]});")
        return Expression.of(result, True)

    def _row(self, table: View, index: View) -> View:
        return table.row(f"gg_index({self.code.element(index)}, {table.shape[0]})")

    def _lower_gather(self, y: Tensor, table: Expression, indices: Expression) -> Expression:
        rows = table.views[0] if table.template == "$" else self._packed(table)
        ids, result = self._packed(indices).packed_as(y.shape[:1]), self.code.scratch(y.shape)
        with self.code.over(ids.shape, [result, ids]) as (target, one):
            self._store(target, Expression.of(self._row(rows, one)))
        return Expression.of(result, True)

    def _lower_scatter_add(self, y: Tensor, rows: Expression, indices: Expression) -> Expression:
        source, ids = self._packed(rows), self._packed(indices).packed_as(rows.shape[:1])
        self.code.clear(result := self.code.scratch(y.shape))
        with self.code.over(ids.shape, [source, ids]) as (row, one):
            self._store(self._row(result, one), Expression.of(row), "+=")
        return Expression.of(result, True)

    def _lower_loop(self, y: Tensor, *inputs: Expression) -> dict[int, Expression]:
        code, carried, steps = self.code, y.attrs["carried"], y.attrs["steps"]
        others = list(map(self._packed, inputs[carried:]))
        wanted = [number for number in range(len(y.attrs["shapes"])) if number < carried or (y, number) in self._read]
        results = [code.scratch(y.attrs["shapes"][number]) for number in wanted]
        for carry, first in zip(results[:carried], inputs, strict=False):
            self._store(carry, first)
        with code.loop(len(steps)) as turn:
            step = turn if steps.step > 0 else f"({len(steps) - 1} - {turn})"
            rows = [x.row(step) if number < y.attrs["stepped"] else x for number, x in enumerate(others)]
            given = dict(zip(y.attrs["parameters"], results[:carried] + rows, strict=True))
            views = self.run([y.attrs["outputs"][number] for number in wanted], given)
            # A new carry may be an old one.
            for number, view in enumerate(views):
                if number >= carried:
                    code.copy(results[number].row(step), view)
                elif view.block in {carry.block for carry in results[:carried]}:
                    views[number] = self._store(code.scratch(view.shape), Expression.of(view))
            for carry, view in zip(results[:carried], views, strict=False):
                code.copy(carry, view)
        return dict(zip(wanted, map(Expression.of, results), strict=True))

    def _lower_linear(self, y: Tensor, x: Expression) -> Expression:
        code, matrix, result = self.code, y.attrs["matrix"], self.code.scratch(y.shape)
        x = self._computed(x) if x.spare else x
        kernel = "gg_blocks" if matrix.is_in_blocks else "gg_rows"
        # Row by row, so that a convolution stores one patch at a time.
        with code.over(y.shape[:-1], [result, *x.views]) as (target, *views):
            row = self._packed(Expression(x.template, tuple(views), x.shape[y.ndim - 1 :]))
            arguments = f"{code.pointer(target)}, {code.pointer(row)}, {y.attrs['first']}, {y.shape[-1]}"
            code.add(f"{kernel}(&{matrix.name}_matrix, {arguments});")
        return Expression.of(result, True)
