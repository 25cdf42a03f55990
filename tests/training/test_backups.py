"""BackupAndRestore: a run that is stopped or killed, and called again, ends as an undisturbed one."""

import contextlib
import functools
import signal

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import callbacks as C
from ggnet import layers as L
from tests.helpers import assert_same, mlp, normal, python, state_of
from tests.training.test_resuming import EPOCHS, STEPS, X, Y, at, fail


def new_model(seed):
    gg.utils.set_random_seed(seed)
    optimizer = gg.optimizers.Adam(0.05, gradient_accumulation_steps=2)
    return mlp(L.BatchNormalization(), L.Dropout(0.3), optimizer=optimizer, metrics=["r2_score"])


def run(model, *more):
    """The first epoch stays the best, so the end depends on counts and weights that the callbacks kept."""
    callbacks = [
        C.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=1e9),
        C.EarlyStopping(min_delta=1e9, patience=9, restore_best_weights=True),
    ]
    history = model.fit(X, Y, 4, EPOCHS, 0, [*more, *callbacks], validation_data=(X, Y))
    return history.history, [state_of(model), np.array(float(model.optimizer.learning_rate))]


@functools.cache
def undisturbed():
    return run(new_model(0))


def assert_ends_as_undisturbed(model, first, *more):
    (history, state), (logs, expected) = run(model, *more), undisturbed()
    assert_same(state, expected)
    assert history == {name: values[first:] for name, values in logs.items()}


def stopped(step, backup):
    model = new_model(0)
    with pytest.raises(RuntimeError, match="stopped"):
        run(model, backup, at("on_train_batch_end", step, fail))
    return model


@pytest.mark.parametrize("frequency", ["epoch", 1, 2])
def test_a_stop_at_every_step(frequency, tmp_path):
    for step in range(STEPS + 1, STEPS * EPOCHS + 1):
        backup = C.BackupAndRestore(tmp_path / "new" / "folder", frequency)
        model = stopped(step, backup)
        saved = step - 1 if frequency == "epoch" else step - step % frequency - 1
        # In the same model, or in one whose seed is not the same.
        assert_ends_as_undisturbed(model if step % 2 else new_model(1), saved // STEPS, backup)
        assert not (tmp_path / "new" / "folder").exists()


@pytest.mark.slow
def test_a_process_that_is_killed(tmp_path):
    code = """
        import os, signal
        from tests.training.test_backups import *
        kill = at("on_train_batch_end", 8, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        run(new_model(0), C.BackupAndRestore(sys.argv[1], 7), kill)
    """
    assert python(code, tmp_path, check=False).returncode == -signal.SIGKILL
    for name in ("notes.txt", ".latest.gguf.0123abcd.tmp"):
        (tmp_path / name).touch()
    assert_ends_as_undisturbed(new_model(1), 2, C.BackupAndRestore(tmp_path, 7))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_backup_before_stands_in_for_a_damaged_one(tmp_path):
    for is_double in (False, True):
        backup = C.BackupAndRestore(folder := tmp_path / str(is_double), double_checkpoint=is_double)
        stopped(7, backup)
        (folder / "latest.gguf").write_bytes((folder / "latest.gguf").read_bytes()[:-40])
        with pytest.warns(match="before it") if is_double else pytest.raises(gg.errors.FileFormatError, match="afresh"):
            assert_ends_as_undisturbed(new_model(1), 1, backup)


def test_a_backup_that_is_kept_lets_a_finished_run_go_further(tmp_path):
    def fit(seed, epochs, *callbacks):
        history = (model := new_model(seed)).fit(X, Y, 4, epochs, 0, callbacks)
        return history.epoch, state_of(model)

    backup = C.BackupAndRestore(tmp_path, delete_checkpoint=False)
    runs = [fit(seed, epochs, backup) for seed, epochs in enumerate([2, 2, 3])]
    assert [epochs for epochs, _ in runs] == [[0, 1], [], [2]]
    assert_same([runs[1][1], runs[2][1]], [runs[0][1], fit(0, 3)[1]])
    (other := new_model(5)).load_weights(tmp_path / "latest.gguf")
    assert_same(other.get_weights(), runs[2][1][0])


def test_another_model_is_refused_and_loses_nothing(tmp_path):
    stopped(4, C.BackupAndRestore(tmp_path))
    for model in (mlp(), mlp(L.BatchNormalization(), optimizer="sgd")):
        before = model.get_weights()
        with pytest.raises(ValueError, match="backup_dir` of its own"):
            run(model, C.BackupAndRestore(tmp_path))
        assert_same(model.get_weights(), before)
    assert_ends_as_undisturbed(new_model(1), 1, C.BackupAndRestore(tmp_path))


def test_a_folder_that_cannot_be_made_raises_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gg.errors.FileAccessError):
        run(model := new_model(0), C.BackupAndRestore(tmp_path / "file" / "backup"))
    assert model.optimizer.iterations == 0


class Own(gg.Model):
    """It takes an argument that no file could hold, and keeps an optimizer, a metric and a seed of its own."""

    def __init__(self, unsaveable):
        super().__init__()
        self.dense, self.seeds, self.tracker = L.Dense(3), gg.random.SeedGenerator(), gg.metrics.Mean("loss")
        self.second = gg.optimizers.Adam(gg.optimizers.schedules.CosineDecay(0.1, 20))

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        with gg.GradientTape() as tape:
            loss = gg.ops.mean((self(data[0] + gg.random.normal(data[0].shape, seed=self.seeds)) - data[1]) ** 2)
        self.second.apply_gradients(zip(tape.gradient(loss, self.weights), self.weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def own_step():
    (model := Own(object())).compile()
    return model, {"x": X, "y": Y}


def on_a_frame():
    (model := gg.Sequential([L.Dense(4, "tanh"), L.Dense(1)])).compile("adam", "mse")
    return model, {"x": "d ~ .", "data": pd.DataFrame(normal(15, 4), columns=list("abcd")), "validation_split": 0.2}


@pytest.mark.parametrize("make", [own_step, on_a_frame])
def test_models_that_the_first_batch_builds(make, backend, tmp_path):
    def fit(seed, *callbacks):
        gg.utils.set_random_seed(seed)
        model, data = make()
        with contextlib.suppress(RuntimeError):
            model.to(backend).fit(**data, batch_size=4, epochs=3, verbose=0, callbacks=callbacks)
        return model.get_weights(), np.array(model.history.history["loss"][-1])

    fit(0, C.BackupAndRestore(tmp_path, 7), at("on_train_batch_end", 8, fail))
    assert_same(fit(1, C.BackupAndRestore(tmp_path, 7)), fit(0))


@pytest.mark.slow
def test_under_mpi_one_rank_writes_and_all_go_on(tmp_path):
    from tests.training.test_mpi import script

    code = """
        from tests.training.test_backups import *
        from tests.training.test_resuming import STOPS

        def fit(seed, y, *callbacks):
            history = (model := new_model(seed)).fit(X, y, 4, 3, 0, callbacks, distribute="mpi")
            return history, state_of(model)

        backup = C.BackupAndRestore("backup", 2, delete_checkpoint=False)
        fit(0, Y, backup, C.TensorBoard("logs"), at("on_train_batch_end", 5, STOPS["flag"]))
        history, state = fit(1, Y, C.BackupAndRestore("backup"))
        assert history.epoch == [1, 2]
        assert_same(state, fit(0, Y)[1])
        assert np.isnan(fit(0, Y * 1e30, C.TerminateOnNaN())[0].history["loss"]).tolist() == [True]
    """
    done = script(2, tmp_path, code)
    assert done.stdout.count("terminating") == len([*tmp_path.glob("logs/train/*")]) == 1
    assert not (tmp_path / "backup").exists()
