"""ggnet's layer on top of GGUF: one JSON document, and tensors under their full names, all checksummed."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ggnet.backend.packed import PACKED_TYPES, Packed
from ggnet.base import checks
from ggnet.errors import FileFormatError
from ggnet.formats import limits
from ggnet.formats.blame import making_sense_of
from ggnet.formats.gguf import container
from ggnet.graph.matrices import Matrix
from ggnet.networks.packing import Held
from ggnet.version import __version__

#: Each version only adds to those before it, so one reader serves all.
FORMAT_VERSION = 2
_ARCHITECTURE = "ggnet"
_LAYOUTS = {True: "padded_columns", False: "padded_rows"}


def _checksum(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _require_short(text: str, path: str) -> None:
    if len(text) > limits.MOST_DOCUMENT_BYTES:
        raise FileFormatError(f"The description of {path} is past the limit of {limits.MOST_DOCUMENT_BYTES:,} bytes.")


def sealed(document: dict[str, Any], path: str) -> dict[str, str]:
    """The metadata that holds a document. What could not be loaded is not saved."""
    limits.require_within_limits(document, path)
    _require_short(text := json.dumps(document, allow_nan=False), path)
    return {"ggnet.document": text, "ggnet.document_sha256": _checksum(text.encode())}


def write(path: str, document: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Held]]) -> None:
    """`tensors` maps a role, such as "weight", to values by name."""
    table, stored = [], dict[str, Held]()
    for role, group in tensors.items():
        for name, held in group.items():
            key = container.stored_name(name if role == "weight" else f"{role}/{name}", len(stored), stored)
            entry: dict[str, Any] = {"role": role, "name": name, "stored_as": key, "shape": held.shape}
            if isinstance(held, Packed):
                stored[key], data = held, held.data()
                entry |= {"layout": _LAYOUTS[held.matrix.transposed], "type": held.type.name}
                entry |= {"error": held.error, "reason": held.reason}
            else:
                last = held.shape[1 - container.MOST_AXES :]
                shape = (-1, *last) if held.ndim >= container.MOST_AXES else held.shape or (1,)
                stored[key] = data = np.ascontiguousarray(held).reshape(shape)
                entry["layout"] = "row_major"
            table.append(entry | {"sha256": _checksum(data.data)})
    metadata = {"ggnet.format_version": FORMAT_VERSION, "ggnet.written_by": __version__}
    container.write(path, _ARCHITECTURE, metadata | sealed({**document, "tensors": table}, path), stored)


class Archive:
    def __init__(self, reader: container.Reader) -> None:
        self.reader, self.path = reader, reader.path
        metadata = reader.metadata
        if not is_archive(reader):
            kind = metadata.get("general.architecture", metadata.get("general.type"))
            raise FileFormatError(
                f"{self.path} is a GGUF file of {kind!r:.100}, not a ggnet model. Try gg.pretrained.load."
            )
        if type(version := metadata.get("ggnet.format_version")) is not int or version < 1:
            raise reader.damaged("it has no format version")
        if version > FORMAT_VERSION:
            raise FileFormatError(
                f"{self.path} has format version {version}, from ggnet {metadata.get('ggnet.written_by')}. "
                f"This is ggnet {__version__}, which reads up to version {FORMAT_VERSION}. Upgrade ggnet."
            )
        _require_short(text := metadata["ggnet.document"], self.path)
        if _checksum(text.encode()) != metadata["ggnet.document_sha256"]:
            raise reader.damaged("the checksum of its description is wrong")
        self.document: dict[str, Any] = json.loads(text)
        limits.require_within_limits(self.document, self.path)
        table = self.document["tensors"]
        if not all(isinstance(entry[key], str) for entry in table for key in ("role", "name", "stored_as")):
            raise reader.damaged("it lists a tensor without a name")
        if len({entry["stored_as"] for entry in table}) < len(table):
            raise reader.damaged("it lists a tensor twice")

    def entries(self, role: str) -> dict[str, dict[str, Any]]:
        return {entry["name"]: entry for entry in self.document["tensors"] if entry["role"] == role}

    def read(self, entry: Mapping[str, Any]) -> Held:
        name, shape = entry["name"], checks.checked("load", "shape", entry["shape"], checks.sequence(checks.count))
        (stored_shape, kind, _), data = self.reader.info(entry["stored_as"]), self.reader.read(entry["stored_as"])
        if _checksum(data.data) != entry["sha256"]:
            raise self.reader.damaged(f"the checksum of the tensor {name!r} is wrong")
        # No checksum covers the header, and some types have blocks of the same size. Version 1 does not note them.
        if entry.get("type", kind.name) != kind.name:
            raise self.reader.damaged(f"the tensor {name!r} was not saved as {kind.name}")
        if entry["layout"] == "row_major" and kind.name == ("i64" if entry["role"] in ("state", "array") else "f32"):
            return kind.values(data).reshape(shape)
        if entry["layout"] in _LAYOUTS.values() and kind.name in PACKED_TYPES and entry["role"] == "weight":
            rows, padded = stored_shape
            columns, rest = divmod(math.prod(shape), rows)
            if not rest and kind.padded(columns) == padded:
                packed = Packed.of(kind, Matrix(rows, columns, entry["layout"] == _LAYOUTS[True]), shape, data)
                packed.error, packed.reason = float(entry["error"]), str(entry["reason"])
                return packed
        raise self.reader.damaged(f"the tensor {name!r} has an unknown type or layout")

    def tensors(self, role: str) -> dict[str, Any]:
        """Arrays by name. Only a weight can be `Packed`."""
        return {name: self.read(entry) for name, entry in self.entries(role).items()}


def is_archive(reader: container.Reader) -> bool:
    return str(reader.metadata.get("general.architecture")) == _ARCHITECTURE


@contextlib.contextmanager
def opened(filepath: Any, of_adapters: bool = False) -> Iterator[Archive]:
    path = checks.checked("load", "filepath", filepath, checks.file_path)
    with container.opened(path) as reader, making_sense_of(path):
        if bool((file := Archive(reader)).entries("adapter")) != of_adapters:
            why = "is no file from gg.save_lora" if of_adapters else "holds only adapters. Use gg.load_lora"
            raise FileFormatError(f"{path} {why}.")
        yield file
