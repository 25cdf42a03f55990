"""Training steps on a GPU, where the host runs ahead. The device decides whether each step is committed.

A step that it refuses changes nothing, and nor do those behind it. The host finds out later, and takes back its counts.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet.backend.gpu.flight import Flight
from ggnet.backend.memory import joined
from ggnet.backend.process import LOCK
from ggnet.backend.program import Program
from ggnet.base.watching import edits_of
from ggnet.graph import functions as f
from ggnet.graph import nn, trace
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.networks.network import Network
from ggnet.networks.runtime import runtime_of
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.updates import Trainee, trainees_of, update_all
from ggnet.tracing.function import Function
from ggnet.training.measurement import LOSS, Measurement, refusal
from ggnet.training.tally import Tally


def _flat(trainees: list[Trainee], measurement: Measurement) -> list[Trainee]:
    """The weights that lie side by side, as one. A constraint needs its weight's own shape."""
    names, device = list(trainees[0].slots) if trainees else [], measurement.program.device
    apart, trainees = ([x for x in trainees if (x.weight.constraint is None) == joins] for joins in (False, True))
    return apart + [
        Trainee(weight, g, dict(zip(names, slots, strict=True)), decay)
        for decay in sorted({x.decay for x in trainees})
        for weight, g, *slots in joined([(*x[:2], *x.slots.values()) for x in trainees if x.decay == decay], device)
    ]


def _update(model: Network, measurement: Measurement, is_healthy: Variable, applies: bool) -> Tensor:
    """Gives 1 if the step is sound. It is committed if all before it were too."""
    optimizer, program = model.optimizer, measurement.program
    trainees = trainees_of(optimizer, measurement.gradients)
    trainees = trainees if optimizer.clipnorm else _flat(trainees, measurement)
    fed, report = program.given.variable(measurement.rates), program.results.variable(measurement.report)
    squares = f.sum([nn.sum_of_squares(x.g) for x in trainees])
    # The product with zeros is NaN unless the statistics and the loss are finite.
    is_sound: Tensor = fed[2] > squares + report[: LOSS + 1] @ np.zeros(LOSS + 1)
    if measurement.violations is not None:
        is_sound *= f.logical_not(program.results.variable(measurement.violations)[0])
    go = f.multiply(is_sound, is_healthy)
    # A GPU's clamp turns NaN into a number, so a refused gradient becomes 0.
    for one in trainees:
        one.g.assign(p.unary("finite", one.g) * go)
    idle = optimizer_state(optimizer).idle_totals(measurement.gradients)
    update_all(optimizer, trainees, idle, f.unstack(fed[:2] * go), applies, go)
    for variable, staged in joined(list(measurement.statistics.items()), program.device):
        variable.assign(p.select(go, staged, variable))
    is_healthy.assign(go)
    return is_sound


class Runner:
    """The steps of one measurement under one optimizer. It holds neither them nor the model."""

    def __init__(self, model: Network, measurement: Measurement) -> None:
        self._is_healthy = Variable.of(np.ones((), np.float32))

        def program(applies: bool) -> Program:
            def body() -> Tensor:
                with trace.scoped("(optimizer)"):
                    return _update(model, measurement, self._is_healthy, applies)

            return Function(measurement.program.device, [], body).program

        self.updates = [program(x) for x in (False, True)[not model.optimizer.gradient_accumulation_steps :]]
        self.flight = Flight(measurement.program, self.updates)
        #: The tally whose steps are in the slots.
        self._tally: Callable[[], Tally | None] = lambda: None

    @classmethod
    def of(cls, model: Network, measurement: Measurement) -> "Runner | None":
        """None where the host decides on each step: on the CPU, even if "auto" has just gone there, and under MPI."""
        if not measurement.is_remote:
            return None
        optimizer = model.optimizer
        idle = optimizer_state(optimizer).idle_totals(measurement.gradients)
        key, (known, runner) = (optimizer, edits_of(optimizer), tuple(map(id, idle))), measurement.runner
        if key != known or not all(x.is_current() for x in runner.updates):
            runner = runtime_of(model).on_device(
                model, lambda device: None if device.is_cpu else cls(model, measurement)
            )
            measurement.runner = (key if runner else None), runner
        return runner  # type: ignore[no-any-return]

    def load(self, model: Network, measurement: Measurement, tally: Tally, update: Program) -> Callable[[], int]:
        """Gives the call that starts a step on the measurement's inputs. The caller adds it to `tally.ahead`."""
        if (other := self._tally()) is not None and other is not tally:
            other.catch_up()
        if tally.ahead and (tally.land.func != self._land or len(tally.ahead) == self.flight.depth):
            tally.catch_up()
        if not tally.ahead:
            self._tally = weakref.ref(tally)
            counts = optimizer_state(model.optimizer), runtime_of(model).random
            tally.land = functools.partial(self._land, measurement, *counts)
        return self.flight.load(len(tally.ahead), update)

    def _land(self, measurement: Measurement, state: Any, random: Any, tally: Tally) -> None:
        with LOCK:
            if not (steps := tally.ahead):
                return
            reports, are_sound = self.flight.outputs(len(steps))
            done = int(are_sound.cumprod().sum())
            pending, refused = [*tally.pending, *((measurement, x) for x in reports[:done].tolist())], len(steps) - done
            if refused:
                self._is_healthy.storage.write(np.ones((), np.float32))
            # One statement, so that Ctrl-C cannot part them.
            tally.pending, tally.ahead, state.steps, random.steps = (
                pending,
                [],
                state.steps - refused,
                random.steps - refused,
            )
            if refused and measurement.violations is not None:
                # Once more on its own, which names a bad index.
                rows, position = steps[done]
                self.flight.recall(done)
                measurement.draw(position)
                measurement.measure(rows)
            if refused:
                raise tally.explain(tally, refusal(reports[done].tolist()))
