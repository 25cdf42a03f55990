import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import ggnet as gg
from ggnet import cli
from ggnet import layers as L
from ggnet.backend import portable
from ggnet.diagnostics import architectures, cases, steps
from ggnet.diagnostics.worker import STEPS, run_step
from ggnet.formats.gguf import model_file
from ggnet.graph import primitives
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.structure import walk
from ggnet.networks.runtime import runtime_of
from ggnet.optimizers import rules
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.quant import quantizing
from tests.export.programs import CC, STRICT
from tests.fuzz.arguments import MORE_AUGMENTATIONS
from tests.helpers import assert_same, classifier, integers, mlp, normal, state_of
from tests.layers.cases import DRAWN

#: Of a model with no time axis, on the CPU.
USUAL = ["PASS"] * 7 + ["SKIP", "SKIP", "PASS", "PASS"]


@pytest.fixture
def ggnet(capsys):
    """The command's exit code, output and errors."""
    return lambda *arguments: (cli.main(list(map(str, arguments))), *capsys.readouterr())


@pytest.mark.slow
def test_all_steps_pass_on_the_cpu_and_leave_nothing_behind(tmp_path):
    places = dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), str(tmp_path)) | {"CC": shlex.join([*CC, *STRICT])}
    command = [sys.executable, "-m", "ggnet", "diagnose", "--backend", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | places, cwd=tmp_path)
    *lines, summary = done.stdout.splitlines()
    names, order = architectures.ARCHITECTURES, "fit load trainer freeze resume gradient quantize vulkan stream c onnx"
    skips = {(name, "vulkan") for name in names} | {(x, "stream") for x in names if x not in architectures.STREAMING}
    skips.add(("dnn", "quantize"))
    expected = [["SKIP" if (x, step) in skips else "PASS", x, step] for x in names for step in order.split()]
    assert [line.split()[:3] for line in lines] == expected
    assert (done.returncode, summary) == (
        0,
        f"Summary: {len(lines) - len(skips)} pass, 0 fail, 0 error, {len(skips)} skip",
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_all_steps_pass_on_vulkan(name, vulkan_device, tmp_path):
    """The exports are the same from any device."""
    bench = steps.Bench(architectures.build(name), vulkan_device, tmp_path)
    for step in [*steps.STEPS, *["stream"] * (name in architectures.STREAMING)]:
        expected = "SKIP" if (name, step) == ("dnn", "quantize") else "PASS"
        assert (outcome := run_step(bench, step)).status == expected, (step, outcome)


@pytest.mark.slow
def test_the_worker_reaches_vulkan(vulkan_device):
    table = gg.diagnose(arch="lstm", backend=vulkan_device, require_vulkan=True, verbose=False)
    assert list(table) == ["architecture", "step", "status", "value", "detail"]
    assert set(table["status"]) == {"PASS"}, table.to_string()


def test_the_architectures_cover_every_layer():
    used = {type(layer) for name in architectures.OF_LAYERS for layer in walk(architectures.build(name).model)}
    # Its gradient takes the singular vectors for constants, as Keras's does, so the gradient step would fail.
    assert DRAWN - {cls.__name__ for cls in used} == {"SpectralNormalization", *(x.layer for x in MORE_AUGMENTATIONS)}


@pytest.mark.slow
def test_the_augmentations_that_are_left_out_reach_no_further_op(monkeypatch):
    reached, create = set(), Tensor.__init__

    def recording(self, op, *args, **kwargs):
        reached.add((op.name, kwargs.get("function")))
        create(self, op, *args, **kwargs)

    monkeypatch.setattr(Tensor, "__init__", recording)
    for name in architectures.OF_LAYERS:
        model, x, y, *_ = architectures.build(name)
        gg.Trainer(model).gradients([one[:16] for one in x], y[:16])
    covered = set(reached)
    for record in MORE_AUGMENTATIONS:
        getattr(L, record.layer)(*record.arguments, **record.named)(normal(2, 4, 4, 3), training=True)
    assert reached - covered == set()


def after(module, name, spoil):
    """A fault that lets the real function run, and then spoils its result."""
    real = getattr(module, name)
    return lambda patch: patch.setattr(module, name, lambda *args: spoil(real(*args), *args))


def nudged(model, *_):
    model.weights[-1].assign(model.weights[-1].numpy() + 0.01)
    return model


def forgetful(part):
    def spoil(model, *_):
        runtime_of(model).random.steps *= part != "dropout"
        runtime_of(model).random.epochs *= part != "shuffle"
        if part == "moments":
            optimizer_state(model.optimizer).slots.clear()
        return model

    return after(model_file, "load_model", spoil)


FAULTS = {
    "fit: climbs the gradient": after(rules._Adam, "_step_size", lambda size, *_: -size),
    "fit: never moves": after(rules._Adam, "_step_size", lambda *_: 0.0),
    "load: changes a weight": after(model_file, "load_model", nudged),
    "trainer: the snapshot is the model": lambda patch: patch.setattr(gg.Trainer, "snapshot", lambda self: self.model),
    "trainer: the snapshot is off": after(gg.Trainer, "snapshot", nudged),
    "freeze: is ignored": lambda patch: patch.setattr(
        Variable, "trainable", property(lambda self: self.learned, lambda *_: None)
    ),
    "freeze: takes everything": after(gg.Model, "freeze", lambda model, *_: setattr(model, "trainable", False)),
    **{f"resume: forgets the {part}": forgetful(part) for part in ("moments", "dropout", "shuffle")},
    "gradient: is 5% too large": after(primitives, "activation_gradient", lambda g, *_: g * 1.05),
    "gradient: is missing": after(primitives, "activation_gradient", lambda g, *_: g * 0),
    "quantize: scrambles the blocks": after(quantizing, "quantize_rows", lambda data, *_: np.roll(data, 18)),
    "quantize: multiplies wrongly": after(
        portable.PortableLowering, "_lower_packed_product", lambda y, self, *_: self._map("scale_bias", y, 1.1, 0.0)
    ),
    "vulkan: is less precise": after(
        portable.PortableLowering, "_lower_matmul", lambda y, self, *_: self._map("scale_bias", y, 1.0003, 0.0)
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:All of")
@pytest.mark.parametrize("fault", FAULTS)
def test_each_step_catches_its_fault(fault, monkeypatch, tmp_path, request):
    step = fault.split(":")[0]
    backend = request.getfixturevalue("vulkan_device") if step == "vulkan" else "cpu"
    bench = steps.Bench(architectures.build("dropout"), backend, tmp_path)
    assert steps.STEPS[step](bench).status == "PASS"
    FAULTS[fault](monkeypatch)
    outcome = steps.STEPS[step](bench)
    assert outcome.status == "FAIL"
    assert outcome.value is not None


@pytest.mark.slow
def test_your_own_model_is_checked_and_left_alone(capsys):
    model = classifier(L.BatchNormalization(), L.Dropout(0.2), metrics=["accuracy"])
    x, y = normal(100, 6), integers(3, 100)
    model.fit(x, y, epochs=30, verbose=0)
    before = state_of(model)
    assert gg.diagnose(model, x, y, backend="cpu")["status"].tolist() == USUAL
    assert capsys.readouterr().out.startswith(f"PASS  {model.name} fit")
    assert_same(state_of(model), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "killed by Aborted"), ("hang", "no answer within 6 s"), ("raise", "KeyError")]
)
def test_one_step_that_crashes_or_hangs_does_not_stop_the_rest(fault, message):
    class Trap(L.Layer):
        def call(self, x):
            if not self.trainable:
                print("noise on standard output")
                {"crash": os.abort, "hang": lambda: time.sleep(600)}[fault]()
            return x

    model = gg.Sequential([gg.Input((2,)), gg.Sequential([L.Dense(2), Trap()]), L.Dense(1)])
    table = gg.diagnose(model, normal(32, 2), backend="cpu", timeout=6, verbose=False).set_index("step")
    assert table["status"].tolist() == [*USUAL[:3], "ERROR", *USUAL[4:]]
    assert message in table.loc["freeze", "detail"]


@pytest.mark.slow
def test_the_worker_does_not_wait_on_its_standard_input():
    """On Windows, that would hang whatever else touches it, as the loading of a library does."""

    class Reader(L.Layer):
        def call(self, x):
            assert os.getpid() == parent or os.read(0, 1) == b""
            return x

    parent = os.getpid()
    model = gg.Sequential([gg.Input((2,)), L.Dense(2), Reader()])
    assert set(gg.diagnose(model, backend="cpu", timeout=30, verbose=False)["status"]) == {"PASS", "SKIP"}


@pytest.mark.slow
def test_a_model_file_is_checked_on_made_up_data(tmp_path, ggnet):
    ids, extra = gg.Input((None,)), gg.Input((2,))
    h = [ids >> L.Embedding(9, 4, mask_zero=True) >> L.GRU(3), extra] >> L.Concatenate()
    model = gg.Model([ids, extra], [h >> L.Dense(3, "softmax"), h >> L.Dense(1)])
    model.compile("adam", ["sparse_categorical_crossentropy", "mse"])
    model.save(tmp_path / "m.gguf")
    code, out, _ = ggnet("diagnose", tmp_path / "m.gguf", "--json", "--backend", "cpu")
    assert (code, [row["status"] for row in json.loads(out)]) == (0, ["PASS"] * 7 + ["SKIP"] + ["PASS"] * 3), out


def statuses(model, folder, x=None, y=None):
    bench = steps.Bench(cases.from_user(model, x, y), "cpu", folder)
    outcomes = [run_step(bench, step) for step in STEPS]
    print(*outcomes, sep="\n")
    return [outcome.status for outcome in outcomes]


@pytest.mark.slow
def test_a_fit_s_file_is_checked_on_made_up_columns(tmp_path, ggnet):
    frame = gg.datasets.penguins()
    frame["day"] = np.datetime64("2020-01-01") + np.arange(len(frame))
    gg.dnn("species ~ .", frame, hidden=4, epochs=1, seed=0, verbose=0).save(tmp_path / "fit.gguf", data=False)
    code, out, _ = ggnet("diagnose", tmp_path / "fit.gguf", "--json", "--backend", "cpu")
    assert (code, [row["status"] for row in json.loads(out)]) == (0, USUAL), out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_model_with_a_formula_is_checked_on_made_up_columns(tmp_path):
    model = gg.Sequential([L.Dense(4, "tanh"), L.Dense(1)])
    model.compile("adam", "mse")
    model.fit("body_mass_g ~ log(bill_length_mm) + flipper_length_mm * sex + C(year)", data=gg.datasets.penguins())
    assert statuses(model, tmp_path) == USUAL


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_file_with_adapters_on_a_quantized_base(tmp_path):
    model = gg.lora(gg.quantize(gg.Sequential([gg.Input((32,)), L.Dense(32, "tanh"), L.Dense(2)]), "q8_0"), 2)
    model.save(tmp_path / "m.gguf")
    assert statuses(gg.load_model(tmp_path / "m.gguf"), tmp_path) == USUAL


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("data", [(), ([["b a", "a", "c b"][n % 3] for n in range(40)], normal(40, 2))])
def test_a_model_that_reads_text_goes_through_the_steps_that_train(data, tmp_path):
    layers = L.TextVectorization(vocabulary=["a", "b"]), L.Embedding(4, 4), L.GlobalAveragePooling1D(), L.Dense(2)
    model = gg.Sequential([gg.Input((1,), dtype="string"), *layers])
    assert statuses(model, tmp_path, *data) == ["PASS"] * 7 + ["SKIP"] * 4


@pytest.mark.slow
def test_the_load_step_sees_a_file_that_reads_its_columns_wrongly(tmp_path, monkeypatch):
    model = gg.dnn("body_mass_g ~ bill_length_mm", gg.datasets.penguins(), hidden=(), verbose=0).model
    bench = steps.Bench(cases.from_user(model, None, None), "cpu", tmp_path)
    assert steps.load(bench).status == "PASS"

    def shifted(design, *_):
        return design and replace(design, scaling=design.scaling._replace(centre=design.scaling.centre + 1))

    after(model_file, "_encoding_in", shifted)(monkeypatch)
    assert steps.load(bench).status == "FAIL"


@pytest.mark.slow
@pytest.mark.parametrize(("option", "status", "code"), [([], "SKIP", 0), (["--require-vulkan"], "ERROR", 1)])
def test_without_vulkan(option, status, code, ggnet, monkeypatch):
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, "/nonexistent")
    found, out, _ = ggnet("diagnose", "--arch", "mlp", *option)
    assert (found, out.splitlines()[7].split()[:3]) == (code, [status, "mlp", "vulkan"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--arch", "lstn"], "Did you mean 'lstm'"), (["none.gguf"], "No such file"), (["--backend", "gpu"], "vulkan:N")],
)
def test_bad_arguments_get_one_line(arguments, message, ggnet):
    code, _, error = ggnet("diagnose", *arguments)
    assert (code, error.count("\n")) == (2, 1)
    assert message in error


@pytest.mark.slow
def test_devices_command(ggnet):
    assert "ggml 0.15.3" in ggnet("devices")[1]
    assert json.loads(ggnet("devices", "--json")[1])[0]["backend"] == "cpu"


def test_nan_is_never_a_pass():
    assert steps.judge(steps.difference([np.array([np.nan])], mlp().get_weights()[-1][:1]), 1, "").status == "FAIL"
