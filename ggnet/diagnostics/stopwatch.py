"""The time of a training step, as `fit` takes it: one step alone would hide how a device overlaps them."""

import statistics
import time
from collections.abc import Iterator

from ggnet.graph.tensor import Array
from ggnet.models import Model

_FEWEST_STEPS = 3


def step_times(model: Model, x: Array, y: Array, batch: int, seconds: float) -> Iterator[float]:
    """Ever better estimates, from ever longer epochs, until about `seconds` are spent."""

    def epoch(steps: int) -> float:
        start = time.perf_counter()
        model.fit(x[: steps * batch], y[: steps * batch], batch, verbose=0)
        return (time.perf_counter() - start) / steps

    # It compiles the program and the shaders.
    if epoch(1) > seconds:
        # A device this slow may be stopped before it has done several.
        yield epoch(1)
    steps, times, end = _FEWEST_STEPS, list[float](), time.perf_counter() + seconds
    while True:
        times.append(epoch(steps))
        yield statistics.median(times)
        if (room := int((end - time.perf_counter()) / times[-1])) < steps:
            return
        if (longer := min(room, 4 * steps, len(x) // batch)) > steps:
            steps, times = longer, []
