"""Colour spaces."""

from typing import Any

import numpy as np

from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph.dtypes import INT
from ggnet.graph.image.pictures import Pictures
from ggnet.graph.tensor import Tensor, exact

__all__ = ["hsv_to_rgb", "rgb_to_grayscale", "rgb_to_hsv"]


def _planes(call: Pictures) -> list[Tensor]:
    if call.x.shape[-1] != 3:
        raise ShapeError(f"{call.owner} takes images with 3 channels, got the shape {call.given.shape}.")
    return f.unstack(call.x, -1)


def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    """The luminance of RGB `images`, as one channel. Grey ones stay as they are. `data_format` is as in `resize`."""
    call = Pictures("rgb_to_grayscale", images, data_format)
    if call.x.shape[-1] == 1:
        return call.given
    red, green, blue = _planes(call)
    grey = call.restored((0.2989 * red + 0.587 * green + 0.114 * blue)[..., None])
    return f.cast(grey, INT) if exact(call.given).dtype == INT else grey


def rgb_to_hsv(images: Any, data_format: str | None = None) -> Tensor:
    """RGB `images` as hue and saturation from 0 to 1, and the value in their own range.

    `data_format` is as in `resize`.
    """
    call = Pictures("rgb_to_hsv", images, data_format)
    red, green, blue = (x * (f.abs(x) >= np.finfo(np.float32).eps) for x in _planes(call))
    value = f.maximum(f.maximum(red, green), blue)
    spread = value - f.minimum(f.minimum(red, green), blue)
    saturation = spread / f.where(value > 0, value, 1.0) * (value > 0)
    sixth = 1 / (6 * f.where(spread > 0, spread, 1.0))
    hue = f.where(value > green, (red - green) * sixth + 4 / 6, (blue - red) * sixth + 2 / 6)
    hue = f.where(value > red, hue, (green - blue) * sixth) * (spread > 0)
    return call.restored(f.stack([hue + (hue < 0), saturation, value], -1))


def hsv_to_rgb(images: Any, data_format: str | None = None) -> Tensor:
    """HSV `images` as RGB, the inverse of `rgb_to_hsv`. `data_format` is as in `resize`."""
    call = Pictures("hsv_to_rgb", images, data_format)
    hue, saturation, value = _planes(call)
    sector = 6 * (hue - f.floor(hue))
    shares = f.abs(sector - 3) - 1, 2 - f.abs(sector - 2), 2 - f.abs(sector - 4)
    return call.restored(f.stack([value * (1 - saturation * (1 - f.clip(x, 0, 1))) for x in shares], -1))
