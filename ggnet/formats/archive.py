"""ggnet's layer on top of GGUF: one JSON document, and tensors under their full names, all checksummed."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.codec import UnknownObjectError
from ggnet.errors import BackendError, FileAccessError, FileFormatError, OutOfMemoryError
from ggnet.formats import container
from ggnet.graph.tensor import Array
from ggnet.version import __version__

FORMAT_VERSION = 1
_ARCHITECTURE = "ggnet"


def _checksum(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _stored_name(name: str, number: int, taken: Mapping[str, Any]) -> str:
    """GGUF's names are short C strings. The full name is in the document."""
    encoded = name.encode(errors="replace")
    if len(encoded) <= container.MOST_NAME_BYTES and name.isprintable() and "~" not in name and name not in taken:
        return name
    return f"{number}~{encoded[-48:].decode(errors='ignore').replace(chr(0), '')}"


def write(path: str, document: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Array]]) -> None:
    """`tensors` maps a role, such as "weight", to arrays by name."""
    table, stored = [], dict[str, Array]()
    for role, group in tensors.items():
        for name, array in group.items():
            key = _stored_name(name if role == "weight" else f"{role}/{name}", len(stored), stored)
            last = array.shape[1 - container.MOST_AXES :]
            shape = (-1, *last) if array.ndim >= container.MOST_AXES else array.shape or (1,)
            stored[key] = np.ascontiguousarray(array).reshape(shape)
            entry = {"role": role, "name": name, "stored_as": key, "shape": array.shape, "layout": "row_major"}
            table.append(entry | {"sha256": _checksum(stored[key].data)})
    text = json.dumps({**document, "tensors": table}, allow_nan=False)
    metadata: dict[str, str | int] = {
        "ggnet.format_version": FORMAT_VERSION,
        "ggnet.written_by": __version__,
        "ggnet.document": text,
        "ggnet.document_sha256": _checksum(text.encode()),
    }
    container.write(path, _ARCHITECTURE, metadata, stored)


class Archive:
    def __init__(self, reader: container.Reader) -> None:
        self._reader, self.path = reader, reader.path
        metadata = reader.metadata
        if metadata.get("general.architecture") != _ARCHITECTURE:
            raise FileFormatError(
                f"{self.path} is a GGUF file of {metadata.get('general.architecture')!r}, not a ggnet model."
            )
        if (version := metadata["ggnet.format_version"]) != FORMAT_VERSION:
            raise FileFormatError(
                f"{self.path} has format version {version}, from ggnet {metadata.get('ggnet.written_by')}. "
                f"This is ggnet {__version__}, which reads version {FORMAT_VERSION}. Upgrade ggnet."
            )
        if _checksum(metadata["ggnet.document"].encode()) != metadata["ggnet.document_sha256"]:
            raise reader.damaged("the checksum of its description is wrong")
        self.document: dict[str, Any] = json.loads(metadata["ggnet.document"])

    def tensors(self, role: str) -> dict[str, Array]:
        found = {}
        for entry in self.document["tensors"]:
            if entry["role"] == role:
                name, values = entry["name"], self._reader.read(entry["stored_as"])
                if entry["layout"] != "row_major" or values.size != math.prod(entry["shape"]):
                    raise self._reader.damaged(f"the tensor {name!r} has an unknown layout")
                if _checksum(values.data) != entry["sha256"]:
                    raise self._reader.damaged(f"the checksum of the tensor {name!r} is wrong")
                found[name] = values.reshape(entry["shape"])
        return found


@contextlib.contextmanager
def opened(filepath: Any) -> Iterator[Archive]:
    """Whatever goes wrong in making sense of the file inside this block becomes a `FileFormatError`."""
    with container.opened(checks.checked("load", "filepath", filepath, checks.file_path)) as reader:
        try:
            yield Archive(reader)
        except (BackendError, FileAccessError, FileFormatError, OutOfMemoryError, UnknownObjectError):
            raise
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise FileFormatError(
                f"{reader.path} does not describe a valid model. {type(error).__name__}: {error}"
            ) from error
