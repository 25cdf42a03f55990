import os

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ggnet as gg
from ggnet import layers as L
from ggnet.sklearn import Classifier, DNNClassifier, DNNRegressor, Regressor
from tests.helpers import assert_close, assert_same, integers, mlp, normal, python

X, LABELS = datasets.load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[LABELS]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [Classifier, Regressor])
def test_scikit_learns_own_checks(estimator):
    beyond_float32 = {"check_sample_weight_equivalence_on_dense_data": "It asks for 1e-7. The next test has it."}
    results = check_estimator(estimator(), expected_failed_checks=beyond_float32, on_fail=None)
    assert len(results) > 40
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []


@pytest.mark.parametrize(("estimator", "method"), [(Classifier, "predict_proba"), (Regressor, "predict")])
def test_a_weight_counts_as_repeated_rows(estimator, method):
    x, y, weights = normal(15, 30), integers(3, 15), integers(5, 15, seed=1)
    weighted = estimator(random_state=0).fit(x, y, weights)
    repeated = estimator(random_state=0).fit(x.repeat(weights, 0), y.repeat(weights))
    assert_close(getattr(weighted, method)(x), getattr(repeated, method)(x), 1e-3)


def small(features, outputs):
    return gg.Sequential([L.Dense(8, "tanh"), L.Dense(outputs, "softmax")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "x", "y"), [(Classifier(small), X, NAMES), (Regressor(), X[:, :3], 1000 * X[:, 3] + 1e4)]
)
def test_a_grid_search_with_two_workers(estimator, x, y):
    order = np.random.default_rng(0).permutation(len(x))
    pipeline = make_pipeline(StandardScaler(), estimator.set_params(random_state=0))
    grid = {f"{pipeline.steps[1][0]}__learning_rate": [1e-6, 0.02]}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=3).fit(x[order], y[order])
    assert list(search.best_params_.values()) == [0.02]
    assert search.best_score_ > 0.9


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_workers_and_affinity_limit_the_threads():
    threads = joblib.Parallel(2)(joblib.delayed(gg.configure)() for _ in range(2))
    assert [one["threads"] for one in threads] == [max(joblib.cpu_count() // 2, 1)] * 2
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(gg.configure()['threads'])"
    assert python(code).stdout == "1\n"


@pytest.mark.slow
def test_digits_as_accurately_as_mlp_classifier():
    x, y = datasets.load_digits(return_X_y=True)
    ours, theirs = (cross_val_score(one(random_state=0), x, y, cv=3).mean() for one in (Classifier, MLPClassifier))
    assert ours >= theirs - 0.01


def test_warm_start_goes_on_exactly():
    whole = Classifier(epochs=6, batch_size=32, random_state=1).fit(X, NAMES)
    parts = Classifier(epochs=3, batch_size=32, random_state=1, warm_start=True).fit(X, NAMES).fit(X, NAMES)
    assert_same(parts.predict_proba(X), whole.predict_proba(X))
    with pytest.raises(ValueError, match="new classes"):
        parts.fit(X[:2], ["setosa", "rosa"])


def test_random_state_leaves_the_shared_seed_alone():
    expected = mlp().get_weights()
    gg.utils.set_random_seed(0)
    Classifier(epochs=1, random_state=5).fit(X, NAMES)
    assert_same(mlp().get_weights(), expected)


def test_your_own_compiled_model_with_one_logit():
    def binary(features, outputs):
        model = gg.Sequential([L.Dense(1)])
        model.compile(gg.optimizers.SGD(0.5), gg.losses.BinaryCrossentropy(from_logits=True))
        return model

    classifier = gg.sklearn.Classifier(binary).fit(X[:100], NAMES[:100])
    assert classifier.score(X[:100], NAMES[:100]) == 1
    assert_close(classifier.predict_proba(X).sum(1), np.ones(150))


def test_a_refused_fit_leaves_the_estimator_as_it_was():
    classifier = Classifier(epochs=5).fit(X, NAMES)
    before = classifier.predict_proba(X)
    with pytest.raises(ValueError, match="only one class"):
        classifier.fit(X[:9, :2], NAMES[:9])
    assert_same(classifier.predict_proba(X), before)


def test_targets_behind_an_activation_keep_their_range():
    def positive(features, outputs):
        return gg.Sequential([L.Dense(16, "tanh"), L.Dense(outputs, "softplus"), L.Flatten()])

    assert Regressor(positive, learning_rate=0.03, random_state=0).fit(X[:, :3], X[:, 3]).score(X[:, :3], X[:, 3]) > 0.9


def test_warm_start_takes_a_new_learning_rate():
    classifier = Classifier(epochs=2, warm_start=True).fit(X, NAMES)
    before = classifier.predict_proba(X)
    assert_same(classifier.set_params(learning_rate=0.0).fit(X, NAMES).predict_proba(X), before)


def test_the_defaults_do_not_overfit_noise():
    x, y = datasets.make_classification(3000, 40, flip_y=0.5, random_state=0)
    fits = (Classifier(random_state=0, **given).fit(x[:1000], y[:1000]) for given in ({}, {"early_stopping": False}))
    stopped, unstopped = (log_loss(y[1000:], one.predict_proba(x[1000:])) for one in fits)
    assert stopped < np.log(2) < unstopped


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [DNNClassifier, DNNRegressor])
def test_scikit_learns_own_checks_of_the_recipe(estimator):
    by_design = {"check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into other folds."}
    results = check_estimator(estimator(epochs=2, backend="cpu"), expected_failed_checks=by_design, on_fail=None)
    assert len(results) > 40
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []


@pytest.mark.parametrize(("estimator", "response"), [(DNNClassifier, "species"), (DNNRegressor, "body_mass_g")])
def test_the_recipe_takes_a_frame_as_it_is(estimator, response):
    raw = gg.datasets.penguins().dropna(subset=response).sample(frac=1, random_state=0)
    x, y = raw.drop(columns=response), raw[response]
    assert cross_val_score(estimator(epochs=5, random_state=0), x, y, cv=2).min() > 0.8
    assert set(estimator(hidden=(4,), epochs=1).fit(x, y).fit_.importance(1).index) == set(x)


def test_dnn_classifier_keeps_an_order_and_names_gaps():
    x = pd.DataFrame({"a": np.random.default_rng(0).normal(size=300)})
    y = pd.cut(x.a + np.random.default_rng(1).normal(0, 0.3, 300), [-9, -0.5, 0.5, 9], labels=["low", "medium", "high"])
    fitted = DNNClassifier(hidden=(), na_action="drop").fit(x, y)
    assert (fitted.fit_.family, fitted.fit_.classes) == ("ordinal", ["low", "medium", "high"])
    assert fitted.predict(pd.DataFrame({"a": [-2, 0, 2]})).tolist() == ["low", "medium", "high"]
    with pytest.raises(ValueError, match="a row with a gap has no class"):
        fitted.predict(x.mask(x > 1))
    with pytest.raises(ValueError, match="classes with no order"):
        DNNClassifier(family="ordinal").fit(x, y.astype(str))
    with pytest.raises(ValueError, match="gap in 2 rows"):
        DNNClassifier().fit(x, y.astype(object).mask(x.index < 2))
