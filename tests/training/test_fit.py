import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.backend import program
from ggnet.graph.noise import Layout, Mask, Position
from tests.helpers import assert_close, assert_same, classifier, integers, mlp, normal, python, state_of

X, Y, LABELS = normal(33, 6), normal(33, 3, seed=1), integers(3, 33)


@pytest.mark.parametrize("batch_size", [1, 7, 32, 64])
def test_every_row_counts_at_any_batch_size(batch_size, backend):
    model = gg.Sequential([gg.Input((1,)), L.Embedding(33, 1, "zeros"), L.Flatten()])
    model.compile("sgd", "mse", metrics=["mae"], backend=backend)
    rows, y = np.arange(33), 1 + np.arange(33.0)
    assert model.evaluate(rows, y, batch_size, 0) == pytest.approx([np.mean(y**2), np.mean(y)], rel=1e-6)
    model.fit(rows, y, batch_size, verbose=0)
    predictions = model.predict(rows, batch_size)
    assert predictions.shape == (33, 1)
    assert (predictions > 0).all()
    assert_same(predictions, model.get_weights()[0])


@pytest.mark.parametrize("loss", ["mse", "mae", "huber", "binary_crossentropy", lambda a, b: gg.ops.square(a - b)])
def test_flat_labels_mean_a_column(loss):
    trainer = gg.Trainer(mlp(outputs=1, activation="sigmoid", loss=loss, metrics=["accuracy", "mae"]))
    y = integers(2, 33)
    assert trainer.evaluate(X, y) == trainer.evaluate(X, y[:, None])
    assert_same(trainer.gradients(X, y), trainer.gradients(X, y[:, None]))


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        ("mse", (33,)),
        ("mse", (33, 1)),
        ("mae", (33, 3, 2)),
        ("categorical_crossentropy", (33,)),
        ("sparse_categorical_crossentropy", (33, 3)),
    ],
)
def test_other_mismatches_give_both_shapes(loss, shape):
    with pytest.raises(errors.ShapeError) as caught:
        mlp(activation="softmax", loss=loss).fit(X, np.zeros(shape), 33)
    assert str(shape) in str(caught.value)
    assert "(33, 3)" in str(caught.value)


@pytest.mark.parametrize(
    ("loss", "activation", "y"),
    [
        ("sparse_categorical_crossentropy", "softmax", LABELS),
        ("sparse_categorical_crossentropy", "softmax", LABELS[:, None]),
        ("categorical_crossentropy", "softmax", np.eye(3)[LABELS]),
        ("binary_crossentropy", "sigmoid", LABELS == 1),
    ],
)
def test_class_weight_is_a_sample_weight(loss, activation, y):
    model = mlp(
        outputs=1 if activation == "sigmoid" else 3, activation=activation, loss=loss, optimizer=gg.optimizers.SGD(1.0)
    )
    before, gradients = model.named_weights(), gg.Trainer(model).gradients(X, y, np.where(LABELS == 1, 5, 1))
    model.fit(X, y, 33, class_weight={1: 5}, verbose=0)
    assert_close({name: before[name] - after for name, after in model.named_weights().items()}, gradients)
    for key in (3, "1", -1):
        with pytest.raises(errors.ArgumentError, match=f"the key {key!r}"):
            model.fit(X, y, class_weight={key: 2})


def test_validation_split_holds_out_the_tail_and_warns_of_sorted_labels():
    model, labels = classifier(), np.repeat([0, 1, 2], [14, 12, 7])
    with pytest.warns(UserWarning, match="Shuffle") as caught:
        history = model.fit(X, labels, validation_split=0.2, verbose=0)
    assert "no training rows of the classes [2]" in str(caught[0].message)
    assert "no validation rows of the classes [0, 1]" in str(caught[1].message)
    assert history.history["val_loss"] == [model.evaluate(X[26:], labels[26:], verbose=0)]
    with warnings.catch_warnings(action="error"):
        model.fit(X, np.arange(33) % 3, validation_split=0.2, verbose=0)


def test_a_one_unit_softmax_is_refused():
    with pytest.raises(errors.ArgumentError, match="softmax over one unit"):
        mlp(outputs=1, activation="softmax", loss="binary_crossentropy")
    unbuilt = gg.Sequential([L.Dense(1), L.Softmax()])
    unbuilt.compile("sgd", "mse")
    with pytest.raises(errors.ArgumentError, match="softmax over one unit"):
        unbuilt.fit(X, Y[:, 0])


@pytest.mark.parametrize(
    ("head", "loss", "y", "value", "slope"),
    [
        (lambda: L.Softmax(), "sparse_categorical_crossentropy", [1], 200, [1, -1]),
        (lambda: L.Activation("softmax"), "categorical_crossentropy", [[0, 1]], 200, [1, -1]),
        (lambda: L.Activation("sigmoid"), "binary_crossentropy", [[0, 1]], 100, [0.5, -0.5]),
        (
            lambda: gg.Sequential([L.Reshape((2, 1)), L.TimeDistributed(L.Activation("sigmoid")), L.Flatten()]),
            "binary_crossentropy",
            [[0, 1]],
            100,
            [0.5, -0.5],
        ),
    ],
)
def test_saturated_outputs_keep_their_loss_and_gradient(head, loss, y, value, slope, backend):
    model = gg.Sequential([gg.Input((1,)), L.Dense(2, name="logits"), head()])
    model.set_weights([np.array([[100.0, -100.0]]), np.zeros(2)])
    model.compile("sgd", loss, backend=backend)
    assert model.evaluate([[1]], y, verbose=0) == pytest.approx(value)
    assert_close(gg.Trainer(model).gradients([[1]], y)["logits/bias"], np.array(slope))


def spoiled(array, value, row=30):
    array = array.astype(float)
    array[(row, *[-1] * (array.ndim - 1))] = value
    return array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": spoiled(X, np.nan)}, "`x` must be finite in float32, but row 30 has nan"),
        ({"x": spoiled(X, 1e39)}, "row 30 has 1e"),
        ({"y": spoiled(LABELS, 3)}, "whole numbers from 0 to 2, but row 30 has 3"),
        ({"y": spoiled(LABELS, 0.5), "validation_split": 0.3}, "row 30 has 0.5"),
        ({"sample_weight": spoiled(np.ones(33), np.inf)}, "`sample_weight`.*row 30"),
        ({"validation_data": (X, spoiled(LABELS, -1))}, "validation_data.*row 30 has -1"),
    ],
)
def test_bad_values_name_their_row_and_change_nothing(options, message, backend):
    model = classifier(backend=backend)
    before = state_of(model)
    with pytest.raises(errors.DataError, match=message):
        model.fit(**{"x": X, "y": LABELS, "batch_size": 4} | options)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("bad", [-1, 1.5, 10])
def test_bad_token_ids(bad, computed, backend):
    ids = gg.Input((4,))
    model = gg.Model(
        ids, (ids[:, 1:] if computed else ids) >> L.Embedding(10, 2, name="words") >> L.Flatten() >> L.Dense(3)
    )
    model.compile("adam", "mse", backend=backend)
    x, before = spoiled(integers(10, 33, 4), bad), model.get_weights()
    for call in (lambda: model.fit(x, Y, 33), lambda: model.predict(x, 8), lambda: model.evaluate(x, Y, 8)):
        with pytest.raises(errors.DataError, match=f"'words' must be whole numbers from 0 to 9, but row 30 has {bad}"):
            call()
    assert_same(model.get_weights(), before)


@pytest.mark.parametrize("rate", [1e10, 1e38])
def test_a_diverging_run_stops_before_the_update(rate, backend, tmp_path):
    model = mlp(L.BatchNormalization(), optimizer=gg.optimizers.SGD(rate, 0.9), backend=backend)
    states = [model.get_weights()]
    callbacks = [
        gg.callbacks.LambdaCallback(on_train_batch_end=lambda *_: states.append(model.get_weights())),
        gg.callbacks.ModelCheckpoint(tmp_path / "best.gguf", "loss", save_best_only=True),
    ]
    with pytest.raises(errors.NonFiniteError) as caught:
        model.fit(X, 1e3 * Y, 4, 5, 0, callbacks)
    assert f"epoch 1, step {len(states)}." in str(caught.value)
    assert_same(model.get_weights(), states[-1])
    assert all(np.isfinite(slot.numpy()).all() for slot in [*model.weights, *model.optimizer.variables])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("optimizer", [gg.optimizers.AdamW(1e10, 1e30), gg.optimizers.RMSprop(1e33, 1, epsilon=1e-30)])
def test_no_setting_can_overflow_the_weights(optimizer):
    model = mlp(optimizer=optimizer)
    before = model.get_weights()
    with pytest.raises(errors.NonFiniteError, match="epoch 1, step 1"):
        model.fit(X, Y, 33, verbose=0)
    assert_same(model.get_weights(), before)


@pytest.mark.slow
def test_one_seed_gives_one_result_in_any_process():
    code = """
        gg.utils.set_random_seed(int(sys.argv[1]))
        np.random.seed(int(sys.argv[2]))
        untouched = np.random.get_state()[1].copy(), np.random.get_state()[2]
        model = mlp(L.Dense(300), L.Dropout(0.5), L.Dense(300), L.BatchNormalization())
        model.fit(normal(200, 6), normal(200, 3), 64, 2, verbose=0)
        assert (np.random.get_state()[1] == untouched[0]).all() and np.random.get_state()[2] == untouched[1]
        print([w.tobytes().hex() for w in model.get_weights()])
    """
    first, again, other = (
        python(code, *seeds, PYTHONHASHSEED=str(seeds[1])).stdout for seeds in ((1, 1), (1, 2), (2, 1))
    )
    assert first == again != other


def test_dropout_differs_from_step_to_step_and_is_off_in_inference(backend):
    model = gg.Sequential([gg.Input((500,)), L.Dense(500, kernel_initializer="identity"), L.Dropout(0.3)])
    model.compile(gg.optimizers.SGD(0.0), "mse", backend=backend)
    x, trainer = np.ones((20, 500)), gg.Trainer(model)
    losses = [trainer.step(x, 0 * x) for _ in range(4)]
    assert len(set(losses)) == 4
    assert losses == pytest.approx([1 / 0.7] * 4, rel=0.03)
    assert_same(model.predict(x), x)


def test_masks_depend_only_on_the_place_in_the_global_batch():
    def mask(rows, position, call=0):
        out = np.empty((rows, 1000), np.float32)
        Mask(0.5, None, call, Layout(1000)).fill(out, position)
        return out

    whole = mask(40, Position(1, 2))
    assert_same(mask(10, Position(1, 2, first_row=30)), whole[30:])
    others = mask(40, Position(1, 3)), mask(40, Position(2, 2)), mask(40, Position(1, 2), 1), np.roll(whole, 1)
    assert all(abs(np.corrcoef(whole.ravel(), other.ravel())[0, 1]) < 0.02 for other in others)


def test_dropout_that_is_forced_on_varies_between_predictions():
    x = gg.Input((50,))
    model = gg.Model(x, L.Dropout(0.5)(x, training=True))
    assert (model.predict(np.ones((2, 50))) != model.predict(np.ones((2, 50)))).any()


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: np.repeat(x, 2, 0)[::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: x.astype(bool),
        lambda x: [x],
    ],
)
@pytest.mark.parametrize("whole", [1 << 22, 0])
def test_any_kind_of_array_gives_the_same_result(disguise, whole, monkeypatch):
    monkeypatch.setattr("ggnet.data.arrays._CONVERTED_WHOLE", whole)
    x, y = (X > 0).astype(np.float32), (Y > 0).astype(np.float32)
    results = []
    for convert in (np.array, disguise):
        gg.utils.set_random_seed(0)
        model = mlp()
        model.fit(convert(x), convert(y), 8, verbose=0)
        results.append(model.predict(convert(x)))
    assert_same(*results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:, :5]}, r"shape \(None, 6\), got \(33, 5\)"),
        ({"x": X[0]}, "add a batch axis"),
        ({"x": X[:0], "y": Y[:0]}, "at least one row"),
        ({"x": X.astype(str)}, "Encode text"),
        ({"x": X * 1j}, "real numbers"),
        ({"x": [[1, 2], [3]]}, "differ in length"),
        ({"x": [[None] * 6] * 33}, "row 0 has None"),
        ({"x": np.ma.masked_less(X, -2)}, "has nan"),
        ({"x": iter(X)}, "cannot go with a source"),
        ({"y": iter(X)}, "must be an array"),
        ({"x": None}, "must be an array"),
        ({"y": None}, "is missing"),
        ({"y": Y[:30]}, "33 rows.*has 30"),
        ({"sample_weight": np.ones((33, 2))}, "sample_weight"),
        ({"sample_weight": np.ones(33), "class_weight": {0: 1}}, "cannot go with"),
        ({"class_weight": {0: 10**400}}, "a number of at least 0"),
        ({"batch_size": 0}, "`batch_size` must be an integer of at least 1"),
        ({"epochs": 2.5}, "`epochs` must be an integer"),
        ({"epoch": 2}, "no argument `epoch`. Did you mean 'epochs'"),
        ({"validation_split": 0.99}, "one side empty"),
        ({"validation_data": X}, r"tuple \(x, y\)"),
        ({"callbacks": [print]}, "a Callback"),
        ({"verbose": 3}, "`verbose`"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = mlp()
    before = state_of(model)
    with pytest.raises(gg.GgnetError, match=message):
        model.fit(**{"x": X, "y": Y} | options)
    assert_same(state_of(model), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean.*'adam'"),
        ({"optimizer": gg.optimizers.Adam}, "such as Adam"),
        ({"loss": lambda error: error}, r"function of \(y_true, y_pred\)"),
        ({"metrics": [gg.regularizers.L2()]}, r"function of \(y_true, y_pred\)"),
        ({"loss": "sparse_crossentropy"}, "Unknown loss"),
        ({"loss": ["mse", "mse"]}, "one output"),
        ({"loss": {"tail": "mse"}}, "no output of the model"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"backend": "cuda"}, '"vulkan:N"'),
        ({"jit_compiled": True}, "no argument `jit_compiled`"),
    ],
)
def test_a_bad_compile_keeps_the_old_one(options, message):
    model = mlp()
    optimizer = model.optimizer
    with pytest.raises(gg.GgnetError, match=message):
        model.compile(**{"optimizer": "sgd", "loss": "mae"} | options)
    assert model.optimizer is optimizer


def test_fit_before_compile():
    with pytest.raises(errors.StateError, match="not compiled"):
        gg.Sequential([L.Dense(3)]).fit(X, Y)


def test_programs_outlive_fit(monkeypatch):
    schedule = gg.optimizers.schedules.CosineDecay(0.1, 20)
    model = mlp(
        L.Dropout(0.1), optimizer=gg.optimizers.Adam(schedule, global_clipnorm=1, gradient_accumulation_steps=2)
    )
    model.fit(X, Y, 8, validation_split=0.1, verbose=0)
    monkeypatch.setattr(program.Program, "__init__", lambda *_: pytest.fail("A program was built again."))
    model.fit(X, Y, 8, 3, validation_split=0.1, verbose=0)
    assert model.optimizer.iterations == 8


def test_history_and_reports(capsys, monkeypatch):
    # Another test may have imported it, and then this looks like a notebook.
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    model = classifier(metrics=["accuracy"])
    history = model.fit(X, LABELS, 8, 5, 1, validation_data=(X, LABELS), initial_epoch=2, validation_freq=2)
    frame = history.to_frame()
    assert history is model.history
    assert list(frame.index) == history.epoch == [2, 3, 4]
    assert list(frame) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert frame["val_loss"].notna().tolist() == [False, True, False]
    shown = capsys.readouterr().out
    assert "Epoch 3/5 1/5 |" in shown
    assert f"loss: {frame['loss'][4]:.4f}" in shown
    model.fit(X, LABELS)
    assert capsys.readouterr().out.count("\n") == 1
    model.fit(X, LABELS, verbose=0)
    assert capsys.readouterr() == ("", "")


def test_r2_survives_a_large_mean():
    model = gg.Sequential([gg.Input((1,)), L.Identity()])
    model.compile("sgd", "mse", metrics=[gg.metrics.R2Score()])
    y = 1e4 + normal(500).astype(float)
    x = y + 0.3 * normal(500, seed=1)
    assert model.evaluate(x, y, 7, 0)[1] == pytest.approx(1 - np.mean((x - y) ** 2) / y.var(), abs=1e-3)


def test_profile_names_layers_and_changes_nothing():
    model = mlp(L.BatchNormalization(name="norm"))
    before, table = state_of(model), model.profile(X, Y, repeats=2)
    assert {"hidden", "norm", "head", "(loss)", "(optimizer)"} <= set(table["layer"])
    assert set(table["phase"]) == {"forward", "backward", "update"}
    assert table["share"].sum() == pytest.approx(1)
    assert set(model.profile(X, repeats=1)["phase"]) == {"forward"}
    assert_same(state_of(model), before)


def test_noise_has_no_pattern():
    draws = np.empty((64, 512, 256), np.float32)
    for step, out in enumerate(draws):
        Mask(None, None, 0).fill(out, Position(5, step))
    assert stats.kstest(draws.ravel()[::7], "uniform").pvalue > 0.001
    signs = np.sign(draws - 0.5)
    # Between any two steps, chunks or places in a chunk, the correlations are those of independent signs.
    for axis in range(3):
        rows = np.moveaxis(signs, axis, 0).reshape(signs.shape[axis], -1)
        scores = (rows @ rows.T)[np.triu_indices(len(rows), 1)] / rows.shape[1] ** 0.5
        assert abs(scores).max() < 5.5 and scores.std() == pytest.approx(1, abs=0.06)
    # Nor within one mask, where the corners of a rectangle would show a sum of a row's and a column's part.
    corners = signs[:, 1:, 1:] * signs[:, :-1, 1:] * signs[:, 1:, :-1] * signs[:, :-1, :-1]
    for one in (signs, corners):
        assert (one.mean((1, 2)) * one[0].size ** 0.5).std() == pytest.approx(1, abs=0.3)
