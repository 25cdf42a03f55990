"""Augmentations that change colours, and leave each pixel in its place."""

from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Fraction, Seed
from ggnet.graph import functions as f
from ggnet.graph.draws import Draws
from ggnet.graph.image.colours import hsv_to_rgb, rgb_to_grayscale, rgb_to_hsv
from ggnet.graph.image.filtering import filtered, gaussian_blur
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.images.augmentation import BYTES, Augmentation, Batch, Signed, Unsigned, ValueRange, rescaled, span
from ggnet.layers.spatial import DataFormat


class Recolouring(Augmentation):
    """The base of these."""

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        raise NotImplementedError

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        return batch._replace(images=self._recoloured(batch.images, batch, draws))


class RandomBrightness(Recolouring):
    """Adds a fraction of `value_range`, within `factor`, to each image."""

    factor: Signed
    value_range: ValueRange = BYTES
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        low, high = self.value_range
        return f.clip(x + batch.each(draws, self.factor) * (high - low), low, high)


class RandomContrast(Recolouring):
    """Scales each channel about its mean, by `1 - factor[0]` to `1 + factor[1]`. One number f stands for (0, f)."""

    factor: Unsigned
    value_range: ValueRange = BYTES
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        mean, scale = f.mean(x, (1, 2), True), batch.each(draws, (1 - self.factor[0], 1 + self.factor[1]))
        return f.clip((x - mean) * scale + mean, *self.value_range)


class RandomGrayscale(Recolouring):
    """Turns each image grey with the chance `factor`. It keeps its channels."""

    factor: Fraction = 0.5
    data_format: DataFormat = None
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        return f.where(batch.each(draws) < self.factor, rgb_to_grayscale(x), x)


class RandomInvert(Recolouring):
    """With a chance within `factor`, subtracts an image from the top of `value_range`."""

    factor: Unsigned = 1.0
    value_range: ValueRange = BYTES
    seed: Seed = None
    data_format: DataFormat = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        return f.where(batch.chosen(draws, self.factor), self.value_range[1] - x, x)


class Adjustment(Recolouring):
    """The base of those that take the same arguments."""

    factor: Unsigned
    value_range: ValueRange = BYTES
    data_format: DataFormat = None
    seed: Seed = None


class RandomHue(Adjustment):
    """Turns each image's hue either way, by a fraction of half the colour wheel within `factor`."""

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        turn = f.sign(0.5 - batch.each(draws)) * batch.each(draws, self.factor) / 2
        hsv = rgb_to_hsv(rescaled(x, self.value_range, (0, 1))) + turn * np.eye(3)[0]
        return rescaled(f.clip(hsv_to_rgb(hsv), 0, 1), (0, 1), self.value_range)


class RandomSaturation(Adjustment):
    """Scales each image's saturation, for a number within `factor`: 0 gives grey, and 0.5 changes nothing."""

    factor: Signed

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        amount, (hue, saturation, value) = batch.each(draws, self.factor), f.split(rgb_to_hsv(x), 3, 3)
        saturation = f.clip(saturation * (amount / (1 - amount + 1e-7)), *self.value_range)
        return hsv_to_rgb(f.concatenate([hue, saturation, value], 3))


class RandomColorDegeneration(Adjustment):
    """Blends each image with its grey version, by a fraction within `factor`."""

    factor: Signed

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        grey = rgb_to_grayscale(x)
        return f.clip(x + batch.each(draws, self.factor) * (grey - x), *self.value_range)


class RandomSharpness(Adjustment):
    """Blurs or sharpens each image, for a number within `factor`: 0 blurs, and 0.5 changes nothing."""

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        smooth = filtered(x, np.pad([[5.0]], 1, constant_values=1) / 13)
        return f.clip(x + (1 - 2 * batch.each(draws, self.factor)) * (smooth - x), *self.value_range)


def _bits(value: Any) -> Shape:
    return tuple(map(int, span(1, 8)(checks.one_or_many(checks.integer(1, 8))(value))))


class RandomPosterization(Adjustment):
    """Keeps the first of 8 bits in each value: from `factor[0]` to just below `factor[1]`, or exactly that if equal."""

    factor: Annotated[Any, _bits]

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        (low, high), shape = self.factor, (x.shape[0], 1, 1, 1)
        bits = low + draws.below(shape, high - low) if low < high else low
        # From tables, since a device's powers and quotients are not exact.
        step, share = (f.take(2.0 ** (sign * np.arange(8, -1, -1)), bits) for sign in (1, -1))
        levels = f.clip(rescaled(x, self.value_range, BYTES), *BYTES)
        return rescaled(f.floor(levels * share) * step, BYTES, self.value_range)


class Solarization(Recolouring):
    """Brightens each image, and inverts the values from a threshold on. The factors are fractions of `value_range`."""

    addition_factor: Unsigned = 0.0
    threshold_factor: Unsigned = 0.0
    value_range: ValueRange = BYTES
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        # Keras scales only the upper ends.
        added, limit = (batch.each(draws, (a, 255 * b)) for a, b in (self.addition_factor, self.threshold_factor))
        x = f.clip(rescaled(x, self.value_range, BYTES) + added, *BYTES)
        return rescaled(f.where(x < limit, x, 255 - x), BYTES, self.value_range)


def _odd(value: Any) -> int:
    if not (size := checks.count(value)) % 2:
        raise checks.Expected("an odd number, or two")
    return int(size)


class RandomGaussianBlur(Recolouring):
    """With a chance within `factor`, blurs an image. The widths across and down are within `sigma`, one for a batch."""

    factor: Unsigned = 1.0
    kernel_size: Annotated[Any, checks.per_axis(2, _odd)] = 3
    sigma: Unsigned = 1.0
    value_range: ValueRange = BYTES
    data_format: DataFormat = None
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        chosen, sigmas = batch.chosen(draws, self.factor), draws.uniform((2,), *self.sigma) + 1e-6
        return f.clip(f.where(chosen, gaussian_blur(x, self.kernel_size, sigmas), x), *self.value_range)
