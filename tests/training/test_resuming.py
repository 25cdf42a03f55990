"""A run that is stopped at any step, by any means, goes on to the weights and logs of an undisturbed one."""

import contextlib
import copy
import functools
import itertools
import pickle
import signal
import sys
import threading

import pytest

import ggnet as gg
from ggnet import callbacks as C
from ggnet import layers as L
from ggnet.networks.runtime import runtime_of
from tests.helpers import IS_LONG_RUN, assert_same, mlp, normal, state_of

X, Y = normal(11, 6), normal(11, 3, seed=1)
STEPS, EPOCHS = 3, 4
BATCHES = [(X[first : first + 4], Y[first : first + 4]) for first in (0, 4, 8)]


class Indexed:
    def __len__(self):
        return STEPS

    def __getitem__(self, number):
        return BATCHES[number]


DATA = {
    "arrays": {"x": X, "y": Y, "batch_size": 4},
    "part of a pass": {"x": X, "y": Y, "batch_size": 2, "steps_per_epoch": STEPS},
    "indexed": {"x": Indexed()},
    "generator": {"x": lambda: iter(BATCHES)},
}


def new_model():
    gg.utils.set_random_seed(0)
    optimizer = gg.optimizers.Adam(0.05, gradient_accumulation_steps=2)
    return mlp(L.BatchNormalization(), L.Dropout(0.3), optimizer=optimizer, metrics=["r2_score"])


def run(model, *stoppers, data="arrays", **options):
    # The plateau is never left, so the rate depends on every epoch having counted exactly once.
    callbacks = [*stoppers, C.LearningRateScheduler(lambda epoch, rate: 0.9 * rate)]
    callbacks += [
        C.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=1e9),
        C.EarlyStopping(min_delta=1e9, patience=9),
    ]
    return model.fit(**DATA[data], epochs=EPOCHS, verbose=0, callbacks=callbacks, validation_data=(X, Y), **options)


@functools.cache
def undisturbed(data):
    model = new_model()
    return run(model, data=data).history, state_of(model), model.optimizer.learning_rate


def assert_resumes(model, data="arrays"):
    first = model.history.next_epoch if model.history else 0
    history, (logs, state, rate) = run(model, data=data, initial_epoch=first).history, undisturbed(data)
    assert_same(state_of(model), state)
    assert model.optimizer.learning_rate == rate
    assert history == {name: values[first:] for name, values in logs.items() if values[first:]}


def at(event, step, action):
    """A callback that acts at the first such event once `step` steps are done."""

    def act(*_):
        if runtime_of(callback.model).random.steps >= step and not done:
            done.append(action(callback.model))

    done, callback = [], C.LambdaCallback(**{event: act})
    return callback


def fail(model):
    raise RuntimeError("stopped")


def through_a_file(model, folder):
    model.save(folder / "m.gguf")
    return gg.load_model(folder / "m.gguf")


STOPS = {
    "flag": lambda model: setattr(model, "stop_training", True),
    "error": fail,
    "ctrl-c": lambda model: signal.raise_signal(signal.SIGINT),
    "exit": lambda model: sys.exit(),
}
CARRIERS = {
    "file": through_a_file,
    "pickle": lambda model, folder: pickle.loads(pickle.dumps(model)),
    "itself": lambda model, folder: model,
}
EVENTS = "on_epoch_begin on_train_batch_begin on_train_batch_end on_test_begin on_test_batch_end on_epoch_end".split()


#: Any two of the three meet in every way.
TRIPLES = [
    (event, means, list(CARRIERS)[(row + column) % len(CARRIERS)])
    for row, event in enumerate(EVENTS)
    for column, means in enumerate(STOPS)
]


@pytest.mark.slow
@pytest.mark.parametrize(("event", "means", "carrier"), TRIPLES)
def test_a_stop_at_every_step(event, means, carrier, tmp_path):
    for step in range(STEPS * EPOCHS):
        model = new_model()
        with contextlib.suppress(RuntimeError, KeyboardInterrupt, SystemExit):
            run(model, at(event, step, STOPS[means]))
        assert_resumes(CARRIERS[carrier](model, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("means", ["flag", "error"])
@pytest.mark.parametrize("data", DATA)
def test_two_stops_with_every_kind_of_data(data, means, tmp_path):
    for step in range(1, STEPS * EPOCHS):
        model = new_model()
        for stop in (step, step + 1):
            start = model.history.next_epoch if model.history else 0
            with contextlib.suppress(RuntimeError):
                run(model, at("on_train_batch_end", stop, STOPS[means]), data=data, initial_epoch=start)
            model = through_a_file(model, tmp_path)
        assert_resumes(model, data)


@pytest.mark.slow
@pytest.mark.parametrize("event", EVENTS)
def test_a_save_from_any_event_or_thread_outlives_a_kill(event, tmp_path):
    def save(model):
        thread = threading.Thread(target=model.save, args=[tmp_path / "m.gguf"])
        thread.start()
        thread.join()

    for step in range(STEPS * (EPOCHS - 1) + 1):
        run(new_model(), at(event, step, save))
        assert_resumes(gg.load_model(tmp_path / "m.gguf"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # where a generator is being closed
def test_ctrl_c_at_every_call():
    """Python looks for a signal when a function starts and when a built-in one returns."""
    start, stride = new_model(), 1 if IS_LONG_RUN else 5
    # With its programs built, so that the calls are those of the loop.
    run(start)
    trainer, fresh = gg.Trainer(start), new_model()
    for wanted in itertools.count(0, stride):
        trainer.restore(fresh)
        start.history, calls = None, itertools.count()

        def interrupt(frame, event, _, calls=calls, wanted=wanted):
            if event in ("call", "c_return") and "ggnet" in frame.f_code.co_filename and next(calls) == wanted:
                raise KeyboardInterrupt

        arm = C.LambdaCallback(on_train_begin=lambda _, interrupt=interrupt: sys.setprofile(interrupt))
        try:
            run(start, arm)
            sys.setprofile(None)
        except KeyboardInterrupt:
            assert_resumes(start)
        if next(calls) <= wanted:
            break
    assert wanted > 1000


def test_a_step_that_fails_is_the_first_of_the_resumed_run():
    model, count = mlp(L.Dropout(0.3)), itertools.count()
    twin = copy.deepcopy(model)
    with pytest.raises(gg.errors.NonFiniteError, match="epoch 2, step 3"):
        model.fit(lambda: ((x, y * 1e30 if next(count) == 5 else y) for x, y in BATCHES), epochs=3, verbose=0)
    model.fit(lambda: iter(BATCHES), epochs=3, verbose=0, initial_epoch=model.history.next_epoch)
    twin.fit(lambda: iter(BATCHES), epochs=3, verbose=0)
    assert_same(state_of(model), state_of(twin))


@pytest.mark.parametrize("options", [{}, {"initial_epoch": 0}])
@pytest.mark.parametrize("means", ["flag", "error"])
def test_a_fit_from_the_start_trains_a_whole_epoch(means, options, tmp_path):
    model = mlp()
    for _ in range(2):
        with contextlib.suppress(RuntimeError):
            model.fit(X, Y, 4, verbose=0, callbacks=[at("on_train_batch_end", 0, STOPS[means])], **options)
        assert model.history.next_epoch == 0
    # A loop of short fits must not see the same first batches for ever.
    assert runtime_of(model).random.epochs == 2 * (means == "flag")
    for one in (through_a_file(model, tmp_path), model):
        one.fit(X, Y, 4, verbose=0, **options)
        assert (one.optimizer.iterations, one.history.next_epoch) == (2 + STEPS, 1)


def test_an_epoch_that_cannot_go_on_starts_again_with_a_warning():
    model = mlp()
    model.fit(X, Y, 4, verbose=0, callbacks=[at("on_train_batch_end", 0, STOPS["flag"])])
    with pytest.warns(UserWarning, match="stopped after 1 steps of epoch 1"):
        model.fit(X, Y, 6, verbose=0, initial_epoch=model.history.next_epoch)
    assert model.optimizer.iterations == 3
