"""Whether a Vulkan device can be trusted, and whether it beats the CPU. `diagnostics/trial.py` finds out.

ggml ends the process on a device that is too weak, so that happens in a child process, once.
"""

import math
import os
import sys
from typing import Any

from ggnet.backend import libraries
from ggnet.backend.gpu.vulkan import Adapter
from ggnet.backend.process import configure
from ggnet.base import machine
from ggnet.version import __version__

#: A driver compiles each shader on first use, which can take half a minute.
TIME_LIMIT = 120.0
_HOUR = 3600
#: How long each verdict holds. A device may have failed, or been slow, only because it was busy.
_PASSED, _FAILED, _TIMED = 365 * 24 * _HOUR, _HOUR, 7 * 24 * _HOUR
_TRIAL = "ggnet.diagnostics.trial"
_HOW_TO_RETRY = "It is tried again after an hour, or at once by `ggnet devices --retry` or gg.devices(retry=True)."


def _is_wanted() -> bool:
    # A frozen application has no Python to start but itself.
    return os.environ.get("GGNET_TRIAL") != "0" and bool(sys.executable) and not getattr(sys, "frozen", False)


def _key(task: str, index: int, adapter: Adapter) -> dict[str, Any]:
    """All that a verdict depends on."""
    library, settings = libraries.library_path("vulkan"), configure()
    build = library and library.stat()
    return {
        "task": task,
        "device": [index, adapter.description, adapter.driver, adapter.numbers],
        "software": [__version__, libraries.VERSION, build and [build.st_size, build.st_mtime_ns]],
        "options": sorted(x for x in os.environ.items() if x[0].startswith("GGML_VK_") and "LOGGER" not in x[0]),
        "settings": [machine.processor(), settings] if task == "race" else settings["matmul_precision"],
    }


def _verdict(task: str, index: int, adapter: Adapter, again: bool) -> dict[str, Any]:
    # Here, since `import ggnet` needs neither subprocess nor json.
    from ggnet.base import children, remembered

    def make() -> tuple[dict[str, Any], float]:
        question = {"task": task, "index": index, "name": adapter.description, "settings": configure()}
        found, why = children.ask(_TRIAL, question, TIME_LIMIT, {"GGNET_TRIAL": "0"})
        found.setdefault("failure", why)
        return found, _FAILED if found["failure"] else _TIMED if task == "race" else _PASSED

    return dict(remembered.find(_key(task, index, adapter), make, TIME_LIMIT + 10, again))


def _title(index: int, adapter: Adapter) -> str:
    return f"vulkan:{index} ({adapter.description})"


def refusal(index: int, adapter: Adapter, again: bool = False) -> str:
    """Why the device must not be used; empty if it may."""
    if _is_wanted() and (failure := _verdict("check", index, adapter, again)["failure"]):
        return f"{_title(index, adapter)} failed its trial: {failure.rstrip('.')}. {_HOW_TO_RETRY}"
    return ""


def slowness(index: int, adapter: Adapter, work: float, again: bool = False) -> str:
    """Why the CPU is better for a model of `work` multiply-adds per row; empty if it is not."""
    title = _title(index, adapter)
    if not _is_wanted():
        return "" if adapter.kind == "discrete" else f"{title} is no discrete GPU, and was not measured."
    if (found := _verdict("race", index, adapter, again))["failure"]:
        return f"{title} could not be timed: {found['failure'].rstrip('.')}. {_HOW_TO_RETRY}"
    _, ratio = min(found["ratios"], key=lambda pair: abs(math.log(pair[0] / work)))
    if ratio < 1:
        return ""
    return f"A step on {title} took {ratio:.3g} times as long as on the CPU. `ggnet devices --retry` measures again."
