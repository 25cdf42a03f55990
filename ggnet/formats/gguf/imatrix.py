"""Importance matrices in llama.cpp's two forms: GGUF, and the older imatrix.dat."""

import json
from typing import NamedTuple

import numpy as np

from ggnet.errors import DataError, FileFormatError
from ggnet.formats.blame import making_sense_of
from ggnet.formats.gguf import container
from ggnet.graph.tensor import Array

_SUMS, _COUNTS = ".in_sum2", ".counts"
#: Ours: per stored name, the weight's full name and the checksum of its values.
_WEIGHTS = "ggnet.weights"
_LONGEST_NAME = 1 << 12
_LARGEST_UINT32 = 2**32 - 1


class Entry(NamedTuple):
    sums: Array
    count: float  # type: ignore[assignment]
    #: Of the weight that the sums were collected on; "" if the file does not say.
    checksum: str = ""

    def fits(self, columns: int, checksum: str) -> bool:
        return self.sums.size == columns and len({self.checksum, checksum} - {""}) < 2


class Contents(NamedTuple):
    entries: dict[str, Entry]
    datasets: list[str]
    chunks: int
    chunk_size: int


def write(path: str, contents: Contents) -> None:
    tensors, weights = {}, dict[str, tuple[str, str]]()
    for name, entry in contents.entries.items():
        if max(entry.sums.max(), entry.count) > np.finfo(np.float32).max:
            raise DataError(f"The sums for {name!r} are too large for the file's float32. Scale the data.")
        key = container.stored_name(name, len(weights), weights, container.MOST_NAME_BYTES - len(_SUMS))
        weights[key] = name, entry.checksum
        tensors[key + _SUMS] = entry.sums.astype(np.float32)[None]
        tensors[key + _COUNTS] = np.full((1, 1), entry.count, np.float32)
    metadata = {
        "general.type": "imatrix",
        # llama.cpp needs at least one.
        "imatrix.datasets": contents.datasets or ["unknown"],
        "imatrix.chunk_count": min(contents.chunks, _LARGEST_UINT32),
        "imatrix.chunk_size": min(contents.chunk_size, _LARGEST_UINT32),
        _WEIGHTS: json.dumps(weights),
    }
    container.write(path, "imatrix", metadata, tensors)


def read(path: str) -> Contents:
    with container.opened_file(path) as file, making_sense_of(path, "importance matrix"):
        is_gguf = file.read(4) == b"GGUF"
        file.seek(0)
        contents = _from_gguf(container.Reader(file, path)) if is_gguf else _from_dat(container.Source(file, path))
    for name, (sums, count, _) in contents.entries.items():
        if not (sums.size and np.isfinite(sums).all() and sums.min() >= 0 and 0 <= count < np.inf):
            raise FileFormatError(f"{path} is damaged: the sums for {name!r} are missing, negative or not finite.")
    return contents


def _floats(data: Array | bytes) -> Array:
    with np.errstate(invalid="ignore"):
        return np.frombuffer(data, "<f4").astype(float)


def _from_gguf(reader: container.Reader) -> Contents:
    metadata, entries = reader.metadata, {}
    if str(metadata.get("general.type")) != "imatrix":
        raise FileFormatError(f"{reader.path} is a GGUF file, but not an importance matrix.")
    reader.require_whole()
    weights = json.loads(metadata.get(_WEIGHTS, "{}"))
    for key in dict.fromkeys(name.rpartition(".")[0] for name in reader.tensors if name.endswith((_SUMS, _COUNTS))):
        if any(reader.info(key + part).type.name != "f32" for part in (_SUMS, _COUNTS)):
            raise reader.damaged(f"the sums for {key!r} are not float32")
        sums, counts = (_floats(reader.read(key + part)) for part in (_SUMS, _COUNTS))
        if not (counts >= 0).all():
            raise reader.damaged(f"a count for {key!r} is negative or not a number")
        name, checksum = map(str, weights.get(key, (key, "")))
        # A mixture of experts has a row and a count for each. All are brought to the largest count.
        rows = sums.reshape(counts.size, -1) * (counts.max() / np.where(counts > 0, counts, np.inf))[:, None]
        # As in llama.cpp, all inputs of one that saw no rows count as 1.
        rows[counts == 0] = counts.max() or 1
        entries[name] = Entry(rows.reshape(-1), float(counts.max()), checksum)
    chunks, chunk_size = (max(int(metadata.get(f"imatrix.chunk_{what}", 0)), 0) for what in ("count", "size"))
    return Contents(entries, [str(name) for name in metadata.get("imatrix.datasets", []) if name], chunks, chunk_size)


def _from_dat(source: container.Source) -> Contents:
    """The trailer, which later writers add, only describes the data and is not read."""
    entries = {}
    for _ in range(source.limited(source.scalar("i"), container.MOST_ENTRIES, "entries of an imatrix.dat")):
        name = source.take(source.limited(source.scalar("i"), _LONGEST_NAME, "bytes in a name")).decode(
            errors="replace"
        )
        calls = source.scalar("i")
        entries[name] = Entry(_floats(source.take(4 * source.scalar("i"))), float(calls or 1))
    if not entries:
        raise FileFormatError(f"{source.path} is not an importance matrix, or has no entries.")
    return Contents(entries, [], int(max(entry.count for entry in entries.values())), 0)
