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
def _layout(kernel: str) -> tuple[tuple[str, ...], struct.Struct]:
    """The field names and binary layout of `<kernel>_args`."""
    (body,) = re.findall(rf"typedef struct \{{([^}}]*)\}} {kernel}_args;", _HEADER)
    names, codes = [], ""
    for kind, fields in re.findall(r"(?:const )?(\w+) ([^;]+);", body):
        for name, length in re.findall(r"(\w+)(?:\[(\w+)\])?", fields):
            names.append(name)
            codes += {"double": "d", "axis": "qq"}.get(kind, "q") * int(CONSTANTS.get(length, length or 1))
    return tuple(names), struct.Struct(codes)


def pack(kernel: str, arguments: Mapping[str, Any]) -> bytes:
    """The argument struct. Pointers are addresses, arrays are tuples, and what is left out is 0."""
    names, layout = _layout(kernel)
    if unknown := arguments.keys() - names:
        raise KeyError(f"{kernel}_args has no field {unknown}")
    words: list[Any] = []
    for name in names:
        value = arguments.get(name) or 0
        words += value if type(value) is tuple else (value,)
    return layout.pack(*words)


class Library:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.code = ctypes.CDLL(str(path))
        if self.code.ggnet_header_crc() % 2**32 != zlib.crc32((_HERE / "kernels.h").read_bytes()):
            raise OSError(f"{path} was built from another kernels.h.")
        self.lanes: int = self.code.ggnet_lanes()

    def address(self, kernel: str) -> int | None:
        return ctypes.cast(getattr(self.code, f"ggnet_{kernel}"), ctypes.c_void_p).value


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
