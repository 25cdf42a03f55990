"""The arrays that ops, layers and losses give outside a trace."""

from typing import Any, SupportsIndex

import numpy as np

from ggnet.base import tree
from ggnet.graph.tensor import Array


class Result(np.ndarray[Any, Any]):
    """A NumPy array that also has what programs use of a tensor."""

    #: "bool" or "int32" where Keras has that type, and this array has floats. A view does not inherit it.
    stands_for: str | None = None

    def numpy(self) -> Array:
        """A plain array, with the type that it has in Keras."""
        return np.array(self, self.stands_for)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(tree.transform(_as_in_keras, key))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A reduction gives a number, as that of a plain array does.
        return array[()] if return_scalar or (not array.ndim and array is not self) else array.view(Result)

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
