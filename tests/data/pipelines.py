"""Pipelines that are written once for `tf.data` and for ggnet. As a script, it records what TensorFlow gives."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import wavfile

X, Y = np.arange(46, dtype=np.float32).reshape(23, 2), np.arange(23) % 3
INTERPOLATIONS = "bilinear nearest bicubic area lanczos3 lanczos5 gaussian mitchellcubic".split()


def make_folders(root):
    random = np.random.default_rng(0)
    names = [
        "b/10.png",
        "b/2.PNG",
        "b/deep/1.png",
        "a/z.png",
        "a/é.png",
        "a/.hidden.png",
        "C/1.bmp",
        "C/2.gif",
        "C/3.png",
    ]
    for name, mode in zip(names, ["RGB", "RGBA", "L", "P", "LA", "1", "RGB", "P", "I;16"], strict=True):
        (path := Path(root, "images", name)).parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(*random.integers(5, 15, 2), 4), dtype=np.uint8)
        deep, image = pixels[..., :2].copy().view(np.uint16)[..., 0], Image.fromarray(pixels)
        (
            Image.fromarray(deep) if mode == "I;16" else (image if "A" in mode else image.convert("RGB")).convert(mode)
        ).save(path)
    Path(root, "images/a/notes.db").write_bytes(b"")
    Path(root, "images/.cache").mkdir()
    for number in range(11):
        for kind in ("texts", "sounds"):
            Path(root, kind, "xy"[number % 2]).mkdir(parents=True, exist_ok=True)
        Path(root, "texts", "xy"[number % 2], f"{number}.txt").write_bytes(f"né {number}\r\n".encode() * number)
        samples = random.integers(-(2**15), 2**15, (5 + number, 2), np.int16)
        wavfile.write(Path(root, "sounds", "xy"[number % 2], f"{number}.wav"), 8000, samples)


def cases(Dataset, utils):
    """Functions that give a dataset or several. They run in the folder of `make_folders`."""

    def rows():
        return Dataset.from_tensor_slices((X, Y))

    def images(directory="images", **arguments):
        defaults = {"image_size": (8, 6), "batch_size": 4, "shuffle": False}
        return lambda: utils.image_dataset_from_directory(directory, **defaults | arguments)

    def windows(*arguments, **named):
        return lambda: utils.timeseries_dataset_from_array(*arguments, **named)

    return {
        "rows": rows,
        "python values": lambda: Dataset.from_tensor_slices(
            {"a": [1, 2], "b": ([0.5, 1], ["é", "x"]), "c": [True, False]}
        ),
        "batches": lambda: (rows().batch(5), rows().batch(5, True), rows().skip(1).batch(5).unbatch()),
        "cuts": lambda: (rows().take(3), rows().take(99), rows().take(-1), rows().skip(20), rows().repeat().take(30)),
        "repeat": lambda: (rows().repeat(2).batch(10), rows().batch(10).repeat(2)),
        "map": lambda: rows().map(lambda x, y: [{"x": x * 2}, (y, x[0], 1.5)], 2).cache().prefetch(-1).batch(4),
        "filter": lambda: rows().filter(lambda x, y: y == 1).concatenate(rows().take(2)),
        "zip": lambda: (
            Dataset.zip((rows(), Dataset.range(2, 9))),
            Dataset.zip(rows(), Dataset.from_tensors(3).repeat()),
        ),
        "rebatch": lambda: (rows().batch(5).rebatch(7), rows().batch(5).rebatch(3, drop_remainder=True)),
        "enumerate": lambda: rows().enumerate(5),
        "window": lambda: [
            rows().window(*sizes, drop).flat_map(lambda x, y: Dataset.zip((x.batch(99), y.batch(99))))
            for sizes in [(4, None, 1), (4, 1, 1), (3, 2, 3), (2, 7, 2), (30, 9, 1)]
            for drop in (False, True)
        ],
        "window lengths": lambda: [
            Dataset.range(23).window(3, 4, 2, drop).map(lambda window: window.cardinality()) for drop in (False, True)
        ],
        "interleave": lambda: [
            Dataset.range(9).interleave(lambda n: Dataset.from_tensors(n).repeat(n * 3 % 5), cycle, block)
            for cycle in (1, 3, 20)
            for block in (None, 2)
        ],
        "strings": lambda: Dataset.from_tensor_slices(["a", "bé", "c\0"]).skip(0).batch(2),
        "padding": lambda: Dataset.from_tensor_slices((X, Y)).padded_batch(4, ([3], []), (-1.0, np.int64(0))),
        "split": lambda: utils.split_dataset((X, Y), 0.7, shuffle=True, seed=3),
        "split batches": lambda: (*utils.split_dataset(rows().batch(4), 5, 0.3), *utils.split_dataset(X, right_size=2)),
        "windows": windows(X, Y[3:], 3, batch_size=6),
        "strided windows": windows(X, Y, 3, 2, 3, None, start_index=2, end_index=21),
        "windows of a list": windows(list(range(9)), None, 4),
        **{f"images {name}": images(interpolation=name) for name in INTERPOLATIONS},
        "images cropped": images(crop_to_aspect_ratio=True, label_mode="categorical", data_format="channels_first"),
        "images padded": images(pad_to_aspect_ratio=True, class_names=["b", "a"], label_mode="binary"),
        # TensorFlow gives a one-bit image an alpha of 1, so "a" is left out.
        "images rgba": images(color_mode="rgba", class_names=["b"], batch_size=None),
        "images grey": images(color_mode="grayscale", class_names=["b", "a"], image_size=7),
        "images unlabelled": images(labels=None),
        "images labelled": images(labels=[5, 4, 3, 2, 1, 0, 0, 0, 0], validation_split=0.4, subset="training"),
        "images shuffled": images(shuffle=True, seed=7, validation_split=0.4, subset="both", batch_size=None),
        "texts": lambda: utils.text_dataset_from_directory("texts", batch_size=4, max_length=9, shuffle=False),
        "texts shuffled": lambda: utils.text_dataset_from_directory(
            "texts", batch_size=None, seed=1, validation_split=0.3, subset="both"
        ),
        "sounds": lambda: [
            utils.audio_dataset_from_directory("sounds", batch_size=4, shuffle=False, output_sequence_length=length)
            for length in (None, 9)
        ],
    }


def record(made):
    """For each dataset: its elements, length, classes and files."""
    return [
        (
            list(x.as_numpy_iterator()),
            int(x.cardinality()),
            getattr(x, "class_names", None),
            getattr(x, "file_paths", None),
        )
        for x in (made if isinstance(made, list | tuple) else [made])
    ]


def trained(dataset):
    """The statistics, losses and predictions that ggnet gets from a dataset of rows."""
    import ggnet as gg

    gg.utils.set_random_seed(0)
    scaling = gg.layers.Normalization()
    scaling.adapt(dataset)
    model = gg.Sequential([gg.Input((2,)), scaling, gg.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    batches = dataset.batch(5).prefetch(2)
    history = model.fit(batches.repeat(), steps_per_epoch=3, epochs=2, validation_data=batches, verbose=0).history
    return [
        *history["val_loss"],
        model.evaluate(batches.filter(lambda *_: True), verbose=0),
        model.predict(batches, verbose=0),
    ]


def doubled(dataset):
    """What a layer of ggnet says in TensorFlow's `map`, and what it gives if that advice is followed."""
    import ggnet as gg

    layer, message = gg.layers.Rescaling(2.0), ""
    try:
        dataset.map(layer)
    except Exception as error:
        message = str(error)
    return message, list(gg.utils.Dataset.from_generator(dataset.as_numpy_iterator).map(layer).as_numpy_iterator())


if __name__ == "__main__":
    import keras
    import tensorflow as tf

    os.chdir(sys.argv[1])
    results = {name: record(make()) for name, make in cases(tf.data.Dataset, keras.utils).items()}
    results["trained"] = trained(tf.data.Dataset.from_tensor_slices((X, Y)))
    results["doubled"] = doubled(tf.data.Dataset.from_tensors(X))
    Path("expected.pickle").write_bytes(pickle.dumps(results))
