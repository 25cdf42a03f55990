"""Judges seeds in other processes, so that a signal or a hang is reported with its seed."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import tempfile
import time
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
    os.environ["KERAS_BACKEND"] = "torch"
    # A trace makes thousands of objects and little garbage.
    gc.set_threshold(50_000)
    connection.send("ready")
    while True:
        connection.send(judge(connection.recv(), paths, file))


class _Worker:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()
        self.connection.recv()

    def give(self, seed):
        self.seed, self.since = seed, time.monotonic()
        self.connection.send(seed)

    def verdict(self, patience):
        """None while it is at work. If it hangs or has died, it is stopped."""
        if not self.connection.poll():
            if time.monotonic() < self.since + patience:
                return None
            self.stop()
            return trial.Verdict("FAILED", f"No answer in {patience} s.")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            self.stop()
            code = self.process.exitcode
            how = signal.Signals(-code).name if code < 0 else f"the exit code {code}"
            return trial.Verdict("FAILED", f"The process ended with {how}.")

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def verdicts(seeds, paths, patience=300, judge=trial.judge, jobs=1):
    """Each seed and its verdict. `patience` is in seconds, and allows for a driver that compiles its shaders."""
    pending, busy = list(seeds)[::-1], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            while pending or busy:
                while pending and len(busy) < jobs:
                    busy.append(_Worker(judge, paths, Path(tempfile.mkdtemp(dir=folder), "model.gguf")))
                    busy[-1].give(pending.pop())
                multiprocessing.connection.wait([worker.connection for worker in busy], 1)
                for worker in list(busy):
                    if (verdict := worker.verdict(patience)) is not None:
                        seed = worker.seed
                        if pending and not worker.connection.closed:
                            worker.give(pending.pop())
                        else:
                            worker.stop()
                            busy.remove(worker)
                        yield seed, verdict
        finally:
            for worker in busy:
                worker.stop()
