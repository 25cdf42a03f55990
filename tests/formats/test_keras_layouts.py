"""Layouts that today's Keras no longer or seldom writes, partial loading, and `keras.applications`."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from tests.formats.keras_cases import X, Y, small
from tests.formats.keras_files import (
    CONFIG,
    members_of,
    randomized,
    saved,
    with_config,
    with_weights,
    write_keras_2_0,
    zipped,
)
from tests.helpers import assert_close, assert_same, normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:(?s).*(differences from Keras|are loaded, but)")]


@pytest.fixture(scope="module")
def theirs():
    return randomized(small)


@pytest.mark.parametrize("backend_name", ["tensorflow", "theano"])
def test_a_file_of_keras_2_0(backend_name, tmp_path):
    def gate(x):
        return keras.ops.clip(0.2 * x + 0.5, 0, 1)

    def draw(K):
        L = K.layers
        recurrent = L.GRU(2, recurrent_activation=gate, reset_after=False)
        return K.Sequential([K.Input((5, 2)), L.Conv1D(3, 2), L.LeakyReLU(0.1), recurrent])

    theirs, x, y = randomized(draw), normal(8, 5, 2), normal(8, 2)
    theirs.compile(keras.optimizers.Adam(keras.optimizers.schedules.InverseTimeDecay(0.05, 1, 0.5)), "mse")
    theirs.fit(x, y, verbose=0)
    weights, (steps, *moments) = theirs.get_weights(), [slot.numpy() for slot in theirs.optimizer.variables]
    state = [steps, *moments[::2], *moments[1::2], *[np.zeros(1)] * len(weights)]
    write_keras_2_0(
        tmp_path / "m.h5", [weights[0][:: -1 if backend_name == "theano" else 1], *weights[1:]], state, backend_name
    )

    ours = gg.load_model(tmp_path / "m.h5")
    assert [layer.name for layer in ours.layers] == ["block_conv", "leak", "gru_1"]
    assert_close(ours.predict(x), np.asarray(theirs(x)))
    for model in ours, theirs:
        model.fit(x, y, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)


def test_the_folders_of_keras_2_13(theirs, tmp_path):
    def renumber(file):
        file.move("layers/dense_1", "layers/dense_2")
        file.move("layers", "_layer_checkpoint_dependencies")

    (tmp_path / "old.keras").write_bytes(zipped(with_weights(members_of(saved(theirs, tmp_path)), renumber)))
    assert_same(gg.load_model(tmp_path / "old.keras").get_weights(), theirs.get_weights())


def test_the_modules_and_call_numbers_of_keras_3_0(tmp_path):
    def draw(K):
        x, shared = K.Input((4,)), K.layers.Dense(4, name="shared")
        return K.Model(x, K.layers.Dense(2)(shared(shared(x))))

    def as_then(config):
        for entry in config["config"]["layers"]:
            entry["module"] = "keras.src.layers.core.dense"
            for node in entry["inbound_nodes"]:
                history = node["args"][0]["config"]["keras_history"]
                history[1] += 3 * (history[0] == "shared")

    theirs = randomized(draw)
    (tmp_path / "old.keras").write_bytes(zipped(with_config(members_of(saved(theirs, tmp_path)), as_then)))
    assert_close(gg.load_model(tmp_path / "old.keras").predict(X), np.asarray(theirs(X)))


def test_a_keras_file_that_was_written_after_an_h5_file(tmp_path):
    (theirs := randomized(small)).compile("adam", "mse")
    theirs.save(tmp_path / "m.h5")
    with pytest.warns(UserWarning, match="Keras:\n- It names no optimizer, so it gets a new RMSprop.$"):
        ours = gg.load_model(saved(theirs, tmp_path))
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(np.mean(np.square(theirs(X) - Y)), rel=1e-5)


def test_an_unzipped_folder(theirs, tmp_path):
    theirs.save(tmp_path / "m", zipped=False)
    assert_same(gg.load_model(tmp_path / "m").get_weights(), theirs.get_weights())
    (tmp_path / "m" / CONFIG).unlink()
    with pytest.raises(errors.FileAccessError, match=CONFIG):
        gg.load_model(tmp_path / "m")
    (tmp_path / "m" / "saved_model.pb").touch()
    with pytest.raises(errors.FileFormatError, match="SavedModel"):
        gg.load_model(tmp_path / "m")


def test_sharded_weights(theirs, tmp_path):
    theirs.save_weights(path := tmp_path / "m.weights.json", max_shard_size=70 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 2
    (ours := small(gg)).load_weights(path)
    assert_same(ours.get_weights(), theirs.get_weights())
    path.write_text(json.dumps({"weight_map": {"/vars": ["../other.weights.h5"]}}))
    with pytest.raises(errors.FileFormatError, match="not in its folder"):
        ours.load_weights(path)


@pytest.fixture(scope="module")
def files(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    theirs.save(folder / "m.h5")
    theirs.save_weights(folder / "m.weights.h5")
    gg.load_model(saved(theirs, folder)).save_weights(folder / "m.gguf")
    return folder


def chain(**widths):
    return gg.Sequential([gg.Input((4,)), *(gg.layers.Dense(width, name=name) for name, width in widths.items())])


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "m.weights.h5", "m.gguf"])
def test_skip_mismatch_takes_what_fits(theirs, files, name):
    before = (ours := chain(first=4, second=2)).get_weights()
    with pytest.raises(errors.ShapeError, match="'second/kernel' has the shape"):
        ours.load_weights(files / name)
    assert_same(ours.get_weights(), before)
    with pytest.warns(UserWarning, match=r"(?s)Skipped.*'second/kernel'.*Skipped.*'second/bias'"):
        ours.load_weights(files / name, skip_mismatch=True)
    assert_same(ours.get_weights(), [*theirs.get_weights()[:2], *before[2:]])


@pytest.mark.parametrize("name", ["m.h5", "m.gguf"])
def test_by_name(theirs, files, name):
    before = (ours := chain(head=4, new=4, hidden=3)).get_weights()
    with pytest.raises(errors.ShapeError, match="'hidden/kernel' has the shape"):
        ours.load_weights(files / name, by_name=True)
    assert_same(ours.get_weights(), before)
    with pytest.warns(UserWarning, match="Skipped.*'hidden/kernel'"):
        ours.load_weights(files / name, True, by_name=True)
    assert_same(ours.get_weights(), [*theirs.get_weights()[2:], *before[2:]])
    with pytest.warns(UserWarning, match="nothing has changed"):
        chain(other=4).load_weights(files / name, by_name=True)


def test_what_cannot_go_by_order_or_by_name(files):
    with pytest.raises(errors.ShapeError, match=r"2 layers with weights, and the model has 1.*by_name=True"):
        chain(head=4).load_weights(files / "m.h5")
    with pytest.raises(errors.ArgumentError, match=r"`by_name` needs an \.h5 file"):
        chain(head=4).load_weights(files / "m.weights.h5", by_name=True)
    with pytest.warns(UserWarning, match="head, hidden in another order"):
        chain(head=4, hidden=4).load_weights(files / "m.h5")


def test_an_h5_file_is_held_to_the_limits(files, tmp_path):
    def attribute(name, value):
        return lambda file: file["model_weights" if name == "layer_names" else "/"].attrs.create(name, value)

    for change, why in [
        (attribute("model_config", "[" * 1000), "1,000 levels of nesting"),
        (attribute("model_config", "{"), "model_config is not JSON"),
        (attribute("layer_names", ["head"]), "has 1 layers with weights, and the model has 2"),
        (attribute("keras_version", "1.2.2"), "Keras 1.2.2. Build the model"),
        (lambda file: file["model_weights/head"].clear(), "lists the weight .*head/kernel', but lacks it"),
    ]:
        (path := tmp_path / "m.h5").write_bytes((files / "m.h5").read_bytes())
        with h5py.File(path, "r+") as file:
            change(file)
        with pytest.raises(errors.FileFormatError, match=why):
            gg.load_model(path)


def test_many_vocabularies_cannot_exhaust_the_memory(files, tmp_path):
    many = {f"assets/layers/{number}/vocabulary.txt": bytes(15 << 20) for number in range(5)}
    (tmp_path / "m.keras").write_bytes(zipped(members_of(files / "m.keras") | many, zipfile.ZIP_DEFLATED))
    with pytest.raises(errors.FileFormatError, match=r"vocabulary.txt declares 15.7 MB"):
        gg.load_model(tmp_path / "m.keras")


def parts_of_applications(K):
    from keras.src.applications import convnext, inception_resnet_v2

    x = K.Input((4, 4, 3))
    h = convnext.ConvNeXtBlock(3, drop_path_rate=0.5, name="block")(convnext.PreStem(name="stem")(x))
    return K.Model(x, inception_resnet_v2.CustomScaleLayer(0.2)([x, h]))


@pytest.mark.parametrize(
    "draw",
    [
        parts_of_applications,
        lambda K: K.applications.MobileNetV3Small((32, 32, 3), 0.25, weights=None, include_top=False),
    ],
    ids=["parts", "MobileNetV3"],
)
def test_applications(draw, tmp_path):
    theirs = randomized(draw)
    x = 100 * normal(2, *theirs.input_shape[1:])
    expected = theirs.predict(x, verbose=0)
    assert not np.allclose(*expected, rtol=0.01)
    for name in "m.keras", "m.h5":
        theirs.save(tmp_path / name)
        gg.load_model(tmp_path / name).save(tmp_path / "m.gguf")
        assert_close(gg.load_model(tmp_path / "m.gguf").predict(x), expected)


def test_stochastic_depth_drops_whole_rows_in_training(tmp_path):
    from keras.src.applications.convnext import StochasticDepth

    ours = gg.load_model(saved(keras.Sequential([keras.Input((4,)), StochasticDepth(0.5)]), tmp_path))
    ratios = ours(np.tile(Y, (8, 1)), training=True) / np.tile(Y, (8, 1))
    assert {tuple(row) for row in ratios.round(4)} == {(0, 0, 0, 0), (2, 2, 2, 2)}
