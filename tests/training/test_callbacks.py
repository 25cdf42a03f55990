import csv

import numpy as np
import pytest

import ggnet as gg
from ggnet import callbacks as C
from ggnet import errors
from ggnet import layers as L
from tests.helpers import assert_same, mlp, normal

X, Y = normal(16, 6), normal(16, 3, seed=1)


class Script(C.Callback):
    """Overwrites the loss with given scores, and keeps each epoch's weights."""

    def __init__(self, *scores):
        self.scores, self.weights = list(scores), []

    def on_epoch_end(self, epoch, logs=None):
        logs["loss"] = self.scores.pop(0)
        self.weights.append(self.model.get_weights())


def run(model, script, callback, **options):
    first = options.get("initial_epoch", 0)
    return model.fit(X, Y, 8, first + len(script.scores), 0, [script, callback], **options)


def test_the_best_weights_come_back_even_without_an_early_stop():
    model, script = mlp(L.BatchNormalization()), Script(np.nan, 4.0, 1.0, -np.inf, 3.0)
    history = run(model, script, C.EarlyStopping("loss", patience=10, restore_best_weights=True))
    assert len(history.epoch) == 5
    assert_same(model.get_weights(), script.weights[2])


def test_the_direction_follows_the_metric():
    model = mlp(metrics=[gg.metrics.R2Score(name="fit")], optimizer=gg.optimizers.SGD(0.05))
    assert len(model.fit(X, Y, 16, 6, 0, [C.EarlyStopping("fit")]).epoch) == 6
    assert len(model.fit(X, Y, 16, 6, 0, [C.EarlyStopping("fit", mode="min")]).epoch) == 2


@pytest.mark.parametrize(
    "make", [C.EarlyStopping, C.ReduceLROnPlateau, lambda name: C.ModelCheckpoint("unused", name, save_best_only=True)]
)
@pytest.mark.parametrize(("name", "message"), [("los", "Did you mean 'loss'"), ("val_loss", "no validation data")])
def test_a_wrong_monitor_raises_before_training(make, name, message):
    model = mlp()
    with pytest.raises(errors.ArgumentError, match=message):
        model.fit(X, Y, callbacks=[make(name)])
    assert model.optimizer.iterations == 0


def test_a_misspelt_monitor_raises_with_an_explicit_mode_too():
    with pytest.raises(errors.ArgumentError, match="not logged"):
        mlp().fit(X, Y, verbose=0, callbacks=[C.EarlyStopping("los", mode="min")])


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_resumed_run_never_replaces_a_better_checkpoint(weights_only, tmp_path):
    path = tmp_path / "new folder" / "best.gguf"

    def checkpoint():
        return C.ModelCheckpoint(path, "loss", save_best_only=True, save_weights_only=weights_only)

    def saved():
        model = mlp()
        model.load_weights(path)
        return model

    first, worse, better = Script(3.0, 1.0, 2.0), Script(5.0, 1.5), Script(1.2, 0.5, 0.7)
    run(mlp(), first, checkpoint())
    run(saved(), worse, checkpoint())
    assert_same(saved().get_weights(), first.weights[1])
    run(mlp(), better, checkpoint(), initial_epoch=3)
    assert_same(saved().get_weights(), better.weights[1])


def test_checkpoints_by_epoch_resume_exactly(tmp_path):
    model = mlp(L.Dropout(0.2))
    model.fit(X, Y, 4, 3, 0, [C.ModelCheckpoint(tmp_path / "e{epoch:02d}.gguf")])
    resumed = gg.load_model(tmp_path / "e01.gguf")
    assert resumed.history.epoch == [0]
    resumed.fit(X, Y, 4, 3, 0, initial_epoch=1)
    assert_same(resumed.get_weights(), model.get_weights())


def test_checkpoints_by_step(tmp_path):
    mlp().fit(X, Y, 4, 2, 0, [C.ModelCheckpoint(tmp_path / "{epoch}-{batch}", save_freq=3)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1-3", "2-2"]


def test_csv_logger_quotes_appends_and_marks_gaps(tmp_path):
    path, name = tmp_path / "log.csv", 'odd;"name"\u00e9'
    model = mlp(metrics=[gg.metrics.MeanAbsoluteError(name)])
    options = {"verbose": 0, "validation_split": 0.5, "validation_freq": 2}
    first = model.fit(X, Y, epochs=2, callbacks=[C.CSVLogger(path, ";")], **options)
    # As a spreadsheet would leave it.
    path.write_text(path.read_text("utf-8").rstrip(), "utf-8-sig")
    model.fit(X, Y, epochs=3, initial_epoch=2, callbacks=[C.CSVLogger(path, ";", append=True)], **options)
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines(), delimiter=";"))
    assert [row["epoch"] for row in rows] == ["0", "1", "2"]
    assert [float(row[name]) for row in rows[:2]] == first.history[name]
    assert [row["val_loss"] == "NA" for row in rows] == [True, False, True]
    with pytest.raises(errors.ArgumentError, match="no column"):
        model.fit(X, Y, callbacks=[C.CSVLogger(path, append=True)])


def test_events_come_in_order_and_can_stop_an_epoch():
    model, events = mlp(), []
    names = (
        "train_begin epoch_begin train_batch_begin train_batch_end test_begin test_batch_begin test_batch_end".split()
    )
    names += ["test_end", "epoch_end", "train_end"]
    recorder = C.LambdaCallback(**{f"on_{name}": lambda *_, name=name: events.append(name) for name in names})
    stopper = C.LambdaCallback(on_train_batch_end=lambda *_: setattr(model, "stop_training", True))
    model.fit(X, Y, 4, 3, 0, [recorder, stopper], validation_split=0.25)
    assert events == names


def test_a_schedule_cannot_be_overridden():
    model = mlp(optimizer=gg.optimizers.SGD(gg.optimizers.schedules.CosineDecay(0.1, 10)))
    for callback in (C.ReduceLROnPlateau("loss"), C.LearningRateScheduler(lambda epoch: 0.1)):
        with pytest.raises(errors.StateError, match="schedule"):
            model.fit(X, Y, callbacks=[callback])


def test_another_models_checkpoint_is_no_rival(tmp_path):
    def checkpoint():
        return C.ModelCheckpoint(tmp_path / "m.gguf", "loss", save_best_only=True)

    run(mlp(L.Dense(2)), Script(0.1), checkpoint())
    run(mlp(), Script(5.0), checkpoint(), initial_epoch=1)
    assert len(gg.load_model(tmp_path / "m.gguf").layers) == 2


def test_a_refused_fit_keeps_the_old_log(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("old")
    with pytest.raises(errors.ArgumentError):
        mlp().fit(X, Y, callbacks=[C.CSVLogger(path), C.EarlyStopping()])
    assert path.read_text() == "old"
    mlp().fit(X, Y, verbose=0, callbacks=[C.CSVLogger(path)])
    assert path.read_text().startswith("epoch,loss")


def test_a_checkpoint_folder_that_cannot_be_made_raises_before_training(tmp_path):
    model = mlp()
    (tmp_path / "file").touch()
    with pytest.raises(errors.FileAccessError, match=r"Cannot write .*file"):
        model.fit(X, Y, verbose=0, callbacks=[C.ModelCheckpoint(tmp_path / "file/run/{epoch}.gguf")])
    assert model.optimizer.iterations == 0
    model.fit(X, Y, verbose=0, callbacks=[C.ModelCheckpoint(tmp_path / "run/{epoch}/m.gguf")])
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["1", "m.gguf"]
