import itertools

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.callbacks import BlockPruning, EarlyStopping, LambdaCallback
from ggnet.errors import ArgumentError
from ggnet.export import export_c
from tests.helpers import assert_same, mlp, normal

X, Y = normal(64, 5, 8), normal(64, 5, 3, seed=1)


def network(optimizer="adam", **options):
    model = gg.Sequential([
        gg.Input((5, 8)),
        L.Conv1D(16, 2, padding="causal", name="conv"),
        L.GRU(16, return_sequences=True, name="gru"),
        gg.Sequential([L.LSTM(8, return_sequences=True, name="lstm"), L.Conv1DTranspose(32, 1, name="up")], name="in"),
        L.Dense(3, name="head"),
    ])  # fmt: skip
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, **options):
    return model.fit(X, Y, 8, verbose=0, callbacks=callbacks, **{"epochs": 3} | options)


def used_blocks(matrix, is_recurrent=False):
    inputs, outputs = matrix.shape
    rest = matrix * (1 - np.tile(np.eye(inputs), outputs // inputs)) if is_recurrent else matrix
    return {(i, o) for i in range(0, inputs, 4) for o in range(0, outputs, 8) if rest[i : i + 4, o : o + 8].any()}


def conv_blocks(model):
    return used_blocks(model.named_weights()["conv/kernel"].reshape(16, 16))


OPTIMIZERS = {
    "momentum": lambda: gg.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    "adamw": lambda: gg.optimizers.AdamW(0.01, weight_decay=0.1),
    "rmsprop, accumulating": lambda: gg.optimizers.RMSprop(0.01, momentum=0.5, gradient_accumulation_steps=5),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_export_finds_the_density_under_any_optimizer(optimizer, tmp_path):
    model = network(OPTIMIZERS[optimizer]())
    history = fit(model, BlockPruning(0.5))
    report = export_c(model, tmp_path, sparse=True).set_index("matrix")
    assert report["density"].tolist() == [0.5] * 6 + [1]
    assert history.history["density"][-1] == 0.5

    weights = model.named_weights()
    assert weights["head/kernel"].all()
    for name, units in (("gru", 16), ("in/lstm", 8)):
        for square in np.hsplit(weights[f"{name}/recurrent_kernel"], range(units, 3 * units, units)):
            assert np.diag(square).all()
    for square in np.hsplit(weights["gru/recurrent_kernel"], 3):
        assert len(used_blocks(square, True)) == 4


def test_blocks_go_gradually_and_never_return(backend):
    model, seen = network(backend=backend), []
    watch = LambdaCallback(on_train_batch_end=lambda *_: seen.append(conv_blocks(model)))
    fit(model, BlockPruning(0.25, start=0.25, end=0.75), watch)
    counts = list(map(len, seen))
    assert counts[:6] == [8] * 6
    assert counts[17:] == [2] * 7
    assert len(set(counts)) >= 5
    assert all(later <= earlier for earlier, later in itertools.pairwise(seen))


def test_the_weakest_blocks_go():
    model = network(gg.optimizers.SGD(0.0))
    strength = np.array([[3, -8], [1, 2], [7, 4], [-5, 6]])
    model.get_layer("conv").kernel.assign(np.kron(strength, np.ones((4, 8))).reshape(2, 8, 16))
    fit(model, BlockPruning(0.4), epochs=1)
    assert conv_blocks(model) == {(0, 8), (8, 0), (12, 8)}


def test_frozen_and_unchosen_weights_are_left_alone():
    model = network().freeze("in/lstm")
    before = model.get_layer("in/lstm").get_weights()
    fit(model, BlockPruning(0.5, layers=["in", "gru"]))
    assert_same(model.get_layer("in/lstm").get_weights(), before)
    assert len(conv_blocks(model)) == 8
    assert len(used_blocks(model.named_weights()["in/up/kernel"][0].T)) == 4


def test_a_resumed_run_ends_as_an_uninterrupted_one(tmp_path):
    model = network()
    fit(model, BlockPruning(0.25), gg.callbacks.ModelCheckpoint(tmp_path / "{epoch}.gguf"))
    resumed = gg.load_model(tmp_path / "1.gguf", backend=model.backend)
    fit(resumed, BlockPruning(0.25), initial_epoch=1)
    assert_same(resumed.get_weights(), model.get_weights())


def test_a_second_run_keeps_the_blocks_of_the_first():
    model, pruning = network(), BlockPruning(0.25)
    density = fit(model, pruning).history["density"][-1]
    blocks = conv_blocks(model)
    assert fit(model, pruning).history["density"] == [density] * 3
    assert conv_blocks(model) == blocks


def test_a_source_of_unknown_length_is_pruned_by_epochs():
    def batches():
        yield from zip(np.split(X, 8), np.split(Y, 8), strict=True)

    model = network()
    with pytest.raises(ArgumentError, match="steps_per_epoch"):
        model.fit(batches, epochs=2, verbose=0, callbacks=[BlockPruning(0.5)])
    densities = model.fit(batches, epochs=5, verbose=0, callbacks=[BlockPruning(0.5)]).history["density"]
    assert densities[0] == 1 > densities[1] > densities[-1] == 0.5
    assert len(conv_blocks(model)) == 4


def test_a_matrix_that_starts_at_zero_still_learns():
    model = gg.Sequential([gg.Input((8,)), L.Dense(16, kernel_initializer="zeros")])
    model.compile("adam", "mse")
    model.fit(X[:, 0], normal(64, 16), epochs=5, verbose=0, callbacks=[BlockPruning(0.5)])
    assert len(used_blocks(model.get_weights()[0])) == 2


def test_stopping_early_and_restoring_dense_weights_both_warn():
    model = network()
    # No epoch beats the first by that much.
    stop = EarlyStopping("loss", mode="max", min_delta=10, restore_best_weights=True)
    with pytest.warns(UserWarning) as caught:
        history = fit(model, stop, BlockPruning(0.25), epochs=6)
    early, restored = (str(one.message) for one in caught)
    assert f"It is {history.history['density'][-1]:.2g}" in early
    assert "start_from_epoch" in restored
    assert len(conv_blocks(model)) == 3


def test_bad_arguments():
    for arguments in ({"density": 0}, {"density": 1.5}, {"start": 0.9, "end": 0.5}, {"layers": []}, {"layers": 3}):
        with pytest.raises(ArgumentError, match=f"`{next(iter(arguments))}`"):
            BlockPruning(**{"density": 0.5} | arguments)
    with pytest.raises(ArgumentError, match="no layer named 'gruu'"):
        fit(network(), BlockPruning(0.5, layers="gruu"))
    with pytest.raises(ArgumentError, match="nothing to prune in Dense 'head'"):
        fit(network(), BlockPruning(0.5, layers=["gru", "head"]))
    with pytest.raises(ArgumentError, match="nothing to prune"):
        mlp().fit(X[:, 0, :6], Y[:, 0], callbacks=[BlockPruning(0.5)])
