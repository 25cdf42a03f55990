import json
import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.backend import devices, ggml, libraries
from ggnet.backend.gpu import vulkan
from ggnet.backend.gpu.vulkan import Adapter, Survey
from ggnet.backend.memory import Buffer, device_of
from ggnet.networks.runtime import signature_of
from tests.helpers import assert_close, assert_same, mlp, normal, python, state_of

X, Y = normal(20, 6), normal(20, 3, seed=1)
NO_DRIVER = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], "/nonexistent")


def test_to_moves_weights_and_optimizer_state(vulkan_device):
    model = mlp(L.BatchNormalization(), L.Dropout(0.2), optimizer=gg.optimizers.SGD(0.1, 0.9))
    trainer = gg.Trainer(model)
    stays = trainer.snapshot()
    for backend in ("cpu", "vulkan", "cpu", "vulkan:0"):
        before = state_of(model)
        assert model.to(backend).backend.startswith(backend)
        assert {device_of(x).name for x in [*model.weights, *model.optimizer.variables]} == {model.backend}
        assert_same(state_of(model), before)
        assert trainer.step(X, Y) == pytest.approx(gg.Trainer(stays).step(X, Y), rel=1e-5)
    model.compile("adam", "mse")
    assert model.backend == "vulkan:0"


def test_models_on_different_devices_can_share_a_layer(vulkan_device):
    model = mlp(backend=vulkan_device)
    front = gg.Model(model.inputs, model.get_layer("hidden").output)
    assert front.backend == model.backend
    front.to("cpu").predict(X)
    for _ in range(2):
        model.fit(X, Y, verbose=0)
        kernel, bias = model.get_weights()[:2]
        assert_close(front.predict(X), np.tanh(X @ kernel + bias))


def test_a_model_from_vulkan_opens_without_a_device(vulkan_device, tmp_path):
    model = mlp(backend=vulkan_device)
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "m.gguf")
    (tmp_path / "m.pickle").write_bytes(pickle.dumps(model))
    code = """
        import pickle
        models = gg.load_model(sys.argv[1] + "/m.gguf"), pickle.load(open(sys.argv[1] + "/m.pickle", "rb"))
        assert [model.backend for model in models] == ["cpu", "cpu"]
        print([model.predict(normal(20, 6)).tolist() for model in models])
    """
    done = python(code, tmp_path, **NO_DRIVER)
    assert "now runs on the CPU" in done.stderr
    assert_close(np.array(json.loads(done.stdout)), np.array([model.predict(X)] * 2))


@pytest.mark.slow
def test_without_a_device_vulkan_raises_and_says_what_to_install():
    done = python("print(gg.devices().detail.iloc[-1]); mlp(backend='vulkan')", check=False, **NO_DRIVER)
    assert "BackendError" in done.stderr
    assert all("apt install" in text or "make vulkan" in text for text in (done.stdout, done.stderr))


def test_a_cpu_only_build_says_how_to_get_the_other(monkeypatch):
    monkeypatch.setattr(libraries, "library_path", lambda part: None)
    with pytest.raises(errors.BackendError, match=r"built without Vulkan.*pip install"):
        vulkan._adapters()


@pytest.mark.parametrize(
    ("kinds", "backend", "units", "expected"),
    [
        (["software"], "auto", 4000, "cpu"),
        (["software"], "vulkan", 1, 0),
        (["integrated", "software", "discrete"], "auto", 4000, 2),
        (["integrated", "discrete"], "auto", 100, "cpu"),
        (["software", "integrated"], "vulkan", 1, 1),
        (["software", "integrated"], "vulkan:0", 1, 0),
        ([], "auto", 4000, "cpu"),
    ],
)
def test_the_choice_of_device(kinds, backend, units, expected, monkeypatch):
    monkeypatch.setattr(vulkan, "survey", lambda: Survey([Adapter(0, kind, kind) for kind in kinds]))
    monkeypatch.setattr(devices, "_vulkan_device", lambda index: index)
    monkeypatch.setenv("GGNET_TRIAL", "0")
    model = gg.Sequential([gg.Input((100, 30)), L.Dense(units)])
    chosen = devices.choose(backend, signature_of(model).work())
    assert getattr(chosen, "name", chosen) == expected


def test_a_device_that_is_not_there(vulkan_device):
    with pytest.raises(errors.BackendError, match="The Vulkan devices are: vulkan:0"):
        mlp().to("vulkan:99")


@pytest.mark.parametrize("rows", [8, 9, 100])
def test_large_features_keep_float32_precision(rows, vulkan_device):
    x, y = 1e5 + 100 * normal(rows, 40), normal(rows, 3)
    model = gg.Sequential([gg.Input((40,)), L.Dense(33), L.Dense(3)])
    model.compile("sgd", "mse", backend="cpu")
    trainer = gg.Trainer(model, rows)
    expected = trainer.predict(x), trainer.gradients(x, y)
    model.to(vulkan_device)
    assert_close(trainer.predict(x), expected[0])
    assert_close(trainer.gradients(x, y), expected[1])


@pytest.mark.slow
def test_f16_is_opt_in_fixed_once_used_and_silent(vulkan_device):
    code = """
        import os, pytest
        gg.configure(matmul_precision="f16")
        model = gg.Sequential([gg.Input((64,)), L.Dense(64)])
        print(relative(model.to("cpu").predict(normal(32, 64)), model.to("vulkan").predict(normal(32, 64))))
        gg.configure(matmul_precision="f16")
        with pytest.raises(gg.errors.StateError, match="in use"):
            gg.configure(matmul_precision="f32")
        assert not [name for name in os.environ if name.startswith("GGML_VK")]
    """
    done = python(code)
    assert 1e-5 < float(done.stdout) < 1e-2
    assert "ggml" not in done.stderr


def test_a_step_is_one_upload_and_one_small_download(vulkan_device, monkeypatch):
    trainer = gg.Trainer(mlp(L.BatchNormalization(), L.Dropout(0.2), metrics=["mae"], backend=vulkan_device))
    trainer.step(X, Y)
    transfers = []
    for name in ("read", "write"):
        original = getattr(Buffer, name)
        monkeypatch.setattr(
            Buffer, name, lambda *args, name=name, call=original: (transfers.append((name, args[2].size)), call(*args))
        )
    trainer.step(X, Y)
    assert [name for name, _ in transfers] == ["write", "read"]
    # One aligned block for the report, and one for the device's verdict on the step.
    assert transfers[1][1] == 2 * 64


def test_an_unsupported_node_is_refused_before_anything_runs(vulkan_device, monkeypatch):
    monkeypatch.setitem(ggml._SIGNATURES, "custom_4d", "ppillllpipip")
    monkeypatch.setattr(
        ggml, "tanh", lambda context, x: ggml.custom_4d(context, 0, 8, 20, 1, 1, None, 0, None, 1, None), False
    )
    with pytest.raises(errors.BackendError, match=r"cannot run tanh in '.*hidden'"):
        mlp(backend=vulkan_device).predict(X)


def test_too_little_memory_is_a_memory_error_with_the_size(backend):
    model = gg.Sequential([gg.Input((1,)), L.RepeatVector(10**6), L.Dense(10**5), L.GlobalMaxPooling1D()]).to(backend)
    with pytest.raises(MemoryError, match=r"needs [0-9.]+ [GT]B"):
        model.predict(np.ones((4, 1)))


def test_a_buffer_that_the_device_refuses_is_a_memory_error(vulkan_device):
    with pytest.raises(MemoryError, match=r"1\.1 TB"):
        devices.choose(vulkan_device).allocate(1 << 40)


@pytest.mark.slow
def test_models_come_and_go(vulkan_device):
    """The software driver corrupts the heap when buffers that it has bound are freed."""
    python(
        "[mlp(backend='vulkan').fit(normal(9, 6), normal(9, 3), verbose=0) for _ in range(25)]", MALLOC_PERTURB_="165"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("", 0), ("sys.exit(3)", 3), ("raise KeyError", 1)])
def test_the_process_exits_cleanly(ending, code, backend):
    script = f"""
        gg.configure(cpu_kernels={gg.configure()["cpu_kernels"]})
        model, other = mlp(backend={backend!r}), mlp(backend={backend!r})
        trainer = gg.Trainer(other)
        other.cycle = [other, trainer]
        trainer.step(normal(9, 6), normal(9, 3))
        with gg.Trainer(model) as closed:
            snapshot = closed.snapshot()
            closed.close()
        snapshot.predict(normal(9, 6))
        {ending}
    """
    assert python(script, check=False).returncode == code


def test_devices_lists_the_cpu_and_vulkan(vulkan_device):
    table = gg.devices().set_index("backend")
    assert table.loc["vulkan:0", "memory"] > 0
    assert set(table["ggml"]) == {"0.15.3"}
    gg.configure(cpu_kernels=False, threads=1)
    assert gg.devices()["detail"][0] == "threads: 1, kernels: portable"
