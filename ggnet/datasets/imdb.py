"""IMDB: film reviews as lists of word numbers, labelled by sentiment."""

from typing import Any

import numpy as np

from ggnet.datasets import numbered, stored

__all__ = ["get_word_index", "load_data"]

CHECKSUM = "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f"
INDEX_CHECKSUM = "bfafd718b763782e994055a2d397834f"


def load_data(
    path: Any = "imdb.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    seed: int | None = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> stored.Split:
    """25,000 and 25,000 film reviews, each as a list of its words' numbers, labelled by sentiment.

    Args:
        path: The download's name in Keras's cache.
        num_words: A number from this one on becomes `oov_char`.
        skip_top: So does a number below this one.
        maxlen: Texts of so many words or more are left out.
        seed: Fixes their order.
        start_char: The number that starts each text, or None.
        oov_char: The number for a word that is not kept. None leaves such words out.
        index_from: A word's number is its rank by frequency plus this.

    Returns:
        `(x_train, y_train), (x_test, y_test)`.
    """
    arrays = stored.arrays_of(stored.fetch("imdb.npz", CHECKSUM, path), "x_train", "y_train", "x_test", "y_test")
    generator = np.random.RandomState(seed)
    parts = [stored.mixed(x, y, generator) for x, y in (arrays[:2], arrays[2:])]
    words = numbered.Words(num_words, skip_top, maxlen, start_char, oov_char, index_from)
    training, test = words.renumber(parts)
    return training, test


def get_word_index(path: Any = "imdb_word_index.json") -> dict[str, int]:
    """Each word's rank by frequency, from 1. `path` names the download in Keras's cache."""
    return numbered.word_index(stored.fetch("imdb_word_index.json", INDEX_CHECKSUM, path))
