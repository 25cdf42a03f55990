"""The team of an MPI job."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ggnet.backend import devices
from ggnet.backend.devices import Device
from ggnet.backend.process import LOCK
from ggnet.data.dataset import Batch, Dataset
from ggnet.distributed import agreement, group
from ggnet.networks.network import Network
from ggnet.networks.runtime import has_own_steps, runtime_of
from ggnet.networks.topology import work_of
from ggnet.training import shards
from ggnet.training.tally import Step
from ggnet.training.teams import Team


class Ranks(Team):
    is_shared = True

    def __init__(self) -> None:
        self._group = group.join()
        self.rank = self._group.rank

    def guard(self) -> AbstractContextManager[None]:
        return self._group.guard()

    def share(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return shards.shared(self._group, batches)

    def measurement(self, device: Device, model: Network, data: Dataset, count: int, training: bool) -> Step:
        return (shards.OwnShard if has_own_steps(model) else shards.Shard)(
            device, model, data, count, training, self._group
        )

    def meet(self, doing: str, flag: bool = False) -> bool:
        return self._group.meet(doing, flag)

    def enlist(self, model: Network) -> None:
        # The device may have been chosen before the other ranks were known.
        request, work = runtime_of(model).request or "auto", work_of(model)
        if model.backend != "cpu" and ":" not in request:
            own = devices.choose(request, max(work, devices.GPU_WORTHY_WORK))
            if not own.is_cpu and own.name != model.backend:
                # By "auto" where that gives this device, so that the model can still fall back to the CPU.
                model.to(request if work >= devices.GPU_WORTHY_WORK else own.name)
        agreement.share_random_state(self._group, model)

    def align(self, model: Network) -> None:
        with LOCK:
            self.require_same("models", agreement.description(model))
            agreement.share_state(self._group, model)

    def require_same(self, what: str, facts: Mapping[str, Any]) -> None:
        agreement.require_same(self._group, what, facts)

    def require_same_data(self, data: Dataset) -> None:
        agreement.require_same_data(self._group, data)
