"""Every metric against Keras, wherever a metric can be used, and whatever the batches and the padding."""

import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk

import ggnet as gg
from ggnet import layers as L
from ggnet import metrics, ops
from ggnet.metrics import older_metrics
from tests.helpers import assert_close, integers, mlp, normal

ROWS = 24
SCORES, LABELS, WEIGHTS = 2 * normal(ROWS, 4), integers(4, ROWS), integers(4, ROWS, seed=5) / 2
BITS, REALS = (SCORES + 2 * normal(ROWS, 4, seed=1) > 0).astype("f4"), normal(ROWS, 4, seed=2)
CHANCES, SHARES, ONE_HOT = special.expit(SCORES), special.softmax(SCORES, -1), np.eye(4, dtype="f4")[LABELS]
MAP, GUESS = integers(3, ROWS, 4, seed=3), integers(3, ROWS, 4, seed=4).astype("f4")
COUNTS = "TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"
RATES = "PrecisionAtRecall", "RecallAtPrecision", "SensitivityAtSpecificity", "SpecificityAtSensitivity"

#: The class, its arguments by position and by name, the targets and the outputs.
CASES = [
    *[(name, arguments, {}, BITS, CHANCES) for name in COUNTS for arguments in ((), ([0.8, 0.0, 0.3],))],
    *[(name, arguments, {}, BITS, CHANCES) for name in RATES for arguments in ((0.7,), (0.5, 11, 2), (0.3, 1))],
    *[("FBetaScore", (average, 2.0), {}, ONE_HOT, SHARES) for average in (None, "micro", "macro", "weighted")],
    ("FBetaScore", ("macro", 0.5, 0.6), {}, BITS, CHANCES),
    ("F1Score", ("weighted",), {}, 0.8 * ONE_HOT + 0.05, SHARES),
    *[
        ("AUC", (30, curve), options, BITS, CHANCES)
        for curve in ("ROC", "PR", "PRGAIN")
        for options in ({"label_weights": [1, 2, 0, 3]}, {"multi_label": True, "label_weights": [1, 2, 0, 3]})
    ],
    ("AUC", (), {"multi_label": True, "num_labels": 4, "thresholds": [0.2, 0.7], "from_logits": True}, BITS, SCORES),
    ("Accuracy", (), {}, MAP, GUESS),
    ("SparseTopKCategoricalAccuracy", (2,), {"from_sorted_ids": True}, LABELS, np.argsort(SCORES).astype("f4")),
    ("BinaryCrossentropy", (), {"from_logits": True, "label_smoothing": 0.1}, BITS, SCORES),
    ("CategoricalCrossentropy", (), {"label_smoothing": 0.1}, ONE_HOT, SHARES),
    ("SparseCategoricalCrossentropy", (), {"from_logits": True}, LABELS, SCORES),
    *[(name, (), {}, BITS, SCORES) for name in ("Hinge", "SquaredHinge")],
    *[(name, (), {}, ONE_HOT, SHARES) for name in ("CategoricalHinge", "KLDivergence", "Poisson")],
    *[
        (name, (), {}, REALS, SCORES)
        for name in (
            "CosineSimilarity LogCoshError MeanAbsolutePercentageError MeanSquaredLogarithmicError "
            "PearsonCorrelation ConcordanceCorrelation"
        ).split()
    ],
    ("MeanIoU", (4,), {}, MAP, GUESS),
    ("MeanIoU", (2,), {}, MAP, GUESS + 0.7),
    ("MeanIoU", (4,), {"ignore_class": 1, "sparse_y_pred": False}, LABELS, SHARES),
    ("IoU", (4, [0, 2]), {"sparse_y_true": False, "sparse_y_pred": False}, ONE_HOT, SHARES),
    ("OneHotIoU", (4, [1, 3]), {}, ONE_HOT, SHARES),
    ("OneHotMeanIoU", (4,), {"ignore_class": 0}, ONE_HOT, SHARES),
    ("OneHotMeanIoU", (4,), {"sparse_y_pred": True}, ONE_HOT, GUESS[:, 0]),
    ("BinaryIoU", (), {}, BITS, CHANCES),
    ("BinaryIoU", ([1], 0.0), {}, BITS, SCORES),
]
each_case = pytest.mark.parametrize("number", range(len(CASES)), ids=[case[0] for case in CASES])


def made(K, number, **more):
    name, arguments, options, _, _ = CASES[number]
    return getattr(K.metrics, name)(*arguments, **options, **more)


@functools.cache
def keras_result(number):
    import keras

    name, _, _, y_true, y_pred = CASES[number]
    # Keras's IoU counts in integers unless it is told not to, and needs a weight for each place.
    metric = made(keras, number, dtype="float32")
    is_map = "IoU" in name and y_true.ndim == 2 and metric.sparse_y_true
    metric.update_state(y_true, y_pred, np.repeat(WEIGHTS[:, None], 4, 1) if is_map else WEIGHTS)
    return metric.name, np.asarray(metric.result())


class OwnStep(gg.Model):
    def call(self, x):
        return x

    def test_step(self, data):
        return self.compute_metrics(data[0], data[1], self(data[0]), data[2])


def test_every_metric_has_a_case():
    from tests.training.test_keras_parity import METRICS

    classes = {name for name in metrics.__all__ if isinstance(getattr(metrics, name), type)}
    assert classes - {case[0] for case in (*CASES, *METRICS)} == {"Mean", "MeanMetricWrapper", "Metric", "Sum"}


@pytest.mark.slow
@each_case
def test_evaluate_gives_what_keras_gives(number, backend):
    (name, expected), metric, (*_, y_true, y_pred) = keras_result(number), made(gg, number), CASES[number]
    model = gg.Sequential([gg.Input(y_pred.shape[1:]), L.Identity()])
    model.compile(
        "sgd", lambda y, p: ops.mean(ops.reshape(p, (p.shape[0], -1)), -1), weighted_metrics=[metric], backend=backend
    )
    assert name.rstrip("_0123456789") == metric.name
    assert_close(model.evaluate(y_pred, y_true, 8, 0, WEIGHTS)[1], expected)


@each_case
def test_alone_in_an_own_step_in_a_copy_and_with_padding_it_is_the_same(number, tmp_path):
    metric, (*_, y_true, y_pred) = made(gg, number), CASES[number]
    metric.update_state(y_true, y_pred[::-1])
    metric.reset_state()
    for rows in np.split(np.arange(ROWS), [5]):
        metric = pickle.loads(pickle.dumps(metric))
        metric.update_state(y_true[rows], y_pred[rows], WEIGHTS[rows])

    own = OwnStep()
    own.compile(weighted_metrics=[type(metric).from_config(metric.get_config())])
    assert_close(own.evaluate(y_pred, y_true, 12, 0, WEIGHTS, return_dict=True)[metric.name], metric.result())

    x, y, weights = (np.stack([v, np.roll(v, 1, 0)], 1) for v in (y_pred.reshape(ROWS, -1), y_true, WEIGHTS))
    x[:, 1] = -9
    model = gg.Sequential([gg.Input(x.shape[1:]), L.Masking(-9)])
    model.compile("sgd", lambda y, p: ops.mean(p, -1), weighted_metrics=[made(gg, number)])
    model.save(tmp_path / "m.gguf")
    loaded = gg.load_model(tmp_path / "m.gguf", custom_objects={"<lambda>": model.loss})
    assert_close(loaded.evaluate(x, y, 12, 0, weights)[1], metric.result())


OTHERS = "get", "serialize", "deserialize", *older_metrics.__all__
FUNCTIONS = [name for name in metrics.__all__ if name.islower() and name not in OTHERS]


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_plain_functions(name):
    import keras

    y_true, arguments = LABELS if name.startswith("sparse") else ONE_HOT, (2,) * ("top_k" in name)
    ours, theirs = (getattr(K.metrics, name) for K in (gg, keras))
    assert_close(ours(y_true, SHARES, *arguments), np.asarray(theirs(y_true, SHARES, *arguments)))
    assert ours(y_true, SHARES).dtype == np.float32
    assert pickle.loads(pickle.dumps(ours)) is ours
    assert metrics.get(ours).name == name
    assert_close(metrics.get(ours)(y_true, SHARES), np.mean(theirs(y_true, SHARES)))


@pytest.mark.slow
def test_every_string_of_keras_means_the_same():
    import keras

    for name, theirs in keras.src.metrics.ALL_OBJECTS_DICT.items():
        needs_arguments = "At" in theirs.__name__ or theirs.__name__.endswith(("IoU", "Wrapper"))
        if not needs_arguments and name.lower() not in ("accuracy", "mean", "metric", "sum"):
            assert (type(metrics.get(name)).__name__, metrics.get(name).name) == (theirs.__name__, name)


@pytest.mark.slow
def test_a_file_of_keras_brings_its_loss_and_metrics(tmp_path):
    import keras

    M, model = keras.metrics, keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "softmax")])
    tracked = [M.OneHotIoU(4, [1]), M.AUC(multi_label=True, label_weights=[1, 2, 3, 4]), M.FBetaScore("macro", 2.0)]
    tracked += [M.PrecisionAtRecall(0.5), M.LogCoshError(), M.categorical_accuracy, keras.losses.cosine_similarity]
    model.compile("sgd", keras.losses.CategoricalFocalCrossentropy([0.1, 0.2, 0.3, 0.4]), metrics=[*tracked, "mape"])
    expected = model.evaluate(SCORES, ONE_HOT, verbose=0, return_dict=True)
    model.save(tmp_path / "m.keras")
    found = gg.load_model(tmp_path / "m.keras").evaluate(SCORES, ONE_HOT, verbose=0, return_dict=True)
    assert found == pytest.approx(expected, 1e-5)


def test_strings_follow_a_loss_that_takes_logits():
    model = gg.Sequential([gg.Input((4,)), L.Identity()])
    model.compile("sgd", gg.losses.BinaryFocalCrossentropy(from_logits=True), None, ["true_positives", "bce", "hinge"])
    expected = [((SCORES > 0) * BITS).sum(), sk.log_loss(BITS.ravel(), CHANCES.ravel())]
    assert model.evaluate(SCORES, BITS, verbose=0)[1:] == pytest.approx(
        [*expected, sk.hinge_loss(BITS.ravel(), SCORES.ravel())]
    )


@given(st.integers(2, 6), st.integers(1, 40), st.integers(0, 999))
def test_iou_and_f_beta_are_those_of_scikit_learn(classes, rows, seed):
    true, guess, weights = integers(classes, rows, seed=seed), integers(classes, rows, seed=seed + 1), WEIGHTS[:1] + 1
    weights = np.abs(normal(rows, seed=seed)) + weights
    expected = sk.jaccard_score(true, guess, average="macro", sample_weight=weights)
    assert metrics.MeanIoU(classes)(true, guess, weights) == pytest.approx(expected, 1e-5)
    expected = sk.fbeta_score(true, guess, beta=3, average="weighted", sample_weight=weights, zero_division=0)
    assert metrics.FBetaScore("weighted", 3)(true, np.eye(classes)[guess], weights) == pytest.approx(expected, 1e-5)


class ArgmaxIoU(metrics.MeanIoU):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(y_true, ops.argmax(y_pred, -1), sample_weight)


class Hits(metrics.Metric):
    def __init__(self, name="hits", **kwargs):
        super().__init__(name=name, **kwargs)
        self._direction = "up"
        self.count = self.add_weight(name="count", initializer="zeros", dtype=self.dtype)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.count.assign_add(ops.sum(ops.cast(metrics.sparse_categorical_accuracy(y_true, y_pred), self.dtype)))

    def result(self):
        return self.count


class TopTwo(metrics.MeanMetricWrapper):
    def __init__(self, name="top_two"):
        super().__init__(metrics.sparse_top_k_categorical_accuracy, name, k=2)


def test_subclasses_as_keras_programs_write_them():
    x, wrapped = normal(ROWS, 6), metrics.MeanMetricWrapper(metrics.sparse_top_k_categorical_accuracy, "one", k=1)
    tracked = [ArgmaxIoU(4, "iou"), Hits(), TopTwo(), wrapped]
    model = mlp(outputs=4, activation="softmax", loss="sparse_categorical_crossentropy", metrics=tracked)
    stops = [gg.callbacks.EarlyStopping(name, patience=5) for name in ("iou", "hits")]
    history = model.fit(x, LABELS, 7, 3, 0, stops)
    assert [stop.best for stop in stops] == [max(history.history[name]) for name in ("iou", "hits")]
    p = model.predict(x, verbose=0)
    hits = (p.argmax(1) == LABELS).sum()
    expected = sk.jaccard_score(LABELS, p.argmax(1), average="macro"), hits, sk.top_k_accuracy_score(LABELS, p)
    assert pickle.loads(pickle.dumps(model)).evaluate(x, LABELS, 7, 0)[1:] == pytest.approx([*expected, hits / ROWS])
    assert metrics.MeanMetricWrapper.from_config(wrapped.get_config())(LABELS, p) == pytest.approx(hits / ROWS)


@pytest.mark.parametrize(
    ("metric", "activation", "mend"),
    [
        (metrics.MeanIoU(2), "sigmoid", "BinaryIoU"),
        (metrics.Accuracy(), "sigmoid", 'the string "accuracy"'),
        (metrics.PearsonCorrelation(), None, "R2Score"),
    ],
)
def test_a_metric_that_cannot_mean_anything_warns(metric, activation, mend):
    with pytest.warns(UserWarning, match=mend):
        mlp(outputs=1, activation=activation, metrics=[metric]).evaluate(normal(ROWS, 6), BITS[:, 0], verbose=0)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: metrics.MeanIoU(4)(LABELS, SHARES), gg.errors.ShapeError, "sparse_y_pred=False"),
        (lambda: metrics.IoU(3, [3]), gg.errors.ArgumentError, "from 0 to 2"),
        (lambda: metrics.BinaryIoU([]), gg.errors.ArgumentError, "from 0 to 1"),
        (lambda: metrics.AUC(num_labels=2), gg.errors.ArgumentError, "multi_label"),
        (lambda: metrics.AUC(label_weights=[1, 2])(BITS, CHANCES), gg.errors.ShapeError, "label_weights"),
        (lambda: metrics.PrecisionAtRecall(1.5), gg.errors.ArgumentError, "from 0 to 1"),
        (lambda: metrics.PrecisionAtRecall(0.5, class_id=4)(BITS, CHANCES), gg.errors.ShapeError, "class_id"),
        (lambda: metrics.Mean(dtype="int32"), gg.errors.ArgumentError, "float64"),
        (lambda: metrics.get("mean_iou"), gg.errors.ArgumentTypeError, "num_classes"),
    ],
)
def test_mistakes_are_named(action, error, words):
    with pytest.raises(error, match=words):
        action()


@pytest.mark.parametrize(("classes", "k"), [(7, 1), (7, 3), (7, 9), (200_000, 5)])
def test_the_top_k_of_many_classes_with_ties_are_the_first(classes, k):
    scores, truth = integers(classes // 2, 6, classes) / classes, integers(2, 6, classes, seed=1)
    hits = np.take_along_axis(truth, np.argsort(-scores, kind="stable")[:, :k], 1)
    assert_close(metrics.Precision(top_k=k)(truth, scores), hits.mean())
