"""One training step on the host: fill in a batch, measure it, check it, and commit it.

A tiny model's step takes microseconds, so what can be is looked up once, when the function for a step is made.
"""

import math
from typing import Any, TypeGuard

from ggnet.data.dataset import Dataset, Rows
from ggnet.graph.noise import Position
from ggnet.networks.network import Network
from ggnet.networks.runtime import runtime_of
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.rates import LARGEST_DECAY, LARGEST_NORM, LARGEST_STEP, OVERFLOW, rate_at
from ggnet.optimizers.updates import are_bounded, is_plain, rule_of
from ggnet.tracing.function import not_finite
from ggnet.training.ahead import Runner
from ggnet.training.measurement import LOSS, SQUARED_NORM, Measurement, refusal, update_of
from ggnet.training.pacing import Stepper, in_bursts, one_by_one
from ggnet.training.tally import Step, Tally


def _plain(model: Network, measurement: Measurement, data: Dataset, tally: Tally) -> Stepper:
    optimizer, runtime = model.optimizer, runtime_of(model)
    period, state = optimizer.gradient_accumulation_steps or 1, optimizer_state(optimizer)
    step_size, gain = rule_of(optimizer)
    decay, largest_step = optimizer.weight_decay or 0, LARGEST_STEP / gain
    runner = Runner.of(model, measurement)
    if runner:
        updates = runner.updates
    else:
        tally.catch_up()
        updates = [update_of(model, measurement, applies).program for applies in (False, True)[period == 1 :]]
    fill, measure, rates = data.filler(measurement.inputs), measurement.measure, measurement.rates.data

    def step(rows: Rows) -> None:
        entry: Any
        rate, done, random = rate_at(optimizer, state.steps), state.steps, runtime.random
        if not (rate < LARGEST_STEP and rate * decay <= LARGEST_DECAY):
            raise not_finite(OVERFLOW)
        fill(rows)
        if measurement.is_random:
            measurement.draw(Position(random.seed, random.steps))
        rates[0], rates[1] = rate, step_size(rate, done // period + 1)
        update = updates[0] if (done + 1) % period else updates[-1]
        if runner:
            rates[2] = min(largest_step / rate if rate else math.inf, LARGEST_NORM) ** 2
            launch, entry = runner.load(model, measurement, tally, update), (rows, Position(random.seed, random.steps))
            entries = tally.ahead
        else:
            measure(rows)
            report = measurement.report.tolist()
            if not (math.isfinite(report[LOSS]) and math.sqrt(report[SQUARED_NORM]) * rate < largest_step):
                raise refusal(report)
            launch, entries, entry = update.launch or update.link(), tally.pending, (measurement, report)
        # No call stands between the counters and the launch, so Ctrl-C cannot part them.
        state.steps = done + 1
        random.steps += 1
        entries += (entry,)
        if status := launch():
            update.check(status)

    return in_bursts(model, measurement, data, tally, updates, step) if tally.pace else step


def _booked(model: Network, measurement: Step, data: Dataset, tally: Tally) -> Stepper:
    """For a step whose optimizers, metrics and generators keep their own counts."""
    tally.catch_up()
    runtime, fill = runtime_of(model), data.filler(measurement.inputs)
    update = update_of(model, measurement, None) if isinstance(measurement, Measurement) else None
    fills, measure, commit = measurement.program.fills, measurement.measure, (update or measurement).commit

    def step(rows: Rows) -> None:
        random = runtime.random
        fill(rows)
        if measurement.has_noise:
            measurement.draw(Position(random.seed, random.steps))
        else:
            for write, array in fills:
                write(array, None)
        actions, report = measure(rows), measurement.report.tolist()
        if update:
            if not math.isfinite(report[LOSS] + report[SQUARED_NORM]):
                raise refusal(report)
            update.draw(Position(random.seed, random.steps))
            actions += update.measure()
        actions += (setattr, random, "steps", random.steps + 1), (tally.pending.append, (measurement, report))
        commit(actions)

    return step


def is_plain_step(measurement: Step, model: Network) -> TypeGuard[Measurement]:
    """Whether the step needs only a batch and its rates from the host, and leaves only a report there."""
    if not isinstance(measurement, Measurement) or measurement.has_ledgers:
        return False
    return is_plain(model.optimizer) and are_bounded(measurement.gradients)


def stepper(model: Network, measurement: Step, data: Dataset, tally: Tally) -> Stepper:
    if is_plain_step(measurement, model):
        return _plain(model, measurement, data, tally)
    return one_by_one(tally, _booked(model, measurement, data, tally))
