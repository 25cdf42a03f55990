"""A fixed set of random models, and proof that the judge notices faults. `python -m tests.fuzz` runs more."""

import contextlib
import functools
import os
import signal
import time
from collections import Counter
from unittest import mock

import pytest

import ggnet as gg
from ggnet.backend.portable import PortableLowering
from ggnet.graph import autodiff
from tests.fuzz import scripts, trial, worker
from tests.fuzz.networks import ON_THE_HOST
from tests.fuzz.scripts import KINDS, Script
from tests.layers.cases import DRAWN

pytestmark = pytest.mark.slow

EVERY_LAYER = {*DRAWN, *ON_THE_HOST, "RandAugment", "AugMix"}


def require_sound(verdicts):
    failed = [
        f"python -m tests.fuzz --show {seed}\n{x.detail}" for seed, x in verdicts.items() if x.outcome == "FAILED"
    ]
    assert not failed, "\n".join(failed)
    meant_well = [x for x in verdicts.values() if not x.has_mistake]
    outcomes = Counter(x.outcome for x in meant_well)
    assert outcomes["agreed"] > 0.9 * len(meant_well), outcomes
    assert {name for x in verdicts.values() if x.outcome != "FAILED" for name in x.layers} >= EVERY_LAYER


def test_random_models_on_the_cpu_and_in_keras():
    verdicts = dict(worker.verdicts(range(2 * len(KINDS)), trial.CPU))
    require_sound(verdicts)
    assert {"ArgumentError", "ArgumentTypeError", "ShapeError"} <= {x.outcome for x in verdicts.values()}
    judged = Counter(x.judged for x in verdicts.values() if not x.has_mistake)
    assert judged[trial.WHOLLY] > 0.5 * judged.total() and judged[trial.NOT_AT_ALL] < 0.08 * judged.total(), judged


def test_random_models_on_vulkan(vulkan_device):
    """One of each kind."""
    seeds = [seed + len(KINDS) * scripts.gets_mistake(seed) for seed in range(2 * len(KINDS), 3 * len(KINDS))]
    judge = functools.partial(trial.judge, asks_keras=False)
    require_sound(dict(worker.verdicts(seeds, ("tuned", "vulkan"), judge=judge)))


def between_dense(layers):
    setup = f"""
model = gg.Sequential([gg.Input((3,)), L.Dense(3), {layers}, L.Dense(1)])
model.compile(gg.optimizers.SGD(0.05, 0.9), "mse", backend=backend)
x = values("numbers", (4, 3), 0)
"""
    return Script(setup, "history = model.fit(x, np.ones((4, 1)), epochs=2, verbose=0)")


def wrong_portable_tanh():
    right = PortableLowering._map

    def wrong(self, name, x, *parameters):
        y = right(self, name, x, *parameters)
        return right(self, "scale_bias", y, 1.0002, 0.0) if name == "tanh" and type(self) is PortableLowering else y

    return mock.patch.object(PortableLowering, "_map", wrong)


def changed(owner, name, change):
    right = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: change(right(*args)))


SOUND = between_dense("L.Activation('tanh'), L.UnitNormalization()")
TANGENT = Script('x = values("numbers", (2, 3), 0)', "results = gg.function(lambda x: gg.jvp(ops.sin, [x], [x]))(x)")
#: A script, what plants a fault, and the start of the verdict.
CASES = {
    "sound": (SOUND, contextlib.nullcontext, "agreed"),
    "sound tangent": (TANGENT, contextlib.nullcontext, "agreed"),
    "one path": (SOUND, wrong_portable_tanh, "FAILED tuned and portable differ"),
    "a layer": (
        SOUND._replace(fit=SOUND.fit.replace("verbose", "shuffle=True, verbose")),
        lambda: changed(gg.layers.UnitNormalization, "call", lambda y: y * 1.0002),
        "FAILED tuned and Keras differ in output 0",
    ),
    "an optimizer": (
        SOUND,
        lambda: changed(gg.optimizers.SGD, "_update", lambda new: (new[0] * 1.00002, new[1])),
        "FAILED tuned and Keras differ in weight 0",
    ),
    "a transform": (
        TANGENT,
        lambda: changed(autodiff, "push", lambda slopes: [x * 1.0002 for x in slopes]),
        "FAILED tuned and Keras differ in result 1",
    ),
    "magnified rounding": (
        between_dense("L.Activation('tanh'), L.Rescaling(300), L.Activation(ops.sin)"),
        contextlib.nullcontext,
        "ill-conditioned",
    ),
    "an overflow that float64 is spared": (
        between_dense("L.Rescaling(1e30), L.Activation(ops.square), L.Rescaling(1e-30), L.Rescaling(1e-30)"),
        contextlib.nullcontext,
        "overflowed",
    ),
}


def judge_case(name, paths, file):
    script, plant, _ = CASES[name]
    with plant():
        return trial.compare(script, paths, file)


def test_faults_in_one_path_or_in_all_are_told_from_rounding():
    for name, verdict in worker.verdicts(CASES, trial.CPU, judge=judge_case):
        assert f"{verdict.outcome} {verdict.detail}".startswith(CASES[name][2]), (name, verdict)


def misbehave(seed, paths, file):
    if seed == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600 * (seed == 2))
    return trial.Verdict("agreed")


def test_a_signal_and_a_hang_are_reported_with_their_seeds():
    details = {seed: x.detail for seed, x in worker.verdicts(range(4), trial.CPU, 3, misbehave, jobs=2)}
    assert details == {0: "", 1: "The process ended with SIGTERM.", 2: "No answer in 3 s.", 3: ""}
