"""Random tensors for a `call` or a step. They are new at each step, equal on all devices, and resume exactly."""

import math
from collections.abc import Sequence
from typing import Any

from ggnet.base import checks, seeds
from ggnet.base.checks import OptionalText, Seed
from ggnet.base.configurable import Configurable
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph.state import State, Stateful
from ggnet.graph.tensor import Shape, Tensor
from ggnet.graph.variable import Action, Ledger, Variable
from ggnet.tracing.function import run_or_trace

__all__ = ["SeedGenerator", "normal", "uniform"]


class SeedGenerator(Configurable, Stateful):
    """Pass it as `seed`: each draw gives new values, and two with the same seed give the same ones.

    As an attribute of a layer or a model, it is saved with it.
    """

    seed: Seed = None
    name: OptionalText = None

    _family = "generator"

    def __post_init__(self) -> None:
        self._seed, self._draws = seeds.draw() if self.seed is None else self.seed, 0

    def _changed(self, name: str, value: Any) -> None:
        if name == "seed" and value is not None:
            self._seed, self._draws = value, 0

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
            checks.checked("SeedGenerator", x, state[x], checks.natural) for x in ("seed", "draws")
        )


def _unit(shape: Any, seed: Any) -> Tensor:
    sizes = checks.checked("random", "shape", shape, checks.sequence(checks.count))
    if isinstance(seed, SeedGenerator):
        return seed._uniform(sizes)
    return noise.uniform(sizes, checks.checked("random", "seed", seed, checks.optional(checks.natural)))


def uniform(
    shape: Sequence[int], minval: Any = 0.0, maxval: Any = 1.0, *, seed: int | SeedGenerator | None = None
) -> Any:
    """Uniform values. `seed` takes the place of the model's own."""
    return run_or_trace(lambda: minval + _unit(shape, seed) * (maxval - minval))


def normal(shape: Sequence[int], mean: Any = 0.0, stddev: Any = 1.0, *, seed: int | SeedGenerator | None = None) -> Any:
    """Normal values. `seed` takes the place of the model's own."""

    def box_muller() -> Tensor:
        radius = f.sqrt(f.abs(-2 * f.log(_unit(shape, seed))))
        return f.add(mean, stddev * radius * f.cos(math.pi * _unit(shape, seed)))

    return run_or_trace(box_muller)
