"""Spectrograms of sound."""

import math
from typing import Annotated, Any

import numpy as np

from ggnet import initializers
from ggnet.base import checks
from ggnet.base.checks import Count, Flag, NonNegative, Number, OptionalCount, OptionalPositive, Positive
from ggnet.errors import ArgumentError
from ggnet.graph import functions as f
from ggnet.graph import sliding
from ggnet.graph.library.fourier import stft
from ggnet.graph.library.transcendental import arctan2
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.spatial import DataFormat, PaddingMode, Spatial
from ggnet.layers.structure import title_of

__all__ = ["MelSpectrogram", "STFTSpectrogram"]

_EPSILON = 1e-7
_DECIBELS = 10 / math.log(10)


def _require_at_most(layer: Layer, smaller: str, larger: str) -> None:
    if (getattr(layer, smaller) or 0) > (getattr(layer, larger) or math.inf):
        raise ArgumentError(
            f"{title_of(layer)}: {smaller}={getattr(layer, smaller)} cannot exceed {larger}={getattr(layer, larger)}."
        )


class STFTSpectrogram(Spatial):
    """The short-time Fourier transform of each channel of a signal, by kernels that can train.

    Shapes:
        input: (batch, time, channels)
        output: (batch, frames, channels · bins), where bins is `fft_length // 2 + 1`, or twice that for "stft"
        weights: `real_kernel` and `imag_kernel` (frame_length, 1, fft_length // 2 + 1); "real" and "imag" have only
            theirs

    Example:
        >>> L.STFTSpectrogram(frame_length=16)(np.ones((1, 64, 1))).shape
        (1, 7, 9)
    """

    mode: Annotated[str, checks.one_of("log", "magnitude", "psd", "real", "imag", "angle", "stft")] = "log"
    """"magnitude", its "log", the power spectral density "psd", "real", "imag", "angle", or "stft" for the real parts
    and then the imaginary ones."""
    frame_length: Annotated[int, checks.integer(2)] = 256
    """The number of samples in a frame."""
    frame_step: OptionalCount = None
    """The samples from one frame to the next, at most `frame_length`. None is half of that."""
    fft_length: OptionalCount = None
    """The size of the transform, at least `frame_length`. None is the first power of two that holds a frame."""
    window: Annotated[Any, lambda window: initializers.STFT(window=window).window] = "hann"
    """A name that `scipy.signal.get_window` knows, `frame_length` values, or None for no window and no scaling."""
    periodic: Flag = False
    """Whether a named window is periodic, and not symmetric."""
    scaling: Annotated[str | None, checks.one_of("density", "spectrum", None)] = "density"
    """"density" divides the window by its Euclidean norm, "spectrum" by the sum of its absolute values, and None by
    nothing."""
    padding: PaddingMode = "valid"
    """"valid" takes only whole frames. "same" adds zeros, to give `ceil(time / frame_step)` frames."""
    expand_dims: Flag = False
    """Whether the output is like an image: (batch, frames, bins, channels)."""
    data_format: DataFormat = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_most(self, "frame_step", "frame_length")
        _require_at_most(self, "frame_length", "fft_length")

    def build(self, input_shape: Any) -> None:
        shape = self.frame_length, 1, (self.fft_length or 1 << (self.frame_length - 1).bit_length()) // 2 + 1
        for side in [self.mode] if self.mode in ("real", "imag") else ["real", "imag"]:
            start = initializers.STFT(side, self.window, self.scaling, self.periodic)
            setattr(self, f"{side}_kernel", self.add_weight(shape, start, name=f"{side}_kernel"))

    def _spectrum(self, real: Tensor, imag: Tensor) -> Tensor:
        if self.mode in ("angle", "stft"):
            return arctan2(imag, real) if self.mode == "angle" else f.concatenate([real, imag], -1)
        power = f.add(real * real, imag * imag)
        if self.mode == "psd":
            # The frequencies between the ends also stand for their negatives.
            return f.multiply(power, np.pad(np.full(power.shape[-1] - 2, 2.0), 1, constant_values=1))
        magnitude = f.sqrt(f.maximum(power, _EPSILON))
        return f.log(magnitude) if self.mode == "log" else magnitude

    def call(self, inputs: Tensor) -> Tensor:
        x, step = self._last(inputs, 3), self.frame_step or self.frame_length // 2
        batch, length, channels = x.shape
        signals = f.reshape(f.swapaxes(x, 1, 2), (-1, length, 1))
        sides = [sliding.conv(signals, kernel, step, self.padding, "channels_last") for kernel in self._weights]
        y = sides[0] if len(sides) == 1 else self._spectrum(*sides)
        y = f.reshape(y, (batch, channels, *y.shape[1:]))
        if self.expand_dims:
            return self._restored(f.moveaxis(y, 1, -1))
        return self._restored(f.reshape(f.swapaxes(y, 1, 2), (batch, y.shape[2], -1)))


class MelSpectrogram(Layer):
    """The power of a sound in bands that are evenly spaced in mels, frame by frame.

    Shapes:
        input: (..., samples)
        output: (..., num_mel_bins, frames), with `1 + samples // sequence_stride` frames for an even `fft_length`
    """

    fft_length: Count = 2048
    """The size of each frame's Fourier transform."""
    sequence_stride: Count = 512
    """The samples from one frame to the next."""
    sequence_length: OptionalCount = None
    """The length of the window, at most `fft_length`. None is `fft_length`."""
    window: Annotated[Any, None] = "hann"
    """"hann", "hamming", `sequence_length` values, or None for no window."""
    sampling_rate: Positive = 16000
    """The samples per second."""
    num_mel_bins: Count = 128
    """The number of bands."""
    min_freq: NonNegative = 20.0
    """Where the lowest band starts, in Hz."""
    max_freq: OptionalPositive = None
    """Where the highest band ends, in Hz. None is half the sampling rate."""
    power_to_db: Flag = True
    """Whether the result is in decibels."""
    top_db: NonNegative = 80.0
    """How far below the loudest value the decibels are cut off. As in Keras, that is the whole batch's loudest."""
    mag_exp: Number = 2.0
    """The exponent of the magnitudes: 2 gives power."""
    min_power: Positive = 1e-10
    """The least power that is turned into decibels. Less is raised to it."""
    ref_power: Number = 1.0
    """The power that is 0 dB."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_most(self, "sequence_length", "fft_length")
        if self.min_freq >= self._highest:
            raise ArgumentError(f"{title_of(self)}: min_freq={self.min_freq} must be below max_freq={self._highest}.")

    @property
    def _highest(self) -> float:
        return self.max_freq or self.sampling_rate // 2

    def _bands(self, bins: int) -> Array:
        """Triangles that are evenly spaced in mels, as (frequencies, bands)."""

        def mels(hertz: Any) -> Any:
            return np.log1p(hertz / 700)

        require_room([8, bins, self.num_mel_bins], "The bands of a MelSpectrogram")
        centres, gap = np.linspace(mels(self.min_freq), mels(self._highest), self.num_mel_bins + 2, retstep=True)
        distances = np.abs(mels(np.linspace(0, self.sampling_rate / 2, bins))[:, None] - centres[1:-1])
        return np.asarray(np.maximum(1 - distances / gap, 0))

    def call(self, inputs: Tensor) -> Tensor:
        length = self.sequence_length or self.fft_length
        real, imag = stft(inputs, length, self.sequence_stride, self.fft_length, self.window)
        y = f.matmul(f.power(real * real + imag * imag, self.mag_exp / 2), self._bands(real.shape[-1]))
        if self.power_to_db:
            y = (f.log(f.maximum(y, self.min_power)) - math.log(max(abs(self.ref_power), self.min_power))) * _DECIBELS
            y = f.maximum(y, f.max(y) - self.top_db)
        return f.swapaxes(y, -1, -2)
