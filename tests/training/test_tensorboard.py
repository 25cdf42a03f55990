"""What the TensorBoard callback writes, read back by TensorBoard itself, beside what Keras writes."""

import json
import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet import callbacks as C
from tests.helpers import integers, mlp, normal, python

FIT = """
def fit(K, folder):
    import numpy as np

    ids, L = K.Input((2,), dtype="int32", name="ids"), K.layers
    hidden = L.Flatten(name="flat")(L.Embedding(5, 3, K.initializers.Constant(0.5), name="table")(ids))
    model = K.Model(ids, L.Dense(1, kernel_initializer="ones", name="head")(hidden))
    model.compile(K.optimizers.SGD(K.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)), "mse", metrics=["mae"])
    x, y = np.arange(24).reshape(12, 2) % 5, np.arange(12.0) / 6
    board = K.callbacks.TensorBoard(folder, histogram_freq=2, write_images=True, update_freq="batch")
    model.fit(x, y, 4, 3, 0, [board], validation_data=(x[:4], y[:4]), shuffle=False)
    return model
"""
READ = """
import json, sys
import keras
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.compat.proto import graph_pb2
from tensorboard.plugins import base_plugin
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin, _read_tensor_tsv_file
from tensorboard.util.tensor_util import make_ndarray

root, found = sys.argv[1], {}
fit(keras, f"{root}/keras")
reader = EventMultiplexer(tensor_size_guidance=dict.fromkeys(["scalars", "histograms", "images"], 0))
reader.AddRunsFromDirectory(root).Reload()
for plugin in ("scalars", "histograms", "images"):
    for run, tags in reader.PluginRunToTagToContent(plugin).items():
        for tag in tags:
            events = [(x.step, make_ndarray(x.tensor_proto)) for x in reader.Tensors(run, tag)]
            value = {"scalars": float, "histograms": lambda x: float(x[:, 2].sum()), "images": lambda x: 0}[plugin]
            found.setdefault(run, {})[tag] = [(step, value(x)) for step, x in events]
found["graph"] = [(x.name, x.op, *x.input) for x in reader.Graph("ours/train").node]
(config,) = ProjectorPlugin(base_plugin.TBContext(logdir=f"{root}/more"))._read_latest_config_files(
    [(".", f"{root}/more")]
)[0].values()
found["tables"] = [
    (x.tensor_name, x.metadata_path, _read_tensor_tsv_file(f"{root}/more/{x.tensor_path}").tolist())
    for x in config.embeddings
]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def written(tensorflow, tmp_path_factory):
    """The events by run and tag, and the model of the run "more"."""
    root = tmp_path_factory.mktemp("logs")
    exec(FIT, scope := {})
    scope["fit"](gg, root / "ours")

    L = gg.layers
    model = gg.Sequential([gg.Input((1,)), L.Embedding(4, 2, name='wö"rds'), L.Flatten(), L.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["f1_score"])
    board = C.TensorBoard(root / "more", 0, False, False, True, 2, 0, 1, {'wö"rds': "labels.tsv"})
    note = C.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(note="text"))
    x, y = integers(4, 8, 1), integers(2, 8)
    model.fit(x, y, 4, 1, 0, [note, board])
    with pytest.raises(ZeroDivisionError):
        model.fit(x, y, 4, 3, 0, [board, C.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)], initial_epoch=1)
    assert pickle.loads(pickle.dumps(board)).get_config() == board.get_config()
    return json.loads(tensorflow("-c", FIT + READ, root).splitlines()[-1]), model


@pytest.mark.parametrize("run", ["train", "validation"])
def test_the_folders_tags_steps_and_numbers_are_those_of_keras(run, written):
    ours, theirs = (written[0][f"{who}/{run}"] for who in ("ours", "keras"))
    assert set(ours) == set(theirs) > {"epoch_loss", "epoch_mae"}
    for tag, events in theirs.items():
        np.testing.assert_allclose(ours[tag], events, 1e-4, err_msg=tag)


def test_the_graph_has_the_layers(written):
    expected = [["ids", "InputLayer"], ["table", "Embedding", "ids"], ["flat", "Flatten", "table"]]
    assert written[0]["graph"] == [*expected, ["head", "Dense", "flat"]]


def test_a_second_run_adds_to_the_first_and_an_error_loses_nothing(written):
    events, model = written[0]["more/train"], written[1]
    assert [step for step, _ in events["batch_loss"]] == [step for step, _ in events["batch_steps_per_second"]]
    assert [step for step, _ in events["batch_loss"]] == [2, 4]
    assert [step for step, pace in events["epoch_steps_per_second"] if pace > 0] == [0, 1]
    assert events["epoch_f1_score/1"][1] == pytest.approx([1, model.history.history["f1_score"][0][1]])
    assert "epoch_note" not in events
    ((name, labels, table),) = written[0]["tables"]
    assert (name, labels, table) == ('wö"rds', "labels.tsv", model.get_weights()[0].tolist())


def test_what_cannot_be_written_is_said_before_training(tmp_path):
    (tmp_path / "file").touch()
    boards = {
        gg.errors.FileAccessError: C.TensorBoard(tmp_path / "file"),
        gg.errors.ArgumentError: C.TensorBoard(tmp_path, embeddings_freq=1, embeddings_metadata={"absent": "x.tsv"}),
    }
    for error, board in boards.items():
        with pytest.raises(error):
            (model := mlp()).fit(normal(4, 6), normal(4, 3), callbacks=[board])
        assert model.optimizer.iterations == 0
    with pytest.raises(gg.errors.ArgumentError, match="local folder"):
        C.TensorBoard("gs://bucket/logs")
    with pytest.warns(UserWarning, match="model.profile"):
        C.TensorBoard(profile_batch=(2, 4))


@pytest.mark.slow
def test_without_the_extra_the_error_names_it(tmp_path):
    code = """
        sys.modules["tensorboardX"] = None
        mlp().fit(normal(4, 6), normal(4, 3), callbacks=[gg.callbacks.TensorBoard(sys.argv[1])])
    """
    assert "MissingExtraError: TensorBoard needs tensorboardX" in python(code, tmp_path, check=False).stderr
