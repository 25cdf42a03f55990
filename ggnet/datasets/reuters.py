"""Reuters: newswires as lists of word numbers, in 46 topics."""

from typing import Any

import numpy as np

from ggnet.base import checks, docstrings
from ggnet.datasets import imdb, numbered, stored

__all__ = ["get_label_names", "get_word_index", "load_data"]

CHECKSUM = "d6586e694ee56d7a4e65172e12b3e987c03096cb01eab99753921ef915959916"
INDEX_CHECKSUM = "4d44cc38712099c9e383dc6e5f11a921"
_TOPICS = """cocoa grain veg-oil earn acq wheat copper housing money-supply coffee sugar trade reserves ship cotton
carcass crude nat-gas cpi money-fx interest gnp meal-feed alum oilseed gold tin strategic-metal livestock retail ipi
iron-steel rubber heat jobs lei bop zinc orange pet-chem dlr gas silver wpi hog lead"""


@docstrings.borrowing(imdb.load_data)
def load_data(
    path: Any = "reuters.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    test_split: float = 0.2,
    seed: int | None = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> stored.Split:
    """11,228 newswires, each as a list of its words' numbers, and their topics.

    Args:
        test_split: The share of the texts for the test.

    Returns:
        `(x_train, y_train), (x_test, y_test)`.
    """
    checks.checked("load_data", "test_split", test_split, checks.fraction)
    x, y = stored.arrays_of(stored.fetch("reuters.npz", CHECKSUM, path), "x", "y")
    words = numbered.Words(num_words, skip_top, maxlen, start_char, oov_char, index_from)
    (whole,) = words.renumber([stored.mixed(x, y, np.random.RandomState(seed))])
    return stored.divided(*whole, test_split)


def get_word_index(path: Any = "reuters_word_index.json") -> dict[str, int]:
    """Each word's rank by frequency, from 1. `path` names the download in Keras's cache."""
    return numbered.word_index(stored.fetch("reuters_word_index.json", INDEX_CHECKSUM, path))


def get_label_names() -> tuple[str, ...]:
    """The topics, in the order of their labels."""
    return tuple(_TOPICS.split())
