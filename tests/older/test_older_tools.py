"""What `tensorflow.keras` has beyond Keras 3: the backend's functions, Tokenizer, and the two generators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

import ggnet as gg
from ggnet import backend as K
from ggnet.preprocessing.image import ImageDataGenerator
from ggnet.preprocessing.sequence import TimeseriesGenerator
from ggnet.preprocessing.text import Tokenizer, hashing_trick, one_hot, tokenizer_from_json
from tests.older import cases
from tests.older.cases import IMAGES, TEXTS, X, Y


@pytest.fixture(scope="module")
def folder(tensorflow, tmp_path_factory):
    tensorflow(cases.__file__, path := tmp_path_factory.mktemp("older"))
    return path


@pytest.fixture(scope="module")
def answers(folder):
    return pickle.loads((folder / "answers").read_bytes())


def assert_same(ours, theirs, name=""):
    if isinstance(theirs, np.ndarray | np.generic):
        assert np.shape(ours) == theirs.shape, name
        expected = theirs.astype(float)
        np.testing.assert_allclose(np.asarray(ours, float), expected, 0, 1e-5 * np.abs(expected).max(), err_msg=name)
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other, name)
    else:
        assert ours == theirs, name


@pytest.mark.slow
def test_the_functions_and_their_gradients(answers, backend):
    def both(x, y):
        def one(function):
            return function(K, x, y), gg.grad(lambda x: cases.weighted_sum(K, function(K, x, y)))(x)

        return {name: one(function) for name, function in cases.FUNCTIONS.items()}

    for name, result in gg.function(both, backend=backend)(X, Y).items():
        assert_same(result, answers["functions"][name], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.TOOLS)
def test_the_tools(answers, folder, name):
    assert_same(cases.TOOLS[name](gg, str(folder)), answers["tools"][name])


@pytest.mark.slow
def test_the_random_changes_have_the_same_distributions(answers):
    for name, values in cases.drawn(gg).items():
        assert ks_2samp(np.array(values, float), np.array(answers["drawn"][name], float)).statistic < 0.08, name


@pytest.mark.slow
def test_a_tokenizer_from_keras_opens_and_survives_json_and_pickle(answers):
    text, expected = answers["json"]
    tokenizer = pickle.loads(pickle.dumps(tokenizer_from_json(tokenizer_from_json(text).to_json())))
    assert_same(tokenizer.texts_to_matrix(TEXTS, "tfidf"), expected)


def test_one_hot_does_not_depend_on_the_process():
    assert one_hot(TEXTS[0], 50) == hashing_trick(TEXTS[0], 50, "md5")


def test_a_model_with_the_functions_trains_on_symbols_and_takes_a_new_rate():
    inputs = gg.Input((4, 5))
    rows = K.batch_flatten(K.batch_dot(inputs, inputs, 2))
    noisy = gg.layers.Lambda(lambda x: x + K.random_normal(K.shape(x), stddev=0.01))(rows)
    model = gg.Model(inputs, gg.layers.Dense(1)(noisy))
    model.compile("adam", lambda true, output: K.sqrt(K.mean(K.square(output - true))))
    K.set_value(model.optimizer.learning_rate, 0.0078125)
    losses = model.fit(X, Y[:, 0, 0], epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and K.eval(model.optimizer.learning_rate) == 0.0078125
    K.set_value(bias := model.weights[1], [3])
    assert K.get_value(bias).tolist() == [3] and K.count_params(model.weights[0]) == 16


def test_images_and_masks_with_one_seed_stay_in_step():
    moves = {"rotation_range": 30, "width_shift_range": [1, 2], "vertical_flip": True}
    images = ImageDataGenerator(**moves, rescale=2).flow(IMAGES, batch_size=4, seed=1)
    masks = ImageDataGenerator(**moves).flow(IMAGES[..., :1], batch_size=4, seed=1)
    images[2]  # a look changes nothing
    seen = [(next(images), next(masks)) for _ in range(6)]
    assert all(np.array_equal(image[..., :1], 2 * mask) for image, mask in seen)
    assert not np.array_equal(seen[0][0], seen[3][0])


def test_each_epoch_of_a_flow_has_each_row_once_with_its_label():
    flow = ImageDataGenerator().flow(IMAGES, np.arange(10), batch_size=4)
    orders = []
    for _ in range(2):
        images, labels = map(np.concatenate, zip(*(next(flow) for _ in range(3)), strict=True))
        assert sorted(labels) == list(range(10)) and np.array_equal(images, IMAGES[labels])
        orders.append(labels.tolist())
    assert orders[0] != orders[1]


def test_shuffled_windows_keep_their_targets():
    series = pd.Series(np.arange(50.0), index=np.arange(50)[::-1])
    x, y = (source := TimeseriesGenerator(series, series, 3, shuffle=True, batch_size=9))[0]
    assert np.array_equal(x, y[:, None] + [-3, -2, -1])
    source.on_epoch_end()
    assert not np.array_equal(source[0][1], y)


def test_a_model_fits_on_a_flow_and_predicts_in_its_order(tmp_path):
    model = gg.Sequential([gg.Input((6, 9, 3)), gg.layers.Flatten(), gg.layers.Dense(1)])
    model.compile("adam", "mse")
    plain = ImageDataGenerator(rescale=1 / 255).flow(IMAGES, np.arange(10), 4, shuffle=False, save_to_dir=tmp_path)
    changed = ImageDataGenerator(rescale=1 / 255, zoom_range=0.1).flow(IMAGES, np.arange(10), 4)
    losses = model.fit(changed, epochs=3, validation_data=plain, verbose=0).history["val_loss"]
    assert losses[-1] < losses[0] and {path.name.split("_")[1] for path in tmp_path.iterdir()} == set("0123456789")
    assert_same(model.predict(plain, verbose=0), model.predict(IMAGES / 255, verbose=0))


FRAME = pd.DataFrame({"filename": ["a.png", "b.png", "c.png"], "class": list("abc"), "number": [1, 2, 3]})


def from_frame(**options):
    return ImageDataGenerator().flow_from_dataframe(FRAME, **{"validate_filenames": False} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tokenizer().fit_on_texts(["a", np.nan]), "must be a string"),
        (lambda: Tokenizer().texts_to_sequences("a text"), "one string"),
        (lambda: Tokenizer().texts_to_matrix(["a"]), "fit_on_texts"),
        (lambda: tokenizer_from_json("[]"), "to_json"),
        (lambda: TimeseriesGenerator(X, Y[:2], 1), "3 steps"),
        (lambda: TimeseriesGenerator(X, Y, 3), "first target"),
        (lambda: ImageDataGenerator(zoom_range=[1, 2, 3]), "zoom_range"),
        (lambda: ImageDataGenerator().flow(IMAGES[..., 0]), "4 axes"),
        (lambda: ImageDataGenerator().flow(IMAGES, [1, 2]), "equally long"),
        (lambda: ImageDataGenerator(validation_split=0.5).flow(IMAGES, range(10), subset="training"), "classes"),
        (lambda: from_frame(class_mode="binary"), "2 classes"),
        (lambda: from_frame(y_col="number"), "strings"),
        (lambda: from_frame(y_col="label"), "not among"),
        (lambda: K.batch_dot(X, Y, 0), "along the batch"),
        (lambda: K.set_value(1.0, 2.0), "weight"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ImageDataGenerator(featurewise_center=True).flow(IMAGES)[0], "do nothing until"),
        (lambda: ImageDataGenerator(brightness_range=(1, 2)).flow(IMAGES / 255)[0], "turn black"),
        (lambda: from_frame(validate_filenames=True), "3 rows are left out"),
    ],
)
def test_what_would_spoil_the_images_warns(call, message):
    with pytest.warns(UserWarning, match=message):
        call()
