"""Filters that work on each channel of an image by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.image.pictures import Pictures
from ggnet.graph.primitives import Window, as_float
from ggnet.graph.tensor import Shape, Tensor, as_tensor

__all__ = ["gaussian_blur", "sobel_edges", "ssim"]


def filtered(x: Tensor, kernel: Any, padding: str = "same") -> Tensor:
    """A batch under a kernel of (height, width)."""
    kernel = as_tensor(kernel)
    window = Window(kernel.shape, (1, 1))
    kernel = f.broadcast_to(kernel[..., None, None], (*kernel.shape, x.shape[-1], 1))
    return nn.convolve_depthwise(x, kernel, None, window, nn.window_padding(padding, x.shape[1:3], window))


def bell(size: int, sigma: Any, reach: Any = None) -> Tensor:
    """`size` weights that add up to 1. Those beyond `reach` from the middle are 0."""
    places = f.arange(size, dtype="float32") - (size - 1) / 2
    weights = f.exp(-0.5 * f.square(places / sigma))
    weights = weights if reach is None else weights * (f.abs(places) <= reach)
    return f.divide(weights, f.sum(weights))


def blurred(x: Tensor, across: Tensor, down: Tensor, padding: str = "same") -> Tensor:
    return filtered(filtered(x, across[None], padding), down[:, None], padding)


def gaussian_blur(
    images: Any, kernel_size: int | Sequence[int] = (3, 3), sigma: Any = (1.0, 1.0), data_format: str | None = None
) -> Tensor:
    """Blurred images, as floats. Beyond their edges lie zeros.

    Args:
        images: One image of (height, width, channels), or a batch of them.
        kernel_size: The window in pixels: one number, or (across, down).
        sigma: The bell's standard deviation in pixels: one number, or (across, down).
        data_format: "channels_last", which None also means, or "channels_first".
    """
    call, sigmas = Pictures("gaussian_blur", images, data_format), as_float(as_tensor(sigma))
    sizes: Shape = call.checked("kernel_size", kernel_size, checks.per_axis(2, checks.count))
    if sigmas.shape not in ((), (2,)):
        raise ShapeError(f"gaussian_blur: `sigma` must be one number or two, got the shape {sigmas.shape}.")
    if not isinstance(sigma, Tensor) and "value" in sigmas.attrs:
        call.checked("sigma", sigmas.attrs["value"].tolist(), checks.one_or_many(checks.positive))
    across, down = map(bell, sizes, f.unstack(f.broadcast_to(sigmas, (2,))))
    return call.restored(blurred(call.x, across, down))


def sobel_edges(images: Any, data_format: str | None = None) -> Tensor:
    """The slopes of each channel of `images`, down and across, on a new last axis. `data_format` is as in `resize`."""
    call, down = Pictures("sobel_edges", images, data_format), np.outer([-1.0, 0, 1], [1, 2, 1])
    return f.stack([call.restored(filtered(call.x, kernel)) for kernel in (down, down.T)], -1)


def ssim(
    image1: Any,
    image2: Any,
    max_val: float = 1.0,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    data_format: str | None = None,
) -> Tensor:
    """The structural similarity of each pair of images, which is 1 for equal ones.

    Args:
        image1: One image of (height, width, channels), or a batch of them.
        image2: Of the same shape.
        max_val: The range of the values, such as 1 or 255.
        filter_size: The side of the Gaussian window, which must fit in the images.
        filter_sigma: Its standard deviation, in pixels.
        k1: Steadies the comparison of the means, where they are near 0.
        k2: Steadies that of the variances.
        data_format: "channels_last", which None also means, or "channels_first".

    Returns:
        (batch,), or a scalar for one pair.
    """
    call, other = (Pictures("ssim", images, data_format) for images in (image1, image2))
    if call.given.shape != other.given.shape:
        raise ShapeError(f"ssim compares images of one shape, got {call.given.shape} and {other.given.shape}.")
    size, sigma = call.checked("filter_size", filter_size, checks.count), filter_sigma
    weights, a, b = bell(size, call.checked("filter_sigma", sigma, checks.positive)), call.x, other.x
    mean_a, mean_b, squares, products = (blurred(x, weights, weights, "valid") for x in (a, b, a * a + b * b, a * b))
    both, each = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    c1, c2 = (k1 * max_val) ** 2, (k2 * max_val) ** 2
    scores = f.mean((2 * both + c1) / (each + c1) * (2 * (products - both) + c2) / (squares - each + c2), (1, 2, 3))
    return f.squeeze(scores, 0) if call.is_single else scores
