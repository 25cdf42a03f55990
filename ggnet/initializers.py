"""Keras's initializers. Each fixes its seed when it is made, so one instance repeats its values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks, later, seeds, serializing
from ggnet.base.checks import Flag, NonNegative, Number, Positive, Seed
from ggnet.base.configurable import Configurable, look_up, name_or_callable
from ggnet.base.machine import require_memory
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable

__all__ = [
    "STFT",
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Identity",
    "IdentityInitializer",
    "Initializer",
    "LecunNormal",
    "LecunUniform",
    "Ones",
    "Orthogonal",
    "OrthogonalInitializer",
    "RandomNormal",
    "RandomUniform",
    "STFTInitializer",
    "TruncatedNormal",
    "VarianceScaling",
    "Zeros",
    "constant",
    "deserialize",
    "get",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "lecun_normal",
    "lecun_uniform",
    "ones",
    "orthogonal",
    "random_normal",
    "random_uniform",
    "serialize",
    "stft",
    "truncated_normal",
    "variance_scaling",
    "zeros",
]  # fmt: skip

#: The deviation of a unit normal that is cut off at two deviations.
_TRUNCATED_DEVIATION = 0.87962566103423978
_Axes = Annotated[tuple[int, ...] | None, checks.optional(checks.sequence(checks.integer()))]


class Initializer(Configurable):
    """The base class. A subclass defines `__call__(shape, dtype=None)` and returns an array.

    A random one fixes its seed when it is made, so one instance gives the same values at each call.

    Example:
        >>> gg.initializers.HeNormal(seed=1)((3, 4)).shape
        (3, 4)
    """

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
    """Fills a weight with given values."""

    value: Annotated[Any, checks.numbers_array] = 0.0
    """A number, or an array that broadcasts to the weight."""

    def _values(self, shape: Shape) -> Array:
        try:
            return np.broadcast_to(self.value, shape)
        except ValueError:
            raise ShapeError(f"A constant of shape {np.shape(self.value)} cannot fill the shape {shape}.") from None


class Identity(Initializer):
    """The identity matrix, for weights with two axes."""

    gain: Number = 1.0
    """The value on the diagonal."""

    def _values(self, shape: Shape) -> Array:
        if len(shape) != 2:
            raise ShapeError(f"Identity initializes matrices, got the shape {shape}.")
        return self.gain * np.eye(shape[0], shape[1])


def _window(value: Any) -> Any:
    if not isinstance(value, str):
        return checks.optional(checks.sequence(checks.number()))(value)
    from scipy.signal import get_window

    try:
        get_window(value, 1)
    except ValueError:
        raise checks.Expected('a window of scipy.signal.get_window, such as "hann", or its values') from None
    return value


class STFT(Initializer):
    """A kernel of shape (frame length, 1, frequencies), which gives one `side` of a short-time Fourier transform."""

    side: Annotated[str, checks.one_of("real", "imag")] = "real"
    """"real" for the cosines, or "imag" for the sines."""
    window: Annotated[Any, _window] = "hann"
    """A name that `scipy.signal.get_window` knows, a value for each sample, or None for no window and no scaling."""
    scaling: Annotated[str | None, checks.one_of("density", "spectrum", None)] = "density"
    """"density" divides the window by its Euclidean norm, "spectrum" by the sum of its absolute values, and None by
    nothing."""
    periodic: Flag = False
    """Whether a named window is periodic, and not symmetric."""
    _bytes_per_value = 32

    def _values(self, shape: Shape) -> Array:
        if len(shape) != 3 or shape[2] < 2:
            raise ShapeError(f"STFT needs the shape (frame length, 1, two or more frequencies), got {shape}.")
        length, _, bins = shape
        angles = np.outer(np.arange(length), np.arange(bins))[:, None] * (-np.pi / (bins - 1))
        waves = np.cos(angles) if self.side == "real" else np.sin(angles)
        if self.window is None:
            return np.asarray(waves)
        from scipy.signal import get_window

        window = np.array(
            get_window(self.window, length, self.periodic) if isinstance(self.window, str) else self.window
        )
        if len(window) != length:
            raise ShapeError(f"STFT: the `window` has {len(window)} values, but a frame has {length}.")
        size = 1 if self.scaling is None else np.linalg.norm(window, 2 if self.scaling == "density" else 1)
        return np.asarray(waves * window[:, None, None] / size)


class _Random(Initializer):
    def __post_init__(self) -> None:
        self._own_seed = seeds.draw()

    def _generator(self) -> "np.random.Generator":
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
    """Values from a uniform distribution."""

    minval: Number = -0.05
    """The lower end."""
    maxval: Number = 0.05
    """The upper end."""
    seed: Seed = None
    """Fixes the values. None draws a seed when it is made, which `gg.utils.set_random_seed` decides."""

    def _values(self, shape: Shape) -> Array:
        return self._uniform(shape, self.minval, self.maxval)


class RandomNormal(_Random):
    """Values from a normal distribution."""

    mean: Number = 0.0
    """Its mean."""
    stddev: NonNegative = 0.05
    """Its standard deviation."""
    seed: Seed = None
    """Fixes the values. None draws a seed when it is made, which `gg.utils.set_random_seed` decides."""

    def _values(self, shape: Shape) -> Array:
        return self.mean + self.stddev * self._normal(shape)


class TruncatedNormal(RandomNormal):
    """Values from a normal distribution, drawn again where they lie beyond two deviations."""

    def _values(self, shape: Shape) -> Array:
        return self.mean + self.stddev * self._normal(shape, truncated=True)


class Orthogonal(_Random):
    """A random matrix whose rows or columns, whichever are fewer, are orthogonal.

    All axes but the last count as its rows.
    """

    gain: Number = 1.0
    """The length of those vectors."""
    seed: Seed = None
    """Fixes the values. None draws a seed when it is made, which `gg.utils.set_random_seed` decides."""
    _bytes_per_value = 48

    def _values(self, shape: Shape) -> Array:
        if len(shape) < 2:
            raise ShapeError(f"Orthogonal needs at least two axes, got the shape {shape}.")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(self._normal((max(rows, columns), min(rows, columns))))
        q *= self.gain * np.sign(np.diag(r))
        return np.reshape(q.T if rows < columns else q, shape)


class _Scaled(_Random):
    _: KW_ONLY
    input_axes: _Axes = None
    """The axes whose sizes multiply to fan_in. Unless both this and `output_axes` are given, the last two axes are the
    inputs and the outputs, and the sizes of any others multiply both fans."""
    output_axes: _Axes = None
    """The axes whose sizes multiply to fan_out."""

    _positions = "input_axes output_axes"

    def _fans(self, shape: Shape) -> Sequence[int]:
        if self.input_axes is None or self.output_axes is None:
            field = math.prod(shape[:-2])
            return (shape[-2] * field, shape[-1] * field) if len(shape) > 1 else (math.prod(shape),) * 2
        sides = self.input_axes, self.output_axes
        if not all(-len(shape) <= axis < len(shape) for axes in sides for axis in axes):
            raise ShapeError(
                f"{type(self).__name__}: the axes {sides[0]} and {sides[1]} are not all in the shape {shape}."
            )
        return [math.prod(shape[axis] for axis in axes) for axes in sides]

    def _scaled(self, shape: Shape, scale: float, mode: str, distribution: str) -> Array:
        fan_in, fan_out = self._fans(shape)
        deviation = math.sqrt(scale / {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode])
        if distribution == "uniform":
            return self._uniform(shape, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)
        if distribution == "untruncated_normal":
            return deviation * self._normal(shape)
        return deviation / _TRUNCATED_DEVIATION * self._normal(shape, truncated=True)


class VarianceScaling(_Scaled):
    """Random values with a mean of 0 and the variance `scale / fan`."""

    scale: Positive = 1.0
    """The variance for a fan of 1."""
    mode: Annotated[str, checks.one_of("fan_in", "fan_out", "fan_avg")] = "fan_in"
    """The fan: a unit's inputs for "fan_in", its outputs for "fan_out", or their mean for "fan_avg"."""
    distribution: Annotated[str, checks.one_of("truncated_normal", "normal", "untruncated_normal", "uniform")] = (
        "truncated_normal"
    )
    """"uniform", "untruncated_normal", or "truncated_normal", for which "normal" also stands."""
    seed: Seed = None
    """Fixes the values. None draws a seed when it is made, which `gg.utils.set_random_seed` decides."""

    def _values(self, shape: Shape) -> Array:
        return self._scaled(shape, self.scale, self.mode, self.distribution)


class _Named(_Scaled):
    seed: Seed = None
    """Fixes the values. None draws a seed when it is made, which `gg.utils.set_random_seed` decides."""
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


constant, identity, ones, orthogonal, stft, zeros = Constant, Identity, Ones, Orthogonal, STFT, Zeros
glorot_normal, glorot_uniform, he_normal, he_uniform = GlorotNormal, GlorotUniform, HeNormal, HeUniform
lecun_normal, lecun_uniform, random_normal, random_uniform = LecunNormal, LecunUniform, RandomNormal, RandomUniform
truncated_normal, variance_scaling = TruncatedNormal, VarianceScaling
IdentityInitializer, OrthogonalInitializer, STFTInitializer = Identity, Orthogonal, STFT

_BY_NAME = {name: globals()[name] for name in __all__ if name.islower() and isinstance(globals().get(name), type)}
_BY_NAME |= {"identity_initializer": Identity, "orthogonal_initializer": Orthogonal, "stft_initializer": STFT}
_BY_NAME |= {"uniform": RandomUniform, "normal": RandomNormal, "zero": Zeros, "one": Ones}


def get(identifier: Any) -> Callable[..., Any]:
    """The initializer for `identifier`: a name such as "he_normal", a class, or what `serialize` gave.

    Any other callable is returned as it is.
    """
    identifier = serializing.revived(identifier, "initializer")
    found = look_up(identifier, _BY_NAME, "initializer") if isinstance(identifier, str) else identifier
    if not callable(found):
        raise ArgumentError(f"An initializer is a name or a callable, got {identifier!r}.")
    initializer: Callable[..., Any] = found() if isinstance(found, type) else found
    return initializer


InitializerLike = Annotated[Any, name_or_callable(lambda name: look_up(name, _BY_NAME, "initializer"), "initializer")]


Variable.initializer_for = staticmethod(get)

serialize, deserialize = serializing.for_module("initializer", get)
later.serve(globals())
