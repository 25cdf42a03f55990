"""The record of a `fit`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from ggnet.base.progress import format_logs
from ggnet.base.watching import Opaque

if TYPE_CHECKING:
    import pandas as pd


class Unfinished(int):
    """An epoch to go on with. A plain `initial_epoch=0` asks for a new run, and could not be told from epoch 0."""


@dataclass(repr=False)
class History(Opaque):
    """The record of a `fit`, which returns it.

    Args:
        params: What the run's callbacks were told, such as "epochs" and "steps".
        epoch: The epochs that ran, counting from 0.
        history: Maps each log's name, such as "val_loss", to its values in those epochs.
    """

    params: dict[str, Any] = field(default_factory=dict)
    epoch: list[int] = field(default_factory=list)
    history: dict[str, list[Any]] = field(default_factory=dict)
    #: The epochs in which each log appeared: validation may skip some.
    _logged_at: dict[str, list[int]] = field(default_factory=dict)
    #: How far into an unfinished epoch the run had come.
    _midway: dict[str, Any] | None = None
    #: Callbacks' counts of patience, for a run that resumes this one.
    _counters: dict[str, dict[str, Any]] = field(default_factory=dict)

    #: Whether the run was cut short, by an error or by any stop but that of `EarlyStopping`.
    _was_interrupted = False
    #: While `fit` runs, it gives `_midway`, so that a save at any moment is right.
    _follow = cast(Any, None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_midway": midway_of(self), "_follow": None}

    @property
    def next_epoch(self) -> int:
        """The first epoch that has not finished: the `initial_epoch` that resumes the run."""
        following = self.epoch[-1] + 1 if self.epoch else self.params.get("initial_epoch", 0)
        return int(midway["place"][0] if (midway := midway_of(self)) else following) or Unfinished(0)

    def to_frame(self, first: int | None = None) -> "pd.DataFrame":
        """One row per epoch and one column per log. With `first=1`, epochs count as in the progress lines and plots.

        By default they count from 0, as `initial_epoch` and callbacks do; but from 1 for `gg.dnn`, which has neither.
        """
        import pandas as pd

        columns = {name: pd.Series(values, self._logged_at[name]) for name, values in self.history.items()}
        frame = pd.DataFrame(columns, pd.Index(self.epoch, name="epoch"))
        return frame.set_axis(frame.index + (self.params.get("first_epoch", 0) if first is None else first))

    def plot(self) -> Any:
        """A matplotlib figure with one panel per metric, training against validation, and the best epoch."""
        from ggnet import plots

        return plots.history({name: (self._logged_at[name], values) for name, values in self.history.items()})

    def _repr_html_(self) -> str:
        return self.to_frame(first=1).to_html(max_rows=12)

    def __repr__(self) -> str:
        last = format_logs({name: values[-1] for name, values in self.history.items()})
        return f"<History of {len(self.epoch)} epochs{': ' if last else ''}{last}>"


def record(history: History, epoch: int, logs: Mapping[str, Any]) -> None:
    """Recording an epoch again adds the logs that are new, and replaces the others."""
    if history.epoch[-1:] != [epoch]:
        history.epoch.append(epoch)
    for name, logged in logs.items():
        # An optimizer's rate is a float with more to it.
        value = float(logged) if isinstance(logged, float) else logged
        values, epochs = history.history.setdefault(name, []), history._logged_at.setdefault(name, [])
        if epochs[-1:] == [epoch]:
            values[-1] = value
        else:
            values.append(value)
            epochs.append(epoch)


def append(history: History, epoch: int, logs: Mapping[str, Any]) -> None:
    """As `record`, for an epoch that is new even if it has the number of the last."""
    history.epoch.append(epoch)
    for name, value in logs.items():
        history.history.setdefault(name, []).append(value)
        history._logged_at.setdefault(name, []).append(epoch)


def midway_of(history: History) -> dict[str, Any] | None:
    midway: dict[str, Any] | None = history._follow() if history._follow else history._midway
    return midway


def was_interrupted(history: History) -> bool:
    return history._was_interrupted


def end(history: History, is_interrupted: bool) -> None:
    history._was_interrupted = is_interrupted


@contextmanager
def under_way(history: History, earlier: History, midway: Callable[..., Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """For a run that goes on with `earlier`. Gives the callbacks' counters, and the logs of the epoch before."""
    last = [history.params["initial_epoch"] - 1]
    logs = {name: earlier.history[name][-1] for name, epochs in earlier._logged_at.items() if epochs[-1:] == last}
    history._counters, history._follow, history._was_interrupted = dict(earlier._counters), midway, True
    try:
        yield history._counters, logs
    finally:
        history._midway, history._follow = midway(has_ended=True), None
