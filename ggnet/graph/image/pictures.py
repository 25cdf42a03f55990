"""What the functions on images share: they compute on float batches with the channels last."""

from typing import Any

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import sliding
from ggnet.graph.dtypes import INT
from ggnet.graph.primitives import as_float
from ggnet.graph.tensor import Tensor, as_tensor, exact


def rounded(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    whole = f.floor(size := f.abs(x))
    return f.multiply(f.sign(f.stop_gradient(x)), whole + (size - whole > 0.5 - 2**-25))


def typed_like(y: Tensor, x: Tensor) -> Tensor:
    """Integers stay integers."""
    return f.cast(rounded(y), INT) if exact(x).dtype == INT else y


class Pictures:
    """The `images` of a call, as they came and as a batch `x`. With `rank=3` they are volumes."""

    def __init__(self, owner: str, images: Any, data_format: Any, rank: int = 2) -> None:
        self.owner, self.given = owner, as_tensor(images)
        self.format = self.checked("data_format", data_format, sliding.data_format)
        if self.given.ndim not in (rank + 1, rank + 2):
            raise ShapeError(
                f"{owner} takes one {'image' if rank == 2 else 'volume'} with {rank + 1} axes, channels included, "
                f"or a batch of them, got the shape {self.given.shape}."
            )
        self.is_single = self.given.ndim == rank + 1
        self.x = sliding.channels_last(as_float(self.given[None] if self.is_single else self.given), self.format)

    def checked(self, argument: str, value: Any, check: checks.Check) -> Any:
        return checks.checked(self.owner, argument, value, check)

    def restored(self, y: Tensor) -> Tensor:
        """A batch with its axes as the images had them."""
        y = sliding.restored(y, self.format)
        return f.squeeze(y, 0) if self.is_single else y

    def restored_with_type(self, y: Tensor) -> Tensor:
        return typed_like(self.restored(y), self.given)
