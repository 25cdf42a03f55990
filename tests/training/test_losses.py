"""Every loss against Keras, in values and gradients, and what Keras cannot judge."""

import functools
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import ggnet as gg
from ggnet import layers as L
from ggnet import losses
from ggnet.graph.alignment import ctc_loss
from tests.helpers import assert_close, assert_same, integers, mlp, normal, python, value_and_gradients

SCORES, LABELS, BITS = 2 * normal(6, 4, 5), integers(5, 6, 4), integers(2, 6, 4, 5).astype("f4")
CHANCES, SHARES, ONE_HOT = special.expit(SCORES), special.softmax(SCORES, -1), np.eye(5, dtype="f4")[LABELS]
REALS, WEIGHTS = normal(6, 4, 5, seed=1), np.abs(normal(6, seed=2))
POINTS = SCORES[:, 0] / np.linalg.norm(SCORES[:, 0], axis=1, keepdims=True)
WORDS = np.array([[1, 2, 0], [3, 3, 0], [4, 0, 0], [1, 2, 3], [0, 0, 0], [2, 2, 1]])

#: The class, its arguments, the targets and the outputs.
CASES = [
    ("MeanSquaredError", {}, REALS, SCORES),
    ("MeanAbsoluteError", {}, REALS, SCORES),
    ("Huber", {"delta": 0.7}, REALS, SCORES),
    ("MeanAbsolutePercentageError", {}, REALS, SCORES),
    ("MeanAbsolutePercentageError", {}, BITS, SCORES),
    ("MeanSquaredLogarithmicError", {}, REALS, SCORES),
    ("LogCosh", {}, REALS, 20 * SCORES),
    ("Poisson", {}, 3 * BITS, CHANCES),
    ("KLDivergence", {}, ONE_HOT, SHARES),
    ("KLDivergence", {}, REALS, SCORES),
    ("CosineSimilarity", {}, BITS * (LABELS[..., None] > 0), SCORES),
    ("CosineSimilarity", {"axis": 1}, REALS, SCORES),
    *[(name, {}, y, SCORES) for name in ("Hinge", "SquaredHinge") for y in (BITS, 2 * BITS - 1)],
    ("CategoricalHinge", {}, ONE_HOT, SCORES),
    ("BinaryCrossentropy", {"axis": 1}, BITS, CHANCES),
    ("CategoricalCrossentropy", {"axis": 1, "label_smoothing": 0.1}, BITS, CHANCES),
    ("CategoricalCrossentropy", {"axis": -2, "from_logits": True}, BITS, SCORES),
    ("SparseCategoricalCrossentropy", {"axis": 1, "from_logits": True}, LABELS % 4, SCORES[..., :4]),
    ("SparseCategoricalCrossentropy", {"axis": 1, "ignore_class": 4}, LABELS, CHANCES[..., :4]),
    ("BinaryFocalCrossentropy", {}, BITS, CHANCES),
    ("BinaryFocalCrossentropy", {"apply_class_balancing": True, "gamma": 0.5, "from_logits": True}, BITS, SCORES),
    ("BinaryFocalCrossentropy", {"label_smoothing": 0.2, "axis": 1, "gamma": 0}, BITS, CHANCES),
    ("CategoricalFocalCrossentropy", {"alpha": [0.1, 0.2, 0.3, 0.4, 1.0]}, ONE_HOT, CHANCES),
    ("CategoricalFocalCrossentropy", {"gamma": 1.5, "from_logits": True, "label_smoothing": 0.1}, ONE_HOT, SCORES),
    ("CategoricalGeneralizedCrossEntropy", {"q": 0.7}, LABELS, SHARES),
    *[("Dice", {"axis": axis}, BITS, CHANCES) for axis in (None, (1, 2))],
    *[("Tversky", {"alpha": 0.3, "beta": 0.8, "axis": axis}, BITS, CHANCES) for axis in (None, 1)],
    ("Circle", {}, np.array([0, 1, 0, 1, 2, 2]), POINTS),
    ("Circle", {"gamma": 4.0, "margin": 0.25, "remove_diagonal": False}, np.array([0, 1, 0, 1, 2, 3]), 0.9 * POINTS),
    ("CTC", {}, WORDS, SCORES),
]
each_case = pytest.mark.parametrize("number", range(len(CASES)), ids=[case[0] for case in CASES])


def function_for(K, name):
    return getattr(K.losses, gg.base.names.snake_case(name))


def results(K, number, y_pred):
    """The function's values, and the class's: plain, and with weights."""
    name, options, y_true, _ = CASES[number]
    values = function_for(K, name)(y_true, y_pred, **options)
    weights = WEIGHTS.reshape(-1, *[1] * (len(values.shape) - 1))
    loss = getattr(K.losses, name)
    return [values, loss(**options)(y_true, y_pred), loss(**options, reduction="sum")(y_true, y_pred, weights)]


@functools.cache
def keras_results(number):
    import jax
    import keras

    def both(y_pred):
        values, pull = jax.vjp(lambda x: results(keras, number, x), y_pred)
        return values, pull([normal(*y.shape, seed=100 + index) for index, y in enumerate(values)])[0]

    return jax.tree.map(np.asarray, jax.jit(both)(CASES[number][3]))


def test_every_loss_has_a_case():
    classes = {name for name in losses.__all__ if isinstance(getattr(losses, name), type)}
    assert classes - {"Loss"} == {case[0] for case in CASES}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*one number for the whole batch")
@each_case
def test_values_and_gradients_are_those_of_keras(number, backend):
    values, _, (gradient,) = value_and_gradients(lambda x: results(gg, number, x), [CASES[number][3]], backend)
    expected, slope = keras_results(number)
    for ours, theirs in zip([*values, gradient], [*expected, slope], strict=True):
        assert_close(ours, theirs, 2e-5)


@each_case
def test_a_loss_trains_and_survives_files_and_pickles(number, tmp_path):
    name, options, y_true, y_pred = CASES[number]
    loss, function = getattr(losses, name)(**options), function_for(gg, name)
    model = gg.Sequential([gg.Input(y_pred.shape[1:]), L.Dense(y_pred.shape[-1]), L.Rescaling(0.01, 0.4)])
    model.compile(gg.optimizers.SGD(1e-9), loss)
    before = model.fit(y_pred, y_true, verbose=0, shuffle=False).history["loss"][0]
    model.save(tmp_path / "m.gguf")
    for copy in (gg.load_model(tmp_path / "m.gguf"), pickle.loads(pickle.dumps(model))):
        assert copy.loss.get_config() == loss.get_config()
        assert copy.evaluate(y_pred, y_true, verbose=0) == model.evaluate(y_pred, y_true, verbose=0) <= before + 1e-4
    assert pickle.loads(pickle.dumps(function)) is function
    assert type(losses.get(function)) is type(losses.get(name)) is type(loss)


@pytest.mark.slow
def test_every_string_of_keras_means_the_same():
    import keras

    for name, theirs in keras.src.losses.ALL_OBJECTS_DICT.items():
        if name not in ("Loss", "LossFunctionWrapper"):
            assert type(losses.get(name)).__name__.lower() == theirs.__name__.replace("_", "").lower()


@pytest.mark.slow
def test_a_function_takes_a_vector_for_one_row_and_has_the_positions_of_keras():
    import keras

    y, p = BITS[0, 0], CHANCES[0, 0]
    calls = [
        *[lambda K, name=name: getattr(K.losses, name)(y, p) for name in ("hinge", "poisson", "kl_divergence", "dice")],
        lambda K: K.metrics.mean_absolute_error(y, p),
        lambda K: K.losses.tversky(BITS, CHANCES, 0.2, 0.9, 1),
        lambda K: K.losses.binary_focal_crossentropy(BITS, SCORES, True, 0.1, 3.0, True, 0.1, 1),
        lambda K: K.losses.circle(LABELS[:, 0], POINTS, LABELS[:4, 1], POINTS[2:], False, 10, 0.3),
        lambda K: K.losses.Huber(2.0, "none")(REALS, SCORES),
    ]
    for call in calls:
        assert_close(call(gg), np.asarray(call(keras)))
    assert losses.mean_absolute_error([1, 2], [0, 0]).tolist() == [1, 2]


def test_a_file_finds_a_loss_and_a_metric_that_are_not_loaded_yet(tmp_path):
    model = mlp(loss=losses.log_cosh, metrics=[gg.metrics.CosineSimilarity(), gg.metrics.hinge, "mape"])
    model.save(tmp_path / "m.gguf")
    code = """
        assert not any(name.endswith(("divergences", "mean_losses")) for name in sys.modules)
        print(gg.load_model(sys.argv[1]).evaluate(normal(4, 6), normal(4, 3), verbose=0))
    """
    assert python(code, tmp_path / "m.gguf").stdout.strip() == str(
        model.evaluate(normal(4, 6), normal(4, 3), verbose=0)
    )


def test_crossentropy_goes_by_the_shapes():
    by_shape = losses.get("crossentropy")
    assert by_shape(LABELS, SHARES) == losses.SparseCategoricalCrossentropy()(LABELS, SHARES)
    assert by_shape(ONE_HOT, SHARES) == losses.CategoricalCrossentropy()(ONE_HOT, SHARES)
    assert by_shape(BITS[..., :1], CHANCES[..., :1]) == losses.BinaryCrossentropy()(BITS[..., :1], CHANCES[..., :1])


@pytest.mark.parametrize("loss", ["categorical_generalized_cross_entropy", "crossentropy", "poisson", "mape", "msle"])
def test_a_frame_gives_a_loss_its_response_in_the_form_that_it_takes(loss):
    frame, is_class = pd.DataFrame({"x": SCORES[..., 0].ravel(), "y": LABELS.ravel() + 20}), "cross" in loss
    model = gg.Sequential([L.Dense(5, "softmax") if is_class else L.Dense(1)])
    model.compile("sgd", loss)
    model.fit("y ~ x", data=frame, verbose=0)
    expected = losses.get(loss)(frame["y"].to_numpy() - 20 * is_class, model.predict(frame).to_numpy())
    assert model.evaluate(frame, verbose=0) == pytest.approx(expected, 1e-4)


def test_the_classes_may_lie_on_any_axis():
    last = losses.sparse_categorical_crossentropy(LABELS, SHARES)
    for labels in (LABELS, LABELS[:, None]):
        assert_close(losses.sparse_categorical_crossentropy(labels, SHARES.swapaxes(1, 2), axis=1), last)


def every_alignment(labels, logits, blank):
    """CTC by its definition."""
    chances, total = special.softmax(logits.astype(float), -1), 0
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        if [label for label, _ in itertools.groupby(path) if label != blank] == labels:
            total += chances[np.arange(len(path)), list(path)].prod()
    return total


@given(st.lists(st.integers(0, 1), max_size=3), st.integers(1, 5), st.integers(0, 2), st.integers(0, 99))
def test_ctc_sums_over_all_alignments(choices, steps, blank, seed):
    labels, logits = [(blank + 1 + choice) % 3 for choice in choices], 2 * normal(1, 5, 3, seed=seed)
    padded = [labels + [-1] * (3 - len(labels))]
    (found,) = gg.function(lambda x: ctc_loss(padded, x, [len(labels)], [steps], blank))(logits)
    chance = every_alignment(labels, logits[0, :steps], blank)
    assert found == pytest.approx(-np.log(chance), 1e-5, 1e-6) if chance else found == pytest.approx(1e5, 1e-3)


@pytest.mark.parametrize(("loss", "y"), [("ctc", WORDS), ("dice", BITS), ("hinge", BITS), ("kld", ONE_HOT)])
def test_padding_does_not_count(loss, y):
    def score(x, y):
        model = gg.Sequential([gg.Input(x.shape[1:]), L.Masking(), L.Activation("sigmoid")])
        model.compile("sgd", loss)
        return model.evaluate(x, y, verbose=0)

    more = ((0, 0), (2, 1), (0, 0))
    assert_close(score(np.pad(SCORES, more), y if loss == "ctc" else np.pad(y, more, "edge")), score(SCORES, y))


@pytest.mark.slow
def test_a_row_without_pairs_does_not_count_in_the_circle_loss():
    import keras

    labels = np.array([0, 1, 0, 1, 2, 3])
    (value,), _, (gradient,) = value_and_gradients(lambda x: losses.Circle()(labels, x), [POINTS])
    assert_close(value, np.asarray(keras.losses.Circle()(labels, POINTS)))
    assert np.isfinite(gradient).all()
    assert losses.Circle()(np.arange(6), POINTS) == 0


@pytest.mark.parametrize(
    ("loss", "y", "ending", "expected"),
    [
        (losses.BinaryFocalCrossentropy(gamma=0.5), [[1, 1]], gg.ops.sigmoid, 100),
        (losses.CategoricalFocalCrossentropy(1, 0.5), [[0, 1]], gg.ops.softmax, 400),
        (losses.CategoricalGeneralizedCrossEntropy(), [1], gg.ops.softmax, 2),
    ],
)
def test_saturated_outputs_keep_a_finite_gradient(loss, y, ending, expected, backend):
    (value,), _, (gradient,) = value_and_gradients(lambda x: loss(y, ending(x)), [[[200, -200]]], backend)
    assert value == pytest.approx(expected)
    assert np.isfinite(gradient).all()


def test_weights_only_scale_a_loss_of_the_whole_batch():
    with pytest.warns(UserWarning, match="one for each row"):
        assert_close(losses.Dice()(BITS, CHANCES, WEIGHTS), losses.dice(BITS, CHANCES) * WEIGHTS.mean())


def test_weights_may_be_per_element():
    for loss in (losses.LogCosh(), losses.SquaredHinge(), losses.BinaryFocalCrossentropy(from_logits=True)):
        assert_close(loss(BITS, SCORES, BITS * 0 + np.eye(5)[0] * 5), loss(BITS[..., :1], SCORES[..., :1]))


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: losses.hinge(LABELS, SCORES), gg.errors.ShapeError, "targets have the shape"),
        (lambda: losses.ctc(ONE_HOT, SCORES), gg.errors.ShapeError, "CTC needs labels"),
        (lambda: losses.ctc(WORDS + 1, SCORES), gg.errors.DataError, "from 0 to 4"),
        (
            lambda: gg.function(ctc_loss)(WORDS, SCORES, LABELS[:, 0] * 0, np.full(6, 5)),
            gg.errors.DataError,
            "output_l",
        ),
        (lambda: losses.circle(ONE_HOT[:, 0], POINTS), gg.errors.ShapeError, "labels of shape"),
        (lambda: losses.categorical_focal_crossentropy(ONE_HOT, SHARES, [1, 2]), gg.errors.ShapeError, "`alpha`"),
        (lambda: losses.categorical_crossentropy(ONE_HOT, SHARES, axis=3), gg.errors.ShapeError, "axis|Axis"),
        (lambda: losses.CategoricalGeneralizedCrossEntropy(1), gg.errors.ArgumentError, "between 0 and 1"),
        (lambda: losses.dice(BITS, CHANCES, 1, 2), gg.errors.ArgumentTypeError, "y_true, y_pred, axis"),
        (lambda: losses.get("hinje"), gg.errors.ArgumentError, "Did you mean 'hinge'"),
    ],
)
def test_mistakes_are_named(action, error, words):
    with pytest.raises(error, match=words):
        action()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["rows", "columns"])
def test_the_orthogonal_regularizer(mode, backend):
    import jax
    import keras

    ours, theirs = (K.regularizers.OrthogonalRegularizer(0.3, mode) for K in (gg, keras))
    (value,), (weight,), (gradient,) = value_and_gradients(ours, [SCORES[0]], backend)
    assert_close([value, gradient / weight], list(jax.value_and_grad(theirs)(SCORES[0])))
    assert_close(ours(SCORES[0]), value)


@pytest.mark.slow
def test_the_names_and_values_of_initializers():
    import keras

    for name, theirs in keras.src.initializers.ALL_OBJECTS_DICT.items():
        if name.lower() != "initializer":
            assert type(gg.initializers.get(name)).__name__ == theirs.__name__
    options = [(), ("imag", "hamming", "spectrum", True), ("real", None), ("imag", [1.0, -2, 3, 1, 0, 2], None)]
    for arguments in options:
        assert_close(*(np.asarray(K.initializers.STFT(*arguments)((6, 1, 5))) for K in (gg, keras)))
    spreads = [np.std(K.initializers.GlorotNormal(1, [0], [1, -1])((200, 8, 50))) for K in (gg, keras)]
    assert_close(*spreads, 0.02)
    assert_same(gg.initializers.constant(2)((1,)), np.array([2]))
