"""Layers that are made of others."""

from collections.abc import Sequence
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Flag, Positive, Seed
from ggnet.graph import functions as f
from ggnet.graph.draws import Draws
from ggnet.graph.library import sampling
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.layers.images import geometric, levels, photometric
from ggnet.layers.images.augmentation import (
    BYTES,
    Augmentation,
    Batch,
    ImageLayer,
    Interpolation,
    Unsigned,
    ValueRange,
    span,
)
from ggnet.layers.layer import Layer
from ggnet.layers.spatial import DataFormat

_OptionalSigned = Annotated[Any, checks.optional(span(-1, 1))]
_OptionalUnsigned = Annotated[Any, checks.optional(span(0, 1))]
#: Each step traces every augmentation that it might choose.
_Steps = Annotated[int, checks.integer(0, 16)]
_a_layer = checks.instance_of(Layer, "a layer")


class Pipeline(Layer):
    """Calls layers one after another. Unlike a `Sequential` it passes dicts on, and is tied to no shape.

    Shapes:
        input: what the first layer takes
        output: what the last one gives

    Example:
        >>> batch = {"images": np.ones((2, 8, 8, 3)), "segmentation_masks": np.ones((2, 8, 8, 1))}
        >>> L.Pipeline([L.RandomFlip(), L.CenterCrop(4, 4)])(batch)["segmentation_masks"].shape
        (2, 4, 4, 1)
    """

    layers: Annotated[list[Layer], lambda value: list(checks.sequence(_a_layer)(value))]
    """The layers, in the order in which they run."""

    _takes_list = None

    def call(self, inputs: Any, training: bool = True, mask: Any = None) -> Any:
        if isinstance(inputs, Tensor) and mask is not None:
            inputs = with_mask(inputs, as_tensor(mask))
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs


class RandomColorJitter(Augmentation):
    """In training, changes the brightness, contrast, saturation and hue in turn, each if it has a factor.

    Shapes:
        input: (batch, height, width, 3), one such image, or a dict with "images"
        output: the same
    """

    value_range: ValueRange = BYTES
    """The lowest and the highest value that a pixel can have."""
    brightness_factor: _OptionalSigned = None
    """The `factor` of a `RandomBrightness`."""
    contrast_factor: _OptionalUnsigned = None
    """The `factor` of a `RandomContrast`."""
    saturation_factor: _OptionalSigned = None
    """The `factor` of a `RandomSaturation`."""
    hue_factor: _OptionalUnsigned = None
    """The `factor` of a `RandomHue`."""
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        factors = {
            photometric.RandomBrightness: self.brightness_factor,
            photometric.RandomContrast: self.contrast_factor,
            photometric.RandomSaturation: self.saturation_factor,
            photometric.RandomHue: self.hue_factor,
        }
        for kind, factor in factors.items():
            if factor is not None:
                batch = kind(factor, self.value_range, name=self.name)._augmented(batch, draws)
        return batch


class Policy(Augmentation):
    """The base of those that choose among other augmentations."""

    factor: Any
    """The range of each augmentation's strength: a pair, or f for (0, f)."""
    value_range: Any
    """The lowest and the highest value that a pixel can have."""
    interpolation: str
    """"bilinear" or "nearest", for the augmentations that move pixels."""

    def _choices(self, with_colours: bool = True) -> list[ImageLayer]:
        """They are made for each trace, so they follow its settings, and files need not hold them."""
        factor, moves = self.factor, {"interpolation": self.interpolation, "name": self.name}
        values = {"value_range": self.value_range, "name": self.name}
        colours = (
            photometric.RandomBrightness,
            photometric.RandomColorDegeneration,
            photometric.RandomContrast,
            photometric.RandomSharpness,
        )
        return [
            geometric.RandomShear(factor, factor, **moves),
            geometric.RandomTranslation(factor, factor, **moves),
            geometric.RandomRotation(factor, **moves),
            *(kind(factor, **values) for kind in colours if with_colours),
            photometric.RandomPosterization(min(max(1, int(8 * factor[1])), 8), **values),
            photometric.Solarization(factor, factor, **values),
            levels.AutoContrast(**values),
            levels.Equalization(**values),
        ]

    @staticmethod
    def _one_of(choices: Sequence[ImageLayer], batch: Batch, draws: Draws, blanks: int = 0) -> Batch:
        """All are computed, since a graph has no branches. A blank leaves the batch as it is."""
        result, choice = batch, draws.below((), len(choices) + blanks)
        for number, layer in enumerate(choices):
            if isinstance(layer, Augmentation):
                changed = layer._augmented(batch, draws)
            else:
                changed = layer._changed_batch(batch, True)
            result = changed.where(f.equal(choice, number), result)
        return result


class RandAugment(Policy):
    """In training, applies `num_ops` of eleven augmentations, which it chooses for each batch.

    They are shear, translation, rotation, brightness, colour degeneration, contrast, sharpness, posterization,
    solarization, auto-contrast and equalization. Every choice is computed, so each step costs what all do.

    Shapes:
        input: (batch, height, width, 1 or 3), one such image, or a dict with "images"
        output: the same
    """

    value_range: ValueRange = BYTES
    num_ops: _Steps = 2
    """How many are applied in turn, up to 16."""
    factor: Unsigned = 0.5
    interpolation: Interpolation = "bilinear"
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        for _ in range(self.num_ops):
            batch = self._one_of(self._choices(), batch, draws)
        return batch


class AugMix(Policy):
    """In training, blends a batch with copies of it that have passed chains of random augmentations.

    It chooses among those of `RandAugment`. Every choice is computed, so each step costs what all do.

    Shapes:
        input: (batch, height, width, 1 or 3), one such image, or a dict with "images"
        output: the same
    """

    value_range: ValueRange = BYTES
    num_chains: Annotated[int, checks.integer(1, 16)] = 3
    """The number of copies, up to 16."""
    chain_depth: _Steps = 3
    """The most augmentations in a chain, up to 16."""
    factor: Unsigned = 0.3
    alpha: Positive = 1.0
    """The original's share is from Beta(alpha, alpha), and the copies divide the rest by Dirichlet(alpha)."""
    all_ops: Flag = True
    """Whether brightness, colour degeneration, contrast and sharpness are among the choices."""
    interpolation: Interpolation = "bilinear"
    seed: Seed = None
    data_format: DataFormat = None

    def _augmented(self, batch: Batch, draws: Draws) -> Batch:
        own = sampling.beta(draws, (), self.alpha, self.alpha)
        weights = f.softmax(sampling.log_gamma(draws, (self.num_chains,), self.alpha))  # Dirichlet's distribution
        chains, choices = [batch] * self.num_chains, self._choices(self.all_ops)
        for _ in range(self.chain_depth):
            chains = [self._one_of(choices, chain, draws, blanks=1) for chain in chains]
        shares = [own, *f.unstack((1 - own) * weights)]

        def blend(parts: Sequence[Any]) -> Any:
            return sum(share * part for share, part in zip(shares, parts, strict=True))

        images, masks, _ = zip(batch, *chains, strict=True)
        return Batch(f.clip(blend(images), *self.value_range), None if masks[0] is None else blend(masks), batch.labels)
