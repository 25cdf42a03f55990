"""Makes Keras files for the tests, and alters them."""

import io
import json
import zipfile
from unittest import mock

import h5py
import keras
import numpy as np

from tests.helpers import normal

CONFIG, WEIGHTS = "config.json", "model.weights.h5"


def randomized(build):
    """`build(keras)` with random weights. Keras's own initializers would cost a compilation for each shape."""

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
