"""What `evaluate` reports: metrics follow the loss, batches do not matter, and likely mistakes warn once."""

import itertools
import warnings

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk

import ggnet as gg
from ggnet import layers as L
from ggnet import losses, metrics, ops
from tests.helpers import integers, normal

ROWS, STEPS, CLASSES = 7, 5, 7


def echo(shape, loss, *layers, **options):
    model = gg.Sequential([gg.Input(shape), *layers, L.Identity(name="out")])
    model.compile("sgd", loss, **options)
    return model


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(one.message) for one in caught]


def top_five(labels, p, w):
    return sk.top_k_accuracy_score(labels, p, k=5, labels=range(CLASSES), sample_weight=w)


def by_element(score, prepare=np.asarray):
    return lambda y, p, w: score(y.ravel(), prepare(p.ravel()), sample_weight=np.repeat(w, y.shape[1]))


def at_a_half(score):
    return by_element(score, lambda p: p > 0.5)


def weighted(score, **options):
    return lambda y, p, w: score(y, p, sample_weight=w, **options)


def f1_of_the_highest(labels, p, w):
    return sk.f1_score(labels, p.argmax(1), labels=range(CLASSES), average=None, sample_weight=w, zero_division=0)


#: From the targets, the probabilities and the weights of the steps that count.
ON_ELEMENTS = {
    **dict.fromkeys(["mae", "mean_absolute_error"], weighted(sk.mean_absolute_error)),
    **dict.fromkeys(["mse", "mean_squared_error"], weighted(sk.mean_squared_error)),
    **dict.fromkeys(["rmse", "root_mean_squared_error"], lambda *args: weighted(sk.mean_squared_error)(*args) ** 0.5),
    "r2_score": weighted(sk.r2_score),
    "binary_accuracy": at_a_half(sk.accuracy_score),
    "precision": at_a_half(sk.precision_score),
    "recall": at_a_half(sk.recall_score),
    "auc": by_element(sk.roc_auc_score, lambda p: np.ceil(p * 199)),
    "binary_crossentropy": by_element(sk.log_loss),
}
ON_LABELS = {
    **dict.fromkeys(
        ["acc", "accuracy", "sparse_categorical_accuracy"],
        lambda labels, p, w: sk.accuracy_score(labels, p.argmax(1), sample_weight=w),
    ),
    "sparse_top_k_categorical_accuracy": top_five,
    "sparse_categorical_crossentropy": weighted(sk.log_loss, labels=range(CLASSES)),
    "f1_score": f1_of_the_highest,
}
EXPECTED = {
    "Binary": ON_ELEMENTS | {"accuracy": at_a_half(sk.accuracy_score), "f1_score": at_a_half(sk.f1_score)},
    "Categorical": ON_ELEMENTS
    | {
        name.removeprefix("sparse_"): lambda y, p, w, score=score: score(y.argmax(1), p, w)
        for name, score in ON_LABELS.items()
    },
    "SparseCategorical": ON_LABELS,
}


def test_every_usual_string_is_covered():
    assert set(metrics._USUAL) <= {name for table in EXPECTED.values() for name in table}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The metric 'binary_accuracy' scores each")
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
@pytest.mark.parametrize(("from_logits", "is_masked", "is_weighted"), list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *itertools.product(["Binary", "Categorical"], [{}, {"label_smoothing": 0.2}]),
        *[("SparseCategorical", {"ignore_class": ignored}) for ignored in (None, -1, 2)],
    ],
)
def test_every_string_metric_under_every_loss_option(kind, options, from_logits, is_masked, is_weighted, reduction):
    units, ignored = 1 if kind == "Binary" else CLASSES, options.get("ignore_class")
    x, labels = 2 * normal(ROWS, STEPS, units), integers(max(units, 2), ROWS, STEPS, seed=3)
    weights = np.abs(normal(ROWS, STEPS, seed=1)) if is_weighted else np.ones((ROWS, STEPS))
    is_real = np.arange(STEPS) < np.array([[5], [1], [0], [4], [5], [3], [5]]) if is_masked else weights > -1
    x[~is_real] = 0
    if ignored is not None:
        labels[integers(4, ROWS, STEPS, seed=4) == 0] = ignored
    counts = is_real & (labels != ignored)
    y = {"Binary": labels[..., None], "Categorical": np.eye(CLASSES)[labels], "SparseCategorical": labels}[kind]

    p = special.expit(x.astype(float)) if units == 1 else special.softmax(x.astype(float), -1)
    truth, chances, w = y[counts], p[counts], weights[counts]
    expected = {name: score(truth, chances, w) for name, score in EXPECTED[kind].items()}
    columns = np.hstack([1 - chances, chances]) if units == 1 else chances
    smoothing, count = options.get("label_smoothing", 0), columns.shape[1]
    total = -(((1 - smoothing) * np.eye(count)[labels[counts]] + smoothing / count) * np.log(columns)).sum(1) @ w
    expected["loss"] = total / {"sum_over_batch_size": len(w), "mean_with_sample_weight": w.sum(), "sum": 1}[reduction]

    loss = getattr(losses, f"{kind}Crossentropy")(from_logits, reduction=reduction, **options)
    layers = [L.Masking()] * is_masked + [L.Activation("sigmoid" if units == 1 else "softmax")] * (not from_logits)
    model = echo((STEPS, units), loss, *layers, weighted_metrics=list(EXPECTED[kind]))
    for size in (ROWS, 3, 1):
        found = model.evaluate(x, y, size, 0, weights if is_weighted else None, return_dict=True)
        assert list(found) == model.metrics_names
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, 2e-5, 1e-6, err_msg=f"{name} in batches of {size}")


def test_accuracy_and_classes_from_logits(backend, tmp_path):
    x, y = np.array([-2, -0.2, 0.2, 0.4, 2]), [0, 0, 1, 1, 1]
    model = echo((1,), losses.BinaryCrossentropy(from_logits=True), metrics=["accuracy"], backend=backend)
    model.save(tmp_path / "m.gguf")
    for one in (model, gg.load_model(tmp_path / "m.gguf")):
        assert (one.evaluate(x, y, verbose=0)[1], one.predict_classes(x).tolist()) == (1, y)
    assert model.fit(x, y, verbose=0).history["accuracy"] == [1]
    with pytest.warns(UserWarning, match="no probability"):
        gg.load_model(tmp_path / "m.gguf", compile=False).predict_classes(x)


def test_a_cross_entropy_inside_a_function_is_followed_too():
    model = echo((1,), lambda y, p: 2 * losses.binary_crossentropy(y, p, True), metrics=["accuracy"])
    assert (model.evaluate([-1, 0.2], [0, 1], verbose=0)[1], model.predict_classes([-1, 0.2]).tolist()) == (1, [0, 1])
    model = echo((2,), lambda y, p: losses.sparse_categorical_crossentropy(y, p, True, -1), metrics=["accuracy"])
    assert model.evaluate([[1, 0], [1, 0]], [0, -1], verbose=0)[1] == 1


def test_a_sigmoid_is_not_applied_twice():
    model = echo((1,), losses.BinaryCrossentropy(from_logits=True), L.Activation("sigmoid"), metrics=["accuracy"])
    with pytest.warns(UserWarning, match="comes from a sigmoid"):
        assert model.evaluate([-2, 2], [0, 1], verbose=0)[1] == 1
    assert model.predict_classes([-2, 2]).tolist() == [0, 1]


def test_losses_do_not_depend_on_the_batch_size(backend):
    sparse = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    ignoring, masked = echo((3,), sparse, backend=backend), echo((3, 1), "mse", L.Masking(), backend=backend)
    rows = np.array([[1, 1, 1], [3, 0, 0]])[..., None]
    for size in (4, 2, 1):
        assert ignoring.evaluate(np.zeros((4, 3)), [0, -1, -1, -1], size, 0) == pytest.approx(np.log(3))
        assert masked.evaluate(rows, 0 * rows, size, 0) == 3
    assert masked.fit(rows, 0 * rows, 1, verbose=0, validation_data=(rows, 0 * rows)).history["val_loss"] == [3]


def test_nor_do_several_outputs_penalties_and_functions_of_a_whole_batch():
    def mean_error(y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred))

    steps = gg.Input((3, 2))
    hidden = steps >> L.Masking() >> L.Dense(2, kernel_regularizer="l2", activity_regularizer="l1", name="z")
    model = gg.Model(steps, [hidden, L.GlobalAveragePooling1D(name="a")(hidden)])
    adjusted = metrics.R2Score(num_regressors=2)
    model.compile("sgd", ["mse", mean_error], [0.5, 2], {"z": [adjusted], "a": [mean_error]})
    x, y = normal(7, 3, 2) * (integers(3, 7, 3, 1) > 0), [normal(7, 3, 2, seed=1), normal(7, 2, seed=2)]

    (z, a), is_real = model.predict(x), x.any(-1)
    own, count = [np.mean((z - y[0])[is_real] ** 2), np.abs(a - y[1]).mean()], is_real.sum()
    penalties = 0.01 * np.square(model.get_weights()[0]).sum() + 0.01 * np.abs(z).sum() / 7
    r2 = 1 - (1 - sk.r2_score(y[0][is_real], z[is_real])) * (count - 1) / (count - 3)
    assert model.metrics_names == ["loss", "z_loss", "a_loss", "z_r2_score", "a_mean_error"]
    for size in (7, 3, 1):
        assert model.evaluate(x, y, size, 0) == pytest.approx(
            [own @ np.array([0.5, 2]) + penalties, *own, r2, own[1]], 1e-5
        )


def test_scores_that_do_not_add_up_to_one_are_normalised():
    sparse, one_hot = losses.sparse_categorical_crossentropy, losses.categorical_crossentropy
    assert [*sparse([0], [[2, 6]]), *one_hot([[1, 0]], [[2, 6]])] == pytest.approx([np.log(4)] * 2)


def test_a_metric_object_holds_what_was_reported():
    metric, x = metrics.MeanAbsoluteError(), normal(9, 2)
    model = echo((2,), "mse", metrics=[metric])
    assert model.evaluate(x, 0 * x, 4, 0)[1] == metric.result() == pytest.approx(np.abs(x).mean())
    history = model.fit(x, 0 * x, verbose=0, validation_data=(x, x + 2))
    assert metric.result() == history.history["val_mean_absolute_error"][0] == pytest.approx(2)
    assert metric([[0]], [[100]]) == 100
    assert gg.Sequential().metrics_names == []


def test_a_metric_object_keeps_its_arguments_and_leaves_out_ignored_labels():
    model = echo((1,), losses.BinaryCrossentropy(True), metrics=[metrics.BinaryAccuracy(threshold=0.3)])
    with pytest.warns(UserWarning, match="gets logits"):
        assert model.evaluate([0.2, 0.4], [0, 1], verbose=0)[1] == 1
    tracked = [metrics.SparseCategoricalAccuracy(), lambda y, p: ops.equal(y, -1)]
    model = echo((2,), losses.SparseCategoricalCrossentropy(True, ignore_class=-1), metrics=tracked)
    assert model.evaluate([[1, 0], [1, 0]], [0, -1], verbose=0)[1:] == [1, 0.5]


BITS, ONE_HOT = integers(2, 10, 3), np.eye(2)[integers(2, 10)]
LOGITS = losses.BinaryCrossentropy(from_logits=True)
#: The last layer's activation, the loss, the metric, the targets, and what the warning names.
COMBINATIONS = [
    ("sigmoid", "binary_crossentropy", "accuracy", BITS, '"binary_accuracy"'),
    (None, LOGITS, "accuracy", BITS, '"binary_accuracy"'),
    ("softmax", "categorical_crossentropy", metrics.Recall(), ONE_HOT, "class_id"),
    (None, losses.CategoricalCrossentropy(True), "precision", ONE_HOT, "class_id"),
    ("softmax", "categorical_crossentropy", "auc", ONE_HOT, "one unit"),
    ("softmax", "categorical_crossentropy", "binary_accuracy", np.eye(3)[integers(3, 10)], '"accuracy"'),
    *[
        (None, LOGITS, metric, BITS, "gets logits")
        for metric in (metrics.BinaryAccuracy(), metrics.AUC(), metrics.Precision(), losses.binary_crossentropy)
    ],
    ("sigmoid", "binary_crossentropy", metrics.AUC(from_logits=True), BITS, "comes from a sigmoid"),
    ("sigmoid", LOGITS, None, BITS, "comes from a sigmoid"),
    (None, "binary_crossentropy", None, BITS, "from_logits=True"),
    (None, "categorical_crossentropy", None, ONE_HOT, '"softmax"'),
    (None, "mse", "accuracy", normal(10, 1), '"mae"'),
    # And what is right.
    ("sigmoid", "binary_crossentropy", ["binary_accuracy", "auc", metrics.Recall()], BITS, None),
    (None, LOGITS, ["auc", metrics.AUC(from_logits=True), metrics.Recall(0), metrics.Precision(top_k=1)], BITS, None),
    (None, LOGITS, ["accuracy", metrics.BinaryAccuracy(threshold=0), LOGITS], BITS[:, :1], None),
    ("softmax", "categorical_crossentropy", ["accuracy", metrics.Recall(class_id=1)], ONE_HOT, None),
    ("softmax", "binary_crossentropy", "accuracy", ONE_HOT, None),
    (None, losses.CategoricalCrossentropy(True), [metrics.CategoricalAccuracy(), metrics.F1Score()], ONE_HOT, None),
]


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "loss", "tracked", "y", "mend"), COMBINATIONS)
def test_a_likely_mistake_warns_once_and_names_the_mend(activation, loss, tracked, y, mend, backend):
    def use():
        model = echo((4,), loss, L.Dense(y.shape[1], activation), metrics=tracked, backend=backend)
        model.fit(normal(10, 4), y, 4, 2, 0, validation_data=(normal(10, 4), y))
        model.evaluate(normal(10, 4), y, 3, 0)

    assert [mend in message for message in warnings_of(use)] == [True] * (mend is not None)
