"""`gg.utils.Dataset` and the functions that make one."""

import codecs
import itertools
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ggnet as gg
from ggnet import layers as L
from ggnet import utils
from ggnet.base import tree
from ggnet.errors import ArgumentError, DataError, FileFormatError, MissingFileError, ShapeError
from ggnet.utils import Dataset
from tests.data import pipelines
from tests.data.pipelines import X, Y

CASES = pipelines.cases(Dataset, utils)


@pytest.fixture(scope="module")
def recorded(tensorflow, tmp_path_factory):
    pipelines.make_folders(root := tmp_path_factory.mktemp("folders"))
    tensorflow(pipelines.__file__, root)
    return root, pickle.loads((root / "expected.pickle").read_bytes())


@pytest.fixture
def folders(tmp_path, monkeypatch):
    pipelines.make_folders(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", CASES)
def test_a_pipeline_gives_what_tensorflow_gives(recorded, monkeypatch, name):
    monkeypatch.chdir(recorded[0])
    # libpng rounds a grey level down, and Pillow to the nearest.
    tolerance = 1 if name == "images grey" else 0
    for number, (ours, theirs) in enumerate(zip(pipelines.record(CASES[name]()), recorded[1][name], strict=True)):
        assert ours[2] == theirs[2] and theirs[3] in (None, ours[3])
        assert theirs[1] in (ours[1], -2) or name == "batches"
        if "shuffled" in name and number == 0:
            for items in (ours[0], theirs[0]):
                items.sort(key=lambda item: item[0] if isinstance(item[0], bytes) else item[0].sum())
        assert tree.outline(ours[0]) == tree.outline(theirs[0])
        for a, b in zip(tree.leaves(ours[0]), tree.leaves(tree.aligned(ours[0], theirs[0])), strict=True):
            assert (type(a), np.asarray(a).dtype) == (type(b), np.asarray(b).dtype)
            if np.asarray(a).dtype.kind == "f":
                np.testing.assert_allclose(a, b, atol=tolerance + 1e-5 * np.abs(b).max(), rtol=0)
            else:
                np.testing.assert_array_equal(a, b)


def test_a_dataset_of_tensorflow_trains_as_ours_does(recorded):
    for ours, theirs in zip(pipelines.trained(Dataset.from_tensor_slices((X, Y))), recorded[1]["trained"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_a_layer_in_the_map_of_tensorflow_says_what_to_do(recorded):
    message, batches = recorded[1]["doubled"]
    assert "Dataset.from_generator" in message
    np.testing.assert_array_equal(batches, [2 * X])


def values(dataset):
    return [item.tolist() for item in dataset]


@given(st.integers(0, 30), st.integers(1, 40), st.integers(1, 8), st.booleans())
def test_a_shuffle_keeps_all_and_reaches_only_as_far_as_its_buffer(count, buffer, size, is_mapped):
    source = Dataset.range(count)
    dataset = (source.map(lambda x: x) if is_mapped else source).shuffle(buffer).batch(size)
    order = [row for batch in values(dataset) for row in batch]
    assert sorted(order) == list(range(count)) and len(dataset) == len(values(dataset))
    assert all(row < place + buffer for place, row in enumerate(order))


@pytest.mark.parametrize(
    "use",
    [
        lambda windows: list(windows.batch(2)),
        lambda windows: list(windows.unbatch()),
        lambda windows: list(windows.as_numpy_iterator()),
        lambda windows: windows.element_spec,
    ],
)
def test_windows_that_are_taken_for_arrays_say_what_to_do(use):
    with pytest.raises(DataError, match="flat_map"):
        use(Dataset.range(6).window(2))


def test_a_model_refuses_windows_and_trains_on_their_batches():
    windows, model = Dataset.from_tensor_slices(X).window(4, 1, drop_remainder=True), gg.Sequential([L.GRU(2)])
    model.compile("adam", "mse")
    with pytest.raises(TypeError, match="got Dataset"):
        model.predict(windows, verbose=0)
    batches = windows.flat_map(lambda window: window.batch(4)).map(lambda rows: (rows[:3], rows[3])).batch(8)
    model.fit(batches, epochs=2, verbose=0)
    assert model.optimizer.iterations == 6
    expected = model.predict(np.stack([X[start : start + 3] for start in range(20)]), verbose=0)
    np.testing.assert_allclose(model.predict(batches, verbose=0), expected, atol=1e-6)


def test_a_missing_method_gets_the_nearest():
    with pytest.raises(AttributeError, match=r"gg\.utils\.Dataset has no 'ragged_batch'.*padded_batch"):
        Dataset.range(6).ragged_batch(2)


def test_shuffles_change_with_each_pass_and_follow_their_seeds():
    one, same = (Dataset.range(30).shuffle(30, seed=1) for _ in range(2))
    assert values(one) == values(same)
    assert values(one.take(30)) != values(one.take(30))
    for fixed in (Dataset.range(30).shuffle(30, reshuffle_each_iteration=False), one.cache()):
        assert values(fixed) == values(fixed) != list(range(30))


def test_elements_act_as_tensors_and_never_change_their_source():
    def halve(x, text):
        x /= 2
        return x, text

    x = np.ones((3, 2), np.float32)
    dataset = Dataset.from_tensor_slices((x, pd.Series(["é", "b", "c"]))).map(halve).batch(2)
    for _ in range(2):
        numbers, texts = next(iter(dataset))
        assert numbers[0][1].numpy() == 0.5 and texts[0].numpy().decode() == texts.numpy()[0].decode() == "é"
        assert [text.numpy() for text in texts] == ["é".encode(), b"b"]
        numbers.numpy()[:] = 7
    assert x.min() == 1 and dataset.cardinality().numpy() == 2
    assert [(spec.shape, spec.dtype) for spec in dataset.element_spec] == [((None, 2), "float32"), ((None,), "string")]


def test_a_cache_keeps_only_a_whole_pass():
    calls = []
    dataset = Dataset.range(4).map(lambda x: calls.append(x) or x).cache()
    assert values(dataset.take(2)) == [0, 1] and values(dataset) == values(dataset) == [0, 1, 2, 3]
    assert len(calls) == 6


def test_a_generator_is_called_for_each_pass_and_may_refill_its_array():
    def count(end):
        buffer = np.zeros(1)
        for buffer[0] in range(end):
            yield buffer

    spec = Dataset.from_tensors([1]).element_spec
    for signature in (None, spec):
        dataset = Dataset.from_generator(count, args=[3], output_signature=signature).batch(3)
        assert values(dataset.repeat(2)) == [[[0], [1], [2]]] * 2
    assert dataset.element_spec.dtype == "int32"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Dataset.from_tensor_slices((X, Y[1:])), ShapeError, "same number of rows"),
        (lambda: Dataset.from_tensor_slices([[1], [1, 2]]), ShapeError, "differ in length"),
        (lambda: Dataset.from_tensor_slices(pd.Series(["a", None])), DataError, "missing strings"),
        (lambda: values(Dataset.range(3).map(np.arange).batch(2)), ShapeError, "padded_batch"),
        (lambda: values(Dataset.range(3).map(np.arange).padded_batch(3, [1])), ShapeError, "cannot pad"),
        (lambda: len(Dataset.range(3).repeat()), TypeError, "infinite"),
        (lambda: Dataset.range(3).batch(0), ArgumentError, "batch_size"),
        (lambda: Dataset.zip(Dataset.range(3), X), ArgumentError, "Dataset"),
        (lambda: utils.split_dataset(X, 20, 20), ArgumentError, "20 and 20 of 23"),
        (lambda: utils.split_dataset(Dataset.range(3).repeat(), 1), ArgumentError, "no end"),
        (lambda: L.Normalization().adapt(Dataset.range(3).repeat()), ArgumentError, "without end"),
        (lambda: small_model().fit(Dataset.from_tensors((X, Y)).repeat()), ArgumentError, "steps_per_epoch"),
        (lambda: utils.pad_sequences([1, 2]), ArgumentError, "list of sequences"),
        (lambda: utils.pad_sequences([[1], ["a"]]), DataError, "sequence 1"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_threads_end_when_a_pass_is_dropped_or_fails(folders):
    before = set(threading.enumerate())
    batches = iter(utils.image_dataset_from_directory("images", batch_size=1, image_size=4).repeat().prefetch(3))
    next(batches)
    started = set(threading.enumerate()) - before
    del batches
    with pytest.raises(ZeroDivisionError):
        values(Dataset.range(50).map(lambda x: 1 // (9 - int(x)), 3).prefetch(2))
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert started and set(threading.enumerate()) <= before


def small_model():
    model = gg.Sequential([gg.Input((2,)), L.Dense(3)])
    model.compile(gg.optimizers.Adam(0.1), "mse")
    return model


class Stop(gg.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def on_train_batch_end(self, batch, logs=None):
        self.steps -= 1
        self.model.stop_training = not self.steps


@pytest.mark.parametrize("stop", [6, 7, 10])
@pytest.mark.parametrize(
    ("finish", "arguments"),
    [
        (lambda x: x.prefetch(2), {}),
        (lambda x: x, {"shuffle": False}),
        (lambda x: x, {"steps_per_epoch": 3}),
        (lambda x: x.repeat(), {"steps_per_epoch": 4}),
        (lambda x: x.filter(lambda *_: True), {"steps_per_epoch": 3}),
    ],
)
def test_a_stopped_run_resumes_exactly_on_a_new_dataset(tmp_path, finish, arguments, stop):
    def fit(model, **more):
        dataset = finish(Dataset.from_tensor_slices((X, X[:, [0, 1, 1]])).shuffle(10).batch(4))
        model.fit(dataset, epochs=5, verbose=0, **arguments, **more)

    small_model().save(tmp_path / "start.gguf")
    whole, part = (gg.load_model(tmp_path / "start.gguf") for _ in range(2))
    fit(whole)
    fit(part, callbacks=[Stop(stop)])
    part.save(tmp_path / "part.gguf")
    part = gg.load_model(tmp_path / "part.gguf")
    fit(part, initial_epoch=part.history.next_epoch)
    np.testing.assert_array_equal(part.get_weights()[0], whole.get_weights()[0])


def test_each_epoch_of_each_fit_has_a_new_order_and_only_equal_seeds_keep_step():
    seen, model = [], small_model()
    parts = [Dataset.range(20).shuffle(20, seed).batch(20) for seed in (1, 1, None, None)]
    dataset = Dataset.zip(*parts).map(lambda *orders: seen.append(values(orders)) or (X, X[:, [0, 1, 1]]))
    for _ in range(2):
        model.fit(dataset, epochs=2, verbose=0)
    epochs = seen[1:3] + seen[4:]
    assert all(a == b for a, b, _, _ in epochs)
    assert len({tuple(order) for orders in epochs for order in orders}) == 4 * 3


def test_normalization_adapts_to_a_dataset_as_to_its_array():
    whole = L.Normalization()
    whole.adapt(X**2)
    rows = Dataset.from_tensor_slices((X**2, Y))
    for source in (rows, rows.batch(5), lambda: iter([X[:3] ** 2, X[3:] ** 2])):
        layer = L.Normalization()
        layer.adapt(source)
        np.testing.assert_allclose(layer.get_weights()[:2], whole.get_weights()[:2], rtol=1e-6)


class Batches(utils.PyDataset):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.threads, self.ends = set(), 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.threads.add(threading.current_thread().name.partition("_")[0])
        return X[5 * index :][:5], X[5 * index :][:5, [0, 1, 1]]

    def on_epoch_end(self):
        self.ends += 1


def test_the_workers_of_a_pydataset_change_no_result():
    results = []
    for arguments in ({}, {"workers": 3}, {"workers": 3, "use_multiprocessing": True}):
        gg.utils.set_random_seed(0)
        model, batches = small_model(), Batches(**arguments)
        model.fit(batches, epochs=2, verbose=0)
        assert batches.ends == 2 and ("ggnet-dataset" in batches.threads) == (arguments == {"workers": 3})
        results.append(model.predict(batches, verbose=0).tolist())
    assert results[0] == results[1] == results[2]


def test_a_pydataset_with_no_length_has_no_end():
    class Endless(utils.Sequence):
        def __init__(self):
            pass

        def __getitem__(self, index):
            return X[:1] + index

    model = small_model()
    np.testing.assert_allclose(model.predict(Endless(), steps=3), model(X[:1] + np.arange(3)[:, None]), rtol=1e-6)


def test_folders_as_people_have_them(folders):
    (folders / "images/empty").mkdir()
    (folders / "images/a/._z.png").write_bytes(b"\0\5\26\7")
    Image.new("CMYK", (3, 3), (0, 255, 255, 0)).save(folders / "images/a/print.JPG")
    with pytest.warns(UserWarning, match="empty"):
        dataset = utils.image_dataset_from_directory(folders / "images", image_size=(4, 4), shuffle=False)
    assert dataset.class_names == ["C", "a", "b", "empty"]
    ((images, labels),) = dataset
    assert labels.tolist() == [0] * 3 + [1] * 4 + [2] * 3 and images[4, 0, 0].tolist() == [255, 0, 0]
    (folders / "texts/x/0.txt").write_bytes(codecs.BOM_UTF8 + b"word")
    assert next(utils.text_dataset_from_directory("texts", None, shuffle=False).as_numpy_iterator())[0] == b"word"


@pytest.mark.parametrize(
    ("function", "name", "change"),
    [
        (utils.image_dataset_from_directory, "images/b/10.png", lambda content: content[:60]),
        (utils.image_dataset_from_directory, "images/b/10.png", lambda content: b""),
        (utils.text_dataset_from_directory, "texts/y/1.txt", lambda content: content.decode().encode("utf-16")),
        (utils.audio_dataset_from_directory, "sounds/y/1.wav", lambda content: content[:20]),
    ],
)
def test_a_file_that_cannot_be_read_is_named(folders, function, name, change):
    (folders / name).write_bytes(change((folders / name).read_bytes()))
    with pytest.raises(FileFormatError, match=name):
        list(function(name.partition("/")[0]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"directory": "nowhere"}, MissingFileError, "nowhere"),
        ({"directory": "nowhere", "labels": None}, MissingFileError, "nowhere"),
        ({"directory": "images/a"}, DataError, "labels=None"),
        ({"label_mode": "binary"}, ArgumentError, "2 classes"),
        ({"class_names": ["a", "c"]}, ArgumentError, "class_names"),
        ({"labels": [0, 1]}, ArgumentError, "2 `labels` for 9 files"),
        ({"validation_split": 0.2}, ArgumentError, "together"),
        ({"validation_split": 0.2, "subset": "both"}, ArgumentError, "seed"),
        ({"validation_split": 0.1, "subset": "validation", "seed": 0}, DataError, "holds out none"),
    ],
)
def test_mistakes_with_folders_are_named(folders, arguments, error, message):
    with pytest.raises(error, match=message):
        utils.image_dataset_from_directory(**{"directory": "images"} | arguments)


def test_padding_scaling_and_packing_are_those_of_keras():
    import keras

    sides = "pre", "post"
    for rows in ([[1, 2, 3], [], [4]], [np.ones((2, 3)) / 2, np.ones((4, 3))]):
        for arguments in itertools.product((None, 2, 5), ("int32", "float32"), sides, sides, (0.0, -1)):
            ours, theirs = (module.pad_sequences(rows, *arguments) for module in (utils, keras.utils))
            np.testing.assert_array_equal(ours, theirs, strict=True)
    assert utils.pad_sequences([["a"], ["b", "c"]], dtype=object, value="").tolist() == [["", "a"], ["b", "c"]]
    for x, axis, order in itertools.product((X * Y[:, None], np.ones((2, 3, 4), np.uint8)), (1, -1), (1, 2)):
        np.testing.assert_array_equal(
            utils.normalize(x, axis, order), keras.utils.normalize(x, axis, order), strict=True
        )
    for parts in ([1], [[1]], [1, 2], [1, 2, 3]):
        assert utils.pack_x_y_sample_weight(*parts) == keras.utils.pack_x_y_sample_weight(*parts)
