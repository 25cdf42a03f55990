import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, mlp, normal

X, Y = normal(16, 6), normal(16, 3, seed=1)


def moved_by(model, train):
    before = model.named_weights()
    train()
    return {name.split("/")[0] for name, value in model.named_weights().items() if (value != before[name]).any()}


def test_freezing_holds_from_the_next_step_without_a_compile(backend):
    model = mlp(backend=backend)
    trainer = gg.Trainer(model)
    assert moved_by(model, lambda: trainer.step(X, Y)) == {"hidden", "head"}
    moments = [slot.numpy() for slot in model.optimizer.variables]
    model.freeze("hidden")
    assert_same([slot.numpy() for slot in model.optimizer.variables], moments)
    assert moved_by(model, lambda: trainer.step(X, Y)) == {"head"}
    assert moved_by(model, lambda: model.fit(X, Y, verbose=0)) == {"head"}
    assert_same([slot.numpy() for slot in model.optimizer.variables[:4]], moments[:4])
    model.unfreeze()
    model.get_layer("head").trainable = False
    assert moved_by(model, lambda: trainer.step(X, Y)) == {"hidden"}


def test_other_layers_keep_their_optimizer_state():
    model = mlp(optimizer=gg.optimizers.SGD(0.1, 0.9))
    trainer, biases = gg.Trainer(model), [model.named_weights()["head/bias"]]
    trainer.step(X, Y)
    biases.append(model.named_weights()["head/bias"])
    model.freeze("hidden")
    gradient = trainer.gradients(X, Y)["head/bias"]
    trainer.step(X, Y)
    assert_close(model.named_weights()["head/bias"] - biases[1], 0.9 * (biases[1] - biases[0]) - 0.1 * gradient)


def test_freezing_from_a_callback():
    model, kernels = mlp(), []

    def after(batch, logs):
        kernels.append(model.named_weights()["hidden/kernel"].tobytes())
        if batch == 1:
            model.freeze("hidden")

    model.fit(X, Y, 4, verbose=0, callbacks=[gg.callbacks.LambdaCallback(on_batch_end=after)])
    assert kernels[0] != kernels[1] == kernels[2] == kernels[3]


def test_a_frozen_batch_norm_uses_and_keeps_its_statistics(backend):
    model = mlp(L.BatchNormalization(momentum=0.5, name="norm"), backend=backend)
    model.fit(X, Y, 4, verbose=0)
    model.freeze("norm")
    trainer, expected = gg.Trainer(model), model.evaluate(X + 5, Y, verbose=0)
    losses = []
    assert moved_by(model, lambda: losses.append(trainer.step(X + 5, Y))) == {"hidden", "head"}
    assert losses == pytest.approx([expected], rel=1e-6)


def test_frozen_weights_escape_momentum_decay_and_the_clip_norm(backend):
    optimizer = gg.optimizers.SGD(0.1, 0.9, weight_decay=0.5, global_clipnorm=0.01)
    model = mlp(L.Dense(5, name="middle"), optimizer=optimizer, backend=backend)
    trainer, start = gg.Trainer(model), model.named_weights()
    trainer.step(X, Y)
    model.freeze("middle")
    before, gradients = model.named_weights(), trainer.gradients(X, Y)
    assert moved_by(model, lambda: trainer.step(X, Y)) == {"hidden", "head"}
    norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
    velocity = before["head/bias"] - 0.95 * start["head/bias"]
    expected = 0.95 * before["head/bias"] + 0.9 * velocity - 0.1 * gradients["head/bias"] * 0.01 / norm
    assert_close(model.named_weights()["head/bias"], expected)


def test_frozen_layers_cost_no_backward_work():
    table = mlp().freeze("hidden").profile(X, Y, repeats=1)
    assert set(table[table["layer"] == "hidden"]["phase"]) == {"forward"}


def blocks():
    x = gg.Input((3, 4), name="x")
    return gg.Model(
        x, x >> L.Dense(4, name="in") >> L.TransformerBlock(2, name="blk1") >> L.TransformerBlock(2, name="blk10")
    )


@pytest.mark.parametrize(
    ("args", "prefix", "expected"),
    [
        ((), "blk1/", ("blk1/",)),
        ((), "blk1", ("blk1/", "blk10/")),
        ((slice(0, 2),), None, ("in/",)),
        ((-1, "in"), None, ("in/", "blk10/")),
        ((["blk1/attention"],), "blk10/ff_", ("blk1/attention/", "blk10/ff_")),
        ((), None, ("",)),
    ],
)
def test_selections_are_applied_saved_and_undone(args, prefix, expected, tmp_path):
    model = blocks().freeze(*args, prefix=prefix)
    model.save(tmp_path / "m.gguf")
    for one in (model, gg.load_model(tmp_path / "m.gguf")):
        marks = dict(zip(one.named_weights(), one.weights, strict=True))
        assert all(weight.trainable != name.startswith(expected) for name, weight in marks.items())
        assert not one.unfreeze(*args, prefix=prefix).non_trainable_weights


@pytest.mark.parametrize(
    ("args", "prefix", "message"),
    [
        (("in", "blk2"), None, "Did you mean 'blk1'"),
        (("attention",), None, "'blk1/attention' or 'blk10/attention'"),
        ((), "block1/", "Did you mean 'blk1'"),
        ((slice(7, 9),), None, "0: x, 1: in"),
        (([],), None, "empty list"),
        ((L.Dense(1),), None, "by name"),
    ],
)
def test_a_selection_that_matches_nothing_raises(args, prefix, message):
    model = blocks()
    with pytest.raises(errors.ArgumentError, match=message):
        model.freeze(*args, prefix=prefix)
    assert not model.non_trainable_weights


def test_freezing_before_the_model_is_built():
    model = gg.Sequential([L.TransformerBlock(2, name="block"), L.Dense(1, name="head")]).freeze().unfreeze("head")
    model.build((None, 3, 4))
    assert model.trainable_weights == model.get_layer("head").weights


def test_a_gradient_accumulated_before_freezing_is_never_applied_later():
    model = mlp(optimizer=gg.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    trainer = gg.Trainer(model)
    trainer.step(X, Y)
    model.freeze("hidden")
    trainer.step(X, Y)
    model.unfreeze()
    assert moved_by(model, lambda: [trainer.step(X, Y, np.zeros(16)) for _ in range(2)]) == set()


def test_training_a_wholly_frozen_model_warns():
    with pytest.warns(UserWarning, match="is frozen"):
        gg.Trainer(mlp().freeze()).step(X, Y)
