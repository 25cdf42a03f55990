"""Layers that give images another size."""

from dataclasses import KW_ONLY
from typing import Annotated

from ggnet.base import checks
from ggnet.base.checks import Count, Flag, Number, Seed
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError
from ggnet.graph import functions as f
from ggnet.graph.draws import Draws
from ggnet.graph.image import sizing
from ggnet.graph.image.pictures import Pictures
from ggnet.graph.image.warping import Sampling, sampled_along
from ggnet.graph.resampling import aspect_crop
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.images.augmentation import Augmentation, Batch, ImageLayer
from ggnet.layers.spatial import DataFormat
from ggnet.layers.structure import title_of


def _fitted(batch: Batch, size: Shape) -> Batch:
    return batch.moved(lambda x, method: sizing.resize(x, size, method, crop_to_aspect_ratio=True), "bilinear")


def _cut(batch: Batch, top: int, left: int, size: Shape) -> Batch:
    return batch.moved(lambda x, _: x[:, top : top + size[0], left : left + size[1]])


class Resizing(ImageLayer):
    """Stretches images to a size, or first crops or pads them to its aspect ratio, in training and outside it.

    Integers are rounded back to integers, as int32.

    Shapes:
        input: (batch, rows, columns, channels), one such image, or a dict with "images"
        output: the same, with `height` rows and `width` columns

    Example:
        >>> L.Resizing(4, 6)(np.ones((2, 8, 8, 3))).shape
        (2, 4, 6, 3)
    """

    height: Count
    """The number of rows of the result."""
    width: Count
    """The number of its columns."""
    interpolation: Annotated[str, sizing.resizing_method] = "bilinear"
    """"bilinear", "nearest", "bicubic", "lanczos3" or "lanczos5"."""
    crop_to_aspect_ratio: Flag = False
    """Whether it first cuts out the largest middle part that has the new aspect ratio."""
    pad_to_aspect_ratio: Flag = False
    """Whether it first pads to the new aspect ratio. It cannot both crop and pad."""
    fill_mode: Annotated[str, checks.one_of("constant")] = "constant"
    """Must be "constant"."""
    fill_value: Number = 0.0
    """The value that it pads with."""
    antialias: Flag = False
    """Whether it smooths where it shrinks."""
    data_format: DataFormat = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_to_aspect_ratio and self.pad_to_aspect_ratio:
            raise ArgumentError(f"{title_of(self)} takes `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        options = self.antialias, self.crop_to_aspect_ratio, self.pad_to_aspect_ratio, self.fill_mode, self.fill_value
        size = self.height, self.width
        return batch.moved(lambda x, method: sizing.resize(x, size, method, *options), self.interpolation)

    def _handed_out(self, pictures: Pictures, y: Tensor) -> Tensor:
        return pictures.restored_with_type(y)


class CenterCrop(ImageLayer):
    """The middle of each image, in training and outside it.

    Of an image that is too small, it enlarges the largest part with the right aspect ratio.

    Shapes:
        input: (batch, rows, columns, channels), one such image, or a dict with "images"
        output: the same, with `height` rows and `width` columns
    """

    height: Count
    """The number of rows of the result."""
    width: Count
    """The number of its columns."""
    data_format: DataFormat = None

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        size = self.height, self.width
        top, left = ((old - new) // 2 for old, new in zip(batch.images.shape[1:3], size, strict=True))
        return _fitted(batch, size) if min(top, left) < 0 else _cut(batch, top, left, size)


class RandomCrop(Augmentation):
    """In training, cuts a part from the same random place of all images in a batch.

    Otherwise it leaves them whole, as in Keras 3, and warns if they have another size.

    Shapes:
        input: (batch, rows, columns, channels), one such image, or a dict with "images"
        output: the same, with `height` rows and `width` columns
    """

    height: Count
    """The number of rows of the result."""
    width: Count
    """The number of its columns."""
    seed: Seed = None
    data_format: DataFormat = None
    _: KW_ONLY
    resizes_at_inference: Flag = False
    """Whether, outside training, it crops images to its aspect ratio and resizes them, as Keras 2 did. Keras 3 lacks
    this."""

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        size = self.height, self.width
        if not training and self.resizes_at_inference:
            return _fitted(batch, size)
        if not training and batch.images.shape[1:3] != size:
            warn(
                f"{title_of(self)} crops only in training, as in Keras 3, so it now gives larger or smaller images "
                f"than {size}. Pass resizes_at_inference=True to have that size always."
            )
        return super()._changed_batch(batch, training)

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        image, size = batch.images.shape[1:3], (self.height, self.width)
        if image[0] <= size[0] or image[1] <= size[1]:
            top, left = (kept.start for kept in aspect_crop(image, size))
            part = _cut(batch, top, left, size)
            return part.moved(lambda x, method: sizing.resize(x, size, method), "bilinear")
        rows, columns = (draws.below((), old - new + 1) + f.arange(new) for old, new in zip(image, size, strict=True))
        how = Sampling()
        return batch.moved(lambda x, _: sampled_along(sampled_along(x, 1, rows[None], how), 2, columns[None], how))
