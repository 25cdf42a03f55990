"""Training under a real `mpiexec`, against one process."""

import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import ggnet as gg
from ggnet.backend import devices
from ggnet.backend.gpu import vulkan
from ggnet.backend.process import Process
from ggnet.base import machine
from ggnet.distributed import agreement, group, growth
from ggnet.tabular.routing import Given
from ggnet.training import examples, shards
from tests.helpers import ROOT, assert_close, assert_same, mlp, normal, python, state_of
from tests.layers import cases
from tests.training import scenarios
from tests.training.scenarios import X, Y

pytestmark = pytest.mark.slow


PRELUDE = """
import os, pickle, signal, sys, time, warnings, numpy as np, pytest, ggnet as gg
from ggnet import layers as L, ops
from tests.helpers import *
from tests.training.scenarios import X, Y, fitted, rank, sgd
gg.utils.set_random_seed(0)
"""


def launch(ranks, folder, *arguments, check=True, timeout=240):
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert launcher, "There is no mpiexec: pip install mpich."
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment | {"PYTHONPATH": str(ROOT)}, **pipes) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # Unlike a kill, this lets the launcher end its ranks.
            job.terminate()
            pytest.fail(f"The job hangs: {job.communicate(timeout=30)}")
    assert (job.returncode == 0) == check, out + err
    return SimpleNamespace(stdout=out, stderr=err)


def script(ranks, folder, code, *arguments, **options):
    return launch(ranks, folder, "-c", PRELUDE + textwrap.dedent(code), *arguments, **options)


def results(ranks, folder, *names):
    launch(ranks, folder, "-m", "tests.training.scenarios", *names)
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(ranks)]


@pytest.fixture(scope="module", params=[2, 3])
def by_rank(request, tmp_path_factory):
    return results(request.param, tmp_path_factory.mktemp("ranks"), *scenarios.ALL)


def assert_as_in_one_process(name, by_rank):
    expected = scenarios.run(name)
    assert list(by_rank[0][name]) == list(expected)
    for key, value in expected.items():
        assert_close(by_rank[0][name][key], value, 1e-5)
    for other in by_rank[1:]:
        assert_same(other[name], by_rank[0][name])


@pytest.mark.parametrize("name", scenarios.ALL)
def test_ranks_end_as_one_process_does(by_rank, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_as_in_one_process(name, by_rank)


def test_a_rank_on_vulkan_trains_with_one_on_the_cpu(vulkan_device, tmp_path):
    by_rank, expected = results(2, tmp_path, "on_vulkan"), scenarios.run("on_vulkan")
    for own in by_rank:
        for key, value in expected.items():
            assert_close(own["on_vulkan"][key], value, 1e-5)


def test_batch_statistics_are_averaged_and_rank_0_alone_prints_and_writes(tmp_path):
    code = """
        cores = gg.configure()["threads"]
        os.mkdir(f"rank{rank()}")
        os.chdir(f"rank{rank()}")
        model = gg.Sequential([gg.Input((6,)), L.BatchNormalization(momentum=0.5), L.Dense(3)])
        model.compile(sgd(), "mse")
        callbacks = [
            gg.callbacks.ModelCheckpoint("last.gguf", verbose=1),
            gg.callbacks.CSVLogger("log.csv"),
            gg.callbacks.LearningRateScheduler(lambda epoch: 0.1, verbose=1),
        ]
        model.fit(X[:8], Y[:8], 8, shuffle=False, callbacks=callbacks, distribute="mpi")
        statistics = model.get_weights()[2:4]
        gg.Trainer(model, distribute="mpi").evaluate(X, Y, verbose=2)
        model.fit(X, Y, 11, 2, verbose=0, distribute="mpi")
        threads = [cores, gg.configure()["threads"], gg.configure(threads=5)["threads"]]
        with open(f"../rank{rank()}.pickle", "wb") as file:
            pickle.dump((statistics, state_of(model), threads), file)
    """
    lines = script(3, tmp_path, code).stdout.splitlines()
    assert [line.split()[:3] for line in lines] == [
        ["Epoch", "1:", "the"],
        ["Epoch", "1/1", "-"],
        ["Epoch", "1:", "saved"],
        ["evaluate", "-", "1"],
    ]
    assert sorted(str(x.relative_to(tmp_path)) for x in tmp_path.glob("*/*")) == ["rank0/last.gguf", "rank0/log.csv"]
    by_rank = [pickle.loads((tmp_path / f"rank{rank}.pickle").read_bytes()) for rank in range(3)]
    variance = sum(len(part) / 8 * part.var(0) for part in (X[:3], X[3:6], X[6:8]))
    for statistics, state, (cores, *threads) in by_rank:
        assert_close(statistics, [X[:8].mean(0) / 2, (1 + variance) / 2])
        assert_same(state, by_rank[0][1])
        assert threads == [max(1, cores // 3), 5]


@pytest.mark.parametrize("save_freq", ["'epoch'", 2])
def test_a_restart_after_a_rank_was_killed_is_exact(save_freq, tmp_path):
    code = f"""
        model, path = mlp(L.Dropout(0.2), L.BatchNormalization(), metrics=["mae"]), sys.argv[1]
        first = 0
        if os.path.exists(path):
            model = gg.load_model(path)
            first = model.history.next_epoch

        def kill(step, logs):
            if "kill" in sys.argv and rank() == 1 and model.optimizer.iterations == 13:
                os.kill(os.getpid(), signal.SIGKILL)

        def train(model, path, first):
            callbacks = [
                gg.callbacks.ModelCheckpoint(path, save_freq={save_freq}),
                gg.callbacks.LambdaCallback(on_train_batch_end=kill),
            ]
            model.fit(X, Y, 5, 4, 0, callbacks, initial_epoch=first, distribute="mpi")
            if not rank():
                model.save(f"final-{{path}}")

        train(model, path, first)
        gg.utils.set_random_seed(0)
        train(mlp(L.Dropout(0.2), L.BatchNormalization(), metrics=["mae"]), "undisturbed.gguf", 0)
    """
    script(2, tmp_path, code, "last.gguf", "kill", check=False)
    assert [path.name for path in tmp_path.iterdir()] == ["last.gguf"]
    assert gg.load_model(tmp_path / "last.gguf").optimizer.iterations == (12 if save_freq == 2 else 10)
    script(2, tmp_path, code, "last.gguf")
    resumed, undisturbed = (gg.load_model(tmp_path / f"final-{name}.gguf") for name in ("last", "undisturbed"))
    assert resumed.optimizer.iterations == 20
    assert_same(state_of(resumed), state_of(undisturbed))
    assert resumed.history.history == {name: values[2:] for name, values in undisturbed.history.history.items()}


def test_every_rank_raises_the_cause_and_the_job_can_go_on(tmp_path):
    code = """
        errors, odd = gg.errors, rank() == 1

        def refused(kind, message, model=None, data=(X, Y), **options):
            with pytest.raises(kind, match=message):
                fitted(model or mlp(), "mpi", *data, **options)

        def fail(*arguments):
            if odd:
                raise KeyError("the cause")

        own = KeyError if odd else errors.StateError
        for event in ("on_train_begin", "on_train_batch_end", "on_epoch_end", "on_train_end"):
            message = "the cause" if odd else "Rank 1 failed with KeyError: 'the cause'"
            refused(own, message, callbacks=[gg.callbacks.LambdaCallback(**{event: fail})])

        def source():
            yield X, Y
            fail()
            yield X, Y

        refused(own, "the cause", data=[source], batch_size=None)
        refused(errors.StateError, "out of step", data=[lambda: [(X, Y)] * (2 + odd)], batch_size=None)
        refused(errors.FileAccessError, "Cannot write", callbacks=[gg.callbacks.CSVLogger("nowhere/log.csv")])
        refused(errors.DataError, "row 4 has nan", data=(np.where(odd & (np.arange(23)[:, None] == 4), np.nan, X), Y))
        tokens = gg.Sequential([gg.Input((1,)), L.Rescaling(2), L.Embedding(45 - 2, 3), L.Flatten()])
        tokens.compile("sgd", "mse")
        refused(errors.DataError, "row 22 has 44", tokens, (np.arange(23), Y), batch_size=23, shuffle=False)

        wrong = errors.ArgumentError
        refused(wrong, "layer 2 .*units=4.* on rank 0, but .*units=5.* on rank 1", mlp(L.Dense(4 + odd)))
        refused(wrong, "relu.* on rank 0, but .*tanh", mlp(L.Activation("tanh" if odd else "relu")))
        refused(wrong, "number of layers", mlp(*[L.Identity()] * odd))
        refused(wrong, "trainable=False", mlp().freeze("head") if odd else mlp())
        refused(wrong, "optimizer is Adam.* but SGD", mlp(optimizer="sgd" if odd else "adam"))
        refused(wrong, "loss of output 0", mlp(loss="mae" if odd else "mse"))
        refused(wrong, "`epochs` is 2 on rank 0, but 3 on rank 1", epochs=2 + odd)
        refused(errors.DataError, r"\\(23, 6\\).* on rank 0, but .*\\(22, 6\\)", data=(X[odd:], Y[odd:]))
        refused(errors.DataError, "other values on rank 1", data=(X[::-1] if odd else X, Y))
        refused(errors.ShapeError, r"\\(11, 2\\)", data=(X, Y[:, :2]))
        refused(errors.StateError, "fixed number of rows", mlp(loss=lambda y, p: ops.reshape(p - y, (11, 3))))
        refused(errors.StateError, "loops over them", mlp(loss=lambda y, p: ops.stack(ops.unstack(p - y))))

        trainer = gg.Trainer(mlp(), distribute="mpi")
        trainer.step(X, Y)
        with pytest.raises(errors.StateError, match="rank 0 trains on 23 rows .* rank 1 trains on 22 rows"):
            trainer.step(X[odd:], Y[odd:])
        trainer.learning_rate = 1 + odd
        with pytest.raises(errors.StateError, match=r"rates \\[1.0.* rates \\[2.0"):
            trainer.step(X, Y)
        assert trainer.steps == 1

        def spread(y_true, y_pred):
            return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))

        with warnings.catch_warnings(record=True) as caught:
            steps = fitted(mlp(loss=spread), "mpi", X, Y)["steps"]
        assert any("The loss 'spread' is neither" in str(one.message) for one in caught) == (not rank())
        os.write(1, b"%d " % steps)
    """
    assert script(3, tmp_path, code).stdout.split() == ["6"] * 3


ENDINGS = {
    "an error in a callback": ("fitted(mlp(), 'mpi', X, Y, callbacks=[failing])", "Rank 1 failed with KeyError"),
    "an error between steps": ("trainer = start(); fail(); trainer.step(X, Y)", "Rank 1 failed with KeyError"),
    "an error before MPI starts": ("fail(); start()", "KeyError: 'the cause'"),
    "an error before ggnet uses MPI": ("rank(); fail(); start()", "KeyError: 'the cause'"),
    "an early exit": ("trainer = start(); odd and sys.exit(0); trainer.step(X, Y)", "but rank 1 is exiting"),
    "others that do not answer": ("start(); group._PATIENCE_SECONDS = 1; fail(); time.sleep(600)", "do not answer"),
    "Ctrl-C while it waits": (
        "trainer = start(); odd or time.sleep(600); signal.signal(signal.SIGALRM, signal.default_int_handler); "
        "signal.alarm(2); trainer.step(X, Y)",
        "KeyboardInterrupt",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_one_rank_ends_the_job_with_the_cause(ending, tmp_path):
    code = f"""
        from ggnet.distributed import group
        odd = os.environ["PMI_RANK"] == "1"

        def fail(*arguments):
            if odd:
                raise KeyError("the cause")

        def start():
            return gg.Trainer(mlp(), distribute="mpi")

        failing = gg.callbacks.LambdaCallback(on_epoch_end=fail)
        {ENDINGS[ending][0]}
    """
    assert ENDINGS[ending][1] in script(2, tmp_path, code, check=False, timeout=120).stderr


def test_without_a_launcher_one_rank_trains_alone_and_mpi_loads_only_then():
    code = """
        from tests.training import scenarios
        alone = scenarios.run("heads_with_different_masks")
        assert not any(name.startswith("mpi4py") for name in sys.modules)
        print(relative(scenarios.run("heads_with_different_masks", "mpi"), alone))
    """
    assert float(python(code, timeout=120).stdout) < 1e-6


def test_what_is_missing_or_unknown_is_named(monkeypatch):
    # The docs' code may have joined MPI in this process, and then nothing would look for it again.
    group.join.cache_clear()
    for call in (lambda **options: mlp().fit(X, Y, **options), lambda **options: gg.Trainer(mlp(), **options)):
        with pytest.raises(gg.errors.ArgumentError, match=r"`distribute` must be .*mpi.*horovod"):
            call(distribute="horovod")
        monkeypatch.setitem(sys.modules, "mpi4py", None)
        with pytest.raises(gg.errors.MissingExtraError, match="pip install mpi4py"):
            call(distribute="mpi")
    lonely = SimpleNamespace(
        Is_initialized=lambda: True,
        Is_finalized=bool,
        COMM_WORLD=SimpleNamespace(size=1),
        Get_library_version=lambda: "MPICH 5",
    )
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=lonely))
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(gg.errors.BackendError, match=r"started 4 ranks.*MPICH 5"):
        gg.Trainer(mlp(), distribute="mpi")


def test_ranks_on_a_host_divide_its_cores_and_its_quota(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(machine, "allowed_cores", lambda: set(range(16)))
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    # All on the same cores; pinned apart by the launcher; more ranks than cores.
    assert [machine.usable_cores(*counts) for counts in ((4, 4), (4, 1), (32, 32))] == [4, 16, 1]
    (tmp_path / "cpu.max").write_text("800000 100000")
    assert [machine.usable_cores(*counts) for counts in ((4, 4), (4, 1))] == [2, 2]


def test_ranks_on_a_host_take_its_best_devices_in_turn(monkeypatch):
    adapters = [
        SimpleNamespace(kind=kind, description=kind) for kind in ("integrated", "discrete", "software", "discrete")
    ]
    monkeypatch.setattr(vulkan, "survey", lambda: (adapters, "", None))
    monkeypatch.setattr(devices, "_vulkan_device", lambda index: index)
    monkeypatch.setenv("GGNET_TRIAL", "0")
    for rank, index in enumerate([1, 3, 1]):
        monkeypatch.setattr(Process, "local_rank", rank)
        assert [devices.choose(name, 1e9) for name in ("vulkan", "auto", "vulkan:0")] == [index, index, 0]


def growths(model, x, y):
    few, many = shards._surveys(model, examples.gather(model, Given(x, y)), len(y), True)
    return growth.of_terms(few.terms, many.terms, few.rows, many.rows, few.trace.updates.values())


def test_every_layer_can_be_shared_among_ranks(tmp_path):
    for name, case in cases.ALL.items():
        model, x = case.build(gg), case.inputs()
        model.compile("sgd", "mse")
        y = model.predict(x)
        assert all(one.is_separable for one in growths(model, x, y)), name
        # Other names, seeds and addresses make no difference, and neither does a file.
        twin = case.build(gg)
        twin.compile("sgd", "mse")
        assert agreement.description(twin) == agreement.description(model), name
        twin.save(tmp_path / "m.gguf")
        assert agreement.description(gg.load_model(tmp_path / "m.gguf")) == agreement.description(model), name


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, p: gg.ops.max(p),
        lambda y, p: gg.ops.var(p),
        lambda y, p: gg.ops.sum(p * y) / gg.ops.sum(y),
        lambda y, p: gg.ops.mean(p) + gg.ops.sum(p),
        lambda y, p: gg.ops.mean(p @ gg.ops.transpose(p), -1),
        lambda y, p: gg.ops.square(gg.ops.mean(p)),
        lambda y, p: p[0],
    ],
)
def test_a_loss_that_mixes_rows_is_found_out(loss):
    assert not growths(mlp(loss=loss), X, normal(23, 3))[0].is_separable


def test_the_example_learns_the_digits(tmp_path):
    output = launch(2, tmp_path, ROOT / "examples/distributed_digits.py").stdout
    assert output.count("Epoch") == 15
    assert float(output.split()[-1]) > 0.95
