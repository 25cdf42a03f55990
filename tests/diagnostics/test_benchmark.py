import itertools
import json
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from ggnet import cli
from ggnet.backend.gpu import vulkan
from ggnet.base import children
from ggnet.diagnostics import stopwatch
from ggnet.diagnostics.workloads import STANDARD
from tests.helpers import ROOT


def tables(text):
    """The facts, and a dict for each model."""
    facts, models = (
        [line[2:-2].split(" | ") for line in part.splitlines() if not line.startswith("|-")]
        for part in text.split("\n\n")[:2]
    )
    return dict(facts), [dict(zip(models[0], row, strict=True)) for row in models[1:]]


@pytest.fixture
def pretend(monkeypatch):
    """A clock, and children that take their whole time if they say that they are late."""
    state = SimpleNamespace(now=0.0, answer=None)

    def ask(module, question, seconds, variables):
        found, why = state.answer(question["name"], question["on_device"])
        state.now += seconds if why.startswith(children.LATE) else 1
        return found, why

    monkeypatch.setenv("GGNET_TRIAL", "0")
    monkeypatch.setattr(children, "ask", ask)
    monkeypatch.setattr(time, "monotonic", lambda: state.now)
    return state


def test_it_prints_the_device_its_driver_parity_and_both_times(vulkan_device, capsys, monkeypatch):
    # A busy machine must not run out of time, nor take long over it.
    monkeypatch.setattr("ggnet.diagnostics.benchmark._TIMED_SHARE", 0.001)
    assert cli.main(["benchmark", "--models", "tiny", "--seconds", "600"]) == 0
    facts, (row,) = tables(capsys.readouterr().out)
    assert facts["device"].startswith("vulkan:") and "ggml 0.15.3" in facts["versions"]
    assert facts["driver"] in [adapter.driver for adapter in vulkan.survey().adapters]
    assert (row["model"], row["parity"].split()[0], row["note"]) == ("tiny", "PASS", "")
    assert float(row["speed-up"]) == pytest.approx(float(row["CPU, ms"]) / float(row["device, ms"]), 0.02)


@pytest.mark.slow
def test_without_a_device_it_times_the_cpu_and_says_why(capsys, monkeypatch):
    monkeypatch.setattr("ggnet.diagnostics.benchmark._TIMED_SHARE", 0.001)
    monkeypatch.setattr(vulkan, "survey", lambda: vulkan.Survey([], "Install a driver."))
    assert cli.main(["benchmark", "--seconds", "600", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["setup"]["device"] == "none: backend='vulkan' is not available. Install a driver."
    assert [row["model"] for row in report["results"]] == list(STANDARD)
    for row in report["results"]:
        assert (row["status"], row["device_ms"]) == ("PASS", None) and row["cpu_ms"] > 0 and row["error"] < 1e-4
    assert cli.main(["benchmark", "--backend", "vulkan"]) == 2


SOUND = {"cpu_ms": 2.0, "parity": "PASS", "error": 1e-6}, ""
LATE = {}, f"{children.LATE} 1 s"


@pytest.mark.parametrize("hangs_in_parity", [False, True])
def test_a_slow_device_costs_no_more_than_the_time_given(hangs_in_parity, vulkan_device, pretend, capsys):
    pretend.answer = lambda name, on_device: LATE if on_device or hangs_in_parity else SOUND
    assert cli.main(["benchmark"]) == 0
    assert pretend.now == pytest.approx(60)
    rows = tables(capsys.readouterr().out)[1]
    assert [(row["CPU, ms"], row["device, ms"], row["note"]) for row in rows] == [
        ("-" if hangs_in_parity else "2", "-", "out of time: raise --seconds")
    ] * len(STANDARD)


@pytest.mark.parametrize(
    ("on", "answer", "note"),
    [
        (True, ({}, "the process was killed | by a driver"), "the process was killed \\| by a driver"),
        (False, (SOUND[0] | {"parity": "FAIL", "note": "first to diverge: dense"}, ""), "first to diverge: dense"),
    ],
)
def test_a_crash_or_a_fault_is_noted_and_the_rest_go_on(on, answer, note, vulkan_device, pretend, capsys):
    usual = {False: SOUND, True: ({"device_ms": 0.5}, "")}
    pretend.answer = lambda name, on_device: answer if (name, on_device) == ("mlp", on) else usual[on_device]
    assert cli.main(["benchmark", "--models", "mlp,cnn"]) == 1
    first, second = tables(capsys.readouterr().out)[1]
    assert (first["note"], second["note"], second["speed-up"]) == (note, "", "4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--models", "lstn"], "Did you mean 'lstm'"), (["--seconds", "0"], "seconds"), (["--backend", "auto"], "vulkan")],
)
def test_bad_arguments(arguments, message, capsys):
    assert cli.main(["benchmark", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("step", [0.001, 0.05, 10])
def test_steps_are_timed_over_several_batches_and_not_with_the_first(step, monkeypatch):
    clock, batches = [0], []

    def fit(x, y, batch, verbose):
        clock.append(step * len(x) / batch + 5 * (not batches))
        batches.append(len(x) // batch)

    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    times = list(itertools.islice(stopwatch.step_times(SimpleNamespace(fit=fit), *[np.zeros(400)] * 2, 4, 1), 99))
    assert times == pytest.approx([step] * len(times)) and batches[-1] >= 3
    assert sum(clock) <= 5 + 2 * step + max(1.001, 3 * step)


@pytest.mark.slow
def test_the_peers_read_the_same_models_without_loading_ggnet():
    code = "import sys, benchmarks.frameworks, benchmarks.workloads as w; print('ggnet' in sys.modules, w.STANDARD)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == f"False {STANDARD}\n"
