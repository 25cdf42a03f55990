"""Functions whose gradient the user gives."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ggnet.base import tree
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph import autodiff, composites
from ggnet.graph import primitives as p
from ggnet.graph.bodies import Body, nested_as, tensors_in
from ggnet.graph.tensor import Before, Op, Tensor, as_tensor, copy, placeholder


def _gradient(node: Tensor, gs: list[Tensor | None]) -> list[Tensor | None]:
    body, ys, _, captured = composites.arguments(node)
    return [*gs, *body(autodiff.filled(gs, ys), captured), *[None] * len(captured)]


CUSTOM = Op("custom_gradient", _gradient, definition=lambda body, ys, xs, captured: ys)


def with_gradient(
    ys: Sequence[Tensor], xs: Sequence[Tensor], gradient: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """`ys`, whose cotangents also reach `xs`, as `gradient` turns them."""
    before, upstream = Before(), [placeholder(y.shape) for y in ys]
    body = Body(upstream, gradient(*upstream), before)
    arguments = [body, list(ys), list(xs), body.captured]
    results: list[Tensor] = composites.node_of(CUSTOM, arguments, [y.shape for y in ys], [y.dtype for y in ys])
    return results


def _checked(result: Any, xs: Sequence[Tensor]) -> list[Tensor]:
    given = [g if g is None else as_tensor(g) for g in tree.leaves(result)]
    gs = autodiff.filled(given, xs) if len(given) == len(xs) else []
    if [g.shape for g in gs] != [x.shape for x in xs]:
        raise ShapeError(
            f"custom_gradient: `grad` must return one gradient for each tensor among the arguments, of the shapes "
            f"{[x.shape for x in xs]}, got {result!r:.200}.{users_line()}"
        )
    return gs


def _is_data(value: Any) -> bool:
    return isinstance(value, float) or hasattr(value, "__array__")


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function` returns its result and its gradient function."""
    # A method's first argument is its layer.
    args = tree.transform(lambda x: as_tensor(x) if _is_data(x) else x, tree.arrays_in(args))
    xs = [x for x in tree.leaves(args) if isinstance(x, Tensor)]
    before, given = Before(), [copy(x) for x in xs]
    copies = iter(given)
    args = tree.transform(lambda x: next(copies) if isinstance(x, Tensor) else x, args)
    match function(*args, **kwargs):
        case (result, grad) if callable(grad):
            ys = tensors_in(result)
        case other:
            raise ArgumentTypeError(
                f"A function under custom_gradient must return (output, grad), got {other!r:.100}.{users_line()}"
            )
    named = inspect.signature(grad).parameters.get("upstream")
    wants_name = named is not None and named.kind is named.KEYWORD_ONLY and named.default is named.empty

    def gradient(*upstream: Tensor) -> list[Tensor]:
        return _checked(grad(*args, upstream=nested_as(result, upstream)) if wants_name else grad(*upstream), xs)

    # Weights that the function reads by itself keep their own gradient.
    forward = Body(given, ys, before)
    return nested_as(result, with_gradient(forward(list(map(p.stop_gradient, xs)), forward.captured), xs, gradient))
