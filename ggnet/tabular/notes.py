"""What `gg.dnn` did to a table, or found in it."""

from collections.abc import Collection, Sequence

from ggnet.base.warning import warn
from ggnet.errors import DataError

KINDS = "gaps", "levels", "columns", "text", "fit"
_MOST_NAMED = 6


def listed(items: Sequence[str], most: int = _MOST_NAMED) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


class Notes:
    """A note of one of the `strict` kinds raises."""

    def __init__(self, strict: Collection[str] = ()) -> None:
        self.strict = strict
        self._steps: dict[str, list[str]] = {}
        self._warnings: list[str] = []

    def _allow(self, kind: str | None, text: str) -> None:
        if kind in self.strict:
            option = "`na_action` or `strict`" if kind == "gaps" else "`strict`"
            raise DataError(f"{option} forbids what the table needs ({kind!r}). {text}")

    def add(self, kind: str | None, step: str, subject: str) -> None:
        """A routine step. Its subjects share a line. One of no kind mends nothing, so it never raises."""
        self._allow(kind, f"{step}: {subject}.")
        self._steps.setdefault(step, []).append(subject)

    def warn(self, kind: str, text: str) -> None:
        """What may make the fit useless."""
        self._allow(kind, text)
        self._warnings.append(text)
        warn(text)

    @property
    def steps(self) -> list[str]:
        return [f"{step}: {listed(list(dict.fromkeys(subjects)))}." for step, subjects in self._steps.items()]

    @property
    def lines(self) -> list[str]:
        return self.steps + self._warnings
