"""The weights of an .h5 file: for each of the model's own layers, one list of all the weights inside it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggnet.errors import FileFormatError, ShapeError
from ggnet.formats.keras import hdf5, nodes
from ggnet.formats.keras.weights import Layout, Matches
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.layers import GRU, LSTM, Layer
from ggnet.layers.structure import own_weights, title_of, walk
from ggnet.networks.network import Network

_OWN = "top_level_model_weights"


class _Stored(NamedTuple):
    key: str
    array: Array | None


def _root(stored: hdf5.Contents) -> str | None:
    return next((root for root in ("model_weights/", "") if f"{root}layer_names" in stored.lists), None)


def has_this_layout(stored: hdf5.Contents) -> bool:
    return _root(stored) is not None


def _group(stored: hdf5.Contents, path: str) -> list[_Stored]:
    keys = [f"{path}/{name}".replace("\\", "/") for name in stored.lists.get(f"{path}/weight_names", ())]
    if missing := [key for key in keys if key not in stored.arrays]:
        raise FileFormatError(f"The file lists the weight {missing[0]!r:.200}, but lacks it.")
    return [_Stored(key, stored.arrays[key]) for key in keys]


def _layers(stored: hdf5.Contents) -> dict[str, list[_Stored]]:
    def is_generator(x: Array | None) -> bool:
        """Keras 2.3 to 2.8 list the state of a random layer's generator."""
        return x is not None and x.dtype.kind in "iu" and x.ndim == 1

    root = _root(stored)
    groups = {
        name: _group(stored, f"{root}{name}") for name in dict.fromkeys([*stored.lists[f"{root}layer_names"], _OWN])
    }
    groups = {name: [x for x in group if not is_generator(x.array)] for name, group in groups.items()}
    return {nodes.safe_name(name): group for name, group in groups.items() if group}


def optimizer_state(stored: hdf5.Contents) -> list[Array]:
    return [x.array for x in _group(stored, "optimizer_weights") if x.array is not None]


def width_of(stored: hdf5.Contents, name: str) -> int | None:
    """The size of the first weight of the layer of this name."""
    group = _layers(stored).get(name) if has_this_layout(stored) else None
    return None if not group or group[0].array is None else group[0].array.size


def _in_order(weights: list[Variable], group: list[_Stored], is_plain: bool) -> list[Variable]:
    """Trainable weights come first. If other layers were frozen when the file was written, shapes and names tell."""

    def misfits(order: list[Variable]) -> tuple[int, int]:
        pairs = list(zip(order, group, strict=True))
        names = sum(weight.name != x.key.rpartition("/")[2].partition(":")[0] for weight, x in pairs)
        return sum(weight.shape != np.shape(x.array) for weight, x in pairs), names  # type: ignore[arg-type]

    marks: list[Callable[[Variable], bool]] = [lambda x: not x.trainable, lambda x: not x.learned]
    return min([*[weights] * is_plain, *(sorted(weights, key=mark) for mark in marks), weights], key=misfits)


def _from_cudnn(layer: Layer, kernel: Array, recurrent: Array, bias: Array) -> list[Array]:
    """cuDNN keeps each gate's matrix transposed, and has two biases."""
    gates = 4 if isinstance(layer, LSTM) else 3
    kernel = np.hstack([x.T.reshape(x.shape, order="F") for x in np.hsplit(kernel, gates)])
    biases = bias.reshape(2, -1)
    return [kernel, np.hstack([x.T for x in np.hsplit(recurrent, gates)]), biases.sum(0) if gates == 4 else biases]


def _convert(layer: Layer, found: dict[Variable, _Stored], backend: str | None) -> None:
    own = own_weights(layer)
    arrays = [x for weight in own if (x := found[weight].array) is not None]
    if isinstance(layer, LSTM | GRU) and len(arrays) == 3 and arrays[2].shape == (2 * own[0].shape[1],):
        arrays = _from_cudnn(layer, *arrays) if arrays[0].ndim == arrays[1].ndim == 2 else arrays
    if backend == "theano" and "Conv" in type(layer).__name__:
        # Theano's convolution mirrors its kernel.
        arrays = [np.flip(x, tuple(range(x.ndim - 2))) for x in arrays]
    if len(arrays) == len(own):
        found.update({weight: found[weight]._replace(array=x) for weight, x in zip(own, arrays, strict=True)})


def match(model: Network, layout: Layout, stored: hdf5.Contents, matches: Matches, by_name: bool) -> None:
    groups, path = _layers(stored), matches.path
    own = groups.pop(_OWN, [])
    layers = [layer for layer in layout.inside(model) if layer.weights]
    if by_name:
        pairs = [(layer, groups[layer.name]) for layer in layers if layer.name in groups]
    elif len(layers) == len(groups):
        pairs = list(zip(layers, groups.values(), strict=True))
        matches.note_order({layer.name: name for layer, name in zip(layers, groups, strict=True)})
    else:
        raise ShapeError(
            f"{path} has {len(groups)} layers with weights, and the model has {len(layers)}. "
            "To load only those of the same names, use load_weights(..., by_name=True)."
        )
    for layer, group in [*pairs, *[(model, own)] * bool(own or own_weights(model))]:
        weights = own_weights(model) if layer is model else layout.weights(layer)
        if len(weights) != len(group):
            matches.misfit(f"{title_of(layer)} has {len(weights)} weights, but in its place {path} has {len(group)}.")
            continue
        is_plain = not layer.trainable and not layout.is_keras_2
        found = dict(zip(_in_order(weights, group, is_plain), group, strict=True))
        for inner in () if layer is model else walk(layer):
            _convert(inner, found, stored.texts.get("backend"))
        for weight, (key, array) in found.items():
            matches.add(weight, key, array)
