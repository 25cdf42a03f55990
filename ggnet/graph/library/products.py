"""Sums of products."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.library.arranging import diagonal, ravel
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Tensor, as_tensor

__all__ = ["cdist", "cross", "dot", "einsum", "inner", "kron", "outer", "tensordot", "trace", "vdot"]

#: A name for each axis. Those behind "..." are numbered from the last.
_Labels = list[Hashable]
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _labels(term: str, unnamed: int) -> _Labels:
    before, dots, after = term.partition("...")
    return [*before, *range(-unnamed if dots else 0, 0), *after]


def _parsed(subscripts: str, xs: Sequence[Tensor]) -> tuple[list[_Labels], _Labels]:
    text = checks.checked("einsum", "subscripts", subscripts, checks.text).replace(" ", "")
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(xs) or not all(re.fullmatch(_TERM, term) for term in [*terms, right]):
        raise ArgumentError(
            f"einsum: {subscripts!r:.100} is no equation for {len(xs)} operands, as 'ij,jk->ik' is for 2."
        )
    unnamed = [x.ndim - len(term.replace(".", "")) for term, x in zip(terms, xs, strict=True)]
    inputs = list(map(_labels, terms, unnamed))
    if [len(labels) for labels in inputs] != [x.ndim for x in xs]:
        raise ShapeError(f"einsum: {subscripts!r:.100} does not fit the shapes {[x.shape for x in xs]}.")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _labels(right, max(unnamed))
    if len(set(output)) < len(output) or not set(output) <= {label for labels in inputs for label in labels}:
        raise ArgumentError(
            f"einsum: the result of {subscripts!r:.100} repeats a letter, or has one that no operand has."
        )
    return inputs, output


def _reduced(x: Tensor, labels: _Labels, needed: set[Hashable]) -> tuple[Tensor, _Labels]:
    """With the diagonal for a repeated label, and the sum for one that is not needed."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x = diagonal(x, 0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0]]
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return f.sum(x, summed), [label for label in labels if label in needed]


def _contracted(a: Tensor, left: _Labels, b: Tensor, right: _Labels, needed: set[Hashable]) -> tuple[Tensor, _Labels]:
    """One matrix product, which sums over the shared labels that are not needed."""
    sizes = dict(zip([*left, *right], a.shape + b.shape, strict=True))
    batch, summed = ([x for x in left if x in right and (x in needed) == kept] for kept in (True, False))
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]

    def matrices(x: Tensor, labels: _Labels, *groups: _Labels) -> Tensor:
        x = p.transpose(x, [labels.index(label) for group in (batch, *groups) for label in group])
        return p.reshape(x, [*x.shape[: len(batch)], *(math.prod(sizes[n] for n in group) for group in groups)])

    product = (f.matmul if summed else f.multiply)(matrices(a, left, rows, summed), matrices(b, right, summed, columns))
    labels = [*batch, *rows, *columns]
    return p.reshape(product, [sizes[label] for label in labels]), labels


def einsum(subscripts: str, *operands: Any, optimize: Any = None, precision: Any = None) -> Tensor:
    """Sums of products of the `operands`, by the equation `subscripts`, such as "bij,bjk->bik".

    A letter names an axis, and "..." any others. Letters that the result lacks are summed over. Without "->", the
    result has those that occur once, in alphabetical order. Operands are taken from left to right, with floats in
    float32: `optimize` and `precision` change nothing.

    Example:
        >>> ops.einsum("bij,bjk->bik", np.ones((2, 3, 4)), np.ones((2, 4, 5))).shape
        (2, 3, 5)
    """
    xs = [as_tensor(x) for x in operands]
    inputs, output = _parsed(subscripts, xs)
    sizes: dict[Hashable, int] = {}
    for x, labels in zip(xs, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if len({size, sizes.get(label, 1)} - {1}) > 1:
                raise ShapeError(f"einsum: in {subscripts!r:.100}, the shapes {[x.shape for x in xs]} do not agree.")
            sizes[label] = max(size, sizes.get(label, 1))
    result, held = xs[0], _Labels()
    for number, (x, labels) in enumerate(zip(xs, inputs, strict=True)):
        needed = set(output).union(*inputs[number + 1 :])
        x, labels = _reduced(p.broadcast(x, tuple(sizes[label] for label in labels)), labels, needed.union(held))
        result, held = _contracted(result, held, x, labels, needed) if number else (x, labels)
    return p.transpose(result, list(map(held.index, output)))


def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    """Sums of products of `x1` and `x2` over some axes. The result has the others of `x1`, then those of `x2`.

    `axes` is a pair with the axis or axes of each, or a number: so many last axes of `x1` and first ones of `x2`.
    """
    a, b = as_tensor(x1), as_tensor(x2)
    if not isinstance(axes, list | tuple):
        count = checks.checked("tensordot", "axes", axes, checks.integer(0, min(a.ndim, b.ndim)))
        axes = list(range(-count, 0)), list(range(count))
    pair = checks.checked("tensordot", "axes", axes, checks.per_axis(2, checks.one_or_many(checks.integer())))
    first, second = axes_of(pair[0], a.ndim), axes_of(pair[1], b.ndim)
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ShapeError(f"tensordot: the axes {first} of {a.shape} and {second} of {b.shape} differ in size.")
    shared = dict(zip(second, first, strict=True))
    right: _Labels = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return _contracted(a, list(range(a.ndim)), b, right, set())[0]


def dot(x1: Any, x2: Any) -> Tensor:
    """Sums of products over the last axis of `x1`, and the last but one of `x2` or its only one."""
    a, b = as_tensor(x1), as_tensor(x2)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


def inner(x1: Any, x2: Any) -> Tensor:
    """Sums of products over the last axes of `x1` and `x2`."""
    a, b = as_tensor(x1), as_tensor(x2)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


def vdot(x1: Any, x2: Any) -> Tensor:
    """The sum of the products of all values of `x1` and `x2`, each taken as one row."""
    return f.matmul(ravel(x1), ravel(x2))


def outer(x1: Any, x2: Any) -> Tensor:
    """The matrix of the products of each value of `x1` with each of `x2`."""
    return f.multiply(ravel(x1)[:, None], ravel(x2))


def kron(x1: Any, x2: Any) -> Tensor:
    """The Kronecker product: a block of `x2` for each value of `x1`."""
    a, b = as_tensor(x1), as_tensor(x2)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape, strict=True))
    blocks = p.reshape(a, [n for m, _ in pairs for n in (m, 1)]) * p.reshape(b, [m for _, n in pairs for m in (1, n)])
    return p.reshape(blocks, [m * n for m, n in pairs])


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of `diagonal(x, offset, axis1, axis2)`."""
    return f.sum(diagonal(x, offset, axis1, axis2), -1)


def cross(x1: Any, x2: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross product of the vectors of 3 values in `x1` and `x2`. For two vectors of 2, it is its third value.

    They lie on `axisa` of `x1`, on `axisb` of `x2`, and on `axisc` of the result. `axis`, if given, sets all three.
    """
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = f.moveaxis(x1, axisa, -1), f.moveaxis(x2, axisb, -1)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ShapeError(f"cross needs vectors of 2 or 3 values, got {a.shape[-1]} and {b.shape[-1]}.")
    u, v = ([*f.unstack(x, -1), 0] for x in (a, b))
    parts = [f.subtract(f.multiply(u[i], v[j]), f.multiply(u[j], v[i])) for i, j in ((1, 2), (2, 0), (0, 1))]
    if a.shape[-1] == b.shape[-1] == 2:
        return parts[2]
    return f.stack([p.broadcast(part, parts[2].shape) for part in parts], axisc)


def cdist(x: Any, y: Any) -> Tensor:
    """The Euclidean distance from each row of `x` to each row of `y`."""
    a, b = as_tensor(x), as_tensor(y)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"cdist needs matrices of one width, got the shapes {a.shape} and {b.shape}.")
    return f.sqrt(f.sum(f.square(p.as_float(a)[..., None, :] - b[..., None, :, :]), -1))
