"""The child process of `hdf5`: HDF5 bytes in; the arrays' bytes and then one line of JSON out.

It is run as a script and imports nothing from ggnet, so that it starts quickly.
"""

import contextlib
import io
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

_SPARE_MEMORY = 512 << 20
_TEXTS = "model_config", "training_config", "keras_version", "backend"
_LISTS = "layer_names", "weight_names"


class Refused(Exception):
    """Sound HDF5 that Keras would not write."""


def _limit_resources(seconds: int, size: int) -> None:
    """As far as the system allows."""
    with contextlib.suppress(ImportError, OSError):
        import resource

        def limit(kind: int, most: int) -> None:
            with contextlib.suppress(ValueError):
                resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))

        limit(resource.RLIMIT_CORE, 0)
        limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + seconds)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit(resource.RLIMIT_AS, used + _SPARE_MEMORY + 4 * size)


class _Copier:
    def __init__(self, output: BinaryIO, size: int, most_objects: int, most_depth: int) -> None:
        self._output, self._bytes_left = output, size
        self._most_objects, self._most_depth = most_objects, most_depth
        self._count = 0
        self._groups: set[Any] = set()
        self.table: dict[str, Any] = {"arrays": [], "unreadable": [], "names": {}, "texts": {}, "lists": {}}

    def group(self, group: Any, path: str = "", depth: int = 0) -> None:
        import h5py

        if depth > self._most_depth:
            raise Refused(f"its HDF5 groups nest deeper than the limit of {self._most_depth}")
        if (address := h5py.h5o.get_info(group.id).addr) in self._groups:
            raise Refused(f"{path!r:.200} is a second link to an HDF5 group, as in a cycle")
        self._groups.add(address)
        self._count += len(group)
        if self._count > self._most_objects:
            raise Refused(f"it has more HDF5 objects than the limit of {self._most_objects:,}")
        if path.endswith("vars"):
            self.table["names"][path] = name[:1000] if isinstance(name := group.attrs.get("name"), str) else ""
        self._attributes(group.attrs, path)
        for key in group:
            # Some versions of Keras join paths with a backslash on Windows.
            inner = f"{path}/{key}".replace("\\", "/").lstrip("/")
            if group.id.links.get_info(key.encode()).type != h5py.h5l.TYPE_HARD:
                raise Refused(f"{inner!r:.200} is an external or soft link, and those are not followed")
            if isinstance(item := group[key], h5py.Group):
                self.group(item, inner, depth + 1)
            elif isinstance(item, h5py.Dataset):
                self._dataset(item, inner)

    def _text(self, value: Any) -> str:
        text = value.decode() if isinstance(value, bytes) else str(value)
        # Many attributes can point to one string.
        self._bytes_left -= len(text)
        if self._bytes_left < 0:
            raise Refused("its attributes declare more text than the file holds")
        return text

    def _attributes(self, attributes: Any, path: str) -> None:
        """Those of the .h5 format."""
        if not path:
            self.table["texts"] = {name: self._text(attributes[name]) for name in _TEXTS if name in attributes}
        for name in _LISTS:
            # A list of more than 64 kB is in numbered pieces.
            numbered = itertools.takewhile(attributes.__contains__, map(f"{name}{{}}".format, itertools.count()))
            if pieces := [name] if name in attributes else list(numbered):
                items = [self._text(item) for piece in pieces for item in attributes[piece]]
                self.table["lists"][f"{path}/{name}".lstrip("/")] = items

    def _dataset(self, dataset: Any, path: str) -> None:
        import h5py

        # Before its shape is asked for, which makes a virtual dataset open its sources.
        storage = dataset.id.get_create_plist()
        if storage.get_layout() == h5py.h5d.VIRTUAL:
            raise Refused(f"{path!r:.200} is a virtual dataset, whose values lie elsewhere")
        if storage.get_external_count():
            raise Refused(f"{path!r:.200} has external storage, and nothing outside the file is read")
        if storage.get_nfilters():
            raise Refused(f"{path!r:.200} goes through an HDF5 filter, such as compression")
        shape, dtype = dataset.shape, dataset.dtype
        if shape is None or dtype.kind not in "biuf":
            self.table["unreadable"].append(path)
            return
        size = math.prod(shape) * dtype.itemsize
        self._bytes_left -= size
        if self._bytes_left < 0 or size > dataset.id.get_storage_size():
            raise Refused(f"{path!r:.200} declares the shape {shape}, which is more than the file holds")
        self._output.write(dataset[...].tobytes())
        self.table["arrays"].append([path, dtype.str, shape])


def _copy(output: BinaryIO, seconds: int, most_objects: int, most_depth: int) -> dict[str, Any]:
    try:
        import h5py
    except Exception as error:
        return {"no_h5py": str(error)}
    data = sys.stdin.buffer.read()
    _limit_resources(seconds, len(data))
    try:
        file = h5py.File(io.BytesIO(data), "r")
        copier = _Copier(output, len(data), most_objects, most_depth)
        copier.group(file["/"])
        return copier.table
    except Refused as error:
        return {"refused": str(error)}
    except Exception as error:
        return {"damaged": str(error)[:300] or type(error).__name__}


if __name__ == "__main__":
    _table = _copy(sys.stdout.buffer, *map(int, sys.argv[1:]))
    sys.stdout.buffer.write(b"\n" + json.dumps(_table).encode())
    sys.stdout.buffer.flush()
    # The library's own clean-up is one more place to crash.
    os._exit(0)
