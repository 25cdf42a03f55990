"""The primitive ops: each function is a shape rule, with its gradient and axis rules beside it.

Arguments are in normal form (tensors, non-negative sorted axes). `functions` is the friendly face.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ggnet.errors import ShapeError
from ggnet.graph import trace
from ggnet.graph.composites import composite
from ggnet.graph.dtypes import BOOL, EXACT, FLOAT, INT, common, of_arithmetic
from ggnet.graph.tensor import Op, Shape, Tensor, constant, copy, exact, several


def elementwise(y: Tensor, number: int, axis: int) -> int:
    return axis + y.ndim - y.inputs[number].ndim


def _unless_resized(y: Tensor, number: int, axis: int) -> int | None:
    return axis if y.attrs.get("shapes", [y.shape])[0][axis] == y.inputs[number].shape[axis] else None


def alike(*operands: Tensor) -> list[Tensor]:
    """Beside an int32 tensor, constants that were made of integers are int32 too."""
    return list(map(exact, operands) if any(x.dtype == INT for x in operands) else operands)


def as_float(x: Tensor) -> Tensor:
    """`x` for arithmetic that must not be that of integers, with its mask."""
    return with_mask(copy(x, FLOAT), x.mask) if x.dtype == INT else x


# Movement. Apart from `embed`, `concat` and `fold`, these lower to views and cost nothing.


def _embed_gradient(y: Tensor, g: Tensor) -> list[Tensor]:
    return [slice_(g, y.inputs[0].shape, y.attrs["starts"], y.attrs["steps"])]


def _concat_gradient(y: Tensor, g: Tensor) -> list[Tensor]:
    return split(g, [x.shape[y.attrs["axis"]] for x in y.inputs], y.attrs["axis"])


RESHAPE = Op("reshape", lambda y, g: [reshape(g, y.inputs[0].shape)])
TRANSPOSE = Op(
    "transpose",
    lambda y, g: [transpose(g, inverse_order(y.attrs["order"]))],
    lambda y, _, axis: y.attrs["order"].index(axis),
)
BROADCAST = Op("broadcast", lambda y, g: [g], elementwise)
SLICE = Op("slice", lambda y, g: [embed(g, y.inputs[0].shape, y.attrs["starts"], y.attrs["steps"])], _unless_resized)
EMBED = Op("embed", _embed_gradient, _unless_resized)
CONCAT = Op("concat", _concat_gradient, _unless_resized)
STOP_GRADIENT = Op("reshape")


def cannot_reshape(x: Tensor, shape: Sequence[int], why: str = "") -> ShapeError:
    """Its `growth` is how many times larger `x` would have to be."""
    error = ShapeError(f"Cannot reshape {x.shape} to {tuple(shape)}{why}.")
    vars(error)["growth"] = math.prod(shape) / x.size
    return error


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if math.prod(shape) != x.size:
        raise cannot_reshape(x, shape, ": the sizes differ")
    # A tape may be asked for the gradient by `x`, so nothing may pass it by.
    if x.op is RESHAPE:
        x = with_mask(x, None) if getattr(trace.active(), "tapes", None) else unreshaped(x)
    return x if x.shape == tuple(shape) else Tensor(RESHAPE, [x], shape, x.dtype)


def unreshaped(x: Tensor) -> Tensor:
    """The tensor that `x` is a reshape of, or else `x`."""
    while x.op is RESHAPE:
        x = x.inputs[0]
    return x


def unmoved(x: Tensor) -> Tensor:
    """As `unreshaped`, also through copies and changes of type."""
    while x.op.name == "reshape":
        x = x.inputs[0]
    return x


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` with another padding mask. `x` itself may be in use elsewhere, so it keeps its own."""
    if x.mask is not mask:
        x = Tensor(RESHAPE, [x], x.shape, x.dtype)
        x.mask = mask
    return x


def stop_gradient(x: Tensor) -> Tensor:
    return Tensor(STOP_GRADIENT, [x], x.shape, x.dtype)


def inverse_order(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"{tuple(order)} is not an order of the axes of shape {x.shape}.")
    if list(order) == sorted(order):
        return x
    return Tensor(TRANSPOSE, [x], (x.shape[axis] for axis in order), x.dtype, order=tuple(order))


@functools.lru_cache(4096)
def broadcast_shape(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(set(sizes) - {1}) > 1:
            raise ShapeError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast together.")
        result.append(max(sizes))
    return tuple(reversed(result))


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if broadcast_shape(x.shape, shape) != shape:
        raise ShapeError(f"Cannot broadcast shape {x.shape} to {shape}.")
    return x if x.shape == shape else Tensor(BROADCAST, [x], shape, x.dtype)


def full(shape: Shape, value: float) -> Tensor:
    return broadcast(constant(float(value)), shape)


def _require_inside(part: Shape, whole: Shape, starts: Shape, steps: Shape) -> None:
    for size, limit, start, step in zip(part, whole, starts, steps, strict=True):
        if start < 0 or step < 1 or start + (size - 1) * step >= limit:
            raise ShapeError(f"A part of shape {part} at {starts} does not fit inside shape {whole}.")


def slice_(x: Tensor, shape: Shape, starts: Shape, steps: Shape) -> Tensor:
    _require_inside(shape, x.shape, starts, steps)
    if shape == x.shape and not trace.is_compared():
        return x
    return Tensor(SLICE, [x], shape, x.dtype, starts=starts, steps=steps)


def embed(x: Tensor, shape: Shape, starts: Shape, steps: Shape, fill: float = 0.0) -> Tensor:
    """The inverse of `slice_`: `x` inside a larger tensor of `fill`."""
    _require_inside(x.shape, shape, starts, steps)
    is_whole = x.dtype == INT and -(2**31) <= fill < 2**31 and fill == int(fill)
    dtype = x.dtype if is_whole or not fill else FLOAT
    if shape == x.shape and not trace.is_compared():
        return x
    return Tensor(EMBED, [x], shape, dtype, starts=starts, steps=steps, fill=fill)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({(x.ndim, resized(x.shape, axis, 1)) for x in parts}) > 1:
        shapes = " and ".join(str(x.shape) for x in parts)
        raise ShapeError(f"Shapes {shapes} must be equal except on axis {axis} to be joined.")
    shape = resized(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    parts = alike(*parts)
    return parts[0] if len(parts) == 1 else Tensor(CONCAT, parts, shape, common(*(x.dtype for x in parts)), axis=axis)


def _split_gradient(node: Tensor, gs: list[Tensor | None]) -> list[Tensor]:
    shapes = node.attrs["shapes"]
    parts = [full(shape, 0) if g is None else g for g, shape in zip(gs, shapes, strict=True)]
    return [concat(parts, node.attrs["axis"])]


SPLIT = Op("split", _split_gradient, _unless_resized)


def split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Unlike many slices, this has a gradient whose cost is linear in the number of parts."""
    if sum(sizes) != x.shape[axis]:
        raise ShapeError(f"Cannot split axis {axis} of shape {x.shape} into sizes {tuple(sizes)}.")
    return several(SPLIT, [x], [resized(x.shape, axis, size) for size in sizes], x.dtype, axis=axis)


class Window(NamedTuple):
    """A sliding window over the two middle axes of (batch, height, width, channels)."""

    size: Shape
    strides: Shape
    dilation: Shape = (1, 1)

    @property
    def extent(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def positions(self, image: Shape) -> Shape:
        if any(n < k for n, k in zip(image, self.extent, strict=True)):
            raise ShapeError(f"A window of size {self.extent} is larger than its input of size {image}.")
        return tuple((n - k) // s + 1 for n, k, s in zip(image, self.extent, self.strides, strict=True))


def _fold_axes(y: Tensor, _: int, axis: int) -> int | None:
    """Windows that tile an axis of the image only make each place longer."""
    window, (_, *counts) = y.attrs["window"], y.inputs[0].shape
    tiles = axis in (1, 2) and window.extent[axis - 1] == window.strides[axis - 1] == y.shape[axis] / counts[axis - 1]
    return axis if tiles else {0: 0, 5: 3}.get(axis)


FOLD = Op("fold", lambda y, g: [windows(g, y.attrs["window"])], _fold_axes)


def windows(x: Tensor, window: Window) -> Tensor:
    """(batch, H, W, C) to (batch, rows, columns, window height, window width, C)."""
    batch, *image, channels = x.shape
    shape = (batch, *window.positions(tuple(image)), *window.size, channels)
    return Tensor(WINDOWS, [x], shape, window=window)


def fold(patches: Tensor, shape: Shape, window: Window) -> Tensor:
    """The transpose of `windows`: each patch is added back where it came from."""
    return Tensor(FOLD, [patches], shape, window=window)


WINDOWS: Op = Op(
    "windows",
    lambda y, g: [fold(g, y.inputs[0].shape, y.attrs["window"])],
    lambda y, number, axis: 5 if axis == 3 else _unless_resized(y, number, axis),
)


# Elementwise


@composite
def activation_gradient(name: str, y: Tensor, g: Tensor) -> Tensor:
    """The gradient through relu, tanh or sigmoid, from its output `y`."""
    if name == "relu":
        # Behind a square root, g is infinite just where the slope is 0.
        return binary("multiply", unary("finite", g), unary("step", y))
    return binary("multiply", g, 1 - y * y if name == "tanh" else y * (1 - y))


def erf(x: Tensor) -> Tensor:
    """Abramowitz and Stegun 7.1.26: within 1.5e-7."""
    sign = 1 - 2 * unary("step", -x)
    t = 1 / (1 + 0.3275911 * sign * x)
    series = 1.061405429 * t
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return binary("multiply", sign, 1 - series * unary("exp", -x * x))


@composite
def gelu_slope(x: Tensor) -> Tensor:
    density = unary("exp", -0.5 * x * x) / math.sqrt(2 * math.pi)
    return binary("add", 0.5 + 0.5 * erf(x * math.sqrt(0.5)), x * density)


def _power_gradient(x: Tensor, y: Tensor, result: Tensor, g: Tensor) -> list[Tensor]:
    # At a base of 0 the slope is taken as 0 where it would be infinite, and a base below 0 has none by its exponent.
    is_flat = unary("step", unary("is_zero", y) + unary("is_zero", x) * (y < 1))
    slope = y * binary("power", select(is_flat, constant(1), x), y - 1) * (1 - is_flat)
    return [g * slope, g * result * unary("log", select(x > 0, x, constant(1)))]


_UNARY_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor | None]] = {
    # Infinities become the largest floats, which can be multiplied by 0.
    "finite": lambda x, y, g: g,
    "exp": lambda x, y, g: g * y,
    "expm1": lambda x, y, g: g * (y + 1),
    "log": lambda x, y, g: g / x,
    "sqrt": lambda x, y, g: 0.5 * g / y,
    "sin": lambda x, y, g: g * unary("cos", x),
    "cos": lambda x, y, g: -g * unary("sin", x),
    "abs": lambda x, y, g: g * unary("sign", x),
    "relu": lambda x, y, g: activation_gradient("relu", y, g),
    "tanh": lambda x, y, g: activation_gradient("tanh", y, g),
    "sigmoid": lambda x, y, g: activation_gradient("sigmoid", y, g),
    "softplus": lambda x, y, g: g * unary("sigmoid", x),
    "gelu": lambda x, y, g: g * gelu_slope(x),
}
_BINARY_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], list[Tensor]]] = {
    "add": lambda a, b, y, g: [g, g],
    "subtract": lambda a, b, y, g: [g, -g],
    "multiply": lambda a, b, y, g: [g * b, g * a],
    "divide": lambda a, b, y, g: [g / b, -(g / b) * y],
    "power": _power_gradient,
}

UNARY = Op("unary", lambda y, g: [_UNARY_GRADIENTS[y.kind](y.inputs[0], y, g)], elementwise)
STAIRCASE = Op("unary", None, elementwise)
AFFINE = Op("affine", lambda y, g: [affine(g, y.attrs["scale"], 0)], elementwise)
BINARY = Op("binary", lambda y, g: _BINARY_GRADIENTS[y.kind](y.inputs[0], y.inputs[1], y, g), elementwise)
#: `a - b` of integers as a float: perhaps rounded, but never wrapped, so its sign is right.
DIFFERENCE = Op("difference", None, elementwise)
SELECT = Op(
    "select",
    lambda y, g: [None, select(y.inputs[0], g, constant(0)), select(y.inputs[0], constant(0), g)],
    elementwise,
)


def unary(function: str, x: Tensor) -> Tensor:
    """A function above, or one with no slope: sign, floor, trunc, step (x > 0), is_zero."""
    dtype = BOOL if function in ("step", "is_zero") else FLOAT
    return Tensor(UNARY if function in _UNARY_GRADIENTS else STAIRCASE, [x], x.shape, dtype, function=function)


def affine(x: Tensor, scale: float, offset: float) -> Tensor:
    if x.dtype == INT and all(isinstance(n, numbers.Integral) and abs(int(n)) <= 2**31 for n in (scale, offset)):
        x = with_mask(x, None) if scale == 1 else binary("multiply", x, constant(int(scale)))
        return binary("add", x, constant(int(offset))) if offset else x
    if scale == 1 and offset == 0:
        return with_mask(x, None) if x.dtype == FLOAT else copy(x, FLOAT)
    return Tensor(AFFINE, [x], x.shape, scale=float(scale), offset=float(offset))


def binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    shape = a.shape if a.shape == b.shape else broadcast_shape(a.shape, b.shape)
    if function in ("divide", "power"):
        return Tensor(BINARY, [as_float(a), as_float(b)], shape, function=function)
    a, b = alike(a, b)
    return Tensor(BINARY, [a, b], shape, of_arithmetic(a.dtype, b.dtype), function=function)


def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` where the 0-or-1 `condition` is 1, else `b`. NaN on the other side does not leak."""
    a, b = alike(a, b)
    shape = broadcast_shape(condition.shape, a.shape, b.shape)
    return Tensor(SELECT, [condition, a, b], shape, common(a.dtype, b.dtype))


# Reductions keep their axes, with size 1.


def _max_gradient(y: Tensor, g: Tensor) -> list[Tensor]:
    (x,), axes = y.inputs, y.attrs["axes"]
    hits = 1 - unary("step", y - x)
    return [hits * (g / reduce_sum(hits, axes))]


SUM = Op("reduce", lambda y, g: [broadcast(g, y.inputs[0].shape)], _unless_resized)
MAX = Op("reduce", _max_gradient, _unless_resized)


def _reduce(op: Op, function: str, x: Tensor, axes: Shape) -> Tensor:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dtype = of_arithmetic(x.dtype) if op is SUM else x.dtype
    return x if shape == x.shape else Tensor(op, [x], shape, dtype, function=function, axes=axes)


def reduce_sum(x: Tensor, axes: Shape) -> Tensor:
    return _reduce(SUM, "sum", x, axes)


def reduce_max(x: Tensor, axes: Shape) -> Tensor:
    """Ties share the gradient."""
    return _reduce(MAX, "max", x, axes)


@composite
def larger(a: Tensor, b: Tensor) -> Tensor:
    """Elementwise. Ties share the gradient."""
    return larger_of(a, b)


@composite
def smaller(a: Tensor, b: Tensor) -> Tensor:
    return affine(larger_of(affine(a, -1, 0), affine(b, -1, 0)), -1, 0)


def larger_of(a: Tensor, b: Tensor) -> Tensor:
    """For any type."""
    shape = broadcast_shape(a.shape, b.shape)
    return reshape(reduce_max(concat([reshape(broadcast(x, shape), (1, *shape)) for x in (a, b)], 0), (0,)), shape)


@composite
def first_maximum(x: Tensor) -> Tensor:
    """The index of the first maximum on the last axis, or of the first NaN."""
    last, size = (x.ndim - 1,), x.shape[-1]
    if size > EXACT:
        raise ShapeError(f"argmax takes at most {EXACT:,} values, got {size:,}.")
    peak = reduce_max(x, last)
    has_number, is_number = (unary("step", unary("abs", one) + 1) for one in (peak, x))
    countdown = (has_number + 1 - is_number - unary("step", peak - x)) * np.arange(size, 0, -1)
    return copy(affine(reduce_max(countdown, last), -1, size), INT, bound=size)


@composite
def softmax_gradient(y: Tensor, g: Tensor) -> Tensor:
    return binary("multiply", y, g - reduce_sum(g * y, (y.ndim - 1,)))


SOFTMAX = Op("softmax", lambda y, g: [softmax_gradient(y, g)], lambda y, _, axis: axis if axis < y.ndim - 1 else None)


def softmax(x: Tensor) -> Tensor:
    """Over the last axis."""
    return Tensor(SOFTMAX, [x], x.shape)


# Matrices


def swap_last(x: Tensor) -> Tensor:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


MATMUL = Op(
    "matmul",
    lambda y, g: [matmul(g, swap_last(y.inputs[1])), matmul(swap_last(y.inputs[0]), g)],
    lambda y, number, axis: None if axis == y.ndim - 1 - number else axis,
)
GATHER = Op(
    "gather",
    lambda y, g: [scatter_add(g, y.inputs[1], y.inputs[0].shape[0]), None],
    lambda y, number, axis: axis if number or axis else None,
)
SCATTER_ADD = Op("scatter_add", lambda y, g: [gather(g, y.inputs[1]), None], lambda y, _, axis: axis or None)
PUT_ROWS = Op("put_rows", None, lambda y, _, axis: axis or None)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(..., m, k) times (..., k, n), with equal leading axes."""
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    return Tensor(MATMUL, [a, b], (*a.shape[:-1], b.shape[-1]))


def gather(table: Tensor, indices: Tensor) -> Tensor:
    """Rows of a matrix, by a vector of indices. The backend clamps them into range."""
    count, width = table.shape
    if count <= EXACT:
        return Tensor(GATHER, [table, indices], (indices.size, width), table.dtype)
    # Backends hold an index in a float, so a longer table is read in parts.
    first, rest = split(table, [EXACT, count - EXACT], 0)
    return select(reshape(indices < EXACT, (indices.size, 1)), gather(first, indices), gather(rest, indices - EXACT))


def scatter_add(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """The transpose of `gather`."""
    return Tensor(SCATTER_ADD, [rows, indices], (count, rows.shape[1]))


def put_rows(table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """`table` with some rows replaced: in place when assigned back to a variable. No gradient."""
    if rows.shape != (indices.size, table.shape[1]):
        raise ShapeError(f"Cannot put rows of shape {rows.shape} at {indices.size} places in {table.shape}.")
    return Tensor(PUT_ROWS, [table, indices, rows], table.shape)
