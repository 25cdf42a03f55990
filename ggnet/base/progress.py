"""Progress reports: a bar in a terminal or notebook, and plain lines in a log file."""

import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from ggnet.base import checks

SILENT, BAR, LINES = range(3)
_REFRESH_SECONDS = 0.1
_PATIENCE_SECONDS = 1.0
_MOST_LINES, _MOST_QUIET_SECONDS = 20, 30.0


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stdout and sys.stdout.isatty())


def verbosity(owner: str, verbose: Any) -> int:
    level = checks.checked(owner, "verbose", verbose, checks.one_of("auto", SILENT, BAR, LINES))
    return (BAR if _is_watched() else LINES) if level == "auto" else int(level)


def format_logs(logs: Mapping[str, Any]) -> str:
    def number(value: Any) -> str:
        if np.ndim(value):
            return f"[{', '.join(map(number, value))}]"
        if not isinstance(value, int | float | np.number):
            return str(value)
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(float(value)) < 1e5 else f"{value:.4e}"

    return " - ".join(f"{name}: {number(value)}" for name, value in logs.items())


def _say(line: str) -> None:
    print(line, flush=True)


class FewLines:
    """Of many lines in quick succession, it prints the first, one for each tenth of the `count`, and the last."""

    def __init__(self, count: int) -> None:
        self._stride = math.ceil(count / 10) if count > _MOST_LINES else 1
        self._seen, self._due, self._held = 0, 0.0, ""

    def __call__(self, line: str) -> None:
        self._seen, self._held = self._seen + 1, line
        if self._seen % self._stride == 0 or time.monotonic() >= self._due:
            self.close()

    def close(self) -> None:
        if self._held:
            _say(self._held)
        self._due, self._held = time.monotonic() + _MOST_QUIET_SECONDS, ""


class Progress:
    """Call `show` once `time.monotonic()` has passed `due`; that keeps a quick loop quick.

    With `appears_late`, a silent report becomes a bar if someone is kept waiting. `total` is None if it is not known.
    """

    def __init__(
        self, level: int, total: int | None, title: str, appears_late: bool = False, unit: str = "step"
    ) -> None:
        self._level, self.total, self.title, self._unit = level, total, title, unit
        self._start = time.monotonic()
        self._bar: Any = None
        # A notebook keeps every redraw, so a quick epoch gets only its closing line there.
        delay = _REFRESH_SECONDS * ("ipykernel" in sys.modules) if level == BAR else math.inf
        self.due = self._start + (_PATIENCE_SECONDS if appears_late else delay)

    def show(self, done: int, logs: Mapping[str, Any] = {}) -> None:
        if self._bar is None:
            if self._level != BAR and not _is_watched():
                self.due = math.inf
                return
            from tqdm import tqdm

            count = "{n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}" if self.total else "{n_fmt} {unit}s {elapsed}"
            layout = f"{{desc}} {count}{{postfix}}"
            self._bar = tqdm(
                total=self.total,
                desc=self.title,
                unit=self._unit,
                file=sys.stdout,
                bar_format=layout,
                dynamic_ncols=True,
            )
        self._bar.n = done
        self._bar.set_postfix_str(format_logs(logs))
        self.due = time.monotonic() + _REFRESH_SECONDS

    def tick(self, done: int, logs: Mapping[str, Any]) -> None:
        """For a slow loop."""
        if time.monotonic() >= self.due:
            self.show(done, logs)

    def finish(self, logs: Mapping[str, Any], done: int | None = None, say: Callable[[str], Any] = _say) -> None:
        """The closing line is plain text, because a bar is cut to the terminal's width."""
        self._close()
        if self._level != SILENT:
            steps = self.total if done is None else done
            parts = self.title, f"{steps} {self._unit}s", f"{time.monotonic() - self._start:.2f}s", format_logs(logs)
            say(" - ".join(filter(None, parts)))

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.leave = False
            self._bar.close()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()
