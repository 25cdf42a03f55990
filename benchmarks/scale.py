"""Data larger than memory, and MPI. The work runs in fresh processes: python -m benchmarks.scale JOB ..."""

import contextlib
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.frameworks import Ggnet
from benchmarks.report import race, row, table, verdict
from benchmarks.workloads import ALL, CLASSES, STANDARD

FILE_BYTES = 2 * 10**9
#: A workload, the type of its file, and a batch size.
FILES = [("mlp", "float32", 128), ("mlp", "uint8", 128), ("tiny", "float32", 1024)]
MACHINES = 8, 16, 32, 64
#: Assumed, not measured: seconds per message, and bytes per second.
NETWORKS = {"10 Gbit/s Ethernet": (50e-6, 1.25e9), "100 Gbit/s InfiniBand": (2e-6, 12.5e9)}
_MOST_SECONDS = 1800


def _command(job, *arguments):
    return [sys.executable, "-m", "benchmarks.scale", job.__name__, json.dumps(arguments)]


def _anonymous_bytes(process):
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def _write_files(folder, workload, dtype):
    """Random rows, with the class in their first value."""
    rows = -(-FILE_BYTES // (math.prod(workload.shape) * np.dtype(dtype).itemsize))
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", dtype, (rows, *workload.shape))
    y = np.lib.format.open_memmap(folder / "y.npy", "w+", np.uint8, (rows,))
    generator = np.random.default_rng(0)
    for first in range(0, rows, 1 << 16):
        part = x[first : first + (1 << 16)]
        part[...] = generator.integers(2, size=part.shape, dtype=np.uint8)
        y[first : first + len(part)] = part[:, 0] = generator.integers(CLASSES, size=len(part))
    return rows


def epoch_over_files(folder, name, batch, threads, backend, mode):
    model = Ggnet(ALL[name]._replace(batch=batch), threads, backend)
    x, y = (np.load(Path(folder) / file, mode) for file in ("x.npy", "y.npy"))
    before, start = _anonymous_bytes("self"), time.perf_counter()
    loss = model.epoch(x, y)
    assert loss < 0.5 * np.log(CLASSES), f"ggnet does not learn {name}."
    return before, time.perf_counter() - start


def _watched(command):
    """The job's seconds, and how far its anonymous memory rose. Linux keeps no peak of that, so it is sampled."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            with contextlib.suppress(OSError):
                peak = max(peak, _anonymous_bytes(job.pid))
            time.sleep(0.02)
        assert job.returncode == 0, "The job failed."
        before, seconds = json.loads(job.stdout.read())
    return seconds, peak - before


def large_data(options):
    table("one shuffled epoch over a 2 GB file", "rows", "mapped s", "in memory s", "anonymous MB added", "goal")
    for name, dtype, batch in FILES:
        with tempfile.TemporaryDirectory() as folder:
            rows = _write_files(Path(folder), ALL[name], dtype)
            (mapped, added), (loaded, _) = (
                _watched(_command(epoch_over_files, folder, name, batch, options.threads, options.backend, mode))
                for mode in ("r", None)
            )
        row(f"{name}, {dtype}, batch {batch}", f"{rows:,}", mapped, loaded, *verdict(added / 1e6, 200, at_most=True))

    table("a generator that waits", "its wait, ms/batch", "arrays ms/step", "generator ms/step")
    workload, wait = ALL["cnn"], 0.005
    model, (x, y) = Ggnet(workload, options.threads, options.backend), workload.data()

    def batches():
        for first in range(0, len(x), workload.batch):
            time.sleep(wait)
            yield x[first : first + workload.batch], y[first : first + workload.batch]

    runs = {"arrays": lambda: model.epoch(x, y), "source": lambda: model.model.fit(batches, verbose=0)}
    row("cnn", 1000 * wait, *(1000 * value / workload.steps for value in race(runs, options.rounds).values()))


def steps_on_ranks(names, threads, rounds, factors):
    """Seconds per step of rank 0 alone, and then of all ranks with each of the `factors` times the batch."""
    from ggnet.distributed import group

    ranks, results = group.join(), {}
    for name in names:
        workload = ALL[name]._replace(steps=2 * ALL[name].steps)
        model, seconds = Ggnet(workload, threads).model, []
        runs = [(1, None), *((factor, "mpi") for factor in factors)]
        x, y = workload.data(workload.steps * max(factors))
        for factor, distribute in runs * (rounds + 1):
            rows = workload.steps * workload.batch * factor
            # Twice, because a rank that has waited is asleep at the first.
            for _ in range(2):
                ranks.meet("starts the clock")
            start = time.perf_counter()
            if distribute or not ranks.rank:
                model.fit(x[:rows], y[:rows], workload.batch * factor, verbose=0, distribute=distribute)
            seconds.append((time.perf_counter() - start) / workload.steps)
        by_run = (seconds[len(runs) + index :: len(runs)] for index in range(len(runs)))
        results[name] = model.count_params(), *map(statistics.median, by_run)
    return None if ranks.rank else results


def _on_ranks(count, *arguments):
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert launcher, "There is no mpiexec: pip install mpich."
    command = [launcher, "-n", str(count), *_command(steps_on_ranks, *arguments)]
    environment = os.environ | {"MPIEXEC_TIMEOUT": str(_MOST_SECONDS)}
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


def modelled_efficiency(alone, shared, size, machines, latency, bandwidth):
    """Two meetings and one all-reduce of `size` bytes, by halving and doubling, none of it overlapped."""
    network = 4 * math.log2(machines) * latency + 2 * (machines - 1) / machines * size / bandwidth
    return alone / (shared + network)


def ranks(options):
    names = [name for name in options.workloads if name in STANDARD] or list(options.workloads)
    table(
        "1 thread per rank", "batch", "1 rank ms/step",
        "2 ranks, same batch, ms/step", "efficiency", "2 ranks, twice the batch, ms/step", "efficiency",
    )  # fmt: skip
    for name, (_, alone, same, twice) in _on_ranks(2, names, 1, options.rounds, [1, 2]).items():
        row(
            name,
            ALL[name].batch,
            1000 * alone,
            1000 * same,
            f"{alone / 2 / same:.0%}",
            1000 * twice,
            f"{alone / twice:.0%}",
        )

    inputs = _on_ranks(1, names, options.threads, options.rounds, [1])
    table(f"measured input, {options.threads} threads", "batch", "gradient MB", "ms/step", "ms/step as the only rank")
    for name, (parameters, alone, shared) in inputs.items():
        row(name, ALL[name].batch, 4e-6 * parameters, 1000 * alone, 1000 * shared)
    table("assumed input", "µs per message", "GB/s")
    for network, (latency, bandwidth) in NETWORKS.items():
        row(network, 1e6 * latency, 1e-9 * bandwidth)
    table("modelled efficiency, not measured", "network", *(f"{count} machines" for count in MACHINES))
    for name, (parameters, alone, shared) in inputs.items():
        for network, speeds in NETWORKS.items():
            # Noise can make a step under MPI look the quicker one.
            costs = alone, max(alone, shared), 4 * parameters
            row(name, network, *(f"{modelled_efficiency(*costs, count, *speeds):.0%}" for count in MACHINES))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (epoch_over_files, steps_on_ranks)}
    if (result := jobs[sys.argv[1]](*json.loads(sys.argv[2]))) is not None:
        print(json.dumps(result))
