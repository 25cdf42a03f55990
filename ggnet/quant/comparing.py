"""What quantizing and mixing share: patterns, and measures of how far two tensors are apart."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import checks, names
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Array

_PIECE = 1 << 18


def matches(owner: str, pattern: Any, candidates: Iterable[str], what: str) -> list[str]:
    """The names in which a regular expression is found. There must be some."""
    checks.checked(owner, "regex", pattern, checks.instance_of(str | re.Pattern, "a regular expression"))  # type: ignore[arg-type]
    candidates = list(candidates)
    try:
        found = list(filter(re.compile(pattern).search, candidates))
    except (re.error, OverflowError, RecursionError, TypeError) as error:
        raise ArgumentError(f"{owner}: {pattern!r:.200} is not a regular expression: {error}.") from None
    if not found:
        raise ArgumentError(f"{owner}: {pattern!r} matches no {what}. {names.suggest(pattern, candidates)}")
    return found


class Distance(NamedTuple):
    cosine: float
    #: sqrt(sum((a - b)^2) / sum(a^2))
    error: float


def distance(pairs: Iterable[tuple[Array, Array]]) -> Distance:
    """Over all pairs (a, b) together, summed in float64 a piece at a time."""
    sums = np.zeros(4)
    with np.errstate(all="ignore"):
        for pair in pairs:
            whole = [np.ravel(side) for side in pair]
            for first in range(0, whole[0].size, _PIECE):
                a, b = (side[first : first + _PIECE].astype(float) for side in whole)
                sums += [np.square(a).sum(), np.square(b).sum(), (a * b).sum(), np.square(a - b).sum()]
    aa, bb, ab, apart = sums.tolist()
    if not apart:
        return Distance(1.0, 0.0)
    return Distance(ab / (math.sqrt(aa) * math.sqrt(bb) or math.inf), math.sqrt(apart / aa) if aa else math.inf)
