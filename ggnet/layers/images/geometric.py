"""Augmentations that move pixels."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Fraction, Number, Seed
from ggnet.graph import functions as f
from ggnet.graph.draws import Draws
from ggnet.graph.image import warping
from ggnet.graph.image.warping import Sampling, sampled_along
from ggnet.graph.tensor import Tensor
from ggnet.layers.images.augmentation import (
    BYTES,
    Augmentation,
    Batch,
    FillMode,
    Interpolation,
    Signed,
    Unsigned,
    ValueRange,
    span,
)
from ggnet.layers.spatial import DataFormat

_FLIPPED_AXES = {"horizontal": (2,), "vertical": (1,), "horizontal_and_vertical": (1, 2)}


def _kept(check: checks.Check) -> checks.Check:
    """The value stays as it was given, since Keras does not take every pair back."""
    return lambda value: check(value) and checks.one_or_many(checks.number())(value)


class RandomFlip(Augmentation):
    """In training, flips each image with a chance of one half.

    Like all random image layers, it also acts when it is called on arrays, unless you pass `training=False`. In a dict,
    "segmentation_masks" move with their "images".

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same

    Example:
        >>> images = np.arange(4.0).reshape(1, 2, 2, 1)
        >>> np.array_equal(L.RandomFlip("horizontal")(images, training=False), images)
        True
    """

    mode: Annotated[str, checks.one_of(*_FLIPPED_AXES)] = "horizontal_and_vertical"
    """"horizontal", "vertical" or "horizontal_and_vertical". As in Keras, the last flips both ways or neither; for four
    outcomes, use one layer for each way."""
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        return batch.moved(lambda x, _: f.flip(x, _FLIPPED_AXES[self.mode])).where(batch.each(draws) < 0.5, batch)


class Warp(Augmentation):
    """The base of those that read between the pixels."""

    interpolation: str
    """"bilinear" or "nearest". Segmentation masks always move by the nearest pixel."""
    fill_mode: str
    """What lies beyond the edges: "reflect", "mirror" (which does not repeat the edge), "wrap", "nearest" or
    "constant"."""
    fill_value: float
    """The value beyond the edges, where they are filled with a constant."""

    def _sampling(self, interpolation: str) -> Sampling:
        return Sampling(interpolation, self.fill_mode, self.fill_value)

    def _projected(self, batch: Batch, matrix: Sequence[Any]) -> Batch:
        return batch.moved(lambda x, method: warping.projected(x, matrix, self._sampling(method)), self.interpolation)

    def _along_axes(self, batch: Batch, rows: Tensor, columns: Tensor) -> Batch:
        """From the places of each image's rows, as (batch, height), and of its columns."""

        def move(x: Tensor, interpolation: str) -> Tensor:
            how = self._sampling(interpolation)
            return sampled_along(sampled_along(x, 1, rows, how), 2, columns, how)

        return batch.moved(move, self.interpolation)


class RandomRotation(Warp):
    """In training, turns each image about its centre by a random angle.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Signed
    """The range of the angle, in full turns: a pair, or f for (-f, f)."""
    fill_mode: FillMode = "reflect"
    interpolation: Interpolation = "bilinear"
    seed: Seed = None
    fill_value: Number = 0.0
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        angle, (y, x) = 2 * math.pi * batch.each(draws, self.factor), ((n - 1) / 2 for n in batch.images.shape[1:3])
        cos, sin = f.cos(angle), f.sin(angle)
        return self._projected(batch, [cos, -sin, x - x * cos + y * sin, sin, cos, y - x * sin - y * cos])


class RandomZoom(Warp):
    """In training, zooms each image about its centre: out for a positive factor, and in for a negative one.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    height_factor: Signed
    """The range of the zoom, where 0.2 shows 20% more rows: a pair, or f for (-f, f)."""
    width_factor: Annotated[Any, checks.optional(span(-1, 1))] = None
    """The same for the columns. None keeps the proportions."""
    fill_mode: FillMode = "reflect"
    interpolation: Interpolation = "bilinear"
    seed: Seed = None
    fill_value: Number = 0.0
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        count, height, width, _ = batch.images.shape
        down = 1 + draws.uniform((count, 1), *self.height_factor)
        across = down if self.width_factor is None else 1 + draws.uniform((count, 1), *self.width_factor)
        rows, columns = (z * f.arange(n) + (n - 1) / 2 * (1 - z) for z, n in ((down, height), (across, width)))
        return self._along_axes(batch, rows, columns)


class RandomTranslation(Warp):
    """In training, shifts each image: down and to the right for positive factors.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    height_factor: Signed
    """The range of the shift, as a fraction of the height: a pair, or f for (-f, f)."""
    width_factor: Signed
    """The same for the width."""
    fill_mode: FillMode = "reflect"
    interpolation: Interpolation = "bilinear"
    seed: Seed = None
    fill_value: Number = 0.0
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        count, height, width, _ = batch.images.shape
        axes = (height, self.height_factor), (width, self.width_factor)
        rows, columns = (f.arange(size) - size * draws.uniform((count, 1), *factor) for size, factor in axes)
        return self._along_axes(batch, rows, columns)


class RandomShear(Warp):
    """In training, slants each image, with slopes within the factors and a random sign.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    x_factor: Annotated[Any, _kept(span(0, 1))] = 0.0
    """The range of the slope by which rows slide sideways: a pair, or f for (-f, f)."""
    y_factor: Annotated[Any, _kept(span(0, 1))] = 0.0
    """The same for the columns, which slide up or down."""
    interpolation: Interpolation = "bilinear"
    fill_mode: FillMode = "reflect"
    fill_value: Number = 0.0
    data_format: DataFormat = None
    seed: Seed = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        sign = f.sign(0.5 - batch.each(draws))
        down, across = (sign * batch.each(draws, span(-1, 1)(factor)) for factor in (self.y_factor, self.x_factor))
        return self._projected(batch, [1.0, across, 0.0, down, 1.0, 0.0])


class RandomPerspective(Warp):
    """In training, changes the perspective of some images, by moving their corners.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Unsigned = 1.0
    """The range that an image's chance is drawn from: a pair, or f for (0, f). So 1 changes half of the images, and (1,
    1) all."""
    scale: Fraction = 1.0
    """From 0 to 1. A corner moves by up to half of this times its coordinates."""
    interpolation: Interpolation = "bilinear"
    fill_value: Number = 0.0
    seed: Seed = None
    data_format: DataFormat = None
    fill_mode = "constant"

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        (count, height, width, _), chosen = batch.images.shape, batch.chosen(draws, self.factor)
        # Corners that fell together would determine no perspective.
        right, bottom = max(width - 1, 1), max(height - 1, 1)
        start = f.convert_to_tensor([[[0.0, 0], [right, 0], [0, bottom], [right, bottom]]])
        end = start + start * draws.uniform((count, 4, 2), -self.scale / 2, self.scale / 2)
        return self._projected(batch, warping.homography(start, end)).where(chosen, batch)


class RandomElasticTransform(Warp):
    """In training, moves the pixels of some images by smooth noise.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Unsigned = 1.0
    """The range that an image's chance is drawn from: a pair, or f for (0, f). So 1 changes half of the images, and (1,
    1) all."""
    scale: Unsigned = 1.0
    """The range of the noise's strength, of which a batch draws one: a pair, or f for (0, f)."""
    interpolation: Interpolation = "bilinear"
    fill_mode: FillMode = "reflect"
    fill_value: Number = 0.0
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        if not (self.factor[1] and self.scale[1]):
            return batch
        shape, chosen, strength = batch.images.shape, batch.chosen(draws, self.factor), draws.uniform((), *self.scale)
        alpha, sigma, strength = 0.1 * max(shape[1:3]), 0.05 * min(shape[1:3]), f.maximum(strength, 1e-6)
        places = warping.elastic_places(shape, alpha * strength, sigma * strength, sigma * self.scale[1], draws)
        moved = batch.moved(lambda x, method: warping.sampled(x, places, self._sampling(method)), self.interpolation)
        moved = moved.where(chosen, batch)
        return moved._replace(images=f.clip(moved.images, *self.value_range))
