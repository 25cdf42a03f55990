"""Reading the files of Keras's data sets. Some hold pickles, of which no code runs."""

import contextlib
import pickle
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from ggnet.datasets.downloads import get_file
from ggnet.datasets.unpacking import DAMAGE
from ggnet.errors import FileFormatError, GgnetError
from ggnet.graph.tensor import Array

ORIGIN = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
#: (x_train, y_train), (x_test, y_test)
Split = tuple[tuple[Array, Array], tuple[Array, Array]]


def fetch(name: str, checksum: str | None, path: Any = None, folder: str = "datasets") -> str:
    return get_file(path or name, ORIGIN + name, file_hash=checksum, cache_subdir=folder)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except GgnetError:
        raise
    except (*DAMAGE, OSError, pickle.UnpicklingError, LookupError, TypeError, AttributeError) as error:
        raise FileFormatError(f"Cannot read {path}: {error}. Delete it, to download it again.") from error


class _Recorded:
    """Takes the place of NumPy's classes, with which a pickle could forge pointers to objects."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = "numpy.ndarray numpy.dtype numpy.core.multiarray._reconstruct numpy._core.multiarray._reconstruct"
        if f"{module}.{name}" not in allowed.split():
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")
        return _Recorded


def _rebuilt(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.decode() if isinstance(key, bytes) else key: _rebuilt(item) for key, item in value.items()}
    if not isinstance(value, _Recorded):
        return value
    *_, shape, kind, is_fortran, content = value.state
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    if dtype.kind == "O":
        return np.fromiter(map(_rebuilt, content), object).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


def unpickled(file: IO[bytes]) -> Any:
    """An array, or a dict of arrays and plain values. Python 2 wrote these files, so their strings come as bytes."""
    return _rebuilt(_Unpickler(file, encoding="bytes").load())


def _member(file: IO[bytes]) -> Any:
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    if read_header(file)[2].hasobject:
        return unpickled(file)
    file.seek(0)
    return formats.read_array(file)


def arrays_of(path: str, *names: str) -> list[Array]:
    """Those of a .npz file."""
    with reading(path), zipfile.ZipFile(path) as archive:
        return [_member(archive.open(f"{name}.npy")) for name in names]


def mixed(x: Array, y: Array, generator: np.random.RandomState) -> tuple[Array, Array]:
    """NumPy's old generator gives Keras's order."""
    order = generator.permutation(len(x))
    return x[order], y[order]


def divided(x: Array, y: Array, test_split: float) -> Split:
    cut = int(len(x) * (1 - test_split))
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])
