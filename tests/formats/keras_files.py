"""Makes Keras files for the tests, and alters them."""

import io
import json
import zipfile
from unittest import mock

import h5py
import numpy as np

from tests.helpers import normal

CONFIG, WEIGHTS = "config.json", "model.weights.h5"


def randomized(build):
    """`build(keras)` with random weights. Keras's own initializers would cost a compilation for each shape."""
    import keras

    def zeros(variable, initializer):
        variable._initialize(np.zeros(variable.shape, variable.dtype))

    with mock.patch.object(keras.Variable, "_initialize_with_initializer", zeros):
        model = build(keras)
    for index, weight in enumerate(model.weights):
        values = 0.4 * normal(*weight.shape, seed=index)
        weight.assign((0.5 + np.abs(values) if "variance" in weight.name else values).astype(weight.dtype))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return model


def saved(model, folder):
    model.save(folder / "m.keras")
    return folder / "m.keras"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return data.getvalue()


def with_config(members, change):
    """The members after `change` has edited the parsed config.json."""
    change(config := json.loads(members[CONFIG]))
    return members | {CONFIG: json.dumps(config).encode()}


def with_weights(members, change):
    """The members after `change` has edited the open HDF5 file."""
    with h5py.File(data := io.BytesIO(members[WEIGHTS]), "r+") as file:
        change(file)
    return members | {WEIGHTS: data.getvalue()}


def write_keras_2_0(path, weights, state, backend="tensorflow"):
    """A Conv1D, a LeakyReLU and a GRU under Adam, as standalone Keras wrote them."""
    start = {"class_name": "VarianceScaling", "config": {"distribution": "normal", "mode": "fan_avg", "seed": None}}
    first = {"batch_input_shape": [None, 5, 2], "dtype": "float32", "kernel_initializer": start}
    layers = [
        ("Conv1D", {"name": "block/conv", "filters": 3, "kernel_size": [2], **first}, weights[:2]),
        ("LeakyReLU", {"name": "leak", "alpha": 0.1}, []),
        (
            "GRU",
            {"name": "gru_1", "units": 2, "recurrent_activation": "hard_sigmoid", "implementation": 0},
            weights[2:],
        ),
    ]
    model = {"class_name": "Sequential", "config": [{"class_name": name, "config": x} for name, x, _ in layers]}
    optimizer = {"class_name": "Adam", "config": {"lr": 0.05, "decay": 0.5, "epsilon": None}}
    training = {"optimizer_config": optimizer, "loss": "mse", "metrics": [], "sample_weight_mode": None}

    def write(group, arrays):
        names = [f"{group.name.rpartition('/')[2]}/param_{number}:0" for number in range(len(arrays))]
        group.attrs["weight_names"] = np.array([name.encode() for name in names])
        group.update(zip(names, arrays, strict=True))

    with h5py.File(path, "w") as file:
        texts = {"model_config": json.dumps(model), "training_config": json.dumps(training)}
        file.attrs.update(
            {key: np.bytes_(x) for key, x in (texts | {"keras_version": "2.0.8", "backend": backend}).items()}
        )
        for number, (_, config, arrays) in enumerate(layers):
            write(file.create_group(f"model_weights/{config['name']}"), arrays)
            # In pieces, as a long list is.
            file["model_weights"].attrs[f"layer_names{number}"] = np.array([config["name"].encode()])
        write(file.create_group("optimizer_weights"), state)
