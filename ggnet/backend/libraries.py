"""Finding and opening the libraries that ggml-python installs.

The libraries are opened directly. Importing the package would also load the Vulkan backend, which
is slow and fails where there is no Vulkan loader, and several of its bindings truncate pointers.
"""

import atexit
import ctypes
import functools
import importlib.util
import logging
import os
import sys
from pathlib import Path

from ggnet.errors import BackendError

VERSION = "0.15.3"

_logger = logging.getLogger("ggnet.ggml")


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: int) -> None:
    _logger.debug("%s", text.decode(errors="replace").rstrip())


def library_path(part: str) -> Path | None:
    package = importlib.util.find_spec("ggml")
    if package is None or package.origin is None:
        raise BackendError("ggml-python is missing. Install it with: pip install ggml-python==0.0.45")
    folder = Path(package.origin).parent / "lib"
    paths = (folder / name for name in (f"libggml-{part}.so", f"libggml-{part}.dylib", f"ggml-{part}.dll"))
    return next((path for path in paths if path.exists()), None)


@functools.cache
def library(part: str) -> ctypes.CDLL:
    """ggml's "base", "cpu" or "vulkan" library."""
    if (path := library_path(part)) is None:
        raise BackendError(f"ggml-python lacks its {part} library. Reinstall ggml-python==0.0.45.")
    if sys.platform == "win32":
        os.add_dll_directory(str(path.parent))
    if part != "base":
        library("base")
        return ctypes.CDLL(str(path))
    base = ctypes.CDLL(str(path))
    base.ggml_version.restype = ctypes.c_char_p
    if (found := base.ggml_version().decode()) != VERSION:
        raise BackendError(f"ggnet needs ggml {VERSION}, found {found}. Install ggml-python==0.0.45.")
    base.ggml_log_set(_log, None)
    # ggml may still log after Python has shut down.
    atexit.register(base.ggml_log_set, None, None)
    return base
