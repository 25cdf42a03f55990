"""Dense, dropout and masking."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, Number, OptionalCount, Rate, Seed
from ggnet.constraints import ConstraintLike
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import low_rank
from ggnet.graph.matrices import Matrix, note_inputs
from ggnet.graph.noise import dropout_mask
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.initializers import InitializerLike
from ggnet.layers.activation import ActivationLike, activation_function
from ggnet.layers.adapters import Adaptable
from ggnet.layers.layer import Layer
from ggnet.layers.linears import Linear, Linears
from ggnet.layers.shapes import feature_count, open_shape, require_features
from ggnet.layers.symbolic import OpenShape
from ggnet.regularizers import RegularizerLike
from ggnet.tracing.function import run_or_trace


class Affine(Layer):
    """The base of layers with a kernel and an optional bias."""

    _: KW_ONLY
    use_bias: Flag = True
    """Whether a learned bias is added."""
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

    def _add_kernel(self, *shape: int) -> None:
        self.kernel = self.add_weight(
            shape,
            self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
            name="kernel",
        )

    def _add_bias(self, *shape: int, initializer: Any = None) -> None:
        options = {"regularizer": self.bias_regularizer, "constraint": self.bias_constraint, "name": "bias"}
        self.bias = self.add_weight(shape, initializer or self.bias_initializer, **options) if self.use_bias else None

    def _matrix(self, weight: Variable) -> Matrix | None:
        return Matrix.inputs_first(weight.shape) if weight.name in ("kernel", "recurrent_kernel") else None


class Dense(Affine, Adaptable):
    """A fully connected layer: `activation(x @ kernel + bias)` on the last axis, at any rank.

    Shapes:
        input: (batch, ..., features)
        output: (batch, ..., units)
        weights: `kernel` (features, units) and `bias` (units,)

    Example:
        >>> L.Dense(4, "relu")(np.ones((2, 3))).shape
        (2, 4)
    """

    units: Count
    """The size of the output's last axis."""
    activation: ActivationLike = None
    """A name such as "relu", or a function. None leaves the result linear."""
    use_bias: Flag = True
    _: KW_ONLY
    input_dim: OptionalCount = None
    """The number of features, for the first layer of a `Sequential` without an `Input`."""
    supports_masking = True
    _fixed = ("input_dim",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input_dim:
            self.input_shape = (self.input_dim,)

    def build(self, input_shape: OpenShape) -> None:
        self._add_kernel(feature_count(input_shape), self.units)
        self._add_bias(self.units)
        self._add_lora()

    def _linears(self) -> Linears:
        return Linears([Linear(self.kernel, self.bias)], {"OUT_SIZE": self.units})

    def call(self, inputs: Tensor) -> Tensor:
        require_features(inputs, self.kernel.shape[0])
        note_inputs(self.kernel, lambda: (inputs, inputs.mask))
        return activation_function(self.activation)(low_rank.dense(inputs, self.kernel, self.bias))


class Dropout(Layer):
    """In training, zeroes a fraction `rate` of the values, anew at each step, and scales up the rest.

    Outside training it passes its input on.

    Shapes:
        input: any shape
        output: the same

    Example:
        >>> np.unique(L.Dropout(0.5)(np.ones((4, 50)), training=True)).tolist()
        [0.0, 2.0]
    """

    rate: Rate
    """The chance that a value is dropped: at least 0, and below 1."""
    noise_shape: Annotated[OpenShape | None, checks.optional(open_shape)] = None
    """The shape of the draws, with the batch. An axis of size 1 shares one draw, and None is the input's size."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""
    supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        wanted = self.noise_shape or inputs.shape
        if len(wanted) != inputs.ndim or any(
            n not in (None, 1, size) for n, size in zip(wanted, inputs.shape, strict=True)
        ):
            raise ShapeError(f"noise_shape={wanted} must have None, 1 or the input's size on each axis.")
        if not training or not self.rate:
            return inputs
        shape = tuple(n or size for n, size in zip(wanted, inputs.shape, strict=True))
        return f.multiply(inputs, dropout_mask(shape, self.rate, self.seed))


class Masking(Layer):
    """Marks the steps whose features all equal `mask_value` as padding, and zeroes them.

    Recurrent layers, attention, losses and metrics then leave those steps out.

    Shapes:
        input: (batch, time, ..., features)
        output: the same
        mask: the input's shape without its last axis
    """

    mask_value: Number = 0.0
    """The value that fills a padded step."""

    def call(self, inputs: Tensor) -> Tensor:
        return f.multiply(inputs, f.expand_dims(self.compute_mask(inputs, None), -1))

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Any:
        return run_or_trace(lambda: f.any(f.not_equal(inputs, self.mask_value), -1))


class Identity(Layer):
    """Passes its input on: a way to name an output.

    Shapes:
        input: a tensor of any shape, or a nest of them
        output: the same
    """

    supports_masking = True
    _takes_list = None

    def call(self, inputs: Any) -> Any:
        return inputs

    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        return mask
