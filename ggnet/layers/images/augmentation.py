"""The bases of the layers on images, and the checks of their arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

from ggnet.base import checks
from ggnet.base.checks import OptionalText, Seed
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph.draws import CountedDraws, Draws
from ggnet.graph.image import warping
from ggnet.graph.image.pictures import Pictures
from ggnet.graph.state import State
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.spatial import Spatial
from ggnet.layers.structure import title_of

Span = tuple[float, float]


def span(least: float, most: float) -> checks.Check:
    """Two numbers in order. One number f stands for those from -f to f, as far as they are allowed."""
    what = f"a number from {least} to {most}, or a pair of numbers"

    def check(value: Any) -> Span:
        if not isinstance(value, list | tuple):
            size = abs(checks.number(what, lambda x: least <= x <= most)(value))
            return float(max(least, 0 - size)), size
        pair = checks.per_axis(2, checks.number(what))(value)
        # As in Keras, a pair need only reach into the range.
        if min(pair) > most or max(pair) < least:
            raise checks.Expected(what)
        return min(pair), max(pair)

    return check


def _value_range(value: Any) -> Span:
    if len(set(pair := checks.sequence(checks.number())(value))) != 2 or len(pair) != 2:
        raise checks.Expected("two different numbers, such as (0, 255)")
    return min(pair), max(pair)


Signed = Annotated[Any, span(-1, 1)]
Unsigned = Annotated[Any, span(0, 1)]
ValueRange = Annotated[Span, _value_range]
Interpolation = Annotated[str, warping.interpolations]
FillMode = Annotated[str, warping.fill_modes]
BYTES = (0, 255)


def rescaled(x: Tensor, old: Span, new: Span) -> Tensor:
    return x if old == new else f.add((x - old[0]) / (old[1] - old[0]) * (new[1] - new[0]), new[0])


class Batch(NamedTuple):
    """Images and their masks have a batch axis, and their channels last."""

    images: Tensor
    masks: Tensor | None = None
    labels: Tensor | None = None

    def moved(self, move: Callable[[Tensor, str], Tensor], interpolation: str = "nearest") -> "Batch":
        """Masks move with their images, but are never interpolated."""
        masks = None if self.masks is None else move(self.masks, "nearest")
        return Batch(move(self.images, interpolation), masks, self.labels)

    def where(self, condition: Tensor, other: "Batch") -> "Batch":
        """Itself where the condition holds, and else `other`."""
        parts: Any = (a if a is b else f.where(condition, a, b) for a, b in zip(self, other, strict=True))
        return Batch(*parts)

    def each(self, draws: Draws, span: Span = (0, 1)) -> Tensor:
        """A uniform number for each image."""
        return draws.uniform((self.images.shape[0], 1, 1, 1), *span)

    def chosen(self, draws: Draws, chances: Span) -> Tensor:
        """True for each image with a chance that is itself drawn."""
        return f.greater(self.each(draws, chances), self.each(draws))


class ImageLayer(Spatial):
    """It takes an image, a batch, or a dict of "images" and perhaps "labels" and "segmentation_masks"."""

    _: KW_ONLY
    bounding_box_format: OptionalText = None
    """Accepted as in Keras, but a dict with "bounding_boxes" is refused."""

    _takes_list = None
    _takes_images = True

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        raise NotImplementedError

    def _pictures(self, images: Any) -> Pictures:
        return Pictures(type(self).__name__, images, self.data_format)

    def _handed_out(self, pictures: Pictures, y: Tensor) -> Tensor:
        return pictures.restored(y)

    def call(self, data: Any, training: bool = True) -> Any:
        given = dict(data) if isinstance(data, Mapping) else {"images": data}
        if "bounding_boxes" in given:
            raise ArgumentError(f'{title_of(self)} cannot move "bounding_boxes". Pass it images, labels and masks.')
        if not isinstance(given.get("images"), Tensor):
            raise ArgumentTypeError(f'{title_of(self)} takes one tensor, or a dict with "images", got {data!r:.200}.')
        images = self._pictures(given["images"])
        masks = self._pictures(given["segmentation_masks"]) if "segmentation_masks" in given else None
        if masks and masks.x.shape[:3] != images.x.shape[:3]:
            raise ShapeError(f"The masks must have the images' number and size, got the shape {masks.given.shape}.")
        labels = as_tensor(given["labels"]) if "labels" in given else None
        labels = labels[None] if labels is not None and images.is_single else labels
        batch = self._changed_batch(Batch(images.x, masks.x if masks else None, labels), training)
        given["images"] = self._handed_out(images, batch.images)
        if masks and batch.masks is not None:
            given["segmentation_masks"] = masks.restored_with_type(batch.masks)
        if batch.labels is not None:
            given["labels"] = batch.labels[0] if images.is_single else batch.labels
        return given if isinstance(data, Mapping) else given["images"]


class Augmentation(ImageLayer, CountedDraws):
    """It acts in training only. With a `seed` it has a sequence of draws of its own, and else the model's."""

    _: KW_ONLY
    seed: Seed = None
    """Gives it a sequence of draws of its own, which is saved with the model, so two layers with one seed change an
    image and its mask alike. None uses the model's draws."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._restart(self.seed or 0)

    def _changed(self, name: str, value: Any) -> None:
        super()._changed(name, value)
        if name == "seed":
            self._restart(value or 0)

    def _get_state(self, weights: Sequence[Variable]) -> State:
        return {} if self.seed is None else super()._get_state(weights)

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        raise NotImplementedError

    def _changed_batch(self, batch: Batch, training: bool) -> Batch:
        return self._augmented(batch, Draws(None if self.seed is None else self)) if training else batch
