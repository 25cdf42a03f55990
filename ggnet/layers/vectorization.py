"""From text to ids or counts."""

import itertools
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Flag, OptionalCount
from ggnet.data.prepared import Prepared
from ggnet.data.strings import as_strings, to_bytes, to_str
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph.dtypes import FLOAT, STRING
from ggnet.graph.tensor import Array
from ggnet.layers.host import DenseOnly, encoded_shape
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.layers.vocabularies import Encoding, IdfWeights, MaxTokens, Mode, Tokens, WithVocabulary

__all__ = ["TextVectorization"]

_PUNCTUATION = string.punctuation.encode()
# The methods of `bytes` know only ASCII's letters and spaces, as TensorFlow's string ops do.
_STANDARDS: dict[str, Callable[[bytes], bytes]] = {
    "lower_and_strip_punctuation": lambda text: text.lower().translate(None, _PUNCTUATION),
    "lower": bytes.lower,
    "strip_punctuation": lambda text: text.translate(None, _PUNCTUATION),
}
_SPLITS: dict[str, Callable[[bytes], list[bytes]]] = {
    "whitespace": bytes.split,
    "character": lambda text: list(map(str.encode, text.decode(errors="replace"))),
}


def _name_or_function(names: Iterable[str]) -> checks.Check:
    check = checks.one_of(None, *names)
    return lambda value: value if callable(value) else check(value)


def _strings_in(result: Any, rank: int) -> Any:
    """A string for rank 0, and a list of them for 1, as bytes. None if the result is anything else."""
    result = np.asarray(result).tolist() if hasattr(result, "__array__") else result
    items = result if rank else [result]
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | bytes) for item in items):
        return None
    return list(map(to_bytes, items)) if rank else to_bytes(result)


class TextVectorization(WithVocabulary):
    """Standardizes each text, splits it into tokens, adds their `ngrams`, and gives their ids or counts.

    With "int", id 0 is padding, and 1 stands for unknown tokens. It runs on the host. A function for `standardize` or
    `split` is not saved, so give it to `load_model` in `custom_objects`.

    Shapes:
        input: (batch,) or (batch, 1), of `str` or `bytes`; with `split=None`, (batch, tokens)
        output: (batch, tokens) for "int", (batch, tokens, ids) for "one_hot", and else (batch, ids)

    Example:
        >>> layer = L.TextVectorization(output_sequence_length=4)
        >>> layer.adapt(["A good film.", "Good!"])
        >>> layer.get_vocabulary()
        ['', '[UNK]', 'good', 'film', 'a']
        >>> layer(["a GOOD book"]).tolist()
        [[4, 2, 1, 0]]
    """

    max_tokens: MaxTokens = None
    standardize: Annotated[Any, _name_or_function(_STANDARDS)] = "lower_and_strip_punctuation"
    """"lower_and_strip_punctuation", "lower", "strip_punctuation", None, or a function of one `str`. As in TensorFlow,
    the named ones know only ASCII's letters and punctuation."""
    split: Annotated[Any, _name_or_function(_SPLITS)] = "whitespace"
    """"whitespace", "character", None for input that is tokens already, or a function from a `str` to a list."""
    ngrams: Annotated[int | tuple[int, ...] | None, checks.optional(checks.one_or_many(checks.integer(1, 1000)))] = None
    """A number n for all runs of 1 to n tokens, a tuple for runs of just those lengths, or None for single tokens."""
    output_mode: Mode = "int"
    output_sequence_length: OptionalCount = None
    """For "int", the length that each text is cut or padded to. With None, a batch is as long as its longest text, and
    a model compiles each new length, which is slow."""
    pad_to_max_tokens: Flag = False
    vocabulary: Tokens = None
    idf_weights: IdfWeights = None
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""
    ragged: DenseOnly = False
    """Must be False."""
    encoding: Encoding = "utf-8"
    """That of input that is `bytes`, and of a vocabulary file."""

    _host_types = (STRING,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_sequence_length and self.output_mode != "int":
            raise ArgumentError(f'{title_of(self)}: `output_sequence_length` needs output_mode="int".')

    def adapt(self, data: Any, batch_size: int | None = None, steps: int | None = None) -> None:  # type: ignore[override]
        """Make the vocabulary from the tokens of the texts in `data`, the most frequent first.

        `data` is an array, a list, or a source of batches, of which it reads the first `steps`, or all for None.
        `batch_size` changes nothing.
        """
        super().adapt(data, steps)

    def _type_on_host(self) -> str:
        return FLOAT if self.output_mode == "tf_idf" else "int64"

    def _apply(self, argument: str, text: bytes, rank: int) -> Any:
        """A user's function gets a `str`. One that was written for Keras gets an array, if a `str` will not do."""
        function = getattr(self, argument)
        try:
            if (found := _strings_in(function(to_str(text)), rank)) is not None:
                return found
        except (AttributeError, IndexError, TypeError):
            result = function(np.array([to_str(text)]))
        else:
            try:
                result = function(np.array([to_str(text)]))
            except (AttributeError, TypeError):
                result = None
        is_one_row = not isinstance(result, str) and hasattr(result, "__len__") and len(result) == 1
        if not is_one_row or (found := _strings_in(result[0], rank)) is None:
            wanted = "a list of strings" if rank else "a string"
            raise ArgumentTypeError(f"{title_of(self)}: `{argument}` must give {wanted} for {to_str(text)!r:.60}.")
        return found

    def _standardized(self, text: bytes) -> bytes:
        if callable(self.standardize):
            return self._apply("standardize", text, 0)  # type: ignore[no-any-return]
        return _STANDARDS[self.standardize](text) if self.standardize else text

    def _tokens(self, row: Sequence[bytes]) -> list[bytes]:
        tokens = list(map(self._standardized, row))
        if self.split:
            tokens = self._apply("split", tokens[0], 1) if callable(self.split) else _SPLITS[self.split](tokens[0])
        if self.ngrams is None:
            return tokens
        widths = range(1, self.ngrams + 1) if isinstance(self.ngrams, int) else self.ngrams
        return [b" ".join(tokens[n : n + width]) for width in widths for n in range(len(tokens) - width + 1)]

    def _texts_shape(self, shape: OpenShape) -> OpenShape:
        """Without the axis that the tokens of one text lie on."""
        if self.split and len(shape) > 1 and shape[-1] != 1:
            raise ShapeError(
                f"{title_of(self)} splits texts, so they must have the shape (batch,) or (batch, 1), got {shape}. "
                "For tokens, give split=None."
            )
        return shape if self.split and len(shape) < 2 else shape[:-1]

    def _rows(self, values: Array) -> Iterable[list[bytes]]:
        width = 1 if self.split or not values.ndim else values.shape[-1]
        return map(self._tokens, values.reshape(-1, width).tolist() if values.size else [])

    def _documents(self, batch: Any, is_whole: bool) -> Iterable[Sequence[Any]]:
        values = self._read(batch, f"the data for {title_of(self)}")
        self._texts_shape(values.shape)
        return self._rows(values[:, None] if is_whole and values.ndim == 1 else values)

    def _shape_for(self, shape: OpenShape) -> OpenShape:
        texts = self._texts_shape(shape)
        if self.output_mode not in ("int", "one_hot"):
            return (*texts, self._depth())
        if self.output_sequence_length or self.split or self.ngrams:
            ids = (*texts, self.output_sequence_length)
        else:
            ids = shape
        return encoded_shape(ids, self.output_mode, self._depth())

    def _prepare(self, *inputs: Any, least: int = 0) -> Prepared:
        values, mode = as_strings(inputs[0], self._input_title, self.encoding), self.output_mode
        shape, find, unknown = self._shape_for(values.shape), self._ids.get, itertools.repeat(int(mode == "int"))
        rows = [list(map(find, tokens[: self.output_sequence_length], unknown)) for tokens in self._rows(values)]
        sizes = np.array(list(map(len, rows)), np.int64)
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        if mode not in ("int", "one_hot"):
            return Prepared.counts(ids, sizes, shape, mode == "multi_hot", self._idf)  # type: ignore[arg-type]
        width = self.output_sequence_length or max(least, sizes.max(initial=0))
        padded = np.full((len(rows), width), -(mode != "int"), np.int32)
        padded[np.arange(width) < sizes[:, None]] = ids
        whole = tuple(int(width) if size is None else size for size in shape)
        result = Prepared(padded.reshape(whole)) if mode == "int" else Prepared.counts(padded.ravel(), 1, whole, True)
        result.lengths = sizes if shape[1:2] == (None,) else None
        return result

    def _for_graph(self, inputs: Sequence[Array]) -> Prepared:
        return self._prepare(*inputs, least=1)
