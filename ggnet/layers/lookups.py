"""Ids for strings and integers, by a vocabulary."""

import itertools
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag
from ggnet.data.prepared import Prepared
from ggnet.data.strings import as_integers, to_bytes, to_str
from ggnet.errors import ArgumentError, DataError, StateError
from ggnet.graph import functions as f
from ggnet.graph.dtypes import FLOAT, INT, STRING
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers.hashing import Salt, hashes
from ggnet.layers.host import DenseOnly
from ggnet.layers.host_calls import LOOKUP
from ggnet.layers.structure import title_of
from ggnet.layers.vocabularies import Encoding, IdfWeights, MaxTokens, Mode, Tokens, WithVocabulary
from ggnet.tracing.results import Result

__all__ = ["IntegerLookup", "StringLookup"]

_UNKNOWN = -2


def _string(value: Any) -> str:
    return to_str(to_bytes(checks.instance_of(str | bytes, "a string")(value)))  # type: ignore[arg-type]


_Buckets = Annotated[int, checks.integer(0, 2**24)]
_String = Annotated[str | None, checks.optional(_string)]
_Integer = Annotated[int | None, checks.optional(checks.integer(-(2**63), 2**63 - 1))]
_Method = Annotated[str, checks.one_of("floormod", "farmhash")]


class _Lookup(WithVocabulary):
    salt: Any
    """The key of SipHash, for hashing unknown tokens: an integer, or two. None hashes by FarmHash."""
    oov_method: str
    """How an unknown integer picks among several ids: by its remainder, "floormod", or by its hash, "farmhash". Strings
    are always hashed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.invert and self.output_mode != "int":
            raise ArgumentError(f'{title_of(self)}: `invert` needs output_mode="int", got {self.output_mode!r}.')
        if self.salt is not None and not (self._is_text or self.oov_method == "farmhash"):
            raise ArgumentError(f'{title_of(self)}: `salt` needs oov_method="farmhash".')

    def _type_on_host(self) -> str:
        return FLOAT if self.output_mode == "tf_idf" else "int64"

    def _prepare(self, *inputs: Any) -> Prepared:
        values = self._read(inputs[0], self._input_title)
        tokens = values.reshape(-1)
        ids = np.fromiter(map(self._ids.get, tokens.tolist(), itertools.repeat(_UNKNOWN)), np.int64, tokens.size)
        if (unknown := np.flatnonzero(ids == _UNKNOWN)).size:
            if not self.num_oov_indices:
                row = f" in row {np.unravel_index(unknown[0], values.shape)[0]}" if values.ndim else ""
                token = self._plain(tokens[unknown[:1]].tolist())[0]
                raise DataError(
                    f"{title_of(self)} has num_oov_indices=0, but {token!r:.100}{row} is not in its vocabulary."
                )
            ids[unknown] = len(self._special) - self.num_oov_indices + self._buckets(tokens[unknown])
        return self._encoded(ids.reshape(values.shape), self._idf)

    def _exported(self, x: Tensor) -> Tensor | None:
        if self.num_oov_indices != 1:
            return None
        ids = Tensor(LOOKUP, [x], x.shape, INT, table=self._ids, default=len(self._special) - 1)
        if (mode := self.output_mode) == "int":
            return ids
        marks = f.one_hot(ids, self._depth())
        if mode != "one_hot":
            marks = (f.max if mode == "multi_hot" else f.sum)(marks, int(x.ndim > 1))
        return f.reshape(marks if self._idf is None else marks * self._idf, [n or -1 for n in self._shape_for(x.shape)])

    def _buckets(self, tokens: Array) -> Any:
        if self.num_oov_indices == 1:
            return 0
        is_hashed = self._is_text or self.oov_method == "farmhash"
        return ((hashes(tokens, self.salt) if is_hashed else tokens) % self.num_oov_indices).astype(np.int64)

    def _inverse(self, inputs: Any) -> Array:
        self._require_vocabulary()
        ids, tokens = as_integers(inputs, self._input_title), np.array([*self.get_vocabulary(), self.oov_token], object)
        found = np.asarray(tokens[np.where((ids >= 0) & (ids < len(tokens)), ids, -1)], object)
        if self.oov_token is None and None in found.flat:
            raise DataError(f"{title_of(self)} has no `oov_token`, so each id must be that of a token.")
        return (found if self._is_text else found.astype(np.int64)).view(Result)

    def call(self, inputs: Any) -> Any:
        if not self.invert:
            return super().call(inputs)
        if isinstance(inputs, Tensor):
            raise StateError(f"{title_of(self)} has invert=True, so it cannot be in a model. Call it on the results.")
        return self._inverse(inputs)


class StringLookup(_Lookup):
    """The id of each string in a vocabulary, or with `invert` the string of each id.

    The ids start with one for `mask_token`, if there is one, and `num_oov_indices` for unknown strings. It runs on the
    host.

    Shapes:
        input: (batch, tokens), of `str` or `bytes`
        output: for "int", the same shape; for "one_hot", one more axis of ids, which replaces a last one of size 1;
            else (batch, ids)

    Example:
        >>> L.StringLookup(vocabulary=["red", "green"])([["green", "blue"]]).tolist()
        [[2, 0]]
    """

    max_tokens: MaxTokens = None
    num_oov_indices: _Buckets = 1
    """The number of ids for unknown strings. With 0, such a string raises."""
    mask_token: _String = None
    oov_token: _String = "[UNK]"
    vocabulary: Tokens = None
    idf_weights: IdfWeights = None
    invert: Flag = False
    """Whether it turns ids into `str`. That needs "int", and works only on data, not in a model."""
    output_mode: Mode = "int"
    pad_to_max_tokens: Flag = False
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""
    encoding: Encoding = "utf-8"
    """That of input that is `bytes`, and of a vocabulary file."""
    _: KW_ONLY
    salt: Salt = None
    oov_method: _Method = "floormod"

    _host_types = (STRING,)


class IntegerLookup(_Lookup):
    """The id of each integer of up to 64 bits in a vocabulary, or with `invert` the integer of each id.

    The ids start with one for `mask_token`, if there is one, and `num_oov_indices` for unknown integers. It runs on the
    host. A float32 of 2²⁴ or more raises, since it may have been rounded.

    Shapes:
        input: (batch, tokens), of integers
        output: for "int", the same shape; for "one_hot", one more axis of ids, which replaces a last one of size 1;
            else (batch, ids)

    Example:
        >>> L.IntegerLookup(vocabulary=[404, 200])([[200, 500]]).tolist()
        [[2, 0]]
    """

    max_tokens: MaxTokens = None
    num_oov_indices: _Buckets = 1
    """The number of ids for unknown integers. With 0, such an integer raises."""
    mask_token: _Integer = None
    oov_token: _Integer = -1
    vocabulary: Tokens = None
    vocabulary_dtype: Annotated[str, checks.one_of("int64")] = "int64"
    """Must be "int64"."""
    idf_weights: IdfWeights = None
    invert: Flag = False
    """Whether it turns ids into tokens. That needs "int", and works only on data, not in a model."""
    output_mode: Mode = "int"
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""
    pad_to_max_tokens: Flag = False
    oov_method: _Method = "floormod"
    salt: Salt = None

    _host_types = ("int64",)
