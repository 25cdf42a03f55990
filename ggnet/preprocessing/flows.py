"""Batches of changed images from arrays, folders and data frames."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from ggnet.base import checks, docstrings, seeds
from ggnet.base.warning import warn
from ggnet.data.directories import files_in, folders_in
from ggnet.data.image_files import img_to_array, load_img, save_img
from ggnet.data.indexed import PyDataset
from ggnet.errors import ArgumentError, DataError
from ggnet.graph.tensor import Array
from ggnet.preprocessing.distorting import Distortions

_ENDINGS = ".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff"
_WITH_CLASSES = "categorical", "binary", "sparse"


@dataclass(eq=False, repr=False)
class Flow(PyDataset):
    """Index it for a batch of this epoch, or iterate over it without end.

    A batch follows from the seed, the epoch and its number alone, so two flows with one seed stay in step.
    """

    image_data_generator: Distortions
    n: int
    read: Callable[[int], Array]
    #: Makes the batch from the images and the numbers of their rows.
    pack: Callable[[Array, Array], Any]
    batch_size: int
    shuffle: bool
    seed: int | None
    save_to_dir: Any
    save_prefix: str
    save_format: str

    def __post_init__(self) -> None:
        self.batch_size = checks.checked("ImageDataGenerator", "batch_size", self.batch_size, checks.count)
        seed = checks.checked("ImageDataGenerator", "seed", self.seed, checks.optional(checks.natural))
        self._seed, self._lock = seeds.draw() if seed is None else seed, threading.Lock()
        self._epoch, self.batch_index = -1, 0
        self.on_epoch_end()

    def __len__(self) -> int:
        return -(-self.n // self.batch_size)

    def _turn(self, index: int) -> tuple[Array, Array]:
        start = range(0, self.n, self.batch_size)[index]
        return self.index_array[start:][: self.batch_size], self._row_seeds[start:][: self.batch_size]

    def _batch(self, rows: Array, row_seeds: Array) -> Any:
        maker, images = self.image_data_generator, []
        for row, seed in zip(rows, row_seeds, strict=True):
            images.append(maker.standardize(maker.random_transform(self.read(row).astype(maker.dtype), seed)))
            if self.save_to_dir:
                name = f"{self.save_prefix}_{row}_{seed}.{self.save_format}"
                save_img(os.path.join(self.save_to_dir, name), images[-1], maker.data_format)
        return self.pack(np.array(images, maker.dtype), rows)

    def __getitem__(self, index: int) -> Any:
        return self._batch(*self._turn(index))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self.n:
            raise DataError("This flow has no images.")
        with self._lock:
            turn = self._turn(self.batch_index)
            self.batch_index = (self.batch_index + 1) % len(self)
            if not self.batch_index:
                self.on_epoch_end()
        return self._batch(*turn)

    def on_epoch_end(self) -> None:
        """Draw the next epoch's order and changes."""
        self._epoch += 1
        generator = np.random.default_rng([self._seed, self._epoch])
        self._row_seeds = generator.integers(2**31, size=self.n)
        self.index_array = generator.permutation(self.n) if self.shuffle else np.arange(self.n)

    def reset(self) -> None:
        """Let `next` begin at the first batch."""
        self.batch_index = 0


def _listed(label: Any) -> Sequence[Any]:
    return label if isinstance(label, list | tuple) else [label]


def _targets(mode: str | None, labels: Any, count: int, dtype: Any) -> Callable[[Array, Array], list[Any]]:
    """What follows the images in a batch, given them and their rows."""
    if mode == "binary" and count > 2:
        raise ArgumentError(f'`class_mode="binary"` is for 2 classes, but there are {count}. Use "categorical".')
    makers: dict[str | None, Callable[[Array, Array], list[Any]]] = {
        None: lambda images, rows: [],
        "input": lambda images, rows: [images.copy()],
        "raw": lambda images, rows: [labels[rows]],
        "multi_output": lambda images, rows: [[column[rows] for column in labels]],
        "categorical": lambda images, rows: [np.array([np.isin(np.arange(count), labels[x]) for x in rows], dtype)],
    }
    return makers.get(mode, lambda images, rows: [np.array([labels[x] for x in rows], dtype)])


def _packed(x: Any, targets: list[Any], weights: Array | None, rows: Array) -> Any:
    if not targets:
        return x
    return (x, *targets) if weights is None else (x, *targets, weights[rows])


class ImageDataGenerator(Distortions):
    """Makes endless batches of randomly changed images, on the host. The augmentation layers are faster.

    Args:
        featurewise_center: Whether to subtract each channel's mean, which `fit` learns.
        samplewise_center: Whether to subtract each image's own mean.
        featurewise_std_normalization: Whether to centre, and divide by each channel's standard deviation from `fit`.
        samplewise_std_normalization: Whether to centre, and divide by each image's own.
        zca_whitening: Whether to centre and decorrelate the pixels, by a matrix that `fit` learns.
        zca_epsilon: Keeps the whitening's divisors from 0.
        rotation_range: The largest turn to either side, in degrees.
        width_shift_range: A float is the largest shift, an integer n gives 0 to n - 1 pixels, and a list has the
            choices. Below 1, they are shares of the size. As in Keras, this one moves along the height.
        height_shift_range: Likewise. As in Keras, it moves along the width.
        brightness_range: The least and the largest factor for the brightness.
        shear_range: The largest shear, in degrees.
        zoom_range: The least and the largest factor, or z for 1 - z to 1 + z. Each axis draws its own.
        channel_shift_range: The largest amount that is added to or taken from all values.
        fill_mode: For what comes from outside the image: "nearest", "constant", "reflect", "wrap" or "mirror".
        cval: The value for "constant".
        horizontal_flip: Whether half of the images swap left and right.
        vertical_flip: Whether half of them swap top and bottom.
        rescale: A factor for all values, such as 1 / 255.
        preprocessing_function: A function of one image, which runs after the random changes and before `rescale`.
        data_format: "channels_first" if the channels come before the height.
        validation_split: The share of the images, the first ones, in the `subset` "validation".
        interpolation_order: That of the spline that moves pixels, from 0 to 5.
        dtype: The type of the batches. None is float32.
    """

    def _subset(self, subset: str | None, count: int) -> slice:
        """Validation takes the first rows."""
        subset = checks.checked("ImageDataGenerator", "subset", subset, checks.one_of("training", "validation", None))
        cut = int((self.validation_split or 0) * count)
        return {"training": slice(cut, None), "validation": slice(cut), None: slice(None)}[subset]

    def flow(
        self, x: Any, y: Any = None, batch_size: int = 32, shuffle: bool = True, sample_weight: Any = None,
        seed: int | None = None, save_to_dir: Any = None, save_prefix: str = "", save_format: str = "png",
        ignore_class_split: bool = False, subset: str | None = None,
    ) -> Flow:  # fmt: skip
        """Batches from an array of images, for `fit`. Index the result, or iterate over it without end.

        Args:
            x: A batch of images. In `(images, others)`, the other arrays pass unchanged.
            y: Their targets, or None.
            batch_size: The images in a batch.
            shuffle: Whether each epoch has a new order.
            sample_weight: A weight for each image.
            seed: Fixes the orders and the changes, so two flows with one seed stay in step.
            save_to_dir: A folder into which each changed image is also written.
            save_prefix: The start of those files' names.
            save_format: Their ending.
            ignore_class_split: Whether the two subsets may hold different classes.
            subset: "training" or "validation", under a `validation_split`.
        """
        images, others = (x[0], _listed(x[1])) if isinstance(x, list | tuple) and len(x) == 2 else (x, [])
        given = [self._images(images, 4), y, sample_weight, *others]
        if len(lengths := {len(one) for one in given if one is not None}) > 1:
            raise DataError(f"flow: `x`, `y` and `sample_weight` must be equally long, got {sorted(lengths)} rows.")
        part = self._subset(subset, len(images))
        if subset and y is not None and not ignore_class_split:
            halves = [np.unique(np.asarray(y)[self._subset(name, len(y))]) for name in ("training", "validation")]
            if not np.array_equal(halves[0], halves[1]):
                raise DataError("flow: the two subsets hold different classes. Shuffle the rows first.")
        parts: list[Any] = [None if one is None else np.asarray(one)[part] for one in given]
        images, y, weights, *others = parts

        def pack(batch: Array, rows: Array) -> Any:
            inputs = [batch, *(one[rows] for one in others)] if others else batch
            return _packed(inputs, [] if y is None else [y[rows]], weights, rows)

        saving = save_to_dir, save_prefix, save_format
        flow = Flow(self, len(images), images.__getitem__, pack, batch_size, shuffle, seed, *saving)
        vars(flow).update(x=images, y=y, sample_weight=weights)
        return flow

    def _from_files(
        self, found: SimpleNamespace, load: Callable[[str], Any], weights: Array | None, *options: Any
    ) -> Flow:
        """`found` has the attributes that tell of the files."""
        paths = [os.path.join(found.directory, name) for name in found.filenames]
        count = len(getattr(found, "class_indices", ()))
        print(f"Found {len(paths)} images" + (f" belonging to {count} classes." if count else "."))
        targets = _targets(found.class_mode, found.labels, count, self.dtype)
        flow = Flow(
            self,
            len(paths),
            lambda row: img_to_array(load(paths[row]), self.data_format),
            lambda images, rows: _packed(images, targets(images, rows), weights, rows),
            *options,
        )
        channels = {"grayscale": 1, "rgba": 4}.get(found.color_mode, 3)
        shape = tuple(np.roll([*found.target_size[:2], channels], self._channel_axis != -1).tolist())
        vars(flow).update(vars(found), filepaths=paths, samples=len(paths), num_classes=count, image_shape=shape)
        return flow

    @docstrings.borrowing(flow)
    def flow_from_directory(
        self, directory: Any, target_size: Any = (256, 256), color_mode: str = "rgb", classes: Any = None,
        class_mode: str | None = "categorical", batch_size: int = 32, shuffle: bool = True, seed: int | None = None,
        save_to_dir: Any = None, save_prefix: str = "", save_format: str = "png", follow_links: bool = False,
        subset: str | None = None, interpolation: str = "nearest", keep_aspect_ratio: bool = False,
    ) -> Flow:  # fmt: skip
        """Batches from a folder with one folder for each class. The result has `class_indices` and `classes`.

        Args:
            directory: That folder.
            target_size: The (height, width) that each image is resized to.
            color_mode: "rgb", "rgba" or "grayscale".
            classes: The names of the classes to use, in the order of their labels. None takes all, sorted.
            class_mode: The targets: one-hot for "categorical", numbers for "binary" and "sparse", the images for
                "input", and none for None.
            follow_links: Whether to enter links to folders inside a class's folder.
            interpolation: As in `load_img`.
            keep_aspect_ratio: As in `load_img`.
        """
        owner = "flow_from_directory"
        directory = checks.checked(owner, "directory", directory, checks.file_path)
        mode = checks.checked(owner, "class_mode", class_mode, checks.one_of(*_WITH_CLASSES, "input", None))
        names = folders_in(directory) if classes is None or not len(classes) else list(classes)
        groups = [list(files_in(os.path.join(directory, name), _ENDINGS, follow_links)) for name in names]
        groups = [group[self._subset(subset, len(group))] for group in groups]
        labels = np.repeat(np.arange(len(groups), dtype=np.int32), list(map(len, groups)))
        found = SimpleNamespace(
            directory=directory, filenames=[os.path.relpath(path, directory) for group in groups for path in group],
            class_indices={name: number for number, name in enumerate(names)}, classes=labels, labels=labels,
            class_mode=mode, color_mode=color_mode, target_size=tuple(target_size),
        )  # fmt: skip
        load = functools.partial(
            load_img, color_mode=color_mode, target_size=target_size, interpolation=interpolation,
            keep_aspect_ratio=keep_aspect_ratio,
        )  # fmt: skip
        return self._from_files(found, load, None, batch_size, shuffle, seed, save_to_dir, save_prefix, save_format)

    @docstrings.borrowing(flow_from_directory)
    def flow_from_dataframe(
        self, dataframe: Any, directory: Any = None, x_col: str = "filename", y_col: Any = "class",
        weight_col: str | None = None, target_size: Any = (256, 256), color_mode: str = "rgb", classes: Any = None,
        class_mode: str | None = "categorical", batch_size: int = 32, shuffle: bool = True, seed: int | None = None,
        save_to_dir: Any = None, save_prefix: str = "", save_format: str = "png", subset: str | None = None,
        interpolation: str = "nearest", validate_filenames: bool = True,
    ) -> Flow:  # fmt: skip
        """Batches from a pandas frame of file names and labels.

        Args:
            dataframe: The frame, with a row for each image.
            directory: The folder that the names start from, if they are no whole paths.
            x_col: The column of file names.
            y_col: The column of labels, which are strings; for "categorical", a label may be a list of them. For "raw"
                and "multi_output", one or several columns of any values.
            weight_col: A column of sample weights.
            class_mode: As in `flow_from_directory`; or "raw" for the values of `y_col`, or "multi_output" for a list
                with each of its columns.
            validate_filenames: Whether rows that name no image file are left out, with a warning.
        """
        modes = checks.one_of(*_WITH_CLASSES, "input", "raw", "multi_output", None)
        mode = checks.checked("flow_from_dataframe", "class_mode", class_mode, modes)
        needed = [x_col, *([] if mode in ("input", None) else _listed(y_col)), *filter(None, [weight_col])]
        if missing := [name for name in needed if name not in dataframe.columns]:
            raise ArgumentError(f"flow_from_dataframe: {missing} is not among {list(dataframe.columns)!r:.300}.")
        found = SimpleNamespace(
            directory=directory or "", labels=None, class_mode=mode, color_mode=color_mode, target_size=target_size
        )
        frame = _with_files(dataframe, x_col, found.directory) if validate_filenames else dataframe
        if mode in _WITH_CLASSES:
            frame, found.class_indices = _with_classes(frame, y_col, classes, mode == "categorical")
        frame = frame.iloc[self._subset(subset, len(frame))]
        found.filenames = frame[x_col].tolist()
        if mode in _WITH_CLASSES:
            found.labels = found.classes = frame[y_col].tolist()
        elif mode == "raw":
            found.labels = frame[y_col].to_numpy()
        elif mode == "multi_output":
            found.labels = [np.array(frame[name].tolist()) for name in _listed(y_col)]
        load = functools.partial(load_img, color_mode=color_mode, target_size=target_size, interpolation=interpolation)
        weights = frame[weight_col].to_numpy() if weight_col else None
        return self._from_files(found, load, weights, batch_size, shuffle, seed, save_to_dir, save_prefix, save_format)


def _with_files(frame: Any, column: str, directory: Any) -> Any:
    paths = [os.path.join(directory, str(name)) for name in frame[column]]
    is_image = np.array([path.lower().endswith(_ENDINGS) and os.path.isfile(path) for path in paths], bool)
    if not is_image.all():
        warn(f"{(~is_image).sum()} rows are left out, since they name no image file: {paths[is_image.argmin()]}, ...")
    return frame[is_image]


def _with_classes(frame: Any, column: str, classes: Any, takes_lists: bool) -> tuple[Any, dict[str, int]]:
    """The rows that have one of the classes, with numbers in place of their labels; and the number of each class."""
    for label in frame[column]:
        if not all(isinstance(one, str) for one in (_listed(label) if takes_lists else [label])):
            raise DataError(f'The labels in {column!r} must be strings, got {label!r}. Or pass `class_mode="raw"`.')
    if classes is None or not len(classes):
        classes = sorted({one for label in frame[column] for one in _listed(label)})
    numbers = {name: number for number, name in enumerate(dict.fromkeys(classes))}

    def numbered(label: Any) -> Any:
        return numbers[label] if isinstance(label, str) else [numbers[one] for one in label if one in numbers]

    frame = frame[np.array([any(one in numbers for one in _listed(label)) for label in frame[column]], bool)].copy()
    frame[column] = frame[column].astype(object).map(numbered)
    return frame, numbers
