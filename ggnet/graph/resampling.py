"""The weights of resizing, for the graph and for images on the host. Pixels have their centres at whole numbers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph.composites import composite
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Array, Shape, Tensor


def _library(x: Any) -> Any:
    return f if isinstance(x, Tensor) else np


class Kernel(NamedTuple):
    """A pixel's weight by its distance, which is 0 from `radius` on."""

    radius: float
    weight: Callable[[Any], Any]


def _cubic(b: float, c: float) -> Kernel:
    """Mitchell and Netravali's family."""

    def weight(x: Any) -> Any:
        near = ((2 - 1.5 * b - c) * x + (2 * b + c - 3)) * x * x + (1 - b / 3)
        far = (((-b / 6 - c) * x + (b + 5 * c)) * x - (2 * b + 8 * c)) * x + (4 * b / 3 + 4 * c)
        return _library(x).where(x < 1, near, far)

    return Kernel(2, weight)


def _lanczos(radius: int) -> Kernel:
    def weight(x: Any) -> Any:
        ops = _library(x)
        angle = math.pi * ops.maximum(x, 1e-3)
        return ops.where(x > 1e-3, radius * ops.sin(angle) * ops.sin(angle / radius) / (angle * angle), 1.0)

    return Kernel(radius, weight)


KERNELS = {
    "bilinear": Kernel(1, lambda x: 1 - x),
    "bicubic": _cubic(0, 0.5),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "mitchellcubic": _cubic(1 / 3, 1 / 3),
    "gaussian": Kernel(1.5, lambda x: _library(x).exp(-2 * x * x)),
}
#: All that `resize_array` takes.
INTERPOLATIONS = "nearest", "area", *KERNELS
TORCH_CUBIC = "torch_cubic"


def centres_of(count: int, step: Any, start: Any = 0.0) -> Any:
    """Where `count` new pixels lie among the old ones, as a column. In float32, to round as Keras does."""
    return (np.arange(count, dtype=np.float32)[:, None] + 0.5) * step - start - 0.5


def nearest_pixels(size: int, count: int) -> Array:
    return (2 * np.arange(count) + 1) * size // (2 * count)


def weights_of(kernel: Kernel, centres: Any, pixels: Array, size: int, width: Any = 1.0) -> Any:
    """What the old `pixels`, of `size`, give to each new one: an array, or a tensor if `centres` is one."""
    ops = _library(centres)
    distance = ops.abs(centres - pixels.astype(np.float32)) / width
    weights = ops.where(distance < kernel.radius, kernel.weight(distance), 0.0) * ((pixels >= 0) & (pixels < size))
    total = ops.sum(weights, -1, keepdims=True)
    counts = (ops.abs(total) > 1e-4) * (centres >= -0.5) * (centres <= size - 0.5)
    return weights / ops.where(counts, total, 1.0) * counts


def resampled(x: Tensor, axis: int, count: int, step: Any, start: Any, method: str, antialias: bool) -> Tensor:
    """`count` values along an axis, `step` apart. That and `start` are numbers, or else tensors."""
    size = x.shape[axis]
    require_room([8, count, size], f"Resizing an axis of {size} to {count}")
    width = (f.maximum if isinstance(step, Tensor) else max)(step, 1.0) if antialias else 1.0
    weights = weights_of(KERNELS[method], centres_of(count, step, start), np.arange(size), size, width)
    return f.moveaxis(f.matmul(f.moveaxis(x, axis, -1), f.transpose(weights)), -1, axis)


def _torch_cubic(old: int, new: int) -> Array:
    """The matrix of PyTorch's interpolation: Keys's kernel with a = -0.75, where the edges repeat."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    weights = _cubic(0, 0.75).weight(np.abs(taps - centres[:, None]))
    return np.asarray((weights[..., None] * (np.clip(taps, 0, old - 1)[..., None] == np.arange(old))).sum(1))


@composite
def resized(x: Tensor, axis: int, count: int, method: str, antialias: bool) -> Tensor:
    if method == "nearest":
        return f.take(x, nearest_pixels(x.shape[axis], count), axis)
    if method == TORCH_CUBIC:
        return f.moveaxis(f.matmul(f.moveaxis(x, axis, -1), _torch_cubic(x.shape[axis], count).T), -1, axis)
    return resampled(x, axis, count, x.shape[axis] / count, 0.0, method, antialias)


@composite
def enlarged(x: Tensor, axis: int, factor: int, method: str) -> Tensor:
    """`resized` by a whole factor, where each new pixel reads only its few old ones."""
    size, later = x.shape[axis], [1] * (x.ndim - axis - 1)
    places = (np.arange(size * factor) + 0.5) / factor - 0.5
    if method == "bilinear":
        places = places.clip(0, size - 1)
        below, above = f.take(x, np.floor(places), axis), f.take(x, np.ceil(places), axis)
        return f.add(below, (above - below) * (places % 1).reshape(-1, *later))
    kernel = KERNELS[method]
    pixels = np.floor(places)[:, None] + np.arange(1 - kernel.radius, kernel.radius + 1)
    weights = weights_of(kernel, places[:, None], pixels, size)
    return f.sum(f.take(x, pixels.clip(0, size - 1), axis) * weights.reshape(*pixels.shape, *later), axis + 1)


def aspect_crop(image: Shape, target: Shape) -> tuple[slice, ...]:
    """The rows and columns of the largest middle part that has the aspect ratio of `target`."""
    kept = (max(min(image[n], image[1 - n] * target[n] // target[1 - n]), 1) for n in (0, 1))
    return tuple(slice((size - n) // 2, (size + n) // 2) for size, n in zip(image, kept, strict=True))


def aspect_padding(image: Shape, target: Shape) -> list[tuple[int, int]]:
    """The rows and columns that bring an image to the aspect ratio of `target`."""
    return [(max(image[1 - n] * target[n] // target[1 - n] - image[n], 0) // 2,) * 2 for n in (0, 1)]


def _taps(size: int, count: int, interpolation: str) -> tuple[Array, Array]:
    """For each new pixel, the few old ones that it is made of, and their weights."""
    step = size / count
    centres = centres_of(count, step)
    radius = math.ceil((step + 1) / 2 if interpolation == "area" else KERNELS[interpolation].radius)
    pixels = np.floor(centres).astype(np.int64) + np.arange(1 - radius, radius + 1)
    if interpolation == "area":
        kernel = Kernel((step + 1) / 2, lambda x: np.minimum((step + 1) / 2 - x, min(step, 1)))
    else:
        kernel = KERNELS[interpolation]
    if interpolation == "bicubic":
        centres = np.round(centres * 1024) / 1024  # TensorFlow reads these weights from a table
    return pixels.clip(0, size - 1), weights_of(kernel, centres, pixels, size)


def resize_array(image: Array, size: Shape, interpolation: str = "bilinear") -> Array:
    """(..., height, width, channels) in another size, as float32, with the numbers of `tf.image.resize`."""
    for axis, count in zip((-3, -2), size, strict=True):
        if interpolation == "nearest":
            places = (np.arange(count, dtype=np.float32) + 0.5) * np.float32(image.shape[axis] / count)
            image = image.take(places.astype(np.int64), axis, mode="clip")
        else:
            pixels, weights = _taps(image.shape[axis], count, interpolation)
            shape = (count, *(1,) * (-1 - axis))
            terms = (image.take(at, axis) * part.reshape(shape) for at, part in zip(pixels.T, weights.T, strict=True))
            image = sum(terms, next(terms))
    return np.asarray(image, np.float32)
