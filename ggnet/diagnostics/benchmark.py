"""`ggnet benchmark`. Each model runs in a child process, which is stopped when its share of the time is up."""

import platform
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import ggnet
from ggnet.backend import devices
from ggnet.backend.process import configure
from ggnet.base import checks, children, names
from ggnet.base.machine import format_bytes
from ggnet.diagnostics import comparison
from ggnet.diagnostics.stopwatch import step_times
from ggnet.diagnostics.workloads import STANDARD
from ggnet.errors import ArgumentError, BackendError
from ggnet.tabular.routing import Given
from ggnet.training.profiling import step_cost
from ggnet.version import __version__

#: Enough for the shaders of matrix products, which take over from those of vectors at 9 rows.
_PARITY_ROWS = 16
#: The part of the time that goes to timed steps. Starting, compiling and parity need the rest.
_TIMED_SHARE = 0.25
#: The fields of a result, and their headings.
COLUMNS = {
    "model": "model", "batch": "batch", "parity": "parity", "cpu_ms": "CPU, ms", "device_ms": "device, ms",
    "speedup": "speed-up", "nodes": "nodes", "megabytes": "MB moved", "note": "note",
}  # fmt: skip
_NEEDS_DEVICE = "device_ms", "speedup", "nodes", "megabytes"


def _measure(
    name: str, backend: str, on_device: bool, seconds: float, settings: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """In the child: the device's time, or else the CPU's and parity."""
    configure(**settings)
    ggnet.utils.set_random_seed(0)
    workload = STANDARD[name]
    (x, y), model = workload.data(), workload.model(ggnet, backend=backend if on_device else "cpu")
    if on_device:
        nodes, moved = step_cost(model, x[: workload.batch], y[: workload.batch])
        yield {"nodes": nodes, "megabytes": moved / 1e6}
    for one in step_times(model, x, y, workload.batch, seconds):
        yield {"device_ms" if on_device else "cpu_ms": 1000 * one}
    if not on_device:
        ggnet.utils.set_random_seed(0)
        rows = comparison.compare(workload.model(ggnet, backend="cpu"), Given(x, y), backend, _PARITY_ROWS)
        error, first = float(np.max([row.error for row in rows])), comparison.first_to_diverge(rows)
        yield {"parity": "FAIL" if first else "PASS", "error": error, "note": first and f"first to diverge: {first}"}


def main() -> None:
    children.answer(_measure)


class Benchmark:
    """With no `backend`, it takes the best Vulkan device, or the CPU alone if there is none."""

    def __init__(self, backend: str | None, models: list[str], seconds: float) -> None:
        self._seconds: float = checks.checked("benchmark", "seconds", seconds, checks.positive)
        self._models = list(dict.fromkeys(models or STANDARD))
        for name in self._models:
            if name not in STANDARD:
                raise ArgumentError(f"There is no model {name!r}. {names.suggest(name, STANDARD)}")
        if backend is not None and devices.check_name(backend) == "auto":
            raise ArgumentError('benchmark: the backend must be "vulkan", "vulkan:N" or "cpu".')
        self._why_cpu = "only the CPU was asked for"
        try:
            self.backend = devices.choose(backend or "vulkan").name
        except BackendError as error:
            if backend:
                raise
            self.backend, self._why_cpu = "cpu", str(error)
        self.columns = {key: x for key, x in COLUMNS.items() if self.backend != "cpu" or key not in _NEEDS_DEVICE}

    def setup(self) -> dict[str, str]:
        found = {row["backend"]: row for row in devices.describe()}
        cpu, used = found["cpu"], found[self.backend]
        versions = (
            f"ggnet {__version__}, ggml {cpu['ggml']}, Python {platform.python_version()}, NumPy {np.__version__}"
        )
        facts = {"versions": versions, "system": platform.platform(), "CPU": f"{cpu['name']}, {cpu['detail']}"}
        if used is cpu:
            return facts | {"device": f"none: {self._why_cpu}", "parity": "ggnet's kernels against stock ggml ops"}
        device = f"{self.backend}, {used['name']} ({used['kind']}), {format_bytes(used['memory'])}, {used['detail']}"
        return facts | {"device": device, "driver": used["driver"], "parity": "the device against the CPU"}

    def _fill(self, row: dict[str, Any], on_device: bool, limit: float) -> None:
        timed = _TIMED_SHARE * self._seconds / (2 * len(self._models))
        task = {"name": row["model"], "backend": self.backend, "on_device": on_device, "seconds": timed}
        # The device has had its trial.
        found, why = children.ask(__name__, task | {"settings": configure()}, max(limit, 0), {"GGNET_TRIAL": "0"})
        row |= found
        status = "FAIL" if row["parity"] == "FAIL" else "ERROR" if why else "PASS"
        if why.startswith(children.LATE):
            is_whole = row["device_ms" if on_device else "parity"]
            status, why = (row["parity"] or "PASS", "") if is_whole else ("SKIP", "out of time: raise --seconds")
        row["status"] = max(row["status"], status, key=["PASS", "SKIP", "ERROR", "FAIL"].index)
        row["note"] = "; ".join(filter(None, dict.fromkeys([row["note"], why])))

    def results(self) -> Iterator[dict[str, Any]]:
        """A `status` is as in diagnose, with SKIP for a model that ran out of time. What is missing is None."""
        end, blank = time.monotonic() + self._seconds, dict.fromkeys([*COLUMNS, "error"]) | {"status": "PASS"}
        rows: list[dict[str, Any]] = [blank | {"model": name, "batch": STANDARD[name].batch} for name in self._models]

        def share(done: int, kept: float = 0) -> float:
            """The first get more, since they compile the shaders for the others. What they leave is passed on."""
            return (end - kept - time.monotonic()) * 2 / (len(rows) - done + 1)

        # The device is timed last, in a quarter of the time or more, so that a slow one crowds nothing else out.
        for done, row in enumerate(rows):
            self._fill(row, False, share(done, 0 if self.backend == "cpu" else self._seconds / 4))
            if self.backend == "cpu":
                yield row
        for done, row in enumerate(rows if self.backend != "cpu" else []):
            self._fill(row, True, share(done))
            yield row | {"speedup": row["cpu_ms"] and row["device_ms"] and row["cpu_ms"] / row["device_ms"]}

    def markdown(self, result: Mapping[str, Any]) -> str:
        parity = result["parity"] and f"{result['parity']} {result['error']:.1e}"
        return table_row(*({**result, "parity": parity}[key] for key in self.columns))


def table_row(*cells: Any) -> str:
    def text(cell: Any) -> str:
        plain = "-" if cell is None else f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell)
        return " ".join(plain.split()).replace("|", "\\|")

    return f"| {' | '.join(map(text, cells))} |"


def table_head(*headings: str) -> str:
    return f"{table_row(*headings)}\n|{'---|' * len(headings)}"
