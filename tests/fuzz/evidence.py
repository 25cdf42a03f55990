"""Tells a gap that float32 allows from a fault: the same array must move as far when only the rounding changes."""

import contextlib
import functools

import numpy as np

from tests.fuzz import runs
from tests.fuzz.results import gaps

#: A nudge changes a value by about this fraction: a few steps of float32.
NUDGE, MOST_NUDGES = 3e-7, 12
#: A gap is put down to rounding if a nudge moves the same array by at least this part of it.
EXPLAINED = 1 / 4
#: Float32 cannot hold the square of a larger number.
_HUGE = np.finfo(np.float32).max ** 0.5


def _nudge(seed, moves_zeros=False):
    generator = np.random.default_rng(seed)

    def nudged(x, is_weight=False):
        if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
            return x
        # The data's zeros stay, as they mark padding.
        sizes = np.where(x == 0, 1, x) if moves_zeros and is_weight else x
        return np.asarray(x + NUDGE * sizes * generator.normal(size=x.shape), x.dtype)

    return nudged


def _moved(before, after):
    if before.error != after.error:
        return {"outcome": np.inf}
    return gaps(before.arrays, after.arrays)


def _in_ggnet(script, results, moves_zeros):
    for seed in range(MOST_NUDGES):
        for path, result in results.items():
            yield _moved(result, runs.run(script, path, nudge=_nudge(seed, moves_zeros)))


def _numbers(script, start, end):
    from tests.fuzz.oracle.running import Twin

    twin = Twin(script, is_judge=False)
    return twin.trained(start) | (twin.predicted(end) if twin.model and end else {})


def _in_keras(script, result, wide, overflows_only):
    from tests.fuzz.oracle.rounding import RandomRounding

    # A script with a mistake may well be one that Keras refuses.
    with contextlib.suppress(Exception):
        numbers = functools.partial(_numbers, script, result.start or runs.starting_weights(script), result.end)
        exact = numbers()
        for seed in range(1 if overflows_only else MOST_NUDGES):
            with RandomRounding(seed, 0 if overflows_only else NUDGE) as rounding:
                rounded = numbers()
            if not overflows_only:
                yield gaps(exact, rounded)
            elif rounding.peak > _HUGE:
                yield wide


def explain(script, results, wide):
    """The cause of the `wide` gaps in the `results` of some paths, and those gaps that it leaves unexplained."""
    for path, result in results.items():
        # Or a path that read stray memory would pass as sensitive.
        assert not any(_moved(result, runs.run(script, path)).values()), f"The {path} path does not repeat itself."
    fullest = max(results.values(), key=lambda result: len(result.arrays))
    not_finite = {name: size for name, size in wide.items() if size == np.inf}
    causes = [
        ("ill-conditioned", _in_ggnet(script, results, False)),
        ("ill-conditioned", _in_keras(script, fullest, wide, False)),
        ("overflowed", _in_keras(script, fullest, not_finite, True)),
        ("at a kink", _in_ggnet(script, results, True)),
    ]
    for cause, trials in causes:
        for moved in trials:
            if not (wide := {name: size for name, size in wide.items() if moved.get(name, 0) < EXPLAINED * size}):
                return cause, wide
    return "FAILED", wide
