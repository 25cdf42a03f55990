"""Keras's initializers. Each fixes its seed when it is made, so one instance repeats its values."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks, names, seeds
from ggnet.base.checks import NonNegative, Number, Positive, Seed
from ggnet.base.configurable import Configurable, look_up, name_or_callable
from ggnet.base.machine import require_memory
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable

__all__ = [
    "Constant", "GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform", "Identity", "Initializer", "LecunNormal",
    "LecunUniform", "Ones", "Orthogonal", "RandomNormal", "RandomUniform", "TruncatedNormal", "VarianceScaling",
    "Zeros", "get",
]  # fmt: skip

#: The deviation of a unit normal that is cut off at two deviations.
_TRUNCATED_DEVIATION = 0.87962566103423978


class Initializer(Configurable):
    """The base class. A subclass defines `__call__(shape, dtype=None)` and returns an array."""

    _family = "initializer"
    #: At the peak, while the values are made.
    _bytes_per_value = 12

    def __call__(self, shape: Sequence[int], dtype: Any = None) -> Array:
        sizes = checks.checked(type(self).__name__, "shape", shape, checks.sequence(checks.count))
        require_memory(self._bytes_per_value * math.prod(sizes), f"A weight of shape {sizes}")
        return np.asarray(self._values(sizes), np.float32)

    def _values(self, shape: Shape) -> Array:
        raise StateError(f"{type(self).__name__} does not define `__call__`.")


class Zeros(Initializer):
    """All zeros."""

    def _values(self, shape: Shape) -> Array:
        return np.zeros(shape, np.float32)


class Ones(Initializer):
    """All ones."""

    def _values(self, shape: Shape) -> Array:
        return np.ones(shape, np.float32)


class Constant(Initializer):
    """A number, or an array that broadcasts to the weight."""

    value: Annotated[Any, checks.numbers_array] = 0.0

    def _values(self, shape: Shape) -> Array:
        try:
            return np.broadcast_to(self.value, shape)
        except ValueError:
            raise ShapeError(f"A constant of shape {np.shape(self.value)} cannot fill the shape {shape}.") from None


class Identity(Initializer):
    """`gain` times the identity matrix."""

    gain: Number = 1.0

    def _values(self, shape: Shape) -> Array:
        if len(shape) != 2:
            raise ShapeError(f"Identity initializes matrices, got the shape {shape}.")
        return self.gain * np.eye(shape[0], shape[1])


class _Random(Initializer):
    def __post_init__(self) -> None:
        self._own_seed = seeds.draw()

    def _generator(self) -> np.random.Generator:
        seed = self.__dict__.get("seed")
        return np.random.default_rng(self._own_seed if seed is None else seed)

    def _uniform(self, shape: Shape, low: float, high: float) -> Array:
        return self._generator().random(shape, np.float32) * (high - low) + low

    def _normal(self, shape: Shape, truncated: bool = False) -> Array:
        generator = self._generator()
        values = generator.standard_normal(shape, np.float32)
        while truncated and (outside := np.abs(values) > 2).any():
            values[outside] = generator.standard_normal(int(outside.sum()), np.float32)
        return values


class RandomUniform(_Random):
    """Uniform between `minval` and `maxval`."""

    minval: Number = -0.05
    maxval: Number = 0.05
    seed: Seed = None

    def _values(self, shape: Shape) -> Array:
        return self._uniform(shape, self.minval, self.maxval)


class RandomNormal(_Random):
    """Normal."""

    mean: Number = 0.0
    stddev: NonNegative = 0.05
    seed: Seed = None

    def _values(self, shape: Shape) -> Array:
        return self.mean + self.stddev * self._normal(shape)


class TruncatedNormal(RandomNormal):
    """Normal, redrawn beyond two deviations."""

    def _values(self, shape: Shape) -> Array:
        return self.mean + self.stddev * self._normal(shape, truncated=True)


class Orthogonal(_Random):
    """A matrix whose rows or columns, whichever are fewer, are orthogonal."""

    gain: Number = 1.0
    seed: Seed = None
    _bytes_per_value = 48

    def _values(self, shape: Shape) -> Array:
        if len(shape) < 2:
            raise ShapeError(f"Orthogonal needs at least two axes, got the shape {shape}.")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(self._normal((max(rows, columns), min(rows, columns))))
        q *= self.gain * np.sign(np.diag(r))
        return np.reshape(q.T if rows < columns else q, shape)


class _Scaled(_Random):
    def _scaled(self, shape: Shape, scale: float, mode: str, distribution: str) -> Array:
        field = math.prod(shape[:-2])
        fan_in, fan_out = (shape[-2] * field, shape[-1] * field) if len(shape) > 1 else (math.prod(shape),) * 2
        deviation = math.sqrt(scale / {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode])
        if distribution == "uniform":
            return self._uniform(shape, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)
        if distribution == "untruncated_normal":
            return deviation * self._normal(shape)
        return deviation / _TRUNCATED_DEVIATION * self._normal(shape, truncated=True)


class VarianceScaling(_Scaled):
    """Variance `scale / fan`."""

    scale: Positive = 1.0
    mode: Annotated[str, checks.one_of("fan_in", "fan_out", "fan_avg")] = "fan_in"
    distribution: Annotated[str, checks.one_of("truncated_normal", "normal", "untruncated_normal", "uniform")] = (
        "truncated_normal"
    )
    seed: Seed = None

    def _values(self, shape: Shape) -> Array:
        return self._scaled(shape, self.scale, self.mode, self.distribution)


class _Named(_Scaled):
    seed: Seed = None
    _recipe = (1.0, "", "")

    def _values(self, shape: Shape) -> Array:
        return self._scaled(shape, *self._recipe)


class GlorotUniform(_Named):
    """Uniform with variance 2 / (fan_in + fan_out)."""

    _recipe = (1.0, "fan_avg", "uniform")


class GlorotNormal(_Named):
    """Truncated normal with variance 2 / (fan_in + fan_out)."""

    _recipe = (1.0, "fan_avg", "normal")


class HeUniform(_Named):
    """Uniform with variance 2 / fan_in."""

    _recipe = (2.0, "fan_in", "uniform")


class HeNormal(_Named):
    """Truncated normal with variance 2 / fan_in."""

    _recipe = (2.0, "fan_in", "normal")


class LecunUniform(_Named):
    """Uniform with variance 1 / fan_in."""

    _recipe = (1.0, "fan_in", "uniform")


class LecunNormal(_Named):
    """Truncated normal with variance 1 / fan_in."""

    _recipe = (1.0, "fan_in", "normal")


_BY_NAME = {names.snake_case(name): globals()[name] for name in __all__ if name not in ("Initializer", "get")}
_BY_NAME |= {"uniform": RandomUniform, "normal": RandomNormal, "zero": Zeros, "one": Ones}


def get(identifier: Any) -> Callable[..., Any]:
    """The initializer with this name. A callable is returned as it is."""
    found = look_up(identifier, _BY_NAME, "initializer") if isinstance(identifier, str) else identifier
    if not callable(found):
        raise ArgumentError(f"An initializer is a name or a callable, got {identifier!r}.")
    initializer: Callable[..., Any] = found() if isinstance(found, type) else found
    return initializer


InitializerLike = Annotated[Any, name_or_callable(lambda name: look_up(name, _BY_NAME, "initializer"), "initializer")]


Variable.initializer_for = staticmethod(get)
