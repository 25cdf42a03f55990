"""What the lookups and `TextVectorization` share: a table from tokens to ids, and the ways to come by it."""

import codecs
import collections
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Self

import numpy as np

from ggnet.base import checks
from ggnet.base.warning import warn
from ggnet.data.strings import as_integers, as_strings, batches_to_adapt, to_bytes, to_str
from ggnet.errors import ArgumentError, DataError, FileAccessError, FileFormatError, MissingFileError, StateError
from ggnet.graph.dtypes import STRING
from ggnet.graph.tensor import Array
from ggnet.layers.host import HostLayer, output_modes
from ggnet.layers.structure import title_of


def _tokens_or_path(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return checks.file_path(value)
    if not isinstance(value, list | tuple | range) and not (hasattr(value, "__array__") and np.ndim(value) == 1):
        raise checks.Expected("a list of tokens, or the path of a file with one on each line", wrong_type=True)
    return tuple(np.asarray(value).tolist() if hasattr(value, "__array__") else value)


def _weights(value: Any) -> tuple[float, ...]:
    if np.ndim(weights := checks.numbers_array(value)) != 1:
        raise checks.Expected("a list of numbers")
    return tuple(weights)


def _encoding(value: Any) -> str:
    try:
        "".encode(checks.text(value))
    except LookupError:
        raise checks.Expected('the name of an encoding, such as "utf-8"') from None
    return codecs.lookup(value).name


MaxTokens = Annotated[int | None, checks.optional(checks.integer(2))]
Tokens = Annotated[Any, checks.optional(_tokens_or_path)]
IdfWeights = Annotated[Any, checks.optional(_weights)]
Mode = Annotated[str, output_modes("int", "one_hot", "multi_hot", "count", "tf_idf")]
Encoding = Annotated[str, _encoding]


def _lines_of(path: str, encoding: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            lines = file.read().rstrip("\n").split("\n")
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"The vocabulary file {path} cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise FileFormatError(f"The vocabulary file {path} is not {encoding} text: {error}. Save it so.") from None
    return lines if any(lines) else []


class WithVocabulary(HostLayer):
    """Its state is in `vocabulary` and `idf_weights`, so its config holds all of it."""

    _: KW_ONLY
    has_input_vocabulary: Annotated[bool | None, checks.optional(checks.flag)] = None
    """Whether `adapt` is ruled out. With None, it is if the constructor gets a vocabulary."""

    vocabulary: Any
    """A list of tokens, or the path of a file with one on each line. With None, call `adapt` or `set_vocabulary`."""
    idf_weights: Any
    """A weight for each token of `vocabulary`, which "tf_idf" needs and no other mode takes."""
    max_tokens: int | None
    """The most ids, with those for the mask and for unknown tokens. None is no limit."""
    pad_to_max_tokens: bool
    """Whether a mode other than "int" gives `max_tokens` columns, however small the vocabulary is."""
    # A subclass may make fields of these.
    num_oov_indices = 1
    mask_token: Any = ""
    """The token that marks padding: id 0 for "int", and no column otherwise. None is no such token."""
    oov_token: Any = "[UNK]"
    """What stands for unknown tokens in the vocabulary, and in the results of `invert`."""
    invert = False
    encoding = "utf-8"

    _fixed = (
        "max_tokens", "num_oov_indices", "mask_token", "oov_token", "output_mode", "pad_to_max_tokens", "invert",
        "output_sequence_length",
    )  # fmt: skip
    #: The number of columns that later layers were built for.
    _columns: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pad_to_max_tokens and self.max_tokens is None:
            raise ArgumentError(f"{title_of(self)}: `pad_to_max_tokens` needs `max_tokens`.")
        if self.has_input_vocabulary is None:
            vars(self)["has_input_vocabulary"] = self.vocabulary is not None
        if self.vocabulary is not None:
            self.set_vocabulary(self.vocabulary, self.idf_weights)
        elif self.idf_weights is not None:
            raise ArgumentError(f"{title_of(self)}: `idf_weights` needs `vocabulary`.")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """It also takes Keras's `vocabulary_size`, for a vocabulary that is set later."""
        if isinstance(config.get("vocabulary"), str):
            raise FileFormatError(f"A description cannot name a vocabulary file, got {config['vocabulary']!r:.100}.")
        self = cls(**{name: value for name, value in config.items() if name != "vocabulary_size"})
        if self.vocabulary is None:
            size = config.get("vocabulary_size")
            self._columns = checks.checked(title_of(self), "vocabulary_size", size, checks.optional(checks.natural))
        return self

    @property
    def _is_text(self) -> bool:
        return self._host_types[0] == STRING

    def _read(self, value: Any, what: str) -> Array:
        return as_strings(value, what, self.encoding) if self._is_text else as_integers(value, what)

    def _key(self, token: Any) -> Any:
        """A token as the table has it."""
        return to_bytes(token) if isinstance(token, str) else token

    @property
    def _special(self) -> list[Any]:
        """The tokens that come before those of the data."""
        has_mask = self.mask_token is not None and self.output_mode == "int"
        return [self.mask_token] * has_mask + [self.oov_token] * self.num_oov_indices

    def _without_special(self, vocabulary: Sequence[Any]) -> Sequence[Any]:
        special = self._special
        return vocabulary[len(special) :] if list(vocabulary[: len(special)]) == special else vocabulary

    def _require_vocabulary(self) -> None:
        if self.vocabulary is None:
            raise StateError(f"{title_of(self)} has no vocabulary. Call its `adapt` or `set_vocabulary` first.")

    @functools.cached_property
    def _ids(self) -> dict[Any, int]:
        """By token. The mask's is -1 where it has no column."""
        self._require_vocabulary()
        ids = dict(zip(map(self._key, self.get_vocabulary(False)), itertools.count(len(self._special))))
        return ids | ({} if self.mask_token is None else {self._key(self.mask_token): -(self.output_mode != "int")})

    @functools.cached_property
    def _idf(self) -> Array | None:
        return None if self.idf_weights is None else np.array(self.idf_weights, np.float32)

    def _changed(self, name: str, value: Any) -> None:
        if name == "vocabulary" and value is not None:
            self._checked(value)
        super()._changed(name, value)
        self._forget()

    def _forget(self) -> None:
        for name in ("_ids", "_idf"):
            vars(self).pop(name, None)

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Any]:
        """The token of each id. Without `include_special_tokens`, those for the mask and the unknown are left out."""
        return [*(self._special if include_special_tokens else ()), *self._without_special(self.vocabulary or ())]

    def vocabulary_size(self) -> int:
        """The number of ids, with those for the mask and for unknown tokens."""
        special, known = self._special, self.vocabulary or ()
        return len(known) + len(special) * (list(known[: len(special)]) != special)

    def _depth(self) -> int:
        if self.output_mode != "int":
            if self.pad_to_max_tokens and self.max_tokens:
                return self.max_tokens
            if self.vocabulary is None and self._columns:
                return self._columns
            self._require_vocabulary()
        return self.vocabulary_size()

    def build(self, input_shape: Any = None, columns: int | None = None) -> None:
        """A file repeats this call, so `columns` is known there before the vocabulary is."""
        self._columns = columns or self._columns

    def _ensure_built(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.built:
            self.build(None, None if self.output_mode == "int" else self._depth())

    def _checked(self, vocabulary: Sequence[Any]) -> Sequence[Any]:
        """The tokens of the data in it."""
        tokens, problem = self._without_special(vocabulary), ""
        size, present = len(self._special) + len(tokens), set(tokens)
        if len(present) < len(tokens):
            repeated = [token for token, count in collections.Counter(tokens).items() if count > 1]
            problem = f"has {repeated[:10]} more than once"
        elif reserved := present & {self.mask_token, self.oov_token if self.invert else None}:
            token = reserved.pop()
            problem = f"has the reserved token {token!r} at place {list(vocabulary).index(token)}"
        elif size > (self.max_tokens or size):
            problem = f"has {size} tokens with the special ones, and max_tokens={self.max_tokens}"
        elif (
            self.built
            and not self.pad_to_max_tokens
            and self.output_mode != "int"
            and self._columns not in (None, size)
        ):
            problem = f"has {size} tokens, but a model was built for {self._columns}. Use `pad_to_max_tokens`"
        if problem:
            raise ArgumentError(f"{title_of(self)}: the vocabulary {problem}.")
        return tokens

    def set_vocabulary(self, vocabulary: Any, idf_weights: Any = None) -> None:
        """Take a new vocabulary, in place of any that it has.

        Args:
            vocabulary: A list of tokens, which may start with the special ones, or the path of a file with one on each
                line. The file is read once, in the layer's `encoding`. Spaces belong to a token; line ends, a byte
                order mark and empty lines at the end do not.
            idf_weights: A weight for each token, which "tf_idf" needs and no other mode takes.
        """
        given = checks.checked(title_of(self), "vocabulary", vocabulary, _tokens_or_path)
        weights = checks.checked(title_of(self), "idf_weights", idf_weights, checks.optional(_weights))
        if (weights is None) == (self.output_mode == "tf_idf"):
            raise ArgumentError(f'{title_of(self)}: a vocabulary has `idf_weights` just if output_mode="tf_idf".')
        given = self._tokens_in_file(given) if isinstance(given, str) else given
        if not given:
            raise ArgumentError(f"{title_of(self)}: the vocabulary is empty.")
        # Special tokens may be None, which no array of tokens holds.
        special = self._special if list(given[: len(self._special)]) == self._special else []
        array = self._read(given[len(special) :], f"the vocabulary of {title_of(self)}")
        if array.ndim != 1:
            raise ArgumentError(f"{title_of(self)}: the vocabulary must be a flat list, got the shape {array.shape}.")
        given = (*special, *self._plain(array.tolist()))
        tokens = self._checked(given)
        if weights is not None:
            # Keras's files pad them.
            is_padded = self.pad_to_max_tokens and len(weights) == self.max_tokens and not any(weights[len(given) :])
            if len(weights) != len(given) and not is_padded:
                raise ArgumentError(f"{title_of(self)} got {len(given)} tokens, but {len(weights)} `idf_weights`.")
            weights = weights[: len(given)]
        self._adopt(tokens, weights)

    def _plain(self, tokens: Iterable[Any]) -> list[Any]:
        return list(map(to_str, tokens) if self._is_text else tokens)

    def _tokens_in_file(self, path: str) -> Sequence[Any]:
        lines = _lines_of(path, self.encoding)
        for number, line in enumerate(lines, 1):
            is_mask = number == 1 and self._special[:1] == [""]
            if not (line or is_mask) or not (self._is_text or line.strip().removeprefix("-").isdecimal()):
                wanted = "a token" if self._is_text else "a whole number"
                raise FileFormatError(
                    f"Line {number} of the vocabulary file {path} must be {wanted}, got {line!r:.60}."
                )
        if not self._is_text:
            return list(map(int, lines))
        # A lone space is a token of many vocabularies of characters.
        if spaced := [number for number, line in enumerate(lines, 1) if line != " " and line.endswith((" ", "\t"))]:
            warn(f"The lines {spaced[:10]} of the vocabulary file {path} end in spaces, which are part of a token.")
        return lines

    def _adopt(self, tokens: Sequence[Any], weights: Any) -> None:
        """Special tokens that have no weight get the average one."""
        vocabulary = (*self._special, *tokens)
        if weights is not None:
            average = float(np.mean(weights)) if len(weights) else 0.0
            weights = tuple(np.array([average] * (len(vocabulary) - len(weights)) + [*weights], np.float32).tolist())
        vars(self).update(vocabulary=vocabulary, idf_weights=weights)
        self._forget()
        self._count_edit()

    def _documents(self, batch: Any, is_whole: bool) -> Iterable[Sequence[Any]]:
        """The tokens of each. A vector is one document if it is a batch, and one for each item if it is all data."""
        values = self._read(batch, f"the data for {title_of(self)}")
        rows = len(values) if values.ndim > 1 or (is_whole and values.ndim) else 1
        return values.reshape(rows, -1).tolist() if values.size else []

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Make the vocabulary from the tokens of `data`, the most frequent first.

        `data` is an array, a list, or a source of batches, of which it reads the first `steps`, or all for None.
        """
        if self.has_input_vocabulary:
            raise StateError(f"{title_of(self)} was given its vocabulary, so it cannot adapt. Use `set_vocabulary`.")
        counts, holders, total = collections.Counter[Any](), collections.Counter[Any](), 0
        batches = batches_to_adapt(data, steps)
        for batch in [data] if batches is None else batches:
            for document in self._documents(batch, batches is None):
                counts.update(document)
                total += 1
                if self.output_mode == "tf_idf":
                    holders.update(set(document))
        if not counts:
            raise DataError(f"The data for {title_of(self)} has no token to adapt to.")
        for token in (self.mask_token, self.oov_token):
            del counts[self._key(token)]
        # As in Keras, the greater of two tokens that are as frequent comes first.
        ranked = sorted(counts, key=lambda token: (counts[token], token), reverse=True)
        ranked = ranked[: self.max_tokens and max(0, self.max_tokens - len(self._special))]
        weights = np.log(1 + total / (1 + np.array([holders[token] for token in ranked])))
        tokens = self._checked([*self._special, *self._plain(ranked)])
        self._adopt(tokens, weights if self.output_mode == "tf_idf" else None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_ids", "_idf")}

    def __repr__(self) -> str:
        return f"<{title_of(self)}: {self.vocabulary_size():,} tokens, output_mode={self.output_mode!r}>"
