"""The elements of a `Dataset`: arrays in tuples and dicts. Strings are bytes in arrays of objects, as in TensorFlow."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggnet.base import tree
from ggnet.data.arrays import to_numpy
from ggnet.data.sources import Replayable
from ggnet.errors import DataError, ShapeError
from ggnet.graph.tensor import Array
from ggnet.tracing.results import Result


class Value(Result):
    """Like TensorFlow's tensors, it is not changed by `x /= 255`, and even one of its strings has `numpy`."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if hasattr(item, "numpy") else np.asarray(item, self.dtype).view(Value)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(Value, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


@dataclass(frozen=True)
class Spec:
    """The shape and type of one array in an element."""

    shape: tuple[int | None, ...]
    dtype: str


def _encoded(item: Any) -> bytes:
    if isinstance(item, bytes):
        return bytes(item)
    if not isinstance(item, str | os.PathLike):
        raise DataError(
            f"A dataset's array must hold numbers alone or strings alone, but one of objects has {item!r:.60}. "
            "Fill in missing strings, pad sequences to one length, and give columns of several types as a dict."
        )
    return str(item).encode("utf-8", "surrogateescape")


def _array(value: Any) -> Array:
    is_plain = not hasattr(value, "__array__")
    array = to_numpy(value, "a dataset's element")
    if array.dtype.kind in "OSUT":
        # NumPy's own strings would lose their last zero bytes.
        items = np.asarray(value, object)
        return np.fromiter(map(_encoded, items.flat), object, items.size).reshape(items.shape)
    if is_plain and not any(isinstance(x, np.ndarray | np.generic) for x in tree.leaves(value)[:1]):
        if array.dtype.kind == "f":
            return array.astype(np.float32)
        if array.dtype.kind == "i" and np.array_equal(narrow := array.astype(np.int32), array):
            return narrow
    return array


def element(value: Any) -> Any:
    """As in TensorFlow, a list is an array, and Python's numbers get 32 bits."""
    if isinstance(value, Mapping):
        return {key: element(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(element, value))
    return value if value is None or isinstance(value, Replayable) else _array(value)


def _view(array: Any, kind: type) -> Any:
    """Read-only, since its memory may be the caller's or a cache's."""
    if not isinstance(array, np.ndarray):
        return array
    view: Array = array.view(kind)
    view.flags.writeable = False
    return view


def as_values(item: Any) -> Any:
    return tree.transform(lambda array: _view(array, Value), item)


def _require_array(array: Any) -> Any:
    if isinstance(array, Replayable):
        raise DataError("A window is a dataset, not an array. Go on with `flat_map(lambda w: w.batch(size))`.")
    return array


def as_numpy(item: Any) -> Any:
    return tree.transform(lambda array: None if array is None else _view(_require_array(array), np.ndarray)[()], item)


def arguments_of(item: Any) -> tuple[Any, ...]:
    """What a user's function is called with."""
    values = as_values(item)
    return values if type(values) is tuple else (values,)


def rows_in(item: Any, owner: str) -> int:
    shapes = [_require_array(array).shape for array in tree.leaves(item) if array is not None]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ShapeError(f"{owner} needs arrays with the same number of rows, got the shapes {shapes}.")
    return int(shapes[0][0])


def rows_of(item: Any, rows: Any) -> Any:
    """`rows` is a number, or an array of them."""
    return tree.transform(lambda array: None if array is None else array[rows, ...], item)


def _padded(arrays: Sequence[Array], shape: Any, value: Any) -> Array:
    longest = np.max([array.shape for array in arrays], 0).astype(int)
    wanted = longest if shape is None else np.atleast_1d(np.array(shape, object))
    sizes = [most if size in (None, -1) else size for size, most in zip(wanted, longest, strict=False)]
    if len(wanted) != len(longest) or np.any(sizes < longest):
        raise ShapeError(f"padded_batch cannot pad the shape {tuple(longest.tolist())} to {shape}.")
    filler = (b"" if arrays[0].dtype == object else 0) if value is None else _array(value)
    batch = np.full((len(arrays), *sizes), filler, arrays[0].dtype)
    for row, array in enumerate(arrays):
        batch[row, ...][tuple(map(slice, array.shape)) or ...] = array
    return batch


def _part(setting: Any, key: Any) -> Any:
    return setting[key] if isinstance(setting, tuple | list | dict) else setting


def stacked(items: Sequence[Any], padding: tuple[Any, Any] | None = None) -> Any:
    """One batch of them. `padding` has the shapes and the values, each for all arrays or nested as they are."""

    def branch(key: Any) -> Any:
        return stacked([item[key] for item in items], padding and (_part(padding[0], key), _part(padding[1], key)))

    if isinstance(first := items[0], dict):
        return {key: branch(key) for key in first}
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(branch, range(len(first))))
    if first is None:
        return None
    _require_array(first)
    shapes = {array.shape for array in items}
    if padding and len(set(map(len, shapes))) == 1:
        return _padded(items, *padding)
    if len(shapes) > 1:
        one, other, *_ = sorted(shapes)
        raise ShapeError(f"A batch cannot hold the shapes {one} and {other}. Make them equal, or use `padded_batch`.")
    return np.stack(items)


def spec_of(array: Array | None, is_batched: bool) -> Spec | None:
    if array is None:
        return None
    _require_array(array)
    shape = (None, *array.shape[1:]) if is_batched and array.ndim else array.shape
    return Spec(shape, "string" if array.dtype == object else array.dtype.name)


def cast(value: Any, specs: Any) -> Any:
    """An element with the nesting and types of `specs`, which may be TensorFlow's."""
    if isinstance(specs, Mapping):
        return {key: cast(value[key], spec) for key, spec in specs.items()}
    if isinstance(specs, tuple | list):
        return tuple(cast(*pair) for pair in zip(value, specs, strict=True))
    name = getattr(specs.dtype, "name", specs.dtype)
    return _array(value) if name == "string" else np.array(value, name)
