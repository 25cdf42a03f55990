"""The bases of losses, and how a class gives its plain function."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks, names
from ggnet.base.checks import Float32, Function, OptionalText
from ggnet.base.codec import FUNCTIONS
from ggnet.base.configurable import Configurable, fields_of, overridden
from ggnet.base.warning import warn
from ggnet.errors import ArgumentTypeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import targets, trace
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.tracing.function import run_or_trace

EPSILON = 1e-7
_REDUCTIONS = "sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None

#: The class behind each of ggnet's plain functions of `(y_true, y_pred)`.
CLASSES: dict[Callable[..., Any], Any] = {}


class Loss(Configurable):
    """The base class of losses. A subclass defines `call(y_true, y_pred)`, giving one value per row or step.

    Give a loss to `compile`, or call it as `loss(y_true, y_pred, sample_weight=None)`, which weighs and reduces those
    values. Padding does not count. `sample_weight` has one weight per row or per step or, for a built-in loss with a
    term for each output element, per element. To a `Loss`, a vector is always a batch of rows.

    Example:
        >>> class Quartic(gg.losses.Loss):
        ...     def call(self, y_true, y_pred):
        ...         return ops.mean((y_pred - y_true) ** 4, axis=-1)
        >>> float(Quartic()([[0.0], [0.0]], [[1.0], [2.0]]))
        8.5
    """

    _: KW_ONLY
    reduction: Annotated[str | None, checks.one_of(*_REDUCTIONS)] = "sum_over_batch_size"
    """How the weighted values become one. "sum_over_batch_size" and "mean" divide their sum by their number, and
    "mean_with_sample_weight" by the sum of the weights. "sum" adds them up. "none" or None leaves them as they are."""
    name: OptionalText = None
    """What messages call it. None means the class's name in snake case."""
    dtype: Float32 = None
    """None or "float32", in which a loss always computes."""

    _family = "loss"
    _positions = "name reduction dtype"
    _takes_labels = False

    def __post_init__(self) -> None:
        self.__dict__["name"] = self.name or self._kind

    @property
    def _kind(self) -> str:
        return names.snake_case(type(self).__name__)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        """The loss of each row, or of each step of a sequence, for the targets `y_true` and the outputs `y_pred`."""
        raise StateError(f"{type(self).__name__} does not define `call`.")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """The loss of `y_pred` against `y_true`, weighted by `sample_weight` and reduced. On arrays it is an array."""

        def build() -> Tensor:
            trace.current().met[id(self)] = self
            weight = None if sample_weight is None else as_tensor(sample_weight)
            total, divisor = terms_of(self, as_tensor(y_true), as_tensor(y_pred), weight)
            return f.divide_no_nan(total, divisor) if isinstance(divisor, Tensor) else f.multiply(total, 1 / divisor)

        return run_or_trace(build)

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The weighted values, and the weight of each."""
        values = self.call(targets.loosely_aligned(y_true, y_pred), y_pred)
        if not isinstance(values, Tensor):
            raise ArgumentTypeError(
                f"The loss {self.name!r} must return a tensor made with gg.ops, got {values!r:.100}."
            )
        if weight is not None and weight.size > 1 and not values.ndim:
            warn(
                f"The loss {self.name!r} gives one number for the whole batch, so weights can only scale that. "
                "Let it give one for each row."
            )
            values = f.broadcast_to(values, weight.shape)
        weight = None if weight is None else targets.spread(weight, values, self._kind)
        return values if weight is None else values * weight, weight

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        return targets.mask_for(values, y_pred)


def terms_of(loss: Loss, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """The loss as a sum and a divisor."""
    y_true, y_pred = targets.floats(y_true, y_pred)
    values, weight = loss._values(y_true, y_pred, weight)
    if (mask := loss._counted(y_true, y_pred, values)) is not None:
        values = values * mask
    if loss.reduction in ("none", None, "sum"):
        return f.sum(values) if loss.reduction == "sum" else values, 1
    counts = targets.combined(mask, weight if loss.reduction == "mean_with_sample_weight" else None)
    return f.sum(values), values.size if counts is None else f.sum(counts)


def takes_labels(loss: Any) -> bool:
    """Whether it is known to need a class's number as its target, and not one-hot rows."""
    return isinstance(loss, Loss) and loss._takes_labels


def counted_by(loss: Loss, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
    """1 for each of the loss's values that counts; None if all do."""
    return loss._counted(y_true, y_pred, values)


class FunctionLoss(Loss):
    function: Function

    _known_as = "_Function"

    @property
    def _kind(self) -> str:
        return getattr(self.function, "__name__", "loss")

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self.function(y_true, y_pred)


class Formula(Loss):
    """The base of ggnet's own losses."""

    _positions = "reduction name dtype"

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return run_or_trace(lambda: self._per_row(*targets.floats(y_true, y_pred)))

    def _aligned(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return targets.aligned(y_true, y_pred, self._kind)


class Elementwise(Formula):
    """A loss with a term per output element, so that weights may be per element too."""

    @property
    def _axis(self) -> int:
        return -1

    def _elements(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise NotImplementedError

    def _joined(self, elements: Tensor) -> Tensor:
        return f.mean(elements, self._axis) if elements.ndim > 1 else elements

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self._joined(self._elements(y_true, y_pred))

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if weight is None or not targets.is_per_element(weight, y_pred) or overridden(type(self), "call"):
            return super()._values(y_true, y_pred, weight)
        weight = targets.spread(weight, y_pred, self._kind)
        return self._joined(self._elements(y_true, y_pred) * weight), f.mean(weight, self._axis)

    def _error(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return f.subtract(y_pred, self._aligned(y_true, y_pred))


def _own_fields(cls: type) -> list[str]:
    return [name for name in fields_of(cls) if name not in fields_of(Loss)]


def own_arguments(cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a class's plain function, by name. It has the class's, less the ones that all losses have."""
    known = _own_fields(cls)
    given = dict(zip(known, args, strict=False))
    if len(args) > len(known) or given.keys() & kwargs.keys():
        raise ArgumentTypeError(f"The function of {cls.__name__} takes ({', '.join(['y_true', 'y_pred', *known])}).")
    return given | kwargs


def _described(cls: type, remark: str) -> str:
    """It only names the arguments, since their descriptions would have to be read from the source."""
    own = ", ".join(f"`{name}`" for name in _own_fields(cls))
    rest = f"are the class's own arguments, in this order: {own}" if own else "must be empty"
    title = f"gg.{'losses' if issubclass(cls, Loss) else 'metrics'}.{cls.__name__}"
    summary = f"The values of `{title}` for the targets `y_true` and the outputs `y_pred`, not yet reduced."
    return "\n\n".join(filter(None, [summary, remark, f"`*args` and `**kwargs` {rest}."]))


def publish(function: Callable[..., Any], cls: type, module: str, remark: str = "") -> Callable[..., Any]:
    """Makes it the plain function of `cls` in `gg.<module>`, where files and pickles find it."""
    name = function.__name__ = function.__qualname__ = names.snake_case(cls.__name__)
    function.__module__ = f"ggnet.{module}"
    function.__doc__ = function.__doc__ or _described(cls, remark)
    CLASSES[function], FUNCTIONS[f"{module}.{name}"] = cls, function
    return function


def as_function(cls: type[Loss], module: str = "losses", *, keeps_vectors: bool = False) -> Callable[..., Any]:
    """To a class, a vector is a batch. To its function it is one row, as in Keras, unless `keeps_vectors`."""

    def function(y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        loss = cls(**own_arguments(cls, args, kwargs))

        def build() -> Tensor:
            y, output = targets.floats(y_true, y_pred)
            values: Tensor = loss.call(y, output)
            is_one_row = y.ndim == output.ndim == values.ndim == 1 and not keeps_vectors
            return f.mean(values) if is_one_row else values

        return run_or_trace(build)

    remark = f"Two vectors give {'a number for each element, unlike in Keras' if keeps_vectors else 'one number'}."
    return publish(function, cls, module, remark if issubclass(cls, Elementwise) else "")


def class_behind(function: Any) -> Any:
    """None unless it is one of ggnet's plain functions. A user's callable need not be hashable."""
    return next((cls for known, cls in CLASSES.items() if known is function), None)
