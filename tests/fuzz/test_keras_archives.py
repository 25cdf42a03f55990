"""Mutated Keras files give a model or a ggnet error. GGNET_FUZZ multiplies the rounds."""

import copy
import functools
import json
import os
import random
from collections import Counter

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet.base.tree import leaves
from ggnet.formats.keras import hdf5
from tests.formats.keras_files import CONFIG, WEIGHTS, members_of, randomized, saved, write_keras_2_0, zipped

MULTIPLIER = float(os.environ.get("GGNET_FUZZ", "1"))
ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 1000, 2**24, 2**31, 10**30, -(10**30), 0.5, -0.5, 1e308, float("nan"), "", "x",
    "a/b", "same", "relu", "int32", "Dense", "Functional", "Sequential", "function", "__numpy__", "\ud800", [], {}, [0],
    [None], [2, 2], [-1, -1], [[1, 2], [3]], [10**6] * 3, {"class_name": "__lambda__", "config": {}},
]  # fmt: skip

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def functional(K):
    L = K.layers
    ids, image = K.Input((5,), dtype="int32", name="ids"), K.Input((6, 6, 2), name="image")
    shared = L.Dense(4, "relu", kernel_regularizer="l2")
    words = L.Embedding(7, 4, mask_zero=True)(ids)
    text = L.Bidirectional(L.LSTM(2))(L.MultiHeadAttention(2, 2)(words, L.TimeDistributed(L.Dense(4))(words)))
    pixels = L.AveragePooling2D(2, padding="same")(L.UpSampling2D(interpolation="bilinear")(image[:, ::2] * 2))
    tower = K.Sequential([L.Conv2D(4, 3), L.BatchNormalization(), L.GlobalMaxPooling2D(), shared])
    both = L.concatenate([shared(text), K.ops.split(K.ops.tile(tower(pixels), (1, 2)), 2, 1)[1]])
    model = K.Model([ids, image], {"a": L.Dense(3)(both), "b": K.ops.mean(both, axis=1, keepdims=True)})
    optimizer = K.optimizers.Adam(K.optimizers.schedules.CosineDecay(0.1, 10))
    model.compile(optimizer, {"a": K.losses.Huber(), "b": "mse"}, metrics={"a": ["mae", K.metrics.R2Score()]})
    return model


def sequential(K):
    L = K.layers
    model = K.Sequential([K.Input((6, 2)), L.Normalization(), L.Conv1D(2, 2), L.Dropout(0.1), L.GRU(2), L.Dense(2)])
    model.compile("rmsprop", "mse")
    return model


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    keras.utils.clear_session()  # the same names, and so the same bytes, whatever ran before
    models = [randomized(build) for build in (functional, sequential)]
    for model in models:
        model.optimizer.build(model.trainable_variables)
    return [members_of(saved(model, tmp_path_factory.mktemp("fuzz"))) for model in models]


def places(tree):
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(branch)


def mutated_json(text, chance):
    config = json.loads(text)
    for _ in range(chance.choice([1, 1, 2, 3])):
        (parent, key), (other, other_key) = chance.sample(list(places(config)), 2)
        kind = chance.random()
        if kind < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if kind < 0.35 else chance.choice(ODD_VALUES))
    return json.dumps(config)


def mutated_config(members, chance):
    return zipped(members | {CONFIG: mutated_json(members[CONFIG], chance).encode()})


def mutated_bytes(data, chance, offsets):
    data = bytearray(data)
    for _ in range(chance.choice([1, 2, 4, 8])):
        at = min(chance.choice(offsets) + chance.randrange(4), len(data) - 1)
        data[at] = chance.choice([0, 255, chance.randrange(256), data[at] ^ 1 << chance.randrange(8)])
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


def mutated_zip(members, chance):
    data = zipped(members, chance.choice([0, 8]))
    # A checksum catches all changes to the contents alike, so aim at the headers.
    starts = [at for at in range(len(data)) if data.startswith(b"PK", at)]
    return mutated_bytes(data, chance, [start + at for start in starts for at in range(60)])


def mutated_hdf5(members, chance):
    """In an archive with a right checksum. Most of an HDF5 file is zeros that nothing reads."""
    data = members[WEIGHTS]
    return zipped(members | {WEIGHTS: mutated_bytes(data, chance, np.flatnonzero(np.frombuffer(data, np.uint8)))})


def outcome(path):
    try:
        model = gg.load_model(path, backend="cpu")
        if model.built and all(np.prod([n or 1 for n in x.shape]) < 1e5 for x in model.inputs):
            model.predict([np.ones([n or 3 for n in x.shape]) for x in model.inputs])
            model.save(path.with_suffix(".gguf"))
        return "model"
    except gg.GgnetError:
        return "error"


@pytest.mark.parametrize(("mutate", "rounds"), [(mutated_config, 150), (mutated_zip, 100), (mutated_hdf5, 12)])
def test_a_mutated_archive_gives_a_model_or_an_error(archives, mutate, rounds, tmp_path, monkeypatch):
    # The same bytes give the same arrays, and need no new process each time.
    monkeypatch.setattr(hdf5, "_run_worker", functools.lru_cache(2)(hdf5._run_worker))
    path, outcomes = tmp_path / "m.keras", Counter()
    for seed in range(round(rounds * MULTIPLIER)):
        path.write_bytes(mutate(archives[seed % 2], random.Random(seed)))
        try:
            outcomes[outcome(path)] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}; the file is {path}.")
            raise
    print(dict(outcomes))
    assert outcomes["error"]
    for members in archives:
        path.write_bytes(zipped(members))
        assert outcome(path) == "model"


@pytest.fixture(scope="module")
def h5_files(tensorflow, tmp_path_factory):
    """From Keras 2.0, Keras 3, and `tf_keras`."""
    folder, model = tmp_path_factory.mktemp("h5"), randomized(functional)
    model.optimizer.build(model.trainable_variables)
    model.save(folder / "3.h5")
    weights = [np.ones(shape, "f4") for shape in [(2, 2, 3), (3,), (3, 6), (2, 6), (6,)]]
    write_keras_2_0(folder / "2.0.h5", weights, [np.array(1), *weights, *weights])
    code = f"""if True:
        import tensorflow as tf, tf_keras as K
        from tests.formats.keras_cases import TANGLED, tangled
        (model := tangled(K)).run_eagerly = True
        model.fit(*TANGLED)
        model.save({str(folder / "2.h5")!r})
        x = K.Input((4, 6))
        parts = tf.split(tf.pad(1 - x[:, ::2], [[0, 0], [1, 1], [0, 0]]), [2, -1], 2)
        y = tf.reduce_mean(tf.concat([tf.tile(parts[0], [1, 1, 2]), tf.reshape(x, [-1, 4, 6])], -1), 1)
        K.Model(x, y).save({str(folder / "ops.h5")!r})
    """
    tensorflow("-c", code)
    return [path.read_bytes() for path in sorted(folder.iterdir())]


def test_a_mutated_description_in_an_h5_file_gives_a_model_or_an_error(h5_files, tmp_path, monkeypatch):
    # The child process is the same for each kind of file, so what it gives is mutated instead.
    contents, outcomes = [hdf5.read(data, "m.h5") for data in h5_files], Counter()
    (path := tmp_path / "m.h5").write_bytes(h5_files[0])
    for seed in range(-len(contents), round(240 * MULTIPLIER)):
        stored, chance = contents[seed % len(contents)], random.Random(seed)
        if seed >= 0 and chance.random() < 0.1:
            lists = json.loads(mutated_json(json.dumps(stored.lists), chance))
            stored = stored._replace(lists={key: list(map(str, leaves(x))) for key, x in lists.items()})
        elif seed >= 0:
            name = chance.choice([key for key in stored.texts if key.endswith("config")])
            stored = stored._replace(texts=stored.texts | {name: mutated_json(stored.texts[name], chance)})
        monkeypatch.setattr(hdf5, "read", lambda *_, stored=stored: stored)
        try:
            outcomes[seed >= 0, outcome(path)] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}.")
            raise
    assert outcomes[True, "error"]
    assert not outcomes[False, "error"]


def test_mutated_bytes_of_an_h5_file_give_a_model_or_an_error(h5_files, tmp_path):
    outcomes = Counter()
    for seed in range(round(12 * MULTIPLIER)):
        data = h5_files[seed % len(h5_files)]
        offsets = np.flatnonzero(np.frombuffer(data, np.uint8))
        (tmp_path / "m.h5").write_bytes(mutated_bytes(data, random.Random(seed), offsets))
        outcomes[outcome(tmp_path / "m.h5")] += 1
    assert outcomes["error"]
