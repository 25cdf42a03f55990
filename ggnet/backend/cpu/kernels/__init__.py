"""The C kernel library: finding the build for this CPU, and packing a kernel's arguments."""

import ctypes
import functools
import os
import platform
import re
import struct
import zlib
from collections.abc import Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from ggnet.base.warning import warn

_HERE = Path(__file__).parent
_HEADER = re.sub(r"/\*.*?\*/", "", (_HERE / "kernels.h").read_text(), flags=re.DOTALL)


def _enumerations() -> dict[str, int]:
    values = {}
    for body in re.findall(r"enum \{(.*?)\}", _HEADER, flags=re.DOTALL):
        for index, (name, value) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", body)):
            values[name] = int(value) if value else index
    return values


CONSTANTS = _enumerations()


@functools.cache
def _layout(kernel: str) -> tuple[dict[str, int], struct.Struct]:
    """The first word of each field of `<kernel>_args`, and its binary layout."""
    (body,) = re.findall(rf"typedef struct \{{([^}}]*)\}} {kernel}_args;", _HEADER)
    names, codes = {}, ""
    for kind, fields in re.findall(r"(?:const )?(\w+) ([^;]+);", body):
        for name, length in re.findall(r"(\w+)(?:\[(\w+)\])?", fields):
            names[name] = len(codes)
            codes += {"double": "d", "axis": "qq"}.get(kind, "q") * int(CONSTANTS.get(length, length or 1))
    return names, struct.Struct(codes)


def has_field(kernel: str, name: str) -> bool:
    return name in _layout(kernel)[0]


def pack(kernel: str, arguments: Mapping[str, Any]) -> bytes:
    """The argument struct. Pointers are addresses, arrays are tuples, and what is left out is 0."""
    names, layout = _layout(kernel)
    words: list[Any] = [0] * (layout.size // 8)
    for name, value in arguments.items():
        values = value if type(value) is tuple else (value or 0,)
        words[names[name] : names[name] + len(values)] = values
    return layout.pack(*words)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Library:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.code = ctypes.CDLL(str(path))
        if self.code.ggnet_header_crc() % 2**32 != zlib.crc32((_HERE / "kernels.h").read_bytes()):
            raise OSError(f"{path} was built from another kernels.h.")
        self.lanes: int = self.code.ggnet_lanes()
        self.has_bf16 = bool(self.code.ggnet_has_bf16())
        #: The threads so far, the caller included, and the count of forks when they were started.
        self._started = 0, 0

    def address(self, kernel: str) -> int:
        return _address(getattr(self.code, f"ggnet_{kernel}"))

    def start_threads(self, count: int, forks: int) -> None:
        """Those that are missing. A forked child has none."""
        first = self._started[0] if self._started[1] == forks else 0
        if count > max(first, 1):
            names = "start_new_thread", "allocate_lock", "acquire_lock", "release_lock"
            functions = (ctypes.c_void_p * 4)(*(_address(ctypes.pythonapi[f"PyThread_{name}"]) for name in names))
            # With the interpreter's lock, under which the first of these reads the stack size.
            start = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)(self.address("start_threads"))
            self._started = count, forks
            start(functions, first, count)


def _open(build: str, name: str) -> Library | None:
    paths = (_HERE / f"_{build}{suffix}" for suffix in EXTENSION_SUFFIXES)
    try:
        return next((Library(path, name) for path in paths if path.exists()), None)
    except (OSError, AttributeError):
        return None


@functools.cache
def library() -> Library | None:
    """The widest build that this CPU runs. `GGNET_KERNELS` names another, such as a sanitized one."""
    if path := os.environ.get("GGNET_KERNELS"):
        return Library(Path(path).resolve(), path)
    baseline = _open("baseline", "neon" if platform.machine().lower() in ("arm64", "aarch64") else "baseline")
    if baseline is None:
        root = Path(__file__).parents[4]
        in_checkout = f"ggnet was imported from the checkout at {root}. Run `pip install -e .` there"
        advice = in_checkout if (root / "setup.py").exists() else "Reinstall ggnet"
        warn(
            "ggnet's CPU kernels are missing or out of date, so training uses the slower portable path. "
            f"{advice}, with GCC or Clang available."
        )
        return None
    lanes = baseline.code.ggnet_cpu_lanes()
    return (lanes >= 16 and _open("avx512", "avx512")) or (lanes >= 8 and _open("avx2", "avx2")) or baseline
