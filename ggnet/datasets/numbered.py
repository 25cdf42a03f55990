"""Texts whose words are numbered by frequency, as IMDB's and Reuters's are."""

import json
from typing import NamedTuple

import numpy as np

from ggnet.base import checks
from ggnet.datasets.stored import reading
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Array


class Words(NamedTuple):
    """The arguments of `load_data` that choose texts and words."""

    num_words: int | None
    skip_top: int
    maxlen: int | None
    start_char: int | None
    oov_char: int | None
    index_from: int

    def renumber(self, parts: list[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        """Each part is texts and their labels."""
        for name, value in self._asdict().items():
            checks.checked("load_data", name, value, checks.optional(checks.number()))
        shifted = [self._shifted(*part) for part in parts]
        # As in Keras, the rarest word counts as unknown even with no `num_words`.
        end = self.num_words or max(max(text, default=0) for texts, _ in shifted for text in texts)
        first, unknown = self.skip_top or 0, self.oov_char

        def known(text: list[int]) -> list[int]:
            if unknown is None:
                return [word for word in text if first <= word < end]
            return [word if first <= word < end else unknown for word in text]

        return [(np.fromiter(map(known, texts), object), labels) for texts, labels in shifted]

    def _shifted(self, texts: Array, labels: Array) -> tuple[list[list[int]], Array]:
        start, shift = [] if self.start_char is None else [self.start_char], self.index_from or 0
        rows = [row for row, text in enumerate(texts) if not self.maxlen or len(start) + len(text) < self.maxlen]
        if not rows:
            raise ArgumentError(f"load_data: no text is shorter than `maxlen={self.maxlen}`. Raise it.")
        return [start + [word + shift for word in texts[row]] for row in rows], labels[rows]


def word_index(path: str) -> dict[str, int]:
    with reading(path), open(path, encoding="utf-8") as file:
        return dict(json.load(file))
