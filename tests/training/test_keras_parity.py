"""Optimizers, losses, metrics, schedules, callbacks and `fit` itself, against Keras."""

import functools

import keras
import numpy as np
import pytest

import ggnet as gg
from tests.helpers import assert_close, integers, normal
from tests.oracle import twins

pytestmark = pytest.mark.slow


def network(K, outputs=3, activation=None):
    L = K.layers
    return K.Sequential([K.Input((6,)), L.Dense(8, "tanh"), L.Dense(outputs, activation)])


def undecayed(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bi.s"])
    return optimizer


OPTIMIZERS = {
    "sgd": lambda M: "sgd",
    "momentum": lambda M: M.SGD(0.05, momentum=0.9),
    "nesterov": lambda M: M.SGD(0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda M: M.Adam(0.01),
    "adam large epsilon": lambda M: M.Adam(0.01, 0.8, 0.9, 0.01),
    "amsgrad": lambda M: M.Adam(0.05, beta_2=0.5, amsgrad=True),
    "adamw": lambda M: M.AdamW(0.05),
    "adamw excluding": lambda M: undecayed(M.AdamW(0.05, 0.5)),
    "rmsprop": lambda M: "rmsprop",
    "rmsprop centered": lambda M: M.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-3),
    "clipnorm": lambda M: M.SGD(0.5, clipnorm=0.2),
    "global_clipnorm": lambda M: M.SGD(0.5, global_clipnorm=0.2),
    "clipvalue": lambda M: M.SGD(0.5, clipvalue=0.05),
    "accumulation": lambda M: M.AdamW(
        M.schedules.ExponentialDecay(0.05, 4, 0.5), gradient_accumulation_steps=3, clipnorm=0.3
    ),
    "cosine": lambda M: M.SGD(M.schedules.CosineDecay(0.01, 5, 0.1, warmup_target=0.2, warmup_steps=3)),
    "staircase": lambda M: M.Adam(M.schedules.ExponentialDecay(0.05, 3, 0.5, staircase=True)),
    "piecewise": lambda M: M.SGD(M.schedules.PiecewiseConstantDecay([2, 6], [0.3, 0.1, 0.01]), 0.5),
}


def ten_steps(K, model, name, **options):
    model.compile(OPTIMIZERS[name](K.optimizers), "mse", **options)
    model.fit(normal(47, 6), normal(47, 3, seed=1), 10, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


@functools.cache
def keras_steps(name):
    _, theirs = twins(network)
    return theirs.get_weights(), ten_steps(keras, theirs, name)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_steps(name, backend):
    start, expected = keras_steps(name)
    model = network(gg)
    model.set_weights(start)
    weights = ten_steps(gg, model, name, backend=backend)
    assert_close(weights, expected, 1e-4)
    # The distance moved is a sharper test than the weights themselves.
    assert_close(*([new - old for new, old in zip(side, start, strict=True)] for side in (weights, expected)), 1e-3)


SCORES, LABELS = normal(13, 4, 5) * 2, integers(5, 13, 4)
ONE_HOT, BITS = np.eye(5, dtype="f4")[LABELS], integers(2, 13, 4, 5).astype("f4")
CHANCES = 1 / (1 + np.exp(-SCORES))
LOSSES = [
    ("MeanSquaredError", {}, BITS, SCORES),
    ("MeanAbsoluteError", {}, BITS, SCORES),
    ("Huber", {"delta": 1.5}, BITS, SCORES),
    ("BinaryCrossentropy", {}, BITS, CHANCES),
    ("BinaryCrossentropy", {"from_logits": True, "label_smoothing": 0.2}, BITS, SCORES),
    ("CategoricalCrossentropy", {}, ONE_HOT, CHANCES),
    ("CategoricalCrossentropy", {"from_logits": True, "label_smoothing": 0.2}, ONE_HOT, SCORES),
    ("SparseCategoricalCrossentropy", {}, LABELS, CHANCES),
    ("SparseCategoricalCrossentropy", {"from_logits": True, "ignore_class": 2}, LABELS, SCORES),
    ("SparseCategoricalCrossentropy", {"from_logits": True, "ignore_class": -1}, LABELS - 1, SCORES),
]


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum", "none"])
@pytest.mark.parametrize(("name", "options", "y_true", "y_pred"), LOSSES)
def test_losses(name, options, y_true, y_pred, reduction):
    for weight in (None, np.abs(normal(13, 4))):
        ours, theirs = (
            getattr(K.losses, name)(reduction=reduction, **options)(y_true, y_pred, weight) for K in (gg, keras)
        )
        assert_close(ours, np.asarray(theirs))


METRICS = [
    ("MeanSquaredError", {}, BITS),
    ("MeanAbsoluteError", {}, BITS),
    ("RootMeanSquaredError", {}, BITS),
    ("BinaryAccuracy", {"threshold": 0.7}, BITS),
    ("CategoricalAccuracy", {}, ONE_HOT),
    ("SparseCategoricalAccuracy", {}, LABELS),
    ("TopKCategoricalAccuracy", {"k": 2}, ONE_HOT),
    ("SparseTopKCategoricalAccuracy", {"k": 3}, LABELS),
    *[
        (name, options, BITS)
        for name in ("Precision", "Recall")
        for options in ({}, {"thresholds": [0.2, 0.9]}, {"top_k": 2}, {"class_id": 1, "top_k": 3, "thresholds": 0.6})
    ],
    *[("F1Score", {"average": average}, ONE_HOT) for average in (None, "micro", "macro", "weighted")],
    ("F1Score", {"threshold": 0.4, "average": "macro"}, BITS),
    *[
        ("AUC", {"curve": curve, "summation_method": how}, BITS)
        for curve in ("ROC", "PR")
        for how in ("interpolation", "minoring")
    ],
    ("AUC", {"thresholds": [0.6, 0.3], "from_logits": True}, BITS),
    *[("R2Score", {"class_aggregation": how}, BITS) for how in (None, "uniform_average", "variance_weighted_average")],
]


@pytest.mark.parametrize(("name", "options", "y_true"), METRICS)
def test_metrics_over_several_batches(name, options, y_true):
    ours, theirs = (getattr(K.metrics, name)(**options) for K in (gg, keras))
    for step in range(4):
        weight = np.abs(normal(13, seed=step))
        ours.update_state(y_true[:, step], CHANCES[:, step], weight)
        theirs.update_state(y_true[:, step], CHANCES[:, step], weight)
    assert theirs.name.startswith(ours.name)
    assert_close(ours.result(), np.asarray(theirs.result()), 2e-5)


def assert_same_history(ours, theirs):
    assert set(ours.history) == set(theirs.history)
    for name, values in theirs.history.items():
        np.testing.assert_allclose(ours.history[name], values, rtol=1e-4, atol=1e-7, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {"validation_split": 0.25, "sample_weight": np.abs(normal(45))},
        {"validation_split": 0.25, "class_weight": {0: 3.0, 1: 0.5}},
        {"validation_data": (normal(9, 6), integers(2, 9), np.abs(normal(9))), "validation_freq": 2},
    ],
)
def test_fit_history(options, backend):
    def run(K, model, **where):
        metrics = ["accuracy", K.metrics.AUC(name="auc"), K.metrics.Recall(name="recall"), "mae"]
        model.compile(K.optimizers.SGD(0.1), "binary_crossentropy", None, metrics, ["accuracy"], **where)
        return model.fit(normal(45, 6), integers(2, 45), 10, 3, 0, shuffle=False, **options)

    ours, theirs = twins(lambda K: network(K, 1, "sigmoid"))
    assert_same_history(run(gg, ours, backend=backend), run(keras, theirs))


def test_several_outputs_and_masked_losses(backend):
    def build(K):
        L, ids, extra = K.layers, K.Input((5,), name="ids"), K.Input((2,), name="extra")
        steps = L.GRU(4, return_sequences=True)(L.Embedding(7, 3, mask_zero=True)(ids))
        pooled = L.Concatenate()([L.GlobalAveragePooling1D()(steps), extra])
        return K.Model([ids, extra], [L.Dense(4, name="tags")(steps), L.Dense(1, name="size")(pooled)])

    x = {"extra": normal(21, 2), "ids": integers(3, 21, 5) + np.eye(1, 5, dtype=int)}
    y, weights = [integers(4, 21, 5), normal(21, 1)], [np.abs(normal(21, 5)), np.abs(normal(21))]

    def run(K, model, **where):
        losses = [K.losses.SparseCategoricalCrossentropy(from_logits=True), "huber"]
        model.compile(
            K.optimizers.SGD(0.1), losses, [0.5, 2.0], {"tags": ["accuracy"], "size": ["mae", "mse"]}, **where
        )
        history = model.fit([x["ids"], x["extra"]], y, 8, 2, 0, shuffle=False, sample_weight=weights)
        # Keras's masked loss depends on the batch size, and is right for a single batch.
        return history, model.evaluate(x, y, 8 if K is gg else 21, 0, return_dict=True), model.get_weights()

    ours, theirs = twins(build)
    ours, theirs = run(gg, ours, backend=backend), run(keras, theirs)
    # Keras on JAX loses the mask between the gradient and the metrics, so only its `evaluate` is a reference.
    del ours[0].history["tags_accuracy"], theirs[0].history["tags_accuracy"]
    assert_same_history(ours[0], theirs[0])
    assert ours[1] == pytest.approx(theirs[1], rel=1e-4)
    assert_close(ours[2], theirs[2], 1e-4)


def test_callbacks():
    def run(K, model):
        C = K.callbacks
        model.compile(K.optimizers.SGD(0.3), "mse")
        callbacks = [
            C.LearningRateScheduler(lambda epoch, rate: rate * (1.5 if epoch == 1 else 1)),
            C.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=1, min_delta=0.02, min_lr=0.1),
            C.EarlyStopping(patience=7, min_delta=0.02, restore_best_weights=True, start_from_epoch=1),
        ]
        return model.fit(normal(40, 6), normal(40, 3, seed=1), 8, 40, 0, callbacks, 0.3, shuffle=False)

    ours, theirs = twins(network)
    history = run(gg, ours)
    assert_same_history(history, run(keras, theirs))
    assert len(history.epoch) < 40
    assert len(set(history.history["learning_rate"])) > 3
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)


@pytest.mark.parametrize(
    "name",
    "glorot_uniform glorot_normal he_uniform he_normal lecun_uniform lecun_normal uniform normal truncated_normal "
    "variance_scaling orthogonal zeros ones".split(),
)
def test_initializers(name):
    ours, theirs = (np.asarray(K.initializers.get(name)((3, 100, 400))) for K in (gg, keras))
    quantiles = [np.quantile(values, [0.001, 0.1, 0.3, 0.7, 0.9, 0.999]) for values in (ours, theirs)]
    assert_close(*quantiles, 0.03)


def test_orthogonal_and_repeatable():
    make = gg.initializers.Orthogonal(2.0)
    wide = make((5, 20))
    assert_close(wide @ wide.T, 4 * np.eye(5))
    assert (make((5, 20)) == wide).all()
    assert (gg.initializers.Orthogonal(2.0)((5, 20)) != wide).any()


def test_a_shared_layer_updates_its_statistics_in_keras_order():
    def build(K):
        x, norm = K.Input((4,)), K.layers.BatchNormalization(momentum=0.5)
        deep = norm(K.layers.Dense(4)(x * 3 + 1))
        return K.Model(x, [norm(x), K.layers.Dense(4)(deep) + norm(x - 2), norm(x * x)])

    models = twins(build)
    for model in models:
        model.compile("sgd", ["mse"] * 3)
        model.fit(normal(8, 4), [normal(8, 4, seed=1)] * 3, verbose=0)
    assert_close(*(model.get_weights() for model in models))
