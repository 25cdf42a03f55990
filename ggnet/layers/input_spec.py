"""What a layer says that it takes."""

from dataclasses import dataclass
from typing import Any

from ggnet.base import tree
from ggnet.errors import ShapeError

__all__ = ["InputSpec"]


@dataclass
class InputSpec:
    """As a layer's `input_spec`, it has the shape of each call's input checked. None stands for anything.

    Args:
        dtype: Kept, but not checked.
        shape: The input's shape, with the batch, whose size is not checked.
        ndim: The number of axes.
        max_ndim: The most axes.
        min_ndim: The fewest axes.
        axes: The sizes of some axes, such as `{-1: 8}`.
        allow_last_axis_squeeze: Whether a last size of 1 in `shape` may be missing. The exact number of axes is then
            not checked.
        name: Shown in the error.
        optional: Kept, but changes nothing.
    """

    dtype: Any = None
    shape: Any = None
    ndim: int | None = None
    max_ndim: int | None = None
    min_ndim: int | None = None
    axes: dict[int, int | None] | None = None
    allow_last_axis_squeeze: bool = False
    name: str | None = None
    optional: bool = False

    def _accepts(self, shape: tuple[int | None, ...]) -> bool:
        rank, wanted = len(shape), tuple(self.shape or ())
        if self.allow_last_axis_squeeze:
            wanted = wanted[:-1] if wanted[-1:] == (1,) else wanted
        elif (len(wanted) or self.ndim or rank) != rank:
            return False
        # The batch is free, as in `Input`.
        sizes = dict(list(enumerate(wanted))[1:]) | (self.axes or {})
        return (self.min_ndim or 0) <= rank <= (self.max_ndim or rank) and all(
            -rank <= axis < rank and (size is None or shape[axis] in (None, size)) for axis, size in sizes.items()
        )


def require_fit(specs: Any, inputs: Any) -> None:
    for spec, x in zip(*(tree.leaves(tree.with_sorted_keys(side)) for side in (specs, inputs)), strict=False):
        if isinstance(spec, InputSpec) and hasattr(x, "shape") and not spec._accepts(tuple(x.shape)):
            wanted = ", ".join(f"{name}={value}" for name, value in vars(spec).items() if value)
            raise ShapeError(f"Its `input_spec` asks for {wanted}.")
