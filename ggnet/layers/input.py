"""Where a model's data comes in."""

from collections.abc import Sequence
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import OptionalCount
from ggnet.errors import ArgumentError
from ggnet.graph import dtypes
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import open_shape
from ggnet.layers.symbolic import OpenShape, Spec, Symbol, symbol_of


class InputLayer(Layer):
    """The layer behind `Input`, which a `Sequential` also takes as its first.

    Keras 2's `batch_input_shape` is accepted for `batch_shape`.

    Shapes:
        output: (batch, shape...)
    """

    shape: Annotated[OpenShape | None, checks.optional(open_shape)] = None
    """The shape of one row. None in it is a free length."""
    batch_size: OptionalCount = None
    """Accepted as in Keras. Any number of rows can run."""
    dtype: Annotated[str | None, checks.optional(dtypes.declared_or_string)] = None
    """The type that data is converted to, as by `ops.cast`, or "string". None is "float32"."""
    batch_shape: Annotated[OpenShape | None, checks.optional(open_shape)] = None
    """In place of `shape`: the same with the batch first."""

    _fixed = "shape", "batch_shape", "input_shape"

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in ("sparse", "ragged", "optional"):
            checks.checked("Input", name, arguments.pop(name, None), checks.one_of(None, False))
        if "batch_input_shape" in arguments:
            arguments["batch_shape"] = arguments.pop("batch_input_shape")
        return super()._as_fields(arguments)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape is None and self.input_shape is not None:
            self.__dict__["shape"] = self.input_shape
        if (self.shape is None) == (not self.batch_shape):
            raise ArgumentError("Input needs either `shape`, such as (6,) for rows of 6 numbers, or `batch_shape`.")
        self.built = True

    @property
    def _shape(self) -> OpenShape:
        # Any number of rows can run, whatever batch size was declared.
        return (None, *(self.batch_shape[1:] if self.batch_shape else self.shape or ()))

    def _symbol(self) -> Symbol:
        symbol = symbol_of(Spec(self._shape, None, dtypes.input_held_as(self.dtype)), self)
        self._remember(symbol.call)
        return symbol

    @property
    def output(self) -> Any:
        """The symbolic tensor that stands for the data."""
        return super().output if any(call() for call in self._calls) else self._symbol()


def Input(
    shape: Sequence[int | None] | None = None,
    batch_size: int | None = None,
    dtype: Any = None,
    sparse: bool | None = None,
    ragged: bool | None = None,
    batch_shape: Sequence[int | None] | None = None,
    name: str | None = None,
    *,
    optional: bool = False,
) -> Symbol:
    """A symbolic tensor that stands for a model's data.

    Args:
        shape: The shape of one row, without the batch. None in it is a free length.
        batch_size: Accepted as in Keras. Any number of rows can run.
        dtype: The type that data is converted to, as by `ops.cast`, or "string". None is "float32". Ids from 2²⁴ on
            need "int32".
        sparse: Must be None or False.
        ragged: Must be None or False.
        batch_shape: In place of `shape`: the same with the batch first.
        name: The key of its data in a dict. None makes one up.
        optional: Must be False.

    Example:
        >>> (gg.Input((None, 3)) >> L.Dense(5)).shape
        (None, None, 5)
    """
    arguments: dict[str, Any] = {"shape": shape, "batch_shape": batch_shape, "name": name}
    return InputLayer(
        batch_size=batch_size, dtype=dtype, sparse=sparse, ragged=ragged, optional=optional, **arguments
    )._symbol()
