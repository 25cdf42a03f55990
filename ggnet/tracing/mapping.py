"""Keras's ops that take a function, in terms of loops, branches and transforms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ggnet.base import checks, tree
from ggnet.errors import ShapeError
from ggnet.graph import control
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.bodies import nested_as, tensors_in
from ggnet.graph.dtypes import INT
from ggnet.graph.tensor import Tensor
from ggnet.tracing import transforms

__all__ = ["associative_scan", "jvp", "map", "switch", "vectorized_map"]


def map(f: Callable[[Any], Any], xs: Any) -> Any:
    """`f` of each slice along the first axis of `xs`, one after another, stacked. Both may be nested."""
    checks.checked("map", "f", f, checks.function)
    return control.scan(lambda _, x: (None, f(x)), None, xs)[1]


def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    """As `map(function, elements)`, but for all slices at once, by `gg.vmap`."""
    return transforms.vmap(function)(elements)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`. An index out of range takes the nearest branch.

    As in `cond`, a computed index makes the program compute all branches, and only the chosen one counts.
    """
    if not (functions := checks.checked("switch", "branches", branches, checks.sequence(checks.function))):
        raise ShapeError("switch needs at least one branch.")
    given = nested_as(operands, tensors_in(operands))
    number = f.cast(index, INT) if isinstance(index, Tensor) else index

    def from_here(first: int) -> Any:
        branch = functools.partial(functions[first], *given)
        is_last = first == len(functions) - 1
        return branch() if is_last else control.cond(number <= first, branch, lambda: from_here(first + 1))

    return from_here(0)


def _spread(x: Tensor, first: int, length: int) -> Tensor:
    """The rows of `x` at every other place, with zeros between."""
    return p.embed(x, (length, *x.shape[1:]), (first,) + (0,) * (x.ndim - 1), (2,) + (1,) * (x.ndim - 1))


def _scanned(combine: Callable[[list[Tensor], list[Tensor]], list[Tensor]], xs: list[Tensor]) -> list[Tensor]:
    """Along the first axis. The odd places are the scan of the pairs, and each even one follows from those."""
    if (length := xs[0].shape[0]) == 1:
        return xs
    odd = _scanned(combine, combine([x[:-1:2] for x in xs], [x[1::2] for x in xs]))
    even = [x[:1] for x in xs]
    if length > 2:
        later = combine([y[: (length - 1) // 2] for y in odd], [x[2::2] for x in xs])
        even = [f.concatenate(pair) for pair in zip(even, later, strict=True)]
    return [_spread(a, 0, length) + _spread(b, 1, length) for a, b in zip(even, odd, strict=True)]


def associative_scan(f: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The running results of `f(earlier, later)` along `axis` of `elems`, which may be nested.

    `f` must be associative, and gets many pairs at once, so the passes grow only with the bits of the length. With
    `reverse`, it runs from the end.

    Example:
        >>> ops.associative_scan(ops.maximum, [1.0, 3.0, 2.0, 4.0]).tolist()
        [1.0, 3.0, 3.0, 4.0]
    """
    return _associative_scan(checks.checked("associative_scan", "f", f, checks.function), elems, reverse, axis)


def _associative_scan(function: Callable[[Any, Any], Any], elems: Any, reverse: bool, axis: int) -> Any:
    elems, step = (
        tree.arrays_in(elems),
        -1 if checks.checked("associative_scan", "reverse", reverse, checks.flag) else 1,
    )

    def in_front(nest: Any) -> list[Tensor]:
        return [f.moveaxis(x, axis, 0) for x in tensors_in(nest)]

    def in_place(xs: list[Tensor]) -> Any:
        return nested_as(elems, [f.moveaxis(x, 0, axis) for x in xs])

    xs = [x[::step] for x in in_front(elems)]
    if len(lengths := sorted({x.shape[0] for x in xs})) != 1:
        raise ShapeError(f"associative_scan needs `elems` of one length on axis {axis}, got the lengths {lengths}.")
    ys = _scanned(lambda a, b: in_front(tree.aligned(elems, function(in_place(a), in_place(b)))), xs)
    return in_place([y[::step] for y in ys])


def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`gg.jvp(fun, primals, tangents)`: the result of `fun`, and its derivative in the direction of `tangents`.

    With `has_aux`, `fun` returns a pair, whose second part comes last and has no derivative.
    """
    result, slopes = transforms.jvp(fun, primals, tangents)
    return (result[0], slopes[0], result[1]) if has_aux else (result, slopes)
