"""The coarse ops of networks, each defined in simpler ones. Images are (batch, height, width, channels)."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.composites import composite
from ggnet.graph.primitives import Window
from ggnet.graph.shaping import require_room
from ggnet.graph.tensor import Array, Shape, Tensor, constant

Padding = Sequence[tuple[int, int]]
#: Stands for minus infinity, which would give NaN when multiplied by 0.
LOWEST = -3e38


def biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else f.add(y, bias)


@composite
def dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ kernel + bias` on the last axis of `x`."""
    y = biased(p.matmul(p.reshape(x, (x.size // x.shape[-1], x.shape[-1])), kernel), bias)
    return p.reshape(y, (*x.shape[:-1], kernel.shape[1]))


class Same(NamedTuple):
    """An axis's "same" padding that changes with its size, which a stream or an export may not know."""

    before: int
    after: int

    @property
    def is_by_size(self) -> bool:
        return True


def window_padding(mode: str, image: Shape, window: Window) -> Padding:
    """The cells before and after each axis. With "same", an odd one goes after."""
    if mode != "same":
        return [(extent - 1 if mode == "causal" else 0, 0) for extent in window.extent]
    return list(itertools.starmap(same_padding, zip(image, window.strides, window.extent, strict=True)))


def same_padding(size: int, stride: int, extent: int) -> tuple[int, int]:
    total = max(extent - (size % stride or stride), 0)
    pair = total // 2, total - total // 2
    return Same(*pair) if stride > 1 and extent > 1 else pair


def patches_of(x: Tensor, window: Window, padding: Padding, fill: float = 0) -> Tensor:
    return p.windows(f.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill), window)


@composite
def patches(x: Tensor, window: Window, padding: Padding) -> Tensor:
    return patches_of(x, window, padding)


@composite
def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor:
    """The kernel is (height, width, channels / groups, filters)."""
    return by_patches(x, kernel, bias, window, padding)


def by_patches(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor:
    patches = patches_of(x, window, padding)
    *_, depth, filters = kernel.shape
    groups, taps = x.shape[-1] // depth, math.prod(window.size)
    if groups == 1:
        # Not `dense`: the patches are never stored, so even a quantized kernel is quicker in float32.
        y = biased(f.reshape(patches, (-1, taps * depth)) @ f.reshape(kernel, (-1, filters)), bias)
        return f.reshape(y, (*patches.shape[:3], filters))
    rows = f.transpose(f.reshape(patches, (-1, taps, groups, depth)), (2, 0, 1, 3))
    kernels = f.swapaxes(f.reshape(kernel, (taps * depth, groups, -1)), 0, 1)
    y = f.swapaxes(f.matmul(f.reshape(rows, (groups, -1, taps * depth)), kernels), 0, 1)
    return biased(f.reshape(y, (*patches.shape[:3], filters)), bias)


@composite
def convolve_depthwise(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, padding: Padding) -> Tensor:
    """The kernel is (height, width, channels, multiplier)."""
    patches = patches_of(x, window, padding)
    y = f.sum(f.expand_dims(patches, -1) * kernel, (3, 4))
    return biased(f.reshape(y, (*patches.shape[:3], -1)), bias)


@composite
def convolve_transposed(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, crop: Padding) -> Tensor:
    """The kernel is (height, width, filters, channels). A negative `crop` adds zeros."""
    batch, *image, channels = x.shape
    filters = kernel.shape[2]
    patches = p.matmul(f.reshape(x, (-1, channels)), f.transpose(f.reshape(kernel, (-1, channels))))
    return biased(folded(f.reshape(patches, (batch, *image, *window.size, filters)), window, crop), bias)


def folded(patches: Tensor, window: Window, crop: Padding) -> Tensor:
    batch, *image = patches.shape[:3]
    whole = [(n - 1) * stride + extent for n, stride, extent in zip(image, window.strides, window.extent, strict=True)]
    return cropped(p.fold(patches, (batch, *whole, patches.shape[5]), window), crop)


def cropped(y: Tensor, crop: Padding) -> Tensor:
    y = f.pad(y, [(0, 0), *[(max(-before, 0), max(-after, 0)) for before, after in crop], (0, 0)])
    rows, columns = (slice(max(before, 0), -after if after > 0 else None) for before, after in crop)
    return f.get_item(y, (slice(None), rows, columns))


@composite
def max_pool(x: Tensor, window: Window, padding: Padding) -> Tensor:
    """The gradient goes to the first maximum of each window."""
    patches = patches_of(x, window, padding, -math.inf)
    taps = f.reshape(patches, (*patches.shape[:3], -1, x.shape[-1]))
    chosen = f.equal(f.argmax(taps, 3, keepdims=True), np.arange(taps.shape[3])[:, None])
    carrier = f.sum(p.unary("finite", taps) * chosen, 3)
    return f.add(f.stop_gradient(f.max(taps, 3)), carrier - f.stop_gradient(carrier))


@composite
def average_pool(x: Tensor, window: Window, padding: Padding) -> Tensor:
    return f.multiply(f.sum(patches_of(x, window, padding), (3, 4)), cell_shares(x, window, padding))


def cell_shares(x: Tensor, window: Window, padding: Padding) -> Array:
    """Of each cell in its window's average. Padding does not count."""

    def real_cells(axis: int) -> Array:
        length, size, (before, after) = x.shape[axis + 1], window.size[axis], padding[axis]
        starts = np.arange(-before, length + after - size + 1, window.strides[axis])
        return np.clip(starts + size, 0, length) - np.clip(starts, 0, length) if before or after else np.array([size])

    rows, columns = real_cells(0), real_cells(1)
    require_room([4, len(rows), len(columns)], "An average over padded windows")
    return np.asarray(1 / np.outer(rows, columns)[..., None])


@composite
def normalize_rows(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool) -> Tensor:
    """Layer normalisation over the last axis; RMS normalisation without `centre`."""
    if centre:
        x = x - f.mean(x, -1, True)
    y = x * f.rsqrt(f.mean(x * x, -1, True) + epsilon)
    return biased(y if scale is None else y * scale, offset)


@composite
def standardize(
    centred: Tensor, variance: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float
) -> Tensor:
    factor = f.rsqrt(variance + epsilon)
    return biased(centred * (factor if scale is None else factor * scale), offset)


@composite
def normalize_columns(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor]:
    """Batch normalisation of a matrix: the result, and (without gradients) each column's mean and biased variance."""

    def average(values: Tensor) -> Tensor:
        return f.mean(values, 0) if mask is None else f.divide(f.sum(values * mask, 0), f.sum(mask, 0) + 1e-7)

    mean = average(x)
    centred = x - mean
    variance = average(centred * centred)
    return [standardize(centred, variance, scale, offset, epsilon), f.stop_gradient(mean), f.stop_gradient(variance)]


@composite
def normalize_groups(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, groups: int) -> Tensor:
    """Of (batch, places, channels), over each row's places and each group of its channels."""
    grouped = f.swapaxes(f.reshape(x, (*x.shape[:2], groups, -1)), 1, 2)
    y = normalize_rows(f.reshape(grouped, (x.shape[0] * groups, -1)), None, None, epsilon, True)
    y = f.reshape(f.swapaxes(f.reshape(y, grouped.shape), 1, 2), x.shape)
    return biased(y if scale is None else y * scale, offset)


@composite
def sparse_crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss of each row. A label out of range gives 0."""
    shifted, chosen = logits - f.stop_gradient(f.max(logits, -1, True)), f.one_hot(labels, logits.shape[-1])
    # A class may be ruled out with a logit of minus infinity.
    return f.subtract(
        f.log(f.sum(f.exp(shifted), -1)) * f.sum(chosen, -1), f.sum(p.unary("finite", shifted) * chosen, -1)
    )


@composite
def sum_of_squares(x: Tensor) -> Tensor:
    return f.sum(x * x)


@composite
def adam(
    weight: Tensor, g: Tensor, m: Tensor, v: Tensor, rate: Tensor, beta_1: float, beta_2: float, epsilon: float
) -> list[Tensor]:
    """The new weight and moments. `rate` includes the bias correction."""
    m, v = adam_moments(g, m, v, beta_1, beta_2)
    return [weight - m * rate / (f.sqrt(v) + epsilon), m, v]


@composite
def committed(go: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`new` if the number `go` is 1, and `old` if it is 0. Both must be finite."""
    return f.add(new * go, old * (1 - go))


def adam_moments(g: Tensor, m: Tensor, v: Tensor, beta_1: float, beta_2: float) -> tuple[Tensor, Tensor]:
    return m + (g - m) * (1 - beta_1), v + (g * g - v) * (1 - beta_2)


@composite
def attention_weights(scores: Tensor, scale: float, allowed: Tensor | None) -> Tensor:
    """The softmax of the scaled scores over the allowed keys; zeros where no key is allowed."""
    if allowed is None:
        return f.softmax(scores * scale)
    allowed = f.stop_gradient(allowed)
    return f.multiply(f.softmax(scores * (allowed * scale) + (1 - allowed) * LOWEST), allowed)


def attention_scores(q: Tensor, k: Tensor, scale: float, masks: list[Tensor], places: Tensor | None) -> Tensor:
    """The `masks` broadcast to (batch, heads, queries, keys). With `places`, a query sees no key beyond its own."""
    if places is not None:
        masks = [*masks, f.greater_equal(places[:, None], np.arange(k.shape[2]))]
    allowed = functools.reduce(f.multiply, masks) if masks else None
    return attention_weights(f.matmul(q, f.swapaxes(k, 2, 3)), scale, allowed)


@composite
def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, masks: list[Tensor], places: Tensor | None, dropout: Tensor | None
) -> Tensor:
    """Attention on (batch, heads, time, width), as one node so that a backend need not store the scores."""
    scores = attention_scores(q, k, scale, masks, places)
    return f.matmul(scores if dropout is None else scores * dropout, v)


def rotations(first: int, length: int, frequencies: Array) -> Array:
    """The cosines and sines for `length` positions from `first` on. Far positions need float64 angles."""
    angles = np.outer(np.arange(first, first + length), frequencies)
    return np.array([np.cos(angles), np.sin(angles)])


def turns(length: int, frequencies: Array) -> Tensor:
    """The `rotations` from position 0, as a constant that tells an export how to go on."""
    return constant(rotations(0, length, frequencies)).on((), frequencies=frequencies)


def rotate_positions(x: Tensor, rotations: Tensor | Array) -> Tensor:
    """Rotary embedding of (batch, heads, time, width): feature i pairs with i + width / 2."""
    (first, second), (cos, sin) = f.split(x, 2, -1), f.unstack(rotations)
    return f.concatenate([first * cos - second * sin, first * sin + second * cos], -1)
