"""Adding up the reports of batches, to give the logs of an epoch or an evaluation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet.base import tree
from ggnet.errors import NonFiniteError
from ggnet.graph.tensor import Array
from ggnet.training.measurement import Measurement
from ggnet.training.own_step import OwnStep

Step = Measurement | OwnStep


class Tally:
    """In float64, and many reports at a time, which costs a step less.

    Each change is one statement with no call in it, so the tally is right wherever Ctrl-C lands.
    """

    MOST_PENDING = 256

    def __init__(self) -> None:
        self.pending: list[tuple[Step, list[float]]] = []
        #: The steps that a GPU may still be working on, and what waits for them and moves them to `pending`.
        self.ahead: list[Any] = []
        self.land: Any = None
        #: The steps that the trainer would like to take in one call; 0 if they must come one by one.
        self.pace = 0
        #: Gives the error for a refused step, once that is the next one.
        self.explain: Callable[[Tally, NonFiniteError], Exception] = lambda _, error: error
        #: The batches, rows and sums so far, and the measurement that says what the sums are.
        self._settled: tuple[int, int, Array | None, Step | None] = 0, 0, None, None

    @property
    def batches(self) -> int:
        return self._settled[0] + len(self.pending) + len(self.ahead)

    def catch_up(self) -> None:
        """Raises if one of the steps ahead was refused."""
        if self.ahead:
            self.land(self)

    def resume(self, measurement: Step, batches: int, state: Sequence[float]) -> None:
        self._settled = batches, int(state[0]), np.array(state[1:]), measurement

    def state(self) -> list[float]:
        """For `resume`."""
        _, rows, totals, _ = self._summed()
        return [rows, *totals.tolist()]

    def _summed(self) -> tuple[int, int, Any, Any]:
        self.catch_up()
        (batches, rows, totals, measurement), pending = self._settled, self.pending
        if not pending:
            return batches, rows, totals, measurement
        reports = np.array([*([] if totals is None else [totals]), *(report for _, report in pending)])
        totals, measurement = reports.sum(0), pending[-1][0]
        for _, place, finisher in measurement.entries:
            if finisher and finisher.merge:
                totals[place] = functools.reduce(finisher.merge, reports[:, place])
        return batches + len(pending), rows + sum(one.rows for one, _ in pending), totals, measurement

    def settle(self) -> tuple[int, int, Any, Any]:
        summed = self._summed()
        self._settled, self.pending = summed, []
        return summed

    def logs(self) -> dict[str, Any]:
        _, rows, totals, measurement = self.settle()
        return tree.flat_dict(
            {
                name: finisher.result(totals[place]) if finisher else float(totals[place][0] / rows)
                for name, place, finisher in measurement.entries
            }
        )
