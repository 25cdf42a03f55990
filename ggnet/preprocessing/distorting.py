"""Random changes and scaling of single images, in NumPy and SciPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggnet.base import checks, seeds
from ggnet.base.warning import warn
from ggnet.data.image_files import array_to_img, img_to_array
from ggnet.errors import ShapeError
from ggnet.graph import sliding
from ggnet.graph.tensor import Array

_EPSILON = 1e-6
_NUMBER = checks.number()


def _pair(value: Any) -> Any:
    return checks.per_axis(2, _NUMBER)(checks.sequence(_NUMBER)(value))


def _shifts(value: Any) -> Any:
    (checks.sequence(_NUMBER) if np.ndim(value) else checks.non_negative)(value)
    return value


def _zooms(value: Any) -> Any:
    return _pair(value) if np.ndim(value) else (1 - _NUMBER(value), 1 + _NUMBER(value))


_CHECKS: dict[str, checks.Check] = {
    **dict.fromkeys(["rotation_range", "shear_range", "channel_shift_range", "cval", "zca_epsilon"], _NUMBER),
    **dict.fromkeys(["width_shift_range", "height_shift_range"], _shifts),
    **dict.fromkeys(["horizontal_flip", "vertical_flip"], checks.flag),
    "brightness_range": checks.optional(_pair),
    "zoom_range": _zooms,
    "fill_mode": checks.one_of("nearest", "constant", "reflect", "wrap", "mirror"),
    "rescale": checks.optional(_NUMBER),
    "preprocessing_function": checks.optional(checks.function),
    "data_format": sliding.data_format,
    "validation_split": checks.optional(checks.rate),
    "interpolation_order": checks.integer(0, 5),
    "dtype": lambda value: checks.numeric_type(value or "float32"),
}


def _shift(limit: Any, size: int, draw: float, is_negative: bool) -> float:
    """A float is a bound, an integer counts the choices, and a list holds them. Below 1, they are shares of `size`."""
    if isinstance(limit, float | np.floating):
        amount = limit * draw
    else:
        choices = limit if np.ndim(limit) else range(limit)
        amount = choices[int(draw * len(choices))] if len(choices) else 0
    return float(amount * (-1 if is_negative else 1) * (size if np.max(limit, initial=0) < 1 else 1))


def _brightened(x: Array, factor: float) -> Array:
    """Pillow rounds to bytes, so values that no byte holds are stretched into one, and back."""
    low, high = x.min(), x.max()
    if high <= 1 and low >= 0 and high > 0:
        warn("`brightness_range` rounds to whole numbers, so images from 0 to 1 turn black. Scale with `rescale`.")
    is_stretched = bool(low < 0 or high > 255)
    image = array_to_img(x, scale=is_stretched)
    from PIL import ImageEnhance

    result = img_to_array(ImageEnhance.Brightness(image).enhance(factor))
    return np.asarray(result / 255 * (high - low) + low) if is_stretched else result


@dataclass(eq=False)
class Distortions:
    """The arguments of `ImageDataGenerator`, and what it does to one image."""

    featurewise_center: bool = False
    samplewise_center: bool = False
    featurewise_std_normalization: bool = False
    samplewise_std_normalization: bool = False
    zca_whitening: bool = False
    zca_epsilon: float = 1e-6
    rotation_range: float = 0
    width_shift_range: Any = 0.0
    height_shift_range: Any = 0.0
    brightness_range: Any = None
    shear_range: float = 0.0
    zoom_range: Any = 0.0
    channel_shift_range: float = 0.0
    fill_mode: str = "nearest"
    cval: float = 0.0
    horizontal_flip: bool = False
    vertical_flip: bool = False
    rescale: float | None = None
    preprocessing_function: Any = None
    data_format: str | None = None
    validation_split: float = 0.0
    interpolation_order: int = 1
    dtype: Any = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            setattr(self, name, checks.checked(type(self).__name__, name, getattr(self, name), check))
        self.featurewise_center |= self.featurewise_std_normalization or self.zca_whitening
        self.featurewise_std_normalization &= not self.zca_whitening
        self.samplewise_center |= self.samplewise_std_normalization
        self._channel_axis = -3 if self.data_format == sliding.FIRST else -1
        self.mean: Array | None = None
        self.std: Array | None = None
        self.zca_whitening_matrix: Array | None = None

    def _images(self, x: Any, rank: int) -> Array:
        if np.ndim(x) != rank:
            raise ShapeError(f"{type(self).__name__} needs {rank} axes here, one for the channels, got {np.shape(x)}.")
        return np.asarray(x)

    def get_random_transform(self, img_shape: Any, seed: int | None = None) -> dict[str, Any]:
        """The parameters of one random change to an image of `img_shape`, for `apply_transform`. `seed` fixes them."""
        height, width = img_shape[1:] if self.data_format == sliding.FIRST else img_shape[:2]
        # Always as many draws, so that with one seed an image and its mask move alike, whatever else differs.
        generator = np.random.default_rng(seeds.draw() if seed is None else seed)
        (theta, shear, tint), (tx, ty, zx, zy, light) = generator.uniform(-1, 1, 3), generator.random(5)
        coins = (generator.random(4) < 0.5).tolist()
        return {
            "theta": theta * self.rotation_range,
            "tx": _shift(self.height_shift_range, height, tx, coins[0]),
            "ty": _shift(self.width_shift_range, width, ty, coins[1]),
            "shear": shear * self.shear_range,
            "zx": np.interp(zx, (0, 1), self.zoom_range),
            "zy": np.interp(zy, (0, 1), self.zoom_range),
            "flip_horizontal": self.horizontal_flip and coins[2],
            "flip_vertical": self.vertical_flip and coins[3],
            "channel_shift_intensity": float(tint * self.channel_shift_range) or None,
            "brightness": self.brightness_range and np.interp(light, (0, 1), self.brightness_range),
        }

    def _warped(self, x: Array, given: Mapping[str, Any]) -> Array:
        theta, shear = np.deg2rad([given.get("theta", 0), given.get("shear", 0)])
        turn = np.array([[np.cos(theta), -np.sin(theta)], [np.sin(theta), np.cos(theta)]])
        matrix = turn @ [[1, -np.sin(shear)], [0, np.cos(shear)]] * [given.get("zx", 1), given.get("zy", 1)]
        middle = (np.array(x.shape[:2]) - 1) / 2
        offset = turn @ [given.get("tx", 0), given.get("ty", 0)] + middle - matrix @ middle
        if (matrix == np.eye(2)).all() and not offset.any():
            return x
        from scipy.ndimage import affine_transform

        # Keras exchanges the two axes only here, so its `tx` moves along the width.
        options = {"order": self.interpolation_order, "mode": self.fill_mode, "cval": self.cval}
        planes = [
            affine_transform(plane, matrix[::-1, ::-1], offset[::-1], **options) for plane in x.transpose(2, 0, 1)
        ]
        return np.stack(planes, -1)

    def apply_transform(self, x: Any, transform_parameters: Mapping[str, Any]) -> Array:
        """One image `x`, changed by `transform_parameters`: any of those that `get_random_transform` gives."""
        given = transform_parameters
        image = self._warped(np.moveaxis(self._images(x, 3), self._channel_axis, -1), given)
        if (tint := given.get("channel_shift_intensity")) is not None:
            image = np.clip(image + tint, image.min(), image.max())
        for axis, flip in enumerate(["flip_vertical", "flip_horizontal"]):
            image = np.flip(image, axis) if given.get(flip) else image
        if (factor := given.get("brightness")) is not None:
            image = _brightened(image, factor)
        return np.moveaxis(image, -1, self._channel_axis)

    def random_transform(self, x: Any, seed: int | None = None) -> Array:
        """One image `x`, changed at random. `seed` fixes the change."""
        return self.apply_transform(x, self.get_random_transform(self._images(x, 3).shape, seed))

    def standardize(self, x: Any) -> Array:
        """A copy of the images `x`, after `preprocessing_function`, `rescale` and the normalizations."""
        x = np.array(x, self.dtype)
        x = np.asarray(self.preprocessing_function(x) if self.preprocessing_function else x) * (self.rescale or 1)
        if self.samplewise_center:
            x = x - x.mean()
        if self.samplewise_std_normalization:
            x = x / (x.std() + _EPSILON)
        if self.mean is not None:
            x = x - self.mean
        elif self.featurewise_center:
            warn("The featurewise normalizations do nothing until the ImageDataGenerator's `fit` has seen the images.")
        if self.std is not None:
            x = x / (self.std + _EPSILON)
        if (matrix := self.zca_whitening_matrix) is not None:
            x = (x.reshape(-1, len(matrix)) @ matrix).reshape(x.shape)
        return np.asarray(x)

    def fit(self, x: Any, augment: bool = False, rounds: int = 1, seed: int | None = None) -> None:
        """Learns what the featurewise normalizations need from the batch of images `x`.

        With `augment`, it learns from `rounds` changed copies of them, which `seed` fixes.
        """
        x = self._images(x, 4).astype(self.dtype) * (self.rescale or 1)
        if augment:
            with seeds.using(seeds.draw() if seed is None else seed):
                x = np.stack([self.random_transform(image) for _ in range(rounds) for image in x])
        axes = tuple({-4, -3, -2, -1} - {self._channel_axis})
        if self.featurewise_center:
            self.mean = x.mean(axes, keepdims=True)[0]
        if self.featurewise_std_normalization:
            self.std = x.std(axes, keepdims=True)[0]
        if self.zca_whitening:
            bases, spreads, _ = np.linalg.svd((x - self.mean).reshape(len(x), -1).T, full_matrices=False)
            self.zca_whitening_matrix = bases * (len(x) ** 0.5 / (spreads + self.zca_epsilon)) @ bases.T
