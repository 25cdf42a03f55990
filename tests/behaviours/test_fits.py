"""The same care in `gg.dnn` and its GLMs, which have no `compile` and no loop of the user's."""

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.fits import descent
from tests.behaviours.kinds import FITS, each, fitted, predictions, table
from tests.helpers import assert_close, assert_same


@each(*FITS)
def test_the_layout_of_a_frame_changes_nothing(kind):
    fit, frame = fitted(kind), table()
    odd = frame.astype({"a": ">f8", "b": object}).set_axis(np.random.default_rng(0).permutation(len(frame)))
    assert_close(predictions(kind, fitted(kind, odd)), predictions(kind, fit))
    assert_same(np.asarray(found := fit.predict(odd.iloc[:, ::-1])), predictions(kind, fit))
    assert found.index.equals(odd.index)
    for call in (lambda: fitted(kind, frame[:0]), lambda: fit.predict(frame[["a"]])):
        with pytest.raises(gg.GgnetError):
            call()


@each(*FITS)
def test_a_gap_that_may_not_be_filled_names_its_column(kind):
    (frame := table()).loc[4, "a"] = np.nan
    with pytest.raises(errors.DataError, match=r"gaps: a \(1\)"):
        fitted(kind, frame, na_action="raise")


def test_rows_that_are_sorted_by_class_are_held_out_from_every_class():
    frame = table().assign(y=np.repeat(["p", "q", "r"], [24, 24, 12]))
    frame["a"] += 4 * (frame["y"] == "r")
    fit = fitted("dnn", frame, hidden=(8,), epochs=20, learning_rate=0.05)
    assert (fit.predict_classes(frame)[48:] == "r").mean() > 0.8


@pytest.mark.parametrize("batch_size", [7, 32, 64])
def test_an_epoch_that_was_asked_for_trains_on_every_row(batch_size, monkeypatch):
    seen = []
    monkeypatch.setattr(descent, "_train", lambda model, x, *_: seen.append(len(np.unique(x, axis=0))))
    fitted("dnn", model=gg.Sequential([L.Dense(1)]), epochs=3, batch_size=batch_size)
    assert seen == [48] * 3


@pytest.mark.parametrize("cells", [descent._CHUNK_CELLS, 1], ids=["whole epochs", "step by step"])
def test_a_fit_that_diverges_names_its_true_epoch_and_step(cells, monkeypatch):
    class Sudden(gg.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 if step < 9 else 1e38

    monkeypatch.setattr(descent, "_CHUNK_CELLS", cells)
    (model := gg.Sequential([L.Dense(1)])).compile(gg.optimizers.SGD(Sudden()))
    # The 48 rows that train make four steps an epoch.
    with pytest.raises(errors.NonFiniteError, match=r"at epoch 3, step 2\. That step was not applied"):
        fitted("dnn", model=model, epochs=5, batch_size=12)
    assert all(np.isfinite(x).all() for x in model.get_weights())


@pytest.mark.parametrize("hidden", ["auto", (8,)])
def test_a_huge_learning_rate_raises(hidden):
    with pytest.raises(errors.NonFiniteError, match=r"at epoch \d, step \d"):
        fitted("dnn", hidden=hidden, epochs=9, learning_rate=1e10)


def test_the_best_epoch_is_the_one_that_is_kept():
    # The last epoch's steps overshoot.
    rates = gg.optimizers.schedules.PiecewiseConstantDecay([19], [0.05, 5.0])
    (model := gg.Sequential([L.Dense(1)])).compile(gg.optimizers.SGD(rates))
    fit = fitted("dnn", model=model, epochs=6, batch_size=12)
    curve = fit.history.history["val_loss"]
    assert min(curve) < 0.5 * curve[-1]
    assert fit.scores["rmse"] ** 2 == pytest.approx(min(curve), rel=1e-4)


def test_after_ctrl_c_the_same_call_gives_the_same_fit(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = predictions("dnn", fitted("dnn"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(descent, "network_links", interrupt)
        fitted("dnn")
    assert_same(predictions("dnn", fitted("dnn")), expected)
