"""What a step of training changes, and what it leaves alone, in every kind of model."""

import contextlib
import copy
import itertools
import math
import pickle
import re
import sys

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet.callbacks import EarlyStopping, LambdaCallback
from ggnet.optimizers import SGD, AdamW
from tests.behaviours.kinds import KINDS, ONE_HOT, X, Y, each, fit, inputs, learning, loaded, made, values
from tests.helpers import assert_close, assert_same, normal, state_of


@each("subclass", "step", "text", "lora", "keras", "loop")
def test_a_layer_used_twice_has_one_summed_gradient_and_one_decay_in_every_copy(kind, tmp_path):
    model, x = made(kind, optimizer=SGD(0.1, weight_decay=2)), inputs(kind)
    model.save(tmp_path / "m.gguf")
    copies = loaded(kind, tmp_path / "m.gguf"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    weight = model.get_layer("middle").trainable_weights[0]
    start = weight.numpy()
    for one in copies:
        one.train_on_batch(x, Y)
        assert len(one.weights) == len(model.weights)
        assert_same(one.get_weights(), copies[0].get_weights())
    gradient = (0.8 * start - one.get_layer("middle").trainable_weights[0].numpy()) / 0.1

    def loss(distance):
        weight.assign(start + distance * gradient / np.linalg.norm(gradient))
        return model.evaluate(x, Y, 33, 0)

    assert (loss(0.002) - loss(-0.002)) / 0.004 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


@each()
def test_freezing_holds_from_the_next_step_and_escapes_momentum_decay_and_the_clip_norm(kind):
    model, x = made(kind, optimizer=SGD(0.1, 0.9, weight_decay=0.5, global_clipnorm=0.05)), inputs(kind)
    step = model.train_on_batch if kind == "loop" else gg.Trainer(model).step
    middle = model.get_layer(KINDS[kind].middle).trainable_weights
    others = [weight for weight in learning(model) if weight not in middle]
    start = values(others)
    step(x, Y)
    model.freeze(KINDS[kind].middle)
    first, frozen, earliest = values(others), values(middle), others[0].numpy()
    step(x, Y)
    # What is left of the change, beside the decay and the momentum from before the freezing.
    gradient = (0.95 * first + 0.9 * (first - 0.95 * start) - values(others)) / 0.1
    assert np.linalg.norm(gradient) == pytest.approx(0.05, rel=1e-3)
    assert np.abs(gradient[: earliest.size]).max() > 1e-4
    assert_same(values(middle), frozen)
    model.unfreeze(KINDS[kind].middle)
    step(x, Y)
    assert (values(middle) != frozen).any()
    with pytest.raises(errors.ArgumentError, match="midle"):
        model.freeze("midle")


@each(but=["loop"])
def test_a_callback_freezes_from_the_next_step(kind):
    model, seen = made(kind), []
    layer = model.get_layer(KINDS[kind].middle)

    def switch(batch, logs):
        seen.append(values(layer.weights))
        layer.trainable = False

    start = values(layer.weights)
    fit(kind, model, callbacks=[LambdaCallback(on_train_batch_end=switch)])
    assert (seen[0] != start).any()
    assert_same(seen[2], seen[0])


@each(but=["pretrained"])
def test_a_frozen_batch_norm_uses_and_keeps_its_statistics(kind):
    model, x = made(kind, "noisy"), inputs(kind, X + 2)
    norm, model.get_layer("dropout").rate = model.get_layer("norm"), 0
    norm.set_weights(arrays := list(0.5 + np.abs(normal(4, 32))))
    norm.trainable = False
    # A quantized product rounds its inputs in prediction, and not in training.
    expected = pytest.approx(model.evaluate(x, Y, 33, 0), rel=0.01 if kind == "qlora" else 1e-5)
    assert model.train_on_batch(x, Y) == expected
    assert_same(norm.get_weights(), arrays)


@each(but=["loop"])
def test_every_row_counts_at_any_batch_size(kind):
    model, x, found = made(kind, optimizer=SGD(0.0)), inputs(kind), []
    for size in (32, 64):
        loss = model.fit(x, Y, size, verbose=0).history["loss"][0]
        found.append([loss, model.evaluate(x, Y, size, 0), model.predict(x, size)])
    assert_close(*found)
    assert (found[0][2].shape, model.optimizer.iterations) == ((33, 3), 3)


@each()
def test_accumulated_batches_are_one_large_batch(kind):
    whole, parts = (made(kind, optimizer=AdamW(1e-3, 0.1, gradient_accumulation_steps=n)) for n in (None, 3))
    x, start = inputs(kind), values(whole.weights)
    for first in (0, 12):
        whole.train_on_batch(x[first : first + 12], Y[first : first + 12])
        for row in range(first, first + 12, 4):
            parts.train_on_batch(x[row : row + 4], Y[row : row + 4])
    assert np.abs(values(parts.weights) - values(whole.weights)).max() < 1e-6
    assert np.abs(values(whole.weights) - start).max() > 1e-3


@each()
def test_a_run_that_diverges_names_its_step_and_keeps_finite_weights(kind):
    model = made(kind, optimizer=SGD(1e10), loss="mse")
    with pytest.raises(errors.NonFiniteError) as caught:
        fit(kind, model, 9, y=ONE_HOT)
    epoch, step = divmod(model.optimizer.iterations, 3)
    place = "nothing was changed" if kind == "loop" else rf"at epoch {epoch + 1}, step {step + 1}\."
    assert re.search(place, str(caught.value))
    assert np.isfinite(values(model.weights)).all()


@each(but=["loop"])
def test_early_stopping_restores_the_best_weights_and_statistics(kind):
    model, seen = made(kind, "noisy"), []

    def score(epoch, logs):
        seen.append(model.get_weights())
        logs["loss"] = [3, 2, 1, math.nan, 2][epoch]

    stop = EarlyStopping("loss", patience=10, restore_best_weights=True)
    fit(kind, model, 5, callbacks=[LambdaCallback(on_epoch_end=score), stop])
    assert_same(model.get_weights(), seen[2])
    assert not all(map(np.array_equal, seen[2], seen[4]))
    with pytest.raises(errors.ArgumentError, match="los"):
        fit(kind, model, callbacks=[EarlyStopping("los")])


@each(but=["loop"])
def test_after_ctrl_c_the_finished_epochs_stand_and_the_run_goes_on(kind):
    model, states = made(kind, "noisy", optimizer=AdamW()), []
    snapshot = (trainer := gg.Trainer(model)).snapshot()
    fit(kind, model, 2, callbacks=[LambdaCallback(on_train_batch_end=lambda *_: states.append(state_of(model)))])
    trainer.restore(snapshot)

    def interrupt(batch, logs):
        if model.optimizer.iterations == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(kind, model, 2, callbacks=[LambdaCallback(on_train_batch_begin=interrupt)])
    assert model.history.epoch == [0]
    assert_same(state_of(model), states[3])
    fit(kind, model, 2, model.history.next_epoch)
    assert_same(state_of(model), states[5])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # where a generator is being closed
def test_ctrl_c_at_any_call_of_a_loop_by_hand_leaves_whole_steps():
    whole, model, states = *(made("loop", optimizer=AdamW()) for _ in range(2)), []
    model.step(X, Y)
    for wanted in itertools.count(0, 3):
        calls = itertools.count()

        def interrupt(frame, event, _, calls=calls, wanted=wanted):
            if event in ("call", "c_return") and "tracing" in frame.f_code.co_filename and next(calls) == wanted:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            model.step(X, Y)
        sys.setprofile(None)
        while len(states) < model.optimizer.iterations:
            whole.step(X, Y)
            states.append(state_of(whole))
        assert_same(state_of(model), states[-1])
        if next(calls) <= wanted:
            break
    assert wanted > 20


@each(but=["keras"])
def test_dropout_differs_from_step_to_step(kind):
    model = made(kind, "noisy", optimizer=SGD(0.0))
    assert len({model.train_on_batch(inputs(kind), Y) for _ in range(4)}) == 4
