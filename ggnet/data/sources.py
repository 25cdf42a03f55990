"""What yields batches in place of arrays: a generator function, an indexed object or an iterable."""

import array
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import tree
from ggnet.base.warning import warn
from ggnet.data.arrays import is_frame, to_numpy
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError

_PLAIN_DATA = np.ndarray, list, tuple, range, deque, array.array, memoryview, bytes, bytearray, str, Mapping, Set


class Pass(NamedTuple):
    """Names one of `fit`'s passes over a dataset. Its shuffles depend on nothing else, so a run can resume."""

    #: The epoch in which it began, and the round of each `repeat` on the way.
    number: tuple[int, ...]
    #: For a shuffle with no seed: the model's seed, and the way to that shuffle.
    seed: tuple[int, ...]


#: For a look at the first batch, which must not change the later passes.
GLANCE = Pass((), (0,))


class Replayable:
    """A source that can make any pass again."""

    #: With None, each shuffle takes its next order.
    _read: Callable[[Pass | None], Iterator[Any]]
    #: The length: NaN if it is not known, and infinite if there is no end.
    _count: float


def _length_of(value: Any) -> int | None:
    """Keras's PyDataset may give `num_batches` in place of a length."""
    if hasattr(value, "__len__"):
        return len(value)
    return int(count) if isinstance(count := getattr(value, "num_batches", None), Integral) else None


def _is_indexed(value: Any) -> bool:
    """One that also iterates is left to do so, unless it is a sequence or like Keras's PyDataset."""
    prefers_index = isinstance(value, Sequence) or hasattr(value, "on_epoch_end") or not isinstance(value, Iterable)
    is_finite = hasattr(value, "__len__") or _length_of(value) is not None
    return hasattr(value, "__getitem__") and prefers_index and is_finite


def _may_rewind(iterator: Iterator[Any]) -> bool:
    """A class may start afresh in its own `__iter__`, and then return itself."""
    method = type(iterator).__iter__
    return inspect.isfunction(method) and method is not Iterator.__iter__


def is_source(value: Any) -> bool:
    if isinstance(value, _PLAIN_DATA) or hasattr(value, "__array__") or hasattr(value, "toarray"):
        return False
    return not isinstance(value, type) and (callable(value) or isinstance(value, Iterable) or _is_indexed(value))


def refuse_beside_source(owner: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and name.endswith("batch_size"):
            warn(f"{owner}: `{name}` has no effect, because the source makes the batches. Leave it out.")
        elif value is not None:
            advice = {
                "validation_split": "Pass `validation_data` instead.",
                "y": "Let each batch be (x, y).",
                "sample_weight": "Let each batch be (x, y, sample_weight).",
            }.get(name, "The source makes the batches, so leave it out.")
            raise ArgumentError(f"{owner}: `{name}` cannot go with a source of batches. {advice}")


def _copied(value: Any) -> Any:
    if hasattr(value, "copy"):
        return value.copy()
    # Those frames that have no `copy` cannot change.
    is_array = hasattr(value, "__array__") and not is_frame(value)
    return to_numpy(value, type(value).__name__).copy() if is_array else value


def _is_row(value: Any) -> bool:
    """A text or a chat, which cannot be a whole x."""
    first = value[0] if isinstance(value, list) and value else None
    keys = value if isinstance(value, Mapping) else {}
    is_record = any(isinstance(x, str) for x in keys.values()) or "messages" in keys
    return isinstance(value, str | bytes) or is_record or (isinstance(first, Mapping) and "role" in first)


def unpack(batch: Any) -> list[Any]:
    """x, and y and sample_weight if it has them. They are copies: a source may refill its arrays for the next batch."""
    parts = list(batch) if isinstance(batch, list | tuple) and not (batch and all(map(_is_row, batch))) else [batch]
    if not 1 <= len(parts) <= 3:
        raise ArgumentTypeError(f"A batch must be x, (x, y) or (x, y, sample_weight), got {len(parts)} items.")
    return list(tree.transform(_copied, parts))


class Source:
    """`what` is the argument's name, for messages."""

    def __init__(self, value: Any, what: str) -> None:
        self.value, self.what = value, what
        self.is_indexed = _is_indexed(value)
        self.is_single_pass = isinstance(value, Iterator) and not self.is_indexed and not _may_rewind(value)
        self.is_replayable = isinstance(value, Replayable)
        self.is_endless = self.is_replayable and value._count == math.inf
        self._is_in_epoch = False

    def length(self) -> int | None:
        """The number of batches in a pass, if the source knows it."""
        try:
            return _length_of(self.value)
        except TypeError:
            if self.is_indexed:
                raise
            return None

    def open(self, turn: Pass | None = None) -> Iterator[Any]:
        """A new pass over a source that is not indexed."""
        if isinstance(self.value, Replayable):
            return self.value._read(turn)
        batches = self.value if isinstance(self.value, Iterable) else self.value()
        if not isinstance(batches, Iterable):
            raise ArgumentTypeError(
                f"`{self.what}` is a function, so it must yield batches, but it returned {batches!r:.100}."
            )
        return iter(batches)

    def begin_epoch(self) -> None:
        """Once per epoch, though the first begins early, when its first batch is looked at."""
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._notify("on_epoch_begin")

    def end_epoch(self) -> None:
        self._is_in_epoch = False
        self._notify("on_epoch_end")

    def _notify(self, event: str) -> None:
        if listener := getattr(self.value, event, None):
            listener()


def _x_of(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple) else batch


def inputs_of(value: Any, what: str) -> Iterator[Any]:
    """The x of each batch in one pass. As in Keras, a dataset's elements with fewer than two axes are single rows."""
    source = Source(value, what)
    if source.is_endless:
        raise ArgumentError(f"`{what}` repeats without end. Pass it before `repeat`, or `take` a part of it.")
    batches = (value[x] for x in range(source.length() or 0)) if source.is_indexed else source.open(GLANCE)
    shape = tuple(getattr(_x_of(getattr(value, "element_spec", None)), "shape", [None]))
    has_rows, is_empty = len(shape) < 2 and None not in shape, True
    for x in map(_x_of, batches):
        is_empty = False
        yield np.asarray(x)[None] if has_rows else x
    if is_empty:
        raise DataError(f"`{what}` gave no batch.")
