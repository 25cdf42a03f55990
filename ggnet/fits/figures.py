"""The plots of a fit."""

from typing import Any

import numpy as np
import pandas as pd

from ggnet import plots
from ggnet.fits.learnt import Learnt
from ggnet.graph.tensor import Array
from ggnet.tabular.families import at_risk
from ggnet.tabular.planning import sampled

_MOST_POINTS, _MOST_BARS, _MOST_CURVES = 2_000, 12, 8


def _short(label: Any, most: int = 24) -> str:
    return str(label) if len(str(label)) <= most else f"{str(label)[: most - 3]}..."


def _as_text(label: Any) -> str:
    """Safe from being read as mathematics, or by a legend as hidden."""
    text = _short(label)
    return " " * text.startswith("_") + text.replace("$", r"\$")


def _against_observed(axes: Any, observed: Array, predicted: Array) -> None:
    rows = sampled(len(observed), _MOST_POINTS)
    axes.scatter(predicted[rows], observed[rows], 9, plots.BLUE, alpha=min(0.9, 15 / len(rows) ** 0.5), linewidths=0)
    axes.plot(*[[predicted[rows].min(), predicted[rows].max()]] * 2, color=plots.INK, linewidth=1)


def _calibration(axes: Any, codes: Array, chances: Array, weights: Array, labels: list[Any]) -> None:
    commonest = np.sort(np.argsort(-np.bincount(codes, minlength=len(labels)))[:_MOST_CURVES])
    for code in commonest[1 if len(labels) == 2 else 0 :]:
        bins = np.array_split(np.argsort(chances[:, code]), min(int(np.clip(len(codes) // 25, 3, 10)), len(codes)))
        means = [np.average([chances[rows, code], codes[rows] == code], 1, weights[rows]) for rows in bins]
        axes.plot(*np.transpose(means), marker="o", markersize=4, label=_as_text(labels[code]))
    axes.plot([0, 1], [0, 1], color=plots.INK, linewidth=1, zorder=1)
    axes.legend(frameon=False, fontsize="small")


def _survival(axes: Any, time: Array, event: Array, risk: Array, weights: Array) -> None:
    """Kaplan and Meier's curve for each third of the risk."""
    for label, rows in zip(("low", "middle", "high"), np.array_split(np.argsort(risk), 3), strict=True):
        times, places = np.unique(time[rows], return_inverse=True)
        living = at_risk(times[:, None], np.bincount(places, weights[rows]))
        curve = np.cumprod(1 - np.bincount(places, (event * weights)[rows]) / living)
        axes.step(np.append(0, times), np.append(1, curve), where="post", label=f"{label} risk")
    axes.legend(frameon=False, fontsize="small")


def overview(learnt: Learnt, importance: pd.DataFrame) -> Any:
    history = learnt.history
    # Equal predictions must not be binned in the table's order, which may be that of the response.
    held = np.random.default_rng(0).permutation(learnt.held_rows())
    design, outcome = learnt.design, learnt.design.outcome
    error, name = outcome.family.error[0], _short(outcome.response.text)
    figure = plots.new_figure(count := 2 + bool(history.epoch))
    if history.epoch:
        logs = {key: (history.epoch, values) for key, values in history.history.items()}
        plots.draw_curves(plots.panel(figure, (1, count, 1), "Training", "epoch", error), logs, "loss")

    cases, judge = learnt.cases()
    judge, table = judge.rows(held), design.table(cases, len(judge.folds))[held]
    means = design.means(judge.own(learnt.fold_links(table)), judge.targets.offset)
    observed, weights, place = outcome.observed(cases)[held], judge.targets.weight[:, 0], (1, count, count - 1)
    if outcome.name == "cox":
        axes = plots.panel(figure, place, "Held-out rows", "time", "share without the event")
        _survival(axes, observed, judge.targets.event[:, 0], means[:, 0], weights)
    elif outcome.labels:
        axes = plots.panel(figure, place, "Held-out rows", f"predicted probability of {name}", "observed share")
        _calibration(axes, observed, means, weights, outcome.labels)
    else:
        _against_observed(
            plots.panel(figure, place, "Held-out rows", f"predicted {name}", "observed"), observed, means[:, 0]
        )

    axes, first = plots.panel(figure, (1, count, count), "Importance", f"rise in {error}"), importance[:_MOST_BARS]
    axes.barh(range(len(first)), first["importance"], xerr=first["std_error"], color=plots.BLUE, ecolor=plots.INK)
    axes.set_yticks(range(len(first)), list(map(_as_text, first.index)))
    axes.set_ylim(max(len(first), 4) - 0.4, -0.6)
    axes.locator_params("x", nbins=4)
    axes.grid(False, axis="y")
    return plots.shown_once(figure)


def partial(frame: pd.DataFrame, response: str, is_discrete: bool, is_probability: bool) -> Any:
    figure = plots.new_figure(1.3, 1.2)
    axes = plots.panel(figure, (1, 1, 1), "Partial dependence", str(frame.index.name), _short(response, 45))
    curves = [part for _, part in frame.groupby("class", sort=False)] if "class" in frame else [frame]
    for place, curve in enumerate(curves := curves[:_MOST_CURVES]):
        means, reach = curve["estimate"].to_numpy(), 2 * curve["std_error"].to_numpy()
        label = _as_text(curve["class"].iloc[0]) if "class" in curve else None
        if is_discrete:
            axes.errorbar(
                np.arange(len(curve)) + 0.08 * (place - (len(curves) - 1) / 2), means, reach, fmt="o", label=label
            )
            slant = {"rotation": 45, "ha": "right"} if sum(len(_as_text(x)) for x in curve.index) > 45 else {}
            axes.set_xticks(range(len(curve)), list(map(_as_text, curve.index)), **slant)
            axes.set_xlim(-0.5, len(curve) - 0.5)
        else:
            (line,) = axes.plot(curve.index, means, label=label)
            axes.fill_between(curve.index, means - reach, means + reach, color=line.get_color(), alpha=0.2, linewidth=0)
    if is_probability:
        axes.set_ylim(np.clip(axes.get_ylim(), -0.01, 1.01))
    if isinstance(frame.index, pd.DatetimeIndex):
        figure.autofmt_xdate()
    if len(curves) > 1:
        axes.legend(frameon=False, fontsize="small")
    return plots.shown_once(figure)
