"""Taking the steps of a small model in bursts, whose length follows their time. The results do not depend on it."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet.backend.cpu.bursts import Burst
from ggnet.backend.process import LOCK
from ggnet.backend.program import Program
from ggnet.base.watching import is_built_in
from ggnet.data.dataset import Dataset
from ggnet.errors import GgnetError
from ggnet.graph.noise import Position
from ggnet.graph.tensor import Array
from ggnet.networks.network import Network
from ggnet.networks.runtime import runtime_of
from ggnet.optimizers.optimizer import Optimizer, optimizer_state
from ggnet.optimizers.rates import LARGEST_DECAY, LARGEST_NORM, LARGEST_STEP, rate_at
from ggnet.optimizers.updates import rule_of
from ggnet.training.measurement import Measurement
from ggnet.training.tally import Tally

#: Takes a batch's rows. If the tally has a pace, it may get those of several, on two axes.
Stepper = Callable[[Any], None]
#: About as long as Ctrl-C, the progress bar and other threads may have to wait.
_SECONDS = 0.01
#: For so long after another thread has used a model, it waits for one step at most.
_QUIET_SECONDS = 1.0


def one_by_one(tally: Tally, step: Stepper) -> Stepper:
    """Asks for no more bursts. One may be on its way, if another thread has just changed a setting."""

    def each(rows: Any) -> None:
        for one in rows if np.ndim(rows) == 2 else [rows]:
            step(one)

    asked, tally.pace = tally.pace, 0
    return each if asked > 1 else step


def _rate_or_nan(optimizer: Optimizer, steps: int) -> float:
    """A schedule that fails says so when that step comes."""
    try:
        return rate_at(optimizer, steps)
    except (GgnetError, ArithmeticError):
        return math.nan


def in_bursts(
    model: Network, measurement: Measurement, data: Dataset, tally: Tally, updates: list[Program], step: Stepper
) -> Stepper:
    """`updates` are the one that only accumulates, if any, and the one that applies."""
    optimizer, program = model.optimizer, measurement.program
    # A schedule of the user's own must be called at its step, and no sooner.
    schedule = vars(optimizer)["learning_rate"]
    is_foreseeable = type(schedule) is float or is_built_in(type(schedule))
    if not (is_foreseeable and Burst.suits(program) and all(x.length for x in updates)):
        return one_by_one(tally, step)
    period, state = optimizer.gradient_accumulation_steps or 1, optimizer_state(optimizer)
    (step_size, gain), burst = rule_of(optimizer), Burst(program, measurement.violations)

    def run(rows: Array) -> None:
        count, random, steps = len(rows), runtime_of(model).random, range(state.steps, state.steps + len(rows))
        *batches, both = (burst.slots(x)[:count] for x in measurement.inputs)
        data.filler(batches)(rows)
        for write, array in program.fills:
            for number, slot in enumerate(burst.slots(array)[:count], random.steps):
                write(slot, Position(random.seed, number))
        rate = vars(optimizer)["learning_rate"]
        listed = [rate] * count if type(rate) is float else [_rate_or_nan(optimizer, done) for done in steps]
        with np.errstate(all="ignore"):
            both[:, 0] = rates = np.array(listed)
            both[:, 1] = list(map(step_size, listed, [done // period + 1 for done in steps]))
            is_sound = (rates < LARGEST_STEP) & (rates * (optimizer.weight_decay or 0) <= LARGEST_DECAY)
            limits = np.minimum(LARGEST_STEP / gain / rates, LARGEST_NORM) ** 2 * is_sound
        reports = np.empty((count, measurement.report.size), np.float32)
        entries: list[Any] = list(zip(itertools.repeat(measurement), reports))
        launch = burst.load([updates[0] if (done + 1) % period else updates[-1] for done in steps], limits, reports)
        try:
            launch()
        finally:
            # With no call, so Ctrl-C cannot part the counters from the steps.
            done = burst.done[0]
            state.steps += done
            random.steps += done
            tally.pending += entries[:done]
        # A step that was refused says why on its own.
        for one in rows[done:]:
            step(one)

    def timed(rows: Any) -> None:
        start, is_burst = time.perf_counter(), type(rows) is np.ndarray and rows.ndim == 2
        (run if is_burst else step)(rows)
        seconds = max(time.perf_counter() - start, 1e-6) / (len(rows) if is_burst else 1)
        is_alone = time.monotonic() - LOCK.changed_hands > _QUIET_SECONDS
        tally.pace = max(min(int(_SECONDS / seconds), burst.depth), 1) if is_alone else 1

    return timed
