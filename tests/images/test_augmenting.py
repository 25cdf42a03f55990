"""When the layers on images act, what they take, and that their draws resume."""

import copy
import gc
import json
import pickle
import threading
import weakref

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.layers import images
from ggnet.tracing.function import Function
from tests.export.programs import expected, link
from tests.helpers import assert_close, assert_same, normal, state_of
from tests.training.test_mpi import script

X, Y = 255 * np.random.default_rng(0).random((10, 6, 7, 3), np.float32), normal(10, 2)
ARGUMENTS = {
    **dict.fromkeys(("Resizing", "CenterCrop", "RandomCrop"), (4, 5)),
    **dict.fromkeys("RandomRotation RandomZoom RandomBrightness RandomContrast RandomHue RandomShear".split(), (0.4,)),
    **dict.fromkeys(("RandomSaturation", "RandomColorDegeneration", "RandomSharpness", "Solarization"), (0.4,)),
    "RandomTranslation": (0.2, 0.3),
    "RandomPosterization": (6,),
    "RandomColorJitter": ((0, 255), 0.2, 0.2),
    "RandAugment": ((0, 255), 1),
    "AugMix": ((0, 255), 2, 1),
    "ContrastLimitedAdaptiveHistogramEqualization": ((0, 255), 4.0, 2),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*crops only in training")


def made(name, **options):
    arguments = ([L.RandomFlip(), L.Rescaling(0.5)],) if name == "Pipeline" else ARGUMENTS.get(name, ())
    return getattr(L, name)(*arguments, **options)


def network(*augmentations, backend="cpu"):
    tail = L.Rescaling(1 / 255), L.Conv2D(2, 2, activation="tanh"), L.GlobalAveragePooling2D()
    model = gg.Sequential([gg.Input((6, 7, 3)), *augmentations, *tail])
    model.compile(gg.optimizers.SGD(0.1, momentum=0.9), "mse", backend=backend)
    return model


def differ(a, b):
    return not np.allclose(a, b, atol=1e-3)


@pytest.mark.parametrize("name", images.__all__)
def test_each_layer_trains_and_resumes_exactly(name, tmp_path):
    model = network(layer := made(name))
    assert type(layer).__doc__
    assert repr(type(layer).from_config(layer.get_config())) == repr(layer)
    assert gg.Model.from_config(json.loads(json.dumps(model.get_config()))).get_config() == model.get_config()
    model.fit(X, Y, 10, verbose=0)
    model.save(tmp_path / "m.gguf")
    others = gg.load_model(tmp_path / "m.gguf"), pickle.loads(pickle.dumps(model))
    for one in (model, *others):
        one.fit(X, Y, 10, 3, verbose=0)
    for other in others:
        assert_same(state_of(other), state_of(model))


@pytest.mark.parametrize("name", images.__all__)
def test_each_layer_takes_one_image_of_bytes_and_channels_first(name):
    def result(x, **options):
        gg.utils.set_random_seed(1)
        return made(name, **options)(x)

    x = X[0].astype(np.uint8)
    whole = result(x[None].astype(np.float32))[0]
    assert np.abs(result(x) - whole).max() <= (0.5 if name == "Resizing" else 0)
    if name != "Pipeline":
        assert_close(result(np.float32(x).transpose(2, 0, 1), data_format="channels_first"), whole.transpose(2, 0, 1))


def geometry(seed=None):
    return [L.RandomFlip(seed=seed), L.RandomRotation(0.2, seed=seed), L.RandomZoom(0.3), L.RandomContrast(0.5)]


@pytest.mark.parametrize("seed", [None, 5])
def test_a_stopped_run_goes_on_as_if_it_had_not_stopped(backend, seed, tmp_path):
    whole = network(*geometry(seed), backend=backend)
    part = copy.deepcopy(whole)
    whole.fit(X, Y, 4, 4, verbose=0)
    part.fit(X, Y, 4, 2, verbose=0, validation_data=(X, Y))
    part.save(tmp_path / "m.gguf")
    for resumed in (gg.load_model(tmp_path / "m.gguf", backend=backend), copy.deepcopy(part)):
        resumed.fit(X, Y, 4, 4, initial_epoch=2, verbose=0)
        assert_same(state_of(resumed), state_of(whole))


@pytest.mark.parametrize("seed", [None, 5])
def test_a_restored_snapshot_repeats_its_steps(seed):
    with gg.Trainer(model := network(*geometry(seed))) as trainer:
        trainer.step(X, Y)
        snapshot = trainer.snapshot()
        first = [trainer.step(X, Y) for _ in range(2)], state_of(model)
        trainer.restore(snapshot)
        assert [trainer.step(X, Y) for _ in range(2)] == first[0]
        assert_same(state_of(model), first[1])


def test_each_step_draws_anew_and_alike_on_every_device(backend):
    model = network(*geometry(), L.RandomErasing(), L.MixUp())
    model.optimizer.learning_rate = 0.0
    losses = copy.deepcopy(model).to(backend).fit(X, Y, 10, 4, verbose=0).history["loss"]
    assert len(set(losses)) == 4
    gg.configure(cpu_kernels=True)
    assert_close(np.array(losses), np.array(model.fit(X, Y, 10, 4, verbose=0).history["loss"]))


def test_predict_and_evaluate_do_not_augment():
    model, plain = network(*geometry(), L.Pipeline([L.RandomInvert(), L.Equalization()])), network()
    plain.set_weights(model.get_weights())
    assert_same(model.predict(X), plain.predict(X))
    assert model.evaluate(X, Y, verbose=0) == plain.evaluate(X, Y, verbose=0)


@pytest.mark.slow
def test_the_c_export_resizes_and_does_not_augment(tmp_path):
    model = network(*geometry(1), L.Resizing(5, 9), L.CenterCrop(4, 4), L.RandomCrop(3, 3, resizes_at_inference=True))
    exported = link(tmp_path, {"resized": model, "whole": gg.Sequential([gg.Input(X.shape[1:]), L.RandomCrop(3, 3)])})
    assert_close(exported["resized"].predict([X], False), expected(model, X))
    assert_same(exported["whole"].predict([X], False), [X.reshape(len(X), -1)])


@pytest.mark.slow
def test_ranks_draw_what_one_process_does(tmp_path):
    code = """
        import copy
        from tests.images.test_augmenting import X, Y, geometry, network
        alone = copy.deepcopy(shared := network(*geometry(1), L.RandomCrop(4, 4), L.RandomErasing()))
        shared.fit(X, Y, 5, 2, verbose=0, distribute="mpi")
        alone.fit(X, Y, 5, 2, verbose=0)
        assert_close(state_of(shared), state_of(alone))
    """
    script(2, tmp_path, code)


class Holder(L.Layer):
    def __init__(self, seed=None):
        super().__init__()
        self.first, self.second = L.RandomRotation(0.4, seed=seed), L.RandomRotation(0.4, seed=seed)

    def call(self, x):
        return gg.ops.stack([self.first(x), self.second(x)])


class Calm(Holder):
    def call(self, x, training=False):
        return self.first(x)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: L.RandomRotation(0.4, seed=seed),
        lambda seed: gg.Sequential(geometry(seed)),
        lambda seed: L.Pipeline(geometry(seed)),
        lambda seed: gg.function(L.RandomRotation(0.4, seed=seed)),
        Holder,
    ],
)
def test_calls_on_arrays_augment_anew_unless_told_not_to(make, seed):
    augment = make(seed)
    assert differ(augment(X), X) and differ(augment(X), augment(X))
    assert not differ(augment(X, training=False), X)


def test_the_default_of_each_call_decides_for_it_and_what_is_inside():
    assert not differ(Calm()(X), X)
    assert gg.Sequential([L.RandomFlip(), L.Dropout(0.5)])(X).all()


def test_a_step_of_ones_own_augments_without_being_asked():
    class Probe(gg.Model):
        def __init__(self):
            super().__init__()
            self.augment = gg.Sequential([L.RandomInvert((1, 1))])

        def train_step(self, x):
            return {"mean": gg.ops.mean(self.augment(x))}

    (model := Probe()).compile()
    assert model.fit(X, batch_size=10, verbose=0).history["mean"] == pytest.approx([255 - X.mean()])


def test_layers_with_one_seed_keep_step_for_an_image_and_its_mask():
    holder, (a, b) = Holder(7), (L.RandomZoom(0.5, seed=7) for _ in range(2))
    for _ in range(3):
        assert_same(*holder(X))
        assert_same(a(X[..., :1]), b(X)[..., :1])


@pytest.mark.parametrize("name", "Resizing CenterCrop RandomCrop RandomElasticTransform CutMix".split())
def test_masks_move_with_their_images_and_stay_whole(name):
    options = {"interpolation": "nearest"} if name in ("Resizing", "RandomElasticTransform") else {}
    x = X.astype(np.uint8)
    result = made(name, **options)(data := {"images": x, "segmentation_masks": x[..., :1], "weights": Y})
    assert data["images"] is x and result["segmentation_masks"].dtype == np.int32
    assert_same(result["segmentation_masks"], result["images"][..., :1])
    assert_same(result["weights"], Y)


def test_a_crop_can_keep_its_size_outside_training():
    with pytest.warns(UserWarning, match="resizes_at_inference"):
        assert L.RandomCrop(3, 3)(X, training=False).shape == X.shape
    model = gg.Sequential([gg.Input((6, 7, 3)), L.RandomCrop(3, 3, resizes_at_inference=True)])
    assert_close(model.predict(X), gg.ops.image.resize(X, (3, 3), crop_to_aspect_ratio=True))


def test_a_pipeline_passes_a_padding_mask_on():
    x, pool = np.float32([[[1], [3], [0]]]), L.GlobalAveragePooling1D()
    assert pool(L.Pipeline([L.Masking(), L.Rescaling(2)])(x)) == 4
    assert L.Pipeline([L.Rescaling(2), pool])(x, mask=np.array([[True, False, False]])) == 2


def test_sizes_may_be_free():
    x = gg.Input((None, None, 3))
    assert L.RandomRotation(0.1)(x).shape == (None, None, None, 3)
    for name in ("Resizing", "CenterCrop", "RandomCrop"):
        assert made(name)(x).shape == (None, 4, 5, 3)


def test_repeated_calls_are_traced_once_follow_changes_and_hold_nothing(monkeypatch):
    real, traces = Function._traced, []
    monkeypatch.setattr(Function, "_traced", lambda *args: traces.append(1) or real(*args))
    augment = gg.Sequential([flip := L.RandomInvert((1, 1)), L.Rescaling(2)])
    worker = threading.Thread(target=lambda: [augment(X) for _ in range(5)])
    worker.start()
    worker.join()
    assert_close(augment(X), 2 * (255 - X))
    assert augment(X)[0].numpy().shape == X.shape[1:] and len(traces) == 1
    flip.value_range = 0, 300
    assert_close(augment(X), 2 * (300 - X))
    augment.add(L.Rescaling(3))
    assert_close(augment(X), 6 * (300 - X))
    seeded = L.RandomFlip(seed=1)
    seeded(X)
    references = [weakref.ref(x) for x in (augment, seeded)]
    augment = seeded = None
    gc.collect()
    assert [x() for x in references] == [None, None]


@pytest.mark.parametrize(
    ("words", "mistake"),
    [
        ("`factor`", lambda: L.RandomRotation(1.5)),
        ("`factor`", lambda: L.RandomContrast((0.1, 0.2, 0.3))),
        ("`factor`", lambda: L.RandomPosterization(9)),
        ("`mode`", lambda: L.RandomFlip("diagonal")),
        ("`value_range`", lambda: L.RandomHue(0.1, (1, 1))),
        ("`kernel_size`", lambda: L.RandomGaussianBlur(kernel_size=4)),
        ("`layers`", lambda: L.Pipeline([len])),
        ("not both", lambda: L.Resizing(2, 2, crop_to_aspect_ratio=True, pad_to_aspect_ratio=True)),
        ("3 axes", lambda: L.RandomFlip()(X[0, 0])),
        ("3 channels", lambda: L.RandomHue(0.1)(X[..., :1])),
        ("`fill_value`", lambda: L.RandomErasing(fill_value=(1, 2))(X)),
        ('"images"', lambda: L.RandomFlip()({"image": X})),
        ('"images"', lambda: L.RandomFlip()((X, Y))),
        ("bounding_boxes", lambda: L.RandomFlip()({"images": X, "bounding_boxes": {"boxes": Y}})),
        ("masks", lambda: L.RandomFlip()({"images": X, "segmentation_masks": X[:2]})),
        ("a label for each", lambda: L.MixUp()({"images": X, "labels": Y[:3]})),
    ],
)
def test_mistakes_are_named(words, mistake):
    with pytest.raises(gg.GgnetError, match=words):
        mistake()
