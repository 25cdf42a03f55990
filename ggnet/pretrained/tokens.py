"""The preprocessors of pretrained models: names of classes to numbers, and texts and chats to padded ids."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from ggnet.base import checks, names
from ggnet.base.checks import Count, Flag, OptionalText
from ggnet.base.configurable import Configurable
from ggnet.data.arrays import is_frame, to_numpy
from ggnet.data.prepared import Ragged
from ggnet.data.strings import is_text
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, FileFormatError, ShapeError, StateError
from ggnet.graph.tensor import Array
from ggnet.layers.structure import title_of
from ggnet.networks.network import Network
from ggnet.networks.prediction import Encoded, checked_inputs
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.networks.runtime import signature_of
from ggnet.pretrained import chats
from ggnet.pretrained.extras import package

#: The target of a step that has no loss.
IGNORED = -1
_SHORTEST = 16
_TEXTS = Annotated[tuple[str, ...], checks.sequence(checks.text)]
_OptionalId = Annotated[int | None, checks.optional(checks.natural)]
#: A row's ids, and which of them are to be learnt if not all.
Row = tuple[Array, Array | None]


class Labels(Configurable):
    """It passes inputs on as they are."""

    labels: _TEXTS = ()
    _family = "preprocessor"
    response_scaling = formula = None
    changes_values = describes_output = False
    takes_arrays = True

    def claim(self, model: Network, x: Any, only_warns: bool) -> Any:
        return None

    def answers(self, x: Any) -> bool:
        return False

    def examples(self, model: Network, given: Any) -> tuple[Any, ...]:
        if given.data is not None or isinstance(given.x, str):
            raise ArgumentTypeError(f"{title_of(model)} takes a list of rows, and no formula, path or single text.")
        return given.x, self._numbered(given.y) if is_text(given.y) else given.y, given.sample_weight

    def _numbered(self, y: Any) -> Array:
        numbers, values = {name: number for number, name in enumerate(self.labels)}, to_numpy(y, "y")
        if not numbers:
            raise DataError('`y` holds text, but the classes have no names. Give them some: load(..., head=["no", "yes"]).')
        for row, label in enumerate(items := values.ravel().tolist()):
            if label not in numbers:
                raise DataError(f"Row {row} of `y` has the unknown class {label!r:.100}. {names.suggest(str(label), numbers)}")
        return np.reshape([numbers[label] for label in items], values.shape)

    def for_inputs_only(self) -> Self:
        vars(other := copy.copy(self))["labels"] = ()
        return other

    def lent(self, has_same_output: bool) -> Self:
        return self if has_same_output else self.for_inputs_only()

    def require_fit(self, width: Any) -> None:
        if self.labels and width[-1:] != (len(self.labels),):
            raise FileFormatError(f"The model has {len(self.labels)} names of classes for outputs of the shape {width}.")

    def to_plain(self) -> Self:
        return self

    def __str__(self) -> str:
        return f"Classes: {', '.join(self.labels[:6])}{', ...' * (len(self.labels) > 6)}" * bool(self.labels)


def is_one_row(x: Any) -> bool:
    """A text, a chat, or the ids of one sequence."""
    first = x[0] if isinstance(x, list | tuple | np.ndarray) and len(x) else None
    return isinstance(x, str | Mapping) or isinstance(first, int | np.integer) or _is_message(first)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in (str(key).lower() for key in value)


def _row(value: Any) -> Any:
    """A text, a pair of texts as a tuple, a chat as a list, a dict of a prompt and its completion, or ids."""
    value = value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSTU" else value
    if isinstance(value, Mapping):
        fields = {str(key).strip().lower(): x for key, x in value.items() if x is not None}
        if "messages" in fields:
            return chats.checked_chat(fields["messages"])
        if fields.keys() >= {"prompt", "completion"}:
            prompt, completion = fields["prompt"], fields["completion"]
            if isinstance(prompt, str) and isinstance(completion, str):
                return {"prompt": prompt, "completion": completion}
            return chats.checked_chat(prompt) + chats.checked_chat(completion)
        if not isinstance(value := fields.get("text"), str):
            raise DataError(f'It needs a "text", "messages", or a "prompt" and a "completion". It has {[*fields]!r:.200}.')
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return chats.checked_chat(value)
    if isinstance(value, list | tuple) and len(value) in (1, 2) and all(isinstance(x, str) for x in value):
        return tuple(value) if value[1:] else value[0]
    if (ids := to_numpy(value, "x")).ndim != 1 or ids.dtype.kind not in "iuf" or not ((ids >= 0) & (ids < 2**31) & (ids % 1 == 0)).all():
        raise DataError(f"It must be a text, a pair of texts, chat messages or token ids, got {value!r:.100}.")
    return ids.astype(np.int32)


def _by_row(function: Any, rows: Any, what: str) -> list[Any]:
    results: list[Any] = []
    try:
        results += map(function, rows)
    except (DataError, UnicodeError) as error:
        raise DataError(f"In row {len(results)} of `{what}`: {error}") from None
    return results


def rows_in(x: Any, what: str) -> list[Any]:
    x = to_numpy(x, what) if hasattr(x, "__array__") or is_frame(x) else x
    if not (isinstance(x, str | Mapping) or (isinstance(x, list | tuple | np.ndarray) and getattr(x, "ndim", 1) and len(x))):
        raise ArgumentTypeError(f"`{what}` must be a list of texts, chats or rows of ids, got {x!r:.100}.")
    return _by_row(_row, [x] if is_one_row(x) else x, what)


def _is_table_of_ids(x: Any) -> bool:
    if isinstance(x, list | tuple):
        is_listed = all(isinstance(row, list | tuple | np.ndarray) and len(row) == len(x[0]) > 0 for row in x)
        return bool(x) and is_listed and not isinstance(x[0][0], str | Mapping)
    return hasattr(x, "__array__") and to_numpy(x, "x").dtype.kind in "biuf"


def padded_length(length: int) -> int:
    """Two lengths for each doubling, since each needs a program of its own."""
    step = max(1 << max(length - 1, 1).bit_length() - 2, _SHORTEST) if length > _SHORTEST else _SHORTEST
    return math.ceil(length / step) * step


class _Raw(NamedTuple):
    model: Network
    x: Any
    #: Whether one plain array is wanted.
    is_whole: bool


class Tokens(Labels):
    _: KW_ONLY
    #: The most tokens in a row.
    context: Count
    truncate: Flag = False
    #: tokenizer.json
    definition: OptionalText = None
    template: OptionalText = None
    #: The texts of `bos_token` and the like, for the template.
    special: Annotated[Mapping[str, str], checks.instance_of(dict, "a dict")] = {}  # noqa: RUF012
    pad: _OptionalId = None
    start: _OptionalId = None
    #: The first one ends a plain text.
    stops: Annotated[tuple[int, ...], checks.sequence(checks.natural)] = ()
    lowers: Flag = False
    takes_arrays = False

    def tokenizer(self) -> Any:
        if self.definition is None:
            raise StateError("The model came without a tokenizer that ggnet reads, so it takes only token ids.")
        return self._parsed

    @functools.cached_property
    def _parsed(self) -> Any:
        return parsed_tokenizer(self.definition or "", "The model's tokenizer")

    @functools.cached_property
    def _cutter(self) -> Any:
        (cutter := copy.copy(self._parsed)).enable_truncation(self.context)
        return cutter

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_parsed", "_cutter")}

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        takes = "chats, texts or token ids" if self.template else "texts or token ids" if self.definition else "token ids"
        return "\n".join(filter(None, [f"Takes {takes}, of up to {self.context:,} tokens", super().__str__()]))

    # From rows to ids

    def _text_of(self, row: Any, awaits_reply: bool) -> Any:
        if isinstance(row, list):
            if not self.template:
                raise DataError("It is a chat, but the model has no chat template. Give it plain texts.")
            row = chats.rendered(self.template, self.special, row, awaits_reply and row[-1]["role"] != "assistant")
        texts = (row["prompt"] + row["completion"],) if isinstance(row, dict) else row if isinstance(row, tuple) else (row,)
        return tuple((text.lower() if self.lowers else text).encode().decode() for text in texts)

    def _encoded(self, row: Any, purpose: str) -> Row:
        if isinstance(row, np.ndarray):
            return self._within_context(row, None, purpose)
        texts, is_chat = self._text_of(row, purpose == "prompt"), isinstance(row, list)
        encoding = self.tokenizer().encode(*texts, add_special_tokens=not is_chat)
        ids, learnt = np.array(encoding.ids, np.int32), None
        if purpose == "targets" and not isinstance(row, str | tuple):
            ends = np.array(encoding.offsets).reshape(-1, 2)[:, 1]
            learnt = self._replies(row, texts[0], ids, ends) if is_chat else ends > len(row["prompt"])
        if purpose == "targets" and not is_chat and self.stops and ids[-1:].tolist() != [self.stops[0]]:
            ids, learnt = np.append(ids, np.int32(self.stops[0])), None if learnt is None else np.append(learnt, True)
        if purpose == "prompt" and not len(ids) and self.start is not None:
            ids = np.array([self.start], np.int32)
        if self.truncate and purpose == "x" and len(ids) > self.context:
            # The tokenizer keeps the tokens that close a text, and shortens the longer of a pair.
            ids = np.array(self._cutter.encode(*texts, add_special_tokens=not is_chat).ids, np.int32)
        return self._within_context(ids, learnt, purpose)

    def _replies(self, chat: chats.Chat, text: str, ids: Array, ends: Array) -> Array:
        """The assistant's tokens, up to the one that ends each of its turns."""
        learnt = np.zeros(len(ids), bool)
        for start, end in chats.replies(self.template or "", self.special, chat, text):
            places = np.flatnonzero((ends > start) & (ends <= end))
            closing = np.flatnonzero(np.isin(ids[places], self.stops))
            learnt[places[: closing[0] + 1 if len(closing) else None]] = True
        return learnt

    def _within_context(self, ids: Array, learnt: Array | None, purpose: str) -> Row:
        # The last one is only a target.
        if len(ids) > (most := self.context + (purpose == "targets")):
            if not self.truncate:
                raise DataError(
                    f"It has {len(ids):,} tokens, past the model's context length of {self.context:,}. "
                    "Split it, or load the model with truncate=True."
                )
            kept = slice(-most, None) if purpose == "prompt" else slice(most)
            ids, learnt = ids[kept], None if learnt is None else learnt[kept]
        if purpose == "targets" and (len(ids) < 2 or not (learnt is None or learnt[1:].any())):
            raise DataError("It has nothing to learn. A text needs a token, and a chat an assistant's reply within the context.")
        return ids, learnt

    def encoded(self, rows: Sequence[Any], purpose: str) -> list[Row]:
        """`purpose` is "x", "prompt", or "targets" for rows that a language model learns."""
        return _by_row(lambda row: self._encoded(row, purpose), rows, "prompt" if purpose == "prompt" else "x")

    def _batched(self, rows: Sequence[Array], fill: int, may_vary: bool, dtype: type = np.int32) -> Ragged:
        sizes = [max(len(row), 1) for row in rows]
        lengths = np.minimum([padded_length(size) for size in sizes], self.context) if may_vary else None
        return Ragged(rows, fill, max(sizes) if lengths is None else int(lengths.max()), lengths, dtype)

    # As a preprocessor

    def claim(self, model: Network, x: Any, only_warns: bool) -> Any:
        return None if isinstance(x, Encoded) else _Raw(model, x, only_warns)

    def _table(self, model: Network, x: Any, purpose: str) -> Array:
        (ids,) = checked_inputs(model, x, lazy=True).values()
        _by_row(lambda row: self._within_context(row, None, purpose), ids[:1], "x")
        return np.asarray(ids)[:, : self.context + (purpose == "targets")]

    def encode(self, raw: _Raw, skips_gaps: bool = False) -> Any:
        model, x = raw.model, raw.x
        x = x[name] if isinstance(x, Mapping) and (name := signature_of(model).input_names[0]) in x else x
        if _is_table_of_ids(x):
            return self._table(model, x, "x")
        rows = [ids for ids, _ in self.encoded(rows_in(x, "x"), "x")]
        is_pooled = all(None not in spec.shape[1:] for spec in signature_of(model).output_specs)
        if self.pad is None and len(set(map(len, rows))) > 1 and not getattr(model, "makes_targets", False):
            raise ShapeError("The rows of `x` differ in length, and the model has no token to pad them with.")
        ids = self._batched(rows, self.pad or 0, is_pooled and self.pad is not None and not raw.is_whole)
        return ids[:] if raw.is_whole else Encoded({"x": ids})

    def examples(self, model: Network, given: Any) -> tuple[Any, ...]:
        x, y, weights = super().examples(model, given)
        if isinstance(x, Encoded):
            return x, y, weights
        if y is not None or not getattr(model, "makes_targets", False):
            if is_text(given.y) and getattr(model, "makes_targets", False):
                raise ArgumentError('A language model takes no texts as `y`. Give it {"prompt": ..., "completion": ...} rows.')
            return self.encode(_Raw(model, x, False)), y, weights
        if _is_table_of_ids(x):
            ids = self._table(model, x, "targets")
            return ids[:, :-1], ids[:, 1:], weights
        rows = self.encoded(rows_in(x, "x"), "targets")
        targets = [(ids if learnt is None else np.where(learnt, ids, IGNORED))[1:] for ids, learnt in rows]
        inputs = self._batched([ids[:-1] for ids, _ in rows], self.pad or 0, True)
        return Encoded({"x": inputs}), self._batched(targets, IGNORED, True, np.float32), weights


def parsed_tokenizer(definition: str, what: str) -> Any:
    tokenizers = package("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:
        raise FileFormatError(f"{what} is damaged: {error!s:.300}.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokens_of(model: Network) -> Tokens:
    if not isinstance(tokens := preprocessor_of(model), Tokens):
        raise StateError(f"{title_of(model)} has lost its tokenizer and context length. Load it again.")
    return tokens
