"""The layers that draw at random in training: their distributions, and that a run resumes exactly."""

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from tests.helpers import assert_close, assert_same, normal, state_of, value_and_gradients


def drawn(layer, x, backend):
    """The output in training, and each value's slope."""
    (y,), (weights,), (gradient,) = value_and_gradients(layer, [x], backend)
    return y, gradient / weights


def test_gaussian_noise(backend):
    y, slopes = drawn(L.GaussianNoise(0.5), x := normal(200, 100), backend)
    assert ((y - x).mean(), (y - x).std()) == pytest.approx((0, 0.5), abs=0.01)
    assert_close(slopes, np.ones_like(x))


def test_gaussian_dropout(backend):
    y, slopes = drawn(L.GaussianDropout(0.2), x := normal(200, 100), backend)
    assert (slopes.mean(), slopes.var()) == pytest.approx((1, 0.25), abs=0.01)
    assert_close(y, x * slopes)


def test_alpha_dropout_keeps_the_moments_and_saturates(backend):
    y, slopes = drawn(L.AlphaDropout(0.3), x := normal(400, 100), backend)
    saturated = float(gg.ops.selu(-100.0))
    scale, is_kept = (0.7 * (1 + 0.3 * saturated**2)) ** -0.5, slopes != 0
    assert (y.mean(), y.std(), is_kept.mean()) == pytest.approx((0, 1, 0.7), abs=0.015)
    assert_close(y, scale * (np.where(is_kept, x, saturated) - 0.3 * saturated))


@pytest.mark.parametrize(("rank", "options"), [(1, ()), (2, ()), (2, ("channels_first",)), (3, ("channels_first",))])
def test_spatial_dropout_drops_whole_channels(backend, rank, options):
    x = np.moveaxis(np.ones((50, *(3,) * rank, 40), "f4"), -1, 1 if options else -1)
    y, _ = drawn(getattr(L, f"SpatialDropout{rank}D")(0.25, *options), x, backend)
    cells = np.moveaxis(y, 1 if options else -1, 1).reshape(50, 40, -1)
    assert np.ptp(cells, 2).max() == 0
    assert np.unique(cells) == pytest.approx([0, 4 / 3])
    assert (cells == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert np.ptp(cells, 0).any(), "each row has channels of its own"


def noisy():
    layers = L.GaussianNoise(0.5), L.GaussianDropout(0.2), L.AlphaDropout(0.2), L.SpatialDropout1D(0.2)
    return gg.Sequential([gg.Input((3, 4)), *layers])


def test_they_do_nothing_in_inference():
    assert_same(noisy().predict(x := normal(5, 3, 4)), x)


def test_a_run_resumes_exactly(tmp_path):
    recurrent = L.ConvLSTM1D(2, 2, dropout=0.3, recurrent_dropout=0.3)
    model = noisy() >> L.Reshape((3, 2, 2)) >> L.SpectralNormalization(L.Dense(2)) >> recurrent >> L.Flatten()
    model.compile("adam", "mse")
    x, y = normal(8, 3, 4), normal(8, 2)
    model.fit(x, y, 4, verbose=0)
    model.save(tmp_path / "m.gguf")
    loaded = gg.load_model(tmp_path / "m.gguf")
    for one in (model, loaded):
        one.fit(x, y, 4, verbose=0)
    assert_same(state_of(loaded), state_of(model))
