"""The arrays in an HDF5 file. Damaged bytes can crash or hang libhdf5, so it runs in a child process."""

import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggnet.errors import FileAccessError, FileFormatError, MissingExtraError
from ggnet.formats.keras import budget
from ggnet.graph.tensor import Array

_INSTALL = "Reading Keras's files needs h5py: pip install h5py"
#: The child's processor time, and the file's bytes that earn it a second more.
_SECONDS, _BYTES_PER_SECOND = 3, 1 << 20
#: A busy machine may take this many times longer by the clock.
_PATIENCE = 30


class Contents(NamedTuple):
    #: By path, such as "layers/dense/vars/0". None for a dataset that does not hold numbers.
    arrays: dict[str, Array | None]
    #: The name that Keras noted for each layer, or "", by the path of its "vars".
    names: dict[str, str]
    #: The attributes of an .h5 file: its descriptions and version, and its lists of layers and weights by path.
    texts: dict[str, str]
    lists: dict[str, list[str]]


def _run_worker(data: bytes, path: str) -> bytes:
    seconds = _SECONDS + len(data) // _BYTES_PER_SECOND
    bounds = seconds, budget.MOST_HDF5_OBJECTS, budget.MOST_DEPTH
    command = [sys.executable, "-P", str(Path(__file__).with_name("hdf5_worker.py")), *map(str, bounds)]
    environment = {
        "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str)),
        "HDF5_PLUGIN_PRELOAD": "::",  # no filter plugins
        "OPENBLAS_NUM_THREADS": "1",
    }
    stuck = FileFormatError(f"{path} is damaged: the HDF5 library did not finish reading it in {seconds} seconds.")
    try:
        done = subprocess.run(
            command, input=data, capture_output=True, timeout=_PATIENCE * seconds, env=os.environ | environment
        )
    except subprocess.TimeoutExpired:
        raise stuck from None
    except OSError as error:
        raise FileAccessError(f"Cannot start {sys.executable!r} to read {path}: {error}.") from error
    if -done.returncode == getattr(signal, "SIGXCPU", None):
        raise stuck
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise FileFormatError(f"{path} is damaged, or too large for the memory: the HDF5 library crashed ({cause}).")
    return done.stdout


def read(data: bytes, path: str) -> Contents:
    if importlib.util.find_spec("h5py") is None:
        raise MissingExtraError(_INSTALL)
    output = _run_worker(data, path)
    # The table comes last, so the arrays are found from the end: whatever Python prints as it starts does no harm.
    end = output.rfind(b"\n")
    table = json.loads(output[end + 1 :])
    match table:
        case {"no_h5py": why}:
            raise MissingExtraError(f"{_INSTALL} Importing it failed: {why}")
        case {"refused": why}:
            raise FileFormatError(f"{path} cannot be read: {why}.")
        case {"damaged": why}:
            raise FileFormatError(f"{path} holds truncated or damaged HDF5 data: {why}.")
    arrays = dict[str, Array | None].fromkeys(table["unreadable"])
    for name, dtype, shape in reversed(table["arrays"]):
        end -= np.dtype(dtype).itemsize * math.prod(shape)
        arrays[name] = np.frombuffer(output, dtype, math.prod(shape), end).reshape(shape)
    return Contents(dict(reversed(arrays.items())), table["names"], table["texts"], table["lists"])
