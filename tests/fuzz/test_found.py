"""The right outcome for each kind of fault that fuzzing has found."""

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.errors import ArgumentError, DataError, OutOfMemoryError, ShapeError, StateError
from tests.fuzz.subclasses import ChainWithStep, WithStep
from tests.helpers import assert_same, normal

X = normal(2, 4)
SEQUENCE = normal(2, 3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.Dense(10**400), "`units` must be an integer of at most"),
        (lambda: ops.zeros((10**400,)), "`shape`.*at most"),
        (lambda: gg.optimizers.SGD(10**400), "`learning_rate` must be a number"),
        # Each of these three put NaN in the weights.
        (lambda: gg.optimizers.Adam(epsilon=1e-46), "not 0 in float32"),
        (lambda: gg.optimizers.SGD(global_clipnorm=1e39), "float32 can hold"),
        (lambda: gg.optimizers.SGD(0.0, weight_decay=1e39), "float32 can hold"),
        (lambda: gg.metrics.Recall([]), "`thresholds` must be at least one"),
        (lambda: ops.add(X, 10**400), "Expected a tensor"),
        (lambda: ops.elu(X, 10**400), "Expected a tensor"),
        (lambda: ops.power(X, -1e300), "too large"),
        (lambda: ops.leaky_relu(X, None), "`negative_slope`"),
        (lambda: ops.gelu(X, X), "`approximate`"),
        (lambda: ops.normalize(X, epsilon="a"), "`epsilon`"),
        (lambda: ops.sum(X, 0, X), "`keepdims`"),
        (lambda: ops.take(X, [0], X), "`axis`"),
        (lambda: ops.repeat(X, 2, X), "`axis`"),
        (lambda: ops.pad(X, [(0, 0), 1]), "pair per axis"),
        (lambda: ops.pad(X, 1, constant_values="a"), "`constant_values`"),
        (lambda: ops.cast(X, L.Dense(2)), "`dtype`"),
        (lambda: gg.Input((2,), dtype="f4,,"), "`dtype`"),
        (lambda: gg.initializers.HeNormal()((0, 0)), "`shape`"),
        (lambda: L.Dense(1, kernel_initializer=gg.regularizers.L2()), "no regularizer"),
        (lambda: L.Dense(1, kernel_regularizer=gg.initializers.Ones), "no initializer"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: L.MaxPooling1D(2**40, padding="same")(gg.Input((3, 2))),
        lambda: L.AveragePooling1D(2**40, padding="same")(SEQUENCE),
        lambda: L.AveragePooling2D(2**22, padding="same")(SEQUENCE[..., None]),
        lambda: L.GRU(1, go_backwards=True)(gg.Input((2**40, 2))),
        lambda: L.GRU(1, go_backwards=True)(L.Conv1DTranspose(1, 1, 2**40)(gg.Input((3, 2)))),
        lambda: L.GRU(1, go_backwards=True)(L.UpSampling1D(2**40)(gg.Input((None, 2)))),
        lambda: ops.tile(gg.Input((None,)), (1, 2**40)),
        lambda: gg.initializers.Zeros()((2**40, 2**40)),
        lambda: L.AveragePooling2D(3, 1, "same")(gg.Input((10**6, 10**6, 1))),
        lambda: gg.metrics.AUC(2**40)(X > 0, X > 1),
        lambda: gg.metrics.RecallAtPrecision(0.5, 2**40)(X > 0, X > 1),
    ],
)
def test_a_huge_size_is_refused_before_anything_is_allocated(call):
    with pytest.raises(OutOfMemoryError, match="TB of memory"):
        call()


def jacobian(x):
    with gg.GradientTape() as tape:
        tape.watch(x)
        y = ops.sin(x)
    return tape.jacobian(y, x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: L.Attention()([x, x], use_causal_mask=True),
        lambda x: ops.dot_product_attention(*[x[..., None]] * 3, is_causal=True, attn_logits_soft_cap=1.0),
        gg.function(jacobian),
    ],
)
def test_a_table_of_all_pairs_is_refused_before_it_is_made(call):
    with pytest.raises(OutOfMemoryError):
        call(np.ones((1, 10**6, 1), np.float32))


def test_what_the_checks_still_allow():
    assert L.AveragePooling2D(2)(gg.Input((10**6, 10**6, 1))).shape == (None, 500_000, 500_000, 1)
    assert_same(ops.pad(X, 1, constant_values=2), np.pad(X, 1, constant_values=2))
    assert ops.pad(X, 1, constant_values=-np.inf)[0, 0] == -np.inf
    assert_same(L.Dense(4, L.ReLU(), kernel_initializer=gg.initializers.Identity)(X), np.maximum(X, 0))
    assert gg.initializers.HeNormal(seed=2**100)((2, 3)).shape == (2, 3)


@pytest.mark.parametrize("limits", [(0, -1e30), (0, 1e30, 1e-300)])
def test_a_range_without_a_size(limits):
    with pytest.raises(ShapeError, match="no values, or too many"):
        ops.arange(*limits)


def test_targets_for_a_single_number():
    with pytest.raises(ShapeError, match=r"the output has \(\)"):
        gg.losses.mse(X, 1.0)


def test_a_base_class_says_what_it_lacks():
    for call in (lambda: gg.initializers.Initializer()((2,)), lambda: gg.regularizers.Regularizer()(X)):
        with pytest.raises(StateError, match="does not define `__call__`"):
            call()


def test_an_encoded_width_beyond_int64_does_not_wrap_round():
    frame = pd.DataFrame({name: list("abcdefghijklmnop") * 2 for name in "abcdefghijklmnop"} | {"y": range(32)})
    model = gg.Sequential([L.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(DataError, match=f"{16**16:,} numbers per row"):
        model.fit("y ~ " + ":".join("abcdefghijklmnop"), data=frame)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.ContrastLimitedAdaptiveHistogramEqualization(tile_grid_size=10**9), "`tile_grid_size`"),
        (lambda: ops.norm(X, [1, 2]), "`ord`"),
        (lambda: ops.batch_normalization(X, 0.0, None, -1), "None"),
        (lambda: ops.image.elastic_transform(normal(4, 4, 3), None), "None"),
    ],
)
def test_a_wrong_argument_is_refused_before_it_is_used(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call()


def test_activity_regularization_passes_a_single_number_on():
    assert L.ActivityRegularization(0.1)(np.float32(2)) == 2


def test_soft_shrink_with_a_negative_threshold_is_as_in_keras():
    assert_same(ops.soft_shrink(X, -1.0), np.where(X > -1, X + 1, X - 1))


def drawn_with_step(layers):
    keys = gg.Input((1,), dtype="int64")
    return WithStep(keys, gg.Sequential(layers)(keys))


@pytest.mark.parametrize("make", [drawn_with_step, ChainWithStep])
def test_a_lookup_under_an_own_step_gets_all_64_bits(make):
    keys = [2**24 + 1, 2**40, 2**40 + 1]
    model = make([L.IntegerLookup(vocabulary=keys), L.Embedding(4, 1, weights=[np.arange(4.0)[:, None]]), L.Flatten()])
    model.compile(gg.optimizers.SGD(0.0), "mae")
    x, ids = np.array([*keys, 2**40 + 2])[:, None], np.array([[1.0], [2], [3], [0]])
    assert model.fit(x, ids, verbose=0).history["loss"] == [0]
    assert model.evaluate(x, ids + 1, verbose=0) == 1


@pytest.mark.parametrize("make", [gg.Sequential, ChainWithStep])
def test_class_weights_of_a_sequence_count_by_step(make):
    model, labels = make([L.Dense(3, "softmax", kernel_initializer="zeros")]), np.array([[0, 1, 2], [1, 1, 0]])
    model.compile("sgd", "sparse_categorical_crossentropy")
    loss = model.fit(SEQUENCE, labels, class_weight={0: 0.5, 1: 2.0}, verbose=0).history["loss"]
    assert loss == [pytest.approx(np.log(3) * (2 * 0.5 + 3 * 2 + 1) / 6)]


def test_adams_first_step_is_as_long_as_its_rate(backend):
    model = gg.Sequential([gg.Input((1,)), L.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(gg.optimizers.Adam(1.0, epsilon=1e-12), "mse", backend=backend)
    model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    assert model.get_weights()[0].item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("token", [2**31, 2**40, 2**63 - 1, 1e30])
def test_a_huge_token_id_is_refused(token):
    model = gg.Sequential([gg.Input((1,), dtype="int64"), L.Embedding(7, 2)])
    with pytest.raises(DataError):
        model.predict(np.array([[token]]))


@pytest.mark.parametrize("make", [lambda: L.Dense(2), L.BatchNormalization])
def test_time_distributed_keeps_a_mask_of_inner_axes(make):
    x, y = normal(2, 3, 4, 2), normal(2, 3, 4, 2, seed=1)
    x[:, :, 2:] = 0
    model = gg.Sequential([gg.Input(x.shape[1:]), L.Masking(), L.TimeDistributed(make())])
    model.compile(gg.optimizers.SGD(0.0), "mse")
    errors = np.square(np.asarray(model(x, training=True)) - y)
    assert model.train_on_batch(x, y) == pytest.approx(errors[:, :, :2].mean(), rel=1e-5)
