"""What layers ask of their input's shape. `Layer` adds the layer's name and the shape to each message."""

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph.tensor import Tensor
from ggnet.layers.symbolic import OpenShape

open_shape = checks.sequence(checks.optional(checks.count))


def feature_count(shape: OpenShape, rank: int | None = None, axis: int = -1) -> int:
    """For `build`: the size of an axis that weights depend on."""
    require_rank(shape, rank)
    if not -len(shape) < axis < len(shape) or axis == 0:
        raise ShapeError(f"axis={axis} is not one of its axes after the batch.")
    if (size := shape[axis]) is None:
        raise ShapeError(f"The size of axis {axis} must be known, not None.")
    return size


def require_rank(shape: OpenShape, rank: int | None) -> None:
    if len(shape) < 2 if rank is None else len(shape) != rank:
        raise ShapeError(f"It needs {rank or 'at least 2'} axes, the first being the batch.")


def require_features(x: Tensor, size: int, rank: int | None = None, axis: int = -1) -> None:
    """For `call`: the input must match the one that the weights were made for."""
    if feature_count(x.shape, rank, axis) != size:
        built_for = tuple(size if index == axis % x.ndim else None for index in range(x.ndim))
        raise ShapeError(f"Its weights were made for the shape {built_for}.")


def require_steps(shape: OpenShape) -> None:
    if len(shape) < 3:
        raise ShapeError("It needs at least 3 axes: the batch, the time, and what the inner layer takes.")
