"""Random tensors of several distributions, from the noise of a run or from a sequence of their own."""

import math
from collections.abc import Sequence
from typing import Any

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph.state import State, Stateful
from ggnet.graph.tensor import Shape, Tensor
from ggnet.graph.variable import Action, Ledger, Variable


class CountedDraws(Stateful):
    """It counts its draws on the host, so each gives new values, and two with the same seed give the same ones."""

    _seed = _draws = 0

    def _restart(self, seed: int) -> None:
        self._seed, self._draws = seed, 0

    def _uniform(self, shape: Shape) -> Tensor:
        def book(_: memoryview) -> Action:
            return vars(self).__setitem__, "_draws", self._draws + ledger.uses

        ledger = Ledger.for_owner(self, 1, book)
        earlier = ledger.uses
        ledger.uses += 1
        return noise.uniform_at(shape, lambda: (self._seed, self._draws + earlier))

    def _get_state(self, weights: Sequence[Variable]) -> State:
        return {"seed": self._seed, "draws": self._draws}

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        self._seed, self._draws = (
            checks.checked(type(self).__name__, x, state[x], checks.natural) for x in ("seed", "draws")
        )


class Draws:
    """`seed` is None for the model's own, an integer, or something that counts its draws."""

    def __init__(self, seed: Any = None) -> None:
        is_counted = isinstance(seed, CountedDraws)
        self._seed = seed if is_counted else checks.checked("random", "seed", seed, checks.optional(checks.natural))

    def unit(self, shape: Shape) -> Tensor:
        """Between 0 and 1, and never either."""
        return self._seed._uniform(shape) if isinstance(self._seed, CountedDraws) else noise.uniform(shape, self._seed)

    def uniform(self, shape: Shape, low: Any, high: Any) -> Tensor:
        return f.add(low, self.unit(shape) * (high - low))

    def below(self, shape: Shape, limit: int) -> Tensor:
        """Whole numbers from 0 on, as floats."""
        return f.minimum(f.floor(self.unit(shape) * limit), limit - 1)

    def normal(self, shape: Shape, mean: Any = 0.0, stddev: Any = 1.0) -> Tensor:
        """By Box and Muller's method."""
        radius = f.sqrt(f.abs(-2 * f.log(self.unit(shape))))
        return f.add(mean, stddev * radius * f.cos(math.pi * self.unit(shape)))
