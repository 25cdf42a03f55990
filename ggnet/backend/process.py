"""State that the whole process shares: settings, the lock, and what a fork changes."""

import ctypes
import os
from typing import Any

from ggnet.backend.cpu import kernels
from ggnet.backend.lock import FairLock
from ggnet.base import checks
from ggnet.base.machine import from_environment, is_fork, usable_cores
from ggnet.errors import StateError

#: Held from filling a program's inputs to reading its outputs. ggml's backends are not thread-safe.
LOCK = FairLock()


def _has_openmp() -> bool:
    """ggml shares GCC's OpenMP threads with PyTorch and others, and cannot tell whether they have started any."""
    try:
        return hasattr(os, "RTLD_NOLOAD") and bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


class Process:
    #: The thread count that programs are built for, if it is not simply `usable_cores()`.
    threads: int | None = None
    #: Whether the user chose it, and otherwise this rank's part of the cores.
    has_fixed_threads = False
    own_cores: int | None = None
    #: This rank's number among those on its host. Until MPI starts, only the launcher can tell.
    local_rank = from_environment("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") or 0
    cpu_kernels = True
    matmul_precision = "f32"
    vulkan_started = False
    threads_started = False
    #: Forked after threads may have started, perhaps before ggnet was imported. A graph would wait for them for ever.
    lost_threads = is_fork() and _has_openmp()
    forks = 0
    #: Rises whenever a program that was built earlier may have become unusable.
    revision = 0


def thread_count() -> int:
    return 1 if Process.lost_threads else min(Process.threads or usable_cores(), kernels.CONSTANTS["MOST_THREADS"])


def kernels_in_use() -> kernels.Library | None:
    return kernels.library() if Process.cpu_kernels else None


def share_host(local_rank: int, neighbours: int, rivals: int) -> None:
    """Leave their cores and devices to the other ranks on this host. The counts are as in `usable_cores`."""
    with LOCK:
        Process.local_rank, Process.own_cores = local_rank, usable_cores(neighbours, rivals) if neighbours > 1 else None
        if not Process.has_fixed_threads:
            configure(threads="auto")


def configure(
    *, threads: int | str | None = None, matmul_precision: str | None = None, cpu_kernels: bool | None = None
) -> dict[str, Any]:
    """Changes settings of the whole process. One that is None stays as it is.

    Args:
        threads: A number, or "auto", which follows CPU affinity, cgroup quotas, `OMP_NUM_THREADS` and MPI ranks.
        matmul_precision: "f32"; or, for speed, a type to which matrix products may round their operands: "f16" on
            Vulkan, "bf16" on a CPU with AVX512-BF16. Sums and weights stay float32. "f16" cannot be turned on or off
            once a Vulkan device is in use.
        cpu_kernels: False runs stock ggml ops on the CPU in place of ggnet's kernels.

    Returns:
        All three settings, as a dict.
    """
    changes: dict[str, Any] = {}
    if threads is not None:
        changes["threads"] = (
            Process.own_cores if threads == "auto" else checks.checked("configure", "threads", threads, checks.count)
        )
        changes["has_fixed_threads"] = threads != "auto"
    if cpu_kernels is not None:
        changes["cpu_kernels"] = checks.checked("configure", "cpu_kernels", cpu_kernels, checks.flag)
    if matmul_precision is not None:
        precision = checks.checked(
            "configure", "matmul_precision", matmul_precision, checks.one_of("f32", "f16", "bf16")
        )
        if Process.vulkan_started and (precision == "f16") != (Process.matmul_precision == "f16"):
            raise StateError(
                f"matmul_precision is fixed at {Process.matmul_precision!r} because a Vulkan device is in use. "
                "Restart Python and call gg.configure first."
            )
        changes["matmul_precision"] = precision
    with LOCK:
        for name, value in changes.items():
            Process.revision += getattr(Process, name) != value
            setattr(Process, name, value)
    return {"threads": thread_count(), "matmul_precision": Process.matmul_precision, "cpu_kernels": Process.cpu_kernels}


def _after_fork() -> None:
    Process.forks += 1
    Process.revision += 1
    Process.lost_threads = Process.threads_started or _has_openmp()
    LOCK.after_fork(in_child=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.before_fork, after_in_parent=LOCK.after_fork, after_in_child=_after_fork)
