"""Every kind of model in files, in other processes, on another device, and in memory."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors, ops
from ggnet.backend.program import Program
from ggnet.tracing.function import Cache
from tests.behaviours import kinds
from tests.behaviours.kinds import CUSTOM, FITS, KINDS, ONE_HOT, X, Y, each, inputs, made, predictions, trained
from tests.helpers import assert_close, assert_same, integers, python, state_of

ALL = [*KINDS, *FITS]
IMPORT = """
        import pathlib, pickle
        from tests.behaviours.kinds import *
        folder = pathlib.Path(sys.argv[1])
"""


def in_a_child(code, folder, **options):
    return python(IMPORT + code, folder, timeout=300, **options)


def outcome(kind, model):
    scores = model.scores if kind in FITS else model.evaluate(inputs(kind), Y, verbose=0)
    return predictions(kind, model), np.array(list(dict(scores).values()) if kind in FITS else scores)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a file and a pickle of each kind after two epochs, and those models."""
    folder, models = tmp_path_factory.mktemp("kinds"), {kind: trained(kind) for kind in ALL}
    for kind, model in models.items():
        model.save(folder / f"{kind}.gguf")
    (folder / "all.pickle").write_bytes(pickle.dumps(models))
    return folder, models


@pytest.mark.slow
def test_a_new_process_repeats_loads_and_resumes_exactly(saved):
    code = """
        from tests.behaviours.test_lifetimes import ALL, outcome
        found, seed_all = {}, gg.utils.set_random_seed
        # NumPy's global generator then differs from that of the other process.
        gg.utils.set_random_seed = lambda seed: (seed_all(seed), np.random.seed(123))
        for kind in ALL:
            loaded(kind, folder / f"{kind}.gguf").save(folder / "again.gguf")
            model, repeated = loaded(kind, folder / "again.gguf"), trained(kind)
            found[kind] = [outcome(kind, model), (repeated.model if kind in FITS else repeated).get_weights()]
            if kind not in (*FITS, "loop"):
                fit(kind, model, 4, 2)
                found[kind].append(state_of(model))
        (folder / "found.pickle").write_bytes(pickle.dumps(found))
    """
    folder, models = saved
    in_a_child(code, folder)
    for kind, (result, weights, *states) in pickle.loads((folder / "found.pickle").read_bytes()).items():
        assert_same(result, outcome(kind, models[kind]))
        assert_same(weights, (models[kind].model if kind in FITS else models[kind]).get_weights())
        if states:
            assert_same(states, [state_of(trained(kind, 4))])


def test_a_loop_by_hand_resumes_exactly(tmp_path):
    """Without dropout, whose place in the run belongs to the function and not to the model."""
    schedule = gg.optimizers.schedules.ExponentialDecay(0.01, 2, 0.5)
    kinds.fit("loop", model := made("loop", optimizer=gg.optimizers.Adam(schedule)), 2)
    model.save(tmp_path / "m.gguf")
    for one in (model, twin := kinds.loaded("loop", tmp_path / "m.gguf")):
        kinds.fit("loop", one, 4, 2)
    assert_same(state_of(twin), state_of(model))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_threads_a_fork_and_an_exit_with_all_still_alive(saved):
    code = """
        import os, signal
        from concurrent.futures import ThreadPoolExecutor
        gg.configure(threads=2)
        sys.setswitchinterval(1e-5)
        models = pickle.loads((folder / "all.pickle").read_bytes())

        def everything(_=None):
            return [predictions(*pair) for pair in models.items()]

        with ThreadPoolExecutor(8) as pool:
            threaded = list(pool.map(everything, range(8)))
        assert_same(threaded, [serial := everything()] * 8)
        for new, count in (Subclass("noisy"), 10), (OwnStep("recurrent"), 12), (gg.Sequential(BODIES["plain"]()), 4):
            with ThreadPoolExecutor(8) as pool:
                threaded = list(pool.map(new.predict, [X] * 8))
            assert_same(threaded, [new.predict(X)] * 8)
            assert len(new.weights) == count
        if not (child := os.fork()):
            signal.alarm(100)
            assert_close(everything(), serial)
            fit("gan", models["gan"]), fit("loop", models["loop"])
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        cycle = [gg.Trainer(models["gan"]), *models.values()]
        cycle.append(cycle)
        raise LookupError("the end")
    """
    done = in_a_child(code, saved[0], check=False)
    assert (done.returncode, done.stdout) == (1, "0\n"), done.stderr
    assert done.stderr.endswith("LookupError: the end\n")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL)
def test_a_save_that_fails_midway_leaves_the_earlier_file(kind, saved):
    resource = pytest.importorskip("resource")
    path, limits = saved[0] / f"{kind}.gguf", resource.getrlimit(resource.RLIMIT_FSIZE)
    earlier, files = path.read_bytes(), set(saved[0].iterdir())
    with pytest.raises(errors.FileAccessError):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
            saved[1][kind].save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), set(saved[0].iterdir())) == (earlier, files)


def quartic(y_true, y_pred):
    return ops.mean((y_true - y_pred) ** 4, -1)


@each(but=["keras", "loop"])
def test_without_its_custom_loss_a_loaded_model_predicts_and_names_what_training_needs(kind, tmp_path):
    (model := made(kind, loss=quartic)).save(tmp_path / "m.gguf")
    partial = gg.load_model(tmp_path / "m.gguf", CUSTOM)
    assert_same(partial.predict(inputs(kind)[:2]), model.predict(inputs(kind)[:2]))
    with pytest.raises(errors.StateError, match="quartic"):
        partial.fit(inputs(kind), ONE_HOT)


@each("subclass", "step", "text", "qlora", "pretrained", "loop", "glm")
def test_programs_do_not_pile_up_and_go_with_their_model(kind, monkeypatch):
    def noted(self, *args, **kwargs):
        start(self, *args, **kwargs)
        programs.add(self)

    programs, start, counts = weakref.WeakSet(), Program.__init__, []
    monkeypatch.setattr(Program, "__init__", noted)
    monkeypatch.setattr(Cache, "MOST_FUNCTIONS", 2)
    model, x = (kinds.fitted(kind).model, kinds.table()) if kind in FITS else (made(kind), inputs(kind))
    for rows in range(1, 5):
        model.predict(x[:rows])
        counts.append(len(programs))
    assert counts[1] == counts[-1] > 0
    weights = [weakref.ref(one.weights[0]) for one in (model, pickle.loads(pickle.dumps(model)))]
    del model
    gc.collect(1)
    assert (len(programs), [weight() for weight in weights]) == (0, [None, None])


def test_what_was_saved_on_vulkan_opens_without_a_device(vulkan_device, saved, tmp_path):
    code = """
        for kind, twin in pickle.loads((folder / "all.pickle").read_bytes()).items():
            for model in (twin, loaded(kind, folder / f"{kind}.gguf")):
                assert (model.model if kind in FITS else model).backend == "cpu"
                assert_same(predictions(kind, model), np.load(folder / f"{kind}.npy"))
            print(kind)
    """
    models = pickle.loads((saved[0] / "all.pickle").read_bytes())
    for kind, model in models.items():
        np.save(tmp_path / f"{kind}.npy", predictions(kind, saved[1][kind]))
        assert (model.model if kind in FITS else model).to(vulkan_device).backend.startswith("vulkan")
        model.save(tmp_path / f"{kind}.gguf")
    (tmp_path / "all.pickle").write_bytes(pickle.dumps(models))
    no_driver = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], "/nonexistent")
    assert in_a_child(code, tmp_path, **no_driver).stdout.split() == ALL


@each("subclass", "gan", "lora", "qlora", "keras", "loop")
def test_vulkan_takes_large_features_at_batches_of_8_and_9_as_the_cpu_does(kind, vulkan_device):
    found, x = [], 1e5 + 1e3 * X
    for backend in ("cpu", vulkan_device):
        model = made(kind, backend=backend, optimizer=gg.optimizers.SGD(1e-12), loss="mse")
        model.get_layer("first").activation = None
        found.append([[model.predict(x[:rows]), model.train_on_batch(x[:rows], ONE_HOT[:rows])] for rows in (8, 9)])
    for ours, expected in zip(*(np.array(side, object).ravel() for side in found), strict=True):
        # Only the CPU rounds the inputs of a quantized product.
        assert_close(ours, expected, 0.03 if kind == "qlora" else 1e-5)


@each("subclass", "step", "text", "lora", "loop")
def test_two_lstms_train_over_a_thousand_steps(kind):
    model, x = made(kind, "long"), inputs(kind, 1 + integers(7, 2, 1000), "long")
    assert model.train_on_batch(x, Y[:2]) > model.train_on_batch(x, Y[:2])


def test_vulkan_trains_two_lstms_under_an_own_step_as_the_cpu_does(vulkan_device):
    """Over 100 steps, since a software driver takes half a minute for 1,000."""
    models, x = [made("step", "long", backend=x) for x in (vulkan_device, "cpu")], 1 + integers(7, 2, 100)
    assert_close(*([model.train_on_batch(x, Y[:2]), model.get_weights()] for model in models))
