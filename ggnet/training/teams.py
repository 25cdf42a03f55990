"""Who trains a model: this process alone, or all the ranks of an MPI job."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ggnet.backend.devices import Device
from ggnet.base import checks
from ggnet.data.dataset import Batch, Dataset
from ggnet.distributed import group  # noqa: F401  # It ends a job whose rank fails before it has joined.
from ggnet.networks.network import Network
from ggnet.networks.runtime import has_own_steps
from ggnet.training.measurement import Measurement
from ggnet.training.own_step import OwnStep
from ggnet.training.tally import Step


class Team:
    """One process, which has nothing to agree on. Under MPI, every rank must make the same calls."""

    rank = 0
    is_shared = False

    def guard(self) -> AbstractContextManager[None]:
        """An error inside ends the work on every rank."""
        return nullcontext()

    def share(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches

    def measurement(self, device: Device, model: Network, data: Dataset, count: int, training: bool) -> Step:
        return (OwnStep if has_own_steps(model) else Measurement)(device, model, data, count, training)

    def meet(self, doing: str, flag: bool = False) -> bool:
        """Whether any rank has set `flag`."""
        return flag

    def enlist(self, model: Network) -> None:
        """Give the model this rank's part of the host, and rank 0's seed. It need not be built."""

    def align(self, model: Network) -> None:
        """Check that the ranks have the same model, and give them rank 0's state."""

    def require_same(self, what: str, facts: Mapping[str, Any]) -> None:
        pass

    def require_same_data(self, data: Dataset) -> None:
        pass


def team_for(owner: str, distribute: Any) -> Team:
    if checks.checked(owner, "distribute", distribute, checks.one_of(None, "mpi")) is None:
        return Team()
    from ggnet.training.ranks import Ranks

    return Ranks()
