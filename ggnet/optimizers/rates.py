"""The learning rate and the step count, on the host and in a trace.

The host computes them for each of a run's updates, and the graph picks the row of those that it has made so far.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.watching import runs_users_code
from ggnet.graph import functions as f
from ggnet.graph import noise, trace
from ggnet.graph import primitives as p
from ggnet.graph.composites import node_of
from ggnet.graph.dtypes import FLOAT, INT
from ggnet.graph.state import variables_in
from ggnet.graph.tensor import Array, Op, Tensor, placeholder
from ggnet.graph.variable import Action, Ledger
from ggnet.optimizers.schedules import LearningRateSchedule
from ggnet.tracing.function import not_finite

if TYPE_CHECKING:
    from ggnet.optimizers.optimizer import Optimizer

#: An update this large could overflow float32.
LARGEST_STEP = 1e36
#: Its square is still a float32.
LARGEST_NORM = 1.8446e19
#: Beyond this, decay makes every weight larger at each step, whatever the gradient.
LARGEST_DECAY = 2
#: Fills a feed: its first row, or the row for so many updates later.
Writer = Callable[..., None]
OVERFLOW, NOT_FINITE = "update would overflow", "gradient or the update is not finite"


def _can_be_traced(schedule: LearningRateSchedule, steps: int) -> bool:
    """A copy is tried, since plain Python may count its calls."""
    with trace.suspended():
        if not (variables_in(schedule) or isinstance(copy.copy(schedule)(steps), np.ndarray | np.float32)):
            return False
    with trace.Trace(is_dry=True).active():
        try:
            return isinstance(copy.copy(schedule)(placeholder((), INT)), Tensor)  # type: ignore[arg-type]
        except Exception:
            return False


def traced_schedule(optimizer: "Optimizer") -> Any:
    """Its schedule, if that is a part of the graph."""
    schedule, state = vars(optimizer)["learning_rate"], optimizer._state
    if type(schedule) is float or not runs_users_code(schedule):
        return None
    if state.verdict[0] is not schedule:
        state.verdict = schedule, _can_be_traced(schedule, state.steps)
    return schedule if state.verdict[1] else None


def peek(schedule: Any, step: Tensor) -> Any:
    rate = schedule(step)
    trace.current().updates.clear()
    return rate


def rate_at(optimizer: "Optimizer", steps: int) -> float:
    if type(rate := vars(optimizer)["learning_rate"]) is float:
        return rate
    value = optimizer._state.peek(rate, np.int32(steps)) if traced_schedule(optimizer) is not None else rate(steps)
    return float(checks.checked(type(rate).__name__, "its result", value, checks.non_negative))


def ledger_of(optimizer: "Optimizer") -> Ledger:
    """A run's number of updates, and the sum of their gradients' squares."""
    state, largest = optimizer._state, LARGEST_STEP / optimizer._largest_gain()

    def book(numbers: memoryview) -> Action:
        if not math.sqrt(numbers[1]) * state.fed_rate < largest:
            raise not_finite(NOT_FINITE)
        return setattr, state, "steps", state.steps + int(numbers[0])

    trace.current().met[id(optimizer)] = optimizer
    return Ledger.for_owner(optimizer, 2, book)


def _row(table: Callable[[], Tensor], done: Tensor) -> Tensor:
    rows = table()
    return f.reshape(rows if rows.shape[0] == 1 else p.gather(rows, done), -1)


#: Only when the trace is over is it known how many rows the table needs.
_ROW = Op("row", definition=_row)


def _ahead(optimizer: "Optimizer", name: str, write: Writer, width: int = 1, spare: int = 0) -> list[Tensor]:
    """What `write` gives for this place in a run. `spare` is 1 for what may be read after the run's last update."""
    ledger = ledger_of(optimizer)

    def fill(out: Array, position: Any) -> None:
        for row in range(len(out)):
            write(out, position, row)

    def table() -> Tensor:
        rows = max(ledger.uses + spare, 1)
        return ledger.tables.setdefault(name, noise.feed((rows, width), fill if rows > 1 else write))

    return f.unstack(node_of(_ROW, [table, f.stop_gradient(ledger[:1])], (width,)))


def by_steps(
    optimizer: "Optimizer", name: str, values: Callable[[int], Any], width: int = 1, spare: int = 0
) -> list[Tensor]:
    """As `_ahead`, for a function of the steps so far."""

    def write(out: Array, _: Any, row: int = 0) -> None:
        out[row] = values(optimizer._state.steps + row)

    return _ahead(optimizer, name, write, width, spare)


def by_update(optimizer: "Optimizer", values: Callable[[int], Sequence[float]]) -> list[Tensor]:
    """As `by_steps`, for a function of the update's number, which counts from 1."""
    period = optimizer.gradient_accumulation_steps or 1
    return by_steps(optimizer, values.__name__, lambda steps: values(steps // period + 1), len(values(1)))


def count_in_trace(optimizer: "Optimizer", period: int) -> Tensor:
    """The steps so far, in units of `period`."""
    high, low = by_steps(optimizer, f"count {period}", lambda steps: divmod(steps // period, 1 << 16), 2, 1)
    return f.add(f.cast(high, INT) * (1 << 16), f.cast(low, INT))


def _scheduled(optimizer: "Optimizer", schedule: Any) -> Tensor:
    return f.reshape(f.cast(schedule(count_in_trace(optimizer, 1)), FLOAT), ())


def rate_in_trace(optimizer: "Optimizer") -> Tensor:
    """For a user's code to read. A schedule's own state stays as it is."""
    if (schedule := traced_schedule(optimizer)) is None:
        return by_steps(optimizer, "rate", lambda steps: rate_at(optimizer, steps), spare=1)[0]
    with trace.current().nested().active():
        return _scheduled(optimizer, schedule)


def correction_in_trace(optimizer: "Optimizer") -> Tensor:
    """The step size for a rate of 1."""
    period = optimizer.gradient_accumulation_steps or 1
    return by_steps(optimizer, "correction", lambda steps: optimizer._step_size(1, steps // period + 1))[0]


def rates_in_trace(optimizer: "Optimizer") -> list[Tensor]:
    """The learning rate and the step size of the next update."""
    if (schedule := traced_schedule(optimizer)) is not None:
        rate = _scheduled(optimizer, schedule)
        return [rate, rate * correction_in_trace(optimizer)]
    state, step_size, settings = optimizer._state, optimizer._step_size, vars(optimizer)
    period, decay = optimizer.gradient_accumulation_steps or 1, optimizer.weight_decay or 0

    def both(out: Array, _: Any, row: int = 0) -> None:
        if type(rate := settings["learning_rate"]) is not float:
            rate = rate_at(optimizer, state.steps + row)
        if not (rate < LARGEST_STEP and rate * decay <= LARGEST_DECAY):
            raise not_finite(OVERFLOW)
        state.fed_rate = max(rate, state.fed_rate) if row else rate
        out[row, 0], out[row, 1] = rate, step_size(rate, (state.steps + row) // period + 1)

    return _ahead(optimizer, "rates", both, 2)
