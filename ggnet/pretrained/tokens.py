"""The preprocessor of a pretrained model of text: from texts and chats to padded ids and targets."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, OptionalText
from ggnet.data.arrays import as_array
from ggnet.data.prepared import Ragged
from ggnet.data.strings import is_text
from ggnet.errors import ArgumentError, DataError, ShapeError, StateError
from ggnet.formats.blame import making_sense_of
from ggnet.graph.tensor import Array
from ggnet.layers.structure import title_of
from ggnet.networks.network import Network
from ggnet.networks.prediction import Encoded, checked_inputs
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.networks.runtime import signature_of
from ggnet.pretrained import chats
from ggnet.pretrained.extras import package
from ggnet.pretrained.labels import Labels
from ggnet.pretrained.text_rows import by_row, is_table_of_ids, rows_in

#: The target of a step that has no loss.
IGNORED = -1
_SHORTEST = 16
_DEFINITION = "The model's tokenizer.json"
_OptionalId = Annotated[int | None, checks.optional(checks.natural)]
#: A row's ids, and which of them are to be learnt if not all.
Row = tuple[Array, Array | None]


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
    special: Annotated[Mapping[str, str], checks.instance_of(dict, "a dict")] = {}
    pad: _OptionalId = None
    start: _OptionalId = None
    #: The first one ends a plain text.
    stops: Annotated[tuple[int, ...], checks.sequence(checks.natural)] = ()
    lowers: Flag = False

    def tokenizer(self) -> Any:
        if self.definition is None:
            raise StateError("The model came without a tokenizer that ggnet reads, so it takes only token ids.")
        return self._parsed

    @functools.cached_property
    def _parsed(self) -> Any:
        return parsed_tokenizer(self.definition or "", _DEFINITION)

    @functools.cached_property
    def _cutter(self) -> Any:
        (cutter := copy.copy(self._parsed)).enable_truncation(self.context)
        return cutter

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_parsed", "_cutter")}

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        takes = (
            "chats, texts or token ids" if self.template else "texts or token ids" if self.definition else "token ids"
        )
        return "\n".join(filter(None, [f"Takes {takes}, of up to {self.context:,} tokens", super().__str__()]))

    # From rows to ids

    def _text_of(self, row: Any, awaits_reply: bool) -> Any:
        if isinstance(row, list):
            if not self.template:
                raise DataError("It is a chat, but the model has no chat template. Give it plain texts.")
            row = chats.rendered(self.template, self.special, row, awaits_reply and row[-1]["role"] != "assistant")
        if isinstance(row, dict):
            row = row["prompt"] + row["completion"]
        texts = row if isinstance(row, tuple) else (row,)
        # A lone surrogate raises here, and not as a TypeError in the tokenizer.
        return tuple((text.lower() if self.lowers else text).encode().decode() for text in texts)

    def _cut(self, tokenizer: Any, texts: Sequence[str], is_chat: bool) -> tuple[Array, Any]:
        """A tokenizer may name a token that it lacks, and fail only on a text that needs it."""
        with making_sense_of(_DEFINITION, "tokenizer"):
            encoding = tokenizer.encode(*texts, add_special_tokens=not is_chat)
            return np.array(encoding.ids, np.int32), encoding

    def _encoded(self, row: Any, purpose: str) -> Row:
        if isinstance(row, np.ndarray):
            return self._within_context(row, None, purpose)
        if isinstance(row, tuple) and purpose != "x":
            raise DataError(
                'It is a pair of texts. Write it as {"prompt": ..., "completion": ...}, or as chat messages.'
            )
        texts, is_chat = self._text_of(row, purpose == "prompt"), isinstance(row, list)
        (ids, encoding), learnt = self._cut(self.tokenizer(), texts, is_chat), None
        if purpose == "targets" and not isinstance(row, str):
            ends = np.array(encoding.offsets).reshape(-1, 2)[:, 1]
            learnt = self._replies(row, texts[0], ids, ends) if is_chat else ends > len(row["prompt"])
        if purpose == "targets" and not is_chat and self.stops and ids[-1:].tolist() != [self.stops[0]]:
            ids, learnt = np.append(ids, np.int32(self.stops[0])), None if learnt is None else np.append(learnt, True)
        if purpose == "prompt" and not len(ids) and self.start is not None:
            ids = np.array([self.start], np.int32)
        if self.truncate and purpose == "x" and len(ids) > self.context:
            # The tokenizer keeps the tokens that close a text, and shortens the longer of a pair.
            ids, _ = self._cut(self._cutter, texts, is_chat)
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
            raise DataError(
                "It has nothing to learn. A text needs a token, and a chat an assistant's reply within the context."
            )
        return ids, learnt

    def encoded(self, rows: Sequence[Any], purpose: str) -> list[Row]:
        """`purpose` is "x", "prompt", or "targets" for rows that a language model learns."""
        return by_row(lambda row: self._encoded(row, purpose), rows, "prompt" if purpose == "prompt" else "x")

    def _batched(self, rows: Sequence[Array], fill: int, may_vary: bool, dtype: type = np.int32) -> Ragged:
        sizes = [max(len(row), 1) for row in rows]
        lengths = np.minimum([padded_length(size) for size in sizes], self.context) if may_vary else None
        return Ragged(rows, fill, max(sizes) if lengths is None else int(lengths.max()), lengths, dtype)

    # As a preprocessor

    def claim(self, model: Network, x: Any, only_warns: bool) -> Any:
        return None if isinstance(x, Encoded) else _Raw(model, x, only_warns)

    def _table(self, model: Network, x: Any, purpose: str) -> Array:
        (ids,) = checked_inputs(model, x, lazy=True).values()
        by_row(lambda row: self._within_context(row, None, purpose), ids[:1], "x")
        return np.asarray(ids)[:, : self.context + (purpose == "targets")]

    def encode(self, raw: _Raw, skips_gaps: bool = False) -> Any:
        model, x = raw.model, raw.x
        x = x[name] if isinstance(x, Mapping) and (name := signature_of(model).input_names[0]) in x else x
        if is_table_of_ids(x):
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
                raise ArgumentError(
                    'A language model takes no texts as `y`. Give it {"prompt": ..., "completion": ...} rows.'
                )
            is_ragged = isinstance(y, list | tuple) and len({np.shape(row) for row in y}) > 1
            return (*self._by_token(x, y), weights) if is_ragged else (self.encode(_Raw(model, x, False)), y, weights)
        if is_table_of_ids(x):
            ids = self._table(model, x, "targets")
            return ids[:, :-1], ids[:, 1:], weights
        rows = self.encoded(rows_in(x, "x"), "targets")
        targets = [(ids if learnt is None else np.where(learnt, ids, IGNORED))[1:] for ids, learnt in rows]
        return *self._paired([ids[:-1] for ids, _ in rows], targets), weights

    def _by_token(self, x: Any, y: Sequence[Any]) -> tuple[Encoded, Ragged]:
        rows = [ids for ids, _ in self.encoded(rows_in(x, "x"), "x")]
        targets = [as_array(row, f"y[{number}]") for number, row in enumerate(y)]
        for number, (ids, row) in enumerate(zip(rows, targets, strict=False)):
            if row.shape != ids.shape:
                raise ShapeError(
                    f"Row {number} of `x` has {len(ids)} tokens, but its targets have the shape {row.shape}."
                )
        return self._paired(rows, targets)

    def _paired(self, rows: Sequence[Array], targets: Sequence[Array]) -> tuple[Encoded, Ragged]:
        inputs = Encoded({"x": self._batched(rows, self.pad or 0, True)})
        return inputs, self._batched(targets, IGNORED, True, np.float32)


def require_dense_ids(tokenizer: Any) -> None:
    """To write or copy a tokenizer, its library lists all ids up to the largest, and aborts if they do not fit."""
    ids = tokenizer.get_vocab(False).values()
    if (largest := max(ids, default=0)) > 2 * len(ids) + 1000:
        raise ValueError(f"It has only {len(ids):,} tokens, but one has the id {largest:,}.")


def parsed_tokenizer(definition: str, where: str) -> Any:
    with making_sense_of(where, "tokenizer"):
        require_dense_ids(tokenizer := package("tokenizers").Tokenizer.from_str(definition))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokens_of(model: Network) -> Tokens:
    if not isinstance(tokens := preprocessor_of(model), Tokens):
        raise StateError(f"{title_of(model)} has lost its tokenizer and context length. Load it again.")
    return tokens
