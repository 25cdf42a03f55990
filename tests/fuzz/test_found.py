"""The right outcome for each kind of fault that fuzzing has found."""

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.errors import ArgumentError, DataError, OutOfMemoryError, ShapeError, StateError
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
    ],
)
def test_a_huge_size_is_refused_before_anything_is_allocated(call):
    with pytest.raises(OutOfMemoryError, match="TB of memory"):
        call()


def test_what_the_checks_still_allow():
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
