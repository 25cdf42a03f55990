"""TensorBoard's files, through tensorboardX. Each event is on disk when the call returns."""

import contextlib
import importlib.util
import io
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnet.base import files, names, tree
from ggnet.base.tree import Slot
from ggnet.errors import MissingExtraError
from ggnet.graph.tensor import Array
from ggnet.networks.topology import Topology

try:
    from google.protobuf import text_encoding
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto import event_pb2, graph_pb2
except ImportError:
    raise MissingExtraError("TensorBoard needs tensorboardX. Install it: pip install tensorboardX") from None

_BINS = 30


class Run:
    """One folder of events. `SummaryWriter` is not used, because its thread would swallow a write's error."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        with files.explained(folder, "write"):
            os.makedirs(folder, exist_ok=True)
            # The name tells only the second, and a second run within it would replace the first.
            self._writer = EventsWriter(os.path.join(folder, "events"), f".{time.time_ns()}.{os.getpid()}")
        self.close = weakref.finalize(self, _close, self._writer)

    def _write(self, events: list[dict[str, Any]], step: int) -> None:
        with files.explained(self._folder, "write"):
            for event in events:
                self._writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, **event))
            self._writer.flush()

    def scalars(self, logs: Mapping[str, Any], step: int) -> None:
        """A log of several numbers gives a curve for each, and one that is no number gives none."""
        curves: dict[str, float] = {}
        for tag, value in logs.items():
            if isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
                numbers = np.ravel(value).astype(float)
                curves |= {tag if numbers.size == 1 else f"{tag}/{n}": x for n, x in enumerate(numbers)}
        self._write([{"summary": summary.scalar(tag, x)} for tag, x in curves.items()], step)

    def histogram(self, tag: str, values: Array, step: int) -> None:
        if (finite := values[np.isfinite(values)]).size:
            self._write([{"summary": summary.histogram(tag, finite, _BINS)}], step)

    def image(self, tag: str, values: Array, step: int) -> None:
        """The values as a matrix that lies on its long side, from black for the lowest to white for the highest."""
        if importlib.util.find_spec("PIL") is None:
            raise MissingExtraError("TensorBoard's `write_images` needs Pillow. Install it: pip install pillow")
        matrix = np.nan_to_num(values.reshape(-1, values.shape[-1] if values.ndim else 1).astype(float))
        shades = (matrix - matrix.min()) / (np.ptp(matrix) or 1)
        picture = summary.image(tag, shades.T if len(shades) > shades.shape[1] else shades, dataformats="HW")
        self._write([{"summary": picture}], step)

    def graph(self, topology: Topology) -> None:
        """One node for each call of a layer."""
        graph, inputs, steps = graph_pb2.GraphDef(), topology.input_layers, topology.steps
        titles = names.distinct(layer.name for layer in [*inputs, *(step.layer for step in steps)])
        sources = titles[: len(inputs)]
        for title in sources:
            graph.node.add(name=title, op="InputLayer")
        for title, step in zip(titles[len(inputs) :], steps, strict=True):
            used = [sources[x.number] for x in tree.leaves((step.args, step.kwargs)) if isinstance(x, Slot)]
            graph.node.add(name=title, op=type(step.layer).__name__, input=used)
            sources += [title] * step.output_count
        self._write([{"graph_def": graph.SerializeToString()}], 0)


def _close(writer: Any) -> None:
    # All that was written has been flushed, or has raised then.
    with contextlib.suppress(OSError):
        writer.close()


def project(folder: str, tables: Mapping[str, tuple[Array, str | None]]) -> None:
    """The files of the embedding projector. Each table comes with the path of its rows' labels."""

    def quoted(text: str) -> str:
        return f'"{text_encoding.CEscape(text.encode(), False)}"'

    contents, config = {}, ""
    for number, (name, (table, labels)) in enumerate(tables.items()):
        np.savetxt(rows := io.BytesIO(), table, "%.9g", "\t")
        contents[os.path.join(folder, file := f"embeddings_{number}.tsv")] = [rows.getvalue()]
        fields = {"tensor_name": name, "tensor_path": file} | ({"metadata_path": labels} if labels else {})
        config += f"embeddings {{ {' '.join(f'{key}: {quoted(text)}' for key, text in fields.items())} }}\n"
    files.write(contents | {os.path.join(folder, "projector_config.pbtxt"): [config.encode()]})
