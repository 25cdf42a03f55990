"""Work in another Python process, so that a driver that crashes or hangs cannot take this one down."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

#: Drivers and their layers print too, so an answer is marked.
_MARK = "ggnet-answer "
LATE = "no answer within"


def command(module: str) -> list[str]:
    return [sys.executable, "-P", "-c", f"from {module} import main; main()"]


def environment() -> dict[str, str]:
    """The child imports what this process would."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return os.environ | {"PYTHONPATH": path, "GGML_NO_BACKTRACE": "1"}


def cause_of_death(code: int, log: bytes) -> str:
    how = f"was killed by {signal.strsignal(-code) or -code}" if code < 0 else f"exited with code {code}"
    last_words = log.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"the process {how}", *(" ".join(line.split()) for line in last_words)])


def ask(
    module: str, question: Mapping[str, Any], seconds: float, variables: Mapping[str, str] = {}
) -> tuple[dict[str, Any], str]:
    """What the module's `main` has found out within the time, and why it did not finish, if it did not."""
    arguments, pipe = [*command(module), json.dumps([question, seconds])], subprocess.PIPE
    try:
        child = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment() | dict(variables)
        )
    except OSError as error:
        return {}, f"the process did not start: {error}"
    try:
        output, log = child.communicate(timeout=seconds)
        why = cause_of_death(child.returncode, log)
    except subprocess.TimeoutExpired as late:
        child.kill()
        output, why = late.output or b"", f"{LATE} {seconds:.3g} s"
        # A process that is stuck in the kernel does not even die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            output = child.communicate(timeout=2)[0]
    finally:
        child.kill()
    found: dict[str, Any] = {}
    for line in output.decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError):
            found |= json.loads(line.partition(_MARK)[2])
    return found, found.pop("(end)", why)


def answer(work: Callable[..., Iterable[Mapping[str, Any]]]) -> None:
    """The `main` of such a module. `work` takes the question, and each dict that it yields is sent at once."""

    def send(found: Mapping[str, Any]) -> None:
        print(f"\n{_MARK}{json.dumps(found)}", flush=True)

    question, seconds = json.loads(sys.argv[1])
    # In case the parent is gone by then.
    faulthandler.dump_traceback_later(seconds + 10, exit=True)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    try:
        for found in work(**question):
            send(found)
        send({"(end)": ""})
    except Exception as error:
        send({"(end)": f"{type(error).__name__}: {error}"})
    # Some drivers crash at an orderly exit.
    os._exit(0)
