"""A script for the Python that has TensorFlow: writes files with Keras 2 and 3, and what they should give.

Its arguments are a folder and the names of ggnet's layers.
"""

import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.formats import keras_cases as cases
from tests.formats.keras_cases import TANGLED, X, Y

FOLDER, OURS = Path(sys.argv[1]), {*sys.argv[2:], "RandomHeight", "RandomWidth", "ThresholdedReLU"}
KERAS = {"2": tf_keras, "3": keras}
expected = {}


def randomized(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(getattr(weight, "dtype", "")):
            values = 0.4 * random.normal(size=weight.shape)
            weight.assign(0.5 + np.abs(values) if "variance" in weight.name else values)
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()
    return model


def predict(model, x):
    outputs = model(tf.nest.map_structure(tf.constant, x), training=False)
    return tf.nest.map_structure(lambda y: y.numpy(), outputs)


def save(model, name, kinds=("keras", "h5", "weights.h5", "old.h5")):
    """Keras 3 drops the optimizer from its compile settings when it writes an .h5 file, so that comes second."""
    for kind in kinds:
        if kind != "old.h5" or isinstance(model, tf_keras.Model):
            (model.save if kind in ("h5", "keras") else model.save_weights)(str(FOLDER / f"{name}.{kind}"))


def fit(model, x, y):
    model.run_eagerly = True
    return model.fit(x, y, 4, shuffle=False, verbose=0).history


def layers(version, K):
    for name, (group, kinds) in cases.GROUPS.items():
        chosen = [n for n, case in enumerate(group) if case[0] in OURS and hasattr(K.layers, case[0])]
        if chosen:
            model, owners = cases.side_by_side(K, [group[n] for n in chosen])
            model = randomized(model) if "weights.h5" in kinds else model
            save(model, f"{name}{version}", kinds)
            expected[f"{name}{version}"] = chosen, owners, predict(model, cases.data_for([group[n] for n in chosen]))
    classes = {name: x for name, x in vars(K.layers).items() if isinstance(x, type) and x.__name__ == name}
    expected[f"names{version}"] = set(classes)


def training(version, K):
    model = randomized(cases.tangled(K))
    fit(model, *TANGLED)
    save(model, f"tangled{version}")
    (FOLDER / f"tangled{version}.json").write_text(model.to_json())
    predictions, logs = predict(model, TANGLED[0]), fit(model, *TANGLED)
    expected[f"tangled{version}"] = predictions, logs, predict(model, TANGLED[0])


def optimizers():
    new, old = tf_keras.optimizers, tf_keras.optimizers.legacy
    decay = new.schedules.ExponentialDecay(0.05, 2, 0.7)
    made = {name: getattr(new, name)(0.05) for name in "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax Lion".split()}
    made |= {f"old{name}": getattr(old, name)(0.05) for name in "SGD Adam Adagrad Adadelta Adamax".split()}
    made |= {
        "Nadam": new.Nadam(0.05),
        "amsgrad": new.Adam(decay, beta_2=0.5, amsgrad=True, clipnorm=0.3),
        "centered": new.RMSprop(0.02, momentum=0.5, centered=True),
        "oldamsgrad": old.Adam(decay, beta_2=0.5, amsgrad=True),
        # It adds epsilon outside the root.
        "oldRMSprop": old.RMSprop(0.05, epsilon=1e-20),
        "oldcentered": old.RMSprop(0.02, momentum=0.5, centered=True),
        "olddecay": old.SGD(0.1, 0.8, True, decay=0.3),
    }
    expected["optimizers"] = {}
    for name, optimizer in made.items():
        model = randomized(cases.small(tf_keras))
        model.compile(optimizer, "mse")
        fit(model, X, Y)
        save(model, name, ["h5"] if name.startswith("old") else ["keras", "h5"])
        fit(model, X, Y)
        expected["optimizers"][name] = model.get_weights()


def own_parts(version, K):
    for name, model in {"parts": cases.with_own_parts(K), "subclass": cases.own_classes(K)["Net"](4)}.items():
        model(X)
        save(randomized(model), f"{name}{version}", ["keras", "weights.h5", "old.h5", *["h5"] * (name == "parts")])
        expected[f"{name}{version}"] = predict(model, X)
    model = randomized(cases.small(K, dtype=K.mixed_precision.Policy("mixed_float16")))
    save(model, f"mixed{version}", ["keras", "h5"])
    expected[f"mixed{version}"] = model.get_weights()


def tensorflow_ops():
    x = tf_keras.Input((4, 6))
    other, positive = x[:, ::-1], tf.abs(x) + 0.5
    plain = tf.exp, tf.tanh, tf.sigmoid, tf.square, tf.negative, tf.identity, tf.stop_gradient, tf.sin, tf.zeros_like
    plain += tf.nn.relu, tf.nn.relu6, tf.nn.softmax, tf.nn.gelu, tf.nn.silu, tf.nn.leaky_relu, tf.nn.softplus
    reductions = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.math.reduce_std, tf.argmax
    outputs = [
        *(function(x) for function in plain),
        *(function(positive) for function in (tf.sqrt, tf.math.log, tf.math.rsqrt)),
        *(function(x, other) for function in (tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum)),
        *(function(x, axis=1) for function in reductions),
        x + other, 1 - x, x * 2, 3 / positive, x / positive, x**2, -x, x - np.arange(6, dtype="f4"),
        np.arange(6, dtype="f4") * x, x[:, 0], x[:, None, 1:3], x[:, -1, ::2], tf.nn.bias_add(x, [0.5] * 6),
        tf.reduce_mean(x, [1, 2], keepdims=True), tf.concat([x, other], -1), tf.stack([x, other], 2),
        tf.reshape(x, (-1, 2, 12)), tf.squeeze(tf.expand_dims(x, 2), 2), tf.transpose(x, [0, 2, 1]),
        tf.split(x, 3, -1)[2], tf.split(x, [1, 2, -1], 2)[1], tf.unstack(x, axis=1)[3], tf.tile(x, [1, 2, 1]),
        tf.matmul(x, other, transpose_b=True), tf.clip_by_value(x, -0.5, 1), tf.cast(x > 0, tf.float32),
        tf.where(x < other, x, 2 * other), tf.pad(x, [[0, 0], [1, 2], [0, 1]]), tf.math.l2_normalize(x, -1),
        tf.gather(x, [2, 0], axis=1), tf.nn.softmax(x, axis=1), tf.reverse(x, [1]), tf.nn.leaky_relu(x, 0.1),
        tf_keras.activations.relu(x), tf_keras.backend.mean(x, 1),
    ]  # fmt: skip
    save(model := tf_keras.Model(x, outputs), "ops", ["keras", "h5"])
    expected["ops"] = (data := np.random.default_rng(0).normal(size=(3, 4, 6)).astype("f4")), predict(model, data)


def cudnn():
    """These layers run only on a GPU, but Keras converts their weights for its other ones."""

    def draw(lstm, gru):
        both = tf_keras.layers.Bidirectional(gru(3, return_sequences=True))
        return tf_keras.Sequential([tf_keras.Input((4, 2)), both, lstm(2)])

    from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm

    save(randomized(draw(cudnn_lstm.CuDNNLSTM, cudnn_gru.CuDNNGRU)), "cudnn", ["h5"])
    (plain := draw(tf_keras.layers.LSTM, tf_keras.layers.GRU)).load_weights(FOLDER / "cudnn.h5")
    expected["cudnn"] = (x := X.reshape(4, 4, 2)), predict(plain, x)


def graph_nodes():
    """As TensorFlow 2.0 to 2.3 wrote ops."""
    from tf_keras.src.engine.base_layer import TensorFlowOpLayer

    def node(op, inputs, constants=(), **attributes):
        names = list(map(str, range(len(inputs) + len(constants))))
        described = {"name": op, "op": op, "input": names, "attr": {"T": {"type": "DT_FLOAT"}} | attributes}
        return TensorFlowOpLayer(described, op, dict(constants))(inputs)

    x, index = tf_keras.Input((4, 2)), {"type": "DT_INT32"}
    masks = {f"{name}_mask": {"i": bits} for name, bits in {"begin": 1, "end": 3, "shrink_axis": 4}.items()}
    outputs = [
        h := node("Tanh", [x]),
        node("AddV2", [x, h]),
        node("Sub", [x], {0: [1.0, 2.0]}),
        node("Mean", [x], {1: 1}, keep_dims={"b": True}, Tidx=index),
        node("ConcatV2", [x, h], {2: -1}, N={"i": 2}, Tidx=index),
        node("Pack", [x, h], N={"i": 2}, axis={"i": 1}),
        node("Reshape", [x], {1: [-1, 8]}, Tshape=index),
        node("StridedSlice", [x], {1: [0, 1, 1], 2: [0, 0, 2], 3: [1, 2, 1]}, Index=index, **masks),
    ]
    save(model := tf_keras.Model(x, outputs), "nodes", ["h5"])
    expected["nodes"] = (x := X.reshape(4, 4, 2)), predict(model, x)


def masks():
    """Keras 3 has other rules for each of these."""
    L, ids, x = tf_keras.layers, tf_keras.Input((5,)), tf_keras.Input((4,))
    words, backwards = (L.Embedding(7, 4, mask_zero=True)(one) for one in (ids, ids[:, ::-1]))
    steps = L.RepeatVector(5)(x)
    merged = [merge([words, other]) for merge in (L.add, L.multiply, L.concatenate) for other in (backwards, steps)]
    outputs = [*map(L.GlobalAveragePooling1D(), merged), L.GRU(4)(words, initial_state=x)]
    model = randomized(tf_keras.Model([ids, x], [*outputs, L.BatchNormalization()(x, training=True)]))
    save(model, "masks", ["h5"])
    expected["masks"] = (data := [np.array([[1, 2, 3, 0, 0], [4, 5, 6, 1, 0]] * 4), X]), predict(model, data)


def applications():
    from tf_keras.src.applications import convnext, inception_resnet_v2

    x = tf_keras.Input((2, 2, 4))
    h = convnext.ConvNeXtBlock(4, drop_path_rate=0.5, name="block")(x)
    save(model := randomized(tf_keras.Model(x, inception_resnet_v2.CustomScaleLayer(0.2)([x, h]))), "applications")
    expected["applications"] = (x := X.reshape(2, 2, 2, 4)), predict(model, x)


def features():
    """A Sequential that gets its input from `adapt`."""
    (norm := tf_keras.layers.Normalization()).adapt(Y)
    save(model := tf_keras.Sequential([norm, tf_keras.layers.Dense(2)]), "features", ["keras", "h5"])
    expected["features"] = X, predict(model, X)


# Some layers of Keras 2 use `tf.keras`.
tf.compat.v2.keras = tf_keras
warnings.simplefilter("ignore")
tempfile.tempdir = str(FOLDER)
for item in KERAS.items():
    for write in layers, training, own_parts:
        write(*item)
for write in optimizers, tensorflow_ops, cudnn, graph_nodes, masks, applications, features:
    write()
(FOLDER / "expected.pickle").write_bytes(pickle.dumps(expected))
