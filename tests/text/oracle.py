"""Cases that run alike on Keras and on ggnet. As a script, it writes what Keras on TensorFlow makes of them."""

import pickle
import sys

import numpy as np

TEXTS = [
    "The quick, brown FOX; the END.",
    "",
    "  \t tabs\tand\nlines\r\nand\x0bmore\x0cspace  ",
    "ÉCOLE école Straße ΣΟΦΟΣ İstanbul",
    "no\u00a0break\u2003em \x1c\x85 it’s “quoted” — dash…",  # noqa: RUF001
    "nul\x00inside the\x00 b a c b a",
    "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    "日本語 テキスト 🙂 the fox [UNK] unk",
    "z y x z y x the the 10 9 1.5",
]
OTHER_TEXTS = ["the unseen fox", "", "ÉCOLE z", "a b c d e f g h i j k l"]
WORDS = [["a", "b", ""], ["zz", "é", "a"], ["[UNK]", "B", "b"], ["a", "a", "long " * 30]]
OTHER_WORDS = [["a", "new", ""], ["é", "other", "?"], ["[UNK]", "b", "x" * 70]]
NUMBERS = [[12, 36, 0], [-1, 2**40, 12], [-7, 36, 36], [5, 1138, 12]]
OTHER_NUMBERS = [[12, 37, 0], [2**40, 2**40 + 1, -1], [-9, -7, 2**62]]
MODES = "int", "one_hot", "multi_hot", "count", "tf_idf"
LENGTHS = ["é" * (n // 2) + "x" * (n % 2) for n in (*range(140), 255, 256, 257, 1000)]

VECTORIZERS = [
    {},
    {"max_tokens": 7},
    {"output_sequence_length": 5},
    {"output_sequence_length": 20, "ngrams": 2},
    {"ngrams": (3, 1)},
    *({"standardize": how} for how in ("lower", "strip_punctuation", None)),
    {"split": "character", "max_tokens": 30},
    {"split": "character", "ngrams": 2, "output_mode": "count"},
    {"split": None},
    *({"output_mode": mode} for mode in ("multi_hot", "count", "tf_idf", "binary")),
    {"output_mode": "tf_idf", "max_tokens": 9, "ngrams": 2},
    *({"output_mode": mode, "max_tokens": 70, "pad_to_max_tokens": True} for mode in ("count", "tf_idf")),
]
LOOKUPS = [
    *({"output_mode": mode} for mode in MODES),
    *({"output_mode": mode, "mask": True, "num_oov_indices": 3} for mode in MODES),
    {"max_tokens": 4, "num_oov_indices": 2},
    {"max_tokens": 12, "pad_to_max_tokens": True, "output_mode": "tf_idf"},
    {"num_oov_indices": 5, "oov_method": "farmhash"},
    {"num_oov_indices": 5, "oov_method": "farmhash", "salt": 7},
]


def _adapted(layer, data, *inputs):
    layer.adapt(data)
    # Keras passes its vocabulary through NumPy's strings, which lose a NUL at the end.
    tokens = [str(token).rstrip("\0") for token in layer.get_vocabulary()]
    return [tokens, layer.vocabulary_size(), *map(layer, inputs)]


def layer_cases(k):
    """Each result, by a name."""
    L = k.layers
    for options in VECTORIZERS:
        column = [[text] for text in OTHER_TEXTS]
        scalar = [] if options.get("split", "") is None else [TEXTS[0]]
        yield f"text {options}", _adapted(L.TextVectorization(**options), TEXTS, TEXTS, column, *scalar)
    for name, mask, data, other in (
        ("StringLookup", "", WORDS, OTHER_WORDS),
        ("IntegerLookup", 0, NUMBERS, OTHER_NUMBERS),
    ):
        for options in LOOKUPS:
            arguments = {key: x for key, x in options.items() if key != "mask"}
            layer = getattr(L, name)(mask_token=mask if "mask" in options else None, **arguments)
            shapes = other, other[0], [row[:1] for row in other], [other, other]
            yield f"{name} {options}", _adapted(layer, data, data, *shapes)
        layer = getattr(L, name)(output_mode="tf_idf", vocabulary=data[0], idf_weights=[0.25, 0.5, 1.5])
        yield f"{name} given weights", [layer(other)]
        layer = getattr(L, name)(vocabulary=data[1][:2][::-1][:1] + data[0][:2], mask_token=mask, invert=True)
        found = np.asarray(layer([0, 1, 2, 3, 4, 5, -1])).tolist()
        yield f"{name} inverted", [[x.decode() if isinstance(x, bytes) else x for x in found]]
    for salt in (None, 133, (2**62, -5)):
        layer = L.Hashing(2**40 + 15, salt=salt)
        yield f"hashes {salt}", [layer(LENGTHS), layer(TEXTS), layer(np.array(NUMBERS)), layer(np.array([2.7, -3.9]))]
    for mode in MODES[:4]:
        strings, integers = (L.Hashing(5, mask, output_mode=mode) for mask in ("", 0))
        yield f"bins {mode}", [strings(WORDS), strings([["a"], ["b"]]), integers(np.array(NUMBERS))]
    columns = np.array(["a", "é", "", "b" * 40]), np.array([101, -3, 2**40, 0])
    crossing = L.HashedCrossing(2**31 - 1)
    yield (
        "crossed",
        [crossing(columns), crossing(columns[::-1]), crossing([x[:, None] for x in (*columns, columns[1])])],
    )
    yield "crossed one_hot", [L.HashedCrossing(7, "one_hot")(columns)]
    values = np.random.default_rng(0).normal(size=(700, 3)).astype("float32")
    batches = [values[n : n + 64] for n in range(0, 700, 64)]
    for kind, data in (
        ("array", values),
        ("few", values[:9]),
        ("list", values[:150, 0].tolist()),
        ("source", iter(batches)),
    ):
        layer = L.Discretization(num_bins=6)
        layer.adapt(data)
        yield f"quantiles {kind}", [np.array(layer.bin_boundaries), layer(values[-20:])]
    yield from _feature_spaces(k, values)


def feature_space(k, output_mode="concat"):
    kinds = k.utils.FeatureSpace
    features = {
        "town": "string_categorical",
        "street": kinds.string_hashed(5),
        "age": kinds.float_discretized(4),
        "rooms": kinds.integer_categorical(3, 2, "int" if output_mode == "dict" else "one_hot"),
        "user": "integer_hashed",
        "size": "float_normalized",
        "rate": kinds.float_rescaled(0.5, 1),
        "plain": "float",
    }
    return kinds(features, output_mode, [("town", "age"), kinds.cross(("rooms", "street"), 3)], 7, 6)


def columns_of(values):
    ids = np.abs(values * 3).astype("int32")
    words = np.array([f"word {n}" for n in ids.ravel()]).reshape(ids.shape)
    columns = [*words.T[:2], *ids.T[1:], *values.T, values[:, 0]]
    return dict(zip("town street rooms user age size rate plain".split(), columns, strict=True))


def _feature_spaces(k, values):
    for mode in ("concat", "dict"):
        space, columns = feature_space(k, mode), columns_of(values[-9:] * 1.5)
        space.adapt(columns_of(values[:150]))
        results = [space(columns), space({name: x[0].item() for name, x in columns.items()})]
        parts = results if mode == "concat" else [one[name] for one in results for name in sorted(one)]
        yield f"feature space {mode}", [np.asarray(x, "float32") for x in parts]


def graph_cases(k):
    """Those that run on a device."""
    L, ids = k.layers, np.array([[0, 1, 1], [3, 0, 7], [2, 2, 2]])
    for mode in MODES[1:4]:
        yield f"categories {mode}", L.CategoryEncoding(4, mode), [ids, ids[:, :1], np.stack([ids, ids[::-1], ids])]
    values = np.array([[-1.5, 0, 0.1], [1, 3.4, 0.099999], [1e30, -1e30, 1.0000001]], "float32")
    for mode in MODES[:4]:
        yield f"discretization {mode}", L.Discretization([0, 0.1, 1], output_mode=mode), [values, values[:, :1]]


def _reviews(count):
    generator = np.random.default_rng(1)
    words = "Good bad, film plot GREAT dull it was very not".split()
    texts = [" ".join(generator.choice(words, generator.integers(1, 6))) for _ in range(count)]
    return np.array(texts, object), np.array(["good" in text.lower() for text in texts], "float32")


def _chain(k, vectorizer, *layers, starts=True):
    x, y = _reviews(14)
    vectorizer.adapt(x[:9].tolist())
    first = [k.Input((1,), dtype="string")] * starts
    return k.Sequential([*first, vectorizer, *layers, k.layers.Dense(1)]), x[:, None] if starts else x, y


def _pooled(L):
    return L.Embedding(12, 3), L.GlobalAveragePooling1D()


def _table(k):
    L, (texts, y) = k.layers, _reviews(14)
    x = {
        "town": np.array([text.split()[0] for text in texts], object),
        "user": np.arange(14) % 4 + 2**40,
        "age": np.linspace(0, 2, 14, dtype="float32")[:, None],
        "review": texts,
    }
    inputs = {
        "town": k.Input((), dtype="string", name="town"),
        "user": k.Input((), dtype="int64", name="user"),
        "age": k.Input((1,), name="age"),
        "review": k.Input((), dtype="string", name="review"),
    }
    towns = L.StringLookup(vocabulary=["film", "it", "not"], num_oov_indices=2)(inputs["town"])
    users = L.IntegerLookup(vocabulary=[2**40 + 1, 2**40 + 2])(inputs["user"])
    town, user = (k.ops.expand_dims(inputs[name], -1) for name in ("town", "user"))
    parts = [
        L.Embedding(5, 2)(towns),
        L.Embedding(3, 2)(users),
        L.StringLookup(vocabulary=["was", "plot"], output_mode="multi_hot")(town),
        L.Hashing(4, output_mode="one_hot")(user),
        L.HashedCrossing(5, "one_hot")((towns, users)),
        L.HashedCrossing(6, "one_hot")((town, L.Discretization([0.5, 1.5])(inputs["age"]))),
        L.TextVectorization(vocabulary=["good", "bad"], output_mode="count")(inputs["review"]),
        inputs["age"],
    ]
    return k.Model(inputs, L.Dense(1)(L.concatenate([k.ops.cast(part, "float32") for part in parts]))), x, y


def _wrapped(k):
    L = k.layers
    inner = k.Sequential([k.Input((None,), dtype="int64"), *_pooled(L)])
    encoder, x, y = _chain(k, L.TextVectorization(output_sequence_length=3), inner)
    text = k.Input((1,), dtype="string")
    return k.Model(text, L.Dense(1)(encoder(text))), x, y


def _subclass(k):
    class Ranker(k.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.words = k.layers.StringLookup(vocabulary=["film", "it", "not"])
            self.embedding, self.head = k.layers.Embedding(4, 2), k.layers.Dense(1)

        def call(self, inputs):
            first, last = (self.embedding(self.words(inputs["words"][:, n])) for n in (0, 1))
            return self.head(first - 2 * last + inputs["age"])

    texts, y = _reviews(14)
    words = np.array([[text.split()[0], text.split()[-1]] for text in texts], object)
    return Ranker(), {"age": np.linspace(0, 2, 14, dtype="float32")[:, None], "words": words}, y


MODELS = {
    "fixed length": lambda k: _chain(k, k.layers.TextVectorization(output_sequence_length=4), *_pooled(k.layers)),
    "free length": lambda k: _chain(k, k.layers.TextVectorization(), *_pooled(k.layers)),
    "no input": lambda k: _chain(k, k.layers.TextVectorization(output_mode="tf_idf"), starts=False),
    "table": _table,
    "wrapped": _wrapped,
    "subclass": _subclass,
}


def trained(k, name, tensors=lambda x: x, **options):
    """Predictions, losses and weights, from the same first weights."""
    model, x, y = MODELS[name](k)
    x, generator = tensors(x), np.random.default_rng(2)
    model(x)
    model.set_weights([generator.normal(size=w.shape) * 0.3 for w in model.get_weights()])
    model.compile(k.optimizers.SGD(0.03, momentum=0.9), "mse", **options)
    before = [model(x), model.predict(x, batch_size=2, verbose=0)]
    history = model.fit(x, y, 2, 2, verbose=0, validation_split=0.25, shuffle=False).history
    return [*before, history["loss"], history["val_loss"], model.evaluate(x, y, 2, verbose=0), *model.get_weights()]


if __name__ == "__main__":
    import keras
    import tensorflow as tf

    def plain(results):
        return [np.asarray(x) if tf.is_tensor(x) else x for x in results]

    found = {name: plain(results) for name, results in layer_cases(keras)}
    found |= {name: plain(map(layer, inputs)) for name, layer, inputs in graph_cases(keras)}
    for name in MODELS:
        found[name] = plain(trained(keras, name, lambda x: tf.nest.map_structure(tf.constant, x), run_eagerly=True))
    with open(sys.argv[1], "wb") as file:
        pickle.dump(found, file)
