"""Judges seeds in another process, so that a signal or a hang is reported with its seed."""

import faulthandler
import multiprocessing
import resource
import signal
import tempfile
import warnings
from pathlib import Path

import ggnet as gg
from ggnet.base import machine
from tests.fuzz import trial

#: ggnet is told of little memory, so that huge models are refused alike on any machine.
#: What it allocates without asking then meets the cap, and fails as a bare MemoryError.
_FREE_MEMORY, _MEMORY_CAP = 64 << 20, 3 << 30


def _serve(connection, judge, paths, file):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    machine.free_memory = lambda: _FREE_MEMORY
    gg.configure(threads=1)
    connection.send("ready")
    while True:
        connection.send(judge(connection.recv(), paths, file))


def verdicts(seeds, paths, patience=300, judge=trial.judge):
    """Each seed and its verdict. `patience` is in seconds, and allows for a driver that compiles its shaders."""
    context, pending = multiprocessing.get_context("spawn"), list(seeds)[::-1]
    with tempfile.TemporaryDirectory() as folder:
        while pending:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, judge, paths, Path(folder, "model.gguf")))
            process.start()
            theirs.close()
            try:
                ours.recv()
                yield from _until_lost(process, ours, pending, patience)
            finally:
                process.kill()
                process.join()


def _until_lost(process, connection, pending, patience):
    while pending:
        connection.send(seed := pending.pop())
        if not connection.poll(patience):
            yield seed, trial.Verdict("FAILED", f"No answer in {patience} s.")
            return
        try:
            yield seed, connection.recv()
        except EOFError:
            process.join()
            code = process.exitcode
            how = signal.Signals(-code).name if code < 0 else f"the exit code {code}"
            yield seed, trial.Verdict("FAILED", f"The process ended with {how}.")
            return
