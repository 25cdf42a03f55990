"""A dense layer whose product is given by an equation."""

import copy
import re
from typing import Annotated, Any

from ggnet import initializers
from ggnet.base import checks, tree
from ggnet.base.checks import OptionalText
from ggnet.constraints import ConstraintLike
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import nn
from ggnet.graph.library.products import einsum
from ggnet.graph.tensor import Shape, Tensor
from ggnet.initializers import InitializerLike
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.adapters import Adaptable
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike

__all__ = ["EinsumDense"]

#: An ellipsis stands at the same end of the input and of the output.
_EQUATION = re.compile(r"(\.\.\.)?([a-zA-Z]+)(?(1)|(\.\.\.)?),([a-zA-Z]+)->(?(1)\.\.\.)([a-zA-Z]+)(?(3)\.\.\.)")


def _equation(value: Any) -> str:
    if not _EQUATION.fullmatch(checks.text(value)):
        raise checks.Expected('like "ab,bc->ac", "...b,bc->...c" or "ab...,bc->ac..."')
    return str(value)


class EinsumDense(Adaptable):
    """A dense layer whose product is an equation: `activation(einsum(equation, x, kernel) + bias)`.

    Shapes:
        input: the equation's first term
        output: its last term
        weights: `kernel`, as its second term; and `bias`, as the output from the first of `bias_axes` on, with 1 for
            the other axes

    Example:
        >>> L.EinsumDense("abc,cde->abde", (None, 2, 4), bias_axes="de")(np.ones((1, 5, 3))).shape
        (1, 5, 2, 4)
    """

    equation: Annotated[str, _equation]
    """Like "ab,bc->ac", "...b,bc->...c" or "ab...,bc->ac..."."""
    output_shape: Annotated[Any, checks.one_or_many(checks.optional(checks.count))]
    """The output's sizes without the batch and the ellipsis. None stands for one that the input gives."""
    activation: ActivationLike = None
    """A name such as "relu", or a function. None leaves the result linear."""
    bias_axes: OptionalText = None
    """The output's letters that the bias spans. None is no bias."""
    kernel_initializer: InitializerLike = "glorot_uniform"
    """Gives the first values of the kernel: a name, an initializer or a function."""
    bias_initializer: InitializerLike = "zeros"
    """Gives the first values of the bias: a name, an initializer or a function."""
    kernel_regularizer: RegularizerLike = None
    """A penalty on the kernel that is added to the loss."""
    bias_regularizer: RegularizerLike = None
    """A penalty on the bias that is added to the loss."""
    kernel_constraint: ConstraintLike = None
    """A limit on the kernel that is applied after each update."""
    bias_constraint: ConstraintLike = None
    """A limit on the bias that is applied after each update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        inputs, kernel, outputs = self._terms
        if set(kernel) - set(inputs + outputs) or set(outputs) - set(inputs + kernel):
            raise ArgumentError(f"{title_of(self)}: in {self.equation!r}, the kernel or the output has a lone letter.")
        if set(self.bias_axes or "") - set(outputs):
            raise ArgumentError(f"{title_of(self)}: bias_axes={self.bias_axes!r} must be letters of {outputs!r}.")
        if (count := len(self._declared)) != len(outputs):
            raise ArgumentError(
                f"{title_of(self)}: `output_shape` needs {len(outputs) - count + len(tree.leaves(self.output_shape))} "
                f"sizes for {self.equation!r}, got {self.output_shape}."
            )

    @property
    def _terms(self) -> list[str]:
        return re.findall("[a-zA-Z]+", self.equation)

    @property
    def _declared(self) -> list[int | None]:
        """The size of each of the output's letters."""
        return [*[None] * (self.equation[0] != "."), *tree.leaves(self.output_shape)]

    def _shapes(self, shape: OpenShape) -> tuple[Shape, Shape | None]:
        """Those of the kernel and the bias, for an input of this shape."""
        (inputs, kernel, outputs), is_open = self._terms, self.equation.endswith(".")
        extra = len(shape) - len(inputs)
        if extra < 0 or (extra and "." not in self.equation):
            raise ShapeError(f"Its number of axes does not fit {self.equation!r}.")
        sizes = dict(zip(inputs, shape[0 if is_open else extra :], strict=False))
        for letter, size in zip(outputs, self._declared, strict=True):
            if size and sizes.get(letter) not in (None, size):
                raise ShapeError(f"`output_shape` gives {letter!r} the size {size}.")
            sizes[letter] = size or sizes.get(letter)

        def known(letter: str) -> int:
            if (size := sizes[letter]) is None:
                raise ShapeError(f"The size of {letter!r} must be known, not None.")
            return size

        if not self.bias_axes:
            return tuple(map(known, kernel)), None
        spanned = outputs[min(map(outputs.index, self.bias_axes)) :]
        bias = (*(known(letter) if letter in self.bias_axes else 1 for letter in spanned), *[1] * extra * is_open)
        return tuple(map(known, kernel)), bias

    def build(self, input_shape: OpenShape) -> None:
        (kernel, bias), (_, letters, outputs) = self._shapes(input_shape), self._terms
        start = initializers.get(self.kernel_initializer)
        if getattr(start, "input_axes", ()) is None:
            # So that the fans are those of the product.
            start = copy.copy(start)
            vars(start)["input_axes"] = tuple(axis for axis, x in enumerate(letters) if x not in outputs)
            vars(start)["output_axes"] = tuple(axis for axis, x in enumerate(letters) if x in outputs)
        self.kernel = self.add_weight(
            kernel, start, regularizer=self.kernel_regularizer, constraint=self.kernel_constraint, name="kernel"
        )
        options = {"regularizer": self.bias_regularizer, "constraint": self.bias_constraint, "name": "bias"}
        self.bias = None if bias is None else self.add_weight(bias, self.bias_initializer, **options)
        self._add_lora()

    def call(self, inputs: Tensor) -> Tensor:
        if self._shapes(inputs.shape) != (self.kernel.shape, None if self.bias is None else self.bias.shape):
            raise ShapeError(f"It does not fit the kernel of shape {self.kernel.shape}, or the bias.")
        return activation_function(self.activation)(nn.biased(einsum(self.equation, inputs, self.kernel), self.bias))
