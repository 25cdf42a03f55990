"""The steps stream, c and onnx: what they catch, and when they skip."""

import sys
import time

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.diagnostics import architectures, cases, deployment
from ggnet.diagnostics.steps import Bench
from ggnet.diagnostics.worker import STEPS
from ggnet.networks import prediction
from ggnet.streaming.stream import Stream
from tests.helpers import assert_close, normal


def chain(*layers, shape=(6, 2), dtype=None):
    return gg.Sequential([gg.Input(shape, dtype=dtype), *layers])


@pytest.fixture
def outcome(tmp_path):
    def of(step, model, x=None, y=None):
        case = architectures.build(model) if isinstance(model, str) else cases.from_user(model, x, y)
        return STEPS[step](Bench(case, "cpu", tmp_path))

    return of


def in_c(function, fault):
    """The exported `function` runs, and then the statement `fault`. Calls inside the export stay sound."""

    def export(model, folder, name):
        gg.export_c(model, folder, name)
        source, signature = folder / "net.c", f"int net_{function}(net_state *state, const float *input, float *output)"
        source.write_text(
            f"#define net_{function} sound\n{source.read_text()}\n#undef net_{function}\n#include <stdlib.h>\n"
            f"{signature} {{ int status = sound(state, input, output); {fault}; return status; }}\n"
        )

    return lambda patch: patch.setattr(deployment, "export_c", export)


def in_onnx(spoil):
    def export(model, path):
        import onnx

        gg.export_onnx(model, path)
        spoil((file := onnx.load(path)).graph, onnx)
        onnx.save(file, path)

    return lambda patch: patch.setattr(deployment, "export_onnx", export)


def ending_in(kind, *constants, **attributes):
    def spoil(graph, onnx):
        last, name = graph.node[-1], graph.output[0].name
        last.output[0], names = "sound", [f"planted{n}" for n in range(len(constants))]
        graph.initializer.extend(map(onnx.numpy_helper.from_array, constants, names))
        graph.node.append(onnx.helper.make_node(kind, ["sound", *names], [name], **attributes))

    return in_onnx(spoil)


def forgetful_feed(patch, feed=Stream.feed):
    def forgetful(self, chunk):
        outputs = feed(self, chunk)
        self._set(self.position, {})
        return outputs

    patch.setattr(Stream, "feed", forgetful)


def refusing(patch):
    def refuse(*_):
        raise deployment.Unexportable("no form")

    for name in ("export_c", "export_onnx"):
        patch.setattr(deployment, name, refuse)
    patch.setattr(Stream, "__init__", refuse)


def unscaled(patch):
    patch.setattr("ggnet.tabular.in_ops._scaled", lambda blocks, _: ops.concatenate([x for x, _ in blocks], 1))


FAULTS = {
    "stream lstm: forgets its state": forgetful_feed,
    "stream subclass: ignores predict_step": lambda patch: patch.setattr(
        Stream, "_predicted", lambda self, x: vars(self).update(_nesting=None) or prediction.forward(self._model, x)
    ),
    "stream subclass: keeps the last steps back": lambda patch: patch.setattr(
        Stream, "flush", lambda self: np.zeros((16, 0, 3))
    ),
    "c mlp: is a little off": in_c("run", "output[1] += 1e-3f"),
    "c mlp: gives NaN": in_c("run", "output[1] = NAN"),
    "c mlp: rejects good data": in_c("run", "status = NET_BAD_ID"),
    "c lstm: is wrong only frame by frame": in_c("frame", "output[0] += 1e-3f"),
    "c dnn: does not scale its columns": unscaled,
    "onnx mlp: is a little off": ending_in("Mul", np.float32(1.0001)),
    "onnx mlp: is right only for one row": ending_in("CumSum", np.int64(0)),
    "onnx mlp: is right only for a whole batch": ending_in("Add", np.zeros((16, 1), np.float32)),
    "onnx dnn: does not scale its columns": unscaled,
    **{f"{step} lstm: refuses what it should take": refusing for step in deployment.STEPS},
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_step_catches_its_fault(fault, outcome, monkeypatch):
    FAULTS[fault](monkeypatch)
    assert outcome(*fault.split(":")[0].split()).status == "FAIL"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "fault", "message"),
    [
        ("c", in_c("run", "abort()"), "the compiled model: the process was killed"),
        ("c", in_c("run", "undeclared = 1"), "error.*undeclared"),
        ("onnx", ending_in("NoSuchOp"), "NoSuchOp"),
    ],
)
def test_a_broken_export_is_an_error(step, fault, message, outcome, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(Exception, match=message):
        outcome(step, chain(L.Dense(2), shape=(3,)))


@pytest.mark.parametrize("error", [errors.ArgumentError, errors.ShapeError])
@pytest.mark.parametrize("step", deployment.STEPS)
def test_only_a_refusal_is_a_reason_to_skip(step, error, outcome, monkeypatch):
    def broken(*_):
        raise error("planted")

    for name in ("export_c", "export_onnx"):
        monkeypatch.setattr(deployment, name, broken)
    monkeypatch.setattr(Stream, "__init__", broken)
    with pytest.raises(error, match="planted"):
        outcome(step, chain(L.Dense(2)))


def test_a_weight_that_is_not_finite_is_no_reason_to_skip(tmp_path):
    bench = Bench(cases.from_user(chain(L.Dense(2)), None, None), "cpu", tmp_path)
    bench.trained.weights[-1].write(np.float32([0, np.inf]))
    with pytest.raises(FloatingPointError):
        deployment.c(bench)


class Noisy(L.Layer):
    def call(self, x):
        return x + gg.random.normal(x.shape)


def with_text():
    return chain(L.TextVectorization(vocabulary=["a", "b"]), L.Embedding(4, 2), L.GRU(2), shape=(1,), dtype="string")


def strided():
    return chain(L.Conv1D(2, 5, 5, "same"), shape=(None, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "make", "reason"),
    [
        ("stream", lambda: chain(L.Dense(2), shape=(3,)), "no input has a time axis"),
        ("stream", lambda: chain(L.Bidirectional(L.SimpleRNN(2))), "cannot run chunk by chunk"),
        ("stream c", strided, "cannot end after these 32 steps"),
        ("stream c", with_text, "runs on the host"),
        ("onnx", with_text, "no ONNX form"),
        ("stream c onnx", lambda: chain(L.Dense(2), Noisy()), "draws random numbers"),
    ],
)
def test_a_step_that_does_not_apply_says_why(steps, make, reason, outcome):
    for step in steps.split():
        status, value, detail = outcome(step, make())
        assert (status, value) == ("SKIP", None) and reason in detail


@pytest.mark.parametrize(
    ("step", "remove", "reason"),
    [
        ("c", lambda patch: patch.setenv("PATH", "") or patch.delenv("CC", False), "no C compiler"),
        ("c", lambda patch: patch.setenv("CC", "no-such-compiler -O2"), "no C compiler"),
        ("c", lambda patch: patch.setattr(deployment, "MOST_WEIGHTS_IN_C", 5), "6 weights would take too long"),
        ("onnx", lambda patch: patch.setitem(sys.modules, "onnx", None), "pip install onnx"),
        ("onnx", lambda patch: patch.setitem(sys.modules, "onnxruntime", None), "pip install onnxruntime"),
    ],
)
def test_a_step_that_lacks_its_means_says_so(step, remove, reason, outcome, monkeypatch):
    remove(monkeypatch)
    status, _, detail = outcome(step, chain(L.Dense(2)))
    assert status == "SKIP" and reason in detail


def with_state_and_two_outputs():
    x, state = gg.Input((None, 2), name="z"), gg.Input((3,), name="a")
    steps, last = L.SimpleRNN(3, return_sequences=True, return_state=True)(x, initial_state=state)
    return gg.Model({"z": x, "a": state}, {"y": L.Conv1D(2, 3, 2)(steps), "b": last})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "make"),
    [
        ("stream c onnx", with_state_and_two_outputs),
        ("c", lambda: chain(L.Embedding(5, 4), L.TransformerBlock(1, 4, causal=True), shape=(None,))),
        ("fit load onnx", lambda: chain(L.StringLookup(vocabulary=["a", "b"]), L.Embedding(3, 2), dtype="string")),
    ],
)
def test_other_kinds_of_model_pass(steps, make, tmp_path):
    bench = Bench(cases.from_user(make(), None, None), "cpu", tmp_path)
    for step in steps.split():
        assert (found := STEPS[step](bench)).status == "PASS", (step, found)


def test_a_stream_gives_what_predict_step_does():
    class Doubling(gg.Sequential):
        def predict_step(self, x):
            return {"twice": 2 * self(x), "x": x}

    model, x = Doubling([gg.Input((None, 2)), L.Conv1D(3, 2, padding="causal")]), normal(1, 5, 2)
    found = model.stream().feed(x)
    assert list(found) == ["twice", "x"]
    assert_close(found["twice"], 2 * np.asarray(model(x)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_a_compiler_that_hangs_is_stopped_with_its_step(tmp_path, monkeypatch):
    def is_running(pid):
        try:
            with open(f"/proc/{pid}/stat") as file:
                return file.read().split()[2] != "Z"
        except OSError:
            return False

    # It ends the worker, as the time limit would, and stays.
    monkeypatch.setenv("CC", f"sh -c 'echo $$ > {tmp_path}/pid; kill -9 $PPID; exec sleep 600'")
    table = gg.diagnose(arch="mlp", backend="cpu", verbose=False).set_index("step")
    assert table["status"][["c", "onnx"]].tolist() == ["ERROR", "PASS"]
    pid = int((tmp_path / "pid").read_text())
    for _ in range(100):
        time.sleep(0.1 * is_running(pid))
    assert not is_running(pid)
