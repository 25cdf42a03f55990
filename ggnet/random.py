"""Random tensors for a `call` or a step. They are new at each step, equal on all devices, and resume exactly."""

from collections.abc import Sequence
from typing import Any

from ggnet.base import checks, seeds
from ggnet.base.checks import OptionalText, Seed
from ggnet.base.configurable import Configurable
from ggnet.graph.draws import CountedDraws, Draws
from ggnet.graph.tensor import Shape
from ggnet.tracing.function import run_or_trace

__all__ = ["SeedGenerator", "normal", "uniform"]


class SeedGenerator(Configurable, CountedDraws):
    """Pass it as `seed`: each draw gives new values, and two with the same seed give the same ones.

    As an attribute of a layer or a model, it is saved with it.
    """

    seed: Seed = None
    name: OptionalText = None

    _family = "generator"

    def __post_init__(self) -> None:
        self._restart(seeds.draw() if self.seed is None else self.seed)

    def _changed(self, name: str, value: Any) -> None:
        if name == "seed" and value is not None:
            self._restart(value)


def _sizes(shape: Any) -> Shape:
    return tuple(checks.checked("random", "shape", shape, checks.sequence(checks.count)))


def uniform(
    shape: Sequence[int], minval: Any = 0.0, maxval: Any = 1.0, *, seed: int | SeedGenerator | None = None
) -> Any:
    """Uniform values. `seed` takes the place of the model's own."""
    return run_or_trace(lambda: Draws(seed).uniform(_sizes(shape), minval, maxval))


def normal(shape: Sequence[int], mean: Any = 0.0, stddev: Any = 1.0, *, seed: int | SeedGenerator | None = None) -> Any:
    """Normal values. `seed` takes the place of the model's own."""
    return run_or_trace(lambda: Draws(seed).normal(_sizes(shape), mean, stddev))
