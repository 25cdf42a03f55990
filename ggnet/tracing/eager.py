"""Keras's ops whose result is no tensor, or has a shape that depends on values. NumPy computes these."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet.base import checks, tree
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph import control, trace
from ggnet.graph.dtypes import INT
from ggnet.graph.operators import Operators
from ggnet.graph.shaping import axis_of, require_room
from ggnet.graph.tensor import Array, Tensor, as_tensor, value_of
from ggnet.tracing.results import Result

__all__ = [
    "bincount", "convert_to_numpy", "dtype", "is_tensor", "ndim", "nonzero", "shape", "size", "unique", "while_loop",
]  # fmt: skip


def shape(x: Any) -> tuple[Any, ...]:
    """The shape of `x`. Inside `call`, every size is a number."""
    return tuple(x.shape if hasattr(x, "shape") else as_tensor(x).shape)


def ndim(x: Any) -> int:
    """The number of axes of `x`."""
    return len(shape(x))


def size(x: Any) -> int | None:
    """The number of values of `x`; None for a symbolic tensor with a free size."""
    return None if None in shape(x) else int(np.prod(shape(x)))


def dtype(x: Any) -> str:
    """The name of the type of `x`."""
    return str(x.dtype if isinstance(x, Operators) else convert_to_numpy(x).dtype)


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor of a trace or a model, a variable, or what an op has returned."""
    return isinstance(x, Operators | Result)


def convert_to_numpy(x: Any) -> Array:
    """The values of `x` as a plain array of its own, with the bool or int32 type that it has in Keras."""
    return np.array(tree.transform(lambda leaf: leaf.numpy() if is_tensor(leaf) else leaf, x))


def _values(owner: str, x: Any) -> Array:
    if isinstance(x, Operators) and (trace.is_active() or not isinstance(x, Tensor)):
        return value_of(x, f"The shape of the result of {owner} depends on values. Call it on arrays")
    return convert_to_numpy(x)


def _result(array: Array, whole: bool = False) -> Any:
    return array.astype(INT if whole else array.dtype).view(Result)


def nonzero(x: Any) -> tuple[Any, ...]:
    """A tuple with, for each axis, the int32 indices of the values of `x` that are not 0.

    Its shape depends on values, so it raises for a tensor that is computed from inputs or weights. In a trace, use
    `where(condition, x, 0)`.
    """
    return tuple(_result(places, True) for places in np.nonzero(np.atleast_1d(_values("nonzero", x))))


def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Any:
    """How often each whole number occurs. It needs values: in a trace, use `segment_sum`.

    Args:
        x: A vector of whole numbers from 0 on, or a matrix whose rows are counted apart.
        weights: In the shape of `x`: what each occurrence adds. None means 1.
        minlength: The least number of counts.
        sparse: Must be False.
    """
    checks.checked("bincount", "sparse", sparse, checks.one_of(False))
    ids = _values("bincount", x)
    shares = np.ones(ids.shape, INT) if weights is None else _values("bincount", weights)
    if ids.ndim not in (1, 2) or shares.shape != ids.shape:
        raise ShapeError(f"bincount needs a vector or a matrix, and weights alike. Got {ids.shape} and {shares.shape}.")
    if not ((ids >= 0) & (ids < 2**31) & (ids == np.floor(ids))).all():
        raise ArgumentError("bincount: `x` must hold whole numbers from 0 on that int32 can hold.")
    length = max(checks.checked("bincount", "minlength", minlength, checks.natural), int(ids.max(initial=-1.0)) + 1)
    require_room([length], "bincount")
    totals = np.zeros((*ids.shape[:-1], length), INT if shares.dtype.kind in "biu" else np.float32)
    np.add.at(totals, (*np.indices(ids.shape)[:-1], ids.astype(int)), shares)
    return _result(totals)


def unique(
    x: Any,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """The distinct values or slices, sorted. It raises for a tensor that is computed from inputs or weights.

    Args:
        x: The values.
        sorted: Changes nothing.
        return_index: Whether to give where each first occurs, too.
        return_inverse: Whether to give the place among them of each entry of `x`, too.
        return_counts: Whether to give how often each occurs, too.
        axis: The axis whose slices are compared. None compares single values.
        size: If given, they are cut or padded to so many.
        fill_value: What pads them. None means the first.

    Returns:
        The values alone, or a tuple of them and what was asked for, in that order.
    """
    values = _values("unique", x)
    axis = axis if axis is None else axis_of(axis, values.ndim)
    found, index, inverse, counts = np.unique(values, True, True, True, axis, equal_nan=False)
    if (size := checks.checked("unique", "size", size, checks.optional(checks.count))) is not None:
        require_room([size], "unique")
        is_real = np.arange(size) < len(index)
        places = np.arange(size) * is_real
        found, index, counts = found.take(places, axis), index[places], counts[places] * is_real
        if fill_value is not None:
            np.moveaxis(found, axis or 0, 0)[~is_real] = fill_value
    wanted = zip((index, inverse, counts), (return_index, return_inverse, return_counts), strict=True)
    extras = [_result(array, True) for array, is_wanted in wanted if is_wanted]
    return (_result(found), *extras) if extras else _result(found)


def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any, maximum_iterations: int | None = None
) -> Any:
    """`loop_vars = body(*loop_vars)` for as long as `cond(*loop_vars)` holds. Gives the last `loop_vars`.

    They are one value, or a tuple of several. It stops after `maximum_iterations` steps. A trace needs that number,
    since its program holds every step and computes them all.

    Example:
        >>> float(ops.while_loop(lambda x: x < 10, lambda x: x * 2, 1.0, maximum_iterations=8))
        16.0
    """
    for name, function in {"cond": cond, "body": body}.items():
        checks.checked("while_loop", name, function, checks.function)
    most = checks.checked("while_loop", "maximum_iterations", maximum_iterations, checks.optional(checks.natural))
    is_many = isinstance(loop_vars, list | tuple)
    values = tuple(loop_vars) if is_many else (loop_vars,)

    def step(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(body(*values)) if is_many else (body(*values),)

    if not trace.is_active():
        steps = 0
        while steps != most and cond(*values):
            values, steps = step(values), steps + 1
    elif most is None:
        raise ArgumentTypeError(f"In a trace, while_loop needs `maximum_iterations`.{users_line()}")
    else:
        values = control.fori_loop(
            0, most, lambda _, old: control.cond(cond(*old), lambda: step(old), lambda: old), values
        )
    return values if is_many else values[0]
