"""An optimizer's rate and count: plain numbers, with the methods that scripts call on Keras's variables."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ggnet.base.watching import Opaque


class _Reading(Opaque):
    _plain: type
    _dtype: type
    _owner: Callable[[], Any]
    _setter: Callable[[Any, Any], None]

    @classmethod
    def of(cls, number: float, optimizer: Any, setter: Callable[[Any, Any], None]) -> Self:
        reading = cls(number)  # type: ignore[call-arg]
        # A log that keeps it must not keep the optimizer's memory.
        vars(reading).update(_owner=weakref.ref(optimizer), _setter=setter)
        return reading

    def numpy(self) -> Any:
        return self._dtype(self)

    value = property(numpy)

    def assign(self, value: Any) -> None:
        """Sets the optimizer's own. This number stays as it was."""
        if (optimizer := self._owner()) is not None:
            self._setter(optimizer, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._plain, (self._plain(self),)


class RateReading(_Reading, float):
    _plain, _dtype = float, np.float32


class CountReading(_Reading, int):
    _plain, _dtype = int, np.int64
