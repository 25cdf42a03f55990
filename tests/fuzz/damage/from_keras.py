"""Has Keras write the originals. As a script it needs TensorFlow: python -m tests.fuzz.damage.from_keras FOLDER"""

import json
import os
import sys
from pathlib import Path

import numpy as np

ROWS = np.linspace(-1, 1, 20, dtype="f4").reshape(2, 5, 2)


def _functional(K):
    L = K.layers
    x, shared = K.Input(ROWS.shape[1:], name="x"), L.Dense(2, "relu", kernel_regularizer="l2")
    tower = K.Sequential([L.Conv1D(2, 3), L.BatchNormalization(), L.GlobalMaxPooling1D(), shared])
    both = L.concatenate([shared(x[:, 0] * 2), K.ops.split(K.ops.tile(tower(x), (1, 2)), 2, 1)[1]])
    model = K.Model(x, {"a": both, "b": K.ops.mean(both, axis=1, keepdims=True)})
    optimizer = K.optimizers.SGD(K.optimizers.schedules.CosineDecay(0.1, 10))
    model.compile(optimizer, {"a": K.losses.Huber(), "b": "mse"}, metrics={"a": ["mae", K.metrics.R2Score()]})
    return model


def _reading(K):
    L = K.layers
    x = K.Input(ROWS.shape[1:], name="x")
    words = L.Embedding(3, 2, mask_zero=True)(K.ops.cast(x[..., 0] + 1, "int32"))
    return K.Model(x, L.Bidirectional(L.LSTM(1))(L.MultiHeadAttention(1, 2)(words, L.TimeDistributed(L.Dense(2))(x))))


def sequential(K):
    """Weights go into ggnet's twin of it."""
    L = K.layers
    model = K.Sequential([K.Input(ROWS.shape[1:]), L.Conv1D(2, 2), L.Dropout(0.1), L.Flatten(), L.Dense(2)])
    model.compile(K.optimizers.SGD(0.1, 0.9), "mse")
    return model


def _without_dates(path):
    """So that a seed means the same file in each run."""
    from tests.formats.keras_files import members_of, zipped

    members = members_of(path)
    metadata = json.loads(members["metadata.json"]) | {"date_saved": "2000-01-01@00:00:00"}
    path.write_bytes(zipped(members | {"metadata.json": json.dumps(metadata)}))


def write(folder):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    from tests.formats.keras_files import randomized, write_keras_2_0
    from tests.helpers import normal

    keras.utils.clear_session()  # the same names, whatever ran before
    models = {build.__name__.strip("_"): randomized(build) for build in (_functional, _reading, sequential)}
    (plain := models["sequential"]).optimizer.build(plain.trainable_variables)
    plain.save(folder / "unzipped", zipped=False)
    plain.save_weights(folder / "3.weights.h5")
    (folder / "shards").mkdir()
    plain.save_weights(folder / "shards/m.weights.json", max_shard_size=8e-8)
    for name, model in models.items():
        model.save(folder / f"{name}.keras")
        _without_dates(folder / f"{name}.keras")
    models["functional"].save(folder / "3.h5")
    weights = [normal(*shape, seed=n) for n, shape in enumerate([(2, 2, 3), (3,), (3, 6), (2, 6), (6,)])]
    write_keras_2_0(folder / "2.0.h5", weights, [np.array(1), *weights, *map(np.abs, weights)])


def _write_with_tensorflow(folder):
    import keras
    import tensorflow as tf
    import tf_keras as K

    K.utils.set_random_seed(0)
    x, L = K.Input(ROWS.shape[1:]), K.layers
    parts = tf.split(tf.pad(1 - x[:, ::2], [[0, 0], [1, 1], [0, 0]]), [1, -1], 2)
    y = tf.reduce_mean(tf.concat([tf.tile(parts[0], [1, 1, 2]), tf.reshape(x, [-1, 5, 2])], -1), 1)
    model = K.Model(x, K.Sequential([L.BatchNormalization(), L.Dense(2, name="head")])(y))
    model.compile("sgd", K.losses.Huber(), metrics=["mae"], run_eagerly=True)
    model.fit(ROWS, ROWS[:, 0], verbose=0)
    model.save(folder / "2.h5")
    (plain := sequential(K)).save(folder / "2.keras")
    plain.save_weights(folder / "2.listed.h5")

    keras.utils.set_random_seed(0)
    (words := keras.layers.TextVectorization(output_mode="tf_idf")).adapt(["the cat sat", "a cat"])
    keras.Sequential([keras.Input((1,), dtype="string"), words, keras.layers.Dense(2)]).save(folder / "text.keras")


if __name__ == "__main__":
    _write_with_tensorflow(Path(sys.argv[1]))
