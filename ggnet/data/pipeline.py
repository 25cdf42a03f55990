"""`gg.utils.Dataset`: the part of `tf.data.Dataset` that Keras scripts use, on NumPy arrays."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.base import absent, checks, seeds, tree
from ggnet.data import elements, stages
from ggnet.data.sources import GLANCE, Pass, Replayable
from ggnet.data.stages import in_branch, in_round
from ggnet.errors import ArgumentError, ArgumentTypeError

__all__ = ["Dataset"]

Reading = Callable[[Pass | None], Iterator[Any]]
_UNKNOWN, _ENDLESS = math.nan, math.inf
_PREFETCHED = 2
#: TensorFlow's default is the number of cores, which would make the order depend on the machine.
_CYCLE = 4


def _integer(owner: str, name: str, value: Any, least: int) -> int:
    """It may be an array with no axes, such as a `cardinality`."""
    value = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    return int(checks.checked(owner, name, value, checks.integer(least)))


def _require_dataset(owner: str, value: Any) -> Any:
    return checks.checked(owner, "dataset", value, checks.instance_of(Dataset, "a gg.utils.Dataset"))


class Dataset(Replayable):
    """A sequence of elements that can be read many times. Start one with `from_tensor_slices` or `from_generator`.

    Each method gives a new dataset. Functions are plain Python, and are called for each element as it is read.

    An element is read-only NumPy arrays in tuples and dicts, and strings are bytes. `fit`, `evaluate` and `predict`
    take a dataset of batches. The methods are those of `tf.data.Dataset`, and need no TensorFlow.

    Example:
        >>> batches = gg.utils.Dataset.range(5).map(lambda x: x * 2).batch(2)
        >>> [batch.tolist() for batch in batches]
        [[0, 2], [4, 6], [8]]
    """

    #: For `num_parallel_calls` and `prefetch`.
    AUTOTUNE = -1

    #: These two are set by the functions that read a directory.
    class_names: list[str] | None
    file_paths: list[str]

    def __init__(self, _read: Reading, _count: float = _UNKNOWN, _is_batched: bool = False) -> None:
        self._read, self._count, self._is_batched = _read, _count, _is_batched
        #: Only if `batch` was the last step.
        self._batch_size: int | None = None

    def _then(self, read: Reading, count: float | None = None) -> "Dataset":
        return Dataset(read, self._count if count is None else count, self._is_batched)

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> "Dataset":
        """The rows of `tensors`: an array, or arrays in tuples and dicts. They are not copied. `name` is ignored."""
        arrays = elements.element(tensors)
        count = elements.rows_in(arrays, "from_tensor_slices")
        return Rows(listed(range(count)), lambda rows: elements.rows_of(arrays, rows))

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> "Dataset":
        """A dataset whose one element is `tensors`. `name` is ignored."""
        return listed([elements.element(tensors)])

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]], *, args: Any = None, output_signature: Any = None
    ) -> "Dataset":
        """What `generator(*args)` yields. It is called for each pass. Of `output_signature`, the types are used."""
        checks.checked("from_generator", "generator", generator, checks.function)

        def typed(item: Any) -> Any:
            # A generator may refill its arrays for the next element.
            if output_signature is None:
                return elements.element(copy.deepcopy(item))
            return elements.cast(item, output_signature)

        return Dataset(lambda _: map(typed, generator(*args or ())))

    @staticmethod
    def range(*args: int) -> "Dataset":
        """The numbers of Python's `range(*args)`."""
        return Dataset.from_tensor_slices(np.arange(*(_integer("range", "args", x, -(2**63)) for x in args)))

    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> "Dataset":
        """The elements of several datasets side by side, nested as those are, until one ends.

        They come as `args`, or as one nest in `datasets`. `name` is ignored.
        """
        nest = datasets or (args[0] if len(args) == 1 else args)
        nest = tuple(nest) if isinstance(nest, list) else nest
        parts = [_require_dataset("zip", part) for part in tree.leaves(nest) or [nest]]

        def read(turn: Pass | None) -> Iterator[Any]:
            passes = [part._read(in_branch(turn, number)) for number, part in enumerate(parts)]
            return (tree.refill(nest, items) for items in zip(*passes, strict=False))

        count = float(np.min([part._count for part in parts]))
        return Dataset(read, count, all(part._is_batched for part in parts))

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """`map_func` of each element, in order. A tuple gives it several arguments.

        Only a number of `num_parallel_calls` starts threads. `AUTOTUNE` keeps seeded random draws in their order.

        `deterministic` and `name` are ignored.
        """
        checks.checked("map", "map_func", map_func, checks.function)
        threads = _integer("map", "num_parallel_calls", num_parallel_calls or 1, -1)

        def apply(item: Any) -> Any:
            result = map_func(*elements.arguments_of(item))
            return elements.element(tuple(result) if isinstance(result, list) else result)

        def read(turn: Pass | None) -> Iterator[Any]:
            items = self._read(turn)
            # The first call is alone, since it may build a layer.
            for item in itertools.islice(items, 1 if threads > 1 else None):
                yield apply(item)
            if threads > 1:
                yield from stages.in_threads(apply, items, threads, threads)

        return self._then(read)

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """`map_func` makes a dataset of each element. `cycle_length` of those take turns to give `block_length`.

        None is 4 for the first, on every machine, and 1 for the second. `num_parallel_calls`, `deterministic` and
        `name` are ignored.
        """
        checks.checked("interleave", "map_func", map_func, checks.function)
        cycle = _integer("interleave", "cycle_length", _CYCLE if cycle_length in (None, -1) else cycle_length, 1)
        block = _integer("interleave", "block_length", 1 if block_length is None else block_length, 1)

        def passes(turn: Pass | None) -> Iterator[Iterator[Any]]:
            for number, item in enumerate(self._read(in_branch(turn, 0))):
                if not isinstance(part := map_func(*elements.arguments_of(item)), Dataset):
                    raise ArgumentTypeError(f"`map_func` must return a gg.utils.Dataset, got {part!r:.100}.")
                yield part._read(in_round(in_branch(turn, 1), number))

        return Dataset(lambda turn: stages.interleaved(passes(turn), cycle, block))

    def flat_map(self, map_func: Callable[..., "Dataset"], name: str | None = None) -> "Dataset":
        """`map_func` makes a dataset of each element, and those follow each other. `name` is ignored."""
        return self.interleave(map_func, 1)

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> "Dataset":
        """Datasets of `size` elements that lie `stride` apart, one starting every `shift`; nested as an element is.

        `shift` is by default `size`. `drop_remainder` leaves out the shorter ones at the end. `name` is ignored.
        """
        given = {"size": size, "shift": size if shift is None else shift, "stride": stride}
        size, shift, stride = (_integer("window", key, value, 1) for key, value in given.items())

        def as_datasets(items: list[Any]) -> Any:
            return tree.refill(items[0], map(listed, zip(*map(tree.leaves, items), strict=True)))

        starts = max(self._count - ((size - 1) * stride if drop_remainder else 0), 0)
        return Dataset(
            lambda turn: map(as_datasets, stages.windows(self._read(turn), size, shift, stride, drop_remainder)),
            float(np.ceil(starts / shift)),
        )

    def enumerate(self, start: int = 0, name: str | None = None) -> "Dataset":
        """Pairs of a number that counts from `start` and an element. `name` is ignored."""
        first = _integer("enumerate", "start", start, -(2**63))
        return Dataset(
            lambda turn: ((np.array(n, np.int64), x) for n, x in enumerate(self._read(turn), first)), self._count
        )

    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> "Dataset":
        """The elements for which `predicate` is true. `name` is ignored."""
        checks.checked("filter", "predicate", predicate, checks.function)
        return self._then(lambda turn: (x for x in self._read(turn) if predicate(*elements.arguments_of(x))), _UNKNOWN)

    def take(self, count: int, name: str | None = None) -> "Dataset":
        """The first `count` elements, or all for -1. `name` is ignored."""
        if (count := _integer("take", "count", count, -1)) < 0:
            return self._then(self._read)
        return self._then(lambda turn: itertools.islice(self._read(turn), count), float(np.minimum(self._count, count)))

    def skip(self, count: int, name: str | None = None) -> "Dataset":
        """All but the first `count` elements, or none for -1. `name` is ignored."""
        if (count := _integer("skip", "count", count, -1)) < 0:
            return self.take(0)
        left = float(np.maximum(self._count - count, 0))
        return self._then(lambda turn: itertools.islice(self._read(turn), count, None), left)

    def concatenate(self, dataset: "Dataset", name: str | None = None) -> "Dataset":
        """These elements, and then those of `dataset`. `name` is ignored."""
        parts = self, _require_dataset("concatenate", dataset)

        def read(turn: Pass | None) -> Iterator[Any]:
            for number, part in enumerate(parts):
                yield from part._read(in_branch(turn, number))

        return self._then(read, self._count + dataset._count)

    def repeat(self, count: int | None = None, name: str | None = None) -> "Dataset":
        """`count` passes, or with None or -1 passes without end. `name` is ignored."""
        times = -1 if count is None else _integer("repeat", "count", count, -1)

        def read(turn: Pass | None) -> Iterator[Any]:
            for number in itertools.count() if times < 0 else range(times):
                is_empty = True
                for item in self._read(in_round(turn, number)):
                    is_empty = False
                    yield item
                if is_empty:
                    return

        return self._then(read, self._count and (_ENDLESS if times < 0 else times and self._count * times))

    def shuffle(
        self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True, name: str | None = None
    ) -> "Dataset":
        """Each element is drawn from the next `buffer_size`. The orders are not TensorFlow's.

        Every pass has another order, unless `reshuffle_each_iteration` is False. In `fit`, it depends only on the
        epoch, and on `seed` or else the model's. `name` is ignored.
        """
        size = _integer("shuffle", "buffer_size", buffer_size, 1)
        own, passes = seeds.draw() if seed is None else _integer("shuffle", "seed", seed, 0), itertools.count()

        def read(turn: Pass | None) -> Iterator[Any]:
            if reshuffle_each_iteration is False:
                key = np.random.SeedSequence(own)
            elif turn is None:
                key = np.random.SeedSequence(own, spawn_key=[next(passes)])
            else:
                key = np.random.SeedSequence(turn.seed if seed is None else own, spawn_key=turn.number)
            return stages.mixed(self._read(in_branch(turn, 0)), size, np.random.default_rng(key))

        return self._then(read)

    def _grouped(self, size: Any, drop_remainder: bool, join: Callable[[list[Any]], Any]) -> "Dataset":
        size = _integer("batch", "batch_size", size, 1)
        count = float((np.floor if drop_remainder else np.ceil)(self._count / size))
        result = Dataset(
            lambda turn: map(join, stages.grouped(self._read(turn), size, drop_remainder)), count, not drop_remainder
        )
        result._batch_size = size
        return result

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """Runs of `batch_size` elements, stacked along a new first axis.

        `drop_remainder` leaves out a shorter last one. `num_parallel_calls`, `deterministic` and `name` are ignored.
        """
        return self._grouped(batch_size, drop_remainder, elements.stacked)

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> "Dataset":
        """As `batch`, with each axis padded at its end, to the batch's longest or to `padded_shapes`.

        `padding_values` fill the gaps, by default zeros. `batch_size` and `drop_remainder` are as there.
        """
        padding = padded_shapes, padding_values
        return self._grouped(batch_size, drop_remainder, lambda items: elements.stacked(items, padding))

    def unbatch(self, name: str | None = None) -> "Dataset":
        """The rows of each element. `name` is ignored."""
        return Dataset(
            lambda turn: (
                elements.rows_of(x, n) for x in self._read(turn) for n in range(elements.rows_in(x, "unbatch"))
            )
        )

    def rebatch(self, batch_size: int, drop_remainder: bool = False, name: str | None = None) -> "Dataset":
        """The same rows in batches of `batch_size`. `drop_remainder` is as in `batch`, and `name` is ignored."""
        return self.unbatch().batch(batch_size, drop_remainder)

    def cache(self, filename: str = "", name: str | None = None) -> "Dataset":
        """Keeps the first whole pass in memory, with its order and its random draws.

        A `filename` is refused, and `name` is ignored.
        """
        if filename:
            raise ArgumentError("cache: a dataset is cached in memory only. Leave out `filename`.")
        # Whichever pass fills it, the order is the same.
        first, kept = Pass((), (seeds.draw(),)), None

        def read(_: Pass | None) -> Iterator[Any]:
            nonlocal kept
            if kept is not None:
                yield from kept
                return
            items = []
            for item in self._read(first):
                items.append(item)
                yield item
            kept = items

        return self._then(read)

    def prefetch(self, buffer_size: int, name: str | None = None) -> "Dataset":
        """A thread makes the next `buffer_size` elements while one is in use. `AUTOTUNE` is 2. `name` is ignored."""
        size = _integer("prefetch", "buffer_size", buffer_size, -1)
        return self._then(lambda turn: stages.prefetched(self._read(turn), _PREFETCHED if size < 0 else size))

    def __iter__(self) -> Iterator[Any]:
        return map(elements.as_values, self._read(None))

    def as_numpy_iterator(self) -> Iterator[Any]:
        """A pass that gives plain arrays, numbers and bytes."""
        return map(elements.as_numpy, self._read(None))

    def cardinality(self) -> Any:
        """The number of elements; -1 if there is no end, and -2 if it is not known."""
        count = -2 if math.isnan(self._count) else -1 if self._count == _ENDLESS else self._count
        return elements.as_values(np.array(count, np.int64))

    def __len__(self) -> int:
        if not math.isfinite(self._count):
            raise ArgumentTypeError(f"The dataset's length is {'infinite' if self._count > 0 else 'unknown'}.")
        return int(self._count)

    def __bool__(self) -> bool:
        return True

    @property
    def element_spec(self) -> Any:
        """The `shape` and `dtype` of each array, as the first element has them. A batch's size is None."""
        for item in self._read(GLANCE):
            return tree.transform(lambda array: elements.spec_of(array, self._is_batched), item)
        raise ArgumentError("The dataset is empty, so it has no `element_spec`.")

    def __repr__(self) -> str:
        return f"<Dataset of {len(self) if math.isfinite(self._count) else 'an unknown number of'} elements>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise absent.refusal("gg.utils.Dataset", name, [known for known in dir(self) if known[0] != "_"])


class Rows(Dataset):
    """What `gather` gives for each of some row numbers, or for an array of them. Only the numbers are shuffled."""

    def __init__(self, rows: Dataset, gather: Callable[[Any], Any]) -> None:
        super().__init__(lambda turn: map(gather, rows._read(turn)), rows._count)
        self._rows, self._gather = rows, gather

    def shuffle(self, *args: Any, **kwargs: Any) -> Dataset:
        return Rows(self._rows.shuffle(*args, **kwargs), self._gather)

    def repeat(self, *args: Any, **kwargs: Any) -> Dataset:
        return Rows(self._rows.repeat(*args, **kwargs), self._gather)

    def batch(self, batch_size: int, drop_remainder: bool = False, *args: Any, **kwargs: Any) -> Dataset:
        return self._rows._grouped(batch_size, drop_remainder, lambda rows: self._gather(np.array(rows)))


def listed(items: Any) -> Dataset:
    """`items` is a sequence of finished elements."""
    return Dataset(lambda _: iter(items), len(items))


def loaded(keys: Dataset, load: Callable[[Any], Any], threads: int) -> Dataset:
    """`load` gives the finished element for a key."""
    if threads == 1:
        return keys._then(lambda turn: (load(key) for key in keys._read(turn)))
    return keys._then(lambda turn: stages.in_threads(load, keys._read(turn), threads, 4 * threads))
