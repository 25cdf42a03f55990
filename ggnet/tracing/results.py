"""The arrays that ops, layers and losses give outside a trace."""

from typing import Any, SupportsIndex

import numpy as np

from ggnet.base import tree
from ggnet.graph.tensor import Array, remembered_mask


def _with_numpy(kind: type) -> type:
    return type(kind.__name__, (kind,), {"numpy": lambda self: kind(self), "__slots__": (), "__hash__": kind.__hash__})


#: For `y[0].numpy()`. NumPy's two bools cannot be subclassed.
_NUMBERS = {kind: _with_numpy(kind) for kind in (np.float32, np.float64, np.int32, np.int64, np.uint8)}


def _as_result(x: Any) -> Any:
    return _NUMBERS[type(x)](x) if type(x) in _NUMBERS else x


class Result(np.ndarray[Any, Any]):
    """A NumPy array that also has what programs use of a tensor."""

    #: "bool" or "int32" where Keras has that type, and this array has floats. A view does not inherit it.
    stands_for: str | None = None

    def numpy(self) -> Any:
        """A plain array, with the type that it has in Keras. With no axes, a number or a string."""
        values = np.array(self)
        # It may have been written to since.
        if self.stands_for and np.isfinite(values).all() and np.array_equal(values, values.astype(self.stands_for)):
            values = values.astype(self.stands_for)
        return values[()]

    @property
    def _keras_mask(self) -> Array | None:
        mask = remembered_mask(self)
        return None if mask is None else mask.astype(bool).view(Result)

    def __getitem__(self, key: Any) -> Any:
        return _as_result(super().__getitem__(tree.transform(_as_in_keras, key)))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A reduction gives a number, as that of a plain array does.
        is_number = return_scalar or (not array.ndim and array is not self)
        return _as_result(array[()]) if is_number else array.view(Result)

    def __invert__(self) -> Any:
        return np.invert(_as_in_keras(self))

    def __and__(self, other: Any) -> Any:
        return np.bitwise_and(_as_in_keras(self), _as_in_keras(other))

    def __or__(self, other: Any) -> Any:
        return np.bitwise_or(_as_in_keras(self), _as_in_keras(other))

    __rand__, __ror__ = __and__, __or__

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _as_in_keras(x: Any) -> Any:
    return x.numpy() if isinstance(x, Result) and x.stands_for else x
