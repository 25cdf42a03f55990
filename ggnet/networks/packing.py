"""Changing the type that a model's weights are held in."""

from collections.abc import Iterable, Mapping

import numpy as np

from ggnet.backend.packed import Packed
from ggnet.backend.process import LOCK, Process
from ggnet.graph.tensor import Array
from ggnet.graph.variable import HostStorage, Variable
from ggnet.layers.layer import Layer
from ggnet.layers.structure import walk

#: A weight's values, as it holds them.
Held = Array | Packed


def held_by(weight: Variable) -> Held:
    return weight.packed or weight.numpy()


def values_of(held: Held) -> Array:
    return held.read() if isinstance(held, Packed) else held


def type_of(held: Held | None) -> str:
    return held.type.name if isinstance(held, Packed) else "f32"


def hold(weight: Variable, held: Held) -> None:
    """The weight takes `held` over. Follow it with `freeze_quantized`."""
    with LOCK:
        weight.storage = held if isinstance(held, Packed) else HostStorage(held)
        Process.revision += 1


def _is_held(weight: Variable, held: Held) -> bool:
    if not ((ours := weight.packed) and isinstance(held, Packed)):
        return False
    return (ours.type, ours.matrix) == (held.type, held.matrix) and np.array_equal(ours.data(), held.data())


def assign(named: Mapping[str, Variable], values: Iterable[Held]) -> None:
    """As `set_weights`, but a quantized weight that has these values already is never unpacked."""
    pairs = ((name, weight, held) for (name, weight), held in zip(named.items(), values, strict=True))
    new = [(x, x.convert(values_of(held), name)) for name, x, held in pairs if not _is_held(x, held)]
    for weight, array in new:
        weight.write(array)


def _quantized_layers(model: Layer) -> list[Layer]:
    """A block counts as one layer, and a nested model does not."""
    layers = (layer for layer in walk(model) if not hasattr(layer, "_runtime"))
    return [layer for layer in layers if any(weight.packed for weight in layer.weights)]


def freeze_quantized(model: Layer) -> None:
    """Adapters train on. A block that is frozen already keeps the parts that the user has unfrozen."""
    for layer in _quantized_layers(model):
        if layer.trainable:
            trained = [x for weight in layer.weights if weight.adapter for x in weight.adapter[:2] if x.trainable]
            layer.trainable = False
            for factor in trained:
                factor.trainable = True


def replace(model: Layer, values: Iterable[tuple[Variable, Held]]) -> None:
    """Layers that become quantized are frozen. Those that stop being so are unfrozen, unless adapters train instead."""
    before = _quantized_layers(model)
    for weight, held in values:
        hold(weight, held)
    still = {part for layer in _quantized_layers(model) for part in walk(layer)}
    for layer in () if any(weight.adapter for weight in model.weights) else before:
        if layer not in still:
            layer.trainable = True
    freeze_quantized(model)
