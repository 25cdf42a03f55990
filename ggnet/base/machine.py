"""The cores and memory that this process may really use."""

import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ggnet.errors import OutOfMemoryError

_CGROUP = Path("/sys/fs/cgroup")
#: What must stay free. Looking at the free memory takes time, so it is done once requests add up to half of this.
_RESERVE = 32 << 20
_unchecked = 0
_FORKED_WITHOUT_EXEC = 0x40


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def _entry(path: Path, key: str) -> int | None:
    words = _words(path)
    value = words[words.index(key) + 1] if key in words else ""
    return int(value) if value.isdigit() else None


def _control_groups() -> Iterator[Path]:
    """This process's cgroup and its ancestors: a limit on any of them applies."""
    yield _CGROUP
    for line in _words(Path("/proc/self/cgroup")):
        if line.startswith("0::/"):
            own = Path(line[4:])
            yield from (_CGROUP / folder for folder in (own, *own.parents))


def from_environment(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), None)


def is_fork() -> bool:
    """Whether this process is a copy of its parent that has not started a program of its own. Only Linux tells."""
    flags = " ".join(_words(Path("/proc/self/stat"))).rpartition(")")[2].split()[6:7]
    return bool(flags and int(flags[0]) & _FORKED_WITHOUT_EXEC)


def allowed_cores() -> set[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return set(affinity(0) if affinity else range(os.cpu_count() or 1))


def usable_cores(neighbours: int = 1, rivals: int = 1) -> int:
    """The least of CPU affinity, cgroup quota and `OMP_NUM_THREADS`, which worker pools set.

    The quota is divided among `neighbours`, a job's processes on this host, and the cores among `rivals`.
    """
    limits = [len(allowed_cores()) // rivals]
    quotas = [_numbers(group / "cpu.max") for group in _control_groups()]
    quotas.append(_numbers(_CGROUP / "cpu/cpu.cfs_quota_us", _CGROUP / "cpu/cpu.cfs_period_us"))
    limits += [quota[0] // quota[1] // neighbours for quota in quotas if len(quota) == 2]
    if (requested := from_environment("OMP_NUM_THREADS")) is not None:
        limits.append(requested)
    return max(1, min(limits))


def processor() -> str:
    try:
        return str(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0])
    except (OSError, IndexError):
        return platform.processor() or platform.machine()


def _windows_memory() -> tuple[int, int] | None:
    """Total and free bytes. Windows refuses what goes past the page file or the address space, too."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX: its own size, then the total and the free bytes of each of those three.
        status = (ctypes.c_uint64 * 8)(64)
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            return status[1], min(status[2], status[4], status[6])
    return None


def total_memory() -> int:
    if found := _windows_memory():
        return found[0]
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return 0


def free_memory() -> float:
    if found := _windows_memory():
        return found[1]
    available = _entry(Path("/proc/meminfo"), "MemAvailable:")
    limits = [available * 1024 if available is not None else total_memory() or math.inf]
    for group in _control_groups():
        if limit := _numbers(group / "memory.max"):
            limits.append(limit[0] - (_entry(group / "memory.stat", "anon") or 0))
    if limit := _numbers(_CGROUP / "memory/memory.limit_in_bytes"):
        limits.append(limit[0] - (_entry(_CGROUP / "memory/memory.stat", "total_rss") or 0))
    if address_space := _entry(Path("/proc/self/limits"), "space"):
        limits.append(address_space - 1024 * (_entry(Path("/proc/self/status"), "VmSize:") or 0))
    return min(limits)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def has_room_for(size: int) -> bool:
    return size <= _RESERVE // 2 or size + _RESERVE <= free_memory()


def require_memory(size: int, what: str) -> None:
    """Raise now: Linux grants memory it does not have and kills the process on first use.

    Write to the memory at once, or the next request will find it still free.
    """
    global _unchecked
    _unchecked += size
    if _unchecked > _RESERVE // 2:
        if size + _RESERVE > (free := free_memory()):
            raise OutOfMemoryError(
                f"{what} needs {format_bytes(size)} of memory, but {format_bytes(max(free - _RESERVE, 0))} is free. "
                "Use a smaller batch or a smaller model."
            )
        _unchecked = 0
