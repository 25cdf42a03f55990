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
    """In training, adds a random amount to each image, and clips the result to `value_range`.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Signed
    """The range of the amount, as a fraction of `value_range`: a pair, or f for (-f, f)."""
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        low, high = self.value_range
        return f.clip(x + batch.each(draws, self.factor) * (high - low), low, high)


class RandomContrast(Recolouring):
    """In training, scales each channel of each image about its mean, and clips the result to `value_range`.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Unsigned
    """A pair (a, b) scales by `1 - a` to `1 + b`. As in Keras, one number f stands for (0, f), and so only raises the
    contrast."""
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        mean, scale = f.mean(x, (1, 2), True), batch.each(draws, (1 - self.factor[0], 1 + self.factor[1]))
        return f.clip((x - mean) * scale + mean, *self.value_range)


class RandomGrayscale(Recolouring):
    """In training, turns some images grey. They keep their channels.

    Shapes:
        input: (batch, height, width, 1 or 3), one such image, or a dict with "images"
        output: the same
    """

    factor: Fraction = 0.5
    """The chance for each image."""
    data_format: DataFormat = None
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        return f.where(batch.each(draws) < self.factor, rgb_to_grayscale(x), x)


class RandomInvert(Recolouring):
    """In training, subtracts some images from the top of `value_range`.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Unsigned = 1.0
    """The range that an image's chance is drawn from: a pair, or f for (0, f). So 1 changes half of the images, and (1,
    1) all."""
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    seed: Seed = None
    data_format: DataFormat = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        return f.where(batch.chosen(draws, self.factor), self.value_range[1] - x, x)


class Adjustment(Recolouring):
    """The base of those that take the same arguments."""

    factor: Unsigned
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    data_format: DataFormat = None
    seed: Seed = None


class RandomHue(Adjustment):
    """In training, turns each image's hue either way.

    Args:
        factor: The range of the turn, as a fraction of half the colour wheel: a pair, or f for (0, f).

    Shapes:
        input: (batch, height, width, 3), one such image, or a dict with "images"
        output: the same
    """

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        turn = f.sign(0.5 - batch.each(draws)) * batch.each(draws, self.factor) / 2
        hsv = rgb_to_hsv(rescaled(x, self.value_range, (0, 1))) + turn * np.eye(3)[0]
        return rescaled(f.clip(hsv_to_rgb(hsv), 0, 1), (0, 1), self.value_range)


class RandomSaturation(Adjustment):
    """In training, scales each image's saturation.

    Shapes:
        input: (batch, height, width, 3), one such image, or a dict with "images"
        output: the same
    """

    factor: Signed
    """The range of a number for which 0 gives grey, 0.5 changes nothing and more saturates: a pair, or f for (-f,
    f)."""

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        amount, (hue, saturation, value) = batch.each(draws, self.factor), f.split(rgb_to_hsv(x), 3, 3)
        saturation = f.clip(saturation * (amount / (1 - amount + 1e-7)), *self.value_range)
        return hsv_to_rgb(f.concatenate([hue, saturation, value], 3))


class RandomColorDegeneration(Adjustment):
    """In training, blends each image with its grey version.

    Shapes:
        input: (batch, height, width, 1 or 3), one such image, or a dict with "images"
        output: the same
    """

    factor: Signed
    """The range of the grey version's share: a pair, or f for (-f, f)."""

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        grey = rgb_to_grayscale(x)
        return f.clip(x + batch.each(draws, self.factor) * (grey - x), *self.value_range)


class RandomSharpness(Adjustment):
    """In training, blurs or sharpens each image.

    Args:
        factor: The range of a number for which 0 blurs, 0.5 changes nothing and 1 sharpens: a pair, or f for (0, f).

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        smooth = filtered(x, np.pad([[5.0]], 1, constant_values=1) / 13)
        return f.clip(x + (1 - 2 * batch.each(draws, self.factor)) * (smooth - x), *self.value_range)


def _bits(value: Any) -> Shape:
    return tuple(map(int, span(1, 8)(checks.one_or_many(checks.integer(1, 8))(value))))


class RandomPosterization(Adjustment):
    """In training, coarsens each image's colours, by keeping only the first of 8 bits in each value.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Annotated[Any, _bits]
    """The bits to keep: a pair (a, b) draws from a to `b - 1`, or is exactly a if they are equal. One number n stands
    for (1, n)."""

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        (low, high), shape = self.factor, (x.shape[0], 1, 1, 1)
        bits = low + draws.below(shape, high - low) if low < high else low
        # From tables, since a device's powers and quotients are not exact.
        step, share = (f.take(2.0 ** (sign * np.arange(8, -1, -1)), bits) for sign in (1, -1))
        levels = f.clip(rescaled(x, self.value_range, BYTES), *BYTES)
        return rescaled(f.floor(levels * share) * step, BYTES, self.value_range)


class Solarization(Recolouring):
    """In training, brightens each image, and inverts the values from a threshold on.

    As in Keras, only the upper end of each factor is a fraction of `value_range`. The lower end counts in 255ths of it.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    addition_factor: Unsigned = 0.0
    """The range of what is added: a pair, or f for (0, f)."""
    threshold_factor: Unsigned = 0.0
    """The range of the threshold: a pair, or f for (0, f). With 0, all values are inverted."""
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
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
    """In training, blurs some images.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Unsigned = 1.0
    """The range that an image's chance is drawn from: a pair, or f for (0, f). So 1 changes half of the images, and (1,
    1) all."""
    kernel_size: Annotated[Any, checks.per_axis(2, _odd)] = 3
    """The size of the filter: an odd number, or (across, down)."""
    sigma: Unsigned = 1.0
    """The range of the widths across and down, in pixels, which a batch draws once: a pair, or f for (0, f)."""
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    data_format: DataFormat = None
    seed: Seed = None

    def _recoloured(self, x: Tensor, batch: Batch, draws: Draws) -> Tensor:
        chosen, sigmas = batch.chosen(draws, self.factor), draws.uniform((2,), *self.sigma) + 1e-6
        return f.clip(f.where(chosen, gaussian_blur(x, self.kernel_size, sigmas), x), *self.value_range)
