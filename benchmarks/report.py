"""Timing in turns, and printing the results as Markdown tables."""

import re
import statistics
import time
from pathlib import Path


def timed(run, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def race(runs, rounds, repeats=1):
    """The median seconds of each function, after a warm-up."""
    seconds = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            # The last runner's idle threads spin for a while, and would take a core from this one.
            time.sleep(0.2)
            seconds[name].append(timed(run, repeats))
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def peak_kilobytes():
    """Unlike that of getrusage, this peak does not include the parent's from before the exec."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def verdict(value, goal, at_most=False):
    return f"{value:.2f}" + ("" if (value <= goal if at_most else value >= goal) else " (missed)"), f"{goal:g}"
