"""Frames as people have them."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import ggnet as gg
from ggnet.errors import ArgumentError, DataError
from tests.fits.samples import GLM, QUICK, table

pytestmark = pytest.mark.filterwarnings("error")
D = table(200)[["number", "a", "b", "g"]].round(2)
DAYS = pd.Series(pd.date_range("2019-01-01", periods=200, freq="5D"))


def same_fit(frame, clean=D):
    ours, expected = (gg.dnn("number ~ .", one, **GLM) for one in (frame, clean))
    assert_allclose(ours.predict(frame), expected.predict(clean), rtol=1e-9)
    return ours


def test_gaps_are_filled_with_the_median_and_flagged(capsys):
    gappy = D.assign(a=D.a.mask(D.index % 7 == 0), g=D.g.mask(D.index % 9 == 0), number=D.number.mask(D.index == 1))
    fit, known = gg.dnn("number ~ .", gappy, hidden=()), gappy.drop(index=1)
    assert capsys.readouterr().out.splitlines() == [
        "Dropped rows with no value for: number (1).",
        "Filled and flagged gaps: a (29), g (23).",
    ]
    by_hand = known.assign(a=known.a.fillna(known.a.median()), g=known.g.fillna("zz"), flag=known.a.isna())
    assert_allclose(fit.coef(), gg.dnn("number ~ .", by_hand, **GLM).coef())
    assert fit.fitted().index.equals(known.index)


def test_gaps_can_be_dropped_or_refused():
    gappy = D.assign(a=D.a.mask(D.index == 3))
    fit = gg.dnn("number ~ .", gappy, na_action="drop", **GLM)
    assert_allclose(fit.coef(), gg.dnn("number ~ .", D.drop(index=3), **GLM).coef())
    assert fit.predict(gappy).isna().tolist() == (D.index == 3).tolist()
    with pytest.raises(DataError, match=r"gaps: a \(1\)"):
        gg.dnn("number ~ .", gappy, na_action="raise", **GLM)
    with pytest.raises(DataError, match=r"a \(row 3\)"):
        gg.dnn("number ~ .", D, na_action="raise", **GLM).predict(gappy)


@pytest.mark.parametrize("options", [GLM, QUICK, QUICK | {"hidden": (8,)}])
def test_new_levels_and_gaps_get_a_prediction(options):
    fit, row = gg.dnn("number ~ .", D, **options), D[:1]
    with pytest.warns(UserWarning, match="'g' has 'new'"):
        unseen = fit.predict(row.assign(g="new")).item()
    known = [fit.predict(row.assign(g=level)).item() for level in "pqr"]
    assert min(known) - 0.5 < unseen < max(known) + 0.5
    assert np.isfinite(fit.predict(row.assign(a=None, b=np.inf, g=None)).item())
    assert fit.predict(row.assign(g=" Q ")).item() == known[1]
    assert fit.predict(D[:0]).empty


def test_rare_levels_share_one_with_new_ones():
    fit = gg.dnn("number ~ .", D.assign(g=["odd", "odder", *D.g[2:]]), **QUICK)
    assert fit.notes == ["Pooled rare levels: g (2)."]
    with pytest.warns(UserWarning, match="those of rare ones"):
        assert fit.predict(D[:1].assign(g="new")).item() == fit.predict(D[:1].assign(g="odd")).item()


def test_ids_and_empty_columns_are_left_out_unless_named():
    extra = {"id": D.index[::-1], "name": [f"n{x}" for x in D.index], "Unnamed: 6": np.nan, "year": 2020}
    fit = same_fit(D.assign(**extra))
    assert fit.notes == ["Left out: id (an id), name (an id), Unnamed: 6 (empty), year (constant)."]
    assert len(fit.predict(D)) == len(D)
    assert "id" in gg.dnn("number ~ a + id", D.assign(**extra), **GLM).coef().index
    with pytest.warns(UserWarning, match="'Unnamed: 0' looks like a saved index"):
        same_fit(pd.read_csv(io.StringIO(D.to_csv())))


@pytest.mark.parametrize(
    ("kind", "change"),
    [("columns", {"e": np.nan}), ("levels", {"g": ["P", *D.g[1:]]}), ("text", {"a": D.a.map("{} kg".format)})],
)
def test_strict(kind, change):
    for strict in (True, kind):
        with pytest.raises(DataError, match=f"`strict` forbids.*{kind}"):
            gg.dnn("number ~ .", D.assign(**change), strict=strict, **GLM)
    assert gg.dnn("number ~ .", D.assign(**change), strict=["gaps", "fit"], **GLM).notes


@pytest.mark.parametrize(
    "spell",
    [
        "{} kg".format,
        "${:,.2f}".format,
        " {}% ".format,
        lambda x: f"{x:.2f}".replace(".", ","),
        lambda x: f"{x:,.2f} \u20ac".translate(str.maketrans(",.", ".,")),
        lambda x: f"({-x})" if x < 0 else str(x),
    ],
)
def test_numbers_as_text(spell):
    clean = D.assign(a=(100 * D.a - 3000).round().clip(0 if "$" in spell(1) else None) + 0.25)
    fit = same_fit(clean.assign(a=clean.a.map(spell)), clean)
    assert_allclose(fit.predict(clean), fit.fitted())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"{x} {'kg' if x % 2 else 'lb'}" for x in range(200)], "'c' mixes units"),
        ([f"1,{x + 100}" for x in range(200)], "'c'.*thousands="),
        ([f"{x % 12 + 1}/{x % 5 + 1}/2020" for x in range(200)], "'c'.*dayfirst"),
        ([[x] for x in range(200)], "'c' holds values such as"),
    ],
)
def test_what_is_ambiguous_is_named(values, message):
    with pytest.raises(DataError, match=message):
        gg.dnn("number ~ .", D.assign(c=values), **GLM)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%d %B %Y", None])
def test_dates_become_trend_and_season(spelling):
    years = (DAYS - pd.Timestamp(0)).dt.days / 365.2425
    clean = D.assign(day=DAYS, number=D.number + 30 * years + 20 * np.sin(2 * np.pi * years))
    fit = same_fit(clean.assign(day=DAYS.dt.strftime(spelling) if spelling else DAYS.dt.date), clean)
    assert_allclose(fit.coef().estimate[["day[trend]", "day[season sin]", "day[season cos]"]], [30, 20, 0], atol=1)
    assert fit.effects().estimate["day"] == pytest.approx(30 / 365, abs=0.03)
    assert isinstance(fit.partial("day").index, pd.DatetimeIndex)


@pytest.mark.parametrize("spelling", ["%Y-%m", "%Y %b", "%b %Y", "%Y Q%q", "%YQ%q"])
def test_months_and_quarters(spelling):
    quarters = pd.period_range("1970", periods=len(D), freq="Q").asfreq("M", "start")
    same_fit(D.assign(when=quarters.strftime(spelling)), D.assign(when=quarters))


def test_ordered_categories_keep_their_order():
    sizes = pd.cut(D.a, 4, labels=["tiny", "small", "large", "huge"])
    ordered, ranks = (gg.dnn("number ~ a", D.assign(a=x), seed=1, **QUICK) for x in (sizes, sizes.cat.codes))
    assert_allclose(ordered.predict(D.assign(a=sizes.astype(str))), ranks.fitted())
    assert list(ordered.partial("a").index) == list(sizes.cat.categories)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, pd.DataFrame.convert_dtypes, lambda x: x.astype(object)])
def test_other_frames_and_types(convert):
    clean = D.assign(day=DAYS.mask(D.index == 2), a=D.a.mask(D.index == 3), ok=D.b > 2, g=D.g.mask(D.index < 4))
    same_fit(convert(clean), clean)


def test_names_of_any_kind():
    odd = D.rename(columns={"number": "Sepal.Length", "a": "mass (kg)", "b": 7, "g": "class"})
    fit = gg.dnn("Sepal.Length ~ log(`mass (kg)`) + `7` + class", odd, **GLM)
    assert_allclose(fit.update(". ~ . - class").coef(), gg.dnn("number ~ log(a) + b", D, **GLM).coef())


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.read_csv(io.StringIO(D.to_csv(sep=";", index=False))), "sep=';'"),
        (pd.read_csv(io.StringIO("Title,,\n" + D[["a", "number"]].to_csv())), "skiprows="),
        (D.rename(columns=str.upper), "'NUMBER'"),
    ],
)
def test_a_missing_column_gets_its_cause(frame, message):
    with pytest.raises(ArgumentError, match=message):
        gg.dnn("number ~ .", frame)


@pytest.mark.parametrize(
    "call", ["I(__import__('os').getcwd())", "print(a)", "I(a.real.x[0])", "I(lambda: 1)", "I(9^9^9^9 +)", "{a + 1}x"]
)
def test_a_formula_runs_no_code(call, capsys):
    with pytest.raises(ArgumentError):
        gg.dnn(f"number ~ {call}", D, **GLM)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("y", "family", "message"),
    [
        (3.5, "auto", "is 3.5 in every row"),
        ("yes", "auto", "has only one class, 'yes'"),
        (D.b - 2, "poisson", "poisson family takes counts of at least 0"),
        (D.b // 2, "gamma", "has 0, but the gamma family takes numbers above 0"),
        (D.b, "binomial", "takes shares from 0 to 1"),
        (D.g, "gaussian", "holds text"),
        (D.g, "ordinal", "no order"),
        (D.g, "binomial", "has 3 classes"),
        (np.nan, "auto", "Only 0 of 200 rows"),
    ],
)
def test_a_bad_response_is_named(y, family, message):
    with pytest.raises(DataError, match=message) as error:
        gg.dnn("target ~ a", D.assign(target=y), family)
    assert "'target'" in str(error.value)


@pytest.mark.parametrize(
    ("y", "leak"),
    [
        (D.number, np.exp(D.number / 5)),
        (D.number, -D.number + np.sin(D.a) / 10),
        (D.g, D.g.str.upper()),
        (D.b > 2, D.b),
        (D.b > 2, D.a.where(D.b > 2)),
    ],
)
def test_a_leak_is_named(y, leak):
    with pytest.warns(UserWarning, match="'hint' alone .* 'y' all but perfectly"):
        fit = gg.dnn("y ~ a + hint", D.assign(y=y, hint=leak), **QUICK)
    assert np.isfinite(fit.fitted()).all(axis=None)


@pytest.mark.slow
@pytest.mark.slow
def test_many_levels_take_little_memory_and_are_learnt():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(3000, size=100_000), rng.normal(size=3000)
    frame = pd.DataFrame(rng.normal(size=(len(codes), 8))).assign(shop=[f"shop {x}" for x in codes])
    frame["y"] = effects[codes] + frame[0] + rng.normal(0, 0.3, len(codes))
    gg.dnn("y ~ .", frame[::100], **QUICK)
    tracemalloc.start()
    fit = gg.dnn("y ~ .", frame, **QUICK)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 100e6, "One-hot columns would take 1.2 GB."
    assert fit.scores["rmse"] < 0.45


def test_case_counts_where_it_is_meant():
    same_fit(D.assign(g=D.g.map({"p": "AA", "q": "Aa", "r": "aa"})), D)
    text = D.assign(g=D.g.map({"p": "A", "q": "a", "r": "b"}))
    fit = gg.dnn("number ~ g", text.astype({"g": "category"}), **GLM)
    assert_allclose(fit.predict(text), D.groupby("g").number.transform("mean"))
