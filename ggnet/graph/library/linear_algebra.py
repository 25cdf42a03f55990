"""Norms, factors and solutions of small matrices. A program holds one step for each column."""

import math
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.library.arranging import diagonal
from ggnet.graph.library.making import eye, tril, triu
from ggnet.graph.library.pointwise import floats
from ggnet.graph.library.summaries import prod
from ggnet.graph.shaping import Axes, axes_of
from ggnet.graph.tensor import Tensor

__all__ = [
    "cholesky", "cholesky_inverse", "det", "inv", "logdet", "lu_factor", "norm", "qr", "slogdet", "solve",
    "solve_triangular",
]  # fmt: skip

_MOST_STEPS = 512


def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The norm of vectors or of matrices.

    Args:
        x: The values.
        ord: None is the root of the sum of squares, over any axes. A vector also takes any number, `inf` or `-inf`. A
            matrix takes "fro", 1, -1, `inf` or `-inf`, but none that needs singular values: 2, -2 or "nuc".
        axis: One axis for vectors, two for matrices, or None for all.
        keepdims: Whether those axes stay, with size 1.
    """
    x = floats(x)
    axes = axes_of(axis, x.ndim)
    ends = {math.inf: f.max, -math.inf: f.min}

    if not (ord is None or isinstance(ord, str) or (np.isscalar(ord) and ord in ends)):
        ord = checks.checked("norm", "ord", ord, checks.number())
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        result = f.sqrt(f.sum(x * x, axes, True))
    elif len(axes) == 1 and ord in ends:
        result = ends[ord](f.abs(x), axes, True)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = f.sum(f.abs(x) ** ord, axes, True) ** (1 / ord) if ord else f.sum(x != 0, axes, True)
    elif len(axes) == 2 and ord in (1, -1, *ends):
        summed, other = axes if abs(ord) == 1 else axes[::-1]
        result = ends[ord * math.inf](f.sum(f.abs(x), summed, True), other, True)
    else:
        raise ArgumentError(
            f"norm: ord={ord!r} is not supported for {len(axes)} axes. A vector takes any number, and a matrix 'fro', "
            "1, -1, inf or -inf."
        )
    return f.squeeze(result, () if checks.checked("norm", "keepdims", keepdims, checks.flag) else axes)


def _matrices(owner: str, x: Any, square: bool = True) -> Tensor:
    shape = (matrices := floats(x)).shape
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        raise ShapeError(f"{owner} needs {'square ' * square}matrices, got the shape {shape}.")
    if min(shape[-2:]) > _MOST_STEPS:
        raise ShapeError(f"{owner} takes matrices of up to {_MOST_STEPS} rows or columns, got {shape}. Use NumPy.")
    return matrices


def _eliminated(x: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Gauss's elimination of the first columns: L below U, and the row that each row was exchanged with."""
    rows, columns, pivots = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1]), []
    for k in range(steps):
        pivots.append(f.argmax(f.where(rows < k, -1.0, f.abs(x[..., k : k + 1])), -2, True))
        is_pivot = f.equal(pivots[-1], rows)
        row = f.sum(x * is_pivot, -2, True)
        x = f.where(rows == k, row, f.where(is_pivot, x[..., k : k + 1, :], x))
        factors = f.divide_no_nan(x[..., k : k + 1], row[..., k : k + 1]) * (rows > k)
        x = f.where((rows > k) & (columns == k), factors, x - factors * (row * (columns > k)))
    return x, f.concatenate(pivots, -1)[..., 0, :]


def lu_factor(x: Any) -> tuple[Tensor, Tensor]:
    """The LU factors of each matrix in `x`, for up to 512 rows or columns.

    Returns:
        L, without its diagonal of ones, and U in one matrix; and the row that each row was exchanged with.
    """
    x = _matrices("lu_factor", x, square=False)
    return _eliminated(x, min(x.shape[-2:]))


def _signed_pivots(owner: str, x: Any) -> Tensor:
    """Numbers whose product is the determinant."""
    factors, pivots = lu_factor(_matrices(owner, x))
    return f.multiply(diagonal(factors, 0, -2, -1), 2 * f.equal(pivots, np.arange(pivots.shape[-1])) - 1)


def det(x: Any) -> Tensor:
    """The determinant of each square matrix in `x`, for up to 512 columns."""
    return prod(_signed_pivots("det", x), -1)


def slogdet(x: Any) -> tuple[Tensor, Tensor]:
    """The sign of `det(x)`, and the logarithm of its size, as a pair."""
    pivots = _signed_pivots("slogdet", x)
    return prod(f.sign(pivots), -1), f.sum(f.log(f.abs(pivots)), -1)


def logdet(x: Any) -> Tensor:
    """The logarithm of the size of `det(x)`."""
    return slogdet(x)[1]


def _system(owner: str, a: Any, b: Any) -> tuple[Tensor, Tensor, bool]:
    """Both as matrices with one batch, and whether `b` held vectors."""
    a, given = _matrices(owner, a), floats(b)
    is_vector = given.ndim == 1 or given.shape == a.shape[:-1]
    b = given[..., None] if is_vector else given
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{owner}: `b` of shape {given.shape} does not fit `a` of shape {a.shape}.")
    batch = p.broadcast_shape(a.shape[:-2], b.shape[:-2])
    return p.broadcast(a, batch + a.shape[-2:]), p.broadcast(b, batch + b.shape[-2:]), is_vector


def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    """As `solve(a, b)`, but only the upper triangle of `a` is read or, with `lower`, the lower one."""
    a, b, is_vector = _system("solve_triangular", a, b)
    lower, rows = checks.checked("solve_triangular", "lower", lower, checks.flag), {}
    a = tril(a) if lower else triu(a)
    for k in range(a.shape[-1])[:: 1 if lower else -1]:
        rows[k] = b[..., k : k + 1, :] / a[..., k : k + 1, k : k + 1]
        b -= a[..., k : k + 1] * rows[k]
    x = f.concatenate([rows[k] for k in sorted(rows)], -2)
    return f.squeeze(x, -1) if is_vector else x


def solve(a: Any, b: Any) -> Tensor:
    """The `x` with `a @ x = b`, in the shape of `b`. A system with no solution gives NaN or infinity.

    `a` is (..., n, n), with n up to 512, since the program has a step for each column. `b` is (..., n) or (..., n, k).

    Example:
        >>> ops.solve([[2.0, 0.0], [0.0, 4.0]], [2.0, 2.0]).round(3).tolist()
        [1.0, 0.5]
    """
    a, b, is_vector = _system("solve", a, b)
    size = a.shape[-1]
    both = _eliminated(f.concatenate([a, b], -1), size)[0]
    x = solve_triangular(both[..., :size], both[..., size:])
    return f.squeeze(x, -1) if is_vector else x


def _identity_like(x: Tensor) -> Tensor:
    return p.broadcast(eye(x.shape[-2]), (*x.shape[:-1], x.shape[-2]))


def inv(x: Any) -> Tensor:
    """The inverse of each square matrix in `x`, for up to 512 columns. One that has none gives NaN or infinity."""
    x = _matrices("inv", x)
    return solve(x, _identity_like(x))


def cholesky(x: Any, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.T = x` or, with `upper`, its transpose.

    `x` holds square matrices of up to 512 columns. The factor holds NaN unless its matrix is positive definite.
    """
    x, columns = _matrices("cholesky", x), []
    x = (x + p.swap_last(x)) * 0.5
    for k in range(x.shape[-1]):
        columns.append(x[..., k : k + 1] / f.sqrt(x[..., k : k + 1, k : k + 1]))
        x -= columns[-1] * p.swap_last(columns[-1])
    factor = tril(f.concatenate(columns, -1))
    return p.swap_last(factor) if checks.checked("cholesky", "upper", upper, checks.flag) else factor


def cholesky_inverse(x: Any, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose `cholesky` factor is `x`. With `upper`, that is the upper factor."""
    x = _matrices("cholesky_inverse", x)
    half = solve_triangular(p.swap_last(x) if upper else x, _identity_like(x), lower=True)
    return f.matmul(p.swap_last(half), half)


def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """The pair of orthonormal columns Q and an upper triangular R with `Q @ R = x`.

    For `x` of (..., m, n), they are (..., m, k) and (..., k, n). With the `mode` "reduced", k is the smaller of m and
    n, and with "complete" it is m. The smaller may be up to 512.
    """
    is_reduced = checks.checked("qr", "mode", mode, checks.one_of("reduced", "complete")) == "reduced"
    r = _matrices("qr", x, square=False)
    height, width = r.shape[-2:]
    rows, mirrors, kept = np.arange(height)[:, None], [], min(height, width) if is_reduced else height
    # Householder's reflections, with LAPACK's signs.
    for k in range(min(height - 1, width)):
        below, head = r[..., k : k + 1] * (rows > k), r[..., k : k + 1, k : k + 1]
        rest = f.sum(below * below, -2, True)
        length = f.sqrt(rest + head * head + f.equal(rest, 0))
        v = below + (rows == k) * (head + length * (1 - 2 * (head < 0)))
        mirrors.append((v * (2 * (rest > 0) / f.sum(v * v, -2, True)), p.swap_last(v)))
        r -= mirrors[-1][0] * (mirrors[-1][1] @ r)
    q = p.broadcast(eye(height, kept), (*r.shape[:-1], kept))
    for column, row in reversed(mirrors):
        q -= column * (row @ q)
    return q, triu(r[..., :kept, :])
