"""Coarse ops as single nodes. Each is defined in other ops, which give it its gradient and its axis rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from ggnet.graph.dtypes import FLOAT, INT
from ggnet.graph.tensor import Op, Shape, Tensor, as_tensor, copy, several

F = TypeVar("F", bound=Callable[..., Any])

#: Marks a tensor's place among a composite's arguments.
_TENSOR = object()
_MOST_KEPT = 1000


def _each(function: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    return [_each(function, value) if type(value) is list else function(value) for value in values]


def with_tensors(function: Callable[[Tensor], Any], values: Sequence[Any]) -> list[Any]:
    """Arguments, with `function` applied to the tensors among them and in their lists."""
    return _each(lambda value: function(value) if isinstance(value, Tensor) else value, values)


def node_of(op: Op, values: Sequence[Any], shapes: Shape | list[Shape], dtype: str | list[str] = FLOAT) -> Any:
    """A composite's result; a list of them for a list of shapes."""
    inputs: list[Tensor] = []

    def place(x: Tensor) -> object:
        inputs.append(x)
        return _TENSOR

    template = with_tensors(place, values)
    if isinstance(dtype, list):
        return several(op, inputs, cast(list[Shape], shapes), arguments=template, dtypes=dtype)
    if isinstance(shapes, list):
        return several(op, inputs, shapes, dtype, arguments=template)
    return Tensor(op, inputs, shapes, dtype, arguments=template)


def in_float(x: Tensor) -> Tensor:
    """An argument as a composite computes with it."""
    x = as_tensor(x)
    return copy(x, FLOAT) if x.dtype == INT else x


def arguments(node: Tensor) -> list[Any]:
    """Those of a composite's definition, or a primitive's inputs."""
    inputs = iter(node.inputs)
    return _each(
        lambda x: next(inputs) if x is _TENSOR else x, node.attrs.get("arguments") or [_TENSOR] * len(node.inputs)
    )


def settings(node: Tensor) -> str:
    """Its arguments, but for tensors, a loop's body, and padding that `is_by_size`."""

    def plain(value: Any) -> Any:
        is_open = isinstance(value, Tensor) or callable(value) or hasattr(value, "is_by_size")
        return None if is_open else value

    return repr(_each(plain, arguments(node)))


def expanded(node: Tensor) -> Any:
    """What a composite stands for; None for any other node."""
    return node.op.definition and node.op.definition(*arguments(node))


def composite(definition: F) -> F:
    """Makes a call one node. All that the definition uses must be among its arguments, which go by position."""
    op = Op(definition.__name__, definition=definition)

    known: dict[str, tuple[Shape | list[Shape], str]] = {}

    @functools.wraps(definition)
    def call(*values: Any) -> Any:
        # The definition is also the shape rule. Layers are traced many times over, so its answers are kept.
        if (found := known.get(key := repr(with_tensors(lambda x: x.shape, values)))) is None:
            result = definition(*with_tensors(lambda x: copy(x, FLOAT), values))
            found = ([y.shape for y in result], FLOAT) if isinstance(result, list) else (result.shape, result.dtype)
            if len(known) > _MOST_KEPT:
                known.clear()
            known[key] = found
        return node_of(op, with_tensors(in_float, values), *found)

    return cast(F, call)
