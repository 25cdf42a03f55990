"""Layers that spread an image's values over their range."""

import math
from typing import Annotated

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Number
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.dtypes import EXACT
from ggnet.graph.image.warping import Sampling, grid_of, sampled
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.images.augmentation import BYTES, Batch, ImageLayer, ValueRange, rescaled
from ggnet.layers.spatial import DataFormat


def _histograms(levels: Tensor, axes: Shape, bins: int) -> Tensor:
    """How often each level occurs along these axes. The bins are a new last axis."""
    shape = [1 if axis in axes else size for axis, size in enumerate(levels.shape)]
    if (count := math.prod(shape)) * bins > EXACT and not trace.current().is_dry:
        raise ShapeError(
            f"That is {count:,} histograms of {bins} bins, and {EXACT:,} bins is the limit. Use fewer images."
        )
    places = levels + bins * f.reshape(f.arange(count, dtype="float32"), shape)
    counts = p.scatter_add(f.ones((levels.size, 1)), f.reshape(places, -1), count * bins)
    return f.squeeze(f.reshape(counts, (*shape, bins)), axes)


def _levels(x: Tensor, bins: int) -> Tensor:
    return f.floor(f.clip(x * ((bins - 1) / 255), 0, bins - 1))


class AutoContrast(ImageLayer):
    """Stretches each channel of each image to fill `value_range`, in training and outside it.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        x, (bottom, top) = batch.images, self.value_range
        low = f.min(x, (1, 2), True)
        spread = f.max(x, (1, 2), True) - low
        stretched = (x - low) * ((top - bottom) / (spread + (is_flat := f.logical_not(spread)))) + bottom
        return batch._replace(images=f.where(is_flat, x, f.clip(stretched, bottom, top)))


class Equalization(ImageLayer):
    """In training, flattens each channel's histogram. As in Keras, that is the histogram of the whole batch.

    Under MPI, it sees only the rows of its own rank.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    bins: Annotated[int, checks.integer(1, 2**16)] = 256
    """The number of bins of the histogram."""
    data_format: DataFormat = None

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        if not training:
            return batch
        levels = _levels(rescaled(batch.images, self.value_range, BYTES), self.bins)
        totals = f.cumsum(_histograms(levels, (0, 1, 2), self.bins), 1)
        totals = f.relu(totals - f.min(f.where(totals, totals, totals[:, -1:]), 1, True))
        most = f.maximum(totals[:, -1:], 1)
        # Rounded by the remainder, which is exact on every device. A half goes to the even neighbour.
        table = f.floor_divide(510 * totals + most, 2 * most)
        table -= f.equal(2 * most * table, 510 * totals + most) * f.mod(table, 2)
        places = f.reshape(levels + self.bins * f.arange(levels.shape[3]), -1)
        y = rescaled(f.reshape(p.gather(f.reshape(table, (-1, 1)), places), levels.shape), BYTES, self.value_range)
        return batch._replace(images=f.where(totals[:, -1], y, batch.images))


class ContrastLimitedAdaptiveHistogramEqualization(ImageLayer):
    """Flattens the histogram of each tile of an image, and blends between tiles, in training and outside it.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    clip_limit: Number = 4.0
    """No bin counts more than this times the mean; the excess is spread over all. 0 or less is no limit."""
    tile_grid_size: Annotated[Shape, checks.per_axis(2, checks.integer(1, 2**10))] = (8, 8)
    """The number of tiles: one for both ways, or (down, across)."""
    data_format: DataFormat = None

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        levels = tiles = _levels(rescaled(batch.images, self.value_range, BYTES), 256)
        (count, height, width, channels), (down, across) = levels.shape, self.tile_grid_size
        tall, wide = math.ceil(height / down), math.ceil(width / across)
        for axis, size, padded in ((1, height, tall * down), (2, width, wide * across)):
            tiles = f.take(tiles, np.pad(np.arange(size), (0, padded - size), "symmetric"), axis)
        counts = _histograms(f.reshape(tiles, (count, down, tall, across, wide, channels)), (2, 4), 256)
        if self.clip_limit > 0:
            kept = f.minimum(counts, self.clip_limit * tall * wide / 256)
            counts = kept + f.mean(counts - kept, -1, True)
        totals = f.cumsum(counts, -1)
        tables = f.clip(f.divide_no_nan(255 * (totals - totals[..., :1]), tall * wide - totals[..., :1]), *BYTES)
        rows, columns = grid_of(levels.shape)
        places = rows[..., None] / tall - 0.5, columns[..., None] / wide - 0.5, levels + 256 * f.arange(channels)
        y = sampled(f.reshape(tables, (count, down, across, -1, 1)), places, Sampling("bilinear"))
        return batch._replace(images=rescaled(y[..., 0], BYTES, self.value_range))
