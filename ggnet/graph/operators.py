"""Python's operators, for graph tensors and for the symbols of functional models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnet.base.warning import users_line
from ggnet.base.watching import Opaque
from ggnet.errors import ArgumentTypeError

#: NumPy turns `array + tensor` into a call of its own function with this name.
OPERATORS = (
    "add subtract multiply divide floor_divide remainder power matmul greater greater_equal less less_equal equal "
    "not_equal bitwise_and bitwise_or"
).split()
_RENAMED = {"remainder": "mod", "bitwise_and": "logical_and", "bitwise_or": "logical_or"}


class Operators(Opaque):
    __slots__ = ()
    shape: tuple[Any, ...]
    dtype: str

    def _apply(self, function: str, *args: Any) -> Any:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Any:
        """With its axes in reverse order."""
        return self._apply("transpose", self)

    def __add__(self, other: Any) -> Any:
        return self._apply("add", self, other)

    def __radd__(self, other: Any) -> Any:
        return self._apply("add", other, self)

    def __sub__(self, other: Any) -> Any:
        return self._apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._apply("subtract", other, self)

    def __mul__(self, other: Any) -> Any:
        return self._apply("multiply", self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._apply("multiply", other, self)

    def __truediv__(self, other: Any) -> Any:
        return self._apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self._apply("divide", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self._apply("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._apply("floor_divide", other, self)

    def __mod__(self, other: Any) -> Any:
        return self._apply("mod", self, other)

    def __rmod__(self, other: Any) -> Any:
        return self._apply("mod", other, self)

    def __pow__(self, other: Any) -> Any:
        return self._apply("power", self, other)

    def __rpow__(self, other: Any) -> Any:
        return self._apply("power", other, self)

    def __matmul__(self, other: Any) -> Any:
        return self._apply("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._apply("matmul", other, self)

    def __neg__(self) -> Any:
        return self._apply("negative", self)

    def __pos__(self) -> Any:
        return self._apply("copy", self)

    def __abs__(self) -> Any:
        return self._apply("abs", self)

    def __gt__(self, other: Any) -> Any:
        return self._apply("greater", self, other)

    def __ge__(self, other: Any) -> Any:
        return self._apply("greater_equal", self, other)

    def __lt__(self, other: Any) -> Any:
        return self._apply("less", self, other)

    def __le__(self, other: Any) -> Any:
        return self._apply("less_equal", self, other)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else self._apply("equal", self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None else self._apply("not_equal", self, other)

    __hash__ = object.__hash__

    def __and__(self, other: Any) -> Any:
        return self._apply("logical_and", self, other)

    def __or__(self, other: Any) -> Any:
        return self._apply("logical_or", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Any:
        return self._apply("logical_not", self)

    def __getitem__(self, key: Any) -> Any:
        return self._apply("get_item", self, key)

    def _refusal(self, lack: str, advice: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"A symbolic tensor {lack}. {advice}{users_line()}")

    def _known(self) -> Any:
        """Its values, if they follow from constants alone."""
        return None

    def _values(self, lack: str, advice: str, is_single: bool = True) -> Any:
        if (values := self._known()) is None or (is_single and values.size > 1):
            raise self._refusal(lack, advice)
        return values.item() if is_single else values

    def __bool__(self) -> bool:
        return bool(self._values("has no truth value", "Use gg.ops.where or gg.ops.cond instead of `if`."))

    def __float__(self) -> float:
        advice = "Compute with gg.ops, and return the tensor to get its value after the call."
        return float(self._values("is no Python number", advice))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __int__(self) -> int:
        return int(float(self))

    def item(self) -> Any:
        return float(self)

    def numpy(self) -> Any:
        return self.__array__()

    def __index__(self) -> int:
        complaint = "is no Python integer", "Use gg.ops.take for an index, and a Python number for a size."
        if not float(value := self._values(*complaint)).is_integer():
            raise self._refusal(*complaint)
        return int(value)

    def __iter__(self) -> Iterator[Any]:
        if not self.shape or self._known() is None:
            raise self._refusal("cannot be iterated", "Use gg.ops.unstack, an index or gg.ops.scan.")
        return (self[index] for index in range(self.shape[0]))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and ufunc.__name__ in OPERATORS:
            operands = (x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs)
            return self._apply(_RENAMED.get(ufunc.__name__, ufunc.__name__), *operands)
        arrays = (x.__array__() if isinstance(x, Operators) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        advice = "Use the functions in gg.ops, and return what you want as an array."
        return np.asarray(self._values("has no value for NumPy", advice, is_single=False), dtype)
