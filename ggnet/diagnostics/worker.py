"""The process that runs the steps. It reads a job from standard input and writes one JSON line per step."""

import functools
import json
import os
import pickle
import threading
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ggnet.backend import devices
from ggnet.backend.process import configure
from ggnet.diagnostics import architectures
from ggnet.diagnostics.cases import Case
from ggnet.diagnostics.steps import STEPS, Bench, Outcome
from ggnet.errors import BackendError


class Job(NamedTuple):
    #: (architecture, step)
    tasks: list[tuple[str, str]]
    #: The user's own case, pickled; it takes the place of the built-in architectures.
    own_case: bytes | None
    backend: str
    require_vulkan: bool
    settings: dict[str, Any]
    folder: Path


def run_step(case: Case, step: str, backend: str, require_vulkan: bool, folder: Path) -> Outcome:
    if step == "vulkan" and not backend.startswith("vulkan"):
        if backend == "cpu" and not require_vulkan:
            return Outcome("SKIP", None, "only the CPU was asked for")
        backend = "vulkan"
        try:
            devices.choose(backend)
        except BackendError as error:
            return Outcome("ERROR" if require_vulkan else "SKIP", None, str(error))
    return STEPS[step](Bench(case, backend, folder))


def _exit_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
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

    @functools.lru_cache(1)
    def case_of(name: str) -> Case:
        case: Case = pickle.loads(job.own_case) if job.own_case else architectures.build(name)
        return case

    for name, step in job.tasks:
        try:
            outcome = run_step(case_of(name), step, job.backend, job.require_vulkan, job.folder)
        except Exception as error:
            outcome = Outcome("ERROR", None, f"{type(error).__name__}: {error}")
        print(json.dumps(outcome), file=results, flush=True)
