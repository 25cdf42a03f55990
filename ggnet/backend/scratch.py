"""The memory that programs compute in. One runs at a time and leaves nothing there, so those on a device share it."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from ggnet.backend.devices import Device
from ggnet.backend.memory import Buffer, allocate

#: Programs whose needs differ by more do not share, or a small one would keep a large one's memory alive.
_WIDEST_RATIO = 16
_live: "weakref.WeakSet[Scratch]" = weakref.WeakSet()


class Scratch:
    """It lives as long as a program uses it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._sizes: list[int] = []
        self._buffers: list[Buffer] = []
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        _live.add(self)

    @classmethod
    def suiting(cls, device: Device, size: int) -> "Scratch":
        alike = (
            x for x in _live if x.device is device and size / _WIDEST_RATIO <= sum(x._sizes) <= size * _WIDEST_RATIO
        )
        return max(alike, key=lambda x: sum(x._sizes), default=None) or cls(device)

    def lend(self, user: Any, sizes: Sequence[int]) -> list[Buffer]:
        """Buffers of at least these sizes. If they must grow, each earlier user's `unlink` is called first."""
        wanted = [max(pair) for pair in itertools.zip_longest(sizes, self._sizes, fillvalue=0)]
        if wanted != self._sizes:
            for other in list(self._users):
                other.unlink()
            self._users.clear()
            self._sizes, self._buffers = [], []
            self._sizes, self._buffers = wanted, allocate(self.device, wanted, "One batch", claims=True)
        self._users.add(user)
        return self._buffers
