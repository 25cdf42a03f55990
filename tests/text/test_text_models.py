"""Models with layers that run on the host, through every entry point."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.base import tree
from tests.helpers import assert_close, assert_same, normal
from tests.text import oracle
from tests.training.test_mpi import script

pytestmark = pytest.mark.filterwarnings("ignore:validation_split")
WORDS = ["good", "bad", "film"]


def prepared(name):
    gg.utils.set_random_seed(0)
    model, x, y = oracle.MODELS[name](gg)
    model.compile("adam", "mse", backend="cpu")
    return model, x, y


def rows(x, which):
    return tree.transform(lambda array: array[which], x)


def batches(x, y, size=4):
    return lambda: ((rows(x, slice(n, n + size)), y[n : n + size]) for n in range(0, len(y), size))


@pytest.mark.parametrize("name", oracle.MODELS)
def test_copies_and_files_predict_the_same(name, tmp_path):
    model, x, y = prepared(name)
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "m.gguf")
    model.save_weights(tmp_path / "w.gguf")
    clone = gg.models.clone_model(model)
    clone.load_weights(tmp_path / "w.gguf")
    others = [clone, copy.deepcopy(model), gg.load_model(tmp_path / "m.gguf", {"Ranker": type(model)})]
    for other in others + ([] if name == "subclass" else [pickle.loads(pickle.dumps(model))]):
        assert_same(other.predict(x), model.predict(x))


@pytest.mark.parametrize("name", ["free length", "table"])
def test_a_run_resumes_exactly(name, tmp_path):
    (whole, x, y), (half, _, _) = prepared(name), prepared(name)
    whole.fit(x, y, 3, 4, verbose=0)
    half.fit(x, y, 3, 2, verbose=0)
    half.save(tmp_path / "m.gguf")
    loaded = gg.load_model(tmp_path / "m.gguf")
    loaded.fit(x, y, 3, 4, verbose=0, initial_epoch=2)
    assert_same(loaded.get_weights(), whole.get_weights())


@pytest.mark.parametrize("name", oracle.MODELS)
def test_arrays_sources_and_a_trainer_agree(name):
    (first, x, y), (second, _, _), (third, _, _) = (prepared(name) for _ in range(3))
    for model in (first, second, third):
        gg.utils.set_random_seed(1)
        model.predict(x)
    first.fit(x, y, 4, verbose=0, shuffle=False)
    second.fit(batches(x, y), verbose=0, validation_data=(x, y))
    for batch in batches(x, y)():
        gg.Trainer(third).step(*batch)
    for other in (second, third):
        assert_same(other.get_weights(), first.get_weights())
    assert_same(first.predict(batches(x, y)), first.predict(x, 4))
    assert_close(first.evaluate(batches(x, y), verbose=0), first.evaluate(x, y, 4, verbose=0))
    assert_close(first(rows(x, slice(1))), first.predict(rows(x, slice(1))))


@pytest.mark.slow
def test_ranks_share_batches_of_text(tmp_path):
    code = """
        from tests.text.test_text_models import prepared
        for name in ("free length", "table"):
            (alone, x, y), (shared, _, _) = prepared(name), prepared(name)
            for model, how in ((alone, None), (shared, "mpi")):
                model.compile("sgd", "mse")
                model.fit(x, y, 5, 2, verbose=0, distribute=how)
            assert_close(shared.get_weights(), alone.get_weights())
    """
    script(2, tmp_path, code)


def test_a_batch_is_as_long_as_its_longest_text():
    model, x, _ = prepared("free length")
    vectorizer, *rest = model.layers
    behind = gg.Sequential([gg.Input((None,)), *rest])
    by_batch = [behind.predict(vectorizer(x[n : n + 3])) for n in range(0, 14, 3)]
    assert_close(model.predict(x, 3), np.concatenate(by_batch))
    assert not np.allclose(model.predict(x, 3), model.predict(x, 14))
    assert_close(model.predict(["", "?"]), behind.predict([[0], [0]]))
    with pytest.raises(errors.ShapeError, match="rows of different shapes"):
        gg.Sequential([vectorizer]).predict(x, 1)


def test_lists_series_and_frames():
    model, x, y = prepared("fixed length")
    for form in (x[:, 0].tolist(), x.tolist(), pd.Series(x[:, 0]), pd.DataFrame(x), x.astype("S"), [x]):
        assert_same(model.predict(form), model.predict(x))
        assert_same(model.evaluate(form, y.tolist(), verbose=0), model.evaluate(x, y, verbose=0))
    table, x, y = prepared("table")
    frame = pd.DataFrame({name: x[name].ravel() for name in reversed(x)} | {"other": y})
    assert_same(table.predict(frame), table.predict(x))
    assert_close(table({name: values.tolist() for name, values in x.items()}), table.predict(x))
    assert np.isfinite(table.fit(frame, frame["other"], validation_split=0.2, verbose=0).history["val_loss"]).all()


def test_large_counts_are_filled_in_batch_by_batch():
    layer = L.TextVectorization(100_000, output_mode="count", pad_to_max_tokens=True, vocabulary=WORDS)
    model, texts = gg.Sequential([layer, L.Dense(1)]), ["good good film", "", "bad luck"] * 20
    assert_close(model.predict(texts), layer(texts) @ model.get_weights()[0])
    model.compile("sgd", "mse")
    assert model.fit(texts, [1, 0, -1] * 20, epochs=3, verbose=0).history["loss"][-1] < 0.6


def test_a_new_vocabulary_takes_effect():
    lookup = L.IntegerLookup()
    model = gg.Sequential([lookup])
    for vocabulary in ([7, 2**50], [2**50 + 1, 7]):
        lookup.set_vocabulary(vocabulary)
        assert model.predict(np.array([2**50, 7])).tolist() == lookup([2**50, 7]).tolist()
    counter = L.StringLookup(vocabulary=WORDS, output_mode="count")
    counter(gg.Input((2,), dtype="string"))
    with pytest.raises(errors.ArgumentError, match="built for 4"):
        counter.set_vocabulary(["a"])


class Bag(gg.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.vectorizer, self.head = L.TextVectorization(output_mode="tf_idf"), L.Dense(1)

    def call(self, texts):
        return self.head(self.vectorizer(texts))


def test_a_vocabulary_that_came_after_the_constructor_is_saved(tmp_path):
    model, texts = Bag(), ["w1 w100500 w1", "w7"]
    model.vectorizer.adapt([" ".join(f"w{n}" for n in range(101_000)), "w1"])
    before = model.predict(texts)
    model.save(tmp_path / "m.gguf", include_optimizer=False)
    assert_same(gg.load_model(tmp_path / "m.gguf", {"Bag": Bag}).predict(texts), before)


class Towers(gg.Model):
    """It has no `call`, and looks up its targets too."""

    def __init__(self, looks_up):
        super().__init__()
        self.words = L.StringLookup(vocabulary=WORDS) if looks_up else L.Identity()
        self.embedding = L.Embedding(4, 2)
        self.embedding.build()

    def train_step(self, data):
        with gg.GradientTape() as tape:
            first, second = (self.embedding(self.words(x)) for x in (data[0]["query"], data[1]))
            loss = gg.ops.mean(gg.ops.square(first - second - 1))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def test_a_step_of_the_users_own():
    x, y, found = ["good", "bad", "new", "film"], ["film", "film", "good", "bad"], []
    for looks_up, read in ((True, list), (False, L.StringLookup(vocabulary=WORDS))):
        gg.utils.set_random_seed(0)
        model = Towers(looks_up)
        model.embedding.set_weights([normal(4, 2)])
        model.compile("sgd")
        model.fit({"query": read(x)}, read(y), 3, 2, verbose=0, shuffle=False)
        found.append(model.get_weights())
    assert_same(*found)
    assert not np.allclose(found[0], normal(4, 2))


def test_a_model_may_hold_a_vectorizer_that_it_does_not_call():
    class Generator(Bag):
        def call(self, numbers):
            return self.head(numbers)

    model = Generator()
    model.compile("sgd", "mse")
    model.fit("y ~ x", data=pd.DataFrame({"x": normal(8), "y": normal(8, seed=1)}), verbose=0)
    assert model.predict(pd.DataFrame({"x": [1.0]})).shape == (1, 1)


@pytest.mark.parametrize(("kind", "x"), [(L.StringLookup, ["a", "b", "c"]), (L.IntegerLookup, np.array([5, 6, 7]))])
def test_build_may_make_the_lookup(kind, x):
    class Late(gg.Model):
        def build(self, input_shape):
            self.lookup = kind(vocabulary=x[:2])

        def call(self, inputs):
            return self.lookup(inputs)

    assert Late()(x).tolist() == Late().predict(x).tolist() == [1, 2, 0]


def test_strings_may_be_rearranged_first():
    lookup, text = L.StringLookup(vocabulary=WORDS), gg.Input((2,), dtype="string")
    left, right = gg.ops.split(text, 2, axis=1)
    each = L.TimeDistributed(L.TextVectorization(vocabulary=WORDS, output_sequence_length=2))
    outputs = [lookup(L.concatenate([right, left])), each(L.Reshape((2, 1))(text)), L.Hashing(9)(lookup(text) * 2)]
    model, x = gg.Model(text, outputs), [["good", "bad film"], ["film", "bad"], ["", "good"]]
    hashed = L.Hashing(9)([[2, 0], [6, 4], [0, 2]]).tolist()
    expected = [[[0, 1], [2, 3], [1, 0]], [[[2, 0], [3, 4]], [[4, 0], [3, 0]], [[0, 0], [2, 0]]], hashed]
    for outputs in (model.predict(x, 2), model(x)):
        assert [y.tolist() for y in outputs] == expected


def test_tools_take_text_or_refuse(tmp_path, capsys):
    model, x, y = prepared("free length")
    model.predict(x)
    model.summary()
    assert "(None, None, 3)" in capsys.readouterr().out
    assert len(model.profile(x, y, repeats=1)) and len(model.profile(x, repeats=1))
    assert set(gg.parity(model, x, y, backend="cpu")["status"]) == {"PASS"}
    quantized = gg.quantize(model, "q8_0", importance=gg.importance(model, x, 3))
    assert_close(quantized.predict(x), model.predict(x), 0.02)
    for refused in (model.stream, lambda: gg.export_c(model, tmp_path)):
        with pytest.raises(errors.ArgumentError, match="runs on the host"):
            refused()


def run(x, *layers, dtype="string"):
    return gg.Sequential([gg.Input(np.shape(x)[1:], dtype=dtype), *layers]).predict(x)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: run([["a"]], L.Dense(1)), errors.ArgumentTypeError, "computes with strings"),
        (lambda: run([["a"]], L.Embedding(3, 1)), errors.ArgumentTypeError, "computes with strings"),
        (lambda: run([["a"]], L.Flatten()), errors.ArgumentTypeError, "output holds strings"),
        (lambda: run([[1]], L.Hashing(3)), errors.DataError, "must hold strings, but row 0 has 1"),
        (lambda: run([["a"]], L.TextVectorization(), dtype=None), errors.ArgumentTypeError, 'dtype="string"'),
        (lambda: run([["a"]], L.TextVectorization()), errors.StateError, "no vocabulary"),
        (lambda: run([[1]], L.Dense(1), L.Hashing(3), dtype=None), errors.StateError, "depend on weights"),
        (lambda: run([[1]], L.StringLookup(invert=True), dtype=None), errors.StateError, "invert"),
        (lambda: run(["a", "b"], L.Hashing(2, output_mode="count")), errors.StateError, "one row"),
        (lambda: run([1, 2], L.Lambda(gg.ops.cumsum), L.Hashing(2), dtype="int32"), errors.StateError, "one row"),
        (lambda: run(["a"], L.TextVectorization(vocabulary=WORDS), L.Hashing(2)), errors.StateError, "fixed length"),
        (lambda: run(["a"], L.Hashing(2**32)), errors.ArgumentError, "32 bits"),
        (lambda: gg.function(L.Hashing(2))(np.array([1])), errors.StateError, "only a model"),
        (lambda: gg.Sequential([L.Hashing(2)]).predict("a"), errors.ShapeError, r"as in \[text\]"),
    ],
)
def test_mistakes_are_named(act, error, message):
    with pytest.raises(error, match=message):
        act()


def test_bad_text_stops_a_fit_before_it_starts():
    model = gg.Sequential(
        [gg.Input((), dtype="string"), L.StringLookup(vocabulary=WORDS, num_oov_indices=0), L.Embedding(3, 1)]
    )
    model.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(errors.DataError, match="'new' in row 40"):
        model.fit(["good"] * 40 + ["new"], np.ones(41), 2, verbose=0)
    assert_same(model.get_weights(), before)


def test_a_feature_space_in_a_model_in_a_dataset_and_in_a_file(tmp_path):
    space, x = oracle.feature_space(gg), oracle.columns_of(normal(40, 3))
    data = gg.utils.Dataset.from_tensor_slices(x)
    space.adapt(data)
    encoded = space(x)
    assert_close(np.stack(list(data.take(3).map(space))), encoded[:3])
    model = gg.Model(space.get_inputs(), L.Dense(1)(space.get_encoded_features()))
    assert_close(model.predict(x), model.layers[-1](encoded))
    space.save(tmp_path / "space.gguf")
    model.save(tmp_path / "model.gguf")
    assert_same(gg.load_model(tmp_path / "model.gguf").predict(x), model.predict(x))
    again = oracle.feature_space(gg)
    again.adapt(pd.DataFrame(x))
    for other in (gg.load_model(tmp_path / "space.gguf"), pickle.loads(pickle.dumps(space)), again):
        assert_same(other(x), encoded)
    with pytest.raises(errors.StateError, match="adapt"):
        oracle.feature_space(gg)(x)
