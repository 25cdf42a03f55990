"""A program together with what its trace asked for: dropout masks and range checks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.backend.devices import CPU, Device
from ggnet.backend.memory import device_of
from ggnet.backend.process import LOCK
from ggnet.backend.program import Program, new_trace
from ggnet.base import seeds, tree
from ggnet.errors import DataError
from ggnet.graph import functions as f
from ggnet.graph.noise import Position
from ggnet.graph.primitives import unreshaped
from ggnet.graph.tensor import Array, Tensor, as_tensor
from ggnet.graph.trace import RangeCheck, Trace, is_active
from ggnet.graph.variable import Variable


def require_in_range(values: Array, check: RangeCheck, row_of: Callable[[int], int] = int) -> None:
    """Raise for the first bad value. `row_of` turns its place on the first axis into a row of the data."""
    good = (values >= 0) & (
        (values < check.limit) & (values == np.floor(values)) if check.whole else values <= check.limit
    )
    if check.ignore is not None:
        good |= values == check.ignore
    if not good.all():
        index = np.unravel_index(np.argmin(good), good.shape)
        allowed = f"whole numbers from 0 to {check.limit - 1}" if check.whole else f"from 0 to {check.limit}"
        row = f"row {row_of(int(index[0]))} has" if index else "got"
        raise DataError(f"The {check.what} must be {allowed}, but {row} {float(values[index]):.9g}.")


def _violations(check: RangeCheck) -> Tensor:
    x = f.stop_gradient(check.values)
    bad = f.less(x, 0) + f.greater(x, check.limit - check.whole)
    if check.whole:
        bad += f.not_equal(x, f.floor(x))
    if check.ignore is not None:
        bad *= f.not_equal(x, check.ignore)
    return f.sum(bad + 0 * x)


class Computation:
    """Build it inside `trace`, which must hold the graph of `outputs` and `updates`."""

    def __init__(
        self,
        device: Device,
        trace: Trace,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        updates: Mapping[Variable, Tensor] | None = None,
    ) -> None:
        #: Checks on whole inputs, by input number. The caller makes them, on all its data, beforehand.
        self.input_checks: list[tuple[int, RangeCheck]] = []
        self._device_checks = []
        numbers = {x: number for number, x in enumerate(inputs)}
        for check in trace.checks:
            source = unreshaped(check.values)
            if source in numbers:
                self.input_checks.append((numbers[source], check))
            else:
                self._device_checks.append(check)
        flag = [f.sum(f.stack([_violations(check) for check in self._device_checks]))] if self._device_checks else []

        self._feeds = [*inputs, *(noise.feed for noise in trace.noise)]
        self.program = Program(device, self._feeds, [*outputs, *flag], updates)
        self.inputs, self.outputs = self.program.inputs[: len(inputs)], self.program.outputs[: len(outputs)]
        self._noise = list(zip(trace.noise, self.program.inputs[len(inputs) :], strict=True))
        self.is_random = bool(self._noise)
        self.checks_on_device = bool(self._device_checks)

    def draw_noise(self, position: Position) -> None:
        for noise, array in self._noise:
            noise.fill(array, position)

    def run(self, rows: Any = None) -> None:
        """`rows` says which rows of the data the batch holds, for messages."""
        self.program.run()
        if self.checks_on_device and self.program.outputs[-1] != 0:
            self._explain(rows)

    def _explain(self, rows: Any) -> None:
        """The device only flags a bad index. Fetch the indices to name it."""
        probe = Program(self.program.device, self._feeds, [check.values for check in self._device_checks])
        for target, source in zip(probe.inputs, self.program.inputs, strict=True):
            target[...] = source
        probe.run()
        count = self.inputs[0].shape[0] if self.inputs and self.inputs[0].ndim else 1
        numbers = range(rows.start, rows.stop) if isinstance(rows, slice) else range(count) if rows is None else rows
        for values, check in zip(probe.outputs, self._device_checks, strict=True):
            by_row = values.reshape(count, -1) if values.ndim and len(values) % count == 0 else values
            require_in_range(by_row, check, lambda index: int(numbers[index]) if index < count else index)


def evaluate(build: Callable[[], Any], device: Device | None = None, near: Sequence[Variable] = ()) -> Any:
    """Compute a tree of tensors now, where the variables `near` already live."""
    device = device or next(filter(None, map(device_of, near)), CPU)
    with LOCK, new_trace(device).active() as trace:
        result = build()
        wanted = [as_tensor(x) for x in tree.leaves(result) if x is not None]
        computation = Computation(device, trace, [], wanted, trace.updates)
        if computation.is_random:
            computation.draw_noise(Position(seeds.draw(), 0))
        computation.run()
        arrays = iter(computation.outputs)
        return tree.transform(lambda x: None if x is None else next(arrays).copy(), result)


def run_or_trace(build: Callable[[], Any], near: Sequence[Variable] = ()) -> Any:
    """Inside a trace, the tensors that `build` gives; outside one, their values."""
    return build() if is_active() else evaluate(build, near=near)
