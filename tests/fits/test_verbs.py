"""Networks for every family, and what can be asked of a fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor

import ggnet as gg
from ggnet import cli
from ggnet import layers as L
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, ShapeError, StateError
from ggnet.tabular.ensemble import FamilyLoss
from tests.fits.samples import FORMULAS, GLM, QUICK, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
D, NEW = table(), table(3000, seed=1)
KINDS = {"ensemble": QUICK, "plain": QUICK | {"hidden": (8, 8)}, "glm": GLM}


def curved(rows, seed):
    """No linear or additive model fits it, and its noise grows with its mean."""
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(rng.uniform(-1, 1, (rows, 4)), columns=["u", "v", "line", "idle"]).assign(
        g=rng.choice([*"pq"], rows)
    )
    d["mean"] = 4 * d.u * d.v + 3 * d.line + 2 * (d.g == "q")
    return d.assign(y=d["mean"] + rng.normal(0, 0.05 * (d["mean"] + 8)))


@pytest.fixture(scope="module")
def fit():
    return gg.dnn("y ~ . - mean", curved(1500, 0), seed=0, verbose=0, backend="cpu")


def test_it_learns_an_interaction_with_no_options(fit):
    new, old = (one.assign(q=one.g == "q") for one in (curved(2000, 1), curved(1500, 0)))
    used = ["u", "v", "line", "idle", "q"]
    boosted = HistGradientBoostingRegressor().fit(old[used], old.y).predict(new[used])
    assert np.linalg.norm(fit.predict(new) - new["mean"]) < np.linalg.norm(boosted - new["mean"])
    assert fit.scores["rmse"] == pytest.approx(np.std(fit.predict(new) - new.y), 0.15)
    assert fit.history.to_frame().index[0] == 1
    assert fit.history.to_frame().val_loss.min() == pytest.approx(fit.scores["rmse"] ** 2, 1e-4)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_intervals_cover_and_follow_the_noise(fit, level):
    new = curved(5000, 2)
    bounds = fit.predict(new, interval=level)
    assert list(bounds) == ["fit", "lower", "upper"]
    for half in (new["mean"] > 1, new["mean"] <= 1):
        assert new.y.between(bounds.lower, bounds.upper)[half].mean() == pytest.approx(level + 0.02, abs=0.04)


def test_too_few_rows_for_an_interval():
    with pytest.warns(UserWarning, match="12 held-out rows support an interval of at most 92.3%"):
        bounds = gg.dnn("size ~ a", D[:12], "gamma", **GLM).predict(NEW, interval=0.99)
    assert np.isfinite(bounds).all(axis=None) and bounds.lower.min() == 0


def test_importance_is_the_rise_in_squared_error(fit):
    importance = fit.importance()
    assert importance.importance.is_monotonic_decreasing
    # Twice the variance of each term.
    assert_allclose(importance.importance[["line", "u", "v", "g", "idle"]], [6, 32 / 9, 32 / 9, 2, 0], 0.12, 0.02)
    assert (importance.std_error > 0).all() and importance.std_error.max() < 0.3


def test_effects_and_partial_dependence(fit):
    effects = fit.effects()
    assert_allclose(effects.estimate[["u", "line", "idle", "g"]], [0, 3, 0, 2], atol=0.2)
    assert effects.spread["u"] == pytest.approx(4 / 3**0.5, 0.15)
    assert effects.contrast["g"] == "q - p"
    assert (np.abs(effects.estimate - [0, 0, 3, 0, 2]) < 2 * effects.std_error).all() and effects.std_error.max() < 0.3
    line = fit.partial("line")
    assert_allclose(line.estimate, 1 + 3 * line.index, atol=0.2)
    held = curved(1500, 0).assign(line=line.index[3])
    assert_allclose(
        line.iloc[3][["estimate", "spread"]], [fit.predict(held).mean(), fit.predict(held).std(ddof=0)], 1e-6
    )
    with pytest.raises(ArgumentError, match="Did you mean 'line'"):
        fit.partial("Line")


def test_a_row_does_not_depend_on_the_others(fit):
    new = curved(300, 1).set_axis([7] * 300)
    assert fit.predict(new[5:6]).item() == fit.predict(new).iloc[5]
    assert fit.predict(new).index.equals(new.index)


def test_the_family_follows_the_response():
    expected = {"number": "gaussian", "flag": "binomial", "died": "binomial", "kind": "multinomial", "count": "poisson"}
    expected |= {"grade": "ordinal", "w": "gaussian", "cbind(hits, misses)": "binomial", "Surv(time, died)": "cox"}
    assert {y: gg.dnn(f"{y} ~ a", D, **GLM).family for y in expected} == expected


def test_the_losses_are_negative_log_likelihoods(backend):
    y, links = np.arange(4.0)[:, None], np.random.default_rng(0).normal(size=(2, 4, 3))
    eta, size = links[..., 0], 1 / (1e-4 + np.exp(links[..., 1]))
    cuts = np.cumsum(np.logaddexp(0, links) * [0, 1, 1], -1)
    below = np.pad(stats.logistic.cdf(cuts - eta[..., None]), [(0, 0), (0, 0), (1, 1)], constant_values=(0, 1))
    expected = {
        "gaussian": (1, stats.norm.logpdf(y.T, eta)),
        "poisson": (1, stats.poisson.logpmf(y.T, np.exp(eta))),
        "nbinom": (2, stats.nbinom.logpmf(y.T, size, size / (size + np.exp(eta)))),
        "ordinal": (3, np.log(np.diff(below)[:, range(4), range(4)])),
    }
    targets = np.hstack([y, np.tile([1, 1, 0, -1], (4, 1))])
    for family, (units, logs) in expected.items():
        loss = gg.function(FamilyLoss(family, 0, [0] * units).call, backend=backend)
        first, second = (loss(targets, link[:, :units]) for link in links)
        assert_allclose(first - second, logs[1] - logs[0], atol=1e-3)


def test_a_negative_binomial_is_judged_by_its_likelihood():
    fit, null = (gg.dnn(formula, NEW, "nbinom", **GLM) for formula in (FORMULAS["nbinom"], "clumped ~ 1"))
    true = -stats.nbinom.logpmf(NEW.clumped, 2, 2 / (2 + 3 * np.exp(NEW.eta))).mean()
    assert fit.scores["log_loss"] == pytest.approx(true, 0.005)
    assert fit.scores["explained"] == pytest.approx(1 - true / null.scores["log_loss"], abs=0.005)


def test_the_curves_of_cox_compare():
    best = gg.dnn(FORMULAS["cox"], NEW, **QUICK).history.to_frame().min()
    assert best.val_loss == pytest.approx(best.loss, 0.01)


def test_a_dates_partial_dependence_averages_over_the_week():
    days = pd.Series(pd.date_range("2020-01-06", periods=280))
    frame = pd.DataFrame({"day": days, "y": days.index / 100 + 7 * (days.index % 7 == 6) + D.b[:280] / 100})
    curve = gg.dnn("y ~ day", frame, **GLM).partial("day")
    assert_allclose(curve.estimate, (curve.index - days[0]).days / 100 + 1.02, atol=0.01)


@pytest.mark.parametrize("hidden", [pytest.param("auto", marks=pytest.mark.slow), (16,)])
@pytest.mark.parametrize("family", FORMULAS)
def test_every_family_learns_and_has_the_verbs(family, hidden):
    fit = gg.dnn(FORMULAS[family], D, family, hidden, epochs=20, learning_rate=0.01, verbose=0, backend="cpu")
    ours, right = (np.asarray(x.predict(NEW)).ravel() for x in (fit, fit.update(hidden=())))
    assert np.corrcoef(ours, right)[0, 1] > 0.85
    assert ours.mean() == pytest.approx(right.mean(), 0.5 if family == "cox" else 0.15)
    assert fit.importance(2).index[0] == "a" or hidden != "auto"
    assert np.isfinite(fit.residuals()).all(axis=None) and len(fit.fitted()) == len(D)
    assert np.isfinite(fit.effects().iloc[:, :3]).all(axis=None)


@pytest.mark.parametrize("family", ["gaussian", "multinomial", "nbinom", "ordinal", "quantile", "cox"])
def test_vulkan_trains_as_the_cpu_does(vulkan_device, family):
    frame = D.assign(g=D.g + (D.index % 40).astype(str))
    options = QUICK | {"epochs": 1, "seed": 3}
    fits = [gg.dnn(FORMULAS[family], frame, family, **options | {"backend": x}) for x in ("cpu", vulkan_device)]
    assert fits[1].model.backend.startswith("vulkan")
    assert_allclose(*(x.fitted() for x in fits), rtol=2e-3)


def test_weights_count_in_a_network():
    twice = pd.concat([D.assign(y=0.0 + D.b / 10, w=1), D.assign(y=10 + D.b / 10, w=3)])
    for options in KINDS.values():
        assert gg.dnn("y ~ . - w", twice[["y", "a", "w"]], weights="w", **options).fitted().mean() == pytest.approx(
            7.7, 0.05
        )


def test_a_seed_fixes_the_fit():
    first, again, other = (gg.dnn("number ~ a + g", D, seed=seed, **QUICK).fitted() for seed in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)


def test_update():
    fit = gg.dnn("count ~ . + offset(log(years)) - years", D[["count", "a", "b", "g", "years"]], **GLM)
    assert fit.update(". ~ . - b + a:g").formula == "count ~ a + g + a:g + offset(log(years))"
    assert fit.update("~ a - 1").formula == "count ~ a - 1"
    assert fit.update("log1p(.) ~ .", family="gaussian").formula.startswith("log1p(count) ~ a + b + g")
    assert_frame_equal(
        fit.update(". ~ . + w", NEW).coef(), gg.dnn("count ~ a+b+g+w + offset(log(years))", NEW, **GLM).coef()
    )
    with pytest.raises(ArgumentTypeError, match="Did you mean 'hidden'"):
        fit.update(hiden=3)


@pytest.mark.parametrize(
    ("response", "units", "ending"), [("kind", 3, "softmax"), ("flag", 1, "sigmoid"), ("flag", 2, None)]
)
def test_your_own_model(response, units, ending):
    model = gg.Sequential([L.Dense(8, "tanh"), L.Dense(units, ending)])
    fit = gg.dnn(f"{response} ~ a + b + g", D, model=model, verbose=0)
    assert fit.model is model
    assert np.abs(fit.predict(NEW) - fit.update(hidden=()).predict(NEW)).mean(axis=None) < 0.08
    assert fit.update(". ~ a", epochs=1).model.weights[0].shape == (1, 8)


@pytest.mark.parametrize(
    ("layers", "error", "message"),
    [
        (lambda: [L.Dense(3)], ShapeError, "must end in 1 unit"),
        (lambda: [L.Dense(1, "relu")], ArgumentError, "no activation"),
        (lambda: [L.Input((5,)), L.Dense(1)], ShapeError, "make 2 inputs"),
    ],
)
def test_a_model_that_does_not_fit(layers, error, message):
    with pytest.raises(error, match=message):
        gg.dnn("number ~ a + b", D, model=gg.Sequential(layers()))


def test_the_model_is_an_ordinary_one(tmp_path):
    fit = gg.dnn("kind ~ a + b + g", D, **QUICK)
    assert_allclose(fit.model.predict(D), fit.predict(D), atol=1e-6)
    assert fit.model.predict_classes(D).equals(fit.predict_classes(D))
    assert fit.model.evaluate(D, verbose=0) > fit.model.fit(D, epochs=5, verbose=0).history["loss"][-1]
    gg.export_c(fit.model, tmp_path / "model", "m")
    gg.export_c(fit, tmp_path / "fit", "m")
    assert (tmp_path / "model/m.c").read_text() == (tmp_path / "fit/m.c").read_text()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["poisson", "ordinal", "multinomial"])
def test_a_fit_loads_back_whole(family, kind, tmp_path):
    raw = D.assign(
        a=D.a.mask(D.index < 9).map("{} kg".format, "ignore"), b=pd.date_range("2020", periods=len(D), freq="3D")
    )
    raw = raw.set_axis([f"row {x}" for x in D.index])
    fit = gg.dnn(FORMULAS[family], raw, weights=D.w.to_numpy(), **KINDS[kind])
    fit.save(path := tmp_path / "fit.gguf")

    def answers(one):
        one.summary(print_fn=(lines := []).append)
        frames = one.predict(raw, None if one.classes else 0.9), one.residuals(), one.effects(), one.history.to_frame()
        return lines, [x.to_csv() for x in (*frames, one.update(backend="cpu").fitted())]

    expected = answers(fit)
    for other in (gg.load_model(path, backend="cpu"), pickle.loads(pickle.dumps(fit))):
        assert type(other) is gg.Fit and answers(other) == expected


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=400, freq="h", tz="Europe/Paris"),
        pd.period_range("2020", periods=400, freq="M"),
        pd.MultiIndex.from_product([["x", "y"], range(200)], names=["part", None]),
    ],
)
def test_the_rows_keep_their_labels_in_a_file(index, tmp_path):
    gg.dnn("number ~ a", D.set_axis(index), **GLM).save(tmp_path / "fit.gguf")
    assert gg.load_model(tmp_path / "fit.gguf").fitted().index.equals(index)


def test_a_file_without_the_data(tmp_path, capsys):
    fit = gg.dnn("number ~ a + b", D, hidden=(64, 64), **QUICK)
    fit.save(path := tmp_path / "fit.gguf", data=False)
    assert D.number.to_numpy()[:2].tobytes() not in path.read_bytes()
    assert_frame_equal((loaded := gg.load_model(path, backend="cpu")).predict(NEW, 0.9), fit.predict(NEW, 0.9))
    loaded.summary()
    assert "Held out: rmse" in capsys.readouterr().out
    with pytest.raises(StateError, match="data=False"):
        loaded.importance()
    assert cli.main(["quantize", str(path), str(tmp_path / "small.gguf"), "q8_0"]) == 0
    assert_allclose(gg.load_model(tmp_path / "small.gguf").predict(NEW).number, fit.predict(NEW), rtol=0.01)


@pytest.mark.parametrize("family", ["gaussian", "multinomial", "cox"])
def test_text_stays_text_in_html_and_plots(family):
    from matplotlib import pyplot

    name = r"<b>$\oops$"
    odd = D.rename(columns={"g": name}).replace({"q": name, "x": name})
    fit = gg.dnn(FORMULAS[family].replace(" g", f" `{name}`"), odd, **GLM)
    assert name in repr(fit) and "&lt;b&gt;$" in fit._repr_html_() and "<b>$" not in fit._repr_html_()
    for figure in (fit.plot(), fit.partial(name).plot(), fit.partial("a").plot()):
        figure.canvas.draw()
        pyplot.close(figure)


def test_one_line_for_the_whole_fit(capsys):
    gg.dnn("number ~ a", D, epochs=50)
    assert [line.partition(" - ")[0] for line in capsys.readouterr().out.splitlines()] == ["Training"]


def held_out_rmse(train, test):
    slope, intercept = np.polyfit(train.a, train.number, 1)
    return np.sqrt(np.mean((test.number - slope * test.a - intercept) ** 2))


def test_cv_by_group():
    scores = gg.cv("number ~ .", D[["number", "a", "g"]], 3, groups="g", **GLM)
    expected = [held_out_rmse(D[D.g != level], D[D.g == level]) for level in D.g.value_counts().index]
    assert_allclose(scores.rmse, expected)
    with pytest.raises(DataError, match="need 5 different values of `groups`, but 'g' has 3"):
        gg.cv("number ~ a", D, groups="g")


def test_cv_by_time_never_trains_on_the_future():
    days = pd.Series(pd.date_range("2020-01-25", periods=40).strftime("%d/%m/%Y")).repeat(10).to_numpy()
    scores = gg.cv("number ~ a", D.assign(day=days).sample(frac=1, random_state=0), 3, time="day", **GLM)
    assert_allclose(scores.rmse, [held_out_rmse(D[:end], D[end : end + 100]) for end in (100, 200, 300)])


def test_cv_of_classes():
    scores = gg.cv("kind ~ a + b + g", D, **QUICK)
    assert list(scores) == ["train_rows", "test_rows", "log_loss", "explained", "accuracy"]
    assert scores.test_rows.tolist() == [80] * 5 and scores.log_loss.mean() == pytest.approx(
        gg.dnn("kind ~ a + b + g", D, **GLM).scores["log_loss"], 0.05
    )
    with pytest.warns(UserWarning, match="no row of the class 'lone'"):
        assert gg.cv("kind ~ a", D.assign(kind=["lone", *D.kind[1:]]), 2, **QUICK).test_rows.sum() == len(D) - 1


def test_the_effect_of_a_step_is_its_height():
    for term in ("I(a > 55)", "cut(a, c(0, 45, 55, 99))", "I(w > 1)"):
        fit = gg.dnn(f"number ~ {term}", D, **GLM)
        assert_allclose(fit.effects()[["estimate", "std_error"]], fit.coef().iloc[1:, :2], 1e-6)
    line = gg.dnn("number ~ I(round(a) > 50) + a", D.assign(a=D.a.round()), **GLM).effects()
    assert line.estimate.item() == pytest.approx(0.6, 0.15)


def test_slopes_stay_inside_a_terms_domain():
    counts = D["count"][D["count"] > 0]
    with pytest.warns(UserWarning, match=r"log\(count\) has no finite value where count is 0"):
        logged = gg.dnn("number ~ log(count)", D, **GLM)
    for fit, slopes in ((logged, 1 / counts), (gg.dnn("number ~ sqrt(count)", D, **GLM), 0.5 / counts**0.5)):
        assert fit.effects().estimate.item() == pytest.approx(fit.coef().estimate.iloc[1] * slopes.mean(), 1e-5)
    with pytest.warns(UserWarning, match="no finite value where a is 120"):
        gg.dnn("number ~ cut(a, c(0, 50, 99))", D, **GLM).predict(D.assign(a=120))


@pytest.mark.parametrize("event", ["died", "died + 1"])
def test_the_risk_of_an_average_row_is_one(event):
    fit = gg.dnn(f"Surv(time, {event}) ~ a + b", D, **GLM)
    assert fit.predict(D[["a", "b"]].mean().to_frame().T).item() == pytest.approx(1)


def test_the_log_loss_of_counts_is_per_trial():
    true = -(D.hits * stats.logistic.logcdf(D.eta) + D.misses * stats.logistic.logsf(D.eta)).sum()
    scores = gg.dnn("cbind(hits, misses) ~ a + b + g", D, **GLM).scores
    assert scores["log_loss"] == pytest.approx(true / (D.hits + D.misses).sum(), 0.01)


def test_intervals_of_few_counts_grow_as_poissons_do():
    few = pd.DataFrame({"x": np.linspace(0, 6, 150)})
    few["y"] = np.random.default_rng(0).poisson(np.exp(few.x))
    bounds = gg.dnn("y ~ x", few, "poisson", **GLM).predict(interval=0.9)[75:]
    assert_allclose(bounds.upper - bounds.lower, np.ptp(stats.poisson.interval(0.9, np.exp(few.x[75:])), 0), 0.25)


def test_a_fit_of_a_function_pickles_and_updates():
    fit = gg.dnn("number ~ a", D, model=lambda inputs, outputs: gg.Sequential([L.Dense(outputs)]), **QUICK)
    again = pickle.loads(pickle.dumps(fit))
    assert again.predict(NEW).equals(fit.predict(NEW)) and len(again.update(epochs=1).history.epoch) == 1
    with pytest.raises(ArgumentError, match="only the columns that it used"):
        again.update(". ~ . + b")
