"""The events of `evaluate` and `predict`, callbacks in a user's own loop, and stopping at NaN."""

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import callbacks as C
from ggnet import layers as L
from ggnet.callbacks.callback import EVENTS
from tests.helpers import assert_same, mlp, normal, state_of

X, Y = normal(10, 6), normal(10, 3, seed=1)


def batches():
    return ((X[first : first + 4], Y[first : first + 4]) for first in (0, 4, 8))


def recorder(K, events):
    def method(event):
        def note(self, *args, logs=None):
            *number, logs = args if logs is None else (*args, logs)
            events.append((event, *number, sorted(logs), self.params["epochs"], self.params["steps"]))

        return note

    own = [event for event in EVENTS if not event.startswith("on_batch")]
    return type("Recorder", (K.callbacks.Callback,), {event: method(event) for event in own})()


@pytest.mark.slow
def test_the_events_their_logs_and_the_stops_are_those_of_keras():
    import keras

    def events_of(K):
        model, events = K.Sequential([K.Input((6,)), K.layers.Dense(3)]), []
        model.compile("sgd", "mse", metrics=["mae"])
        callback, history = recorder(K, events), K.callbacks.History()
        model.fit(X, Y, 4, 2, 0, [K.callbacks.CallbackList([callback]), history], validation_data=(X[:5], Y[:5]))
        stopper = K.callbacks.LambdaCallback(
            on_test_batch_end=lambda batch, logs: setattr(model, "stop_evaluating", batch == 1),
            on_predict_batch_end=lambda batch, logs: setattr(model, "stop_predicting", batch == 1),
        )
        for callbacks in ([callback], [callback, stopper], [callback]):
            events.append(sorted(model.evaluate(X, Y, 4, 0, None, None, callbacks, True)))
            events.append(model.predict(X, 4, 0, None, callbacks).shape)
        return events, history.epoch, sorted(history.history)

    assert events_of(gg) == events_of(keras)


def test_each_batch_of_predict_brings_its_outputs():
    model, seen = mlp(), []
    callback = C.LambdaCallback(on_predict_batch_end=lambda batch, logs: seen.append(logs["outputs"]))
    on_frames, frame = gg.Sequential([L.Dense(1)]), pd.DataFrame(X, columns=list("abcdef"))
    on_frames.compile("sgd", "mse")
    on_frames.fit("a ~ .", data=frame, verbose=0)
    for one, x, size, count in (
        (model, X, 4, 3),
        (model, X, 32, 1),
        (model, batches, None, 3),
        (on_frames, frame, 4, 3),
    ):
        seen.clear()
        plain = np.asarray(one.predict(x, size))
        assert_same(np.asarray(one.predict(x, size, callbacks=[callback])), plain)
        assert (len(seen), np.concatenate(seen).shape) == (count, plain.shape)
        assert one is on_frames or (np.concatenate(seen) == plain).all()


def test_a_stop_gives_the_result_of_the_batches_so_far():
    model = mlp()
    stopper = C.LambdaCallback(
        on_test_batch_end=lambda *_: setattr(model, "stop_evaluating", True),
        on_predict_batch_end=lambda *_: setattr(model, "stop_predicting", True),
    )
    assert model.evaluate(batches, verbose=0, callbacks=[stopper]) == model.evaluate(X[:4], Y[:4], verbose=0)
    assert_same(model.predict(batches, callbacks=[stopper]), model.predict(X[:4]))
    with pytest.raises(gg.errors.ArgumentError, match="predict: `callbacks` must be"):
        model.predict(X, callbacks=[print])


def test_the_callbacks_serve_a_loop_of_ones_own(tmp_path, capsys):
    model = mlp(optimizer=gg.optimizers.SGD(0.1))
    members = [
        C.ReduceLROnPlateau("score", 0.5, 1, True, "max"),
        C.EarlyStopping(patience=2, restore_best_weights=True),
        C.ModelCheckpoint(tmp_path / "{epoch}.gguf", save_best_only=True),
        C.CSVLogger(tmp_path / "log.csv"),
        C.TerminateOnNaN(),
    ]
    callbacks, weights = C.CallbackList(members, True, True, model, epochs=9, steps=3, verbose=2), []
    callbacks.on_train_begin()
    for epoch, score in enumerate([3.0, 1.0, 2.0, 2.0, 0.0]):
        callbacks.on_epoch_begin(epoch)
        for batch, (x, y) in enumerate(batches()):
            callbacks.on_train_batch_end(batch, logs={"loss": model.train_on_batch(x, y)})
        weights.append(model.get_weights())
        callbacks.on_epoch_end(epoch=epoch, logs={"val_loss": score, "score": 1})
        if model.stop_training:
            break
    callbacks.on_train_end()
    assert model.history.history["val_loss"] == [3, 1, 2, 2]
    assert model.optimizer.learning_rate == pytest.approx(0.1 / 8)
    assert_same(model.get_weights(), weights[1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.gguf", "2.gguf", "log.csv"]
    assert gg.load_model(tmp_path / "2.gguf").history.epoch == [0]
    assert "Epoch 4/9 - 3 steps" in capsys.readouterr().out
    model.stop_training = False
    callbacks.on_train_batch_end(0, {"loss": np.inf})
    assert model.stop_training
    assert model.fit(X, Y, verbose=0).epoch == [0]


def test_a_list_in_fit_keeps_what_its_members_need(tmp_path):
    backup = C.BackupAndRestore(tmp_path, delete_checkpoint=False)
    assert [mlp().fit(X, Y, 4, n, 0, C.CallbackList([backup])).epoch for n in (1, 2)] == [[0], [1]]


def test_a_progbar_logger_takes_the_place_of_the_usual_report(capsys):
    def lines(*callbacks):
        gg.utils.set_random_seed(0)
        (model := mlp()).fit(X, Y, 4, 2, 2, callbacks, validation_data=(X, Y))
        model.evaluate(X, Y, 4, 2, callbacks=callbacks)
        model.predict(X, 4, 2, callbacks=callbacks)
        parts = [line.split(" - ") for line in capsys.readouterr().out.splitlines()]
        return [line[:2] + line[3:] for line in parts]

    assert len(usual := lines()) == 4
    assert lines(C.ProgbarLogger()) == usual


@pytest.mark.parametrize("verbose", [1, 2])
def test_a_progbar_averages_all_but_the_stateful_values(verbose, capsys):
    bar = gg.utils.Progbar(4, verbose=verbose, stateful_metrics=["rate"], unit_name="row")
    bar.add(3, [("loss", np.float32(1)), ("rate", 0.5)])
    bar.update(4, [("loss", np.array([4.0, 6.0])), ("rate", 0.25)])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("4 rows") and last.endswith("loss: 2.0000 - rate: 0.2500")
    gg.utils.Progbar(None, verbose=0).update(1, finalize=True)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("bad", [0, 3, 4])
def test_terminate_on_nan_ends_the_fit_before_the_bad_step(bad, backend, capsys):
    def fit(count, *callbacks):
        gg.utils.set_random_seed(0)
        model, steps = mlp(metrics=["mae"], backend=backend), iter(range(99))
        source = lambda: ((x, y * 1e30 if next(steps) == bad else y) for x, y in batches())  # noqa: E731
        try:
            return model.fit(source, epochs=count, verbose=0, callbacks=callbacks, validation_data=(X, Y)), model
        except gg.errors.NonFiniteError:
            return None, model

    ends = []
    history, model = fit(9, C.TerminateOnNaN(), C.LambdaCallback(on_train_end=ends.append))
    assert np.isnan(history.history["loss"]).tolist() == [False] * (bad // 3) + [True]
    assert len(history.history["mae"]) == len(history.history["val_loss"]) == bad // 3 + 1
    assert len(ends) == 1 and model.stop_training and model.optimizer.iterations == bad
    assert f"step {bad % 3 + 1}" in capsys.readouterr().out
    assert_same(state_of(model), state_of(fit(9)[1]))
    with pytest.raises(RuntimeError, match="TerminateOnNaN"):
        fit(9, C.TerminateOnNaN(raise_error=True))
