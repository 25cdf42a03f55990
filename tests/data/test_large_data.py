"""Memory-mapped arrays and sources of batches, against arrays in memory and against Keras."""

import itertools
import sqlite3
import threading
import time
import tracemalloc
import warnings
from collections import UserList

import keras
import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.data import mapped, order
from ggnet.errors import ArgumentError, DataError, ShapeError
from ggnet.networks.runtime import runtime_of
from tests.helpers import assert_close, assert_same, classifier, integers, mlp, normal, state_of
from tests.oracle import twins

X, Y, LABELS, WEIGHTS = normal(33, 6), normal(33, 3, seed=1), integers(3, 33), 1.0 + integers(3, 33, seed=2)
BATCHES = [(X[first : first + 7], Y[first : first + 7]) for first in range(0, 33, 7)]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("ggnet")]


@pytest.fixture
def on_disk(tmp_path):
    numbers = itertools.count()

    def store(array):
        np.save(path := tmp_path / f"{next(numbers)}.npy", array)
        return np.load(path, "r")

    return store


def fresh(make=mlp, **options):
    gg.utils.set_random_seed(0)
    return make(L.Dropout(0.2), **options)


def generate():
    yield from BATCHES


def endless():
    return itertools.cycle(BATCHES)


class Indexed:
    def __init__(self):
        self.seen = []

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        self.seen.append(index)
        return BATCHES[index]

    def on_epoch_end(self):
        self.seen.append("end")


class Tensor:
    """As PyTorch's: no array, but it gives one."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None):
        return self._values


class Attached:
    """As a PyTorch tensor that requires a gradient."""

    def __array__(self, dtype=None):
        raise RuntimeError("Use tensor.detach().numpy() instead.")


class Loader:
    """As PyTorch's DataLoader: a length, no items, and lists of tensors."""

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        return ([Tensor(x), Tensor(y)] for x, y in BATCHES)


class LoaderOfAStream(Loader):
    def __len__(self):
        raise TypeError("object of type 'Stream' has no len()")


class Rewinding:
    def __iter__(self):
        self._batches = generate()
        return self

    def __next__(self):
        return next(self._batches)


def refill():
    x, y = np.empty_like(X[:7]), np.empty_like(Y[:7])
    for rows, targets in BATCHES:
        x[: len(rows)], y[: len(rows)] = rows, targets
        yield x[: len(rows)], y[: len(rows)]


SOURCES = {
    "function": lambda: generate,
    "indexed": Indexed,
    "loader": Loader,
    "loader of a stream": LoaderOfAStream,
    "one that rewinds itself": Rewinding,
    "one that refills its arrays": lambda: refill,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_gives_what_its_arrays_give(kind):
    make, ours, theirs = SOURCES[kind], fresh(metrics=["mae"]), fresh(metrics=["mae"])
    source = make()
    history = ours.fit(source, epochs=3, shuffle=False, validation_data=source, verbose=0)
    assert history.history == theirs.fit(X, Y, 7, 3, 0, shuffle=False, validation_data=(X, Y)).history
    assert_same(state_of(ours), state_of(theirs))
    assert ours.evaluate(make(), verbose=0) == gg.Trainer(ours).evaluate(make()) == theirs.evaluate(X, Y, 7, 0)
    assert ours.evaluate(make(), verbose=0, steps=2) == theirs.evaluate(X[:14], Y[:14], 7, 0)
    assert_same([ours.predict(make()), gg.Trainer(ours).predict(make())], [theirs.predict(X, 7)] * 2)
    assert_same(ours.predict(make(), steps=2), theirs.predict(X[:14], 7))
    assert_same(ours.predict_classes(make()), theirs.predict(X, 7).argmax(1))


def test_batches_may_hold_weights_several_inputs_and_any_length(backend):
    def build():
        gg.utils.set_random_seed(0)
        a, b = gg.Input((None, 2), name="a"), gg.Input((6,), name="b")
        joined = L.Concatenate()([L.GRU(3)(a), b])
        model = gg.Model({"a": a, "b": b}, {"p": L.Dense(3)(joined), "q": L.Dense(1)(joined)})
        model.compile("adam", "mse", backend=backend)
        return model

    batches = [({"b": X[:n], "a": normal(n, n + 1, 2)}, {"p": Y[:n], "q": Y[:n, 0]}, WEIGHTS[:n]) for n in (3, 1, 4)]
    ours, theirs = build(), build()
    ours.fit(lambda: batches, verbose=0)
    for batch in batches:
        gg.Trainer(theirs).step(*batch)
    assert_same(state_of(ours), state_of(theirs))
    assert_same(ours.predict(lambda: batches)["q"], np.concatenate([theirs.predict(x)["q"] for x, _, _ in batches]))


def test_a_source_builds_the_model_and_takes_class_weights(capsys):
    def build():
        gg.utils.set_random_seed(0)
        model = gg.Sequential([L.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    ours = build()
    ours.fit(lambda: [(X[:20], LABELS[:20]), (X[20:], LABELS[20:])], class_weight={1: 4}, verbose=1)
    assert "Epoch 1/1 - 2 steps" in capsys.readouterr().out
    theirs = build()
    theirs.fit(X, LABELS, 20, shuffle=False, sample_weight=np.where(LABELS == 1, 4, 1), verbose=0)
    assert_same(ours.get_weights(), theirs.get_weights())


def test_frames_in_chunks_use_the_encoding_of_a_sample(tmp_path):
    gg.datasets.penguins().dropna().to_csv(path := tmp_path / "penguins.csv", index=False)
    frame = pd.read_csv(path)

    def chunks():
        with pd.read_csv(path, chunksize=100) as reader:
            yield from reader

    ours, theirs = (gg.Sequential([gg.Input((9,)), L.Dense(3, "softmax", kernel_initializer="ones")]) for _ in "ab")
    for model in (ours, theirs):
        model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ArgumentError, match="no encoding yet"):
        ours.fit(chunks)
    ours.fit("species ~ . - year", data=frame, epochs=0)
    ours.fit(chunks, verbose=0)
    theirs.fit("species ~ . - year", data=frame, batch_size=100, shuffle=False, verbose=0)
    assert_same(ours.get_weights(), theirs.get_weights())
    pd.testing.assert_frame_equal(ours.predict(chunks), theirs.predict(frame, 100))
    pd.testing.assert_frame_equal(ours.predict(frame, 100, steps=2), theirs.predict(frame[:200], 100))
    pd.testing.assert_series_equal(ours.predict_classes(chunks), theirs.predict_classes(frame, 100))


def test_an_indexed_source_is_shuffled_by_batch_and_told_of_each_epoch():
    source = Indexed()
    fresh().fit(source, epochs=3, verbose=0)
    epochs = [source.seen[first : first + 6] for first in (1, 7, 13)]
    assert all(sorted(epoch[:5]) == [0, 1, 2, 3, 4] and epoch[5] == "end" for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("kind", [Indexed, Loader])
def test_an_epoch_begins_before_its_first_read_and_ends_after_its_last_step(kind):
    model, events = mlp(), []

    def read(batch):
        events.append("read")
        return batch

    class Told(kind):
        def on_epoch_begin(self):
            events.append("begin")

        def on_epoch_end(self):
            events.append(model.optimizer.iterations)

    if kind is Indexed:
        Told.__getitem__ = lambda self, index: read(BATCHES[index])
    else:
        Told.__iter__ = lambda self: map(read, BATCHES)
    # The pause lets the reader run out while the last step is still to come.
    pause = gg.callbacks.LambdaCallback(on_train_batch_begin=lambda step, logs: time.sleep(0.02 * (step == 4)))
    model.fit(Told(), epochs=2, verbose=0, callbacks=[pause])
    assert [event for event, _ in itertools.groupby(events)] == ["begin", "read", 5, "begin", "read", 10]
    assert events.count("begin") == 2


class ForKeras(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


def test_a_pydataset_may_count_its_batches_without_a_length():
    class Counted(keras.utils.PyDataset):
        num_batches, __getitem__ = len(BATCHES), ForKeras.__getitem__

    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return BATCHES[index % len(BATCHES)]

    def run(source, **options):
        history = fresh().fit(source, epochs=2, verbose=0, **options)
        return history.params["steps"], history.history

    assert run(Counted()) == run(Indexed()) != run(Indexed(), shuffle=False)
    assert run(Endless(), steps_per_epoch=5) == run(Indexed(), shuffle=False)


def endless_generator():
    yield from endless()


STEPS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 7, "steps_per_epoch": 2, "validation_data": (X, Y)},
    "arrays with no batch size": lambda: {"x": X, "y": Y, "steps_per_epoch": 3, "validation_split": 0.3},
    "too few rows": lambda: {"x": X, "y": Y, "batch_size": 11, "steps_per_epoch": 4, "validation_data": (X, Y)},
    "PyDataset": lambda: {"x": ForKeras(), "steps_per_epoch": 2, "validation_data": ForKeras()},
    "generator": lambda: {"x": endless_generator(), "steps_per_epoch": 3, "validation_data": (X, Y)},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The data ends after", "ignore:Your input ran out")
@pytest.mark.parametrize("kind", STEPS)
def test_steps_count_as_in_keras(kind):
    def build(K):
        model = K.Sequential([K.Input((6,)), K.layers.Dense(3)])
        model.compile(K.optimizers.SGD(0.1, 0.9), "mse")
        return model

    ours, theirs = twins(build)
    histories = [
        model.fit(**STEPS[kind](), epochs=4, validation_steps=2, shuffle=False, verbose=0).history
        for model in (ours, theirs)
    ]
    assert ours.optimizer.iterations == int(theirs.optimizer.iterations)
    assert_close(ours.get_weights(), theirs.get_weights())
    for name, values in histories[1].items():
        assert_close(histories[0][name], values)
    assert_close(ours.predict(X, 7, steps=2), theirs.predict(X, 7, 0, 2))
    assert_close(ours.evaluate(X, Y, 7, 0, steps=2), theirs.evaluate(X, Y, 7, 0, steps=2))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_pass_goes_on_over_epochs_and_its_short_end_warns(kind):
    ours, theirs = fresh(), fresh()
    with pytest.warns(UserWarning, match="ends after 1 of the batches that `steps_per_epoch=2`"):
        ours.fit(SOURCES[kind](), epochs=6, steps_per_epoch=2, shuffle=False, verbose=0)
    theirs.fit(X, Y, 7, 2, 0, shuffle=False)
    assert_same(state_of(ours), state_of(theirs))


def test_a_pass_that_validation_uses_up_warns():
    class Persistent(Rewinding, Loader):
        """As a DataLoader with `persistent_workers`: every pass is the same iterator."""

    source = Persistent()
    with pytest.warns(UserWarning, match="length of 5, but its pass ended after 2 batches"):
        mlp().fit(source, epochs=2, steps_per_epoch=2, validation_data=source, verbose=0)


def test_no_batch_of_an_iterator_is_lost():
    numbers = itertools.count()
    batches, model = ((X, Y) for _ in numbers), mlp()
    model.fit(batches, epochs=2, steps_per_epoch=3, verbose=0)
    model.evaluate(batches, steps=2, verbose=0)
    model.predict(batches, steps=1)
    assert (next(numbers), model.optimizer.iterations) == (9, 6)
    model.fit(generate(), verbose=0)
    assert model.optimizer.iterations == 11


class Stop(Exception):
    pass


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The data ends after")
@pytest.mark.parametrize("save_freq", ["epoch", 1])
@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("kind", ["arrays", "mapped", "function", "indexed", "loader"])
def test_a_restart_from_a_checkpoint_is_exact(kind, steps, save_freq, on_disk, tmp_path):
    def train(model, callbacks=(), first=0):
        data = (SOURCES[kind](),) if kind in SOURCES else (on_disk(X) if kind == "mapped" else X, Y, 7)
        return model.fit(*data, epochs=6, verbose=0, callbacks=callbacks, initial_epoch=first, steps_per_epoch=steps)

    def crash(step, logs):
        if model.optimizer.iterations == last:
            raise Stop

    undisturbed, model = fresh(metrics=[gg.metrics.R2Score()]), fresh(metrics=[gg.metrics.R2Score()])
    expected = train(undisturbed).history
    # Twice, so that a run that was itself resumed is resumed too.
    for last in (6, 9):  # noqa: B007
        checkpoint = gg.callbacks.ModelCheckpoint(tmp_path / "last.gguf", save_freq=save_freq)
        with pytest.raises(Stop):
            first = model.history.next_epoch if model.history else 0
            train(model, [checkpoint, gg.callbacks.LambdaCallback(on_train_batch_end=crash)], first)
        model = gg.load_model(tmp_path / "last.gguf")
    first = model.history.next_epoch
    history = train(model, first=first).history
    assert_same(state_of(model), state_of(undisturbed))
    for name, values in expected.items():
        assert_close(history[name], values[first:], 1e-12)


@pytest.mark.parametrize("save_freq", ["epoch", 4])
def test_patience_runs_on_after_a_restart(save_freq, tmp_path):
    def train(model, epochs, first=0):
        callbacks = [
            gg.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2),
            gg.callbacks.EarlyStopping(patience=8),
            gg.callbacks.ModelCheckpoint(tmp_path / "last.gguf", save_freq=save_freq),
        ]
        model.fit(X, Y + 9, 7, epochs, 0, callbacks, validation_data=(X, Y - 9), initial_epoch=first)
        return model

    undisturbed = train(fresh(), 30)
    model = train(fresh(), 2)
    for epochs in (3, 5, 30):
        model = gg.load_model(tmp_path / "last.gguf")
        train(model, epochs, model.history.next_epoch)
    assert model.history.epoch[-1] == 8
    assert model.optimizer.learning_rate == undisturbed.optimizer.learning_rate < 0.0005
    assert_same(state_of(model), state_of(undisturbed))


def test_a_checkpoint_from_inside_an_epoch_skips_nothing_of_other_data(tmp_path):
    mlp().fit(X, Y, 7, verbose=0, callbacks=[gg.callbacks.ModelCheckpoint(tmp_path / "m.gguf", save_freq=3)])
    model = gg.load_model(tmp_path / "m.gguf")
    model.fit(X[:30], Y[:30], 7, verbose=0)
    assert model.optimizer.iterations == 3 + 5


def test_the_next_batch_is_made_while_this_one_trains():
    made, waits = [threading.Event() for _ in BATCHES], []

    def source():
        for event, batch in zip(made, BATCHES, strict=True):
            event.set()
            yield batch

    def wait_for_next(step, logs):
        waits.append(
            all(event.wait(60) for event in made[: step + 2]) and not any(x.is_set() for x in made[step + 2 :])
        )

    mlp().fit(source, verbose=0, callbacks=[gg.callbacks.LambdaCallback(on_train_batch_begin=wait_for_next)])
    assert waits == [True] * 5


def test_a_source_stays_on_one_thread_and_may_run_the_model():
    model, closed = mlp(), []

    def source():
        database = sqlite3.connect(":memory:")
        try:
            while True:
                yield X, model.predict(X) + database.execute("select 1").fetchone()[0]
        finally:
            database.close()
            closed.append(True)

    model.fit(source, epochs=3, steps_per_epoch=2, verbose=0)
    assert (model.optimizer.iterations, closed) == (6, [True])


@pytest.mark.parametrize("good", [0, 2])
@pytest.mark.parametrize("error", [Stop, KeyboardInterrupt, ShapeError])
def test_a_source_raises_its_own_exception(error, good):
    def source():
        yield from BATCHES[:good]
        raise error("mine")

    model = mlp()
    for call in (model.fit, model.evaluate, model.predict, lambda x: mlp().fit(X, Y, validation_data=x)):
        with pytest.raises(error, match=r"^mine$") as caught:
            call(source)
        assert caught.traceback[-1].name == "source"
    assert model.optimizer.iterations == good


def test_an_end_inside_an_epoch_ends_the_thread(on_disk):
    def stop(step, logs):
        model.stop_training = True

    def interrupt(step, logs):
        raise KeyboardInterrupt

    model = mlp()
    for data in ((endless,), (on_disk(X), Y, 1)):
        model.fit(*data, epochs=3, verbose=0, callbacks=[gg.callbacks.LambdaCallback(on_train_batch_end=stop)])
        with pytest.raises(KeyboardInterrupt):
            model.fit(*data, verbose=0, callbacks=[gg.callbacks.LambdaCallback(on_train_batch_end=interrupt)])
    assert model.optimizer.iterations == 4


def spent():
    batches = generate()
    return lambda: batches


@pytest.mark.parametrize(
    ("arguments", "error", "message", "steps"),
    [
        (lambda: {"x": generate(), "epochs": 2}, ArgumentError, "read once.*without calling it", 0),
        (lambda: {"x": generate, "epochs": 2, "validation_data": generate()}, ArgumentError, "`validation_steps`", 0),
        (lambda: {"x": generate(), "epochs": 3, "steps_per_epoch": 2}, DataError, "ran dry after 5 batches", 5),
        (lambda: {"x": spent(), "epochs": 2}, DataError, "gave no batch", 5),
        (lambda: {"x": lambda: BATCHES[:0]}, DataError, "gave no batch", 0),
        (lambda: {"x": lambda: 3}, ArgumentError, "must yield batches, but it returned 3", 0),
        (lambda: {"x": lambda: [(X, Y, WEIGHTS, Y)]}, ArgumentError, "batch 0 of `x`: A batch must be.*4 items", 0),
        (lambda: {"x": lambda: [X]}, ArgumentError, "batch 0 of `x`: `y`.* is missing", 0),
        (lambda: {"x": lambda: [(X, Y), (X[:, 1:], Y)]}, ShapeError, r"batch 1 of `x`: `x` must have the shape", 1),
        (lambda: {"x": lambda: [(X, Y), (X, Y * np.inf)]}, DataError, "batch 1 of `x`: `y` must be finite.*row 0", 1),
        (lambda: {"x": BATCHES}, ShapeError, "list of batches.*`lambda: batches`", 0),
        (lambda: {"x": UserList(zip(X, Y, strict=True))}, ShapeError, r"got \(6,\).*rows in a DataLoader", 0),
        (lambda: {"x": lambda: [(Attached(), Y)]}, ArgumentError, "batch 0 of `x`: `Attached` cannot.*detach", 0),
        (lambda: {"x": X, "y": Attached()}, ArgumentError, "`y` cannot be read as an array: .*detach", 0),
        (lambda: {"x": generate, "y": Y}, ArgumentError, "`y` cannot go with a source", 0),
        (lambda: {"x": generate, "sample_weight": WEIGHTS}, ArgumentError, "`sample_weight` cannot", 0),
        (lambda: {"x": generate, "validation_split": 0.5}, ArgumentError, "`validation_split` cannot", 0),
        (lambda: {"x": generate, "validation_steps": 2}, ArgumentError, "needs `validation_data`", 0),
        (lambda: {"x": generate, "steps_per_epoch": 0}, ArgumentError, "`steps_per_epoch` must be", 0),
    ],
)
def test_a_source_that_cannot_serve_says_why(arguments, error, message, steps):
    model = mlp()
    with pytest.raises(error, match=message):
        model.fit(**arguments(), verbose=0)
    assert model.optimizer.iterations == steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"x": generate, "steps_per_epoch": 6}, "ends after 5 .* `steps_per_epoch=6`"),
        (lambda: {"x": Loader(), "steps_per_epoch": 6}, "ends after 5"),
        (lambda: {"x": Indexed(), "steps_per_epoch": 6}, "ends after 5"),
        (lambda: {"x": generate, "validation_data": Indexed(), "validation_steps": 6}, "`validation_steps=6`"),
        (lambda: {"x": generate, "batch_size": 4}, "`batch_size` has no effect"),
    ],
)
def test_what_keras_lets_pass_trains_whole_passes_with_a_warning(arguments, message):
    model = mlp()
    with pytest.warns(UserWarning, match=message):
        model.fit(**arguments(), epochs=2, verbose=0)
    assert model.optimizer.iterations == 10


def test_bad_labels_and_ragged_predictions_are_named():
    model = classifier()
    with pytest.raises(DataError, match=r"batch 1 of `x`: .*row 2 has 3"):
        model.fit(lambda: [(X, LABELS), (X[:3], [0, 1, 3])], verbose=0)
    assert model.optimizer.iterations == 1
    for call in (model.evaluate, model.predict):
        with pytest.warns(UserWarning, match="`batch_size` has no effect"):
            call(lambda: [(X, LABELS)], batch_size=4, verbose=0)
    with pytest.raises(ShapeError, match=r"\(2, 1\) and \(3, 1\)"):
        gg.Sequential([gg.Input((None, 1)), L.Dense(1)]).predict(lambda: [normal(1, 2, 1), normal(1, 3, 1)])


# Memory-mapped arrays


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, np.float64, np.float16, np.asfortranarray, lambda x: x.astype(">f4")])
def test_mapped_arrays_give_what_arrays_in_memory_give(form, on_disk, backend, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_BATCHES", 2)
    x, results = form(X), []
    for store in (on_disk, np.asarray):
        model, data = fresh(classifier, backend=backend), (store(x), store(LABELS))
        options = {"epochs": 2, "batch_size": 6, "validation_split": 0.25, "verbose": 0}
        history = model.fit(*data, sample_weight=store(WEIGHTS), **options).history
        model.fit(*data, class_weight={0: 2}, shuffle=False, **options)
        loss = gg.Trainer(model).step(data[0][:6], data[1][:6])
        results.append([history, loss, state_of(model), model.evaluate(*data, 6, 0), model.predict(data[0][::2], 6)])
    assert_same(*results)


@pytest.mark.slow
def test_a_mapped_array_is_never_copied_whole(on_disk):
    x, y = on_disk(np.ones((30_000, 600), np.uint8)[:, ::-1]), on_disk(np.eye(300, dtype=bool)[integers(300, 30_000)])
    model = gg.Sequential([L.Dense(1), L.Dense(300, "softmax")])
    model.compile("sgd", "categorical_crossentropy")
    narrow = gg.Sequential([L.Dense(1)])
    tracemalloc.start()
    try:
        model.fit(x, y, 64, verbose=0, validation_split=0.5, class_weight={0: 2})
        model.evaluate(x, y, 64, 0)
        narrow.predict(x, 64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 1.5


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_bad_row_in_a_file_is_named_before_it_trains(shuffle, on_disk, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_BATCHES", 1)
    x, labels = X.astype(float), LABELS.copy()
    x[29, 4], labels[29] = 1e300, 3
    for data, message in (((x, LABELS), r"row 29 has 1e\+300, at position \(4,\)"), ((X, labels), "row 29 has 3")):
        model = fresh(classifier)
        with pytest.raises(DataError, match=message), warnings.catch_warnings():
            warnings.simplefilter("error")
            model.fit(*map(on_disk, data), 7, shuffle=shuffle, verbose=0)
        place = (
            np.random.default_rng([runtime_of(model).random.seed, 0]).permutation(33).tolist().index(29)
            if shuffle
            else 29
        )
        assert model.optimizer.iterations == place // 7
    with pytest.raises(DataError, match="row 29"):
        model.predict(on_disk(x), 7)
    # Rows that are not asked for are not read.
    assert model.predict(on_disk(x), 7, steps=4).shape == (28, 3)


@pytest.mark.parametrize("size", [1, 2, 5, 1000, 2**16 + 1, 2**17])
def test_a_computed_shuffle_is_a_permutation_that_mixes(size):
    first, second = (order.Permutation(size, np.random.default_rng(seed)) for seed in (0, 1))
    values = np.concatenate([first[start : min(start + 999, size)] for start in range(0, size, 999)])
    assert_same(np.sort(values), np.arange(size))
    assert_same(first[0:size], values)
    for other in (np.arange(size), np.roll(values, 1), second[0:size]) if size >= 1000 else ():
        assert abs(np.corrcoef(values, other)[0, 1]) < 4 / size**0.5


def test_every_row_trains_once_under_a_computed_shuffle(monkeypatch):
    monkeypatch.setattr(order, "_MOST_STORED", 10)
    model = gg.Sequential([gg.Input((33,)), L.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(gg.optimizers.SGD(1), gg.losses.MeanAbsoluteError(reduction="sum"))
    model.fit(np.eye(33), np.full(33, 100), 7, 2, 0)
    assert_same(model.get_weights(), [np.full((33, 1), 2)])
