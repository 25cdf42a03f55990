"""Whether a graph treats every place on one axis alike and by itself: each row of a batch, or each frame."""

import math
from collections.abc import Sequence

from ggnet.graph.tensor import Shape, Tensor, ancestors

_ELEMENTWISE = "broadcast", "unary", "affine", "binary", "select"


class _Mixed(Exception):
    pass


def keeps_apart(inputs: Sequence[Tensor], outputs: Sequence[Tensor], axis: int, times: int = 1) -> bool:
    """Each place becomes `times` in a row. `axis` must have one size in all `inputs`, which no other axis has."""
    size = inputs[0].shape[axis]
    # Reshapes fold the axis into others, so what is followed is its stride, which they keep.
    strides = {x: math.prod(x.shape[axis + 1 :]) for x in inputs}
    try:
        for y in ancestors(outputs):
            if y not in strides and (stride := _stride(y, strides, size)):
                strides[y] = stride
    except _Mixed:
        return False
    return all(
        y.shape[axis : axis + 1] == (times * size,) and strides.get(y) == times * math.prod(y.shape[axis + 1 :])
        for y in outputs
    )


def _stride(y: Tensor, strides: dict[Tensor, int], size: int) -> int | None:
    name = y.op.name
    if name in ("reshape", "split"):
        return strides.get(y.inputs[0])
    operands = y.inputs[0].inputs if name == "output" else y.inputs
    found = set()
    for number, x in enumerate(operands):
        if x in strides:
            axis, within = _place(x.shape, strides[x], size)
            new = _new_axis(y, number, x, axis)
            if y.shape[new] != x.shape[axis]:
                raise _Mixed
            found.add((new, within))
    if not found:
        # The same value at every place.
        is_spread = name == "broadcast" and size in y.shape
        return math.prod(y.shape[y.shape.index(size) + 1 :]) if is_spread else None
    axis, within = found.pop()
    if found or any(x not in strides and _varies(y, x, axis) for x in operands):
        raise _Mixed
    return within * math.prod(y.shape[axis + 1 :])


def _place(shape: Shape, stride: int, size: int) -> tuple[int, int]:
    """The axis of `shape` that holds the followed one, and the stride inside it."""
    for axis, length in enumerate(shape):
        within, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if within and not rest and length % (within * size) == 0:
            return axis, within
    raise _Mixed


def _new_axis(y: Tensor, number: int, x: Tensor, axis: int) -> int:
    name = y.op.name
    is_consumed = {
        "softmax": axis == x.ndim - 1,
        "linear": axis >= y.ndim - 1,
        "matmul": axis == x.ndim - 1 - number,
        "gather": (number, axis) == (0, 0),
        "windows": axis > 0,
        "fold": axis > 0,
    }
    if is_consumed.get(name):
        raise _Mixed
    if name == "transpose":
        return int(y.attrs["order"].index(axis))
    return axis + y.ndim - x.ndim if name in _ELEMENTWISE else axis


def _varies(y: Tensor, x: Tensor, axis: int) -> bool:
    """Whether `x`, which does not follow the axis, gives `y` a different value at each place on it."""
    if y.op.name in _ELEMENTWISE:
        return ((1,) * (y.ndim - x.ndim) + x.shape)[axis] > 1
    return y.op.name == "concat" or (y.op.name == "matmul" and axis < y.ndim - 2)
