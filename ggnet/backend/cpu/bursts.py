"""Many training steps in one call into C, for models whose step is as short as Python's loop."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from ggnet.backend.cpu import kernels
from ggnet.backend.cpu.kernel_calls import loaded
from ggnet.backend.program import Program
from ggnet.graph.tensor import Array

#: For the batches of one burst, which must stay in the cache.
_MOST_FLOATS, _LEAST_STEPS = 1 << 17, 8


class Burst:
    """Runs `first` on one set of inputs after another. A second program follows each time, if the outputs are sound.

    They are if the first output starts with a number below the step's limit and a finite one, and `alarm` is 0.
    """

    def __init__(self, first: Program, alarm: Array | None) -> None:
        self._first, self._alarm = first, alarm
        self.depth = _MOST_FLOATS // first.given.size
        self._given = np.zeros((self.depth, first.given.size), np.float32)
        #: The steps that the last launch has completed.
        self.done = np.zeros(1, np.int64).data

    @staticmethod
    def suits(program: Program) -> bool:
        are_floats = all(x.dtype == np.float32 for x in program.inputs)
        return program.is_tuned and are_floats and program.given.size * _LEAST_STEPS <= _MOST_FLOATS

    def slots(self, array: Array) -> Array:
        """One of the program's inputs or feeds, with a leading axis of steps."""
        return self._given[:, self._first.given.offset_of(array) :][:, : array.size].reshape(-1, *array.shape)

    def load(self, seconds: Sequence[Program], limits: Array, reports: Array) -> Callable[[], int]:
        """Gives the call that runs a step for each of `seconds`, and leaves its first output in `reports`."""
        first, programs = self._first, {self._first, *seconds}
        # Linking one may make the scratch memory grow, and unlink another.
        while not all(x.launch for x in programs):
            next(x for x in programs if not x.launch).link()
        addresses = {x: x.jobs.address for x in programs}
        arrays: dict[str, Array] = {
            "batches": self._given, "limits": limits.astype(np.float32),
            "seconds": np.array([addresses[x] for x in seconds], np.int64),
            "given": first.given.staging, "report": first.outputs[0], "reports": reports, "done": np.asarray(self.done),
        }  # fmt: skip
        if self._alarm is not None:
            arrays["alarm"] = self._alarm
        sizes = {"steps": len(seconds), "given_size": first.given.size, "report_size": reports.shape[1]}
        fields = {name: x.ctypes.data for name, x in arrays.items()} | sizes | {"first": addresses[first]}
        self._kept, self.done[0] = arrays, 0
        return functools.partial(loaded().code.ggnet_burst, ctypes.create_string_buffer(kernels.pack("burst", fields)))
