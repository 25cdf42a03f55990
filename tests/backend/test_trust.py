"""The trial of a device, the memory of its verdict, and what "auto" makes of both."""

import ctypes
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.backend import devices, libraries
from ggnet.backend.gpu import loader, verdicts, vulkan
from ggnet.backend.gpu.vulkan import Adapter, Survey
from ggnet.backend.memory import device_of
from ggnet.base import children, machine, remembered
from ggnet.optimizers import updates
from tests.helpers import assert_close, mlp, normal, python, state_of

X, Y = normal(20, 6), normal(20, 3, seed=1)
LARGE = devices.GPU_WORTHY_WORK
SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GGNET_TRIAL", raising=False)
    monkeypatch.setattr(remembered, "_unwritten", {})
    return tmp_path / "cache"


@pytest.fixture
def gpus(cache, monkeypatch):
    """Made-up devices, whose trials give what `answers` holds for a task and an index. Choosing one gives its index."""
    state = SimpleNamespace(adapters=[Adapter(0, "card", "discrete", "driver 1", (1, 2, 3))], answers={}, asked=[])

    def ask(module, question, seconds, variables):
        state.asked.append(key := (question["task"], question["index"]))
        found, why = state.answers.get(key, ({"ratios": [[LARGE, 0.5]]} if key[0] == "race" else {}, ""))
        return dict(found), why

    monkeypatch.setattr(children, "ask", ask)
    monkeypatch.setattr(vulkan, "survey", lambda: Survey(state.adapters))
    monkeypatch.setattr(Adapter, "memory", lambda self: (1, 1))
    monkeypatch.setattr(devices, "_vulkan_device", lambda index: index)
    return state


@pytest.fixture
def swiftshader(vulkan_device):
    if not SWIFTSHADER.exists():
        (pytest.fail if os.environ.get("GGNET_REQUIRE_VULKAN") else pytest.skip)("apt install chromium-common")
    return dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(SWIFTSHADER))


# With real drivers


@pytest.mark.parametrize("passes_for", ["software", "discrete"])
def test_with_only_swiftshader_vulkan_trains_or_raises_and_auto_trains_on_the_cpu(passes_for, swiftshader, cache):
    code = """
        from ggnet.backend.gpu import loader
        loader._KINDS[4] = sys.argv[1]
        def learns(backend):
            model = gg.Sequential([gg.Input((100, 100)), L.Dense(1100), L.GlobalAveragePooling1D(), L.Dense(1)])
            model.compile("adam", "mse", backend=backend)
            losses = model.fit(normal(4, 100, 100), np.ones(4), epochs=3, verbose=0).history["loss"]
            assert losses[-1] < losses[0]
            return model.backend
        assert learns("auto") == "cpu"
        try:
            assert learns("vulkan") == "vulkan:0"
        except gg.errors.BackendError as error:
            row = gg.devices().iloc[1]
            assert "SwiftShader" in row["driver"] and not row["available"] and row["detail"] in str(error)
            assert "--retry" in row["detail"]
    """
    # ggml itself hides a software driver once we take it for a GPU.
    done = python(code, passes_for, GGML_VK_VISIBLE_DEVICES="0", **swiftshader)
    assert ('backend="auto" uses the CPU' in done.stderr) == (passes_for == "discrete")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pass", ""),
        ("vulkan.start = lambda _: os.abort()", "killed by Aborted"),
        ("vulkan.start = lambda _: time.sleep(600)", "no answer within 3 s"),
        ("vulkan.start = lambda _: os._exit(0)", "exited with code 0"),
        ("vulkan.start = lambda _: {}['lost']", "KeyError: 'lost'"),
        ("os.environ.update(VK_ICD_FILENAMES='/none', VK_DRIVER_FILES='/none')", "does not find this device"),
        ("spoil(1.001)", "predictions differ from the CPU's by"),
        ("spoil(float('nan'))", "(differ from the CPU's by|is) nan"),
    ],
)
def test_a_trial_catches_a_crash_a_hang_and_wrong_numbers(fault, message, vulkan_device, cache, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(f"""if True:
        import os, time
        from ggnet.backend.gpu import vulkan
        from ggnet.diagnostics.trial import main
        from tests.helpers import spoil_on_vulkan
        def spoil(factor):
            spoil_on_vulkan(setattr, "tanh", factor)
        print("a driver's banner", end="")
        {fault}
    """)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(verdicts, "_TRIAL", "faulty")
    monkeypatch.setattr(verdicts, "TIME_LIMIT", 3 if "sleep" in fault else verdicts.TIME_LIMIT)
    if not message:
        assert mlp(backend="vulkan:0").backend == "vulkan:0"
        return
    with pytest.raises(errors.BackendError, match=f"failed its trial: .*{message}.*ggnet devices --retry"):
        mlp(backend="vulkan:0")


def test_a_real_measurement_is_made_and_remembered(vulkan_device, cache):
    adapter = vulkan.survey().adapters[0]
    why = verdicts.slowness(0, adapter, LARGE)
    found = remembered.recall(verdicts._key("race", 0, adapter))
    (work, ratio), *_ = found["ratios"]
    assert (found["failure"], work, ratio > 0, bool(why)) == ("", LARGE, True, ratio >= 1)


def test_the_driver_is_named(vulkan_device):
    row = gg.devices().iloc[1]
    assert row["available"] and any(letter.isdigit() for letter in row["driver"])


def test_a_portability_driver_is_found_on_macos(vulkan_device, tmp_path):
    """The loader hides such a driver on any system, so Mesa's software driver can play MoltenVK."""
    if not (manifests := list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))):
        (pytest.fail if os.environ.get("GGNET_REQUIRE_VULKAN") else pytest.skip)("apt install mesa-vulkan-drivers")
    icd = json.loads(manifests[0].read_text())["ICD"] | {"is_portability_driver": True}
    (tmp_path / "icd.json").write_text(json.dumps({"file_format_version": "1.0.1", "ICD": icd}))
    code = """
        from ggnet.backend.gpu import loader
        library = loader.opened()
        assert not loader.physical_devices(library)
        sys.platform = "darwin"
        print(*(one.kind for one in loader.physical_devices(library)))
    """
    only = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "icd.json"))
    assert python(code, **only).stdout.split() == ["software"]


def test_homebrews_loader_is_found(monkeypatch):
    def only_homebrew(path):
        if path != "/opt/homebrew/lib/libvulkan.1.dylib":
            raise OSError(path)
        return path

    monkeypatch.setattr(ctypes, "CDLL", only_homebrew)
    assert loader.opened() is None
    monkeypatch.setattr(sys, "platform", "darwin")
    assert loader.opened()


def test_memory_is_checked_on_windows(monkeypatch):
    def fill(status):
        assert status[0] == ctypes.sizeof(status)
        status[1:7] = 16 << 30, 8 << 30, 20 << 30, 1 << 30, 1 << 47, 1 << 46
        return 1

    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill)), False)
    monkeypatch.setattr(sys, "platform", "win32")
    assert machine.total_memory() == 16 << 30
    with pytest.raises(MemoryError, match=r"needs 2\.15 GB of memory, but 1\.04 GB is free"):
        machine.require_memory(2 << 30, "This")


# Verdicts


def test_a_verdict_holds_until_the_device_the_driver_or_the_build_changes(gpus, tmp_path, monkeypatch):
    def trials():
        gpus.asked.clear()
        assert [devices.choose("vulkan") for _ in range(2)] == [0, 0]
        return gpus.asked

    monkeypatch.setattr(libraries, "library_path", lambda part: tmp_path / "library")
    (tmp_path / "library").write_text("one build")
    assert (trials()[:], trials()) == ([("check", 0)], [])
    for change in ({"description": "other"}, {"driver": "driver 2"}, {"numbers": (1, 2, 4)}):
        gpus.adapters[0] = gpus.adapters[0]._replace(**change)
        assert trials() == [("check", 0)]
    (tmp_path / "library").write_text("another build")
    assert trials() == [("check", 0)]
    monkeypatch.setenv("GGML_VK_DISABLE_FUSION", "1")
    assert trials() == [("check", 0)]


@pytest.mark.parametrize("how", ["an hour", "retry"])
def test_a_failure_is_remembered_but_not_for_ever(how, gpus, monkeypatch):
    gpus.answers["check", 0] = {}, "it was busy"
    for _ in range(2):
        with pytest.raises(errors.BackendError, match=r"vulkan:0 \(card\) failed its trial: it was busy\. .*--retry"):
            devices.choose("vulkan")
        gpus.answers.clear()
    row = gg.devices().iloc[1]
    assert (row["available"], row["driver"], "it was busy" in row["detail"]) == (False, "driver 1", True)
    if how == "retry":
        assert gg.devices(retry=True)["available"].all()
    else:
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3601)
    assert devices.choose("vulkan") == 0


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b"3", b"{}", b'{"digest": 1}', "edited", "folder"])
def test_a_damaged_verdict_is_made_again(damage, gpus, cache):
    devices.choose("vulkan")
    (path,) = cache.glob("*/*.json")
    if damage == "folder":
        path.unlink()
        path.mkdir()
    else:
        path.write_bytes(path.read_bytes().replace(b'"failure"', b'"failurf"') if damage == "edited" else damage)
    assert [devices.choose("vulkan") for _ in range(2)] == [0, 0]
    assert len(gpus.asked) == 2


def test_without_a_cache_a_process_has_one_trial(gpus, cache):
    cache.write_text("a file where the folder should be")
    assert [devices.choose("vulkan") for _ in range(2)] == [0, 0]
    assert len(gpus.asked) == 1


@pytest.mark.slow
def test_of_processes_that_start_at_once_one_makes_the_finding(cache, tmp_path):
    code = """
        import time
        from ggnet.base import remembered
        folder = Path(sys.argv[1])
        def make():
            while len(list(folder.glob("ready*"))) < 3:
                time.sleep(0.01)
            time.sleep(0.3)
            return os.getpid(), 600
        (folder / f"ready{os.getpid()}").touch()
        print(remembered.find("key", make, 600))
    """
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: python(code, tmp_path).stdout, range(3)))) == 1


@pytest.mark.slow
def test_a_process_that_dies_or_hangs_in_its_turn_holds_no_other_up(cache):
    python("from ggnet.base import remembered; remembered.find('key', lambda: os._exit(0), 600)")
    assert remembered.find("key", lambda: (1, 60), 1e9) == 1
    with remembered._turn("other", 0):
        assert remembered.find("other", lambda: (2, 60), 0.1) == 2


def test_a_python_that_does_not_start_is_a_refusal(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    assert children.ask("any", {}, 1)[1].startswith("the process did not start")


@pytest.mark.parametrize("how", ["variable", "frozen"])
def test_the_trial_can_be_left_out(how, gpus, monkeypatch):
    monkeypatch.setenv("GGNET_TRIAL", "0") if how == "variable" else monkeypatch.setattr(sys, "frozen", True, False)
    assert (devices.choose("vulkan"), devices.choose("auto", LARGE)) == (0, 0)
    gpus.adapters[0] = gpus.adapters[0]._replace(kind="integrated")
    with pytest.warns(UserWarning, match="was not measured"):
        assert devices.choose("auto", LARGE) is devices.CPU
    assert not gpus.asked


# The choice


def test_a_device_that_fails_gives_way_to_the_next(gpus):
    gpus.adapters.insert(0, Adapter(0, "chip", "integrated"))
    gpus.answers["check", 1] = {"failure": "its losses differ"}, ""
    with pytest.warns(UserWarning, match=r"uses vulkan:0 \(chip\).*vulkan:1 \(card\) failed its trial: its losses"):
        assert devices.choose("vulkan") == 0
    assert devices.choose("auto", LARGE) == 0
    with pytest.raises(errors.BackendError, match="its losses differ"):
        devices.choose("vulkan:1")


@pytest.mark.parametrize(
    ("task", "answer", "message"),
    [
        ("check", ({}, "it crashed"), "failed its trial: it crashed"),
        ("race", ({}, "it hung"), "could not be timed: it hung"),
        ("race", ({"ratios": [[LARGE, 1.5]]}, ""), r"took 1\.5 times as long"),
    ],
)
def test_auto_says_why_it_takes_the_cpu(task, answer, message, gpus):
    gpus.answers[task, 0] = answer
    with pytest.warns(UserWarning, match=f"uses the CPU.*{message}"):
        assert devices.choose("auto", LARGE) is devices.CPU


@pytest.mark.filterwarnings("ignore:backend=")
def test_auto_goes_by_the_measurement_nearest_to_the_models_size(gpus):
    gpus.answers["race", 0] = {"ratios": [[LARGE, 2], [10 * LARGE, 0.3]]}, ""
    assert [devices.choose("auto", n * LARGE) for n in (1, 2, 5, 1000)] == [devices.CPU, devices.CPU, 0, 0]
    assert gpus.asked == [("check", 0), ("race", 0)]
    gg.configure(threads=gg.configure()["threads"] + 1)
    devices.choose("auto", LARGE)
    assert gpus.asked[2:] == [("race", 0)]


def test_a_small_model_starts_neither_vulkan_nor_a_process(gpus, cache, monkeypatch):
    monkeypatch.setattr(vulkan, "survey", lambda: pytest.fail("It looked for a device."))
    model = mlp(backend="auto")
    model.fit(X, Y, verbose=0)
    assert (model.backend, gpus.asked, cache.exists()) == ("cpu", [], False)


# Falling back


@pytest.fixture
def gpu(vulkan_device, monkeypatch):
    """The device that "auto" takes for any model. It refuses whatever `refuses` holds for."""
    device, state = devices.choose(vulkan_device), SimpleNamespace(refuses=lambda size, what: False)

    def require_memory(size, what):
        if state.refuses(size, what):
            raise device.out_of_memory(size, what)

    monkeypatch.setattr(devices, "GPU_WORTHY_WORK", 0)
    monkeypatch.setattr(devices, "_automatic", lambda work: device)
    monkeypatch.setattr(device, "require_memory", require_memory)
    return state


def twins(**options):
    model = mlp(L.BatchNormalization(), L.Dropout(0.2), optimizer=gg.optimizers.SGD(0.05, 0.9), **options)
    assert model.backend != "cpu"
    return model, gg.Trainer(model).snapshot().to("cpu")


def test_a_model_that_does_not_fit_stays_on_the_cpu(gpu):
    gpu.refuses = lambda size, what: True
    with pytest.warns(UserWarning, match=r"to the CPU\. The model's state needs .* on vulkan:\d"):
        assert mlp(backend="auto").backend == "cpu"
    with pytest.raises(MemoryError):
        mlp(backend="vulkan")


@pytest.mark.parametrize("options", [{}, {"backend": "auto"}])
@pytest.mark.parametrize("where", ["fit", "validation"])
def test_a_batch_that_does_not_fit_moves_training_to_the_cpu(where, options, gpu):
    model, twin = twins(**options)
    x, y = normal(40_000, 6), normal(40_000, 3)
    for one in (model, twin):
        one.fit(X, Y, verbose=0)
    gpu.refuses = lambda size, what: size > 900_000
    large = {"batch_size": len(x)} if where == "fit" else {"validation_data": (x, y), "validation_batch_size": len(x)}
    data = (x, y) if where == "fit" else (X, Y)
    with pytest.warns(UserWarning, match="moves .* to the CPU") as caught:
        model.fit(*data, epochs=2, verbose=0, **large)
    twin.fit(*data, epochs=2, verbose=0, **large)
    assert (len(caught), model.backend) == (1, "cpu")
    assert {device_of(x) for x in [*model.weights, *model.optimizer.variables]} == {devices.CPU}
    assert_close(state_of(model)[:2], state_of(twin)[:2], 1e-4)
    assert model.to("auto").backend != "cpu"


def test_an_optimizer_that_does_not_fit_moves_the_whole_step(gpu, monkeypatch):
    model, twin = twins()

    def slots_are_made(*args):
        gpu.refuses = lambda size, what: True
        return real(*args)

    real = updates._step
    monkeypatch.setattr(updates, "_step", slots_are_made)
    with pytest.warns(UserWarning, match="to the CPU"):
        losses = model.fit(X, Y, 5, verbose=0).history["loss"]
    assert_close(losses, twin.fit(X, Y, 5, verbose=0).history["loss"])
    assert_close(model.get_weights(), twin.get_weights())


def test_a_stream_keeps_its_state_when_it_moves(gpu):
    model, x = gg.Sequential([gg.Input((None, 3)), L.GRU(4, return_sequences=True)]), normal(1, 5, 3)
    expected, stream = model.predict(x), model.stream()
    first = stream.feed(x[:, :2])
    gpu.refuses = lambda size, what: True
    with pytest.warns(UserWarning, match="to the CPU"):
        assert_close(np.concatenate([first, stream.feed(x[:, 2:])], 1), expected)


@pytest.mark.filterwarnings("error")
def test_a_batch_that_fits_nowhere_leaves_the_model_where_it_is(gpu):
    gpu.refuses = lambda size, what: size > 1e9
    model = gg.Sequential([gg.Input((1,)), L.RepeatVector(10**6), L.Dense(10**5), L.GlobalMaxPooling1D()])
    with pytest.raises(MemoryError):
        model.predict(np.ones((4, 1)))
    assert model.backend != "cpu"
