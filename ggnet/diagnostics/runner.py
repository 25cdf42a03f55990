"""Runs the steps in a worker process, and starts another if that one crashes or hangs."""

import contextlib
import json
import pickle
import queue
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ggnet.backend import devices
from ggnet.backend.process import configure
from ggnet.base import checks, children, names
from ggnet.diagnostics import cases
from ggnet.diagnostics.architectures import ARCHITECTURES
from ggnet.diagnostics.steps import STEPS, Outcome
from ggnet.diagnostics.worker import Job
from ggnet.errors import ArgumentError
from ggnet.models.model import Model
from ggnet.networks.network import a_model

STATUSES = "PASS", "FAIL", "ERROR", "SKIP"


class Result(NamedTuple):
    architecture: str
    step: str
    status: str
    value: float | None
    detail: str


def _one_worker(job: Job, timeout: float) -> Generator[Outcome, None, None]:
    """The outcomes of the job's tasks, up to and including the one that ends the worker."""
    # The worker runs in the temporary folder, so that even a core dump is cleared away.
    command, environment = children.command("ggnet.diagnostics.worker"), children.environment()
    log, lines = job.folder / "worker.log", queue.Queue[bytes]()
    with log.open("wb") as errors:
        pipe = subprocess.PIPE
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, cwd=job.folder, env=environment)
    assert worker.stdin and worker.stdout

    def talk(to_worker: Any, from_worker: Any) -> None:
        with contextlib.suppress(OSError), from_worker, to_worker:
            pickle.dump(job, to_worker)
            to_worker.flush()
            for line in from_worker:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=talk, args=(worker.stdin, worker.stdout), daemon=True).start()
    try:
        for _ in job.tasks:
            if not (line := lines.get(timeout=timeout)):
                yield Outcome("ERROR", None, children.cause_of_death(worker.wait(), log.read_bytes()))
                return
            yield Outcome(*json.loads(line))
    except queue.Empty:
        yield Outcome("ERROR", None, f"no answer within {timeout:g} s; the process was stopped")
    finally:
        worker.kill()
        worker.wait()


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
    model: Model | None,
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
        checks.checked("diagnose", "model", model, a_model)
        if arch:
            raise ArgumentError("diagnose takes a model or built-in architectures, not both.")
        # cloudpickle carries classes that were defined in a notebook.
        subjects, own_case = ["_".join(model.name.split()) or "model"], cloudpickle.dumps(cases.from_user(model, x, y))

    tasks = [(name, step) for name in subjects for step in STEPS]
    results: list[Result] = []
    width = max(map(len, subjects))
    with tempfile.TemporaryDirectory(prefix="ggnet-") as folder:
        while len(results) < len(tasks):
            job = Job(tasks[len(results) :], own_case, backend, bool(require_vulkan), configure(), Path(folder))
            with contextlib.closing(_one_worker(job, timeout)) as outcomes:
                for outcome in outcomes:
                    name, step = tasks[len(results)]
                    results.append(Result(name, step, outcome.status, outcome.value, " ".join(outcome.detail.split())))
                    if report:
                        report(f"{outcome.status:5} {name:{width}} {step:8} {_brief(results)}")
    if report:
        report("Summary: " + ", ".join(f"{count} {status.lower()}" for status, count in counts(results).items()))
    return results
