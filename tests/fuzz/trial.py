"""Judges one script: ggnet's paths against each other, and the first of them against Keras."""

import traceback
from typing import NamedTuple

import numpy as np

from tests.fuzz import evidence, runs, scripts
from tests.fuzz.results import wide_gaps

PATHS = "tuned", "portable", "vulkan"
CPU = PATHS[:2]
WHOLLY, IN_INFERENCE, NOT_AT_ALL = "wholly", "in inference only", "not at all"
#: Keras reads odd arguments and data in ways of its own.
WITH_MISTAKE = "not at all, since ggnet accepted a planted mistake"


class Verdict(NamedTuple):
    #: "agreed", a cause from `evidence`, the name of the error that all paths raised, or "FAILED".
    outcome: str
    detail: str = ""
    has_mistake: bool = False
    layers: tuple = ()
    #: How much of a script that ran Keras judged.
    judged: str = ""


def _attempt(function, *args):
    """None if Keras fails, as it does on some valid models, or has numbers that are not finite."""
    try:
        found = function(*args)
    except Exception:
        return None
    return None if isinstance(found, dict) and not all(np.isfinite(x).all() for x in found.values()) else found


def _from_keras(script, run):
    """The arrays that Keras can vouch for, and how much of the script that is."""
    # Only here, as it takes seconds, and not every worker has a use for it.
    from tests.fuzz.oracle.running import Twin

    if script.has_mistake:
        return {}, WITH_MISTAKE
    if not (twin := _attempt(Twin, script)):
        return {}, NOT_AT_ALL
    start = run.start or runs.starting_weights(script)
    ours, theirs = ([tuple(x.shape) for x in weights] for weights in (start, twin.weights))
    assert ours == theirs, f"The weights have the shapes {ours}, but in Keras {theirs}."
    predicted = {} if run.error or twin.model is None else _attempt(twin.predicted, run.end)
    if predicted is None:
        return {}, NOT_AT_ALL
    if "shuffle=True" not in script.fit and (trained := _attempt(twin.trained, start)):
        return trained | predicted, WHOLLY
    return predicted, IN_INFERENCE if predicted else NOT_AT_ALL


def compare(script, paths, file, asks_keras=True):
    # The two paths on the CPU keep their weights alike, so one of them is enough for the file.
    results = {paths[0]: runs.run(script, paths[0], file)}
    first, disputes, judged = results[paths[0]], [], ""
    for path in paths[1:]:
        other = runs.run(script, path, file if path == "vulkan" else None)
        if "OutOfMemoryError" in (first.error, other.error):
            # The paths need different amounts, and the worker plays a machine with little.
            continue
        wide = wide_gaps(first.arrays, other.arrays) if first.error == other.error else {"outcome": np.inf}
        disputes.append((path, results | {path: other}, wide))
    if asks_keras and first.error in ("", "NonFiniteError"):
        expected, judged = _from_keras(script, first)
        wide = {"outcome": np.inf} if first.error and expected else wide_gaps(expected, first.arrays)
        disputes.append(("Keras", results, wide))

    verdict = Verdict(first.error or "agreed", first.message, layers=first.layers, judged="" if first.error else judged)
    for rival, involved, wide in disputes:
        if wide:
            cause, wide = evidence.explain(script, involved, wide)
            if wide:
                errors = [f"{name}: {x.error}: {x.message}" for name, x in involved.items() if x.error]
                sizes = ", ".join(f"{name} by {gap:.2g}" for name, gap in wide.items())
                detail = "\n".join([f"{paths[0]} and {rival} differ in {sizes}", *errors])
                return verdict._replace(outcome="FAILED", detail=detail)
            verdict = verdict._replace(outcome=cause)
    return verdict


def judge(seed, paths, file, asks_keras=True):
    try:
        script = scripts.script(seed)
        return compare(script, paths, file, asks_keras)._replace(has_mistake=script.has_mistake)
    except Exception:
        return Verdict("FAILED", traceback.format_exc(-4))
