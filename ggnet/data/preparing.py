"""Padding, scaling, windows and splits of data in memory."""

import numbers
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from ggnet.base import checks, seeds
from ggnet.base.machine import require_memory
from ggnet.data import elements, pipeline
from ggnet.data.arrays import to_numpy
from ggnet.data.pipeline import Dataset
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, ShapeError
from ggnet.graph.tensor import Array

__all__ = ["normalize", "pack_x_y_sample_weight", "pad_sequences", "split_dataset", "timeseries_dataset_from_array"]


def normalize(x: Any, axis: int = -1, order: float = 2) -> Array:
    """The array `x` divided by its norms of this `order` along `axis`. Zeros stay zeros."""
    array = to_numpy(x, "x")
    axis = checks.checked("normalize", "axis", axis, checks.integer(-array.ndim, array.ndim - 1))
    norms = np.linalg.norm(array, order, axis, keepdims=True)
    return np.asarray(array / np.where(norms == 0, 1, norms))


def pack_x_y_sample_weight(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """A batch as `fit` takes it: `x`, `(x, y)` or `(x, y, sample_weight)`."""
    if y is None:
        return (x,) if isinstance(x, list | tuple) else x
    return (x, y) if sample_weight is None else (x, y, sample_weight)


def pad_sequences(
    sequences: Any,
    maxlen: int | None = None,
    dtype: Any = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: Any = 0.0,
) -> Array:
    """Sequences of different lengths as one array of (sequences, maxlen, ...).

    Args:
        sequences: A list of lists or arrays.
        maxlen: The length of the result. None is that of the longest.
        dtype: The type of the result.
        padding: Whether a short one is filled at its start, "pre", or at its end, "post".
        truncating: Likewise, where a long one is cut.
        value: What fills it.

    Example:
        >>> gg.utils.pad_sequences([[1, 2, 3], [4]], maxlen=2).tolist()
        [[2, 3], [0, 4]]
    """
    side = checks.one_of("pre", "post")
    pads_start = checks.checked("pad_sequences", "padding", padding, side) == "pre"
    cuts_start = checks.checked("pad_sequences", "truncating", truncating, side) == "pre"
    maxlen = checks.checked("pad_sequences", "maxlen", maxlen, checks.optional(checks.natural))
    try:
        rows = list(sequences)
        longest = max(map(len, rows), default=0)
    except TypeError as error:
        raise ArgumentTypeError(f"pad_sequences: `sequences` must be a list of sequences: {error}.") from None
    length, step = longest if maxlen is None else maxlen, next((np.shape(row)[1:] for row in rows if len(row)), ())
    require_memory(len(rows) * length * int(np.prod(step)) * np.dtype(dtype).itemsize, "The padded sequences")
    if isinstance(value, str) and np.dtype(dtype).kind not in "OSU":
        raise ArgumentError(f"pad_sequences: `value` is a string, so `dtype` must be object, got {dtype!r}.")
    result = np.full((len(rows), length, *step), value, dtype)
    for number, row in enumerate(rows):
        if not (count := min(len(row), length)):
            continue
        try:
            kept = np.asarray(row[-count:] if cuts_start else row[:count], dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"pad_sequences: sequence {number} cannot be read as {np.dtype(dtype)}: {error}") from None
        if kept.shape[1:] != step:
            raise ShapeError(f"pad_sequences: sequence {number} has steps of shape {kept.shape[1:]}, not {step}.")
        result[number, slice(-count, None) if pads_start else slice(count)] = kept
    return result


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
    format: str = "tf",
) -> Dataset:
    """A `Dataset` of batches of windows of a series, each with its target.

    Args:
        data: An array whose first axis is time.
        targets: The window that starts at row i has the target `targets[i]`. None gives the windows alone.
        sequence_length: The rows in a window.
        sequence_stride: A window starts every so many rows.
        sampling_rate: The distance between the rows in a window.
        batch_size: None gives single windows.
        shuffle: Whether each pass takes the windows in a new order.
        seed: Fixes those orders.
        start_index: The first row to use.
        end_index: The row to stop before.
        format: "tf" or "grain". Both give the same.

    Example:
        >>> x, y = next(iter(gg.utils.timeseries_dataset_from_array([1, 2, 3, 4], [3, 4], 2)))
        >>> x.tolist(), y.tolist()
        ([[1, 2], [2, 3]], [3, 4])
    """

    def checked(name: str, value: Any, check: checks.Check = checks.count) -> Any:
        return checks.checked("timeseries_dataset_from_array", name, value, check)

    def array_of(value: Any) -> Array:
        # A tuple would count as several arrays.
        return np.atleast_1d(elements.element(list(value) if isinstance(value, tuple) else value))

    checked("format", format, checks.one_of("tf", "grain"))
    series = array_of(data)
    start = checked("start_index", start_index or 0, checks.integer(0, len(series) - 1))
    end = checked("end_index", len(series) if end_index is None else end_index, checks.integer(start + 1, len(series)))
    length, rate = checked("sequence_length", sequence_length), checked("sampling_rate", sampling_rate)
    count = end - start - (length - 1) * rate
    labels = None if targets is None else array_of(targets)
    if labels is not None:
        count = min(count, len(labels) - start)
    starts = range(start, start + count, checked("sequence_stride", sequence_stride))

    def gather(rows: Any) -> Any:
        windows = series[np.add.outer(rows, rate * np.arange(length))]
        return windows if labels is None else (windows, labels[rows, ...])

    dataset: Dataset = pipeline.Rows(pipeline.listed(starts), gather)
    if checked("shuffle", shuffle, checks.flag):
        dataset = dataset.shuffle(len(starts) or 1, seed)
    return dataset if batch_size is None else dataset.batch(batch_size)


def _sizes(left: Any, right: Any, total: int) -> tuple[int, int]:
    def count(name: str, size: Any) -> int:
        is_count = isinstance(size, numbers.Integral)
        size = checks.checked("split_dataset", name, size, checks.count if is_count else checks.share)
        return int(size if is_count else round(size * total))

    if left is None and right is None:
        raise ArgumentError("split_dataset needs `left_size` or `right_size`.")
    first = total - count("right_size", right) if left is None else count("left_size", left)
    second = total - first if right is None else count("right_size", right)
    if min(first, second) < 1 or first + second > total:
        raise ArgumentError(f"split_dataset cannot take {first} and {second} of {total} elements.")
    return first, second


def split_dataset(
    dataset: Any,
    left_size: float | None = None,
    right_size: float | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    preferred_backend: str | None = None,
) -> tuple[Dataset, Dataset]:
    """Two datasets in memory: the first and the last elements of another.

    Args:
        dataset: A dataset, or arrays, whose rows are split. One whose last step is `batch` is split by rows, and
            batched again.
        left_size: The first part, as a count or a share. None is what the second leaves.
        right_size: The second part, likewise.
        shuffle: Whether to shuffle before the split.
        seed: Fixes that shuffle.
        preferred_backend: Ignored.
    """
    if isinstance(dataset, np.ndarray | list | tuple):
        dataset = Dataset.from_tensor_slices(dataset if isinstance(dataset, np.ndarray) else tuple(dataset))
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        raise ArgumentTypeError(f"split_dataset: `dataset` must be a dataset or arrays, got {dataset!r:.100}.")
    if hasattr(dataset, "cardinality") and dataset.cardinality() == -1:
        raise ArgumentError("split_dataset: `dataset` has no end. Split it before `repeat`.")
    # TensorFlow's datasets have it under the same name.
    batch_size = getattr(dataset, "_batch_size", None)
    items = [elements.element(item) for item in (dataset if batch_size is None else dataset.unbatch())]
    first, second = _sizes(left_size, right_size, len(items))
    if checks.checked("split_dataset", "shuffle", shuffle, checks.flag):
        seed = checks.checked("split_dataset", "seed", seed, checks.optional(checks.integer()))
        random.Random(seeds.draw() if seed is None else seed).shuffle(items)
    left, right = pipeline.listed(items[:first]), pipeline.listed(items[-second:])
    return (left, right) if batch_size is None else (left.batch(int(batch_size)), right.batch(int(batch_size)))
