"""Every way in encodes a frame alike, whatever library made it, and no part of a formula is dropped."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from scipy import optimize

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.sklearn import Regressor
from tests.helpers import assert_close, assert_same, integers, normal

FRAME = pd.DataFrame({"a": 50 + normal(60).astype(float), "b": 10 + normal(60, seed=1).astype(float)})
FRAME = FRAME.assign(kind=np.array(["p", "q", "r"])[integers(3, 60)], y=FRAME.a + FRAME.b, w=integers(3, 60) * 1.0)
KINDS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}


def as_kind(kind, frame):
    return KINDS[kind](frame.to_dict("list"))


def line(loss="mse", *layers, rate=0.1):
    gg.utils.set_random_seed(0)
    model = gg.Sequential([L.Dense(1, name="line"), *layers])
    model.compile(gg.optimizers.SGD(rate), loss)
    return model


def fitted(formula="y ~ a + b", data=FRAME):
    model = line()
    model.fit(formula, data=data, epochs=60, verbose=0)
    return model


def redrawn(model):
    x = gg.Input((2,))
    return gg.Model(x, model(x))


ENTRIES = {
    "predict": lambda model, x: model.predict(x),
    "call": lambda model, x: model(x),
    "call in training": lambda model, x: model(inputs=x, training=True),
    "pipe": lambda model, x: model.__rrshift__(x),
    "in a list": lambda model, x: model.predict([x]),
    "by name": lambda model, x: model.predict({model.inputs[0].name: x}),
    "source": lambda model, x: model.predict(lambda: [x]),
    "trainer": lambda model, x: gg.Trainer(model).predict(x),
    "snapshot": lambda model, x: gg.Trainer(model).snapshot()(x),
    "same ends": lambda model, x: gg.Model(model.input, model.output).predict(x),
    "nested": lambda model, x: redrawn(model).predict(x),
    "nested, unpickled": lambda model, x: pickle.loads(pickle.dumps(redrawn(model)))(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_point_encodes_and_goes_by_name(entry, kind):
    swapped = as_kind(kind, FRAME[["w", "b", "a"]])
    by_formula = fitted(data=as_kind(kind, FRAME))
    assert_close(np.asarray(ENTRIES[entry](by_formula, swapped)), FRAME[["y"]].to_numpy(), 1e-4)

    plain = line(rate=0.0)
    plain.fit(as_kind(kind, FRAME[["a", "b"]]), FRAME.y, verbose=0)
    assert_same(np.asarray(ENTRIES[entry](plain, swapped)), plain.predict(FRAME[["a", "b"]].to_numpy()))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_frame_trains_and_scores_alike(kind):
    def results(convert):
        model = line()
        gappy = convert(FRAME.assign(kind=FRAME.kind.astype(object).where(FRAME.index > 0, None)))
        with pytest.warns(UserWarning, match="1 of 60 rows"):
            history = model.fit("y ~ .", data=gappy, sample_weight="w", validation_data=convert(FRAME), verbose=0)
        rows = convert(FRAME.iloc[:, ::-1])
        model.fit(lambda: [rows], verbose=0)
        scores = [gg.Trainer(model).step(rows), model.evaluate(rows, verbose=0), *history.history["val_loss"]]
        return [scores, model.get_weights(), dict(gg.importance(model, rows, verbose=0))]

    assert_same(results(lambda frame: as_kind(kind, frame)), results(lambda frame: frame))


def test_polars_keeps_its_order_of_levels_and_its_arrays():
    frame = as_kind("polars", FRAME).with_columns(pl.col("kind").cast(pl.Enum(["r", "p", "q"])))
    model = gg.Sequential([L.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit("kind ~ a", data=frame, verbose=0)
    assert list(model.predict(frame)) == ["r", "p", "q"]
    plain = line(rate=0.0)
    plain.fit(frame["a", "b"], frame["y"], verbose=0)
    assert type(plain.predict(frame)) is type(plain.predict_classes(frame)) is np.ndarray


@pytest.mark.parametrize("kind", KINDS)
def test_columns_go_by_name_with_wrapped_data_and_several_outputs(kind):
    x, swapped, y = as_kind(kind, FRAME[["a", "b"]]), as_kind(kind, FRAME[["b", "a"]]), FRAME[["y"]].to_numpy()
    for names, data in [("p", ({"x": x}, {"p": y})), ("p", ([x], [y])), ("p", (x, {"p": y})), ("pq", (x, [y, y]))]:
        start = gg.Input((2,), name="x")
        model = gg.Model(start, [L.Dense(1, name=name)(start) for name in names])
        model.compile(gg.optimizers.SGD(0.0), "mse")
        logs = model.fit(*data, validation_data=(swapped, data[1]), verbose=0).history
        assert logs["val_loss"] == pytest.approx(logs["loss"])
        assert_same(np.asarray(model.predict(swapped)), np.asarray(model.predict(FRAME[["a", "b"]].to_numpy())))


def test_arrows_index_and_categories_are_those_of_pandas():
    frame = FRAME[["a", "y"]].assign(size=pd.Categorical([10, 2] * 30)).sort_values("y")
    assert_same(*(fitted("y ~ .", data).predict(frame).to_numpy() for data in (pa.Table.from_pandas(frame), frame)))


def test_an_encoding_follows_the_weights_and_not_the_input():
    model, x = fitted(), FRAME[["a", "b"]]
    stranger = gg.Model(model.input, L.Dense(1)(model.input))
    assert_same(stranger.predict(x), stranger.predict(x.to_numpy()))
    with pytest.warns(UserWarning, match="passes them on raw"):
        gg.Sequential(model.layers).predict(x)

    longer = gg.Model(model.input, L.Dense(1)(model.output))
    longer.compile(gg.optimizers.SGD(0.0), "mse")
    with pytest.warns(UserWarning, match="gives up the encoding"):
        longer.fit(x.to_numpy(), FRAME.y, verbose=0)
    with pytest.warns(UserWarning, match="passes them on raw"):
        assert_same(longer.predict(x), longer.predict(x.to_numpy()))


def test_a_call_on_an_array_says_that_it_skips_the_encoding():
    with pytest.warns(UserWarning, match="taken as encoded already"):
        fitted()(FRAME[["a", "b"]].to_numpy())


def test_a_model_that_is_cut_from_a_fitted_one_encodes_too(tmp_path):
    model = fitted()
    hidden = model.get_layer("line").output
    cut = gg.Model(model.input, [hidden, 2 * hidden])
    cut.compile("sgd", "mse")
    cut.save(tmp_path / "m.gguf")
    standard = (FRAME[["a", "b", "y"]] - FRAME.mean(numeric_only=True)) / FRAME.std(ddof=0, numeric_only=True)
    y = standard[["y"]].to_numpy()
    for one in (cut, gg.load_model(tmp_path / "m.gguf")):
        for x in (FRAME, standard[["a", "b"]].to_numpy()):
            assert_close(one.predict(x), [y, 2 * y], 1e-3)
            assert one.evaluate(x, [y, 2 * y], verbose=0)[0] < 1e-5


@pytest.mark.parametrize(
    "formula", ["y - a ~ b", "-y ~ b", "y + 1 ~ b", "y^2 ~ b", "y * y ~ b", "y:a ~ b", "y / 2 ~ b"]
)
def test_arithmetic_among_the_responses_says_how_to_write_it(formula):
    with pytest.raises(errors.ArgumentError, match=r"make a column: data\.assign"):
        fitted(formula)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        *[(f"y ~ {right}", "a times itself") for right in ("a^2", "b + a**3", "a * a", "a:a")],
        *[(f"y ~ {right}", "to take away") for right in ("a - b", "a - 2", "-a + b", ". - log(a)", ". - C(w)")],
    ],
)
def test_a_part_of_a_formula_that_changes_nothing_warns(formula, message):
    with pytest.warns(UserWarning, match=message):
        line().fit(formula, data=FRAME, epochs=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "formula", ["y ~ . - w - y", "y ~ a - 1", "y ~ 0 + a", "y ~ (a + b)^2 - a:b", "y ~ a*b - (a + w)"]
)
def test_a_part_that_does_something_does_not(formula):
    assert line().fit(formula, data=FRAME, sample_weight="w", epochs=0).epoch == []


def poisson(y_true, y_pred):
    return ops.mean(ops.exp(y_pred) - y_true * y_pred, -1)


def pinball(y_true, y_pred):
    return ops.mean(ops.maximum(0.8 * (y_true - y_pred), 0.2 * (y_pred - y_true)), -1)


X = np.linspace(-1, 2, 400)
COUNTS = pd.DataFrame({"x": X, "n": np.random.default_rng(0).poisson(np.exp(2 + X / 2))})
ENDS = pd.DataFrame({"x": [0.0, 1.0]})


def test_a_loss_with_a_link_gets_the_response_as_it_is():
    expected = sm.GLM(COUNTS.n, sm.add_constant(X), sm.families.Poisson()).fit().params.cumsum().to_numpy()
    assert expected == pytest.approx([2, 2.5], abs=0.03)
    model = line(poisson, rate=0.02)
    model.fit("n ~ x", data=COUNTS, batch_size=400, epochs=200, verbose=0)
    estimator = Regressor(lambda *_: line(poisson, rate=0.02), batch_size=400, n_iter_no_change=None)
    found = [model.predict(ENDS).n.to_numpy(), estimator.fit(COUNTS[["x"]], COUNTS.n).predict(ENDS)]
    assert_close(found, [expected] * 2, 1e-4)

    # Once the response is standardised, such a loss sees it in its own units.
    model = fitted("n ~ x", COUNTS)
    model.compile("sgd", poisson)
    slopes, x = np.exp(model.predict(COUNTS).n) - COUNTS.n, (X - X.mean()) / X.std()
    found = gg.Trainer(model).gradients(COUNTS)
    assert found["line/kernel"] / found["line/bias"] == pytest.approx((slopes * x).mean() / slopes.mean(), 1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        pinball,
        lambda y, p: ops.square((y - p) / y),
        lambda y, p: ops.square(y - p) * (1 + 9 * (y > 4500)),
        lambda y, p: ops.square(ops.relu(ops.abs(y - p) - 900)),
        lambda y, p: gg.losses.huber(y, p, 300),
    ],
)
def test_a_loss_of_the_users_is_minimised_in_the_responses_own_units(loss):
    y = np.random.default_rng(0).gamma(4, 1000, (300, 1))
    best = optimize.minimize_scalar(lambda p: gg.losses.get(loss)(y, 0 * y + p), bounds=(1, 9000)).x
    model, frame = line(loss, rate=0.03), pd.DataFrame({"y": y[:, 0], "x": 1.0})
    model.compile(gg.optimizers.Adam(gg.optimizers.schedules.CosineDecay(0.05, 400)), loss)
    model.fit("y ~ x", data=frame, batch_size=300, epochs=400, verbose=0)
    assert model.predict(frame).y[0] == pytest.approx(best, 0.01)


def test_an_estimator_standardises_for_a_loss_on_differences():
    estimator = Regressor(lambda *_: line(lambda y, p: gg.losses.huber(y, p)))
    assert estimator.fit(FRAME[["a", "b"]], 1000 * FRAME.y).score(FRAME[["a", "b"]], 1000 * FRAME.y) > 0.99


def test_an_activation_in_a_layer_of_the_users_keeps_the_response_as_it_is():
    model = line("mse", type("Positive", (L.Layer,), {"call": lambda self, x: ops.softplus(x)})())
    model.fit("y ~ a + b", data=FRAME, epochs=0)
    assert model.predict(FRAME).y.max() < 10


def test_a_column_of_weights_weighs_the_validation_too():
    logs = line(rate=0.0).fit("y ~ a", data=FRAME, sample_weight="w", validation_data=FRAME, verbose=0).history
    assert logs["val_loss"] == pytest.approx(logs["loss"])
    with pytest.warns(UserWarning, match="no column 'w'"):
        line().fit("y ~ a", data=FRAME, sample_weight="w", validation_data=FRAME[["y", "a"]], verbose=0)


def test_a_random_split_of_what_is_not_shuffled_warns():
    with pytest.warns(UserWarning, match="`validation_data`"):
        line().fit("y ~ a", data=FRAME, validation_split=0.2, shuffle=False, verbose=0)
    with warnings.catch_warnings(action="error"):
        line().fit("y ~ a", data=FRAME, validation_split=0.2, verbose=0)
