"""The importance matrix: how much each input of each weight matrix is used."""

import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.backend.devices import Device
from ggnet.backend.process import LOCK
from ggnet.base import checks, names, tree
from ggnet.base.progress import Progress, verbosity
from ggnet.data.dataset import Dataset, Rows
from ggnet.data.feeds import ArrayFeed, Feed, Limit, SourceFeed, Turn
from ggnet.data.mapped import dataset_of
from ggnet.data.sources import Source, is_source, refuse_beside_source
from ggnet.errors import ArgumentError, DataError
from ggnet.formats.gguf import imatrix
from ggnet.formats.gguf.imatrix import Entry
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.noise import Position
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.structure import quantizable, title_of, weights_by_name
from ggnet.models.model import Model, PathLike
from ggnet.networks import prediction
from ggnet.networks.network import a_model
from ggnet.networks.preprocessor import complete_inputs
from ggnet.networks.runtime import require_ready, runtime_of, signature_of
from ggnet.tracing.function import Function, InputSpec


class Importance(Mapping[str, Array]):
    """Maps each weight matrix's name to the mean square of each of its inputs. Two of one model add up with `+`.

    `gg.importance` and `Importance.load` make one.

    The argument `contents` is for their use only.
    """

    def __init__(self, contents: imatrix.Contents) -> None:
        self._contents = checks.checked(
            "Importance", "contents", contents, checks.instance_of(imatrix.Contents, "made by gg.importance")
        )
        self._entries: dict[str, Entry] = contents.entries

    @property
    def sums(self) -> dict[str, Array]:
        """Per weight, the squares of each input, summed over all rows."""
        return {name: entry.sums.copy() for name, entry in self._entries.items()}

    @property
    def counts(self) -> dict[str, float]:
        """Per weight, the number of rows that it multiplied."""
        return {name: entry.count for name, entry in self._entries.items()}

    def __getitem__(self, name: str) -> Array:
        return self._entries[name].sums / (self._entries[name].count or 1)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        same_rows = isinstance(other, Importance) and self.counts == other.counts
        return same_rows and all(np.array_equal(self[name], other[name]) for name in self)  # type: ignore[index]

    def __add__(self, other: Any) -> "Importance":
        if not isinstance(other, Importance):
            return NotImplemented
        entries = {}
        for name in self._entries | other._entries:
            ours, theirs = self._entries.get(name), other._entries.get(name)
            if not (ours and theirs and theirs.fits(ours.sums.size, ours.checksum)):
                raise ArgumentError(f"The two importance matrices are from different models: they differ at {name!r}.")
            entries[name] = Entry(ours.sums + theirs.sums, ours.count + theirs.count, ours.checksum or theirs.checksum)
        first, second = self._contents, other._contents
        datasets = list(dict.fromkeys(first.datasets + second.datasets))
        return Importance(imatrix.Contents(entries, datasets, first.chunks + second.chunks, first.chunk_size))

    def __radd__(self, other: Any) -> "Importance":
        # `sum` starts from 0.
        return self if isinstance(other, int) and not other else NotImplemented

    def save(self, filepath: PathLike) -> None:
        """Writes it to `filepath`, in llama.cpp's GGUF form."""
        imatrix.write(checks.checked("save", "filepath", filepath, checks.file_path), self._contents)

    @classmethod
    def load(cls, filepath: PathLike) -> "Importance":
        """Reads `filepath`, in llama.cpp's GGUF form or as its older imatrix.dat."""
        return cls(imatrix.read(checks.checked("load", "filepath", filepath, checks.file_path)))

    def _require_from(self, model: Model) -> None:
        """The model may have more matrices, such as those of a new head."""
        matrices = quantizable(model)
        weights = {name: weight for name, weight in weights_by_name(model).items() if weight in matrices}
        for name, entry in self._entries.items():
            if name not in weights:
                why = f"has no weight matrix {name!r}. {names.suggest(name, weights)}"
            elif entry.sums.size != (columns := matrices[weights[name]].columns):
                why = f"has {columns} inputs to {name!r}, not {entry.sums.size}."
            elif not entry.fits(columns, _checksum(weights[name])):
                why = f"has other values in {name!r}. After more training, collect it again."
            else:
                continue
            raise ArgumentError(f"The importance matrix is from another model: {title_of(model)} {why}")

    def __repr__(self) -> str:
        return f"<Importance of {len(self)} weight matrices, from {self._contents.chunks} batches>"


def _checksum(weight: Variable) -> str:
    return f"{zlib.crc32(weight.numpy().data):08x}"


class _Collector(Function):
    def __init__(self, device: Device, specs: Sequence[InputSpec], model: Model) -> None:
        def body(*inputs: Tensor) -> list[Tensor]:
            current, totals = trace.current(), dict[Variable, Tensor]()
            current.matrix_inputs = []
            current.is_sealed = True
            model.predict_step(tree.refill(signature_of(model).inputs, prediction.offered(inputs)))
            current.updates.clear()
            for weight, rows, real in current.matrix_inputs:
                squares = f.reshape(f.square(rows * f.expand_dims(real, -1)), (-1, rows.shape[-1]))
                total = f.concatenate([f.sum(squares, 0), f.sum(real)[None]])
                totals[weight] = totals[weight] + total if weight in totals else total
            self.weights = list(totals)
            return list(totals.values())

        super().__init__(device, specs, body)


def _feed(model: Model, x: Any, batch_size: Any) -> Feed:
    def convert(x: Any, *targets: Any, lazy: bool = False) -> Dataset:
        return dataset_of(prediction.input_arrays(model, complete_inputs(model, x), lazy=lazy))

    if not is_source(x):
        return ArrayFeed(convert(x, lazy=True), prediction.batch_size_of("importance", batch_size), Limit())
    refuse_beside_source("importance", batch_size=batch_size)
    return SourceFeed(Source(x, "x"), convert, Limit())


def _measure(model: Model, data: Dataset, rows: Rows, count: int, step: int) -> dict[Variable, Array]:
    """One batch's sums of squares for each weight, followed by its number of rows."""
    runtime, specs = runtime_of(model), prediction.batch_specs(model, data, count)
    with LOCK:
        collector = runtime.function(model, ("importance", specs), lambda device: _Collector(device, specs, model))
        data.check(collector)
        data.filler(collector.inputs)(rows)
        collector.draw(Position(runtime.random.seed, -step))
        collector.run(rows)
        return {weight: y.astype(float) for weight, y in zip(collector.weights, collector.outputs, strict=True)}


def importance(model: Model, x: Any, batch_size: int | None = None, verbose: int | str = "auto") -> Importance:
    """Measures how large each input of each weight matrix is, so that `gg.quantize` can favour the weights that count.

    Padded positions are left out. After more training, collect it again.

    Args:
        model: A built model.
        x: Typical data, in any form that `predict` takes.
        batch_size: The rows computed at once. None is 32.
        verbose: As in `predict`.

    Returns:
        An `Importance`.
    """
    require_ready(checks.checked("importance", "model", model, a_model))
    level, totals, counts = verbosity("importance", verbose), dict[Variable, Array](), list[int]()
    with _feed(model, x, batch_size) as feed, Progress(level, feed.steps, "importance") as progress:
        for data, batches in feed.parts(Turn()):
            for rows, count in batches:
                counts.append(count)
                for weight, sums in _measure(model, data, rows, count, len(counts)).items():
                    totals[weight] = totals.get(weight, 0) + sums
                if time.monotonic() >= progress.due:
                    progress.show(len(counts))
        progress.finish({}, len(counts))
    entries = {}
    for name, weight in weights_by_name(model).items():
        if weight in totals:
            if not np.isfinite(totals[weight]).all():
                raise DataError(f"The squares of the inputs to {name!r} overflow float32. Scale the data.")
            entries[name] = Entry(totals[weight][:-1], float(totals[weight][-1]), _checksum(weight))
    return Importance(imatrix.Contents(entries, [f"{sum(counts)} rows"], len(counts), max(counts)))
