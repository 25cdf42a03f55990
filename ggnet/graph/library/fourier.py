"""Fourier transforms, as matrix products. A complex tensor is a pair of its real and imaginary parts."""

import math
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.machine import require_memory
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.library.arranging import along
from ggnet.graph.library.pointwise import floats
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Array, Tensor, as_tensor

__all__ = ["correlate", "extract_sequences", "fft", "fft2", "ifft2", "irfft", "istft", "rfft", "stft"]

Complex = tuple[Tensor, Tensor]
#: A longer transform is split into two shorter ones, unless its length is a prime.
_LONGEST_MATRIX = 512
#: Of the periodic windows, which are this less the rest of 1 times a cosine.
_WINDOW_MEANS = {"hann": 0.5, "hamming": 0.54}


def _complex(owner: str, x: Any, rank: int = 1) -> Complex:
    if not isinstance(x, list | tuple) or len(x) != 2:
        raise ArgumentTypeError(f"{owner}: `x` must be a pair of the real and the imaginary parts, got {x!r:.100}.")
    real, imaginary = map(floats, x)
    if real.shape != imaginary.shape or real.ndim < rank:
        raise ShapeError(
            f"{owner} needs two parts of one shape with {rank} axes or more: {real.shape}, {imaginary.shape}."
        )
    return real, imaginary


def _roots(rows: int, columns: int, size: int) -> tuple[Array, Array]:
    require_memory(32 * rows * columns, f"A Fourier transform of length {size:,}")
    angles = np.outer(np.arange(rows), np.arange(columns)) % size * (-2 * math.pi / size)
    return np.cos(angles), np.sin(angles)


def _swapped(x: Complex) -> Complex:
    return p.swap_last(x[0]), p.swap_last(x[1])


def _transformed(x: Complex) -> Complex:
    """Along the last axis."""
    (*batch, size), (a, b) = x[0].shape, x
    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    if size <= _LONGEST_MATRIX or rows == 1:
        cos, sin = map(as_tensor, _roots(size, size, size))
        return a @ cos - b @ sin, a @ sin + b @ cos
    # Cooley and Tukey's step: transform the columns, turn each value, and transform the rows.
    a, b = _swapped(_transformed(_swapped((f.reshape(a, (*batch, rows, -1)), f.reshape(b, (*batch, rows, -1))))))
    cos, sin = map(as_tensor, _roots(rows, size // rows, size))
    a, b = _swapped(_transformed((a * cos - b * sin, a * sin + b * cos)))
    return p.reshape(a, x[0].shape), p.reshape(b, x[0].shape)


def _of_length(x: Tensor, length: int) -> Tensor:
    return f.pad(x[..., :length], [(0, 0)] * (x.ndim - 1) + [(0, max(length - x.shape[-1], 0))])


def fft(x: Any) -> Complex:
    """The Fourier transform along the last axis. `x` and the result are pairs of (real, imaginary) parts.

    It is a matrix product. A length above 512 is split into its factors, and a prime one costs its square in memory.

    Example:
        >>> real, imaginary = ops.fft((np.ones(4), np.zeros(4)))
        >>> np.allclose(real, [4, 0, 0, 0], atol=1e-5)
        True
    """
    return _transformed(_complex("fft", x))


def fft2(x: Any) -> Complex:
    """`fft` along the last two axes of `x`, a pair of (real, imaginary) parts."""
    return _swapped(_transformed(_swapped(_transformed(_complex("fft2", x, 2)))))


def ifft2(x: Any) -> Complex:
    """The inverse of `fft2`. `x` and the result are pairs of (real, imaginary) parts."""
    # Exchanging the parts turns a transform into its inverse.
    imaginary, real = fft2(_complex("ifft2", x, 2)[::-1])
    return real / math.prod(real.shape[-2:]), imaginary / math.prod(real.shape[-2:])


def rfft(x: Any, fft_length: int | None = None) -> Complex:
    """The `fft` of the real signal `x`, as (real, imaginary) parts with `fft_length // 2 + 1` frequencies.

    The last axis is first cut or padded with zeros to that length. None keeps it as it is.
    """
    x, axis = along(floats(x), -1)
    size = checks.checked("rfft", "fft_length", fft_length, checks.optional(checks.count)) or x.shape[axis]
    x, kept = _of_length(x, size), size // 2 + 1
    if size <= _LONGEST_MATRIX:
        cos, sin = _roots(size, kept, size)
        return x @ cos, x @ sin
    real, imaginary = _transformed((x, f.zeros_like(x)))
    return real[..., :kept], imaginary[..., :kept]


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    """The inverse of `rfft`: the real signal of `fft_length` values for `x`, a pair of (real, imaginary) parts.

    For n frequencies, None means the even length `2 * (n - 1)`.
    """
    parts = _complex("irfft", x)
    size = 2 * (parts[0].shape[-1] - 1) if fft_length is None else fft_length
    require_room([size := checks.checked("irfft", "fft_length", size, checks.count)], "irfft")
    # Each frequency but the lowest and the highest also stands for its mirror image.
    twice = 2 * np.arange(size)
    counts = ((twice <= size) + ((twice > 0) & (twice < size)).astype(float)) / size
    real, imaginary = (_of_length(part, size) * counts for part in parts)
    return _transformed((real, -imaginary))[0]


def _frames(owner: str, length: Any, stride: Any) -> p.Window:
    length = checks.checked(owner, "sequence_length", length, checks.count)
    return p.Window((1, length), (1, checks.checked(owner, "sequence_stride", stride, checks.count)))


def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    """The last axis of `x` as two: windows that start `sequence_stride` apart, and their `sequence_length` values."""
    x, axis = along(x, -1)
    window = _frames("extract_sequences", sequence_length, sequence_stride)
    frames = p.windows(f.reshape(floats(x), (-1, 1, x.shape[axis], 1)), window)
    return f.cast(f.reshape(frames, (*x.shape[:-1], -1, sequence_length)), x.dtype)


def _taper(owner: str, window: Any, length: Any, fft_length: Any) -> Tensor:
    """The window in the middle of a frame. None is ones all over the frame."""
    length = checks.checked(owner, "sequence_length", length, checks.count)
    require_room([size := checks.checked(owner, "fft_length", fft_length, checks.integer(length))], owner)
    if window is None:
        return f.ones(size)
    if isinstance(window, str):
        mean = _WINDOW_MEANS[checks.checked(owner, "window", window, checks.one_of(*_WINDOW_MEANS))]
        window = mean - (1 - mean) * np.cos(2 * math.pi * np.arange(length) / length) if length > 1 else [1.0]
    if (window := floats(window)).shape != (length,):
        raise ArgumentError(f"{owner}: `window` must have `sequence_length`, {length}, values. Got {window.shape}.")
    return f.pad(window, [((size - length) // 2, (size - length + 1) // 2)])


def stft(
    x: Any, sequence_length: int, sequence_stride: int, fft_length: int, window: Any = "hann", center: bool = True
) -> Complex:
    """The short-time Fourier transform: the `rfft` of each frame of a signal.

    Args:
        x: Real signals along the last axis.
        sequence_length: The window's length.
        sequence_stride: The step between frames.
        fft_length: A frame's length, at least `sequence_length`. The window lies in its middle.
        window: "hann", "hamming", a vector of `sequence_length` weights, or None for ones all over the frame.
        center: Whether the signal is first mirrored at both ends, by half a frame.

    Returns:
        The real and the imaginary parts, each `(..., frames, fft_length // 2 + 1)`.

    Example:
        >>> ops.stft(np.ones(64), 16, 8, 16)[0].shape
        (9, 9)
    """
    x, taper = floats(x), _taper("stft", window, sequence_length, fft_length)
    if checks.checked("stft", "center", center, checks.flag):
        x = f.pad(x, [(0, 0)] * (x.ndim - 1) + [(fft_length // 2,) * 2], "reflect")
    return rfft(extract_sequences(x, fft_length, sequence_stride) * taper)


def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    """The inverse of `stft`: the signals for `x`, a pair of (real, imaginary) parts of (..., frames, frequencies).

    Give `sequence_length`, `sequence_stride`, `fft_length`, `window` and `center` as `stft` had them. `length` cuts the
    signals to so many values. As in Keras, with `window=None` the frames add up where they overlap.
    """
    taper, frames = _taper("istft", window, sequence_length, fft_length), irfft(_complex("istft", x, 2), fft_length)
    (*batch, count, _), spacing = frames.shape, _frames("istft", fft_length, sequence_stride)
    total = fft_length + sequence_stride * (count - 1)

    def overlapped(frames: Tensor) -> Tensor:
        patches = f.reshape(frames, (-1, 1, count, 1, fft_length, 1))
        return f.reshape(p.fold(patches, (patches.shape[0], 1, total, 1), spacing), (-1, total))

    cover = overlapped(p.broadcast(taper * taper, (count, fft_length)))
    signal = f.reshape(overlapped(frames * taper) / f.where(cover > 1e-10, cover, 1.0), (*batch, total))
    if window is None:
        # Keras then adds the frames up, where it would take their mean.
        signal *= fft_length / sequence_stride
    start = fft_length // 2 * checks.checked("istft", "center", center, checks.flag)
    length = checks.checked("istft", "length", length, checks.optional(checks.count))
    return f.get_item(signal, (..., slice(start, start + length if length else total - start)))


def correlate(x1: Any, x2: Any, mode: str = "valid") -> Tensor:
    """The sums of products of the vectors `x1` and `x2`, for each shift of one against the other.

    `mode` is "valid" for the shifts where they overlap fully, "same" for as many as the longer has values, or "full"
    for all where they overlap.
    """
    a, b = floats(x1), floats(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"correlate needs two vectors, got the shapes {a.shape} and {b.shape}.")
    if b.size > a.size:
        return f.flip(correlate(b, a, mode))
    margins = {"valid": (0, 0), "same": (b.size // 2, (b.size - 1) // 2), "full": (b.size - 1,) * 2}
    padded = f.pad(a, margins[checks.checked("correlate", "mode", mode, checks.one_of(*margins))])
    return f.matmul(extract_sequences(padded, b.size, 1), b)
