"""Finding, labelling and splitting the files of a directory, in Keras's order."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggnet.base import checks, files
from ggnet.base.warning import warn
from ggnet.data import elements, pipeline
from ggnet.data.pipeline import Dataset
from ggnet.errors import ArgumentError, DataError
from ggnet.graph.tensor import Array

#: Those of the files that macOS puts beside each real one, on disks and in archives that are not its own.
_SHADOW = "._"


def folders_in(directory: str) -> list[str]:
    with files.explained(directory, "list"), os.scandir(directory) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))


def files_in(folder: str, endings: tuple[str, ...], follow_links: bool) -> Iterator[str]:
    def fail(error: OSError) -> None:
        with files.explained(error.filename, "list"):
            raise error

    for root, _, names in sorted(os.walk(folder, onerror=fail, followlinks=follow_links)):
        for name in sorted(names):
            if name.lower().endswith(endings) and not name.startswith(_SHADOW):
                yield os.path.join(root, name)


@dataclass
class Directory:
    """The arguments that all the `*_dataset_from_directory` functions share."""

    owner: str
    endings: tuple[str, ...]
    directory: Any
    labels: Any
    label_mode: str | None
    class_names: Any
    shuffle: bool
    seed: int | None
    validation_split: float | None
    subset: str | None
    follow_links: bool
    verbose: bool

    def __post_init__(self) -> None:
        self.validation_split = self.validation_split or None
        for name, check in {
            "directory": checks.file_path,
            "labels": _labels,
            "label_mode": checks.one_of("int", "categorical", "binary", None),
            "class_names": checks.optional(checks.sequence(checks.text)),
            "shuffle": checks.flag,
            "seed": checks.optional(checks.integer(0, 2**32 - 1)),
            "validation_split": checks.optional(checks.share),
            "subset": checks.one_of("training", "validation", "both", None),
        }.items():
            setattr(self, name, self.checked(name, getattr(self, name), check))
        if self.label_mode is None:
            self.labels = None
        if self.class_names is not None and self.labels != "inferred":
            raise ArgumentError(f'{self.owner}: `class_names` needs `labels="inferred"` and a `label_mode`.')
        if bool(self.validation_split) != bool(self.subset):
            raise ArgumentError(f"{self.owner}: `validation_split` and `subset` must be given together.")
        if self.subset and self.shuffle and self.seed is None:
            raise ArgumentError(f"{self.owner}: a shuffled split needs a `seed`, or its two subsets would overlap.")

    def checked(self, name: str, value: Any, check: checks.Check) -> Any:
        return checks.checked(self.owner, name, value, check)

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line)

    def _classes(self) -> list[str]:
        found = folders_in(self.directory)
        if self.class_names is None:
            return found
        if not set(self.class_names) <= set(found) or len(set(self.class_names)) < len(self.class_names):
            raise ArgumentError(
                f"{self.owner}: `class_names` must name folders of {self.directory}, each once. "
                f"It has {found!r:.300}, got {list(self.class_names)!r:.300}."
            )
        return list(self.class_names)

    def _index(self) -> tuple[list[str], Array | None, list[str] | None]:
        """The files, their labels, and the names of the classes."""
        is_inferred = self.labels == "inferred"
        folders = self._classes() if is_inferred else [""]
        groups = [list(files_in(os.path.join(self.directory, x), self.endings, self.follow_links)) for x in folders]
        if not (paths := [path for group in groups for path in group]):
            where, hint = ("the class folders of ", " For files with no classes, pass `labels=None`.")
            raise DataError(
                f"{self.owner} found no file that ends in {', '.join(self.endings)} in {where * is_inferred}"
                f"{self.directory}.{hint * is_inferred}"
            )
        if is_inferred:
            if empty := [folder for folder, group in zip(folders, groups, strict=True) if not group]:
                warn(f"The folders {empty!r:.300} of {self.directory} count as classes, but have no usable file.")
            return paths, np.repeat(np.arange(len(groups), dtype=np.int32), list(map(len, groups))), folders
        if self.labels is None:
            return paths, None, None
        if len(self.labels) != len(paths):
            raise ArgumentError(f"{self.owner}: got {len(self.labels)} `labels` for {len(paths)} files.")
        labels = elements.element(list(self.labels))
        return paths, labels, [str(label) for label in sorted(set(self.labels))]

    def _encoder(self, labels: Array, classes: list[str]) -> Callable[[int], Array]:
        if self.label_mode == "binary":
            if len(classes) != 2:
                raise ArgumentError(f'{self.owner}: `label_mode="binary"` needs 2 classes, got {classes!r:.300}.')
            return lambda row: labels[row, None].astype(np.float32)
        if self.label_mode == "categorical":
            if not np.isin(labels, np.arange(len(classes))).all():
                raise DataError(f"{self.owner}: one-hot `labels` must be the numbers from 0 to {len(classes) - 1}.")
            return lambda row: (np.arange(len(classes)) == labels[row]).astype(np.float32)
        return lambda row: labels[row, ...]

    def _subsets(self, count: int) -> dict[str | None, Array]:
        """The numbers of the files in each subset that is asked for."""
        order = np.arange(count)
        # With no seed this order is arbitrary, and the shuffle of each pass is enough.
        if self.shuffle and self.seed is not None:
            np.random.RandomState(self.seed).shuffle(order)
        if not self.validation_split:
            return {None: order}
        if not (held := int(self.validation_split * count)):
            raise DataError(
                f"{self.owner}: `validation_split={self.validation_split}` of {count} files holds out none."
            )
        parts = {"training": order[:-held], "validation": order[-held:]}
        return {name: rows for name, rows in parts.items() if self.subset in (name, "both")}

    def datasets(self, load: Callable[[str], Array], threads: int, batch: Callable[[Dataset], Dataset]) -> Any:
        """One dataset, or a list of two. `load` reads one file."""
        paths, labels, classes = self._index()
        self._say(f"Found {len(paths)} files" + (f" belonging to {len(classes)} classes." if classes else "."))
        label_of = None if labels is None else self._encoder(labels, classes or [])

        def example(row: int) -> Any:
            return load(paths[row]) if label_of is None else (load(paths[row]), label_of(row))

        results = []
        for name, rows in self._subsets(len(paths)).items():
            if name:
                self._say(f"Using {len(rows)} files for {name}.")
            chosen = pipeline.listed(rows)
            if self.shuffle and (name, self.subset) != ("validation", "both"):
                chosen = chosen.shuffle(len(rows), self.seed)
            dataset = batch(pipeline.loaded(chosen, example, threads))
            dataset.class_names, dataset.file_paths = classes, [paths[row] for row in rows]
            results.append(dataset)
        return results if self.subset == "both" else results[0]


def _labels(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "inferred"):
        return value
    if isinstance(value, list | tuple | np.ndarray) and all(np.ndim(label) == 0 for label in value):
        return tuple(value.tolist() if isinstance(value, np.ndarray) else value)
    raise checks.Expected('"inferred", None, or a list with one label for each file')
