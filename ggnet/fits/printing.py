"""A fit as text and as HTML."""

import html
import textwrap
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ggnet.base import notebook
from ggnet.fits.learnt import Learnt
from ggnet.tabular.ensemble import TableEnsemble
from ggnet.tabular.notes import listed

_WIDTH = 100
_STARS = (0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."), (np.inf, "")
#: A line of text, or a table of texts under a title.
Part = str | tuple[str, pd.DataFrame]


def number(value: float) -> str:
    return f"{value + 0:,.0f}" if 1e3 <= abs(value) < 1e10 else f"{value + 0:.4g}"


def _pairs(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in values.items())


def _model_line(learnt: Learnt) -> str:
    settings, inputs = learnt.settings, len(learnt.design.predictors)
    data = f"{learnt.count:,} rows of {inputs:,} predictor{'s' * (inputs != 1)}"
    if settings.kind == "glm":
        return f"GLM on {data}"
    if settings.kind == "plain":
        shape = (
            "Your network" if settings.model is not None else f"Network of {'-'.join(map(str, settings.hidden))} units"
        )
        return f"{shape}, with {learnt.model.count_params():,} weights, on {data}"
    layer: TableEnsemble = learnt.model.layers[0]  # type: ignore[assignment]
    linear = (
        f", blended with a linear path ({1 - share:.0%}),"
        if (share := learnt.history.params["network_share"]) < 1
        else ""
    )
    return f"{layer.members} networks of {'-'.join(map(str, layer.hidden))} units{linear} on {data}"


def heading(learnt: Learnt) -> Iterator[Part]:
    outcome = learnt.design.outcome
    parameter = {"quantile": f" at {outcome.parameter:g}", "tweedie": f" of power {outcome.parameter:g}"}
    classes = f"; classes {listed(list(map(str, outcome.labels)))}" if outcome.labels else ""
    yield f"Formula:  {textwrap.shorten(learnt.design.formula, 400, placeholder=' ...')}"
    yield f"Family:   {outcome.name}{parameter.get(outcome.name, '')} ({outcome.family.link} link){classes}"
    yield f"Model:    {_model_line(learnt)}"
    yield from [f"Weights:  {outcome.weights}"] if outcome.weights else []
    yield f"Held out: {_pairs(learnt.scores)}"


def brief(learnt: Learnt) -> Iterator[Part]:
    yield from heading(learnt)
    if learnt.glm:
        yield "Coefficients", learnt.glm.frame()[["estimate"]].map(number)


def full(learnt: Learnt, residuals: pd.Series | None, importance: pd.DataFrame | None) -> Iterator[Part]:
    yield from heading(learnt)
    if (history := learnt.history).epoch:
        best, params = int(np.argmin(history.history["val_loss"])) + 1, history.params
        yield (
            f"Training: the best of {len(history.epoch)} epochs is number {best}; "
            f"each has {params['steps']:,} steps of {params['batch_size']:,} rows"
        )
    yield from (f"{'' if place else 'Notes:':10}{line}" for place, line in enumerate(learnt.notes))
    if residuals is not None:
        quartiles = residuals.quantile([0, 0.25, 0.5, 0.75, 1]).map(number)
        yield "Residuals", pd.DataFrame([quartiles.tolist()], [""], ["Min", "1Q", "Median", "3Q", "Max"])
    if learnt.glm:
        shown = (frame := learnt.glm.frame()).map(number)
        shown["p_value"] = [f"{x:.3g}" if x >= 2e-16 else "<2e-16" for x in frame["p_value"]]
        shown[""] = [next(f"{mark:3}" for limit, mark in _STARS if x < limit) for x in frame["p_value"]]
        yield "Coefficients", shown
        yield "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"
        yield f"Fit:      {_pairs(learnt.glm.facts)}"
    if importance is not None:
        which = f", the first 10 of {len(importance)}" if len(importance) > 10 else ""
        title = f"Importance (the rise in held-out {learnt.design.outcome.family.error[0]} when shuffled{which})"
        yield title, importance.head(10).map(number)


def _unnamed(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis([None] * table.index.nlevels)


def as_text(parts: list[Part]) -> str:
    def shown(part: Part) -> str:
        if isinstance(part, str):
            return textwrap.fill(part, _WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False)
        with pd.option_context("display.max_colwidth", None):
            return f"\n{part[0]}:\n{_unnamed(part[1]).to_string()}"

    return "\n".join(line.rstrip() for part in parts for line in shown(part).split("\n"))


def as_html(parts: list[Part]) -> str:
    def shown(part: Part) -> str:
        if isinstance(part, tuple):
            return (
                f'<div style="margin-top: 1em"><b>{html.escape(part[0])}</b></div>{_unnamed(part[1]).to_html(border=0)}'
            )
        label, text = (part[:10], part[10:]) if part[9] == " " else ("", part)
        return f'<div><b style="display: inline-block; width: 6em">{html.escape(label)}</b>{html.escape(text)}</div>'

    return notebook.as_plain_text("".join(map(shown, parts)))
