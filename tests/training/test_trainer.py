import copy
import signal

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, classifier, integers, mlp, normal, state_of

X, Y = normal(12, 6), normal(12, 3, seed=1)


def stateful(**options):
    return mlp(L.BatchNormalization(name="norm"), L.Dropout(0.3), **options)


def test_step_is_gradient_descent_on_the_loss_it_returns(backend):
    model = gg.Sequential([gg.Input((6,)), L.Dense(3, name="only")])
    model.compile(gg.optimizers.SGD(0.1), "mse", backend=backend)
    kernel, bias = model.get_weights()
    error = X @ kernel + bias - Y
    gradients = {"only/kernel": X.T @ error / 18, "only/bias": error.sum(0) / 18}
    with gg.Trainer(model) as trainer:
        assert_close(trainer.gradients(X, Y), gradients)
        trainer.learning_rate = 0.5
        assert trainer.step(X, Y) == pytest.approx(np.mean(error**2), rel=1e-5)
        assert (trainer.steps, trainer.learning_rate) == (1, 0.5)
        assert_close(
            model.get_weights(), [kernel - 0.5 * gradients["only/kernel"], bias - 0.5 * gradients["only/bias"]]
        )
        assert trainer.evaluate(X[:5], Y[:5]) == pytest.approx(np.mean((trainer.predict(X[:5]) - Y[:5]) ** 2), rel=1e-5)


def test_only_step_changes_the_statistics(backend):
    model = stateful(backend=backend)
    trainer, before = gg.Trainer(model), model.named_weights()
    trainer.gradients(X, Y), trainer.evaluate(X, Y), trainer.predict(X)
    assert_same(model.named_weights(), before)
    trainer.step(X, Y)
    assert_close(model.named_weights()["norm/moving_mean"], 0.01 * np.tanh(X @ before["hidden/kernel"]).mean(0))


ELEMENTS = {
    "mse": lambda y, p: (y - p) ** 2 / 3,
    "mae": lambda y, p: abs(y - p) / 3,
    "huber": lambda y, p: (y - p) ** 2 / 6,
    "binary_crossentropy": lambda y, p: -(y * np.log(p) + (1 - y) * np.log(1 - p)) / 3,
    "categorical_crossentropy": lambda y, p: -y * np.log(p),
}


@pytest.mark.parametrize("loss", ELEMENTS)
def test_weights_per_output_element(loss):
    model = mlp(activation="softmax" if loss.startswith("cat") else "sigmoid", loss=loss, weighted_metrics=["mae"])
    y, weight, p = np.full((12, 3), 1 / 3), np.eye(3)[integers(2, 12)] * 2, model.predict(X)
    expected = [(ELEMENTS[loss](y, p) * weight).sum() / 12, np.average(abs(y - p), weights=weight)]
    assert gg.Trainer(model).evaluate(X, y, weight) == pytest.approx(expected, rel=1e-5)
    if not loss.startswith("cat"):
        assert (gg.Trainer(model).gradients(X, y, weight)["head/bias"] != 0).tolist() == [True, True, False]


def test_weights_per_element_mean_nothing_for_integer_labels():
    with pytest.raises(errors.ShapeError, match="sample_weight"):
        gg.Trainer(classifier()).step(X, integers(3, 12), np.ones((12, 3)))


def test_a_snapshot_is_independent_and_repeats_the_run(backend):
    schedule = gg.optimizers.schedules.ExponentialDecay(0.01, 2, 0.5)
    model = stateful(optimizer=gg.optimizers.Adam(schedule, gradient_accumulation_steps=2), backend=backend)
    with gg.Trainer(model) as trainer:
        for _ in range(3):
            trainer.step(X, Y)
        snapshot, then = trainer.snapshot(), state_of(model)
        losses = [trainer.step(X, Y) for _ in range(4)]
        end = state_of(model)
        assert_same(state_of(snapshot), then)
        trainer.restore(snapshot)
        assert [trainer.step(X, Y) for _ in range(4)] == losses
        assert_same(state_of(model), end)
    assert snapshot.backend == model.backend
    del model, trainer
    assert [gg.Trainer(snapshot).step(X, Y) for _ in range(4)] == losses
    assert_same(state_of(snapshot), end)


def test_restoring_the_untrained_model_clears_the_moments():
    trainer = gg.Trainer(stateful())
    start = trainer.snapshot()
    losses = [trainer.step(X, Y) for _ in range(3)]
    trainer.learning_rate = 1
    trainer.restore(start)
    assert [trainer.step(X, Y) for _ in range(3)] == losses


@pytest.mark.parametrize("tau", [0, 0.25, 1])
def test_update_target(tau, backend):
    model = stateful(backend=backend)
    trainer = gg.Trainer(model)
    target = trainer.snapshot().to("cpu")
    trainer.step(X, Y)
    old, new = target.named_weights(), model.named_weights()
    trainer.update_target(target, tau)
    expected = {name: new[name] if "moving" in name else tau * new[name] + (1 - tau) * old[name] for name in new}
    assert_close(target.named_weights(), expected, 1e-7 if 0 < tau < 1 else 0)
    assert_same(model.named_weights(), new)


def test_misuse():
    trainer = gg.Trainer(mlp())
    for call, message in [
        (lambda: trainer.update_target(mlp(outputs=2)), "'head/kernel' has the shape"),
        (lambda: trainer.update_target(mlp(), 2), "`tau`"),
        (lambda: trainer.restore(mlp(optimizer="sgd")), "optimizer"),
        (lambda: trainer.restore(stateful()), "4 weights"),
        (lambda: setattr(trainer, "learning_rate", -1), "at least 0"),
        (lambda: gg.Trainer("model"), "a model"),
        (lambda: gg.optimizers.SGD(clipnorm=1, clipvalue=1), "only one"),
    ]:
        with pytest.raises(gg.GgnetError, match=message):
            call()
    trainer.close()
    trainer.close()
    for call in (lambda: trainer.step(X, Y), lambda: trainer.predict(X), trainer.snapshot, lambda: trainer.steps):
        with pytest.raises(errors.StateError, match="closed"):
            call()


def test_accumulation_equals_the_large_batch(backend):
    whole = mlp(optimizer=gg.optimizers.AdamW(0.01, 0.1), backend=backend)
    parts = copy.deepcopy(whole)
    parts.compile(gg.optimizers.AdamW(0.01, 0.1, gradient_accumulation_steps=3), "mse")
    whole.fit(X, Y, 12, 5, verbose=0, shuffle=False)
    parts.fit(X, Y, 4, 5, verbose=0, shuffle=False)
    assert_close(parts.get_weights(), whole.get_weights(), 1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_leaves_the_model_at_a_step_boundary():
    start = stateful()
    x, y = np.tile(X, (20, 1)), np.tile(Y, (20, 1))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(0.001, 0.01, 30):
            model, replay = copy.deepcopy(start), copy.deepcopy(start)

            def arm(epoch, logs, delay=delay):
                if epoch == 1:
                    signal.setitimer(signal.ITIMER_REAL, delay)

            with pytest.raises(KeyboardInterrupt):
                model.fit(x, y, 12, 10**6, 0, [gg.callbacks.LambdaCallback(arm)], shuffle=False)
            steps = model.optimizer.iterations
            assert 1 <= len(model.history.epoch) in (steps // 20, (steps - 1) // 20)
            replay.fit(np.tile(X, (steps, 1)), np.tile(Y, (steps, 1)), 12, verbose=0, shuffle=False)
            assert_same(state_of(model), state_of(replay))
            assert gg.Trainer(model).step(X, Y) == gg.Trainer(replay).step(X, Y)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_misspelt_setting_raises():
    with pytest.raises(AttributeError, match="lr"):
        gg.Trainer(mlp()).lr = 0.1
