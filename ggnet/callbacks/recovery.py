"""Callbacks for a run that goes wrong: one that is killed, and one that diverges."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ggnet.base import files
from ggnet.base.checks import Flag
from ggnet.base.warning import warn
from ggnet.callbacks.callback import Callback
from ggnet.callbacks.writers import FilePath, SaveFrequency
from ggnet.errors import FileFormatError, GgnetError, NonFiniteError, ShapeError, StateError
from ggnet.formats.gguf import backups
from ggnet.networks.runtime import runtime_of

__all__ = ["BackupAndRestore", "TerminateOnNaN"]

_NAMES = "latest.gguf", "previous.gguf"


class BackupAndRestore(Callback):
    """Backs up the run, so that the same `fit`, called again after a stop or a kill, goes on at the very batch.

    The run then ends as an undisturbed one would. List this callback last, so that it sees what the others did.
    """

    backup_dir: FilePath
    """A folder for this model's backups alone."""
    save_freq: SaveFrequency = "epoch"
    """"epoch", or a number of steps."""
    double_checkpoint: Flag = False
    """Whether the backup before is kept too, in case the latest gets damaged."""
    delete_checkpoint: Flag = True
    """Whether the backups are deleted when `fit` returns."""

    @property
    def _paths(self) -> list[str]:
        return [os.path.join(self.backup_dir, name) for name in _NAMES]

    def _found(self) -> backups.Backup | None:
        existing = [path for path in self._paths if os.path.exists(path)]
        try:
            return backups.read(existing[0]) if existing else None
        except FileFormatError as error:
            if len(existing) == 1:
                raise FileFormatError(f"{error} To start afresh, delete it.") from None
            warn(f"{error} The backup before it is used.")
        backup = backups.read(existing[1])
        # Or the next backup would push the damaged one into the place of the sound one.
        with contextlib.suppress(OSError):
            os.remove(existing[0])
        return backup

    @contextlib.contextmanager
    def _preparing(self, model: Any, go_to: Callable[[int], None], arrays: dict[str, Any]) -> Iterator[None]:
        if (backup := self._found()) is None:
            yield
            return
        go_to(backup.history.next_epoch)
        # The seed comes first, since it may choose the rows for validation. The weights wait until the model is built.
        own = runtime_of(model).random
        runtime_of(model).set_random(dataclasses.replace(own, seed=backup.random.seed))
        try:
            yield
            try:
                backups.restore(model, backup)
            except (FileFormatError, ShapeError) as error:
                raise type(error)(f"{error} Give each model a `backup_dir` of its own, or delete that file.") from None
        except GgnetError:
            runtime_of(model).set_random(own)
            raise
        arrays |= backup.arrays

    def _resume(self, logs: dict[str, Any]) -> None:
        if self._is_first_rank:
            with files.explained(self.backup_dir, "write"):
                os.makedirs(self.backup_dir, exist_ok=True)
            files.require_writable(self._paths[0])

    def _listens_to(self, event: str) -> bool:
        return super()._listens_to(event) and not self._skips_batches(event, BackupAndRestore, self.save_freq)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if isinstance(self.save_freq, int) and runtime_of(self.model).random.steps % self.save_freq == 0:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.save_freq == "epoch":
            self._save()

    def _save(self) -> None:
        if self._kept_counts is None:
            raise StateError("BackupAndRestore works only in `fit`. In a loop of your own, use model.save.")
        if self._is_first_rank:
            latest, previous = self._paths
            if self.double_checkpoint and os.path.exists(latest):
                with files.explained(previous, "write"):
                    os.replace(latest, previous)
            backups.write(self.model, latest, self._kept_arrays)

    def on_train_end(self, logs: Any = None) -> None:
        if self.delete_checkpoint and self._is_first_rank:
            folder = Path(self.backup_dir)
            with files.explained(self.backup_dir, "clear"):
                # With what a write that was killed has left. The latest goes last, so no older one can take its place.
                for path in (*folder.glob(f".{_NAMES[0]}.*.tmp"), *(folder / name for name in _NAMES[::-1])):
                    path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir()


class TerminateOnNaN(Callback):
    """Ends `fit` at a step that is not finite, where it would raise `NonFiniteError`.

    That step is not applied, and the epoch is logged with a loss of NaN.
    """

    raise_error: Flag = False
    """Whether to raise a RuntimeError instead."""

    def _stop(self, why: str) -> None:
        if self.raise_error:
            raise StateError(f"TerminateOnNaN: {why}")
        self._say(f"Invalid loss, terminating training. {why}")
        self.model.stop_training = True

    def _absorbs(self, error: NonFiniteError) -> bool:
        self._stop(str(error))
        return True

    def _listens_to(self, event: str) -> bool:
        # `fit` checks each step itself, which costs less.
        return super()._listens_to(event) and type(self) is not TerminateOnNaN

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(loss := float((logs or {}).get("loss", 0))):
            self._stop(f"The loss is {loss} at step {batch + 1}.")
