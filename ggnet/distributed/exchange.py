"""The buffer that the ranks add up."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.backend.devices import Device
from ggnet.backend.memory import Buffer, place
from ggnet.backend.planner import aligned
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable

#: In floats. For fewer, an exchange's own time would outweigh what it hides.
_BUCKET = 1 << 19


class Staging:
    """Staging variables side by side, with `spare` floats behind them. On the CPU, MPI works on them in place."""

    def __init__(self, device: Device, variables: Sequence[Variable], spare: int) -> None:
        self.staged = {x: Variable.zeros(x.shape) for x in variables}
        members = [*self.staged.values(), Variable.zeros((spare,))]
        place(members, device)
        sizes: dict[Buffer, int] = {}
        for member in members:
            storage: Any = member.storage
            sizes[storage.buffer] = storage.offset + aligned(member.size)
        #: Where each variable ends in `values`.
        self.ends = list(itertools.accumulate(aligned(x.size) for x in variables))
        host = next(iter(sizes)).host
        self.values = np.zeros(sum(sizes.values()), np.float32) if host is None else host
        self.spare = self.values[self.values.size - aligned(spare) :][:spare]
        parts = np.split(self.values, np.cumsum(list(sizes.values()))[:-1])
        self._remote = list(zip(sizes, parts, strict=True)) if host is None and variables else []

    def buckets(self, count: int) -> tuple[dict[int, Array], Array]:
        """Parts of the first `count` variables that are worth an exchange each, and the rest of the values.

        A part is listed by the number of variables up to its end. The last variable stays with the rest.
        """
        parts, start = {}, 0
        for number, end in enumerate(self.ends[: count - 1] if count else [], 1):
            if end - start >= _BUCKET:
                parts[number], start = self.values[start:end], end
        return parts, self.values[start:]

    def download(self) -> None:
        for buffer, part in self._remote:
            buffer.read(0, part)

    def upload(self) -> None:
        for buffer, part in self._remote:
            buffer.write(0, part)


#: Batches of all sizes use one buffer, for as long as a function holds it.
_live: weakref.WeakValueDictionary[Any, Staging] = weakref.WeakValueDictionary()


def staging_for(device: Device, variables: Sequence[Variable], spare: int) -> Staging:
    key = device, tuple(map(id, variables)), spare
    _live[key] = staging = _live.get(key) or Staging(device, variables, spare)
    return staging
