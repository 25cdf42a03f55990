"""Activations by name and as layers."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from ggnet.base import checks, names
from ggnet.base.checks import Axes, NonNegative, Number
from ggnet.base.codec import FUNCTIONS
from ggnet.base.configurable import name_or_callable
from ggnet.constraints import ConstraintLike
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph.shaping import axes_of
from ggnet.graph.tensor import Shape, Tensor
from ggnet.initializers import InitializerLike
from ggnet.layers.layer import Layer
from ggnet.layers.operation import GRAPH_FUNCTIONS, graph_functions
from ggnet.layers.shapes import feature_count
from ggnet.layers.symbolic import OpenShape, Spec
from ggnet.regularizers import RegularizerLike

_PLAIN = "elu leaky_relu log_softmax relu selu sigmoid silu softmax softplus tanh"
_BY_NAME: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: GRAPH_FUNCTIONS[name] for name in _PLAIN.split()},
    "exponential": f.exp,
    "gelu": functools.partial(f.gelu, approximate=False),
    "linear": lambda x: x,
    "mish": lambda x: x * f.tanh(f.softplus(x)),
    "swish": f.silu,
}
#: These are functions of `gg.ops` that load on first use.
LATE_ACTIVATIONS = (
    "celu glu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh log_sigmoid relu6 soft_shrink softsign "
    "sparse_plus sparse_sigmoid sparsemax squareplus tanh_shrink"
).split()


def activation_function(activation: Any) -> Callable[[Tensor], Tensor]:
    if callable(activation):
        # The graph's own function, so that a recurrence recognises it.
        name = getattr(activation, "__name__", "")
        function: Callable[[Tensor], Tensor] = activation
        if name in _BY_NAME and FUNCTIONS.get(f"activations.{name}") is function:
            return _BY_NAME[name]
        return GRAPH_FUNCTIONS[name] if FUNCTIONS.get(f"ops.{name}") is function else function
    name = "linear" if activation is None else str(activation).lower()
    if name in LATE_ACTIVATIONS:
        return graph_functions()[name]
    if name not in _BY_NAME:
        raise ArgumentError(f"Unknown activation {activation!r}. {names.suggest(name, [*_BY_NAME, *LATE_ACTIVATIONS])}")
    return _BY_NAME[name]


ActivationLike = Annotated[Any, name_or_callable(activation_function, "layer")]


class Activation(Layer):
    """Applies an activation, given by name or as a function.

    Shapes:
        input: any shape
        output: the same
    """

    activation: ActivationLike
    """A name from `gg.activations`, such as "relu", or a function that is written in `gg.ops`."""
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return activation_function(self.activation)(inputs)


class ReLU(Layer):
    """`x` above `threshold`, up to `max_value`; `negative_slope * (x - threshold)` below.

    Shapes:
        input: any shape
        output: the same

    Example:
        >>> L.ReLU(max_value=6)(np.array([-1.0, 2.0, 9.0])).tolist()
        [0.0, 2.0, 6.0]
    """

    max_value: Annotated[float | None, checks.optional(checks.non_negative)] = None
    """The largest output. None is no limit."""
    negative_slope: NonNegative = 0.0
    """The slope below the threshold."""
    threshold: NonNegative = 0.0
    """The value that an input must exceed to pass."""
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        if self.negative_slope and not self.threshold and self.max_value is None:
            return f.leaky_relu(inputs, self.negative_slope)
        y = f.multiply(inputs, inputs > self.threshold) if self.threshold else f.relu(inputs)
        if self.max_value is not None:
            y = f.minimum(y, self.max_value)
        return f.subtract(y, self.negative_slope * f.relu(self.threshold - inputs)) if self.negative_slope else y


class LeakyReLU(Layer):
    """`x` where it is at least 0, else `negative_slope * x`.

    Shapes:
        input: any shape
        output: the same
    """

    negative_slope: NonNegative = 0.3
    """The slope below 0. Keras 2's name `alpha` works too."""
    supports_masking = True

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if "alpha" in arguments:
            arguments["negative_slope"] = arguments.pop("alpha")
        return super()._as_fields(arguments)

    def call(self, inputs: Tensor) -> Tensor:
        return f.leaky_relu(inputs, self.negative_slope)


class PReLU(Layer):
    """`x` where it is positive, else `alpha * x`, with a learned `alpha` for each place in a row.

    Shapes:
        input: (batch, ...)
        output: the same
        weights: `alpha`, with the shape of one row, but 1 on the `shared_axes`
    """

    alpha_initializer: InitializerLike = "Zeros"
    """Gives the first values of `alpha`: a name, an initializer or a function."""
    alpha_regularizer: RegularizerLike = None
    """A penalty on `alpha` that is added to the loss."""
    alpha_constraint: ConstraintLike = None
    """A limit on `alpha` that is applied after each update."""
    shared_axes: Annotated[int | Shape | None, checks.optional(checks.one_or_many(checks.integer()))] = None
    """The axes along which one slope is shared, such as (1, 2) for one per channel of an image."""
    supports_masking = True

    def _alpha_shape(self, shape: OpenShape) -> Shape:
        shared = axes_of(() if self.shared_axes is None else self.shared_axes, len(shape))
        if 0 in shared:
            raise ShapeError(f"shared_axes={self.shared_axes} cannot include the batch.")
        return tuple(1 if axis in shared else feature_count(shape, axis=axis) for axis in range(1, len(shape)))

    def build(self, input_shape: OpenShape) -> None:
        options = {"regularizer": self.alpha_regularizer, "constraint": self.alpha_constraint, "name": "alpha"}
        self.alpha = self.add_weight(self._alpha_shape(input_shape), self.alpha_initializer, **options)

    def call(self, inputs: Tensor) -> Tensor:
        if self._alpha_shape(inputs.shape) != self.alpha.shape:
            raise ShapeError(f"Its `alpha` has the shape {self.alpha.shape}.")
        return f.subtract(f.relu(inputs), self.alpha * f.relu(-inputs))


class ELU(Layer):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`.

    Shapes:
        input: any shape
        output: the same
    """

    alpha: Number = 1.0
    """Very negative inputs give `-alpha`."""
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return f.elu(inputs, self.alpha)


class Softmax(Layer):
    """Probabilities over one or more axes.

    In `layer(x, mask=allowed)`, places where `allowed` is false get 0. A padding mask is only passed on, so a softmax
    over time counts the padding.

    Shapes:
        input: any shape
        output: the same
    """

    axis: Axes = -1
    """The axis, or the axes, over which the outputs sum to 1."""
    supports_masking = True

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        # A padding mask marks whole steps, not classes: it is only passed on.
        allowed = None if mask is None or mask is inputs.mask else f.greater(mask, 0.5)
        x = inputs if allowed is None else f.where(allowed, inputs, -1e9)
        axes = axes_of(self.axis, x.ndim)
        y = f.softmax(x, axes[0]) if len(axes) == 1 else f.exp(x - f.logsumexp(x, axes, True))
        return y if allowed is None else f.multiply(y, allowed)

    def _counts_padding(self, x: Spec) -> bool:
        return x.is_masked_along(self.axis)

    def compute_mask(self, inputs: Tensor, mask: Any) -> Any:
        return inputs.mask
