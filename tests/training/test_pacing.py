"""Steps that run in bursts must end exactly as those that run one by one, as they do under a batch callback."""

import copy
import itertools
import sys

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.backend.cpu.bursts import Burst
from ggnet.training import pacing
from tests.helpers import assert_same, classifier, integers, mlp, normal, state_of

X, Y, LABELS = normal(203, 6), normal(203, 3, seed=1), integers(3, 203)
ONE_BY_ONE = [gg.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)]
O = gg.optimizers  # noqa: E741


@pytest.fixture(autouse=True)
def bursts(monkeypatch):
    """Their lengths, which here do not depend on the clock."""
    lengths, load = [], Burst.load
    monkeypatch.setattr(pacing, "_SECONDS", 1e9)
    monkeypatch.setattr(pacing, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(Burst, "load", lambda self, *given: (lengths.append(len(given[0])), load(self, *given))[1])
    return lengths


def fitted(model, *data, **options):
    history = model.fit(*data, **{"batch_size": 4, "epochs": 2, "verbose": 0} | options).history
    return [state_of(model), history]


@pytest.mark.parametrize(
    ("make", "y", "options"),
    [
        (lambda: mlp(), Y, {"shuffle": False, "validation_split": 0.1}),
        (lambda: mlp(L.Dropout(0.3), L.GaussianNoise(0.1), L.BatchNormalization(), metrics=["rmse"]), Y, {}),
        (lambda: mlp(optimizer=O.SGD(gradient_accumulation_steps=3, clipnorm=0.1)), Y, {"steps_per_epoch": 20}),
        (lambda: mlp(optimizer=O.AdamW(O.schedules.CosineDecay(0.1, 70))), Y, {"sample_weight": LABELS + 0.5}),
        (lambda: classifier(metrics=["accuracy"]), LABELS, {"class_weight": {1: 2.0}}),
    ],
)
def test_the_results_are_those_of_single_steps(make, y, options, bursts):
    twin = copy.deepcopy(model := make())
    expected = fitted(twin, X, y, callbacks=ONE_BY_ONE, **options)
    assert not bursts
    assert_same(fitted(model, X, y, **options), expected)
    assert min(bursts) > 10


def test_a_schedule_of_your_own_is_called_at_its_step(bursts):
    seen = []

    class Own(O.schedules.LearningRateSchedule):
        def __call__(self, step):
            seen.append(int(step) - int(model.optimizer.iterations))
            return 0.01

    model = mlp(optimizer=O.SGD(Own()))
    fitted(model, X, Y)
    assert set(seen) == {0} and not bursts


@pytest.mark.parametrize("fault", ["loss", "rate", "index"])
def test_a_burst_ends_at_the_step_that_is_refused(fault, bursts):
    rate = O.schedules.PiecewiseConstantDecay([29], [0.01, 1e37 if fault == "rate" else 0.01])
    model = gg.Sequential([gg.Input((6,)), L.Lambda(gg.ops.floor), L.Embedding(9, 2), L.Flatten(), L.Dense(3)])
    model.compile(O.SGD(rate), "mse")
    x, y, outcomes = np.minimum(np.abs(X), 8), Y.copy(), []
    x[121, 2], y[121] = 11 if fault == "index" else 0, 1e30 if fault == "loss" else 0
    for one, callbacks in ((copy.deepcopy(model), ONE_BY_ONE), (model, [])):
        with pytest.raises(gg.errors.GgnetError, match=r"step 31|row 121") as caught:
            fitted(one, x, y, shuffle=False, callbacks=callbacks)
        outcomes.append((str(caught.value), state_of(one)))
    assert outcomes[0][0] == outcomes[1][0] and bursts == [49]
    assert_same(outcomes[0][1], outcomes[1][1])


def test_a_model_with_nothing_to_update_is_still_fitted():
    model = mlp()
    model.trainable = False
    with pytest.warns(UserWarning, match="frozen"):
        assert model.fit(X, Y, 4, verbose=0).history["loss"] == [pytest.approx(model.evaluate(X, Y, verbose=0))]


def test_the_steps_before_a_schedule_fails_are_taken(bursts):
    model = mlp(optimizer=O.SGD(O.schedules.ExponentialDecay(0.0, 1, 1e10)))
    with pytest.raises((gg.errors.GgnetError, ArithmeticError)):
        fitted(model, X, Y)
    assert model.optimizer.iterations == 31 and bursts


def test_ctrl_c_at_every_call_of_a_burst():
    model, x, y = mlp(L.Dropout(0.3)), X[:32], Y[:32]
    trainer, fresh = gg.Trainer(model), copy.deepcopy(model)
    expected = fitted(model, x, y, epochs=1)
    for wanted in itertools.count():
        trainer.restore(fresh)
        model.history, calls = None, itertools.count()

        def interrupt(frame, event, _, calls=calls, wanted=wanted):
            is_inside = frame.f_code.co_filename.endswith(("/pacing.py", "/bursts.py"))
            if event in ("call", "c_return") and is_inside and next(calls) == wanted:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            fitted(model, x, y, epochs=1)
            break
        except KeyboardInterrupt:
            assert_same(fitted(model, x, y, epochs=1, initial_epoch=model.history.next_epoch), expected)
        finally:
            sys.setprofile(None)
    assert wanted > 30


def test_a_signal_during_the_call_into_c_leaves_the_counters_right(monkeypatch):
    twin, load = copy.deepcopy(model := mlp(L.Dropout(0.3))), Burst.load

    def interrupted(*given):
        monkeypatch.setattr(Burst, "load", load)
        launch = load(*given)

        def run():
            launch()
            raise KeyboardInterrupt

        return run

    monkeypatch.setattr(Burst, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted(model, X, Y)
    assert model.optimizer.iterations == 50
    assert_same(fitted(model, X, Y, initial_epoch=model.history.next_epoch), fitted(twin, X, Y))
