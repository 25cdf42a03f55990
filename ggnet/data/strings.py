"""Text and whole numbers as the layers on the host read them. A string is held as its UTF-8 bytes."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.data.arrays import to_numpy
from ggnet.data.sources import inputs_of, is_source
from ggnet.errors import DataError, ShapeError
from ggnet.graph.dtypes import EXACT
from ggnet.graph.operators import Operators
from ggnet.graph.tensor import Array


def is_text(value: Any) -> bool:
    """Whether it is a string, or one array, Series or nested list with strings."""
    while isinstance(value, list | tuple) and value and not getattr(value[0], "ndim", 0):
        value = value[0]
    if isinstance(value, Operators) or not hasattr(value, "__array__"):
        return isinstance(value, str | bytes)
    if getattr(getattr(value, "dtype", None), "kind", "O") not in "OSTU":
        return False
    array = to_numpy(value, "x")
    return array.dtype.kind in "OSTU" and any(isinstance(item, str | bytes) for item in array.flat)


def holds_text(value: Any) -> bool:
    """As `is_text`, also for a list or dict of arrays."""
    if isinstance(value, Mapping):
        return any(map(holds_text, value.values()))
    is_several = isinstance(value, list | tuple) and value and (hasattr(value[0], "shape") or type(value[0]) is dict)
    return any(map(holds_text, value)) if is_several else is_text(value)


def to_bytes(text: str | bytes, encoding: str = "utf-8") -> bytes:
    if isinstance(text, str):
        return text.encode("utf-8", "surrogateescape")
    return bytes(text) if encoding == "utf-8" else text.decode(encoding).encode()


def to_str(text: bytes) -> str:
    """`to_bytes` gives the same bytes back, even if they are no UTF-8."""
    return text.decode("utf-8", "surrogateescape")


def _refusal(what: str, wanted: str, array: Array, place: int) -> Exception:
    item = array.reshape(-1)[place : place + 1].tolist()[0]
    if isinstance(item, list | tuple | np.ndarray):
        return ShapeError(f"The rows of {what} differ in length. Pad them to one length.")
    row = f"row {np.unravel_index(place, array.shape)[0]} has" if array.ndim else "got"
    return DataError(f"{what[0].upper()}{what[1:]} must hold {wanted}, but {row} {item!r:.60}.")


def as_strings(value: Any, what: str, encoding: str = "utf-8") -> Array:
    """An array of `bytes` objects. `encoding` is that of those that come as bytes."""
    # NumPy's own strings would drop a NUL at the end, and make each string as long as the longest.
    array = to_numpy(value, what) if hasattr(value, "__array__") else np.array(value, object)
    strings = array.reshape(-1).tolist()
    for place, item in enumerate(strings):
        if not isinstance(item, str | bytes):
            raise _refusal(what, "strings", array, place)
        try:
            strings[place] = to_bytes(item, encoding)
        except UnicodeError:
            raise _refusal(what, f"valid {encoding} text", array, place) from None
    return np.array(strings, object).reshape(array.shape)


def as_integers(value: Any, what: str) -> Array:
    """As int64. Floats are cut towards 0, as in Keras."""
    array = to_numpy(value, what)
    if array.dtype.kind not in "biuf":
        for place, item in enumerate(items := array.reshape(-1).tolist()):
            if not isinstance(item, int | float | np.integer | np.floating) or not -(2**63) <= item < 2**63:
                raise _refusal(what, "whole numbers of 64 bits", array, place)
        array = np.array(items).reshape(array.shape)
    limit = 2**53 if array.dtype.itemsize > 4 else EXACT
    if array.dtype.kind == "f" and not (is_exact := np.abs(array.astype(float)) < limit).all():
        wanted = f'whole numbers, below {limit:,} if they come as {array.dtype} (dtype="int64" has no such limit)'
        raise _refusal(what, wanted, array, int(np.argmin(is_exact)))
    return array.astype(np.int64, copy=False)


def batches_to_adapt(data: Any, steps: Any) -> Iterable[Any] | None:
    """The first `steps` batches of a source, or None if `data` is one array."""
    steps = checks.checked("adapt", "steps", steps, checks.optional(checks.count))
    if not is_source(data):
        return None
    return itertools.islice(inputs_of(data.take(steps) if steps and hasattr(data, "take") else data, "data"), steps)
