"""The rows that a model of text takes, in all the forms that users have them in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet.base import tree
from ggnet.data.arrays import as_pandas, column_names, is_frame, to_numpy
from ggnet.errors import ArgumentTypeError, DataError
from ggnet.pretrained import chats

_KEYS = {"text", "messages", "prompt", "completion"}


def is_one_row(x: Any) -> bool:
    """A text, a chat, or the ids of one sequence."""
    first = x[0] if isinstance(x, list | tuple | np.ndarray) and len(x) else None
    return isinstance(x, str | Mapping) or isinstance(first, int | np.integer) or _is_message(first)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in (str(key).lower() for key in value)


def _row(value: Any) -> Any:
    """A text, a pair of texts as a tuple, a chat as a list, a dict of a prompt and its completion, or ids."""
    value = value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSTU" else value
    value = tree.transform(lambda x: x.decode() if isinstance(x, bytes) else x, value)
    if isinstance(value, Mapping):
        fields = {str(key).strip().lower(): x for key, x in value.items() if x is not None}
        if "messages" in fields:
            return chats.checked_chat(fields["messages"])
        if fields.keys() >= {"prompt", "completion"}:
            prompt, completion = fields["prompt"], fields["completion"]
            if isinstance(prompt, str) and isinstance(completion, str):
                return {"prompt": prompt, "completion": completion}
            return chats.checked_chat(prompt) + chats.checked_chat(completion)
        given, value = value, fields.get("text")
        if not isinstance(value, str):
            raise DataError(f'It needs a "text", "messages", or a "prompt" and a "completion", got {given!r:.100}.')
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return chats.checked_chat(value)
    if isinstance(value, list | tuple) and len(value) in (1, 2) and all(isinstance(x, str) for x in value):
        return tuple(value) if value[1:] else value[0]
    ids = to_numpy(value, "x")
    if ids.ndim != 1 or ids.dtype.kind not in "iuf" or not (np.clip(np.floor(ids), 0, 2**31 - 1) == ids).all():
        raise DataError(f"It must be a text, a pair of texts, chat messages or token ids, got {value!r:.100}.")
    return ids.astype(np.int32)


def by_row(function: Any, rows: Any, what: str) -> list[Any]:
    results: list[Any] = []
    try:
        results += map(function, rows)
    except (DataError, UnicodeError) as error:
        raise DataError(f"In row {len(results)} of `{what}`: {error}") from None
    return results


def rows_in(x: Any, what: str) -> list[Any]:
    if is_frame(x) and _KEYS & {name.strip().lower() for name in column_names(x)}:
        x = as_pandas(x).to_dict("records")
    elif is_frame(x) or (hasattr(x, "__array__") and np.ndim(x)):
        x = list(to_numpy(x, what))
    if not (isinstance(x, str | Mapping) or (isinstance(x, list | tuple) and x)):
        raise ArgumentTypeError(f"`{what}` must be a list of texts, chats or rows of ids, got {x!r:.100}.")
    return by_row(_row, [x] if is_one_row(x) else x, what)


def is_table_of_ids(x: Any) -> bool:
    if isinstance(x, list | tuple):
        is_listed = all(isinstance(row, list | tuple | np.ndarray) and len(row) == len(x[0]) > 0 for row in x)
        return bool(x) and is_listed and not isinstance(x[0][0], str | bytes | Mapping)
    return hasattr(x, "__array__") and to_numpy(x, "x").dtype.kind in "biuf"
