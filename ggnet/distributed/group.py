"""The ranks of an MPI job. This is the only code that touches mpi4py.

Before every exchange the ranks meet, and say what they are about to do. A rank that has failed or is exiting
says that instead, so the others raise its error and never wait for it.
"""

import atexit
import functools
import importlib.util
import math
import os
import signal
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ggnet import errors
from ggnet.backend import process
from ggnet.base import machine
from ggnet.errors import BackendError, GgnetError, MissingExtraError, StateError
from ggnet.graph.tensor import Array

#: How long a rank that has failed waits for the others to hear of it, before it aborts the job.
_PATIENCE_SECONDS = 30.0
#: A longer wait sleeps, and leaves the core to others.
_SPIN_SECONDS = 0.002
_FAILED, _EXITING = "has failed", "is exiting"


class _Status(NamedTuple):
    doing: str
    #: An error's class and its text, with the class's name in front.
    kind: str = ""
    cause: str = ""

    @classmethod
    def of(cls, doing: str, error: BaseException | None) -> "_Status":
        if error is None:
            return cls(doing)
        kind = type(error).__name__
        return cls(doing, kind if isinstance(error, GgnetError) else "", f"{kind}: {error}")


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _start_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MissingExtraError(
            f'distribute="mpi" needs mpi4py and an MPI library ({error}). '
            "Run `pip install mpi4py`, and `pip install mpich` if the machine has no MPI."
        ) from error
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise StateError('distribute="mpi" needs MPI to be running, but it was not initialized or is finalized.')
    launched = machine.from_environment("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1
    if launched > 1 and MPI.COMM_WORLD.size == 1:
        raise BackendError(
            f"The launcher started {launched} ranks, but MPI sees this one alone. "
            "With `srun`, name the kind of MPI in `--mpi=`. Or use the `mpiexec` of the library that mpi4py loads: "
            + " ".join(MPI.Get_library_version().split()[:4])
        )
    return MPI


class Group:
    def __init__(self) -> None:
        self._mpi: Any = _start_mpi()
        # A communicator of its own keeps these messages apart from the user's.
        self._world = self._mpi.COMM_WORLD.Dup()
        #: For sums that go on beside a program, whose own exchanges may come before or after them.
        self._aside, self._sums = self._world.Dup(), list[Any]()
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        self._ballot = np.zeros(3, np.int64)
        #: True after an interruption inside an exchange, when no further one can be matched.
        self._is_midway = False
        self._pid = os.getpid()
        atexit.register(self._leave)

        host, cores = self._world.Split_type(self._mpi.COMM_TYPE_SHARED, key=self.rank), machine.allowed_cores()
        rivals = sum(not cores.isdisjoint(theirs) for theirs in host.allgather(cores))
        process.share_host(host.rank, host.size, rivals)
        host.Free()

    def meet(self, doing: str, flag: bool = False) -> bool:
        """Whether any rank has set `flag`. Raises unless all of them are `doing` the same."""
        if statuses := self._disagreement(_Status(doing), flag):
            raise self._explain(statuses)
        return bool(self._ballot[2])

    def sum(self, doing: str, values: Array) -> None:
        """In place."""
        self.meet(doing)
        self._exchange(self._world.Allreduce, self._mpi.IN_PLACE, values)

    @contextmanager
    def summing(self, doing: str, parts: list[Array]) -> Iterator[Callable[[int], None]]:
        """Gives a call that starts the sums of so many of the parts, in place, and moves those on that are under way.

        The rest start at the end, even after an error, so that no rank's are left without a match.
        """
        self.meet(doing)
        self.finish_sums()

        def start(count: int) -> None:
            self._is_midway = True
            self._sums += [self._aside.Iallreduce(self._mpi.IN_PLACE, x) for x in parts[len(self._sums) : count]]
            self._is_midway = False
            self._mpi.Request.Testall(self._sums)

        try:
            yield start
        finally:
            if not self._is_midway:
                start(len(parts))

    def finish_sums(self) -> None:
        self._exchange(self._mpi.Request.Waitall, self._sums)
        self._sums = []

    def broadcast(self, doing: str, values: Array) -> None:
        """In place, from rank 0."""
        self.meet(doing)
        self._exchange(self._world.Bcast, values)

    def gather(self, doing: str, value: Any) -> list[Any]:
        """Each rank's value."""
        self.meet(doing)
        return list(self._exchange(self._world.allgather, value))

    def first(self, doing: str, value: Any) -> Any:
        """Rank 0's value."""
        self.meet(doing)
        return self._exchange(self._world.bcast, value)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error inside is raised on the other ranks too, at their next exchange."""
        try:
            yield
        except BaseException as error:
            if not vars(error).get("_is_known_to_all"):
                vars(error)["_is_known_to_all"] = True
                self._announce(_FAILED, error)
            raise

    def _exchange(self, collective: Any, *arguments: Any) -> Any:
        self._is_midway = True
        result = collective(*arguments)
        self._is_midway = False
        return result

    def _disagreement(self, status: _Status, flag: bool = False, patience: float = math.inf) -> list[_Status]:
        """Each rank's status; none if they all do the same."""
        ballot, code = self._ballot, zlib.crc32(status.doing.encode())
        ballot[:] = code, -code, flag
        self._is_midway = True
        request, start = self._world.Iallreduce(self._mpi.IN_PLACE, ballot, self._mpi.MAX), time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > patience:
                raise TimeoutError
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 100, 0.01))
        self._is_midway = False
        return [] if ballot[0] == -ballot[1] else list(self._exchange(self._world.allgather, status))

    def _explain(self, statuses: list[_Status]) -> Exception:
        error: Exception
        if failed := [(rank, status) for rank, status in enumerate(statuses) if status.cause]:
            rank, status = failed[0]
            error = getattr(errors, status.kind, StateError)(f"Rank {rank} failed with {status.cause}")
        else:
            rank = next(rank for rank, status in enumerate(statuses) if status.doing != statuses[0].doing)
            error = StateError(
                f"The ranks are out of step: rank 0 {statuses[0].doing}, but rank {rank} {statuses[rank].doing}. "
                "Every rank must make the same calls, with the same model and data."
            )
        vars(error)["_is_known_to_all"] = True
        return error

    def _announce(self, doing: str, error: BaseException | None) -> bool:
        """Whether all ranks say the same."""
        if self._is_midway:
            self._abort("was interrupted inside an exchange", error)
        try:
            return not self._disagreement(_Status.of(doing, error), patience=_PATIENCE_SECONDS if error else math.inf)
        except TimeoutError:
            self._abort("has failed and the other ranks do not answer", error)

    def _leave(self) -> None:
        """MPI's own shutdown would wait for ever for ranks that are waiting for this one."""
        if os.getpid() == self._pid and not self._mpi.Is_finalized():
            while not self._announce(_EXITING, _uncaught()):
                pass
            self.finish_sums()

    def _abort(self, why: str, error: BaseException | None) -> NoReturn:
        if error is not None and error is not _uncaught():
            traceback.print_exception(error)
        print(f"ggnet: rank {self.rank} {why}, so the job ends.", file=sys.stderr)
        _flush()
        # The launcher drops the output that it has not yet passed on.
        time.sleep(0.2)
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)


join = functools.cache(Group)


def _has_company() -> bool:
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
        return not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1
    return (machine.from_environment("PMI_SIZE") or 1) > 1 and importlib.util.find_spec("mpi4py") is not None


@atexit.register
def _end_job_after_early_error() -> None:
    """For a rank that fails before it joins the others, who would wait for it for ever.

    MPICH's launcher overlooks an exit before MPI starts, and MPI's shutdown waits too. Launchers do see a signal.
    """
    if _uncaught() is not None and not join.cache_info().currsize and _has_company():
        _flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
