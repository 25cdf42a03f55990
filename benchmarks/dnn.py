"""`gg.dnn` against gradient boosting, linear models and RealMLP."""

import contextlib
import io
import multiprocessing
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.real_tables import HELD_OUT, TUNING, baselines, error, is_class
from benchmarks.report import peak_kilobytes, race, row, table, verdict


def _fit(formula, frame, options, seed=0):
    import ggnet as gg

    gg.configure(threads=options.threads)
    with warnings.catch_warnings(action="ignore"):
        return gg.dnn(formula, frame, seed=seed, verbose=0, backend=options.backend)


def _measured(task, options):
    """Per split: the three errors, the seconds, and the share of test rows in the 90% interval."""
    for seed, (train, test) in enumerate(task.splits()):
        start, y = time.perf_counter(), test[task.response]
        fit = _fit(f"`{task.response}` ~ .", train, options, seed)
        seconds = time.perf_counter() - start
        with warnings.catch_warnings(action="ignore"):
            ours, bounds = error(y, fit.predict(test)), None if is_class(y) else fit.predict(test, interval=0.9)
        covered = np.nan if bounds is None else y.between(bounds.lower, bounds.upper).mean()
        yield ours, *baselines(train, test, task.response), seconds, covered


def dnn_accuracy(options):
    for title, tasks in (("held-out table", HELD_OUT), ("tuning table", TUNING)):
        table(title, "rows", "error", "gg.dnn", "boosting", "linear", "ratio", "covered by 90%", "fit s")
        ratios, shares = [], []
        for task in tasks:
            ours, trees, linear, seconds, covered = np.mean(list(_measured(task, options)), 0)
            ratios.append(ours / min(trees, linear))
            shares += [] if np.isnan(covered) else [covered]
            measure, shown = ("log loss", "") if np.isnan(covered) else ("RMSE", f"{covered:.1%}")
            errors = (f"{x:,.0f}" if x >= 1000 else f"{x:#.3g}".rstrip(".") for x in (ours, trees, linear))
            row(task.name, f"{len(task.frame()):,}", measure, *errors, f"{ratios[-1]:.3f}", shown, f"{seconds:.1f}")
        table(f"{title}s together", "result", "goal")
        row("geometric mean of the ratios", *verdict(statistics.geometric_mean(ratios), 1, at_most=True))
        row("worst ratio", *verdict(max(ratios), 1.25, at_most=True))
        row(
            "mean coverage", f"{np.mean(shares):.1%}" + " (missed)" * (not 0.88 <= np.mean(shares) <= 0.93), "88 to 93%"
        )


def _made_up(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    return x.assign(y=np.sin(2 * x.x0) + x.x1 * x.x2 + np.abs(x.x3) + x.x4 + rng.normal(0, 0.3, rows))


def _memory_growth(rows, options):
    """The frame's MB, and the MB by which a fit raises the process's peak, after a small one has loaded the code."""
    frame = _made_up(rows, 10).assign(shop=np.random.default_rng(1).integers(5000, size=rows).astype(str))
    frame["shop"] = "shop " + frame["shop"]
    _fit("y ~ . - shop", frame[:100], options)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = peak_kilobytes()
    _fit("y ~ .", frame, options)
    return frame.memory_usage(deep=True).sum() / 1e6, (peak_kilobytes() - before) * 1024e-6


def dnn_cost(options):
    table("a text column of 5,000 levels", "frame MB", "growth of the peak MB", "ratio")
    for rows in (200_000, 2_000_000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            size, growth = pool.apply(_memory_growth, (rows, options))
        row(f"{rows:,} rows", size, growth, f"{growth / size:.1f}")

    from pytabkit import RealMLP_TD_Regressor

    table("5,000 rows, 20 columns", "gg.dnn s", "RMSE", "RealMLP-TD s", "RMSE", "ratio of the times", "goal")
    train, test, fits = _made_up(5000, 20), _made_up(5000, 20, seed=1), {}

    def theirs():
        model = RealMLP_TD_Regressor(device="cpu", n_threads=options.threads, random_state=0)
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            fits["theirs"] = model.fit(train.drop(columns="y"), train.y)

    seconds = race({"ours": lambda: fits.update(ours=_fit("y ~ .", train, options)), "theirs": theirs}, 2)
    cells = [x for who in seconds for x in (seconds[who], error(test.y, fits[who].predict(test.drop(columns="y"))))]
    row("fit", *cells, *verdict(seconds["ours"] / seconds["theirs"], 0.2, at_most=True))
