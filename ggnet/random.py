"""Random tensors for a `call` or a step. They are new at each step, equal on all devices, and resume exactly.

They have Keras's distributions, but other values. Outside a trace the functions return arrays. See `uniform` for what
`seed` does.
"""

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

    The values follow from the seed and the count of draws so far, in a trace or outside one. As an attribute of a layer
    or a model, it is saved with it.

    Example:
        >>> first, second = gg.random.SeedGenerator(7), gg.random.SeedGenerator(7)
        >>> np.array_equal(gg.random.normal((3,), seed=first), gg.random.normal((3,), seed=second))
        True
    """

    seed: Seed = None
    """Where its draws start. None takes a seed that follows `gg.utils.set_random_seed`."""
    name: OptionalText = None
    """A label, which does not change the values."""

    _family = "generator"

    def __post_init__(self) -> None:
        self._restart(seeds.draw() if self.seed is None else self.seed)

    def _changed(self, name: str, value: Any) -> None:
        if name == "seed" and value is not None:
            self._restart(value)


def uniform(shape: Sequence[int], minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: AnySeed = None) -> Any:
    """Values that are spread evenly over a range.

    Args:
        shape: The result's shape.
        minval: The lower end: a number, or a tensor that broadcasts to `shape`.
        maxval: The upper end, likewise.
        dtype: The result's type. None means float32.
        seed: With None, each run of a trace gives new values from the model's seed, and so does each call outside one.
            An integer takes the place of that seed in a trace, and gives the same values at each call outside one. A
            `SeedGenerator` goes on with its own draws.

    Example:
        >>> gg.random.uniform((2, 3), -1, 1).shape
        (2, 3)
    """
    return drawn(shape, dtype, lambda sizes: Draws(seed).uniform(sizes, minval, maxval))


def normal(shape: Sequence[int], mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: AnySeed = None) -> Any:
    """Normal values in this `shape`, with a `mean` and a standard deviation `stddev` that broadcast to it.

    `dtype` and `seed` are as in `uniform`.
    """
    return drawn(shape, dtype, lambda sizes: Draws(seed).normal(sizes, mean, stddev))


later.serve(globals(), "ggnet.tracing.distributions")
