"""The batches of each epoch, from arrays or from a source."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from ggnet.base.warning import warn
from ggnet.data.dataset import LEAST_JOINED, Batch, Dataset
from ggnet.data.indexed import numbered_batches
from ggnet.data.order import Order, shuffled
from ggnet.data.reader import Reader
from ggnet.data.sources import GLANCE, Pass, Source, unpack
from ggnet.errors import ArgumentError, DataError, ShapeError

DEFAULT_BATCH_SIZE = 32
#: Rows in memory or in a file, and the batches to take from them.
Part = tuple[Dataset, Iterator[Batch]]
#: Narrows each batch's rows to those of one process. The count stays that of the whole batch.
Share = Callable[[Iterator[Batch]], Iterator[Batch]]
_END: Any = object()


class Limit(NamedTuple):
    """The most batches in an epoch, and the argument that said so."""

    steps: int | None = None
    argument: str = "steps"

    def __str__(self) -> str:
        return f"`{self.argument}={self.steps}`"


class Turn(NamedTuple):
    """Which epoch is wanted. Under a limit, one pass over the data may last for several."""

    epoch: int = 0
    #: The model's seed and its count of epochs; None outside of training.
    seed: tuple[int, int] | None = None
    #: The batches that an interrupted run has done.
    done: int = 0
    #: Whether the feed shuffles. A dataset's own shuffles use the seed in any case.
    shuffles: bool = True
    #: Says how many batches may come as one, where nothing needs to happen between them.
    pace: Callable[[], int] | None = None

    def pass_from(self, earlier: int) -> Pass | None:
        """The pass that began this many epochs ago."""
        return self.seed and Pass((abs(self.seed[1] - earlier),), self.seed[:1])


class Feed:
    """Close it, to end its thread."""

    #: The batches in an epoch, if that is known.
    steps: int | None
    #: The numbers that decide where its batches and epochs end.
    extent: tuple[int | None, ...]
    #: Whether a turn may have a `pace`.
    may_join = False

    def __init__(self, limit: Limit) -> None:
        self._limit, self._reader = limit, Reader()

    def sample(self) -> tuple[Dataset, int]:
        """The first batch's dataset and number of rows. No batch is used up."""
        raise NotImplementedError

    def parts(self, turn: Turn, share: Share = iter) -> Iterator[Part]:
        raise NotImplementedError

    def require_epochs(self, count: int) -> None:
        """Raise now if that many epochs cannot be served."""

    def _window(self, batches: int, items: int, turn: Turn) -> tuple[range, Order | None]:
        """The epoch's places among a pass's `batches`, and the pass's order of the `items`."""
        steps = self._limit.steps or batches
        earlier = turn.epoch % math.ceil(batches / steps)
        window = range(batches)[earlier * steps :][:steps]
        if len(window) < steps:
            self._warn_of_short_epoch(len(window))
        begun = turn.pass_from(earlier) if turn.shuffles else None
        return window[turn.done :], shuffled(items, [*begun.seed, *begun.number]) if begun else None

    def _warn_of_short_epoch(self, done: int) -> None:
        warn(f"The data ends after {done} of the batches that {self._limit} asks for, so this epoch is short.")

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def batch_size_for(rows: int, size: int | None, steps: int | None) -> int:
    """As in Keras, a number of steps without a batch size divides the rows."""
    return size or (math.ceil(rows / steps) if steps else DEFAULT_BATCH_SIZE)


class ArrayFeed(Feed):
    steps: int

    def __init__(self, data: Dataset, size: int | None, limit: Limit) -> None:
        super().__init__(limit)
        self.data, self.size = data, batch_size_for(len(data), size, limit.steps)
        self._batches = math.ceil(len(data) / self.size)
        self.steps = min(self._batches, limit.steps or self._batches)
        self.extent = len(data), self.size, self.steps
        self.may_join = self.steps > LEAST_JOINED and data.is_in_memory

    def sample(self) -> tuple[Dataset, int]:
        rows, count = next(self.data.batches(self.size))
        return self.data.narrowed(rows) if self.data.is_ragged else self.data, count

    def parts(self, turn: Turn, share: Share = iter) -> Iterator[Part]:
        window, order = self._window(self._batches, len(self.data), turn)
        batches = self.data.batches(self.size, order, slice(window.start, window.stop))
        if self.data.is_ragged:
            yield from ((self.data.narrowed(batch[0]), share(iter([batch]))) for batch in batches)
        elif turn.pace:
            yield self.data, self.data.paced(self.size, order, window, turn.pace)
        else:
            yield self.data, self.data.read_ahead(share(batches), self.size, self._reader)


class SourceFeed(Feed):
    """`convert` turns a batch's x, y and sample_weight into a dataset. It runs on the reader's thread."""

    def __init__(self, source: Source, convert: Callable[..., Any], limit: Limit) -> None:
        super().__init__(limit)
        self._source, self._convert = source, convert
        self._length = source.length()
        self.steps = min(limit.steps, self._length) if limit.steps and self._length else limit.steps or self._length
        self.extent = self._length, self.steps
        if self._length == 0:
            raise self._dry(0)
        if source.is_endless and not limit.steps:
            raise ArgumentError(f"`{source.what}` repeats without end, so it needs `{limit.argument}`.")
        # The pass that is under way, the batches taken from it, and one that `sample` has looked at.
        self._pass: Iterator[Any] | None = None
        self._taken = 0
        self._held: list[Any] = []
        self._next_epoch = 0
        self._sample: Dataset | None = None

    def require_epochs(self, count: int) -> None:
        if count > 1 and self._source.is_single_pass and not self._limit.steps:
            raise ArgumentError(
                f"`{self._source.what}` is an iterator, which can be read once, but it is needed {count} times. "
                f"Pass the generator function itself, without calling it, or set `{self._limit.argument}`."
            )

    def sample(self) -> tuple[Dataset, int]:
        def first() -> Dataset:
            self._source.begin_epoch()
            if self._source.is_indexed:
                batch = self._source.value[0]
            elif self._source.is_replayable:
                batch = next(self._source.open(GLANCE), _END)
            else:
                self._held = [batch := self._next(None)]
            if batch is _END:
                raise self._dry(0)
            data: Dataset = self._converted(0, batch)
            return data

        if self._sample is None:
            self._sample = self._reader.start(first)()
        return self._sample, len(self._sample)

    def parts(self, turn: Turn, share: Share = iter) -> Iterator[Part]:
        return ((data, share(data.batches(len(data)))) for data in self.converted(turn))

    def converted(self, turn: Turn) -> Iterator[Any]:
        """What `convert` makes of each batch of the epoch."""

        def read() -> Iterator[Any]:
            self._source.begin_epoch()
            yield from itertools.starmap(
                self._converted, self._by_index(turn) if self._source.is_indexed else self._in_turn(turn)
            )

        yield from self._reader.ahead(read())
        # Only now, because the reader runs out while the last batch still trains.
        self._reader.start(self._source.end_epoch)()

    def _converted(self, number: int, batch: Any) -> Any:
        where = f"In batch {number} of `{self._source.what}`: "
        try:
            result = self._convert(*unpack(batch))
        except (ArgumentError, DataError, ShapeError) as error:
            may_be_a_row = isinstance(error, ShapeError) and self._source.is_indexed and not number
            hint = " Each item must be a whole batch: put a dataset of single rows in a DataLoader." * may_be_a_row
            error.args = (f"{where}{error}{hint}",)
            raise
        if isinstance(result, Dataset):
            result.where = where
        return result

    def _by_index(self, turn: Turn) -> Iterator[tuple[int, Any]]:
        if not (length := self._source.length()):
            raise self._dry(0)
        window, order = self._window(length, length, turn)
        numbers = (place if order is None else int(order[place : place + 1][0]) for place in window)
        yield from numbered_batches(self._source.value, numbers)

    def _in_turn(self, turn: Turn) -> Iterator[tuple[int, Any]]:
        """An iterator goes on from where it stands. Any other source is wound to where the epoch begins."""
        steps = self._limit.steps
        if self._source.is_single_pass:
            return self._take(steps and steps - turn.done, None)
        if turn.epoch < self._next_epoch:
            self._end_pass()
        elif steps:
            missed = turn.epoch - self._next_epoch
            for earlier in range(missed % math.ceil(self._length / steps) if self._length else missed, 0, -1):
                for _ in self._take(steps, turn.pass_from(earlier)):
                    pass
        self._next_epoch = turn.epoch + 1
        return itertools.islice(self._take(steps, turn.pass_from(0)), turn.done, None)

    def _take(self, steps: int | None, new: Pass | None) -> Iterator[tuple[int, Any]]:
        """`new` is the pass to open, if none is under way."""
        done = 0
        while done != steps:
            if (batch := self._next(new)) is not _END:
                done, self._taken = done + 1, self._taken + 1
                yield self._taken - 1, batch
                continue
            if not self._taken or (steps and self._source.is_single_pass):
                raise self._dry(self._taken)
            if not self._source.is_single_pass and self._taken < (length := self._source.length() or 0):
                warn(
                    f"`{self._source.what}` has a length of {length}, but its pass ended after {self._taken} batches. "
                    "Its length may be wrong, or a second pass, such as that of validation, may have used up this one."
                )
            self._end_pass()
            if done:
                if steps:
                    self._warn_of_short_epoch(done)
                return

    def _next(self, new: Pass | None) -> Any:
        if self._pass is None:
            self._pass = self._source.open(new)
        return self._held.pop() if self._held else next(self._pass, _END)

    def _end_pass(self) -> None:
        """Letting go of a generator closes it, and so its files."""
        self._pass, self._taken, self._held = None, 0, []

    def _dry(self, taken: int) -> DataError:
        what = self._source.what
        if not taken:
            return DataError(f"`{what}` ran dry: it gave no batch. It must start afresh each time it is iterated.")
        return DataError(
            f"`{what}` ran dry after {taken} batches, but {self._limit} needs more. Lower that, or let it repeat."
        )

    def close(self) -> None:
        if not self._source.is_indexed:
            self._reader.start(self._end_pass)
        super().close()
