"""Penalties on weights or activations, added to the loss."""

from typing import Annotated, Any

from ggnet.base import checks, later, serializing
from ggnet.base.checks import NonNegative
from ggnet.base.configurable import Configurable, look_up, name_or_callable
from ggnet.errors import ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph.tensor import as_tensor
from ggnet.tracing.function import run_or_trace

__all__ = [
    "L1", "L1L2", "L2", "OrthogonalRegularizer", "Regularizer", "deserialize", "get", "l1", "l1_l2", "l2",
    "orthogonal_regularizer", "serialize",
]  # fmt: skip


class Regularizer(Configurable):
    """The base class. A subclass defines `__call__(x)` in `gg.ops` and returns a scalar, which is added to the loss."""

    _family = "regularizer"

    def __call__(self, x: Any) -> Any:
        raise StateError(f"{type(self).__name__} does not define `__call__`.")


class L1(Regularizer):
    """The penalty `l1 * sum(abs(x))`."""

    l1: NonNegative = 0.01
    """Its strength."""

    def __call__(self, x: Any) -> Any:
        return run_or_trace(lambda: self.l1 * f.sum(f.abs(x)))


class L2(Regularizer):
    """The penalty `l2 * sum(x * x)`.

    Example:
        >>> float(gg.regularizers.L2(0.5)(np.array([1.0, 3.0])))
        5.0
        >>> layer = L.Dense(4, kernel_regularizer=gg.regularizers.L2(1e-4))
    """

    l2: NonNegative = 0.01
    """Its strength."""

    def __call__(self, x: Any) -> Any:
        return run_or_trace(lambda: self.l2 * f.sum(f.square(x)))


class L1L2(Regularizer):
    """The penalty `l1 * sum(abs(x)) + l2 * sum(x * x)`."""

    l1: NonNegative = 0.0
    """The strength of the first term."""
    l2: NonNegative = 0.0
    """The strength of the second."""

    def __call__(self, x: Any) -> Any:
        return L1(self.l1)(x) + L2(self.l2)(x)


class OrthogonalRegularizer(Regularizer):
    """A penalty on the mean absolute cosine between two of a matrix's rows or columns."""

    factor: NonNegative = 0.01
    """What that mean is multiplied by."""
    mode: Annotated[str, checks.one_of("rows", "columns")] = "rows"
    """"rows" or "columns"."""

    def __call__(self, inputs: Any) -> Any:
        def build() -> Any:
            if (matrix := as_tensor(inputs)).ndim != 2:
                raise ShapeError(f"OrthogonalRegularizer needs a matrix, got the shape {matrix.shape}.")
            units = f.normalize(matrix if self.mode == "rows" else f.transpose(matrix))
            count = units.shape[0]
            cosines = f.matmul(units, f.transpose(units)) * f.not_equal(f.arange(count)[:, None], f.arange(count))
            return f.sum(f.abs(cosines)) * (self.factor / max(count * (count - 1), 1))

        return run_or_trace(build)


l1, l2, l1_l2, orthogonal_regularizer = L1, L2, L1L2, OrthogonalRegularizer
_BY_NAME = {"l1": L1, "l2": L2, "l1_l2": L1L2, "orthogonal_regularizer": OrthogonalRegularizer}


def get(identifier: Any) -> Any:
    """The regularizer for `identifier`: a name such as "l2", or what `serialize` gave.

    None or a callable is returned as it is.
    """
    identifier = serializing.revived(identifier, "regularizer")
    if isinstance(identifier, str):
        return look_up(identifier, _BY_NAME, "regularizer")()
    return identifier


RegularizerLike = Annotated[Any, name_or_callable(get, "regularizer")]

serialize, deserialize = serializing.for_module("regularizer", get)
later.serve(globals())
