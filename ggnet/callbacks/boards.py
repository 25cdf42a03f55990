"""Logs for TensorBoard, in the folders and under the tags that Keras uses."""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from ggnet.base import checks, names
from ggnet.base.checks import Flag, Natural
from ggnet.base.warning import warn
from ggnet.callbacks.callback import Callback, Level
from ggnet.errors import ArgumentError
from ggnet.layers.embedding import Embedding
from ggnet.layers.structure import walk, weights_by_name
from ggnet.networks.runtime import known_signature, runtime_of
from ggnet.networks.topology import Topology

if TYPE_CHECKING:
    from ggnet.callbacks.event_files import Run

__all__ = ["TensorBoard"]


def _local_folder(value: Any) -> str:
    if "://" in (path := checks.file_path(value)):
        raise checks.Expected("a local folder")
    return path


def _frequency(value: Any) -> int | str:
    return checks.one_of("epoch", "batch")(value) if isinstance(value, str) else checks.count(value)  # type: ignore[no-any-return]


def _metadata(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {checks.text(name): checks.file_path(path) for name, path in value.items()}
    return checks.optional(checks.file_path)(value)


class TensorBoard(Callback):
    """Writes the logs for TensorBoard, into the folders "train" and "validation". It needs tensorboardX."""

    log_dir: Annotated[str, _local_folder] = "logs"
    """A local folder. Look at it with `tensorboard --logdir`."""
    histogram_freq: Level = 0
    """Writes the weights' histograms every so many epochs. 0 never does."""
    write_graph: Flag = True
    """Whether to write the graph of a functional or Sequential model's layers."""
    write_images: Flag = False
    """Whether pictures of the weights go with the histograms. They need Pillow."""
    write_steps_per_second: Flag = False
    """Whether to log the speed of training."""
    update_freq: Annotated[int | str, _frequency] = "epoch"
    """"epoch"; or "batch" or a number of steps, which adds the logs within an epoch."""
    profile_batch: Annotated[Any, lambda value: value] = 0
    """Any but 0 only warns. Use `Model.profile`."""
    embeddings_freq: Natural = 0
    """Writes each `Embedding` table for the projector every so many epochs. 0 never does."""
    embeddings_metadata: Annotated[Any, _metadata] = None
    """The path of a file with the labels of a table's rows, or a dict of those by the layers' names."""

    def __post_init__(self) -> None:
        self._runs: dict[str, Run] = {}
        self._steps, self._marks = 0, dict[str, tuple[int, float]]()
        if self.profile_batch not in (0, None):
            warn("TensorBoard writes no profile, whatever `profile_batch` says. Use model.profile(x, y).")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runs": {}}

    def _run(self, name: str) -> "Run":
        from ggnet.callbacks.event_files import Run

        if name not in self._runs:
            self._runs[name] = Run(os.path.join(self.log_dir, name))
        return self._runs[name]

    def _scalars(self, run: str, pattern: str, logs: Mapping[str, Any], step: int) -> None:
        if logs and self._is_first_rank:
            self._run(run).scalars({pattern.format(name): value for name, value in logs.items()}, step)

    def _pace(self, span: str) -> dict[str, float]:
        """Since the last time that it was asked for this span."""
        now = self._steps, time.perf_counter()
        (steps, start), self._marks[span] = self._marks.get(span, now), now
        is_known = self.write_steps_per_second and now[0] > steps
        return {"steps_per_second": (now[0] - steps) / (now[1] - start)} if is_known else {}

    def _embeddings(self) -> dict[str, tuple[Any, str | None]]:
        layers, labels = [x for x in walk(self.model) if isinstance(x, Embedding)], self.embeddings_metadata
        known = [layer.name for layer in layers]
        for name in labels.keys() - known if isinstance(labels, dict) else ():
            raise ArgumentError(f"TensorBoard: the model has no Embedding {name!r}. {names.suggest(name, known)}")
        return {
            x.name: (x.get_weights()[0], labels.get(x.name) if isinstance(labels, dict) else labels) for x in layers
        }

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps = runtime_of(self.model).random.steps
        if self.embeddings_freq:
            self._embeddings()
        if self._is_first_rank:
            run, signature = self._run("train"), known_signature(self.model)
            if self.write_graph and isinstance(signature, Topology):
                run.graph(signature)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._pace("epoch")
        self._pace("batch")

    def _listens_to(self, event: str) -> bool:
        frequency = 1 if self.write_steps_per_second else self.update_freq
        return super()._listens_to(event) and not self._skips_batches(event, TensorBoard, frequency)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += 1
        if self.update_freq == "batch" or (isinstance(self.update_freq, int) and self._steps % self.update_freq == 0):
            self._scalars("train", "batch_{}", {**(logs or {}), **self._pace("batch")}, self._steps)

    def on_test_end(self, logs: Any = None) -> None:
        if self.model.optimizer is not None:
            self._scalars("validation", "evaluation_{}_vs_iterations", logs, int(self.model.optimizer.iterations))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        from ggnet.callbacks import event_files

        logs, optimizer = logs or {}, self.model.optimizer
        own = {name: value for name, value in logs.items() if not name.startswith("val_")}
        rate = {} if optimizer is None else {"learning_rate": float(optimizer.learning_rate)}
        self._scalars("train", "epoch_{}", own | rate | self._pace("epoch"), epoch)
        self._scalars("validation", "epoch_{}", {name[4:]: logs[name] for name in logs if name not in own}, epoch)
        if not self._is_first_rank:
            return
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            for name, weight in weights_by_name(self.model).items():
                self._run("train").histogram(f"{name}/histogram", values := weight.numpy(), epoch)
                if self.write_images and values.size > 1:
                    self._run("train").image(f"{name}/image", values, epoch)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            event_files.project(self.log_dir, self._embeddings())

    def on_train_end(self, logs: Any = None) -> None:
        while self._runs:
            self._runs.popitem()[1].close()
