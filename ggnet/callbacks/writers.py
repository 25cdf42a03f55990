"""Callbacks that write files."""

import csv
import io
import os
import re
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks, files
from ggnet.base.checks import Flag, Text
from ggnet.callbacks.callback import Callback
from ggnet.callbacks.monitoring import Monitor, OptionalNumber
from ggnet.errors import ArgumentError, GgnetError
from ggnet.networks.runtime import runtime_of

__all__ = ["CSVLogger", "ModelCheckpoint"]

FilePath = Annotated[str, checks.file_path]
SaveFrequency = Annotated[int | str, lambda value: value if value == "epoch" else checks.count(value)]


class ModelCheckpoint(Monitor):
    """Saves the model during `fit`: each time, or only when it is the best so far.

    A path that cannot be written raises before the first step.
    """

    filepath: FilePath
    """The GGUF file. It may hold fields such as `{epoch}`, which counts from 1, and `{val_loss:.3f}`."""
    monitor: Text = "val_loss"
    _: KW_ONLY
    save_best_only: Flag = False
    """Whether to save only when `monitor` has improved. A model that has been trained before then never replaces a file
    that holds a better score."""
    save_weights_only: Flag = False
    """Whether to write as `save_weights` does, and not as `save`."""
    save_freq: SaveFrequency = "epoch"
    """"epoch", or a number of steps."""
    initial_value_threshold: OptionalNumber = None
    """With `save_best_only`, the value that the first save must beat."""

    _positions = "verbose save_best_only save_weights_only mode save_freq initial_value_threshold"

    def on_train_begin(self, logs: Any = None) -> None:
        earlier = getattr(self, "best", None)
        runtime = runtime_of(self.model)
        self._is_resumed = bool(self._param("initial_epoch", 0) or runtime.random.steps or runtime.was_loaded)
        self._epoch = self._steps = 0
        if self.save_best_only:
            if self.save_freq != "epoch" and self.monitor.startswith("val_"):
                raise ArgumentError(
                    f"ModelCheckpoint: {self.monitor!r} is not known between epochs, so `save_freq` cannot be a number."
                )
            self._start_watching()
            self.best = self.initial_value_threshold if earlier is None else earlier
        self._require_saveable()

    def _require_saveable(self) -> None:
        """Now, so that a mistake does not cost an epoch."""
        from ggnet.formats.gguf import model_file

        known_logs = self._param("metrics", ())
        for name in re.findall(r"(?<!{){(val_\w+)", self.filepath):
            is_logged = name in known_logs and self.save_freq == "epoch"
            if name.removeprefix("val_") in known_logs and not is_logged:
                raise ArgumentError(
                    f"ModelCheckpoint cannot fill in {self.filepath!r}: only an epoch with validation logs {name!r}."
                )
        if self._is_first_rank:
            # A part with fields has to wait, so another name in the last known folder stands in.
            known, field, _ = self.filepath.partition("{")
            self._make_folder(known)
            model_file.require_saveable(self.model, known + field, self.save_weights_only)

    def _make_folder(self, path: str) -> None:
        with files.explained(self.filepath, "write"):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def _listens_to(self, event: str) -> bool:
        return super()._listens_to(event) and not self._skips_batches(event, ModelCheckpoint, self.save_freq)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += 1
        if isinstance(self.save_freq, int) and self._steps % self.save_freq == 0:
            self._save({"batch": batch + 1, **logs})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self.save_freq == "epoch":
            self._save(logs or {})

    def _save(self, logs: dict[str, Any]) -> None:
        from ggnet.formats.gguf import model_file

        current = self._current(logs) if self.save_best_only else None
        if self.save_best_only and (current is None or not self._beats(current, self.best)):
            return
        try:
            path = self.filepath.format(**{**logs, "epoch": self._epoch + 1})
        except (KeyError, IndexError, ValueError, TypeError, AttributeError) as error:
            raise ArgumentError(
                f"ModelCheckpoint cannot fill in {self.filepath!r} ({error}). It knows: epoch, {', '.join(logs)}."
            ) from None
        if not self._is_first_rank:
            self.best = current
            return
        if current is not None and self._is_resumed:
            try:
                stored = model_file.scores_in(path, self.model).get(self.monitor)
            except GgnetError:
                stored = None
            if isinstance(stored, float) and not self._beats(current, stored) and self._beats(stored, None):
                self.best = stored
                if self.verbose or self._param("verbose", 0):
                    print(f"Epoch {self._epoch + 1}: keeping {path}, whose {self.monitor} of {stored:.4g} is no worse.")
                return
        self._make_folder(path)
        scores = {name: float(value) for name, value in logs.items() if isinstance(value, float | np.floating)}
        (model_file.save_weights if self.save_weights_only else model_file.save_model)(self.model, path, scores=scores)
        self.best = current
        if self.verbose:
            print(f"Epoch {self._epoch + 1}: saved {path}.")


def _one_character(value: Any) -> str:
    if len(checks.text(value)) != 1 or value in '"\r\n':
        raise checks.Expected("one character, other than a quote or a line break")
    return str(value)


class CSVLogger(Callback):
    """Writes one row of logs per epoch. The first column is "epoch", which counts from 0."""

    filename: FilePath
    """The file to write."""
    separator: Annotated[str, _one_character] = ","
    """The one character between the columns."""
    append: Flag = False
    """Whether to continue a file that exists, under that file's columns."""

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_first_rank:
            return
        self._is_device = files.is_device(self.filename)
        text = self._old_log() if self.append and os.path.exists(self.filename) and not self._is_device else ""
        self._columns = next(csv.reader(text.splitlines()[:1], delimiter=self.separator), [])
        if missing := [name for name in ("epoch", *self._param("metrics", ())) if text and name not in self._columns]:
            raise ArgumentError(f"CSVLogger cannot append to {self.filename}: it has no column {missing[0]!r}.")
        if text or self._is_device:
            files.append(self.filename, b"\r\n" if text[-1:] not in ("", "\n", "\r") else b"")
        else:
            # An old log is replaced only by the first new row, so a `fit` that is refused loses nothing.
            files.require_writable(self.filename)

    def _old_log(self) -> str:
        try:
            with files.explained(self.filename, "read"), open(self.filename, newline="", encoding="utf-8-sig") as file:
                return file.read()
        except UnicodeDecodeError:
            raise ArgumentError(f"CSVLogger cannot append to {self.filename}: it is not UTF-8 text.") from None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._is_first_rank:
            return
        row = {"epoch": epoch} | {name: np.asarray(value).tolist() for name, value in logs.items()}
        is_new, text = not self._columns, io.StringIO(newline="")
        columns = self._columns or ["epoch", *sorted({*logs, *self._param("metrics", ())} - {"epoch"})]
        csv.writer(text, delimiter=self.separator).writerows([columns] * is_new + [[row.get(x, "NA") for x in columns]])
        if is_new and not self._is_device:
            files.write({self.filename: [text.getvalue().encode()]})
        else:
            files.append(self.filename, text.getvalue().encode())
        self._columns = columns
