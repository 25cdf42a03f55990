"""Tensors that keep a value between runs."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, cast

import numpy as np

from ggnet.base import checks, seeds
from ggnet.base.machine import require_memory
from ggnet.base.warning import users_line, warn
from ggnet.base.watching import Edits
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, ShapeError, StateError
from ggnet.graph import trace
from ggnet.graph.casts import cast as cast_to
from ggnet.graph.dtypes import BOOL, EXACT, FLOAT, INT, handed_out, held_as
from ggnet.graph.operators import OPERATORS, Operators
from ggnet.graph.primitives import as_float, stop_gradient
from ggnet.graph.tensor import VARIABLE, Array, Shape, Tensor, as_tensor, constant, copy

if TYPE_CHECKING:
    from ggnet.backend.packed import Packed
    from ggnet.graph.low_rank import Adapter


#: Roles. A loose variable belongs to whichever layer has it as an attribute. State is no weight, and changes in
#: prediction too. A total is a metric's state, which the processes of a job add up.
OWNED, LOOSE, STATE, TOTAL = "owned", "loose", "state", "total"
_QUANTIZED = "it is quantized. Call model.dequantize() first, or train adapters with gg.lora."
_NOT_LEARNED = (
    "it holds statistics or integers, or was made with trainable=False. "
    "To train a variable later, make it trainable, and then set `trainable = False` until then."
)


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
    """A weight or a piece of state: a tensor that keeps its value between runs.

    As an attribute of your own layer or model, it is among the weights, so it is trained, frozen and saved. Outside a
    trace, arithmetic on it gives NumPy arrays. It has a `name`, a `shape` and a `dtype`. Make it once, outside any
    traced function.

    Args:
        initializer: The first value, as an array or a number; or an initializer or its name.
        shape: Needed with an initializer.
        dtype: "float32", "int32" or "bool". An int32 one holds sizes below `2**24`, and raises past that.
        trainable: Whether training changes it. One of integers or bools is never trained.
        name: What messages call it. None means "variable".

    Example:
        >>> total = gg.Variable("zeros", (2,))
        >>> total.assign_add([1.0, 2.0])
        >>> total.numpy().tolist()
        [1.0, 2.0]
    """

    __slots__ = (
        "__weakref__", "_trainable", "adapter", "constraint", "learned", "name", "path", "regularizer", "role",
        "storage",
    )  # fmt: skip

    storage: Storage
    #: Set by `initializers`, which lies above this package.
    initializer_for: ClassVar[Callable[[Any], Any]]

    def __init__(
        self,
        initializer: Any,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        trainable: Any = True,
        *,
        name: str | None = None,
    ) -> None:
        if isinstance(shape, str) and isinstance(dtype, bool):  # as in the pickles of version 0.1.0
            self._start(initializer, shape, dtype, trainable)
            return
        if trace.current().is_sealed and not trace.is_building():
            raise StateError(
                f"Each trace would make this variable anew. Make it once, outside the function.{users_line()}"
            )
        sizes = checks.checked("Variable", "shape", shape, checks.optional(checks.sequence(checks.count)))
        if isinstance(initializer, str) or callable(initializer):
            if sizes is None:
                raise ArgumentTypeError(f"Variable: the initializer {initializer!r:.100} needs a `shape`.")
            require_memory(8 * math.prod(sizes), f"A variable of shape {sizes}")
            with trace.suspended():
                initializer = Variable.initializer_for(initializer)(sizes, dtype=FLOAT)
        value = constant(initializer.numpy() if isinstance(initializer, Tensor) else initializer)
        if (kind := held_as(dtype or value.dtype, "Variable")) not in (FLOAT, INT, BOOL):
            raise ArgumentError(f"Variable: `dtype` must be float32, int32 or bool, got {dtype!r}.")
        label = checks.checked("Variable", "name", name, checks.optional(checks.text)) or "variable"
        is_learned = checks.checked("Variable", "trainable", trainable, checks.flag) and kind == FLOAT
        self._start(np.broadcast_to(np.float32(0), sizes or value.shape), label.replace("/", "_"), is_learned)
        self.dtype, self.role = kind, STATE
        # As state, it may start at infinity.
        self.storage = HostStorage(self.convert(value.attrs.get("whole", value.attrs["value"])))
        self.role = LOOSE

    def _start(self, value: Array, name: str, trainable: bool, regularizer: Any = None) -> None:
        super().__init__(VARIABLE, (), value.shape)
        self.serial, self.name, self.role = -1, name, OWNED
        #: The name, after that of the layer that made it: "dense/kernel".
        self.path = name
        self.regularizer = regularizer
        #: A function of the weight, whose result the weight gets after each update.
        self.constraint: Any = None
        self.adapter: Adapter | None = None
        #: False for running statistics, which no unfreezing makes trainable.
        self.learned = self._trainable = trainable
        self.storage = HostStorage(np.asarray(value, np.float32))

    @classmethod
    def of(cls, value: Array, name: str = "", trainable: bool = False, regularizer: Any = None) -> Self:
        """One of ggnet's own, which takes `value` over as it is."""
        variable = object.__new__(cls)
        variable._start(value, name, trainable, regularizer)
        return variable

    @classmethod
    def zeros(cls, shape: Shape, name: str = "") -> Self:
        require_memory(4 * int(np.prod(shape, dtype=object)), f"A tensor of shape {shape}")
        return cls.of(np.zeros(shape, np.float32), name)

    @property
    def trainable(self) -> bool:
        """Whether training changes it. Set it to freeze or unfreeze.

        It stays False, with a warning, for running statistics, a quantized weight, and one made with `trainable=False`.
        """
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        set_trainable(self, value)
        if value and not self._trainable:
            why = _QUANTIZED if self.packed else _NOT_LEARNED
            warn(f"The variable {self.path!r} stays frozen: {why}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "constraint":
            checks.checked("Variable", name, value, checks.optional(checks.function))
        Edits.total += name in ("regularizer", "constraint") and getattr(self, name, value) is not value
        super().__setattr__(name, value)

    @property
    def packed(self) -> "Packed | None":
        """The storage of a quantized weight."""
        return cast("Packed", self.storage) if hasattr(self.storage, "words") else None

    @property
    def is_state(self) -> bool:
        return self.role in (STATE, TOTAL)

    @property
    def nbytes(self) -> int:
        """The memory that its value takes."""
        return self.packed.nbytes if self.packed else 4 * self.size

    def numpy(self) -> Array:
        """A copy of the value, as a NumPy array."""
        return self.storage.read().astype(handed_out(self.dtype), copy=False)

    @property
    def value(self) -> Any:
        """What it holds now: an array or, in a trace, a tensor."""
        return copy(as_tensor(self)) if trace.is_active() else self.numpy()

    def assign(self, value: Any) -> None:
        """Set it to `value`, which must have its shape.

        In a trace, the assignment holds from its line on, and for good once the run succeeds. No gradient passes
        through it. What a layer's `call` assigns to its weights is dropped in `predict` and `evaluate`, unless their
        step is your own.
        """
        if (current := trace.active()) is None or (trace.is_building() and not isinstance(value, Tensor)):
            return self.write(self.convert(value))
        value = as_tensor(value)
        self._require_shape(value.shape, self.name)
        if self.packed:
            raise self.packed.refusal(repr(self.name))
        if self.adapter and current.is_in_layer:
            raise StateError(f"{trace.scope()} assigns to {self.name!r}, which therefore cannot have a LoRA adapter.")
        # A body's nodes are copied, and `versions` would not know the copies.
        value = stop_gradient(value) if current.is_nested else value
        current.updates[self] = new = copy(cast_to(value, self.dtype), is_assigned=True)
        current.versions[new] = self
        if self.dtype == INT:
            current.checks.append(
                trace.RangeCheck(abs(as_float(new)), EXACT, f"sizes in the int32 variable {self.name!r}")
            )

    def write(self, array: Array) -> None:
        if not seeds.is_rehearsing():
            self.storage.write(array)

    def assign_add(self, value: Any) -> None:
        """`assign` the sum of the current value and `value`."""
        self.assign(self._operand(value) + value)

    def assign_sub(self, value: Any) -> None:
        """`assign` the current value less `value`."""
        self.assign(self._operand(value) - value)

    def _operand(self, other: Any) -> Any:
        return self if trace.is_active() and (isinstance(other, Tensor) or not trace.is_building()) else self.numpy()

    def convert(self, value: Any, name: str = "") -> Array:
        """`value` as this variable would hold it. Messages call the variable `name`."""
        name = name or self.name
        require_memory(5 * self.size, f"The value for the weight {name!r}")
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value, np.float32, order="C")
        except (TypeError, ValueError):
            if isinstance(value, Tensor):
                raise
            raise DataError(f"The weight {name!r} takes numbers, got {value!r:.100}.") from None
        self._require_shape(array.shape, name)
        if not (self.is_state or np.isfinite(array).all()):
            raise DataError(f"The value for the weight {name!r} holds NaN or infinity.")
        if self.dtype != FLOAT:
            array = np.asarray(np.trunc(array) if self.dtype == INT else array != 0, np.float32)
            if not (np.abs(array) < EXACT).all():
                raise DataError(f"The int32 variable {name!r} holds sizes below {EXACT:,}, got {value!r:.100}.")
        if self.packed and not np.array_equal(array, self.numpy()):
            raise self.packed.refusal(repr(name))
        return array

    def _require_shape(self, shape: Shape, name: str) -> None:
        if shape != self.shape:
            raise ShapeError(f"The weight {name!r} has shape {self.shape}, got {shape}.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return super().__float__() if trace.is_active() else float(self.numpy().item())

    def __bool__(self) -> bool:
        return super().__bool__() if trace.is_active() else bool(self.numpy())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # In a trace, NumPy would see today's value for good.
        if trace.is_active() and (kwargs or ufunc.__name__ not in OPERATORS):
            Tensor.__array__(self)
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def _apply(self, function: str, *args: Any) -> Any:
        """Outside a trace, NumPy computes."""
        has_tensor = any(isinstance(x, Operators) and not isinstance(x, Variable) for x in args)
        if has_tensor or trace.is_active() or trace.is_building():
            return super()._apply(function, *args)
        arrays = [x.numpy() if isinstance(x, Variable) else x for x in args]
        return arrays[0][arrays[1]] if function == "get_item" else getattr(np, function)(*arrays)

    def __eq__(self, other: Any) -> Any:
        # `weight in layer.weights` must work.
        return self is other if isinstance(other, Variable) else super().__eq__(other)

    __hash__ = Tensor.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = {
            "_trainable": self._trainable,
            "role": self.role,
            "path": self.path,
            "dtype": self.dtype,
        }
        state |= {name: x for name in ("constraint", "adapter") if (x := getattr(self, name)) is not None}
        if self.packed:
            state |= {"storage": self.packed, "shape": self.shape}
        # A pickle or a deep copy is one more copy.
        require_memory(2 * self.nbytes, f"A copy of the weight {self.name!r}")
        value = np.zeros(()) if self.packed else self.storage.read()
        return Variable.of, (value, self.name, self.learned, self.regularizer), (None, state)

    def __repr__(self) -> str:
        return f"<Variable {self.name} {self.shape}>"


def set_trainable(variable: Variable, value: bool) -> None:
    """For many at a time, where it goes without saying that some cannot train."""
    variable._trainable = bool(value) and variable.learned and not variable.packed
    Edits.total += 1


#: A function of C code, such as `setattr`, and its arguments.
Action = tuple[Any, ...]


class Ledger(Variable):
    """Zeros at the start of each run. What a run leaves in it goes to its owner on the host.

    `book` takes a view of those floats, raises if they are bad, and returns the action that enters them.
    """

    __slots__ = ("book", "tables", "uses")
    book: Callable[[memoryview], Action]
    #: The most times that one run uses it, and feeds that have a row for each.
    uses: int
    tables: dict[Any, Tensor]

    @classmethod
    def for_owner(cls, owner: Any, size: int, book: Callable[[memoryview], Action]) -> "Ledger":
        """The one of the active trace."""
        ledgers = trace.current().ledgers
        if owner not in ledgers:
            ledgers[owner] = ledger = cls.zeros((size,), type(owner).__name__)
            ledger.role, ledger.book, ledger.uses, ledger.tables = STATE, book, 0, {}
        return ledgers[owner]

    def assign_add(self, value: Any) -> None:
        current = trace.current()
        is_still_zero = not (current.is_nested or self in current.updates)
        self.assign(value if is_still_zero else self + value)
