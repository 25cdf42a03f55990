"""A fixed set of random models, and proof that the judge notices faults. `python -m tests.fuzz` runs more."""

import os
import signal
import time
from collections import Counter

import pytest

from ggnet.backend.portable import PortableLowering
from tests.fuzz import trial, worker
from tests.fuzz.networks import STEPS
from tests.fuzz.scripts import Script
from tests.layers.cases import DRAWN

pytestmark = pytest.mark.slow


CPU = trial.PATHS[:2]


def require_sound(seeds, paths):
    verdicts = dict(worker.verdicts(seeds, paths))
    failed = [
        f"python -m tests.fuzz --show {seed}\n{x.detail}" for seed, x in verdicts.items() if x.outcome == "FAILED"
    ]
    assert not failed, "\n".join(failed)
    outcomes = Counter(x.outcome for x in verdicts.values())
    assert outcomes["agreed"] > 0.6 * len(seeds), outcomes
    assert outcomes["ill-conditioned"] < 0.1 * len(seeds), outcomes
    meant_well = [x.outcome for x in verdicts.values() if not x.has_mistake]
    assert meant_well.count("agreed") > 0.9 * len(meant_well), Counter(meant_well)
    assert {"ArgumentError", "ArgumentTypeError", "ShapeError"} <= outcomes.keys()
    assert {name for x in verdicts.values() if x.outcome == "agreed" for name in x.layers} >= DRAWN


def test_random_models_on_the_cpu():
    require_sound(range(1000, 1000 + 3 * len(STEPS)), CPU)


def test_random_models_on_all_paths(vulkan_device):
    require_sound(range(2 * len(STEPS)), trial.PATHS)


def between_dense(layers):
    setup = f"""
model = gg.Sequential([gg.Input((3,)), L.Dense(3), {layers}, L.Dense(1)])
model.compile(gg.optimizers.SGD(0.05, 0.9), "mse", backend=backend)
x = values("numbers", (4, 3), 0)
"""
    return Script(setup, "history = model.fit(x, np.ones(4), epochs=2, verbose=0)", False)


def test_a_path_that_is_slightly_wrong_fails(tmp_path, monkeypatch):
    script = between_dense("L.Activation('tanh')")
    assert trial.compare(script, CPU, tmp_path / "m.gguf").outcome == "agreed"
    right = PortableLowering._map

    def wrong(self, name, x, *parameters):
        y = right(self, name, x, *parameters)
        return right(self, "scale_bias", y, 1.0002, 0.0) if name == "tanh" and type(self) is PortableLowering else y

    monkeypatch.setattr(PortableLowering, "_map", wrong)
    assert "tuned and portable differ" in trial.compare(script, CPU, tmp_path / "m.gguf").detail


def test_a_model_that_magnifies_rounding_is_told_apart(tmp_path):
    script = between_dense("L.Activation('tanh'), L.Rescaling(300), L.Activation(ops.sin)")
    assert trial.compare(script, CPU, tmp_path / "m.gguf").outcome == "ill-conditioned"


def misbehave(seed, paths, file):
    if seed == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600 * (seed == 2))
    return trial.Verdict("agreed")


def test_a_signal_and_a_hang_are_reported_with_their_seeds():
    details = {seed: x.detail for seed, x in worker.verdicts(range(4), CPU, 3, misbehave)}
    assert details == {0: "", 1: "The process ended with SIGTERM.", 2: "No answer in 3 s.", 3: ""}
