"""Tensors that keep a value between runs."""

from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from ggnet.base import seeds
from ggnet.base.machine import require_memory
from ggnet.base.watching import Edits
from ggnet.errors import DataError, ShapeError
from ggnet.graph import trace
from ggnet.graph.primitives import as_float
from ggnet.graph.tensor import VARIABLE, Array, Shape, Tensor

if TYPE_CHECKING:
    from ggnet.backend.packed import Packed


class Storage(Protocol):
    """Where a variable's one current value lives."""

    def read(self) -> Array: ...

    def view(self) -> Array:
        """The value with no copy, where that can be. Only read it, and only under the lock."""

    def write(self, value: Array) -> None: ...


class HostStorage:
    """A value that no program has used yet."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def read(self) -> Array:
        return _copy_of(self.value)

    def view(self) -> Array:
        return self.value

    def write(self, value: Array) -> None:
        self.value = _copy_of(value)


def _copy_of(value: Array) -> Array:
    require_memory(value.nbytes, f"A copy of a tensor of shape {value.shape}")
    return value.copy()


class Variable(Tensor):
    """A weight or a piece of state. `numpy()` copies its value and `assign()` replaces it."""

    __slots__ = ("__weakref__", "_trainable", "learned", "name", "regularizer", "storage")

    def __init__(self, value: Array, name: str = "", trainable: bool = False, regularizer: Any = None) -> None:
        super().__init__(VARIABLE, (), value.shape)
        self.serial = -1
        self.name = name
        self.regularizer = regularizer
        #: False for running statistics, which no unfreezing makes trainable.
        self.learned = self._trainable = trainable
        self.storage: Storage = HostStorage(np.asarray(value, np.float32))

    @classmethod
    def zeros(cls, shape: Shape, name: str = "") -> "Variable":
        require_memory(4 * int(np.prod(shape, dtype=object)), f"A tensor of shape {shape}")
        return cls(np.zeros(shape, np.float32), name)

    @property
    def trainable(self) -> bool:
        """Whether training changes it."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = bool(value) and self.learned and not self.packed
        Edits.total += 1

    def __setattr__(self, name: str, value: Any) -> None:
        Edits.total += name == "regularizer" and hasattr(self, name)
        super().__setattr__(name, value)

    @property
    def packed(self) -> "Packed | None":
        """The storage of a quantized weight."""
        return cast("Packed", self.storage) if hasattr(self.storage, "words") else None

    @property
    def nbytes(self) -> int:
        """The memory that its value takes."""
        return self.packed.nbytes if self.packed else 4 * self.size

    def numpy(self) -> Array:
        """A copy of the value."""
        return self.storage.read()

    def assign(self, value: Any) -> None:
        """Set the value now or, given a tensor inside a layer, when the training step succeeds."""
        if isinstance(value, Tensor) and trace.is_active():
            self._require_shape(value.shape, self.name)
            if self.packed:
                raise self.packed.refusal(repr(self.name))
            trace.current().updates[self] = as_float(value)
        else:
            self.write(self.convert(value))

    def write(self, array: Array) -> None:
        if not seeds.is_rehearsing():
            self.storage.write(array)

    def assign_add(self, value: Any) -> None:
        """`assign` the sum of the current value and `value`."""
        self.assign(self + value if trace.is_active() else self.numpy() + value)

    def convert(self, value: Any, name: str = "") -> Array:
        """`value` as this variable would hold it. Messages call the variable `name`."""
        name = name or self.name
        require_memory(5 * self.size, f"The value for the weight {name!r}")
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value, np.float32, order="C")
        except (TypeError, ValueError):
            raise DataError(f"The weight {name!r} takes numbers, got {value!r:.100}.") from None
        self._require_shape(array.shape, name)
        if not np.isfinite(array).all():
            raise DataError(f"The value for the weight {name!r} holds NaN or infinity.")
        if self.packed and not np.array_equal(array, self.numpy()):
            raise self.packed.refusal(repr(name))
        return array

    def _require_shape(self, shape: Shape, name: str) -> None:
        if shape != self.shape:
            raise ShapeError(f"The weight {name!r} has shape {self.shape}, got {shape}.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __eq__(self, other: Any) -> Any:
        # `weight in layer.weights` must work.
        return self is other if isinstance(other, Variable) else super().__eq__(other)

    __hash__ = Tensor.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = {"_trainable": self._trainable}
        if self.packed:
            state |= {"storage": self.packed, "shape": self.shape}
        # A pickle or a deep copy is one more copy.
        require_memory(2 * self.nbytes, f"A copy of the weight {self.name!r}")
        value = np.zeros(()) if self.packed else self.numpy()
        return Variable, (value, self.name, self.learned, self.regularizer), (None, state)

    def __repr__(self) -> str:
        return f"<Variable {self.name} {self.shape}>"
