"""Words as numbers, outside a model."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggnet.base import checks, docstrings
from ggnet.base.machine import require_memory
from ggnet.errors import ArgumentTypeError, DataError, FileFormatError, StateError
from ggnet.graph.tensor import Array

_FILTERS = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n'
_ARGUMENTS = "num_words", "filters", "lower", "split", "char_level", "oov_token", "document_count"
#: What a tokenizer learns, with the type of its keys. JSON has only strings for keys.
_TABLES = {"word_counts": str, "word_docs": str, "index_docs": int, "index_word": int, "word_index": str}

Analyzer = Callable[[str], Iterable[str]]


def text_to_word_sequence(input_text: str, filters: str = _FILTERS, lower: bool = True, split: str = " ") -> list[str]:
    """The words of a text, as a list.

    Args:
        input_text: One string.
        filters: Characters that part words, as `split` does.
        lower: Whether to put the text in lower case.
        split: The string between words.
    """
    if not isinstance(input_text, str):
        raise DataError(f"A text must be a string, got {input_text!r:.100}. Drop or fill those that are missing.")
    split = checks.checked("text_to_word_sequence", "split", split, checks.text)
    text = (input_text.lower() if lower else input_text).translate({ord(one): split for one in filters})
    return [word for word in text.split(split) if word]


def _md5(word: str) -> int:
    return int(hashlib.md5(word.encode(), usedforsecurity=False).hexdigest(), 16)


@docstrings.borrowing(text_to_word_sequence)
def hashing_trick(
    text: str,
    n: int,
    hash_function: Any = None,
    filters: str = _FILTERS,
    lower: bool = True,
    split: str = " ",
    analyzer: Analyzer | None = None,
) -> list[int]:
    """A number from 1 to `n - 1` for each word of `text`. Words may share one.

    Args:
        hash_function: A function from a word to an integer. None is "md5", which is the same in every process.
        analyzer: A function from a text to its words, in place of `filters`, `lower` and `split`.
    """
    slots = checks.checked("hashing_trick", "n", n, checks.integer(2)) - 1
    if hash_function in (None, "md5"):
        hash_function = _md5
    checks.checked("hashing_trick", "hash_function", hash_function, checks.function)
    words = analyzer(text) if analyzer else text_to_word_sequence(text, filters, lower, split)
    return [1 + hash_function(word) % slots for word in words]


@docstrings.borrowing(hashing_trick)
def one_hot(
    input_text: str,
    n: int,
    filters: str = _FILTERS,
    lower: bool = True,
    split: str = " ",
    analyzer: Analyzer | None = None,
) -> list[int]:
    """`hashing_trick` with its default hash. In spite of the name, it gives numbers, which words may share.

    Each word of `input_text` gets one from 1 to `n - 1`.
    """
    return hashing_trick(input_text, n, None, filters, lower, split, analyzer)


@docstrings.borrowing(hashing_trick)
@dataclass(eq=False)
class Tokenizer:
    """Numbers words from 1 on, the most frequent first. A text is a string, or a list of its words.

    `word_index` has the numbers after `fit_on_texts`. Unlike `TextVectorization`, it is not saved with a model.

    Args:
        num_words: Words whose number is not below it count as unknown. None keeps all.
        char_level: Whether each character is a word.
        oov_token: The word that stands for unknown ones, with the number 1. With None they are left out.
        document_count: The number of texts that it has seen.

    Example:
        >>> tokenizer = gg.preprocessing.text.Tokenizer(oov_token="?")
        >>> tokenizer.fit_on_texts(["the cat", "the dog"])
        >>> tokenizer.texts_to_sequences(["The bird"])
        [[2, 1]]
    """

    num_words: int | None = None
    filters: str = _FILTERS
    lower: bool = True
    split: str = " "
    char_level: bool = False
    oov_token: Any = None
    analyzer: Analyzer | None = None
    document_count: int = 0

    def __post_init__(self) -> None:
        self.num_words = checks.checked("Tokenizer", "num_words", self.num_words, checks.optional(checks.natural))
        checks.checked("Tokenizer", "analyzer", self.analyzer, checks.optional(checks.function))
        self.word_counts: Counter[str] = Counter()
        self.word_docs: Counter[str] = Counter()
        self.index_docs: Counter[int] = Counter()
        self.word_index: dict[str, int] = {}
        self.index_word: dict[int, str] = {}

    def _words(self, text: Any) -> list[str]:
        if isinstance(text, list):
            return [word.lower() for word in text] if self.lower else text
        if self.char_level and isinstance(text, str):
            return list(text.lower() if self.lower else text)
        if self.analyzer:
            return list(self.analyzer(text))
        return text_to_word_sequence(text, self.filters, self.lower, self.split)

    def _each(self, texts: Iterable[Any]) -> Iterator[list[str]]:
        if isinstance(texts, str) and not self.char_level:
            raise ArgumentTypeError("Tokenizer takes a list of texts, got one string. Put it into a list.")
        return map(self._words, texts)

    def _kept(self, numbers: Iterable[Any]) -> list[int]:
        other = self.word_index.get(self.oov_token)
        known = (x if x is not None and x < (self.num_words or math.inf) else other for x in numbers)
        return [x for x in known if x is not None]

    def fit_on_texts(self, texts: Iterable[Any]) -> None:
        """Counts the words of more `texts`, and numbers all words anew."""
        for words in self._each(texts):
            self.document_count += 1
            self.word_counts.update(words)
            self.word_docs.update(dict.fromkeys(words, 1))
        ranked = [self.oov_token] * (self.oov_token is not None) + [word for word, _ in self.word_counts.most_common()]
        self.word_index = {word: number for number, word in enumerate(ranked, 1)}
        self.index_word = {number: word for word, number in self.word_index.items()}
        self.index_docs = Counter({self.word_index[word]: count for word, count in self.word_docs.items()})

    def fit_on_sequences(self, sequences: Iterable[Iterable[int]]) -> None:
        """Counts in how many of the `sequences` each number occurs, for the mode "tfidf"."""
        for numbers in sequences:
            self.document_count += 1
            self.index_docs.update(set(map(int, numbers)))

    def texts_to_sequences_generator(self, texts: Iterable[Any]) -> Iterator[list[int]]:
        """`texts_to_sequences(texts)`, one text at a time."""
        return (self._kept(map(self.word_index.get, words)) for words in self._each(texts))

    def texts_to_sequences(self, texts: Iterable[Any]) -> list[list[int]]:
        """For each of the `texts`, a list of its words' numbers."""
        return list(self.texts_to_sequences_generator(texts))

    def sequences_to_texts_generator(self, sequences: Iterable[Iterable[int]]) -> Iterator[str]:
        """`sequences_to_texts(sequences)`, one sequence at a time."""
        for numbers in sequences:
            kept = self._kept(x if x in self.index_word else None for x in numbers)
            yield " ".join(self.index_word[x] for x in kept)

    def sequences_to_texts(self, sequences: Iterable[Iterable[int]]) -> list[str]:
        """The words of each of the `sequences`, with spaces between them."""
        return list(self.sequences_to_texts_generator(sequences))

    def texts_to_matrix(self, texts: Iterable[Any], mode: str = "binary") -> Array:
        """`sequences_to_matrix` of the numbers of `texts`, in this `mode`."""
        return self.sequences_to_matrix(self.texts_to_sequences(texts), mode)

    def sequences_to_matrix(self, sequences: Any, mode: str = "binary") -> Array:
        """A row for each of the `sequences`, and a column for each number.

        `mode` is "binary", "count", "freq" or "tfidf".
        """
        mode = checks.checked("Tokenizer", "mode", mode, checks.one_of("binary", "count", "freq", "tfidf"))
        if not (self.num_words or self.word_index) or (mode == "tfidf" and not self.document_count):
            raise StateError("This Tokenizer has seen no text. Call `fit_on_texts` first.")
        width = self.num_words or len(self.word_index) + 1
        require_memory(8 * len(sequences) * width, "The matrix of words")
        matrix = np.zeros((len(sequences), width))
        for row, numbers in zip(matrix, sequences, strict=True):
            for number, count in Counter(x for x in numbers if 0 <= x < width).items():
                if mode == "tfidf":
                    rarity = math.log1p(self.document_count / (1 + self.index_docs[number]))
                    row[number] = (1 + math.log(count)) * rarity
                else:
                    row[number] = {"binary": 1, "count": count, "freq": count / len(numbers)}[mode]
        return matrix

    def get_config(self) -> dict[str, Any]:
        """The arguments but for `analyzer`, and each table as JSON."""
        tables = {name: json.dumps(getattr(self, name)) for name in _TABLES}
        return {name: getattr(self, name) for name in _ARGUMENTS} | tables

    def to_json(self, **kwargs: Any) -> str:
        """What `tokenizer_from_json` reads, here and in Keras. `kwargs` go to `json.dumps`."""
        return json.dumps({"class_name": type(self).__name__, "config": self.get_config()}, **kwargs)


def tokenizer_from_json(json_string: str) -> Tokenizer:
    """The tokenizer that `to_json` described as `json_string`, here or in Keras."""
    try:
        config = json.loads(json_string)["config"]
        tokenizer = Tokenizer(**{name: config[name] for name in _ARGUMENTS})
        for name, key in _TABLES.items():
            getattr(tokenizer, name).update({key(x): value for x, value in json.loads(config[name]).items()})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise FileFormatError(f"This is not what a Tokenizer's `to_json` gives: {error!r:.200}") from None
    return tokenizer
