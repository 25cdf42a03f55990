"""Runs the steps in worker processes, and starts another if one crashes or hangs."""

import contextlib
import itertools
import json
import pickle
import queue
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ggnet.backend import devices
from ggnet.backend.process import configure
from ggnet.base import checks, children, names
from ggnet.base.machine import usable_cores
from ggnet.diagnostics import cases
from ggnet.diagnostics.architectures import ARCHITECTURES
from ggnet.diagnostics.steps import Outcome
from ggnet.diagnostics.worker import STEPS, Job, end_group
from ggnet.errors import ArgumentError
from ggnet.layers.layer import Layer
from ggnet.networks.network import a_model

STATUSES = "PASS", "FAIL", "ERROR", "SKIP"
#: To start a worker takes as long as to check a few architectures.
_LEAST_PER_WORKER = 8


class Result(NamedTuple):
    architecture: str
    step: str
    status: str
    value: float | None
    detail: str


class _Worker:
    """It works through the job's tasks at once, whether or not anyone waits for their outcomes."""

    def __init__(self, job: Job) -> None:
        self._job, self._log = job, job.folder / "worker.log"
        self._start()

    def _start(self) -> None:
        # It runs in the temporary folder, so that even a core dump is cleared away.
        job, command, pipe = self._job, children.command("ggnet.diagnostics.worker"), subprocess.PIPE
        environment = children.environment() | {"TMPDIR": str(job.folder)}
        with self._log.open("wb") as errors:
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, cwd=job.folder, env=environment, start_new_session=True
            )
        self._lines = lines = queue.Queue[bytes]()

        def talk(to_worker: Any, from_worker: Any) -> None:
            with contextlib.suppress(OSError), from_worker, to_worker:
                pickle.dump(job, to_worker)
                to_worker.flush()
                for line in from_worker:
                    lines.put(line)
            lines.put(b"")

        threading.Thread(target=talk, args=(self._process.stdin, self._process.stdout), daemon=True).start()

    def outcome(self, timeout: float) -> Outcome:
        """Of the next task. If that one ends the process, a new one takes the rest."""
        self._job = self._job._replace(tasks=self._job.tasks[1:])
        try:
            if line := self._lines.get(timeout=timeout):
                return Outcome(*json.loads(line))
            why = children.cause_of_death(self._process.wait(), self._log.read_bytes())
        except queue.Empty:
            why = f"no answer within {timeout:g} s; the process was stopped"
        if self._job.tasks:
            self.close()
            self._start()
        return Outcome("ERROR", None, why)

    def close(self) -> None:
        end_group(self._process.pid)
        self._process.kill()
        self._process.wait()


def _architectures(arch: Any) -> list[str]:
    chosen = checks.checked(
        "diagnose", "arch", [arch] if isinstance(arch, str) else arch or [], checks.sequence(checks.text)
    )
    for name in chosen:
        if name not in ARCHITECTURES:
            raise ArgumentError(f"There is no architecture {name!r}. {names.suggest(name, ARCHITECTURES)}")
    return list(dict.fromkeys(chosen or ARCHITECTURES))


def _brief(results: Sequence[Result]) -> str:
    """The latest detail. Advice, such as how to install Vulkan, is printed once."""
    *earlier, latest = results
    is_repeat = latest.status in ("SKIP", "ERROR") and any(one.detail == latest.detail for one in earlier)
    return ". ".join(latest.detail.split(". ")[:2]) if is_repeat else latest.detail


def counts(results: Sequence[Result]) -> dict[str, int]:
    found = Counter(result.status for result in results)
    return {status: found[status] for status in STATUSES}


def run(
    model: Any,
    x: Any,
    y: Any,
    arch: Any,
    backend: str,
    require_vulkan: bool,
    timeout: float,
    report: Callable[[str], Any] | None,
) -> list[Result]:
    devices.check_name(backend)
    timeout = checks.checked("diagnose", "timeout", timeout, checks.positive)
    if model is None:
        if x is not None or y is not None:
            raise ArgumentError("diagnose: `x` and `y` need a `model`.")
        subjects, own_case = _architectures(arch), None
    else:
        model = model if isinstance(model, Layer) else getattr(model, "model", model)  # of a fit
        checks.checked("diagnose", "model", model, a_model)
        if arch:
            raise ArgumentError("diagnose takes a model or built-in architectures, not both.")
        # cloudpickle carries classes that were defined in a notebook.
        subjects, own_case = ["_".join(model.name.split()) or "model"], cloudpickle.dumps(cases.from_user(model, x, y))

    # One process has a Vulkan device to itself, and compiles each shader once.
    count = min(usable_cores(), len(subjects) // _LEAST_PER_WORKER) if backend == "cpu" and not require_vulkan else 1
    count, width = max(count, 1), max(map(len, subjects))
    results: list[Result] = []
    with contextlib.ExitStack() as stack:
        workers = []
        for first in range(count):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ggnet-")))
            tasks = list(itertools.product(subjects[first::count], STEPS))
            job = Job(tasks, own_case, backend, bool(require_vulkan), configure(), folder)
            workers.append(stack.enter_context(contextlib.closing(_Worker(job))))
        for (name, worker), step in itertools.product(zip(subjects, itertools.cycle(workers)), STEPS):
            outcome = worker.outcome(timeout)
            results.append(Result(name, step, outcome.status, outcome.value, " ".join(outcome.detail.split())))
            if report:
                report(f"{outcome.status:5} {name:{width}} {step:8} {_brief(results)}")
    if report:
        report("Summary: " + ", ".join(f"{count} {status.lower()}" for status, count in counts(results).items()))
    return results
