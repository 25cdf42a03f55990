"""Turning data into checked arrays, and matching it to a model's inputs and outputs."""

import math
import mmap
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ggnet.base import names, tree
from ggnet.base.machine import require_memory
from ggnet.base.tree import Slot
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, GgnetError, ShapeError
from ggnet.graph.dtypes import EXACT
from ggnet.graph.tensor import Array

if TYPE_CHECKING:
    import pandas as pd

FLOAT32 = np.dtype(np.float32)
_LARGEST = float(np.finfo(np.float32).max)
_CHUNK = 1 << 18
#: Larger data is converted batch by batch, to save memory.
_CONVERTED_WHOLE = 1 << 22
_IN_TF_DATA = (
    " ggnet cannot run inside TensorFlow's `map`. Use that of gg.utils.Dataset.from_generator(ds.as_numpy_iterator)."
)


def is_pandas(value: Any) -> bool:
    """Without importing pandas: if it is not loaded, nobody has its frames."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def is_frame(value: Any) -> bool:
    """Of pandas, polars, pyarrow or any other library that narwhals reads."""
    if not hasattr(type(value), "columns"):
        return False
    if is_pandas(value):
        return True
    import narwhals

    return bool(narwhals.dependencies.is_into_dataframe(value))


def column_names(frame: Any) -> list[str]:
    return [str(name) for name in (frame.column_names if hasattr(type(frame), "column_names") else frame.columns)]


def select(frame: Any, wanted: Sequence[str]) -> Any:
    """These columns, as a frame of the same library."""
    if (known := column_names(frame)) == list(wanted):
        return frame
    for name in wanted:
        if name not in known:
            raise DataError(f"The data has no column named {name!r}. The model needs it. {names.suggest(name, known)}")
    if is_pandas(frame):
        return frame.iloc[:, [known.index(name) for name in wanted]]
    import narwhals

    return narwhals.from_native(frame).select(narwhals.nth([known.index(name) for name in wanted])).to_native()


def as_pandas(frame: Any) -> "pd.DataFrame":
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        return frame
    import narwhals as nw

    if not nw.dependencies.is_polars_dataframe(frame):
        return cast(pd.DataFrame, nw.from_native(frame, eager_only=True).to_pandas())

    # Column by column, because polars' own conversion needs pyarrow.
    def values(column: Any) -> Any:
        if column.dtype in (nw.Enum, nw.Categorical):
            return pd.Categorical(column.cast(nw.String).to_numpy(), getattr(column.dtype, "categories", None))
        return column.to_list() if column.dtype.is_nested() else column.to_numpy()

    return pd.DataFrame({x.name: values(x) for x in nw.from_native(frame, eager_only=True).iter_columns()})


def is_mapped(array: Any) -> bool:
    """Whether the array is a view of a memory-mapped file."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)


def chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Runs of rows, each with its first row's number, so that checks need little memory."""
    step = max(1, _CHUNK * len(array) // array.size)
    return ((first, array[first : first + step]) for first in range(0, len(array), step))


def to_numpy(value: Any, what: str) -> Array:
    if hasattr(value, "toarray"):
        require_memory(math.prod(value.shape) * value.dtype.itemsize, f"The sparse `{what}` as a dense array")
        value = value.toarray()
    try:
        return np.asarray(value)
    except GgnetError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        if not isinstance(error, ValueError) or hasattr(value, "__array__"):
            hint = _IN_TF_DATA * ("symbolic tf.Tensor" in str(error))
            raise ArgumentTypeError(f"`{what}` cannot be read as an array: {error}{hint}") from error
    if isinstance(value, list) and isinstance(value[0], tuple) and any(getattr(x, "ndim", 0) for x in value[0]):
        raise ShapeError(f"`{what}` is a list of batches, which counts as an array. Pass `lambda: batches`.")
    raise ShapeError(f"The rows of `{what}` differ in length. Pad them to one length.")


def _numeric(value: Any, what: str) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, Iterator | Mapping | set | str | bytes) or value is None:
        raise ArgumentTypeError(f"`{what}` must be an array or a list, got {type(value).__name__}.")
    array = to_numpy(value, what)
    if array.dtype.kind == "O" and array.ndim:
        for index, item in np.ndenumerate(array):
            if not isinstance(item, numbers.Real | np.bool_):
                raise DataError(f"`{what}` must hold numbers, but row {index[0]} has {item!r:.60}.")
        array = array.astype(float)
    if array.dtype.kind not in "biuf":
        hint = (
            " Encode text as integers first, as TextVectorization and StringLookup do."
            if array.dtype.kind in "US"
            else ""
        )
        kind = type(value).__name__ if array.dtype.kind == "O" else f"values of type {array.dtype}"
        raise ArgumentTypeError(f"`{what}` must be an array of real numbers, got {kind}.{hint}")
    return array


def require_finite(array: Array, what: str, row_of: Callable[[int], int] = int) -> None:
    """`row_of` turns a place on the first axis into a row of the data."""
    for first, rows in chunks(array) if array.dtype.kind == "f" else ():
        if not float(rows.min()) >= -_LARGEST or not float(rows.max()) <= _LARGEST:
            index = tuple(np.argwhere(~(np.abs(rows.astype(float)) <= _LARGEST))[0].tolist())
            place = f", at position {index[1:]}" if index[1:] else ""
            raise DataError(
                f"`{what}` must be finite in float32, but row {row_of(first + index[0])} has {rows[index]}{place}."
            )


def as_array(value: Any, what: str, lazy: bool = False, keeps_type: bool = False, keeps_int32: bool = False) -> Array:
    """An array of finite numbers with at least one row. It may be the caller's own, so never write to it.

    With `lazy`, a memory-mapped array is not read, and its values are left for a `MappedDataset` to check.
    `keeps_type` is for integers, which float32 would round. `keeps_int32` is for data whose type nothing declares:
    int32 stays so, and other integers become it if they need to. Those beyond it stay as they are, for a lookup.
    """
    array = value if type(value) is np.ndarray and value.dtype is FLOAT32 else _numeric(value, what)
    if not array.ndim or not array.size:
        raise ShapeError(f"`{what}` needs at least one row with at least one value, got the shape {array.shape}.")
    if lazy and is_mapped(array):
        return array
    # One small dot product clears the common case, a few rows to predict.
    if not (array.size < 1024 and array.dtype is FLOAT32 and math.isfinite(np.vdot(array, array))):
        require_finite(array, what)
    if keeps_int32 and (array.dtype.name == "int32" or needs_integers(array)):
        return array.astype(np.int32, copy=False)
    if array.size > _CONVERTED_WHOLE or keeps_type or (keeps_int32 and _largest_integer(array) > EXACT):
        return array
    return np.ascontiguousarray(array, FLOAT32)


class NestedNames(list[str]):
    """The names of inputs or outputs that lie in lists and dicts inside each other."""

    nesting: Any


def names_in(ends: Any, flat: Sequence[str]) -> list[str]:
    """`flat` as names for the leaves of `ends`, so that `match` also takes data that is nested as they are."""
    if all(len(path) < 2 for path in tree.paths(ends)):
        return list(flat)
    found = NestedNames(flat)
    found.nesting = tree.refill(ends, flat)
    return found


def _listed(keys: Sequence[str]) -> str:
    """A model that was drawn from a dict has that dict's keys, which may be numbers."""
    return ", ".join(map(str, keys))


def match(value: Any, keys: Sequence[str], what: str, kind: str, optional: Sequence[str] = ()) -> list[Any]:
    """One item per input or output, from a dict by name or a list in order. Missing `optional` ones are None."""
    if isinstance(keys, NestedNames):
        if found := tree.leaves_along(keys.nesting, value):
            return found
        if isinstance(value, list | tuple) and len(tree.leaves(value)) == len(keys):
            return tree.leaves(value)
        if not (
            value.keys() <= {*keys}
            if isinstance(value, Mapping)
            else isinstance(value, list | tuple) and len(value) == len(keys)
        ):
            raise ArgumentError(f"`{what}` must be nested as the model's {kind}s are: {keys.nesting}.")
    if isinstance(value, Mapping):
        if kind == "input" and value.keys() > {*keys}:
            unused = sorted(value.keys() - keys, key=str)
            warn(f"`{what}` has keys that are no inputs of the model, and go unused: {unused}.")
            return [value[key] for key in keys]
        for key in value:
            if key not in keys:
                raise ArgumentError(
                    f"`{what}` has the key {key!r}, which is no {kind} of the model. {names.suggest(key, keys)}"
                )
        if missing := [key for key in keys if key not in value and key not in optional]:
            raise ArgumentError(f"`{what}` lacks the key {missing[0]!r}. The model's {kind}s are: {_listed(keys)}.")
        return [value.get(key) for key in keys]
    if len(keys) == 1:
        return [value]
    if not isinstance(value, list | tuple) or len(value) != len(keys):
        given = f"{len(value)} items" if isinstance(value, list | tuple) else f"one {type(value).__name__}"
        raise ArgumentError(
            f"The model has {len(keys)} {kind}s ({_listed(keys)}), so `{what}` must be a list of {len(keys)} "
            f"or a dict by name. Got {given}."
        )
    return list(value)


def is_nest(value: Any) -> bool:
    """For a model with no `Input`s: whether this is several arrays. A list of numbers or of lists is one."""
    if isinstance(value, list | tuple):
        return bool(value) and all(getattr(x, "ndim", 0) or (type(x) in (tuple, dict) and is_nest(x)) for x in value)
    return isinstance(value, Mapping)


def _largest_integer(array: Array) -> int:
    """In size; 0 for floats and for types that float32 holds. A mapped file is not read for this."""
    if array.dtype.kind not in "iu" or array.itemsize < 4 or is_mapped(array):
        return 0
    return max(-int(array.min()), int(array.max()))


def needs_integers(array: Array) -> bool:
    """Whether it has whole numbers that int32 holds and float32 would round."""
    return EXACT < _largest_integer(array) < 2**31


def nested_arrays(value: Any, what: str, arrays: dict[str, Array]) -> Any:
    """Adds the checked arrays to `arrays`, under names for messages. Returns the nest of their slots there."""
    if hasattr(value, "row_shape"):
        arrays[what] = value
        return Slot(len(arrays) - 1)
    if not is_nest(value):
        arrays[what] = as_array(value, what, lazy=True, keeps_int32=True)
        return Slot(len(arrays) - 1)
    if isinstance(value, Mapping):
        return {key: nested_arrays(item, f"{what}[{key!r}]", arrays) for key, item in value.items()}
    items = [nested_arrays(item, f"{what}[{number}]", arrays) for number, item in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)


def unwrap(value: Any, rank: int) -> Any:
    """`[array]` for a model with one input means the array, unless it reads as a list of one row."""
    inner = value
    for _ in range(2):  # older programs write [[array]]
        inner = inner[0] if isinstance(inner, list | tuple) and len(inner) == 1 else inner
    return inner if getattr(inner, "ndim", None) == rank else value


def fit_to_shape(array: Array, shape: Sequence[int | None], what: str) -> Array:
    """As in Keras, a last axis of size 1 may be added or dropped."""
    given = array.shape
    if array.ndim == len(shape) - 1 and shape[-1] == 1:
        array = array[..., None]
    elif array.ndim == len(shape) + 1 and given[-1] == 1:
        array = array[..., 0]
    if array.ndim != len(shape) or any(size not in (None, real) for size, real in zip(shape, array.shape, strict=True)):
        hint = " For a single row, add a batch axis: x[None]." if given == tuple(shape[1:]) else ""
        raise ShapeError(f"`{what}` must have the shape {tuple(shape)}, got {given}.{hint}")
    return array
