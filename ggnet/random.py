"""Random tensors for a `call` or a step. They are new at each step, equal on all devices, and resume exactly."""

from collections.abc import Sequence
from typing import Any

from ggnet.base import later, seeds
from ggnet.base.checks import OptionalText, Seed
from ggnet.base.configurable import Configurable
from ggnet.graph.draws import CountedDraws, Draws
from ggnet.tracing.drawing import AnySeed, drawn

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


def uniform(shape: Sequence[int], minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: AnySeed = None) -> Any:
    """Uniform values. `seed` takes the place of the model's own."""
    return drawn(shape, dtype, lambda sizes: Draws(seed).uniform(sizes, minval, maxval))


def normal(shape: Sequence[int], mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: AnySeed = None) -> Any:
    """Normal values. `seed` takes the place of the model's own."""
    return drawn(shape, dtype, lambda sizes: Draws(seed).normal(sizes, mean, stddev))


later.serve(globals(), "ggnet.tracing.distributions")
