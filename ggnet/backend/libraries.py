"""Finding and opening ggml's libraries, which the build puts in the folder `lib`.

Each is opened on first use. The Vulkan one is large, and does not load where there is no Vulkan loader.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import logging
import sys
from pathlib import Path

from ggnet.base.warning import warn
from ggnet.errors import BackendError

VERSION = "0.15.3"

_FOLDER = Path(__file__).resolve().parent / "lib"
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_REINSTALL = "Reinstall ggnet. In a checkout, run `pip install -e .`"
_logger = logging.getLogger("ggnet.ggml")


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: int) -> None:
    _logger.debug("%s", text.decode(errors="replace").rstrip())


@functools.cache
def _best_cpu_variant() -> Path | None:
    """Each variant rates itself, with 0 if this CPU cannot run it."""
    library("base")
    scores = {path: ctypes.CDLL(str(path)).ggml_backend_score() for path in _FOLDER.glob(f"*-cpu-*{_SUFFIX}")}
    return max(filter(scores.get, scores), key=scores.__getitem__, default=None)


def _warn_of_unused_vulkan() -> None:
    """ggnet once took ggml from ggml-python, so an upgrade can leave a GPU's owner on the CPU."""
    package = importlib.util.find_spec("ggml")
    if package and package.origin and any(Path(package.origin).parent.glob("lib/*ggml-vulkan*")):
        warn(
            "ggnet no longer uses ggml-python's Vulkan build, and this ggnet was built without Vulkan. Install a "
            "wheel from `make wheels`, or run `scripts/install-vulkan-ggml python` again in a ggnet checkout."
        )


def library_path(part: str) -> Path | None:
    if part == "cpu":
        return _best_cpu_variant() if library_path("base") else None
    if (path := _FOLDER / f"ggnet-ggml-{part}{_SUFFIX}").exists():
        return path
    if part == "vulkan":
        _warn_of_unused_vulkan()
    return None


@functools.cache
def library(part: str) -> ctypes.CDLL:
    """ggml's "base", "cpu" or "vulkan" library."""
    if (path := library_path(part)) is None:
        raise BackendError(f"ggml's {part} library is missing from {_FOLDER}. {_REINSTALL}")
    if part != "base":
        library("base")
        return ctypes.CDLL(str(path))
    if (_FOLDER / "libgomp.so.1").exists():
        # A process gets one library of this name, which PyTorch and others share. The wheel's copy is a last resort.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libgomp.so.1")
    base = ctypes.CDLL(str(path))
    base.ggml_version.restype = ctypes.c_char_p
    if (found := base.ggml_version().decode()) != VERSION:
        raise BackendError(f"ggnet needs ggml {VERSION}, found {found}. {_REINSTALL}")
    base.ggml_log_set(_log, None)
    # ggml may still log after Python has shut down.
    atexit.register(base.ggml_log_set, None, None)
    return base
