"""The symbolic tensors that functional models are drawn with, and how their shapes are found."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from ggnet.base import tree
from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph.dtypes import BOOL, FLOAT, STRING
from ggnet.graph.operators import Operators
from ggnet.graph.primitives import with_mask
from ggnet.graph.shaping import axes_of, require_room
from ggnet.graph.tensor import Tensor, ancestors, placeholder
from ggnet.graph.trace import Trace

if TYPE_CHECKING:
    from ggnet.layers.layer import Layer

OpenShape = tuple[int | None, ...]
_MOVING = "reshape", "transpose", "broadcast", "concat", "slice", "split", "output"


@dataclass(frozen=True)
class Spec:
    shape: OpenShape
    mask_shape: OpenShape | None = None
    dtype: str = FLOAT

    def __post_init__(self) -> None:
        require_room([max(filter(None, self.shape), default=1)], f"A tensor of shape {self.shape}")

    def is_masked_along(self, axis: int | Sequence[int]) -> bool:
        return any(one < len(self.mask_shape or ()) for one in axes_of(axis, len(self.shape)))


@dataclass(eq=False)
class Call:
    """One use of a layer on symbols. `specs` is nested like its result."""

    layer: "Layer"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: Any

    @functools.cached_property
    def models(self) -> "WeakValueDictionary[int, Any]":
        """For an input: the models that start with it."""
        return WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "models"}

    @property
    def inputs(self) -> list["Symbol"]:
        return symbols_in((self.args, self.kwargs))

    @property
    def outputs(self) -> Any:
        specs = tree.leaves(self.specs)
        return tree.refill(self.specs, (Symbol(self, index, spec) for index, spec in enumerate(specs)))


class Symbol(Operators):
    """A tensor of a functional model. Its shape has None for the batch and for any free length.

    It has no values, and comes from `Input` or from calling a layer on another one. Operators, slices and `gg.ops` work
    on it.

    Args:
        call: The use of a layer that gives it.
        index: Its place among that call's outputs.
        spec: Its shape, its type and the shape of its mask.
    """

    #: Set by `operation`, which needs `Layer`, which needs this module.
    apply: ClassVar[Callable[..., Any]]

    def __init__(self, call: Call, index: int, spec: Spec) -> None:
        self.call, self.index, self.spec = call, index, spec
        self.shape = spec.shape

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.spec.dtype

    @property
    def key(self) -> tuple[Call, int]:
        return self.call, self.index

    @property
    def name(self) -> str:
        return self.call.layer.name

    @property
    def _keras_mask(self) -> Spec | None:
        """Only its shape: a model cannot be drawn with it."""
        return None if self.spec.mask_shape is None else Spec(self.spec.mask_shape, dtype=BOOL)

    def _apply(self, function: str, *args: Any) -> Any:
        return Symbol.apply(function, *args)

    def __repr__(self) -> str:
        return f"<symbolic tensor {self.shape} from {self.name!r}>"


def symbol_of(spec: Spec, layer: "Layer") -> Symbol:
    """One that stands for data."""
    return Symbol(Call(layer, (), {}, spec), 0, spec)


def symbols_in(values: Any) -> list[Symbol]:
    return [leaf for leaf in tree.leaves(values) if isinstance(leaf, Symbol)]


def require_numbers(results: Sequence[Tensor], may_move: bool = False) -> None:
    """No device sees a string. With `may_move`, a result may be strings that were only rearranged."""
    advice = "Turn them into numbers first, with TextVectorization, StringLookup or Hashing."
    for y in ancestors(results):
        if any(x.dtype == STRING for x in y.inputs) and not (y.dtype == STRING and y.op.name in _MOVING):
            raise ArgumentTypeError(
                f"{f'The layer {y.scope!r}' if y.scope else 'An op'} computes with strings. {advice}"
            )
    if not may_move and any(y.dtype == STRING for y in results):
        raise ArgumentTypeError(f"An output holds strings. {advice}")


# A layer has no shape rule of its own, and its `call` may compute with sizes in Python, where no axis rule looks. So it
# is traced with two stand-ins for each None, and a size that differs is None. The lengths divide by most strides.
_BATCHES = 1009, 1013
_LENGTHS = 720, 1440


def _batches_to_try(symbols: Sequence[Symbol], errors: Sequence[ShapeError]) -> Iterator[tuple[int, int]]:
    yield _BATCHES
    # Perhaps another input fixes the batch, or a user's code reshapes to sizes that it made from one.
    fixed = next((symbol.shape[0] for symbol in symbols if symbol.shape and symbol.shape[0]), None)
    wanted = _BATCHES[0] * vars(errors[0]).get("growth", 0)
    if size := fixed or (round(wanted) if wanted > 1 and math.isclose(wanted, round(wanted)) else None):
        yield size, size


def _lengths_to_try(symbols: Sequence[Symbol]) -> Iterator[tuple[int, int]]:
    yield _LENGTHS
    if any(None in symbol.shape[1:] or symbol.dtype == STRING for symbol in symbols):
        # Perhaps another input fixes the length, or the layer wants it short or very long.
        for sizes in itertools.zip_longest(*(symbol.shape[1:] for symbol in symbols), fillvalue=0):
            yield from ((size, size) for size in sizes if size and None in sizes)
        yield from ((size, 2 * size) for size in (128, 32, 16, 8, 4, 2, 1, 10080))


def _probe(run: Callable[..., Any], args: Any, kwargs: Any, batch: int, length: int) -> Any:
    def filled(shape: OpenShape, dtype: str = FLOAT) -> Tensor:
        return placeholder((size or (length if axis else batch) for axis, size in enumerate(shape)), dtype)

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Symbol):
            return leaf
        # As a layer's result has it, since a reshape would otherwise keep a mask that it drops in a run.
        mask = None if leaf.spec.mask_shape is None else filled(leaf.spec.mask_shape)
        return with_mask(filled(leaf.shape, leaf.dtype), mask)

    with Trace(training=None, is_dry=True, free_length=length).active():
        results = run(*tree.transform(stand_in, args), **tree.transform(stand_in, kwargs))
    if any(symbol.dtype == STRING for symbol in symbols_in((args, kwargs))):
        require_numbers([y for y in tree.leaves(results) if isinstance(y, Tensor)], may_move=True)
    return results


def _spec(first: Any, second: Any) -> Spec:
    def common(a: Tensor, b: Tensor) -> OpenShape:
        return tuple(one if one == other else None for one, other in zip(a.shape, b.shape, strict=True))

    if not isinstance(first, Tensor):
        raise ArgumentTypeError(f"A layer's `call` must return tensors, got {first!r:.100}.")
    return Spec(common(first, second), None if first.mask is None else common(first.mask, second.mask), first.dtype)


def infer(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The specs of what `run` gives for these symbolic arguments."""
    symbols = symbols_in((args, kwargs))
    errors: list[ShapeError] = []
    for batches in _batches_to_try(symbols, errors):
        for lengths in _lengths_to_try(symbols):
            try:
                first, second = (_probe(run, args, kwargs, *sizes) for sizes in zip(batches, lengths, strict=True))
            except ShapeError as error:
                errors.append(error)
                continue
            if len(tree.leaves(first)) != len(tree.leaves(second)):
                raise ShapeError("The number of a layer's outputs cannot depend on a size that is None.")
            return tree.refill(first, map(_spec, tree.leaves(first), tree.leaves(second)))
    stand_ins = _BATCHES + (_LENGTHS if any(None in symbol.shape[1:] for symbol in symbols) else ())
    errors[0].args = (re.sub(rf"\b({'|'.join(map(str, stand_ins))})\b", "None", str(errors[0])),)
    raise errors[0]
