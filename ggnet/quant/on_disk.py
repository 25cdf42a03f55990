"""Listing and mixing any GGUF files, one tensor at a time."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import checks
from ggnet.errors import ArgumentError, FileFormatError
from ggnet.formats.blame import making_sense_of
from ggnet.formats.gguf import archive, container
from ggnet.graph.tensor import Array, Shape
from ggnet.models import load_model
from ggnet.networks.packing import values_of
from ggnet.quant.comparing import distance
from ggnet.quant.mixing import Swap, swapped_names


def require_new_output(output: str, *inputs: str | None) -> None:
    output = os.path.expanduser(output)
    for path in map(os.path.expanduser, filter(None, inputs)):
        if os.path.exists(output) and os.path.exists(path) and os.path.samefile(path, output):
            raise ArgumentError(f"The output {output} is the input {path}. Choose another name for it.")


class Listed(NamedTuple):
    """In a ggnet file, the name and shape are the weight's own, not those it is stored under."""

    name: str
    shape: Shape
    type: str
    bytes: int


class TensorFile:
    def __init__(self, reader: container.Reader) -> None:
        self.reader = reader
        self.archive = archive.Archive(reader) if archive.is_archive(reader) else None
        #: Each tensor's entry, as in the table of a ggnet file.
        self.entries: dict[str, Mapping[str, Any]] = {
            name: {"stored_as": name, "shape": info.shape, "role": "weight"} for name, info in reader.tensors.items()
        }
        if self.archive:
            self.entries = {
                f"{'' if entry['role'] == 'weight' else entry['role'] + ':'}{entry['name']}": entry
                for entry in self.archive.document["tensors"]
            }
        self.listing = {}
        for name, entry in self.entries.items():
            info = reader.info(entry["stored_as"])
            self.listing[name] = Listed(name, tuple(map(int, entry["shape"])), info.type.name, info.nbytes)

    def weight_shapes(self) -> dict[str, Shape]:
        return {name: self.listing[name].shape for name, entry in self.entries.items() if entry["role"] == "weight"}

    def values(self, name: str) -> Iterator[Array]:
        """In pieces. A ggnet file's tensor is one piece, checked against its checksum."""
        if self.archive:
            with making_sense_of(self.reader.path):
                return iter([values_of(self.archive.read(self.entries[name]))])
        if not (kind := self.reader.info(name).type).is_readable:
            raise FileFormatError(f"{self.reader.path}: ggml cannot read the values of {name!r}, of type {kind.name}.")
        return map(kind.values, self.reader.pieces(name))


@contextlib.contextmanager
def opened(filepath: Any) -> Iterator[TensorFile]:
    """A Keras file is opened as the GGUF file that it would be saved as."""
    path = checks.checked("open", "filepath", filepath, checks.file_path)
    with contextlib.ExitStack() as stack:
        if container.is_keras_file(path):
            model = load_model(path, backend="cpu")
            model.save(path := os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf"))
        reader = stack.enter_context(container.opened(path))
        with making_sense_of(path):
            file = TensorFile(reader)
        yield file


def inspect(path: str) -> tuple[dict[str, Any], list[Listed]]:
    """The metadata, with long values abridged, and the tensors. A ggnet file's checksums are checked."""

    def brief(value: Any) -> Any:
        if isinstance(value, list | np.ndarray):
            return [brief(item) for item in value] if len(value) <= 8 else f"({len(value)} items)"
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, str) and len(value) > 200:
            return f"({len(value)} characters)"
        return str(value) if isinstance(value, float) and not np.isfinite(value) else value

    with opened(path) as file:
        for name in file.entries if file.archive else ():
            file.values(name)
        return {key: brief(value) for key, value in file.reader.metadata.items()}, list(file.listing.values())


def _thawed(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The frozen marks that two files of one model share. Loading freezes whatever is still quantized."""
    own, other = ours.get("layers", []), theirs.get("layers", [])
    if not own or [layer["name"] for layer in own] != [layer["name"] for layer in other]:
        return {}
    return {
        "layers": [a if a["trainable"] else b for a, b in zip(own, other, strict=True)],
        "frozen": sorted(set(ours["frozen"]) & set(theirs["frozen"])),
    }


def mix(first: str, second: str, output: str, pattern: str) -> list[Swap]:
    """As `gg.mix`. Everything but the swapped tensors comes from `first`, except an optimizer's state."""
    output = checks.checked("mix", "output", output, checks.file_path)
    with opened(first) as a, opened(second) as b:
        require_new_output(output, first, second)
        a.reader.require_whole()
        b.reader.require_whole()
        if bool(a.archive) != bool(b.archive):
            raise ArgumentError(f"Only one of {first} and {second} is a ggnet model, and the two kinds do not mix.")
        chosen = swapped_names("mix", pattern, a.weight_shapes(), b.weight_shapes())
        report = [
            Swap(name, b.listing[name].type, *distance(zip(a.values(name), b.values(name), strict=True)))
            for name in chosen
        ]
        sources = dict.fromkeys(a.weight_shapes(), a) | dict.fromkeys(chosen, b)
        tensors, table = {}, []
        for name, source in sources.items():
            key, entry = a.entries[name]["stored_as"], source.entries[name]
            tensors[key] = source.reader, entry["stored_as"]
            table.append({**entry, "stored_as": key})
        texts = {}
        if a.archive and b.archive:
            with making_sense_of(first):
                document = a.archive.document | {"tensors": table}
                if any(a.listing[name].type != "f32" == b.listing[name].type for name in chosen):
                    document |= _thawed(document, b.archive.document)
                texts = archive.sealed(document, output)
        a.reader.rewrite(output, texts, tensors)
    return report
