"""New tensors: ranges, grids, triangles and windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import INT, held_as
from ggnet.graph.library.pointwise import floats
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Array, Tensor, as_tensor, exact, settled

__all__ = [
    "array", "bartlett", "blackman", "empty", "empty_like", "eye", "full_like", "geomspace", "hamming", "hanning",
    "identity", "kaiser", "linspace", "logspace", "meshgrid", "tri", "tril", "triu", "vander",
]  # fmt: skip


def array(x: Any, dtype: Any = None) -> Tensor:
    """`x` as a tensor of the type `dtype`. With None, integers are int32 and floats are float32."""
    return exact(as_tensor(x)) if dtype is None else f.cast(x, dtype)


def empty(shape: Sequence[int], dtype: Any = None) -> Tensor:
    """A tensor of this `shape` and `dtype` whose values do not matter. They are 0."""
    return f.zeros(shape, dtype)


def empty_like(x: Any, dtype: Any = None) -> Tensor:
    """`empty` in the shape of `x`, and in its type unless `dtype` is given."""
    return f.zeros_like(x, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """`fill_value` in the shape of `x`, and in its type unless `dtype` is given."""
    x = as_tensor(x)
    return f.full(x.shape, fill_value, dtype or x.dtype)


def _above_diagonal(owner: str, rows: int, columns: int | None, k: int) -> Tensor:
    """For each place of a matrix, how far it lies above the diagonal `k`."""
    rows = checks.checked(owner, "N", rows, checks.count)
    columns = checks.checked(owner, "M", columns, checks.optional(checks.count)) or rows
    return f.subtract(f.arange(columns) - checks.checked(owner, "k", k, checks.integer()), f.arange(rows)[:, None])


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """A matrix of `N` rows and `M` columns with ones on the diagonal `k`, and zeros elsewhere.

    Without `M` it is square. A positive `k` lies above the main diagonal. `dtype` is its type, and None means float32.
    """
    return f.cast(f.equal(_above_diagonal("eye", N, M, k), 0), dtype)


def identity(n: int, dtype: Any = None) -> Tensor:
    """The identity matrix of `n` rows. `dtype` is its type, and None means float32."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """As `eye(N, M, k, dtype)`, with ones below the diagonal `k` too."""
    return f.cast(_above_diagonal("tri", N, M, k) < 1, dtype)


def _triangle(owner: str, x: Any, k: int, side: int) -> Tensor:
    if (x := as_tensor(x)).ndim < 2:
        raise ShapeError(f"{owner} needs matrices, got the shape {x.shape}.")
    return f.where(side * _above_diagonal(owner, x.shape[-2], x.shape[-1], k) < 1, x, f.zeros((), x.dtype))


def tril(x: Any, k: int = 0) -> Tensor:
    """The matrices in `x` with zeros above the diagonal `k`. A positive `k` lies above the main one."""
    return _triangle("tril", x, k, 1)


def triu(x: Any, k: int = 0) -> Tensor:
    """The matrices in `x` with zeros below the diagonal `k`. A positive `k` lies above the main one."""
    return _triangle("triu", x, k, -1)


def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    """Evenly spaced values.

    Args:
        start: The first value. With tensors as the ends, each pair of them gets its own values.
        stop: The other end.
        num: How many values.
        endpoint: Whether `stop` is the last value, or lies one step behind it.
        retstep: Whether to give a pair of the values and their distance.
        dtype: Their type. None means float32, and integers are rounded down.
        axis: Where the new axis lies in the result.

    Example:
        >>> ops.linspace(0, 1, 5).tolist()
        [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    require_room([num := checks.checked("linspace", "num", num, checks.count)], "linspace")
    gaps = num - checks.checked("linspace", "endpoint", endpoint, checks.flag)
    shares = np.arange(num) / max(gaps, 1)
    if all(isinstance(x, int | float) for x in (start, stop)):
        values = as_tensor(np.linspace(start, stop, num, bool(endpoint)))
    else:
        values = floats(start)[..., None] * (1 - shares) + floats(stop)[..., None] * shares
    values = f.cast(f.moveaxis(f.floor(values) if held_as(dtype) == INT else values, -1, axis), dtype)
    return (values, (floats(stop) - floats(start)) / (gaps or math.nan)) if retstep else values


def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10, dtype: Any = None, axis: int = 0
) -> Tensor:
    """`base` to the powers `linspace(start, stop, num, endpoint, axis=axis)`, cast to `dtype`."""
    return f.cast(f.power(base, linspace(start, stop, num, endpoint, axis=axis)), dtype)


def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Tensor:
    """`num` values from `start` to `stop`, each the same multiple of the one before.

    `endpoint`, `dtype` and `axis` are as in `linspace`, but integers are rounded towards 0.
    """
    growth = f.power(f.divide(stop, start)[..., None], linspace(0, 1, num, endpoint))
    return f.cast(f.moveaxis(floats(start)[..., None] * growth, -1, axis), dtype)


def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    """A list of grids: each of the vectors `x`, repeated over the axes of the others.

    With the `indexing` "ij", the axes are in the order of the vectors. With "xy", the first two are exchanged.
    """
    is_swapped = checks.checked("meshgrid", "indexing", indexing, checks.one_of("xy", "ij")) == "xy" and len(x) > 1
    shape = tuple(as_tensor(one).size for one in x)
    grids = [p.broadcast(f.reshape(one, p.resized((1,) * len(x), axis, -1)), shape) for axis, one in enumerate(x)]
    return [f.swapaxes(grid, 0, 1) for grid in grids] if is_swapped else grids


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    """A column for each of the first `N` powers of the vector `x`: falling to the power 0, or `increasing` from it.

    `N` may be up to 128. None means the length of `x`.
    """
    if (x := as_tensor(x)).ndim != 1:
        raise ShapeError(f"vander needs a vector, got the shape {x.shape}.")
    count = checks.checked("vander", "N", x.size if N is None else N, checks.integer(1, 128))
    return f.stack([f.power(x, n) for n in range(count)[:: 1 if increasing else -1]], 1)


def _window(function: Callable[..., Array], length: Any, *arguments: float) -> Tensor:
    require_room([length := checks.checked(function.__name__, "x", settled(length), checks.count)], "A window")
    return as_tensor(function(length, *arguments))


def bartlett(x: int) -> Tensor:
    """The triangular window of length `x`."""
    return _window(np.bartlett, x)


def blackman(x: int) -> Tensor:
    """The Blackman window of length `x`."""
    return _window(np.blackman, x)


def hamming(x: int) -> Tensor:
    """The symmetric Hamming window of length `x`."""
    return _window(np.hamming, x)


def hanning(x: int) -> Tensor:
    """The symmetric Hann window of length `x`."""
    return _window(np.hanning, x)


def kaiser(x: int, beta: float) -> Tensor:
    """The Kaiser window of length `x`. The larger `beta`, the narrower it is."""
    return _window(np.kaiser, x, checks.checked("kaiser", "beta", beta, checks.number()))
