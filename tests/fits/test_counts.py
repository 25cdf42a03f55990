"""A table of counts gives what its cases would give, one to a row."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import ggnet as gg
from tests.fits.samples import GLM, QUICK

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KINDS = {"ensemble": QUICK, "plain": {"hidden": (8, 8), "verbose": 0}, "glm": GLM}


def people(rows=2000):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"deck": rng.choice([*"abcd"], rows), "sex": rng.choice([*"fm"], rows)})
    d["age"] = rng.choice(["adult", "child"], rows, p=[0.99, 0.01])
    chances = 1 / (1 + np.exp(2 - 2.5 * (d.sex == "f") - 1.5 * (d.deck == "a")))
    return d.assign(saved=np.where(rng.random(rows) < chances, "yes", "no"))


CASES = people()
COUNTS = CASES.value_counts(sort=False).rename("n").reset_index()
NOTE = "Read as a table of counts: 2,000 cases."


def explained_by_cells(keys):
    """The share of the log loss that the cells' own shares explain."""

    def entropy(names):
        shares = CASES.value_counts(names, normalize=True)
        return -shares @ np.log(shares)

    return 1 - (entropy([*keys, "saved"]) - entropy(keys)) / entropy(["saved"])


@pytest.mark.parametrize("kind", KINDS)
def test_counts_are_held_out_case_by_case(kind):
    fit = gg.dnn("saved ~ deck + sex", COUNTS, weights="n", seed=0, strict=True, **KINDS[kind])
    shares = (CASES.saved == "yes").groupby([CASES.deck, CASES.sex]).mean()
    assert_allclose(fit.predict(shares.index.to_frame())["yes"], shares, atol=0.08)
    assert fit.scores["explained"] == pytest.approx(explained_by_cells(["deck", "sex"]), abs=0.05)
    assert fit.notes == [NOTE]
    assert list(fit.importance().index) == ["sex", "deck"]
    assert (fit.importance().importance > 0.02).all()
    assert fit.effects().loc["sex", "estimate"] == pytest.approx(shares.unstack().diff(axis=1).m.mean(), abs=0.05)
    assert fit.residuals().index.equals(COUNTS.index)


def test_a_numeric_response_gets_the_scores_and_intervals_of_its_cases():
    rng = np.random.default_rng(1)
    cases = CASES[["deck", "sex"]].assign(marks=rng.binomial(6, np.where(CASES.sex == "f", 0.6, 0.4)))
    table = cases.value_counts().reset_index()
    table["passed"] = table.marks > 3
    within, covered = cases.marks - cases.groupby("sex").marks.transform("mean"), []
    # The bounds fall next to the whole marks 2, 4 and 5, so one fit's coverage jumps with the side that they land on.
    for seed in range(6):
        fit = gg.dnn("marks ~ deck + sex", table, "gaussian", weights="count", seed=seed, **QUICK)
        assert fit.scores["rmse"] == pytest.approx(within.std(), rel=0.02)
        bounds = fit.predict(cases, interval=0.8)
        covered.append(cases.marks.between(bounds.lower, bounds.upper).mean())
    assert np.mean(covered) == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("weighting", ["counts", "sorted cases", "other weights"])
def test_the_calibration_plot_of_a_true_model_lies_on_the_diagonal(weighting):
    cases = people(8000).sort_values("saved")
    data = {
        "counts": cases.value_counts().sort_index(level="saved").rename("n").reset_index(),
        "sorted cases": cases.assign(n=1),
        "other weights": cases.assign(n=np.where(cases.saved == "yes", 2.5, 1)),
    }[weighting]
    fit = gg.dnn("saved ~ sex", data, weights="n", seed=0, **KINDS["plain"])
    predicted, observed = fit.plot().axes[1].lines[0].get_data()
    # A bin has 160 rows, so a standard error of at most 0.05.
    assert_allclose(observed, predicted, atol=0.15)


def test_a_level_is_rare_by_its_cases():
    two_way = CASES.value_counts(["deck", "saved"]).reset_index()
    fit = gg.dnn("saved ~ .", two_way, weights="count", seed=0, **QUICK)
    assert fit.notes == [NOTE]
    assert fit.scores["explained"] == pytest.approx(explained_by_cells(["deck"]), abs=0.01)


@pytest.mark.parametrize("times", [1, 10**6])
def test_cv_deals_the_cases(times):
    table = COUNTS.assign(n=COUNTS.n * times, id=np.arange(len(COUNTS)) + 1)
    scores = gg.cv("saved ~ . - age", table, 3, weights="n", seed=0, **GLM)
    assert scores.explained.mean() == pytest.approx(explained_by_cells(["deck", "sex"]), abs=0.01)
    assert scores.test_rows.sum() == pytest.approx(min(2000 * times, 20_000), abs=len(COUNTS))


def test_a_file_keeps_the_cases(tmp_path):
    fit = gg.dnn("saved ~ deck + sex", COUNTS, weights=COUNTS.n.to_numpy(), seed=0, **GLM)
    fit.save(tmp_path / "fit.gguf")
    loaded = gg.load_model(tmp_path / "fit.gguf")
    assert_frame_equal(loaded.importance(), fit.importance())
    assert loaded.update(". ~ sex").scores == pytest.approx(fit.update(". ~ sex").scores)
    assert loaded.update(". ~ sex").notes == [NOTE]


@pytest.mark.parametrize("levels", [2, 5, 12, 40])
def test_a_surveys_weights_are_not_split(levels):
    rng = np.random.default_rng(levels)
    survey = pd.DataFrame(rng.integers(levels, size=(300, 2)), columns=["u", "v"])
    survey = survey.assign(y=rng.choice([*"pqr"], 300), w=rng.integers(500, 3000, 300), tags=[["x"]] * 300)
    assert gg.dnn("y ~ u + v", survey, weights="w", **GLM).notes == []
    survey = survey.assign(y=rng.normal(size=300).round(2))
    assert gg.dnn("y ~ u + v", survey, weights="w", **GLM).notes == []
