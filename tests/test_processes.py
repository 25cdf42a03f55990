"""Forks, waiting threads and memory limits. What could hang or be killed runs in a process of its own."""

import subprocess
import sys
import threading
import time

import pytest

from ggnet.backend.process import LOCK
from tests.helpers import ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")]

#: What a threaded PyTorch op does to the OpenMP library that ggml shares with it.
OTHERS_THREADS = """
import ctypes
openmp = ctypes.CDLL("libgomp.so.1")
openmp.GOMP_parallel(openmp.omp_get_thread_num, None, 2, 0)
"""
IMPORT = "import ggnet as gg; from ggnet import layers as L; from tests.helpers import *"
SMALL_FIT = "mlp().fit(normal(4, 6), normal(4, 3), verbose=0)"
FORK = f"""
import os, signal
if not (child := os.fork()):
    signal.alarm(20)
    {IMPORT}
    gg.configure(threads=2)
    mlp(L.Dense(600), L.Dense(600)).fit(normal(32, 6), normal(32, 3), verbose=0)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize(
    "before",
    [[OTHERS_THREADS], [IMPORT, OTHERS_THREADS], [OTHERS_THREADS, IMPORT], [IMPORT, SMALL_FIT, OTHERS_THREADS]],
    ids=["ggnet later", "ggnet first", "ggnet second", "ggnet in use"],
)
def test_a_child_fits_after_another_library_has_used_threads(before):
    code = "\n".join([*before, FORK])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, timeout=100)
    assert done.stdout == "0\n", done.stderr


def test_the_thread_that_had_the_lock_comes_behind_one_that_waits():
    def wait():
        with LOCK:
            order.append("waiter")

    for _ in range(10):
        order, waiter = [], threading.Thread(target=wait)
        with LOCK:
            waiter.start()
            while LOCK._queue.acquire(blocking=False):
                LOCK._queue.release()
                time.sleep(0.001)
        with LOCK, LOCK:
            order.append("holder")
        waiter.join()
        assert order == ["waiter", "holder"]


@pytest.mark.parametrize("busy", ["model.fit(x, y, epochs=10**6, verbose=0, callbacks=[stop])", "loop()"])
def test_a_thread_that_predicts_waits_for_about_one_step(busy):
    code = f"""
        import threading, time
        model, other, x, y = mlp(), mlp(), normal(3200, 6), normal(3200, 3)
        done, waits = threading.Event(), []
        stop = gg.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", done.is_set()))

        def loop():
            with gg.Trainer(model) as trainer:
                while not done.is_set():
                    trainer.step(x[:32], y[:32])

        def ask():
            while len(waits) < 200:
                if before := model.optimizer.iterations:
                    other.predict(x[:1])
                    waits.append(model.optimizer.iterations - before)
                time.sleep(0.002)
            done.set()

        other.predict(x[:1])
        for _ in range(2):
            threading.Thread(target=ask).start()
        {busy}
        print(np.quantile(waits, 0.8))
    """
    assert float(python(code).stdout) <= 3


def test_a_launcher_that_mpi_did_not_join_raises():
    code = 'mlp().fit(normal(4, 6), normal(4, 3), verbose=0, distribute="mpi")'
    assert "started 4 ranks" in python(code, check=False, SLURM_STEP_NUM_TASKS="4").stderr
    assert python(code, SLURM_STEP_NUM_TASKS="1").returncode == 0


#: 16 MB a layer, which is too little for a single request to be checked.
MANY = "gg.Sequential([gg.Input((2000,)), *(L.Dense(2000) for _ in range(6))])"
ONE = "gg.Sequential([gg.Input((2000,)), L.Dense(6000, kernel_initializer='he_normal'), L.Dense(2000)])"
#: What is done beforehand, and what is done under the limit.
WORK = {
    "build": ("pass", "new()"),
    "fit": ("model = new()", "fit(model)"),
    "save": ("fit(model := new())", "model.save(path)"),
    "load": ("pass", "gg.load_model(path, backend='cpu')"),
    "snapshot": ("fit(model := new())", "gg.Trainer(model).snapshot()"),
    "quantize": ("model = new()", "gg.quantize(model, 'q8_0').save(path + '2')"),
}


@pytest.mark.parametrize("network", [MANY, ONE], ids=["many", "one"])
@pytest.mark.parametrize("work", WORK)
def test_near_the_memory_limit_an_error_comes_before_the_kill(work, network, tmp_path):
    """The limit is played, and the kernel's own count of the peak says whether it was kept."""
    code = f"""
        import os, re, gguf, numpy.random
        from ggnet.base import machine
        path, x = sys.argv[1], normal(8, 2000)
        gg.configure(threads=1)

        def status(key):
            return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

        def new():
            model = {network}
            model.compile("adam", "mse", backend="cpu")
            return model

        def fit(model):
            model.fit(x, x, verbose=0)

        def forked(action):
            if not (child := os.fork()):
                try:
                    action()
                finally:
                    sys.stdout.flush()
                    os._exit(0)
            os.wait()

        def under(room):
            limit = status("VmRSS") + room * 10**6
            machine.free_memory = lambda: limit - status("VmRSS")
            open("/proc/self/clear_refs", "w").write("5")
            try:
                {WORK[work][1]}
                outcome = "done"
            except gg.errors.OutOfMemoryError:
                outcome = "refused"
            print(outcome if status("VmHWM") <= limit else f"killed at {{room}}")

        if {work == "load"}:
            forked(lambda: (fit(model := new()), model.save(path)))
        {WORK[work][0]}
        for room in (40, 70, 100, 140, 200, 300, 400, 550, 900):
            forked(lambda: under(room))
    """
    outcomes = python(code, tmp_path / "m.gguf").stdout.splitlines()
    assert (len(outcomes), outcomes[-1]) == (9, "done")
    # A save needs no copy of the weights.
    assert set(outcomes) == {"done"} | ({"refused"} if work != "save" else set())
