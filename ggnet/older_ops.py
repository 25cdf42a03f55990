"""The functions of `tensorflow.keras.backend`, which most older losses and metrics are written in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet import activations, ops, random
from ggnet.base import checks
from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph.shaping import axis_of

#: Those that `gg.ops` has, with the same arguments and meaning.
_SAME = (
    "abs all any binary_crossentropy cast categorical_crossentropy cos dot dtype elu equal exp greater greater_equal "
    "less less_equal log max maximum mean min minimum ndim not_equal one_hot ones ones_like prod reshape round shape "
    "sigmoid sign sin softmax softplus softsign sparse_categorical_crossentropy square squeeze stack std "
    "stop_gradient sum tanh transpose var zeros zeros_like"
).split()
_OF_RANDOM = {"random_normal": "normal", "random_uniform": "uniform", "truncated_normal": "truncated_normal"}

__all__ = [
    "arange", "argmax", "argmin", "batch_dot", "batch_flatten", "bias_add", "cast_to_floatx", "clip", "concatenate",
    "constant", "count_params", "cumprod", "cumsum", "eval", "expand_dims", "flatten", "gather", "get_value",
    "hard_sigmoid", "int_shape", "l2_normalize", "permute_dimensions", "pow", "relu", "repeat", "repeat_elements",
    "reverse", "set_value", "sqrt", "switch", "tile",
]  # fmt: skip
__all__ += [*_SAME, *_OF_RANDOM]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(random, _OF_RANDOM[name]) if name in _OF_RANDOM else getattr(ops, name)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = "int32") -> Any:
    """`ops.arange(start, stop, step)`, which is int32 here unless `dtype` says otherwise."""
    return ops.cast(ops.arange(*((0, start) if stop is None else (start, stop)), step), dtype)


def argmax(x: Any, axis: int = -1) -> Any:
    """The index of the first maximum of `x` along `axis`, which is the last by default."""
    return ops.argmax(x, axis)


def argmin(x: Any, axis: int = -1) -> Any:
    """The index of the first minimum of `x` along `axis`, which is the last by default."""
    return ops.argmin(x, axis)


def batch_dot(x: Any, y: Any, axes: Any = None) -> Any:
    """For each row of the batch, the sum of products along one axis of `x` and one of `y`.

    `axes` names the two, or is one number for both. None means the last of `x`, and the last but one of `y`, or its
    last if it is a matrix. Two matrices give (batch, 1).
    """
    ranks = ops.ndim(x), ops.ndim(y)
    axes = (-1, max(1, ranks[1] - 2)) if axes is None else axes
    pair = checks.checked("batch_dot", "axes", axes, checks.per_axis(2, checks.integer()))
    summed = [axis_of(axis, rank) for axis, rank in zip(pair, ranks, strict=True)]
    if 0 in summed:
        raise ShapeError(f"batch_dot cannot sum along the batch: got the axes {pair} for the ranks {ranks}.")
    left, right = "cdefgh"[: ranks[0] - 2], "ijklmn"[: ranks[1] - 2]
    terms = [f"b{free[: axis - 1]}s{free[axis - 1 :]}" for free, axis in zip((left, right), summed, strict=True)]
    product = ops.einsum(f"{','.join(terms)}->b{left}{right}", x, y)
    return product if left or right else ops.expand_dims(product, 1)


def batch_flatten(x: Any) -> Any:
    """Each row of `x` as a vector: (batch, ...) becomes (batch, values)."""
    return ops.reshape(x, (-1, math.prod(ops.shape(x)[1:])))


def bias_add(x: Any, bias: Any, data_format: str | None = None) -> Any:
    """`x + bias`, for channels that come last. `data_format` must be None or "channels_last"."""
    checks.checked("bias_add", "data_format", data_format, checks.one_of(None, "channels_last"))
    return ops.add(x, bias)


def cast_to_floatx(x: Any) -> Any:
    """`x` as float32."""
    return ops.cast(x, "float32")


def clip(x: Any, min_value: Any, max_value: Any) -> Any:
    """`x` limited to the range from `min_value` to `max_value`, each of which may be None."""
    return ops.clip(x, -math.inf if min_value is None else min_value, math.inf if max_value is None else max_value)


def concatenate(tensors: Sequence[Any], axis: int = -1) -> Any:
    """The `tensors` joined along `axis`, which is the last by default."""
    return ops.concatenate(tensors, axis)


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = None) -> Any:
    """A tensor of `value`, which fills `shape` or is reshaped to it.

    It is float32 unless `dtype` says otherwise. `name` changes nothing.
    """
    x = ops.convert_to_tensor(value, dtype or "float32")
    return x if shape is None else (ops.reshape if ops.ndim(x) else ops.broadcast_to)(x, shape)


def count_params(x: Any) -> int:
    """The number of values of the weight `x`."""
    return math.prod(ops.shape(x))


def cumprod(x: Any, axis: int = 0) -> Any:
    """The running products of `x` along `axis`, which is the first by default."""
    return ops.cumprod(x, axis)


def cumsum(x: Any, axis: int = 0) -> Any:
    """The running sums of `x` along `axis`, which is the first by default."""
    return ops.cumsum(x, axis)


def expand_dims(x: Any, axis: int = -1) -> Any:
    """`x` with a new axis of size 1 at `axis`, which is the last by default."""
    return ops.expand_dims(x, axis)


def flatten(x: Any) -> Any:
    """All of `x` as one vector."""
    return ops.reshape(x, (-1,))


def gather(reference: Any, indices: Any) -> Any:
    """The rows of `reference` at `indices`."""
    return ops.take(reference, indices, axis=0)


def get_value(x: Any) -> Any:
    """The values of `x` in NumPy. It is a tensor, a weight or a learning rate."""
    return ops.convert_to_numpy(x)[()]


eval = get_value


def hard_sigmoid(x: Any) -> Any:
    """`0.2 * x + 0.5`, limited to the range from 0 to 1, as in Keras 2. The slope of `ops.hard_sigmoid` is 1/6."""
    return ops.clip(ops.multiply(x, 0.2) + 0.5, 0.0, 1.0)


def int_shape(x: Any) -> tuple[Any, ...]:
    """The shape of `x`."""
    return tuple(ops.shape(x))


def l2_normalize(x: Any, axis: Any = None) -> Any:
    """`x` divided by its length along `axis`, or by that of all its values."""
    return ops.multiply(x, ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis, keepdims=True), 1e-12)))


def permute_dimensions(x: Any, pattern: Sequence[int]) -> Any:
    """`x` with its axes in the order of `pattern`."""
    return ops.transpose(x, pattern)


def pow(x: Any, a: Any) -> Any:
    """`x` to the power `a`."""
    return ops.power(x, a)


def relu(x: Any, alpha: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Any:
    """`activations.relu(x, alpha, max_value, threshold)`, whose `negative_slope` is `alpha` here."""
    return activations.relu(x, alpha, max_value, threshold)


def repeat(x: Any, n: int) -> Any:
    """Each row of `x`, `n` times along a new second axis."""
    return ops.repeat(ops.expand_dims(x, 1), n, 1)


def repeat_elements(x: Any, rep: int, axis: int) -> Any:
    """Each value of `x`, `rep` times along `axis`."""
    return ops.repeat(x, rep, axis)


def reverse(x: Any, axes: Any) -> Any:
    """`x` backwards along `axes`, which is one axis or several."""
    return ops.flip(x, axes)


def set_value(x: Any, value: Any) -> None:
    """Assign `value` to `x`, which is a weight or a learning rate."""
    if not hasattr(x, "assign"):
        raise ArgumentTypeError(f"set_value: `x` must be a weight or a learning rate, got {x!r:.100}.")
    x.assign(np.asarray(value)[()])


def sqrt(x: Any) -> Any:
    """The square root of `x`, which is 0 for negative values."""
    return ops.sqrt(ops.where(ops.less(x, 0.0), 0.0, x))


def switch(condition: Any, then_expression: Any, else_expression: Any) -> Any:
    """`then_expression` where `condition` holds, else `else_expression`.

    Each is a value, or a function without arguments that gives one. The condition's axes are their first ones.
    """
    then, other = (one() if callable(one) else one for one in (then_expression, else_expression))
    for _ in range(ops.ndim(then) - ops.ndim(condition)):
        condition = ops.expand_dims(condition, -1)
    return ops.where(ops.cast(condition, "bool"), then, other)


def tile(x: Any, n: Any) -> Any:
    """`x` repeated whole, `n` times along each axis."""
    return ops.tile(x, n)
