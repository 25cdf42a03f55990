"""Where a step's time goes."""

import copy
from typing import Any

import pandas as pd

from ggnet.backend.process import LOCK
from ggnet.base import checks
from ggnet.data.dataset import Dataset
from ggnet.errors import StateError
from ggnet.graph.noise import START
from ggnet.networks import prediction
from ggnet.networks.network import Network
from ggnet.networks.preprocessor import complete_inputs
from ggnet.networks.runtime import has_own_steps
from ggnet.optimizers.updates import is_plain
from ggnet.tabular.routing import Given
from ggnet.training import examples
from ggnet.training.ahead import Runner
from ggnet.training.measurement import Measurement, update_of
from ggnet.training.stepping import is_plain_step
from ggnet.training.tally import Step
from ggnet.training.trainer import Trainer


def _runner(model: Network, measurement: Step) -> Runner | None:
    return Runner.of(model, measurement) if is_plain_step(measurement, model) else None


def step_cost(model: Network, x: Any, y: Any) -> tuple[int, int]:
    """The nodes of a training step on Vulkan, and the bytes of their operands and results. It runs nothing."""
    with LOCK:
        data = examples.gather(model, Given(x, y))
        if not (runner := _runner(model, Trainer(model)._prepare(data, len(data), True))):
            raise StateError("Only a step of ggnet's own on Vulkan is one graph.")
        graph = runner.flight.graph(runner.updates[-1])
        return graph.nodes, graph.moved


def profile(model: Network, x: Any, y: Any, batch_size: Any, repeats: Any) -> pd.DataFrame:
    size = prediction.batch_size_of("profile", batch_size)
    repeats = checks.checked("profile", "repeats", repeats, checks.count)
    with LOCK:
        model = copy.deepcopy(model)
        predicts = y is None and not has_own_steps(model)
        x = complete_inputs(model, x) if predicts else x
        data = Dataset(prediction.input_arrays(model, x)) if predicts else examples.gather(model, Given(x, y))
        rows, count = next(data.batches(size))
        if predicts:
            function = prediction.predictor(model, data.layout[1], count, prediction.input_types(model, data))
            data.check(function)
            data.filler(function.inputs)(rows)
            programs = {"forward": function.program}
        else:
            measurement = Trainer(model)._measure(data, rows, count, True)
            programs = {"forward": measurement.program}
            if runner := _runner(model, measurement):
                programs["update"] = runner.updates[-1]
            elif isinstance(measurement, Measurement):
                update = update_of(model, measurement, is_plain(model.optimizer) or None)
                update.draw(START)
                programs["update"] = update.program
        records = []
        for phase, program in programs.items():
            program.run()
            for scope, op, seconds in program.time_instructions(repeats):
                layer = scope.removesuffix(":backward").removeprefix(f"{model.name}/") or "(output)"
                phase_of_op = (
                    "backward" if scope.endswith(":backward") else "update" if "(optimizer)" in scope else phase
                )
                records.append((layer, phase_of_op, op, 1000 * seconds))
    times = pd.DataFrame(records, columns=["layer", "phase", "op", "ms"])
    table = times.groupby(["layer", "phase", "op"], as_index=False, sort=False).agg(
        calls=("ms", "size"), ms=("ms", "sum")
    )
    return table.assign(share=table["ms"] / table["ms"].sum()).sort_values("ms", ascending=False, ignore_index=True)
