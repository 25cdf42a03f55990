"""Augmentations that put something else into an image: noise, or another image of the batch."""

from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Positive, Seed
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.draws import Draws
from ggnet.graph.image.warping import grid_of
from ggnet.graph.library import sampling
from ggnet.graph.library.ordering import argsort
from ggnet.graph.tensor import Tensor
from ggnet.layers.images.augmentation import BYTES, Augmentation, Batch, Unsigned, ValueRange
from ggnet.layers.spatial import DataFormat


def _boxes(batch: Batch, draws: Draws, wide: Tensor, tall: Tensor) -> Tensor:
    """1 inside a box at a random place in each image. Its sides are these fractions, as (batch,), of the image's."""

    def inside(places: Tensor, fraction: Tensor) -> Tensor:
        length = f.reshape(fraction, (-1, 1, 1)) * places.size
        start = draws.unit(length.shape) * (places.size - length)
        return f.multiply(places >= start, places < start + length)

    rows, columns = grid_of(batch.images.shape)
    return f.expand_dims(inside(columns, wide) * inside(rows, tall), -1)


def _shuffled(batch: Batch, draws: Draws) -> Tensor:
    return argsort(draws.unit(batch.images.shape[:1]))


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    if x.shape[:1] != order.shape:
        raise ShapeError(f"There must be a label for each of the {order.size} images, got the shape {x.shape}.")
    return f.reshape(p.gather(f.reshape(x, (order.size, -1)), order), x.shape)


def _blended(x: Tensor | None, order: Tensor, own: Tensor) -> Any:
    """Each row has the share `own`, and the row that `order` names has the rest."""
    if x is None:
        return None
    other, own = _reordered(x, order), f.reshape(own, (-1, *[1] * (x.ndim - 1)))
    return own * x + (1 - own) * other


class MixUp(Augmentation):
    """In training, blends each image and its label with others of the batch. Give it one-hot labels.

    Under MPI, it sees only the rows of its own rank.

    Shapes:
        input: (batch, height, width, channels), or a dict of such "images" and of "labels" (batch, classes)
        output: the same

    Example:
        >>> mixed = L.MixUp()({"images": np.ones((2, 4, 4, 3)), "labels": np.eye(2)})
        >>> mixed["labels"].sum(1).round(3).tolist()
        [1.0, 1.0]
    """

    alpha: Positive = 0.2
    """An image's own share is drawn from Beta(alpha, alpha). A small one keeps most shares near 0 or 1."""
    data_format: DataFormat = None
    seed: Seed = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        order = _shuffled(batch, draws)
        own = sampling.beta(draws, order.shape, self.alpha, self.alpha)
        return Batch(*(_blended(x, order, own) for x in batch))


class CutMix(Augmentation):
    """In training, fills a box in each image from another of the batch, and blends their labels by area.

    Give it one-hot labels. Under MPI, it sees only the rows of its own rank.

    Shapes:
        input: (batch, height, width, channels), or a dict of such "images" and of "labels" (batch, classes)
        output: the same
    """

    factor: Unsigned = 1.0
    """The areas are from Beta(alpha, alpha), with an alpha from this range: a pair, or f for (0, f)."""
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        alpha = draws.uniform((), *self.factor) + 1e-6
        own = sampling.beta(draws, batch.images.shape[:1], alpha, alpha)
        side = f.sqrt(f.relu(1 - own))
        boxes, order = _boxes(batch, draws, side, side), _shuffled(batch, draws)
        mixed = batch.moved(lambda x, _: _reordered(x, order)).where(boxes, batch)
        return mixed._replace(labels=_blended(batch.labels, order, own))


class RandomErasing(Augmentation):
    """In training, fills a box at a random place in some images.

    Shapes:
        input: (batch, height, width, channels), one such image, or a dict with "images"
        output: the same
    """

    factor: Unsigned = 1.0
    """The range that an image's chance is drawn from: a pair, or f for (0, f). So 1 changes half of the images, and (1,
    1) all."""
    scale: Unsigned = (0.02, 0.33)
    """The range of the box's share of the area: a pair, or f for (0, f)."""
    fill_value: Annotated[Any, checks.optional(checks.one_or_many(checks.number()))] = None
    """A number, one for each channel, or None for noise."""
    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        x, fill = batch.images, self.fill_value
        if isinstance(fill, tuple) and len(fill) != x.shape[3]:
            raise ShapeError(f"`fill_value` must be one number, or one for each of {x.shape[3]} channels, got {fill}.")
        sides = f.unstack(f.sqrt(draws.uniform((x.shape[0], 2), *self.scale)), 1)
        boxes = _boxes(batch, draws, *sides) * batch.chosen(draws, self.factor)
        fill = draws.normal(x.shape, 0.0, self.value_range[1]) if fill is None else fill
        return batch._replace(images=f.where(boxes, f.clip(fill, *self.value_range), x))
