"""The process that runs the steps. It reads a job from standard input and writes one JSON line per step."""

import contextlib
import functools
import gc
import json
import os
import pickle
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ggnet.backend import devices
from ggnet.backend.process import configure
from ggnet.diagnostics import architectures, deployment, steps
from ggnet.diagnostics.steps import Bench, Outcome
from ggnet.errors import BackendError

STEPS = steps.STEPS | deployment.STEPS


class Job(NamedTuple):
    #: (architecture, step)
    tasks: list[tuple[str, str]]
    #: The user's own case, pickled; it takes the place of the built-in architectures.
    own_case: bytes | None
    backend: str
    require_vulkan: bool
    settings: dict[str, Any]
    folder: Path


def run_step(bench: Bench, step: str, require_vulkan: bool = False) -> Outcome:
    if step == "vulkan" and not bench.backend.startswith("vulkan"):
        if bench.backend == "cpu" and not require_vulkan:
            return Outcome("SKIP", None, "only the CPU was asked for")
        bench = Bench(bench.case, "vulkan", bench.folder)
        try:
            devices.choose(bench.backend)
        except BackendError as error:
            return Outcome("ERROR" if require_vulkan else "SKIP", None, str(error))
    return STEPS[step](bench)


def end_group(leader: int) -> None:
    """Ends a worker, and any compiler or compiled model that it has started."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _exit_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    end_group(os.getpid())
    os._exit(1)


def main() -> None:
    # What a driver or a user's layer prints must not mix with the results.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # On Windows, loading a library touches the standard input, and would wait for the thread that reads it.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open(pipe, "rb", closefd=False) as parent:
        job: Job = pickle.load(parent)
    threading.Thread(target=_exit_with_parent, args=(pipe,), daemon=True).start()
    warnings.simplefilter("ignore")
    configure(**job.settings)
    if not job.own_case:
        # Tracing makes many objects, and these small models hold no memory that must go soon.
        gc.set_threshold(50_000)

    @functools.lru_cache(1)
    def bench_of(name: str) -> Bench:
        return Bench(pickle.loads(job.own_case) if job.own_case else architectures.build(name), job.backend, job.folder)

    for name, step in job.tasks:
        try:
            outcome = run_step(bench_of(name), step, job.require_vulkan)
        except Exception as error:
            outcome = Outcome("ERROR", None, f"{type(error).__name__}: {error}")
        print(json.dumps(outcome), file=results, flush=True)
