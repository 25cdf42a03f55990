"""What is collected on the side while layers build a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ggnet.base.watching import Edits, Watched, accept_changes
from ggnet.graph.dtypes import EXACT, INT

if TYPE_CHECKING:
    from ggnet.graph.matrices import Inputs
    from ggnet.graph.sharing import Sharing
    from ggnet.graph.tensor import Tensor
    from ggnet.graph.variable import Ledger, Variable


class RangeCheck(NamedTuple):
    """`values` must lie in [0, limit), as whole numbers, or in [0, limit] otherwise."""

    values: Tensor
    limit: int
    what: str
    whole: bool = True
    ignore: int | None = None

    @classmethod
    def of_ids(cls, ids: Tensor, limit: int, what: str) -> RangeCheck:
        """A float from 2**24 on may have been rounded to another id."""
        if limit <= EXACT or ids.dtype == INT:
            return cls(ids, limit, what)
        return cls(ids, EXACT, f'{what} are floats. For all {limit} of them, use dtype="int32". As it is, they')


class Penalty(NamedTuple):
    """What a layer gave to `add_loss`."""

    value: Tensor
    layer: Any


class Restart(BaseException):
    """The trace has made weights that code before it did not see. A second trace will."""


@dataclass
class Trace:
    #: None until a caller says. The default in a layer's `call` then decides for it and for those inside it.
    training: bool | None = False
    #: True while a finished model runs, when only the `build` of an older layer may make weights.
    is_sealed: bool = False
    #: The layers that were made in it. Each trace would give them new weights.
    strays: list[Any] = field(default_factory=list)
    #: The weights that were made. While it `may_restart`, a gradient that misses one starts the trace again.
    made: list[Variable] = field(default_factory=list)
    may_restart: bool = False
    #: A tensor with a lower serial is a variable, or comes from elsewhere.
    first: int = 0
    #: True where only shapes are wanted, and no data will follow.
    is_dry: bool = False
    updates: dict[Any, Tensor] = field(default_factory=dict)
    #: The variable of each value that was ever assigned, and those values that an optimizer answers for.
    versions: dict[Tensor, Variable] = field(default_factory=dict)
    vouched: set[Tensor] = field(default_factory=set)
    #: By the metric, optimizer or generator that each belongs to.
    ledgers: dict[Any, Ledger] = field(default_factory=dict)
    #: The tensors that stand for a metric's result, and what gives that on the host.
    results: dict[Tensor, Callable[[], Any]] = field(default_factory=dict)
    #: Each loss that was differentiated by weights, with their gradients.
    objectives: list[tuple[Tensor, dict[Variable, Tensor]]] = field(default_factory=list)
    #: How often one run passes here, inside loops.
    repeats: int = 1
    #: True inside a loop, a branch or `vmap`.
    is_nested: bool = False
    #: True inside a layer's call, where a weight reads with its adapter added.
    is_in_layer: bool = False
    #: The open `GradientTape`s, which may be asked about any tensor.
    tapes: list[Any] = field(default_factory=list)
    #: Set where other processes have the rest of the batch.
    sharing: Sharing | None = None
    penalties: list[Penalty] = field(default_factory=list)
    checks: list[RangeCheck] = field(default_factory=list)
    #: What a cross-entropy has taken for logits, and the activation that would make probabilities of it.
    logits: dict[Tensor, str] = field(default_factory=dict)
    noise: list[Tensor] = field(default_factory=list)
    #: None unless an importance matrix is being collected.
    matrix_inputs: list[Inputs] | None = None
    #: Set by a stream: takes a layer, args and kwargs, and stands in for `layer.call`.
    call_layer: Callable[..., Any] | None = None
    #: Gives the results of the layers that run on the host. In a dry trace, `free_length` stands in for their lengths.
    host: Any = None
    free_length: int = 1
    #: Users' objects whose attributes were read, by id. What they do to themselves here is no edit.
    watched: dict[int, Watched] = field(default_factory=dict)
    #: The layers and optimizers that took part, by id.
    met: dict[int, Watched] = field(default_factory=dict)

    def nested(self, repeats: int = 1, **changes: Any) -> Trace:
        """For the body of a loop or a branch. What it assigns and notes counts only once the caller passes it on."""
        matrix_inputs: Any = None if self.matrix_inputs is None else []
        apart = {"penalties": [], "checks": [], "objectives": [], "matrix_inputs": matrix_inputs} | changes
        return replace(self, updates=dict(self.updates), repeats=self.repeats * repeats, is_nested=True, **apart)

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token, outer_building = _trace.set(self), _building.set(False)
        try:
            yield self
        finally:
            _building.reset(outer_building)
            _trace.reset(token)
            for owner in self.watched.values():
                accept_changes(owner)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
_scope = ContextVar("scope", default="")
_building = ContextVar("building", default=False)
_bounds: ContextVar[set[int] | None] = ContextVar("bounds", default=None)
scope, active, is_building, slice_bounds = _scope.get, _trace.get, _building.get, _bounds.get


def is_active() -> bool:
    return _trace.get() is not None


Edits.traced = lambda: getattr(_trace.get(), "watched", None)


def current() -> Trace:
    return _trace.get() or Trace()


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def suspended() -> AbstractContextManager[None]:
    return setting(_trace, None)


def building() -> AbstractContextManager[None]:
    """Around a layer's `__init__` and `build`. There, arrays are assigned at once and `weight * 2` is a tensor."""
    return setting(_building, True)


def comparing(bounds: set[int]) -> AbstractContextManager[None]:
    """Around traces that are to be compared. `bounds` gains the ends of slices that lie past a tensor's."""
    return setting(_bounds, bounds)


def is_compared() -> bool:
    """If so, a cut or a padding of nothing is still a node, so that traces at different sizes have the same nodes."""
    return _bounds.get() is not None


def scoped(name: str) -> AbstractContextManager[None]:
    """Label new tensors with `name`, for profiles and messages."""
    return setting(_scope, name)


def in_scope(name: str, function: Callable[[Tensor], Any], node: Tensor) -> Any:
    """`scoped` for each node of a pass, at a fraction of its cost."""
    token = _scope.set(name)
    try:
        return function(node)
    finally:
        _scope.reset(token)
