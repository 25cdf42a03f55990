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
    """The short-time Fourier transform of each channel of (batch, time, channels), by kernels that can train.

    The frequencies of all channels become the features or, with `expand_dims`, an axis before the channels.
    """

    mode: Annotated[str, checks.one_of("log", "magnitude", "psd", "real", "imag", "angle", "stft")] = "log"
    frame_length: Annotated[int, checks.integer(2)] = 256
    frame_step: OptionalCount = None
    fft_length: OptionalCount = None
    window: Annotated[Any, lambda window: initializers.STFT(window=window).window] = "hann"
    periodic: Flag = False
    scaling: Annotated[str | None, checks.one_of("density", "spectrum", None)] = "density"
    padding: PaddingMode = "valid"
    expand_dims: Flag = False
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
    """From (..., samples) to (..., `num_mel_bins`, frames). As in Keras, `top_db` counts from the batch's loudest."""

    fft_length: Count = 2048
    sequence_stride: Count = 512
    sequence_length: OptionalCount = None
    window: Annotated[Any, None] = "hann"
    sampling_rate: Positive = 16000
    num_mel_bins: Count = 128
    min_freq: NonNegative = 20.0
    max_freq: OptionalPositive = None
    power_to_db: Flag = True
    top_db: NonNegative = 80.0
    mag_exp: Number = 2.0
    min_power: Positive = 1e-10
    ref_power: Number = 1.0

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
