"""The layers on images against Keras's, with both given the same draws; and the distributions of the draws."""

import functools
import inspect
import itertools
import math

import jax
import keras
import numpy as np
import pytest
from scipy import stats

import ggnet as gg
from ggnet import layers as L
from ggnet.graph.draws import Draws
from ggnet.graph.library import sampling
from ggnet.layers import images
from ggnet.layers.images import mixtures
from tests.helpers import assert_close, assert_same, normal, value_and_gradients

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*crops only in training")]
X = 255 * np.random.default_rng(0).random((4, 9, 11, 3), np.float32)
MASKS = np.random.default_rng(1).integers(0, 5, (4, 9, 11, 1)).astype(np.float32)
LABELS = np.eye(4, dtype=np.float32)
FIRST, UNIT = {"data_format": "channels_first"}, {"value_range": (-1, 1)}


def case(name, *args, **options):
    return name, args, options


CASES = [
    case("Resizing", 5, 14),
    case("Resizing", 4, 4, "bicubic", True, antialias=True, **FIRST),
    case("Resizing", 8, 5, "nearest", False, True, "constant", 9.0),
    case("CenterCrop", 4, 6),
    case("CenterCrop", 12, 6, "channels_first"),
    case("RandomCrop", 4, 6),
    case("RandomCrop", 9, 6, **FIRST),
    case("RandomCrop", 12, 12),
    *(case("RandomFlip", mode) for mode in ("horizontal", "vertical", "horizontal_and_vertical")),
    case("RandomFlip", "horizontal", **FIRST),
    case("RandomRotation", 0.3),
    case("RandomRotation", (0.1, 0.4), "constant", "nearest", None, 7.0, "channels_first"),
    case("RandomZoom", 0.4),
    case("RandomZoom", (0.2, 0.9), (-0.5, -0.1), "constant", fill_value=3.0),
    case("RandomTranslation", 0.3, (0.1, 0.8)),
    case("RandomTranslation", 0.9, 0.9, "wrap", "nearest", **FIRST),
    case("RandomShear", 0.3, (0.1, 0.5), "bilinear", "nearest"),
    case("RandomPerspective", (0.5, 0.9), 0.4, fill_value=5.0),
    case("RandomElasticTransform", (0.6, 1.0), (0.9, 1.0)),
    case("RandomBrightness", 0.4),
    case("RandomBrightness", (0.1, 0.3), (-1, 1)),
    case("RandomContrast", 0.7),
    case("RandomContrast", (0.6, 1.3), **UNIT, **FIRST),
    case("RandomGrayscale"),
    case("RandomInvert", (0.4, 0.7), **UNIT),
    case("RandomHue", 0.8),
    case("RandomHue", (0.2, 0.5), **UNIT, **FIRST),
    case("RandomSaturation", (0.1, 0.7)),
    case("RandomSaturation", 0.6, **UNIT),
    case("RandomColorDegeneration", 0.6),
    case("RandomColorJitter", (0, 255), 0.2, 0.3, (0.3, 0.6), 0.4),
    case("RandomSharpness", 0.9),
    case("RandomPosterization", 6),
    case("RandomPosterization", (3, 3), **UNIT),
    case("Solarization", 0.2, (0.4, 0.9), **UNIT),
    case("RandomGaussianBlur", (0.5, 1.0), (3, 5), (0.5, 1.0)),
    case("AutoContrast", **UNIT),
    case("Equalization"),
    case("Equalization", (-1, 1), 16, "channels_first"),
    case("ContrastLimitedAdaptiveHistogramEqualization", clip_limit=40.0, tile_grid_size=(2, 3)),
    case("RandomErasing", (0.6, 1.0)),
    case("RandomErasing", 1.0, (0.3, 0.6), 300),
    case("MixUp"),
    case("CutMix", **FIRST),
]
WITH_MASKS = (
    "Resizing RandomFlip RandomRotation RandomZoom RandomTranslation RandomShear RandomPerspective RandomHue".split()
)
WITH_LABELS = ["MixUp", "CutMix", "RandomCrop"]


class Script:
    """The same numbers for either library, in the order of the calls."""

    def __init__(self):
        self.calls = itertools.count()

    def unit(self, shape):
        return np.random.default_rng(next(self.calls)).uniform(0.02, 0.98, shape).astype(np.float32)

    def normal(self, shape):
        return stats.norm.ppf(self.unit(shape)).astype(np.float32)

    def order(self, count):
        return np.roll(np.arange(count), 1)

    def for_ggnet(self, patch):
        tensor = gg.ops.convert_to_tensor
        patch(Draws, "unit", lambda _, shape: tensor(self.unit(shape)))
        patch(Draws, "normal", lambda _, shape, mean=0, stddev=1: tensor(self.normal(shape)) * stddev + mean)
        patch(sampling, "beta", lambda _, shape, *alphas: tensor(self.unit(shape)))
        patch(mixtures, "_shuffled", lambda batch, _: tensor(self.order(len(X))))

    def for_keras(self, patch):
        def uniform(shape, minval=0.0, maxval=1.0, dtype=None, seed=None):
            return jax.numpy.asarray(minval + self.unit(shape) * (maxval - minval), dtype)

        random = keras.src.backend.random
        patch(random, "uniform", uniform)
        patch(random, "randint", uniform)
        patch(random, "normal", lambda shape, **_: self.normal(shape))
        patch(random, "beta", lambda shape, *_, **__: self.unit(shape))
        patch(random, "shuffle", lambda x, seed: self.order(len(x)))
        patch(jax.random, "normal", lambda seed, shape, dtype: self.normal(shape))


def prepared(K, number):
    name, args, options = CASES[number]
    layer = getattr(K.layers, name)(*args, **options)
    low, high = getattr(layer, "value_range", (0, 255))
    axis = 1 if layer.data_format == "channels_first" else 3
    # Rounding decides the bin of a value at its edge, unless that is a whole number and is never scaled.
    x = np.floor(X) + np.float32(0.5 * (high != 255)) if "Equalization" in name else X
    return (
        layer,
        np.moveaxis(x if high == 255 else low + x / 255 * np.float32(high - low), 3, axis),
        np.moveaxis(MASKS, 3, axis),
    )


def run(K, layer, masks, x):
    name, others = type(layer).__name__, {"labels": LABELS, "segmentation_masks": masks}
    if name not in WITH_MASKS + WITH_LABELS:
        return [layer(x)]
    key = "labels" if name in WITH_LABELS else "segmentation_masks"
    results = layer({"images": x, key: K.ops.convert_to_tensor(others[key])})
    return [results["images"], results[key]]


@functools.cache
def expected(number):
    layer, x, masks = prepared(keras, number)
    with pytest.MonkeyPatch.context() as monkeypatch:
        Script().for_keras(monkeypatch.setattr)
        if isinstance(layer, keras.layers.Equalization):
            # On JAX, Keras counts each bin by itself, which takes long to compile.
            monkeypatch.setattr(keras.src.backend, "backend", lambda: "numpy")

        def both(x):
            results, pull = jax.vjp(functools.partial(run, keras, layer, masks), x)
            return results, pull([normal(*y.shape, seed=100 + n) for n, y in enumerate(results)])

        is_eager = isinstance(
            layer, keras.layers.RandomCrop | keras.layers.RandomElasticTransform | keras.layers.Equalization
        )
        return both(x) if is_eager else jax.jit(both)(x)


@pytest.mark.parametrize("number", range(len(CASES)), ids=[name for name, *_ in CASES])
def test_the_same_draws_give_the_values_and_gradients_of_keras(backend, monkeypatch, number):
    theirs, (layer, x, masks) = expected(number), prepared(gg, number)
    Script().for_ggnet(monkeypatch.setattr)
    results, _, gradients = value_and_gradients(functools.partial(run, gg, layer, masks), [x], backend)
    for a, b in zip([*results, *gradients], jax.tree.leaves(theirs), strict=True):
        assert_close(a, b, 1e-5 if any(a is y for y in results) else 1e-4)


def test_every_layer_has_a_case_and_the_arguments_of_keras():
    assert set(images.__all__) == {name for name, *_ in CASES} | {"AugMix", "RandAugment", "Pipeline"}
    for name in images.__all__:
        ours, theirs = (inspect.signature(getattr(K.layers, name)).parameters for K in (gg, keras))
        theirs = [(key, x.default) for key, x in theirs.items() if key not in ("name", "kwargs")]
        assert [(key, x.default) for key, x in ours.items() if x.kind is x.POSITIONAL_OR_KEYWORD] == theirs


@pytest.mark.parametrize("number", range(len(CASES)), ids=[name for name, *_ in CASES])
def test_outside_training_they_do_what_keras_does(monkeypatch, number):
    (ours, x, _), (theirs, *_) = prepared(gg, number), prepared(keras, number)
    is_fixed = CASES[number][0] in ("Resizing", "CenterCrop", "AutoContrast") or CASES[number][0].startswith("Contrast")
    assert_close(
        ours(x[0], training=False), (jax.jit(theirs) if is_fixed else functools.partial(theirs, training=False))(x[0])
    )


@pytest.mark.parametrize("kind", ["RandAugment", "AugMix"])
def test_a_policy_chooses_among_the_layers_of_keras(monkeypatch, kind):
    """Every draw is 0.3 here, but for the choice."""
    options = {"num_ops": 1} if kind == "RandAugment" else {"num_chains": 1, "chain_depth": 1}
    theirs = getattr(keras.layers, kind)(factor=0.6, **options)
    monkeypatch.setattr(Script, "unit", lambda _, shape: np.full(shape, 0.3, np.float32))
    Script().for_keras(monkeypatch.setattr)
    Script().for_ggnet(monkeypatch.setattr)
    monkeypatch.setattr(keras.src.backend, "backend", lambda: "numpy")
    below, own, x = Draws.below, 0.3 * (kind == "AugMix"), np.floor(X)
    for number, name in enumerate(keras.layers.RandAugment._AUGMENT_LAYERS):
        monkeypatch.setattr(Draws, "below", lambda self, shape, n, k=number: below(self, shape, n) if shape else k)
        changed = np.asarray(getattr(theirs, name)(x))
        assert_close(getattr(L, kind)(factor=0.6, **options)(x), own * x + (1 - own) * changed)


@pytest.mark.parametrize(("name", "setting", "alpha"), [("MixUp", 0.4, 0.4), ("MixUp", 5, 5), ("CutMix", (1, 1), 1)])
def test_the_shares_of_a_mixture_follow_the_beta_distribution(name, setting, alpha):
    labels = getattr(L, name)(setting)({"images": np.zeros((1000, 2, 2, 1)), "labels": np.eye(1000)})["labels"]
    assert stats.kstest(labels.diagonal(), stats.beta(alpha, alpha).cdf).pvalue > 0.001


def test_every_order_of_partners_is_as_likely():
    mix, batch = L.MixUp(50), {"images": X[:3], "labels": np.eye(3)}
    partners = [(mix(batch)["labels"] - 0.9 * np.eye(3)).argmax(1) for _ in range(600)]
    orders, counts = np.unique(partners, axis=0, return_counts=True)
    assert orders.tolist() == [*map(list, itertools.permutations(range(3)))]
    assert stats.chisquare(counts).pvalue > 0.001


def test_each_image_gets_its_own_uniform_draw():
    added = L.RandomBrightness((-0.1, 0.3), (0, 100))(np.full((4000, 1, 1, 1), 50.0)).ravel() - 50
    assert stats.kstest(added, stats.uniform(-10, 40).cdf).pvalue > 0.001
    flipped = L.RandomFlip("horizontal")(np.tile([[0.0], [1]], (4000, 1, 1, 1)))[:, 0, 0, 0]
    assert abs(flipped.mean() - 0.5) < 4 * math.sqrt(0.25 / 4000)


def test_a_crop_reaches_every_place():
    crop, image = L.RandomCrop(2, 2), np.arange(12.0).reshape(3, 4, 1)
    assert {crop(image)[0, 0, 0] for _ in range(80)} == {0, 1, 2, 4, 5, 6}


def test_a_keras_file_of_them_predicts_the_same(tmp_path):
    """Keras cannot draw a functional model with its `Equalization`."""
    x = keras.Input(X.shape[1:])
    made = [getattr(keras.layers, name)(*args, **options) for name, args, options in CASES if name != "Equalization"]
    made += keras.layers.RandAugment(), keras.layers.AugMix(), keras.layers.Pipeline([keras.layers.RandomFlip(seed=1)])
    model = keras.Model(x, [layer(x) for layer in made if getattr(layer, "data_format", "") != "channels_first"])
    model.save(tmp_path / "m.keras")
    pixels = np.floor(X)
    for ours, theirs in zip(
        gg.load_model(tmp_path / "m.keras").predict(pixels), model.predict(pixels, verbose=0), strict=True
    ):
        assert_close(ours, theirs)


def test_whole_numbers_are_resized_as_in_keras():
    x = X.astype(np.uint8)
    assert_same(L.Resizing(7, 13)(x), keras.layers.Resizing(7, 13)(x))
