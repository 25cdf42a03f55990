"""The nodes of a graph."""

import itertools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from ggnet.base import tree
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph import trace
from ggnet.graph.dtypes import BOOL, FLOAT, INT
from ggnet.graph.operators import Operators

Shape = tuple[int, ...]
Array = NDArray[Any]
_serials = itertools.count()
#: The padding masks of arrays that layers have returned, by the array's id.
_masks: dict[int, Array] = {}


@dataclass(frozen=True, eq=False)
class Op:
    """A kind of node: a primitive, which backends lower by name, or a composite, which has a `definition`.

    `gradient(node, g)` gives one gradient (or None) per input; autodiff undoes broadcasting.
    For a node with several outputs, `g` is a list with None for the unused ones.
    `axes(node, number, axis)` gives the axis of the result that an axis of input `number` becomes, place by place,
    or None if the op mixes those places. An op with no such rule keeps the values in their order, as a reshape does.
    """

    name: str
    gradient: Callable[["Tensor", Any], Sequence["Tensor | None"]] | None = None
    axes: Callable[["Tensor", int, int], int | None] | None = None
    definition: Callable[..., Any] | None = None


PLACEHOLDER, CONSTANT, VARIABLE, OUTPUT = map(Op, ("placeholder", "constant", "variable", "output"))
#: The same values as a new node, perhaps of another type that holds them.
COPY = Op("reshape", lambda y, g: [g])
_KEPT = (
    "A tensor from an earlier call was kept beyond its trace, where it has no value. "
    "Return it from the traced function, or assign it to a gg.Variable."
)


class Tensor(Operators):
    __slots__ = ("attrs", "dtype", "inputs", "mask", "op", "scope", "serial", "shape")
    functions: ClassVar[Any]
    #: Set by `tracing`, since this package computes nothing.
    computed: ClassVar[Callable[["Tensor"], Array]]
    shape: Shape

    def __init__(
        self, op: Op, inputs: Sequence["Tensor"], shape: Iterable[int], dtype: str = FLOAT, /, **attrs: Any
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = tuple(shape)
        self.dtype = dtype
        self.attrs = attrs
        self.mask: Tensor | None = None
        self.serial = next(_serials)
        self.scope = trace.scope()
        if self.shape and min(self.shape) < 1:
            given = " and ".join(str(x.shape) for x in self.inputs) or "its input"
            raise ShapeError(f"{op.name} of {given} would give the empty shape {self.shape}.")

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """The op's name or, for one that applies a function, the function's."""
        return str(self.attrs.get("function") or self.op.name)

    def on(self, inputs: Sequence["Tensor"], dtype: str | None = None, **attrs: Any) -> "Tensor":
        """The same op on other inputs."""
        new = object.__new__(Tensor)
        new.op, new.inputs, new.shape, new.dtype = self.op, tuple(inputs), self.shape, dtype or self.dtype
        new.attrs, new.mask, new.serial, new.scope = self.attrs | attrs, None, next(_serials), self.scope
        return new

    def _apply(self, function: str, *args: Any) -> Any:
        return fixed(getattr(self.functions, function)(*args))

    @property
    def _keras_mask(self) -> "Tensor | None":
        return self.mask

    def _known(self) -> Array | None:
        return known(self)

    def _refusal(self, lack: str, advice: str) -> ArgumentTypeError:
        is_kept = not trace.is_active() and _needs_inputs(self)
        return kept_error() if is_kept else super()._refusal(lack, advice)

    def __repr__(self) -> str:
        return f"<Tensor {self.op.name} {self.shape} {self.dtype}>"


class Before:
    """The tensors that exist when this is made, and all variables."""

    def __init__(self) -> None:
        self.serial = next(_serials)

    def __contains__(self, x: Any) -> bool:
        return bool(x.serial < self.serial)


def kept_error() -> ArgumentTypeError:
    return ArgumentTypeError(_KEPT + users_line())


def _needs_inputs(x: Tensor) -> bool:
    return any(not y.inputs and y.op not in (CONSTANT, VARIABLE) for y in ancestors([x]))


def known(x: Tensor) -> Array | None:
    """The values of a tensor that follows from constants alone, such as sizes. None for any other."""
    if x.op is CONSTANT:
        return np.array(x.attrs.get("whole", x.attrs["value"]), bool if x.dtype == BOOL else None)
    if any(not y.inputs and y.op is not CONSTANT for y in ancestors([x])):
        return None
    return np.asarray(Tensor.computed(x), bool if x.dtype == BOOL else None)


def value_of(x: Any, advice: str) -> Array:
    """`known`, for an op whose shape depends on the values."""
    if not isinstance(x, Tensor) or (values := known(x)) is None:
        raise ArgumentTypeError(f"This tensor has no values yet. {advice}.{users_line()}")
    return values


def settled(sizes: Any) -> Any:
    """Sizes, counts or axes, where the arrays and known tensors among them are Python's numbers and lists."""

    def plain(leaf: Any) -> Any:
        values = known(leaf) if isinstance(leaf, Tensor) else leaf
        if not isinstance(values, np.ndarray | np.floating) or values.dtype.kind not in "iuf":
            return leaf
        is_whole = ((np.abs(values) < 2**62) & (values == np.floor(values))).all()
        return (values.astype(np.int64) if is_whole else values).tolist()

    return tree.transform(plain, sizes)


def copy(x: Tensor, dtype: str | None = None, **attrs: Any) -> Tensor:
    return Tensor(COPY, [x], x.shape, dtype or x.dtype, **attrs)


def fixed(y: Any) -> Any:
    """An op's result. One that is a variable's own value, as `w + 0` is, must not follow later assignments."""
    return copy(y) if isinstance(y, Tensor) and (y.op is VARIABLE or "is_assigned" in y.attrs) else y


def placeholder(shape: Iterable[int], dtype: str = FLOAT, key: Any = None) -> Tensor:
    """One with a `key` stands for strings, or for what the host makes of them."""
    return Tensor(PLACEHOLDER, (), shape, dtype, **{} if key is None else {"key": key})


def constant(value: Any) -> Tensor:
    """Only int32 data is int32 at once, since arithmetic in it wraps. Other integers wait for `exact`."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"Expected a tensor, a number or an array of numbers, got {value!r:.100}.")
    whole = {"whole": array.copy()} if array.dtype.kind in "iu" else {}
    dtype = {np.int32: INT, np.bool_: BOOL}.get(array.dtype.type, FLOAT)
    with np.errstate(over="ignore"):
        return Tensor(CONSTANT, (), array.shape, dtype, value=array.astype(np.float32, order="C"), **whole)


def exact(x: Tensor) -> Tensor:
    """A constant that was made of integers as int32, if they fit. Any other tensor stays as it is."""
    whole = x.attrs.get("whole") if x.dtype == FLOAT else None
    if whole is None or not -(2**31) <= int(whole.min()) <= int(whole.max()) < 2**31:
        return x
    return x.on((), INT)


def remember_mask(array: Array, mask: Array) -> None:
    """For as long as the array lives, the tensors that are made of it have this mask."""
    _masks[id(array)] = mask
    weakref.finalize(array, _masks.pop, id(array), None)


def remembered_mask(value: Any) -> Array | None:
    return _masks.get(id(value))


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if (current := trace.active()) is None or value.serial >= current.first:
            return value
        if value.op is not VARIABLE and _needs_inputs(value):
            raise kept_error()
        if value.op is VARIABLE and current.is_in_layer and (adapter := cast(Any, value).adapter):
            return cast(Tensor, adapter.added_to(value))
        # A variable that was assigned earlier in this trace reads as its new value.
        return current.updates.get(value, value)
    if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in tree.leaves(value)):
        return Tensor.functions.stack(value)  # type: ignore[no-any-return]
    result = constant(value)
    if (mask := remembered_mask(value)) is not None and mask.shape == result.shape[: mask.ndim]:
        result.mask = constant(mask)
    return result


def several(
    op: Op, inputs: Sequence[Tensor], shapes: Sequence[Shape], dtype: str = FLOAT, /, **attrs: Any
) -> list[Tensor]:
    """The outputs of a new node that has more than one."""
    return outputs_of(Tensor(op, inputs, (), dtype, shapes=tuple(shapes), **attrs))


def outputs_of(node: Tensor) -> list[Tensor]:
    shapes = node.attrs["shapes"]
    kinds = zip(shapes, node.attrs.get("dtypes") or [node.dtype] * len(shapes), strict=True)
    return [Tensor(OUTPUT, (node,), shape, dtype, index=i) for i, (shape, dtype) in enumerate(kinds)]


def ancestors(outputs: Iterable[Tensor], known: Container[Tensor] = frozenset()) -> list[Tensor]:
    """Everything that `outputs` need beyond what is `known`, in order of creation: an order to compute in."""
    pending = list(outputs)
    found: dict[Tensor, None] = {}
    while pending:
        if (tensor := pending.pop()) not in found and tensor not in known:
            found[tensor] = None
            pending += tensor.inputs
    return sorted(found, key=lambda tensor: tensor.serial)
