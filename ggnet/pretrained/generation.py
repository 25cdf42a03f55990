"""Text from a language model, token by token."""

import functools
from typing import Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import checks, seeds
from ggnet.errors import DataError, NonFiniteError
from ggnet.graph.tensor import Array
from ggnet.pretrained.text_rows import is_one_row, rows_in
from ggnet.pretrained.tokens import Tokens
from ggnet.streaming.stream import Stream

#: A prompt is read in chunks of this length, since each other length would need a program of its own.
_CHUNK = 32
#: So many single steps cost less than a chunk.
_FEW = 6


def _stop(value: Any) -> str | int:
    return checks.text(value) if isinstance(value, str) else int(checks.natural(value))


class Sampler:
    def __init__(self, max_tokens: Any, temperature: Any, top_p: Any, seed: Any, stop: Any) -> None:
        check = functools.partial(checks.checked, "generate")
        self.max_tokens: int = check("max_tokens", max_tokens, checks.natural)
        self._temperature = check("temperature", temperature, checks.non_negative)
        self._top_p = check("top_p", top_p, checks.fraction)
        seed = check("seed", seed, checks.optional(checks.natural))
        self._generator = np.random.default_rng(seeds.draw() if seed is None and self._temperature else seed)
        self.stops = check(
            "stop", stop if isinstance(stop, list | tuple) else [stop] * (stop is not None), checks.sequence(_stop)
        )

    def __call__(self, logits: Array) -> int:
        if not np.isfinite(logits[best := int(logits.argmax())]):
            raise NonFiniteError("The model's logits are not finite, so it cannot generate.")
        if not self._temperature:
            return best
        with np.errstate(over="ignore"):
            odds = np.exp((logits - logits[best]).astype(float) / self._temperature)
        if self._top_p < 1:
            # The fewest of the likeliest tokens that have this share together.
            ranked = np.sort(odds)[::-1]
            shares = ranked.cumsum()
            odds[odds < ranked[np.searchsorted(shares, self._top_p * shares[-1])]] = 0
        totals = odds.cumsum()
        return int(np.searchsorted(totals, self._generator.random() * totals[-1], "right"))


class Reader(Stream):
    """All its state is caches, of which no step sees a later row. So to go back, it only sets its position."""

    _forgets = False

    def is_current(self) -> bool:
        return self._edits() == self._structure

    def start(self, ids: Array, context: int) -> None:
        self._position = 0
        while (first := self._position) < len(ids):
            chunk = ids[first : first + _CHUNK]
            size = _CHUNK if len(chunk) > _FEW and first + _CHUNK <= context else 1
            with LOCK:
                self._run([np.resize(chunk, (1, size))], self._progress(size), [False])
            self._position = first + min(size, len(chunk))

    def logits_after(self, token: int) -> Array:
        with LOCK:
            (logits,) = self._run([np.array([[token]])], self._progress(1), [True])
        self._position += 1
        return np.asarray(logits[0, 0])


def generate(reader: Reader, tokens: Tokens, prompt: Any, sampler: Sampler) -> Any:
    rows = rows_in(prompt, "prompt")
    encoded = tokens.encoded(rows, "prompt")
    results = [_continued(reader, tokens, row, ids, sampler) for row, (ids, _) in zip(rows, encoded, strict=True)]
    return results[0] if is_one_row(prompt) else results


def _continued(reader: Reader, tokens: Tokens, row: Any, prompt: Array, sampler: Sampler) -> Any:
    texts, new = [stop for stop in sampler.stops if isinstance(stop, str)], list[int]()
    # A stop token may be given as its text, which decoding leaves out.
    ends = {*tokens.stops, *sampler.stops, *(tokens.tokenizer().token_to_id(text) for text in texts)}
    if len(prompt) == 0:
        raise DataError("The prompt has no token, and the model has none that starts a text.")

    def text() -> str:
        # Whether the first word has a space before it depends on what it follows.
        lead = prompt[-4:].tolist() if isinstance(row, str) else []
        before, whole = (str(tokens.tokenizer().decode(ids)) for ids in (lead, lead + new))
        return whole[len(before) :] if whole.startswith(before) else str(tokens.tokenizer().decode(new))

    if tokens.truncate:
        prompt = prompt[-max(tokens.context + 1 - sampler.max_tokens, tokens.context // 2, 1) :]
    reader.start(prompt[:-1], tokens.context)
    token = int(prompt[-1])
    for _ in range(min(sampler.max_tokens, tokens.context - len(prompt) + 1)):
        if (token := sampler(reader.logits_after(token))) in ends:
            break
        new.append(token)
        if texts and any(map(text().__contains__, texts)):
            break
    if isinstance(row, np.ndarray):
        return np.array(new, np.int64)
    result = text()
    return result[: min((result.find(stop) for stop in texts if stop in result), default=None)]
