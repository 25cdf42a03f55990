"""What both ggnet and `tensorflow.keras` are asked. As a script, it writes the latter's answers."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 3, 4, 5)).astype("float32")
IMAGES = RANDOM.integers(256, size=(10, 6, 9, 3)).astype("float32")
IDS = np.array([2, 0, 1], "int32")
TEXTS = ["The cat, the DOG; the end.", "a dog\tand a cat", "", "Ünïcode and dog's", ["A", "list of", "words"]]

UNARY = (
    "abs all any argmax argmin batch_flatten cast_to_floatx cos cumprod cumsum elu exp expand_dims flatten "
    "hard_sigmoid l2_normalize max mean min ones_like prod relu round sigmoid sign sin softmax softplus softsign sqrt "
    "square std sum tanh transpose var zeros_like"
)
BINARY = "equal greater greater_equal less less_equal maximum minimum not_equal"
FUNCTIONS = {
    **{name: lambda K, x, y, name=name: getattr(K, name)(x) for name in UNARY.split()},
    **{name: lambda K, x, y, name=name: getattr(K, name)(x, y) for name in BINARY.split()},
    **{
        f"{name} along": lambda K, x, y, name=name: getattr(K, name)(x, 1, True)
        for name in ["max", "mean", "min", "prod", "std", "sum", "var"]
    },
    "arange": lambda K, x, y: x * K.arange(5, dtype="float32") + K.cast(K.arange(1, 10, 2), "float32"),
    "batch_dot": lambda K, x, y: K.batch_dot(x, K.permute_dimensions(y, (0, 2, 1))),
    "batch_dot axes": lambda K, x, y: K.batch_dot(x, y, axes=1),
    "batch_dot vectors": lambda K, x, y: K.batch_dot(x[:, 0], y[:, 1]),
    "batch_dot mixed": lambda K, x, y: K.batch_dot(x[:, 0], y, (1, 2)) + K.batch_dot(x, y[:, 0]),
    "bias_add": lambda K, x, y: K.bias_add(x, y[0, 0]),
    "binary": lambda K, x, y: K.binary_crossentropy(K.sigmoid(y), K.sigmoid(x)) + K.binary_crossentropy(y, x, True),
    "categorical": lambda K, x, y: K.categorical_crossentropy(K.softmax(y), K.softmax(x)),
    "clip": lambda K, x, y: K.clip(x, K.epsilon(), None) + K.clip(x, -1, 0.5),
    "concatenate": lambda K, x, y: K.concatenate([x, y]),
    "constant": lambda K, x, y: x * K.constant(2, shape=(4, 5)) + K.constant([1, 2, 3, 4], shape=(4, 1)),
    "dot": lambda K, x, y: K.dot(x, K.permute_dimensions(y, (0, 2, 1))),
    "gather": lambda K, x, y: K.gather(x, IDS),
    "l2_normalize along": lambda K, x, y: K.l2_normalize(x, -1),
    "mean of bools": lambda K, x, y: K.mean(K.greater(x, y)),
    "one_hot": lambda K, x, y: K.one_hot(IDS, 5) * x[:, 0],
    "pow": lambda K, x, y: K.pow(K.abs(x), 1.5) + K.log(K.abs(x)),
    "relu leaky": lambda K, x, y: K.relu(x, alpha=0.1, max_value=1.0, threshold=0.2),
    "repeat": lambda K, x, y: K.repeat(x[:, 0], 2),
    "repeat_elements": lambda K, x, y: K.repeat_elements(x, 2, 1),
    "reshape": lambda K, x, y: K.reshape(x, (K.shape(x)[0], K.int_shape(x)[2], -1)) * K.ndim(x),
    "reverse": lambda K, x, y: K.reverse(x, 1) + K.reverse(x, [0, 2]),
    "sparse": lambda K, x, y: K.sparse_categorical_crossentropy(IDS, x[:, 0], True),
    "stack": lambda K, x, y: K.squeeze(K.stack([K.stop_gradient(x) * x]), 0),
    "switch": lambda K, x, y: K.switch(K.greater(y[:, :, 0], 0.0), x, lambda: x * y),
    "tile": lambda K, x, y: K.tile(x, [1, 2, 1]),
}


def weighted_sum(K, result):
    count = int(np.prod(result.shape))
    return K.sum(K.flatten(K.cast(result, "float32")) * np.cos(np.arange(count, dtype="float32")))


def batches(source):
    return [source[index] for index in range(len(source))]


def tokenized(keras, **options):
    tokenizer = keras.preprocessing.text.Tokenizer(**options)
    tokenizer.fit_on_texts(TEXTS[:2])
    tokenizer.fit_on_texts(TEXTS[2:])
    asked = [*TEXTS, "an unknown dog"]
    return [
        list(tokenizer.word_index.items()),
        tokenizer.texts_to_sequences(asked),
        tokenizer.sequences_to_texts([[0, 1, 2, 9, 99]]),
        [tokenizer.texts_to_matrix(asked, mode) for mode in ("binary", "count", "freq", "tfidf")],
        {
            name: json.loads(value)
            for name, value in tokenizer.get_config().items()
            if name.startswith(("word", "index"))
        },
    ]


def windows(keras, **options):
    return batches(keras.preprocessing.sequence.TimeseriesGenerator(IMAGES[:, 0, 0], np.arange(10), 3, **options))


def transformed(keras, parameters, images=IMAGES, **options):
    return keras.preprocessing.image.ImageDataGenerator(**options).apply_transform(images[0].copy(), parameters)


def standardized(keras, images=IMAGES, **options):
    generator = keras.preprocessing.image.ImageDataGenerator(**options)
    generator.fit(images)
    return batches(generator.flow((images, IDS.repeat(4)[:10]), np.arange(10), 4, False, np.linspace(0, 1, 10)))


def from_files(keras, method, *arguments, **options):
    generator = keras.preprocessing.image.ImageDataGenerator(rescale=1 / 255, validation_split=0.4)
    flow = getattr(generator, method)(*arguments, target_size=(4, 5), batch_size=4, shuffle=False, **options)
    told = [getattr(flow, name, None) for name in ("class_indices", "classes", "filenames", "samples", "image_shape")]
    return [told, batches(flow), [next(flow) for _ in range(len(flow) + 1)]]


def from_frame(keras, folder, **options):
    names = [f"{'ab'[n % 2]}/{n}.png" for n in range(10)]
    columns = {"filename": names, "class": list("yxyzzxyxzy"), "two": list("pq") * 5, "size": np.arange(10.0)}
    frame = pd.DataFrame(columns | {"tags": [["u"], ["v", "u"]] * 5}, index=np.arange(10) // 2)
    return from_files(keras, "flow_from_dataframe", frame, folder, **options)


MOVES = {"theta": 25, "tx": 1.5, "ty": -1, "shear": 10, "zx": 0.8, "zy": 1.3, "flip_horizontal": True}
TINTS = {"channel_shift_intensity": 20.0, "brightness": 1.3, "flip_vertical": True}
FIRST = {"images": IMAGES.transpose(0, 3, 1, 2), "data_format": "channels_first"}
TOOLS = {
    "words": lambda k, _: tokenized(k),
    "few words": lambda k, _: tokenized(k, num_words=4),
    "other words": lambda k, _: tokenized(k, num_words=5, oov_token="<?>", filters="", lower=False),
    "letters": lambda k, _: tokenized(k, char_level=True),
    "analyzer": lambda k, _: tokenized(k, analyzer=str.split),
    "hashes": lambda k, _: k.preprocessing.text.hashing_trick(TEXTS[0], 50, "md5"),
    "windows": lambda k, _: windows(k, batch_size=3),
    "sparse windows": lambda k, _: windows(k, sampling_rate=2, stride=2, start_index=1, reverse=True, batch_size=2),
    **{f"move {name}": lambda k, _, name=name: transformed(k, {name: MOVES[name]}) for name in MOVES},
    **{
        f"fill {mode}": lambda k, _, mode=mode: transformed(k, MOVES, fill_mode=mode, cval=7)
        for mode in ("nearest", "constant", "reflect", "wrap")
    },
    "move channels first": lambda k, _: transformed(k, MOVES, **FIRST, interpolation_order=3),
    "tints": lambda k, _: transformed(k, TINTS),
    "tints beyond a byte": lambda k, _: transformed(k, TINTS, IMAGES * 2 - 100),
    "samplewise": lambda k, _: standardized(k, samplewise_std_normalization=True, preprocessing_function=np.sqrt),
    "featurewise": lambda k, _: standardized(k, featurewise_std_normalization=True, rescale=0.5, **FIRST),
    "whitening": lambda k, _: standardized(k, IMAGES[:, :1, :2], zca_whitening=True),
    **{
        f"folder {mode}": lambda k, folder, mode=mode: from_files(k, "flow_from_directory", folder, class_mode=mode)
        for mode in ("categorical", "binary", "sparse", "input", None)
    },
    **{
        f"folder {part}": lambda k, folder, part=part: from_files(
            k, "flow_from_directory", folder, subset=part, classes=["b", "a"], color_mode="grayscale"
        )
        for part in ("training", "validation")
    },
    "frame": lambda k, folder: from_frame(k, folder, weight_col="size", subset="training"),
    "frame classes": lambda k, folder: from_frame(k, folder, classes=["z", "x"], class_mode="sparse"),
    "frame binary": lambda k, folder: from_frame(k, folder, y_col="two", class_mode="binary"),
    "frame tags": lambda k, folder: from_frame(k, folder, y_col="tags"),
    "frame raw": lambda k, folder: from_frame(k, folder, y_col=["size", "size"], class_mode="raw"),
    "frame outputs": lambda k, folder: from_frame(k, folder, y_col=["size", "size"], class_mode="multi_output"),
}
RANGES = {
    "rotation_range": 20, "height_shift_range": 0.2, "width_shift_range": 3, "shear_range": 5, "zoom_range": 0.3,
    "horizontal_flip": True, "channel_shift_range": 9.0, "brightness_range": (0.5, 1.5),
}  # fmt: skip


def drawn(keras):
    generator = keras.preprocessing.image.ImageDataGenerator(**RANGES)
    return pd.DataFrame([generator.get_random_transform((10, 20, 3), seed) for seed in range(1000)]).to_dict("list")


if __name__ == "__main__":
    import tensorflow as tf

    def differentiated(function):
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = weighted_sum(tf.keras.backend, result := function(tf.keras.backend, x, tf.constant(Y)))
        return result.numpy(), tf.convert_to_tensor(tape.gradient(total, x, unconnected_gradients="zero")).numpy()

    folder = Path(sys.argv[1])
    for number, image in enumerate(IMAGES):
        (place := folder / "ab"[number % 2]).mkdir(exist_ok=True)
        tf.keras.utils.save_img(place / f"{number}.png", image)
    (tokenizer := tf.keras.preprocessing.text.Tokenizer(4, oov_token="?")).fit_on_texts(TEXTS)
    answers = {
        "functions": {name: differentiated(function) for name, function in FUNCTIONS.items()},
        "tools": {name: tool(tf.keras, str(folder)) for name, tool in TOOLS.items()},
        "drawn": drawn(tf.keras),
        "json": (tokenizer.to_json(), tokenizer.texts_to_matrix(TEXTS, "tfidf")),
    }
    (folder / "answers").write_bytes(pickle.dumps(answers))
