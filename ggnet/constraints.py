"""Limits on weights, which every optimizer applies after each update."""

from typing import Annotated, Any

from ggnet.base import checks, later, serializing
from ggnet.base.checks import Fraction, NonNegative
from ggnet.base.configurable import Configurable, look_up, name_or_callable
from ggnet.errors import ArgumentError
from ggnet.graph import functions as f
from ggnet.tracing.function import run_or_trace

__all__ = [
    "Constraint", "MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm", "deserialize", "get", "max_norm", "min_max_norm",
    "non_neg", "serialize", "unit_norm",
]  # fmt: skip

_EPSILON = 1e-7
_Axes = Annotated[int | tuple[int, ...] | None, checks.optional(checks.one_or_many(checks.integer()))]


class Constraint(Configurable):
    """The base class. A subclass defines `__call__(w)` in `gg.ops`, and returns the value that the weight gets.

    The optimizer applies it after each update. Give it to a layer, as in `kernel_constraint="non_neg"`.
    """

    _family = "constraint"

    def __call__(self, w: Any) -> Any:
        return w


class NonNeg(Constraint):
    """Sets negative values to 0."""

    def __call__(self, w: Any) -> Any:
        return run_or_trace(lambda: f.maximum(w, 0.0))


class _Rescaling(Constraint):
    def _wanted(self, norms: Any) -> Any:
        raise NotImplementedError

    def __call__(self, w: Any) -> Any:
        def rescaled() -> Any:
            # A sum that has overflowed would make NaN.
            norms = f.sqrt(f.minimum(f.sum(f.square(w), vars(self)["axis"], keepdims=True), 3e38))
            return f.multiply(w, self._wanted(norms) / (_EPSILON + norms))

        return run_or_trace(rescaled)


class MaxNorm(_Rescaling):
    """Shrinks each vector along `axis` whose norm is above `max_value`.

    Example:
        >>> gg.constraints.MaxNorm(5)(np.array([[6.0], [8.0]])).round(3).tolist()
        [[3.0], [4.0]]
    """

    max_value: NonNegative = 2
    """The largest Euclidean norm."""
    axis: _Axes = 0
    """The axis, or the axes, of a vector; None is all. For a `Dense` kernel, 0 is each unit's incoming weights."""

    def _wanted(self, norms: Any) -> Any:
        return f.minimum(norms, self.max_value)


class UnitNorm(_Rescaling):
    """Scales each vector along `axis` to a norm of 1."""

    axis: _Axes = 0
    """The axis, or the axes, of a vector; None is all. For a `Dense` kernel, 0 is each unit's incoming weights."""

    def _wanted(self, norms: Any) -> Any:
        return 1.0


class MinMaxNorm(_Rescaling):
    """Moves the norm of each vector along `axis` into a range."""

    min_value: NonNegative = 0.0
    """The smallest Euclidean norm."""
    max_value: NonNegative = 1.0
    """The largest."""
    rate: Fraction = 1.0
    """The share of the way into the range that each update goes."""
    axis: _Axes = 0
    """The axis, or the axes, of a vector; None is all. For a `Dense` kernel, 0 is each unit's incoming weights."""

    def __post_init__(self) -> None:
        if self.min_value > self.max_value:
            raise ArgumentError(f"MinMaxNorm: min_value={self.min_value} is above max_value={self.max_value}.")

    def _wanted(self, norms: Any) -> Any:
        return self.rate * f.clip(norms, self.min_value, self.max_value) + (1 - self.rate) * norms


max_norm, min_max_norm, non_neg, unit_norm = MaxNorm, MinMaxNorm, NonNeg, UnitNorm
_BY_NAME = {"max_norm": MaxNorm, "min_max_norm": MinMaxNorm, "non_neg": NonNeg, "unit_norm": UnitNorm}


def get(identifier: Any) -> Any:
    """The constraint for `identifier`: a name such as "non_neg", or what `serialize` gave.

    None or a callable is returned as it is.
    """
    identifier = serializing.revived(identifier, "constraint")
    if isinstance(identifier, str):
        return look_up(identifier, _BY_NAME, "constraint")()
    return checks.checked("constraints.get", "identifier", identifier, _check)


_check = name_or_callable(get, "constraint")
ConstraintLike = Annotated[Any, _check]

serialize, deserialize = serializing.for_module("constraint", get)
later.serve(globals())
