"""Where a step's time goes."""

import copy
from typing import Any

import pandas as pd

from ggnet.backend.process import LOCK
from ggnet.base import checks
from ggnet.data.dataset import Dataset
from ggnet.models.model import Model
from ggnet.networks import prediction
from ggnet.networks.preprocessor import frame_to_encode
from ggnet.tabular import answers
from ggnet.training import examples
from ggnet.training.trainer import Trainer


def profile(model: Model, x: Any, y: Any, batch_size: Any, repeats: Any) -> pd.DataFrame:
    size = prediction.batch_size_of("profile", batch_size)
    repeats = checks.checked("profile", "repeats", repeats, checks.count)
    with LOCK:
        model = copy.deepcopy(model)
        if y is None and (frame := frame_to_encode(model, x)) is not None:
            x = answers.complete_inputs(model, frame)[1]
        data = Dataset(prediction.input_arrays(model, x)) if y is None else examples.gather(model, examples.Given(x, y))
        rows, count = next(data.batches(size))
        if y is None:
            computation = prediction.computation_for(model, data.layout[1], count)
            data.check(computation)
            data.filler(computation.inputs)(rows)
            programs = {"forward": computation.program}
        else:
            trainer = Trainer(model)
            measurement = trainer._measure(data, rows, count, True)
            programs = {"forward": measurement.program, "update": trainer._update_for(measurement, True).program}
        records = []
        for phase, program in programs.items():
            program.run()
            for scope, op, seconds in program.time_instructions(repeats):
                layer = scope.removesuffix(":backward").removeprefix(f"{model.name}/") or "(output)"
                records.append((layer, "backward" if scope.endswith(":backward") else phase, op, 1000 * seconds))
    times = pd.DataFrame(records, columns=["layer", "phase", "op", "ms"])
    table = times.groupby(["layer", "phase", "op"], as_index=False, sort=False).agg(
        calls=("ms", "size"), ms=("ms", "sum")
    )
    return table.assign(share=table["ms"] / table["ms"].sum()).sort_values("ms", ascending=False, ignore_index=True)
