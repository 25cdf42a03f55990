"""`hidden=()` against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.miscmodels.ordinal_model import OrderedModel

import ggnet as gg
from ggnet.errors import DataError
from tests.fits.samples import FORMULAS, GLM, table

D = table()
X = pd.DataFrame({"(Intercept)": 1.0, "a": D.a, "b": D.b, "gq": D.g == "q", "gr": D.g == "r"}).astype(float)
SLOPES = X.iloc[:, 1:]
F, LOG = sm.families, sm.families.links.Log()


def agrees(fit, estimates, errors, terms=X.columns):
    coef = fit.coef()
    assert list(coef.index) == list(terms)
    assert_allclose(coef.estimate, estimates, rtol=1e-5, atol=1e-5)
    assert_allclose(coef.std_error, errors, rtol=1e-4)
    return coef


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("family", "response", "theirs"),
    [
        ("gaussian", "number", F.Gaussian()),
        ("binomial", "flag", F.Binomial()),
        ("poisson", "count", F.Poisson()),
        ("gamma", "size", F.Gamma(LOG)),
        ("tweedie", "cost", F.Tweedie(LOG, 1.5)),
    ],
)
def test_exponential_families_with_offsets_and_weights(family, response, theirs, weights):
    fit = gg.dnn(f"{response} ~ a + b + g + offset(log(years))", D, family, weights=weights, **GLM)
    has_scale = family in ("gaussian", "gamma", "tweedie")
    model = sm.GLM(D[response] * 1.0, X, theirs, np.log(D.years), var_weights=weights and D.w)
    expected = model.fit(tol=1e-12, use_t=has_scale)
    coef = agrees(fit, expected.params, expected.bse)
    assert_allclose(coef.p_value, expected.pvalues, rtol=1e-3, atol=1e-12)
    assert_allclose(fit.fitted().iloc[:, 1] if fit.classes else fit.fitted(), expected.fittedvalues, rtol=1e-5)
    assert_allclose(fit.residuals(), expected.resid_response, atol=1e-3)
    fit.summary(print_fn=(lines := []).append)
    assert float(lines[-1].partition("deviance ")[2].split(", ")[0].replace(",", "")) == pytest.approx(
        expected.deviance, 1e-3
    )


def test_successes_and_failures():
    expected = sm.GLM(D[["hits", "misses"]], X, F.Binomial()).fit(tol=1e-12)
    agrees(fit := gg.dnn("cbind(hits, misses) ~ a + b + g", D, **GLM), expected.params, expected.bse)
    assert_allclose(fit.fitted(), expected.fittedvalues, rtol=1e-5)
    shares = D.assign(share=D.hits / (D.hits + D.misses))
    agrees(
        gg.dnn("share ~ a + b + g", shares, "binomial", weights=D.hits + D.misses, **GLM), expected.params, expected.bse
    )


def test_multinomial():
    expected, fit = sm.MNLogit(D.kind, X).fit(disp=0), gg.dnn(FORMULAS["multinomial"], D, **GLM)
    terms = pd.MultiIndex.from_product([[*"yz"], X.columns])
    agrees(fit, expected.params.T.to_numpy().ravel(), expected.bse.T.to_numpy().ravel(), terms)
    assert_allclose(fit.fitted(), expected.predict(), atol=1e-6)


def test_negative_binomial():
    expected = sm.NegativeBinomial(D.clumped, X).fit(method="newton", disp=0)
    agrees(gg.dnn(FORMULAS["nbinom"], D, "nbinom", **GLM), expected.params[:-1], expected.bse[:-1])


def test_a_negative_binomial_without_extra_variance_is_a_poisson():
    even = D.assign(y=np.round(3 * np.exp(D.eta)))
    expected = sm.GLM(even.y, X, F.Poisson()).fit()
    assert_allclose(
        gg.dnn("y ~ a + b + g", even, "nbinom", **GLM).coef().iloc[:, :2].T, [expected.params, expected.bse], 2e-3
    )


def test_ordinal():
    model = OrderedModel(D.grade, SLOPES, distr="logit")
    expected, fit = model.fit(method="newton", disp=0), gg.dnn(FORMULAS["ordinal"], D, **GLM)
    # statsmodels has the first threshold, and then the logs of the gaps.
    slopes = np.eye(7)
    slopes[4:, 4:] = np.tri(3) * [1, *np.exp(expected.params[5:])]
    errors = np.sqrt(np.diag(slopes @ expected.cov_params().to_numpy() @ slopes.T))
    estimates = [*expected.params[:4], *model.transform_threshold_params(expected.params)[1:-1]]
    agrees(fit, estimates, errors, [*SLOPES, "poor|fair", "fair|good", "good|best"])
    assert_allclose(fit.fitted(), expected.predict(), atol=1e-6)


@pytest.mark.parametrize("level", [0.1, 0.49, 0.8])
def test_quantile(level):
    expected = sm.QuantReg(D.number, X).fit(level, p_tol=1e-10, max_iter=20_000)
    agrees(gg.dnn(FORMULAS["quantile"], D, "quantile", quantile=level, **GLM), expected.params, expected.bse)


def test_a_median_that_is_not_unique_has_the_least_loss():
    assert (D.g == "r").sum() % 2 == 0
    expected = sm.QuantReg(D.number, X).fit(0.5, p_tol=1e-10, max_iter=20_000)
    residuals = gg.dnn(FORMULAS["quantile"], D, "quantile", **GLM).residuals()
    assert residuals.abs().sum() == pytest.approx(expected.resid.abs().sum(), 1e-8)


def test_cox():
    expected = sm.PHReg(D.time, SLOPES, D.died, offset=np.log(D.years)).fit()
    fit = gg.dnn(FORMULAS["cox"] + " + offset(log(years))", D, **GLM)
    agrees(fit, expected.params, expected.bse, SLOPES)
    risk = np.exp(SLOPES.to_numpy() @ expected.params) * D.years.to_numpy()
    assert_allclose(fit.fitted() / fit.fitted()[0], risk / risk[0], rtol=1e-5)
    jumps = D.died / [risk[D.time >= time].sum() for time in D.time]
    assert_allclose(fit.residuals(), D.died - risk * [jumps[D.time <= time].sum() for time in D.time], atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("a * g", None),
        ("g - 1", None),
        ("0 + a + g", "0 + g + a"),
        ("a + a:g", None),
        ("a - 1", None),
        ("1", None),
        ("g * factor(w)", "g * C(w)"),
        ("I(a - b) + I(b^2)", "I(a - b) + I(b**2)"),
        ("poly(a, 3, raw = TRUE)", "a + I(a**2) + I(a**3)"),
        ("scale(a) + log(b, 2)", "I((a - a.mean()) / a.std()) + np.log2(b)"),
        ("I(a > 50 & g != 'p')", "I(1.0 * ((a > 50) & (g != 'p')))"),
        ("relevel(g, ref = 'r')", "C(g, Treatment('r'))"),
        ("ifelse(g %in% c('p', 'q'), pmax(a, 45), -1)", "np.where(g != 'r', np.maximum(a, 45), -1)"),
        ("cut(b, c(0, 1.5, 2, 9))", "pd.cut(b, [0, 1.5, 2, 9])"),
    ],
)
def test_terms(ours, theirs):
    expected, coef = smf.ols(f"number ~ {theirs or ours}", D).fit(), gg.dnn(f"number ~ {ours}", D, **GLM).coef()
    assert_allclose(np.sort(coef.estimate), np.sort(expected.params), rtol=1e-6)
    assert_allclose(np.sort(coef.std_error), np.sort(expected.bse), rtol=1e-5)


def test_polynomials_are_orthonormal_and_keep_their_training_scale():
    q, r = np.linalg.qr(np.vander(D.a - D.a.mean(), 4, increasing=True))
    expected = sm.OLS(D.number, sm.add_constant((q * np.sign(np.diag(r)))[:, 1:])).fit()
    terms = ["(Intercept)", *(f"poly(a, 3){power}" for power in (1, 2, 3))]
    agrees(fit := gg.dnn("number ~ poly(a, 3)", D, **GLM), expected.params, expected.bse, terms)
    assert_allclose(fit.predict(D[:2]), expected.fittedvalues[:2])


def test_effects_are_average_marginal_effects():
    binary = D.assign(q=(D.g == "q") * 1.0, y=D.flag * 1.0)
    expected = smf.logit("y ~ a + b + q", binary).fit(disp=0).get_margeff(dummy=True)
    effects = gg.dnn("y ~ a + b + q", binary, **GLM).effects()
    assert_allclose(effects.estimate, expected.margeff, rtol=1e-5)
    assert_allclose(effects.std_error, expected.margeff_se, rtol=1e-3)
    assert effects.contrast.tolist() == ["slope", "slope", "1 - 0"]


def test_its_model_predicts_the_same():
    fit = gg.dnn(FORMULAS["poisson"], D, **GLM)
    assert_allclose(fit.model.predict(D)["count"], fit.predict(D), rtol=1e-5)


def test_a_collinear_term_is_named_and_left_out():
    with pytest.warns(UserWarning, match="Collinear.*'twice' follows from 'a', 'b'"):
        fit = gg.dnn("number ~ a + b + twice + g", D.assign(twice=2 * D.a - D.b + 1), **GLM)
    expected = sm.OLS(D.number, X).fit()
    agrees(fit, expected.params, expected.bse)


@pytest.mark.parametrize(
    ("response", "family"),
    [(D.b > 2, "binomial"), (pd.cut(D.b, 3), "multinomial"), (pd.cut(D.b, 3), "ordinal")],
)
def test_perfect_separation_is_named_and_finite(response, family):
    with pytest.warns(UserWarning) as given:
        fit = gg.dnn("y ~ a + b", D.assign(y=response), family, **GLM)
    assert any("Perfect separation" in str(x.message) and "from 'b'." in str(x.message) for x in given)
    assert np.isfinite(fit.coef()).all(axis=None) and np.isfinite(list(fit.scores.values())).all()
    assert fit.predict_classes().tolist() == response.tolist()


def test_a_level_with_no_counts_is_separation_too():
    with pytest.warns(UserWarning, match="Perfect separation.*from 'gr'\\."):
        gg.dnn("y ~ a + g", D.assign(y=D["count"] * (D.g != "r")), "poisson", **GLM)


def test_a_saturated_table_of_counts():
    cells = pd.DataFrame({"n": [10, 20, 30, 90], "u": [*"aabb"], "v": [*"abab"]})
    odds_ratio = gg.dnn("n ~ u * v", cells, "poisson", **GLM).coef().loc["ub:vb"]
    assert_allclose(odds_ratio[["estimate", "std_error"]], [np.log(1.5), np.sqrt((1 / cells.n).sum())], rtol=1e-5)


def test_more_terms_than_rows():
    with pytest.raises(DataError, match="4 coefficients for 4 rows"):
        gg.dnn("number ~ a * b + years", D[:4], **GLM)
