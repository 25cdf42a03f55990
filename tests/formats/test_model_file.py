import copy
import ctypes
import errno
import json
import os
import pickle

import gguf
import numpy as np
import pytest

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.backend import ggml
from ggnet.formats.gguf import archive
from tests.helpers import assert_same, classifier, integers, mlp, normal, python, state_of

X, Y, LABELS = normal(20, 6), normal(20, 3, seed=1), integers(3, 20)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@pytest.mark.slow
def test_saving_and_loading_again_and_again_in_new_processes(path):
    model = classifier(L.BatchNormalization(), L.Dropout(0.3), metrics=["accuracy"])
    model.fit(X, LABELS, 8, 2, 0)
    model.save(path)
    code = """
        model = gg.load_model(sys.argv[1])
        model.save(sys.argv[1])
        print([model.predict(normal(20, 6)).tolist(), model.evaluate(normal(20, 6), integers(3, 20), verbose=0)])
    """
    original = path.read_bytes()
    for _ in range(2):
        assert json.loads(python(code, path).stdout) == [
            model.predict(X).tolist(),
            model.evaluate(X, LABELS, verbose=0),
        ]
    assert path.read_bytes() == original


def test_a_run_resumes_exactly_in_a_new_process(path):
    schedule = gg.optimizers.schedules.CosineDecay(0.001, 9, warmup_target=0.01, warmup_steps=2)
    optimizer = gg.optimizers.AdamW(schedule, 0.1, gradient_accumulation_steps=4)
    whole = mlp(L.BatchNormalization(), L.Dropout(0.3), optimizer=optimizer)
    optimizer.exclude_from_weight_decay([whole.weights[0]], ["gamma"])
    half = copy.deepcopy(whole)
    whole.fit(X, Y, 8, 4, 0)
    half.fit(X, Y, 8, 2, 0)
    half.save(path)
    python(
        "m = gg.load_model(sys.argv[1]); m.fit(normal(20, 6), normal(20, 3, seed=1), 8, 2, 0); m.save(sys.argv[1])",
        path,
    )
    assert_same(state_of(gg.load_model(path)), state_of(whole))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_train_on_alike_and_apart(duplicate):
    model = mlp(L.Dropout(0.3)).freeze("hidden")
    model.fit(X, Y, 8, verbose=0)
    other, before = duplicate(model), state_of(model)
    other.fit(X, Y, 8, verbose=0)
    assert_same(state_of(model), before)
    model.fit(X, Y, 8, verbose=0)
    assert_same(state_of(other), state_of(model))


def test_what_is_kept_and_what_can_be_left_out(path):
    model = mlp(metrics=[gg.metrics.R2Score(None)])
    model.fit(
        X,
        Y,
        epochs=2,
        verbose=0,
        callbacks=[gg.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(odd=np.nan))],
    )
    model.optimizer.learning_rate = 0.5
    model.save(path)
    size, loaded = path.stat().st_size, gg.load_model(path)
    assert loaded.history.to_frame().to_csv() == model.history.to_frame().to_csv()
    assert loaded.optimizer.learning_rate == 0.5
    assert gg.load_model(path, compile=False).optimizer is None
    model.save(path, include_optimizer=False)
    assert path.stat().st_size < size
    assert gg.load_model(path).optimizer.iterations == 0
    with pytest.raises(errors.FileAccessError, match="exists"):
        model.save(path, overwrite=False)


def test_a_history_that_was_edited_never_makes_a_file_unreadable(path):
    model = mlp()
    history = model.fit(normal(4, 6), normal(4, 3), epochs=2, verbose=0)
    history.history["loss"] += [0.5]
    history.history |= {"flags": [np.True_], "none": [], "odd": [{1}]}
    history.params["note"], history.extra = "mine", 1
    model.save(path)
    assert gg.load_model(path).history.history == {"loss": history.history["loss"], "flags": [True], "odd": ["{1}"]}
    model.history = {"loss": [1]}
    with pytest.warns(UserWarning, match="left out"):
        model.save(path)
    assert gg.load_model(path).history is None


def test_loading_draws_no_seeds(path):
    mlp().save(path)
    weights = []
    for loads in (0, 2):
        gg.utils.set_random_seed(3)
        [gg.load_model(path) for _ in range(loads)]
        weights.append(mlp().get_weights())
    assert_same(*weights)


def test_new_layers_can_join_loaded_ones(path):
    gg.utils.clear_session()
    gg.Sequential([gg.Input((6,)), L.Dense(2), L.Dense(2)]).save(path)
    gg.utils.clear_session()
    assert [layer.name for layer in (gg.load_model(path) >> L.Dense(1)).layers] == ["dense", "dense_1", "dense_2"]


def own_loss(y_true, y_pred):
    return ops.mean(ops.abs(y_true - y_pred) ** 3, -1)


def test_without_its_custom_loss_a_model_predicts_and_loses_nothing(path):
    model = mlp(loss=own_loss)
    model.fit(X, Y, verbose=0)
    model.save(path)
    loaded = gg.load_model(path)
    assert_same(loaded.predict(X), model.predict(X))
    for call in (loaded.fit, loaded.evaluate):
        with pytest.raises(errors.StateError, match=r"custom_objects=\{'own_loss'"):
            call(X, Y)
    pickle.loads(pickle.dumps(loaded)).save(path)
    restored = gg.load_model(path, {"own_loss": own_loss})
    for one in (model, restored):
        one.fit(X, Y, verbose=0)
    assert_same(state_of(restored), state_of(model))


class Halving(gg.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / 2**step


def test_without_its_custom_schedule_a_model_loses_nothing(path):
    model = mlp(optimizer=gg.optimizers.Adam(Halving()))
    model.fit(X, Y, 8, verbose=0)
    model.save(path)
    gg.load_model(path).save(path)
    assert_same(state_of(gg.load_model(path, {"Halving": Halving})), state_of(model))


class Deep(L.Layer):
    def build(self, input_shape):
        self.block = self.add_weight((2, 1, 3, 1, 2, 3), name="block")

    def call(self, x):
        return ops.matmul(x, ops.reshape(self.block, (6, 6)))


def test_other_readers_open_the_file_whatever_its_names_and_shapes(path):
    long = "\u00e9\u4e2d" * 40
    model = mlp(L.Dense(6, name=f"a{long}"), L.Dense(6, name=f"b{long}"), Deep(name='"\0\n{}'))
    model.fit(X, Y, verbose=0)
    model.save(path)
    assert_same(gg.load_model(path, {"Deep": Deep}).named_weights(), model.named_weights())
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    assert_same(tensors["head/kernel"], model.named_weights()["head/kernel"])

    class Parameters(ctypes.Structure):
        _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))

    base = ggml.library("base")
    open_file, count = base["gguf_init_from_file"], base["gguf_get_n_tensors"]
    open_file.restype = ctypes.c_void_p
    handle = open_file(bytes(path), Parameters(True, None))
    assert handle
    assert count(ctypes.c_void_p(handle)) == len(tensors)


def test_load_weights_goes_by_structure(path):
    model = mlp(L.BatchNormalization())
    model.fit(X, Y, verbose=0)
    model.save_weights(path)
    other = gg.Sequential([gg.Input((6,)), L.Dense(8), L.BatchNormalization(trainable=False), L.Dense(3)])
    other.load_weights(path)
    assert_same(other.get_weights(), model.get_weights())
    for wrong, message in [
        (mlp(L.BatchNormalization(), outputs=4), "'head/kernel'"),
        (mlp(L.BatchNormalization(scale=False)), "beta"),
        (mlp(L.BatchNormalization()) >> L.Dense(1, name="more"), "'more/kernel'"),
    ]:
        before = wrong.get_weights()
        with pytest.raises(errors.ShapeError, match=message):
            wrong.load_weights(path)
        assert_same(wrong.get_weights(), before)
    with pytest.raises(errors.FileFormatError, match="only weights"):
        gg.load_model(path)


def test_damage_is_always_noticed(path):
    model = mlp()
    model.fit(X, Y, verbose=0)
    model.save(path)
    whole, generator = path.read_bytes(), np.random.default_rng(0)
    for size in range(0, len(whole) - 32, 97):
        path.write_bytes(whole[:size])
        with pytest.raises(errors.FileFormatError):
            gg.load_model(path)
    for place in [*range(200), *generator.integers(0, len(whole), 400)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << generator.integers(8)
        path.write_bytes(damaged)
        try:
            loaded = gg.load_model(path)
        except errors.FileFormatError:
            continue
        assert_same(state_of(loaded), state_of(model))


def test_foreign_missing_and_future_files(path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"m\.gguf"):
        gg.load_model(path)
    for content, message in [(b"", "empty"), (b"PK\x03\x04....", "zip archive"), (pickle.dumps(1), "not a GGUF file")]:
        path.write_bytes(content)
        with pytest.raises(errors.FileFormatError, match=message):
            gg.load_model(path)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "_ARCHITECTURE", "llama")
        mlp().save(path)
    with pytest.raises(errors.FileFormatError, match="'llama', not a ggnet model"):
        gg.load_model(path)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 99)
        mlp().save(path)
    with pytest.raises(errors.FileFormatError, match=r"version 99.*Upgrade"):
        gg.load_model(path)


@pytest.mark.parametrize(
    "entry",
    [
        {"function": "os.system"},
        {"class": "subprocess.Popen", "id": 0, "config": {}},
        {"class": "layer.Dense", "id": 0, "config": {"units": "x"}},
        3,
    ],
)
def test_a_file_can_only_name_what_ggnet_knows(entry, path):
    archive.write(str(path), {"model": entry}, {})
    with pytest.raises(errors.FileFormatError):
        gg.load_model(path)


def test_a_full_disk_leaves_the_earlier_file(path, monkeypatch):
    first = mlp()
    first.save(path)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    # A network's file system may say so only when it is synced.
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(errors.FileAccessError, match="No space"):
        mlp().save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(gg.load_model(path).get_weights(), first.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("on_limit", ["SIG_DFL", "SIG_IGN"])
def test_a_save_that_is_killed_or_cut_short_leaves_the_earlier_file(path, on_limit):
    first = mlp()
    first.save(path)
    code = f"""
        import resource, signal, gguf
        signal.signal(signal.SIGXFSZ, signal.{on_limit})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model = mlp(L.Dense(500))
        model.save(sys.argv[1] + ".whole")
        limit = __import__("os").path.getsize(sys.argv[1] + ".whole") - 3000
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        model.save(sys.argv[1])
    """
    done = python(code, path, check=False)
    assert done.returncode < 0 if on_limit == "SIG_DFL" else "FileAccessError" in done.stderr
    assert_same(gg.load_model(path).get_weights(), first.get_weights())
