"""Layers that combine a list of tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Flag, Integer
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph.shaping import axis_of
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.structure import title_of


class Merge(Layer):
    _takes_list = True

    def _operands(self, inputs: Sequence[Tensor], count: int | None = None) -> list[Tensor]:
        """As in Keras, a tensor with fewer axes gains them after the batch."""
        if not inputs or count not in (None, len(inputs)):
            raise ArgumentError(
                f"{title_of(self)} takes a list of {count or 'one or more'} tensors, got {len(inputs)}."
            )
        rank = max(x.ndim for x in inputs)
        return [
            f.reshape(x, (*x.shape[:1], *[1] * (rank - x.ndim), *x.shape[1:])) if x.ndim < rank else x for x in inputs
        ]

    def compute_mask(self, inputs: Sequence[Tensor], mask: Any) -> Tensor | None:
        """A step is real if it is real in any input. An input without a mask is real everywhere."""
        if mask is None or any(one is None for one in mask):
            return None
        merged: Tensor = functools.reduce(f.logical_or, mask)
        return merged


class Add(Merge):
    """The sum of a list of tensors. Unlike `+`, it keeps a padding mask: a step is real if it is in any input.

    Shapes:
        input: a list of tensors of one shape, or of shapes that broadcast
        output: that shape

    Example:
        >>> L.Add()([np.ones((1, 2)), np.ones((1, 2))]).tolist()
        [[2.0, 2.0]]
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return functools.reduce(f.add, self._operands(inputs))


class Subtract(Merge):
    """The first tensor minus the second.

    Shapes:
        input: a list of two tensors of one shape, or of shapes that broadcast
        output: that shape
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return f.subtract(*self._operands(inputs, 2))


class Average(Merge):
    """The mean of a list of tensors.

    Shapes:
        input: a list of tensors of one shape, or of shapes that broadcast
        output: that shape
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return f.divide(functools.reduce(f.add, self._operands(inputs)), len(inputs))


def _where_real(x: Tensor, mask: Tensor | None, otherwise: Any) -> Tensor:
    if mask is None:
        return x
    real = f.expand_dims(mask, -1)
    return f.add(x * real, (1 - real) * otherwise)


class Multiply(Merge):
    """The product of a list of tensors. Padding counts as 1, and gives 0 where all inputs are padding.

    Shapes:
        input: a list of tensors of one shape, or of shapes that broadcast
        output: that shape
    """

    def call(self, inputs: Sequence[Tensor], mask: Any = None) -> Tensor:
        factors = self._operands([_where_real(x, x.mask, 1) for x in inputs])
        return _where_real(functools.reduce(f.multiply, factors), self.compute_mask(inputs, mask), 0)


class _Extreme(Merge):
    def _choose(self, choose: Callable[[Tensor, Tensor], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Padding never wins over a real step."""
        best, *others = self._operands(inputs)
        real = best.mask
        for x in others:
            candidate = _where_real(x, x.mask, best)
            best = choose(_where_real(best, real, candidate), candidate)
            real = None if real is None or x.mask is None else f.logical_or(real, x.mask)
        return best


class Maximum(_Extreme):
    """The elementwise maximum of a list of tensors. Padding never wins over a real step.

    Shapes:
        input: a list of tensors of one shape, or of shapes that broadcast
        output: that shape
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._choose(f.maximum, inputs)


class Minimum(_Extreme):
    """The elementwise minimum of a list of tensors. Padding never wins over a real step.

    Shapes:
        input: a list of tensors of one shape, or of shapes that broadcast
        output: that shape
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._choose(f.minimum, inputs)


class Concatenate(Merge):
    """A list of tensors, joined along an axis. Their padding masks are joined too.

    Shapes:
        input: a list of tensors whose shapes differ only on `axis`
        output: that shape, with the sum of their sizes on `axis`
    """

    axis: Integer = -1
    """The axis to join along, where 0 is the batch."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return f.concatenate(inputs, self.axis)

    def compute_mask(self, inputs: Sequence[Tensor], mask: Any) -> Tensor | None:
        if mask is None:
            return None
        masks = [f.ones(x.shape[:-1]) if one is None else one for x, one in zip(inputs, mask, strict=True)]
        axis = axis_of(self.axis, inputs[0].ndim)
        return functools.reduce(f.logical_or, masks) if axis == inputs[0].ndim - 1 else f.concatenate(masks, axis)


class Dot(Merge):
    """The dot product of two tensors, row by row. It drops padding masks.

    Shapes:
        input: a list of two tensors, with the same size on their `axes`
        output: (batch, the first's other axes, the second's other axes), or (batch, 1) if there are none

    Example:
        >>> L.Dot(axes=2)([np.ones((2, 5, 3)), np.ones((2, 7, 3))]).shape
        (2, 5, 7)
    """

    axes: Annotated[Shape, checks.per_axis(2, checks.integer())]
    """The axis to sum over, or one for each tensor. It cannot be the batch."""
    normalize: Flag = False
    """Whether both are first scaled to the length 1 along it, which gives the cosine."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        self._operands(inputs, 2)
        if any(axis_of(axis, x.ndim) == 0 for x, axis in zip(inputs, self.axes, strict=True)):
            raise ShapeError(f"axes={self.axes} cannot include the batch.")
        a, b = (f.moveaxis(x, axis, -1) for x, axis in zip(inputs, self.axes, strict=True))
        if a.shape[-1] != b.shape[-1]:
            raise ShapeError(f"The sizes on axes={self.axes} differ.")
        shape = a.shape[1:-1] + b.shape[1:-1]
        a, b = (f.reshape(f.normalize(x) if self.normalize else x, (x.shape[0], -1, x.shape[-1])) for x in (a, b))
        return f.reshape(f.matmul(a, f.swapaxes(b, 1, 2)), (-1, *(shape or (1,))))

    def compute_mask(self, inputs: Sequence[Tensor], mask: Any) -> None:
        return None


def _as_function(layer: type[Merge]) -> Callable[..., Any]:
    def merge(inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return layer(*args, **kwargs)(inputs)

    merge.__name__ = merge.__qualname__ = layer.__name__.lower()
    merge.__doc__ = f"`{layer.__name__}(*args, **kwargs)(inputs)`: makes the layer, and calls it on a list."
    return merge


add, subtract, average, multiply = map(_as_function, (Add, Subtract, Average, Multiply))
maximum, minimum, concatenate = map(_as_function, (Maximum, Minimum, Concatenate))


def dot(inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """`Dot(*args, **kwargs)(inputs)`, by default along the last axes."""
    return Dot(*args, **kwargs if args else {"axes": -1} | kwargs)(inputs)
