"""A progress report for a loop of your own."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.progress import Progress, verbosity
from ggnet.errors import ArgumentError

__all__ = ["Progbar"]


class Progbar:
    """A progress report like that of `fit`, for a loop of your own. It shows the mean of each value so far.

    Args:
        target: The count at the end, or None if it is not known.
        width: Ignored: the bar fits the terminal.
        verbose: 0 for silence, 1 for a bar, 2 for the closing line alone, or "auto".
        interval: Ignored: the bar sets its own pace.
        stateful_metrics: The names of values to show as they came last.
        stateless_metrics: Instead, the names of the only values to average.
        unit_name: The word for what is counted.
    """

    def __init__(
        self,
        target: int | None,
        width: int = 20,
        verbose: int | str = 1,
        interval: float = 0.05,
        stateful_metrics: Iterable[str] | None = None,
        stateless_metrics: Iterable[str] | None = None,
        unit_name: str = "step",
    ) -> None:
        if stateful_metrics is not None and stateless_metrics is not None:
            raise ArgumentError("Progbar takes `stateful_metrics` or `stateless_metrics`, and not both.")
        self.target = checks.checked("Progbar", "target", target, checks.optional(checks.non_negative))
        #: The text before the count.
        self.title = ""
        self._averages_named = stateless_metrics is not None
        self._named = {*(stateful_metrics or ()), *(stateless_metrics or ())}
        self._progress = Progress(verbosity("Progbar", verbose), None, "", unit=unit_name)
        self._seen = 0
        #: Each value's sum and weight.
        self._totals: dict[str, tuple[Any, float]] = {}

    def update(
        self, current: int, values: Iterable[tuple[str, Any]] | None = None, finalize: bool | None = None
    ) -> None:
        """Moves on to the count `current`, with `values` as pairs of a name and a number.

        At the `target`, or with `finalize`, the closing line is printed.
        """
        weight, self._seen = max(current - self._seen, 1), current
        for name, value in values or ():
            if (name in self._named) == self._averages_named:
                total, count = self._totals.get(name, (0.0, 0))
                self._totals[name] = total + float(np.mean(value)) * weight, count + weight
            else:
                self._totals[name] = value.tolist() if isinstance(value, np.ndarray) else value, 1
        is_last = self.target is not None and current >= self.target if finalize is None else finalize
        if is_last or time.monotonic() >= self._progress.due:
            logs = {name: total if count == 1 else total / count for name, (total, count) in self._totals.items()}
            self._progress.total, self._progress.title = self.target and int(self.target), self.title
            if is_last:
                self._progress.finish(logs, current)
            else:
                self._progress.show(current, logs)

    def add(self, n: int, values: Iterable[tuple[str, Any]] | None = None) -> None:
        """Moves on by `n`. `values` are as in `update`."""
        self.update(self._seen + n, values)
