"""What is collected on the side while layers build a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ggnet.base.watching import Edits, Watched, accept_changes
from ggnet.graph.dtypes import EXACT, INT

if TYPE_CHECKING:
    from ggnet.graph.matrices import Inputs
    from ggnet.graph.tensor import Tensor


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


@dataclass
class Trace:
    training: bool = False
    #: True while a finished model runs, when it is too late to make weights.
    is_sealed: bool = False
    #: True where only shapes are wanted, and no data will follow.
    is_dry: bool = False
    updates: dict[Any, Tensor] = field(default_factory=dict)
    penalties: list[Tensor] = field(default_factory=list)
    checks: list[RangeCheck] = field(default_factory=list)
    #: What a cross-entropy has taken for logits, and the activation that would make probabilities of it.
    logits: dict[Tensor, str] = field(default_factory=dict)
    noise: list[Tensor] = field(default_factory=list)
    #: None unless an importance matrix is being collected.
    matrix_inputs: list[Inputs] | None = None
    #: Set by a stream: takes a layer, args and kwargs, and stands in for `layer.call`.
    call_layer: Callable[..., Any] | None = None
    #: Users' objects whose attributes were read, by id. What they do to themselves here is no edit.
    watched: dict[int, Watched] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token = _trace.set(self)
        try:
            yield self
        finally:
            _trace.reset(token)
            for owner in self.watched.values():
                accept_changes(owner)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
_scope = ContextVar("scope", default="")
scope = _scope.get


def is_active() -> bool:
    return _trace.get() is not None


Edits.traced = lambda: getattr(_trace.get(), "watched", None)


def current() -> Trace:
    return _trace.get() or Trace()


@contextmanager
def scoped(name: str) -> Iterator[None]:
    """Label new tensors with `name`, for profiles and messages."""
    token = _scope.set(name)
    try:
        yield
    finally:
        _scope.reset(token)


def in_scope(name: str, function: Callable[[Tensor], Any], node: Tensor) -> Any:
    """`scoped` for each node of a pass, at a fraction of its cost."""
    token = _scope.set(name)
    try:
        return function(node)
    finally:
        _scope.reset(token)
